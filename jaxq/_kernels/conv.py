"""Convolution with a quantized kernel."""

import functools
from typing import Any

import jax
from jax import lax

from jaxq._kernels import tiles
from jaxq._numerics.meshes import is_distributed
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, to_array


@functools.partial(jax.jit, static_argnames="options")
def quantized_conv(x: jax.Array, q: QArray, options: tuple[tuple[str, Any], ...]) -> jax.Array:
    """An ungrouped convolution. A CPU takes a large kernel a few output features at a time.

    `options` are the parameters of the `conv_general_dilated` primitive.
    """
    numbers = dict(options)["dimension_numbers"]

    def whole(x: jax.Array, q: QArray) -> jax.Array:
        return lax.conv_general_dilated_p.bind(x, to_array(q), **dict(options))

    def tiled(x: jax.Array, q: QArray) -> jax.Array:
        size, axis = max(tiles.LARGEST_TILE, x.size), numbers.rhs_spec[0]
        return tiles.map_tiles(lambda tile, _: whole(x, tile), q, axis, size, numbers.out_spec[1])

    if is_distributed((x, q)):
        return whole(x, q)
    return lax.platform_dependent(x, structure.regular(q), cpu=tiled, default=whole)
