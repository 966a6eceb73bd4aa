"""Dequantizing for a product, where speed matters and subnormal weights do not."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import blocks, elements, packing
from jaxq._qarray.qarray import QArray, codes_of
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32

Arrays = TypeVar("Arrays")


def raw_values(top: jax.Array, element: Element) -> jax.Array:
    """The values, divided by `raw_unit`, of the codes in the high bits of the bytes `top`.

    XLA keeps a constant out of a fusion that uses it 16 times, and a shift by an amount that
    it cannot see is slow. So the usual elements get by with masks and products.
    """
    info, spare = element.floating, 8 - element.bits
    if info and _fits_float16(element):
        # Moved into a float16, the bits are widened by one instruction, subnormals too.
        fields = ((1 << element.bits - 1) - 1) << 10 - info.mantissa_bits
        bits = top.astype(jnp.int16) * (8 << info.exponent_bits) & (fields - 0x8000)
        if info.nan_code is not None and not info.has_inf:
            bits = jnp.where(codec.is_nan_code(top.astype(jnp.int16) & 0xFF, info), 0x7E00, bits)
        return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
    if info or element.table:
        return elements.decode(packing.byte_codes(top) >> spare, element)
    mask = -1 << spare if element.signed else 0xFF >> spare << spare
    return (top.astype(jnp.int32) & mask).astype(jnp.float32)


def raw_unit(element: Element) -> float:
    if element.floating and _fits_float16(element):
        return 2.0 ** (15 - element.floating.bias)
    return 1.0 if element.floating or element.table else element.unit / 2 ** (8 - element.bits)


def raw_zero_point(q: QArray) -> jax.Array | None:
    if (zero_point := q.zero_point) is None:
        return None
    return zero_point.astype(jnp.float32) * (1 / raw_unit(element_of(q.format)))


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
        return e8m0_factors(q._scale.astype(jnp.int32), unit)
    if has_e4m3_scale(q.format):
        e4m3 = ELEMENTS["float8_e4m3fn"]
        first = raw_values(q._scale.astype(jnp.int8), e4m3) * (raw_unit(e4m3) * unit)
        last = jnp.float32(1) if q._tensor_scale is None else q._tensor_scale
        return first, jnp.broadcast_to(last, first.shape)
    return jnp.full(q._scale.shape, unit, jnp.float32), q._scale.astype(jnp.float32)


def e8m0_factors(codes: jax.Array, unit: float) -> tuple[jax.Array, jax.Array]:
    nan_or_unit = jnp.where(codes == codec.E8M0_NAN, jnp.nan, jnp.float32(unit))
    first = jnp.where(codes == 0, unit / 2, nan_or_unit)
    return first, f32.power_of_two(jnp.maximum(codes, 1) - f32.BIAS)


def written_out(compute: Callable[[], Arrays], q: QArray) -> Arrays:
    """Keeps `compute` out of its consumer's fusion, which would repeat it and not vectorize.

    JAX 0.10 drops an optimization barrier too early, but no version fuses across a branch.
    """

    def branch() -> Arrays:  # an input that a branch only passed on would be hoisted out of it
        return jax.tree.map(f32.opaque, compute())

    return lax.cond(q._scale[(0,) * q.ndim] == 0, branch, branch)


def decoded_factors(q: QArray) -> tuple[jax.Array, jax.Array]:
    """`scale_factors`, for a loop that reads each of them many times."""
    if q._scale.dtype != jnp.uint8:
        return scale_factors(q)
    return written_out(lambda: scale_factors(q), q)


def weights_from_codes(top: jax.Array, q: QArray, block: blocks.Shape) -> jax.Array:
    """Float32 weights from some top-aligned codes of `q`, of which each `block` shares a scale."""
    values = raw_values(blocks.to_blocks(top, block), element_of(q.format))
    if (zero_point := raw_zero_point(q)) is not None:
        values -= blocks.per_block(zero_point)
    for factor in decoded_factors(q):
        values *= blocks.per_block(factor)
    if q.offset is not None:
        values += blocks.per_block(q.offset).astype(jnp.float32)
    return blocks.from_blocks(values, top.shape)


def weights(q: QArray) -> jax.Array:
    top = codes_of(q) << 8 - element_of(q.format).bits
    return weights_from_codes(top.astype(jnp.int8), q, q.block_shape)
