"""The quantized product as a JAX primitive.

Its kernel is chosen when it is lowered: only then are the platform, the number of devices and
`jax.export` known. So no kernel needs rules of its own for derivatives or `vmap`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxq import _jax_internals as internals
from jaxq._kernels import native
from jaxq._kernels.operations import ALONE, Conv, Dimensions, Dot, Problem, Siblings
from jaxq._kernels.per_shard import per_shard
from jaxq._kernels.registry import Implementation, choose, for_derivative, is_named
from jaxq._kernels.xla import on_floats
from jaxq._numerics.meshes import (
    is_distributed,
    is_in_shard_map,
    match_varying_axes,
    mesh_shape_of,
    shape_of,
)
from jaxq._numerics.platforms import platform_named
from jaxq._qarray import structure
from jaxq._qarray.export.lowering import Value, emit, operands_of
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    export_floats,
    is_qarray,
    to_array,
    with_dtype,
    with_stored_dtypes,
)
from jaxq._qarray.views import View

product_p = core.Primitive("quantized_product")
# Outside an export it lowers to this second primitive, whose lowerings JAX may cache.
_kernel_p = core.Primitive("quantized_kernel")


def product(
    op: Dot | Conv,
    x: Any,
    w: QArray,
    implementation: Implementation,
    view: View | None = None,
    unrounded: jax.Array | None = None,
    siblings: Siblings = ALONE,
) -> jax.Array:
    """`op` on floats or a QArray `x`, and a weight without transforms.

    `view`, `unrounded` and `siblings` are as in `Problem`.
    """
    if (stored := with_stored_dtypes(w)) is not w:
        w, view, siblings = stored, None, ALONE
    x = with_stored_dtypes(x) if is_qarray(x) else x
    if is_named(implementation):  # raise at tracing if no platform could run it
        partitioned = is_distributed((x, w)) and is_in_shard_map((x, w))
        choose(Problem(op, shape_of(x), shape_of(w), partitioned=partitioned), implementation)
    leaves, tree = jax.tree.flatten((x, unrounded, w, view, siblings))
    leaves = match_varying_axes(leaves)
    return product_p.bind(*leaves, tree=tree, op=op, implementation=implementation)


@functools.partial(jax.jit, static_argnames=("tree", "op", "implementation"))
def _compiled(*leaves: jax.Array, **params: Any) -> jax.Array:
    return product_p.bind(*leaves, **params)


@product_p.def_impl
def _run_now(*leaves: jax.Array, tree: Any, **params: Any) -> jax.Array:
    leaves, tree = _alone(leaves, tree)
    with jax.disable_jit(False):
        return _compiled(*leaves, tree=tree, **params)


def _alone(leaves: Any, tree: Any) -> tuple[Any, Any]:
    """Without the siblings, whose leaves come last."""
    *own, siblings = tree.children()
    tree = jax.tree_util.treedef_tuple([*own, jax.tree.structure(ALONE)])
    return leaves[: len(leaves) - siblings.num_leaves], tree


def _result_type(*avals: Any, tree: Any, op: Dot | Conv, implementation: Implementation) -> Any:
    x, _, w, *_ = tree.unflatten(avals)
    like = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    sharding = like.sharding.update(spec=jax.P())
    return like.update(
        shape=op.result_shape(x.shape, w.shape), dtype=op.dtype, weak_type=False, sharding=sharding
    )


def _lower(ctx: Any, *args: Any, tree: Any, op: Any, implementation: Implementation) -> Any:
    if internals.is_exporting(ctx) and not is_named(implementation):
        x, _, w, *_ = operands_of(ctx, args, tree)
        return [_export(ctx, op, x, w, implementation).ir]
    kernel = functools.partial(_kernel_p.bind, tree=tree, op=op, implementation=implementation)
    return mlir.lower_fun(kernel, multiple_results=False)(ctx, *args)


def _export(
    ctx: Any, op: Dot | Conv, x: Value | QArray, w: QArray, implementation: Implementation
) -> Value:
    """An export has no kernel: it dequantizes, and multiplies floats."""

    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        return on_floats(op, x, w).astype(op.dtype)

    platforms = internals.platforms_of(ctx)
    platform = "cpu" if "cpu" in platforms else platforms[0]
    problem = Problem(op, shape_of(x), shape_of(w), platform, exported=True)
    if implementation is not None:
        choose(problem, implementation)  # a Tuning warns that it does not apply
    x = export_floats(ctx, x) if isinstance(x, QArray) else x
    written = None
    if isinstance(op, Conv):  # IREE is some 50 times slower with any other kernel, or a fused one
        outputs, inputs, *window = op.numbers.rhs_spec
        written = (*window, inputs, outputs)
    return emit(ctx, multiply, x, export_floats(ctx, with_dtype(w, problem.weight_dtype), written))


def lower_kernel(
    platform: str | None, ctx: Any, *args: Any, tree: Any, op: Any, implementation: Any
) -> Any:
    count = internals.device_count(ctx)
    x, _, w, *_ = shape_of(tree.unflatten(ctx.avals_in))
    platform, exported = platform or internals.platforms_of(ctx)[0], internals.is_exporting(ctx)
    if isinstance(op, Dot):
        op = op._replace(precision=platform_named(platform).precision(op.precision))
    problem = Problem(op, x, w, platform, count > 1, exported)
    sharded_ctx = _runs_per_shard(problem) and internals.with_device_assignment(ctx)

    def run(*leaves: jax.Array) -> jax.Array:
        x, unrounded, w, view, siblings = tree.unflatten(leaves)
        if sharded_ctx:
            shape = mesh_shape_of(leaves)
            shape = shape if math.prod(shape) == count else (count,)
            return _on_mesh(problem, implementation, shape, x, w)
        whole = problem._replace(partitioned=problem.partitioned or is_distributed(leaves))
        kernel = choose(whole, implementation)
        others = siblings.map(
            lambda each: choose(whole._replace(w=shape_of(each[0])), implementation)
        )
        siblings = (
            siblings if {k.name for k in others.before + others.after} <= {kernel.name} else ALONE
        )
        whole = whole._replace(view=view, unrounded=unrounded, siblings=siblings)
        return kernel.solve(whole, x, w).astype(op.dtype)

    return mlir.lower_fun(run, multiple_results=False)(sharded_ctx or ctx, *args)


def _runs_per_shard(problem: Problem) -> bool:
    """Whether each device can run a kernel of its own. Otherwise XLA partitions the product."""
    if not problem.partitioned or problem.exported or not isinstance(problem.op, Dot):
        return False
    if not platform_named(problem.platform).custom_partitioning:
        return False
    has_concrete_shapes = not problem._replace(partitioned=False).why_not_local
    return has_concrete_shapes and all(x.ndim and x.size for x in (problem.x, problem.w))


def _on_mesh(
    problem: Problem, implementation: Implementation, mesh_shape: Any, x: Any, w: QArray
) -> jax.Array:
    """Partial sums are added in the result's dtype, as XLA adds those of floats."""
    op = problem.op
    if problem.platform == "cpu":  # a program from JAX's persistent cache chooses no kernel
        native.library()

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


