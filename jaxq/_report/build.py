"""`report`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import element_of
from jaxq._interpreter.survey import survey_tree
from jaxq._ops.quantize import dequantize
from jaxq._qarray import structure
from jaxq._qarray.leaves import PER_ENTRY
from jaxq._qarray.qarray import QArray, layout_of, leaves_of, relayout, with_leaves
from jaxq._qarray.transforms import runs_in
from jaxq._report.report import Report, Row
from jaxq._trees.conventions import classify
from jaxq._trees.paths import Leaf, flatten

_SAMPLED_SHARE, _FEWEST_SAMPLED, _ENOUGH_RUNS = 1 / 64, 1 << 15, 512


def estimate_powers(q: QArray, original: Any) -> np.ndarray:
    """From a random sample of rows, as measuring them all takes longer than quantizing them."""
    steps = [
        math.lcm(structure.alignment(q, axis), runs_in(layout_of(q)).get(axis - q.ndim, 1))
        for axis in range(q.ndim)
    ]
    runs = [length // step for length, step in zip(q.shape, steps, strict=True)]
    axis = max(range(q.ndim), key=lambda a: min(runs[a], _ENOUGH_RUNS), default=0)
    share = max(_SAMPLED_SHARE, _FEWEST_SAMPLED / max(q.size, 1))
    if share >= 1 or runs[axis] < 2 or leaves_of(q).order is not None:
        return measure_powers(q, original)
    step, count = steps[axis], math.ceil(runs[axis] * share)
    chosen = np.sort(np.random.default_rng(0).choice(runs[axis], count, replace=False))

    def sample(x: Any, per_run: int) -> np.ndarray:  # in NumPy, so as to compile nothing more
        indices = (chosen[:, None] * per_run + np.arange(per_run)).ravel()
        return np.asarray(x) if x.shape[axis] == 1 else np.asarray(x).take(indices, axis)

    is_packed = axis == structure.packed_axis(q)
    stored, per_run = leaves_of(q), step // q.block_shape[axis]
    data = sample(stored.data, step * element_of(q.format).bits // 8 if is_packed else step)
    side = {k: sample(x, step if k in PER_ENTRY else per_run) for k, x in stored.side.items()}
    part = with_leaves(q, data=data, **side)
    part = relayout(part, spare_bits=0 if is_packed else layout_of(q).spare_bits)
    return measure_powers(part, sample(original, step)) * q.size / part.size


def measure_powers(q: QArray, original: Any) -> np.ndarray:
    """The sums of squares of the signal and of the error."""
    peak, *powers = np.array(_relative_powers(q, original), np.float64)
    return np.array(powers) * peak**2


@jax.jit
def _relative_powers(q: QArray, original: Any) -> tuple[jax.Array, ...]:
    """In units of the largest magnitude, so that the squares neither overflow nor vanish."""
    x = dequantize(original).astype(jnp.float32)
    peak = jnp.clip(jnp.abs(x).max(initial=0), 2.0**-100, 2.0**100)
    error = x - dequantize(q).astype(jnp.float32)
    return peak, jnp.sum((x / peak) ** 2), jnp.sum((error / peak) ** 2)


def decibels(powers: np.ndarray) -> float:
    signal, error = powers
    with np.errstate(divide="ignore"):
        return math.inf if error == 0 else float(10 * np.log10(signal / error))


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
    originals = {leaf.keys: leaf.value for leaf in _stored(flatten(reference)[0]).values()}
    powers = {
        leaf.keys: measure_powers(leaf.value, _original(leaf, originals.get(leaf.keys)))
        for leaf in _stored(flatten(qtree)[0]).values()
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
    leaves = list(_stored(flatten(qtree)[0]).values())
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
    leaves, structure = flatten(qtree)
    findings = survey_tree(trace, leaves, structure)
    rows = [
        dataclasses.replace(
            row,
            consumed_by=tuple(sorted(findings[i].consumed_by)),
            fallbacks=tuple(sorted(findings[i].fallbacks)),
        )
        for row, i in zip(result.rows, _stored(leaves), strict=True)
    ]
    return dataclasses.replace(result, rows=tuple(rows), traced=True)


def _stored(leaves: Sequence[Leaf]) -> dict[int, Leaf]:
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
