"""Checks on the values, scales and zero points that a caller brings."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, coding, tables
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import scale_value, store_scale, zero_point_dtype
from jaxq._qarray.leaves import WIDE_FLOATS, Leaves, broadcasts
from jaxq.dtypes._codec import decode_e8m0, encode_float


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype).name not in WIDE_FLOATS:
        raise TypeError(
            f"cannot dequantize to {np.dtype(dtype)}; choose from {', '.join(WIDE_FLOATS)}"
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def checked_block(block: Sequence[int], shape: Shape) -> Shape:
    if len(block) != len(shape) or not all(
        isinstance(extent, numbers.Integral) and extent > 0 for extent in block
    ):
        raise ValueError(f"block_shape needs a positive extent for each axis of {shape}: {block}")
    return tuple(map(int, block))


def exact_codes(values: ArrayLike, format: Format) -> jax.Array:
    element, given = element_of(format), _float32(values)
    if element.floating:  # so that Inf stays Inf
        codes = encode_float(jnp.asarray(given), element.floating, saturate=False)
    else:
        codes = coding.encode(jnp.asarray(given), element)
    _require_equal(coding.decode(codes, element), given, f"{element.name} cannot hold the value")
    return codes


def exact_indices(values: ArrayLike, table: jax.Array, block: Shape) -> jax.Array:
    given, table = _float32(values), tables.per_block(table)
    by_block = blocks.to_blocks(jnp.asarray(given), block)
    codes = tables.count_below(table, by_block)
    found = blocks.from_blocks(tables.look_up(table, codes), given.shape)
    _require_equal(found, given, "the table cannot give the value")
    return blocks.from_blocks(codes, given.shape)


def checked_table(table: ArrayLike | None, format: Format, grid: Shape) -> jax.Array | None:
    """In increasing order, which is how values are found in it."""
    element = element_of(format)
    if element.learned != (table is not None):
        raise ValueError(
            f"format '{format}' needs a table"
            if element.learned
            else f"format '{format}' has no table; use lut1..lut8"
        )
    if table is None:
        return None
    given, count = _float32(table), 1 << element.bits
    cells = (1,) * len(grid) if given.ndim == 1 else given.shape[:-1]
    if given.shape[-1:] != (count,) or not broadcasts(cells, grid):
        raise ValueError(
            f"table must have shape {(count,)}, or broadcast to {(*grid, count)}; got {given.shape}"
        )
    if _any(~jnp.isfinite(given)):
        raise ValueError("table holds NaN or Inf; its entries must be finite")
    return jnp.sort(jnp.asarray(given).reshape(*cells, count))


def checked_input_scale(scale: ArrayLike, shape: Shape, axes: Shape) -> jax.Array:
    given = jnp.asarray(_float32(scale))
    if not broadcasts(given.shape, shape):
        raise ValueError(
            f"input_scale must have the rank of {shape} and broadcast to it, got {given.shape}"
        )
    return for_each_matrix(Leaves(None, None, input_scale=given), shape, axes).input_scale


def for_each_matrix(shared: Leaves, shape: Shape, axes: Sequence[int]) -> Leaves:
    """With a copy for each matrix of a stack, so that `scan` can slice every leaf."""
    stack = shape[: len(blocks.stack_axes(len(shape), axes))]
    return shared.map(lambda _, leaf: jnp.broadcast_to(leaf, stack + leaf.shape[len(stack) :]))


def rounded_scale(scale: ArrayLike, format: Format, grid: Shape) -> jax.Array:
    return store_scale(jnp.asarray(_on_grid("scale", _float32(scale), grid)), format)


def exact_scale(scale: ArrayLike, format: Format, grid: Shape) -> jax.Array:
    stored, given = rounded_scale(scale, format, grid), _on_grid("scale", _float32(scale), grid)
    _require_equal(
        scale_value(stored, format), given, f"{format.scale_dtype} cannot hold the scale"
    )
    return stored


def is_centered(zero_point: ArrayLike | None, offset: ArrayLike | None, format: Format) -> bool:
    """Whether the zero point is left out, or is the half of a symmetric 1-bit format."""
    element = element_of(format)
    if zero_point is None:
        return offset is None and element.center != 0
    if element.bits > 1 or format.asymmetric:
        return False
    given = _array(zero_point)
    return jnp.issubdtype(given.dtype, jnp.floating) and not _any(given != element.center)


def checked_zero_point(
    zero_point: ArrayLike | None, format: Format, grid: Shape, *, wide: bool
) -> jax.Array | None:
    """With `wide`, a zero point outside the element's range is kept, as int32."""
    if zero_point is None:
        return None
    element, given = element_of(format), _on_grid("zero_point", zero_point, grid)
    if not element.is_integer:
        if isinstance(given, jax.core.Tracer) or _any(_float32(given) != 0):
            raise ValueError(f"format '{format}' has no zero point; only integer formats do")
        return None
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"zero_point must hold integers, got {given.dtype}")
    whole = given.astype(jnp.int32)
    outside = _any((whole < element.lowest) | (whole > element.highest))
    if outside and not wide:
        raise ValueError(
            f"zero_point must lie in {element.lowest}..{element.highest} for format '{format}', "
            f"got {whole.min()}..{whole.max()}"
        )
    narrow = zero_point_dtype(element)
    if not wide:
        return jnp.clip(whole, element.lowest, element.highest).astype(narrow)
    unknown = isinstance(given, jax.core.Tracer) and given.dtype not in (
        narrow,
        element.values_dtype,
    )
    return jnp.asarray(whole if outside or unknown else whole.astype(narrow))


