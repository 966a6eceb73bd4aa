"""`quantize_tree`, and `fake_quantize_tree` for quantization-aware training."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.statistics import (
    Calibration,
    check_calibration,
    matrices_of,
    named_parts,
    statistics_for,
    warn_of_no_data,
)
from jaxq._formats.format import element_of
from jaxq._interpreter.survey import survey_tree
from jaxq._models.leaf_plan import (
    LeafPlan,
    plan_leaves,
    plans_like,
    warn_of_guesses,
    with_shared_scales,
)
from jaxq._numerics import blocks
from jaxq._numerics.scales import total_scale
from jaxq._ops.derivatives import with_derivative_of
from jaxq._ops.quantize import float_array, to_stored
from jaxq._qarray.qarray import QArray, leaves_of, to_array, to_decode, transforms_of, with_dtype
from jaxq._trees.paths import flatten
from jaxq._trees.rules import Rules

# A block's peak can land this far past the last value just because its scale was rounded.
_SLACK = 1 + 2.0**-8


def quantize_tree(
    tree: Any,
    rules: Rules | None = None,
    *,
    like: Any = None,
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
        rules: One format, or a sequence of rules of which the first match wins. A bare format,
            alone or last in the sequence, takes matmul and convolution weights but no bias, norm,
            embedding or router.
        like: In place of `rules`, a quantized tree. Wherever it has a QArray, the result has one
            with the same format, blocks and axes, as after merging adapters into a base model.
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
    if like is not None and any(x is not None for x in (rules, trace, key, calibration)):
        raise ValueError("like= gives the formats and axes; drop rules, trace, key and calibration")
    if like is None and rules is None:
        raise TypeError("quantize_tree needs rules, such as 'int8', or a quantized tree as like=")
    findings = None if trace is None else survey_tree(trace, leaves, structure)
    plans = plans_like(leaves, like) if rules is None else plan_leaves(leaves, rules, findings)
    if calibration is not None:
        plans = _with_statistics(plans, calibration, method == "gptq", smooth)
    if share_scales:
        if smooth or not any(plan.format and plan.format.two_level for plan in plans):
            raise ValueError(
                "share_scales is for two-level formats such as nvfp4, without smooth=True; drop it"
            )
        plans = with_shared_scales(plans, findings)
    warn_of_guesses(plans)
    return structure.unflatten(plan.apply(_leaf_key(key, i)) for i, plan in enumerate(plans))


def fake_quantize_tree(
    tree: Any,
    rules: Rules,
    *,
    trace: Callable[[Any], Any] | None = None,
    key: jax.Array | None = None,
) -> Any:
    """The floats of `dequantize(quantize_tree(...))`, with gradients for training.

    The gradient passes straight through the rounding, and is zero where a value clips. After
    training, `quantize_tree` with the same arguments gives exactly the weights that were trained.

    Args:
        tree: The float parameters.
        rules: As in `quantize_tree`.
        trace: As in `quantize_tree`.
        key: For rules with stochastic rounding. Pass a new one at each step.

    >>> import jax, jax.numpy as jnp, jaxq
    >>> params = {"kernel": jnp.array([[1.0], [7.5]])}  # MXFP4 ends at 6
    >>> jax.grad(lambda p: jaxq.fake_quantize_tree(p, "mxfp4")["kernel"].sum())(params)["kernel"].T
    Array([[1., 0.]], dtype=float32)
    """
    leaves, structure = flatten(tree)
    findings = None if trace is None else survey_tree(trace, leaves, structure)
    values, plans = [], plan_leaves(leaves, rules, findings)
    warn_of_guesses(plans)
    for i, plan in enumerate(plans):
        x, q = plan.leaf.value, plan.apply(_leaf_key(key, i))
        if plan.rule and q is not x:
            x = _clipped_ste(float_array(x), q, plan.rule.rounding.startswith("nearest"))
        values.append(x)
    return structure.unflatten(values)


def _leaf_key(key: jax.Array | None, index: int) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)


def _with_statistics(
    plans: Sequence[LeafPlan], calibration: Calibration, uses_gptq: bool, smooths: bool
) -> list[LeafPlan]:
    calibrated, unseen = list(plans), []
    for i, plan in enumerate(plans):
        if not plan.quantizes:
            continue
        seen = statistics_for(calibration, plan.leaf.path, np.shape(plan.leaf.value))
        if seen is None or not np.asarray(seen.count).all():
            unseen.append(named_parts(plan.leaf.path, seen.count if seen else 0))
        if seen and uses_gptq and seen.second_moments is None:
            raise ValueError("GPTQ needs Hessians; calibrate without hessians=False")
        if seen:
            calibrated[i] = plan.with_matrices(
                matrices_of(seen),
                hessians=seen.second_moments if uses_gptq else None,
                smooth_for=seen if smooths else None,
            )
    if unseen:
        method = "GPTQ" if uses_gptq else "smoothing"
        warn_of_no_data(unseen, f"are rounded without {method} there", 2)
    return calibrated


def _clipped_ste(x: jax.Array, q: QArray, to_nearest: bool) -> jax.Array:
    """The floats of `q`, with a straight-through gradient that is zero where `x` was clipped."""

    def unclipped(x: jax.Array, q: QArray) -> jax.Array:
        for transform in transforms_of(q):  # it is the stored values that clip
            stored = unclipped(to_stored(x.astype(jnp.float32), transform), to_decode(q))
            return to_stored(stored, transform).astype(x.dtype)
        return jnp.where(_is_clipped(jax.lax.stop_gradient(x), q, to_nearest), 0, x)

    return with_derivative_of(unclipped, lambda _, q: to_array(q))(x, q)


def _is_clipped(x: jax.Array, q: QArray, to_nearest: bool) -> jax.Array:
    element, x = element_of(q.format), x.astype(jnp.float32)
    if element.learned:  # the table follows the weights
        return jnp.zeros_like(x, bool)
    scale = jnp.abs(total_scale(leaves_of(q).scale, leaves_of(q).tensor_scale, q.format))
    scale = blocks.spread(scale, q.block_shape, q.shape)
    if element.floating or element.table:
        return jnp.abs(x) > scale * (element.peak * _SLACK)
    # An integer has clipped if it is further off than rounding could leave it.
    error = jnp.abs(x - to_array(with_dtype(q, x.dtype)))
    return error > scale * (element.unit * (0.5 if to_nearest else 1) * _SLACK)
