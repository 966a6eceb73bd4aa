"""rocke's quantized types and its saturating conversion."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq import dtypes
from jaxq._numerics import exact
from jaxq._ops.quantize import float_array
from jaxq.dtypes import DType
from jaxq.dtypes import _float32 as f32

__all__ = ["dequantize", "quant_dtype", "quantize"]

_SPELLINGS = {
    **dict.fromkeys(["i8", "int8"], DType.INT8),
    **dict.fromkeys(["fp8e4m3", "fp8", "fp8_e4m3"], DType.FLOAT8_E4M3FN),
    **dict.fromkeys(["bf8e5m2", "bf8", "fp8_e5m2"], DType.FLOAT8_E5M2),
}


def quant_dtype(name: str) -> DType:
    """The type for one of rocke's eight spellings, which are case-sensitive.

    >>> str(quant_dtype("bf8"))
    'float8_e5m2'
    """
    if not isinstance(name, str) or name not in _SPELLINGS:
        raise ValueError(f"unsupported quant dtype {name!r}; expected one of {sorted(_SPELLINGS)}")
    return _SPELLINGS[name]


def quantize(x: ArrayLike, inv_scale: ArrayLike, dtype: str) -> jax.Array:
    """Rounds `x * inv_scale` to nearest even, within ±127, ±448 or ±57344.

    NaN stays NaN in FP8, and becomes -127 in int8.

    Args:
        x: The floats.
        inv_scale: The reciprocal of the scale, which broadcasts against `x`.
        dtype: One of rocke's spellings.

    >>> quantize(jnp.array([1.25, -100.0]), 2.0, "i8")
    Array([   2, -127], dtype=int8)
    """
    target = quant_dtype(dtype)
    scaled = exact.multiply(f32.widen(float_array(x)), jnp.asarray(inv_scale, jnp.float32))
    if target is DType.INT8:
        scaled = jnp.fmax(scaled, -127)
    return lax.bitcast_convert_type(dtypes.encode(scaled, target), target)


def dequantize(q: ArrayLike, scale: ArrayLike) -> jax.Array:
    """`q * scale`, in float32."""
    return exact.multiply(jnp.asarray(q).astype(jnp.float32), jnp.asarray(scale, jnp.float32))
