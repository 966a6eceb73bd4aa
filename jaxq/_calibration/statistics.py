"""What a calibration holds: each weight's input statistics, and its ranges for static scales."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.matrices import Matrices
from jaxq._formats.format import Format, element_of
from jaxq._interpreter.sites import Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, index_label
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import is_qarray, layout_of, leaves_of
from jaxq._trees.paths import Leaf, listed
from jaxq.dtypes import _float32 as f32

# A histogram's bin is a float32's exponent and top three mantissa bits, from 2**-32 to 2**32.
BINS, _SHIFT, _FIRST = 512, f32.MANTISSA_BITS - 3, (f32.BIAS - 32) * 8
_EDGES = ((np.arange(BINS + 1, dtype=np.int32) + _FIRST) << _SHIFT).view("f4").astype(np.float64)
_RUN = 16  # of entries, of which a histogram samples two
_CLIPPING_MARGIN = 0.9  # the errors are estimates, so clipping has to win clearly


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """What reached one weight. Each array starts with the weight's `stack` axes.

    Attributes:
        shape: The weight's shape.
        axes: Its contracted axes, whose K entries are counted in row-major order.
        stack: Its axes that tell separate matrices apart, as scanned layers or experts do.
        count: The rows of activations that were seen. A row of zeros is no data.
        minimum: The least value of each input, [K].
        maximum: The greatest value of each input, [K].
        second_moments: The mean product of each pair of inputs, [K, K]: GPTQ's Hessian. It is
            None under `hessians=False`. Weights that share an input share this array.
        mean_square: Its diagonal, [K], which is always recorded.
        groups: For a grouped convolution, the axis of its outputs and how many groups that has.
            Each array then has an axis for them, after those of `stack`.
    """

    shape: Shape
    axes: Shape
    stack: Shape
    count: jax.Array
    minimum: jax.Array
    maximum: jax.Array
    second_moments: Any
    mean_square: Any = None
    groups: tuple[int, int] | None = None


class Calibration(Mapping[str, Statistics]):
    """The result of `calibrate`: a mapping from each weight's path to what reached it."""

    def __init__(
        self,
        statistics: dict[str, Statistics],
        ranges: dict[str, "Ranges"],
        fn: Callable[[Any, Any], Any] | None,
        samples: list[Any],
    ) -> None:
        self._statistics, self._ranges = statistics, ranges
        # For `plan`, which differentiates the model, and `export_model`, which measures ranges.
        self._fn, self._samples = fn, samples

    def __getitem__(self, path: str) -> Statistics:
        return self._statistics[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._statistics)

    def __len__(self) -> int:
        return len(self._statistics)

    def __repr__(self) -> str:
        return f"<Calibration of {len(self)} weights>"


def check_calibration(calibration: Any) -> None:
    if calibration is not None and not isinstance(calibration, Calibration):
        raise TypeError(
            f"calibration must come from jaxq.calibrate, got {type(calibration).__name__}"
        )


def statistics_for(calibration: Calibration, path: str, shape: Shape) -> Statistics | None:
    statistics = calibration.get(path)
    if statistics is not None and statistics.shape != tuple(shape):
        raise ValueError(
            f"{path!r} has shape {tuple(shape)}, but {statistics.shape} in the calibration; "
            "calibrate the model that you are quantizing"
        )
    return statistics


def ranges_for(calibration: Calibration | None, path: str, shape: Shape) -> "Ranges | None":
    if calibration is None or statistics_for(calibration, path, shape) is None:
        return None
    return calibration._ranges[path]


def matrices_of(seen: Statistics) -> Matrices:
    return Matrices(seen.shape, seen.axes, seen.stack, seen.groups)


def named_parts(path: str, seen: Any) -> str:
    """For a message: the weight, with the index of each layer or expert where `seen` is false."""
    if np.all(seen) or not np.any(seen):
        return repr(path)
    indices = [str(index.tolist()) for index in np.argwhere(np.equal(seen, 0))]
    return f"{path!r} at {listed(indices)}"


def warn_of_no_data(names: Sequence[str], consequence: str, depth: int) -> None:
    """`depth` counts the calls between the user's code and this one."""
    warnings.warn(
        f"{len(names)} of the weights saw no data in the calibration, in whole or in part, and "
        f"{consequence}: {listed(names)}",
        stacklevel=depth + 2,
    )


