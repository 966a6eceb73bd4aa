"""How an export is to quantize the activations that meet each weight."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxq._calibration.ranges import check_transform
from jaxq._calibration.statistics import Calibration, check_calibration, ranges_for
from jaxq._formats.format import Format
from jaxq._trees.conventions import Role
from jaxq._trees.paths import Leaf
from jaxq._trees.rules import Rule, Rules, assign_rules, format_of


class Inputs(NamedTuple):
    """`bounds` are the range that a static scale covers."""

    format: Format
    bounds: np.ndarray | None


def inputs_by_weight(
    weights: Mapping[str, Leaf], rules: Rules | None, calibration: Calibration | None
) -> dict[str, Inputs]:
    """As `with_qarrays` reads the same arguments. Each leaf is a QArray at the user's own path."""
    check_calibration(calibration)
    if rules is None:
        if calibration is not None:
            raise ValueError("a calibration only sets activations' scales; pass activations too")
        return {}
    leaves, found = list(weights.values()), {}
    assigned = assign_rules(rules, leaves, [Role.WEIGHT] * len(leaves))
    for name, leaf, rule in zip(weights, leaves, assigned, strict=True):
        if rule is None or (format := format_of(rule)) is None:
            continue
        scalings = (None,) if calibration is None else (None, "mse", "range")
        if (rule.axis, rule.rounding) != (None, "nearest_even") or rule.scaling not in scalings:
            raise ValueError(
                f"rule {rule.pattern!r}: an engine rounds activations in its own way; leave out "
                "axis, scaling and rounding"
            )
        bounds = None if calibration is None else _bounds(calibration, leaf, rule)
        found[name] = Inputs(format, bounds)
    return found


def _bounds(calibration: Calibration, leaf: Leaf, rule: Rule) -> np.ndarray:
    """The widest of all uses, and of all experts in a stack, as engines keep only one."""
    ranges = ranges_for(calibration, leaf.path, leaf.value.shape)
    if ranges is None or not ranges.seen.any():
        raise ValueError(
            f"{leaf.path!r} saw no data in the calibration, so its activations have no static "
            "scale; calibrate the tree that you export, under these names, on batches that reach it"
        )
    check_transform(leaf, ranges)
    ranges = ranges if rule.scaling == "range" else ranges.clipped(Format.parse(rule.format or ""))
    return np.array([ranges.bounds[..., 0].min(), ranges.bounds[..., 1].max()], np.float32)
