"""Reading and rebinding equations, whose parameters differ between versions of JAX."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util

Equation = core.JaxprEqn
# An inner jaxpr is a ClosedJaxpr on JAX 0.10 and a Jaxpr, which can hold constants, later.
AnyJaxpr = Any

# Calls whose value is that of their body, run once, and those whose body cannot be followed.
INLINABLE = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
OPAQUE_CALLS = {"pallas_call", "mpmd_map", "ffi_call", "custom_partitioning", "pure_callback"}


def open_jaxpr(jaxpr: AnyJaxpr) -> tuple[Any, Any]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def body_of(eqn: Equation) -> AnyJaxpr:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def result_of(eqn: Equation) -> Any:
    """The shape and dtype of the first result."""
    return eqn.outvars[0].aval


def operand_of(eqn: Equation, index: int = 0) -> Any:
    return eqn.invars[index].aval


def results_of(eqn: Equation) -> list[Any]:
    return [var.aval for var in eqn.outvars]


def bodies_of(eqn: Equation) -> list[tuple[tuple[int, ...], AnyJaxpr]]:
    """Those that give its results, each with what it adds to a site's position."""
    if eqn.primitive.name == "cond":
        return [((i,), branch) for i, branch in enumerate(eqn.params["branches"])]
    if eqn.primitive.name == "while":
        return [((1,), eqn.params["body_jaxpr"])]
    is_call = eqn.primitive.name in (*INLINABLE, "scan", "shard_map")
    return [((), body_of(eqn))] if is_call else []


def transforms_of(eqn: Equation) -> list[str]:
    """The transformations that it was traced under, outermost first, such as transpose and jvp."""
    entries = eqn.source_info.name_stack.stack
    return [entry.name for entry in entries if type(entry).__name__ == "Transform"]


def is_recomputed(eqn: Equation) -> bool:
    """For an equation in the backward pass of `jax.checkpoint`, which puts it in this scope."""
    return any(entry.name == "rematted_computation" for entry in eqn.source_info.name_stack.stack)


def source_of(eqn: Equation) -> str:
    """The user's call stack."""
    return source_info_util.summarize(eqn.source_info, num_frames=100)


def warn_at(eqn: Equation, text: str) -> None:
    """At the user's line that made the equation."""
    place = re.match(r"(.*?):(\d+)", source_info_util.summarize(eqn.source_info))
    file, line = place.groups() if place else ("<unknown>", 0)
    warnings.warn_explicit(text, UserWarning, file, int(line))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_options(eqn: Equation) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that made this equation."""
    options = {name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": eqn.params["newly_manual_axes"]}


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


def bind(eqn: Equation, operands: Sequence[Any]) -> Any:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    return eqn.primitive.bind(*functions, *operands, **params)


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """Keeps the user's source lines, scope names and settings on what is bound inside."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield
