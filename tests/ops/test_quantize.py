import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import (
    FLOATS,
    INTEGERS,
    PRESETS,
    VARIED,
    assert_same_bits,
    floats,
    normal,
    per_block,
    sampled,
    spread,
    sqnr_db,
)

import jaxq

# Between them, these have each kind of element and of scale.
KINDS = ["int8", "uint4-g32-asym-f16", "int1-g32", "nf4-g64", "mxfp4", "nvfp4"]
ALL = [
    *KINDS,
    *(
        pytest.param(format, marks=pytest.mark.thorough)
        for format in sorted({*INTEGERS, *FLOATS, *PRESETS, *VARIED} - {*KINDS})
    ),
]
PEAKS = {"int8": 127, "int3": 3, "fp8": 448}


@pytest.mark.parametrize(
    ("element", "scale", "block", "axis"),
    sampled(
        [
            (element, scale, *layout)
            for layout in [("", 0), ("", 1), ("-g48", 1)]
            for scale in ("f32", "bf16", "f16")
            for element in PEAKS
        ],
        13,
    ),
)
def test_symmetric_bits_match_numpy(element, scale, block, axis):
    x, peak = normal(523, 640), PEAKS[element]
    q = jax.jit(lambda x: jaxq.quantize(x, f"{element}{block}-{scale}", axis=axis))(x)
    scales = (per_block(np.maximum, np.abs(x), q.block_shape) / peak).astype(q.format.scale_dtype)
    y = np.clip(x / floats(spread(scales, q)), -peak, peak)
    values = floats(y.astype(ml_dtypes.float8_e4m3fn)) if element == "fp8" else np.rint(y)
    assert_same_bits(q.scale, scales)
    np.testing.assert_array_equal(floats(q.values), values)
    np.testing.assert_array_equal(q, values * floats(spread(scales, q)))


@pytest.mark.parametrize("name", sampled(INTEGERS, 11))
def test_asymmetric_bits_match_numpy(name):
    x = normal(70, 100) + normal(70, 1, seed=1) * 3
    q, steps = jaxq.quantize(x, f"{name}-g40-asym"), (1 << int(name[-1])) - 1
    lowest = 0 if name.startswith("u") else -(steps + 1) // 2
    low = np.minimum(per_block(np.minimum, x, (1, 40)), 0)
    scale = (np.maximum(per_block(np.maximum, x, (1, 40)), 0) - low) / steps
    zero_point = lowest - np.rint(low / scale)
    values = np.clip(np.rint(x / spread(scale, q)) + spread(zero_point, q), lowest, lowest + steps)
    assert_same_bits(q.scale, scale)
    np.testing.assert_array_equal(q.zero_point, zero_point)
    np.testing.assert_array_equal(floats(q.values), values)


@pytest.mark.parametrize("format", ALL)
def test_the_equation_and_special_blocks(format):
    x = normal(96, 72)  # large enough for the reductions that drop NaN
    x[16:32], x[40, 3], x[56, 70], x[72, 0] = 0, np.nan, np.inf, -np.inf
    q = jaxq.quantize(x, format)
    scale = floats(q.scale) * (1 if q.tensor_scale is None else np.asarray(q.tensor_scale))
    zero_point = 0 if q.zero_point is None else floats(spread(q.zero_point, q))
    np.testing.assert_array_equal(q, (floats(q.values) - zero_point) * spread(scale, q))

    spoiled = spread(per_block(np.maximum, ~np.isfinite(x), q.block_shape), q)
    np.testing.assert_array_equal(np.isnan(floats(q)), spoiled)
    assert not floats(q)[16:32][~spoiled[16:32]].any()


@pytest.mark.parametrize("name", sampled(INTEGERS, 11))
def test_symmetric_integers_are_within_half_a_step(name):
    x = normal(8, 50)
    q = jaxq.quantize(x, name)
    assert (np.abs(floats(q) - x) <= np.asarray(q.scale) * 0.50001).all()
    np.testing.assert_allclose(np.abs(floats(q)).max(1), np.abs(x).max(1), rtol=1e-6)


@pytest.mark.parametrize("format", sampled(VARIED[::-1], 15))
def test_same_bits_under_jit_vmap_and_scan(format):
    x, quantize = normal(3, 40, 70), functools.partial(jaxq.quantize, format=format)
    each = [quantize(matrix) for matrix in x]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    assert_same_bits(jax.jit(jax.vmap(quantize))(x), stacked)
    assert_same_bits(jax.lax.map(quantize, x), stacked)
    assert stacked.shape == x.shape
    assert_same_bits(jax.lax.map(jaxq.dequantize, stacked), np.stack(each))