product_p.def_abstract_eval(_result_type)
_kernel_p.def_abstract_eval(_result_type)
internals.register_uncached_lowering(product_p, _lower)
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(_kernel_p, functools.partial(lower_kernel, _platform), _platform)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, op: Any, implementation: Any
) -> tuple[jax.Array, Any]:
    """The product is linear in each operand's floats."""
    primals, tree = _alone(primals, tree)
    (x, _, w, view, _), terms = tree.unflatten(primals), []
    split, end = _boundaries(tree)

    def change_in(operand: Any, changes: Sequence[Any]) -> jax.Array | None:
        if all(type(change) is ad.Zero for change in changes):
            return None
        change = jax.tree.unflatten(jax.tree.structure(operand), map(ad.instantiate_zeros, changes))
        return jax.jvp(to_array, (operand,), (change,))[1] if is_qarray(operand) else change

    if (dx := change_in(x, tangents[: len(jax.tree.leaves(x))])) is not None:
        if isinstance(op, Dot):
            terms.append(product(op, dx, w, for_derivative(implementation), view))
        elif pointwise := op.as_dot(w.shape):
            terms.append(pointwise[1](product(pointwise[0], dx, w, for_derivative(implementation))))
        else:
            terms.append(jax.checkpoint(lambda dx, w: op.on_floats(dx, to_array(w)))(dx, w))
    if (dw := change_in(w, tangents[split:end])) is not None:
        terms.append(op.on_floats(as_floats(x), dw))
    y = product_p.bind(*primals, tree=tree, op=op, implementation=implementation)
    return y, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(y).to_tangent_aval())


