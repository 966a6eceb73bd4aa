"""The range of the activations at each use of a weight, for static scales."""

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Use
from jaxq._interpreter.weight import Weight, index_label
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import is_qarray, layout_of, leaves_of
from jaxq._trees.paths import Leaf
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


class Transform(NamedTuple):
    """What a QArray does to its inputs, which are measured after that."""

    rotation: int = 0
    smoothed: bool = False
    rotated_axis: int | None = None  # older files do not say


def transform_of(x: Any) -> Transform:
    if not is_qarray(x):
        return Transform()
    return Transform(x.format.rotation, layout_of(x).smoothed, layout_of(x).rotated_axis)


def _factors(x: Any) -> np.ndarray | None:
    """Those of a smoothed QArray, if their values are known."""
    if not is_qarray(x) or not layout_of(x).smoothed:
        return None
    if isinstance(leaves_of(x).input_scale, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(x.input_scale, np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Ranges:
    """A parameter is cut into parts, such as layers or experts, that have inputs of their own.

    Attributes:
        shape: The parameter's shape.
        axes: The axes that number the parts.
        bounds: [uses, parts, 2]: the least and the greatest input, or zeros where there was none.
        histogram: [uses, parts, BINS], of the inputs' magnitudes.
        transform: The parameter's.
        input_scale: Its factors, if it is smoothed.
    """

    shape: Shape
    axes: Shape
    bounds: np.ndarray
    histogram: np.ndarray
    transform: Transform
    input_scale: np.ndarray | None = None

    @classmethod
    def empty(cls, weight: Any, uses: Sequence[Use], count: int) -> "Ranges":
        shape = tuple(weight.shape)
        axes = tuple(a for a, n in enumerate(shape) if n > 1 and any(a in u.apart for u in uses))
        parts = math.prod(shape[a] for a in axes)
        bounds, histogram = (np.zeros((count, parts, n), np.float32) for n in (2, BINS))
        factors = _factors(weight)
        return cls(shape, axes, bounds, histogram, transform_of(weight), factors)

    def clipped(self, format: Format) -> "Ranges":
        """The same object at each call, since compiled functions are cached by it."""
        known = _CLIPPED.setdefault(self, {})
        if format not in known:
            bounds = clipped(self.bounds, self.histogram, format)
            known[format] = dataclasses.replace(self, bounds=bounds)
        return known[format]

    @property
    def label(self) -> np.ndarray:
        return index_label(self.shape, self.axes)

    @property
    def seen(self) -> np.ndarray:
        """[uses, parts]"""
        return np.asarray(self.bounds.any(-1))

    def at(self, use: int | None) -> np.ndarray:
        """[parts, 2]. What is unknown or saw nothing takes the widest of any use, or any part."""
        widest = np.stack([self.bounds[..., 0].min(0), self.bounds[..., 1].max(0)], -1)
        widest[~self.seen.any(0)] = widest[:, 0].min(), widest[:, 1].max()
        return (
            widest if use is None else np.where(self.seen[use, :, None], self.bounds[use], widest)
        )


_CLIPPED = weakref.WeakKeyDictionary[Ranges, dict[Format, Ranges]]()


def check_transform(leaf: Leaf, ranges: Ranges | None) -> None:
    if ranges is None:
        return
    own, seen, factors = transform_of(leaf.value), ranges.transform, _factors(leaf.value)
    is_rotated = own.rotation != seen.rotation or seen.rotated_axis not in (None, own.rotated_axis)
    is_smoothed = own.smoothed != seen.smoothed or (
        factors is not None
        and ranges.input_scale is not None
        and (factors != ranges.input_scale).any()
    )
    if is_rotated or is_smoothed:
        raise ValueError(
            f"the activations of {leaf.path!r} are {'rotated' if is_rotated else 'smoothed'} "
            "otherwise than in the calibration, so its ranges do not apply; for static scales, "
            "calibrate the quantized tree"
        )


def joins_inputs(site: Site, w: Weight, ranges: Mapping[int, Ranges]) -> bool:
    """Whether several parts lie along the contracted axes, each with its own slice of the input."""
    varies = any(w.labels[name].shape[a] != 1 for name in ("leaf", "part") for a in site.contracted)
    origins = (origin for origin in w.origins if origin.leaf in ranges)
    return varies and not any(
        {*ranges[o.leaf].axes} & {*o.sources(site.contracted)} for o in origins
    )


def widen(bounds: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Merges the ranges along these axes of an array [..., 2], and keeps the axes."""
    low, high = bounds[..., 0].min(axes, keepdims=True), bounds[..., 1].max(axes, keepdims=True)
    return jnp.stack([low, high], -1)
