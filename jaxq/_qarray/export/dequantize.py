"""The `jaxq.dequantize` composite, and its operands in StableHLO's own element types.

Its decomposition gives the same bits as `to_array`, with casts in the place of shifts and masks.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxq import _jax_internals as internals
from jaxq._formats.element import ELEMENTS, Element
from jaxq._formats.format import Format, element_of, has_e8m0_scale
from jaxq._numerics import blocks, coding, packing, tables
from jaxq._numerics.blocks import Shape
from jaxq._numerics.platforms import PLATFORMS
from jaxq._numerics.scales import with_tensor_scale
from jaxq._qarray.export import constants
from jaxq._qarray.export.lowering import Value, composite, emit
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq.dtypes import _float32 as f32


def has_native_types(ctx: Any, format: Format) -> bool:
    """False if a platform of the export is known to lack the format's element or scale type."""
    dtypes = _native_dtype(element_of(format)), format.scale_dtype
    known = PLATFORMS.keys() & set(internals.platforms_of(ctx))
    return all(PLATFORMS[name].has(*dtypes) for name in known)


def emit_dequantize(ctx: Any, layout: Layout, leaves: Leaves, written: Shape | None) -> Value:
    """The floats of a QArray without transforms, whose leaves are `Value`s.

    With `written`, a compiler has to store the floats, with their axes in that order.
    """
    operands = {"values": _values(ctx, layout, leaves.data)} | leaves.side
    operands["scale"] = _scale(ctx, leaves.scale, np.dtype(layout.format.scale_dtype))
    equation = functools.partial(_equation, layout, _may_leave_range(layout, leaves))
    # XLA and IREE would fold these into float32 as they compile.
    kept = {n for n, x in operands.items() if constants.is_constant(x.ir) and x.dtype != "float32"}

    def decomposition(*arrays: jax.Array) -> jax.Array:
        named = zip(operands, arrays, strict=True)
        y = equation(**{n: lax.optimization_barrier(x) if n in kept else x for n, x in named})
        if written is None:
            return y
        return lax.optimization_barrier(y.transpose(written)).transpose(np.argsort(written))

    shape = operands["values"].shape
    if any(map(jax.export.is_symbolic_dim, shape)):  # XLA cannot refine a composite's shapes
        return emit(ctx, decomposition, *operands.values())
    attributes = _attributes(layout, len(shape)) | {"operands": list(operands)}
    return composite(ctx, "jaxq.dequantize", attributes, decomposition, *operands.values())


def _attributes(layout: Layout, ndim: int) -> dict[str, Any]:
    element, block = element_of(layout.format), list(layout.block_shape(ndim))
    always = {"format": str(layout.format), "element": element.name, "block_shape": block}
    sometimes = {
        "center": layout.centered and float(element.center),
        "table": list(element.table or ()),
        "unit": element.unit != 1 and element.unit,
        "rounded_to": list(layout.rounded_to),
    }
    return always | {name: value for name, value in sometimes.items() if value}


def _may_leave_range(layout: Layout, leaves: Leaves) -> bool:
    """Whether a result may overflow, or be an MX subnormal. Constants usually show that none is."""
    format, element = layout.format, element_of(layout.format)
    side = {name: constants.evaluated(leaf.ir) for name, leaf in leaves.side.items()}
    entries = {name: x for name, x in side.items() if x is not None}
    if len(entries) < len(side):
        return True
    if entries["scale"].dtype == np.uint8:
        entries["scale"] = entries["scale"].view(format.scale_dtype)
    sizes = {name: np.abs(x.astype(np.float64)) for name, x in entries.items()}
    if has_e8m0_scale(format) and sizes["scale"].min() < 2.0**-100:
        return True
    largest = {name: float(x.max()) for name, x in sizes.items()}
    value = 2 * (largest.get("table", element.peak) + 1) + largest.get("zero_point", 0)
    bound = value * largest["scale"] * largest.get("tensor_scale", 1) + largest.get("offset", 0)
    dtypes = (np.float32, layout.dtype, *layout.rounded_to)
    return not bound < min(float(jnp.finfo(dtype).max) for dtype in dtypes)


def _equation(
    layout: Layout,
    may_leave_range: bool,
    values: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None = None,
    offset: jax.Array | None = None,
    tensor_scale: jax.Array | None = None,
    table: jax.Array | None = None,
) -> jax.Array:
    element, shape = element_of(layout.format), values.shape
    if jax.dtypes.itemsize_bits(values.dtype) < 8 and not _has_whole_vectors(layout, shape):
        values = lax.optimization_barrier(_widened(values))
    if element.table:
        values = _look_up(jnp.array(element.table, jnp.float32), values)
    values = values.astype(jnp.float32 if table is None else jnp.int32)
    values = blocks.to_blocks(values, layout.block_shape(len(shape)))
    if table is not None:
        values = tables.gathered(tables.per_block(table), values)
    if element.unit != 1:
        values = f32.opaque(values * element.unit)
    if layout.centered:
        values -= element.center
    elif zero_point is not None:
        values -= blocks.per_block(zero_point.astype(jnp.float32))
    if has_e8m0_scale(layout.format) and may_leave_range:
        x = _times_e8m0(values, blocks.per_block(scale))
    else:
        x = values * blocks.per_block(with_tensor_scale(scale.astype(jnp.float32), tensor_scale))
    if offset is not None:
        x = f32.unfused(x) + blocks.per_block(offset.astype(jnp.float32))
    for dtype in map(np.dtype, layout.rounded_to):
        x = _saturated(x, values, element, dtype) if may_leave_range else x
        # XLA would skip a pair of casts.
        x = lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)
    x = _saturated(x, values, element, layout.dtype) if may_leave_range else x
    return blocks.from_blocks(x.astype(layout.dtype), shape)


