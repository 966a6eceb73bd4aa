"""The power of a weight and of its error."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import element_of
from jaxq._ops.quantize import dequantize
from jaxq._qarray import structure
from jaxq._qarray.leaves import PER_ENTRY
from jaxq._qarray.qarray import (
    QArray,
    layout_of,
    leaves_of,
    relayout,
    rotated_axis_of,
    with_leaves,
)

_SAMPLED_SHARE, _FEWEST_SAMPLED, _ENOUGH_RUNS = 1 / 64, 1 << 15, 512


def estimate_powers(q: QArray, original: Any) -> np.ndarray:
    """From a random sample of rows, as measuring them all takes longer than quantizing them."""
    steps = [
        math.lcm(
            structure.alignment(q, axis), q.format.rotation if axis == rotated_axis_of(q) else 1
        )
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
