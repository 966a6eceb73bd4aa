"""Faults that other quantizers have shipped, each as a small input with its right result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLOATS, PRESETS, VARIED, assert_same_bits, floats, normal, sampled, sqnr_db

import jaxq
from jaxq import QArray


def e8m0(*codes):
    return np.uint8(codes).view(jnp.float8_e8m0fnu)


@pytest.mark.parametrize("format", sampled(sorted({*VARIED, *PRESETS, *FLOATS, "uint1-asym"})))
def test_zeros_stay_zeros(format):
    q = jaxq.quantize(np.zeros((2, 32), np.float32), format)
    assert all(np.isfinite(floats(x)).all() for x in (q.values, q.scale, *jax.tree.leaves(q)))
    np.testing.assert_array_equal(q, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scale_has_no_epsilon(dtype):
    values = jaxq.quantize(np.array([0.01, -0.005], dtype), "int8").values
    assert values.tolist() in ([127, -63], [127, -64])


def test_float16_weights_lose_no_more_than_float32():
    w = normal(64, 256) * np.logspace(-4, 0, 64, dtype=np.float32)[:, None]
    q = jaxq.quantize(w.astype(np.float16), "int8")
    assert all(sqnr_db(row, kept) > 40 for row, kept in zip(w, floats(q), strict=True))


@pytest.mark.parametrize("rows", [1, 3])
def test_lowest_e8m0_code_is_not_flushed(rows):
    q = QArray.from_parts(np.full(32, 448.0), e8m0(0), "mxfp8")
    np.testing.assert_array_equal(q, np.float32(448 * 2.0**-127))
    np.testing.assert_array_equal(np.ones((rows, 32)) @ q, np.float32(32 * 448 * 2.0**-127))


def test_subnormals_are_scaled_like_any_value():
    x = np.float32([3 * 2.0**-130, -(2.0**-135)])
    assert_same_bits(np.asarray(jaxq.quantize(x, "mxfp8")), x)


def test_nan_scale():
    q = QArray.from_parts(np.ones(64), e8m0(134, 255), "mxfp8")
    np.testing.assert_array_equal(np.asarray(q)[::32], [128, np.nan])


@pytest.mark.parametrize(("scaling", "expected"), [(None, 896), ("floor", 896), ("rceil", 960)])
def test_mx_scale_rules(scaling, expected):
    q = jaxq.quantize(np.full(32, 957.0), "mxfp8", scaling=scaling)
    np.testing.assert_array_equal(q, expected)


@pytest.mark.parametrize(("scaling", "peak"), [("ceil", 256), ("rceil", 448), ("range", 448)])
def test_rounding_up_sees_low_bits(scaling, peak):
    x = peak * np.float32([[1], [1 + 2**-23], [1.125], [1.25], [5]])
    scale = jaxq.quantize(x, "mxfp8", scaling=scaling).scale
    assert floats(scale).ravel().tolist() == [1, 2, 2, 2, 8]


def test_ties_and_saturation():
    np.testing.assert_array_equal(jaxq.quantize([4.25, 465.0], "fp8", scale=1.0), [4, 448])


@pytest.mark.parametrize("std", [1e-3, 1, 1e4])
def test_nvfp4_has_its_tensor_scale(std):
    w = normal(64, 256) * np.float32(std)
    assert 20 < sqnr_db(w, jaxq.quantize(w, "nvfp4")) < 21


def test_negative_axes():
    w = normal(64, 64)
    for negative, positive in [(-1, 1), (-2, 0)]:
        assert_same_bits(*(jaxq.quantize(w, "mxfp4", axis=a) for a in (negative, positive)))


def test_short_last_blocks():
    x = np.ones((200, 576), np.float32)
    x[128:], x[:, 512:] = 2, 4
    scale = jaxq.quantize(x * 127, "int8-g128x128").scale
    assert scale.tolist() == [[1, 1, 1, 1, 4], [2, 2, 2, 2, 4]]


@pytest.mark.parametrize("format", sampled([*VARIED, "int8-g32-bf16", "mxfp8", "fp4-g16-e4m3"]))
def test_requantizing_does_not_drift(format):
    x = normal(128, 256)
    # MXINT8 can round to -2, for which the OCP rule then picks the next scale up.
    first = jaxq.quantize(np.abs(x) if format == "mxint8" else x, format)
    second = jaxq.quantize(jaxq.dequantize(first), format)
    np.testing.assert_array_equal(floats(second.values), floats(first.values))
    # An asymmetric scale comes from two rounded ends, and can move in its last bit.
    np.testing.assert_allclose(second, first, rtol=3e-7 if first.format.asymmetric else 0)


def test_unsigned_keeps_negatives():
    np.testing.assert_allclose(jaxq.quantize([-1.0, 1.0], "uint8"), [-1, 1], rtol=1e-6)


def test_zero_point_is_in_range():
    q = jaxq.quantize([-10, -9.5], "uint4-asym")
    assert q.zero_point.tolist() == [15]
    np.testing.assert_allclose(q, [-10, -9.5], atol=1 / 3)


@pytest.mark.parametrize("format", ["int4-asym", "uint8-g1-asym", "int2-g32-asym"])
def test_a_block_of_one_value_keeps_it(format):
    x = normal(1, 8)  # the kernel of a layer with one input
    np.testing.assert_allclose(jaxq.fake_quantize(x, format, axis=0), x, rtol=1e-6)


def test_sign_extension():
    q = QArray.from_parts(np.arange(-8, 8), 1.0, "int4")
    assert floats(q.values).tolist() == floats(q).tolist() == list(range(-8, 8))


def test_values_come_from_the_rounded_scale():
    x = normal(64, 512)
    q = jax.jit(lambda x: jaxq.quantize(x, "int8-bf16"))(x)
    np.testing.assert_array_equal(q.values, np.clip(np.rint(x / floats(q.scale)), -127, 127))


def test_gradient_is_straight_through():
    gradient = jax.grad(lambda w: jaxq.fake_quantize(w, "fp8").sum() * 1e-4)
    np.testing.assert_array_equal(gradient(jnp.array([0.1, 0.5, 1])), np.float32(1e-4))


def test_size_is_the_packed_size(tmp_path):
    q = jaxq.quantize(normal(64, 64), "int4")
    jaxq.save(tmp_path / "w", q)
    data = (tmp_path / "w").read_bytes()
    in_file = len(data) - 8 - int.from_bytes(data[:8], "little")
    assert q.nbytes == jaxq.report(q).nbytes == in_file == 2048 + 64 * 4


def test_exponent_offset_and_zero_points_survive_a_file(tmp_path):
    tree = [jaxq.quantize(np.full(32, 6.0), "mxfp4"), jaxq.quantize([-1, 0, 14.0], "int4-asym")]
    jaxq.save(tmp_path / "w", tree)
    mx, asymmetric = jaxq.load(tmp_path / "w")
    assert_same_bits(mx.scale, e8m0(127))
    np.testing.assert_array_equal(mx, 6)
    np.testing.assert_array_equal(asymmetric, [-1, 0, 14])
