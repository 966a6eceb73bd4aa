"""MX quantize and dequantize for a tile whose blocks run down its columns."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format, element_of
from jaxq._numerics import coding, packing
from jaxq._numerics.coding import apply_scale, remove_scale, saturated
from jaxq._numerics.scales import Scaling, e8m0_codes
from jaxq.dtypes import _float32 as f32

BLOCK = 32


def mx_codes(x: jax.Array, scale: jax.Array, format: Format) -> jax.Array:
    scaled = remove_scale(x, scale, None, format, by_reciprocal=False)
    return coding.encode(scaled, element_of(format), balanced=True)


def mx_values(codes: jax.Array, scale: jax.Array, format: Format, dtype: jnp.dtype) -> jax.Array:
    """As float32 within the range of `dtype`. The bits above a code are ignored."""
    element = element_of(format)
    values = coding.decode(codes & (1 << element.bits) - 1, element)
    return saturated(apply_scale(values, scale, None, format), values, element, dtype)


def bytes_of(words: jax.Array, bits: int) -> list[jax.Array]:
    """The bytes of whole runs of codes, in the low bits of int32s."""
    return [words >> 8 * byte & 0xFF for byte in range(packing.bytes_per_run(bits))]


def quantize_tile(
    x: jax.Array, format: Format, scaling: Scaling
) -> tuple[list[jax.Array], jax.Array]:
    element, width = element_of(format), x.shape[1]
    blocks = x.reshape(-1, BLOCK, width)
    scale = e8m0_codes(f32.magnitude_bits(blocks).max(1), element, scaling)
    codes = mx_codes(blocks, scale[:, None], format)
    if element.bits == 8:
        return [codes.reshape(x.shape)], scale
    runs = codes.reshape(-1, packing.codes_per_run(element.bits), width)
    words = (runs << _shifts(runs.shape, element.bits)).sum(1, dtype=jnp.int32)
    return bytes_of(words, element.bits), scale


def dequantize_tile(
    run: Sequence[jax.Array], scale: jax.Array, format: Format, dtype: jnp.dtype
) -> jax.Array:
    element, (rows, width) = element_of(format), run[0].shape
    codes = functools.reduce(operator.or_, (byte << 8 * i for i, byte in enumerate(run)))
    if element.bits < 8:
        shape = rows, packing.codes_per_run(element.bits), width
        codes = codes[:, None] >> _shifts(shape, element.bits)
    return mx_values(codes.reshape(-1, BLOCK, width), scale[:, None], format, dtype).reshape(
        -1, width
    )


def _shifts(shape: tuple[int, ...], bits: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, 1) * bits
