"""Quantized activations, calibration and GPTQ, for every kind of convolution."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_close,
    assert_stays_packed,
    kernels_of,
    needs_native,
    normal,
    sampled,
    temporary_bytes,
)

import jaxq

pytestmark = pytest.mark.unoptimized

LAYERS = {
    "plain": nn.Conv(6, (3, 3), use_bias=False),
    "grouped": nn.Conv(6, (3, 2), strides=2, feature_group_count=2, use_bias=False),
    "depthwise": nn.Conv(16, (3, 3), kernel_dilation=2, feature_group_count=8, use_bias=False),
    "transposed": nn.ConvTranspose(6, (3, 3), strides=(2, 2), use_bias=False),
    "flipped": nn.ConvTranspose(6, (2, 3), strides=(2, 1), transpose_kernel=True, use_bias=False),
}
# Neighbours are correlated, and each feature has a size of its own.
X = jnp.asarray(normal(3, 9, 9, 8).cumsum(1).cumsum(2) * np.geomspace(0.3, 3, 8) + 1, "float32")
CPU_KERNELS = "native_integer_conv", "native_conv", "cpu_depthwise"


def setup(name):
    like = jax.eval_shape(LAYERS[name].init, jax.random.key(0), X)
    return LAYERS[name].apply, jax.tree.map(lambda w: normal(*w.shape) / 8, like)


def rounded_by_group(name, format, axis):
    groups = jnp.split(X, getattr(LAYERS[name], "feature_group_count", 1), -1)
    return jnp.concatenate([jaxq.fake_quantize(x, format, axis=axis) for x in groups], -1)


def quantized(apply, params, format):
    return jaxq.quantize_tree(params, format, trace=lambda params: apply(params, X))


@pytest.mark.parametrize(
    "name", sampled(["grouped", "plain", "depthwise", "flipped", "transposed"], 3)
)
@pytest.mark.parametrize(
    ("weights", "activations"),
    sampled([("uint4-asym", "uint8-asym"), ("int8", "int8"), ("int8-tensor", "int8-tensor")], 3),
)
def test_integers_are_convolved_as_integers(name, weights, activations):
    apply, params = setup(name)
    q, run = quantized(apply, params, weights), jaxq.with_qarrays(apply, activations=activations)
    rounded = rounded_by_group(name, activations, (1, 2, 3))
    in_xla = jaxq.with_qarrays(apply, activations=activations, implementation="xla")
    for fn in run, in_xla:
        assert_close(jax.jit(fn)(q, X), apply(jaxq.dequantize(q), rounded))
    platform = "tpu" if name in ("depthwise", "flipped", "transposed") else "cpu"
    text = jax.jit(in_xla).trace(q, X).lower(lowering_platforms=(platform,)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions and all("xi8>, tensor" in line for line in convolutions)


@needs_native
@pytest.mark.parametrize("seed", sampled(range(90), 9))
def test_any_convolution_runs_in_a_kernel_for_the_cpu(seed):
    rng, kernel = np.random.default_rng(seed), CPU_KERNELS[seed % 3]
    rank = 1 + seed // 3 % 3
    window = rng.integers(1, 4, rank) if seed % 5 else np.ones(rank, int)
    groups, features, outputs = rng.choice([1, 3]).item(), 128 if window.max() == 1 else 5, 17
    if kernel == "cpu_depthwise":
        groups, features, outputs = 6, 1, rng.integers(1, 3)
    size = 3 if kernel == "native_conv" else 7
    outputs = 2 * 9**rank if kernel == "native_conv" and window.max() > 1 else outputs
    lhs, rhs, out = (tuple(rng.permutation(rank + 2).tolist()) for _ in range(3))
    x = 1 + normal(2, groups, features, *[size] * rank)
    w = np.transpose(normal(groups * outputs, features, *window, seed=1), np.argsort(rhs))
    strides, spacing, dilation = (rng.integers(1, 3, rank).tolist() for _ in range(3))
    spacing = spacing if kernel == "cpu_depthwise" else [1] * rank
    padding = [tuple(ends) for ends in rng.integers(-1 if size > 3 else 1, 3, (rank, 2)).tolist()]

    def convolve(x, w):
        x = x.reshape(2, -1, *x.shape[3:]).transpose(np.argsort(lhs))
        numbers = jax.lax.ConvDimensionNumbers(lhs, rhs, out)
        return jax.lax.conv_general_dilated(
            x, w, strides, padding, spacing, dilation, numbers, groups
        )

    activations = rng.choice(["int8", "uint8-asym", "int4-asym"]).item()
    formats = ["int8", "uint4-asym", "int3-tensor"]
    if kernel != "native_integer_conv":
        formats += ["nf4", "fp8"]
        activations = None if kernel == "native_conv" or seed % 2 else activations
    q = jaxq.quantize(w, rng.choice(formats).item(), axis=rhs[1:])
    run = jaxq.with_qarrays(convolve, activations=activations)
    rounded = jaxq.fake_quantize(x, activations, axis=(*range(2, x.ndim),)) if activations else x
    assert kernels_of(run, x, q) == {kernel}
    assert_close(jax.jit(run)(x, q), convolve(rounded, jaxq.dequantize(q)))


def test_a_cpu_does_not_multiply_the_zeros_of_a_transposed_convolution_as_integers():
    def upsample(x, w):
        return jax.lax.conv_transpose(x, w, (4, 4), "SAME")

    q = jaxq.quantize(normal(4, 4, 64, 64), "int8", axis=(0, 1, 2))
    run = jaxq.with_qarrays(upsample, activations="int8")
    assert kernels_of(run, normal(1, 16, 16, 64), q) == {"cpu_tiled_conv"}


@pytest.mark.parametrize(("format", "axis"), sampled([("int8-g3", 3), ("fp8", (1, 2, 3))]))
def test_other_activations_are_rounded(format, axis):
    apply, params = setup("grouped")
    q = quantized(apply, params, "int8")
    y = jax.jit(jaxq.with_qarrays(apply, activations=format))(q, X)
    assert_close(y, apply(jaxq.dequantize(q), rounded_by_group("grouped", format, axis)))
    assert_stays_packed(jaxq.with_qarrays(apply), q, X)


def test_vmap_and_gradients_with_integer_activations():
    apply, params = setup("grouped")
    q, run = quantized(apply, params, "int8"), jaxq.with_qarrays(apply, activations="int8-tensor")
    both = jnp.stack([X, -7 * X])
    assert_close(jax.jit(jax.vmap(run, (None, 0)))(q, both), jnp.stack([run(q, x) for x in both]))
    gradient = jax.grad(lambda x, fn, tree: fn(tree, x).sum())
    assert_close(gradient(X, run, q), gradient(X, apply, jaxq.dequantize(q)))


@pytest.mark.parametrize("name", sampled(["depthwise", "plain", "transposed"], 3))
def test_a_static_scale_is_that_of_the_calibration(name):
    apply, params = setup(name)
    calibration = jaxq.calibrate(apply, params, [X], hessians=False, progress=False)
    q, rule = quantized(apply, params, "int8"), jaxq.Rule("*", "int8", scaling="range")
    run = jaxq.with_qarrays(apply, activations=rule, calibration=calibration)
    scale = np.full((1,) * 4, jnp.abs(X).max() / 127)
    rounded = jaxq.fake_quantize(X / 3, "int8-tensor", scale=scale)
    assert_close(jax.jit(run)(q, X / 3), apply(jaxq.dequantize(q), rounded))
    assert kernels_of(run, q, X, platform="tpu") == {"integer_conv"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", sampled(["grouped", "plain", "depthwise", "flipped", "transposed"], 5)
)
def test_hessians_give_each_output_its_squared_sum_and_gptq_lowers_the_error(name, tmp_path):
    apply, params = setup(name)
    jaxq.save_calibration(
        tmp_path / "c.safetensors", jaxq.calibrate(apply, params, [X], progress=False)
    )
    calibration = jaxq.load_calibration(tmp_path / "c.safetensors")
    seen, kernel = calibration["params/kernel"], params["params"]["kernel"]
    columns = np.moveaxis(kernel, seen.axes, range(3)).reshape(seen.minimum.shape[-1], -1)
    sums = np.reshape(seen.second_moments * seen.count[..., None, None], (-1, *[len(columns)] * 2))
    sums = sums.repeat(columns.shape[1] // len(sums), 0)
    squares = np.einsum("in,nij,jn->n", columns, sums, columns)
    np.testing.assert_allclose(squares, (apply(params, X) ** 2).sum((0, 1, 2)), rtol=2e-3)

    def errors(q):
        return ((jaxq.with_qarrays(apply)(q, X) - apply(params, X)) ** 2).mean((0, 1, 2))

    gptq = jaxq.quantize_tree(params, "int4", method="gptq", calibration=calibration)
    rounded = quantized(apply, params, jaxq.Rule("*", "int4", scaling="mse"))
    assert (errors(gptq) / errors(rounded)).mean() < 0.9


@pytest.mark.thorough
@pytest.mark.parametrize("is_static", sampled([True, False]))
def test_mapped_kernels_share_no_scale(is_static):
    apply, params = setup("plain")
    apply, x = jax.vmap(apply), jnp.stack([X, 1000 * X])
    params = jax.tree.map(lambda w: jnp.stack([w, -w]), params)
    seen = jaxq.calibrate(apply, params, [x], hessians=False, progress=False) if is_static else None
    q = jaxq.quantize_tree(params, "int8", trace=lambda params: apply(params, x))
    y = jax.jit(jaxq.with_qarrays(apply, activations="int8", calibration=seen))(q, x)
    assert_close(y[0], apply(params, x)[0], 0.03)


@pytest.mark.thorough
def test_each_group_is_fitted_as_it_would_be_alone():
    def fitted(layer, kernel, x):
        params = {"params": {"kernel": kernel}}
        calibration = jaxq.calibrate(layer.apply, params, [x], progress=False)
        q = jaxq.quantize_tree(params, "int4", method="gptq", calibration=calibration)
        return jaxq.dequantize(q)["params"]["kernel"]

    layer, kernel = LAYERS["grouped"], normal(3, 2, 4, 6)
    alone = layer.clone(features=3, feature_group_count=1)
    groups = zip(np.split(kernel, 2, -1), jnp.split(X, 2, -1), strict=True)
    assert_close(fitted(layer, kernel, X), jnp.concatenate([fitted(alone, *x) for x in groups], -1))


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["int4", "lut3", "int3-h4", "nvfp4"])
def test_fit_takes_a_grouped_convolution(format):
    apply, params = setup("grouped")

    def error(q):
        return ((jaxq.with_qarrays(apply)(q, X) - apply(params, X)) ** 2).mean()

    fitted = jaxq.fit(apply, params, format, [X], progress=False)
    assert error(fitted) < 0.6 * error(quantized(apply, params, format))


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("CWNH", "OHIW", "HCWN")])
def test_the_gradient_of_a_pointwise_convolution_keeps_its_weight_packed(layout):
    sizes = {"N": 2, "C": 512, "I": 512, "O": 600}
    x = normal(*((sizes | {"H": 3, "W": 1})[a] for a in layout[0]))
    w = normal(*(sizes.get(a, 1) for a in layout[1]), seed=1)
    q = jaxq.quantize(w, "int8", axis=layout[1].index("I"))

    def loss(x, w):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
        return (y * normal(*y.shape, seed=2)).sum()

    gradient = jax.grad(jaxq.with_qarrays(loss))
    assert_close(jax.jit(gradient)(x, q), jax.grad(loss)(x, jaxq.dequantize(q)))
    assert temporary_bytes(gradient, x, q) < 2 * q.size
