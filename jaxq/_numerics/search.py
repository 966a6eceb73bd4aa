"""`scaling="mse"`: tries other scales for each block, and keeps the one with the least error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxq._formats.format import Format, element_of, has_e8m0_scale
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import Coder
from jaxq._numerics.kmeans import with_table
from jaxq._numerics.scales import (
    Scales,
    Scaling,
    block_range,
    choose_scales,
    representable,
    resolve_scaling,
    scale_value,
    store_scale,
    total_scale,
)
from jaxq._numerics.slabs import Slabs
from jaxq.dtypes._codec import E8M0_NAN, encode_integer

# Ratios to the default scale, in sixteenths of an octave. Smaller ones clip the largest values.
_CLIPPING = [-32, -25, -20, -16, -13, -10, -8, *range(-6, 0)]
_INTEGER_STEPS = [*_CLIPPING, 0, 1]
_FLOAT_STEPS = [*_CLIPPING[4:], *range(16)]  # an octave up aligns the values in every way
_FINE_STEPS = [-1 / 2, 1 / 2, -1 / 4, 1 / 4]
# A candidate must win by more than the rounding error of the sums that are compared.
_MARGIN = 1 - 2.0**-13
# Errors in smaller blocks would be subnormal, and so flushed.
_SMALLEST_PEAK = 2.0**-90


def fit_scales(
    x: jax.Array | Slabs,
    format: Format,
    block: Shape,
    scaling: Scaling,
    dtype: DTypeLike,
    stack: Shape,
    importance: jax.Array | None = None,
    tensor_scale: jax.Array | None = None,
) -> Scales:
    """The scales, and any tables, for float32 `x`, which will be decoded to `dtype`.

    Each index of the `stack` axes has a table. `importance` broadcasts against `x`, and weighs
    each squared error in a search.
    """
    slabs = x if isinstance(x, Slabs) else Slabs(x)

    def learn(scales: Scales) -> Scales:
        return with_table(slabs, scales, format, block, stack, importance)

    def search(x: jax.Array, scales: Scales, importance: jax.Array | None) -> Scales:
        return _searched(x, scales, format, block, dtype, importance)

    rule = resolve_scaling(None, format) if scaling == "mse" else scaling
    default = choose_scales(slabs.source, format, block, rule, tensor_scale, slabs.largest)
    if scaling != "mse":
        return learn(default)
    if element_of(format).learned and not has_e8m0_scale(format):
        # With every peak on one side, the table spends fewer entries on the other.
        low, high = slabs.largest(block_range, block)
        sign = _sign(low, high, format)
        turned = store_scale(scale_value(default.scale, format) * sign, format)
        default = default._replace(scale=turned)
    return learn(slabs.map(search, learn(default), importance))


def _searched(
    x: jax.Array,
    default: Scales,
    format: Format,
    block: Shape,
    dtype: DTypeLike,
    importance: jax.Array | None,
) -> Scales:
    low, high = block_range(x, block)
    peak, coder = jnp.maximum(-low, high), Coder(format, "mse")
    units = [x.ndim + a for a, extent in enumerate(block) if extent == 1]
    inner = tuple(range(x.ndim, 2 * x.ndim - len(units)))
    unit = jnp.expand_dims(exact.divide(1.0, jnp.clip(peak, _SMALLEST_PEAK, 2.0**120)), inner)

    def by_block(entries: jax.Array) -> jax.Array:
        """[*grid, *block]. A CPU sums the last axes five times as fast as any others."""
        pairs = blocks.to_blocks(jnp.broadcast_to(entries, x.shape), block)
        return pairs.transpose(*range(0, pairs.ndim, 2), *range(1, pairs.ndim, 2)).squeeze(units)

    # The weights also leave out the padding of a short block, which one bit cannot decode to zero.
    wanted, weights = by_block(x), by_block(jnp.float32(1) if importance is None else importance)

    def error(scales: Scales) -> jax.Array:
        each = jax.tree.map(lambda grid: jnp.expand_dims(grid, inner), scales)
        decoded = exact.saturate(coder.decode(coder.encode(wanted, each), each), dtype)
        return (((wanted - exact.rounded(dtype, decoded)) * unit) ** 2 * weights).sum(inner)

    def improve(state: Any, candidate: Callable[[Scales, Any], Scales], choices: Any) -> Any:
        def attempt(state: Any, choice: Any) -> tuple[Any, None]:
            best, least = state
            trial = lax.optimization_barrier(candidate(best, choice))
            trial_error = error(trial)
            wins = (trial_error < least * _MARGIN) & (peak > _SMALLEST_PEAK)
            grids = jax.tree.map(
                lambda new, old: jnp.where(wins, new, old),
                (*trial[:2], trial_error),
                (*best[:2], least),
            )
            return (best._replace(scale=grids[0], zero_point=grids[1]), grids[2]), None

        return lax.scan(attempt, state, choices)[0]

    state = default, error(default)
    if has_e8m0_scale(format):
        moves = np.array([1, -1, -2][: 2 if coder.element.bits > 3 else 3], np.int32)
        return improve(state, lambda _, move: _neighbour(default, move), moves)[0]
    steps = _INTEGER_STEPS if coder.element.is_integer else _FLOAT_STEPS
    if format.asymmetric:
        choices = np.repeat(_ratios(steps), 2), np.tile(np.array([-0.5, 0.5], "f4"), len(steps))
        middle = low / 2 + high / 2

        def recentered(_: Scales, choice: Any) -> Scales:
            return _centered_on(middle, _rescaled(default, choice[0], format), choice[1], format)

        state = improve(state, recentered, choices)
    else:
        sign = 1.0 if coder.element.learned else _sign(low, high, format)
        state = improve(state, lambda _, r: _rescaled(default, sign * r, format), _ratios(steps))
    return improve(state, lambda best, r: _rescaled(best, r, format), _ratios(_FINE_STEPS))[0]


def _ratios(steps: list[Any]) -> np.ndarray:
    return np.exp2(np.array(steps) / 16).astype(np.float32)


def _sign(low: jax.Array, high: jax.Array, format: Format) -> jax.Array | float:
    """Turns each block's peak to the side with more codes: negative, or positive in a table."""
    element = element_of(format)
    if element.floating or (element.is_integer and element.bits == 1):
        return 1.0
    return jnp.where((high > -low) == element.is_integer, -1.0, 1.0).astype(jnp.float32)


def _rescaled(scales: Scales, ratio: jax.Array, format: Format) -> Scales:
    scale = exact.multiply(scale_value(scales.scale, format), ratio)
    scale = jnp.copysign(representable(jnp.abs(scale), format), scale)
    return scales._replace(scale=store_scale(scale, format))


def _centered_on(middle: jax.Array, scales: Scales, nudge: jax.Array, format: Format) -> Scales:
    """With one of the two zero points that put `middle` nearest to the middle of the codes."""
    element = element_of(format)
    steps = exact.divide(middle, total_scale(scales.scale, scales.tensor_scale, format))
    ideal = (element.lowest + element.highest) / 2 + nudge - steps
    zero_point = encode_integer(ideal, element.lowest, element.highest)
    assert scales.zero_point is not None
    return scales._replace(zero_point=zero_point.astype(scales.zero_point.dtype))


def _neighbour(scales: Scales, move: jax.Array) -> Scales:
    codes = jnp.clip(scales.scale.astype(jnp.int32) + move, 0, E8M0_NAN - 1)
    return scales._replace(scale=codes.astype(jnp.uint8))
