"""A weight on its way through a model, and where its entries came from."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._numerics.blocks import Shape
from jaxq._ops.quantize import straight_through
from jaxq._qarray.qarray import as_floats, cast, is_cache, is_qarray, layout_of, with_dtype
from jaxq._qarray.views import View

# For each axis of a result, the operand's axes that it is made of.
AxisMap = Sequence[Sequence[int]]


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A parameter as the model has rearranged it so far, or several that it has joined.

    Attributes:
        value: A QArray or an array.
        labels: Numbers that a handler gave the parameters' entries, such as the layer of each.
            Every rearrangement is applied to them too. An axis on which one is constant has
            length 1.
        origins: One for each parameter.
        casts: The float dtypes that a QArray has been cast through, which round it in turn.
        view: Where a QArray lies in the stack that it was taken from.
        master: In training, the floats that it was rounded from, which get its gradient.
    """

    value: Any
    labels: dict[str, Any]
    origins: tuple[Origin, ...] = dataclasses.field(metadata={"static": True})
    casts: tuple[np.dtype, ...] = dataclasses.field(default=(), metadata={"static": True})
    view: View | None = None
    master: jax.Array | None = None

    @classmethod
    def of(cls, leaf: int, value: Any, labels: dict[str, Any] | None = None) -> "Weight":
        origin = Origin(leaf, tuple(value.shape), tuple((a,) for a in range(value.ndim)))
        return cls(value, labels or {}, (origin,))

    @property
    def leaves(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(origin.leaf for origin in self.origins))

    @property
    def is_packed(self) -> bool:
        return is_qarray(self.value)

    @property
    def is_lookup(self) -> bool:
        """Rows of an embedding table are activations, unless a product shows otherwise."""
        is_taken = all(len(origin.shape) == 2 and origin.gathered for origin in self.origins)
        return is_taken and not is_cache(self.value)

    @property
    def operand(self) -> Any:
        """For a product, which rounds a QArray once, to the least precise of its dtypes."""
        if not self.is_packed or not (casts := layout_of(self.value).rounded_to + self.casts):
            return self.value
        dtypes = (self.value.dtype, *casts)
        return with_dtype(self.value, min(dtypes, key=lambda dtype: jnp.finfo(dtype).nmant))

    @property
    def settled(self) -> Any:
        """The value, with the casts that it has been through."""
        return functools.reduce(cast, self.casts, self.value)

    def floats(self) -> jax.Array:
        x = as_floats(self.value)
        for dtype in self.casts:
            x = x.astype(dtype)
        return x if self.master is None else straight_through(self.master, x)

    def holding(self, value: Any, view: View | None = None) -> "Weight":
        casts = self.casts * is_qarray(value)
        return dataclasses.replace(self, value=value, casts=casts, view=view)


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
