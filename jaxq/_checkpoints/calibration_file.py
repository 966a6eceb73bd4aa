"""`save_calibration` and `load_calibration`."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxq._calibration.calibrate import kept_batches
from jaxq._calibration.statistics import (
    BINS,
    Calibration,
    InputTransform,
    Ranges,
    Statistics,
    ranges_for,
)
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.load import load
from jaxq._checkpoints.save import save

_KEY, _VERSION = "jaxq.calibration", 1


def save_calibration(
    path: str | os.PathLike[str], calibration: Calibration, *, force: bool = False
) -> None:
    """Writes what `calibrate` recorded, as `save` writes a tree. No batch is in it."""
    if not isinstance(calibration, Calibration):
        raise TypeError(
            f"calibration must come from jaxq.calibrate, got {type(calibration).__name__}"
        )
    # Weights that read one input share a Hessian, which is stored once.
    shared = {id(s.second_moments): s.second_moments for s in calibration.values()}
    places, weights = {key: place for place, key in enumerate(shared)}, []
    for name, stats in calibration.items():
        ranges = ranges_for(calibration, name, stats.shape)
        assert ranges is not None
        weights.append(
            {
                "path": name,
                "statistics": vars(stats) | {"second_moments": places[id(stats.second_moments)]},
                "ranges": dataclasses.asdict(ranges) | {"transform": tuple(ranges.transform)},
            }
        )
    save(path, {_KEY: _VERSION, "weights": weights, "hessians": list(shared.values())}, force=force)


def load_calibration(
    path: str | os.PathLike[str],
    fn: Callable[[Any, Any], Any] | None = None,
    batches: Iterable[Any] = (),
) -> Calibration:
    """Reads what `save_calibration` wrote.

    Args:
        path: The file or folder.
        fn: As in `calibrate`. `plan` needs it, to differentiate the model.
        batches: To go with `fn`, and for `export_model`. The first 64 MB are kept.
    """
    samples = kept_batches(batches)
    if (fn is None) != (not samples):
        raise ValueError("fn and batches go together; pass both for plan, or neither")
    tree = open_named(os.fspath(path), headers_only=True).tree
    version = tree.get(_KEY) if isinstance(tree, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{os.fspath(path)!r} is not a calibration; open it with jaxq.load")
    if version != _VERSION:
        raise ValueError(
            f"{os.fspath(path)!r} is a calibration of version {version}, and this jaxq reads "
            f"version {_VERSION}; upgrade jaxq to open a newer file"
        )
    tree = load(path)
    try:
        found = {each["path"]: _read_weight(each, tree["hessians"]) for each in tree["weights"]}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)!r} is a damaged calibration: {error!r:.300}") from None
    statistics = {name: stats for name, (stats, _) in found.items()}
    return Calibration(statistics, {name: x for name, (_, x) in found.items()}, fn, samples)


def _read_weight(stored: dict[str, Any], hessians: list[Any]) -> tuple[Statistics, Ranges]:
    own, fields = stored["statistics"], stored["ranges"]
    stats = Statistics(**own | {"second_moments": hessians[own["second_moments"]]})
    arrays = {
        name: np.asarray(fields[name])
        for name in ("bounds", "histogram", "input_scale")
        if fields.get(name) is not None
    }
    ranges = Ranges(**fields | arrays | {"transform": InputTransform(*fields["transform"])})
    stack = (*(stats.shape[a] for a in stats.stack), *(stats.groups or ())[1:])
    inputs, parts = (np.prod([stats.shape[a] for a in axes]) for axes in (stats.axes, ranges.axes))
    wanted = [
        (stats.count, stack),
        *((x, (*stack, inputs)) for x in (stats.minimum, stats.maximum, stats.mean_square)),
        (stats.second_moments, (*stack, inputs, inputs)),
        (ranges.bounds, (len(ranges.bounds), parts, 2)),
        (ranges.histogram, (len(ranges.bounds), parts, BINS)),
    ]
    if any(x is not None and x.shape != shape for x, shape in wanted):
        raise ValueError(f"the arrays of {stored['path']} do not fit its shape")
    return stats, ranges
