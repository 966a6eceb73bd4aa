"""Rearrangements that always give a QArray, by cutting blocks and widening formats if they must.

`structure` gives up instead, since inside a model floats are cheaper than a scale for each entry.
`canonical` then lays the result out as `quantize` would, so that there and back gives equal leaves.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, coding, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import total_scale, zero_point_dtype
from jaxq._qarray import parts, structure
from jaxq._qarray.leaves import PER_ENTRY, SHARED
from jaxq._qarray.qarray import (
    QArray,
    act_order_of,
    code_bytes,
    codes_of,
    implied_zero_point,
    relayout,
    with_leaves,
    with_transforms,
    without,
)
from jaxq._qarray.structure import grid_shape, order_axes, packed_axis, with_extents
from jaxq._qarray.transforms import ActOrder, Smoothing

_DIFFERENT_ORDERS = (
    "their act-order permutations (g_idx) differ, and a matrix can have only one; keep them apart"
)


class LossyError(ValueError):
    """No QArray holds the result exactly. The message completes "cannot ... the weights: "."""


def _in_one_format(pieces: Sequence[QArray]) -> list[QArray]:
    """The same numbers, with one format and the same side leaves. Blocks are left as they are."""
    if len({(q.dtype, q._layout.rounded_to) for q in pieces}) > 1:
        dtypes = sorted({(*q._layout.rounded_to, q.dtype.name)[0] for q in pieces})
        raise LossyError(
            f"they are rounded to different dtypes ({', '.join(dtypes)}); cast each to the "
            "narrowest of those first"
        )
    pieces = _with_input_scales(_with_offsets(_with_one_element(pieces)))
    element, side = element_of(pieces[0].format), pieces[0]._leaves.side
    asymmetric = any(q.format.asymmetric for q in pieces) and element.is_integer
    kinds = {(q.format.scale_dtype, q.format.two_level, q._leaves.scale.dtype) for q in pieces}
    if len(kinds) > 1:
        pieces = list(map(_with_float_scale, pieces))
    along, across = ({q.format.block[i] for q in pieces} for i in (0, 1))
    format = dataclasses.replace(
        pieces[0].format,
        block=(min(along - {0}, default=0), min(across - {0}, default=0)),
        asymmetric=asymmetric and ("zero_point" in side or "offset" in side),
    )
    return [relayout(q, format=format) for q in pieces]


def _with_one_element(pieces: Sequence[QArray]) -> list[QArray]:
    def kind(q: QArray) -> object:
        return q.format.element, q._layout.centered, getattr(q._leaves.zero_point, "dtype", None)

    if len(set(map(kind, pieces))) == 1:
        return list(pieces)
    if any(element_of(q.format).learned for q in pieces):
        return _with_tables(pieces)
    pieces = [_in_whole_units(q) for q in pieces]
    own = [element_of(q.format) for q in pieces]
    if all(each.is_integer and not _center(q) % 1 for each, q in zip(own, pieces, strict=True)):
        if any(q._leaves.zero_point is not None for q in pieces):
            return _with_zero_points(pieces)
        if len({(each.signed, _center(q)) for each, q in zip(own, pieces, strict=True)}) == 1:
            widest = max(own, key=lambda each: each.bits)
            return [_recoded(q, widest, -_center(q)) for q in pieces]
        if any(
            not each.signed and not q._layout.centered for each, q in zip(own, pieces, strict=True)
        ):
            return _with_zero_points(pieces)
    needed = set().union(*map(_numbers_of, pieces))
    for element in sorted([*own, *ELEMENTS.values()], key=lambda each: each.bits):
        if not element.learned and needed <= _bit_patterns(_values(element)):
            return [_recoded(q, element, None) for q in pieces]
    raise _no_common_element(pieces)


def _no_common_element(pieces: Sequence[QArray]) -> LossyError:
    names = " and ".join(sorted({str(q.format) for q in pieces}))
    return LossyError(
        f"no element type holds every value of {names}; quantize them to formats of one kind, "
        "or keep them apart"
    )


def _with_tables(pieces: Sequence[QArray]) -> list[QArray]:
    """Each keeps its codes, as indices into a table of its own values."""
    if any(q._leaves.zero_point is not None or element_of(q.format).holds_nan for q in pieces):
        raise _no_common_element(pieces)
    bits = max(element_of(q.format).bits for q in pieces)

    def looked_up(q: QArray) -> QArray:
        own, table, axis = element_of(q.format), q._leaves.table, structure.packed_axis(q)
        if table is None:
            table = coding.decode(jnp.arange(1 << own.bits, dtype=jnp.int32), own) - _center(q)
            table = jnp.expand_dims(table, range(q.ndim))
        table = jnp.pad(table, [(0, 0)] * q.ndim + [(0, (1 << bits) - (1 << own.bits))], "edge")
        format = dataclasses.replace(q.format, element=f"lut{bits}", asymmetric=False)
        layout = dataclasses.replace(
            q._layout, format=format, packed_axis=None, spare_bits=0, centered=False
        )
        q = QArray(layout, q._leaves._replace(data=code_bytes(q), table=table))
        return structure.packed_along(q, axis)

    return list(map(looked_up, pieces))


def _with_input_scales(pieces: Sequence[QArray]) -> list[QArray]:
    if not any(q._layout.smoothed for q in pieces):
        return list(pieces)
    ones = jnp.ones((1,) * pieces[0].ndim, jnp.float32)
    return [q if q._layout.smoothed else with_transforms(q, Smoothing(ones)) for q in pieces]


def _center(q: QArray) -> float:
    return element_of(q.format).center * q._layout.centered


def _in_whole_units(q: QArray) -> QArray:
    """MXINT8 as int8."""
    if (unit := element_of(q.format).unit) == 1:
        return q
    q = _with_float_scale(q)
    format = dataclasses.replace(q.format, element="int8")
    return relayout(with_leaves(q, scale=q._leaves.scale * unit), format=format)


def _with_zero_points(pieces: Sequence[QArray]) -> list[QArray]:
    """In the widest integer type. Values and zero points are shifted together into its range."""
    widest = max(pieces, key=lambda q: (element_of(q.format).bits, q.format.asymmetric))
    element = element_of(widest.format)
    is_wide = any(getattr(q._leaves.zero_point, "dtype", None) == np.int32 for q in pieces)

    def moved(q: QArray) -> QArray:
        own = element_of(q.format)
        shift = 0 if own.signed == element.signed else element.lowest - own.lowest
        zero = implied_zero_point(q)
        zero = jnp.zeros_like(q._leaves.scale, jnp.int32) if zero is None else zero.astype("int32")
        zero = (zero + shift).astype("int32" if is_wide else zero_point_dtype(element))
        q = with_leaves(_recoded(q, element, shift), zero_point=zero)
        q = _with_float_scale(q) if q.format.scale_dtype == "float8_e8m0fnu" else q
        return relayout(q, format=dataclasses.replace(q.format, asymmetric=True))

    return list(map(moved, pieces))


def _recoded(q: QArray, element: Element, shift: float | None) -> QArray:
    """As codes of `element`: of the values plus `shift`, or if None, minus the zero point."""
    axis, stored = structure.packed_axis(q), q._leaves.zero_point
    is_same = element == element_of(q.format) and not (shift or (shift is None and _center(q)))
    if element.bits < 8 and axis is None and q.ndim:
        axis = q.ndim - 1
    axis = axis if element.bits < 8 else None
    if not is_same or (stored is not None and shift is None):
        data = _codes_as(q, element, axis, shift)
        format = dataclasses.replace(q.format, element=element.name, asymmetric=False)
        layout = dataclasses.replace(q._layout, format=format, packed_axis=None, spare_bits=0)
        layout = layout if axis is None else layout.packed_along(axis, q.shape)
        format = dataclasses.replace(format, asymmetric=q.format.asymmetric and element.is_integer)
        q = QArray(
            dataclasses.replace(layout, format=format),
            q._leaves._replace(data=data, zero_point=None),
        )
    return relayout(q, centered=False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _codes_as(q: QArray, element: Element, axis: int | None, shift: float | None) -> jax.Array:
    values = coding.decode(codes_of(q), element_of(q.format))
    if shift:
        values += shift
    elif shift is None and (zero := implied_zero_point(q)) is not None:
        values -= blocks.spread(zero, q.block_shape, q.shape).astype(jnp.float32)
    codes = parts.exact_codes(values, Format(element.name))
    if axis is None:
        return codes.astype(element.storage_dtype)
    return packing.pack(codes, element.bits, axis)


def _values(element: Element) -> np.ndarray:
    if element.floating:
        return np.arange(1 << element.bits, dtype=np.uint8).view(element.name).astype(np.float32)
    return np.array(element.table or np.arange(element.lowest, element.highest + 1) * element.unit)


def _numbers_of(q: QArray) -> set[str]:
    """The possible values, with any zero point subtracted."""
    values, zero = _values(element_of(q.format)), q._leaves.zero_point
    if zero is None:
        return _bit_patterns(values - _center(q))
    span = 1 << 16 if zero.dtype == np.int32 else len(values)
    return _bit_patterns(np.arange(-span, span))


def _bit_patterns(values: np.ndarray) -> set[str]:
    """Unlike floats, these tell -0 from 0 and take NaN for NaN."""
    return {float(value).hex() for value in values}


def _with_offsets(pieces: Sequence[QArray]) -> list[QArray]:
    dtypes = {q._leaves.offset.dtype for q in pieces if q._leaves.offset is not None}
    if not dtypes:
        return list(pieces)
    dtype = functools.reduce(jnp.promote_types, dtypes)

    def offset(q: QArray) -> jax.Array:
        if q._leaves.offset is None:  # adding +0 would turn -0 into it
            return jnp.full_like(q._leaves.scale, -0.0, dtype)
        return q._leaves.offset.astype(dtype)

    return [with_leaves(q, offset=offset(q)) for q in pieces]


def _with_float_scale(q: QArray) -> QArray:
    """The equation multiplies the two levels in float32 first, so this changes no bit."""
    scale = total_scale(q._leaves.scale, q._leaves.tensor_scale, q.format)
    format = dataclasses.replace(q.format, scale_dtype="float32", two_level=False)
    return relayout(with_leaves(q, scale=scale, tensor_scale=None), format=format)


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
    """The largest block extents that are contiguous once these axes are merged."""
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
    pieces = _in_one_format([q for q in pieces if q.shape[axis]] or pieces[:1])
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
    joined = structure.concatenate([without(q, act_order_of(q)) for q in pieces], axis)
    return joined and _with_order(joined, shared, order_axes(pieces[0]))


def _with_one_order(pieces: list[QArray], axis: int) -> tuple[list[QArray], jax.Array | None]:
    """The pieces, all in act-order along the same axes or none, and any order that they share."""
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
    return with_transforms(q, ActOrder(order, tuple(a - q.ndim for a in axes)))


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


def canonical(q: QArray) -> QArray:
    """With a format that names its blocks, and laid out as `quantize` would lay that out."""
    if not q.size or not q.ndim:
        return q
    extents = tuple(map(min, q.block_shape, q.shape))
    spanned = [a for a, extent in enumerate(extents) if extent > 1]
    (along, across), packed = q.format.block, packed_axis(q)
    if across == 1:
        inputs = spanned or [q.ndim - 1 if packed is None else packed]
    elif packed in spanned:
        inputs = [packed]
    else:  # 8-bit codes have no packed axis, so guess the longest one that was not cut
        inputs = [
            max(
                spanned or [q.ndim - 1],
                key=lambda a: (extents[a] == (along or q.shape[a]), extents[a], a),
            )
        ]

    def size(axes: Sequence[int], named: int, may_be_whole: bool) -> int:
        is_whole = all(extents[a] == q.shape[a] for a in axes)
        count = math.prod(extents[a] for a in axes)
        return 0 if is_whole and may_be_whole else max(named, count) if is_whole else count

    channels = [a for a in spanned if a not in inputs]
    renamed = (
        size(inputs, along, along == 0),
        size(channels, across, along == 0 or across == 0) if channels else 1,
    )
    if along == 0 and across != 1 and all(extents[a] == q.shape[a] for a in spanned) and channels:
        renamed = (0, 0)
    block = q.block_shape
    for named in (renamed,) if renamed == (0, 0) else (q.format.block, renamed):
        usual = blocks.block_shape(q.shape, inputs, named)
        if tuple(map(min, usual, q.shape)) == extents:
            block = usual
            break
    else:  # a stack or split heads, whose blocks may have kept their size
        is_uncut = along * across == math.prod(extents)
        named = q.format.block if is_uncut else renamed
    q = relayout(q, format=dataclasses.replace(q.format, block=named), block=block)
    if packed is None or (across == 1 and spanned and packed not in inputs):
        return structure.packed_along(q, blocks.main_axis(q.shape, inputs, along))
    return _without_spare_codes(q)


def _without_spare_codes(q: QArray) -> QArray:
    """A slice may end within a byte, whose other bits must be zero."""
    if not q._layout.spare_bits:
        return q
    data, axis = q._leaves.data, packed_axis(q)
    assert axis is not None
    is_last = lax.broadcasted_iota(jnp.int32, data.shape, axis) == data.shape[axis] - 1
    return with_leaves(q, data=jnp.where(is_last, data & (0xFF >> q._layout.spare_bits), data))


def has_scales_by_piece(q: QArray) -> bool:
    """Whether it was joined from pieces that each had one scale, or one tensor scale."""
    (along, across), scale = q.format.block, q._leaves.tensor_scale
    return (
        along == 0 and across > 1
        if scale is None
        else scale.size > math.prod(q.shape[:-2]) or math.prod(scale.shape[-2:]) > 1
    )


def without_copies(q: QArray) -> QArray:
    """Drops equal copies of a concrete array's table or input scale, which joining made."""
    for name in q._leaves.side.keys() & {"table", "input_scale"} if q.size else ():
        x = getattr(q._leaves, name)
        axes = [a for a in range(max(q.ndim - 2, 0), q.ndim) if (x.min(a) == x.max(a)).all()]
        q = with_leaves(q, **{name: x.max(axes, keepdims=True)})
    return q


def with_one_tensor_scale(q: QArray) -> QArray:
    """A concrete piece of a fused weight, with one scale again wherever its copies are equal."""
    scale = q._leaves.tensor_scale
    grids = {name: x for name, x in q._leaves.side.items() if name not in PER_ENTRY}
    copies = grids if scale is None else {"tensor_scale": scale}
    axes = tuple(
        a
        for a in range(max(q.ndim - 2, 0), q.ndim)
        if q.size and (scale is not None or q.block_shape[a] > 1)
        if all((x.min(a) == x.max(a)).all() for x in copies.values())
    )
    q = with_leaves(q, **{name: x.max(axes, keepdims=True) for name, x in copies.items()})
    block = tuple(q.shape[a] if a in axes else n for a, n in enumerate(q.block_shape))
    return relayout(q, block=block) if scale is None else q
