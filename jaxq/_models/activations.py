"""Quantizing the activations that meet each weight, with dynamic or static scales."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.statistics import (
    Calibration,
    Ranges,
    check_transform,
    joins_inputs,
    merge_bounds,
    named_parts,
    ranges_for,
    warn_of_no_data,
)
from jaxq._formats.format import Format, element_of, without_rotation
from jaxq._interpreter.sites import FloatOp, Handler, Phase, Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight, leaf_label
from jaxq._kernels.operations import ALONE, Axes, Conv, Dot
from jaxq._numerics.meshes import replicated
from jaxq._numerics.scales import activation_scaling, resolve_scaling
from jaxq._ops.derivatives import with_derivative_of
from jaxq._ops.matmul import as_multiplied, widened
from jaxq._ops.quantize import quantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_floats, is_cache, layout_of, to_array
from jaxq._qarray.transforms import Transform
from jaxq._trees.conventions import Role
from jaxq._trees.paths import Leaf, listed
from jaxq._trees.rules import Rule, Rules, as_entries, assign_rules, format_of


def check_activations(activations: Rules | None, calibration: Calibration | None) -> None:
    if activations is None:
        if calibration is not None:
            raise ValueError("a calibration only sets activations' scales; pass activations too")
        return
    for entry in as_entries(activations):
        rule = entry if isinstance(entry, Rule) else Rule("*", entry)
        if (format := format_of(rule)) is None:
            continue
        if rule.axis is not None or rule.rounding == "stochastic":
            raise ValueError(
                f"rule {rule.pattern!r}: activations take their axis from each product, and have "
                "no key for stochastic rounding; leave those out"
            )
        if element_of(format).learned:
            raise ValueError(
                f"rule {rule.pattern!r}: '{format}' would learn a table at every call; give "
                "activations a fixed element, such as int8 or nf4"
            )
        if format.rotation:
            raise ValueError(
                f"rule {rule.pattern!r}: activations take their rotation from each weight; give "
                f"the weights -h{format.rotation}, and the activations '{without_rotation(format)}'"
            )
        is_searched_or_range = rule.scaling in (None, "mse", "range")
        if calibration is not None and (
            format.block[0] or format.two_level or not is_searched_or_range
        ):
            raise ValueError(
                f"a calibration gives each weight's activations one static scale, from their "
                f"range, which does not suit '{format}' with scaling={rule.scaling!r}; use a "
                "format such as 'int8' or 'fp8', or drop the calibration for dynamic scales"
            )


class Setting(NamedTuple):
    """How to quantize one weight's activations.

    Attributes:
        path: The weight's.
        rule: Their format and options, or None to leave them in floats.
        ranges: For static scales.
        uses: The position of each product, and its number in `ranges`, if the two can be matched.
    """

    path: str
    rule: Rule | None
    ranges: Ranges | None = None
    uses: tuple[tuple[tuple[int, ...], int], ...] = ()


def settings_for(
    weights: Sequence[Leaf],
    rules: Rules,
    calibration: Calibration | None,
    survey: Callable[[], dict[int, Findings]],
) -> tuple[Setting, ...]:
    """One for each QArray, by the first rule that matches its path."""
    is_bare = not any(isinstance(entry, Rule) for entry in as_entries(rules))
    if not weights or (is_bare and all(is_cache(leaf.value) for leaf in weights)):
        raise ValueError(
            "activations are quantized where they meet a QArray, but the arguments hold none; "
            "quantize the weights first, or name a cache in a Rule. To fit, compare or "
            "export_model, give the plain function and their own activations="
        )
    settings, survey = [], functools.cache(survey)
    roles = [Role.STATE if is_cache(leaf.value) else Role.WEIGHT for leaf in weights]
    assigned = assign_rules(rules, weights, roles)
    for index, (leaf, rule) in enumerate(zip(weights, assigned, strict=True)):
        rule = dataclasses.replace(rule, pattern="*") if rule and rule.format else None
        ranges = ranges_for(calibration, leaf.path, leaf.value.shape) if rule else None
        check_transform(leaf, ranges)
        if ranges and rule and rule.scaling != "range":
            ranges = ranges.clipped(Format.parse(rule.format or ""))
        if ranges and ranges.seen.any() and not (seen := ranges.seen.any(0)).all():
            idle = named_parts(leaf.path, seen.reshape([ranges.shape[a] for a in ranges.axes]))
            warn_of_no_data([idle], "take the widest range of their other parts there", 4)
        uses: dict[tuple[int, ...], int] = {}
        if ranges and (ranges.seen.sum(0) > 1).any():
            uses = survey()[index].dot_numbers()
            if uses and (count := max(uses.values()) + 1) != len(ranges.bounds):
                warnings.warn(
                    f"{leaf.path!r} is in {count} products here and was in {len(ranges.bounds)} in "
                    "the calibration, so they share its widest range; calibrate this function",
                    stacklevel=2,
                )
                uses = {}
        settings.append(Setting(leaf.path, rule, ranges, tuple(uses.items())))
    return tuple(settings)


@dataclasses.dataclass(frozen=True)
class RoundActivations(Handler):
    """Quantizes the activations, then has `inner` multiply.

    Gradients pass straight through (STE), whether `grad` is outside the model or inside.
    """

    inner: Handler
    settings: tuple[Setting, ...]
    is_static: bool

    def labels(self, index: int, ndim: int) -> dict[str, np.ndarray]:
        ranges, labels = self.settings[index].ranges, {"leaf": leaf_label(index, ndim)}
        if self.is_static:
            labels["part"] = ranges.label if ranges else leaf_label(0, ndim)
        if ranges and ranges.input_scale is not None:
            labels["input_scale"] = ranges.input_scale
        return labels

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if w.is_made:
            return self.inner.product(site, x, w)
        weights = w, *site.siblings.before, *site.siblings.after
        rules = {self.settings[leaf].rule for each in weights for leaf in each.leaves}
        if len(rules) > 1 or (self.is_static and any(rules)):  # they meet different activations
            site = site._replace(siblings=ALONE)
        by_rule: dict[Rule | None, list[int]] = {}
        for leaf in w.leaves:
            by_rule.setdefault(self.settings[leaf].rule, []).append(leaf)
        applies = any(by_rule) and site.contracted and jnp.issubdtype(x.dtype, jnp.floating)
        if not applies or isinstance(site.op, FloatOp) or site.phase is Phase.BACKWARD:
            return self.inner.product(site, x, w)
        if site.phase is Phase.JVP:
            paths = listed([repr(self.settings[leaf].path) for leaf in w.leaves])
            raise ValueError(
                f"activations= would round the tangents that meet {paths} too, as a jaxpr does not "
                "tell them from values; call jax.jvp, jacfwd or linearize outside with_qarrays"
            )
        x, stored = as_multiplied(site.op, as_floats(x), w.value)  # x may be an embedding's rows
        if "input_scale" in w.labels and w.is_packed and layout_of(w.value).smoothed:
            is_stale = replicated(w.value.input_scale != w.labels["input_scale"]).any()
            w = dataclasses.replace(w, labels=w.labels | {"is_stale": is_stale})
        w = w.holding(stored)
        if len(by_rule) == 1:
            return self._rounded_product(site, x, w, w.leaves)
        return sum(self._partial_product(site, x, w, leaves) for leaves in by_rule.values())  # type: ignore[return-value]

    def _partial_product(self, site: Site, x: jax.Array, w: Weight, leaves: list[int]) -> jax.Array:
        """What these leaves add to the product of a joined weight whose leaves differ in rule."""
        mask = jnp.isin(w.labels["leaf"], np.array(leaves, np.float32))
        if isinstance(site.op, Conv):
            return self._rounded_product(site, x, w.holding(jnp.where(mask, w.floats(), 0)), leaves)
        dims = site.op.dims
        free = dims.w_free(mask.ndim)
        if all(any(mask.shape[a] != 1 for a in axes) for axes in (free, dims.w_contracted)):
            w = w.holding(jnp.where(mask, w.floats(), 0))
        x = jnp.where(dims.like_x(mask.any(free, keepdims=True), x.ndim), x, 0)
        y = self._rounded_product(site, x, w, leaves)
        outputs = mask.transpose(*dims.w_batch, *free, *dims.w_contracted)
        outputs = outputs.any(range(mask.ndim - len(dims.w_contracted), mask.ndim))
        rows = range(len(dims.w_batch), y.ndim - len(free))
        return jnp.where(jnp.expand_dims(outputs, rows), y, 0)

    def _rounded_product(
        self, site: Site, x: jax.Array, w: Weight, leaves: Sequence[int]
    ) -> jax.Array:
        rule = self.settings[leaves[0]].rule
        if rule is None or not x.size:
            return self.inner.product(site, x, w)

        def rounded(x: jax.Array, w: Weight) -> jax.Array:
            bounds = self._bounds(site, x, w, leaves) if self.is_static else None
            return self.inner.product(*quantize_inputs(site, x, rule, bounds), w)

        plain = functools.partial(self.inner.product, site._replace(siblings=ALONE))
        return with_derivative_of(plain, rounded)(x, w)

    def _bounds(self, site: Site, x: jax.Array, w: Weight, leaves: Sequence[int]) -> jax.Array:
        """The calibrated range [..., 2], to broadcast against `x` or a convolution's groups."""
        bounds, all_ranges = jnp.zeros((), jnp.float32), {}
        for leaf in leaves:
            path, _, ranges, uses = self.settings[leaf]
            if ranges is None or not ranges.seen.any():
                raise ValueError(
                    f"{path!r} saw no data in the calibration, so its activations "
                    "have no static scale; calibrate on batches that reach it, with the same "
                    "paths, or give it an activation rule of format None"
                )
            table = jnp.asarray(ranges.at(dict(uses).get(site.position)))
            own = table[jnp.asarray(w.labels["part"]).astype(jnp.int32)]
            bounds = jnp.where((w.labels["leaf"] == leaf)[..., None], own, bounds)
            all_ranges[leaf] = ranges
        # Under `jit`, smoothing factors that differ from the calibration's show too late to refuse.
        if "is_stale" in w.labels:
            own = jnp.stack([x.min(initial=0), x.max(initial=0)]).astype(jnp.float32)
            bounds = jnp.where(w.labels["is_stale"], own, bounds)
        if isinstance(site.op, Conv):
            outputs = site.op.numbers.rhs_spec[0]
            bounds = merge_bounds(bounds, [a for a in range(x.ndim) if a != outputs]).reshape(-1, 2)
            return merge_bounds(bounds.reshape(min(len(bounds), site.op.groups), -1, 2), [1])[:, 0]
        dims = site.op.dims
        merged = dims.w_free(w.value.ndim)
        merged += () if joins_inputs(site, w, all_ranges) else dims.w_contracted
        ends = jnp.unstack(merge_bounds(bounds, merged), axis=-1)
        return jnp.stack([dims.like_x(end, x.ndim) for end in ends], -1)


