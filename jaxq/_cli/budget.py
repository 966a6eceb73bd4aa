"""`--bits`: plans a checkpoint's formats without holding it in memory."""

from collections.abc import Callable
from typing import Any

from rich import progress
from rich.console import Console

from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.tensor import read_all
from jaxq._formats.format import Format
from jaxq._models.plan import DEFAULT_FORMATS, choose_formats
from jaxq._trees.rules import Rule, Rules


def within_budget(
    plan_for: Callable[[Rules], Conversion], made: list[Any], bits: float, exporter: Exporter | None
) -> list[Rule]:
    """Reads each weight once, to measure its error in every format."""
    names = exporter.budget_formats if exporter else DEFAULT_FORMATS
    formats = list(map(Format.parse, names))
    steps = plan_for([*made, formats[0]]).steps
    columns = progress.TextColumn("Planning"), progress.BarColumn(), progress.DownloadColumn()
    console = Console(stderr=True)  # in a log, even a transient bar leaves a line
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=sum(s.leaf.value.nbytes for s in steps if s.quantizes))

        def read(x: Any) -> Any:
            bar.advance(task, x.nbytes)
            return read_all(x)

        family = exporter.family if exporter else str
        return choose_formats(steps, bits, formats, made, "mse", {}, read, family)
