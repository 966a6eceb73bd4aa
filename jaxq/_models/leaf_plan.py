"""What is to become of each leaf of a tree, decided before any weight is read."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxq._calibration import smoothing
from jaxq._calibration.gptq import gptq
from jaxq._calibration.statistics import Statistics
from jaxq._formats.format import Format
from jaxq._interpreter.jaxprs import OPAQUE_CALLS
from jaxq._interpreter.survey import Findings
from jaxq._numerics.blocks import normalize_axes
from jaxq._ops.quantize import check_range, float_array, quantize
from jaxq._qarray.qarray import QArray, relayout, with_dtype, with_transforms
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._qarray.transforms import Smoothing
from jaxq._trees.conventions import LeafKind, Role, classify, is_declared_state
from jaxq._trees.paths import Leaf, check_parameters, listed
from jaxq._trees.rules import Rule, Rules, assign_rules, format_of


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """What is to become of one leaf."""

    leaf: Leaf
    kind: LeafKind
    rule: Rule | None
    statistics: Statistics | None = None
    uses_gptq: bool = True  # if there are statistics
    smooths: bool = False
    tensor_scale: Callable[[], jax.Array] | None = None  # if it shares one

    @property
    def format(self) -> Format | None:
        return format_of(self.rule)

    @property
    def quantizes(self) -> bool:
        return self.format is not None and not isinstance(self.leaf.value, QArray)

    @property
    def axes(self) -> Any:
        return self.kind.axes if self.rule is None or self.rule.axis is None else self.rule.axis

    def eval_shape(self) -> QArray:
        """With abstract leaves. It raises whatever `apply` would for a shape or a dtype."""
        x, alone = self.leaf.value, dataclasses.replace(self, tensor_scale=None)
        if not self.leaf.is_array:
            return self.apply()
        return jax.eval_shape(
            lambda x: alone.with_value(x).apply(), jax.ShapeDtypeStruct(x.shape, x.dtype)
        )

    def with_value(self, value: Any, **changes: Any) -> "LeafPlan":
        return dataclasses.replace(
            self, leaf=dataclasses.replace(self.leaf, value=value), **changes
        )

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
        return relayout(q, axis_guessed=self.kind.guessed and rule.axis is None)

    def _quantize(self, rule: Rule, format: Format, key: jax.Array | None) -> QArray:
        x, seen = float_array(self.leaf.value), self.statistics
        axes, shared = normalize_axes(self.axes, x.shape), self.tensor_scale and self.tensor_scale()
        if seen is not None and self.smooths:
            factors = smoothing.input_scale(x, seen, format, axes)
            if factors is not None:
                return self._smoothed(x, seen, factors, key)
        if seen is None or not self.uses_gptq:
            key = key if rule.rounding == "stochastic" else None
            q = quantize(
                x,
                format,
                axis=axes,
                scaling=rule.scaling,
                rounding=rule.rounding,
                key=key,
                tensor_scale=shared,
            )
        elif rule.rounding != "nearest_even":
            raise ValueError(f"GPTQ does its own rounding; drop rounding={rule.rounding!r}")
        else:
            q = gptq(x, seen, format, axes, rule.scaling or "mse", shared)
        check_range(x, q)
        return q

    def _smoothed(
        self, x: jax.Array, seen: Statistics, factors: jax.Array, key: jax.Array | None
    ) -> QArray:
        if self.uses_gptq:
            hessians = smoothing.smoothed_hessians(seen, factors)
            seen = dataclasses.replace(seen, second_moments=hessians)
        stored = self.with_value(
            x.astype("float32") / factors, statistics=seen, smooths=False
        ).apply(key)
        q = with_transforms(with_dtype(stored, x.dtype), Smoothing(factors))
        return sharded_as(named_sharding(x), lambda q: q, q)


def keyed(
    steps: Sequence[LeafPlan], key: jax.Array | None
) -> list[tuple[LeafPlan, jax.Array | None]]:
    return [(s, None if key is None else jax.random.fold_in(key, i)) for i, s in enumerate(steps)]


def plan_leaves(
    leaves: Sequence[Leaf], rules: Rules, findings: dict[int, Findings] | None = None
) -> list[LeafPlan]:
    check_parameters(leaves)
    kinds = classify(leaves)
    if findings is not None:
        kinds = [_refined(kind, findings[i], leaves[i]) for i, kind in enumerate(kinds)]
    assigned = assign_rules(rules, leaves, [kind.role for kind in kinds])
    return [
        LeafPlan(leaf, kind, rule if leaf.shares is None else None)
        for leaf, kind, rule in zip(leaves, kinds, assigned, strict=True)
    ]


def _refined(kind: LeafKind, found: Findings, leaf: Leaf) -> LeafKind:
    """A trace settles the axes and role, but cannot tell an adapter or a cache from a weight."""
    axes, role = [use.contracted for use in found.products], kind.role
    if not axes and found.lookup_axes is None:
        is_weight = not kind.anonymous or found.lost_at & OPAQUE_CALLS
        return kind if is_weight else dataclasses.replace(kind, role=Role.STATE)
    shape = leaf.value.shape
    if found.lookup_axes is not None or found.meets_one_hot:  # a tied one keeps its product's axes
        role = Role.EMBEDDING if role in (Role.WEIGHT, Role.ROUTER) else role
    elif role not in (Role.ADAPTER, Role.NARROW) and not is_declared_state(leaf):
        inputs, stack = found.products[0].contracted, found.products[0].stack
        outputs = [n for a, n in enumerate(shape) if a not in inputs + stack]
        is_router = found.routes and math.prod(outputs) < math.prod(shape[a] for a in inputs)
        role = role if not outputs else Role.ROUTER if is_router else Role.WEIGHT
    return LeafKind(role, axes[0] if axes else found.lookup_axes or (-1,), len(set(axes)) > 1)


def warn_of_guesses(steps: Sequence[LeafPlan], depth: int = 0) -> None:
    """`depth` counts the calls between the public function and this one."""
    guessed = [
        f"{step.leaf.path!r} (axes {list(step.kind.axes)} of {list(step.leaf.value.shape)})"
        for step in steps
        if step.quantizes and step.kind.guessed and step.rule and step.rule.axis is None
    ]
    if guessed:
        warnings.warn(
            f"the contracted axis was a guess for {listed(guessed)}, and a wrong one costs "
            "accuracy and speed; give the rule an axis, or pass trace= if the model uses only one",
            stacklevel=depth + 3,
        )
