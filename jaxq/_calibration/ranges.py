"""The range of the activations at each use of a weight, for static scales."""

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration import clipping
from jaxq._formats.format import Format
from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Use
from jaxq._interpreter.weight import Weight, index_label
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import is_qarray, layout_of, leaves_of
from jaxq._trees.paths import Leaf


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
        bounds, histogram = (np.zeros((count, parts, n), np.float32) for n in (2, clipping.BINS))
        factors = _factors(weight)
        return cls(shape, axes, bounds, histogram, transform_of(weight), factors)

    def clipped(self, format: Format) -> "Ranges":
        """The same object at each call, since compiled functions are cached by it."""
        known = _CLIPPED.setdefault(self, {})
        if format not in known:
            bounds = clipping.clipped(self.bounds, self.histogram, format)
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
