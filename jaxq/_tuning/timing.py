"""Timing compiled functions beside each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")

_ROUNDS = 7
_BURST_SECONDS = 0.01
_LONGEST_BURST = 50


def compiled(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    executable = jax.jit(fn).lower(*args).compile()
    return lambda: executable(*args)


def race(contenders: Mapping[Name, Callable[[], Any]], rounds: int = _ROUNDS) -> dict[Name, float]:
    """The median milliseconds of a call. They take turns, so that noise slows all alike."""
    calls, times = {}, dict[Name, list[float]]()
    for name, run in contenders.items():
        _burst(run, 1)
        calls[name] = min(1 + int(_BURST_SECONDS / _burst(run, 1)), _LONGEST_BURST)
    for _ in range(rounds):
        for name, run in contenders.items():
            times.setdefault(name, []).append(_burst(run, calls[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def _burst(run: Callable[[], Any], calls: int) -> float:
    """Seconds for each call. Queued back to back, they hide their dispatch."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls
