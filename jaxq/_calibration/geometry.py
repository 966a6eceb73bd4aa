"""How each parameter divides into matrices."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from jaxq._calibration.ranges import Ranges
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import index_label, leaf_label
from jaxq._numerics.blocks import Shape
from jaxq._trees.paths import Leaf, listed


class Geometry(NamedTuple):
    """How a parameter divides into matrices, each with a Hessian, and into parts with a range."""

    axes: Shape
    stack: Shape
    ranges: Ranges
    groups: tuple[int, int] | None = None  # as in `Statistics`

    def labels(self, leaf: int) -> dict[str, np.ndarray]:
        shape = self.ranges.shape
        matrix = index_label(shape, self.stack)
        if self.groups:
            axis, count = self.groups
            matrix = matrix * count + index_label(shape, [axis]) // (shape[axis] // count)
        return {
            "leaf": leaf_label(leaf, len(shape)),
            "part": self.ranges.label,
            "matrix": matrix,
            "input": index_label(shape, self.axes),
        }

    @property
    def channels(self) -> Shape:
        return tuple(a for a in range(len(self.ranges.shape)) if a not in self.axes + self.stack)

    @property
    def stack_shape(self) -> Shape:
        return (*(self.ranges.shape[a] for a in self.stack), *(self.groups or ())[1:])

    @property
    def matrices(self) -> int:
        return math.prod(self.stack_shape)

    @property
    def inputs(self) -> int:
        return math.prod(self.ranges.shape[a] for a in self.axes)


def geometry_of(findings: dict[int, Findings], leaves: list[Leaf]) -> dict[int, Geometry]:
    """A Hessian is over the axes of the weight's first product."""
    geometry, several = {}, []
    for i, found in sorted(findings.items()):
        if found.products and leaves[i].value.size:
            axes, count = found.products[0].contracted, len(set(found.dot_numbers().values()))
            uses = [use for use in found.products if set(use.contracted) <= set(axes)]
            stack = tuple(sorted({a for use in uses for a in use.stack if a not in axes}))
            ranges = Ranges.empty(leaves[i].value, found.products, count)
            groups = uses[0].groups
            groups = groups if groups and groups[0] not in axes + stack else None
            geometry[i] = Geometry(axes, stack, ranges, groups)
            several += [repr(leaves[i].path)] * (len(uses) < len(found.products))
    if several:
        warnings.warn(
            f"the model contracts different axes of {listed(several)} in different products, and "
            "GPTQ will fit only the first",
            stacklevel=3,
        )
    if geometry:
        return geometry
    changed = [
        f"{leaves[i].path!r} (by {', '.join(sorted(found.lost_at))})"
        for i, found in findings.items()
        if found.lost_at and leaves[i].value.ndim > 1
    ]
    raise ValueError(
        "no array of the tree reaches a matmul or a convolution"
        + (
            f" unchanged; the model first changes {listed(changed)}, so do that outside fn"
            if changed
            else "; fn(tree, batch) must run the model on the tree that it is given, not on one "
            "that it closes over"
        )
    )
