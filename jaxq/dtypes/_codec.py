"""The one definition of each narrow encoding, between float32 and int32 bit patterns.

XLA's own casts do not saturate, are slow on a CPU and lack FP6, so these use integer operations.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._rounding import Rounding, round_to_float, round_to_integer
from jaxq.dtypes._table import FloatInfo

E8M0_NAN = 255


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
        bits = f32.to_bits(round_to_float(f32.from_bits(bits), info, rounding, noise))

    # The adder does the rounding: the last bit of the anchor is worth one step of the narrow type
    # at this exponent. Its low bits already count the codes below, so the sum ends in the code.
    lowest = f32.BIAS + 1 - info.bias
    exponent = jnp.maximum(bits >> f32.MANTISSA_BITS, lowest)
    anchor = exponent * ((1 << f32.MANTISSA_BITS) + (1 << info.mantissa_bits)) + (
        (shift << f32.MANTISSA_BITS) - (lowest << info.mantissa_bits)
    )
    code = f32.to_bits(f32.from_bits(bits) + f32.from_bits(anchor)) & 0xFF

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
        x = round_to_integer(x, rounding, noise)
    # The last bit of this sum is worth one, and its bits are in order around the anchor's.
    anchor = np.float32(1.5 * 2**f32.MANTISSA_BITS)
    zero = int(anchor.view(np.int32))
    return jnp.clip(f32.to_bits(x + anchor), zero + low, zero + high) - zero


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
