"""What each array primitive does with a `QArray`.

A rule takes the equation and its operands. It returns None to have them dequantized instead.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels.conv import quantized_conv
from jaxq._kernels.dimensions import Dimensions
from jaxq._ops.matmul import Operand, dot_general
from jaxq._qarray import structure
from jaxq._qarray.parts import WIDE_FLOATS
from jaxq._qarray.qarray import QArray, relayout
from jaxq._qarray.sharding import leaf_shardings
from jaxq._transforms.jaxprs import Equation, bind, result_of


def _dot_general(eqn: Equation, left: Operand, right: Operand) -> jax.Array | None:
    dtype = result_of(eqn).dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    dims = Dimensions(*map(tuple, (*contracted, *batch)))
    return dot_general(left, right, dims, eqn.params["precision"], dtype)


def _convolve(eqn: Equation, x: Operand, kernel: Operand) -> jax.Array | None:
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    if isinstance(x, QArray) or not isinstance(kernel, QArray) or groups > 1:
        return None
    return quantized_conv(x, kernel, tuple(eqn.params.items()))


def _gather(eqn: Equation, q: QArray, indices: jax.Array) -> QArray | None:
    params = eqn.params
    if params["fill_value"] is not None and not math.isnan(params["fill_value"]):
        return None
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    return structure.gather(q, indices, numbers, sizes, params["mode"])


def _convert(eqn: Equation, q: QArray) -> QArray | None:
    dtype = eqn.params["new_dtype"]
    return relayout(q, dtype=dtype) if dtype.name in WIDE_FLOATS else None


def _reshape(eqn: Equation, q: QArray) -> QArray | None:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        q = q.transpose(eqn.params["dimensions"])
    return structure.reshape(q, result_of(eqn).shape)


def _broadcast(eqn: Equation, q: QArray) -> QArray | None:
    axes = eqn.params["broadcast_dimensions"]
    return structure.broadcast(q, eqn.params["shape"], axes) if list(axes) == sorted(axes) else None


def _cut(q: QArray, axis: int, start: int | jax.Array, size: int) -> QArray:
    if size == q.shape[axis]:
        return q
    q = structure.regular(q)
    unit = structure.alignment(q, axis)
    if unit > 1 and (not isinstance(start, int) or start % unit):
        q = structure.split_blocks(q, [axis])
    return structure.slice_axis(q, axis, start, size)


def _slice(eqn: Equation, q: QArray) -> QArray | None:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        return None
    for axis, start in enumerate(eqn.params["start_indices"]):
        q = _cut(q, axis, int(start), result_of(eqn).shape[axis])
    return q


def _dynamic_slice(eqn: Equation, q: QArray, *starts: jax.Array) -> QArray:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        q = _cut(q, axis, jnp.clip(start, 0, q.shape[axis] - size), size)
    return q


def _split(eqn: Equation, q: QArray) -> list[QArray]:
    sizes = list(map(int, eqn.params["sizes"]))
    return [_cut(q, eqn.params["axis"], sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _unstack(eqn: Equation, q: QArray) -> list[QArray | None] | None:
    axis, shape = eqn.params["axis"], result_of(eqn).shape
    pieces = [structure.reshape(_cut(q, axis, i, 1), shape) for i in range(q.shape[axis])]
    return None if any(piece is None for piece in pieces) else pieces


def _on_each_leaf(eqn: Equation, q: QArray) -> QArray:
    return jax.tree.map(lambda leaf: bind(eqn, [leaf]), q)


def _constrain(eqn: Equation, q: QArray) -> QArray:
    return lax.with_sharding_constraint(q, leaf_shardings(q, eqn.params["sharding"]))


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolve,
    "gather": _gather,
    "convert_element_type": _convert,
    "transpose": lambda eqn, q: q.transpose(eqn.params["permutation"]),
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
    "copy": _on_each_leaf,
    "name": _on_each_leaf,
    "stop_gradient": lambda eqn, q: lax.stop_gradient(q),
    "sharding_constraint": _constrain,
}
