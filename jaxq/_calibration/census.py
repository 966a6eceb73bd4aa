"""Which input each matrix of a parameter meets, found by walking the model with no data."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._calibration.lockstep import Lockstep, Pair, Stream
from jaxq._calibration.matrices import AsRows, Matrices, flat_labels
from jaxq._interpreter.sites import Site
from jaxq._interpreter.weight import Weight, index_label
from jaxq._jax_internals import AnyJaxpr

MatrixId = tuple[int, int]  # a leaf, and a place in its stack


class Census:
    """Visits a `Lockstep`, and notes the input that each matrix of these weights meets."""

    def __init__(self, weights: Mapping[int, Matrices]) -> None:
        self._weights = weights
        self._excluded: set[int] = set()
        self._inputs: dict[MatrixId, tuple[Any, ...]] = {}

    def sequentially_fittable(self) -> set[int]:
        """The leaves in which every matrix meets exactly one input, and all of it."""
        met = collections.Counter(leaf for leaf, _ in self._inputs)
        return {i for i, n in met.items() if n == self._weights[i].sizes[0]} - self._excluded

    def inputs_of(self, leaf: int) -> Hashable:
        """Equal for two such leaves if their matrices meet the same inputs."""
        matrices = self._weights[leaf]
        return matrices.stack_shape, *(self._inputs[leaf, m] for m in range(matrices.sizes[0]))

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        pieces = pieces_of(site, w)
        for origin in w.origins:
            inputs = self._weights[origin.leaf].inputs
            if pieces is None or not set(origin.sources(site.contracted)) <= set(inputs):
                self._excluded.add(origin.leaf)
        for piece in pieces or ():
            met = x, AsRows.at(site, w), piece.entry, piece.rows.tobytes(), piece.inputs.tobytes()
            every_input = np.arange(self._weights[piece.matrix[0]].sizes[1])
            is_whole = np.array_equal(np.sort(piece.inputs), every_input)
            if self._inputs.setdefault(piece.matrix, met) != met or not is_whole:
                self._excluded.add(piece.matrix[0])
        return x, Pair(None)

    def escaped(self, w: Weight) -> None:
        self._excluded.update(w.leaves)

    def residual(self, weights: Pair, stream: Stream) -> None:
        pass

    def settle(self) -> None:
        pass


def shared_hessians(
    jaxpr: AnyJaxpr, arrays: Mapping[int, Any], batch: Any, weights: Mapping[int, Matrices]
) -> dict[int, int]:
    """Maps leaves to the first with the same Hessians. The jaxpr takes the arrays, then a batch."""
    args = [
        labelled(i, x, weights[i]) if i in weights else Stream(([], [])) for i, x in arrays.items()
    ]
    census, firsts = Census(weights), dict[Hashable, int]()
    Lockstep(census, 0).run(jaxpr, [*args, *(Stream(([], [])) for _ in jax.tree.leaves(batch))])
    leaves = sorted(census.sequentially_fittable())
    return {i: firsts.setdefault(census.inputs_of(i), i) for i in leaves}


def labelled(leaf: int, value: Any, matrices: Matrices) -> Weight:
    """With the labels that `pieces_of` reads."""
    outputs = index_label(matrices.shape, matrices.outputs)
    return Weight.of(leaf, value, matrices.labels(leaf) | {"output": outputs})


class Piece(NamedTuple):
    """A product's `[entry, rows, columns]` holds a parameter matrix's `[inputs, outputs]`."""

    matrix: MatrixId
    entry: int
    rows: np.ndarray
    columns: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray

    @property
    def in_product(self) -> Any:
        return self.entry, self.rows[:, None], self.columns

    @property
    def in_matrix(self) -> Any:
        return 0, self.inputs[:, None], self.outputs


def pieces_of(site: Site, w: Weight) -> list[Piece] | None:
    """None if some piece is not simply a choice of rows and of columns."""
    labels = {name: np.asarray(x) for name, x in flat_labels(site, w).items()}
    (count, *shape), pieces = Matrices.at(site, w).sizes, []
    for entry in range(count):
        own = {name: x[min(entry, len(x) - 1)] for name, x in labels.items()}
        ids = own["leaf"].astype(np.int64) << 32 | own["matrix"]
        inputs, outputs = own["input"], own["output"]
        for each in np.unique(ids[ids >= 0]).tolist():
            mine = ids == each
            rows = np.flatnonzero(np.broadcast_to(mine.any(1), shape[0]))
            columns = np.flatnonzero(np.broadcast_to(mine.any(0), shape[1]))
            is_grid = np.array_equal(mine, mine.any(1, keepdims=True) & mine.any(0))
            if not is_grid or _varies(inputs, rows, columns) or _varies(outputs.T, columns, rows):
                return None
            own_rows = np.broadcast_to(inputs, shape)[rows, columns[0]]
            own_columns = np.broadcast_to(outputs, shape)[rows[0], columns]
            pieces.append(Piece(divmod(each, 1 << 32), entry, rows, columns, own_rows, own_columns))
    return pieces


def _varies(label: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> bool:
    """Whether the label differs between these columns, in any of these rows."""
    if label.shape[1] == 1:
        return False
    return bool(np.ptp(label[np.minimum(rows, len(label) - 1)][:, columns], axis=1).any())
