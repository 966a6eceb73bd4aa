"""`encode` and `decode`: any narrow type as bytes, even one that JAX cannot hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._rounding import Rounding, check_rounding
from jaxq.dtypes._table import (
    DType,
    bit_width,
    dtype_of,
    float_info,
    is_floating_point,
    is_signed_integral,
)

_NARROW = [dtype for dtype in DType if bit_width(dtype) <= 8 and dtype is not DType.BOOL]


def encode(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    saturate: bool = True,
) -> jax.Array:
    """Rounds floats to a type of at most 8 bits, and gives the bit patterns as uint8.

    Args:
        x: The floats, which are taken as float32. NaN becomes zero in a type that has no NaN.
        dtype: The type. float8_e8m0fnu only rounds to nearest, with ties up, and has no sign:
            negative numbers become NaN.
        rounding: "nearest_even", "nearest_away", "toward_zero" or "stochastic".
        key: A PRNG key, for stochastic rounding.
        saturate: If false, what is out of range becomes Inf or NaN, where the type has one.

    >>> encode(jnp.array([0.3, -100.0]), "float6_e2m3fn")
    Array([ 2, 63], dtype=uint8)
    """
    dtype, x = _narrow(dtype), jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"encode takes floats, got {x.dtype}; cast them with x.astype('float32')")
    check_rounding(rounding, has_key=key is not None)
    if dtype is DType.FLOAT8_E8M0FNU and rounding not in ("nearest_even", "nearest_away"):
        raise ValueError(f"{dtype} only rounds to nearest, got rounding={rounding!r}")
    return _encode(x, key, dtype, rounding, saturate)


def decode(codes: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """The float32 value of each bit pattern. Bits above the type's width are ignored.

    >>> decode(jnp.array([2, 63]), "float6_e2m3fn")
    Array([ 0.25, -7.5 ], dtype=float32)
    """
    dtype, codes = _narrow(dtype), jnp.asarray(codes)
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(f"decode takes integer bit patterns, as encode gives, got {codes.dtype}")
    return _decode(codes, dtype)


def _narrow(dtype: DTypeLike) -> DType:
    if dtype_of(dtype) not in _NARROW:
        raise ValueError(f"{dtype_of(dtype)} is not narrow; choose from {', '.join(_NARROW)}")
    return dtype_of(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _encode(
    x: jax.Array, key: jax.Array | None, dtype: DType, rounding: Rounding, saturate: bool
) -> jax.Array:
    x, bits = f32.widen(x), bit_width(dtype)
    noise = None if key is None else jax.random.uniform(key, x.shape, jnp.float32)
    if dtype is DType.FLOAT8_E8M0FNU:
        codes = codec.encode_e8m0(x, saturate=saturate)
    elif is_floating_point(dtype):
        codes = codec.encode_float(x, float_info(dtype), rounding, noise, saturate=saturate)
    else:
        low = -(1 << bits - 1) if is_signed_integral(dtype) else 0
        codes = codec.encode_integer(x, low, low + (1 << bits) - 1, rounding, noise)
    return (codes & (1 << bits) - 1).astype(np.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _decode(codes: jax.Array, dtype: DType) -> jax.Array:
    codes = codes.astype(jnp.int32) & (1 << bit_width(dtype)) - 1
    if dtype is DType.FLOAT8_E8M0FNU:
        return codec.decode_e8m0(codes)
    if is_floating_point(dtype):
        return codec.decode_float(codes, float_info(dtype))
    return codec.decode_integer(codes, bit_width(dtype), is_signed_integral(dtype))
