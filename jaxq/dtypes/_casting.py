"""Casting and promotion, derived from the set of values that each type holds.

Neither can be delegated: JAX refuses most narrow pairs, and NumPy calls int8 to FP4 safe.
"""

import functools
import typing
from typing import NamedTuple

import ml_dtypes
from jax.typing import DTypeLike

from jaxq.dtypes._table import (
    DType,
    bit_width,
    dtype_of,
    float_info,
    is_boolean,
    is_floating_point,
    is_integral,
    is_signed_integral,
    is_unsigned_integral,
)

Casting = typing.Literal["no", "equiv", "safe", "same_kind", "unsafe"]
_KINDS = (is_boolean, is_unsigned_integral, is_signed_integral, is_floating_point)


class _Values(NamedTuple):
    """Every multiple of `step` from `low` to `high` with at most `digits` significant bits."""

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
    return next(rank for rank, is_kind in enumerate(_KINDS) if is_kind(dtype))
