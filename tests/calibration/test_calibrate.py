import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, normal, sampled

import jaxq

pytestmark = pytest.mark.unoptimized

ROWS = np.concatenate([normal(5, 8, seed=1), normal(3, 8, seed=2)])
BATCHES = np.split(ROWS, 2)


def calibrate(fn, tree, batches=BATCHES):
    return jaxq.calibrate(fn, tree, iter(batches), progress=False)


def assert_saw(seen, rows, at=()):
    rows = np.asarray(rows)
    assert np.asarray(seen.count)[at] == len(rows)
    actual = tuple(np.asarray(x)[at] for x in (seen.minimum, seen.maximum, seen.second_moments))
    assert_close(actual, (rows.min(0), rows.max(0), rows.T @ rows / len(rows)))


def test_both_orientations_and_several_contracted_axes():
    params = {"a": normal(8, 6), "b": normal(4, 6), "c": normal(2, 3, 4), "unused": normal(8, 8)}

    def model(p, x):
        return (p["b"] @ (x @ p["a"]).T).T, jnp.einsum("tjk,kij->ti", x.reshape(-1, 4, 2), p["c"])

    seen = calibrate(model, params, [ROWS[:5], ROWS[5:]])
    assert {path: s.axes for path, s in seen.items()} == {"a": (0,), "b": (1,), "c": (0, 2)}
    assert_saw(seen["a"], ROWS)
    assert_saw(seen["b"], ROWS @ params["a"])
    assert_saw(seen["c"], ROWS.reshape(-1, 4, 2).swapaxes(1, 2).reshape(-1, 8))


@pytest.mark.parametrize("loop", sampled(["fori_loop", "scan", "indexed"], 3))
def test_each_layer_of_a_stack_has_its_own(loop):
    layer = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))

    def model(w, x):
        if loop == "scan":
            return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]
        if loop == "fori_loop":
            return lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x)
        return layer(layer(layer(x, w[0]), w[1]), w[2])

    w, rows = normal(3, 8, 8), ROWS
    (seen,) = calibrate(model, w).values()
    assert (seen.stack, seen.axes) == ((0,), (1,))
    for i in range(3):
        assert_saw(seen, rows, i)
        rows = np.tanh(rows @ w[i])


def test_experts_see_only_their_tokens():
    def model(w, x):
        return jnp.einsum("tk,tkn->tn", x, w[(x[:, 0] > 0).astype(int)])

    (seen,) = calibrate(model, normal(3, 8, 4)).values()
    assert_saw(seen, ROWS[ROWS[:, 0] <= 0], 0)
    assert_saw(seen, ROWS[ROWS[:, 0] > 0], 1)
    assert seen.count[2] == 0


def test_branches_and_while_loops_count_only_what_runs():
    def model(p, x):
        lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, x @ p["looped"]), (0, x))
        return lax.cond(x.sum() > 1e9, lambda: x @ p["skipped"], lambda: x)

    seen = calibrate(model, {"looped": normal(8, 8), "skipped": normal(8, 8)})
    assert_saw(seen["looped"], np.concatenate([ROWS, ROWS]))
    assert seen["skipped"].count == 0


def test_a_convolutions_moments_give_its_output_power():
    model, x = nn.Conv(4, (3, 2), strides=2, use_bias=False), normal(2, 7, 6, 5)
    params = {"params": {"kernel": normal(3, 2, 5, 4)}}
    moments = calibrate(model.apply, params, [x])["params/kernel"].second_moments
    w, y = (
        params["params"]["kernel"].reshape(-1, 4),
        np.reshape(jax.jit(model.apply)(params, x), (-1, 4)),
    )
    assert_close(w.T @ np.asarray(moments) @ w, y.T @ y / len(y))


def test_an_nnx_module_is_left_unchanged(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    assert_saw(calibrate(lambda m, x: m(x), model)["layers/0/kernel"], ROWS)
    assert not model.layers[1].mean[...].any()


def test_errors_name_the_cause():
    params = {"kernel": normal(8, 4)}
    with pytest.raises(ValueError, match="batches is empty"):
        calibrate(lambda p, x: x @ p["kernel"], params, [])
    with pytest.raises(ValueError, match="closes over"):
        calibrate(lambda p, x: x @ params["kernel"], params)
    with pytest.raises(ValueError, match="'kernel' hold NaN"):
        jaxq.calibrate(
            lambda p, x: x @ p["kernel"], params, [ROWS * np.nan], hessians=False, progress=False
        )


def test_joined_stacks_keep_their_own_statistics():
    def model(p, x):
        return jnp.einsum("etk,ekn->etn", x, jnp.concatenate([p["routed"], p["shared"]]))

    x = normal(4, 5, 8) * np.float32([1, 1, 1000, 1])[:, None, None]
    seen = calibrate(model, {"routed": normal(3, 8, 4), "shared": normal(1, 8, 4)}, [x])
    assert_saw(seen["shared"], x[3])
    for expert in range(3):
        assert_saw(seen["routed"], x[expert], expert)


def test_rows_of_zeros_are_no_data():
    x = np.stack([ROWS * (np.arange(8) < 3)[:, None], 0 * ROWS])
    (seen,) = calibrate(lambda w, x: x @ w, normal(2, 8, 4), [x]).values()
    assert_saw(seen, ROWS[:3], 0)
    assert seen.count[1] == 0


def test_backward_and_recomputed_products_are_not_recorded():
    model = jax.grad(jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum()), 1)
    assert_saw(calibrate(model, normal(8, 8))[""], ROWS)


def test_what_cannot_be_followed_is_named():
    with pytest.raises(ValueError, match=r"first changes 'w' \(by tanh\)"):
        calibrate(lambda p, x: x @ jnp.tanh(p["w"]), {"w": normal(8, 4)})
    with pytest.warns(UserWarning, match="different axes of 'w'"):
        calibrate(lambda p, x: x @ p["w"] @ p["w"].T, {"w": normal(8, 4)})
