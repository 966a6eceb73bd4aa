"""The range of the activations at each use of a weight, for static scales."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Use
from jaxq._interpreter.weight import Weight, index_label
from jaxq._numerics.blocks import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Ranges:
    """A parameter is cut into parts, such as layers or experts, that have inputs of their own.

    Attributes:
        shape: The parameter's shape.
        axes: The axes that number the parts.
        bounds: [uses, parts, 2]: the least and the greatest input, or zeros where there was none.
        rotation: That of the weight, if it was a QArray. The inputs were measured after it.
    """

    shape: Shape
    axes: Shape
    bounds: np.ndarray
    rotation: int = 0

    @classmethod
    def empty(cls, shape: Shape, uses: Sequence[Use], count: int) -> "Ranges":
        axes = tuple(a for a, n in enumerate(shape) if n > 1 and any(a in u.apart for u in uses))
        parts = math.prod(shape[a] for a in axes)
        return cls(shape, axes, np.zeros((count, parts, 2), np.float32))

    @property
    def label(self) -> np.ndarray:
        return index_label(self.shape, self.axes)

    @property
    def seen(self) -> np.ndarray:
        """[uses, parts]"""
        return np.asarray(self.bounds.any(-1))

    def at(self, use: int | None) -> np.ndarray:
        """[parts, 2]. Where the use is unknown or saw nothing, the widest range of any use."""
        widest = np.stack([self.bounds[..., 0].min(0), self.bounds[..., 1].max(0)], -1)
        return (
            widest if use is None else np.where(self.seen[use, :, None], self.bounds[use], widest)
        )


def check_rotation(path: str, ranges: Ranges | None, rotation: int) -> None:
    if ranges is not None and ranges.rotation != rotation:
        raise ValueError(
            f"the activations of {path!r} are rotated otherwise than in the calibration, so its "
            "ranges do not apply; for static scales, calibrate the quantized tree"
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
