"""Size and error by layer, in matplotlib."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxq._extras import import_extra
from jaxq._report.row import Row, printable, split_at_numbers, worst_first

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS, _LONGEST_LABEL = 50, 48


def plot_rows(rows: Sequence[Row], title: str) -> "Figure":
    matplotlib = import_extra("matplotlib", "Report.plot")
    from matplotlib import pyplot, ticker

    weights = sorted((r for r in rows if r.quantized or len(r.shape) > 1), key=_in_layer_order)
    measured = [i for i, row in enumerate(weights) if row.sqnr_db is not None]
    figure, (panels,) = pyplot.subplots(
        ncols=1 + bool(measured),
        sharey=True,
        squeeze=False,
        figsize=(10, 1.6 + 0.17 * min(max(len(weights), 4), _MOST_LABELS)),
        layout="constrained",
    )
    for number, format in enumerate(dict.fromkeys(row.format for row in weights)):
        places = [i for i, row in enumerate(weights) if row.format == format]
        color = f"C{number}" if weights[places[0]].quantized else "0.7"
        sizes = [weights[i].nbytes for i in places]
        height = 0.8 if len(weights) <= _MOST_LABELS else 1
        panels[0].barh(places, sizes, height, color=color, label=format)
        if places := [i for i in places if weights[i].sqnr_db is not None]:
            panels[1].plot([weights[i].sqnr_db for i in places], places, ".", color=color)
    panels[0].set(xlabel="size", ylim=(len(weights) - 0.5, -0.5) if weights else None)
    panels[0].xaxis.set_major_formatter(ticker.EngFormatter("B"))
    panels[0].xaxis.set_major_locator(ticker.MaxNLocator(4))
    ticks = range(0, len(weights), max(math.ceil(len(weights) / _MOST_LABELS), 1))
    panels[0].set_yticks(ticks, [_label(weights[i]) for i in ticks], size=8, parse_math=False)
    if measured:
        worst = min((weights[i] for i in measured), key=worst_first)
        panels[1].set_xlabel("SQNR in dB (higher is better)")
        panels[1].set_title(f"lowest: {_label(worst)}", size=8, parse_math=False)
        panels[1].grid(axis="x", alpha=0.3)
    if weights:
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title)
    if "inline" in matplotlib.get_backend():  # a notebook shows the result; do not show it twice
        pyplot.close(figure)
    return figure


def _in_layer_order(row: Row) -> list[Any]:
    """Layer 2 comes before layer 10."""
    return [(len(s), s) if i % 2 else s for i, s in enumerate(split_at_numbers(row.path))]


def _label(row: Row) -> str:
    path = printable(row.path)
    return path if len(path) <= _LONGEST_LABEL else "..." + path[3 - _LONGEST_LABEL :]
