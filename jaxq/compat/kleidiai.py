"""KleidiAI's reference quantizers, for float32 matrices. A vector counts as one row."""

import dataclasses
import functools
import numbers
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, coding, exact, packing, scales
from jaxq._numerics.blocks import Shape, per_block
from jaxq._ops.quantize import dequantize, float_array
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, assemble, codes_of, leaves_of
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import Rounding

__all__ = ["AsymmLinearQuantizer", "QuantizationInfo", "SymmLinearQuantizer"]

_ROUNDINGS: dict[str, Rounding] = {"current": "nearest_even", "tie_away": "nearest_away"}


class QuantizationInfo(NamedTuple):
    """A scale for each block and, if the quantizer is asymmetric, an int32 zero point."""

    scale: jax.Array
    zero_point: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _LinearQuantizer:
    qdata_dtype: DTypeLike
    qscale_dtype: DTypeLike
    qdata_round_mode: str
    block_height: int
    block_width: int
    _CHOICES: ClassVar[dict[str, tuple[str, ...]]]

    def __post_init__(self) -> None:
        for name in ("block_height", "block_width"):
            if not isinstance(size := getattr(self, name), numbers.Integral) or size < 0:
                raise ValueError(f"{name} must be a count, or 0 for the whole axis; got {size!r}")
        format = self._format
        object.__setattr__(self, "qdata_dtype", format.element)
        object.__setattr__(self, "qscale_dtype", format.scale_dtype)
        for name, choices in self._CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{type(self).__name__} has no {name} {getattr(self, name)!r}; "
                    f"choose from {', '.join(choices)}"
                )

    def dynamic_quantize(self, x: ArrayLike) -> QArray:
        """Quantizes in one step, with the reciprocal that the scale came from."""
        return _quantize(self, _matrix(x), None)

    def determine_qinfo(self, x: ArrayLike) -> QuantizationInfo:
        """The first of two steps: the scales and zero points."""
        q = self.dynamic_quantize(x)
        return QuantizationInfo(q.scale, q.zero_point if q.format.asymmetric else None)

    def quantize(self, x: ArrayLike, qinfo: QuantizationInfo) -> QArray:
        """The second step. It inverts the stored scale, so a few codes differ from one step's."""
        x, qinfo = _matrix(x), QuantizationInfo(*qinfo)
        grid, asymmetric = blocks.grid_shape(x.shape, self._block(x.shape)), self._format.asymmetric
        shapes = [jnp.shape(part) for part in jax.tree.leaves(qinfo)]
        if shapes != [grid] * (1 + asymmetric):
            needed = "a scale and a zero point" if asymmetric else "only a scale"
            raise ValueError(f"qinfo must have {needed} of shape {grid}, got shapes {shapes}")
        return _quantize(self, x, qinfo)

    def dequantize(self, q: QArray) -> jax.Array:
        """`(values - zero_point) * scale`, in float32."""
        return dequantize(q, dtype=jnp.float32)

    def pack(self, q: QArray) -> jax.Array:
        """KleidiAI's data bytes, as uint8: low bits first, with each row padded to whole bytes."""
        stored, wanted = leaves_of(q), self._format
        kind = q.format.element, q.format.asymmetric, q.format.rotation
        if kind != (wanted.element, wanted.asymmetric, 0) or any(
            name not in ("scale", "zero_point") for name in stored.side
        ):
            raise ValueError(
                f"this quantizer packs {wanted}, and cannot pack {q!r}; pass the result of its "
                "own quantize or dynamic_quantize"
            )
        codes, bits = codes_of(q), element_of(q.format).bits
        return packing.pack(codes, bits, -1) if bits < 8 else codes.astype(jnp.uint8)

    @property
    def _format(self) -> Format:
        return Format(
            self.qdata_dtype,  # type: ignore[arg-type]
            block=(self.block_width, self.block_height),
            asymmetric=isinstance(self, AsymmLinearQuantizer),
            scale_dtype=self.qscale_dtype,  # type: ignore[arg-type]
        )

    def _block(self, shape: Shape) -> Shape:
        return blocks.block_shape(shape, [len(shape) - 1], self._format.block)


