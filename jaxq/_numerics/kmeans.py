"""Learning a table: k-means on the scaled values of each matrix, for the least squared error."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scaled import remove_scale
from jaxq._numerics.scales import Scales, total_scale
from jaxq.dtypes import _float32 as f32

_BINS = 8192  # Lloyd's steps run on a histogram, so that the weights are read once
_STEPS = 32
_ZERO_MAY_COST, _BYTES_MAY_COST = 1.1, 1.02  # times the squared error


def with_table(
    x: jax.Array,
    scales: Scales,
    format: Format,
    block: Shape,
    stack: Shape,
    importance: jax.Array | None = None,
) -> Scales:
    """The scales with a table for each index of the `stack` axes, if the format has one.

    A table that they already have is where the search starts.
    """
    if not element_of(format).learned:
        return scales
    count, stack = 1 << element_of(format).bits, tuple(a for a in stack if block[a] == 1)
    cells = [n if a in stack else 1 for a, n in enumerate(x.shape)]
    if not x.size:
        return scales._replace(table=jnp.zeros((*cells, count), jnp.float32))

    def by_matrix(y: jax.Array) -> jax.Array:
        y = jnp.moveaxis(jnp.broadcast_to(y, x.shape), stack, range(len(stack)))
        return y.reshape(math.prod(cells), -1)

    each = scales.per_block()
    scaled = remove_scale(
        blocks.to_blocks(x, block), each.scale, each.tensor_scale, format, by_reciprocal=False
    )
    size = jnp.abs(total_scale(scales.scale, scales.tensor_scale, format))
    values = by_matrix(blocks.from_blocks(scaled, x.shape))
    sizes = by_matrix(blocks.spread(size, block, x.shape))
    is_finite = jnp.isfinite(values) & jnp.isfinite(sizes)
    values, sizes = jnp.where(is_finite, values, 0), jnp.where(is_finite, sizes, 0)
    weights = _relative(sizes) ** 2 * (1 if importance is None else by_matrix(importance))
    start = None if scales.table is None else scales.table.reshape(-1, count)
    tables = jax.vmap(functools.partial(_centroids, count))(values, weights, start)
    return scales._replace(table=tables.reshape(*cells, count))


def _relative(x: jax.Array) -> jax.Array:
    return x / jnp.clip(jnp.abs(x).max(-1, keepdims=True), f32.SMALLEST_NORMAL, 2.0**120)


def _centroids(
    count: int, values: jax.Array, weights: jax.Array, start: jax.Array | None
) -> jax.Array:
    bins = jnp.clip((_relative(values) + 1) * (_BINS / 2), 0, _BINS - 1).astype(jnp.int32)
    sums = jax.ops.segment_sum(jnp.stack([weights, weights * values], 1), bins, _BINS)
    means = _means(sums, 0)

    def nearest(table: jax.Array) -> jax.Array:
        return jnp.searchsorted(table[1:] / 2 + table[:-1] / 2, means)

    def step(_: int, table: jax.Array) -> jax.Array:
        return jnp.sort(_means(jax.ops.segment_sum(sums, nearest(table), count), table))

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
