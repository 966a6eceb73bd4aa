"""The quantization equation in both directions, once the scales are known."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq._formats.element import Element
from jaxq._formats.format import Format, has_e8m0_scale
from jaxq._numerics import exact
from jaxq._numerics.scales import scale_value, total_scale, with_tensor_scale
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import E8M0_NAN


def remove_scale(
    x: jax.Array,
    scale: jax.Array,
    tensor_scale: jax.Array | None,
    format: Format,
    *,
    by_reciprocal: bool,
) -> jax.Array:
    """x / (tensor_scale * scale).

    The two ways to divide differ near ties. NVFP4 and NF4 are defined by the reciprocal.
    """
    if has_e8m0_scale(format):
        return exact.divide_by_power_of_two(x, scale.astype(jnp.int32) - f32.BIAS)
    return remove_float_scale(x, scale_value(scale, format), tensor_scale, by_reciprocal)


def remove_float_scale(
    x: jax.Array, scale: jax.Array, tensor_scale: jax.Array | None, by_reciprocal: bool
) -> jax.Array:
    """`remove_scale`, for a scale that is float32 by now."""
    if not by_reciprocal:
        return exact.divide(x, _nonzero(with_tensor_scale(scale, tensor_scale)))
    numerator = 1.0 if tensor_scale is None else exact.divide(1.0, tensor_scale)
    reciprocal = exact.divide(numerator, _nonzero(scale))
    return f32.opaque(exact.flushed(x)) * f32.opaque(reciprocal)


def apply_scale(
    values: jax.Array, scale: jax.Array, tensor_scale: jax.Array | None, format: Format
) -> jax.Array:
    """values * (tensor_scale * scale)."""
    if has_e8m0_scale(format):
        product = exact.multiply_by_power_of_two(values, scale.astype(jnp.int32) - f32.BIAS)
        return jnp.where(scale == E8M0_NAN, jnp.nan, product)
    return f32.opaque(values) * total_scale(scale, tensor_scale, format)


def saturated(x: jax.Array, values: jax.Array, element: Element, dtype: DTypeLike) -> jax.Array:
    """Scaled `values` within the range of `dtype`. Only a stored infinity stays one."""
    clipped = exact.saturate(x, dtype)
    if element.floating and element.floating.has_inf:
        return jnp.where(jnp.abs(values) == jnp.inf, x, clipped)
    return clipped


def _nonzero(scale: jax.Array) -> jax.Array:
    """Keeps 0 / 0 out of an all-zero block."""
    return jnp.where(jnp.abs(scale) < f32.SMALLEST_NORMAL, 1, scale)
