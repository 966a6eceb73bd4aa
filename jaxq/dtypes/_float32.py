"""Float32 seen as bits. XLA flushes subnormals in arithmetic, but leaves integers alone."""

import jax
import jax.numpy as jnp
from jax import lax

MANTISSA_BITS = 23
BIAS = 127
SIGN = -(2**31)
MAGNITUDE = 0x7FFFFFFF
MANTISSA = 0x007FFFFF
INF = 0x7F800000
NAN = 0x7FC00000
SMALLEST_NORMAL = 2.0**-126
LARGEST = float(jnp.finfo(jnp.float32).max)


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: jax.Array) -> jax.Array:
    return to_bits(x) & MAGNITUDE


def power_of_two(exponent: jax.Array) -> jax.Array:
    """2**exponent for -126 <= exponent <= 127. `jnp.exp2` is inexact before JAX 0.12."""
    return from_bits((exponent + BIAS) << MANTISSA_BITS)


def zero_nan(x: jax.Array) -> jax.Array:
    """Replaces NaN with 0. It uses `x` once, as JAX 0.10 does not fuse a division used twice."""
    bits = to_bits(x)
    return from_bits(jnp.where(bits & MAGNITUDE > INF, 0, bits))


def opaque(x: jax.Array) -> jax.Array:
    """The identity, but XLA does not regroup arithmetic across it.

    Each use needs a row in `tests/test_guards.py`, which names a test that fails without it.
    """
    return jnp.where(x == x, x, jnp.nan)


def unfused(x: jax.Array) -> jax.Array:
    """As `opaque`, for a float32 product that a sum must not turn into a fused multiply-add.

    LLVM drops a test for NaN where it can rule that out, as for an integer times a constant. It
    keeps this test for one NaN's bits.
    """
    return jnp.where(to_bits(x) == 0x7FC00001, jnp.nan, x)


def widen(x: jax.Array) -> jax.Array:
    """`x` as float32. A plain cast lets XLA skip the rounding of whatever computed `x`."""
    if x.dtype == jnp.bfloat16:
        return from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16)
    return (opaque(x) if x.dtype == jnp.float16 else x).astype(jnp.float32)
