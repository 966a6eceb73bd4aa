"""The `jaxq.dequantize` composite, whose decomposition has `to_array`'s bits without its shifts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.element import Element
from jaxq._formats.format import element_of, has_e8m0_scale
from jaxq._kernels.operations import Conv, Dot, Problem
from jaxq._kernels.registry import Implementation, choose
from jaxq._kernels.stablehlo import values
from jaxq._kernels.stablehlo.values import has_native_types, look_up, scale_of, values_of, widened
from jaxq._kernels.xla import on_floats
from jaxq._numerics import blocks, tables
from jaxq._numerics.blocks import Shape
from jaxq._numerics.by_export import Value, composite, emit
from jaxq._numerics.meshes import shape_of
from jaxq._numerics.scales import with_tensor_scale
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import (
    QArray,
    as_stored,
    is_transformed,
    layout_of,
    leaves_of,
    relayout,
    to_array,
    transformed_back,
    unsorted,
    untransformed_float32,
    with_dtype,
    with_leaves,
)
from jaxq.dtypes import _float32 as f32

NAME = "jaxq.dequantize"


def dequantize(ctx: Any, q: QArray, written: Shape | None = None) -> Value:
    """`to_array(q)`, where the leaves are `Value`s.

    With `written`, a compiler has to store the floats, with their axes in that order.
    """
    if 0 in q.shape:
        return emit(ctx, lambda data: jnp.zeros_like(data, q.dtype, q.shape), leaves_of(q).data)
    if not has_native_types(ctx, q.format):
        return emit(ctx, to_array.plain, q)
    if is_transformed(q):
        return emit(ctx, transformed_back, dequantize(ctx, untransformed_float32(q)), q)
    if (order := values.transposition(leaves_of(q).data.ir)) is None:
        return _dequantize(ctx, q, written)
    # Transposing the floats instead lets a tied weight be stored once.
    stored = emit(ctx, lambda q: q.transpose(np.argsort(order).tolist()), q)
    written = written and tuple(order[axis] for axis in written)
    return emit(ctx, lambda x: x.transpose(order), _dequantize(ctx, stored, written))


def _dequantize(ctx: Any, q: QArray, written: Shape | None) -> Value:
    operands = {"values": values_of(ctx, _as_indices(q))} | leaves_of(as_stored(q)).side
    operands["scale"] = scale_of(ctx, q)
    equation = functools.partial(_equation, layout_of(q), _may_leave_range(q))

    # XLA and IREE would fold these into float32 as they compile.
    narrow = {n for n, x in operands.items() if values.is_constant(x.ir) and x.dtype != "float32"}

    def decomposition(*arrays: jax.Array) -> jax.Array:
        named = zip(operands, arrays, strict=True)
        y = equation(**{n: lax.optimization_barrier(x) if n in narrow else x for n, x in named})
        if written is None:
            return y
        return lax.optimization_barrier(y.transpose(written)).transpose(np.argsort(written))

    if any(map(jax.export.is_symbolic_dim, q.shape)):  # XLA cannot refine a composite's shapes
        x = emit(ctx, decomposition, *operands.values())
    else:
        attributes = _attributes(q) | {"operands": list(operands)}
        x = composite(ctx, NAME, attributes, decomposition, *operands.values())
    return emit(ctx, unsorted, x, q)


def _as_indices(q: QArray) -> QArray:
    """The codes of a learned table are unsigned integers."""
    if not (element := element_of(q.format)).learned:
        return q
    format = dataclasses.replace(q.format, element=f"uint{element.bits}")
    return relayout(with_leaves(q, table=None), format=format)


def _attributes(q: QArray) -> dict[str, Any]:
    element, layout = element_of(q.format), layout_of(q)
    always = {"format": str(q.format), "element": element.name, "block_shape": list(q.block_shape)}
    sometimes = {
        "center": layout.centered and float(element.center),
        "table": list(element.table or ()),
        "unit": element.unit != 1 and element.unit,
        "rounded_to": list(layout.rounded_to),
    }
    return always | {name: value for name, value in sometimes.items() if value}


def _may_leave_range(q: QArray) -> bool:
    """Whether a result may overflow, or be an MX subnormal. Constants usually show that none is."""
    element, leaves = element_of(q.format), leaves_of(as_stored(q)).side
    side = {name: values.known(leaf.ir) for name, leaf in leaves.items()}
    entries = {name: x for name, x in side.items() if x is not None}
    if len(entries) < len(side):
        return True
    if entries["scale"].dtype == np.uint8:
        entries["scale"] = entries["scale"].view(q.format.scale_dtype)
    sizes = {name: np.abs(x.astype(np.float64)) for name, x in entries.items()}
    if has_e8m0_scale(q.format) and sizes["scale"].min() < 2.0**-100:
        return True
    largest = {name: float(x.max()) for name, x in sizes.items()}
    value = 2 * (largest.get("table", element.peak) + 1) + largest.get("zero_point", 0)
    bound = value * largest["scale"] * largest.get("tensor_scale", 1) + largest.get("offset", 0)
    dtypes = (np.float32, q.dtype, *layout_of(q).rounded_to)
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
        values = lax.optimization_barrier(widened(values))
    if element.table:
        values = look_up(jnp.array(element.table, jnp.float32), values)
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
        x = f32.opaque(x) + blocks.per_block(offset.astype(jnp.float32))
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
    """XLA flushes subnormals, as the lowest scale is, so those results are made as integers."""
    code = lax.bitcast_convert_type(scale, jnp.uint8)
    factor = lax.bitcast_convert_type(jnp.maximum(code, 1), scale.dtype).astype(jnp.float32)
    halved = jnp.where(code == 0, values * 0.5, values)
    normal = halved * factor
    units = f32.opaque(jnp.minimum(factor, 2.0**-100) * 2.0**100) * 2.0**49
    count = lax.round(jnp.abs(halved) * units, lax.RoundingMethod.TO_NEAREST_EVEN)
    subnormal = with_sign_of(values, count.astype(jnp.int32))
    return jnp.where(jnp.abs(normal) < f32.SMALLEST_NORMAL, subnormal, normal)


def with_sign_of(x: jax.Array, magnitude: jax.Array) -> jax.Array:
    """The float whose other bits are `magnitude`."""
    return f32.from_bits(magnitude + jnp.where(f32.to_bits(x) < 0, np.int32(f32.SIGN), np.int32(0)))


def _saturated(x: jax.Array, values: jax.Array, element: Element, dtype: np.dtype) -> jax.Array:
    largest = np.float32(min(float(jnp.finfo(dtype).max), f32.LARGEST))
    clipped = jnp.where(jnp.abs(x) > largest, jnp.sign(x) * largest, x)
    has_inf = element.floating and element.floating.has_inf
    return jnp.where(jnp.abs(values) == jnp.inf, x, clipped) if has_inf else clipped


to_array.exported = dequantize


def exported_product(
    ctx: Any, op: Dot | Conv, x: Value | QArray, w: QArray, implementation: Implementation
) -> Value:
    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        return on_floats(op, x, w).astype(op.dtype)

    platforms = ctx.module_context.platforms
    platform = "cpu" if "cpu" in platforms else platforms[0]
    problem = Problem(op, shape_of(x), shape_of(w), platform, exported=True)
    if implementation is not None:
        choose(problem, implementation)  # a Tuning warns that it does not apply
    x = dequantize(ctx, x) if isinstance(x, QArray) else x
    written = None
    if isinstance(op, Conv):  # IREE is some 50 times slower with any other kernel, or a fused one
        outputs, inputs, *window = op.numbers.rhs_spec
        written = (*window, inputs, outputs)
    return emit(ctx, multiply, x, dequantize(ctx, with_dtype(w, problem.weight_dtype), written))
