"""Dequantizing for a product, where speed matters and subnormal weights do not."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import blocks, elements
from jaxq._qarray.qarray import QArray, codes_of
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32


def raw_values(codes: jax.Array, element: Element) -> jax.Array:
    """The values of `codes`, divided by `raw_unit(element)`.

    A narrow float's bits, moved into a float16, are widened by one instruction, subnormals too.
    """
    info = element.floating
    if info is None or not _fits_float16(element):
        return elements.decode(codes, element)
    top = codes.astype(jnp.int16) << (16 - info.bits)
    bits = (top >> (5 - info.exponent_bits)) & (-0x8000 | ((0x400 << info.exponent_bits) - 1))
    if info.nan_code is not None and info.exponent_bits < 5:
        bits = jnp.where(codec.is_nan_code(codes, info), 0x7E00, bits)
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)


def raw_unit(element: Element) -> float:
    if element.floating and _fits_float16(element):
        return 2.0 ** (15 - element.floating.bias)
    return 1.0


def _fits_float16(element: Element) -> bool:
    """E5M2 is the top of a float16. Other types with infinities or five exponent bits are not."""
    info = element.floating
    return info is not None and info.has_inf == (info.exponent_bits == 5)


def scale_factors(q: QArray, unit: float | None = None) -> tuple[jax.Array, jax.Array]:
    """Two grids that turn raw values into weights, when multiplied in that order.

    They stay apart because their product can overflow, or be the subnormal E8M0 scale 2**-127.
    """
    unit = unit or raw_unit(element_of(q.format))
    if has_e8m0_scale(q.format):
        codes = q._scale.astype(jnp.int32)
        first = jnp.where(codes == 0, unit / 2, jnp.where(codes == codec.E8M0_NAN, jnp.nan, unit))
        return first.astype(jnp.float32), f32.power_of_two(jnp.maximum(codes, 1) - f32.BIAS)
    if has_e4m3_scale(q.format):
        e4m3 = ELEMENTS["float8_e4m3fn"]
        first = raw_values(q._scale.astype(jnp.int32), e4m3) * (raw_unit(e4m3) * unit)
        last = jnp.float32(1) if q._tensor_scale is None else q._tensor_scale
        return first, jnp.broadcast_to(last, first.shape)
    return jnp.full(q._scale.shape, unit, jnp.float32), q._scale.astype(jnp.float32)


def weights_from_codes(codes: jax.Array, q: QArray, block: blocks.Shape) -> jax.Array:
    """Float32 weights from some codes of `q`, of which each `block` shares a scale."""
    values = raw_values(blocks.to_blocks(codes, block), element_of(q.format))
    if (zero_point := q.zero_point) is not None:
        values -= blocks.per_block(zero_point).astype(jnp.float32)
    for factor in scale_factors(q):
        values *= blocks.per_block(factor)
    if q.offset is not None:
        values += blocks.per_block(q.offset).astype(jnp.float32)
    return blocks.from_blocks(values, codes.shape)


def weights(q: QArray) -> jax.Array:
    return weights_from_codes(codes_of(q), q, q.block_shape)
