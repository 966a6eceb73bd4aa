"""Encoding float32 values as codes and decoding them, given scales that broadcast against them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import blocks, exact, tables
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import Scales, Scaling, nan_scale, scale_value, total_scale
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import Rounding


def encode(
    x: jax.Array,
    element: Element,
    *,
    zero_point: jax.Array | None = None,
    table: jax.Array | None = None,
    balanced: bool = False,
    rounding: Rounding = "nearest_even",
    noise: jax.Array | None = None,
) -> jax.Array:
    """The saturated codes of `x + zero_point`.

    `balanced` leaves an integer's lowest code unused, so that int8 runs from -127 to 127.
    """
    if element.floating:
        return codec.encode_float(x, element.floating, rounding, noise)
    if element.table:
        return tables.encode_fixed(x, element.table, rounding, noise)
    if element.learned:
        assert table is not None
        return tables.encode_learned(x, table, rounding, noise)
    if balanced and element.bits == 1:
        whole = element.lowest + (x >= 0 if noise is None else noise < x + 0.5).astype(jnp.int32)
    elif balanced and element.is_integer:
        peak = int(element.peak)
        whole = codec.encode_integer(x, -peak, peak, rounding, noise) + int(element.center)
    else:
        zero = 0 if zero_point is None else zero_point.astype(jnp.int32)
        low, high = element.lowest - zero, element.highest - zero
        whole = codec.encode_integer(x * (1 / element.unit), low, high, rounding, noise) + zero
    return whole & ((1 << element.bits) - 1)


def decode(codes: jax.Array, element: Element, table: jax.Array | None = None) -> jax.Array:
    if element.floating:
        return codec.decode_float(codes, element.floating)
    if element.table:
        return tables.selected(element.table, codes)
    if element.learned:
        assert table is not None
        return tables.look_up(table, codes)
    return codec.decode_integer(codes, element.bits, element.signed) * element.unit


def remove_scale(
    x: jax.Array,
    scale: jax.Array,
    tensor_scale: jax.Array | None,
    format: Format,
    *,
    by_reciprocal: bool,
) -> jax.Array:
    """x / (tensor_scale * scale).

    The two ways to divide differ near ties. NVFP4 and NF4 are defined by the reciprocal.
    """
    if has_e8m0_scale(format):
        return exact.divide_by_power_of_two(x, scale.astype(jnp.int32) - f32.BIAS)
    if not by_reciprocal:
        return exact.divide(x, _nonzero(total_scale(scale, tensor_scale, format)))
    scale = scale_value(scale, format)
    numerator = 1.0 if tensor_scale is None else exact.divide(1.0, tensor_scale)
    reciprocal = exact.divide(numerator, _nonzero(scale))
    return f32.opaque(exact.flushed(x)) * reciprocal


def apply_scale(
    values: jax.Array, scale: jax.Array, tensor_scale: jax.Array | None, format: Format
) -> jax.Array:
    """values * (tensor_scale * scale)."""
    if has_e8m0_scale(format):
        product = exact.multiply_by_power_of_two(values, scale.astype(jnp.int32) - f32.BIAS)
        return jnp.where(scale == codec.E8M0_NAN, jnp.nan, product)
    return f32.opaque(values) * total_scale(scale, tensor_scale, format)


def saturated(x: jax.Array, values: jax.Array, element: Element, dtype: DTypeLike) -> jax.Array:
    """Scaled `values` within the range of `dtype`. Only a stored infinity stays one."""
    clipped = exact.saturate(x, dtype)
    if element.floating and element.floating.has_inf:
        return jnp.where(jnp.abs(values) == jnp.inf, x, clipped)
    return clipped


@dataclasses.dataclass(frozen=True)
class Coder:
    """How a format's codes are chosen, which depends on where the scales came from.

    Attributes:
        format: What the bits mean.
        scaling: The rule that chose the scales, or None if they were given, as in ONNX.
    """

    format: Format
    scaling: Scaling | None

    @property
    def element(self) -> Element:
        return element_of(self.format)

    @property
    def centered(self) -> bool:
        """Whether the zero point is the element's center, and so is not stored."""
        return self._symmetric and self.element.center != 0

    @property
    def by_reciprocal(self) -> bool:
        return bool(self.scaling and (self.element.table or has_e4m3_scale(self.format)))

    @property
    def balanced(self) -> bool:
        """Whether the lowest code is unused. A searched scale can be negative, to use it."""
        return self._symmetric and (self.scaling != "mse" or self.element.bits == 1)

    def encode(
        self,
        x: jax.Array,
        scales: Scales,
        rounding: Rounding = "nearest_even",
        noise: jax.Array | None = None,
    ) -> jax.Array:
        scaled = remove_scale(
            x, scales.scale, scales.tensor_scale, self.format, by_reciprocal=self.by_reciprocal
        )
        return encode(
            scaled,
            self.element,
            zero_point=self._zero_point(scales),
            table=scales.table,
            balanced=self.balanced,
            rounding=rounding,
            noise=noise,
        )

    def with_nan_scales(self, x: jax.Array, scales: Scales, block: Shape) -> Scales:
        """Given scales become NaN in each block that holds a NaN which no code can stand for."""
        if self.scaling or (self.element.holds_nan and not has_e8m0_scale(self.format)):
            return scales
        has_nan = blocks.block_max(jnp.isnan(x).astype(jnp.int32), block) > 0
        return scales._replace(scale=jnp.where(has_nan, nan_scale(self.format), scales.scale))

    def decode(self, codes: jax.Array, scales: Scales) -> jax.Array:
        values = decode(codes, self.element, scales.table)
        if (zero_point := self._zero_point(scales)) is not None:
            values -= zero_point.astype(jnp.float32)
        return apply_scale(values, scales.scale, scales.tensor_scale, self.format)

    @property
    def _symmetric(self) -> bool:
        return self.scaling is not None and not self.format.asymmetric

    def _zero_point(self, scales: Scales) -> jax.Array | None:
        return jnp.float32(self.element.center) if self.centered else scales.zero_point


def _nonzero(scale: jax.Array) -> jax.Array:
    """Keeps 0 / 0 out of an all-zero block."""
    return jnp.where(jnp.abs(scale) < f32.SMALLEST_NORMAL, 1, scale)
