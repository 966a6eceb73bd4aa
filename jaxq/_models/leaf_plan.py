"""How each leaf of a tree is to be quantized, decided before any weight is read."""

import dataclasses
import functools
import glob
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._calibration.gptq import Options, gptq
from jaxq._calibration.matrices import Matrices
from jaxq._calibration.smoothing import smoothing_factors
from jaxq._calibration.statistics import Statistics, matrices_of
from jaxq._formats.format import Format, without_rotation
from jaxq._interpreter.survey import Findings
from jaxq._jax_internals import OPAQUE_CALLS
from jaxq._numerics.blocks import normalize_axes
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import check_range, contracted_axes, float_array, quantize
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.parts import for_each_matrix
from jaxq._qarray.qarray import QArray, is_qarray, leaves_of, relayout, with_dtype, with_transforms
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._qarray.transforms import Rotation, Smoothing
from jaxq._trees.conventions import LeafKind, Role, classify, is_declared_state, joined_family
from jaxq._trees.paths import Leaf, check_parameters, flatten, listed
from jaxq._trees.rules import Rule, Rules, assign_rules, format_of

# E4M3 block scales span 2**14.8, so a weight this much smaller than another can share its scale.
_MAX_SCALE_RATIO = 256


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """How to quantize one leaf.

    Attributes:
        leaf: The leaf.
        kind: Its role and its contracted axes.
        rule: The first that matches it, if any does.
        matrices: How it divides into matrices, if a model was run to find out.
        hessians: One for each of those, to quantize by GPTQ.
        smooth_for: The statistics of its inputs, to smooth it first.
        tensor_scale: Computes the tensor scale that it shares with other leaves.
        like: A QArray whose blocks and transforms it is to have.
    """

    leaf: Leaf
    kind: LeafKind
    rule: Rule | None
    matrices: Matrices | None = None
    hessians: jax.Array | None = None
    smooth_for: Statistics | None = None
    tensor_scale: Callable[[], jax.Array] | None = None
    like: QArray | None = None

    @property
    def format(self) -> Format | None:
        return format_of(self.rule)

    @property
    def quantizes(self) -> bool:
        return self.format is not None and not isinstance(self.leaf.value, QArray)

    @property
    def axes(self) -> Any:
        return self.kind.axes if self.rule is None or self.rule.axis is None else self.rule.axis

    def with_value(self, value: Any, **changes: Any) -> "LeafPlan":
        leaf = dataclasses.replace(self.leaf, value=value)
        return dataclasses.replace(self, leaf=leaf, **changes)

    def with_matrices(self, matrices: Matrices, **changes: Any) -> "LeafPlan":
        """These settle the contracted axes too."""
        kind = LeafKind(self.kind.role, matrices.inputs)
        return dataclasses.replace(self, kind=kind, matrices=matrices, **changes)

    def shrink_to_fit(self, format: Format) -> Format:
        """With a smaller rotation, or none, if its own divides none of the contracted axes."""
        shape = self.leaf.value.shape
        sizes = (math.gcd(format.rotation, shape[a]) for a in normalize_axes(self.kind.axes, shape))
        size = max(sizes, default=0) if format.rotation else 0
        return dataclasses.replace(format, rotation=size if size > 1 else 0)

    def eval_shape(self) -> QArray:
        """The result of `apply` with abstract leaves. It raises the same for a shape or a dtype."""
        if not self.leaf.is_array:
            return self.apply()
        like = jax.ShapeDtypeStruct(self.leaf.value.shape, self.leaf.value.dtype)
        return jax.eval_shape(lambda x: self.with_value(x, tensor_scale=None).apply(), like)

    def apply(self, key: jax.Array | None = None) -> Any:
        rule, format, x = self.rule, self.format, self.leaf.value
        if rule is None or format is None:
            return x
        if isinstance(x, QArray):
            if x.format == format:
                return x
            raise ValueError(
                f"{self.leaf.path!r} is already {x.format}, and a second rounding to {format} "
                "would add error; start from the floats, or exclude it with a rule of format None "
                "(--rule PATTERN=none)"
            )
        try:
            q = self._quantize(rule, format, key)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.leaf.path!r}, under rule {rule.pattern!r}: {error}") from None
        return relayout(q, axis_guessed=self.kind.guessed and rule.axis is None)

    def _quantize(self, rule: Rule, format: Format, key: jax.Array | None) -> QArray:
        x, seen, hessians = float_array(self.leaf.value), self.smooth_for, self.hessians
        axes = normalize_axes(self.axes, x.shape)
        if seen and (factors := smoothing_factors(x, seen, format, axes)) is not None:
            hessians = None if hessians is None else hessians * factors * factors.mT
            shared = Leaves(None, None, input_scale=matrices_of(seen).unflatten(factors))
            smoothing = Smoothing(for_each_matrix(shared, x.shape, axes).input_scale)
            stored = smoothing.to_stored(x.astype(jnp.float32))
            plain = self.with_value(stored, hessians=hessians, smooth_for=None)
            q = plain._quantize(rule, format, key)
            q = with_transforms(with_dtype(q, x.dtype), smoothing)
            return sharded_as(named_sharding(x), lambda q: q, q)
        scale = self.tensor_scale() if self.tensor_scale else None
        if self.like is not None:
            q = quantize(x, like=self.like, tensor_scale=scale)
        elif hessians is None or self.matrices is None:
            options: Any = {"axis": axes, "scaling": rule.scaling, "rounding": rule.rounding}
            key = key if rule.rounding == "stochastic" else None
            q = quantize(x, format, key=key, tensor_scale=scale, **options)
        elif rule.rounding != "nearest_even":
            raise ValueError(f"GPTQ does its own rounding; drop rounding={rule.rounding!r}")
        else:
            scaling, rotation = rule.scaling or "mse", Rotation.asked_by(format, x.shape, axes)
            options = Options(self.matrices, without_rotation(format), axes, scaling, rotation)
            q = gptq(x, hessians, scale, options)
        check_range(x, q)
        return q


