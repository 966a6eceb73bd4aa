"""`quantize_tree`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.statistics import (
    Calibration,
    check_calibration,
    named_parts,
    statistics_for,
    warn_of_no_data,
)
from jaxq._formats.format import Format
from jaxq._interpreter.survey import Findings, survey_tree
from jaxq._models.leaf_plan import LeafPlan, keyed, plan_leaves, warn_of_guesses
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import leaves_of
from jaxq._trees.conventions import LeafKind, joined_family
from jaxq._trees.paths import flatten
from jaxq._trees.rules import Rules

# E4M3 block scales span 2**14.8, so a weight this much smaller than another still has room.
_MOST_RATIO = 256


def with_shared_scales(
    steps: Sequence[LeafPlan],
    findings: Mapping[int, Findings] | None,
    read: Callable[[Any], Any] = lambda x: x,
) -> list[LeafPlan]:
    """A family is what a trace shows to read one input, with whatever engines join by name."""
    families: dict[int, set[int]] = {}
    firsts: dict[Hashable, int] = {}
    for i, step in enumerate(steps):
        if step.quantizes and step.format and step.format.two_level:
            keys = [joined_family(step.leaf.path), *(findings[i].inputs if findings else ())]
            others = (families.get(firsts.setdefault((key, step.format), i), ()) for key in keys)
            family = {i}.union(*others)
            families |= dict.fromkeys(family, family)

    @functools.cache
    def own(i: int) -> jax.Array:
        return _tensor_scale(read(steps[i].leaf.value), steps[i].format, steps[i].axes)

    def shared(i: int) -> jax.Array:
        scales = jnp.stack([own(j) for j in sorted(families[i])])
        return jnp.where(scales <= own(i) * _MOST_RATIO, scales, 0).max()

    return [
        dataclasses.replace(step, tensor_scale=functools.partial(shared, i))
        if len(families.get(i, ())) > 1
        else step
        for i, step in enumerate(steps)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tensor_scale(x: jax.Array, format: Format, axes: Any) -> jax.Array:
    return replicated(leaves_of(quantize(x, format, axis=axes)).tensor_scale).max()


def quantize_tree(
    tree: Any,
    rules: Rules,
    *,
    trace: Callable[[Any], Any] | None = None,
    key: jax.Array | None = None,
    method: Literal["round", "gptq"] = "round",
    calibration: Calibration | None = None,
    smooth: bool = False,
    share_scales: bool = False,
) -> Any:
    """Quantizes the weights in Linen variables, NNX state, a module or any other pytree.

    The result has the same containers and boxes, with QArrays in place of some leaves.

    Args:
        tree: The parameters. They are not changed.
        rules: One format, or a sequence of `Rule`s of which the first match wins. A bare format,
            alone or last in the sequence, takes matmul and convolution weights but no bias, norm,
            embedding or router.
        trace: A function of the tree that runs the model. It is traced, never run, to see which
            axes each weight contracts. Without it they follow from names, ranks and biases.
        key: A PRNG key, for rules with stochastic rounding.
        method: "round" rounds each weight on its own. "gptq" makes the errors cancel on the data
            that `calibration` saw, and searches for scales unless a rule names its `scaling`. It
            warns about any weight that saw no data, and rounds that.
        calibration: From `calibrate`, for GPTQ or `smooth`. It settles the contracted axes too.
        smooth: Whether to prepare for static int8 activations. Where that lessens the error, a
            matrix takes over part of its largest inputs' range, and its products scale them down.
        share_scales: Whether weights that read one input, as query, key and value do, get one
            tensor scale in a two-level format such as NVFP4. vLLM needs that.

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
    if (method == "gptq" or smooth) != (calibration is not None):
        needs = "smooth=True" if smooth else "method='gptq'"
        raise ValueError(
            f"{needs} and a calibration go together; pass both, with "
            "calibration=jaxq.calibrate(fn, tree, batches), or neither"
        )
    leaves, structure = flatten(tree)
    findings = None if trace is None else survey_tree(trace, leaves, structure)
    steps = plan_leaves(leaves, rules, findings)
    if calibration is not None:
        steps = _with_statistics(steps, calibration, method == "gptq", smooth)
    if share_scales:
        if smooth or not any(step.format and step.format.two_level for step in steps):
            raise ValueError(
                "share_scales is for two-level formats such as nvfp4, without smooth=True; drop it"
            )
        steps = with_shared_scales(steps, findings)
    warn_of_guesses(steps)
    return structure.unflatten(step.apply(step_key) for step, step_key in keyed(steps, key))


def _with_statistics(
    steps: Sequence[LeafPlan], calibration: Calibration, uses_gptq: bool, smooths: bool
) -> list[LeafPlan]:
    calibrated, unseen = [], []
    for step in steps:
        if step.quantizes:
            seen = statistics_for(calibration, step.leaf.path, np.shape(step.leaf.value))
            if seen is None or not np.asarray(seen.count).all():
                unseen.append(named_parts(step.leaf.path, seen.count if seen else 0))
            if uses_gptq and seen is not None and seen.second_moments is None:
                raise ValueError("GPTQ needs Hessians; calibrate without hessians=False")
            if seen is not None:
                step = LeafPlan(
                    step.leaf,
                    LeafKind(step.kind.role, seen.axes),
                    step.rule,
                    seen,
                    uses_gptq,
                    smooths,
                )
        calibrated.append(step)
    if unseen:
        warn_of_no_data(
            unseen, f"are rounded without {'GPTQ' if uses_gptq else 'smoothing'} there", 2
        )
    return calibrated
