"""`report`: what quantizing cost, in bytes and in error."""

import dataclasses
import html
import io
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import element_of
from jaxq._ops.quantize import dequantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, relayout
from jaxq._transforms.conventions import uses_by_convention
from jaxq._transforms.paths import Leaf, flatten

_HEADINGS = ("tensor", "shape", "format", "bytes", "bits/weight", "SQNR dB", "note")
_NUMERIC = {"bytes", "bits/weight", "SQNR dB"}
_SAMPLED_SHARE, _FEWEST_SAMPLED, _ENOUGH_RUNS = 1 / 64, 1 << 15, 512


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of a `Report`.

    Attributes:
        path: The "/"-joined path.
        shape: The logical shape.
        format: The format's string, or the dtype of a tensor that was left alone.
        nbytes: The bytes really stored, scales included.
        quantized: Whether the tensor is a QArray.
        sqnr_db: Signal power over error power in decibels, if there is a reference.
        note: Why the tensor was left alone, or that its axis was a guess.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    nbytes: int
    quantized: bool
    sqnr_db: float | None
    note: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        return _bits_per_weight([self])


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Size and error, for each tensor and in total. It prints as a table.

    Attributes:
        rows: One for each array in the tree.
        sqnr_db: Over all the quantized tensors together, if there is a reference.
        reference_nbytes: The size of the reference, if there is one.
    """

    rows: tuple[Row, ...]
    sqnr_db: float | None
    reference_nbytes: int | None

    @property
    def nbytes(self) -> int:
        """The size of the whole tree."""
        return sum(row.nbytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        """Over the whole tree, with the tensors that were left alone."""
        return _bits_per_weight(self.rows)

    def __repr__(self) -> str:
        from rich.console import Console  # Rich loads on first use, to keep `import jaxq` light

        console = Console(file=io.StringIO(), width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    def __rich__(self) -> Any:
        from rich import box
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        columns = (
            Column(name, justify="right" if name in _NUMERIC else "left", overflow="fold")
            for name in _HEADINGS
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
        for cells in self._cells():
            table.add_row(*map(Text, cells))
        return Group(table, Text(self._summary()))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        return f"<table>{line('th', _HEADINGS)}{body}</table><p>{self._summary()}</p>"

    def _cells(self) -> list[tuple[str, ...]]:
        """The quantized tensors, then those left alone, then the totals."""
        quantized = [row for row in self.rows if row.quantized]
        others = [row for row in self.rows if not row.quantized]

        def figures(rows: list[Row], sqnr_db: float | None) -> tuple[str, ...]:
            nbytes, sqnr = sum(r.nbytes for r in rows), "" if sqnr_db is None else f"{sqnr_db:.1f}"
            return f"{nbytes:,}", f"{_bits_per_weight(rows):.2f}", sqnr

        def cells(row: Row) -> tuple[str, ...]:
            # A name from a file may hold escape codes or line breaks.
            path = row.path if row.path.isprintable() else repr(row.path)
            shape = "x".join(map(str, row.shape)) or "scalar"
            return path, shape, row.format, *figures([row], row.sqnr_db), row.note

        return [
            *map(cells, quantized + others),
            (f"{len(quantized)} quantized", "", "", *figures(quantized, self.sqnr_db), ""),
            (f"{len(others)} left alone", "", "", *figures(others, None), ""),
            ("total", "", "", *figures(quantized + others, None), ""),
        ]

    def _summary(self) -> str:
        from rich.filesize import decimal

        if not self.reference_nbytes or not self.nbytes:
            return decimal(self.nbytes)
        ratio = self.reference_nbytes / self.nbytes
        change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
        return f"{decimal(self.nbytes)}, from {decimal(self.reference_nbytes)}: {change}"


def report(qtree: Any, reference: Any = None) -> Report:
    """Lists each tensor's format, true size and error, and why the others were left alone.

    Args:
        qtree: A pytree that holds QArrays, or one QArray.
        reference: The float tree that it was made from. Without it there is no SQNR.

    >>> import jax.numpy as jnp, jaxq
    >>> params = {"kernel": jnp.linspace(-1, 1, 512).reshape(64, 8), "bias": jnp.zeros(8)}
    >>> summary = jaxq.report(jaxq.quantize_tree(params, "mxfp4"), params)
    >>> [(row.path, row.format, row.bits_per_weight, row.note) for row in summary.rows]
    [('bias', 'float32', 32.0, 'left alone: a bias'), ('kernel', 'mxfp4', 4.25, '')]
    """
    if reference is None:
        return summarize(qtree, {}, None, {})
    originals = {leaf.keys: leaf.value for leaf in flatten(reference)[0] if leaf.is_array}
    powers = {
        leaf.keys: measure_powers(leaf.value, _original(leaf, originals.get(leaf.keys)))
        for leaf in flatten(qtree)[0]
        if isinstance(leaf.value, QArray)
    }
    return summarize(qtree, powers, sum(map(_nbytes, originals.values())), {})


def summarize(
    qtree: Any,
    powers: Mapping[tuple[str, ...], np.ndarray],
    reference_nbytes: int | None,
    notes: Mapping[tuple[str, ...], str],
) -> Report:
    """A report that reads no weights. `powers` and `notes` are by a leaf's keys."""
    leaves = [leaf for leaf in flatten(qtree)[0] if leaf.is_array]
    rows = []
    for leaf, use in zip(leaves, uses_by_convention(leaves), strict=True):
        x = leaf.value
        if not isinstance(x, QArray):
            note = notes.get(leaf.keys, f"left alone: {use.role.value}")
            rows.append(Row(leaf.path, x.shape, str(x.dtype), _nbytes(x), False, None, note))
            continue
        sqnr_db = _decibels(powers[leaf.keys]) if leaf.keys in powers else None
        note = f"axis guessed: block {x.block_shape}" if x._layout.axis_guessed else ""
        rows.append(Row(leaf.path, x.shape, str(x.format), x.nbytes, True, sqnr_db, note))
    total = _decibels(np.sum(list(powers.values()), axis=0)) if powers else None
    return Report(tuple(rows), total, reference_nbytes)


