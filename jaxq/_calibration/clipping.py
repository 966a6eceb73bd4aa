"""Searched clipping for static scales, from a histogram of the activations' magnitudes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq.dtypes import _float32 as f32

# A bin is a float32's exponent and top three mantissa bits, from 2**-32 to 2**32.
BINS, _SHIFT, _FIRST = 512, f32.MANTISSA_BITS - 3, (f32.BIAS - 32) * 8
_RUN = 16
_MARGIN = 0.9  # the errors are estimates, so clipping has to win clearly
_EDGES = ((np.arange(BINS + 1, dtype=np.int32) + _FIRST) << _SHIFT).view("f4").astype(np.float64)


def histogram(x: jax.Array) -> jax.Array:
    """[B, BINS], for `x` [B, ...].

    Counting every entry would take longer than the model. The largest of each run counts for
    itself, since clipping turns on the tail, and one other counts for the rest.
    """
    bits = f32.magnitude_bits(x).reshape(len(x), -1)
    runs = jnp.pad(bits, ((0, 0), (0, -bits.shape[1] % _RUN))).reshape(len(x), -1, _RUN)
    largest = runs.max(-1)
    other = jnp.where(runs[..., 0] == largest, runs[..., 1], runs[..., 0])

    @jax.vmap
    def counts(bits: jax.Array) -> jax.Array:
        bins = jnp.clip((bits >> _SHIFT) - _FIRST, 0, BINS - 1)
        return jnp.bincount(bins, length=BINS).astype(jnp.float32)

    return counts(largest) + (_RUN - 1) * counts(other)


def clipped(bounds: np.ndarray, counts: np.ndarray, format: Format) -> np.ndarray:
    """The bounds [..., 2] with the least squared error, given histograms [..., BINS].

    A float's error is relative, so nothing is gained by clipping it.
    """
    element = element_of(format)
    if not element.is_integer:
        return bounds
    flat = zip(bounds.reshape(-1, 2), counts.reshape(-1, BINS), strict=True)
    limits = np.array([_best_limit(*each, format) for each in flat], np.float32)
    limits = limits.reshape(*bounds.shape[:-1], 1)
    return bounds.clip(-limits, limits)


def _best_limit(bounds: np.ndarray, counts: np.ndarray, format: Format) -> float:
    element, (low, high) = element_of(format), bounds.astype(np.float64)
    peak = max(-low, high)
    if not counts.any() or not _EDGES[BINS // 8] < peak < _EDGES[-1]:
        return peak
    values = ((_EDGES[:-1] + _EDGES[1:]) / 2)[counts > 0]
    values[-1] = peak
    limits = np.array([peak, *_EDGES[(peak / 256 < _EDGES) & (peak > _EDGES)]])[:, None]
    if format.asymmetric:
        step = (np.minimum(limits, high) + np.minimum(limits, -low)) / (2**element.bits - 1)
    else:
        step = limits / element.peak
    errors = np.maximum(np.minimum(values**2, step**2 / 12), (values - limits).clip(0) ** 2)
    totals = errors @ counts[counts > 0]
    return limits[totals.argmin(), 0] if totals.min() < _MARGIN * totals[0] else peak
