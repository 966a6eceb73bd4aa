"""`Report` and its rows, and showing them as a table, as JSON and as a plot."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxq._extras import import_extra
from jaxq._report.table import Table
from jaxq._trees.conventions import Role

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 100
_LARGE_EMBEDDING = 0.15  # of the whole tree's bytes
_NUMERIC = ("bytes", "bits/weight", "SQNR dB")
_MAX_LABELS, _MAX_LABEL_LENGTH = 50, 48  # in a plot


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
        consumed_by: After a trace, the JAX primitives that take the QArray as it is.
        fallbacks: After a trace, the primitives for which it is dequantized.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    nbytes: int
    quantized: bool
    sqnr_db: float | None
    note: str
    consumed_by: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        return _mean_bits([self])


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
        return _mean_bits(self.rows)

    def to_text(self, *, max_rows: int | None = MAX_ROWS) -> str:
        """The table. Past `max_rows`, similar tensors share a row; None lists every one."""
        check_max_rows(max_rows)
        return str(_with_advice(self, max_rows, "to_text(max_rows=None)"))

    def to_json(self) -> str:
        """Every attribute and row. JSON has no infinity or NaN, so those become strings."""
        return json.dumps(as_plain_data(self), indent=2)

    def plot(self) -> "Figure":
        """Each weight's size and, given a reference, its SQNR. It needs the `plot` extra."""
        return _plot(self.rows, _size_line(self))

    def __repr__(self) -> str:
        return self.to_text()

    def __rich__(self) -> Any:
        return _with_advice(self, MAX_ROWS, "to_text(max_rows=None)")

    def _repr_html_(self) -> str:
        page = _with_advice(self, MAX_ROWS, "The list below").html()
        if len(self.rows) <= MAX_ROWS:
            return page
        whole = dataclasses.replace(table_of(self, None), footnotes=()).html()
        return f"{page}<details><summary>All {len(self.rows):,} tensors</summary>{whole}</details>"


def check_max_rows(max_rows: int | None) -> None:
    if max_rows is not None and max_rows < 0:
        raise ValueError(f"max_rows must be a count, or None for all; got {max_rows}")


def as_plain_data(report: Report) -> dict[str, Any]:
    def plain(item: Report | Row) -> dict[str, Any]:
        names = "nbytes", "bits_per_weight", *(field.name for field in dataclasses.fields(item))
        values = {name: getattr(item, name) for name in names if name != "rows"}
        if item.sqnr_db is not None and not math.isfinite(item.sqnr_db):
            values["sqnr_db"] = json.dumps(item.sqnr_db)
        return values

    return plain(report) | {"rows": [{"path": row.path} | plain(row) for row in report.rows]}


def embedding_advice(report: Report, as_rules: Callable[[list[str]], str]) -> str | None:
    """A bare format leaves embeddings alone, and in a small model they are most of what is left."""
    large = [row for row in report.rows if row.nbytes > _LARGE_EMBEDDING * report.nbytes]
    tables = [row for row in large if row.note.endswith(Role.EMBEDDING.value)]
    if not tables or not any(row.quantized for row in report.rows):
        return None
    share = sum(row.nbytes for row in tables) / report.nbytes
    rules = as_rules([row.path for row in tables])
    return f"Embeddings in floats are {share:.0%} of the result. To quantize them, add {rules}"


def _with_advice(report: Report, max_rows: int | None, where_all_are: str) -> Table:
    def as_rules(paths: list[str]) -> str:
        return ", ".join(f"jaxq.Rule({path!r}, 'int8')" for path in paths) + " to the rules"

    table, advice = table_of(report, max_rows, where_all_are), embedding_advice(report, as_rules)
    return dataclasses.replace(table, footnotes=[*table.footnotes, advice]) if advice else table


def table_of(report: Report, max_rows: int | None, where_all_are: str = "") -> Table:
    """The quantized tensors, then those left alone, then the totals."""
    quantized = [row for row in report.rows if row.quantized]
    others = [row for row in report.rows if not row.quantized]
    groups, rest = _group_similar(quantized + others, max_rows)

    def total(label: str, rows: Sequence[Row], sqnr: str = "") -> tuple[str, ...]:
        return label, "", "", *_sizes(rows), sqnr, ""

    lines = [_cells(group, report.traced) for group in groups]
    if rest:
        lines.append(total(f"... {len(rest):,} more", rest, _range_text([r.sqnr_db for r in rest])))
    lines += [
        total(f"{len(quantized)} quantized", quantized, _range_text([report.sqnr_db])),
        total(f"{len(others)} left alone", others),
        total("total", report.rows),
    ]
    footnotes = [_size_line(report), *[_usage_line(quantized)] * report.traced]
    if report.sqnr_db is not None and quantized:
        footnotes.append("SQNR is of the weights alone. For what the model lost, use `compare`.")
    if len(groups) < len(report.rows):
        if report.sqnr_db is not None and quantized:
            worst = min(quantized, key=_worst_first)
            footnotes.append(
                f"Lowest SQNR: {_range_text([worst.sqnr_db])} dB, {printable(worst.path)}"
            )
        footnotes.append(f"Like tensors share a row. {where_all_are} has all {len(report.rows):,}.")
    return Table(("tensor", "shape", "format", *_NUMERIC, "note"), _NUMERIC, lines, footnotes)