def quantize_inputs(
    site: Site, x: jax.Array, rule: Rule, bounds: jax.Array | None = None, key: Any = None
) -> tuple[Site, Any]:
    """The site, whose axes may have moved, and its quantized input. `bounds` fix the scales."""
    format, (op, q) = Format.parse(rule.format or ""), _quantize(site.op, x, rule, bounds, key)
    options = activation_scaling(rule.scaling, format), rule.rounding
    is_default = options == (resolve_scaling(None, format), "nearest_even") and bounds is None
    is_plain = is_default and op is site.op and isinstance(op, Dot)
    return site._replace(op=op, unrounded=x if is_plain else None), q


def fake_quantize_inputs(
    op: Any, x: jax.Array, rule: Rule, transform: Transform | None = None, key: Any = None
) -> jax.Array:
    """What a weight's floats are in effect multiplied by. `transform` is as in `Use`."""
    moved, q = _quantize(op, transform.apply(widened(x)) if transform else x, rule, None, key)
    y = as_floats(q)
    if moved is not op:
        y = y.transpose(np.argsort(_batch_first(op, x.ndim)))
    return (transform.apply(widened(y)) if transform else y).astype(x.dtype)  # its own inverse


def _quantize(op: Any, x: jax.Array, rule: Rule, bounds: Any, key: Any) -> tuple[Any, Any]:
    format = Format.parse(rule.format or "")
    if isinstance(op, Conv):
        return op, _quantize_images(op, x, rule, bounds, key)
    dims = op.dims
    if bounds is not None:
        return op, _static(x, dims.x_contracted, format, rule, bounds)
    if not dims.x_batch or (format.block[1] == 1 and not format.two_level):
        return op, _dynamic(x, dims.x_contracted, format, rule, key)
    # A scale that spans rows must not span the inputs of different matrices, so those are mapped.
    order, batch = _batch_first(op, x.ndim), tuple(range(len(dims.x_batch)))
    contracted = tuple(map(order.index, dims.x_contracted))
    axes = tuple(a - x.ndim for a in contracted)
    each: Any = functools.partial(_dynamic, axes=axes, format=format, rule=rule, key=key)
    for _ in batch:
        each = jax.vmap(each)
    dims = dims._replace(x_contracted=contracted, x_batch=batch)
    return op._replace(dims=dims), each(x.transpose(order))


