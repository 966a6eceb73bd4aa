"""The portable kernel, which dequantizes, and two for accelerators that write no float weight.

XLA fuses neither the interleaving of codes nor any scale into a matmul, so those two avoid both.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxq._formats.format import element_of
from jaxq._kernels.decode import (
    DECODED_LEAVES,
    SCALE_LEAVES,
    affine,
    raw_values,
    rounded_to,
    scaled_by_both,
    weights,
)
from jaxq._kernels.operations import (
    Conv,
    Dot,
    Kernel,
    Problem,
    abstract_stack,
    as_matrices,
    row_count,
    why_not_one_table,
)
from jaxq._numerics import blocks, packing, tables
from jaxq._numerics.meshes import whole_along
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, to_array, with_dtype
from jaxq.dtypes import _float32 as f32

# With this few, a product waits for memory, and twice the arithmetic costs nothing.
_FEW_ROWS = 64
_PARTIAL_SUMS = 16


def on_floats(op: Dot | Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    if isinstance(op, Dot):  # accumulate in at least float32
        op = op._replace(dtype=jnp.promote_types(op.dtype, jnp.float32))
    return op.on_floats(x, w)


def _for_each_entry(grid: jax.Array, w: QArray) -> jax.Array:
    """The grid, spread to the weight's shape. Slicing off padding would make XLA move it."""
    block = list(w.block_shape)
    for axis, (length, extent) in enumerate(zip(w.shape, w.block_shape, strict=True)):
        if length > extent and length % extent:
            index, block[axis] = jnp.arange(length) // extent, 1
            grid = whole_along(grid, axis).take(index, axis, mode="clip")
    return blocks.spread(grid, tuple(block), w.shape)


def _portable(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    op, w = problem.op, with_dtype(w, problem.weight_dtype)
    if isinstance(op, Dot):
        x = x.astype(problem.operand_dtype)
    has_other_leaves = leaves_of(w).side.keys() - DECODED_LEAVES
    if has_other_leaves or not w.size or any(map(jax.export.is_symbolic_dim, w.shape)):
        return on_floats(op, x, to_array(w))
    if not problem.partitioned:
        return on_floats(op, x, weights(w, affine(w)).astype(w.dtype))
    # Blocks may straddle shards. To cut the codes into blocks, XLA would then move them.
    grids = affine(w).map(lambda grid: _for_each_entry(grid, w))
    entries = structure.with_extents(w, dict.fromkeys(range(w.ndim), 1))
    # Shards' sums cross the network in the result's dtype, as those of floats do.
    return op.on_floats(x, weights(entries, grids).astype(w.dtype))


PORTABLE = Kernel("portable", (None, "xla"), None, None, lambda _: None, _portable, (Dot, Conv))


def _why_not_matrix(problem: Problem) -> str | None:
    if reason := problem.why_not_local:
        return reason
    if jnp.float64 in (problem.op.dtype, problem.x.dtype):
        return "the product is float64"
    q, axis = abstract_stack(problem.w, problem.op.dims)
    if q is None or structure.packed_axis(q) not in (None, q.ndim - 2 + axis):
        return "the weight must be a matrix, packed along the contracted axis"
    return None


def _why_not_one_row(problem: Problem) -> str | None:
    bits = element_of(problem.w.format).bits
    if reason := _why_not_matrix(problem):
        return reason
    if row_count(problem.x, problem.op.dims) > 1:
        return "it takes one row"
    q, axis = abstract_stack(problem.w, problem.op.dims)
    assert q is not None
    has_groups = structure.grid_shape(q)[axis - 2] > 1
    if 8 % bits or (has_groups and q.block_shape[axis - 2] * bits % 8):
        return "neither a code nor a group may straddle bytes"
    return why_not_one_table(q)


def _one_row(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    dtype = w.dtype if problem.rounds_weight else jnp.float32
    form = functools.partial(_multiply_and_sum, dtype)
    return as_matrices(form, x.astype(jnp.float32), w, problem.op.dims)


def _multiply_and_sum(dtype: DTypeLike, x: jax.Array, q: QArray, axis: int) -> jax.Array:
    """Takes the codes at one place in every byte at a time, with the activations that they meet."""
    k, element = q.ndim - 2 + axis, element_of(q.format)
    table = jax.tree.map(tables.per_block, leaves_of(q).table)
    q, run = structure.split_blocks(q, [q.ndim - 1 - axis]), packing.codes_per_run(element.bits)
    data, extent = leaves_of(q).data, q.block_shape[k] // run
    if structure.grid_shape(q)[k] == 1:
        extent = math.gcd(data.shape[k], _PARTIAL_SUMS)
    block = tuple(extent if a == k else 1 for a in range(q.ndim))
    data, grids = blocks.to_blocks(data, block), affine(q).map(blocks.per_block)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % run)])
    x = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, run), -2, k)

    def plane(place: int) -> jax.Array:
        top = data.astype(jnp.int8) << 8 - element.bits * (place + 1)
        values = raw_values(top, element, table)
        return rounded_to(dtype, grids.apply(values)) * blocks.to_blocks(x[..., place], block)

    terms = sum(map(plane, range(1, run)), plane(0))
    if axis:
        y = terms.sum((2 * k, 2 * k + 1))
    else:  # XLA writes the terms out if two axes of a column are summed at once
        if extent == 1:  # it also does if each thread sums one whole column
            parts = math.gcd(terms.shape[2 * k], _PARTIAL_SUMS)
            terms = terms.reshape(*terms.shape[: 2 * k], parts, -1, *terms.shape[2 * k + 2 :])
        longer = 2 * k + (terms.shape[2 * k] < terms.shape[2 * k + 1])
        y = lax.optimization_barrier(terms.sum(longer)).sum(2 * k)
    return y.reshape(*q.shape[:-2], 1, -1)