@dataclasses.dataclass(frozen=True)
class SymmLinearQuantizer(_LinearQuantizer):
    """Symmetric blocks: `scale = max|x| / (2**(bits - 1) - 1)`, applied as its reciprocal.

    Attributes:
        qdata_dtype: int8, int4, uint4 (whose zero point is 8) or int2.
        qscale_dtype: float32, or float16 or bfloat16, which are rounded after the codes are found.
        qdata_round_mode: "current" (ties to even) or "tie_away".
        block_height: The rows in a block; 0 means all.
        block_width: The columns in a block; 0 means all.

    >>> quantizer = SymmLinearQuantizer("uint4", "float32", "current", 1, 0)
    >>> quantizer.pack(quantizer.dynamic_quantize(jnp.array([[-7.0, 2.0, 0.4]])))
    Array([[161,   8]], dtype=uint8)
    """

    _CHOICES: ClassVar = {
        "qdata_dtype": ("int8", "int4", "uint4", "int2"),
        "qscale_dtype": ("float32", "float16", "bfloat16"),
        "qdata_round_mode": tuple(_ROUNDINGS),
    }


@dataclasses.dataclass(frozen=True)
class AsymmLinearQuantizer(_LinearQuantizer):
    """Asymmetric int8 blocks with float32 scales, and int32 zero points that are not clipped.

    Attributes:
        qdata_dtype: int8.
        qscale_dtype: float32.
        qdata_round_mode: "tie_away", as in KleidiAI itself, or "current" (ties to even).
        block_height: The rows in a block; 0 means all.
        block_width: The columns in a block; 0 means all.
        qzp_dtype: That of the zero points, which is int32.
        qzp_round_mode: How they are rounded, which is "current".

    >>> quantizer = AsymmLinearQuantizer("int8", "float32", "tie_away", 1, 0)
    >>> quantizer.determine_qinfo(jnp.array([0.0, 255.0]))
    QuantizationInfo(scale=Array([1.], dtype=float32), zero_point=Array([-128], dtype=int32))
    """

    _: dataclasses.KW_ONLY
    qzp_dtype: str = "int32"
    qzp_round_mode: str = "current"

    _CHOICES: ClassVar = {
        "qdata_dtype": ("int8",),
        "qscale_dtype": ("float32",),
        "qdata_round_mode": tuple(_ROUNDINGS),
        "qzp_dtype": ("int32",),
        "qzp_round_mode": ("current",),
    }


def _matrix(x: ArrayLike) -> jax.Array:
    if (x := float_array(x)).ndim not in (1, 2):
        raise ValueError(
            f"KleidiAI quantizes matrices, got shape {x.shape}; reshape it or use vmap"
        )
    return x


def _fit(x: jax.Array, format: Format, block: Shape) -> tuple[QuantizationInfo, jax.Array]:
    """The float32 scales and the zero points, and what each block is multiplied by."""
    if not format.asymmetric:
        scale = exact.divide(scales.block_amax(x, block), element_of(format).peak)
        return QuantizationInfo(scale), _reciprocal(scale)
    low, high = scales.block_range(x, block)
    multiplier = jnp.where(high == low, 1, exact.divide(255.0, high - low))
    scale = exact.divide(1.0, multiplier)
    u, v = exact.divide(low, scale), exact.divide(high, scale)
    zero_point = -jnp.round(jnp.where(-(u - 128) < v + 127, u + 128, v - 127))
    return QuantizationInfo(scale, zero_point.astype(jnp.int32)), multiplier


def _reciprocal(scale: jax.Array) -> jax.Array:
    return jnp.where(scale == 0, 0, exact.divide(1.0, scale))


@functools.partial(jax.jit, static_argnums=0)
def _quantize(quantizer: _LinearQuantizer, x: jax.Array, qinfo: QuantizationInfo | None) -> QArray:
    x, format = f32.widen(lax.stop_gradient(x)), quantizer._format
    element, block = element_of(format), quantizer._block(x.shape)
    if qinfo is None:
        qinfo, multiplier = _fit(x, format, block)
    else:
        multiplier = _reciprocal(qinfo.scale.astype(jnp.float32))
    zero_point = qinfo.zero_point
    codes = coding.encode(
        exact.multiply(blocks.to_blocks(x, block), per_block(multiplier)),
        element,
        zero_point=jnp.int32(element.center) if zero_point is None else per_block(zero_point),
        rounding=_ROUNDINGS[quantizer.qdata_round_mode],
    )
    is_finite = jnp.isfinite(scales.block_amax(x, block))
    scale = jnp.where(is_finite, qinfo.scale.astype(jnp.float32), jnp.nan)
    layout = Layout(format, x.dtype, block, centered=not element.signed)
    stored = scales.Scales(scales.store_scale(scale, format), zero_point)
    return assemble(codes, x.shape, stored, layout, [x.ndim - 1])
