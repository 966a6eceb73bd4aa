"""Scales and codebooks with the least squared error.

`scaling="mse"` tries other scales for each block, and keeps the best. A learned table comes from
k-means (Lloyd's algorithm) on a histogram of each matrix's scaled values. A GPU scatters in no
fixed order, so the histogram holds integers, whose sums do not depend on it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxq._formats.format import Format, element_of, has_e8m0_scale
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import Coder, remove_scale
from jaxq._numerics.scales import (
    Scales,
    Scaling,
    block_amax,
    block_range,
    choose_scales,
    clip_scale,
    resolve_scaling,
    scale_value,
    store_scale,
    total_scale,
)
from jaxq._numerics.slabs import Slabs
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import E8M0_NAN, encode_integer

# Ratios to the default scale, in sixteenths of an octave. Smaller ones clip the largest values.
_CLIPPING = [-32, -25, -20, -16, -13, -10, -8, *range(-6, 0)]
_INTEGER_STEPS = [*_CLIPPING, 0, 1]
_FLOAT_STEPS = [*_CLIPPING[4:], *range(16)]  # one octave covers every offset of a float grid
_FINE_STEPS = [-1 / 2, 1 / 2, -1 / 4, 1 / 4]
# A candidate must win by more than the rounding error of the sums that are compared.
_MARGIN = 1 - 2.0**-13
# Errors in smaller blocks would be subnormal, and so flushed.
_SMALLEST_PEAK = 2.0**-90

_BINS = 8192  # of the histogram
_DIGIT = 15  # bits. A value's weight is two such digits, and a bin's sum is four
_CHUNK = 1 << (32 - _DIGIT)  # so many digits can be summed in uint32
_ITERATIONS = 32
# How many times the squared error may grow for a table with a zero, and for one of int8 multiples.
_ZERO_TOLERANCE, _INT8_TOLERANCE = 1.1, 1.02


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

    rule = resolve_scaling(None, format) if scaling == "mse" else scaling
    default = choose_scales(slabs, format, block, rule, tensor_scale)
    if scaling != "mse":
        return learn(default)
    if element_of(format).learned and not has_e8m0_scale(format):
        # With every peak on one side, the table spends fewer entries on the other.
        low, high = slabs.reduce_blocks(block_range, block)
        sign = _scale_sign(low, high, format)
        signed = store_scale(scale_value(default.scale, format) * sign, format)
        default = default._replace(scale=signed)
    search = functools.partial(_search_scales, format, block, dtype)
    return learn(slabs.map(search, learn(default), importance))


def with_table(
    x: Slabs,
    scales: Scales,
    format: Format,
    block: Shape,
    stack: Shape,
    importance: jax.Array | None = None,
    amax: Callable[[jax.Array, Shape], jax.Array] = block_amax,
) -> Scales:
    """The scales with a table for each index of the `stack` axes, if the format has one.

    A table that they already have is where the search starts. Blocks whose `amax` is not
    finite do not count.
    """
    if not element_of(format).learned:
        return scales
    count, stack = 1 << element_of(format).bits, tuple(a for a in stack if block[a] == 1)
    shape, within = x.source.shape, [a for a in range(len(block)) if a not in stack]
    cells = [n if a in stack else 1 for a, n in enumerate(shape)]
    if not x.source.size:
        return scales._replace(table=jnp.zeros((*cells, count), jnp.float32))

    def scaled(y: jax.Array, by: Scales) -> jax.Array:
        return remove_scale(y, by.scale, by.tensor_scale, format, by_reciprocal=False)

    def largest(grid: jax.Array) -> jax.Array:
        return jnp.clip(grid.max(within, keepdims=True), f32.SMALLEST_NORMAL, 2.0**120)

    peaks = jnp.abs(scaled(x.reduce_blocks(amax, block), scales))
    sizes = jnp.abs(total_scale(scales.scale, scales.tensor_scale, format))
    is_finite = jnp.isfinite(peaks) & jnp.isfinite(sizes)
    peak, sizes = largest(jnp.where(is_finite, peaks, 0)), jnp.where(is_finite, sizes, 0)
    weights = exact.divide(sizes, largest(sizes)) ** 2
    if importance is not None:
        weights /= largest(weights * block_amax(jnp.broadcast_to(importance, shape), block))

    def histograms(
        y: jax.Array, by: Scales, peak: jax.Array, weights: jax.Array, importance: jax.Array | None
    ) -> jax.Array:
        values = blocks.from_blocks(scaled(blocks.to_blocks(y, block), by.per_block()), y.shape)
        weights = blocks.spread(weights, block, y.shape) * (1 if importance is None else importance)
        matrices = [n if a in stack else 1 for a, n in enumerate(y.shape)]
        rows = (
            jnp.moveaxis(z, stack, range(len(stack))).reshape(math.prod(matrices), -1)
            for z in (values * exact.divide(1.0, peak), weights)
        )
        return jax.vmap(_histogram)(*rows).reshape(*matrices, -1)

    digits = x.map(histograms, scales, peak, weights, importance, combine=jnp.add)
    start = None if scales.table is None else scales.table.reshape(-1, count)
    tables = jax.vmap(functools.partial(_centroids, count))(
        digits.reshape(-1, 4, _BINS, 2), peak.ravel(), start
    )
    return scales._replace(table=tables.reshape(*cells, count))


def _search_scales(
    format: Format,
    block: Shape,
    dtype: DTypeLike,
    x: jax.Array,
    default: Scales,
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
        return improve(state, lambda _, move: _shift_exponent(default, move), moves)[0]
    steps = _INTEGER_STEPS if coder.element.is_integer else _FLOAT_STEPS
    if format.asymmetric:
        choices = np.repeat(_ratios(steps), 2), np.tile(np.array([-0.5, 0.5], "f4"), len(steps))
        middle = low / 2 + high / 2

        def recentered(_: Scales, choice: Any) -> Scales:
            return _with_zero_point(
                middle, _rescaled(default, choice[0], format), choice[1], format
            )

        state = improve(state, recentered, choices)
    else:
        sign = 1.0 if coder.element.learned else _scale_sign(low, high, format)
        state = improve(state, lambda _, r: _rescaled(default, sign * r, format), _ratios(steps))
    return improve(state, lambda best, r: _rescaled(best, r, format), _ratios(_FINE_STEPS))[0]


def _ratios(steps: list[Any]) -> np.ndarray:
    return np.exp2(np.array(steps) / 16).astype(np.float32)


def _scale_sign(low: jax.Array, high: jax.Array, format: Format) -> jax.Array | float:
    """Puts each block's peak on the side with more codes: negative, or positive in a table."""
    element = element_of(format)
    if element.floating or (element.is_integer and element.bits == 1):
        return 1.0
    return jnp.where((high > -low) == element.is_integer, -1.0, 1.0).astype(jnp.float32)


