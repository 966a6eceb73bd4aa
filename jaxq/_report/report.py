"""`Report`, and what its table says."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxq._report.folding import Group, fold, pattern_of
from jaxq._report.plot import plot_rows
from jaxq._report.row import Row, mean_bits, printable, worst_first
from jaxq._report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 100
_NUMERIC = ("bytes", "bits/weight", "SQNR dB")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Size and error, for each tensor and in total. It prints as a table.

    Attributes:
        rows: One for each array in the tree.
        sqnr_db: Over all the quantized tensors together, if there is a reference.
        reference_nbytes: The size of the reference, if there is one.
        traced: Whether the rows say how a model uses them.
    """

    rows: tuple[Row, ...]
    sqnr_db: float | None
    reference_nbytes: int | None
    traced: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the whole tree."""
        return sum(row.nbytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        """Over the whole tree, with the tensors that were left alone."""
        return mean_bits(self.rows)

    def to_text(self, *, max_rows: int | None = MAX_ROWS) -> str:
        """The table. Past `max_rows`, like tensors share a row; None lists every one."""
        if max_rows is not None and max_rows < 0:
            raise ValueError(f"max_rows must be a count, or None for all; got {max_rows}")
        return str(table_of(self, max_rows, "to_text(max_rows=None)"))

    def to_json(self) -> str:
        """Every attribute and row. JSON has no infinity or NaN, so those become strings."""
        return json.dumps(as_plain_data(self), indent=2)

    def plot(self) -> "Figure":
        """Each weight's size and, given a reference, its SQNR. It needs the `plot` extra."""
        return plot_rows(self.rows, _size_line(self))

    def __repr__(self) -> str:
        return self.to_text()

    def __rich__(self) -> Any:
        return table_of(self, MAX_ROWS, "to_text(max_rows=None)")

    def _repr_html_(self) -> str:
        page = table_of(self, MAX_ROWS, "The list below").html()
        if len(self.rows) <= MAX_ROWS:
            return page
        whole = dataclasses.replace(table_of(self, None), footnotes=()).html()
        return f"{page}<details><summary>All {len(self.rows):,} tensors</summary>{whole}</details>"


def as_plain_data(report: Report) -> dict[str, Any]:
    def plain(item: Report | Row) -> dict[str, Any]:
        names = "nbytes", "bits_per_weight", *(field.name for field in dataclasses.fields(item))
        values = {name: getattr(item, name) for name in names if name != "rows"}
        if item.sqnr_db is not None and not math.isfinite(item.sqnr_db):
            values["sqnr_db"] = json.dumps(item.sqnr_db)
        return values

    return plain(report) | {"rows": [{"path": row.path} | plain(row) for row in report.rows]}


def table_of(report: Report, max_rows: int | None, way_to_all: str = "") -> Table:
    """The quantized tensors, then those left alone, then the totals."""
    quantized = [row for row in report.rows if row.quantized]
    others = [row for row in report.rows if not row.quantized]
    groups, rest = fold(quantized + others, max_rows)

    def total(label: str, rows: Sequence[Row], sqnr: str = "") -> tuple[str, ...]:
        return label, "", "", *_sizes(rows), sqnr, ""

    lines = [
        *(_cells(group, report.traced) for group in groups),
        *[total(f"... {len(rest):,} more", rest, _span([row.sqnr_db for row in rest]))]
        * bool(rest),
        total(f"{len(quantized)} quantized", quantized, _span([report.sqnr_db])),
        total(f"{len(others)} left alone", others),
        total("total", report.rows),
    ]
    footnotes = [_size_line(report), *[_usage_line(quantized)] * report.traced]
    if len(groups) < len(report.rows):
        if report.sqnr_db is not None and quantized:
            worst = min(quantized, key=worst_first)
            footnotes.append(f"Lowest SQNR: {_span([worst.sqnr_db])} dB, {printable(worst.path)}")
        footnotes.append(f"Like tensors share a row. {way_to_all} has all {len(report.rows):,}.")
    return Table(("tensor", "shape", "format", *_NUMERIC, "note"), _NUMERIC, lines, footnotes)


def _cells(group: Group, traced: bool) -> tuple[str, ...]:
    row = group[0]
    label = printable(pattern_of(group)) + f" ({len(group)})" * (len(group) > 1)
    notes = [
        row.fallbacks and f"falls back to floats at {', '.join(row.fallbacks)}",
        row.consumed_by and f"quantized in {', '.join(row.consumed_by)}",
        traced and row.quantized and not (row.consumed_by or row.fallbacks) and "not used",
        row.note,
    ]
    note = "; ".join(text for text in notes if isinstance(text, str) and text)
    shape = "x".join(map(str, row.shape)) or "scalar"
    return label, shape, row.format, *_sizes(group), _span([r.sqnr_db for r in group]), note


def _sizes(rows: Sequence[Row]) -> tuple[str, str]:
    return f"{sum(row.nbytes for row in rows):,}", f"{mean_bits(rows):.2f}"


def _span(decibels: Sequence[float | None]) -> str:
    known = sorted((x for x in decibels if x is not None), key=lambda x: (not math.isnan(x), x))
    return " to ".join(dict.fromkeys(f"{x:.1f}" for x in known[:1] + known[-1:]))


def _size_line(report: Report) -> str:
    from rich.filesize import decimal

    if not report.reference_nbytes or not report.nbytes:
        return decimal(report.nbytes)
    ratio = report.reference_nbytes / report.nbytes
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
    return f"{decimal(report.nbytes)}, from {decimal(report.reference_nbytes)}: {change}"


def _usage_line(quantized: Sequence[Row]) -> str:
    falling = sum(bool(row.fallbacks) for row in quantized)
    staying = sum(bool(row.consumed_by) and not row.fallbacks for row in quantized)
    unused = len(quantized) - falling - staying
    return f"Consumed quantized: {staying}. Fall back to floats: {falling}. Not used: {unused}."
