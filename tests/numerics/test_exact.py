"""Arithmetic that XLA would rewrite, against NumPy. `test_guards.py` shows that these can fail."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, floats, normal

import jaxq
from jaxq._formats.element import ELEMENTS
from jaxq._numerics import coding, exact, hadamard, scales
from jaxq._qarray.transforms import Smoothing
from jaxq.compat import coreai, hipdnn, kleidiai, rocke
from jaxq.dtypes import _float32 as f32

A, B, C = (normal(64, 64, seed=seed) for seed in range(3))
K, L = np.float32([3.3, 1.7])  # constants, which XLA would multiply with each other first
SUBNORMAL = np.float32([3 * 2.0**-130, -(2.0**-135)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_widening_keeps_the_rounding_before_it(dtype):
    assert_same_bits(jax.jit(lambda a: f32.widen(a.astype(dtype)))(A), floats(A.astype(dtype)))
    a, b = A.astype(dtype), B.astype(dtype)
    assert_same_bits(jax.jit(lambda a, b: f32.widen(a / b))(a, b), floats(a / b))


def test_a_divisor_does_not_become_a_reciprocal():
    assert_same_bits(jax.jit(lambda a: exact.divide(a, K))(A), A / K)
    assert_same_bits(jax.jit(exact.divide)(A, B[:, :1]), A / B[:, :1])


@pytest.mark.parametrize("is_scalar", [False, True])
def test_two_divisions_are_not_joined(is_scalar):
    first = jax.jit(lambda a, b, c: exact.divide(a / b, c))
    second = jax.jit(lambda a, b, c: exact.divide(a, b / c))
    for a, b, c in zip(A[0], B[0], C[0], strict=True) if is_scalar else [(A, B, C)]:
        assert_same_bits(first(a, b, c), a / b / c)
        assert_same_bits(second(a, b, c), a / (b / c))


def test_a_product_is_not_regrouped():
    column = B[:, :1]
    assert_same_bits(jax.jit(lambda a, b: exact.multiply(a * K, b))(A, column), A * K * column)
    assert_same_bits(jax.jit(lambda a, b: exact.multiply(b, a * K))(A, column), A * K * column)


def test_a_product_is_not_fused_with_a_sum():
    assert_same_bits(jax.jit(lambda a, b, c: exact.multiply(a, b) + c)(A, B, C), A * B + C)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rounded_product_is_not_fused_with_a_sum(dtype):
    total = jax.jit(lambda a, b, c: exact.rounded(dtype, a * b) + c)
    assert_same_bits(total(A, B, C), floats((A * B).astype(dtype)) + C)


def test_a_narrow_scale_is_rounded_before_it_is_used():
    format = jaxq.Format.parse("int8-bf16")
    stored = jax.jit(lambda a: scales.scale_value(scales.store_scale(a, format), format))
    assert_same_bits(stored(A), floats(A.astype("bfloat16")))


def test_subnormals_are_not_flushed():
    assert_same_bits(jax.jit(lambda x: exact.saturate(x, "float32"))(SUBNORMAL), SUBNORMAL)
    assert_same_bits(jax.jit(lambda x: scales.block_amax(x, (2,)))(SUBNORMAL), SUBNORMAL[:1])
    large = np.ldexp(SUBNORMAL, 127)
    assert_same_bits(jax.jit(exact.divide_by_power_of_two)(SUBNORMAL, -127), large)
    assert_same_bits(jax.jit(exact.multiply_by_power_of_two)(large, -127), SUBNORMAL)


def test_a_reciprocal_scale_is_not_regrouped():
    def scaled(a, scale):
        return coding.remove_scale(a * K, scale, None, jaxq.Format("nf4"), by_reciprocal=True)

    assert_same_bits(jax.jit(scaled)(A, B[:, :1]), A * K * (1 / B[:, :1]))


def test_the_two_scales_are_multiplied_first():
    total = jax.jit(lambda scale: scales.with_tensor_scale(scale, jnp.float32(K)) * L)
    assert_same_bits(total(A), K * A * L)


def dequantized(q, exported):
    if exported:
        return jax.export.export(jax.jit(jaxq.dequantize))(q).call(q)
    return jaxq.dequantize(q)


@pytest.mark.parametrize("exported", [False, True])
def test_a_fixed_point_unit_is_not_moved_onto_a_tiny_scale(exported):
    values, scale = np.full((4, 8), 127 / 64, np.float32), np.full((4, 1), 2.0**-125, np.float32)
    q = jaxq.QArray.from_parts(values, scale, "fixed8")
    assert_same_bits(dequantized(q, exported), values * scale)


@pytest.mark.parametrize("exported", [False, True])
def test_an_offset_is_added_to_a_rounded_product(exported):
    values, scale, offset = np.rint(abs(A) * 20), B[:, :1], C[:, :1]
    q = jaxq.QArray.from_parts(values, scale, "uint8-asym", offset=offset)
    assert_same_bits(dequantized(q, exported), values * scale + offset)


def test_nor_is_it_fused_with_a_constant_scale():
    values, scale, offset = np.rint(abs(A) * 20), np.float32(0.37), np.float32(1.3)

    def dequantized(values):
        q = jaxq.QArray.from_parts(values, scale, "uint8-tensor-asym", offset=offset)
        return jaxq.dequantize(q)

    assert_same_bits(jax.jit(dequantized)(values.astype("uint8")), values * scale + offset)


def test_an_export_keeps_subnormal_results():
    assert_same_bits(dequantized(jaxq.quantize(SUBNORMAL, "mxfp8"), exported=True), SUBNORMAL)


def test_an_input_scale_is_not_regrouped():
    smoothed = jax.jit(lambda a, factors: Smoothing(factors).to_floats(a * K))
    assert_same_bits(smoothed(A, B[:1]), A * K * B[:1])


def test_a_rotation_sums_rounded_products():
    even, odd = (A[:, start::2] * K * np.float32(2**-0.5) for start in (0, 1))
    expected = np.stack([even + odd, even - odd], -1).reshape(A.shape)
    assert_same_bits(jax.jit(lambda a: hadamard.rotate(a * K, 2, 1))(A), expected)


def test_rockes_products_are_rounded_alone():
    near_ties = np.arange(-126.5, 127, dtype=np.float32) / (K * L)
    q = jax.jit(lambda x: rocke.quantize(x * K, L, "i8"))(near_ties)
    np.testing.assert_array_equal(q, np.rint(near_ties * K * L))
    total = jax.jit(lambda q, x: rocke.dequantize(q, L) + x)(q, near_ties)
    assert_same_bits(total, floats(q) * L + near_ties)


def test_kleidiais_product_is_not_regrouped():
    quantizer, scale = kleidiai.SymmLinearQuantizer("int8", "f32", "current", 0, 0), abs(B[0, :1])
    near_ties = np.arange(-126.5, 127, dtype=np.float32) * scale / K
    values = jax.jit(lambda x, scale: quantizer.quantize(x * K, (scale,)).values)(near_ties, scale)
    np.testing.assert_array_equal(values, np.rint(near_ties * K * (1 / scale)))


SYMMETRIC, ASYMMETRIC = (
    kind("int8", "f32", "current", 1, 0)
    for kind in (kleidiai.SymmLinearQuantizer, kleidiai.AsymmLinearQuantizer)
)
QUANTIZERS = {
    "jaxq": lambda x: [
        jaxq.quantize(x, "int8"),
        jaxq.quantize(x, "int8-g32-asym-e4m3-2level", scaling="mse"),
    ],
    "table": lambda x: coding.encode(x, ELEMENTS["lut2"], table=x[0, :4], rounding="toward_zero"),
    "coreai": lambda x: [
        coreai.quantize_weight(x, "int8", qscheme=scheme, op="linear") for scheme in coreai.QScheme
    ],
    "hipdnn": lambda x: hipdnn.BlockScaleQuantize(8)(x, "int8", "float16"),
    "kleidiai": lambda x: [SYMMETRIC.dynamic_quantize(x), ASYMMETRIC.dynamic_quantize(x)],
}


def divisors(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "div":
            yield eqn.invars[1]
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from divisors(inner)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_no_quantizer_uses_the_devices_own_division(name):
    """An accelerator's is inexact, which a CPU cannot show. Halving is exact everywhere."""
    for divisor in divisors(jax.make_jaxpr(QUANTIZERS[name])(A).jaxpr):
        assert isinstance(divisor, jax.extend.core.Literal) and divisor.val == 2
