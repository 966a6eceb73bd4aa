"""Integer convolutions in the native kernels, as each window's inputs times a matrix (im2col)."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._kernels import low_precision, native
from jaxq._kernels.operations import Conv, Dimensions, Kernel, Problem, as_stack
from jaxq._numerics import blocks
from jaxq._numerics.scales import total_scale
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of

_FEWEST_FEATURES = 128


def _why_not(problem: Problem) -> str | None:
    op, x, w = problem.op, problem.x, problem.w
    if not low_precision.are_integers(x, w) or op.groups > 1:
        return "both operands must be integers, and the features in one group"
    sides = (x, op.numbers.lhs_spec[1:]), (w, op.numbers.rhs_spec[1:])
    if any(structure.grid_shape(q)[a] != 1 for q, axes in sides for a in axes):
        return "each sum must have just one scale on each side"
    if reason := native.why_not(problem):
        return reason
    _, features, *window = (w.shape[a] for a in op.numbers.rhs_spec)
    if math.prod(window) == 1 and features < _FEWEST_FEATURES:
        return "floats are faster for a pointwise convolution with few features"
    if not math.prod(op.result_shape(x.shape, w.shape)):
        return "its result is empty"
    return None


def _matrix(op: Conv, w: QArray) -> tuple[QArray, int]:
    """With the features last among its inputs, as the patches have them."""
    outputs, features, *window = op.numbers.rhs_spec
    if [*window, features] != sorted([*window, features]):
        w, outputs = w.transpose(outputs, *window, features), 0
    dims = Dimensions((), tuple(a for a in range(w.ndim) if a != outputs))
    matrix, axis = as_stack(w, dims)
    assert matrix is not None
    if structure.packed_axis(matrix) not in (None, axis):
        matrix = structure.unpacked(matrix)
    return matrix, axis


def _patches(op: Conv, x: jax.Array, fill: jax.Array | None, window: list[int]) -> jax.Array:
    """`x` is [examples, *positions, features]. `fill` is what stands for zero in each example."""
    params = dict(op.params)
    spaced = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((*ends, n - 1) for ends, n in spaced), (0, 0, 0)]
    padded = lax.pad(x, jnp.int8(0), config)
    if fill is not None:
        is_input = lax.pad(jnp.ones((1, *x.shape[1:-1], 1), bool), False, config)
        padded = jnp.where(is_input, padded, fill.astype(jnp.int8))
    # Or XLA pads, and quantizes, again for each place in the window.
    padded = lax.optimization_barrier(padded)
    steps, strides = np.array(params["rhs_dilation"]), params["window_strides"]
    spans = np.array(padded.shape[1:-1]) - (np.array(window) - 1) * steps
    starts = (np.array(place) * steps for place in itertools.product(*map(range, window)))
    pieces = [padded[:, *map(slice, start, start + spans, strides)] for start in starts]
    return jnp.concatenate(pieces, -1)


def _run(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    op = problem.op
    lhs, rhs, out = op.numbers
    x = x.transpose(lhs[0], *lhs[2:], lhs[1])
    values, zero_point = low_precision.signed_bytes(x)
    grids = total_scale(leaves_of(x).scale, leaves_of(x).tensor_scale, x.format), zero_point
    each = (len(values), *[1] * (x.ndim - 1))
    scale, zero_point = jax.tree.map(lambda y: blocks.spread(y, x.block_shape, each), grids)
    patches = _patches(op, values, zero_point, [w.shape[a] for a in rhs[2:]])
    *positions, length = patches.shape
    grids = jax.tree.map(lambda y: jnp.broadcast_to(y, (*positions, 1)), (scale, zero_point))
    rows = jax.tree.map(lambda y: y.reshape(1, -1, y.shape[-1]), [patches, *grids])
    matrix = native.Matrices(*_matrix(op, w))
    (y,) = native.call(rows, [matrix], native.options_for(matrix, group=8 * length))
    return y.reshape(*positions, -1).transpose(np.argsort([out[0], *out[2:], out[1]]))


NATIVE_CONV = Kernel(
    "native_conv",
    (None, "native"),
    ("cpu",),
    low_precision.INTEGER_LEAVES,
    _why_not,
    _run,
    Conv,
    quantized_input=True,
)