def _has_whole_vectors(layout: Layout, shape: Shape) -> bool:
    """IREE 3.14 cannot load part of a vector of 4-bit values, as in the rows of a 3 x 3 kernel."""
    if any(map(jax.export.is_symbolic_dim, shape)) or not shape:
        return True
    block = layout.block_shape(len(shape))
    is_ragged = any(n % extent for n, extent in zip(shape, block, strict=True))
    return not is_ragged and shape[-1] % 16 == 0 and (block[-1] == 1 or block[-1] % 16 == 0)


def _times_e8m0(values: jax.Array, scale: jax.Array) -> jax.Array:
    """XLA flushes subnormals, such as the lowest scale, so those results are made as integers."""
    code = lax.bitcast_convert_type(scale, jnp.uint8)
    factor = lax.bitcast_convert_type(jnp.maximum(code, 1), scale.dtype).astype(jnp.float32)
    halved = jnp.where(code == 0, values * 0.5, values)
    normal = halved * factor
    units = f32.opaque(jnp.minimum(factor, 2.0**-100) * 2.0**100) * 2.0**49
    count = lax.round(jnp.abs(halved) * units, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)
    sign = jnp.where(f32.to_bits(values) < 0, np.int32(f32.SIGN), np.int32(0))
    subnormal = f32.from_bits(count + sign)
    return jnp.where(jnp.abs(normal) < f32.SMALLEST_NORMAL, subnormal, normal)


def _saturated(x: jax.Array, values: jax.Array, element: Element, dtype: np.dtype) -> jax.Array:
    largest = np.float32(min(float(jnp.finfo(dtype).max), f32.LARGEST))
    clipped = jnp.where(jnp.abs(x) > largest, jnp.sign(x) * largest, x)
    has_inf = element.floating and element.floating.has_inf
    return jnp.where(jnp.abs(values) == jnp.inf, x, clipped) if has_inf else clipped


def _native_dtype(element: Element) -> np.dtype:
    """The narrowest type that holds every value, or a table's indices."""
    if element.table:
        return np.dtype(f"uint{element.bits}")
    return np.dtype(element.values_dtype if element.unit == 1 else element.storage_dtype)


def _is_native(element: Element) -> bool:
    """Whether its codes are the bits of that type."""
    return jax.dtypes.itemsize_bits(_native_dtype(element)) == element.bits


def _values(ctx: Any, layout: Layout, data: Value) -> Value:
    """The composite's first operand, which has the array's shape."""
    element, shape = element_of(layout.format), layout.logical_shape(data.shape)
    if element.learned:  # its values are indices into the table
        element = ELEMENTS[f"uint{element.bits}"]
    packed = layout.packed_axis and layout.packed_axis + len(shape)
    axis, bits = (len(shape) - 1, 8) if packed is None else (packed, element.bits)
    from_bytes = functools.partial(_from_bytes, element, shape, packed)
    if not shape or jax.export.is_symbolic_dim(shape[axis]):
        return emit(ctx, from_bytes, data)
    dtype = native = _native_dtype(element)
    if shape[axis] * jax.dtypes.itemsize_bits(dtype) % 8:  # IREE has no tensor of part of a byte
        dtype = _byte_dtype(dtype)
    # IREE 3.14 cannot serialize a constant of 4-bit floats, which it would fold this one into.
    is_fp4 = dtype == jnp.float4_e2m1fn
    stored = np.dtype(jnp.uint4) if is_fp4 else dtype

    def store(data: np.ndarray, axis: int, length: int) -> Any:
        codes = _unpacked_on_host(data, bits, axis, length)
        constant = mlir.ir_constant(
            (codes if is_fp4 else _decoded_on_host(codes, element)).astype(stored)
        )
        return stablehlo.optimization_barrier([constant]) if is_fp4 else constant

    if (found := constants.narrowed(data.ir, axis, shape[axis], bits, store)) is not None:
        values = data.retyped(found, stored, shape)
        if is_fp4 and not jax.export.is_symbolic_dim(math.prod(shape)) and shape[-1] % 16:
            return emit(ctx, _as_fp4, values)
        return _bitcast(ctx, values, dtype)
    # IREE moves narrow values only in whole vectors, of up to 16 lanes.
    run = math.prod(shape[axis + 1 :])
    is_ragged = not jax.export.is_symbolic_dim(run) and run not in (1, 8) and run % 16
    if _is_native(element) and bits < 8 and (is_ragged or dtype != native):
        return emit(ctx, lambda data: unpacked_to_bytes(data, native, axis, shape[axis]), data)
    return emit(ctx, from_bytes, data)


