"""Between float32 values and codes, given scales that broadcast against them."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of, has_e4m3_scale
from jaxq._numerics import elements
from jaxq._numerics.scaled import apply_scale, remove_scale
from jaxq._numerics.scales import Scales, Scaling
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

    def encode(
        self,
        x: jax.Array,
        scales: Scales,
        rounding: Rounding = "nearest_even",
        noise: jax.Array | None = None,
    ) -> jax.Array:
        by_reciprocal = bool(self.scaling and (self.element.table or has_e4m3_scale(self.format)))
        scaled = remove_scale(
            x, scales.scale, scales.tensor_scale, self.format, by_reciprocal=by_reciprocal
        )
        # A searched scale has a sign, so that the lowest code is of use.
        balanced = self._symmetric and (self.scaling != "mse" or self.element.bits == 1)
        return elements.encode(
            scaled,
            self.element,
            zero_point=self._zero_point(scales),
            balanced=balanced,
            rounding=rounding,
            noise=noise,
        )

    def decode(self, codes: jax.Array, scales: Scales) -> jax.Array:
        values = elements.decode(codes, self.element)
        if (zero_point := self._zero_point(scales)) is not None:
            values -= zero_point.astype(jnp.float32)
        return apply_scale(values, scales.scale, scales.tensor_scale, self.format)

    @property
    def _symmetric(self) -> bool:
        return self.scaling is not None and not self.format.asymmetric

    def _zero_point(self, scales: Scales) -> jax.Array | None:
        return jnp.float32(self.element.center) if self.centered else scales.zero_point
