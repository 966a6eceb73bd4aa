"""`quantize_tree`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxq._formats.format import Format
from jaxq._numerics.blocks import normalize_axes
from jaxq._ops.gptq import gptq
from jaxq._ops.quantize import float_array, quantize
from jaxq._qarray.qarray import QArray, relayout
from jaxq._transforms.conventions import Role, Use, uses_by_convention
from jaxq._transforms.paths import Leaf, flatten
from jaxq._transforms.rules import Rule, Rules, assign_rules, format_of
from jaxq._transforms.statistics import (
    Calibration,
    Statistics,
    check_calibration,
    statistics_for,
    warn_of_no_data,
)
from jaxq._transforms.tracing import uses_by_trace


def quantize_tree(
    tree: Any,
    rules: Rules,
    *,
    trace: Callable[[Any], Any] | None = None,
    key: jax.Array | None = None,
    method: Literal["round", "gptq"] = "round",
    calibration: Calibration | None = None,
) -> Any:
    """Quantizes the weights in Linen variables, NNX state, a module or any other pytree.

    The result has the same containers and boxes, with QArrays in place of some leaves.

    Args:
        tree: The parameters. They are not changed.
        rules: One format, or a sequence of `Rule`s of which the first match wins. A bare format,
            alone or last in the sequence, takes matmul and convolution weights but no bias, norm
            or embedding.
        trace: A function of the tree that runs the model. It is traced, never run, to see which
            axes each weight contracts. Without it they follow from names, ranks and biases.
        key: A PRNG key, for rules with stochastic rounding.
        method: "round" rounds each weight on its own. "gptq" makes the errors cancel on the data
            that `calibration` saw, and searches for scales unless a rule names its `scaling`. It
            warns about any weight that saw no data, and rounds that.
        calibration: From `calibrate`, for GPTQ. It settles the contracted axes too.

    Raises:
        ValueError: A rule matches nothing, or cannot be applied to a leaf.

    >>> import jax.numpy as jnp, jaxq
    >>> params = {"dense": {"kernel": jnp.ones((64, 8)), "bias": jnp.zeros(8)}}
    >>> jaxq.quantize_tree(params, "int4-g32")["dense"]["kernel"]
    QArray(float32[64, 8] as int4-g32, block=(32, 1))
    """
    check_calibration(calibration)
    if method not in ("round", "gptq"):
        raise ValueError(f"unknown method {method!r}; choose from round, gptq")
    if (method == "gptq") != (calibration is not None):
        raise ValueError(
            "method='gptq' and a calibration go together; pass both, with "
            "calibration=jaxq.calibrate(fn, tree, batches), or neither"
        )
    leaves, structure = flatten(tree)
    steps = plan_steps(leaves, structure, rules, trace)
    if calibration is not None:
        steps = _with_statistics(steps, calibration)
    return structure.unflatten(step.apply(step_key) for step, step_key in keyed(steps, key))


@dataclasses.dataclass(frozen=True)
class Step:
    """What is to become of one leaf."""

    leaf: Leaf
    use: Use
    rule: Rule | None
    statistics: Statistics | None = None  # for GPTQ

    @property
    def format(self) -> Format | None:
        return format_of(self.rule)

    @property
    def quantizes(self) -> bool:
        return self.format is not None and not isinstance(self.leaf.value, QArray)

    def apply(self, key: jax.Array | None = None) -> Any:
        rule, format, x = self.rule, self.format, self.leaf.value
        if rule is None or format is None:
            return x
        if isinstance(x, QArray):
            if x.format == format:
                return x
            raise ValueError(
                f"{self.leaf.path!r} is already {x.format}, and a second rounding to {format} "
                "would add error; start from the floats, or exclude it with a rule of format None"
            )
        try:
            q = self._quantize(rule, format, key)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.leaf.path!r}, under rule {rule.pattern!r}: {error}") from None
        return relayout(q, axis_guessed=self.use.guessed and rule.axis is None)

    def _quantize(self, rule: Rule, format: Format, key: jax.Array | None) -> QArray:
        x, seen = self.leaf.value, self.statistics
        axis = self.use.axes if rule.axis is None else rule.axis
        if seen is None:
            key = key if rule.rounding == "stochastic" else None
            return quantize(
                x, format, axis=axis, scaling=rule.scaling, rounding=rule.rounding, key=key
            )
        if rule.rounding != "nearest_even":
            raise ValueError(f"GPTQ does its own rounding; drop rounding={rule.rounding!r}")
        x, axes = float_array(x), normalize_axes(axis, x.shape)
        scaling = rule.scaling or "mse"
        return gptq(x, seen.second_moments, seen.stack, seen.axes, format, axes, scaling)


def keyed(steps: Sequence[Step], key: jax.Array | None) -> list[tuple[Step, jax.Array | None]]:
    return [(s, None if key is None else jax.random.fold_in(key, i)) for i, s in enumerate(steps)]


def _with_statistics(steps: Sequence[Step], calibration: Calibration) -> list[Step]:
    calibrated, unseen = [], []
    for step in steps:
        if step.quantizes:
            seen = statistics_for(calibration, step.leaf.path, np.shape(step.leaf.value))
            if seen is None or not np.asarray(seen.count).all():
                unseen.append(step.leaf.path)
            if seen is not None:
                step = Step(step.leaf, Use(step.use.role, seen.axes), step.rule, seen)
        calibrated.append(step)
    if unseen:
        warn_of_no_data(unseen, "are rounded without GPTQ there", 2)
    return calibrated


def plan_steps(
    leaves: Sequence[Leaf], structure: PyTreeDef, rules: Rules, trace: Callable[[Any], Any] | None
) -> list[Step]:
    uses = uses_by_convention(leaves)
    if trace is not None:
        traced = uses_by_trace(trace, leaves, structure)
        uses = [_refine(use, traced.get(i)) for i, use in enumerate(uses)]
    assigned = assign_rules(rules, leaves, [use.role for use in uses])
    return [Step(*step) for step in zip(leaves, uses, assigned, strict=True)]


def _refine(use: Use, traced: Use | None) -> Use:
    """A trace settles the axes. It settles the role too, unless the name left no doubt."""
    if traced is None:
        return dataclasses.replace(use, role=Role.STATE) if use.anonymous else use
    return traced if use.role is Role.WEIGHT else dataclasses.replace(traced, role=use.role)
