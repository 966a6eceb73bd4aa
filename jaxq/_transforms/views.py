"""Follows a parameter's axes through the operations that only rearrange it."""

import dataclasses
from collections.abc import Sequence

from jaxq._qarray.structure import axis_groups
from jaxq._transforms import jaxprs
from jaxq._transforms.jaxprs import Equation


@dataclasses.dataclass(frozen=True)
class View:
    """A rearranged parameter, or several that were concatenated.

    Attributes:
        leaves: The parameters' indices.
        axes: For each axis, a parameter's own axes that it is made of.
    """

    leaves: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]

    @classmethod
    def whole(cls, leaf: int, ndim: int) -> "View":
        return cls((leaf,), tuple((a,) for a in range(ndim)))

    def select(self, axes: Sequence[int]) -> "View":
        return View(self.leaves, tuple(self.axes[a] for a in axes))

    def without(self, axes: Sequence[int]) -> "View":
        return self.select([a for a in range(len(self.axes)) if a not in axes])

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(sorted({a for group in self.axes for a in group}))


Views = Sequence[View | None]

_SAME_AXES = {
    *("convert_element_type", "copy", "name", "stop_gradient", "sharding_constraint", "reshard"),
    *("slice", "dynamic_slice", "split", "rev"),
}


def rearrange(eqn: Equation, operands: Views) -> list[View]:
    """A view for each result of an operation, or none if it does more than rearrange."""
    name, params, view = eqn.primitive.name, eqn.params, operands[0]
    if view is None:
        return []
    if name == "concatenate":
        alike = [other for other in operands if other and other.axes == view.axes]
        leaves = tuple(dict.fromkeys(leaf for other in alike for leaf in other.leaves))
        return [View(leaves, view.axes)] if len(alike) == len(operands) else []
    if name in _SAME_AXES:
        return [view] * len(eqn.outvars)
    if name == "transpose":
        return [view.select(params["permutation"])]
    if name == "unstack":
        return [view.without([params["axis"]])] * len(eqn.outvars)
    if name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], view.axes, strict=True))
    elif name == "gather" and len(view.axes) > 2:  # choosing among experts
        numbers = params["dimension_numbers"]
        kept = view.without((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        placed = dict(zip(numbers.offset_dims, kept.axes, strict=True))
    elif name in ("squeeze", "reshape"):
        old, new = jaxprs.operand_of(eqn).shape, jaxprs.result_of(eqn).shape
        if name == "reshape" and (order := params["dimensions"]) is not None:
            view, old = view.select(order), tuple(old[a] for a in order)
        groups = axis_groups(old, new) if 0 not in old else ()
        placed = {a: view.select(source).sources for source, target in groups for a in target}
    else:
        return []
    return [View(view.leaves, tuple(placed.get(a, ()) for a in range(jaxprs.result_of(eqn).ndim)))]