def checked_offset(offset: ArrayLike | None, grid: Shape) -> jax.Array | None:
    if offset is None:
        return None
    given = _on_grid("offset", offset, grid)
    return jnp.asarray(given if given.dtype in (jnp.float16, jnp.bfloat16) else _float32(given))


def checked_tensor_scale(scale: ArrayLike | None, format: Format, grid: Shape) -> jax.Array | None:
    if format.two_level != (scale is not None):
        raise ValueError(
            f"format '{format}' needs a tensor_scale"
            if format.two_level
            else f"format '{format}' has no tensor_scale; use a format that ends in -e4m3-2level"
        )
    if scale is None:
        return None
    given = jnp.asarray(_float32(scale))
    if given.size == 1:
        return given.reshape((1,) * len(grid))
    if not broadcasts(given.shape, grid):
        raise ValueError(
            f"tensor_scale must be a scalar or broadcast to {grid}, got shape {given.shape}"
        )
    return given


def checked_order(
    group_index: ArrayLike, shape: Shape, block: Shape, axes: Shape
) -> jax.Array | None:
    """The order that sorts the blocked axis by block, or None if it is sorted already."""
    if len(axes) != 1:
        raise ValueError(f"group_index needs blocks along one axis, but they span axes {axes}")
    (axis,), groups = axes, np.asarray(group_index).ravel()
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], np.arange(shape[axis]) // block[axis]):
        raise ValueError(
            f"group_index must put the {shape[axis]} entries of axis {axis} into groups of "
            f"{block[axis]}, numbered from 0, of which only the last may be short"
        )
    if np.array_equal(order, np.arange(len(order))):
        return None
    shaped = order.astype(np.int32).reshape([-1 if a == axis else 1 for a in range(len(shape))])
    return for_each_matrix(Leaves(None, None, order=shaped), shape, axes).order


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def _float32(x: Any) -> Any:
    """Concrete arrays convert in NumPy, which keeps subnormals and knows FP6."""
    x = _array(x)
    if isinstance(x, jax.core.Tracer) and x.dtype == jnp.float8_e8m0fnu:
        return decode_e8m0(lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32))
    return x.astype(np.float32)


def _on_grid(name: str, x: ArrayLike, grid: Shape) -> Any:
    """Also takes a scalar, or the grid without its axes of length 1, as ONNX does."""
    given = _array(x)
    xp = jnp if isinstance(given, jax.core.Tracer) else np
    if given.ndim == 0:
        return xp.broadcast_to(given, grid)
    squeezed = tuple(n for n in grid if n != 1) or (1,)
    if given.shape not in (grid, squeezed):
        raise ValueError(
            f"{name} must be shaped like the grid of blocks, {grid}, got {given.shape}; "
            "check the axis and the format's block"
        )
    return given.reshape(grid)


def _any(condition: Any) -> bool:
    return not isinstance(condition, jax.core.Tracer) and bool(condition.any())


def _require_equal(stored: jax.Array, given: Any, problem: str) -> None:
    if isinstance(stored, jax.core.Tracer) or isinstance(given, jax.core.Tracer):
        return
    kept = np.asarray(stored)
    changed = (kept != given) & ~(np.isnan(kept) & np.isnan(given))
    if changed.any():
        raise ValueError(
            f"{problem} {given[changed][0]} exactly; name the format that made these numbers, "
            "or round them with jaxq.quantize"
        )
