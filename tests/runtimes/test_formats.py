"""Weights keep their codes, and activations are rounded only as asked."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runtime_support import SUFFIXES, check_export, decibels, in_both, operators, run_file
from runtimes.test_layers import IMAGES, Inline, randomized
from support import sampled

import jaxq

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((192, 160), "f4"), RNG.standard_normal((3, 5, 192), "f4")
NBITS, DECODED = "MatMulNBits", "MatMul, decoded when loaded"
CONNECTED = "FULLY_CONNECTED, decoded when loaded"


def product(p, x):
    return x @ p["w"]


def with_lookup(p, x, rows):
    return x @ p["w"], p["w"].T[rows]


def weights(format, **options):
    return {"w": jaxq.quantize(W, format, axis=0, **options)}


EXACT = [
    *((".onnx", f, NBITS) for f in ("int4-g32", "uint4-g128-asym-f16", "int4", "int4-g96-bf16")),
    *((".onnx", f, NBITS) for f in ("int2-g16", "uint2-g64-asym", "int3-g32-h32", "int4-tensor")),
    *((".onnx", f, NBITS) for f in ("uint4-g32", "int4-g32x32", "int4-g16-e4m3-2level")),
    *((".onnx", f, DECODED) for f in ("int8", "uint8-asym", "int4-g8", "int6-g32", "int1-g32")),
    *((".onnx", f, DECODED) for f in ("fp8", "bf8-g128", "mxfp8", "mxint8", "nf4-g128")),
    (".onnx", "nf4-g64", "MatMulBnb4"),
    *((".tflite", f, CONNECTED) for f in ("int8", "int4", "int3-tensor", "uint8", "int6-h64")),
]


@pytest.mark.parametrize(("suffix", "format", "operator"), sampled(EXACT, 6))
def test_a_format_is_exact(suffix, format, operator, tmp_path):
    path, rows = tmp_path / f"m{suffix}", np.array([[3, 159], [0, 3]], "i4")
    result = check_export(path, with_lookup, weights(format), X, rows, least=115)
    assert operator in {row.operator for row in result.rows}
    assert "floats" not in {row.operator for row in result.rows}


@pytest.mark.parametrize(
    ("suffix", "format"), [(".onnx", "int4-g32-f16"), *((x, "int8") for x in SUFFIXES)]
)
def test_a_tied_weight_is_stored_once(suffix, format, tmp_path):
    params = {"w": jaxq.quantize(np.tile(W, 8), format, axis=0)}
    result = jaxq.export_model(tmp_path / f"m{suffix}", with_lookup, params, X, np.arange(2))
    assert result.nbytes == result.path.stat().st_size < 1.15 * params["w"].nbytes


@pytest.mark.thorough
def test_offsets_and_act_order_are_kept(tmp_path):
    q = jaxq.QArray.from_parts(
        RNG.integers(0, 16, W.shape),
        RNG.standard_normal((6, 160), "f4"),
        "uint4-g32-asym",
        axis=0,
        offset=RNG.standard_normal((6, 160), "f4"),
        group_index=RNG.permutation(192) // 32,
        input_scale=2.0 ** RNG.integers(-2, 3, (192, 1)),
    )
    check_export(tmp_path / "m.onnx", with_lookup, {"w": q}, X, np.arange(2, dtype="i4"))
    for suffix in SUFFIXES:
        check_export(tmp_path / f"m{suffix}", lambda p, x: x[0, 0, :, None] * p["w"], {"w": q}, X)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_adapter_stays_apart_from_its_weight(suffix, tmp_path):
    params = weights("int4") | {"a": W[:, :4], "b": W[:4]}
    path = tmp_path / f"m{suffix}"
    result = check_export(path, lambda p, x: x @ (p["w"] + 0.5 * p["a"] @ p["b"]), params, X)
    assert result.nbytes < W.nbytes / 4


@pytest.mark.parametrize(
    ("suffix", "format", "options", "advice"),
    sampled(
        [
            (".onnx", "mxfp4", {}, "use int4-g32"),
            (".onnx", "lut4-g64", {}, "use int4-g32"),
            (".tflite", "nf4-g64", {}, "use int8"),
            (".tflite", "fp8", {}, "use int8"),
            (".tflite", "int4-g32-f16", {}, "int4-g32-bf16"),
            (".tflite", "int8-g32-bf16", {}, "int4-g32-bf16"),
            (".tflite", "uint4-asym", {}, "symmetric"),
            (".tflite", "int4-g32-bf16", {}, "activations='int8'"),
            (".tflite", "int4", {"scaling": "mse"}, "scaling='range'"),
        ],
        4,
    ),
)
def test_what_a_runtime_cannot_hold_is_refused(suffix, format, options, advice, tmp_path):
    with pytest.raises(ValueError, match=f"^'w' is in {format}, .*{advice}"):
        jaxq.export_model(tmp_path / f"m{suffix}", product, weights(format, **options), X)
    assert not list(tmp_path.iterdir())


DYNAMIC = [
    # The runtime's own operator
    (".onnx", "int4-g32", "int8", "int8-g32", NBITS),
    (".onnx", "int8", "int8-g64", "int8-g64", NBITS),
    (".onnx", "int8", "uint8-tensor-asym", "uint8-tensor-asym", "MatMulInteger"),
    (".tflite", "int8", "int8", "int8-asym", "FULLY_CONNECTED"),
    (".tflite", "int4", "uint8-asym", "uint8-asym", "FULLY_CONNECTED"),
    (".tflite", "int4-g32-bf16", "int8", "int8-asym", "FULLY_CONNECTED"),
    (".tflite", "int4-g128-bf16-h64", "int8", "int8-asym", "FULLY_CONNECTED"),
    # In floats
    (".onnx", "nf4-g64", "int8", "int8", "MatMulBnb4"),
    (".onnx", "int4-g32", "uint4-g80-asym", "uint4-g80-asym", NBITS),
    (".tflite", "int8", "int6-tensor", "int6-tensor", CONNECTED),
]


@pytest.mark.parametrize(("suffix", "format", "asked", "done", "operator"), sampled(DYNAMIC, 5))
def test_activations_are_rounded_as_the_result_says(
    suffix, format, asked, done, operator, tmp_path
):
    params = weights(format)
    expected = jax.jit(jaxq.with_qarrays(product, activations=done))(params, X)
    options = {
        "activations": asked,
        "expected": expected,
        "least": 55,
    }  # rounding costs over 10 more
    (row,) = check_export(tmp_path / f"m{suffix}", product, params, X, **options).rows
    assert (row.operator, row.activations) == (operator, done)


@pytest.mark.thorough
def test_tiny_block_scales_keep_their_bits_in_litert(tmp_path):
    params = {"w": jaxq.quantize(W * 1e-7 * (np.arange(160) > 0), "int4-g32-bf16", axis=0)}
    expected = jaxq.with_qarrays(product, activations="int8-asym")(params, X)
    options = {"activations": "int8", "expected": expected, "least": 55}
    check_export(tmp_path / "m.tflite", product, params, X, **options)


def test_other_activation_formats_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"activations to fp8.*activations='int8'"):
        jaxq.export_model(tmp_path / "m.onnx", product, weights("fp8"), X, activations="fp8")


def network(x):
    def conv_norm(x, size=3, **options):
        return nn.BatchNorm(True)(nn.Conv(16, (size, size), use_bias=False, **options)(x))

    x = nn.max_pool(nn.relu(conv_norm(x)), (3, 3), (2, 2), [(1, 1), (1, 1)])
    x = nn.relu(x + conv_norm(nn.relu6(conv_norm(x, feature_group_count=16))))
    x = nn.relu(conv_norm(x, 1, strides=2) + conv_norm(x, strides=2))
    return nn.Dense(10)(x.mean((1, 2)))


@pytest.fixture(scope="module")
def calibrated():
    variables = randomized(model := Inline(network), IMAGES)
    variables["params"]["BatchNorm_0"]["scale"][:2] = 1e-12, 0  # whose biases would overflow
    variables["params"]["BatchNorm_0"]["bias"][:2] = 2
    params = jaxq.quantize_tree(variables, [jaxq.Rule("*kernel", "int8")])
    batches = [IMAGES, *RNG.standard_normal((5, *IMAGES.shape), "f4")]
    return (
        model,
        params,
        jaxq.calibrate(model.apply, params, batches, hessians=False, progress=False),
    )


@pytest.mark.parametrize(("format", "suffix"), in_both(["uint8-asym", "int8"], 3))
def test_a_calibration_gives_integers_throughout(calibrated, format, suffix, tmp_path):
    (model, params, calibration), path = calibrated, tmp_path / f"m{suffix}"
    options = {"activations": format, "calibration": calibration, "least": 28}
    result = check_export(path, model.apply, params, IMAGES[:1], **options)
    assert {row.activations for row in result.rows} == {f"{format}, static"}
    found = operators(path)
    if suffix == ".onnx":
        assert (found["QLinearConv"], found["QLinearAdd"], found["Conv"]) == (5, 2, 0), found
    # Into the network and into its head; a symmetric range also leaves relu6 to do.
    assert found["QuantizeLinear"] + found["QUANTIZE"] <= 2 + (format == "int8"), found


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_dynamic_scales_reach_convolutions(calibrated, suffix, tmp_path):
    model, params, _ = calibrated
    expected = jax.jit(jaxq.with_qarrays(model.apply, activations="int8-asym"))(params, IMAGES)
    options = {"activations": "int8-asym", "expected": expected, "least": 50}
    check_export(tmp_path / f"m{suffix}", model.apply, params, IMAGES, **options)


@pytest.mark.thorough
def test_a_float_layer_among_integer_ones_is_not_quantized_by_the_runtime(calibrated, tmp_path):
    model, params, calibration = calibrated
    params = jax.tree.map(lambda x: x, params)
    params["params"]["Conv_1"] = jaxq.dequantize(params["params"]["Conv_1"])
    options = {"activations": "uint8-asym", "calibration": calibration, "least": 28}
    check_export(path := tmp_path / "m.onnx", model.apply, params, IMAGES, **options)
    assert operators(path)["QLinearConv"] == 4


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("format", ["int8", "uint4-asym"])
def test_static_scales_follow_layers_and_smoothing(format, suffix, tmp_path):
    def fn(p, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["w"])[0]

    params, x = (
        {"w": W[:96, :32].reshape(3, 32, 32) / 6},
        X[..., :32] * np.geomspace(0.1, 9, 32, dtype="f4"),
    )
    seen = jaxq.calibrate(fn, params, [x], progress=False)
    params = jaxq.quantize_tree(params, "int8", smooth=True, calibration=seen)
    options = {
        "activations": format,
        "calibration": jaxq.calibrate(fn, params, [x], progress=False),
    }
    expected = jax.jit(jaxq.with_qarrays(fn, **options))(params, x)
    least = 35 if (suffix, format) == (".tflite", "int8") else 60  # which rounds its results too
    check_export(tmp_path / f"m{suffix}", fn, params, x, expected=expected, least=least, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("is_head", [True, False])
def test_a_result_with_uneven_channels_stays_in_floats(is_head, suffix, tmp_path):
    def fn(x):
        scores = nn.softmax(nn.Conv(16, (1, 1))(x) + np.float32([-1e4, *[0] * 15]))
        return scores if is_head else nn.Conv(16, (1, 1))(scores)

    params = jaxq.quantize_tree(randomized(model := Inline(fn), IMAGES), "int8")
    seen = jaxq.calibrate(model.apply, params, [IMAGES], progress=False)
    options = {"activations": "uint8-asym", "calibration": seen}
    expected = jaxq.with_qarrays(model.apply, **options)(params, IMAGES)
    path = tmp_path / f"m{suffix}"
    check_export(path, model.apply, params, IMAGES, expected=expected, least=60, **options)


@pytest.mark.thorough
def test_ranges_need_batches_like_the_inputs(calibrated, tmp_path):
    (model, params, calibration), path = calibrated, tmp_path / "m.onnx"
    with pytest.raises(ValueError, match="calibrate on batches like the inputs"):
        jaxq.export_model(
            path, model.apply, params, IMAGES[:, :8], activations="int8", calibration=calibration
        )
    jaxq.save_calibration(file := tmp_path / "seen.safetensors", calibration)
    for batches in [], [IMAGES]:
        loaded = jaxq.load_calibration(file, model.apply if batches else None, batches)
        options = {"activations": "int8", "calibration": loaded}
        if not batches:
            with pytest.raises(ValueError, match=r"load_calibration\(path, fn, batches\)"):
                jaxq.export_model(path, model.apply, params, IMAGES, **options)
    jaxq.export_model(path, model.apply, params, IMAGES, **options)
    assert decibels(run_file(path, IMAGES)[0], model.apply(jaxq.dequantize(params), IMAGES)) > 25
