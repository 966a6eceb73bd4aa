"""`fake_quantize_tree`, for quantization-aware training."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._formats.format import element_of
from jaxq._interpreter.survey import survey_tree
from jaxq._models.leaf_plan import keyed, plan_leaves, warn_of_guesses
from jaxq._numerics import blocks
from jaxq._numerics.scales import total_scale
from jaxq._ops.derivatives import with_derivative_of
from jaxq._ops.quantize import float_array, to_stored
from jaxq._qarray.qarray import QArray, leaves_of, to_array, to_decode, transforms_of, with_dtype
from jaxq._trees.paths import flatten
from jaxq._trees.rules import Rules

# A block's peak can land this far past the last value just because its scale was rounded.
_SLACK = 1 + 2.0**-8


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
    values, steps = [], plan_leaves(leaves, rules, findings)
    warn_of_guesses(steps)
    for step, step_key in keyed(steps, key):
        x, q = step.leaf.value, step.apply(step_key)
        if q is not x:
            assert step.rule is not None
            x = _rounded(float_array(x), q, step.rule.rounding.startswith("nearest"))
        values.append(x)
    return structure.unflatten(values)


def _rounded(x: jax.Array, q: QArray, to_nearest: bool) -> jax.Array:
    def passed(x: jax.Array, q: QArray) -> jax.Array:
        for transform in transforms_of(q):  # it is the stored values that clip
            stored = passed(to_stored(x.astype(jnp.float32), transform), to_decode(q))
            return to_stored(stored, transform).astype(x.dtype)
        return jnp.where(_clipped(jax.lax.stop_gradient(x), q, to_nearest), 0, x)

    return with_derivative_of(passed, lambda _, q: to_array(q))(x, q)


def _clipped(x: jax.Array, q: QArray, to_nearest: bool) -> jax.Array:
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
