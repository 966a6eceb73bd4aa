"""SmoothQuant (Xiao et al., 2022): the weight takes over part of each large input's range."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._calibration.matrices import Matrices
from jaxq._calibration.statistics import Statistics, matrices_of
from jaxq._formats.format import Format
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import fake_quantize
from jaxq.dtypes import _float32 as f32

_STRENGTHS = (0, 0.25, 0.375, 0.5, 0.625, 0.75, 1)
_MOST_OCTAVES = 10
_LEVELS = 127  # of a static int8 scale


def smoothing_factors(
    w: jax.Array, seen: Statistics, format: Format, axes: Shape
) -> jax.Array | None:
    """A power of two for each input, [*stack, K, 1], or None if smoothing helps no matrix.

    Each matrix takes the strength with the least expected error in its results, from rounding both
    its weights and its inputs, the latter to int8 with one scale.
    """
    if seen.groups:  # their factors could not move onto the inputs
        return None
    peaks = jnp.maximum(-seen.minimum, seen.maximum).clip(0)
    arrays = map(replicated, (w, peaks[..., None], seen.mean_square[..., None]))
    factors = _best_factors(*arrays, matrices_of(seen), format, axes)
    return factors if isinstance(factors, jax.core.Tracer) or (factors != 1).any() else None


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _best_factors(
    w: jax.Array,
    peaks: jax.Array,
    squares: jax.Array,
    matrices: Matrices,
    format: Format,
    axes: Shape,
) -> jax.Array:
    typical = jnp.nanmedian(jnp.where(peaks > 0, peaks, jnp.nan), -2, keepdims=True)
    octaves = jnp.nan_to_num(jnp.log2(peaks / typical)).clip(0)
    w, squares = f32.widen(lax.stop_gradient(w)), matrices.unflatten(squares)

    def factors_at(strength: jax.Array) -> jax.Array:
        exponents = jnp.round(strength * octaves).clip(0, _MOST_OCTAVES)
        return f32.power_of_two(-exponents.astype(jnp.int32))

    def error(strength: jax.Array) -> jax.Array:
        factors = factors_at(strength)
        step = (peaks * factors).max(-2, keepdims=True) / _LEVELS / factors
        factors, step = matrices.unflatten(factors), matrices.unflatten(step)
        of_weights = (fake_quantize(w / factors, format, axis=axes) * factors - w) ** 2 * squares
        of_inputs = jnp.minimum(step**2 / 12, squares) * w**2
        return (of_weights + of_inputs).sum(matrices.inputs + matrices.outputs)

    strengths = jnp.array(_STRENGTHS, jnp.float32)
    best = jnp.nan_to_num(lax.map(error, strengths), nan=jnp.inf).argmin(0)
    return factors_at(strengths[best][..., None, None])
