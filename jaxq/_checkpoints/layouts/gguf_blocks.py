"""GGUF's block types. Each decoder takes [blocks, bytes], and gives codes, scales and offsets.

A K-quant scales each group by a float16 times a small integer. Their product is exact in float32,
and that is what the QArray keeps.
"""

import typing
from collections.abc import Callable

import jax
import numpy as np

from jaxq._checkpoints.layouts import bits, weights
from jaxq._checkpoints.tensor import Tensor, deferred
from jaxq._formats.element import ELEMENTS
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray

Parts = tuple[np.ndarray, ...]

_BLOCKS_AT_ONCE = 1 << 13  # so that the temporaries stay in cache
# IQ4's codes index these numbers. No 4-bit element has them, so they are held as int8.
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)


def _fields(data: np.ndarray, width: int, run: int) -> np.ndarray:
    """Each run of bytes holds its first `run` values in the lowest bits, and so on upwards."""
    runs = data.reshape(len(data), -1, run)
    places = [(runs >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
    return np.stack(places, axis=2).reshape(len(data), -1)


def _half(b: np.ndarray, start: int) -> np.ndarray:
    return b[:, start : start + 2].copy().view(np.float16)


def _times(b: np.ndarray, start: int, factors: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return _half(b, start).astype(np.float32) * factors


def _q5_codes(b: np.ndarray) -> np.ndarray:
    return _fields(b[:, -16:], 4, 16) | _fields(b[:, -20:-16], 1, 1) * 16


def _q2_k(b: np.ndarray) -> Parts:
    return (
        _fields(b[:, 16:80], 2, 32),
        _times(b, 80, b[:, :16] & 15),
        -_times(b, 82, b[:, :16] >> 4),
    )


def _q3_k(b: np.ndarray) -> Parts:
    factors = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) * 16
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) * 4
    return codes, _times(b, 108, factors.view(np.int8) - 32)


def _q4_k(b: np.ndarray) -> Parts:
    scales, minimums, low_bits = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    return (
        _fields(b[:, -128:], 4, 32),
        _times(b, 0, np.hstack([scales & 63, low_bits & 15 | (scales >> 6) * 16])),
        -_times(b, 2, np.hstack([minimums & 63, low_bits >> 4 | (minimums >> 6) * 16])),
    )


def _q5_k(b: np.ndarray) -> Parts:
    codes, scale, offset = _q4_k(b)
    return codes | _fields(b[:, 16:48], 1, 32) * 16, scale, offset


def _q6_k(b: np.ndarray) -> Parts:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) * 16
    return codes, _times(b, 208, b[:, 192:208].view(np.int8))


def _iq4_xs(b: np.ndarray) -> Parts:
    factors = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) * 16
    return _IQ4[_fields(b[:, 8:], 4, 16)], _times(b, 0, factors.view(np.int8) - 32)


class _Type(typing.NamedTuple):
    element: str  # unsigned ones are centered, unless there is an offset
    group: int
    scale_dtype: str
    has_offset: bool
    decode: Callable[[np.ndarray], Parts]


TYPES = {
    "Q8_0": _Type("int8", 32, "float16", False, lambda b: (b[:, 2:], _half(b, 0))),
    "Q4_0": _Type("uint4", 32, "float16", False, lambda b: (_fields(b[:, 2:], 4, 16), _half(b, 0))),
    "Q4_1": _Type(
        "uint4", 32, "float16", True, lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))
    ),
    "Q5_0": _Type("uint5", 32, "float16", False, lambda b: (_q5_codes(b), _half(b, 0))),
    "Q5_1": _Type("uint5", 32, "float16", True, lambda b: (_q5_codes(b), _half(b, 0), _half(b, 2))),
    "MXFP4": _Type(
        "float4_e2m1fn", 32, "uint8", False, lambda b: (_fields(b[:, 1:], 4, 16), b[:, :1])
    ),
    "Q2_K": _Type("uint2", 16, "float32", True, _q2_k),
    "Q3_K": _Type("uint3", 16, "float32", False, _q3_k),
    "Q4_K": _Type("uint4", 32, "float32", True, _q4_k),
    "Q5_K": _Type("uint5", 32, "float32", True, _q5_k),
    "Q6_K": _Type("uint6", 16, "float32", False, _q6_k),
    "IQ4_NL": _Type(
        "int8", 32, "float16", False, lambda b: (_IQ4[_fields(b[:, 2:], 4, 16)], _half(b, 0))
    ),
    "IQ4_XS": _Type("int8", 32, "float32", False, _iq4_xs),
}


def weight(name: str, shape: Shape, rows: Tensor, block_bytes: int) -> QArray:
    kind = TYPES[name]
    width, grid = ELEMENTS[kind.element].bits, (*shape[:-1], shape[-1] // kind.group)
    leaves = [
        jax.ShapeDtypeStruct(weights.packed_shape(shape, width), np.uint8),
        *[jax.ShapeDtypeStruct(grid, kind.scale_dtype)] * (1 + kind.has_offset),
    ]

    def decode() -> list[np.ndarray]:
        blocks = rows.read().reshape(-1, block_bytes)
        results = [np.empty(leaf.shape, leaf.dtype) for leaf in leaves]
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = slice(start, start + _BLOCKS_AT_ONCE)
            codes, *grids = kind.decode(blocks[some])
            parts = bits.pack(codes.view(np.uint8), width), *grids
            for result, part in zip(results, parts, strict=True):
                result.reshape(len(blocks), -1)[some] = part
        return results

    data, scale, *offset = deferred(leaves, decode)
    return weights.weight(
        kind.element,
        (kind.group, 1),
        shape,
        data,
        scale.view(weights.E8M0) if scale.dtype == np.uint8 else scale,
        offset=offset[0] if offset else None,
        centered=kind.element.startswith("uint") and not offset,
    )
