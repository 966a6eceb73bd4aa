"""What each array primitive does with a `QArray`.

A rule takes the equation and its operands. It returns None to have them dequantized instead.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels.conv import quantized_conv
from jaxq._kernels.dimensions import Dimensions
from jaxq._numerics.meshes import is_distributed, with_auto_axes
from jaxq._ops.matmul import Operand, dot_general
from jaxq._qarray import structure
from jaxq._qarray.parts import WIDE_FLOATS
from jaxq._qarray.qarray import QArray, is_qarray, relayout
from jaxq._qarray.sharding import leaf_shardings
from jaxq._transforms.jaxprs import Equation, bind, result_of, results_of


class Product(NamedTuple):
    dims: Dimensions
    precision: Any
    dtype: jnp.dtype


def product_of(eqn: Equation) -> Product | None:
    """What a `dot_general` of floats asks for."""
    dtype = result_of(eqn).dtype
    if eqn.primitive.name != "dot_general" or not jnp.issubdtype(dtype, jnp.floating):
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    return Product(Dimensions(*map(tuple, (*contracted, *batch))), eqn.params["precision"], dtype)


def _dot_general(eqn: Equation, left: Operand, right: Operand) -> jax.Array | None:
    product = product_of(eqn)
    return product and dot_general(left, right, *product, pallas=False)


def _convolve(eqn: Equation, x: Operand, kernel: Operand) -> jax.Array | None:
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    if isinstance(x, QArray) or not isinstance(kernel, QArray) or groups > 1:
        return None
    return quantized_conv(x, kernel, tuple((eqn.params | {"out_sharding": None}).items()))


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


def _concatenate(eqn: Equation, *pieces: Any) -> QArray | None:
    if not all(map(is_qarray, pieces)):
        return None
    return structure.concatenate(pieces, eqn.params["dimension"])


def _on_each_leaf(eqn: Equation, q: QArray) -> QArray:
    return jax.tree.map(lambda leaf: bind(eqn, [leaf]), q)


def _reshard(eqn: Equation, q: QArray) -> QArray:
    if is_distributed(q) and not any(jax.typeof(q._data).sharding.mesh.explicit_axes):
        return q  # `apply_rule` moves it on the way back to the Explicit mesh
    return jax.reshard(q, leaf_shardings(q, eqn.params["dst_sharding"]))


def _constrain(eqn: Equation, q: QArray) -> QArray:
    return lax.with_sharding_constraint(q, leaf_shardings(q, eqn.params["sharding"]))


_RULES: dict[str, Callable[..., Any]] = {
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
    "concatenate": _concatenate,
    "copy": _on_each_leaf,
    "name": _on_each_leaf,
    "stop_gradient": lambda eqn, q: lax.stop_gradient(q),
    "sharding_constraint": _constrain,
    "reshard": _reshard,
}


def on_qarrays(eqn: Equation, operands: Sequence[Any]) -> Any:
    """The result of an array operation, or None if its operands must be floats."""
    rule = _RULES.get(eqn.primitive.name)
    return apply_rule(rule, eqn, operands) if rule and any(map(is_qarray, operands)) else None


def apply_rule(rule: Callable[..., Any], eqn: Equation, operands: Sequence[Any]) -> Any:
    """`rule(eqn, *operands)`. On an Explicit mesh, results get the shardings that were traced."""

    def shardings(result: Any) -> Any:
        results = result if eqn.primitive.multiple_results else [result]
        each = [
            leaf_shardings(y, aval.sharding) if isinstance(y, QArray) else aval.sharding
            for y, aval in zip(results, results_of(eqn), strict=True)
        ]
        return each if eqn.primitive.multiple_results else each[0]

    return with_auto_axes(functools.partial(rule, eqn), tuple(operands), shardings)
