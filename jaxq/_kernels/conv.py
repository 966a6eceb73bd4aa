"""Convolution with a quantized kernel."""

from collections.abc import Callable

import jax
from jax import lax

from jaxq._kernels import tiles
from jaxq._qarray.qarray import QArray, to_array


def quantized_conv(
    convolve: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    q: QArray,
    numbers: lax.ConvDimensionNumbers,
) -> jax.Array:
    """An ungrouped `convolve(x, q)`. A CPU takes a large kernel a few output features at a time."""

    def whole(x: jax.Array, q: QArray) -> jax.Array:
        return convolve(x, to_array(q))

    def tiled(x: jax.Array, q: QArray) -> jax.Array:
        size, axis = max(tiles.LARGEST_TILE, x.size), numbers.rhs_spec[0]
        return tiles.map_tiles(lambda tile, _: whole(x, tile), q, axis, size, numbers.out_spec[1])

    return lax.platform_dependent(x, q, cpu=tiled, default=whole)
