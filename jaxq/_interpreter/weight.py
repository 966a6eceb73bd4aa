"""A weight on its way through a model, and where its entries came from."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._numerics.blocks import Shape
from jaxq._ops.quantize import straight_through
from jaxq._qarray.qarray import as_floats, is_cache, is_qarray, source_of, with_source

# For each axis of a result, the operand's axes that it is made of.
AxisMap = Sequence[Sequence[int]]

# The `leaf` of a cache that the function makes for itself.
MADE = 1 << 24


class Origin(NamedTuple):
    """A parameter that a weight was rearranged from.

    Attributes:
        leaf: The parameter's index among those that are followed.
        shape: Its shape.
        axes: For each axis of the weight, the parameter's axes that it is made of.
        gathered: The parameter's axes that were indexed by an array.
    """

    leaf: int
    shape: Shape
    axes: tuple[Shape, ...]
    gathered: Shape = ()

    def sources(self, axes: Sequence[int]) -> Shape:
        """The parameter's axes behind these axes of the weight."""
        return tuple(sorted({source for a in axes for source in self.axes[a]}))

    def moved(self, axis_map: AxisMap) -> "Origin":
        return self._replace(axes=tuple(map(self.sources, axis_map)))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Weight:
    """A parameter as the model has rearranged it so far, or several that it has joined.

    Attributes:
        value: An array, or a QArray. That keeps its source when the weight is passed to a call.
        labels: Numbers that a handler gave the parameters' entries, such as the layer of each.
            Every rearrangement is applied to them too. An axis on which one is constant has
            length 1.
        origins: One for each parameter.
        master: In training, the floats that it was rounded from, which get its gradient.
    """

    value: Any
    labels: dict[str, Any]
    origins: tuple[Origin, ...]
    master: jax.Array | None = None

    @classmethod
    def of(cls, leaf: int, value: Any, labels: dict[str, Any] | None = None) -> "Weight":
        origin = Origin(leaf, tuple(value.shape), tuple((a,) for a in range(value.ndim)))
        return cls(value, labels or {}, (origin,))

    @property
    def leaves(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(origin.leaf for origin in self.origins))

    @property
    def is_made(self) -> bool:
        return MADE in self.leaves

    @property
    def is_packed(self) -> bool:
        return is_qarray(self.value)

    @property
    def is_lookup(self) -> bool:
        """Rows of an embedding table are activations, unless a product shows otherwise."""
        is_taken = all(len(origin.shape) == 2 and origin.gathered for origin in self.origins)
        return is_taken and not is_cache(self.value)

    def floats(self) -> jax.Array:
        x = as_floats(self.value)
        return x if self.master is None else straight_through(self.master, x)

    def holding(self, value: Any) -> "Weight":
        return dataclasses.replace(self, value=value)

    def moved(self, value: Any, labels: dict[str, Any], axis_map: AxisMap) -> "Weight":
        """After a rearrangement that gave this value and these labels."""
        origins = tuple(origin.moved(axis_map) for origin in self.origins)
        return dataclasses.replace(self, value=value, labels=labels, origins=origins)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Origin, ...]]:
        return (self.value, source_of(self.value), self.labels, self.master), self.origins

    @classmethod
    def tree_unflatten(cls, origins: tuple[Origin, ...], children: Sequence[Any]) -> "Weight":
        value, source, labels, master = children
        return cls(with_source(value, source), labels, origins, master)


def is_weight(x: object) -> bool:
    return isinstance(x, Weight)


def holds_cache(x: object) -> bool:
    return isinstance(x, Weight) and is_cache(x.value)


def index_label(shape: Shape, axes: Sequence[int]) -> np.ndarray:
    """Each entry's row-major index on `axes`. Labels are floats, as a gather may fill with NaN."""
    lengths = [n if a in axes else 1 for a, n in enumerate(shape)]
    return np.arange(math.prod(lengths), dtype=np.float32).reshape(lengths)


def leaf_label(leaf: int, ndim: int) -> np.ndarray:
    """Tells apart the parameters of a joined weight."""
    return np.full((1,) * ndim, leaf, np.float32)
