"""The one definition of each narrow encoding, between float32 and int32 bit patterns.

XLA's own casts do not saturate, are slow on a CPU and lack FP6, so these use integer operations.
"""

import functools
import math
import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._table import (
    DType,
    FloatInfo,
    bit_width,
    dtype_of,
    float_info,
    is_floating_point,
    is_signed_integral,
)

Rounding = typing.Literal["nearest_even", "nearest_away", "toward_zero", "stochastic"]
_ROUNDINGS: tuple[str, ...] = typing.get_args(Rounding)
E8M0_NAN = 255
_NARROW = [dtype for dtype in DType if bit_width(dtype) <= 8 and dtype is not DType.BOOL]


def encode(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    saturate: bool = True,
) -> jax.Array:
    """Rounds floats to a type of at most 8 bits, and gives the bit patterns as uint8.

    Args:
        x: The floats, which are taken as float32. NaN becomes zero in a type that has no NaN.
        dtype: The type. float8_e8m0fnu only rounds to nearest, with ties up, and has no sign:
            negative numbers become NaN.
        rounding: "nearest_even", "nearest_away", "toward_zero" or "stochastic".
        key: A PRNG key, for stochastic rounding.
        saturate: If false, what is out of range becomes Inf or NaN, where the type has one.

    >>> encode(jnp.array([0.3, -100.0]), "float6_e2m3fn")
    Array([ 2, 63], dtype=uint8)
    """
    dtype, x = _checked_narrow(dtype), jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"encode takes floats, got {x.dtype}; cast them with x.astype('float32')")
    check_rounding(rounding, has_key=key is not None)
    if dtype is DType.FLOAT8_E8M0FNU and rounding not in ("nearest_even", "nearest_away"):
        raise ValueError(f"{dtype} only rounds to nearest, got rounding={rounding!r}")
    return _encode(x, key, dtype, rounding, saturate)


def decode(codes: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """The float32 value of each bit pattern. Bits above the type's width are ignored.

    >>> decode(jnp.array([2, 63]), "float6_e2m3fn")
    Array([ 0.25, -7.5 ], dtype=float32)
    """
    dtype, codes = _checked_narrow(dtype), jnp.asarray(codes)
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(f"decode takes integer bit patterns, as encode gives, got {codes.dtype}")
    return _decode(codes, dtype)


def check_rounding(rounding: str, *, has_key: bool) -> None:
    if rounding not in _ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}; choose from {', '.join(_ROUNDINGS)}")
    if rounding == "stochastic" and not has_key:
        raise ValueError("rounding='stochastic' needs a key; pass key=jax.random.key(0)")
    if rounding != "stochastic" and has_key:
        raise ValueError(f"rounding={rounding!r} uses no key; pass rounding='stochastic' with it")


def _round_to_integer(x: jax.Array, rounding: Rounding, noise: jax.Array | None) -> jax.Array:
    """Rounds to a whole float32. `noise` is uniform in [0, 1), for stochastic rounding."""
    if rounding == "nearest_even":
        return jnp.round(x)
    whole = jnp.trunc(x)
    if rounding == "toward_zero":
        return whole
    fraction = jnp.abs(x - whole)
    away = fraction >= 0.5 if noise is None else noise < fraction
    return jnp.where(away, whole + jnp.sign(x), whole)


