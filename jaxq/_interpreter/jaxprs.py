"""Reading and rebinding equations."""

from collections.abc import Sequence
from typing import Any

from jaxq._jax_internals import (  # noqa: F401
    INLINABLE,
    OPAQUE_CALLS,
    AnyJaxpr,
    Equation,
    bind,
    bodies_of,
    body_of,
    context_of,
    is_recomputed,
    open_jaxpr,
    operand_of,
    result_of,
    results_of,
    scan_counts,
    shard_map_options,
    source_of,
    transforms_of,
    warn_at,
)


def depth_first(jaxpr: Any) -> Sequence[int]:
    """An order of the equations that finishes each result before it starts on the next."""
    if jaxpr.effects:
        return range(len(jaxpr.eqns))
    makers = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    order: dict[int, None] = {}
    pending = [makers[id(var)] for var in reversed(jaxpr.outvars) if id(var) in makers]
    while pending:
        needed = (makers.get(id(var)) for var in reversed(jaxpr.eqns[pending[-1]].invars))
        if missing := [i for i in needed if i is not None and i not in order]:
            pending += missing
        else:
            order[pending.pop()] = None
    return list(order)
