"""A CPU's float32 division, for GPUs and TPUs, whose own can be off in the last bits."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq.dtypes import _float32 as f32

_LEADING_ONE = 1 << f32.MANTISSA_BITS
_ALL_ONES = f32.INF >> f32.MANTISSA_BITS


@functools.partial(jax.jit, static_argnums=2)  # traced once for each shape
def rounded_quotient(
    x: jax.Array, y: jax.Array, reciprocal: Callable[[jax.Array], jax.Array] = jnp.reciprocal
) -> jax.Array:
    """x / y to nearest, with subnormals as zeros, if `reciprocal` is within 2**-18 of the truth."""
    x_bits, y_bits = f32.to_bits(x), f32.to_bits(y)
    top, bottom = (bits & f32.MANTISSA | _LEADING_ONE for bits in (x_bits, y_bits))
    x_exponent, y_exponent = (bits >> f32.MANTISSA_BITS & _ALL_ONES for bits in (x_bits, y_bits))
    shift = (top < bottom).astype(jnp.int32)
    mantissa = _nearest_ratio(top << shift, bottom, reciprocal(bottom.astype(jnp.float32)))
    exponent = x_exponent - y_exponent + f32.BIAS - shift
    bits = exponent << f32.MANTISSA_BITS | mantissa & f32.MANTISSA

    is_zero = (x_exponent == 0) | (y_exponent == _ALL_ONES)
    is_inf = (x_exponent == _ALL_ONES) | (y_exponent == 0)
    bits = jnp.where(is_zero | (exponent <= 0), 0, bits)
    bits = jnp.where(is_inf | (exponent >= _ALL_ONES), f32.INF, bits) | (x_bits ^ y_bits) & f32.SIGN
    return f32.from_bits(jnp.where(is_zero & is_inf | jnp.isnan(x) | jnp.isnan(y), f32.NAN, bits))


def _nearest_ratio(top: jax.Array, bottom: jax.Array, inverse: jax.Array) -> jax.Array:
    """The integer nearest to top * 2**23 / bottom, which is never a tie and never 2**24."""
    guess = (top.astype(jnp.float32) * (inverse * _LEADING_ONE)).astype(jnp.int32)
    # Both terms wrap around. Their difference is small, so it is exact all the same.
    remainder = (top << f32.MANTISSA_BITS) - guess * bottom
    step = jnp.floor(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    return guess + step + (2 * (remainder - step * bottom) > bottom)
