"""GGUF's block types. Each decoder takes [blocks, bytes], and gives codes, scales and offsets.

A K-quant scales each group by a float16 times a small integer. Their product is exact in float32,
and that is what the QArray keeps. The types with one float16 or E8M0 scale can be written too.
"""

import math
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.tensor import Tensor, deferred
from jaxq._formats.element import ELEMENTS
from jaxq._formats.format import Format, element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray, layout_of, leaves_of

Parts = tuple[np.ndarray, ...]

BLOCK = 32  # values, in the types that are written
FORMAT_CHOICES = (
    "int4-g32-f16 (Q4_0), int5-g32-f16 (Q5_0), int8-g32-f16 (Q8_0), mxfp4 or nvfp4, with blocks "
    "along the inputs"
)
_BLOCKS_AT_ONCE = 1 << 13  # so that the temporaries stay in cache
# IQ4's codes index these numbers. No 4-bit element has them, so they are held as int8.
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)


def _fields(data: np.ndarray, width: int, run: int) -> np.ndarray:
    """Each run of bytes holds its first `run` values in the lowest bits, and so on upwards."""
    runs = data.reshape(len(data), -1, run)
    places = [(runs >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
    return np.stack(places, axis=2).reshape(len(data), -1)


def _f16(b: np.ndarray, start: int) -> np.ndarray:
    return b[:, start : start + 2].copy().view(np.float16)


def _f16_times(b: np.ndarray, start: int, factors: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return _f16(b, start).astype(np.float32) * factors


def _q5_codes(b: np.ndarray) -> np.ndarray:
    return _nibbles(b) | _fields(b[:, -20:-16], 1, 1) * 16


def _q2_k(b: np.ndarray) -> Parts:
    codes, factors = _fields(b[:, 16:80], 2, 32), b[:, :16]
    return codes, _f16_times(b, 80, factors & 15), -_f16_times(b, 82, factors >> 4)


def _q3_k(b: np.ndarray) -> Parts:
    factors = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) * 16
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) * 4
    return codes, _f16_times(b, 108, factors.view(np.int8) - 32)


def _q4_k(b: np.ndarray) -> Parts:
    scales, minimums, low_bits = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    return (
        _fields(b[:, -128:], 4, 32),
        _f16_times(b, 0, np.hstack([scales & 63, low_bits & 15 | (scales >> 6) * 16])),
        -_f16_times(b, 2, np.hstack([minimums & 63, low_bits >> 4 | (minimums >> 6) * 16])),
    )


def _q5_k(b: np.ndarray) -> Parts:
    codes, scale, offset = _q4_k(b)
    return codes | _fields(b[:, 16:48], 1, 32) * 16, scale, offset


def _q6_k(b: np.ndarray) -> Parts:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) * 16
    return codes, _f16_times(b, 208, b[:, 192:208].view(np.int8))


def _iq4_xs(b: np.ndarray) -> Parts:
    factors = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) * 16
    return _IQ4[_fields(b[:, 8:], 4, 16)], _f16_times(b, 0, factors.view(np.int8) - 32)


