"""Lowers the quantized product: to a kernel on one device, and on a mesh to one for each shard."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.interpreters import mlir

from jaxq._kernels import native_library
from jaxq._kernels.operations import Dot, Problem
from jaxq._kernels.per_shard import per_shard
from jaxq._kernels.registry import Implementation, choose
from jaxq._numerics.meshes import is_distributed, mesh_shape_of, shape_of
from jaxq._numerics.platforms import platform_named
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, is_qarray


def lower(
    platform: str | None, ctx: Any, *args: Any, tree: Any, op: Any, implementation: Any
) -> Any:
    module = ctx.module_context
    count = getattr(module.axis_context, "num_devices", 1)  # shard_map's context has none
    x, _, w, _ = shape_of(tree.unflatten(ctx.avals_in))
    platform, exported = platform or module.platforms[0], module.lowering_parameters.for_export
    if isinstance(op, Dot):
        op = op._replace(precision=platform_named(platform).precision(op.precision))
    problem = Problem(op, x, w, platform, count > 1, exported)
    devices = _devices(problem, module.backend, count)

    def run(*leaves: jax.Array) -> jax.Array:
        x, unrounded, w, view = tree.unflatten(leaves)
        if devices:
            shape = mesh_shape_of(leaves)
            shape = shape if math.prod(shape) == count else (count,)
            return _on_mesh(problem, implementation, shape, x, w)
        whole = problem._replace(partitioned=problem.partitioned or is_distributed(leaves))
        kernel = choose(whole, implementation)
        return kernel.solve(whole._replace(view=view, unrounded=unrounded), x, w).astype(op.dtype)

    if devices and module.axis_context.device_assignment is None:
        # `custom_partitioning` needs one, and JAX supplies it only if it sees that in the jaxpr.
        # There it would rule out `jax.export`, `vmap`, and programs with two meshes.
        axis_context = dataclasses.replace(module.axis_context, device_assignment=devices)
        ctx = ctx.replace(module_context=module.replace(axis_context=axis_context))
    return mlir.lower_fun(run, multiple_results=False)(ctx, *args)


def _devices(problem: Problem, backend: Any, count: int) -> tuple[Any, ...]:
    """Stand-ins for the mesh's devices, of which only positions matter, if it can run by shard."""
    if count == 1 or problem.exported or backend is None or not isinstance(problem.op, Dot):
        return ()
    if not platform_named(problem.platform).custom_partitioning:
        return ()
    if problem._replace(partitioned=False).why_not_local or backend.device_count() < count:
        return ()
    has_work = all(x.ndim and x.size for x in (problem.x, problem.w))
    return tuple(backend.devices()[:count]) if has_work else ()


def _on_mesh(
    problem: Problem, implementation: Implementation, mesh_shape: Any, x: Any, w: QArray
) -> jax.Array:
    """Partial sums are added in the result's dtype, as XLA adds those of floats."""
    op = problem.op
    if problem.platform == "cpu":  # a program from JAX's persistent cache chooses no kernel
        native_library.library()

    def solve(implementation: Implementation, partitioned: bool, x: Any, w: QArray) -> jax.Array:
        part = problem._replace(x=shape_of(x), w=shape_of(w), partitioned=partitioned)
        return choose(part, implementation).solve(part, x, w).astype(op.dtype)

    return per_shard(
        functools.partial(solve, implementation, False),
        functools.partial(solve, None, True),
        [structure.without_order(x) if is_qarray(x) else x, w],
        op.dims.labels(x.ndim, w.ndim),
        mesh_shape,
        f"{op} {implementation!r}",
    )
