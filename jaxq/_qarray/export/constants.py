"""Finds the constant behind an MLIR value, and stores it again in a narrow type.

A QArray that is closed over reaches a lowering rule as bytes, which the model may have sliced,
reshaped or gathered. The bytes are left unused, and JAX removes them from the module.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

# store(bytes, packed axis, its length in codes) adds a constant to the module.
Store = Callable[[np.ndarray, int, int], Any]


def is_constant(value: Any) -> bool:
    return _producer(value)[0] == "constant"


def transposition(value: Any) -> list[int] | None:
    """The permutation, if the value is a transposed constant."""
    name, op = _producer(value)
    return _ints(op, "permutation") if name == "transpose" and is_constant(op.operands[0]) else None


def evaluated(value: Any) -> np.ndarray | None:
    """Its entries, if it is a constant that has at most been rearranged."""
    name, op = _producer(value)
    if name == "constant":
        try:
            return np.broadcast_to(np.asarray(op.attributes["value"]), _shape(value))
        except (BufferError, TypeError, ValueError):  # MLIR has no buffer of this dtype
            return None
    if name not in _NUMPY_RULES or not ir.ShapedType(value.type).has_static_shape:
        return None
    operands = []
    for operand in op.operands:
        if (entries := evaluated(operand)) is None:
            return None
        operands.append(entries)
    return _NUMPY_RULES[name](op, *operands)


def narrowed(value: Any, axis: int, length: int, bits: int, store: Store) -> Any:
    """Bytes that hold `length` codes on `axis`, in `store`'s type, or None if not from a constant.

    Operations that cannot be evaluated now, such as a gather, are repeated on the narrow constant.
    """
    if (data := evaluated(value)) is not None:
        return store(data, axis, length)
    name, op = _producer(value)
    if name == "select":
        return _narrowed_fill(op, axis, lambda taken: narrowed(taken, axis, length, bits, store))
    if name not in _SOURCE_AXES or (source := _SOURCE_AXES[name](op, axis)) is None:
        return None
    (operand, *others), shape = op.operands, _shape(value)
    if _shape(operand)[source] != shape[axis]:  # heads were split or joined, or the axis was cut
        if name != "reshape" or length * bits != 8 * shape[axis]:
            return None
        source_length, spare = divmod(8 * _shape(operand)[source], bits)
    else:
        source_length, spare = length, 0
    if spare or (operand := narrowed(operand, source, source_length, bits, store)) is None:
        return None
    named = (op.attributes[i] for i in range(len(op.attributes)))
    attributes = {each.name: each.attr for each in named}
    if "slice_sizes" in attributes:
        sizes = _replaced(_ints(op, "slice_sizes"), source, length)
        attributes["slice_sizes"] = mlir.dense_int_array(sizes)
    result = _type_like(operand, _replaced(shape, axis, length))
    return ir.Operation.create(op.name, [result], [operand, *others], attributes).result


def _narrowed_fill(op: Any, axis: int, narrow: Callable[[Any], Any]) -> Any:
    """The select after a gather, which zeroes whole rows where an index is out of range."""
    mask, taken, fill = op.operands
    (name, spread), zeros = _producer(mask), evaluated(fill)
    if name != "broadcast_in_dim" or zeros is None or zeros.any():
        return None
    if axis in _ints(spread, "broadcast_dimensions") or (taken := narrow(taken)) is None:
        return None
    mask = stablehlo.broadcast_in_dim(
        _type_like(mask, _shape(taken)),
        spread.operands[0],
        spread.attributes["broadcast_dimensions"],
    )
    zero = stablehlo.convert(_type_like(taken, ()), mlir.ir_constant(np.int8(0)))
    fill = stablehlo.broadcast_in_dim(taken.type, zero, mlir.dense_int_array([]))
    return stablehlo.select(mask, taken, fill)


def _producer(value: Any) -> tuple[str | None, Any]:
    if isinstance(value.owner, ir.Block):
        return None, None
    op = value.owner.operation
    return op.name.removeprefix("stablehlo."), op


def _shape(value: Any) -> list[int]:
    return list(ir.ShapedType(value.type).shape)


def _type_like(value: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, ir.ShapedType(value.type).element_type)


def _ints(op: Any, name: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def _replaced(lengths: Sequence[int], axis: int, length: int) -> list[int]:
    return [*lengths[:axis], length, *lengths[axis + 1 :]]


def _slice(op: Any, x: np.ndarray) -> np.ndarray:
    bounds = (_ints(op, name) for name in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *bounds))]


def _dynamic_slice(op: Any, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    sizes = np.array(_shape(op.result))
    first = np.clip(np.array(starts, np.int64), 0, x.shape - sizes)
    return x[tuple(map(slice, first, first + sizes))]


def _broadcast(op: Any, x: np.ndarray) -> np.ndarray | None:
    """None if it would enlarge the constant. MLIR stores a repeated scalar only once."""
    shape, axes = _shape(op.result), _ints(op, "broadcast_dimensions")
    if x.size == 1:
        return np.broadcast_to(x.reshape(()), shape)
    order = np.argsort(axes).tolist()
    return x.transpose(order).reshape(shape) if x.size == math.prod(shape) else None


def _transpose(op: Any, x: np.ndarray) -> np.ndarray:
    return x.transpose(_ints(op, "permutation"))


def _reshape(op: Any, x: np.ndarray) -> np.ndarray:
    return x.reshape(_shape(op.result))


_NUMPY_RULES: dict[str | None, Callable[..., np.ndarray | None]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, *x: np.concatenate(x, op.attributes["dimension"].value),
}


def _gathered_axis(op: Any, axis: int) -> int | None:
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = [a for a in range(len(_shape(op.operands[0]))) if a not in dropped]
    return dict(zip(numbers.offset_dims, kept, strict=True)).get(axis)


def _reshaped_axis(op: Any, axis: int) -> int | None:
    """The operand's axis with the same stride."""
    old, stride = _shape(op.operands[0]), math.prod(_shape(op.result)[axis + 1 :])
    return next((a for a, n in enumerate(old) if math.prod(old[a + 1 :]) == stride and n > 1), None)


# row(op, axis) is the axis of the first operand that becomes `axis` of the result.
_SOURCE_AXES: dict[str | None, Callable[[Any, int], int | None]] = {
    "gather": _gathered_axis,
    "dynamic_slice": lambda op, axis: axis,
    "transpose": lambda op, axis: _ints(op, "permutation")[axis],
    "reshape": _reshaped_axis,
}