def _rescaled(scales: Scales, ratio: jax.Array, format: Format) -> Scales:
    scale = scale_value(scales.scale, format) * ratio
    scale = jnp.copysign(clip_scale(jnp.abs(scale), format), scale)
    return scales._replace(scale=store_scale(scale, format))


def _with_zero_point(middle: jax.Array, scales: Scales, nudge: jax.Array, format: Format) -> Scales:
    """With one of the two zero points that put `middle` nearest to the middle of the codes."""
    element = element_of(format)
    steps = exact.divide(middle, total_scale(scales.scale, scales.tensor_scale, format))
    ideal = (element.lowest + element.highest) / 2 + nudge - steps
    zero_point = encode_integer(ideal, element.lowest, element.highest)
    assert scales.zero_point is not None
    return scales._replace(zero_point=zero_point.astype(scales.zero_point.dtype))


def _shift_exponent(scales: Scales, move: jax.Array) -> Scales:
    codes = jnp.clip(scales.scale.astype(jnp.int32) + move, 0, E8M0_NAN - 1)
    return scales._replace(scale=codes.astype(jnp.uint8))


def _histogram(values: jax.Array, weights: jax.Array) -> jax.Array:
    """[4, bins, 2]: the digits of each bin's mass, and of its moment about the bin's lower edge.

    Values run from -1 to 1 and weights from 0 to 1. Nothing overflows up to 2**33 values.
    """
    shape = -(-values.size // _CHUNK), jax.core.min_dim(values.size, _CHUNK)
    padding = [(0, math.prod(shape) - values.size, 0)]
    values, weights = (
        lax.pad(z, jnp.float32(0), padding).reshape(shape) for z in (values, weights)
    )
    # Rounds up, so that values of tiny weight can still claim entries that nothing else needs.
    mass = jnp.ceil(jnp.minimum(weights * 4.0**_DIGIT, 4.0**_DIGIT - 64))
    mass = jnp.where(jnp.isfinite(values), mass, 0)
    places = jnp.clip(f32.zero_nan(values), -1, 1) * (_BINS // 2)
    edges = jnp.minimum(jnp.floor(places), _BINS // 2 - 1)
    integers = (z.astype(jnp.int32) for z in (mass, mass * (places - edges)))
    digits = jnp.stack([d for z in integers for d in (z & (1 << _DIGIT) - 1, z >> _DIGIT)], -1)
    add_up = functools.partial(jax.ops.segment_sum, num_segments=_BINS)
    sums = jax.vmap(add_up)(digits.astype(jnp.uint32), edges.astype(jnp.int32) + _BINS // 2)
    low, high = jnp.unstack(sums.reshape(-1, _BINS, 2, 2), axis=-1)
    return jnp.stack([d.sum(0, dtype=jnp.uint32) for d in _propagate_carries([low, high, 0, 0])])


def _propagate_carries(digits: Sequence[Any]) -> list[jax.Array]:
    """Puts each digit in range, so that the digits do not depend on how the sum was split."""
    result = list(digits)
    for i in range(len(result) - 1):
        result[i + 1] += result[i] >> _DIGIT
        result[i] &= (1 << _DIGIT) - 1
    return result


def _centroids(
    count: int, digits: jax.Array, peak: jax.Array, start: jax.Array | None
) -> jax.Array:
    parts = enumerate(_propagate_carries(jnp.unstack(digits)), -2)
    sums = jnp.asarray(sum(d.astype(jnp.float32) * 2.0 ** (_DIGIT * i) for i, d in parts))
    edges = jnp.arange(-_BINS // 2, _BINS // 2, dtype=jnp.float32)
    means = (edges + _means(sums, 0)) / (_BINS // 2) * peak
    sums = jnp.stack([sums[:, 0], sums[:, 0] * means], 1)
    tree = _segment_tree(sums)

    def nearest(table: jax.Array) -> jax.Array:
        return jnp.searchsorted(table[1:] / 2 + table[:-1] / 2, means)

    def step(_: int, table: jax.Array) -> jax.Array:
        borders = jnp.searchsorted(means, table[1:] / 2 + table[:-1] / 2, side="right")
        return jnp.sort(_means(_sums_between(tree, borders), table))

    def error(table: jax.Array) -> jax.Array:
        return (sums[:, 0] * (means - table[nearest(table)]) ** 2).sum()

    start = means[_initial_bins(sums[:, 0], count)] if start is None else start
    free = lax.fori_loop(0, _ITERATIONS, step, start)
    zeroed = lax.fori_loop(0, 2 * _ITERATIONS, lambda i, table: _with_zero(step(i, table)), free)
    table = jnp.where(error(zeroed) < _ZERO_TOLERANCE * error(free), zeroed, free)
    if count != 16:
        return table
    snapped = _int8_multiples(table)
    return jnp.where(error(snapped) < _INT8_TOLERANCE * error(table), snapped, table)


def _segment_tree(sums: jax.Array) -> jax.Array:
    """Node `i` is the sum of nodes `2 * i` and `2 * i + 1`, and the bins are the last half."""

    def pair_up(_: int, tree: jax.Array) -> jax.Array:
        return jnp.concatenate([tree[::2] + tree[1::2], sums])

    return lax.fori_loop(0, _BINS.bit_length() - 1, pair_up, jnp.pad(sums, [(_BINS, 0), (0, 0)]))


def _sums_between(tree: jax.Array, borders: jax.Array) -> jax.Array:
    """Sums of bins between borders. Differences of a cumulative sum would lose small ones."""
    ends = jnp.pad(borders, 1, constant_values=(0, _BINS))[:, None] + _BINS
    levels = jnp.arange(_BINS.bit_length(), dtype=jnp.int32)
    start, stop = -(-ends[:-1] >> levels), ends[1:] >> levels
    # At each level, a run takes the node at either end whose sibling lies outside it.
    nodes = jnp.stack([start, stop - 1])
    is_taken = (jnp.stack([start, stop]) & 1 == 1) & (start < stop)
    return jnp.where(is_taken[..., None], tree.take(nodes, 0, mode="clip"), 0).sum((0, 2))


def _with_zero(table: jax.Array) -> jax.Array:
    """Moves the smallest entry to zero, which helps a model more than the squared error shows."""
    return jnp.where(jnp.arange(len(table)) == jnp.abs(table).argmin(), 0, table)


def _int8_multiples(table: jax.Array) -> jax.Array:
    """Exact multiples of the peak over 127, which AVX2 looks up as fast as it decodes int4."""
    step = f32.from_bits(f32.to_bits(jnp.abs(table).max() / 127) & ~0x7F)
    return jnp.round(table / step) * step


def _means(sums: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    return jnp.where(sums[:, 0] > 0, sums[:, 1] / sums[:, 0], otherwise)


def _initial_bins(mass: jax.Array, count: int) -> jax.Array:
    """Bins spaced by the cube root of the density, which is best for many entries (Panter-Dite).

    No bin is empty, and none is taken twice unless there are too few.
    """
    roots, used = jnp.cbrt(mass), jnp.cumsum(mass > 0, dtype=jnp.int32)
    spread = jnp.minimum(count, jnp.maximum(used[-1], 1))
    shares = lax.fori_loop(
        0, _ITERATIONS, lambda _, shares: jnp.minimum(shares, shares.sum() / spread), roots
    )
    total, steps = jnp.cumsum(shares), jnp.arange(count, dtype=jnp.int32)
    ranks = used[jnp.searchsorted(total, (steps.astype(jnp.float32) + 0.5) / count * total[-1])]
    ranks = jnp.minimum(lax.cummax(ranks - steps), used[-1] - count + 1) + steps
    return jnp.searchsorted(used, jnp.maximum(ranks, 1))
