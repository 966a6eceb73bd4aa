"""A mask follows its tokens wherever the model moves them. NumPy says which rows are real."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

# As many examples as tokens and features, so that no shape tells the axes apart.
SIZE = 8
MASK = np.random.default_rng(0).random((SIZE, SIZE)) < 0.6
MASK[:, 3] = True
X, W = normal(SIZE, SIZE, SIZE) + 1, normal(SIZE, SIZE, seed=1)
MESH = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")


def flat(x):
    return x.reshape(-1, SIZE)


def order_of(x):
    return jnp.argsort(flat(x)[:, 0])


def chosen_by_score(x):
    return flat(x)[lax.top_k(flat(x)[:, 0], SIZE**2)[1]]


def scattered(x):
    return jnp.zeros((80, SIZE)).at[order_of(x) + 3].add(flat(x))


def dispatched(x, slots):
    """As GShard does, by a product with a one-hot array."""
    return jnp.einsum("tc,td->cd", jax.nn.one_hot(order_of(x), slots), flat(x))


def recurrent(x, w):
    def step(state, x):
        state = jnp.tanh(state + x)
        return state, (x + 0 * state) @ w

    return lax.scan(step, jnp.zeros((SIZE, SIZE)), x.swapaxes(0, 1), reverse=True)[1]


def sharded(x, w):
    specs = {"in_specs": (jax.P("m"), jax.P()), "out_specs": jax.P("m")}
    return jax.shard_map(jnp.matmul, mesh=MESH, **specs)(x.swapaxes(0, 1), w)


def moved(x):
    """Time-major, reversed, split and joined, shifted and padded."""
    x = jnp.concatenate(jnp.split(x.swapaxes(0, 1)[::-1], 2)[::-1], 1)
    return jnp.pad(x + 0 * jnp.roll(x, 1, 0), ((0, 1), (2, 0), (0, 3)))[..., :SIZE]


def routed(x):
    """Each step keeps all the tokens, in another order."""
    return scattered(dispatched(jax.jit(chosen_by_score)(flat(x)[order_of(x)]), 70))


def looped(x, w):
    x = lax.cond(x.sum() > 0, lambda: x.swapaxes(0, 1), lambda: 0 * X)
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (1, s[1][::-1].swapaxes(0, 1) @ w), (0, x))


MODELS = {
    "moved": lambda x, w: w.T @ flat(moved(x)).T,
    "routed": lambda x, w: routed(x) @ w,
    "looped": looped,
    "experts": lambda x, w: lax.ragged_dot(flat(x)[order_of(x)], w[None], np.int32([SIZE**2])),
    "convolved": lambda x, w: lax.conv_general_dilated(
        x, w[None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    ),
    "recurrent": recurrent,
    "sharded": sharded,
}


def calibrated(fn, tree, x=X):
    return jaxq.calibrate(fn, tree, [(x, MASK)], mask=lambda batch: batch[1], progress=False)


@pytest.mark.parametrize("name", MODELS)
def test_only_real_tokens_count(name):
    seen = calibrated(lambda p, batch: MODELS[name](batch[0], p["w"]), {"w": W})["w"]
    rows = X[MASK]
    assert seen.count == len(rows)
    assert_close((seen.second_moments, seen.maximum), (rows.T @ rows / len(rows), rows.max(0)))


MIXERS = {
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x, axis=1),
    "matrix": lambda x: jnp.einsum("st,btd->bsd", np.tri(SIZE, dtype="f4"), x),
    "fft": lambda x: jnp.fft.irfft(
        jnp.fft.rfft(x, 16, 1) * np.fft.rfft(np.ones((SIZE, 1)), 16, 0), axis=1
    )[:, :SIZE],
}


@pytest.mark.parametrize("name", sampled(MIXERS))
def test_tokens_that_are_mixed_causally_keep_their_places(name):
    mask = np.arange(SIZE) < np.array([2, 4, 6, 8] * 2)[:, None]
    options = {"mask": lambda _: mask, "progress": False}
    seen = jaxq.calibrate(lambda p, x: MIXERS[name](x) @ p["w"], {"w": W}, [X], **options)["w"]
    rows = X.cumsum(1)[mask]
    assert seen.count == len(rows)
    assert_close(seen.second_moments, rows.T @ rows / len(rows))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(2)
        x += attention(nn.LayerNorm()(x), mask=mask[:, None, None, :])
        return x + nn.Dense(SIZE)(x), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, batch):
        tokens, mask = batch
        stack = nn.scan(
            Block, {"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=2
        )
        x, _ = stack()(nn.Embed(16, SIZE)(tokens), mask)
        return nn.Dense(4, name="pooled")((x * mask[..., None]).sum(1))


@pytest.mark.thorough
def test_a_transformer_sees_nothing_of_its_padding():
    tokens = np.random.default_rng(1).integers(16, size=MASK.shape)
    params = jax.jit(Transformer().init)(jax.random.key(0), (tokens, MASK))
    ours, theirs = (
        calibrated(Transformer().apply, params, np.where(MASK, tokens, pad)) for pad in (0, 9)
    )
    for path, seen in ours.items():
        assert (np.asarray(seen.count) == (SIZE if "pooled" in path else MASK.sum())).all()
        assert_close(seen.second_moments, theirs[path].second_moments)


def test_what_cannot_be_followed_is_refused():
    def model(p, batch):
        return jax.pure_callback(lambda x: x[0, :3], W[:3], batch[0]) @ p["w"]

    with pytest.raises(ValueError, match="cannot be followed through pure_callback"):
        calibrated(model, {"w": W})
    with pytest.raises(ValueError, match=r"mask has shape \(7,\), and no array of the batch"):
        jaxq.calibrate(model, {"w": W}, [(X,)], mask=lambda _: np.ones(7), progress=False)
