"""Timing and tables, for all the benchmarks."""

import dataclasses
import json
import os
import statistics
import sys
import time

import jax
from rich import box
from rich.console import Console
from rich.table import Table

# Plain text in a notebook, whose kernel claims to be a terminal.
CONSOLE = Console(width=200, force_jupyter=False, force_terminal=sys.stdout.isatty())


@dataclasses.dataclass
class Compiled:
    """A function, compiled for its arguments, that takes none."""

    executable: jax.stages.Compiled
    args: tuple
    seconds: float

    def __call__(self):
        return self.executable(*self.args)

    @property
    def temporary_mb(self):
        return self.executable.memory_analysis().temp_size_in_bytes / 1e6


def compile_for(fn, *args, **jit_options):
    start = time.perf_counter()
    executable = jax.jit(fn, **jit_options).lower(*args).compile()
    return Compiled(executable, args, time.perf_counter() - start)


def race(contenders, rounds, warm_ups=1):
    """Median milliseconds by name. They take turns, so that a noisy machine slows all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            for _ in range(warm_ups):
                jax.block_until_ready(run())
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
            del result
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def use_instruction_set(name):
    """Makes the native kernels take this one, not the machine's best. Peers are unaffected."""
    from jaxq._kernels import native

    found = native.library()
    if found.missing or name not in (None, *found.instruction_sets):
        sys.exit(found.missing or f"this machine has only {', '.join(found.instruction_sets)}")
    name = name or found.instruction_sets[-1]
    if name != found.instruction_sets[-1]:
        native.library = lambda: native.Library((name,))
    return name


def against(value, *, at_least=None, at_most=None, unit="x"):
    """A figure, with its target and whether it holds."""
    if at_least is None and at_most is None:
        return f"{value:.2f}{unit}"
    met = value >= at_least if at_most is None else value <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    return f"{value:.2f}{unit} ({target}: {'met' if met else 'MISSED'})"


def print_table(title, headings, rows):
    """Also appends the table to the file that $BENCHMARK_TABLES names, for `figures.py`."""
    table, rows = Table(*headings, box=box.MARKDOWN), [list(row) for row in rows]
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    device = jax.devices()[0].device_kind
    print(f"{title} (JAX {jax.__version__}, {device}, {os.cpu_count()} cores)")
    CONSOLE.print(table)
    if path := os.environ.get("BENCHMARK_TABLES"):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps({"headings": headings, "rows": rows}, default=float), file=file)