def _widened(values: jax.Array) -> jax.Array:
    """Gives each 2-bit or 4-bit value a byte. Together they must fill whole bytes."""
    runs = values.reshape(-1, 8 // jax.dtypes.itemsize_bits(values.dtype))
    data = lax.bitcast_convert_type(runs, jnp.uint8)
    return unpacked_to_bytes(data, values.dtype, 0, values.size).reshape(values.shape)


def _scale(ctx: Any, scale: Value, dtype: np.dtype) -> Value:
    """FP8 scales are stored as bytes, and exported in their own type."""
    if scale.dtype != np.uint8:
        return scale
    if (codes := constants.evaluated(scale.ir)) is None:
        return _bitcast(ctx, scale, dtype)
    return scale.retyped(mlir.ir_constant(codes.copy().view(dtype)), dtype, scale.shape)


def _as_fp4(codes: jax.Array) -> jax.Array:
    """By way of bytes, since IREE loads vectors to cast between two 4-bit types."""
    data = lax.optimization_barrier(lax.bitcast_convert_type(codes.reshape(-1, 2), jnp.uint8))
    return lax.bitcast_convert_type(data, jnp.float4_e2m1fn).reshape(codes.shape)


def _byte_dtype(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype if dtype != jnp.float4_e2m1fn else np.dtype(jnp.float8_e4m3fn)
    return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.signedinteger) else np.uint8)


def _from_bytes(element: Element, shape: Shape, axis: int | None, data: jax.Array) -> jax.Array:
    """For data that is not a constant. `axis` is the packed one."""
    dtype = _native_dtype(element)
    if not _is_native(element):
        codes = (
            packing.byte_codes(data)
            if axis is None
            else packing.unpack(data, element.bits, axis, shape[axis])
        )
        return coding.decode(codes, element).astype(_byte_dtype(dtype))
    if axis is None:
        codes = data if element.bits == 8 else data.astype(f"uint{element.bits}")
        return lax.bitcast_convert_type(codes, dtype)
    if jax.export.is_symbolic_dim(
        math.prod(shape)
    ):  # JAX 0.10 cannot refine such a bitcast's shape
        return unpacked_to_bytes(data, dtype, axis, shape[axis])
    # The bytes may be a constant of the caller's, which IREE would expand to floats as it compiles.
    runs = lax.bitcast_convert_type(lax.optimization_barrier(data), dtype)
    # The bitcast added a last axis, low bits first.
    return packing.merge(jnp.moveaxis(runs, -1, axis + 1), axis, shape[axis])


def unpacked_to_bytes(data: jax.Array, dtype: np.dtype, axis: int, length: int) -> jax.Array:
    """Unpacks values of a narrow `dtype` with arithmetic, and gives each a byte."""
    bits, data = jax.dtypes.itemsize_bits(dtype), lax.optimization_barrier(data)
    places = [lax.div(data, np.uint8(2**low)) for low in range(0, 8, bits)]
    codes = lax.rem(packing.merge(jnp.stack(places, axis + 1), axis, length), np.uint8(2**bits))
    if jnp.issubdtype(dtype, jnp.floating):
        table = jnp.asarray(np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32))
        return _look_up(table, codes).astype(_byte_dtype(dtype))
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return codes.astype(jnp.int8) - (codes >= 2 ** (bits - 1)) * np.int8(2**bits)
    return codes


def _look_up(table: jax.Array, codes: jax.Array) -> jax.Array:
    return table.at[codes.astype(jnp.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _bitcast(ctx: Any, x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else emit(ctx, lambda x: lax.bitcast_convert_type(x, dtype), x)


def _unpacked_on_host(data: np.ndarray, bits: int, axis: int, length: int) -> np.ndarray:
    """`packing.unpack` on the host, since a lowering rule may have no device."""
    if bits == 8:
        return data.view(np.uint8)
    stream = np.unpackbits(np.moveaxis(data, axis, -1), -1, length * bits, bitorder="little")
    stream = stream.reshape(*stream.shape[:-1], length, bits)
    return np.moveaxis(np.packbits(stream, -1, bitorder="little")[..., 0], -1, axis)


def _decoded_on_host(codes: np.ndarray, element: Element) -> np.ndarray:
    codes, dtype = np.ascontiguousarray(codes), _native_dtype(element)
    if element.floating:
        return codes.view(element.name).astype(dtype)
    if element.signed and not element.table:
        spare = 8 - element.bits
        codes = (codes << spare).view(np.int8) >> spare
    return codes.astype(dtype)
