"""The CPU product for one row: a single fusion that decodes codes and never stores a weight.

XLA does not fuse a decoder into a dot or a long reduction. So the start of each sum is written
out term by term, and a dot against ones finishes it (`sum` is many times slower on JAX 0.10).
"""

import jax
import jax.numpy as jnp

from jaxq._formats.format import element_of
from jaxq._kernels import tiles
from jaxq._kernels.cpu_tiled import add_up, tiled_dot
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.weights import (
    decoded_factors,
    raw_values,
    raw_zero_point,
    scale_factors,
    written_out,
)
from jaxq._numerics import blocks, packing
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

# The terms written out. With more, rows a power of two apart evict each other from the cache.
_TERMS = 16
# Bounds the partial sums, which take a sixteenth of the float weight, to 12 MB.
_TILE = 48 << 20


def supports(q: QArray, axis: int) -> bool:
    """Whether a matrix, contracted along `axis`, has blocks and packing that suit this form."""
    return (
        structure.packed_axis(q) in (None, axis)
        and _extent(q, axis) % _TERMS == 0
        and q.shape[axis] >= _extent(q, axis)
    )


def vector_dot(x: jax.Array, q: QArray, axis: int) -> jax.Array:
    """x [rows, K] times the matrix `q`, whose `axis` is K. Each row decodes the weight anew."""
    form = _down_columns if axis == 0 else _along_rows
    rest = q.shape[axis] % _extent(q, axis)
    whole = q.shape[axis] - rest
    head = structure.slice_axis(q, axis, 0, whole)
    y = tiles.map_tiles(lambda tile, _: form(x[:, :whole], tile), head, 1 - axis, _TILE, 1)
    if rest:
        tail = structure.slice_axis(q, axis, whole, rest)
        y += tiled_dot(x[:, whole:], tail, Dimensions((1,), (axis,)))
    return y


def _down_columns(x: jax.Array, q: QArray) -> jax.Array:
    """For a weight [K, N]: adds up 16 rows at a time, then scales the sum."""
    groups, channels = q.shape[0] // _TERMS, q.shape[1]
    block = (-(-q.block_shape[0] // _TERMS), q.block_shape[1])

    def per_group(grid: jax.Array) -> jax.Array:
        return blocks.spread(grid, block, (groups, channels)).astype(jnp.float32)

    run, terms = _run(q), x.reshape(len(x), groups, _TERMS, 1)
    runs = q._data.reshape(groups, _TERMS // run, -1, channels)
    zero_point = None if (grid := raw_zero_point(q)) is None else per_group(grid)[:, None]
    partial = add_up(
        terms[:, :, i] * _values(runs[:, i // run], q, 1, i % run, zero_point)[:, 0]
        for i in range(_TERMS)
    )
    for factor in scale_factors(q):
        partial *= per_group(factor)
    if q.offset is not None:
        partial += terms.sum(2) * per_group(q.offset)
    return jnp.stack([jnp.ones(groups, x.dtype) @ row for row in partial])


def _along_rows(x: jax.Array, q: QArray) -> jax.Array:
    """For a weight [N, K]: cuts K into slabs and adds those up, each scaled, lane by lane."""
    channels, run, columns = q.shape[0], _run(q), q._scale.shape[1]
    count = q.shape[1] // _extent(q, 1)
    slabs = max(n for n in range(1, _TERMS // run + 1) if count % n == 0)
    per_slab = max(columns // slabs, 1)

    def of_slab(grid: jax.Array, slab: int) -> jax.Array:
        grid = grid if columns == 1 else grid[:, slab * per_slab : (slab + 1) * per_slab]
        grid = blocks.spread(grid, (q.block_shape[0], 1), (channels, per_slab))
        return grid[..., None].astype(jnp.float32)

    data = q._data.reshape(channels, slabs, per_slab, -1)
    runs = x.reshape(len(x), 1, slabs, per_slab, -1, run)
    terms = written_out(lambda: jnp.stack([runs[..., place] for place in range(run)]), q)
    factors, zero_points = decoded_factors(q), raw_zero_point(q)
    parts = []
    for slab in range(slabs):
        zero_point = None if zero_points is None else of_slab(zero_points, slab)
        part = add_up(
            terms[place, :, :, slab] * _values(data[:, slab], q, 2, place, zero_point)
            for place in range(run)
        )
        for factor in factors:
            part *= of_slab(factor, slab)
        if q.offset is not None:
            part += terms[:, :, :, slab].sum(0) * of_slab(q.offset, slab)
        parts.append(part)
    partial = add_up(parts).reshape(len(x) * channels, -1)
    return (partial @ jnp.ones(partial.shape[1], x.dtype)).reshape(len(x), channels)


def _extent(q: QArray, axis: int) -> int:
    """How many terms in a row are sure to share a scale."""
    return q.block_shape[axis] if q._scale.shape[axis] > 1 else _TERMS


def _run(q: QArray) -> int:
    packed = structure.packed_axis(q) is not None
    return packing.codes_per_run(element_of(q.format).bits) if packed else 1


def _values(
    data: jax.Array, q: QArray, axis: int, place: int, zero_point: jax.Array | None
) -> jax.Array:
    """The raw values, less the zero point, at one place in each run of `data`."""
    element = element_of(q.format)
    if _run(q) > 1:
        top = packing.top_aligned(data, element.bits, axis, place)
    else:
        top = (data << 8 - element.bits).astype(jnp.int8)
    values = raw_values(top, element)
    return values if zero_point is None else values - zero_point
