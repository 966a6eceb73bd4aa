"""A convolution of two integer QArrays, on their bytes."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels import narrow
from jaxq._kernels.decode import affine, scaled_by_both
from jaxq._kernels.operations import Conv, Kernel, Problem
from jaxq._numerics import blocks
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray


def _why_not(problem: Problem) -> str | None:
    x, w, numbers = problem.x, problem.w, problem.op.numbers
    if not narrow.are_integers(x, w):
        return "both operands must be integers"
    for q, (_, *summed) in ((x, numbers.lhs_spec), (w, numbers.rhs_spec)):
        if any(structure.grid_shape(q)[a] != 1 for a in summed):
            return "each example, and each output feature, must have just one scale"
    if math.prod(w.shape[a] for a in numbers.rhs_spec[1:]) > narrow.LONGEST_INTEGER_SUM:
        return "its sums could overflow an int32"
    return narrow.why_not_plain(problem)


def _run(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """Expanded as `narrow` expands a dot. Padding stays zero, as it is in the ones too."""
    op = problem.op
    params = dict(op.params) | {"preferred_element_type": jnp.dtype("int32"), "precision": None}
    examples, outputs = op.numbers.lhs_spec[0], op.numbers.rhs_spec[0]
    rows, features, *_ = op.numbers.out_spec

    def convolve(left: jax.Array, right: jax.Array) -> jax.Array:
        return lax.conv_general_dilated_p.bind(left, right, **params)

    def ones(q: QArray, axis: int, length: int) -> jax.Array:
        return jnp.ones([length if a == axis else n for a, n in enumerate(q.shape)], jnp.int8)

    def window_sums(left: jax.Array) -> jax.Array:
        sums = convolve(left, ones(w, outputs, op.groups))
        return jnp.repeat(sums, w.shape[outputs] // op.groups, features)

    def on_result(q: QArray, axis: int, to: int, grid: jax.Array) -> jax.Array:
        each = blocks.spread(grid.ravel(), (q.block_shape[axis],), (q.shape[axis],))
        return jnp.expand_dims(each, [a for a in range(x.ndim) if a != to])

    def of_x(grid: jax.Array) -> jax.Array:
        return on_result(x, examples, rows, grid)

    def of_w(grid: jax.Array) -> jax.Array:
        return on_result(w, outputs, features, grid)

    (a, a_zero), (b, b_zero) = narrow.signed_bytes(x), narrow.signed_bytes(w)

    def times_weight(left: jax.Array) -> jax.Array:
        return convolve(left, b) - (0 if b_zero is None else of_w(b_zero) * window_sums(left))

    y = times_weight(a)
    if a_zero is not None:
        y -= of_x(a_zero) * times_weight(ones(x, examples, 1))
    left, right = affine(x, 1).map(of_x), affine(w, 1).map(of_w)
    return scaled_by_both(y.astype(jnp.float32) * left.first * right.first, left.last, right.last)


# XLA compiles only the integer convolutions that match one of cuDNN's patterns for a GPU.
INTEGER_CONV = Kernel(
    "integer_conv", (None, "xla"), ("cpu", "tpu"), _why_not, _run, Conv, narrow=True
)
