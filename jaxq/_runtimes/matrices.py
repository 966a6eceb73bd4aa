"""A QArray as both runtimes want it: rows of codes, with a scale for each run of a row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of
from jaxq._qarray.qarray import QArray, code_bytes, implied_zero_point
from jaxq._runtimes.graph import FLOAT, Node, Unsupported, inverse, make, reshape, view
from jaxq._trees.paths import listed

_code_bytes = jax.jit(code_bytes)


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """`(codes - zero) * scale + offset`, in the case of integers.

    Attributes:
        paths: The parameters that it came from, by their indices.
        format: Theirs.
        codes: [N, K]. Integers are int8, centered on zero. Other elements are their bit patterns.
        block: The length of a run. The last may be shorter.
        scale: float32 [N, blocks], as `zero` and `offset` are.
    """

    paths: dict[int, str]
    format: Format
    codes: np.ndarray
    block: int
    scale: np.ndarray
    zero: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(
        cls, q: QArray, rows: Sequence[int], columns: Sequence[int], paths: dict[int, str]
    ) -> Self:
        """`q` has no transforms. Each of its axes is among `rows` or `columns`."""
        element, grid, order = element_of(q.format), q.scale.shape, [*rows, *columns]
        row_cells, column_cells = _cells(q, rows), _cells(q, columns)
        block = _run_length(column_cells)

        def by_run(x: jax.Array | None, default: float = 0) -> np.ndarray:
            cells = np.broadcast_to(np.asarray(default if x is None else x).astype(FLOAT), grid)
            cells = cells.transpose(order).reshape(math.prod(grid[a] for a in rows), -1)
            return cells[row_cells][:, column_cells[::block]]

        codes = np.asarray(_code_bytes(q)).transpose(order).reshape(len(row_cells), -1)
        zero, half = by_run(implied_zero_point(q)), 1 << (element.bits - 1)
        if is_integral(element):
            codes = ((codes ^ half if element.signed else codes) - np.uint8(half)).view(np.int8)
            zero -= 0 if element.signed else half
        scale = by_run(q.scale) * by_run(q.tensor_scale, 1) * FLOAT.type(element.unit)
        return cls(paths, q.format, codes, block, scale, zero, by_run(q.offset))

    @property
    def element(self) -> Element:
        return element_of(self.format)

    @property
    def is_symmetric(self) -> bool:
        return is_integral(self.element) and not self.zero.any() and not self.offset.any()

    @property
    def is_per_channel(self) -> bool:
        return self.scale.shape[1] == 1

    def scaled(self, factors: np.ndarray) -> Self:
        """With each row multiplied by its factor, and the same codes."""
        scale, offset = (x * factors[:, None] for x in (self.scale, self.offset))
        return dataclasses.replace(self, scale=scale, offset=offset)

    def padded(self, block: int) -> np.ndarray:
        """The codes, as whole blocks."""
        return np.pad(self.codes, [(0, 0), (0, -self.codes.shape[1] % block)])

    def refusal(self, problem: str) -> Unsupported:
        names = listed(list(map(repr, self.paths.values())))
        return Unsupported(f"{names} is in {self.format}, {problem}")


def is_integral(element: Element) -> bool:
    return element.floating is None and not element.is_looked_up


def _cells(q: QArray, axes: Sequence[int]) -> np.ndarray:
    """For each entry along these axes, in row-major order, the number of its block."""
    cells = np.zeros((), int)
    for a in axes:
        cells = cells[..., None] * q.scale.shape[a] + np.arange(q.shape[a]) // q.block_shape[a]
    return cells.ravel()


def _run_length(cells: np.ndarray) -> int:
    return int(np.gcd.reduce(np.flatnonzero(np.diff(cells)) + 1)) or len(cells)


def decoded(
    q: QArray, paths: dict[int, str], rows: Sequence[int] = (), columns: Sequence[int] = ()
) -> Node:
    """The floats of `q`, on the axes `rows` and then `columns`, or else on its own.

    The result is a `Decode` node itself, which a product can read packed, if its blocks allow.
    """
    spans = [a for a in range(q.ndim) if min(q.block_shape[a], q.shape[a]) > 1]
    whole = [a for a in spans if q.block_shape[a] >= q.shape[a]]
    natural = whole + [a for a in spans if a not in whole][-1:] or [q.ndim - 1]
    if len(spans) == q.ndim and (len(whole) == q.ndim or q.ndim == 2):  # any rows will do
        natural = list(range(1, q.ndim))
    wanted = [*rows, *columns] or list(range(q.ndim))
    if not columns or _run_length(_cells(q, columns)) < min(8, _run_length(_cells(q, natural))):
        rows, columns = [a for a in range(q.ndim) if a not in natural], natural
    order = [*rows, *columns]
    shape = [q.shape[a] for a in order]
    node = make("Decode", [], shape, FLOAT, matrix=Matrix.of(q, rows, columns, paths))
    return view(view(node, inverse(order, q.ndim)), wanted)


def matrix_of(w: Node) -> Matrix | None:
    """If `w` is packed, with a row for each index of its first axis."""
    matrix = w.options["matrix"] if w.op == "Decode" else None
    return matrix if matrix and len(matrix.codes) == w.shape[0] else None


def with_shape(w: Node, shape: Sequence[int]) -> Node:
    """As `reshape`, but a `Decode` node stays one."""
    return make("Decode", [], shape, FLOAT, **w.options) if w.op == "Decode" else reshape(w, shape)


def packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, with the first code in a byte's low bits."""
    count = 8 // bits
    codes = codes.astype(np.uint8) & ((1 << bits) - 1)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    return np.bitwise_or.reduce([codes[..., i::count] << (bits * i) for i in range(count)])