def _batch_first(op: Dot, ndim: int) -> list[int]:
    return [*op.dims.x_batch, *(a for a in range(ndim) if a not in op.dims.x_batch)]


def _quantize_images(op: Conv, x: jax.Array, rule: Rule, bounds: Any, key: Any) -> Any:
    """One scale per example and feature group, unless the format has blocks or only one scale.

    Positions share it, as a window crosses them. Groups never do, as `vmap` makes groups.
    """
    format, (examples, groups, *_) = Format.parse(rule.format or ""), op.numbers.lhs_spec
    features = x.shape[groups] // op.groups
    split = x.reshape(*x.shape[:groups], op.groups, features, *x.shape[groups + 1 :])
    apart = [groups, examples + (examples > groups)]
    if format.block == (0, 0):
        format, apart = dataclasses.replace(format, block=(0, 1)), [groups]
    axes = tuple(a for a in range(split.ndim) if a not in apart)
    if bounds is None:
        q = _dynamic(split, (groups + 1,) if format.block[0] else axes, format, rule, key)
    else:
        bounds = jnp.expand_dims(bounds, [a for a in range(split.ndim) if a != groups])
        q = _static(split, axes, format, rule, bounds)
    return structure.reshape(q, x.shape) or to_array(q).reshape(x.shape)


def _dynamic(x: jax.Array, axes: Axes, format: Format, rule: Rule, key: Any) -> QArray:
    scaling = activation_scaling(rule.scaling, format)
    return quantize(x, format, axis=axes, scaling=scaling, rounding=rule.rounding, key=key)


def _static(x: jax.Array, axes: Axes, format: Format, rule: Rule, bounds: jax.Array) -> QArray:
    """With the scales and zero points that `bounds` [..., 2] would be given."""
    ends = quantize(bounds, dataclasses.replace(format, block=(0, 1)), scaling="range")
    is_uniform = math.prod(bounds.shape[a] for a in axes) == 1
    grid = [1 if is_uniform and a in axes else n for a, n in enumerate(x.shape)]
    scale, zero_point = jax.tree.map(
        lambda y: jnp.broadcast_to(y[..., 0], grid), (ends.scale, ends.zero_point)
    )
    format = dataclasses.replace(format, block=(0 if is_uniform else 1, 1))
    return quantize(
        x, format, axis=axes, rounding=rule.rounding, scale=scale, zero_point=zero_point
    )
