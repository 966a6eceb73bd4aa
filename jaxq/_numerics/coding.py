"""Between float32 values and codes, given scales that broadcast against them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._numerics import blocks, elements
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scaled import apply_scale, remove_scale
from jaxq._numerics.scales import Scales, Scaling, nan_scale
from jaxq.dtypes._rounding import Rounding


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
        """A searched scale has a sign, so that the lowest code is of use."""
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
        return elements.encode(
            scaled,
            self.element,
            zero_point=self._zero_point(scales),
            table=scales.table,
            balanced=self.balanced,
            rounding=rounding,
            noise=noise,
        )

    def marking_nan(
        self,
        x: jax.Array,
        scales: Scales,
        block: Shape,
        block_max: Callable[[jax.Array, Shape], jax.Array] = blocks.block_max,
    ) -> Scales:
        """Scales that were given become NaN where `x` has one that its code will not show."""
        if self.scaling or (self.element.holds_nan and not has_e8m0_scale(self.format)):
            return scales
        has_nan = block_max(jnp.isnan(x).astype(jnp.int32), block) > 0
        return scales._replace(scale=jnp.where(has_nan, nan_scale(self.format), scales.scale))

    def decode(self, codes: jax.Array, scales: Scales) -> jax.Array:
        values = elements.decode(codes, self.element, scales.table)
        if (zero_point := self._zero_point(scales)) is not None:
            values -= zero_point.astype(jnp.float32)
        return apply_scale(values, scales.scale, scales.tensor_scale, self.format)

    @property
    def _symmetric(self) -> bool:
        return self.scaling is not None and not self.format.asymmetric

    def _zero_point(self, scales: Scales) -> jax.Array | None:
        return jnp.float32(self.element.center) if self.centered else scales.zero_point
