"""`Comparison` and its rows, and showing them as a table, as JSON and as a plot."""

import dataclasses
import glob
import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxq._report.report import check_max_rows, new_figure, printable, shortened
from jaxq._report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 10
_PLOTTED_ROWS, _ADVISED_WEIGHTS = 30, 3
# A weight is worth a rule of its own with this share of the error, if that is this many times its
# share of the entries.
_LARGE_SHARE, _OUT_OF_PROPORTION = 0.05, 2

# as_rules(the option, its pairs of a path and a format or None) says how to pass those rules.
AsRules = Callable[[str, Sequence[tuple[str, str | None]]], str]


@dataclasses.dataclass(frozen=True)
class Share:
    """One weight of a `Comparison`, or one matrix of a stack.

    Attributes:
        path: The "/"-joined path.
        index: The layer or the expert in a stack, as a tuple. Otherwise it is empty.
        format: The format's string, or the dtype of an array that was changed in another way.
        share: Its part of the error, from 0 to 1.
        activation_share: How much of `share` comes from rounding its activations.
        size: Its entries.
        nbytes: The bytes that those take.
    """

    path: str
    index: tuple[int, ...]
    format: str
    share: float
    activation_share: float
    size: int
    nbytes: int

    @property
    def name(self) -> str:
        return printable(self.path) + (str(list(self.index)) if self.index else "")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """How far a quantized model's output is from the original's. It prints as a table.

    Each figure has a standard error, under its name with `_error` added.

    Attributes:
        sqnr_db: The power of the output over that of its error, in decibels.
        count: The rows of output that were compared, such as tokens or images.
        rows: Each changed weight's share of the error, largest first.
        kl: For logits, the mean KL divergence from the original, in nats.
        top1: For logits, the fraction of rows whose most likely class is the original's.
        perplexity: With labels, the quantized model's. Its error is that of the increase.
        original_perplexity: With labels, the original's.
    """

    sqnr_db: float
    sqnr_db_error: float
    count: int
    rows: tuple[Share, ...]
    kl: float | None = None
    kl_error: float | None = None
    top1: float | None = None
    top1_error: float | None = None
    perplexity: float | None = None
    perplexity_error: float | None = None
    original_perplexity: float | None = None

    @property
    def advice(self) -> str:
        """What to do about the worst rows."""
        return advice_for(self, _as_python, "jaxq.fit")

    def to_text(self, *, max_rows: int | None = MAX_ROWS) -> str:
        """The table, with the worst `max_rows` weights; None lists every one."""
        check_max_rows(max_rows)
        return str(table_of(self, max_rows, self.advice))

    def to_json(self) -> str:
        """Every attribute and row. JSON has no infinity or NaN, so those become strings."""
        return json.dumps(as_plain_data(self, self.advice), indent=2)

    def plot(self) -> "Figure":
        """The worst weights' shares of the error and of the entries. It needs the `plot` extra."""
        rows, size = self.rows[:_PLOTTED_ROWS], sum(row.size for row in self.rows)
        figure, (panel,) = new_figure("Comparison.plot", 1, len(rows))
        places, shares = range(len(rows)), [100 * row.share for row in rows]
        panel.barh(places, shares, label="error")
        if any(inputs := [100 * row.activation_share for row in rows]):
            panel.barh(places, inputs, label="from its activations")
        panel.plot([100 * row.size / size for row in rows], places, "k|", label="entries")
        panel.set_yticks(places, [shortened(row.name) for row in rows], size=8, parse_math=False)
        panel.set(xlabel="share, %", ylim=(max(len(rows), 1) - 0.5, -0.5))
        panel.legend(loc="lower right", frameon=False)
        figure.suptitle("\n".join(_figures(self)), size=10)
        return figure

    def __repr__(self) -> str:
        return self.to_text()

    def __rich__(self) -> Any:
        return table_of(self, MAX_ROWS, self.advice)

    def _repr_html_(self) -> str:
        return self.__rich__().html()


