"""Which input each matrix meets, found by walking the model without computing it."""

import collections
import math
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._calibration.lockstep import Lockstep, Pair, Stream
from jaxq._calibration.ranges import Ranges
from jaxq._calibration.rows import AsRows, flat_labels, matrix_axes
from jaxq._interpreter.jaxprs import AnyJaxpr
from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, index_label, leaf_label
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


Matrix = tuple[int, int]  # a leaf, and a place in its stack


class Piece(NamedTuple):
    """Where a product's matrices [B, K, N] hold entries of a parameter's matrix.

    Attributes:
        matrix: The parameter's.
        entry: The place on B.
        rows: The places on K.
        columns: The places on N.
        inputs: The matrix's own index of each row.
        outputs: Its own index of each column.
    """

    matrix: Matrix
    entry: int
    rows: np.ndarray
    columns: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray


def pieces_of(site: Site, w: Weight) -> list[Piece] | None:
    """None if some matrix is not simply a choice of rows and of columns."""
    labels = {name: np.asarray(x) for name, x in flat_labels(site, w).items()}
    sizes = [math.prod(w.value.shape[a] for a in axes) for axes in matrix_axes(site, w.value.ndim)]
    pieces = []
    for entry in range(sizes[0]):
        own = {name: x[min(entry, len(x) - 1)] for name, x in labels.items()}
        ids = own["leaf"].astype(np.int64) << 32 | own["matrix"]
        for each in np.unique(ids[ids >= 0]).tolist():
            mine = ids == each
            rows, columns = (
                np.flatnonzero(np.broadcast_to(mine.any(1 - a), sizes[1 + a])) for a in (0, 1)
            )
            inputs, outputs = (
                np.broadcast_to(own[name], sizes[1:]) for name in ("input", "output")
            )
            inputs, outputs = inputs[rows, columns[0]], outputs[rows[0], columns]
            is_grid = np.array_equal(mine, mine.any(1, keepdims=True) & mine.any(0))
            if (
                not is_grid
                or _varies(own["input"], rows, columns)
                or _varies(own["output"].T, columns, rows)
            ):
                return None
            pieces.append(Piece(divmod(each, 1 << 32), entry, rows, columns, inputs, outputs))
    return pieces


def _varies(label: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> bool:
    """Whether it differs between these columns."""
    if label.shape[1] == 1:
        return False
    return bool(np.ptp(label[np.minimum(rows, len(label) - 1)][:, columns], axis=1).any())


class Census:
    """Finds the leaves that can be fitted in turn, whose matrices each meet one input, whole."""

    def __init__(self, geometry: Mapping[int, Geometry]) -> None:
        self._geometry = geometry
        self._irregular: set[int] = set()
        self._inputs: dict[Matrix, tuple[Any, ...]] = {}

    def regular(self) -> set[int]:
        met = collections.Counter(leaf for leaf, _ in self._inputs)
        return {i for i, n in met.items() if n == self._geometry[i].matrices} - self._irregular

    def inputs_of(self, leaf: int) -> Hashable:
        """Equal for regular leaves whose matrices meet the same inputs."""
        return tuple(self._inputs[leaf, m] for m in range(self._geometry[leaf].matrices))

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        pieces = pieces_of(site, w)
        for origin in w.origins:
            axes = self._geometry[origin.leaf].axes
            if pieces is None or not set(origin.sources(site.contracted)) <= set(axes):
                self._irregular.add(origin.leaf)
        for piece in pieces or ():
            met = x, AsRows.at(site, w), piece.entry, piece.rows.tobytes(), piece.inputs.tobytes()
            every_input = np.arange(self._geometry[piece.matrix[0]].inputs)
            is_whole = np.array_equal(np.sort(piece.inputs), every_input)
            if self._inputs.setdefault(piece.matrix, met) != met or not is_whole:
                self._irregular.add(piece.matrix[0])
        return x, Pair(None)

    def escaped(self, w: Weight) -> None:
        self._irregular.update(w.leaves)

    def residual(self, weights: Pair, stream: Stream) -> None:
        pass

    def settle(self) -> None:
        pass


def followed(leaf: int, value: Any, geometry: Geometry) -> Weight:
    """With the labels that `pieces_of` reads."""
    labels = geometry.labels(leaf) | {"output": index_label(value.shape, geometry.channels)}
    del labels["part"]
    return Weight.of(leaf, value, labels)


def sharing(
    jaxpr: AnyJaxpr, arrays: Mapping[int, Any], batch: Any, geometry: Mapping[int, Geometry]
) -> dict[int, int]:
    """For each regular leaf of `geometry`, the first one that has the same Hessians.

    The jaxpr takes the arrays and then the batch.
    """
    args = [
        followed(i, x, geometry[i]) if i in geometry else Stream(([], []))
        for i, x in arrays.items()
    ]
    census, firsts = Census(geometry), dict[Hashable, int]()
    Lockstep(census, 0).run(jaxpr, [*args, *(Stream(([], [])) for _ in jax.tree.leaves(batch))])
    return {
        i: firsts.setdefault((census.inputs_of(i), geometry[i].stack_shape), i)
        for i in sorted(census.regular())
    }
