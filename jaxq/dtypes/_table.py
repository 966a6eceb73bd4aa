"""The element types, and the facts about each that everything else derives from."""

import dataclasses
import enum
import functools
import operator
import re
from typing import Any

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike


class DType(enum.StrEnum):
    """An element type. `str()` gives its NumPy name, and NumPy and JAX accept it as a dtype.

    >>> str(DType.FLOAT4_E2M1FN), DType("int4").scalar_type
    ('float4_e2m1fn', <class 'ml_dtypes.int4'>)
    """

    BOOL = enum.auto()
    FLOAT32 = enum.auto()
    FLOAT64 = enum.auto()
    INT32 = enum.auto()
    INT64 = enum.auto()
    FLOAT16 = enum.auto()
    BFLOAT16 = enum.auto()
    FLOAT8_E4M3FN = enum.auto()
    FLOAT8_E5M2 = enum.auto()
    INT8 = enum.auto()
    UINT8 = enum.auto()
    INT16 = enum.auto()
    UINT16 = enum.auto()
    UINT32 = enum.auto()
    UINT64 = enum.auto()
    FLOAT8_E3M4 = enum.auto()
    FLOAT8_E4M3 = enum.auto()
    FLOAT8_E4M3FNUZ = enum.auto()
    FLOAT8_E4M3B11FNUZ = enum.auto()
    FLOAT8_E5M2FNUZ = enum.auto()
    FLOAT8_E8M0FNU = enum.auto()
    FLOAT6_E2M3FN = enum.auto()
    FLOAT6_E3M2FN = enum.auto()
    FLOAT4_E2M1FN = enum.auto()
    INT1 = enum.auto()
    UINT1 = enum.auto()
    INT2 = enum.auto()
    UINT2 = enum.auto()
    INT4 = enum.auto()
    UINT4 = enum.auto()

    @property
    def scalar_type(self) -> type[Any]:
        """The NumPy or ml_dtypes scalar type."""
        return np.dtype(self.value).type


_NAMES = frozenset(DType)


def dtype_of(x: Any) -> DType:
    """The `DType` of an array or a scalar, or the one that a name, dtype or scalar type means.

    Python's own numbers are read as NumPy reads them.

    >>> dtype_of(np.zeros(3, ml_dtypes.int4)), dtype_of(1.0)
    (<DType.INT4: 'int4'>, <DType.FLOAT64: 'float64'>)
    """
    if isinstance(x, bool | int | float | complex):
        x = type(x)
    if not isinstance(x, type):
        x = getattr(x, "dtype", x)
    name = x.name if isinstance(x, np.dtype) else np.dtype(x).name if isinstance(x, type) else x
    if not isinstance(name, str):
        raise TypeError(f"expected a DType, its name, a dtype, an array or a scalar, got {x!r}")
    if name not in _NAMES:
        raise ValueError(f"unknown dtype {name!r}; choose from {', '.join(DType)}")
    return DType(name)


def bit_width(dtype: DTypeLike) -> int:
    """The bits in one value; 1 for bool."""
    digits = re.search(r"\d+", dtype_of(dtype))
    return int(digits[0]) if digits else 1


def size_of(dtype: DTypeLike) -> int:
    """The bytes that one value takes on its own, which is 1 for every type under 8 bits."""
    return -(-bit_width(dtype) // 8)


def is_boolean(dtype: DTypeLike) -> bool:
    return dtype_of(dtype) is DType.BOOL


def is_floating_point(dtype: DTypeLike) -> bool:
    return "float" in dtype_of(dtype)


def is_integral(dtype: DTypeLike) -> bool:
    """Whether the type is a signed or unsigned integer, which bool is not."""
    return "int" in dtype_of(dtype)


def is_signed_integral(dtype: DTypeLike) -> bool:
    return dtype_of(dtype).startswith("int")


def is_unsigned_integral(dtype: DTypeLike) -> bool:
    return dtype_of(dtype).startswith("uint")


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    """The bit fields and the limits of a float type."""

    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float
    has_inf: bool
    has_negative_zero: bool
    nan_code: int | None


@functools.cache
def float_info(dtype: DType) -> FloatInfo:
    info = ml_dtypes.finfo(dtype.scalar_type)
    nan, inf, zero = np.array([np.nan, np.inf, -0.0]).astype(dtype.scalar_type)
    return FloatInfo(
        bits=info.bits,
        exponent_bits=info.nexp,
        mantissa_bits=info.nmant,
        bias=1 - info.minexp,
        largest=float(info.max),
        has_inf=bool(np.isinf(inf)),
        has_negative_zero=bool(zero == 0 and np.signbit(float(zero))),
        nan_code=int(nan.view(f"u{nan.itemsize}")) if np.isnan(nan) else None,
    )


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
