"""Byte layouts: packed codes, and the tiled order in which NVIDIA's matmuls read scales.

Codes of 1 to 7 bits are a stream of bits along one axis, low bits first. A run is the fewest
codes that fill whole bytes: two 4-bit codes, or four 6-bit codes in three.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq._numerics.blocks import Shape, from_blocks, grid_shape

_TILE = _TILE_ROWS, _TILE_COLUMNS = 128, 4  # of swizzled scales


def codes_per_run(bits: int) -> int:
    return 8 // math.gcd(bits, 8)


def bytes_per_run(bits: int) -> int:
    return bits // math.gcd(bits, 8)


def packed_length(length: int, bits: int) -> int:
    return -(-length * bits // 8)


def byte_codes(data: jax.Array) -> jax.Array:
    """The codes of data that has one in each byte, as int32."""
    return data.astype(jnp.int32) & 0xFF


def pack(codes: jax.Array, bits: int, axis: int) -> jax.Array:
    """Packs int32 codes below 2**bits into uint8. Spare bits in the last byte are zero."""
    axis %= codes.ndim
    # A reduction joins up to four codes into a word. JAX 0.10 does not vectorize strided slices.
    count = min(codes_per_run(bits), 4)
    shifted = split(codes, axis, count) << (_places(count, axis, codes.ndim) * bits)
    # A sum, since XLA cannot OR across devices.
    words, width = lax.reduce(shifted, np.int32(0), lax.add, [axis + 1]), count * bits
    runs = split(words, axis, codes_per_run(width))
    run_bytes = []
    for byte in range(bytes_per_run(bits)):
        overlapping = range(8 * byte // width, (8 * byte + 7) // width + 1)
        pieces = (_shift_left(_nth(runs, i, axis), i * width - 8 * byte) for i in overlapping)
        run_bytes.append(functools.reduce(operator.or_, pieces).astype(jnp.uint8))
    return merge(jnp.stack(run_bytes, axis + 1), axis, packed_length(codes.shape[axis], bits))


def pack_blocks(codes: jax.Array, bits: int, axis: int, shape: Shape) -> jax.Array:
    """`pack(from_blocks(codes, shape), ...)`, which JAX 0.10 would not vectorize."""
    blocks, extent = codes.shape[2 * axis : 2 * axis + 2]
    if shape[axis] % codes_per_run(bits) or (blocks > 1 and extent % codes_per_run(bits)):
        return pack(from_blocks(codes, shape), bits, axis)
    stored = (*shape[:axis], packed_length(shape[axis], bits), *shape[axis + 1 :])
    return from_blocks(pack(codes, bits, 2 * axis + 1), stored)


def unpack(data: jax.Array, bits: int, axis: int, length: int) -> jax.Array:
    """The first `length` codes along `axis`, as int32."""
    axis %= data.ndim
    runs = split(data, axis, bytes_per_run(bits))
    count = codes_per_run(bits)
    place = _places(count, axis, data.ndim)
    # One shift by place fuses into its consumer, which interleaving the codes would not.
    if count * bits < 32:
        codes = jnp.expand_dims(_field(runs, axis, 0, count * bits), axis + 1) >> (place * bits)
    else:
        low, high = (
            jnp.expand_dims(_field(runs, axis, start, 4 * bits), axis + 1)
            for start in (0, 4 * bits)
        )
        codes = jnp.where(place < 4, low, high) >> ((place & 3) * bits)
    return merge(codes & ((1 << bits) - 1), axis, length)


def run_field(run: Sequence[jax.Array], start: int, width: int, to: int = 0) -> jax.Array:
    """The `width` bits from bit `start` of a run's bytes, at bit `to`. The rest is not masked."""
    pieces = (
        _shift_left(run[byte].astype(jnp.int32), 8 * byte - start + to)
        for byte in range(start // 8, (start + width - 1) // 8 + 1)
    )
    return functools.reduce(operator.or_, pieces)


def split(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Turns `axis` into (runs, size), padding the last run with zeros."""
    if spare := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, spare * (i == axis)) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def merge(x: jax.Array, axis: int, length: int) -> jax.Array:
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, length, axis=axis)


def swizzle_scales(scale: ArrayLike) -> jax.Array:
    """Lays a grid of one-byte scales out in tiles of 128 rows and 4 columns.

    The grid is padded with zero bytes to whole tiles, T in each row of them. Entry (r, c) goes to
    `512 * (r // 128 * T + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4`.

    Args:
        scale: [..., rows, columns], such as the `scale` of an MX or NVFP4 array that was
            quantized along its last axis.

    Returns:
        [..., bytes], in the same dtype.

    >>> swizzle_scales(jnp.ones((130, 3), jnp.float8_e8m0fnu)).shape
    (1024,)
    """
    scale = _checked_byte_scales(scale, rank=2)
    *batch, rows, columns = scale.shape
    padding = [(0, 0)] * len(batch) + [(0, -rows % _TILE_ROWS), (0, -columns % _TILE_COLUMNS)]
    grid = jnp.pad(lax.bitcast_convert_type(scale, jnp.uint8), padding)
    down, across = grid_shape((rows, columns), _TILE)
    tiles = grid.reshape(*batch, down, 4, 32, across, _TILE_COLUMNS).swapaxes(-4, -2)
    return lax.bitcast_convert_type(lax.collapse(tiles, len(batch)), scale.dtype)


def unswizzle_scales(swizzled: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `swizzle_scales`, for a grid whose shape ends in (rows, columns)."""
    swizzled = _checked_byte_scales(swizzled, rank=1)
    (*batch, length), (rows, columns) = swizzled.shape, shape[-2:]
    down, across = grid_shape((rows, columns), _TILE)
    if length != (needed := down * across * _TILE_ROWS * _TILE_COLUMNS):
        raise ValueError(f"a swizzled grid of shape {shape} has {needed} bytes, got {length}")
    tiles = lax.bitcast_convert_type(swizzled, jnp.uint8).reshape(*batch, down, across, 32, 4, 4)
    grid = tiles.swapaxes(-4, -2).reshape(*batch, down * _TILE_ROWS, across * _TILE_COLUMNS)
    return lax.bitcast_convert_type(grid[..., :rows, :columns], swizzled.dtype)


def _checked_byte_scales(scale: ArrayLike, rank: int) -> jax.Array:
    scale = jnp.asarray(scale)
    if scale.dtype.itemsize != 1 or scale.ndim < rank:
        raise ValueError(
            f"expected E8M0, E4M3 or uint8 scales with at least {rank} axes, "
            f"got {scale.dtype}{list(scale.shape)}"
        )
    return scale


def _field(runs: jax.Array, axis: int, start: int, width: int) -> jax.Array:
    return run_field([_nth(runs, i, axis) for i in range(runs.shape[axis + 1])], start, width)


def _places(count: int, axis: int, ndim: int) -> jax.Array:
    """Each code's place in its run, to broadcast against the result of `split`."""
    return lax.broadcasted_iota(
        jnp.int32, (*[1] * (axis + 1), count, *[1] * (ndim - axis - 1)), axis + 1
    )


def _shift_left(x: jax.Array, by: int) -> jax.Array:
    return x if by == 0 else x << by if by > 0 else x >> -by


def _nth(runs: jax.Array, index: int, axis: int) -> jax.Array:
    return lax.index_in_dim(runs, index, axis + 1, keepdims=False)
