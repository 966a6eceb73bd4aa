"""Reshaping, slicing, joining and gathering a `QArray` while its codes stay quantized.

A function here returns None when the result has no regular blocks.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._numerics import blocks, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import nan_scale
from jaxq._qarray.qarray import QArray, as_stored, codes_of, relayout, unsorted


def packed_axis(q: QArray) -> int | None:
    axis = q._layout.packed_axis
    return None if axis is None else axis + q.ndim


def order_axis(q: QArray) -> int | None:
    axis = q._layout.order_axis
    return None if axis is None else axis + q.ndim


def regular(q: QArray) -> QArray:
    """The same numbers without scattered blocks, at the cost of a scale for every entry."""
    if (axis := order_axis(q)) is None:
        return q
    return jax.tree.map(lambda leaf: unsorted(leaf, q), split_blocks(as_stored(q), [axis]))


def alignment(q: QArray, axis: int) -> int:
    """A slice along `axis` must start at a multiple of this, so as to cut no block and no byte."""
    extent = q.block_shape[axis] if q._scale.shape[axis] > 1 else 1
    run = packing.codes_per_run(element_of(q.format).bits) if axis == packed_axis(q) else 1
    return math.lcm(extent, run)


def slice_axis(q: QArray, axis: int, start: int | jax.Array, size: int) -> QArray:
    """`size` entries from `start`, which is a multiple of `alignment(q, axis)`."""
    extent, bits = q.block_shape[axis], element_of(q.format).bits

    def cut(leaf: jax.Array, first: Any, count: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(leaf, first, count, axis, allow_negative_indices=False)

    def cut_grid(grid: jax.Array) -> jax.Array:
        count = -(-size // extent)
        return cut(grid, 0, min(count, 1)) if grid.shape[axis] == 1 else cut(grid, first, count)

    first = start // extent
    if axis != packed_axis(q):
        return _rebuild(q, cut(q._data, start, size), cut_grid)
    first_byte = start // packing.codes_per_run(bits) * packing.bytes_per_run(bits)
    data = cut(q._data, first_byte, packing.packed_length(size, bits))
    return _rebuild(q, data, cut_grid, spare_bits=-size * bits % 8)


def concatenate(pieces: Sequence[QArray], axis: int) -> QArray | None:
    """For pieces that are laid out alike, and meet where a block and a byte end."""
    if any(q._order is not None for q in pieces):
        return None
    extent = math.gcd(*(q.block_shape[axis] for q in pieces))  # one block may span a whole piece
    pieces = [
        q if q.block_shape[axis] == extent else _cut_blocks(q, [axis], extent) for q in pieces
    ]
    last = pieces[-1]
    run = packing.codes_per_run(element_of(last.format).bits) if axis == packed_axis(last) else 1
    unit = math.lcm(extent, run)
    kinds = {(jax.tree.structure(q), *(x.dtype for x in jax.tree.leaves(q))) for q in pieces}
    if len(kinds) > 1 or any(q.shape[axis] % unit for q in pieces[:-1]):
        return None

    def with_whole_grids(q: QArray) -> QArray:  # since each piece has a tensor scale of its own
        return _rebuild(q, q._data, lambda grid: jnp.broadcast_to(grid, q._scale.shape))

    return jax.tree.map(lambda *x: lax.concatenate(x, axis), *map(with_whole_grids, pieces))


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the runs of axes that a reshape turns into each other, skipping those of length 1."""
    sources, targets = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    while sources and targets:
        source, target = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(old[a] for a in source) - math.prod(new[a] for a in target):
            source.append(sources.pop(0)) if gap < 0 else target.append(targets.pop(0))
        yield source, target


def reshape(q: QArray, shape: Shape) -> QArray | None:
    if q.size == 0:
        return None
    q = regular(q)
    groups = list(axis_groups(q.shape, shape))
    block, tensor_grid = [1] * len(shape), [1] * len(shape)
    for source, target in groups:
        lengths = [shape[a] for a in target]
        extents = _regroup([(q.shape[a], q.block_shape[a]) for a in source], lengths)
        if extents is None:
            return None
        for a, extent in zip(target, extents, strict=True):
            block[a] = extent
    grid = blocks.grid_shape(shape, tuple(block))

    def reshape_grid(leaf: jax.Array) -> jax.Array:
        if leaf.size == 1:
            return leaf.reshape(tensor_grid)
        return jnp.broadcast_to(leaf, q._scale.shape).reshape(grid)

    axis, bits = packed_axis(q), element_of(q.format).bits
    if axis is None:
        return _rebuild(q, q._data.reshape(shape), reshape_grid, block=tuple(block))
    for source, target in groups:
        whole_bytes = q._layout.spare_bits == 0 and shape[target[-1]] * bits % 8 == 0
        if source[-1] == axis and (whole_bytes or len(source) == len(target) == 1):
            stored = list(shape)
            stored[target[-1]] = packing.packed_length(shape[target[-1]], bits)
            data, axis = q._data.reshape(stored), target[-1] - len(shape)
            return _rebuild(q, data, reshape_grid, block=tuple(block), packed_axis=axis)
    return reshape(_unpacked(q), shape)


