"""Reshaping, slicing, joining and gathering a `QArray` while its codes stay quantized.

A function here returns None when no grid of blocks describes the result.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._numerics import blocks, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import nan_scale
from jaxq._qarray.leaves import PER_ENTRY, SHARED, Leaves
from jaxq._qarray.qarray import (
    QArray,
    act_order_of,
    code_bytes,
    codes_of,
    from_leaves,
    low_rank_of,
    map_leaves,
    relayout,
    with_leaves,
    with_transforms,
    without,
)
from jaxq._qarray.transforms import LowRank


def packed_axis(q: QArray) -> int | None:
    axis = q._layout.packed_axis
    return None if axis is None else axis + q.ndim


def order_axes(q: QArray) -> Shape:
    """The axes that scattered blocks run along, major first."""
    return tuple(axis + q.ndim for axis in q._layout.order_axes)


def without_order(q: QArray) -> QArray:
    """The same numbers without scattered blocks, at the cost of a scale for every entry."""
    if not (order := act_order_of(q)):
        return q
    by_entry = split_blocks(without(q, order), order_axes(q))
    return relayout(map_leaves(order.to_floats, by_entry))


def grid_shape(q: QArray) -> Shape:
    return q._leaves.scale.shape


def alignment(q: QArray, axis: int) -> int:
    """A slice along `axis` must start at a multiple of this, so as to cut no block and no byte."""
    extent = q.block_shape[axis] if q._leaves.scale.shape[axis] > 1 else 1
    run = packing.codes_per_run(element_of(q.format).bits) if axis == packed_axis(q) else 1
    return math.lcm(extent, run)


def slice_axis(q: QArray, axis: int, start: int | jax.Array, size: int) -> QArray:
    """`size` entries from `start`, which is a multiple of `alignment(q, axis)`."""
    extent, bits = q.block_shape[axis], element_of(q.format).bits

    def part(leaf: jax.Array, first: Any, count: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(leaf, first, count, axis, allow_negative_indices=False)

    def cut_grid(name: str, grid: jax.Array) -> jax.Array:
        unit = 1 if name in PER_ENTRY else extent
        first, count = start // unit, -(-size // unit)
        return part(grid, 0, min(count, 1)) if grid.shape[axis] == 1 else part(grid, first, count)

    if axis != packed_axis(q):
        return _rebuild(q, part(q._leaves.data, start, size), cut_grid)
    first_byte = start // packing.codes_per_run(bits) * packing.bytes_per_run(bits)
    data = part(q._leaves.data, first_byte, packing.packed_length(size, bits))
    return _rebuild(q, data, cut_grid, spare_bits=-size * bits % 8)


def cut(q: QArray, axis: int, start: Any, size: int) -> QArray:
    """`size` entries from any `start`. Blocks that it falls within are cut."""
    if size == q.shape[axis]:
        return q
    q = without_order(q) if axis in order_axes(q) else q
    step = start if isinstance(start, int) and isinstance(size, int) else 1
    if axis == packed_axis(q) and step % packing.codes_per_run(element_of(q.format).bits):
        q = unpacked(q)
    if grid_shape(q)[axis] != 1:
        q = with_extents(q, {axis: math.gcd(step, q.block_shape[axis])})
    return slice_axis(q, axis, start, size)


def concatenate(pieces: Sequence[QArray], axis: int) -> QArray | None:
    """Needs pieces with one layout, each but the last ending on a block and a byte boundary."""
    if any(order_axes(q) and q._leaves.order.shape[axis] != q.shape[axis] for q in pieces):
        return None  # each output would need an order of its own
    extent = math.gcd(*(q.block_shape[axis] for q in pieces))  # one block may span a whole piece
    pieces = [with_extents(q, {axis: extent}) for q in pieces]
    last = pieces[-1]
    run = packing.codes_per_run(element_of(last.format).bits) if axis == packed_axis(last) else 1
    unit = math.lcm(extent, run)

    def kind(q: QArray) -> Any:
        dtypes = [(name, leaf.dtype) for name, leaf in q._leaves.present.items()]
        return dataclasses.replace(q._layout, spare_bits=0, ragged=()), *dtypes

    def join(name: str) -> jax.Array:
        """A leaf may be shared along any axis, but each piece has its own."""
        each = [getattr(q._leaves, name) for q in pieces]
        if name in SHARED:
            shape = jnp.broadcast_shapes(*(_resized(x.shape, axis, 1) for x in each))
            lengths = [(q.shape if name in PER_ENTRY else grid_shape(q))[axis] for q in pieces]
            pairs = zip(each, lengths, strict=True)
            each = [jnp.broadcast_to(x, _resized(shape, axis, n)) for x, n in pairs]
        if name == "order" and axis in order_axes(last):
            starts = itertools.accumulate((x.shape[axis] for x in each), initial=0)
            each = [x + start for x, start in zip(each, starts, strict=False)]
        return lax.concatenate(each, axis)

    if len(set(map(kind, pieces))) > 1 or any(q.shape[axis] % unit for q in pieces[:-1]):
        return None
    if axis in order_axes(last) and last._layout.order_outer:
        return None
    return from_leaves(last._layout, Leaves(**{name: join(name) for name in last._leaves.present}))


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the runs of axes that a reshape turns into each other, skipping those of length 1."""
    if 0 in old:
        return
    sources, targets = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    while sources and targets:
        source, target = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(old[a] for a in source) - math.prod(new[a] for a in target):
            try:
                is_short = gap < 0
            except jax.errors.InconclusiveDimensionOperation:  # symbolic, so take all that is left
                yield source + sources, target + targets
                return
            source.append(sources.pop(0)) if is_short else target.append(targets.pop(0))
        yield source, target