def as_plain_data(result: Comparison, advice: str) -> dict[str, Any]:
    def plain(x: Any) -> Any:
        return json.dumps(x) if isinstance(x, float) and not math.isfinite(x) else x

    return {name: plain(x) for name, x in dataclasses.asdict(result).items()} | {"advice": advice}


def table_of(result: Comparison, max_rows: int | None, advice: str) -> Table:
    shown, size = result.rows[:max_rows], sum(row.size for row in result.rows)
    has_inputs = any(row.activation_share for row in result.rows)

    def cells(name: str, format: str, rows: Sequence[Share]) -> list[str]:
        shares = [sum(row.share for row in rows)]
        shares += [sum(row.activation_share for row in rows)] * has_inputs
        shares += [sum(row.size for row in rows) / size]
        return [name, format, *(f"{share:.1%}" for share in shares)]

    lines = [cells(row.name, row.format, [row]) for row in shown]
    if rest := result.rows[len(shown) :]:
        lines.append(cells(f"... {len(rest):,} more", "", rest))
    numeric = "share of error", *["from activations"] * has_inputs, "share of entries"
    footnotes = [*_figures(result), *[advice] * bool(advice)]
    return Table(("tensor", "format", *numeric), numeric, lines, footnotes)


def _figures(result: Comparison) -> list[str]:
    lines = [f"Output SQNR {result.sqnr_db:.1f} ± {result.sqnr_db_error:.1f} dB"]
    lines[0] += f", on {result.count:,} rows"
    if result.kl is not None:
        agreement = f"top-1 agreement {result.top1:.1%} ± {result.top1_error:.1%}"
        lines.append(f"KL divergence {result.kl:.3g} ± {result.kl_error:.2g}; {agreement}")
    if result.perplexity is not None:
        ours = f"{result.perplexity:.2f} ± {result.perplexity_error:.2f}"
        lines.append(f"Perplexity {ours}, from {result.original_perplexity:.2f}")
    return lines


def advice_for(result: Comparison, as_rules: AsRules, fit: str) -> str:
    """A rule takes a whole stack, so a stack is judged as one."""
    by_path: dict[str, list[Share]] = {}
    for row in result.rows:
        by_path.setdefault(row.path, []).append(row)
    if not any(row.share for row in result.rows):
        return ""
    size, sentences = sum(row.size for row in result.rows), []

    def advise(option: str, what: str, part: Callable[[Share], float]) -> None:
        shares = {path: sum(map(part, rows)) for path, rows in by_path.items()}
        sizes = {path: sum(row.size for row in rows) / size for path, rows in by_path.items()}
        floats = {path for path, rows in by_path.items() if rows[0].nbytes >= 2 * rows[0].size}
        shares = {path: x for path, x in shares.items() if path not in floats}  # no rule helps
        large = (p for p in shares if shares[p] >= max(_LARGE_SHARE, _OUT_OF_PROPORTION * sizes[p]))
        if not (worst := sorted(large, key=lambda path: -shares[path])[:_ADVISED_WEIGHTS]):
            return
        rules = [(p, _wider(option, by_path[p][0])) for p in worst]
        share, entries = (sum(each[path] for path in worst) for each in (shares, sizes))
        sentences.append(
            f"{share:.0%} of the error is from {what} {entries:.1%} of the entries. To fix that, "
            f"{as_rules(option, rules)}"
        )

    advise("rules", "the weights with", lambda row: row.share - row.activation_share)
    advise("activations", "the activations that meet", lambda row: row.activation_share)
    if not sentences and sum(row.activation_share for row in result.rows) > 0.5:
        return (
            "Most of the error is from activations. Give them smaller blocks, or rotate with -h64."
        )
    spread = f"No weight stands out. For less error, use {fit}, more bits or smaller blocks."
    return "\n".join(sentences) or spread


def _wider(option: str, row: Share) -> str | None:
    return "int8-g32-f16" if option == "rules" and 8 * row.nbytes < 7 * row.size else None


def _as_python(option: str, rules: Sequence[tuple[str, str | None]]) -> str:
    written = ", ".join(f"jaxq.Rule({glob.escape(path)!r}, {format!r})" for path, format in rules)
    return f"put {written} first in the {option}."
