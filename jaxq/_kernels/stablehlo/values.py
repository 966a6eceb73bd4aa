"""A `QArray`'s codes and scales in StableHLO's own element types."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of
from jaxq._numerics import coding, packing
from jaxq._numerics.by_export import Value, emit
from jaxq._numerics.platforms import PLATFORMS
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, code_bytes, codes_of, leaves_of

# Finds the constant behind an MLIR value, and stores it again in a narrow type.
#
# A `QArray` that is closed over reaches a lowering rule as bytes, which the model may have sliced,
# reshaped or gathered. The bytes are left unused, and JAX removes them from the module.

# store(bytes, packed axis, its length in codes) adds a constant to the module.
Store = Callable[[np.ndarray, int, int], Any]


def is_constant(value: Any) -> bool:
    return _producer(value)[0] == "constant"


def transposition(value: Any) -> list[int] | None:
    """The permutation that made it from a constant, if one did."""
    name, op = _producer(value)
    return _ints(op, "permutation") if name == "transpose" and is_constant(op.operands[0]) else None


def known(value: Any) -> np.ndarray | None:
    """Its entries, if it is a constant that has at most been rearranged."""
    name, op = _producer(value)
    if name == "constant":
        try:
            return np.broadcast_to(np.asarray(op.attributes["value"]), _shape(value))
        except (BufferError, TypeError, ValueError):  # MLIR has no buffer of this dtype
            return None
    if name not in _MOVES or not ir.ShapedType(value.type).has_static_shape:
        return None
    operands = []
    for operand in op.operands:
        if (entries := known(operand)) is None:
            return None
        operands.append(entries)
    return _MOVES[name](op, *operands)


def narrowed(value: Any, axis: int, length: int, bits: int, store: Store) -> Any:
    """Bytes that hold `length` codes on `axis`, as `store`'s type, if they come from a constant."""
    if (data := known(value)) is not None:
        return store(data, axis, length)
    name, op = _producer(value)
    if name == "select":
        return _refilled(op, axis, lambda taken: narrowed(taken, axis, length, bits, store))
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
    attributes = {key: op.attributes[key] for key in _names(op)}
    if "slice_sizes" in attributes:
        sizes = _with(_ints(op, "slice_sizes"), source, length)
        attributes["slice_sizes"] = mlir.dense_int_array(sizes)
    result = _like(operand, _with(shape, axis, length))
    return ir.Operation.create(op.name, [result], [operand, *others], attributes).result


def _refilled(op: Any, axis: int, narrow: Callable[[Any], Any]) -> Any:
    """A gather fills whole rows with zeros where its index is out of range."""
    mask, taken, fill = op.operands
    (name, spread), zeros = _producer(mask), known(fill)
    if name != "broadcast_in_dim" or zeros is None or zeros.any():
        return None
    if axis in _ints(spread, "broadcast_dimensions") or (taken := narrow(taken)) is None:
        return None
    mask = stablehlo.broadcast_in_dim(
        _like(mask, _shape(taken)), spread.operands[0], spread.attributes["broadcast_dimensions"]
    )
    zero = stablehlo.convert(_like(taken, ()), mlir.ir_constant(np.int8(0)))
    fill = stablehlo.broadcast_in_dim(taken.type, zero, mlir.dense_int_array([]))
    return stablehlo.select(mask, taken, fill)


def _producer(value: Any) -> tuple[str | None, Any]:
    if isinstance(value.owner, ir.Block):
        return None, None
    op = value.owner.operation
    return op.name.removeprefix("stablehlo."), op


def _shape(value: Any) -> list[int]:
    return list(ir.ShapedType(value.type).shape)


def _like(value: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, ir.ShapedType(value.type).element_type)


def _names(op: Any) -> list[str]:
    return [op.attributes[i].name for i in range(len(op.attributes))]


def _ints(op: Any, name: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def _with(lengths: Sequence[int], axis: int, length: int) -> list[int]:
    return [*lengths[:axis], length, *lengths[axis + 1 :]]


def _slice(op: Any, x: np.ndarray) -> np.ndarray:
    bounds = (_ints(op, name) for name in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *bounds))]


