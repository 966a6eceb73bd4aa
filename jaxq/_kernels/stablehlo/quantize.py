"""The quantizer in arithmetic and casts, for exported activations. Its bits are `quantize`'s."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format, has_e4m3_scale, has_e8m0_scale
from jaxq._kernels.stablehlo.dequantize import with_sign_of
from jaxq._kernels.stablehlo.values import has_native_types, is_native, native_dtype, to_bytes
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.by_export import Exportable, Value, emit
from jaxq._numerics.coding import Coder, remove_float_scale
from jaxq._numerics.scales import ScaleOps, Scales, choose_scales, store_scale
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, with_leaves
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._table import DType, FloatInfo, float_info

_EXPONENT_UNIT = 1 << f32.MANTISSA_BITS


Quantizer = Callable[[jax.Array, Scales | None], QArray]


def exportable(plain: Quantizer, coder: Coder, axes: Shape, block: Shape) -> Quantizer:
    """`plain`, which rounds to nearest even, with this module's form in `jax.export`."""
    if (
        coder.element.is_looked_up
        or not is_native(coder.element)
        or coder.scaling == "mse"
        or not axes
    ):
        return plain
    plain = jax.jit(plain, inline=True)  # so that it is traced once

    def exported(ctx: Any, x: Value, given: Scales | None) -> QArray:
        encode: Quantizer = functools.partial(_quantize, plain, coder, block)
        encode = encode if has_native_types(ctx, coder.format) else plain
        for _ in range(len(x.shape) - len(block)):
            encode = jax.vmap(encode)
        return emit(ctx, encode, x, given)

    return Exportable(plain, exported).returning_tree


def _quantize(
    plain: Quantizer, coder: Coder, block: Shape, x: jax.Array, given: Scales | None
) -> QArray:
    like = jax.eval_shape(plain, x, given)
    if x.dtype.itemsize < 4:  # XLA would skip the rounding of whatever computed it
        x = lax.optimization_barrier(x)
    x = x.astype(jnp.float32)
    scales = given or choose_scales(
        x, coder.format, block, coder.scaling or "range", _IN_ARITHMETIC
    )
    scales = lax.optimization_barrier(scales)  # or each is worked out again for every value
    values = _values(coder, blocks.to_blocks(x, block), jax.tree.map(blocks.per_block, scales))
    values, dtype = blocks.from_blocks(values, x.shape), native_dtype(coder.element)
    scale, zero_point, tensor_scale, _ = coder.marking_nan(x, scales, block, blocks.plain_max)
    if tensor_scale is not None:
        tensor_scale = jnp.broadcast_to(tensor_scale, leaves_of(like).tensor_scale.shape)
    data = to_bytes(values, dtype, structure.packed_axis(like))
    return with_leaves(
        like, data=data, scale=scale, zero_point=zero_point, tensor_scale=tensor_scale
    )


def _values(coder: Coder, x: jax.Array, scales: Scales) -> jax.Array:
    element, format = coder.element, coder.format
    if has_e8m0_scale(format):
        shift = (scales.scale.astype(jnp.int32) - f32.BIAS) * _EXPONENT_UNIT
        x = with_sign_of(x, exact.divided_magnitude(f32.to_bits(jnp.abs(x)), shift))
    else:
        scale = _scale_value(scales.scale, format)
        x = remove_float_scale(x, scale, scales.tensor_scale, coder.by_reciprocal)
    if element.floating:
        return _nearest_float(x, element.floating)
    if coder.balanced and element.is_integer:
        return _nearest_integer(x, -int(element.peak), int(element.peak)) + int(element.center)
    zero = 0 if scales.zero_point is None else scales.zero_point.astype(jnp.int32)
    low, high = element.lowest - zero, element.highest - zero
    return _nearest_integer(x * (1 / element.unit), low, high) + zero


def _round(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _nearest_integer(x: jax.Array, low: Any, high: Any) -> jax.Array:
    return jnp.clip(_round(jnp.where(x == x, x, 0)), low, high).astype(jnp.int32)


def _nearest_float(x: jax.Array, info: FloatInfo) -> jax.Array:
    """As float32, since a cast neither saturates nor, in XLA, always rounds only once."""
    clipped, smallest_normal = jnp.clip(x, -info.largest, info.largest), 2.0 ** (1 - info.bias)
    step = smallest_normal / 2**info.mantissa_bits
    nearest = jnp.where(
        jnp.abs(clipped) < smallest_normal,
        _round(clipped * (1 / step)) * step,
        lax.reduce_precision(clipped, 8, info.mantissa_bits),
    )
    return jnp.where(x == x, nearest, 0 if info.nan_code is None else jnp.nan)


def _peak(x: jax.Array, block: Shape) -> jax.Array:
    """Each block's greatest value, or 0. Bits keep the NaN that a float reduction may drop."""
    return f32.from_bits(blocks.plain_max(jnp.maximum(f32.to_bits(x), 0), block))


def _store_scale(scale: jax.Array, format: Format) -> jax.Array:
    if not has_e4m3_scale(format):
        return store_scale(scale, format)
    nearest = _nearest_float(scale, float_info(DType.FLOAT8_E4M3FN))
    return lax.bitcast_convert_type(nearest.astype(format.scale_dtype), jnp.uint8)


def _scale_value(scale: jax.Array, format: Format) -> jax.Array:
    return lax.bitcast_convert_type(scale, format.scale_dtype).astype(jnp.float32)


_IN_ARITHMETIC = ScaleOps(
    block_amax=lambda x, block: _peak(jnp.abs(x), block),
    block_range=lambda x, block: (-exact.flushed(_peak(-x, block)), exact.flushed(_peak(x, block))),
    exponent=lambda bits: lax.div(bits, jnp.int32(_EXPONENT_UNIT)),
    store_scale=_store_scale,
    scale_value=_scale_value,
    encode_integer=_nearest_integer,
)
