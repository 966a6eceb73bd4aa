"""Everything that jaxq assumes about JAX beyond its documented API.

That is the structure of equations, of tracers and of the context that a lowering rule is given.
None of it is imported from `jax._src`, but any release may change it. Each assumption has a test
in tests/test_jax_internals.py, which is the first thing to run on a new JAX.
"""

import contextlib
import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

Equation = core.JaxprEqn
# An inner jaxpr is a ClosedJaxpr on JAX 0.10 and a Jaxpr, which can hold constants, later.
AnyJaxpr = Any

# Calls whose value is that of their body, run once, and those whose body cannot be followed.
JITS = ("jit", "closed_call")
INLINABLE = {*JITS, "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
OPAQUE_CALLS = {"pallas_call", "mpmd_map", "ffi_call", "custom_partitioning", "pure_callback"}


# Equations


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
    """The inner jaxprs that compute its results, each with a path that tells it from the others."""
    if eqn.primitive.name == "cond":
        return [((i,), branch) for i, branch in enumerate(eqn.params["branches"])]
    if eqn.primitive.name == "while":
        return [((1,), eqn.params["body_jaxpr"])]
    is_call = eqn.primitive.name in (*INLINABLE, "scan", "shard_map")
    return [((), body_of(eqn))] if is_call else []


def transformations_of(eqn: Equation) -> list[str]:
    """The transformations that it was traced under, outermost first, such as transpose and jvp."""
    entries = eqn.source_info.name_stack.stack
    return [entry.name for entry in entries if type(entry).__name__ == "Transform"]


def is_backward_checkpoint(eqn: Equation) -> bool:
    """Whether it is the call that holds the backward pass of a `jax.checkpoint`."""
    return eqn.params.get("differentiated", False)


def is_recomputed(eqn: Equation) -> bool:
    """Whether it repeats the forward pass inside the backward pass of `jax.checkpoint`."""
    return any(entry.name == "rematted_computation" for entry in eqn.source_info.name_stack.stack)


def call_stack_of(eqn: Equation) -> str:
    """The user's call stack."""
    return source_info_util.summarize(eqn.source_info, num_frames=100)


def user_line(eqn: Equation) -> str | None:
    """The innermost line behind the equation that is in no installed package, if there is one."""
    libraries = os.path.dirname(os.path.dirname(jax.__file__)), os.path.dirname(__file__) + os.sep
    frames = reversed(call_stack_of(eqn).splitlines())
    return next((frame for frame in frames if not frame.startswith(libraries)), None)


def warn_at(eqn: Equation, text: str) -> None:
    """Warns at the user's line that made the equation."""
    place = re.match(r"(.*?):(\d+)", source_info_util.summarize(eqn.source_info))
    file, line = place.groups() if place else ("<unknown>", 0)
    warnings.warn_explicit(text, UserWarning, file, int(line))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def while_bounds(eqn: Equation) -> tuple[int, int]:
    """Where the constants of a loop's condition end among its operands, and then its body's."""
    return eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]


def carried(eqn: Equation) -> range:
    """Which of a loop's operands are its state, which is also its first results. Else none."""
    if eqn.primitive.name == "scan":
        consts, count = scan_counts(eqn)
        return range(consts, consts + count)
    return (
        range(while_bounds(eqn)[1], len(eqn.invars)) if eqn.primitive.name == "while" else range(0)
    )


def branch_platforms(eqn: Equation) -> Sequence[Sequence[str] | None] | None:
    """For the `cond` of `lax.platform_dependent`, each branch's. The default branch has None."""
    return eqn.params.get("branches_platforms")


def shard_map_options(eqn: Equation) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that made this equation."""
    options = {name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": eqn.params["newly_manual_axes"]}


def bind(eqn: Equation, operands: Sequence[Any]) -> Any:
    """Applies the equation's primitive to other operands."""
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


# Tracers


def mapped_axis(x: Any) -> int | None:
    """The axis that `vmap` maps over, if `x` is one of its tracers."""
    return getattr(x, "batch_dim", None)


def is_differentiated(x: Any) -> bool:
    """Whether `x` is a tracer of `jvp` or `grad`."""
    return isinstance(x, jax.core.Tracer) and hasattr(x, "tangent")


# Lowering. `ctx` is the first argument of a lowering rule.


def register_uncached_lowering(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """For a rule that looks for constants. A cached rule sees only the arguments of a function.

    If JAX drops this option, as it means to, constants will be exported as arguments are.
    """
    has_option = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if has_option else {}
    mlir.register_lowering(primitive, rule, **options)


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def platforms_of(ctx: Any) -> Sequence[str]:
    return ctx.module_context.platforms


def device_count(ctx: Any) -> int:
    """How many devices XLA partitions the program over. Inside `shard_map` that is one."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def with_device_assignment(ctx: Any) -> Any:
    """A context in which `custom_partitioning` can be lowered, or None if devices are missing.

    JAX supplies a device assignment only if the jaxpr itself has a `custom_partitioning`, which
    would rule out `jax.export`, `vmap`, and programs with two meshes. Any devices will do, since
    only their positions are read.
    """
    module, count = ctx.module_context, device_count(ctx)
    if module.backend is None or module.backend.device_count() < count:
        return None
    if module.axis_context.device_assignment is not None:
        return ctx
    devices = tuple(module.backend.devices()[:count])
    axis_context = dataclasses.replace(module.axis_context, device_assignment=devices)
    return ctx.replace(module_context=module.replace(axis_context=axis_context))


def lower_jaxpr(ctx: Any, jaxpr: AnyJaxpr, values: Sequence[Any]) -> Sequence[Any]:
    """Adds a closed jaxpr to the module, on MLIR values other than the rule's own operands."""
    inner = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *values)


def add_function(ctx: Any, name: str, types: Sequence[Any]) -> tuple[Any, Any]:
    """An empty private function in the module, and the context in which to lower its body.

    The body has concrete shapes. It must not reuse the module's cached lowerings or constants,
    which take the module's symbolic dimensions as arguments.
    """
    module = ctx.module_context
    func_op: Any = func.FuncOp  # jaxlib's stub describes another constructor
    function = func_op(name, (types, []), visibility="private", ip=module.ip)
    module.symbol_table.insert(function)
    concrete = module.replace(
        shape_poly_state=mlir.ShapePolyLoweringState((), None),
        lowering_cache={},
        cached_primitive_lowerings={},
    )
    return function, ctx.replace(module_context=concrete, dim_var_values=(), const_lowering={})


def is_staging() -> bool:
    """Whether what is bound now goes into a jaxpr, rather than running."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
