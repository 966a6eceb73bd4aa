"""What stands between a QArray's codes and its floats.

A low-rank term, smoothing, rotation and act-order are each a row of `TRANSFORMS`. Other code calls
`qarray.split`, and sees a plain QArray and a list.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format, without_rotation
from jaxq._numerics import hadamard
from jaxq._numerics.blocks import Shape
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq.dtypes import _float32 as f32

Parts = tuple[Layout, Leaves]


class Product(Protocol):
    """What a transform asks of a `Dot` or a `Conv`. None says that there is no such thing."""

    def input_axis(self, axis: int) -> int | None:
        """The axis of the activations that this axis of the weight is summed against."""

    def result_axis(self, axis: int, ndim: int) -> int | None:
        """The negative axis of the result that this axis of the weight becomes."""

    def on_input_axes(self, y: jax.Array, ndim: int) -> jax.Array | None:
        """`y` broadcasts against the weight. The result does against activations of `ndim` axes."""

    def on_floats(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """The product of two arrays."""

    def on_factors(self, left: jax.Array, right: jax.Array) -> Callable[[Any], jax.Array] | None:
        """The product with the weight `(left * right).sum(-1)`, which it does not form."""


class Transform:
    """A map from stored values to the floats that they stand for. Axes count from the right.

    Attributes:
        name: For messages, as in "the weight is rotated".
        computes: Whether it does arithmetic, which is in float32, and does not just move entries.
        run: The axis and the length of the runs of entries that it mixes, if it does. Only whole
            runs can be sliced or sharded. What it keeps in leaves moves as `SIDE_LEAVES` says.
    """

    name: ClassVar[str]
    computes: ClassVar[bool] = True

    @property
    def run(self) -> tuple[int, int] | None:
        return None

    def along(self, axis: int) -> Self:
        """With its runs on another axis."""
        raise NotImplementedError

    @classmethod
    def of(cls, layout: Layout, leaves: Leaves) -> Self | None:
        """The one that these parts have. It computes nothing, as leaves may be abstract or lazy."""
        raise NotImplementedError

    def added(self, layout: Layout, leaves: Leaves) -> Parts:
        raise NotImplementedError

    def removed(self, layout: Layout, leaves: Leaves) -> Parts:
        raise NotImplementedError

    def to_floats(self, stored: jax.Array) -> jax.Array:
        """With the same bits on every device."""
        raise NotImplementedError

    def to_stored(self, x: jax.Array) -> jax.Array:
        """The inverse of `to_floats`."""
        raise NotImplementedError

    def on_inputs(self, op: Product, x_shape: Shape, ndim: int) -> "Transform | None":
        """If it can move onto the activations of a weight with `ndim` axes: the same on theirs."""
        return None

    def apply(self, x: jax.Array) -> jax.Array:
        """For what `on_inputs` gives: `x @ to_floats(stored)` is `apply(x) @ stored`."""
        raise NotImplementedError

    def on_result(self, op: Product, ndim: int) -> Callable[[Any, Any], jax.Array] | None:
        """Failing that, a function of `x @ stored` and `x` that gives `x @ to_floats(stored)`."""
        return None


@dataclasses.dataclass(frozen=True)
class Rotation(Transform):
    """A Hadamard rotation of each run of `size` entries along `axis`. It is its own inverse."""

    size: int
    axis: int

    name = "rotated"

    @classmethod
    def asked_by(cls, format: Format, shape: Shape, axes: Sequence[int]) -> Self | None:
        """That of a format with -hN: along the last contracted axis that holds whole runs."""
        if not (size := format.rotation):
            return None
        if not (fitting := [a for a in axes if shape[a] % size == 0]):
            lengths = " and ".join(str(shape[a]) for a in axes) or "none"
            raise ValueError(
                f"-h{size} needs a contracted axis whose length it divides, and those of shape "
                f"{shape} are {lengths}; use a smaller -hN, or none"
            )
        return cls(size, max(fitting) - len(shape))

    @property
    def run(self) -> tuple[int, int]:
        return self.axis, self.size

    def along(self, axis: int) -> Self:
        return dataclasses.replace(self, axis=axis)

    @classmethod
    def of(cls, layout: Layout, leaves: Leaves) -> Self | None:
        axis = layout.rotated_axis
        return None if axis is None else cls(layout.format.rotation, axis)

    def added(self, layout: Layout, leaves: Leaves) -> Parts:
        format = dataclasses.replace(layout.format, rotation=self.size)
        return dataclasses.replace(layout, format=format, rotated_axis=self.axis), leaves

    def removed(self, layout: Layout, leaves: Leaves) -> Parts:
        format = without_rotation(layout.format)
        return dataclasses.replace(layout, format=format, rotated_axis=None), leaves

    def to_floats(self, stored: jax.Array) -> jax.Array:
        return hadamard.rotate(stored, self.size, self.axis)

    def to_stored(self, x: jax.Array) -> jax.Array:
        return self.to_floats(x)

    def on_inputs(self, op: Product, x_shape: Shape, ndim: int) -> Self | None:
        axis = op.input_axis(self.axis + ndim)
        return None if axis is None else self.along(axis - len(x_shape))

    def apply(self, x: jax.Array) -> jax.Array:
        return hadamard.rotate_activations(x, self.size, self.axis)

    def on_result(self, op: Product, ndim: int) -> Callable[[Any, Any], jax.Array] | None:
        axis = op.result_axis(self.axis + ndim, ndim)
        return None if axis is None else lambda y, _: self.along(axis).apply(y)


@dataclasses.dataclass(frozen=True, eq=False)
class ActOrder(Transform):
    """Entries are stored sorted by block, as in GPTQ's act-order.

    Attributes:
        order: The true index of each stored entry, shaped to broadcast. Over several axes, as
            once an axis is split into heads, it is row-major.
        axes: Those that are sorted, major first.
    """

    order: jax.Array
    axes: Shape

    name = "in act-order"
    computes = False

    @classmethod
    def of(cls, layout: Layout, leaves: Leaves) -> Self | None:
        return cls(leaves.order, layout.order_axes) if layout.order_axes else None

    def added(self, layout: Layout, leaves: Leaves) -> Parts:
        layout = layout.ordered_along(self.axes)
        return layout.for_data(leaves.data), leaves._replace(order=self.order)

    def removed(self, layout: Layout, leaves: Leaves) -> Parts:
        return layout.ordered_along(()).for_data(leaves.data), leaves._replace(order=None)

    def to_floats(self, stored: jax.Array) -> jax.Array:
        return self._take(stored, functools.partial(jnp.argsort, self._merged(self.order)))

    def to_stored(self, x: jax.Array) -> jax.Array:
        return self._take(x, lambda _: self._merged(self.order))

    def on_inputs(self, op: Product, x_shape: Shape, ndim: int) -> Self | None:
        """Only if all of a matrix's outputs share one order."""
        lengths = [self.order.shape[a] for a in self.axes]
        met = [op.input_axis(a + ndim) for a in self.axes]
        axes = tuple(a - len(x_shape) for a in met if a is not None)
        if [x_shape[a] for a in axes] != lengths:
            return None
        if self.order.size != math.prod(lengths):  # as in a stack of experts
            each = op.on_input_axes(self.order, len(x_shape))
            return None if each is None else type(self)(each, axes)
        order = self._merged(self.order).reshape(*lengths, *[1] * (len(x_shape) - len(axes)))
        return type(self)(jnp.moveaxis(order, range(len(axes)), axes), axes)

    def apply(self, x: jax.Array) -> jax.Array:
        is_one_list = len(self.axes) == 1 and self.order.size == x.shape[self.axes[0]]
        if is_one_list:  # faster than an index for each entry
            return jnp.take(x, self.order.ravel(), self.axes[0], mode="clip")
        return self.to_stored(x)

    def shared_to_floats(self, leaf: jax.Array) -> jax.Array:
        """`to_floats`, for a leaf that is shaped to broadcast."""
        return self._on_shared(self.to_floats, leaf)

    def shared_to_stored(self, leaf: jax.Array) -> jax.Array:
        return self._on_shared(self.to_stored, leaf)

    def _on_shared(self, move: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
        if all(leaf.shape[a] == 1 for a in self.axes):
            return leaf
        return move(jnp.broadcast_to(leaf, jnp.broadcast_shapes(leaf.shape, self.order.shape)))

    def _merged(self, x: jax.Array) -> jax.Array:
        """With the sorted axes as one. Several become the last."""
        if len(self.axes) == 1:
            return x
        last = range(-len(self.axes), 0)
        return lax.collapse(jnp.moveaxis(x, self.axes, last), x.ndim - len(self.axes))

    def _take(self, x: jax.Array, indices: Callable[[int], jax.Array]) -> jax.Array:
        """`indices(axis)` index the merged axis, which is `axis`."""
        if len(self.axes) == 1:
            return jnp.take_along_axis(x, indices(self.axes[0]), self.axes[0], mode="clip")
        taken = jnp.take_along_axis(self._merged(x), indices(-1), -1, mode="clip")
        taken = taken.reshape(*taken.shape[:-1], *(x.shape[a] for a in self.axes))
        return jnp.moveaxis(taken, range(-len(self.axes), 0), self.axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Smoothing(Transform):
    """Each input channel is multiplied by a factor, as in SmoothQuant.

    Attributes:
        stored: The factors, shaped to broadcast, and sorted as the codes are.
        order: How that is, if they are sorted.
    """

    stored: jax.Array
    order: ActOrder | None = None

    name = "smoothed"

    @property
    def factors(self) -> jax.Array:
        return self.order.shared_to_floats(self.stored) if self.order else self.stored

    @classmethod
    def of(cls, layout: Layout, leaves: Leaves) -> Self | None:
        return cls(leaves.input_scale, ActOrder.of(layout, leaves)) if layout.smoothed else None

    def added(self, layout: Layout, leaves: Leaves) -> Parts:
        return dataclasses.replace(layout, smoothed=True), leaves._replace(input_scale=self.stored)

    def removed(self, layout: Layout, leaves: Leaves) -> Parts:
        return dataclasses.replace(layout, smoothed=False), leaves._replace(input_scale=None)

    def to_floats(self, stored: jax.Array) -> jax.Array:
        return f32.opaque(stored) * self.factors

    def to_stored(self, x: jax.Array) -> jax.Array:
        return x / self.factors

    def on_inputs(self, op: Product, x_shape: Shape, ndim: int) -> Self | None:
        factors = op.on_input_axes(self.factors, len(x_shape))
        return None if factors is None else type(self)(factors)

    def apply(self, x: jax.Array) -> jax.Array:
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
        return (x * self.factors).astype(dtype)


class Factors(NamedTuple):
    """The array `(left * right).sum(-1)`. Each is float32, and shaped to broadcast.

    For `a @ b` they are `a[:, None, :]` and `b.T[None, :, :]`.
    """

    left: jax.Array
    right: jax.Array

    def floats(self) -> jax.Array:
        """It has length 1 wherever both factors do."""
        return jnp.einsum("...r,...r->...", *self, precision="highest")

    def map(self, change: Callable[[jax.Array], jax.Array]) -> "Factors":
        """`change` does not see the last axis."""
        return Factors(*map(jax.vmap(change, -1, -1), self))


@dataclasses.dataclass(frozen=True, eq=False)
class LowRank(Transform):
    """A low-rank term is added: a LoRA adapter, or with rank 1, the mean of a cache's keys.

    Attributes:
        stored: Its factors, sorted as the codes are.
        order: How that is, if they are sorted.
    """

    stored: Factors
    order: ActOrder | None = None

    name = "a sum with a low-rank term"

    @classmethod
    def sorted_by(cls, order: ActOrder | None, factors: Factors) -> Self:
        return cls(factors.map(order.shared_to_stored) if order else factors, order)

    @property
    def factors(self) -> Factors:
        return self.stored.map(self.order.shared_to_floats) if self.order else self.stored

    @classmethod
    def of(cls, layout: Layout, leaves: Leaves) -> Self | None:
        factors = Factors(leaves.left_factor, leaves.right_factor)
        return cls(factors, ActOrder.of(layout, leaves)) if layout.low_rank else None

    def added(self, layout: Layout, leaves: Leaves) -> Parts:
        leaves = leaves._replace(left_factor=self.stored.left, right_factor=self.stored.right)
        return dataclasses.replace(layout, low_rank=True), leaves

    def removed(self, layout: Layout, leaves: Leaves) -> Parts:
        leaves = leaves._replace(left_factor=None, right_factor=None)
        return dataclasses.replace(layout, low_rank=False), leaves

    def to_floats(self, stored: jax.Array) -> jax.Array:
        return stored + self.factors.floats()

    def to_stored(self, x: jax.Array) -> jax.Array:
        return x - self.factors.floats()

    def on_result(self, op: Product, ndim: int) -> Callable[[Any, Any], jax.Array] | None:
        if (term := op.on_factors(*self.factors)) is None:
            return None
        return lambda y, x: (y + term(x)).astype(y.dtype)


# From the outside in: the last is the first to be applied to the stored values.
TRANSFORMS: tuple[type[Transform], ...] = (LowRank, Smoothing, Rotation, ActOrder)


def transforms_in(layout: Layout, leaves: Leaves | None = None) -> list[Transform]:
    """Outermost first. Without the leaves, they only tell what they are."""
    found = (row.of(layout, leaves or Leaves(None, None)) for row in TRANSFORMS)
    return [transform for transform in found if transform]


def runs_in(layout: Layout) -> dict[int, int]:
    """By negative axis, the length of the runs that must stay whole."""
    return dict(transform.run for transform in transforms_in(layout) if transform.run)
