"""Progress and the time left, on standard error: a bar on a terminal, and lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

_SECONDS_BETWEEN_LINES = 15

Item = TypeVar("Item")


@contextlib.contextmanager
def progress_bar(
    label: str, total: int | None, is_shown: bool = True, *, keep: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)`. It vanishes so that an error stands alone; `keep` reprints it."""
    from rich import console, progress  # on first use, to keep `import jaxq` light

    stderr = console.Console(stderr=True, quiet=not is_shown)
    left = progress.TextColumn("left"), progress.TimeElapsedColumn(), progress.TextColumn("so far")
    bar = progress.Progress(
        *progress.Progress.get_default_columns(),
        *left,
        console=stderr,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=3600,
    )
    task, shown = bar.add_task(label, total=total), time.monotonic()
    is_log = not (stderr.is_interactive or stderr.is_jupyter)

    def advance(amount: int) -> None:
        nonlocal shown
        bar.advance(task, amount)
        if is_log and time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            stderr.print(bar)
            shown = time.monotonic()

    bar.advance(task, 0)  # the time left is estimated from here on
    with bar.live if is_shown and not is_log else contextlib.nullcontext():
        yield advance
    if keep:
        bar.update(task, completed=total)
        stderr.print(bar)


@contextlib.contextmanager
def tracked(items: Iterable[Item], label: str, is_shown: bool) -> Iterator[Iterator[Item]]:
    def each(advance: Callable[[int], None]) -> Iterator[Item]:
        for item in items:
            yield item
            advance(1)

    with progress_bar(label, len(items) if isinstance(items, Sized) else None, is_shown) as advance:
        yield each(advance)
