"""Convolutions on a CPU, from the inputs that lie at each place in the window.

Side by side, they are rows for the native kernels (im2col). A depthwise convolution is their sum.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._kernels import low_precision, native
from jaxq._kernels.decode import DECODED_LEAVES
from jaxq._kernels.operations import (
    Conv,
    Dimensions,
    Kernel,
    Problem,
    as_stack,
    why_not_one_table,
)
from jaxq._numerics import blocks
from jaxq._numerics.scales import total_scale
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, to_array

_FEWEST_FEATURES, _FEWEST_OUTPUTS = 128, 16
_LARGEST_WINDOW = 128  # each place is an operation to compile


def _sizes(problem: Problem) -> tuple[int, int, int]:
    """The outputs and the features of one group, and the places in the window."""
    outputs, features, *window = (problem.w.shape[a] for a in problem.op.numbers.rhs_spec)
    return outputs // problem.op.groups, features, math.prod(window)


def _why_not_windows(problem: Problem) -> str | None:
    if reason := problem.why_not_local:
        return reason
    if not math.prod(problem.op.result_shape(problem.x.shape, problem.w.shape)):
        return "its result is empty"
    return "its window is too large" if _sizes(problem)[2] > _LARGEST_WINDOW else None


def _why_not_native(problem: Problem) -> str | None:
    if reason := _why_not_windows(problem) or native.why_not_here(problem):
        return reason
    if problem.op.is_transposed:
        return "its rows would be mostly zeros"
    if problem.op.groups > 1 and _sizes(problem)[0] < _FEWEST_OUTPUTS:
        return "its groups would not fill a vector"
    stack = jax.eval_shape(lambda w: _stack(problem.op, w), problem.w)
    return "its blocks do not survive flattening" if stack is None else why_not_one_table(stack)


def _why_not_floats(problem: Problem) -> str | None:
    if reason := _why_not_native(problem):
        return reason
    (outputs, _, places), op = _sizes(problem), problem.op
    rows = math.prod(op.result_shape(problem.x.shape, problem.w.shape)) // (outputs * op.groups)
    return "its rows would be larger than its weight" if places > 1 and rows > outputs else None


def _why_not_integers(problem: Problem) -> str | None:
    if reason := low_precision.why_not_integer_sums(problem) or _why_not_native(problem):
        return reason
    _, features, places = _sizes(problem)
    if places == 1 and features < _FEWEST_FEATURES:
        return "floats are faster for a pointwise convolution with few features"
    return None


def _why_not_depthwise(problem: Problem) -> str | None:
    is_depthwise = _sizes(problem)[1] == 1 < problem.op.groups
    return _why_not_windows(problem) if is_depthwise else "it is not depthwise"


def _windows(problem: Problem, x: jax.Array, fill: jax.Array | None = None) -> list[jax.Array]:
    """The inputs [examples, *positions, groups, features] at each place. `fill` stands for zero."""
    op, params = problem.op, dict(problem.op.params)
    examples, features, *positions = op.numbers.lhs_spec
    x = x.transpose(examples, *positions, features)
    x = x.reshape(*x.shape[:-1], op.groups, -1)
    spaced = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((*ends, n - 1) for ends, n in spaced), (0, 0, 0), (0, 0, 0)]
    padded = lax.pad(x, x.dtype.type(0), config)
    if fill is not None:
        is_input = lax.pad(jnp.ones((1, *x.shape[1:-2], 1, 1), bool), False, config)
        padded = jnp.where(is_input, padded, fill.astype(x.dtype))
    window = [problem.w.shape[a] for a in op.numbers.rhs_spec[2:]]
    if math.prod(window) > 1:  # or XLA pads, and quantizes, again for each place
        padded = lax.optimization_barrier(padded)
    steps, strides = np.array(params["rhs_dilation"], int), params["window_strides"]
    spans = np.array(padded.shape[1:-2], int) - (np.array(window, int) - 1) * steps
    starts = (np.array(place, int) * steps for place in itertools.product(*map(range, window)))
    return [padded[:, *map(slice, start, start + spans, strides)] for start in starts]


def _as_result(op: Conv, y: jax.Array) -> jax.Array:
    """From [examples, *positions, groups, outputs]."""
    examples, features, *positions = op.numbers.out_spec
    return y.reshape(*y.shape[:-2], -1).transpose(np.argsort([examples, *positions, features]))


def _input_axis(op: Conv) -> int:
    """That of the weight's matrices, which is 1 if it has to be transposed anyway."""
    outputs, features, *window = op.numbers.rhs_spec
    return int([*window, features, outputs] != sorted(op.numbers.rhs_spec))


