"""What is to become of each leaf of a tree, decided before any weight is read."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxq._calibration import smoothing
from jaxq._calibration.gptq import gptq
from jaxq._calibration.statistics import Statistics
from jaxq._formats.format import Format, element_of
from jaxq._interpreter.survey import Findings, survey_tree
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape, normalize_axes
from jaxq._ops.quantize import float_array, quantize
from jaxq._qarray.qarray import QArray, relayout, with_dtype, with_input_scale
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._trees.conventions import LeafKind, Role, classify
from jaxq._trees.paths import Leaf, Structure, listed
from jaxq._trees.rules import Rule, Rules, assign_rules, format_of

_SMALLEST_COSTLY = 1 << 10  # weights


@dataclasses.dataclass(frozen=True)
class Step:
    """What is to become of one leaf."""

    leaf: Leaf
    kind: LeafKind
    rule: Rule | None
    statistics: Statistics | None = None
    uses_gptq: bool = True  # if there are statistics
    smooths: bool = False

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
        return relayout(q, axis_guessed=self.kind.guessed and rule.axis is None)

    def _quantize(self, rule: Rule, format: Format, key: jax.Array | None) -> QArray:
        x, seen = self.leaf.value, self.statistics
        axis = self.kind.axes if rule.axis is None else rule.axis
        if seen is not None and self.smooths:
            x = float_array(x)
            factors = smoothing.input_scale(x, seen, format, normalize_axes(axis, x.shape))
            if factors is not None:
                return self._smoothed(x, seen, factors, key)
        if seen is None or not self.uses_gptq:
            key = key if rule.rounding == "stochastic" else None
            return quantize(
                x, format, axis=axis, scaling=rule.scaling, rounding=rule.rounding, key=key
            )
        if rule.rounding != "nearest_even":
            raise ValueError(f"GPTQ does its own rounding; drop rounding={rule.rounding!r}")
        x, axes = float_array(x), normalize_axes(axis, x.shape)
        scaling = rule.scaling or "mse"
        return gptq(
            x, seen.second_moments, seen.stack, seen.axes, format, axes, scaling, seen.groups
        )

    def _smoothed(
        self, x: jax.Array, seen: Statistics, factors: jax.Array, key: jax.Array | None
    ) -> QArray:
        if self.uses_gptq:
            hessians = smoothing.smoothed_hessians(seen, factors)
            seen = dataclasses.replace(seen, second_moments=hessians)
        leaf = dataclasses.replace(self.leaf, value=x.astype("float32") / factors)
        stored = dataclasses.replace(self, leaf=leaf, statistics=seen, smooths=False).apply(key)
        q = with_input_scale(with_dtype(stored, x.dtype), factors)
        return sharded_as(named_sharding(x), lambda q: q, q)


def keyed(steps: Sequence[Step], key: jax.Array | None) -> list[tuple[Step, jax.Array | None]]:
    return [(s, None if key is None else jax.random.fold_in(key, i)) for i, s in enumerate(steps)]


def steps_for(
    leaves: Sequence[Leaf], structure: Structure, rules: Rules, trace: Callable[[Any], Any] | None
) -> list[Step]:
    return steps_from(
        leaves, rules, None if trace is None else survey_tree(trace, leaves, structure)
    )


def steps_from(
    leaves: Sequence[Leaf], rules: Rules, findings: dict[int, Findings] | None
) -> list[Step]:
    kinds = classify(leaves)
    if findings is not None:
        kinds = [_refined(kind, findings[i]) for i, kind in enumerate(kinds)]
    assigned = assign_rules(rules, leaves, [kind.role for kind in kinds])
    return [
        Step(leaf, kind, rule if leaf.shares is None else None)
        for leaf, kind, rule in zip(leaves, kinds, assigned, strict=True)
    ]


def _refined(kind: LeafKind, found: Findings) -> LeafKind:
    """A trace settles the axes. It settles the role too, unless the name left no doubt."""
    axes = [use.contracted for use in found.products]
    if not axes and found.lookup_axes is None:
        return dataclasses.replace(kind, role=Role.STATE) if kind.anonymous else kind
    # A tied embedding stays an embedding, with the axes of its product.
    is_table = kind.role is Role.WEIGHT and found.lookup_axes is not None
    role = Role.EMBEDDING if is_table else kind.role
    return LeafKind(role, axes[0] if axes else found.lookup_axes or (-1,), len(set(axes)) > 1)


def warn_of_costly_guesses(steps: Sequence[Step]) -> None:
    """A short axis gives every few weights a scale, so a guess that picks one is likely wrong."""
    costly = []
    for step in steps:
        if step.quantizes and step.kind.guessed and step.rule and step.rule.axis is None:
            shape, format = tuple(step.leaf.value.shape), Format.parse(step.format or "")
            bits = _bits_per_weight(shape, format, step.kind.axes)
            least = min(_bits_per_weight(shape, format, (a,)) for a in range(len(shape)))
            if bits > 1.25 * least and step.leaf.value.size >= _SMALLEST_COSTLY:
                costly.append(f"{step.leaf.path!r} ({bits:.1f} bits a weight in {format})")
    if costly:
        warnings.warn(
            f"the contracted axis was a guess, and probably a wrong one, for {listed(costly)}; "
            "pass trace=, or give the rule an axis",
            stacklevel=3,
        )


def _bits_per_weight(shape: Shape, format: Format, axes: Shape) -> float:
    grid = blocks.grid_shape(shape, blocks.block_shape(shape, axes, format.block))
    scale_bits = 8 * (np.dtype(format.scale_dtype).itemsize + format.asymmetric)
    return element_of(format).bits + scale_bits * math.prod(grid) / max(math.prod(shape), 1)
