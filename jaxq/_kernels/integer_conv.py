"""A convolution of two integer QArrays, on their bytes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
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
    (_, features, *positions), (_, *summed) = numbers.lhs_spec, numbers.rhs_spec
    width, *window = (w.shape[a] for a in summed)
    cuts_groups = x.block_shape[features] % width
    grids = [structure.grid_shape(q)[a] for q, axes in ((x, positions), (w, summed)) for a in axes]
    if set(grids) != {1} or (cuts_groups and structure.grid_shape(x)[features] != 1):
        return "each sum must have just one scale on each side"
    if width * math.prod(window) > narrow.LONGEST_INTEGER_SUM:
        return "its sums could overflow an int32"
    is_depthwise = width == 1 < problem.op.groups
    if problem.platform == "cpu" and (len(window) > 2 or math.prod(window) == 1 or is_depthwise):
        return "on a CPU, XLA is faster with floats if it is pointwise, depthwise or 3-D"
    return narrow.why_not_plain(problem)


def _convolve(op: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    """In 2-D, with features last and no dilated input. On a CPU any other is up to 50x slower."""
    params, (lhs, rhs, out) = dict(op.params), op.numbers
    added, ndim = max(4 - x.ndim, 0), max(x.ndim, 4)
    x, w = x.transpose(lhs[0], *lhs[2:], lhs[1]), w.transpose(*rhs[2:], rhs[1], rhs[0])
    x = lax.pad(x, jnp.int8(0), [(0, 0, n - 1) for n in (1, *params["lhs_dilation"], 1)])
    x, w = _in_row_major_order(x), _in_row_major_order(w)
    images, kernel = (0, ndim - 1, *range(1, ndim - 1)), (ndim - 1, ndim - 2, *range(ndim - 2))
    y = lax.conv_general_dilated(
        jnp.expand_dims(x, range(1, 1 + added)),
        jnp.expand_dims(w, range(added)),
        (1,) * added + params["window_strides"],
        ((0, 0),) * added + params["padding"],
        rhs_dilation=(1,) * added + params["rhs_dilation"],
        dimension_numbers=lax.ConvDimensionNumbers(images, kernel, images),
        feature_group_count=op.groups,
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32,
    )
    y = lax.optimization_barrier(y).squeeze(range(1, 1 + added))
    return y.transpose(np.argsort([out[0], *out[2:], out[1]]))


def _in_row_major_order(x: jax.Array) -> jax.Array:
    """Or XLA makes the transpose a layout, and then widens the bytes before it copies them."""
    return lax.optimization_barrier(x.reshape(x.shape[0], -1)).reshape(x.shape)


def _run(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """Expanded as `narrow` expands a dot. Padding stays zero, as it is in the ones too."""
    op = problem.op
    examples, outputs = op.numbers.lhs_spec[0], op.numbers.rhs_spec[0]

    def ones(q: QArray, axis: int, length: int) -> jax.Array:
        return jnp.ones([length if a == axis else n for a, n in enumerate(q.shape)], jnp.int8)

    def window_sums(left: jax.Array) -> jax.Array:
        sums = _convolve(op, left, ones(w, outputs, op.groups))
        return jnp.repeat(sums, w.shape[outputs] // op.groups, op.numbers.out_spec[1])

    def of_x(grid: jax.Array) -> jax.Array:
        axis, width = op.numbers.lhs_spec[1], w.shape[op.numbers.rhs_spec[1]]
        grid = grid.transpose(examples, axis, *op.numbers.lhs_spec[2:])
        per_block = -(-x.block_shape[axis] // width) * (w.shape[outputs] // op.groups)
        block, shape = (x.block_shape[examples], per_block), (x.shape[examples], w.shape[outputs])
        return on_result(blocks.spread(grid.reshape(grid.shape[:2]), block, shape))

    def of_w(grid: jax.Array) -> jax.Array:
        return on_result(
            blocks.spread(grid.ravel(), (w.block_shape[outputs],), (w.shape[outputs],))[None]
        )

    def on_result(grid: jax.Array) -> jax.Array:
        """From [examples, outputs]."""
        return jnp.expand_dims(grid, range(2, x.ndim)).transpose(np.argsort(op.numbers.out_spec))

    (a, a_zero), (b, b_zero) = narrow.signed_bytes(x), narrow.signed_bytes(w)

    def times_weight(left: jax.Array) -> jax.Array:
        return _convolve(op, left, b) - (0 if b_zero is None else of_w(b_zero) * window_sums(left))

    y = times_weight(a)
    if a_zero is not None:
        y -= of_x(a_zero) * times_weight(ones(x, examples, 1))
    left, right = affine(x, 1).map(of_x), affine(w, 1).map(of_w)
    return scaled_by_both(y.astype(jnp.float32) * left.first * right.first, left.last, right.last)


# XLA compiles only the integer convolutions that match one of cuDNN's patterns for a GPU.
INTEGER_CONV = Kernel(
    "integer_conv", (None, "xla"), ("cpu", "tpu"), _why_not, _run, Conv, narrow=True
)
