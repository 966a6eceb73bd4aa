"""Lays a moved QArray out as `quantize` would, so that there and back gives the same leaves."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxq._numerics import blocks
from jaxq._qarray import structure
from jaxq._qarray.leaves import PER_ENTRY
from jaxq._qarray.qarray import QArray, relayout, with_leaves
from jaxq._qarray.structure import packed_axis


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
    else:  # bytes in square blocks do not tell, so take the longest axis that was not cut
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


def is_fused(q: QArray) -> bool:
    """Whether parts of one matrix have what `quantize` would give only to all of it."""
    (along, across), scale = q.format.block, q._leaves.tensor_scale
    return (
        along == 0 and across > 1
        if scale is None
        else scale.size > math.prod(q.shape[:-2]) or math.prod(scale.shape[-2:]) > 1
    )


def shared_again(q: QArray) -> QArray:
    """For a concrete array, whose table or input scale was copied along an axis to be joined."""
    for name in q._leaves.side.keys() & {"table", "input_scale"} if q.size else ():
        x = getattr(q._leaves, name)
        axes = [a for a in range(max(q.ndim - 2, 0), q.ndim) if (x.min(a) == x.max(a)).all()]
        q = with_leaves(q, **{name: x.max(axes, keepdims=True)})
    return q


def unfused(q: QArray) -> QArray:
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