def _round_to_float(
    magnitude: jax.Array, info: FloatInfo, rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    """Rounds a magnitude within the range of a narrow float type to one of its values."""
    exponent = (f32.to_bits(magnitude) >> f32.MANTISSA_BITS) - f32.BIAS
    step = jnp.maximum(exponent, 1 - info.bias) - info.mantissa_bits
    steps = _round_to_integer(magnitude * f32.power_of_two(-step), rounding, noise)
    return steps * f32.power_of_two(step)


def encode_float(
    x: jax.Array,
    info: FloatInfo,
    rounding: Rounding = "nearest_even",
    noise: jax.Array | None = None,
    *,
    saturate: bool = True,
) -> jax.Array:
    """NaN becomes the type's NaN, or zero if it has none."""
    largest = info.largest
    if not saturate and info.nan_code is not None:  # the next code up is Inf or NaN
        largest += 2.0 ** (math.floor(math.log2(largest)) - info.mantissa_bits)
    width, shift = info.bits - 1, f32.MANTISSA_BITS - info.mantissa_bits
    magnitude = f32.magnitude_bits(x)
    bits = jnp.minimum(magnitude, np.float32(largest).view(np.int32))
    if rounding != "nearest_even":
        bits = f32.to_bits(_round_to_float(f32.from_bits(bits), info, rounding, noise))

    # Rounds by adding a magic number, whose last bit is one step of the narrow type at this
    # exponent. Its low bits count the codes of lower exponents, so the sum's low byte is the code.
    lowest = f32.BIAS + 1 - info.bias
    exponent = jnp.maximum(bits >> f32.MANTISSA_BITS, lowest)
    magic = exponent * ((1 << f32.MANTISSA_BITS) + (1 << info.mantissa_bits)) + (
        (shift << f32.MANTISSA_BITS) - (lowest << info.mantissa_bits)
    )
    code = f32.to_bits(f32.from_bits(bits) + f32.from_bits(magic)) & 0xFF

    signed = code | ((f32.to_bits(x) >> 31) & (1 << width))
    if not info.has_negative_zero:
        signed = jnp.where(code == 0, 0, signed)
    return jnp.where(magnitude > f32.INF, info.nan_code or 0, signed)


def decode_float(codes: jax.Array, info: FloatInfo) -> jax.Array:
    width, shift = info.bits - 1, f32.MANTISSA_BITS - info.mantissa_bits
    magnitude = codes & ((1 << width) - 1)
    normal = (magnitude << shift) + ((f32.BIAS - info.bias) << f32.MANTISSA_BITS)
    step = np.float32(2.0 ** (1 - info.bias - info.mantissa_bits))
    subnormal = f32.to_bits(magnitude.astype(jnp.float32) * step)
    bits = jnp.where(magnitude < (1 << info.mantissa_bits), subnormal, normal)
    if info.has_inf:
        inf_code = ((1 << info.exponent_bits) - 1) << info.mantissa_bits
        bits = jnp.where(magnitude == inf_code, f32.INF, bits)
    bits |= (codes >> width) << 31
    if info.nan_code is not None:
        bits = jnp.where(is_nan_code(codes, info), f32.NAN, bits)
    return f32.from_bits(bits)


def is_nan_code(codes: jax.Array, info: FloatInfo) -> jax.Array:
    if not info.has_negative_zero:
        return jnp.equal(codes, 1 << (info.bits - 1))
    magnitude = codes & ((1 << (info.bits - 1)) - 1)
    if info.has_inf:
        return magnitude > ((1 << info.exponent_bits) - 1) << info.mantissa_bits
    return magnitude == (1 << (info.bits - 1)) - 1


def encode_integer(
    x: jax.Array,
    low: int | jax.Array,
    high: int | jax.Array,
    rounding: Rounding = "nearest_even",
    noise: jax.Array | None = None,
) -> jax.Array:
    """The int32 nearest `x` in [low, high], which must lie within 2**22. NaN counts as zero."""
    x = f32.zero_nan(x)
    if rounding != "nearest_even":
        x = _round_to_integer(x, rounding, noise)
    # Rounds by adding a magic number, whose last bit is worth one. The sum's bits then count up.
    magic = np.float32(1.5 * 2**f32.MANTISSA_BITS)
    zero = int(magic.view(np.int32))
    return jnp.clip(f32.to_bits(x + magic), zero + low, zero + high) - zero


def sign_extended(codes: jax.Array, bits: int) -> jax.Array:
    return (codes << (32 - bits)) >> (32 - bits)


def decode_integer(codes: jax.Array, bits: int, signed: bool) -> jax.Array:
    return (sign_extended(codes, bits) if signed else codes).astype(jnp.float32)


def decode_e8m0(codes: jax.Array) -> jax.Array:
    """Code 0 gives the subnormal 2**-127, which XLA's arithmetic would treat as zero."""
    bits = jnp.maximum(codes << f32.MANTISSA_BITS, 1 << (f32.MANTISSA_BITS - 1))
    return f32.from_bits(jnp.where(codes == E8M0_NAN, f32.NAN, bits))


def encode_e8m0(x: jax.Array, *, saturate: bool = True) -> jax.Array:
    """The nearest power of two, ties up. NaN and negative numbers become NaN."""
    bits = f32.to_bits(x)
    magnitude, half = bits & f32.MAGNITUDE, 1 << (f32.MANTISSA_BITS - 1)
    codes = (jnp.minimum(magnitude, f32.INF) + half) >> f32.MANTISSA_BITS
    codes = jnp.where(magnitude < half + half // 2, 0, codes)  # 2**-127 is a subnormal
    if saturate:
        codes, bits = jnp.minimum(codes, E8M0_NAN - 1), jnp.where(magnitude == 0, 1, bits)
    return jnp.where((magnitude > f32.INF) | (bits <= 0), E8M0_NAN, codes)


def _checked_narrow(dtype: DTypeLike) -> DType:
    if dtype_of(dtype) not in _NARROW:
        raise ValueError(f"{dtype_of(dtype)} is not narrow; choose from {', '.join(_NARROW)}")
    return dtype_of(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _encode(
    x: jax.Array, key: jax.Array | None, dtype: DType, rounding: Rounding, saturate: bool
) -> jax.Array:
    x, bits = f32.widen(x), bit_width(dtype)
    noise = None if key is None else jax.random.uniform(key, x.shape, jnp.float32)
    if dtype is DType.FLOAT8_E8M0FNU:
        codes = encode_e8m0(x, saturate=saturate)
    elif is_floating_point(dtype):
        codes = encode_float(x, float_info(dtype), rounding, noise, saturate=saturate)
    else:
        low = -(1 << bits - 1) if is_signed_integral(dtype) else 0
        codes = encode_integer(x, low, low + (1 << bits) - 1, rounding, noise)
    return (codes & (1 << bits) - 1).astype(np.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _decode(codes: jax.Array, dtype: DType) -> jax.Array:
    codes = codes.astype(jnp.int32) & (1 << bit_width(dtype)) - 1
    if dtype is DType.FLOAT8_E8M0FNU:
        return decode_e8m0(codes)
    if is_floating_point(dtype):
        return decode_float(codes, float_info(dtype))
    return decode_integer(codes, bit_width(dtype), is_signed_integral(dtype))
