"""The element types, and the facts about each that everything else derives from."""

import dataclasses
import enum
import functools
from typing import Any

import ml_dtypes
import numpy as np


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
