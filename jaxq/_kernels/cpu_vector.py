"""The CPU product for one row: a fusion that decodes codes and never stores a weight.

XLA does not fuse a decoder into a dot or a long reduction. So the start of each sum is written
out term by term, and a dot against ones finishes it (`sum` is many times slower on JAX 0.10).
Each term slices the stored bytes for itself, since XLA writes out a slice that many terms share.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._kernels.cpu_tiled import add_up, tiled_dot
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.weights import (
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
# A larger weight is taken this much at a time, so that its partial sums stay in the cache.
_CHUNK = 4 << 20

Index = int | jax.Array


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
    y = form(x[:, :whole], structure.slice_axis(q, axis, 0, whole))
    if rest:
        tail = structure.slice_axis(q, axis, whole, rest)
        y += tiled_dot(x[:, whole:], tail, Dimensions((1,), (axis,)))
    return y


def _down_columns(x: jax.Array, q: QArray) -> jax.Array:
    """For a weight [K, N]: adds up a group of rows, then scales the sum."""
    (length, channels), run = q.shape, _run(q)
    step = _chunk_rows(q, _TERMS)
    # In a loop the partial sums are cheap, so wide elements can read fewer rows at once.
    terms = _TERMS // 2 if step < length and element_of(q.format).bits > 4 else _TERMS
    runs = q._data.reshape(length // terms, -1, channels)
    run_bytes = runs.shape[1] * run // terms
    factors = x.reshape(len(x), length // terms, terms, 1)

    def partial_sums(start: Index, size: int) -> jax.Array:
        chunk, first, groups = (
            structure.slice_axis(q, 0, start, size),
            start // terms,
            size // terms,
        )
        block = (-(-q.block_shape[0] // terms), q.block_shape[1])

        def per_group(grid: jax.Array) -> jax.Array:
            return blocks.spread(grid, block, (groups, channels))[None].astype(jnp.float32)

        zero_point = (
            None if (grid := raw_zero_point(chunk)) is None else per_group(grid)[:, :, None]
        )
        xs = lax.dynamic_slice_in_dim(factors, first, groups, axis=1)
        data = [_window(runs, first, groups, i * run_bytes, run_bytes) for i in range(terms // run)]
        sums = add_up(
            xs[:, :, i] * _values(data[i // run], q, 1, i % run, zero_point)[:, :, 0]
            for i in range(terms)
        )
        for factor in scale_factors(chunk):
            sums *= per_group(factor)
        return sums if chunk.offset is None else sums + xs.sum(2) * per_group(chunk.offset)

    count, rest = divmod(length, step)
    parts = [partial_sums(count * step, rest)] if rest else []
    if count == 1:
        parts.append(partial_sums(0, step))
    else:
        zeros = jnp.zeros_like(partial_sums(0, step))  # under shard_map, it must vary as they do
        parts.append(_loop(lambda y, at: (y + partial_sums(at, step), None), zeros, count, step)[0])
    return add_up(jnp.stack([jnp.ones(len(y), x.dtype) @ y for y in part]) for part in parts)


def _along_rows(x: jax.Array, q: QArray) -> jax.Array:
    """For a weight [N, K]: cuts K into slabs and adds those up, each scaled, lane by lane."""
    channels, run, columns = q.shape[0], _run(q), q._scale.shape[1]
    slabs = max(n for n in range(1, _TERMS // run + 1) if q.shape[1] // _extent(q, 1) % n == 0)
    per_slab = max(columns // slabs, 1)
    data = q._data.reshape(channels, slabs, -1)
    runs = x.reshape(len(x), 1, slabs, per_slab, -1, run)
    xs = written_out(lambda: jnp.stack([runs[..., place] for place in range(run)]), q)

    def outputs(start: Index, size: int) -> jax.Array:
        chunk = structure.slice_axis(q, 0, start, size)
        factors, zero_points = written_out(lambda: (scale_factors(chunk), raw_zero_point(chunk)), q)

        def slab_sums(slab: int) -> jax.Array:
            def of_slab(grid: jax.Array) -> jax.Array:
                grid = grid if columns == 1 else grid[:, slab * per_slab : (slab + 1) * per_slab]
                grid = blocks.spread(grid, (q.block_shape[0], 1), (size, per_slab))
                return grid[None, ..., None].astype(jnp.float32)

            codes = _window(data, start, size, slab, 1).reshape(size, per_slab, -1)
            terms = xs[:, :, :, slab]
            zero_point = None if zero_points is None else of_slab(zero_points)
            sums = add_up(terms[i] * _values(codes, q, 2, i, zero_point) for i in range(run))
            for factor in factors:
                sums *= of_slab(factor)
            return sums if chunk.offset is None else sums + terms.sum(0) * of_slab(chunk.offset)

        lanes = add_up(map(slab_sums, range(slabs))).reshape(len(x) * size, -1)
        return (lanes @ jnp.ones(lanes.shape[1], x.dtype)).reshape(len(x), size)

    step = _chunk_rows(q, 1)
    count, rest = divmod(channels, step)
    if count == 1:
        y = outputs(0, step)
    else:
        _, stacked = _loop(lambda _, at: (None, outputs(at, step)), None, count, step)
        y = lax.collapse(stacked.swapaxes(0, 1), 1)
    return jnp.concatenate([y, outputs(count * step, rest)], axis=1) if rest else y


def _chunk_rows(q: QArray, multiple: int) -> int:
    rows, unit = q.shape[0], math.lcm(structure.alignment(q, 0), multiple)
    count = q.size // _CHUNK
    # Runs of several bytes vectorize only outside a loop.
    if count < 2 or packing.bytes_per_run(element_of(q.format).bits) > 1:
        return rows
    return min(max(rows // count // unit, 1) * unit, rows)


def _loop(body: Callable[[Any, jax.Array], Any], carry: Any, count: int, step: int) -> Any:
    def on_all_threads(carry: Any, start: jax.Array) -> Any:
        # JAX 0.12 compiles a loop of plain fusions for a single thread, but not one that sorts.
        return body(carry, lax.sort(jnp.stack([start, start + 1]))[0])

    return lax.scan(on_all_threads, carry, jnp.arange(count, dtype=jnp.int32) * step)


def _window(data: jax.Array, row: Index, rows: int, column: int, columns: int) -> jax.Array:
    corner, sizes = [jnp.int32(i) for i in (row, column, 0)], (rows, columns, data.shape[2])
    return lax.dynamic_slice(data, corner, sizes, allow_negative_indices=False)


def _extent(q: QArray, axis: int) -> int:
    """How many terms in a row are sure to share a scale."""
    return q.block_shape[axis] if q._scale.shape[axis] > 1 else _TERMS


def _run(q: QArray) -> int:
    packed = structure.packed_axis(q) is not None
    return packing.codes_per_run(element_of(q.format).bits) if packed else 1


def _values(
    data: jax.Array, q: QArray, axis: int, place: int, zero_point: jax.Array | None
) -> jax.Array:
    """The raw values, less the zero point, at one place in each run, under an axis for rows."""
    element = element_of(q.format)
    if _run(q) > 1:
        top = packing.top_aligned(data, element.bits, axis, place)
    else:
        top = (data << 8 - element.bits).astype(jnp.int8)
    values = raw_values(top, element)[None]
    return values if zero_point is None else values - zero_point
