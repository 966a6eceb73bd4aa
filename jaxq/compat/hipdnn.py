"""hipDNN's block-scale operations, with the arithmetic of its CPU reference."""

import dataclasses
import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq._formats.format import PRESETS, Format, element_of, has_e4m3_scale, has_e8m0_scale
from jaxq._kernels.registry import Implementation, wants_pallas
from jaxq._numerics import blocks, exact, scales
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import apply_scale
from jaxq._numerics.platforms import on_capable_device
from jaxq._ops.quantize import float_array, quantize
from jaxq._qarray import parts
from jaxq.dtypes import _float32 as f32

__all__ = ["BlockScaleDequantize", "BlockScaleQuantize"]


@dataclasses.dataclass(frozen=True)
class _BlockScale:
    block_size: int
    axis: int | None = None
    transpose: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.block_size, numbers.Integral) or self.block_size <= 0:
            raise ValueError(f"block_size must be a positive int, got {self.block_size!r}")
        if self.axis is not None and (not isinstance(self.axis, numbers.Integral) or self.axis < 0):
            raise ValueError(
                f"axis must be an int from 0, or None for the last one; got {self.axis!r}"
            )

    def _block(self, shape: Shape) -> Shape:
        axis = len(shape) - 1 if self.axis is None else self.axis
        if not 0 <= axis < len(shape):
            raise ValueError(f"shape {shape} has no axis {max(axis, 0)} to cut into blocks")
        if shape[axis] % self.block_size:
            raise ValueError(
                f"block_size {self.block_size} does not divide axis {axis} of shape {shape}; "
                "pad that axis, or use jaxq.quantize, which allows a short last block"
            )
        return tuple(self.block_size if a == axis else 1 for a in range(len(shape)))

    def _memory_order(self, rank: int) -> Shape:
        """The axes from slowest to fastest."""
        if not self.transpose or self.axis is None:
            return tuple(range(rank))
        return tuple((self.axis + 1 + a) % rank for a in range(rank))


