"""Runs a file in its runtime: to measure ranges before it is final, and to compare it with jaxq."""

import math
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import FLOAT, Graph, Node
from jaxq._runtimes.runtime import Runtime

# The least agreement in float32, and where anything is rounded to 16 bits or fewer.
_EXACT_DB, _ROUNDED_DB = 50, 10
_EQUAL_SHARE = 0.9  # of integer results, which a near tie can change


def measured_ranges(
    runtime: Runtime,
    inputs: Sequence[Node],
    samples: Sequence[Any],
    nodes: Sequence[Node],
) -> list[np.ndarray]:
    """For each node, the least and the greatest value of each channel."""
    if not samples:
        raise ValueError(
            "integer results need sample data, which a saved calibration does not hold; call "
            "load_calibration(path, fn, batches)"
        )
    ends = []
    for x in nodes:
        channels = 1 if x.ndim > 3 and not runtime.channels_last else x.ndim - 1
        rows = g.merged(x, [a for a in range(x.ndim) if a != channels], [channels])
        ends += [g.reduce(op, rows, [0]) for op in ("ReduceMin", "ReduceMax")]
    feeds = [feed for batch in samples for feed in _feeds(jax.tree.leaves(batch), inputs)]
    with tempfile.TemporaryDirectory() as folder:
        runtime.write(
            runtime.in_own_operators(Graph(tuple(inputs), tuple(ends))),
            path := pathlib.Path(folder, "ranges"),
        )
        run = runtime.load(path)
        seen = list(map(np.concatenate, zip(*map(run, feeds), strict=True)))
    pairs = zip(seen[::2], seen[1::2], strict=True)
    return [np.array([low.min(0), high.max(0)], np.float64) for low, high in pairs]


def _feeds(batch: Sequence[Any], inputs: Sequence[Node]) -> Iterator[list[np.ndarray]]:
    """The batch, cut or repeated along its first axes to suit the file."""

    def fits(x: np.ndarray, like: Node) -> bool:
        pairs = zip(x.shape[1:], like.shape[1:], strict=False)
        return x.ndim == like.ndim and all(n == m or not g.is_static(m) for n, m in pairs)

    xs = list(map(np.asarray, batch))
    if len(xs) != len(inputs) or not all(map(fits, xs, inputs)):
        raise ValueError(
            f"the ranges of integer results are measured on the calibration's batches, of shapes "
            f"{[x.shape for x in xs]}, but the inputs are {[x.shape for x in inputs]}; calibrate "
            "on batches like the inputs, of any size along their first axes"
        )
    pairs = list(zip(xs, inputs, strict=True))
    sizes = [
        like.shape[0] if like.ndim and g.is_static(like.shape[0]) else None for _, like in pairs
    ]
    count = max((math.ceil(len(x) / n) for x, n in zip(xs, sizes, strict=True) if n), default=1)
    for i in range(count):
        yield [
            (x.take(range(i * n, (i + 1) * n), 0, mode="wrap") if n else x).astype(like.dtype)
            for (x, like), n in zip(pairs, sizes, strict=True)
        ]


def run_file(
    runtime: Runtime, path: pathlib.Path, graph: Graph, inputs: Sequence[Any]
) -> list[np.ndarray] | None:
    """With abstract inputs, it is only loaded."""
    try:
        run = runtime.load(path)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in inputs):
            return None
        return run([np.array(x, like.dtype) for x, like in zip(inputs, graph.inputs, strict=True)])
    except Exception as error:  # each engine has exceptions of its own
        message = f"{runtime.name} cannot run the model, so nothing was written: {error}"
        raise ValueError(message) from error


def agreement(found: Sequence[np.ndarray], expected: Sequence[Any], is_exact: bool) -> float | None:
    """The SQNR of the worst output of floats. It raises if that, or any other output, is wrong."""
    decibels = []
    for i, (y, wanted) in enumerate(zip(found, expected, strict=True)):
        wanted, problem = np.asarray(wanted), None
        if y.shape != wanted.shape:
            problem = f"has shape {y.shape}, not {wanted.shape}"
        elif y.dtype == FLOAT:
            decibels.append(_sqnr(y.astype(np.float64), wanted.astype(np.float64)))
            if not decibels[-1] >= (_EXACT_DB if is_exact else _ROUNDED_DB):
                problem = f"agrees with jaxq's to only {decibels[-1]:.1f} dB"
        elif is_exact and (y == wanted).sum() < _EQUAL_SHARE * y.size:
            problem = f"equals jaxq's in only {(y == wanted).mean():.0%} of its entries"
        if problem:
            raise ValueError(
                f"the runtime's output {i} {problem}, so nothing was written. Rounding can part "
                "the two at a near tie, or on inputs unlike real data; try other inputs, or leave "
                "more in floats"
            )
    return min(decibels, default=None)


def _sqnr(y: np.ndarray, wanted: np.ndarray) -> float:
    """Masks, such as -inf among logits, must be equal and are no signal."""
    is_mask = ~(abs(wanted) < 1e9) & ((y == wanted) | np.isnan(wanted))
    noise = np.square(y[~is_mask] - wanted[~is_mask]).sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        return (
            float(10 * np.log10(np.square(wanted[~is_mask]).sum() / noise)) if noise else math.inf
        )
