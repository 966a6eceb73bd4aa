"""The rules that choose each block's scale and zero point, and how a scale is stored."""

import math
import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import exact, tables
from jaxq._numerics.blocks import Shape, block_max, per_block
from jaxq._numerics.slabs import Slabs
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._table import DType, float_info

Scaling = typing.Literal["range", "mse", "floor", "ceil", "rceil", "even"]

_E4M3 = float_info(DType.FLOAT8_E4M3FN)
# A block that is not all zeros needs a scale that is neither zero nor flushed to it.
_SMALLEST_SCALE = {
    "float32": f32.SMALLEST_NORMAL,
    "bfloat16": f32.SMALLEST_NORMAL,
    "float16": 2.0**-24,
    "float8_e4m3fn": 2.0**-6,
}


class Scales(typing.NamedTuple):
    """Arrays of the data's rank and in their stored dtypes; the first two are grids.

    A learned table has one more axis, for its entries.
    """

    scale: jax.Array
    zero_point: jax.Array | None = None
    tensor_scale: jax.Array | None = None
    table: jax.Array | None = None

    def per_block(self) -> "Scales":
        grids = jax.tree.map(per_block, self._replace(table=None))
        return grids._replace(table=jax.tree.map(tables.per_block, self.table))


def choose_scales(
    x: Slabs, format: Format, block: Shape, scaling: Scaling, tensor_scale: jax.Array | None = None
) -> Scales:
    """Scales from the range of each block. One that holds NaN or Inf gets a NaN scale."""
    element = element_of(format)
    if format.asymmetric:
        low, high = x.reduce_blocks(block_range, block)
        finite = jnp.isfinite(low) & jnp.isfinite(high)
        span, steps = high - low, float(element.highest - element.lowest)
    else:
        span, steps = x.reduce_blocks(block_amax, block), element.peak
        if has_e8m0_scale(format):
            codes = e8m0_codes(f32.to_bits(span), element, scaling)
            return Scales(codes.astype(jnp.uint8))
        finite = jnp.isfinite(span)

    ideal = exact.divide(span, steps)
    if format.asymmetric:  # the span of two finite numbers can overflow
        ideal = jnp.where(span > f32.LARGEST, exact.divide(high / 2 - low / 2, steps / 2), ideal)
    if format.two_level:
        if tensor_scale is None:
            tensor_scale = _tensor_scale(jnp.where(finite, span, 0), steps)
        tensor_scale = tensor_scale.reshape((1,) * len(block))
        ideal = exact.divide(ideal, tensor_scale)

    ideal = clip_scale(ideal, format)
    # A block of zeros gets a zero scale. E4M3 keeps its minimum, as in NVFP4, if a code means zero.
    if not has_e4m3_scale(format) or element.bits == 1 or element.learned:
        ideal = jnp.where(span < f32.SMALLEST_NORMAL, 0, ideal)
    scale = store_scale(jnp.where(finite, ideal, jnp.nan), format)
    if not format.asymmetric:
        return Scales(scale, None, tensor_scale)

    steps_below = exact.divide(-low, total_scale(scale, tensor_scale, format))
    zero_point = element.lowest + codec.encode_integer(steps_below, 0, int(steps))
    return Scales(scale, zero_point.astype(zero_point_dtype(element)), tensor_scale)


def resolve_scaling(scaling: Scaling | None, format: Format) -> Scaling:
    choices = typing.get_args(Scaling) if has_e8m0_scale(format) else ("range", "mse")
    if scaling is None:
        return "floor" if has_e8m0_scale(format) else "range"
    if scaling not in choices:
        raise ValueError(
            f"scaling={scaling!r} is not a rule for format '{format}'; choose from "
            + ", ".join(choices)
            + ("" if has_e8m0_scale(format) else " (floor, ceil, rceil and even need e8m0 scales)")
        )
    return scaling


def activation_scaling(scaling: Scaling | None, format: Format) -> Scaling:
    """`resolve_scaling` for activations, which suffer when OCP's rule clips a block's peak.

    These defaults measured best: FP8 has range to spare, and 8-bit integers clip by under a step.
    """
    element = element_of(format)
    if scaling is None and has_e8m0_scale(format):
        return "even" if element.bits < 8 else "rceil" if element.floating else "floor"
    return resolve_scaling(scaling, format)


def scale_range(format: Format) -> tuple[float, float]:
    """The least and the greatest float scale of a block that is not all zeros."""
    return _SMALLEST_SCALE[format.scale_dtype], float(jnp.finfo(format.scale_dtype).max)


def block_amax(x: jax.Array, block: Shape) -> jax.Array:
    """Each block's largest magnitude, which is NaN if the block holds one."""
    return f32.from_bits(block_max(f32.magnitude_bits(x), block))


def block_range(x: jax.Array, block: Shape) -> tuple[jax.Array, jax.Array]:
    """Each block's least and greatest value, widened to include zero."""
    bits = f32.to_bits(x)
    below, above = (block_max(jnp.maximum(side, 0), block) for side in (bits ^ f32.SIGN, bits))
    return -exact.flushed(f32.from_bits(below)), exact.flushed(f32.from_bits(above))


def clip_scale(scale: jax.Array, format: Format) -> jax.Array:
    return jnp.clip(scale, *scale_range(format))


def _tensor_scale(spans: jax.Array, steps: float) -> jax.Array:
    """Gives the widest block the largest E4M3 scale."""
    widest = f32.from_bits(f32.to_bits(spans).max(initial=0, keepdims=True))
    # The floor keeps its product with any block scale, and their reciprocals, normal.
    return jnp.maximum(exact.divide(widest, steps * _E4M3.largest), 2.0**-119)


def e8m0_codes(amax: jax.Array, element: Element, scaling: Scaling) -> jax.Array:
    """The E8M0 code for a block, from the float32 bits of its largest magnitude."""
    emax = math.floor(math.log2(element.peak))
    precision = element.floating.mantissa_bits if element.floating else max(element.bits - 2, 0)
    peak_mantissa = int(np.float32(element.peak).view(np.int32)) & f32.MANTISSA
    # Each rule is a threshold on the mantissa, past which the addition carries into the exponent.
    carry = {
        "floor": 0,
        "ceil": f32.MANTISSA,
        "even": 1 << (f32.MANTISSA_BITS - 1 - precision),
        "rceil": f32.MANTISSA - peak_mantissa,
        "range": f32.MANTISSA - peak_mantissa,
    }[scaling]
    codes = jnp.clip(((amax + carry) >> f32.MANTISSA_BITS) - emax, 0, codec.E8M0_NAN - 1)
    return jnp.where(amax >= f32.INF, codec.E8M0_NAN, codes)


def zero_point_dtype(element: Element) -> DType:
    return DType.INT8 if element.signed else DType.UINT8


def scale_storage_dtype(format: Format) -> np.dtype:
    """FP8 scales are kept as bytes: XLA widens one to move it, which turns E8M0's 0 into NaN."""
    dtype = np.dtype(format.scale_dtype)
    return np.dtype(np.uint8) if dtype.itemsize == 1 else dtype


def store_scale(scale: jax.Array, format: Format) -> jax.Array:
    """Rounds a float32 scale to the nearest value of the format's scale dtype."""
    if has_e8m0_scale(format):
        return codec.encode_e8m0(scale).astype(jnp.uint8)
    if has_e4m3_scale(format):
        return codec.encode_float(scale, _E4M3).astype(jnp.uint8)
    if format.scale_dtype == "float32":
        return scale
    # XLA may drop a narrowing cast that a widening one follows.
    return lax.optimization_barrier(scale.astype(format.scale_dtype))


def nan_scale(format: Format) -> np.ndarray:
    """NaN, as the format stores its scales."""
    return np.array(np.nan).astype(format.scale_dtype).view(scale_storage_dtype(format))


def scale_value(scale: jax.Array, format: Format) -> jax.Array:
    """A stored scale as float32."""
    if has_e8m0_scale(format):
        return codec.decode_e8m0(scale.astype(jnp.int32))
    if has_e4m3_scale(format):
        return codec.decode_float(scale.astype(jnp.int32), _E4M3)
    return scale.astype(jnp.float32)


def total_scale(scale: jax.Array, tensor_scale: jax.Array | None, format: Format) -> jax.Array:
    return with_tensor_scale(scale_value(scale, format), tensor_scale)


def with_tensor_scale(scale: jax.Array, tensor_scale: jax.Array | None) -> jax.Array:
    return scale if tensor_scale is None else f32.opaque(tensor_scale.astype(jnp.float32) * scale)
