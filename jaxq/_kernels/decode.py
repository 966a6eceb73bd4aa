"""Dequantizing for a product, where speed matters and subnormal weights do not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import blocks, coding, exact, packing, tables
from jaxq._numerics.scales import scale_value
from jaxq._qarray.qarray import QArray, codes_of, layout_of, leaves_of
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32

# Sets of side leaves, for `Kernel.leaves`. `affine` reads the second, and `weights` the third.
SCALE_LEAVES = frozenset({"scale", "tensor_scale"})
AFFINE_LEAVES = SCALE_LEAVES | {"zero_point", "offset"}
DECODED_LEAVES = AFFINE_LEAVES | {"table"}


def raw_values(top: jax.Array, element: Element, table: jax.Array | None = None) -> jax.Array:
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
    if info or element.is_looked_up:
        return coding.decode(packing.byte_codes(top) >> spare, element, table)
    mask = -1 << spare if element.signed else 0xFF >> spare << spare
    return (top.astype(jnp.int32) & mask).astype(jnp.float32)


def raw_unit(element: Element) -> float:
    if element.floating and _fits_float16(element):
        return 2.0 ** (15 - element.floating.bias)
    if element.floating or element.is_looked_up:
        return 1.0
    return element.unit / 2 ** (8 - element.bits)


def _fits_float16(element: Element) -> bool:
    """Whether its bits mean the same in a float16. With Inf or five exponent bits, only E5M2."""
    info = element.floating
    return info is not None and info.has_inf == (info.exponent_bits == 5)


class Affine(NamedTuple):
    """Float32 grids, by which a weight is `(value - zero) * first * last + offset`.

    The factors stay apart because their product can overflow, or be the subnormal E8M0 2**-127.
    """

    zero: jax.Array | None
    first: jax.Array
    last: jax.Array
    offset: jax.Array | None

    def map(self, change: Callable[[jax.Array], jax.Array]) -> "Affine":
        return jax.tree.map(change, self)

    def apply(self, values: jax.Array) -> jax.Array:
        """For grids that broadcast against `values`."""
        scaled = (values if self.zero is None else values - self.zero) * self.first * self.last
        return scaled if self.offset is None else scaled + self.offset


def affine(q: QArray, unit: float | None = None, through_float16: bool = True) -> Affine:
    """For values in steps of `unit`. By default those are the results of `raw_values`.

    E4M3 scales are fastest to decode `through_float16`, which a TPU's kernels lack.
    """
    stored, element = leaves_of(q), element_of(q.format)
    unit, shape = unit or raw_unit(element), stored.scale.shape
    if has_e8m0_scale(q.format):
        codes = stored.scale.astype(jnp.int32)
        nan_or_unit = jnp.where(codes == codec.E8M0_NAN, jnp.nan, jnp.float32(unit))
        first = jnp.where(codes == 0, unit / 2, nan_or_unit)
        last = f32.power_of_two(jnp.maximum(codes, 1) - f32.BIAS)
    elif has_e4m3_scale(q.format) and through_float16:
        e4m3 = ELEMENTS["float8_e4m3fn"]
        first = raw_values(stored.scale.astype(jnp.int8), e4m3) * (raw_unit(e4m3) * unit)
        last = jnp.float32(1) if stored.tensor_scale is None else stored.tensor_scale
        last = jnp.broadcast_to(last, shape)
    else:
        first, last = jnp.full(shape, unit, "f4"), scale_value(stored.scale, q.format)
        last = last if stored.tensor_scale is None else last * stored.tensor_scale
    zero = jnp.full(shape, element.center, "f4") if layout_of(q).centered else stored.zero_point
    zero, offset = jax.tree.map(lambda x: x.astype("f4"), (zero, stored.offset))
    return Affine(None if zero is None else zero * (1 / unit), first, last, offset)


def scaled_by_both(y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """y * a * b with the smaller factor first, so that only a true overflow gives Inf."""
    a_first = jnp.abs(a) < jnp.abs(b)
    return y * jnp.where(a_first, a, b) * jnp.where(a_first, b, a)


def _materialized_affine(q: QArray) -> Affine:
    """Keeps the grids out of their consumer's fusion, which would repeat them and not vectorize.

    JAX 0.10 drops an optimization barrier too early, but no version fuses across a branch.
    """

    def branch() -> Affine:  # an input that a branch only passed on would be hoisted out of it
        return affine(q).map(f32.opaque)

    return lax.cond(leaves_of(q).scale[(0,) * q.ndim] == 0, branch, branch)


def weights(q: QArray, grids: Affine | None = None) -> jax.Array:
    """As float32, up to five times as fast as `to_array`. The default `grids` suit a CPU."""
    if grids is None:  # byte scales take many instructions to decode, and each is read many times
        grids = _materialized_affine(q) if leaves_of(q).scale.dtype == jnp.uint8 else affine(q)
    top = (codes_of(q) << 8 - element_of(q.format).bits).astype(jnp.int8)
    table = jax.tree.map(tables.per_block, leaves_of(q).table)
    values = raw_values(blocks.to_blocks(top, q.block_shape), element_of(q.format), table)
    w = blocks.from_blocks(grids.map(blocks.per_block).apply(values), q.shape)
    return rounded_to(q.dtype, w)


def rounded_to(dtype: Any, w: jax.Array) -> jax.Array:
    """Float32 weights, as they would dequantize to `dtype`."""
    return w if jnp.dtype(dtype).itemsize > 2 else exact.rounded(dtype, exact.saturate(w, dtype))
