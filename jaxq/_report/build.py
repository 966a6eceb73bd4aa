"""`report`, and measuring a weight's signal-to-quantization-noise ratio (SQNR)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._interpreter.survey import survey_tree
from jaxq._ops.quantize import dequantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, layout_of
from jaxq._qarray.transforms import runs_in
from jaxq._report.report import Report, Row
from jaxq._trees.conventions import classify
from jaxq._trees.paths import Leaf, flatten

_SAMPLED_SHARE = 1 / 64
_MIN_SAMPLED_VALUES = 1 << 15
_ENOUGH_SLICES = 512  # the first axis with this many is the one that is sampled


def report(
    qtree: Any, reference: Any = None, *, trace: Callable[[Any], Any] | None = None
) -> Report:
    """Lists each tensor's format, true size and error, and why the others were left alone.

    Args:
        qtree: A pytree that holds QArrays, or one QArray.
        reference: The float tree that it was made from. Without it there is no SQNR.
        trace: A function of the tree that runs the model, as in `quantize_tree`. It is traced,
            never run, to see where `with_qarrays` keeps each weight quantized and where it cannot.

    >>> import jax.numpy as jnp, jaxq
    >>> params = {"kernel": jnp.linspace(-1, 1, 512).reshape(64, 8), "bias": jnp.zeros(8)}
    >>> qparams = jaxq.quantize_tree(params, "mxfp4")
    >>> summary = jaxq.report(qparams, params)
    >>> [(row.path, row.format, row.bits_per_weight, row.note) for row in summary.rows]
    [('bias', 'float32', 32.0, 'left alone: a bias'), ('kernel', 'mxfp4', 4.25, '')]
    >>> _, kernel = jaxq.report(qparams, trace=lambda p: jnp.ones(64) @ jnp.tanh(p["kernel"])).rows
    >>> kernel.consumed_by, kernel.fallbacks
    ((), ('tanh',))
    """
    if trace is not None and not callable(trace):
        raise TypeError(
            "trace must be a function of the tree, such as lambda p: model.apply(p, x); "
            f"got {type(trace).__name__}"
        )
    result = summarize(qtree, {}, None, {}) if reference is None else _compare(qtree, reference)
    return result if trace is None else _with_usage(result, qtree, trace)


def _compare(qtree: Any, reference: Any) -> Report:
    originals = {leaf.keys: leaf.value for leaf in _arrays(flatten(reference)[0]).values()}
    powers = {
        leaf.keys: measure_powers(leaf.value, _original(leaf, originals.get(leaf.keys)))
        for leaf in _arrays(flatten(qtree)[0]).values()
        if isinstance(leaf.value, QArray)
    }
    return summarize(qtree, powers, sum(map(_nbytes, originals.values())), {})


def summarize(
    qtree: Any,
    powers: Mapping[tuple[str, ...], np.ndarray],
    reference_nbytes: int | None,
    notes: Mapping[tuple[str, ...], str],
) -> Report:
    """A report that reads no weights. `powers` and `notes` are by a leaf's keys."""
    leaves = list(_arrays(flatten(qtree)[0]).values())
    rows = []
    for leaf, kind in zip(leaves, classify(leaves), strict=True):
        x = leaf.value
        if not isinstance(x, QArray):
            note = notes.get(leaf.keys, f"left alone: {kind.role.value}")
            rows.append(Row(leaf.path, x.shape, str(x.dtype), _nbytes(x), False, None, note))
            continue
        sqnr_db = decibels(powers[leaf.keys]) if leaf.keys in powers else None
        note = f"axis guessed: block {x.block_shape}" if layout_of(x).axis_guessed else ""
        rows.append(Row(leaf.path, x.shape, str(x.format), x.nbytes, True, sqnr_db, note))
    total = decibels(np.sum(list(powers.values()), axis=0)) if powers else None
    return Report(tuple(rows), total, reference_nbytes)