@pytest.mark.parametrize("format", sampled(["nvfp4", "int8", "mxfp4"], 3))
def test_a_stack_quantized_whole_can_be_scanned(format):
    q = jaxq.quantize(normal(3, 40, 70), format)
    assert_same_bits(jax.lax.map(jaxq.dequantize, q), jaxq.dequantize(q))


@pytest.mark.parametrize(
    ("format", "dtype"),
    sampled(
        itertools.product(["int8", "nvfp4", "fp8", "nf4"], ["float32", "bfloat16", "float16"]), 7
    ),
)
def test_surrounding_arithmetic_is_not_merged_in(format, dtype):
    a, b = normal(300, 256).astype(dtype), (3 + normal(300, 256, seed=1) ** 2).astype(dtype)
    fused = jax.jit(lambda a, b: jaxq.fake_quantize(a / b, format) + b)(a, b)
    assert_same_bits(fused, jaxq.fake_quantize(jnp.divide(a, b), format) + b)


@pytest.mark.parametrize(
    ("format", "shape"),
    sampled(
        itertools.product(
            ["int4-g32", "mxfp4", "nvfp4", "int8"], [(), (0,), (0, 5), (5, 0), (1,), (1, 1, 3)]
        ),
        7,
    ),
)
def test_scalars_and_empty_arrays(format, shape):
    q = jaxq.quantize(np.full(shape, 1.5, np.float32), format)
    assert q.shape == q.values.shape == shape
    np.testing.assert_allclose(jaxq.dequantize(q), np.full(shape, 1.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("format", "dtype"),
    sampled(
        itertools.product(["int8", "int4-g32-bf16", "mxfp8", "nvfp4"], ["float16", "bfloat16"]), 5
    ),
)
def test_narrow_inputs_get_the_codes_of_their_float32_values(dtype, format):
    x = (normal(4, 64) * 1e-3).astype(dtype)
    q, wide = jaxq.quantize(x, format), jaxq.quantize(floats(x), format)
    assert_same_bits(jax.tree.leaves(q), jax.tree.leaves(wide))
    assert_same_bits(jaxq.dequantize(q), np.asarray(wide).astype(dtype))
    assert_same_bits(jaxq.dequantize(q, dtype="float32"), np.asarray(wide))


def test_float64_is_kept_only_when_enabled():
    x = normal(4, 64).astype(np.float64)
    narrow = jaxq.quantize(x, "nvfp4")
    with jax.enable_x64():
        q = jaxq.quantize(x, "nvfp4")
        assert_same_bits(jax.tree.leaves(q), jax.tree.leaves(narrow))
        assert (narrow.dtype, q.dtype, (x @ q.T).dtype) == ("float32", "float64", "float64")


@pytest.mark.parametrize(
    "format", sampled(["int8-asym", "int8", "mxfp8", "int8-bf16", "nvfp4", "fp8"])
)
@pytest.mark.parametrize("magnitude", [1e-30, 3.4028235e38])
def test_extreme_magnitudes(format, magnitude):
    x = np.tile(np.linspace(-magnitude, magnitude, 64).astype(np.float32), (4, 1))
    assert sqnr_db(x, jaxq.quantize(x, format)) > 17


def test_float16_saturates_on_the_way_back():
    q = jaxq.quantize(np.float16([65504, -65504]), "mxfp4", scaling="ceil")
    np.testing.assert_array_equal(q, [65504, -65504])


@pytest.mark.parametrize(
    ("shape", "axis", "format", "block", "nbytes"),
    [
        ((64, 64), 0, "mxfp4", (32, 1), 4096 * 4.25 / 8),
        ((64, 64), 1, "mxfp6", (1, 32), 4096 * 6.25 / 8),
        ((64, 64), 1, "nvfp4", (1, 16), 4096 * 4.5 / 8 + 4),
        ((64, 64), 1, "uint4-g32-bf16", (1, 32), 4096 * 4.5 / 8),
        ((64, 64), 1, "uint4-g32-asym-bf16", (1, 32), 4096 * 4.75 / 8),
        ((2, 8, 8), 1, "int3-tensor", (2, 8, 8), 48 + 4),
        ((200, 130), 1, "fp8-g128x128", (128, 128), 26000 + 16),
        ((4, 16, 8), (0, 1), "int8", (4, 16, 1), 512 + 32),
        ((4, 16, 8), (0, 1), "mxfp4", (2, 16, 1), 512 * 4.25 / 8),
        ((8, 64, 3, 3), (1, 2, 3), "mxfp4", (1, 32, 1, 1), 4608 * 4.25 / 8),
        ((2, 8), 1, "int4-g999999999", (1, 999999999), 8 + 8),
    ],
)
def test_blocks_and_true_size(shape, axis, format, block, nbytes):
    q = jax.eval_shape(lambda x: jaxq.quantize(x, format, axis=axis), normal(*shape))
    assert (q.shape, q.block_shape, q.nbytes) == (shape, block, nbytes)


@pytest.mark.parametrize(
    ("format", "values", "scale"),
    sampled(
        [
            ("mxfp4", "f4E2M1FN", "f8E8M0FNU"),
            ("nvfp4", "f4E2M1FN", "f8E4M3FN"),
            ("mxbfp8", "f8E5M2", "f8E8M0FNU"),
            ("mxfp6", "f8E4M3FN", "f8E8M0FNU"),
            ("mxint8", "bf16", "f8E8M0FNU"),
            ("int3-bf16", "i4", "bf16"),
            ("uint2-f16", "ui2", "f16"),
        ],
        5,
    ),
)
def test_parts_export_with_native_types(format, values, scale):
    def parts(x):
        q = jaxq.quantize(x, format)
        return q.values, q.scale

    x = normal(4, 64)
    exported = jax.export.export(jax.jit(parts), platforms=["cpu", "cuda", "tpu"])(x)
    signature = next(line for line in exported.mlir_module().splitlines() if "@main" in line)
    assert f"x{values}>" in signature
    assert f"x{scale}>" in signature
    assert_same_bits(exported.call(x), parts(x))


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_nan_survives_a_given_scale(format):
    q = jaxq.quantize(np.float32([[np.nan, 1], [np.inf, 1]]), format, scale=1.0)
    np.testing.assert_array_equal(q, [[np.nan, np.nan], [127 if format == "int8" else 6, 1]])


def test_gradients():
    x = normal(4, 64)
    fake = functools.partial(jaxq.fake_quantize, format="mxfp4")
    np.testing.assert_array_equal(jax.grad(lambda x: (fake(x) ** 2).sum())(x), 2 * fake(x))
    q = jaxq.quantize(x, "int8")
    by_scale = jax.grad(lambda q: jaxq.dequantize(q).sum(), allow_int=True)(q).scale
    np.testing.assert_array_equal(by_scale[:, 0], floats(q.values).sum(1))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int44"}, ValueError, "unknown format 'int44'"),
        ({"format": jnp.int8}, TypeError, "a Format or a string"),
        ({"axis": 2}, ValueError, r"axis=2 .* \(4, 8\).* -2 to 1"),
        ({"axis": (0, -2)}, ValueError, "distinct"),
        ({"axis": None}, TypeError, "axis must be an int"),
        ({"scaling": "floor"}, ValueError, "'floor' is not a rule for format 'int8'"),
        ({"rounding": "up"}, ValueError, "unknown rounding 'up'; choose from nearest_even"),
        ({"rounding": "stochastic"}, ValueError, "needs a key"),
        ({"key": np.zeros(2, np.uint32)}, ValueError, "uses no key"),
        ({"zero_point": 0}, ValueError, "needs a scale"),
        ({"scale": np.ones(8)}, ValueError, r"grid of blocks, \(4, 1\), got \(8,\)"),
        ({"scale": 1.0, "scaling": "range"}, ValueError, "only one"),
        ({"scale": 1.0, "zero_point": 200}, ValueError, r"-128\.\.127"),
        ({"scale": 1.0, "zero_point": 1, "format": "fp8"}, ValueError, "no zero point"),
        ({"implementation": "cuda"}, ValueError, "implementation='cuda'"),
    ],
)
def test_bad_arguments_raise_while_tracing(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: jaxq.quantize(x, **{"format": "int8", **options}), normal(4, 8))


@pytest.mark.parametrize("x", [np.arange(4), 3, np.ones(2, bool), np.ones(2, np.complex64)])
def test_only_floats_are_quantized(x):
    with pytest.raises(TypeError, match="must be floating point"):
        jaxq.quantize(x, "int8")
