"""Gives a function that JAX cannot differentiate the derivative of one that it can."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def with_derivative_of(smooth: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, differentiated as `smooth` is, in just the leaves that have a tangent."""
    # `fn` runs outside the rule, within which an export could not tell that a weight is constant.
    with_rule = jax.custom_jvp(lambda result, args: result)

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(primals[1])
        moving = {
            i: t for i, t in enumerate(jax.tree.leaves(tangents[1])) if type(t) is not SymbolicZero
        }

        def of_moving(changed: dict[int, jax.Array]) -> Any:
            return smooth(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | changed).values()))

        _, tangent = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
        return with_rule(*primals), tangent

    with_rule.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: with_rule(fn(*jax.lax.stop_gradient(args)), args)