def plan_leaves(
    leaves: Sequence[Leaf], rules: Rules, findings: dict[int, Findings] | None = None
) -> list[LeafPlan]:
    """Without the `findings` of a trace, roles and axes follow from names and shapes."""
    check_parameters(leaves)
    kinds = classify(leaves)
    if findings is not None:
        kinds = [_traced_kind(kind, findings[i], leaves[i]) for i, kind in enumerate(kinds)]
    assigned = assign_rules(rules, leaves, [kind.role for kind in kinds])
    return [
        LeafPlan(leaf, kind, rule if leaf.shares is None else None)
        for leaf, kind, rule in zip(leaves, kinds, assigned, strict=True)
    ]


def rules_by_path(plans: Sequence[LeafPlan]) -> list[Rule]:
    """One for each leaf that is quantized."""
    return [
        dataclasses.replace(plan.rule, pattern=glob.escape(plan.leaf.path))
        for plan in plans
        if plan.rule and plan.quantizes
    ]


def plans_like(leaves: Sequence[Leaf], like: Any) -> list[LeafPlan]:
    """Each leaf is to be quantized as the one at its path in `like` is."""
    check_parameters(leaves)
    templates = {x.keys: x.value for x in flatten(like)[0] if is_qarray(x.value)}
    if not templates:
        raise ValueError("like= holds no QArray; pass the quantized tree")
    if missing := templates.keys() - {leaf.keys for leaf in leaves}:
        paths = listed(sorted(repr("/".join(keys)) for keys in missing))
        raise ValueError(f"like= has QArrays at {paths}, where the tree has nothing")

    def plan(leaf: Leaf) -> LeafPlan:
        if (q := templates.get(leaf.keys)) is None or leaf.shares is not None:
            return LeafPlan(leaf, LeafKind(Role.STATE), None)
        kind = LeafKind(Role.WEIGHT, contracted_axes(q))
        return LeafPlan(leaf, kind, Rule(leaf.path, q.format), like=q)

    return list(map(plan, leaves))


def _traced_kind(kind: LeafKind, found: Findings, leaf: Leaf) -> LeafKind:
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


def warn_of_guesses(plans: Sequence[LeafPlan], depth: int = 0) -> None:
    """`depth` counts the calls between the public function and this one."""
    guessed = [
        f"{plan.leaf.path!r} (axes {list(plan.kind.axes)} of {list(plan.leaf.value.shape)})"
        for plan in plans
        if plan.quantizes and plan.kind.guessed and plan.rule and plan.rule.axis is None
    ]
    if guessed:
        warnings.warn(
            f"the contracted axis was a guess for {listed(guessed)}, and a wrong one costs "
            "accuracy and speed; give the rule an axis, or pass trace= if the model uses only one",
            stacklevel=depth + 3,
        )


def with_shared_scales(
    plans: Sequence[LeafPlan],
    findings: Mapping[int, Findings] | None,
    read: Callable[[Any], Any] = lambda x: x,
) -> list[LeafPlan]:
    """One tensor scale for weights that read one input, or that engines fuse by their names."""
    families: dict[int, set[int]] = {}
    firsts: dict[Hashable, int] = {}
    for i, plan in enumerate(plans):
        if plan.quantizes and plan.format and plan.format.two_level:
            keys = [joined_family(plan.leaf.path), *(findings[i].inputs if findings else ())]
            others = (families.get(firsts.setdefault((key, plan.format), i), ()) for key in keys)
            family = {i}.union(*others)
            families |= dict.fromkeys(family, family)

    @functools.cache
    def own(i: int) -> jax.Array:
        return _tensor_scale(read(plans[i].leaf.value), plans[i].format, plans[i].axes)

    def shared(i: int) -> jax.Array:
        scales = jnp.stack([own(j) for j in sorted(families[i])])
        return jnp.where(scales <= own(i) * _MAX_SCALE_RATIO, scales, 0).max()

    return [
        dataclasses.replace(plan, tensor_scale=functools.partial(shared, i))
        if len(families.get(i, ())) > 1
        else plan
        for i, plan in enumerate(plans)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tensor_scale(x: jax.Array, format: Format, axes: Any) -> jax.Array:
    return replicated(leaves_of(quantize(x, format, axis=axes)).tensor_scale).max()
