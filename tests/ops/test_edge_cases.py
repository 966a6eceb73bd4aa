"""Faults that other quantizers have shipped, each as a small input with its right result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    FLOATS,
    PRESETS,
    VARIED,
    assert_close,
    assert_same_bits,
    floats,
    is_qarray,
    normal,
    sampled,
    sqnr_db,
)

import jaxq
from jaxq import QArray


def e8m0(*codes):
    return np.uint8(codes).view(jnp.float8_e8m0fnu)


@pytest.mark.parametrize(
    "format", sampled(["uint1-asym", *sorted({*VARIED, *PRESETS, *FLOATS})], 25)
)
@pytest.mark.unoptimized
def test_zeros_stay_zeros(format):
    q = jaxq.quantize(np.zeros((2, 32), np.float32), format)
    assert all(np.isfinite(floats(x)).all() for x in (q.values, q.scale, *jax.tree.leaves(q)))
    np.testing.assert_array_equal(q, 0)


@pytest.mark.parametrize("dtype", sampled(["float16", "bfloat16"]))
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
        assert_same_bits(*(jaxq.quantize(w, "int4", axis=a) for a in (negative, positive)))


@pytest.mark.unoptimized
def test_short_last_blocks():
    x = np.ones((200, 576), np.float32)
    x[128:], x[:, 512:] = 2, 4
    scale = jaxq.quantize(x * 127, "int8-g128x128").scale
    assert scale.tolist() == [[1, 1, 1, 1, 4], [2, 2, 2, 2, 4]]


@pytest.mark.parametrize("format", sampled([*VARIED, "int8-g32-bf16", "mxfp8", "fp4-g16-e4m3"], 14))
def test_requantizing_does_not_drift(format):
    x = normal(64, 256)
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


@pytest.mark.parametrize("format", sampled(["int4-asym", "uint8-g1-asym", "int2-g32-asym"], 3))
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


@pytest.mark.parametrize(
    ("axis", "activations"), sampled([(0, "int8"), (1, "int8"), (0, None), (1, None)], 3)
)
@pytest.mark.unoptimized
def test_a_rotation_keeps_the_range_of_float16(axis, activations):
    w = np.eye(64, dtype="f2") if axis else normal(64, 64).astype("f2") / 100
    x, q = np.full((2, 64), 9000, "f2"), jaxq.quantize(w, "int8-h64", axis=axis)
    y = jaxq.with_qarrays(jnp.matmul, activations=activations)(x, q)
    assert_close(y, (floats(x) @ floats(q)).astype("f2"), 1e-2)


@pytest.mark.unoptimized
def test_smoothing_keeps_the_range_of_float16():
    q = jaxq.QArray.from_parts(
        np.full((4, 2), 100),
        np.full((1, 2), 1e3),
        "int8",
        axis=0,
        input_scale=np.full((4, 1), 2.0**-10),
        dtype="float16",
    )
    x = np.full((1, 4), 1e-4, "f2")
    assert_close(x @ q, (floats(x) @ floats(q)).astype("f2"), 1e-3)


@pytest.mark.unoptimized
def test_complex_inputs():
    q, z = jaxq.quantize(normal(8, 8), "int4", axis=0), normal(8, 8) + 1j * normal(8, 8, seed=1)
    np.testing.assert_allclose(z @ q, z @ floats(q), atol=1e-5)
    np.testing.assert_allclose(q @ z, floats(q) @ z, atol=1e-5)
    np.testing.assert_allclose(jaxq.with_qarrays(jnp.matmul)(z, q), z @ floats(q), atol=1e-5)


@pytest.mark.parametrize(
    "format", sampled(["uint4-g32-asym-e4m3-h16", "int8-g32-e4m3", "fp4-g16-e4m3"], 3)
)
@pytest.mark.unoptimized
def test_scales_that_cannot_reach_the_weights_are_refused(format):
    w = normal(8, 64)
    with pytest.raises(ValueError, match=r"too small.*-2level"):
        jaxq.quantize(w / 1000, format)
    with pytest.raises(ValueError, match=r"'kernel'.*too large.*-2level"):
        jaxq.quantize_tree({"kernel": w * 1e6}, format.removesuffix("-h16"))
    assert sqnr_db(w, jaxq.quantize(w, format)) > 18
    assert not floats(jaxq.quantize(0 * w, format)).any()


@pytest.mark.parametrize("format", sampled(["nvfp4", "lut4-g32", "int4-g32-f16"], 3))
@pytest.mark.unoptimized
def test_a_tree_whose_float_leaves_were_cast(format, tmp_path):
    def cast(x):
        return x.astype("bfloat16") if jnp.issubdtype(x.dtype, jnp.floating) else x

    q, x = jax.tree.map(cast, jaxq.quantize(normal(64, 8), format, axis=0)), normal(2, 64)
    assert_close(x @ q, x @ floats(q))
    jaxq.save(tmp_path / "q", q)
    assert_same_bits(floats(jaxq.load(tmp_path / "q", like=q)), floats(q))


@pytest.mark.unoptimized
def test_a_byte_that_spans_two_devices():
    w, mesh = normal(2, 64), jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P("m")))
    assert_same_bits(*(jaxq.quantize(x, "int4", axis=0) for x in (sharded, w)))


@pytest.mark.unoptimized
def test_an_optimizer_cannot_rewrite_codes():
    tree = {"q": jaxq.quantize(normal(4, 32), "int4"), "bias": normal(4)}
    zeros, adamw = jax.tree.map(jnp.zeros_like, tree), optax.adamw(1e-3)
    for step in (adamw.update, jax.jit(optax.sgd(1e-3).update)):
        with pytest.raises(TypeError, match="Mask QArrays out"):
            step(zeros, (adamw if step == adamw.update else optax.sgd(1e-3)).init(tree), tree)
    masked = optax.partition({1: adamw, 0: optax.set_to_zero()}, {"q": 0, "bias": 1})
    updates, _ = masked.update(zeros, masked.init(tree), tree)
    assert_same_bits(optax.apply_updates(tree, updates)["q"], tree["q"])


@pytest.mark.parametrize(
    ("shape", "format"),
    sampled([((4, 4, 4), "int4-g2"), ((4, 8, 4), "int4-g2"), ((2, 16, 3), "int1-g8")], 3),
)
@pytest.mark.unoptimized
def test_only_leading_axes_are_mapped_where_a_block_is_a_byte(shape, format):
    q = jaxq.quantize(normal(*shape), format, axis=1)
    assert_same_bits(jax.vmap(jaxq.dequantize)(q), jaxq.dequantize(q))
    for axis in (1, 2):
        with pytest.raises(ValueError, match="leading axes that no block spans"):
            jax.vmap(jaxq.dequantize, axis, axis)(q)


@pytest.mark.unoptimized
def test_equinox_does_not_train_the_scales_unasked():
    import equinox as eqx

    layer = jaxq.quantize_tree(eqx.nn.Linear(8, 4, key=jax.random.key(0)), "int8")
    loss = jaxq.with_qarrays(lambda layer: layer(jnp.ones(8)).sum())
    with pytest.raises(TypeError, match="Mask QArrays out"):
        eqx.filter_jit(eqx.filter_grad(loss))(layer)
    parts = eqx.partition(layer, eqx.is_inexact_array)
    assert jax.jit(lambda *parts: loss(eqx.combine(*parts)))(*parts) == jax.jit(loss)(layer)
    floats, rest = eqx.partition(layer, eqx.is_inexact_array, is_leaf=is_qarray)
    gradient = jax.grad(lambda floats: loss(eqx.combine(floats, rest, is_leaf=is_qarray)))(floats)
    assert gradient.weight is None and gradient.bias.tolist() == [1] * 4