def _transpose(
    cotangent: Any, x: Any, *leaves: Any, tree: Any, op: Dot, implementation: Any
) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(leaves))
    _, _, w, view, _ = tree.unflatten([x, *leaves])
    dims, ndim = op.dims, x.aval.ndim
    kept = dims.x_batch + dims.x_free(ndim)
    outputs, batch = range(len(kept), cotangent.ndim), range(len(dims.x_batch))
    back = Dimensions(tuple(outputs), dims.w_free(w.ndim), tuple(batch), dims.w_batch)
    dx = product(Dot(back, op.precision, x.aval.dtype), cotangent, w, implementation, view)
    return [dx.transpose(np.argsort([*kept, *dims.x_inputs])), *[None] * len(leaves)]


def _batch(
    leaves: Sequence[Any], axes: Sequence[int | None], *, tree: Any, op: Any, implementation: Any
) -> tuple[jax.Array, int | None]:
    """A mapped axis of `x` adds rows. One of the weight becomes a batch axis of the dot."""
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    split, end = _boundaries(tree)
    if any(axis is not None for axis in axes[split:]):
        pairs, tree = _alone(pairs, tree)
        leaves, axes = zip(*pairs, strict=True)
    if all(axis is None for axis in axes):
        return product_p.bind(*leaves, tree=tree, op=op, implementation=implementation), None
    maps_weight = any(axis is not None for axis in axes[split:])
    x, unrounded, w, view, siblings = tree.unflatten(
        batching.bdim_at_front(leaf, axis, size) if i < (end if maps_weight else split) else leaf
        for i, (leaf, axis) in enumerate(pairs)
    )
    if view is not None and maps_weight:  # its index is the last leaf
        index, maps_stack = batching.bdim_at_front(*pairs[-1], size), set(axes[end:-1]) != {None}
        view = None if maps_stack else dataclasses.replace(view, index=index)
    if isinstance(op, Conv):
        if maps_weight:
            return jax.vmap(op.on_floats)(as_floats(x), to_array(w)), 0
        before, after = op.numbers.lhs_spec[0], op.numbers.out_spec[0]
        y = product(op, _as_more_examples(x, before), w, implementation)
        return y.reshape(*y.shape[:after], size, x.shape[before + 1], *y.shape[after + 1 :]), after
    x_contracted, w_contracted, x_batch, w_batch = (tuple(a + 1 for a in part) for part in op.dims)
    if maps_weight:
        dims, axis = Dimensions(x_contracted, w_contracted, (0, *x_batch), (0, *w_batch)), 0
    else:
        dims, axis = op.dims._replace(x_contracted=x_contracted, x_batch=x_batch), len(x_batch)
    return product(op._replace(dims=dims), x, w, implementation, view, unrounded, siblings), axis


def _as_more_examples(x: Any, axis: int) -> Any:
    """Merges a convolution's mapped first axis into its batch axis."""
    if not is_qarray(x) or not x.size:
        return lax.collapse(jnp.moveaxis(as_floats(x), 0, axis), axis, axis + 2)
    x = structure.split_blocks(x, [0, axis + 1])
    x = x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))
    shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return structure.reshape(x, shape)


def _boundaries(tree: Any) -> tuple[int, int]:
    """Where the weight's leaves start and end."""
    x, unrounded, w, *_ = (child.num_leaves for child in tree.children())
    return x + unrounded, x + unrounded + w


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
