"""Plain functions: each must equal its run on the dequantized weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_stays_packed, is_qarray, normal, sampled, temporary_bytes

import jaxq
from jaxq import with_qarrays

pytestmark = pytest.mark.unoptimized

X, IDS = normal(3, 64, seed=1), np.array([3, 0, 99, -1])


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, g: (2 * g @ w.T, jnp.zeros_like(w)))

# Functions of x [3, 64] and a stack of weights [4, 64, 64].
PACKED = {
    "index": lambda x, w: x @ w[1],
    "traced index": lambda x, w: x @ w[x.argmax() % 4],
    "iterate": lambda x, w: sum(x @ layer for layer in w),
    "experts": lambda x, w: jnp.einsum("tk,tkn->tn", x, w[x.argmax(1) % 4]),
    "einsum": lambda x, w: jnp.einsum("lkn,tk->ntl", w, x),
    "two axes": lambda x, w: jnp.einsum("lk,lkn->n", x[:1].repeat(4, 0), w),
    "transpose": lambda x, w: w.transpose(2, 0, 1) @ x.T,
    "reshape": lambda x, w: jnp.einsum(
        "tab,labcd->tlcd", x.reshape(3, 2, 32), w.reshape(4, 2, 32, 8, 8)
    ),
    "merge": lambda x, w: jnp.tile(x, 4) @ w.reshape(256, 64),
    "broadcast": lambda x, w: jnp.stack([x, x])[:, None] @ w[None],
    "split": lambda x, w: [x @ half for half in jnp.split(w[0], 2, axis=1)],
    "slice": lambda x, w: x[:, :21] @ w[0, 3:24, 5:],
    "join outputs": lambda x, w: x @ jnp.concatenate([w[0], w[1], w[2, :, :5]], 1),
    "join inputs": lambda x, w: jnp.tile(x, 2) @ jnp.concatenate([w[0], w[1]]),
    "stop gradient": lambda x, w: x @ jnp.copy(lax.stop_gradient(w)),
    "jit": lambda x, w: jax.jit(jnp.matmul)(x, w),
    "vmap": lambda x, w: jax.vmap(jax.vmap(jnp.matmul, (0, None)), (None, 0))(x, w),
    "scan": lambda x, w: lax.scan(lambda x, w: (x @ w / 8, x), x, w, reverse=True),
    "remat": lambda x, w: jax.checkpoint(lambda x, w: jnp.sin(x @ w / 8))(x, w),
    "inner grad": lambda x, w: jax.grad(jax.checkpoint(lambda x: jnp.sin(x @ w / 8).sum()))(x),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "platform": lambda x, w: lax.platform_dependent(cpu=lambda: x @ w[0], default=lambda: x @ w[1]),
    "carried": lambda x, w: lax.fori_loop(0, 4, lambda i, c: (c[0] @ c[1][i] / 8, c[1]), (x, w))[0],
}
OTHERS = {
    "elementwise": lambda x, w: x @ (w + 1),
    "flatten": lambda x, w: x.sum() * w.ravel(),
    "both sides": lambda x, w: x @ (w[0] @ w[1]),
    "changed carry": lambda x, w: x @ lax.scan(lambda w, _: (w * 2, None), w, length=2)[0],
    "custom vjp": lambda x, w: doubled_gradient(x, w[0]) + jax.nn.relu(w[0, :3]),
    "join floats": lambda x, w: x @ jnp.concatenate([w[0], x.T], 1),
    "join mid-block": lambda x, w: x[:, :45] @ jnp.concatenate([w[0, :5], w[1, :40]]),
    "ragged": lambda x, w: lax.ragged_dot(x, w, jnp.array([1, 0, 2, 0])),
    "returned view": lambda x, w: (x, w.T),
    "fill": lambda x, w: x.sum() + w[0].at[IDS].get(mode="fill", fill_value=2),
}


@pytest.mark.parametrize("format", sampled(["uint4-tensor-asym", "fp8-tensor", "int8"], 3))
@pytest.mark.parametrize("axis", [0, 1])
def test_joining_pieces_of_different_sizes_that_each_are_one_block(format, axis):
    shapes = [(n, 64) if axis == 0 else (64, n) for n in (48, 16, 24)]
    pieces = [jaxq.quantize(normal(*s) * (i + 1), format, axis=0) for i, s in enumerate(shapes)]
    x = normal(3, 88 if axis == 0 else 64)

    def fn(x, pieces):
        return x @ jnp.concatenate(pieces, axis)

    assert_close(with_qarrays(fn)(x, pieces), fn(x, jaxq.dequantize(pieces)))
    assert_stays_packed(with_qarrays(fn), x, pieces)


@pytest.mark.parametrize("format", sampled(["int4-g32-asym", "nvfp4", "fp8-tensor"], 3))
@pytest.mark.parametrize("name", [*PACKED, *OTHERS])
def test_values_and_gradients(name, format):
    fn, q = {**PACKED, **OTHERS}[name], jaxq.quantize(normal(4, 64, 64), format, axis=1)

    def both(fn, w):
        y, pull_back = jax.vjp(lambda x: fn(x, w), X)
        return y, pull_back(y)

    expected = jax.jit(functools.partial(both, fn))(jaxq.dequantize(q))
    assert_close(jax.jit(functools.partial(both, with_qarrays(fn)))(q), expected)
    if name in PACKED:
        assert_stays_packed(with_qarrays(fn), X, q)


def test_while_loop_carrying_its_weights():
    def fn(x, w):
        return lax.while_loop(lambda c: c[0].max() < 1e3, lambda c: (c[0] @ c[1], c[1]), (x, w))[0]

    q = jaxq.quantize(normal(64, 64), "mxfp4", axis=0)
    assert_close(with_qarrays(fn)(X, q), fn(X, jaxq.dequantize(q)))
    assert_stays_packed(with_qarrays(fn), X, q)


@pytest.mark.parametrize(
    "format", sampled(["nvfp4", "int8", "mxfp4", "int3-g8x4-asym", "fp8-tensor"], 5)
)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.optimized
def test_lookups_are_exact(format, axis):
    def fn(table):
        along = jnp.take_along_axis(table, IDS[None, :2].repeat(10, 0), 1)
        return jnp.take(table, IDS, axis=0), table[IDS], table[:, IDS], table[IDS, IDS], along

    q = jaxq.quantize(normal(10, 44), format, axis=axis)
    assert_close(jax.jit(with_qarrays(fn))(q), fn(jaxq.dequantize(q)), 0)


@pytest.mark.thorough
@pytest.mark.optimized
def test_any_reshape_or_slice_is_exact():
    rng = np.random.default_rng(0)
    for _ in range(25):
        factors = rng.choice([1, 2, 3, 4, 8], 4)
        old, new = (
            tuple(int(part.prod()) for part in np.split(order, np.unique(rng.integers(1, 4, 2))))
            for order in (factors, rng.permutation(factors) if rng.random() < 0.3 else factors)
        )
        format = rng.choice(
            ["int4", "int3-g4", "int8-g2x2-asym", "fp4-g8-e4m3-2level", "int2-tensor"]
        )
        q = jaxq.quantize(normal(*old), str(format), axis=int(rng.integers(len(old))))
        cuts = tuple(slice(*sorted(rng.integers(0, n + 1, 2).tolist())) for n in old[:1])

        def fn(w, new=new, cuts=cuts):
            return w.reshape(new), w[cuts], w[..., old[-1] // 2 :]  # noqa: B023

        assert_close(jaxq.dequantize(jax.jit(with_qarrays(fn))(q)), fn(np.asarray(q)), 0)


def test_casts_keep_the_models_dtypes():
    def fn(x, w):
        return x.astype("bfloat16") @ w.astype("bfloat16")

    q = jaxq.quantize(normal(64, 8), "int4-g32", axis=0)
    assert_close(with_qarrays(fn)(X, q), fn(jnp.asarray(X), jaxq.dequantize(q)), 2e-2)
    assert_stays_packed(with_qarrays(fn), X, q)


def test_other_arguments_and_results_pass_untouched():
    def fn(w, *, flag, label):
        return {
            "w": w,
            "y": X @ w if flag else None,
            "label": label,
            "n": w.shape[0],
            "one": jnp.ones(()),
        }

    q = jaxq.quantize(normal(64, 8), "int8", axis=0)
    result = with_qarrays(fn)(q, flag=np.True_, label="text")
    assert (result["w"], result["label"], result["n"]) == (q, "text", 64)
    assert isinstance(result["one"], jax.Array)
    jitted = jax.jit(with_qarrays(lambda w, flag: X @ w if flag else None), static_argnames="flag")
    assert jitted(q, False) is None
    assert_close(with_qarrays(functools.partial(jnp.matmul, X))(q), result["y"])
    assert is_qarray(with_qarrays(functools.partial(fn, q, flag=False))(label=0)["w"])


def test_edits_to_dicts_and_lists_reach_the_caller():
    def fn(w, cache):
        cache["layers"][0]["last"] = X @ w
        cache["layers"].append(cache.pop("spare"))

    q, layer = jaxq.quantize(normal(64, 8), "int8"), {"last": None}
    cache = {"layers": [layer], "spare": 1, "w": q}
    with_qarrays(fn)(q, cache)
    assert_close(layer["last"], X @ q)
    assert (list(cache), cache["layers"][1]) == (["layers", "w"], 1)
    assert cache["layers"][0] is layer


def test_a_write_to_an_object_is_kept_or_refused():
    def write(w, state):
        state.last = X @ w

    def state(registered=True, **options):
        cls = dataclasses.make_dataclass("State", ["last"], **options)
        return (jax.tree_util.register_dataclass(cls) if registered else cls)(None)

    q = jaxq.quantize(normal(64, 8), "int8")
    with_qarrays(write)(q, kept := state())
    assert_close(kept.last, X @ q)
    with pytest.raises(ValueError, match="changed a State"):
        with_qarrays(write)(q, state(slots=True))
    with pytest.raises(TypeError, match=r"write is traced.* State, which is no pytree"):
        with_qarrays(write)(q, state(registered=False))


def test_a_mutable_array_is_written():
    q, total = jaxq.quantize(normal(64, 8), "int8", axis=0), jax.new_ref(jnp.zeros((3, 8)))
    with_qarrays(lambda w, ref: jax.ref.set(ref, ..., X @ w))(q, total)
    assert_close(total[...], X @ q)


@pytest.mark.parametrize("rows", [1, 16])
def test_unrolled_layers_never_hold_a_float_weight(rows):
    shapes = [{"kernel": jax.ShapeDtypeStruct((1024, 1024), jnp.float32)}] * 6
    layers = jax.eval_shape(lambda tree: jaxq.quantize_tree(tree, "mxfp4"), shapes)

    def model(layers, x):
        return functools.reduce(lambda x, layer: jnp.tanh(x @ layer["kernel"]), layers, x)

    assert temporary_bytes(with_qarrays(model), layers, normal(rows, 1024)) < 4 << 19


@pytest.mark.parametrize("axis", sampled([0, 1]))
def test_under_jaxs_strict_settings(axis):
    with jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
        q = jaxq.quantize(normal(64, 64), "int3-g16-asym", axis=axis)
        y = jax.jit(with_qarrays(lambda w: X[:1] @ (w.T if axis else w)))(q)
    assert_close(y, X[:1] @ np.asarray(q.T if axis else q))