class BlockScaleQuantize(_BlockScale):
    """Quantizes in blocks. Each scale is rounded up, so that no value clips, unlike in OCP MX.

    Attributes:
        block_size: How many values share a scale. It must divide the axis.
        axis: The blocked axis, counted from 0. None means the last.
        transpose: Whether both results have their axes rotated so that `axis` comes last, which
            is their order in hipDNN's memory.

    >>> y, scale = BlockScaleQuantize(32)(jnp.full((1, 32), 957.0), "mxfp8")
    >>> y[0, 0], scale
    (Array(240, dtype=float8_e4m3fn), Array([[4]], dtype=float8_e8m0fnu))
    """

    def __call__(
        self,
        x: ArrayLike,
        dtype: DTypeLike,
        scale_dtype: DTypeLike | None = None,
        *,
        implementation: Implementation = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `(y, scale)`. FP6 values come as float8_e4m3fn, which holds them exactly.

        Args:
            x: The floats. NaN or Inf is an error; under `jit` it gives its block a NaN scale.
            dtype: "mxfp8", "mxbfp8", "mxfp6", "mxfp6_e3m2" or "mxfp4", or an element type of at
                most 8 bits.
            scale_dtype: float32, float16, bfloat16 or, by default, float8_e8m0fnu.
            implementation: As in `jaxq.quantize`. "pallas" needs an MX format in blocks of 32.
        """
        x, format = float_array(x), _format(dtype, scale_dtype, self.block_size)
        block, order = self._block(x.shape), self._memory_order(x.ndim)
        x = on_capable_device(x, element_of(format).values_dtype, format.scale_dtype)
        y, scale = _quantize(x, format, block, order, wants_pallas(implementation))
        if not isinstance(scale, jax.core.Tracer) and np.isnan(np.asarray(scale)).any():
            raise ValueError("x holds NaN or Inf, which hipDNN refuses; replace those values")
        return y, scale


class BlockScaleDequantize(_BlockScale):
    """The inverse of the `BlockScaleQuantize` that has the same attributes.

    >>> y, scale = BlockScaleQuantize(2)(jnp.array([957.0, 1.0]), "mxfp8")
    >>> BlockScaleDequantize(2)(y, scale)
    Array([960.,   1.], dtype=float32)
    """

    def __call__(self, y: ArrayLike, scale: ArrayLike) -> jax.Array:
        """Returns `y * scale` in float32, with the axes in their original order."""
        y, scale = jnp.asarray(y), jnp.asarray(scale)
        order = self._memory_order(y.ndim)
        original = tuple(order.index(a) for a in range(y.ndim))
        block = self._block(tuple(y.shape[a] for a in original))
        block = tuple(block[a] for a in order)
        if scale.shape != (grid := blocks.grid_shape(y.shape, block)):
            raise ValueError(
                f"y of shape {y.shape} needs scales of shape {grid}, not {scale.shape}"
            )
        format = Format("int8", scale_dtype=scale.dtype.name)
        stored = blocks.per_block(parts.rounded_scale(scale, format, grid))
        x = apply_scale(blocks.to_blocks(y.astype(jnp.float32), block), stored, None, format)
        return blocks.from_blocks(x, y.shape).transpose(original)


def _format(dtype: DTypeLike, scale_dtype: DTypeLike | None, block_size: int) -> Format:
    scale = "e8m0" if scale_dtype is None else scale_dtype
    is_preset = isinstance(dtype, str) and dtype.strip().lower() in PRESETS
    element = Format.parse(str(dtype)).element if is_preset else dtype
    format = Format(element, block=(block_size, 1), scale_dtype=scale)  # type: ignore[arg-type]
    if is_preset and format.scale_dtype != Format.parse(str(dtype)).scale_dtype:
        raise ValueError(
            f"hipDNN has no {dtype} with {format.scale_dtype} scales; "
            "use an MX format as it is, or name an element type and a scale type"
        )
    stored = element_of(format)
    if has_e4m3_scale(format) or stored.bits == 1 or not (stored.floating or stored.is_integer):
        raise ValueError(
            f"hipDNN has no {dtype} with {format.scale_dtype} scales; it takes float and integer "
            "elements, with float32, float16, bfloat16 or float8_e8m0fnu scales"
        )
    return format


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize(
    x: jax.Array, format: Format, block: Shape, order: Shape, pallas: bool
) -> tuple[jax.Array, jax.Array]:
    element, axis = element_of(format), block.index(max(block))
    if pallas:
        q = quantize(x, format, axis=axis, scaling="rceil", implementation="pallas")
        return q.transpose(order).values, q.transpose(order).scale
    largest = element.peak if element.floating else element.highest
    amax = f32.to_bits(scales.block_amax(f32.widen(lax.stop_gradient(x)), block))
    if has_e8m0_scale(format):
        codes = scales.e8m0_codes(amax, dataclasses.replace(element, peak=largest), "rceil")
        scale = lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e8m0fnu)
    else:
        scale = _ceiling_scale(amax, largest, format)
    q = quantize(x, format, axis=axis, scale=scale).transpose(order)
    return q.values, q.scale


def _ceiling_scale(amax: jax.Array, largest: float, format: Format) -> jax.Array:
    """The least float scale that is at least amax / largest, from the float32 bits of amax."""
    # Whether the quotient was rounded down. Its two halves multiply exactly, and on the mantissa
    # alone nothing underflows.
    mantissa = f32.from_bits(amax & f32.MANTISSA | f32.BIAS << f32.MANTISSA_BITS)
    quotient = exact.divide(mantissa, largest)
    head = f32.from_bits(f32.to_bits(quotient) & -0x1000)
    was_rounded_down = mantissa - head * largest > (quotient - head) * largest
    ceiling = f32.from_bits(
        f32.to_bits(exact.divide(f32.from_bits(amax), largest)) + was_rounded_down
    )

    dtype = np.dtype(format.scale_dtype)
    ceiling = scales.clip_scale(ceiling, format)
    nearest = scales.store_scale(jnp.where(amax == 0, 0, ceiling), format)
    below = (f32.widen(nearest) < ceiling) & (amax > 0)
    bits = lax.bitcast_convert_type(nearest, f"uint{8 * dtype.itemsize}") + below
    return jnp.where(amax < f32.INF, lax.bitcast_convert_type(bits, dtype), jnp.nan)
