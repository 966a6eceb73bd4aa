"""A `QArray`'s codes and scales in StableHLO's own element types."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxq._formats.element import Element
from jaxq._formats.format import Format, element_of
from jaxq._kernels.stablehlo import constants
from jaxq._numerics import elements, packing
from jaxq._numerics.by_export import Value, emit
from jaxq._numerics.platforms import PLATFORMS
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, code_bytes, codes_of, leaves_of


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

    if (found := constants.narrowed(data.ir, axis, q.shape[axis], bits, store)) is not None:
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
    if (codes := constants.known(scale.ir)) is None:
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
        return elements.decode(codes_of(q), element).astype(_byte_dtype(dtype))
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