def _regroup(source: list[tuple[int, int]], lengths: list[int]) -> list[int] | None:
    """The extents on new axes of blocks that are contiguous runs on the old (length, extent)s."""
    run, whole_so_far = 1, True
    for position, (length, extent) in reversed(list(enumerate(source))):
        extent = min(extent, length)
        if (extent > 1 and not whole_so_far) or (position > 0 and length % extent):
            return None
        run *= extent
        whole_so_far &= extent == length
    extents = []
    for length in reversed(lengths[1:]):
        if run % length and length % run:
            return None
        extents.append(min(run, length))
        run = max(run // length, 1)
    return [run, *reversed(extents)]


def broadcast(q: QArray, shape: Shape, axes: Sequence[int]) -> QArray:
    """As `lax.broadcast_in_dim`, with `axes` in increasing order."""
    q = regular(q)
    grown = {a for a, to in enumerate(axes) if q.shape[a] != shape[to]}
    if packed_axis(q) in grown:
        q = _unpacked(q)
    kept = {to: a for a, to in enumerate(axes) if a not in grown}

    def grow(leaf: jax.Array) -> jax.Array:
        lengths = [leaf.shape[kept[to]] if to in kept else n for to, n in enumerate(shape)]
        return lax.broadcast_in_dim(leaf, lengths, axes)

    axis = packed_axis(q)
    return relayout(
        jax.tree.map(grow, q),
        block=tuple(q.block_shape[kept[to]] if to in kept else 1 for to in range(len(shape))),
        packed_axis=None if axis is None else axes[axis] - len(shape),
    )


def split_blocks(q: QArray, axes: Sequence[int]) -> QArray:
    """The same numbers, with every leaf as long as the array on `axes`, ready to be indexed."""
    if order_axis(q) in axes:
        q = regular(q)
    if packed_axis(q) in axes:
        q = _unpacked(q)
    return _cut_blocks(q, axes, 1)


def _cut_blocks(q: QArray, axes: Sequence[int], extent: int) -> QArray:
    """The same numbers, with the blocks cut on `axes` to `extent`, which divides theirs."""
    block = tuple(extent if a in axes else n for a, n in enumerate(q.block_shape))
    grid = blocks.grid_shape(q.shape, block)

    def repeat(leaf: jax.Array) -> jax.Array:
        shape = [grid[a] if a in axes else n for a, n in enumerate(leaf.shape)]
        copies = [
            1 if a not in axes else q.block_shape[a] // extent if n > 1 else max(grid[a], 1)
            for a, n in enumerate(leaf.shape)
        ]
        return blocks.spread(leaf, tuple(copies), tuple(shape))

    return _rebuild(q, q._data, repeat, block=block)


def gather(
    q: QArray,
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
) -> QArray:
    """As `lax.gather`. What is out of range and filled gets a NaN scale."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    partial = [a for a, size in enumerate(slice_sizes) if size != q.shape[a]]
    indexed = {*numbers.start_index_map, *dropped, *partial}
    q = split_blocks(regular(q), sorted(indexed))

    def take(leaf: jax.Array, fill: float = 0) -> jax.Array:
        sizes = [slice_sizes[a] if a in indexed else n for a, n in enumerate(leaf.shape)]
        return lax.gather(leaf, indices, numbers, sizes, mode=mode, fill_value=fill)

    taken = dataclasses.replace(
        jax.tree.map(take, q), _scale=take(q._scale, nan_scale(q.format).item())
    )
    places = dict(
        zip((a for a in range(q.ndim) if a not in dropped), numbers.offset_dims, strict=True)
    )
    extents = {to: q.block_shape[a] for a, to in places.items()}
    axis = packed_axis(q)
    return relayout(
        taken,
        block=tuple(extents.get(to, 1) for to in range(taken.ndim)),
        packed_axis=None if axis is None else places[axis] - taken.ndim,
    )


def _unpacked(q: QArray) -> QArray:
    """One code per byte, so that any axis can be cut anywhere."""
    data = codes_of(q).astype(jnp.uint8)
    return _rebuild(q, data, lambda grid: grid, packed_axis=None, spare_bits=0)


def _rebuild(
    q: QArray, data: jax.Array, on_grid: Callable[[jax.Array], jax.Array], **layout: Any
) -> QArray:
    grids = jax.tree.map(on_grid, dataclasses.replace(q, _data=None))
    return relayout(dataclasses.replace(grids, _data=data), **layout)