class InputTransform(NamedTuple):
    """What a QArray does to its inputs before their range is measured, as files store it."""

    rotation: int = 0
    smoothed: bool = False
    rotated_axis: int | None = None  # older files do not say


@dataclasses.dataclass(frozen=True, eq=False)
class Ranges:
    """The range of a weight's inputs, for each product that uses it and each of its parts.

    A part, such as a layer or an expert, has inputs of its own.

    Attributes:
        shape: The weight's shape.
        axes: The axes that number the parts.
        bounds: [uses, parts, 2]: the least and the greatest input, or zeros where there was none.
        histogram: [uses, parts, BINS], of the inputs' magnitudes.
        transform: What the weight did to them first.
        input_scale: Its factors, if it is smoothed.
    """

    shape: Shape
    axes: Shape
    bounds: np.ndarray
    histogram: np.ndarray
    transform: InputTransform
    input_scale: np.ndarray | None = None

    @classmethod
    def empty(cls, weight: Any, found: Findings) -> "Ranges":
        shape, apart = tuple(weight.shape), {a for use in found.products for a in use.apart}
        axes = tuple(a for a in sorted(apart) if shape[a] > 1)
        uses, parts = len(set(found.dot_numbers().values())), math.prod(shape[a] for a in axes)
        bounds, histogram = (np.zeros((uses, parts, n), np.float32) for n in (2, BINS))
        return cls(shape, axes, bounds, histogram, *_transform_of(weight))

    @property
    def label(self) -> np.ndarray:
        """The part that each entry of the weight is in."""
        return index_label(self.shape, self.axes)

    @property
    def seen(self) -> np.ndarray:
        """[uses, parts]: whether there was any data."""
        return np.asarray(self.bounds.any(-1))

    def at(self, use: int | None) -> np.ndarray:
        """[parts, 2]. A use or a part that is unknown or unseen gets the widest range."""
        widest = np.stack([self.bounds[..., 0].min(0), self.bounds[..., 1].max(0)], -1)
        widest[~self.seen.any(0)] = widest[:, 0].min(), widest[:, 1].max()
        if use is None:
            return widest
        return np.where(self.seen[use, :, None], self.bounds[use], widest)

    def clipped(self, format: Format) -> "Ranges":
        """With the bounds that give the least squared error in this format."""
        if not element_of(format).is_integer:  # a float's error is relative, so nothing is gained
            return self
        if format not in self._clipped:
            each = zip(self.bounds.reshape(-1, 2), self.histogram.reshape(-1, BINS), strict=True)
            limits = np.array([_best_limit(*pair, format) for pair in each], np.float32)
            limits = limits.reshape(*self.seen.shape, 1)
            bounds = self.bounds.clip(-limits, limits)
            self._clipped[format] = dataclasses.replace(self, bounds=bounds)
        return self._clipped[format]

    @functools.cached_property
    def _clipped(self) -> "dict[Format, Ranges]":
        """Compiled functions are cached by the identity of their ranges."""
        return {}


def histogram(x: jax.Array) -> jax.Array:
    """[B, BINS]: estimated counts of the magnitudes in `x` [B, ...].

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
    return limits[totals.argmin(), 0] if totals.min() < _CLIPPING_MARGIN * totals[0] else peak


def _transform_of(weight: Any) -> tuple[InputTransform, np.ndarray | None]:
    """With the smoothing factors, if there are any and their values are known."""
    if not is_qarray(weight):
        return InputTransform(), None
    layout, stored = layout_of(weight), leaves_of(weight).input_scale
    transform = InputTransform(weight.format.rotation, layout.smoothed, layout.rotated_axis)
    if stored is None or isinstance(stored, jax.core.Tracer | jax.ShapeDtypeStruct):
        return transform, None
    with jax.ensure_compile_time_eval():
        return transform, np.asarray(weight.input_scale, np.float32)


def check_transform(leaf: Leaf, ranges: Ranges | None) -> None:
    """Refuses ranges that were measured behind another transform than the leaf has."""
    if ranges is None:
        return
    (own, factors), seen = _transform_of(leaf.value), ranges.transform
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


def merge_bounds(bounds: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Merges the ranges along these axes of an array [..., 2], and keeps the axes."""
    low, high = bounds[..., 0].min(axes, keepdims=True), bounds[..., 1].max(axes, keepdims=True)
    return jnp.stack([low, high], -1)
