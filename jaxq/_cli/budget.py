"""`--bits`: plans a checkpoint's formats without holding it in memory."""

from collections.abc import Callable
from typing import Any

from rich import progress
from rich.console import Console

from jaxq._calibration.plan import DEFAULT_FORMATS, plan_for_steps
from jaxq._checkpoints.plan import Plan
from jaxq._checkpoints.tensor import read_all
from jaxq._formats.format import Format
from jaxq._transforms.rules import Rule, Rules

_EXPORTABLE_FORMATS = ("int4-g64-bf16", "int4-g32-bf16", "int8-bf16")


def within_budget(
    plan_for: Callable[[Rules], Plan], made: list[Any], bits: float, exportable: bool
) -> list[Rule]:
    """Reads each weight once, to measure its error in every format."""
    names = _EXPORTABLE_FORMATS if exportable else DEFAULT_FORMATS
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

        return plan_for_steps(steps, bits, formats, made, "mse", {}, read)