def _stack(op: Conv, w: QArray) -> QArray | None:
    """A matrix for each group, with the features last among its inputs, as the rows have them."""
    (outputs, features, *window), axis = op.numbers.rhs_spec, _input_axis(op)
    if axis and [outputs, *window, features] != sorted(op.numbers.rhs_spec):
        w = w.transpose(outputs, *window, features)
    q = as_stack(w, Dimensions((), tuple(range(axis, axis + w.ndim - 1))))[0]
    if q is None or op.groups == 1:
        return q
    width = q.shape[1 - axis] // op.groups
    shape = (op.groups, width, q.shape[1]) if axis else (q.shape[0], op.groups, width)
    q = structure.reshape(q, shape)
    return q and structure.split_blocks(q if axis else q.transpose(1, 0, 2), [0])


def _times_stack(problem: Problem, rows: list[Any], w: QArray, is_integer: bool) -> jax.Array:
    """`rows` are the inputs, and any scales and zero points, each like a result of `_windows`."""
    op, stack, axis = problem.op, _stack(problem.op, w), _input_axis(problem.op)
    assert stack is not None
    *positions, length = rows[0].shape
    if is_integer and structure.packed_axis(stack) not in (None, stack.ndim - 2 + axis):
        stack = structure.unpacked(stack)

    def by_group(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (*positions, x.shape[-1]))
        return x.reshape(-1, op.groups, x.shape[-1]).swapaxes(0, 1)

    matrices = native.Matrices(stack, axis)
    options = native.options_for(problem, matrices, group=8 * length * is_integer)
    (y,) = native.call(jax.tree.map(by_group, rows), [matrices], options)
    return _as_result(op, y.swapaxes(0, 1).reshape(*positions, -1))


def _on_floats(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    rows = jnp.concatenate(_windows(problem, x), -1).astype(jnp.float32)
    return _times_stack(problem, [rows, None, None], w, is_integer=False)


def _on_integers(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    op, (values, zero_point) = problem.op, low_precision.signed_bytes(x)
    examples, features, *positions = op.numbers.lhs_spec

    def for_each_sum(grid: jax.Array) -> jax.Array:
        grid = grid.transpose(examples, features, *positions)
        block = x.block_shape[examples], -(-x.block_shape[features] // _sizes(problem)[1])
        grid = blocks.spread(grid.reshape(grid.shape[:2]), block, (x.shape[examples], op.groups))
        return jnp.expand_dims(grid, (*range(1, x.ndim - 1), -1))

    scale = total_scale(leaves_of(x).scale, leaves_of(x).tensor_scale, x.format)
    scale, zero_point = jax.tree.map(for_each_sum, (scale, zero_point))
    rows = jnp.concatenate(_windows(problem, values, zero_point), -1)
    return _times_stack(problem, [rows, scale, zero_point], w, is_integer=True)


def _depthwise(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    """XLA fuses this into one loop, which is some twenty times as fast as its convolution."""
    op, dtype = problem.op, jnp.promote_types(x.dtype, jnp.float32)
    outputs, features, *window = op.numbers.rhs_spec
    taps = to_array(w).astype(dtype).transpose(*window, features, outputs)
    taps = lax.optimization_barrier(taps.reshape(-1, op.groups, _sizes(problem)[0]))
    terms = [each * taps[i] for i, each in enumerate(_windows(problem, x.astype(dtype)))]
    return _as_result(op, lax.optimization_barrier(sum(terms[1:], terms[0])))


_NATIVE = (None, "native"), ("cpu",)
INTEGER = Kernel(
    "native_integer_conv",
    *_NATIVE,
    low_precision.INTEGER_LEAVES,
    _why_not_integers,
    _on_integers,
    Conv,
    quantized_input=True,
)
FLOAT = Kernel("native_conv", *_NATIVE, native.LEAVES, _why_not_floats, _on_floats, Conv)
DEPTHWISE = Kernel(
    "cpu_depthwise", (None, "xla"), ("cpu",), DECODED_LEAVES, _why_not_depthwise, _depthwise, Conv
)
