"""The product in plain XLA operations, for whatever no other kernel takes."""

import jax
import jax.numpy as jnp

from jaxq._kernels.decode import affine, weights
from jaxq._kernels.operations import Conv, Dot, Kernel, Problem
from jaxq._numerics import blocks
from jaxq._numerics.meshes import whole_along
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, to_array, with_dtype


def on_floats(op: Dot | Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    if isinstance(op, Dot):  # accumulate in at least float32
        op = op._replace(dtype=jnp.promote_types(op.dtype, jnp.float32))
    return op.on_floats(x, w)


def _for_each_entry(grid: jax.Array, w: QArray) -> jax.Array:
    """Short last blocks are indexed: to cut off their padding, XLA would move the result."""
    block = list(w.block_shape)
    for axis, (length, extent) in enumerate(zip(w.shape, w.block_shape, strict=True)):
        if length > extent and length % extent:
            index, block[axis] = jnp.arange(length) // extent, 1
            grid = whole_along(grid, axis).take(index, axis, mode="clip")
    return blocks.spread(grid, tuple(block), w.shape)


def _run(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    op, w = problem.op, with_dtype(w, problem.weight_dtype)
    if isinstance(op, Dot):
        x = x.astype(problem.operand_dtype)
    if not w.size or any(map(jax.export.is_symbolic_dim, w.shape)):
        return on_floats(op, x, to_array(w))
    if not problem.partitioned:
        return on_floats(op, x, weights(w, affine(w)).astype(w.dtype))
    # Blocks may straddle shards. To cut the codes into blocks, XLA would then move them.
    grids = affine(w).map(lambda grid: _for_each_entry(grid, w))
    entries = structure.with_extents(w, dict.fromkeys(range(w.ndim), 1))
    # Shards' sums cross the network in the result's dtype, as those of floats do.
    return op.on_floats(x, weights(entries, grids).astype(w.dtype))


PORTABLE = Kernel("portable", (None, "xla"), None, lambda _: None, _run, (Dot, Conv))