def _dynamic_slice(op: Any, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    sizes = np.array(_shape(op.result))
    first = np.clip(np.array(starts, np.int64), 0, x.shape - sizes)
    return x[tuple(map(slice, first, first + sizes))]


def _broadcast(op: Any, x: np.ndarray) -> np.ndarray | None:
    """Copies are left to the program, but for those of one number, which MLIR stores once."""
    shape, axes = _shape(op.result), _ints(op, "broadcast_dimensions")
    if x.size == 1:
        return np.broadcast_to(x.reshape(()), shape)
    order = np.argsort(axes).tolist()
    return x.transpose(order).reshape(shape) if x.size == math.prod(shape) else None


def _transpose(op: Any, x: np.ndarray) -> np.ndarray:
    return x.transpose(_ints(op, "permutation"))


def _reshape(op: Any, x: np.ndarray) -> np.ndarray:
    return x.reshape(_shape(op.result))


_MOVES: dict[str | None, Callable[..., np.ndarray | None]] = {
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
    """The one whose entries are as far apart."""
    old, stride = _shape(op.operands[0]), math.prod(_shape(op.result)[axis + 1 :])
    return next((a for a, n in enumerate(old) if math.prod(old[a + 1 :]) == stride and n > 1), None)


# row(op, axis) is the axis of the first operand that becomes `axis` of the result.
_SOURCE_AXES: dict[str | None, Callable[[Any, int], int | None]] = {
    "gather": _gathered_axis,
    "dynamic_slice": lambda op, axis: axis,
    "transpose": lambda op, axis: _ints(op, "permutation")[axis],
    "reshape": _reshaped_axis,
}


def native_dtype(element: Element) -> np.dtype:
    """The narrowest type that holds every value, or a table's indices."""
    if element.table:
        return np.dtype(f"uint{element.bits}")
    return np.dtype(element.values_dtype if element.unit == 1 else element.storage_dtype)


def is_native(element: Element) -> bool:
    """Whether its codes are the bits of that type."""
    return jax.dtypes.itemsize_bits(native_dtype(element)) == element.bits


def has_native_types(ctx: Any, format: Format) -> bool:
    """False if a platform of the export is known to lack them, and so needs bytes decoded."""
    dtypes = native_dtype(element_of(format)), format.scale_dtype
    known = PLATFORMS.keys() & set(ctx.module_context.platforms)
    return all(PLATFORMS[name].has(*dtypes) for name in known)


def values_of(ctx: Any, q: QArray) -> Value:
    """Of `q.shape`, in the stored order."""
    element, data = element_of(q.format), leaves_of(q).data
    axis, bits = structure.packed_axis(q), element.bits
    axis, bits = (q.ndim - 1, 8) if axis is None else (axis, bits)
    if not q.ndim or jax.export.is_symbolic_dim(q.shape[axis]):
        return emit(ctx, _from_bytes, q)
    dtype = native_dtype(element)
    if q.shape[axis] * jax.dtypes.itemsize_bits(dtype) % 8:  # IREE has no tensor of part of a byte
        dtype = _byte_dtype(dtype)
    # IREE 3.14 cannot serialize a constant of 4-bit floats, which it would fold this one into.
    is_fp4 = dtype == jnp.float4_e2m1fn
    stored = np.dtype(jnp.uint4) if is_fp4 else dtype

    def store(data: np.ndarray, axis: int, length: int) -> Any:
        codes = _unpacked(data, bits, axis, length)
        constant = mlir.ir_constant((codes if is_fp4 else _decoded(codes, element)).astype(stored))
        return stablehlo.optimization_barrier([constant]) if is_fp4 else constant

    if (found := narrowed(data.ir, axis, q.shape[axis], bits, store)) is not None:
        values = data.retyped(found, stored, q.shape)
        if is_fp4 and not jax.export.is_symbolic_dim(q.size) and q.shape[-1] % 16:
            return emit(ctx, _as_fp4, values)
        return _bitcast(ctx, values, dtype)
    # Nor can it move narrow values in runs that are not whole vectors, of up to 16 lanes.
    run = math.prod(q.shape[axis + 1 :])
    is_ragged = not jax.export.is_symbolic_dim(run) and run not in (1, 8) and run % 16
    if is_native(element) and bits < 8 and (is_ragged or dtype != native_dtype(element)):
        length, narrow = q.shape[axis], native_dtype(element)
        return emit(ctx, lambda data: _in_bytes(data, narrow, axis, length), data)
    return emit(ctx, _from_bytes, q)


def widened(values: jax.Array) -> jax.Array:
    """Values of less than a byte, in bytes. They must fill whole bytes."""
    runs = values.reshape(-1, 8 // jax.dtypes.itemsize_bits(values.dtype))
    data = lax.bitcast_convert_type(runs, jnp.uint8)
    return _in_bytes(data, values.dtype, 0, values.size).reshape(values.shape)


def scale_of(ctx: Any, q: QArray) -> Value:
    scale, dtype = leaves_of(q).scale, np.dtype(q.format.scale_dtype)
    if scale.dtype != np.uint8:
        return scale
    if (codes := known(scale.ir)) is None:
        return _bitcast(ctx, scale, dtype)
    return scale.retyped(mlir.ir_constant(codes.copy().view(dtype)), dtype, scale.shape)


def to_bytes(values: jax.Array, dtype: np.dtype, axis: int | None) -> jax.Array:
    """The data of a `QArray` whose values are these, and have the native type `dtype`."""
    if axis is not None:
        count = packing.codes_per_run(jax.dtypes.itemsize_bits(dtype))
        values = jnp.moveaxis(packing.split(values, axis, count), axis + 1, -1)
    return lax.bitcast_convert_type(values.astype(dtype), dtype if dtype == jnp.int8 else jnp.uint8)


def _as_fp4(codes: jax.Array) -> jax.Array:
    """By way of bytes, since IREE loads vectors to cast between two 4-bit types."""
    data = lax.optimization_barrier(lax.bitcast_convert_type(codes.reshape(-1, 2), jnp.uint8))
    return lax.bitcast_convert_type(data, jnp.float4_e2m1fn).reshape(codes.shape)


def _byte_dtype(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype if dtype != jnp.float4_e2m1fn else np.dtype(jnp.float8_e4m3fn)
    return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.signedinteger) else np.uint8)


def _from_bytes(q: QArray) -> jax.Array:
    element, data, axis = element_of(q.format), leaves_of(q).data, structure.packed_axis(q)
    dtype = native_dtype(element)
    if not is_native(element):
        return coding.decode(codes_of(q), element).astype(_byte_dtype(dtype))
    if axis is None:
        codes = data if element.bits == 8 else data.astype(f"uint{element.bits}")
        return lax.bitcast_convert_type(codes, dtype)
    if jax.export.is_symbolic_dim(q.size):  # JAX 0.10 cannot refine such a bitcast's shape
        return _in_bytes(data, dtype, axis, q.shape[axis])
    # The bytes may be a constant of the caller's, which IREE would expand to floats as it compiles.
    runs = lax.bitcast_convert_type(lax.optimization_barrier(data), dtype)
    # The bitcast added a last axis, low bits first.
    return packing.merge(jnp.moveaxis(runs, -1, axis + 1), axis, q.shape[axis])


def _in_bytes(data: jax.Array, dtype: np.dtype, axis: int, length: int) -> jax.Array:
    """Unpacks values of a narrow `dtype` with arithmetic, and gives each a byte."""
    bits, data = jax.dtypes.itemsize_bits(dtype), lax.optimization_barrier(data)
    places = [lax.div(data, np.uint8(2**low)) for low in range(0, 8, bits)]
    codes = lax.rem(packing.merge(jnp.stack(places, axis + 1), axis, length), np.uint8(2**bits))
    if jnp.issubdtype(dtype, jnp.floating):
        table = jnp.asarray(np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32))
        return look_up(table, codes).astype(_byte_dtype(dtype))
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return codes.astype(jnp.int8) - (codes >= 2 ** (bits - 1)) * np.int8(2**bits)
    return codes


def look_up(table: jax.Array, codes: jax.Array) -> jax.Array:
    return table.at[codes.astype(jnp.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _bitcast(ctx: Any, x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else emit(ctx, lambda x: lax.bitcast_convert_type(x, dtype), x)


def _unpacked(data: np.ndarray, bits: int, axis: int, length: int) -> np.ndarray:
    """`packing.unpack` on the host, since a lowering rule may have no device."""
    if bits == 8:
        return data.view(np.uint8)
    stream = np.unpackbits(np.moveaxis(data, axis, -1), -1, length * bits, bitorder="little")
    stream = stream.reshape(*stream.shape[:-1], length, bits)
    return np.moveaxis(np.packbits(stream, -1, bitorder="little")[..., 0], -1, axis)


def _decoded(codes: np.ndarray, element: Element) -> np.ndarray:
    codes, dtype = np.ascontiguousarray(codes), native_dtype(element)
    if element.floating:
        return codes.view(element.name).astype(dtype)
    if element.signed and not element.table:
        spare = 8 - element.bits
        codes = (codes << spare).view(np.int8) >> spare
    return codes.astype(dtype)


def _code_bytes(ctx: Any, q: QArray) -> Value:
    bits, data, axis = element_of(q.format).bits, leaves_of(q).data, structure.packed_axis(q)
    if axis is None or bits not in (2, 4):
        return emit(ctx, code_bytes.plain, q)
    unsigned = np.dtype(f"uint{bits}")
    return emit(ctx, lambda data: _in_bytes(data, unsigned, axis, q.shape[axis]), data)


code_bytes.exported = _code_bytes