def _tq1_0(b: np.ndarray) -> Parts:
    def digits(data: np.ndarray, count: int) -> list[np.ndarray]:
        """Each byte is a fraction of 256, whose first digits in base 3 are the codes."""
        return [(data * np.uint8(3**i)).astype(np.uint16) * 3 // 256 for i in range(count)]

    codes = np.hstack(digits(b[:, :32], 5) + digits(b[:, 32:48], 5) + digits(b[:, 48:52], 4))
    return codes.astype(np.int8) - 1, _f16(b, 52)


def _nvfp4(b: np.ndarray) -> Parts:
    scales = b[:, :4]  # they have no sign, and llama.cpp reads NaN as 0
    return _fields(b[:, 4:], 4, 8), np.where(scales == 0x7F, 0, scales & 0x7F)


def _tq2_0(b: np.ndarray) -> Parts:
    return _fields(b[:, :64], 2, 32).view(np.int8) - 1, _f16(b, 64)


def _nibbles(b: np.ndarray) -> np.ndarray:
    """The 32 codes that end a block."""
    return _fields(b[:, -16:], 4, 16)


class _Type(typing.NamedTuple):
    element: str  # unsigned ones are centered, unless there is an offset
    group: int
    scale_dtype: str
    has_offset: bool
    decode: Callable[[np.ndarray], Parts]


TYPES = {
    "Q8_0": _Type("int8", 32, "float16", False, lambda b: (b[:, 2:], _f16(b, 0))),
    "Q4_0": _Type("uint4", 32, "float16", False, lambda b: (_nibbles(b), _f16(b, 0))),
    "Q4_1": _Type("uint4", 32, "float16", True, lambda b: (_nibbles(b), _f16(b, 0), _f16(b, 2))),
    "Q5_0": _Type("uint5", 32, "float16", False, lambda b: (_q5_codes(b), _f16(b, 0))),
    "Q5_1": _Type("uint5", 32, "float16", True, lambda b: (_q5_codes(b), _f16(b, 0), _f16(b, 2))),
    "MXFP4": _Type("float4_e2m1fn", 32, "uint8", False, lambda b: (_nibbles(b), b[:, :1])),
    "Q2_K": _Type("uint2", 16, "float32", True, _q2_k),
    "Q3_K": _Type("uint3", 16, "float32", False, _q3_k),
    "Q4_K": _Type("uint4", 32, "float32", True, _q4_k),
    "Q5_K": _Type("uint5", 32, "float32", True, _q5_k),
    "Q6_K": _Type("uint6", 16, "float32", False, _q6_k),
    "IQ4_NL": _Type("int8", 32, "float16", False, lambda b: (_IQ4[_nibbles(b)], _f16(b, 0))),
    "IQ4_XS": _Type("int8", 32, "float32", False, _iq4_xs),
    "NVFP4": _Type("float4_e2m1fn", 16, "uint8", False, _nvfp4),
    "TQ1_0": _Type("int2", 256, "float16", False, _tq1_0),
    "TQ2_0": _Type("int3", 256, "float16", False, _tq2_0),
}


def weight(
    name: str, shape: Shape, rows: Tensor, block_bytes: int, tensor_scale: Tensor | None
) -> QArray:
    kind = TYPES[name]
    width, grid = ELEMENTS[kind.element].bits, (*shape[:-1], shape[-1] // kind.group)
    leaves = [
        jax.ShapeDtypeStruct(common.packed_shape(shape, width), np.uint8),
        *[jax.ShapeDtypeStruct(grid, kind.scale_dtype)] * (1 + kind.has_offset),
    ]

    def decode() -> list[np.ndarray]:
        blocks = rows.read().reshape(-1, block_bytes)
        results = [np.empty(leaf.shape, leaf.dtype) for leaf in leaves]
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = slice(start, start + _BLOCKS_AT_ONCE)
            codes, *grids = kind.decode(blocks[some])
            parts = common.pack(codes.view(np.uint8) & (1 << width) - 1, width), *grids
            for result, part in zip(results, parts, strict=True):
                result.reshape(len(blocks), -1)[some] = part
        return results

    data, scale, *offset = deferred(leaves, decode)
    if scale.dtype == np.uint8:
        scale = scale.view(common.E4M3 if name == "NVFP4" else common.E8M0)
    if tensor_scale:
        cells = (*shape[:-2], 1, 1)[-len(shape) :]
        tensor_scale = tensor_scale.map(lambda x: np.resize(x, cells), cells, np.float32)
    return common.weight(
        kind.element,
        (kind.group, 1),
        shape,
        data,
        scale,
        tensor_scale=tensor_scale,
        offset=offset[0] if offset else None,
        centered=kind.element.startswith("uint") and not offset,
    )


def is_k_quant(name: str, format: Format) -> bool:
    """Whether it is a K-quant that reads as `format`. `pack` cannot recover its two scales."""
    if (kind := TYPES.get(name)) is None or kind.scale_dtype != "float32":
        return False
    return format == Format(kind.element, block=(kind.group, 1), asymmetric=kind.has_offset)


def block_length(format: Format) -> int:
    """What a row's length must be a multiple of."""
    return 64 if format.element == TYPES["NVFP4"].element and has_e4m3_scale(format) else BLOCK


def why_unpackable(q: QArray) -> str | None:
    """For a QArray with no transforms. `pack` may still find a scale that float16 cannot hold."""
    length, along = q.shape[-1], q.block_shape[-1]
    if type_for(q) == "NVFP4":
        cells = getattr(leaves_of(q).tensor_scale, "shape", ())[-2:]
        if q.block_shape != (1,) * (q.ndim - 1) + (16,) or math.prod(cells) > 1:
            return "NVFP4 has a scale for 16 inputs of one row, and one for the whole matrix"
    elif along % BLOCK and along < length:
        return f"each scale covers {along} of a row's inputs, which is no multiple of {BLOCK}"
    return None if type_for(q) else "no block type has its values"


def type_for(q: QArray) -> str | None:
    """The smallest block type that has all the values of the format."""
    element, stored, is_centered = element_of(q.format), leaves_of(q), layout_of(q).centered
    if element.name == TYPES["MXFP4"].element and has_e8m0_scale(q.format):
        return "MXFP4" if stored.offset is None else None
    if element.name == TYPES["NVFP4"].element and has_e4m3_scale(q.format):
        return "NVFP4" if stored.offset is None else None
    if element.floating or element.is_looked_up or (is_centered and element.center % 1):
        return None
    width, choices = element.bits, ["Q4_1", "Q5_1"]
    if stored.offset is None:
        # zero_point * scale seldom fits in a float16 minimum, but code - zero_point fits in a
        # bit more.
        width += stored.zero_point is not None or not (element.signed or is_centered)
        choices = ["Q4_0", "Q5_0", "Q8_0"]
    return next((name for name in choices if ELEMENTS[TYPES[name].element].bits >= width), None)


def pack(q: QArray, name: str) -> np.ndarray:
    """The bytes of each row, in the type that `type_for` named. The leaves are in NumPy."""
    element, stored, target = element_of(q.format), leaves_of(q), ELEMENTS[TYPES[name].element]
    if name == "NVFP4":
        if (stored.scale & 0x80).any():
            raise ValueError("NVFP4's scales have no sign")
        codes = _pack_fields(_codes(q).reshape(*q.shape[:-1], -1, 64), 4, 8)
        return _joined(stored.scale.reshape(*codes.shape[:-1], 4), codes)
    codes = _codes(q).reshape(*q.shape[:-1], -1, BLOCK)

    def by_block(grid: np.ndarray) -> np.ndarray:
        for axis, (length, extent) in enumerate(zip(q.shape, q.block_shape, strict=True)):
            if grid.shape[axis] > 1:
                starts = np.arange(0, length, BLOCK if axis == q.ndim - 1 else 1)
                grid = grid.take(starts // extent, axis)
        return np.broadcast_to(grid[..., None], (*codes.shape[:-1], 1))

    scale = stored.scale.view(q.format.scale_dtype).astype(np.float32) * np.float32(element.unit)
    scale = by_block(scale if stored.tensor_scale is None else scale * stored.tensor_scale)
    if not np.isfinite(scale).all():
        raise ValueError("its scales overflow")
    if name == "MXFP4":
        return _joined(by_block(stored.scale), _pack_fields(codes, 4, 16))

    if element.signed:
        codes = codes ^ np.uint8(-element.lowest)
    zero: Any = np.int32(element.center if layout_of(q).centered else 0) - element.lowest
    if stored.zero_point is not None:
        zero = zero + by_block(stored.zero_point).astype(np.int32)
    if stored.offset is not None:
        minimum = by_block(stored.offset).astype(np.float64) - zero * scale.astype(np.float64)
        halves = [_exact_f16(scale, "scale"), _exact_f16(minimum, "minimum")]
    else:
        values = codes - np.clip(zero, -512, 512).astype(np.int16)
        half = 1 << (target.bits - 1)
        if values.min() < -half or values.max() >= half:
            raise ValueError(f"its zero points put a value outside the range of {name}")
        # The E8M0 scale of a block of zeros is far below float16's range.
        if has_e8m0_scale(q.format):
            scale = np.where(values.any(-1, keepdims=True), scale, 0)
        halves = [_exact_f16(scale, "scale")]
        codes = (values + int(target.center)).astype(np.uint8)
    if target.bits == 8:
        return _joined(*halves, codes)
    fifth_bits = [_pack_fields(codes >> 4, 1, 1)] if target.bits == 5 else []
    return _joined(*halves, *fifth_bits, _pack_fields(codes & 15, 4, 16))


def _codes(q: QArray) -> np.ndarray:
    data, axis = leaves_of(q).data.view(np.uint8), layout_of(q).packed_axis
    if axis is None:
        return data
    codes = common.unpack(np.moveaxis(data, axis, -1), element_of(q.format).bits, q.shape[axis])
    return np.moveaxis(codes, -1, axis)


def _exact_f16(x: np.ndarray, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        half = x.astype(np.float16, order="C")
    if (inexact := (half != x) | np.isinf(half)).any():
        raise ValueError(f"float16 cannot hold its {what} {x[inexact][0]:.9g}")
    return half.view(np.uint8)


def _pack_fields(codes: np.ndarray, width: int, run: int) -> np.ndarray:
    """The inverse of `_fields`, on the last axis."""
    places = codes.reshape(*codes.shape[:-1], -1, 8 // width, run)
    data = sum(places[..., i, :] * np.uint8(1 << (i * width)) for i in range(8 // width))
    return np.reshape(data, (*codes.shape[:-1], -1))


def _joined(*parts: np.ndarray) -> np.ndarray:
    blocks = np.concatenate(parts, axis=-1)
    return blocks.reshape(*blocks.shape[:-2], -1)
