"""What MLIR and PJRT call each type."""

import operator

from jax.typing import DTypeLike

from jaxq.dtypes._table import DType, bit_width, dtype_of, is_floating_point, is_unsigned_integral

# The values of PJRT_Buffer_Type. 0 (invalid), 14 and 15 (complex) and 23 (token) have no DType.
_PJRT = {
    DType.BOOL: 1,
    DType.INT8: 2,
    DType.INT16: 3,
    DType.INT32: 4,
    DType.INT64: 5,
    DType.UINT8: 6,
    DType.UINT16: 7,
    DType.UINT32: 8,
    DType.UINT64: 9,
    DType.FLOAT16: 10,
    DType.FLOAT32: 11,
    DType.FLOAT64: 12,
    DType.BFLOAT16: 13,
    DType.FLOAT8_E5M2: 16,
    DType.FLOAT8_E4M3FN: 17,
    DType.FLOAT8_E4M3B11FNUZ: 18,
    DType.FLOAT8_E5M2FNUZ: 19,
    DType.FLOAT8_E4M3FNUZ: 20,
    DType.INT4: 21,
    DType.UINT4: 22,
    DType.INT2: 24,
    DType.UINT2: 25,
    DType.FLOAT8_E4M3: 26,
    DType.FLOAT8_E3M4: 27,
    DType.FLOAT8_E8M0FNU: 28,
    DType.FLOAT4_E2M1FN: 29,
    DType.INT1: 30,
    DType.UINT1: 31,
    DType.FLOAT6_E2M3FN: 32,
    DType.FLOAT6_E3M2FN: 33,
}
_FROM_PJRT = {number: dtype for dtype, number in _PJRT.items()}


def to_mlir_type(dtype: DTypeLike) -> str:
    """The type as StableHLO spells it. bool and int1 are both "i1".

    >>> to_mlir_type("float8_e4m3fn"), to_mlir_type("uint4")
    ('f8E4M3FN', 'ui4')
    """
    dtype = dtype_of(dtype)
    if dtype is DType.BFLOAT16:
        return "bf16"
    if is_floating_point(dtype):
        return f"f{bit_width(dtype)}{dtype.partition('_')[2].upper()}"
    return f"{'ui' if is_unsigned_integral(dtype) else 'i'}{bit_width(dtype)}"


def to_pjrt_buffer_type(dtype: DTypeLike) -> int:
    """The type's number in the `PJRT_Buffer_Type` enum of the PJRT C API.

    >>> to_pjrt_buffer_type("float4_e2m1fn")
    29
    """
    return _PJRT[dtype_of(dtype)]


def from_pjrt_buffer_type(number: int) -> DType:
    """The inverse of `to_pjrt_buffer_type`."""
    if operator.index(number) not in _FROM_PJRT:
        raise ValueError(
            f"PJRT buffer type {number} has no DType; those that do are 1..13, 16..22 and 24..33"
        )
    return _FROM_PJRT[number]
