"""The tiled order in which NVIDIA's block-scaled matmuls read their scales."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

_ROWS, _COLUMNS = 128, 4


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
    scale = _one_byte(scale, rank=2)
    *batch, rows, columns = scale.shape
    padding = [(0, 0)] * len(batch) + [(0, -rows % _ROWS), (0, -columns % _COLUMNS)]
    grid = jnp.pad(lax.bitcast_convert_type(scale, jnp.uint8), padding)
    down, across = _tiles(rows, columns)
    tiles = grid.reshape(*batch, down, 4, 32, across, _COLUMNS).swapaxes(-4, -2)
    return lax.bitcast_convert_type(lax.collapse(tiles, len(batch)), scale.dtype)


def unswizzle_scales(swizzled: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `swizzle_scales`, for a grid whose shape ends in (rows, columns)."""
    swizzled = _one_byte(swizzled, rank=1)
    (*batch, length), (rows, columns) = swizzled.shape, shape[-2:]
    down, across = _tiles(rows, columns)
    if length != (needed := down * across * _ROWS * _COLUMNS):
        raise ValueError(f"a swizzled grid of shape {shape} has {needed} bytes, got {length}")
    tiles = lax.bitcast_convert_type(swizzled, jnp.uint8).reshape(*batch, down, across, 32, 4, 4)
    grid = tiles.swapaxes(-4, -2).reshape(*batch, down * _ROWS, across * _COLUMNS)
    return lax.bitcast_convert_type(grid[..., :rows, :columns], swizzled.dtype)


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // _ROWS), -(-columns // _COLUMNS)


def _one_byte(scale: ArrayLike, rank: int) -> jax.Array:
    scale = jnp.asarray(scale)
    if scale.dtype.itemsize != 1 or scale.ndim < rank:
        raise ValueError(
            f"expected E8M0, E4M3 or uint8 scales with at least {rank} axes, "
            f"got {scale.dtype}{list(scale.shape)}"
        )
    return scale