def _group_similar(rows: Sequence[Row], limit: int | None) -> tuple[list[list[Row]], list[Row]]:
    """At most `limit` groups of similar tensors, in order, and the tensors that are left over.

    Fallbacks are kept first, then the lowest SQNRs, then the largest tensors.
    """
    if limit is None or len(rows) <= limit:
        return [[row] for row in rows], []
    similar: dict[object, list[Row]] = {}
    for row in rows:
        text = tuple(_split_at_numbers(row.path)[::2])
        key = text, row.shape, row.format, row.note, row.consumed_by, row.fallbacks
        similar.setdefault(key, []).append(row)
    groups = list(similar.values())
    places = range(len(groups))
    largest = sorted(places, key=lambda i: -sum(row.nbytes for row in groups[i]))
    measured = [i for i in places if groups[i][0].sqnr_db is not None]
    worst = sorted(measured, key=lambda i: min(map(_worst_first, groups[i])))
    falling_back = [i for i in largest if groups[i][0].fallbacks]
    kept = set(list(dict.fromkeys(falling_back + worst[: limit // 3] + largest))[:limit])
    rest = [row for i in places if i not in kept for row in groups[i]]
    return [groups[i] for i in sorted(kept)], rest


def _pattern_of(group: list[Row]) -> str:
    """The path, with a `*` for each number that differs within the group."""
    columns = zip(*(_split_at_numbers(row.path) for row in group), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def _cells(group: list[Row], traced: bool) -> tuple[str, ...]:
    row = group[0]
    label = printable(_pattern_of(group)) + f" ({len(group)})" * (len(group) > 1)
    notes = [
        row.fallbacks and f"falls back to floats at {', '.join(row.fallbacks)}",
        row.consumed_by and f"quantized in {', '.join(row.consumed_by)}",
        traced and row.quantized and not (row.consumed_by or row.fallbacks) and "not used",
        row.note,
    ]
    note = "; ".join(text for text in notes if isinstance(text, str) and text)
    shape = "x".join(map(str, row.shape)) or "scalar"
    return label, shape, row.format, *_sizes(group), _range_text([r.sqnr_db for r in group]), note


def _sizes(rows: Sequence[Row]) -> tuple[str, str]:
    return f"{sum(row.nbytes for row in rows):,}", f"{_mean_bits(rows):.2f}"


def _range_text(decibels: Sequence[float | None]) -> str:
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


def new_figure(needed_by: str, columns: int, rows: int) -> tuple["Figure", Any]:
    """With panels side by side, which have a line for each row."""
    matplotlib = import_extra("matplotlib", needed_by)
    from matplotlib import pyplot

    figure, (panels,) = pyplot.subplots(
        ncols=columns,
        sharey=True,
        squeeze=False,
        figsize=(10, 1.6 + 0.17 * min(max(rows, 4), _MAX_LABELS)),
        layout="constrained",
    )
    if "inline" in matplotlib.get_backend():  # a notebook shows the result; do not show it twice
        pyplot.close(figure)
    return figure, panels


def _plot(rows: Sequence[Row], title: str) -> "Figure":
    weights = sorted((r for r in rows if r.quantized or len(r.shape) > 1), key=_in_layer_order)
    measured = [i for i, row in enumerate(weights) if row.sqnr_db is not None]
    figure, panels = new_figure("Report.plot", 1 + bool(measured), len(weights))
    from matplotlib import ticker

    for number, format in enumerate(dict.fromkeys(row.format for row in weights)):
        places = [i for i, row in enumerate(weights) if row.format == format]
        color = f"C{number}" if weights[places[0]].quantized else "0.7"
        sizes = [weights[i].nbytes for i in places]
        height = 0.8 if len(weights) <= _MAX_LABELS else 1
        panels[0].barh(places, sizes, height, color=color, label=format)
        if places := [i for i in places if weights[i].sqnr_db is not None]:
            panels[1].plot([weights[i].sqnr_db for i in places], places, ".", color=color)
    panels[0].set(xlabel="size", ylim=(len(weights) - 0.5, -0.5) if weights else None)
    panels[0].xaxis.set_major_formatter(ticker.EngFormatter("B"))
    panels[0].xaxis.set_major_locator(ticker.MaxNLocator(4))
    ticks = range(0, len(weights), max(math.ceil(len(weights) / _MAX_LABELS), 1))
    panels[0].set_yticks(ticks, [_label(weights[i]) for i in ticks], size=8, parse_math=False)
    if measured:
        worst = min((weights[i] for i in measured), key=_worst_first)
        panels[1].set_xlabel("SQNR in dB (higher is better)")
        panels[1].set_title(f"lowest: {_label(worst)}", size=8, parse_math=False)
        panels[1].grid(axis="x", alpha=0.3)
    if weights:
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title)
    return figure


def _in_layer_order(row: Row) -> list[Any]:
    """Layer 2 comes before layer 10."""
    return [(len(s), s) if i % 2 else s for i, s in enumerate(_split_at_numbers(row.path))]


def _label(row: Row) -> str:
    return shortened(printable(row.path))


def shortened(path: str) -> str:
    return path if len(path) <= _MAX_LABEL_LENGTH else "..." + path[3 - _MAX_LABEL_LENGTH :]


def _mean_bits(rows: Sequence[Row]) -> float:
    size = sum(row.size for row in rows)
    return 8 * sum(row.nbytes for row in rows) / size if size else 0.0


def printable(path: str) -> str:
    """A name from a file may hold escape codes or line breaks."""
    return path if path.isprintable() else repr(path)


def _split_at_numbers(path: str) -> list[str]:
    """Text at the even places, and runs of digits at the odd ones."""
    return re.split("([0-9]+)", path)


def _worst_first(row: Row) -> float:
    if row.sqnr_db is None:
        return math.inf
    return -math.inf if math.isnan(row.sqnr_db) else row.sqnr_db
