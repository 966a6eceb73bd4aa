"""The element types: their names, sizes and limits, and which of them can hold which."""

import dataclasses
import enum
import functools
import operator
import re
import typing
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

Casting = typing.Literal["no", "equiv", "safe", "same_kind", "unsafe"]


class DType(enum.StrEnum):
    """An element type. `str()` gives its NumPy name, and NumPy and JAX accept it as a dtype.

    >>> str(DType.FLOAT4_E2M1FN), DType("int4").scalar_type
    ('float4_e2m1fn', <class 'ml_dtypes.int4'>)
    """

    # Each row has the name, and the value of PJRT_Buffer_Type.
    BOOL = "bool", 1
    FLOAT32 = "float32", 11
    FLOAT64 = "float64", 12
    INT32 = "int32", 4
    INT64 = "int64", 5
    FLOAT16 = "float16", 10
    BFLOAT16 = "bfloat16", 13
    FLOAT8_E4M3FN = "float8_e4m3fn", 17
    FLOAT8_E5M2 = "float8_e5m2", 16
    INT8 = "int8", 2
    UINT8 = "uint8", 6
    INT16 = "int16", 3
    UINT16 = "uint16", 7
    UINT32 = "uint32", 8
    UINT64 = "uint64", 9
    FLOAT8_E3M4 = "float8_e3m4", 27
    FLOAT8_E4M3 = "float8_e4m3", 26
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", 20
    FLOAT8_E4M3B11FNUZ = "float8_e4m3b11fnuz", 18
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", 19
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 28
    FLOAT6_E2M3FN = "float6_e2m3fn", 32
    FLOAT6_E3M2FN = "float6_e3m2fn", 33
    FLOAT4_E2M1FN = "float4_e2m1fn", 29
    INT1 = "int1", 30
    UINT1 = "uint1", 31
    INT2 = "int2", 24
    UINT2 = "uint2", 25
    INT4 = "int4", 21
    UINT4 = "uint4", 22

    _pjrt_number: int

    def __new__(cls, name: str, pjrt_number: int = 0) -> Self:
        member = str.__new__(cls, name)
        member._value_, member._pjrt_number = name, pjrt_number
        return member

    @property
    def scalar_type(self) -> type[Any]:
        """The NumPy or ml_dtypes scalar type."""
        return np.dtype(self.value).type


_NAMES = frozenset(DType)
_FROM_PJRT = {dtype._pjrt_number: dtype for dtype in DType}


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
    return dtype_of(dtype)._pjrt_number


def from_pjrt_buffer_type(number: int) -> DType:
    """The inverse of `to_pjrt_buffer_type`."""
    if operator.index(number) not in _FROM_PJRT:
        raise ValueError(
            f"PJRT buffer type {number} has no DType; those that do are 1..13, 16..22 and 24..33"
        )
    return _FROM_PJRT[number]


def can_cast(from_: DTypeLike, to: DTypeLike, casting: Casting = "safe") -> bool:
    """Whether a cast is allowed under a rule.

    Args:
        from_: The source type.
        to: The target type.
        casting: "no" and "equiv" need equal types. "safe" needs every source value, Inf and NaN
            too, to exist in the target; as in NumPy, 64-bit integers may also go to float64.
            "same_kind" adds any cast along bool, unsigned, signed, float or within one of those.
            "unsafe" allows all.

    >>> can_cast("int4", "float6_e3m2fn"), can_cast("int8", "float4_e2m1fn")
    (True, False)
    """
    source, target = dtype_of(from_), dtype_of(to)
    if casting not in typing.get_args(Casting):
        choices = ", ".join(typing.get_args(Casting))
        raise ValueError(f"unknown casting {casting!r}; choose from {choices}")
    if casting in ("no", "equiv"):
        return source is target
    if casting == "unsafe" or (casting == "same_kind" and _kind(source) <= _kind(target)):
        return True
    return _values(target).holds(_values(source)) or (
        is_integral(source) and target is DType.FLOAT64
    )


def promote_types(a: DTypeLike, b: DTypeLike) -> DType:
    """The operand that safely holds the other, or else the smallest type that holds both.

    Integers come before floats, then fewer bits, then the order of `DType`. As in NumPy, the
    operation is not associative.

    >>> str(promote_types("int4", "uint4")), str(promote_types("float8_e4m3fn", "float8_e5m2"))
    ('int8', 'float16')
    """
    operands = {dtype_of(a), dtype_of(b)}
    holders = [dtype for dtype in DType if all(can_cast(x, dtype) for x in operands)]
    return min(
        holders,
        key=lambda t: (t not in operands, is_boolean(t), is_floating_point(t), bit_width(t)),
    )


def _kind(dtype: DType) -> int:
    kinds = is_boolean, is_unsigned_integral, is_signed_integral, is_floating_point
    return next(rank for rank, is_kind in enumerate(kinds) if is_kind(dtype))


class _Values(NamedTuple):
    """Every multiple of `step` from `low` to `high` with at most `digits` significant bits.

    Casts are judged by these, since JAX refuses most narrow pairs and NumPy calls int8 to FP4 safe.
    """

    low: float
    high: float
    step: float
    digits: int
    has_inf: bool = False
    has_nan: bool = False

    def holds(self, other: "_Values") -> bool:
        return (
            self.low <= other.low
            and self.high >= other.high
            and self.step <= other.step
            and self.digits >= other.digits
            and self.has_inf >= other.has_inf
            and self.has_nan >= other.has_nan
        )


@functools.cache
def _values(dtype: DType) -> _Values:
    if is_floating_point(dtype):
        info, limits = float_info(dtype), ml_dtypes.finfo(dtype.scalar_type)
        low, step, digits = float(limits.min), float(limits.smallest_subnormal), limits.nmant + 1
        return _Values(low, info.largest, step, digits, info.has_inf, info.nan_code is not None)
    bits = bit_width(dtype)
    if is_signed_integral(dtype):
        return _Values(-(1 << bits - 1), (1 << bits - 1) - 1, 1, max(bits - 1, 1))
    return _Values(0, (1 << bits) - 1, 1, bits)
