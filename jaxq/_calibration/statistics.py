"""What a calibration holds."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxq._calibration.ranges import Ranges
from jaxq._numerics.blocks import Shape
from jaxq._trees.paths import listed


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
        ranges: dict[str, Ranges],
        fn: Callable[[Any, Any], Any] | None,
        samples: list[Any],
    ) -> None:
        self._statistics, self._ranges = statistics, ranges
        # For `plan`, which differentiates the model on the first few batches.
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


def ranges_for(calibration: Calibration | None, path: str, shape: Shape) -> Ranges | None:
    if calibration is None or statistics_for(calibration, path, shape) is None:
        return None
    return calibration._ranges[path]


def named_parts(path: str, seen: Any) -> str:
    """For a message: the weight, with the index of each layer or expert where `seen` is false."""
    if np.all(seen) or not np.any(seen):
        return repr(path)
    return (
        f"{path!r} at {listed([str(index.tolist()) for index in np.argwhere(np.equal(seen, 0))])}"
    )


def warn_of_no_data(names: Sequence[str], consequence: str, depth: int) -> None:
    """`depth` counts the calls between the user's code and this one."""
    warnings.warn(
        f"{len(names)} of the weights saw no data in the calibration, in whole or in part, and "
        f"{consequence}: {listed(names)}",
        stacklevel=depth + 2,
    )
