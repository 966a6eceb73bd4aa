"""The static half of a `QArray`: how to read its leaves."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format, element_of
from jaxq._numerics.blocks import Shape

_RARE_FIELDS = ("order_outer", "rounded_to", "rotated_axis", "smoothed", "is_cache", "low_rank")


class _Unrecorded(tuple[tuple[int, int], ...]):
    """`jax.export` artifacts hold no lengths, and must match arrays of any."""

    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = tuple.__hash__


@dataclasses.dataclass(frozen=True)
class Layout:
    """Axes count from the right, so that `vmap` and `scan` can add and slice leading ones.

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
        ragged: The (negative axis, length) of each axis that cannot be cut into equal shards.
            Its leaves may divide evenly all the same, and only this shows that they were cut.
        order_outer: The other negative axes that `order_axis` was split into, as for heads, major
            first. Entries are sorted across them all, and `order` holds row-major indices.
        rounded_to: The narrower floats that it was cast from, which round it in turn.
        rotated_axis: The negative axis that a rotated format's runs lie along, or None.
        smoothed: Whether it has an `input_scale` leaf.
        is_cache: Whether it rounds what a model writes into it, and stays packed.
        low_rank: Whether it has a `left_factor` and a `right_factor` leaf.
        stored: The codes' last known shape, if each block fits in a byte. See `mapped`.
    """

    format: Format
    dtype: np.dtype
    block: Shape
    packed_axis: int | None = None
    spare_bits: int = 0
    centered: bool = False
    axis_guessed: bool = dataclasses.field(default=False, compare=False)
    order_axis: int | None = None
    ragged: tuple[tuple[int, int], ...] = dataclasses.field(default=_Unrecorded(), hash=False)
    order_outer: Shape = ()
    rounded_to: tuple[str, ...] = ()
    rotated_axis: int | None = None
    smoothed: bool = False
    is_cache: bool = False
    low_rank: bool = False
    stored: Shape = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        trimmed = tuple(itertools.dropwhile(lambda extent: extent == 1, self.block))
        object.__setattr__(self, "block", trimmed)
        object.__setattr__(self, "order_outer", tuple(self.order_outer))
        object.__setattr__(self, "rounded_to", tuple(self.rounded_to))

    @property
    def order_axes(self) -> Shape:
        return () if self.order_axis is None else (*self.order_outer, self.order_axis)

    def ordered_along(self, axes: Sequence[int]) -> "Layout":
        """With these negative `order_axes`."""
        return dataclasses.replace(
            self, order_axis=axes[-1] if axes else None, order_outer=tuple(axes[:-1])
        )

    def moved(self, block: Sequence[int], place: Callable[[int], int]) -> "Layout":
        """With this block, and `place(axis)` for each negative axis that it names."""
        packed, rotated = (a and place(a) for a in (self.packed_axis, self.rotated_axis))
        layout = dataclasses.replace(
            self, block=tuple(block), packed_axis=packed, rotated_axis=rotated
        )
        return layout.ordered_along([place(a) for a in self.order_axes])

    @property
    def rare_fields(self) -> dict[str, Any]:
        """The fields that files hold only when set, so that older releases open other arrays."""
        return {name: getattr(self, name) for name in _RARE_FIELDS if getattr(self, name)}

    def to_bytes(self) -> bytes:
        """For `jax.export`. Users store these, so a new field needs a default."""
        fields = {
            k: v for k, v in vars(self).items() if k not in ("ragged", "stored", *_RARE_FIELDS)
        }
        return json.dumps(fields | self.rare_fields, default=str).encode()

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

    def for_data(self, data: Any) -> "Layout":
        return self.for_shape(self.logical_shape(tuple(data.shape)))

    def for_shape(self, shape: Shape) -> "Layout":
        stored: Shape = ()
        axis, bits = self.packed_axis, element_of(self.format).bits
        if axis is not None and self.block_shape(len(shape))[axis] * bits <= 8:
            stored = tuple(
                -(-n * bits // 8) if a == axis else n for a, n in enumerate(shape, -len(shape))
            )
        return dataclasses.replace(self, ragged=self._ragged_axes(shape), stored=stored)

    def mapped(self, data: Any) -> "Layout":
        """For new codes, which `vmap` or `scan` may have given an axis more or less.

        If each block fits in a byte, codes and scales have one shape, and no later check would
        notice that the packed axis was mapped. So this one does.
        """
        shape = self.stored and getattr(data, "shape", None)
        if not shape or shape == self.stored:
            return self
        last = -(self.packed_axis or 0)
        is_within = internals.mapped_axis(data) in range(len(self.stored) - last, len(self.stored))
        change = len(shape) - len(self.stored)
        if (abs(change) == 1 and shape[-last:] != self.stored[-last:]) or (
            change == -1 and is_within
        ):
            raise ValueError(
                f"a {self.format} QArray was mapped over the axis that its codes are packed along, "
                "or a later one; vmap and scan can only map over leading axes that no block spans"
            )
        return dataclasses.replace(self, stored=shape)

    def resized_axis(self, shape: Shape) -> int | None:
        """An axis that was ragged and now has another length, at which it is wrongly blocked."""
        before, block = dict(self.ragged), self.block_shape(len(shape))
        for axis, length in self._ragged_axes(shape):
            if before.get(axis, length) != length and (
                length > block[axis] or self._is_indivisible(axis)
            ):
                return axis + len(shape)
        return None

    def _ragged_axes(self, shape: Shape) -> tuple[tuple[int, int], ...]:
        block = self.block_shape(len(shape))
        return tuple(
            (axis, shape[axis])
            for axis in range(-len(shape), 0)
            if self._is_indivisible(axis) or (block[axis] != 1 and shape[axis] % block[axis] != 0)
        )

    def _is_indivisible(self, axis: int) -> bool:
        return axis in self.order_axes or (axis == self.packed_axis and self.spare_bits > 0)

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
