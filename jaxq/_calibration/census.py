"""Which input each matrix meets, found by walking the model without computing it."""

import collections
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._calibration.geometry import Geometry
from jaxq._calibration.lockstep import Lockstep
from jaxq._calibration.rows import AsRows, flat_labels, matrix_axes
from jaxq._calibration.streams import Pair, Stream
from jaxq._interpreter.jaxprs import AnyJaxpr
from jaxq._interpreter.sites import Site
from jaxq._interpreter.weight import Weight, index_label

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