def _with_usage(result: Report, qtree: Any, trace: Callable[[Any], Any]) -> Report:
    leaves, tree_structure = flatten(qtree)
    findings = survey_tree(trace, leaves, tree_structure)
    rows = [
        dataclasses.replace(
            row,
            consumed_by=tuple(sorted(findings[i].consumed_by)),
            fallbacks=tuple(sorted(findings[i].fallbacks)),
        )
        for row, i in zip(result.rows, _arrays(leaves), strict=True)
    ]
    return dataclasses.replace(result, rows=tuple(rows), traced=True)


def _arrays(leaves: Sequence[Leaf]) -> dict[int, Leaf]:
    """The arrays by index. An NNX variable at several paths counts once."""
    return {i: leaf for i, leaf in enumerate(leaves) if leaf.is_array and leaf.shares is None}


def _nbytes(x: Any) -> int:
    return x.nbytes if isinstance(x, QArray) else math.prod(x.shape) * x.dtype.itemsize


def _original(leaf: Leaf, original: Any) -> Any:
    if original is None or tuple(original.shape) != leaf.value.shape:
        found = "nothing" if original is None else f"shape {tuple(original.shape)}"
        raise ValueError(
            f"{leaf.path!r} has shape {leaf.value.shape}, but the reference has {found} there; "
            "pass the tree that was quantized"
        )
    return original


def measure_powers(q: QArray, original: Any) -> np.ndarray:
    """The sums of squares of the signal and of the error."""
    return _absolute(*_relative_powers(q, original))


def estimate_powers(q: QArray, original: Any) -> np.ndarray:
    """From a random sample of slices, as measuring them all takes longer than quantizing them."""
    runs = runs_in(layout_of(q))
    sizes = [math.lcm(structure.alignment(q, a), runs.get(a - q.ndim, 1)) for a in range(q.ndim)]
    counts = [length // size for length, size in zip(q.shape, sizes, strict=True)]
    axis = max(range(q.ndim), key=lambda a: min(counts[a], _ENOUGH_SLICES), default=0)
    share = max(_SAMPLED_SHARE, _MIN_SAMPLED_VALUES / max(q.size, 1))
    if share >= 1 or counts[axis] < 2 or axis in structure.order_axes(q):
        return measure_powers(q, original)
    size, count = sizes[axis], math.ceil(counts[axis] * share)
    starts = size * np.sort(np.random.default_rng(0).choice(counts[axis], count, replace=False))
    # In NumPy, since XLA would widen all of a bfloat16 array in order to slice it.
    slices = np.asarray(original).take(starts[:, None] + np.arange(size), axis)
    return _absolute(*_powers_of_slices(q, slices, starts, axis)) * q.size / slices.size


def decibels(powers: np.ndarray) -> float:
    signal, error = powers
    with np.errstate(divide="ignore"):
        return math.inf if error == 0 else float(10 * np.log10(signal / error))


@jax.jit
def _relative_powers(q: QArray, original: Any) -> tuple[jax.Array, ...]:
    """In units of the largest magnitude, so that the squares neither overflow nor vanish."""
    x = dequantize(original).astype(jnp.float32)
    peak = jnp.clip(jnp.abs(x).max(initial=0), 2.0**-100, 2.0**100)
    error = x - dequantize(q).astype(jnp.float32)
    return peak, jnp.sum((x / peak) ** 2), jnp.sum((error / peak) ** 2)


@functools.partial(jax.jit, static_argnums=3)
def _powers_of_slices(q: QArray, slices: Any, starts: Any, axis: int) -> tuple[jax.Array, ...]:
    def of_one(x: jax.Array, start: jax.Array) -> tuple[jax.Array, ...]:
        return _relative_powers(structure.slice_axis(q, axis, start, x.shape[axis]), x)

    return jax.vmap(of_one, (axis, 0))(slices, starts)


def _absolute(peak: jax.Array, *powers: jax.Array) -> np.ndarray:
    return (np.array(powers, np.float64) * np.array(peak, np.float64) ** 2).reshape(2, -1).sum(1)
