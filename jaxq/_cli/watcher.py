"""Follows a conversion, for the progress bar and the report."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from rich import progress
from rich.console import Console

from jaxq._checkpoints.conversion import Conversion, unboxed
from jaxq._checkpoints.tensor import nbytes_of
from jaxq._qarray.qarray import QArray
from jaxq._report.build import summarize
from jaxq._report.powers import estimate_powers, measure_powers
from jaxq._report.report import Report
from jaxq._trees.paths import Leaf

_MOST_VALUES_MEASURED = 1 << 25


class Watcher:
    def __init__(self, plan: Conversion, on_advance: Callable[[], None]) -> None:
        self._on_advance = on_advance
        self._plan, self._total = plan, nbytes_of(plan.source.tree)
        self._powers: dict[tuple[str, ...], np.ndarray] = {}
        sizes = (step.leaf.value.size for step in plan.steps if step.quantizes)
        self._samples = sum(sizes) > _MOST_VALUES_MEASURED
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.DownloadColumn(),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("Converting", total=self._total)

    def quantized(self, leaf: Leaf, q: QArray, original: jax.Array) -> None:
        powers = estimate_powers if self._samples else measure_powers
        self._powers[leaf.keys] = powers(q, original)

    def advanced(self, source_bytes: int) -> None:
        self._on_advance()
        self._bar.advance(self._task, source_bytes)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        self._bar.live.transient = True  # so that an error stands alone
        with self._bar.live:
            yield
            self._bar.update(self._task, completed=self._total)
        self._bar.console.print(self._bar)

    def report(self, tree: Any) -> Report:
        plan = self._plan
        notes = {
            s.leaf.keys: f"from {s.leaf.value.format}" for s in plan.steps if plan.dequantizes(s)
        }
        return summarize(unboxed(tree), self._powers, self._total, notes)

    @property
    def estimated(self) -> bool:
        return self._samples and bool(self._powers)