def order_after_reshape(q: QArray, shape: Shape) -> list[int] | None:
    """The new `order_axes`, or None if the reshape mixes them with other axes."""
    left = [a for a in order_axes(q) if q.shape[a] != 1]
    axes: list[int] = []
    groups = {source[0]: (source, target) for source, target in axis_groups(q.shape, shape)}
    while left:
        source, target = groups.get(left[0], ([], []))
        if not source or left[: len(source)] != source:
            return None
        left, axes = left[len(source) :], axes + target
    return axes or None


def reshape(q: QArray, shape: Shape) -> QArray | None:
    if q.size == 0:
        return None
    if (ordered := order_after_reshape(q, shape)) is None:
        q = without_order(q)
    groups = list(axis_groups(q.shape, shape))
    block = [1] * len(shape)
    for source, target in groups:
        lengths = [shape[a] for a in target]
        extents = _regroup([(q.shape[a], q.block_shape[a]) for a in source], lengths)
        if extents is None:
            return None
        for a, extent in zip(target, extents, strict=True):
            block[a] = extent

    def reshaped(name: str, leaf: jax.Array) -> jax.Array:
        """A shared leaf keeps length 1 on the axes that it does not vary along."""
        grids = grid_shape(q), blocks.grid_shape(shape, tuple(block))
        old, new = (q.shape, shape) if name in PER_ENTRY else grids
        varied = [pair for pair in groups if any(leaf.shape[a] != 1 for a in pair[0])]
        sources, targets = ({a for pair in varied for a in pair[i]} for i in (0, 1))
        leaf = jnp.broadcast_to(leaf, [n if a in sources else 1 for a, n in enumerate(old)])
        return leaf.reshape([n if a in targets else 1 for a, n in enumerate(new)])

    def rebuilt(data: jax.Array, packed_axis: int | None) -> QArray:
        layout = dataclasses.replace(q._layout, block=tuple(block), packed_axis=packed_axis)
        side = q._leaves._replace(data=None).map(reshaped)
        return from_leaves(
            layout.ordered_along([a - len(shape) for a in ordered or ()]), side._replace(data=data)
        )

    axis, bits = packed_axis(q), element_of(q.format).bits
    if axis is None:
        return rebuilt(q._leaves.data.reshape(shape), None)
    for source, target in groups:
        whole_bytes = q._layout.spare_bits == 0 and shape[target[-1]] * bits % 8 == 0
        if source[-1] == axis and (whole_bytes or len(source) == len(target) == 1):
            stored = _resized(shape, target[-1], packing.packed_length(shape[target[-1]], bits))
            return rebuilt(q._leaves.data.reshape(stored), target[-1] - len(shape))
    return reshape(unpacked(q), shape)


