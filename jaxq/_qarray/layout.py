"""The static half of a `QArray`: how to read its leaves."""

import dataclasses
import itertools
import json

import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._numerics.blocks import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """Axes count from the right and no length is kept, so `vmap` and `scan` can add and slice.

    Attributes:
        format: What the bits mean.
        dtype: What the array dequantizes to.
        block: The block's extent on the last axes; it is 1 on any axis before them.
        packed_axis: The negative axis that codes are packed along, or None for a code per byte.
        spare_bits: The unused bits at the end of that axis.
        centered: Whether the zero point is the element's center, and so is not stored.
        axis_guessed: For reports only: whether the contracted axis was a guess.
        order_axis: The negative axis whose entries are stored sorted by block, or None. The
            `order` leaf then has the logical index of each stored entry.
    """

    format: Format
    dtype: np.dtype
    block: Shape
    packed_axis: int | None = None
    spare_bits: int = 0
    centered: bool = False
    axis_guessed: bool = dataclasses.field(default=False, compare=False)
    order_axis: int | None = None

    def __post_init__(self) -> None:
        trimmed = tuple(itertools.dropwhile(lambda extent: extent == 1, self.block))
        object.__setattr__(self, "block", trimmed)

    def to_bytes(self) -> bytes:
        """For `jax.export`. Users store these, so a new field needs a default."""
        return json.dumps(vars(self), default=str).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Layout":
        fields = json.loads(data)
        return cls(Format.parse(fields.pop("format")), np.dtype(fields.pop("dtype")), **fields)

    def packed_along(self, axis: int, shape: Shape) -> "Layout":
        bits = element_of(self.format).bits
        if bits == 8:
            return self
        spare_bits = -shape[axis] * bits % 8
        return dataclasses.replace(self, packed_axis=axis - len(shape), spare_bits=spare_bits)

    def block_shape(self, ndim: int) -> Shape:
        return ((1,) * ndim + self.block)[len(self.block) :]

    def logical_shape(self, stored: Shape) -> Shape:
        if self.packed_axis is None:
            return stored
        if len(stored) < -self.packed_axis:
            raise ValueError(
                f"a {self.format} QArray lost the axis that its codes are packed along; "
                "vmap and scan can only map over leading axes that no block spans"
            )
        shape = list(stored)
        bits = stored[self.packed_axis] * 8 - self.spare_bits
        shape[self.packed_axis] = bits // element_of(self.format).bits
        return tuple(shape)