def _nbytes(x: Any) -> int:
    return x.nbytes if isinstance(x, QArray) else math.prod(x.shape) * x.dtype.itemsize


def _bits_per_weight(rows: Iterable[Row]) -> float:
    nbytes, size = sum(row.nbytes for row in rows), sum(row.size for row in rows)
    return 8 * nbytes / size if size else 0.0


def _original(leaf: Leaf, original: Any) -> Any:
    if original is None or tuple(original.shape) != leaf.value.shape:
        found = "nothing" if original is None else f"shape {tuple(original.shape)}"
        raise ValueError(
            f"{leaf.path!r} has shape {leaf.value.shape}, but the reference has {found} there; "
            "pass the tree that was quantized"
        )
    return original


def estimate_powers(q: QArray, original: Any) -> np.ndarray:
    """From a random sample of rows, as measuring them all takes longer than quantizing them."""
    runs = [length // structure.alignment(q, axis) for axis, length in enumerate(q.shape)]
    axis = max(range(q.ndim), key=lambda a: min(runs[a], _ENOUGH_RUNS), default=0)
    share = max(_SAMPLED_SHARE, _FEWEST_SAMPLED / max(q.size, 1))
    if share >= 1 or runs[axis] < 2 or q._order is not None:
        return measure_powers(q, original)
    step, count = structure.alignment(q, axis), math.ceil(runs[axis] * share)
    chosen = np.sort(np.random.default_rng(0).choice(runs[axis], count, replace=False))

    def sample(x: Any, per_run: int) -> np.ndarray:  # in NumPy, so as to compile nothing more
        indices = (chosen[:, None] * per_run + np.arange(per_run)).ravel()
        return np.asarray(x) if x.shape[axis] == 1 else np.asarray(x).take(indices, axis)

    is_packed = axis == structure.packed_axis(q)
    grids = jax.tree.map(
        lambda x: sample(x, step // q.block_shape[axis]), dataclasses.replace(q, _data=None)
    )
    data = sample(q._data, step * element_of(q.format).bits // 8 if is_packed else step)
    part = dataclasses.replace(grids, _data=data)
    part = relayout(part, spare_bits=0) if is_packed else part
    return measure_powers(part, sample(original, step)) * q.size / part.size


def measure_powers(q: QArray, original: Any) -> np.ndarray:
    """The sums of squares of the signal and of the error."""
    peak, *powers = np.array(_relative_powers(q, original), np.float64)
    return np.array(powers) * peak**2


@jax.jit
def _relative_powers(q: QArray, original: Any) -> tuple[jax.Array, ...]:
    """In units of the largest magnitude, so that the squares neither overflow nor vanish."""
    x = dequantize(original).astype(jnp.float32)
    peak = jnp.clip(jnp.abs(x).max(initial=0), 2.0**-100, 2.0**100)
    error = x - dequantize(q).astype(jnp.float32)
    return peak, jnp.sum((x / peak) ** 2), jnp.sum((error / peak) ** 2)


def _decibels(powers: np.ndarray) -> float:
    signal, error = powers
    with np.errstate(divide="ignore"):
        return math.inf if error == 0 else float(10 * np.log10(signal / error))