def _why_not_by_channel(problem: Problem) -> str | None:
    if reason := _why_not_matrix(problem):
        return reason
    q, axis = abstract_stack(problem.w, problem.op.dims)
    assert q is not None
    element = element_of(q.format)
    if structure.grid_shape(q)[axis - 2] > 1:
        return "it takes formats without groups"
    if problem.rounds_weight:
        return "it scales the sums, and so cannot round the weights"
    if element.name == "int8" or (element.floating and element.bits == 8):
        is_there = problem.has_dtypes(element.values_dtype)
        return None if is_there else f"{problem.platform} lacks this kind of FP8"
    if element.name != "int4" or problem.platform == "tpu" or q.shape[axis - 2] % 2:
        return "it takes int8, FP8 and, on a GPU, int4 of an even length"
    if not axis and row_count(problem.x, problem.op.dims) > _FEW_ROWS:
        return f"it takes up to {_FEW_ROWS} rows of int4 that is stored as inputs x outputs"
    return None


def _by_channel(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    """XLA fuses only a cast of the weight into a matmul, so the scales are applied to the sums."""
    dtype = problem.operand_dtype

    def dot(x: jax.Array, w: jax.Array) -> jax.Array:
        precision = problem.op.precision
        return jnp.matmul(x, w.astype(dtype), precision=precision, preferred_element_type="f4")

    def form(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        q, (x, size) = structure.split_blocks(q, [q.ndim - 1 - axis]), _normalized_rows(x)
        if element_of(q.format).bits == 8:
            y = dot(x, q.values.mT if axis else q.values)
        else:
            y = _int4_sums(dot, x, leaves_of(q).data, axis)
        grids = affine(q, unit=1)
        grids = grids.map(lambda grid: grid.reshape(*q.shape[:-2], 1, -1))
        return scaled_by_both(y * grids.first, grids.last, size)

    return as_matrices(form, x.astype(dtype), w, problem.op.dims)


def _normalized_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows whose unscaled sums cannot overflow, and the power of two that each was divided by."""
    if x.dtype == jnp.float16:
        return x, jnp.float32(1)
    peak = f32.magnitude_bits(x.astype(jnp.float32)).max(-1, keepdims=True)
    exponent = jnp.clip((peak >> f32.MANTISSA_BITS) - f32.BIAS, 1 - f32.BIAS, f32.BIAS - 1)
    return (x * f32.power_of_two(-exponent)).astype(x.dtype), f32.power_of_two(exponent)


def _int4_sums(
    dot: Callable[..., jax.Array], x: jax.Array, data: jax.Array, axis: int
) -> jax.Array:
    """In native int4, a byte's two codes lie along the last axis."""
    pairs = lax.bitcast_convert_type(data, jnp.int4)
    values = lax.optimization_barrier(lax.collapse(pairs, -2))  # without it, XLA aborts
    if axis:
        return dot(x, values.mT)
    # Even and odd inputs each meet both codes of every byte, and half the sums are dropped.
    even, odd = jnp.split(dot(jnp.concat([x[..., ::2], x[..., 1::2]], axis=-2), values), 2, -2)
    return even[..., ::2] + odd[..., 1::2]


ONE_ROW = Kernel(
    "gpu_one_row", (None, "xla"), ("cuda",), DECODED_LEAVES, _why_not_one_row, _one_row
)
BY_CHANNEL = Kernel(
    "by_channel", (None, "xla"), ("cuda", "tpu"), SCALE_LEAVES, _why_not_by_channel, _by_channel
)
