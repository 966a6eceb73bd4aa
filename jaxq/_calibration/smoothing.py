"""Channel smoothing (Xiao et al., 2022): the weight takes over part of each large input's range."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._calibration.statistics import Statistics
from jaxq._formats.format import Format
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import fake_quantize
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.parts import for_each_matrix
from jaxq.dtypes import _float32 as f32

_STRENGTHS = (0, 0.25, 0.375, 0.5, 0.625, 0.75, 1)
_MOST_OCTAVES = 10
_LEVELS = 127  # of a static int8 scale


def input_scale(w: jax.Array, seen: Statistics, format: Format, axes: Shape) -> jax.Array | None:
    """Powers of two that broadcast against `w`, or None if smoothing helps none of its matrices.

    Each matrix takes the strength with the least expected error in its results, from rounding both
    its weights and its inputs, the latter to int8 with one scale.
    """
    if seen.groups:  # their factors could not move onto the inputs
        return None
    arrays = w, seen.minimum, seen.maximum, seen.mean_square
    factors = _best(*map(replicated, arrays), seen.stack, seen.axes, format, axes)
    if not isinstance(factors, jax.core.Tracer) and (factors == 1).all():
        return None
    return for_each_matrix(Leaves(None, None, input_scale=factors), w.shape, axes).input_scale


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _best(
    w: jax.Array,
    minimum: jax.Array,
    maximum: jax.Array,
    mean_square: jax.Array,
    stack: Shape,
    inputs: Shape,
    format: Format,
    axes: Shape,
) -> jax.Array:
    def like_weight(x: jax.Array) -> jax.Array:
        kept = stack + inputs
        x = x.reshape([w.shape[a] for a in kept] + [1] * (w.ndim - len(kept)))
        return jnp.moveaxis(x, range(len(kept)), kept)

    def by_matrix(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return reduce(x, tuple(a for a in range(w.ndim) if a not in stack), keepdims=True)

    peaks = jnp.maximum(-minimum, maximum).clip(0)
    typical = jnp.nanmedian(jnp.where(peaks > 0, peaks, jnp.nan), -1, keepdims=True)
    octaves = like_weight(jnp.nan_to_num(jnp.log2(peaks / typical)).clip(0))
    w, peaks, squares = f32.widen(lax.stop_gradient(w)), *map(like_weight, (peaks, mean_square))

    def factors_at(strength: Any) -> jax.Array:
        return f32.power_of_two(
            -jnp.round(strength * octaves).clip(0, _MOST_OCTAVES).astype("int32")
        )

    def error(strength: jax.Array) -> jax.Array:
        factors = factors_at(strength)
        step = by_matrix(jnp.max, peaks * factors) / _LEVELS / factors
        of_weights = (fake_quantize(w / factors, format, axis=axes) * factors - w) ** 2 * squares
        return by_matrix(jnp.sum, of_weights + jnp.minimum(step**2 / 12, squares) * w**2)

    strengths = jnp.array(_STRENGTHS, jnp.float32)
    return factors_at(strengths[jnp.nan_to_num(lax.map(error, strengths), nan=jnp.inf).argmin(0)])


def smoothed_hessians(seen: Statistics, factors: jax.Array) -> jax.Array:
    """Those of the inputs times their factors."""
    kept = seen.stack + seen.axes
    own = factors[tuple(slice(None if a in kept else 1) for a in range(factors.ndim))]
    own = jnp.moveaxis(own, kept, range(len(kept))).reshape(seen.minimum.shape)
    return seen.second_moments * own[..., None] * own[..., None, :]
