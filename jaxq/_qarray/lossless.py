"""Rearrangements that always give a QArray, by cutting blocks and widening formats if they must.

`structure` gives up instead, since inside a model floats are cheaper than a scale for each entry.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.format import element_of
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._qarray import structure
from jaxq._qarray.leaves import PER_ENTRY, SHARED
from jaxq._qarray.qarray import QArray, as_stored, relayout, with_leaves
from jaxq._qarray.structure import grid_shape, order_axes, packed_axis, with_extents
from jaxq._qarray.widening import LossyError, widened

_DIFFERENT_ORDERS = (
    "their act-order permutations (g_idx) differ, and a matrix can have only one; keep them apart"
)


def reshape(q: QArray, shape: Shape) -> QArray | None:
    if not q.size:
        return None
    groups = list(structure.axis_groups(q.shape, shape))
    if structure.order_after_reshape(q, shape) is None:
        q = structure.without_order(q)
    elif (order := q._leaves.order) is not None:
        for source, _ in groups:  # as when heads of query, key and value are interleaved
            varied = [a for a in source if order.shape[a] != 1]
            if 0 < len(varied) < len(source):
                order = _shared([order], varied)
        q = with_leaves(q, order=order)
    if (result := structure.reshape(q, shape)) is not None:
        return result
    for source, _ in groups:
        q = with_extents(q, _contiguous_extents(q, source))
    merged = structure.reshape(q, tuple(math.prod(shape[a] for a in to) for _, to in groups))
    assert merged is not None
    runs = {
        i: _run_that_fits(merged.block_shape[i], [shape[a] for a in target])
        for i, (_, target) in enumerate(groups)
    }
    return structure.reshape(with_extents(merged, runs), shape)


def _contiguous_extents(q: QArray, axes: Sequence[int]) -> dict[int, int]:
    """The largest with which each block is one run of these axes, once they are merged."""
    extents, is_whole = {}, True
    for a in reversed(axes):
        length, extent = q.shape[a], min(q.block_shape[a], q.shape[a])
        extents[a] = 1 if not is_whole else extent if a == axes[0] else math.gcd(extent, length)
        is_whole &= extents[a] == length
    return extents


def _run_that_fits(run: int, lengths: Sequence[int]) -> int:
    """The longest divisor of `run` that is a block once its axis is split into `lengths`."""
    inner = 1
    for length in reversed(lengths[1:]):
        if run // inner % length:
            return inner * math.gcd(run // inner, length)
        inner *= length
    return run


def concatenate(pieces: Sequence[QArray], axis: int) -> QArray | None:
    pieces = widened([q for q in pieces if q.shape[axis]] or pieces[:1])
    if len(pieces) == 1:
        return pieces[0]
    pieces, shared = _with_one_order(pieces, axis)
    lengths = [q.shape[axis] for q in pieces]
    extents = {}
    for a in range(pieces[0].ndim):
        cuts = [q.block_shape[a] for q in pieces if grid_shape(q)[a] > 1]
        if a == axis:
            cuts += (
                lengths if not cuts and lengths[-1] <= pieces[-1].block_shape[a] else lengths[:-1]
            )
        extents[a] = math.gcd(*cuts) or pieces[0].block_shape[a]
    packed = next((a for a in map(packed_axis, pieces) if a is not None), None)
    if packed == axis and any(n * element_of(pieces[0].format).bits % 8 for n in lengths[:-1]):
        packed = None
    pieces = [structure.packed_along(with_extents(q, extents), packed) for q in pieces]
    if shared is None:
        return structure.concatenate(pieces, axis)
    joined = structure.concatenate(list(map(as_stored, pieces)), axis)
    return joined and _with_order(joined, shared, order_axes(pieces[0]))


def _with_one_order(pieces: list[QArray], axis: int) -> tuple[list[QArray], jax.Array | None]:
    """All scattered along the same axes, or none. Also their order, if they must share one."""
    kinds = set(map(order_axes, pieces)) - {()}
    if not kinds:
        return pieces, None
    axes = kinds.pop()
    is_across = any(n > 1 for q in pieces for a, n in enumerate(q.block_shape) if a not in axes)
    if kinds or is_across or (axis in axes and len(axes) > 1):
        return list(map(structure.without_order, pieces)), None

    def in_order(q: QArray) -> QArray:
        order = np.arange(math.prod(q.shape[a] for a in axes), dtype=np.int32)
        order = order.reshape([q.shape[a] for a in axes] + [1] * (q.ndim - len(axes)))
        return _with_order(q, jnp.asarray(np.moveaxis(order, range(len(axes)), axes)), axes)

    is_shared = any(order_axes(q) and q._leaves.order.shape[axis] != q.shape[axis] for q in pieces)
    pieces = [q if order_axes(q) else in_order(q) for q in pieces]
    if is_shared:
        return pieces, _shared([q._leaves.order for q in pieces], [axis])
    return [_with_order_along(q, axis) for q in pieces], None


def _with_order_along(q: QArray, axis: int) -> QArray:
    shape = [q.shape[a] if a == axis else n for a, n in enumerate(q._leaves.order.shape)]
    return with_leaves(q, order=jnp.broadcast_to(q._leaves.order, shape))


def _with_order(q: QArray, order: jax.Array, axes: Sequence[int]) -> QArray:
    return relayout(with_leaves(q, order=order), **structure.order_fields(axes, q.ndim))


def _shared(orders: Sequence[jax.Array], axes: Sequence[int]) -> jax.Array:
    """The one order that all have, all along `axes`. Under `jit` that is checked when it runs."""
    first = _first(orders[0], axes)
    are_equal = jnp.array([(order == first).all() for order in orders]).all()
    if isinstance(are_equal, jax.core.Tracer):
        jax.debug.callback(_require_one_order, are_equal)
    else:
        _require_one_order(are_equal)
    return first


def _require_one_order(are_equal: Any) -> None:
    if not are_equal:
        raise LossyError(_DIFFERENT_ORDERS)


def _first(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]


def take(q: QArray, indices: Any, axis: int) -> QArray:
    """Entries at a vector of indices, all in range. NumPy ones are looked at, to keep blocks."""
    length, extent = q.shape[axis], q.block_shape[axis]
    is_known, is_whole = isinstance(indices, np.ndarray), grid_shape(q)[axis] == 1
    if is_known and np.array_equal(indices, np.arange(length)):
        return q
    kept = max(len(indices), 1) if is_whole and extent > 1 else 1
    if is_known and not is_whole:  # the longest runs that each come from one block
        kept = math.gcd(extent, *(np.flatnonzero(np.diff(indices // extent)) + 1).tolist())
    is_permutation = is_known and np.array_equal(np.sort(indices), np.arange(length))
    is_only_axis = all(n == 1 for a, n in enumerate(q.block_shape) if a != axis)
    if is_permutation and (
        order_axes(q) == (axis,) or (kept < extent and is_only_axis and not order_axes(q))
    ):
        return _reordered(q, indices, axis)
    if axis in order_axes(q):
        return take(structure.without_order(q), indices, axis)
    if axis == packed_axis(q):
        q = structure.unpacked(q)

    def taken(name: str, leaf: jax.Array) -> jax.Array:
        if name in SHARED and leaf.shape[axis] == 1:
            return leaf
        places = indices if name in ("data", *PER_ENTRY) else indices[::kept] // extent
        return jnp.take(leaf, places, axis, mode="clip")

    block = tuple(kept if a == axis else n for a, n in enumerate(q.block_shape))
    return relayout(QArray(q._layout, q._leaves.map(taken)), block=block)


def strided(q: QArray, axis: int, stride: int) -> QArray:
    return q if stride == 1 else take(q, np.arange(0, q.shape[axis], stride), axis)


def reverse(q: QArray, axes: Sequence[int]) -> QArray:
    for axis in axes:
        q = take(q, np.arange(q.shape[axis])[::-1], axis)
    return q


def gather(
    q: QArray,
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
) -> QArray | None:
    """As `lax.gather`. One that slices, and takes along a single axis, keeps what blocks it can."""
    axes, batch = numbers.start_index_map, indices.shape[:-1]
    is_known = not isinstance(indices, jax.core.Tracer)
    given = (np.asarray(indices) if is_known else indices).reshape(-1, len(axes)).astype(np.int32)
    starts = given.clip(0, np.array([q.shape[a] - slice_sizes[a] for a in axes], np.int32))
    columns = dict(zip(axes, starts.T, strict=True))
    varied = [a for a, x in columns.items() if not is_known or len(set(x)) > 1]
    axis = next(iter(varied or [a for a in axes if slice_sizes[a] == 1] or axes))
    may_fill = mode == lax.GatherScatterMode.FILL_OR_DROP and not (
        is_known and np.array_equal(given, starts)
    )
    is_take = slice_sizes[axis] == 1 and starts.size
    is_slice = is_known and len(starts) == 1
    if may_fill or len(varied) > 1 or numbers.operand_batching_dims or not (is_take or is_slice):
        return structure.gather(q, indices, numbers, slice_sizes, mode)
    for a, size in enumerate(slice_sizes):
        if a == axis and is_take:
            q = take(q, columns[a], a)
        else:
            q = structure.cut(q, a, int(columns[a][0]) if a in columns else 0, size)
    kept = [a for a in range(q.ndim) if a not in numbers.collapsed_slice_dims]
    sizes, before = [slice_sizes[a] for a in kept], sum(a < axis for a in kept)
    shaped = reshape(q, (*sizes[:before], *batch, *sizes[before:]))
    offsets = list(numbers.offset_dims)
    others = [a for a in range(len(kept) + len(batch)) if a not in offsets]
    places = [*offsets[:before], *others, *offsets[before:]]
    return (
        shaped
        if places == sorted(places)
        else shaped and shaped.transpose(np.argsort(places).tolist())
    )


def _reordered(q: QArray, permutation: np.ndarray, axis: int) -> QArray:
    """Moves no code: the blocks are scattered instead, as in act-order."""
    places = np.argsort(permutation).astype(np.int32)
    if q._leaves.order is not None:
        return with_leaves(q, order=jnp.take(places, q._leaves.order, mode="clip"))
    stack = q.shape[: min(axis, max(q.ndim - 2, 0))]  # a copy for each matrix, for `scan`
    places = places.reshape([-1 if a == axis else 1 for a in range(q.ndim)])
    return _with_order(q, jnp.broadcast_to(places, stack + places.shape[len(stack) :]), [axis])


def repacked(q: QArray, axes: Sequence[int]) -> QArray:
    """Packed again if it is not, along the best of `axes`."""
    if packed_axis(q) is not None or not q.ndim:
        return q
    return structure.packed_along(q, blocks.main_axis(q.shape, axes or range(q.ndim), 0))