def _regroup(source: list[tuple[int, int]], lengths: list[int]) -> list[int] | None:
    """Block extents on the new axes, from each old (length, extent). None unless contiguous."""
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
    grown = {a for a, to in enumerate(axes) if q.shape[a] != shape[to]}
    if not grown.isdisjoint(order_axes(q)):
        q = without_order(q)
    if packed_axis(q) in grown:
        q = unpacked(q)
    kept = {to: a for a, to in enumerate(axes) if a not in grown}

    def grow(name: str, leaf: jax.Array) -> jax.Array:
        # What a matrix shares is copied only along leading axes, which `scan` may slice.
        copied = min(kept, default=len(shape)) if name in SHARED else len(shape)
        lengths = [
            leaf.shape[kept[to]] if to in kept else n if to < copied else 1
            for to, n in enumerate(shape)
        ]
        return lax.broadcast_in_dim(leaf, lengths, axes)

    block = [q.block_shape[kept[to]] if to in kept else 1 for to in range(len(shape))]
    layout = q._layout.moved(block, lambda axis: axes[axis] - len(shape))
    return from_leaves(layout, q._leaves.map(grow))


def split_blocks(q: QArray, axes: Sequence[int]) -> QArray:
    """The same numbers, with every leaf as long as the array on `axes`, ready to be indexed."""
    if not set(axes).isdisjoint(order_axes(q)):
        q = without_order(q)
    if packed_axis(q) in axes:
        q = unpacked(q)
    q = with_extents(q, dict.fromkeys(axes, 1))

    def full_length(_: str, leaf: jax.Array) -> jax.Array:
        shape = [q.shape[a] if a in axes else n for a, n in enumerate(leaf.shape)]
        return jnp.broadcast_to(leaf, shape)

    return _rebuild(q, q._leaves.data, full_length)


def with_extents(q: QArray, extents: Mapping[int, int]) -> QArray:
    """The same numbers in smaller blocks. Each extent divides the old one, unless that is whole."""
    block = tuple(extents.get(a, n) for a, n in enumerate(q.block_shape))
    if block == q.block_shape:
        return q
    old, new = grid_shape(q), blocks.grid_shape(q.shape, block)
    copies = [
        1 if a not in extents else max(new[a], 1) if old[a] == 1 else q.block_shape[a] // block[a]
        for a in range(q.ndim)
    ]

    def repeat(name: str, leaf: jax.Array) -> jax.Array:
        if name in PER_ENTRY:
            return leaf
        varied = [a in extents and (name not in SHARED or n != 1) for a, n in enumerate(leaf.shape)]
        shape = tuple(new[a] if varied[a] else n for a, n in enumerate(leaf.shape))
        return blocks.spread(
            leaf, tuple(n if v else 1 for n, v in zip(copies, varied, strict=True)), shape
        )

    return _rebuild(q, q._leaves.data, repeat, block=block)


