"""The one loop over a jaxpr's equations. What stands for each value is up to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from jaxq._jax_internals import AnyJaxpr, Equation, open_jaxpr

# The indices of an equation and of those that enclose it.
Position = tuple[int, ...]
# step(the equation's index, the equation, its operands) gives its results.
Step = Callable[[int, Equation, list[Any]], Sequence[Any]]


def walk(
    closed: AnyJaxpr,
    args: list[Any],
    step: Step,
    constant: Callable[[Any, Any], Any] = lambda atom, value: value,
    order: Sequence[int] | None = None,
) -> list[Any]:
    """The jaxpr's results. Each value is let go after its last use, which frees it outside `jit`.

    Args:
        closed: The jaxpr.
        args: The list is emptied, for the same reason. If it is too long, its first entries are
            skipped: a call's own operands, such as a `cond`'s index, come before its body's.
        step: Called for each equation.
        constant: What stands for a literal or a constant.
        order: The equations to run, by default all in turn.
    """
    jaxpr, consts = open_jaxpr(closed)
    order = range(len(jaxpr.eqns)) if order is None else order
    values = {var: constant(var, x) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, args[len(args) - len(jaxpr.invars) :], strict=True))
    args.clear()
    last_uses = {id(atom): index for index in order for atom in jaxpr.eqns[index].invars}
    last_uses |= {id(atom): -1 for atom in jaxpr.outvars}

    def read(atom: Any) -> Any:
        return constant(atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    def run(index: int, eqn: Equation) -> None:  # a function, so that no local outlives a step
        operands = list(map(read, eqn.invars))
        for atom in eqn.invars:
            if last_uses[id(atom)] == index and not isinstance(atom, core.Literal):
                values.pop(atom, None)
        results = zip(eqn.outvars, step(index, eqn, operands), strict=True)
        values.update({var: y for var, y in results if id(var) in last_uses})

    for index in order:
        run(index, jaxpr.eqns[index])
    return list(map(read, jaxpr.outvars))


def results_list(eqn: Equation, result: Any) -> list[Any]:
    """From what binding the equation's primitive gives."""
    return list(result) if eqn.primitive.multiple_results else [result]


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
