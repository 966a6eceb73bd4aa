"""What the fused matmul kernels ask of a problem."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq._formats.format import element_of
from jaxq._kernels.matrices import Form, abstract_stack, as_matrices, row_count
from jaxq._kernels.operations import Problem
from jaxq._kernels.pallas.backends import why_no_gpu_kernels
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

_SMALLEST_GROUP = 8


class Sizes(NamedTuple):
    """Of each matrix. `group` is as in `group_of`."""

    rows: int
    length: int
    channels: int
    group: int


def why_not(problem: Problem) -> str | None:
    if reason := problem.why_not_local or (problem.platform == "cuda" and why_no_gpu_kernels()):
        return reason
    if jnp.float64 in (problem.x.dtype, problem.w.dtype):
        return "it accumulates in float32, so cast float64 operands"
    if not problem.x.size or not problem.w.size:
        return "the product is empty"
    if element_of(problem.w.format).learned:
        return "it has no learned tables, so use NF4"
    q, axis = abstract_stack(problem.w, problem.op.dims)
    if q is None:
        return "flattening it into a matrix breaks its blocks, so use ones that divide their axis"
    axis += q.ndim - 2
    is_packed = element_of(q.format).bits < 8
    if group_of(q, axis) < _SMALLEST_GROUP or (is_packed and structure.packed_axis(q) != axis):
        return f"quantize it along the contracted axis, in multiples of {_SMALLEST_GROUP}"
    return None


def sizes(problem: Problem) -> Sizes:
    q, axis = abstract_stack(problem.w, problem.op.dims)
    assert q is not None
    rows = row_count(problem.x, problem.op.dims)
    return Sizes(rows, q.shape[axis - 2], q.shape[-1 - axis], group_of(q, axis - 2))


def group_of(q: QArray, axis: int) -> int:
    """The longest power of two of entries that always share a scale."""
    return math.gcd(q.block_shape[axis] if structure.grid_shape(q)[axis] > 1 else 0, 1 << 10)


def for_each_matrix(form: Form, problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    def mapped(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        return jax.vmap(lambda x, q: mapped(x, q, axis))(x, q) if x.ndim > 2 else form(x, q, axis)

    return as_matrices(mapped, x, w, problem.op.dims)
