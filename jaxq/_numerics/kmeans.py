"""Learning a table: k-means on the scaled values of each matrix, for the least squared error.

A GPU scatters in no fixed order, so only integers are scattered: their sums do not depend on it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import remove_scale
from jaxq._numerics.scales import Scales, block_amax, total_scale
from jaxq._numerics.slabs import Slabs
from jaxq.dtypes import _float32 as f32


def cluster(values: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` centroids for distinct values in increasing order, and each one's cluster."""
    values, count = values.astype(np.float64), min(count, len(values))
    mass, first, second = (np.append(0, np.cumsum(weights * values**n)) for n in range(3))

    def cost(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        spread = (first[end] - first[start]) ** 2 / np.maximum(mass[end] - mass[start], 1e-300)
        return second[end] - second[start] - spread

    # With `clusters` of them, the least error of each prefix, and where its last cluster starts.
    ends = np.arange(len(values) + 1)
    least, starts = cost(0 * ends, ends), np.zeros((count, len(ends) + 1), np.intp)
    for clusters in range(1, count):
        before, least, start = least, np.full(len(ends), np.inf), starts[clusters]
        start[: clusters + 1], start[-1] = clusters, len(values) - 1
        # A longer prefix never starts its last cluster earlier, so its neighbours bound the search.
        for level in reversed(range((len(values) - clusters).bit_length())):
            end = ends[clusters + (1 << level) :: 2 << level]
            low = start[end - (1 << level)]
            high = np.minimum(start[np.minimum(end + (1 << level), len(ends))], end - 1)
            offsets = np.append(0, np.cumsum(high - low + 1))
            owner = np.repeat(np.arange(len(end)), high - low + 1)
            tried = np.arange(offsets[-1]) - offsets[owner] + low[owner]
            errors = before[tried] + cost(tried, end[owner])
            least[end] = np.minimum.reduceat(errors, offsets[:-1])
            best = np.where(errors == least[end][owner], tried, len(ends))
            start[end] = np.minimum.reduceat(best, offsets[:-1])
    cuts = [len(values)]
    for start in starts[::-1]:
        cuts.insert(0, int(start[cuts[0]]))
    centroids = np.add.reduceat(weights * values, cuts[:-1]) / np.diff(mass[cuts])
    return centroids, np.repeat(np.arange(count), np.diff(cuts))


_BINS = 8192  # Lloyd's steps run on a histogram, so that the weights are read once
_DIGIT = 15  # bits. A value's mass has two digits, and a sum has four
_CHUNK = 1 << (32 - _DIGIT)  # so many digits can be summed in uint32
_STEPS = 32
_ZERO_MAY_COST, _BYTES_MAY_COST = 1.1, 1.02  # times the squared error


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

    peaks = jnp.abs(scaled(x.largest(amax, block), scales))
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
        own = [n if a in stack else 1 for a, n in enumerate(y.shape)]
        rows = (
            jnp.moveaxis(z, stack, range(len(stack))).reshape(math.prod(own), -1)
            for z in (exact.multiply(values, exact.divide(1.0, peak)), weights)
        )
        return jax.vmap(_histogram)(*rows).reshape(*own, -1)

    digits = x.map(histograms, scales, peak, weights, importance, combine=jnp.add)
    start = None if scales.table is None else scales.table.reshape(-1, count)
    tables = jax.vmap(functools.partial(_centroids, count))(
        digits.reshape(-1, 4, _BINS, 2), peak.ravel(), start
    )
    return scales._replace(table=tables.reshape(*cells, count))


def _histogram(values: jax.Array, weights: jax.Array) -> jax.Array:
    """[4, bins, 2]: the digits of each bin's mass, and of its moment about the bin's lower edge.

    Values run from -1 to 1 and weights from 0 to 1. Nothing overflows up to 2**33 values.
    """
    shape = -(-values.size // _CHUNK), jax.core.min_dim(values.size, _CHUNK)
    padding = [(0, math.prod(shape) - values.size, 0)]
    values, weights = (
        lax.pad(z, jnp.float32(0), padding).reshape(shape) for z in (values, weights)
    )
    # Rounding up keeps the lightest values, for the entries that heavy ones leave free.
    mass = jnp.ceil(jnp.minimum(weights * 4.0**_DIGIT, 4.0**_DIGIT - 64))
    mass = jnp.where(jnp.isfinite(values), mass, 0)
    places = jnp.clip(f32.zero_nan(values), -1, 1) * (_BINS // 2)
    edges = jnp.minimum(jnp.floor(places), _BINS // 2 - 1)
    wholes = (z.astype(jnp.int32) for z in (mass, mass * (places - edges)))
    digits = jnp.stack([d for z in wholes for d in (z & (1 << _DIGIT) - 1, z >> _DIGIT)], -1)
    add_up = functools.partial(jax.ops.segment_sum, num_segments=_BINS)
    sums = jax.vmap(add_up)(digits.astype(jnp.uint32), edges.astype(jnp.int32) + _BINS // 2)
    low, high = jnp.unstack(sums.reshape(-1, _BINS, 2, 2), axis=-1)
    return jnp.stack([d.sum(0, dtype=jnp.uint32) for d in _carried([low, high, 0, 0])])


def _carried(digits: Sequence[Any]) -> list[jax.Array]:
    """The same number with each digit in range, which is the same however it was added up."""
    result = list(digits)
    for i in range(len(result) - 1):
        result[i + 1] += result[i] >> _DIGIT
        result[i] &= (1 << _DIGIT) - 1
    return result


def _centroids(
    count: int, digits: jax.Array, peak: jax.Array, start: jax.Array | None
) -> jax.Array:
    parts = enumerate(_carried(jnp.unstack(digits)), -2)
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

    start = means[_companded(sums[:, 0], count)] if start is None else start
    free = lax.fori_loop(0, _STEPS, step, start)
    zeroed = lax.fori_loop(0, 2 * _STEPS, lambda i, table: _with_zero(step(i, table)), free)
    table = jnp.where(error(zeroed) < _ZERO_MAY_COST * error(free), zeroed, free)
    if count != 16:
        return table
    in_bytes = _in_bytes(table)
    return jnp.where(error(in_bytes) < _BYTES_MAY_COST * error(table), in_bytes, table)


def _segment_tree(sums: jax.Array) -> jax.Array:
    """Node `i` is the sum of nodes `2 * i` and `2 * i + 1`, and the bins are the last half."""

    def pair_up(_: int, tree: jax.Array) -> jax.Array:
        return jnp.concatenate([tree[::2] + tree[1::2], sums])

    return lax.fori_loop(0, _BINS.bit_length() - 1, pair_up, jnp.pad(sums, [(_BINS, 0), (0, 0)]))


def _sums_between(tree: jax.Array, borders: jax.Array) -> jax.Array:
    """Of each run of bins. Differences of a cumulative sum would lose the light runs."""
    ends = jnp.pad(borders, 1, constant_values=(0, _BINS))[:, None] + _BINS
    levels = jnp.arange(_BINS.bit_length(), dtype=jnp.int32)
    start, stop = -(-ends[:-1] >> levels), ends[1:] >> levels
    # At each level, a run takes the node at either end whose sibling lies outside it.
    nodes = jnp.stack([start, stop - 1])
    is_taken = (jnp.stack([start, stop]) & 1 == 1) & (start < stop)
    return jnp.where(is_taken[..., None], tree.take(nodes, 0, mode="clip"), 0).sum((0, 2))


def _with_zero(table: jax.Array) -> jax.Array:
    """Tiny weights then stay tiny, which helps a model more than their error shows."""
    return jnp.where(jnp.arange(len(table)) == jnp.abs(table).argmin(), 0, table)


def _in_bytes(table: jax.Array) -> jax.Array:
    """Exact multiples of the peak over 127, which AVX2 looks up as fast as it decodes int4."""
    step = f32.from_bits(f32.to_bits(jnp.abs(table).max() / 127) & ~0x7F)
    return jnp.round(table / step) * step


def _means(sums: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    return jnp.where(sums[:, 0] > 0, sums[:, 1] / sums[:, 0], otherwise)


def _companded(mass: jax.Array, count: int) -> jax.Array:
    """Bins spaced by the cube root of the density, which is best for many entries (Panter-Dite).

    They all have mass, and none is taken twice unless every such bin is taken.
    """
    roots, used = jnp.cbrt(mass), jnp.cumsum(mass > 0, dtype=jnp.int32)
    spread = jnp.minimum(count, jnp.maximum(used[-1], 1))
    shares = lax.fori_loop(
        0, _STEPS, lambda _, shares: jnp.minimum(shares, shares.sum() / spread), roots
    )
    total, steps = jnp.cumsum(shares), jnp.arange(count, dtype=jnp.int32)
    ranks = used[jnp.searchsorted(total, (steps.astype(jnp.float32) + 0.5) / count * total[-1])]
    ranks = jnp.minimum(lax.cummax(ranks - steps), used[-1] - count + 1) + steps
    return jnp.searchsorted(used, jnp.maximum(ranks, 1))