def gather(
    q: QArray,
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
) -> QArray:
    """As `lax.gather`. What is out of range and filled gets a NaN scale."""
    indices, numbers = needed_indices(q.shape, indices, numbers, slice_sizes, mode)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    partial = [a for a, size in enumerate(slice_sizes) if size != q.shape[a]]
    indexed = {*numbers.start_index_map, *dropped, *partial}
    q = q if indexed.isdisjoint(order_axes(q)) else without_order(q)
    term = None if numbers.operand_batching_dims else low_rank_of(q)
    q = split_blocks(without(q, term), sorted(indexed))

    def take_factor(x: jax.Array) -> jax.Array:
        """Not broadcast first, or its gradient would be larger than the whole weight."""
        varies = any(x.shape[a] != 1 for a in numbers.start_index_map)
        starts = indices if varies else indices[(slice(1),) * (indices.ndim - 1)]
        return lax.gather(x, starts, numbers, [*map(min, slice_sizes, x.shape)], mode="clip")

    def take(leaf: jax.Array, fill: float = 0) -> jax.Array:
        sizes = [slice_sizes[a] if a in indexed else n for a, n in enumerate(leaf.shape)]
        return lax.gather(leaf, indices, numbers, sizes, mode=mode, fill_value=fill)

    taken = with_leaves(
        map_leaves(take, q), scale=take(q._leaves.scale, nan_scale(q.format).item())
    )
    places = dict(
        zip((a for a in range(q.ndim) if a not in dropped), numbers.offset_dims, strict=True)
    )
    extents = {to: q.block_shape[a] for a, to in places.items()}
    block = [extents.get(to, 1) for to in range(taken.ndim)]
    layout = q._layout.moved(block, lambda axis: places[axis + q.ndim] - taken.ndim)
    term = term and LowRank(term.stored.map(take_factor))
    return with_transforms(from_leaves(layout, taken._leaves), term)


def needed_indices(
    shape: Shape,
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
) -> tuple[jax.Array, lax.GatherDimensionNumbers]:
    """A gather's indices, without those for axes that are taken whole, which clamp to 0.

    `vmap` of `w[i]` has them for every axis, and they would cut every block.
    """
    axes = numbers.start_index_map
    kept = [i for i, a in enumerate(axes) if slice_sizes[a] != shape[a]]
    if mode == lax.GatherScatterMode.FILL_OR_DROP or len(kept) in (0, len(axes)):
        return indices, numbers
    columns = [lax.slice_in_dim(indices, i, i + 1, axis=-1) for i in kept]
    axes = tuple(axes[i] for i in kept)
    return jnp.concatenate(columns, -1), numbers._replace(start_index_map=axes)


def map_entries(move: Callable[[jax.Array], jax.Array], q: QArray, axes: Sequence[int]) -> QArray:
    """Applies a function that picks or reorders single entries along `axes`."""
    return relayout(map_leaves(move, split_blocks(q, axes)))


def strided(q: QArray, axis: int, stride: int) -> QArray:
    every = functools.partial(lax.slice_in_dim, start_index=0, limit_index=None, axis=axis)
    return q if stride == 1 else map_entries(functools.partial(every, stride=stride), q, [axis])


def reverse(q: QArray, axes: Sequence[int]) -> QArray:
    """As `lax.rev`. Whole blocks that are not packed along the axis stay as they are."""
    tied = (packed_axis(q), *order_axes(q))
    split = [a for a in axes if q.shape[a] % alignment(q, a) or a in tied]
    return map_entries(lambda leaf: lax.rev(leaf, axes), q, split)


def unpacked(q: QArray) -> QArray:
    """One code per byte, so that any axis can be cut anywhere."""
    return packed_along(q, None)


def packed_along(q: QArray, axis: int | None) -> QArray:
    if axis == packed_axis(q) or element_of(q.format).bits == 8:
        return q
    layout = dataclasses.replace(q._layout, packed_axis=None, spare_bits=0)
    layout = layout if axis is None else layout.packed_along(axis, q.shape)
    codes_only = QArray(q._layout, Leaves(q._leaves.data, None))
    return from_leaves(layout, q._leaves._replace(data=_repacked(codes_only, axis)))


@functools.partial(jax.jit, static_argnums=1, inline=True)  # so that no int32 codes are written
def _repacked(q: QArray, axis: int | None) -> jax.Array:
    bits = element_of(q.format).bits
    return code_bytes(q) if axis is None else packing.pack(codes_of(q), bits, axis)


def _rebuild(
    q: QArray, data: jax.Array, change: Callable[[str, jax.Array], jax.Array], **layout: Any
) -> QArray:
    """With these codes, and `change(name, leaf)` for each side leaf."""
    side = q._leaves._replace(data=None).map(change).present
    return relayout(with_leaves(q, data=data, **side), **layout)
