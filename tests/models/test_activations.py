import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, floats, normal, sampled, sqnr_db

import jaxq
from jaxq import Rule, with_qarrays

pytestmark = pytest.mark.unoptimized

X, W = normal(2, 3, 80, seed=1) + 0.5, normal(80, 8)


def dense(p, x):
    return x @ p["kernel"]


def operand_types(fn, *args):
    """The element types on the two sides of each product that a GPU would be given."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    name = "xla.scaled_dot" if "xla.scaled_dot" in text else "dot_general"
    lines = (line for line in text.splitlines() if name in line and "func.func" not in line)
    return {
        match for line in lines for match in re.findall(r"\(tensor<\S+x(\w+)>, \S+x(\w+)>", line)
    }


@pytest.mark.parametrize(
    ("activations", "weights", "types"),
    [
        pytest.param("int8", "int8", ("i8", "i8"), marks=pytest.mark.thorough),
        ("uint8-asym", "uint4-asym", ("i8", "i8")),
        ("uint8-asym", "uint4-g32-asym", ("f32", "f32")),  # one dot, not one for each group
        pytest.param("int8-g16", "uint4-g32", ("f32", "f32"), marks=pytest.mark.thorough),
        pytest.param("fp8", "fp8-tensor", ("f8E4M3FN", "f8E4M3FN"), marks=pytest.mark.thorough),
        ("fp8", "int4", ("f8E4M3FN", "f8E4M3FN")),
        pytest.param("fp8", "int4-g32", ("f32", "f32"), marks=pytest.mark.thorough),
        ("mxfp8", "mxfp4", ("f8E4M3FN", "f4E2M1FN")),
        pytest.param("nvfp4", "nvfp4", ("f4E2M1FN", "f4E2M1FN"), marks=pytest.mark.thorough),
        ("int8", "nf4-g16", ("f32", "f32")),
    ],
)
def test_dynamic_activations(activations, weights, types):
    q, run = (
        jaxq.quantize_tree({"kernel": W}, weights),
        with_qarrays(dense, activations=activations),
    )
    rounded = jaxq.quantize(X, activations, scaling="rceil" if activations == "mxfp8" else None)
    assert_close(jax.jit(run)(q, X), floats(rounded) @ floats(q["kernel"]))
    assert operand_types(run, q, X) == {types}


@pytest.mark.parametrize("format", sampled(["mxfp4", "mxfp8"]))
def test_one_mx_block_with_more_rows_than_outputs(format):
    a, b = jaxq.quantize(normal(7, 32), format), jaxq.quantize(normal(32, 3), format, axis=0)
    assert_close(jaxq.matmul(a, b), floats(a) @ floats(b))


def test_weight_on_the_left_with_batch_axes():
    w, x = normal(2, 8, 5, 16), normal(5, 2, 3, 16, seed=1)
    q = jaxq.quantize(w, "int4-asym", axis=(2, 3))
    run = with_qarrays(lambda w: jnp.einsum("enhd,hetd->ent", w, x), activations="int8-asym")
    rounded = floats(jaxq.quantize(x, "int8-asym", axis=(0, 3)))
    assert_close(jax.jit(run)(q), np.einsum("enhd,hetd->ent", floats(q), rounded))


def test_a_long_integer_sum_does_not_overflow():
    q = jaxq.quantize(np.ones(140_000, np.float32), "int8")
    assert_close(q @ q, np.float32(140_000))


@pytest.mark.parametrize("format", sampled(["uint8-asym", "int8", "fp8"], 3))
def test_static_scales_for_each_scanned_layer(format):
    params, xs = {"kernel": np.stack([W, W])}, np.stack([X[0], 50 * X[1]])

    def model(p, xs):
        return jax.lax.map(lambda layer: layer[0] @ layer[1], (xs, p["kernel"]))

    calibration = jaxq.calibrate(model, params, [xs], progress=False)
    q = jaxq.quantize_tree(params, "int8")
    y = jax.jit(with_qarrays(model, activations=format, calibration=calibration))(q, 2 * xs)
    for layer, x in enumerate(xs):
        per_tensor = format.replace("8", "8-tensor")
        seen = jaxq.quantize(x, per_tensor)
        clipped = jaxq.quantize(2 * x, per_tensor, scale=seen.scale, zero_point=seen.zero_point)
        assert_close(y[layer], floats(clipped) @ floats(q["kernel"])[layer])


def test_rules_follow_an_nnx_modules_paths(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(80, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs))
    model = jaxq.quantize_tree(model, "int8")
    run = with_qarrays(lambda m, x: m(x), activations=[Rule("layers/0/*", None), "int3"])
    first, second = jaxq.dequantize(model).layers
    assert_close(nnx.jit(run)(model, X), second(jaxq.fake_quantize(first(X), "int3")))


def test_looked_up_rows_are_activations_not_weights():
    params = {"embedding": normal(5, 80), "kernel": W, "head": normal(80, 3, seed=2)}
    q = jaxq.quantize_tree(params, [Rule("head", None), Rule("*", "int8")])

    def model(p, round=lambda x: x):
        rows = p["embedding"][jnp.array([4, 1])]
        return round(rows) @ p["kernel"], rows @ p["head"]

    expected = model(jaxq.dequantize(q), lambda x: jaxq.fake_quantize(x, "int3"))
    assert_close(jax.jit(with_qarrays(model, activations="int3"))(q), expected)


def test_gradients_pass_straight_through():
    q, run = jaxq.quantize_tree({"kernel": W}, "int8"), with_qarrays(dense, activations="int8")
    gradient = jax.jit(jax.grad(lambda x: run(q, x).sum()))(X)
    assert_close(gradient, np.broadcast_to(floats(q["kernel"]).sum(1), X.shape))


def test_errors_name_the_cause():
    q = jaxq.quantize_tree({"kernel": W}, "int8")
    calibration = jaxq.calibrate(lambda w, x: x @ w["other"], {"other": W}, [X], progress=False)
    for message, options, params in [
        ("unknown format", {"activations": "int9"}, q),
        ("pass activations too", {"calibration": calibration}, q),
        ("one static scale", {"activations": "mxfp8", "calibration": calibration}, q),
        ("'kernel'.* saw no data", {"activations": "int8", "calibration": calibration}, q),
        ("matches no path", {"activations": [Rule("*mlp*", "int8")]}, q),
        ("quantize the weights first", {"activations": "int8"}, {"kernel": W}),
    ]:
        with pytest.raises(ValueError, match=message):
            with_qarrays(dense, **options)(params, X)


@pytest.mark.parametrize("format", sampled(["mxfp4", "mxfp6", "mxfp8", "mxint8"]))
def test_the_default_scale_rule_does_not_clip_saturated_activations(format):
    x, q = np.tanh(3 * normal(64, 64)), {"kernel": jaxq.quantize(np.eye(64), "int8", axis=0)}
    rules = (jaxq.fake_quantize(x, format, scaling=rule) for rule in ("floor", "even", "rceil"))
    best = max(sqnr_db(x, y) for y in rules)
    assert sqnr_db(x, with_qarrays(dense, activations=format)(q, x)) > best - 0.1
    assert sqnr_db(x, jaxq.quantize_cache(x, format)) > best - 0.1


@pytest.mark.thorough
def test_ranges_from_a_tree_that_is_smoothed_otherwise():
    def smoothed(x):
        seen = jaxq.calibrate(dense, {"kernel": W}, [x], progress=False)
        return jaxq.quantize_tree({"kernel": W}, "int8", smooth=True, calibration=seen)

    x, other = (normal(64, 80) * np.where(np.arange(80) == i, 100, 1).astype("f4") for i in (3, 5))
    ours, theirs = smoothed(x), smoothed(other)
    ranges = jaxq.calibrate(dense, ours, [x], hessians=False, progress=False)
    run = with_qarrays(dense, activations="int8", calibration=ranges)
    with pytest.raises(ValueError, match="smoothed otherwise"):
        run(theirs, x)
    own = jaxq.calibrate(dense, theirs, [x], hessians=False, progress=False)
    right = with_qarrays(dense, activations=Rule("*", "int8", scaling="range"), calibration=own)
    assert_close(jax.jit(run)(theirs, x), right(theirs, x))
    assert_close(jax.jit(run)(ours, x), run(ours, x))
