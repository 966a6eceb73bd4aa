"""What leaves the body of a loop, a branch or a `shard_map`: only caches stay packed."""

from collections.abc import Sequence
from typing import Any

from jaxq._interpreter.equations import Scope, dequantized, to_floats
from jaxq._interpreter.jaxprs import Equation
from jaxq._interpreter.weight import Weight, holds_cache
from jaxq._qarray.qarray import is_cache, layout_of


def bare(values: Sequence[Any], eqn: Equation, scope: Scope, residuals: bool = False) -> list[Any]:
    """Arrays, and a QArray for each cache. Residuals are for backward products only."""
    convert = dequantized if residuals else to_floats
    return [x.settled if holds_cache(x) else convert([x], eqn, scope)[0] for x in values]


def followed(values: Sequence[Any], operands: Sequence[Any], scope: Scope) -> list[Any]:
    """Undoes `bare`. Each cache counts as one of the equation's operands, if possible its own."""

    def follow(q: Any, own: Any) -> Weight:
        leaf = next(filter(holds_cache, [own, *operands])).leaves[0]
        return Weight.of(leaf, q, scope.handler.labels(leaf, q.ndim))

    owns = [None] * len(values) + list(operands)
    pairs = zip(values, owns[len(owns) - len(values) :], strict=True)
    return [follow(x, own) if is_cache(x) else x for x, own in pairs]


def carried(new: Sequence[Any], old: Sequence[Any], eqn: Equation, scope: Scope) -> list[Any]:
    """A loop's next state, with the types of the bare state `old`."""

    def like(x: Any, before: Any) -> Any:
        if not is_cache(before):
            return to_floats([x], eqn, scope)[0]
        if not holds_cache(x) or layout_of(x.settled) != layout_of(before):
            raise ValueError(
                f"a {eqn.primitive.name} computes {before!r} anew at each step, which would round "
                "old entries again; write with dynamic_update_slice, .at[].set or jnp.where"
            )
        return x.settled

    return list(map(like, new, old))
