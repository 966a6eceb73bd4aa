"""One format that holds the numbers of several QArrays, bit for bit."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, elements, packing
from jaxq._numerics.scales import total_scale, zero_point_dtype
from jaxq._qarray import parts, structure
from jaxq._qarray.qarray import (
    QArray,
    code_bytes,
    codes_of,
    implied_zero_point,
    relayout,
    with_input_scale,
    with_leaves,
)


class LossyError(ValueError):
    """No QArray holds the result exactly. The message completes "cannot ... the weights: "."""


def widened(pieces: Sequence[QArray]) -> list[QArray]:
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
            table = elements.decode(jnp.arange(1 << own.bits, dtype=jnp.int32), own) - _center(q)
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
    return [q if q._layout.smoothed else with_input_scale(q, ones) for q in pieces]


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
    """Moving the values and the zero point together lets any integer hold a narrower one."""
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
    """With the values plus `shift`, or else less the zero point, as codes of `element`."""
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
    values = elements.decode(codes_of(q), element_of(q.format))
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
    """All that a value less its zero point can be."""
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
