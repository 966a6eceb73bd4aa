"""Float32 arithmetic that XLA performs as written, eagerly and under `jit`, in every version."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.dtypes import _float32 as f32


def opaque(x: jax.Array) -> jax.Array:
    """Hides where `x` came from, so that XLA neither regroups it nor fuses it into an FMA."""
    return jnp.where(x == x, x, jnp.nan)


def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """True division. XLA turns a constant or broadcast divisor into a reciprocal."""
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)
    return opaque(x) / jnp.where(x == x, y, x)


def widen(x: jax.Array) -> jax.Array:
    """`x` as float32. A plain cast lets XLA skip the rounding of whatever computed `x`."""
    if x.dtype == jnp.bfloat16:
        return f32.from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16)
    return (opaque(x) if x.dtype == jnp.float16 else x).astype(jnp.float32)


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clips to the finite range of `dtype`, keeping NaN and subnormals."""
    largest = min(float(jnp.finfo(dtype).max), f32.LARGEST)
    return jnp.where(jnp.abs(x) > largest, jnp.copysign(jnp.float32(largest), x), x)


def divide_by_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x / 2**exponent, for |exponent| <= 127 and finite x, which may be subnormal.

    A result below 2**-126 is only known to be that small.
    """
    magnitude = f32.to_bits(x) & f32.MAGNITUDE
    renormalized = f32.to_bits(magnitude.astype(jnp.float32)) - (149 << f32.MANTISSA_BITS)
    bits = jnp.where(magnitude <= f32.MANTISSA, renormalized, magnitude)
    shift = exponent << f32.MANTISSA_BITS
    bits = jnp.clip(bits, shift, f32.INF + jnp.minimum(shift, 0)) - shift
    return f32.from_bits(bits | (f32.to_bits(x) & f32.SIGN))


def multiply_by_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x * 2**exponent, for |exponent| <= 127 and an element x. The result may be subnormal."""
    halved = jnp.where(exponent < -126, x * 0.5, x)
    normal = halved * f32.power_of_two(jnp.maximum(exponent, -126))
    units = jnp.abs(x) * f32.power_of_two(jnp.minimum(exponent, -100) + 149)
    subnormal = f32.from_bits(jnp.round(units).astype(jnp.int32) | (f32.to_bits(x) & f32.SIGN))
    return jnp.where(jnp.abs(normal) < f32.SMALLEST_NORMAL, subnormal, normal)
