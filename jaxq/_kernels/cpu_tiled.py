"""The CPU product for many rows: dequantize a tile that fits in cache, and multiply by it."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._kernels import tiles
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.weights import weights, weights_from_codes
from jaxq._numerics import packing
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray


def tiled_dot(x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array:
    if q.ndim == 0:
        return _dot(x, weights(q), dims)
    size, free = tiles.tile_size(q, x.size), dims.w_free(q.ndim)

    def too_coarse(axis: int) -> int:
        return max(q.size // q.shape[axis] * max(structure.alignment(q, axis), 16), size)

    # Among axes that can be cut finely enough, a free one needs no sum and no slice of x.
    axis = min((*free, *dims.w_batch, *dims.w_contracted), key=too_coarse)
    partners = dict(
        zip(dims.w_batch + dims.w_contracted, dims.x_batch + dims.x_contracted, strict=True)
    )
    places = (*dims.w_batch, *[None] * len(dims.x_free(x.ndim)), *free)

    def product(tile: QArray, start: int | jax.Array) -> jax.Array:
        if axis not in partners:
            return _tile_dot(x, tile, dims)
        part = lax.dynamic_slice_in_dim(x, start, tile.shape[axis], partners[axis])
        return _tile_dot(part, tile, dims)

    return tiles.map_tiles(product, q, axis, size, places.index(axis) if axis in places else None)


def _tile_dot(x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array:
    bits, last = element_of(q.format).bits, q.ndim - 1
    run, extent = packing.codes_per_run(bits), q.block_shape[last]
    if (
        structure.packed_axis(q) != last
        or last not in dims.w_contracted
        or math.gcd(q.shape[last], extent) % run
    ):
        return _dot(x, weights(q), dims)
    # Interleaving codes along the last axis does not vectorize. Each place in a run gets a
    # product of its own instead, with the activations that belong to it.
    x_axis = dims.x_contracted[dims.w_contracted.index(last)]
    block = (*q.block_shape[:last], extent // run)
    products = [
        _dot(
            lax.slice_in_dim(x, place, None, run, x_axis),
            weights_from_codes(packing.top_aligned(q._data, bits, last, place), q, block),
            dims,
        )
        for place in range(run)
    ]
    return add_up(products)


def add_up(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _dot(x: jax.Array, w: jax.Array, dims: Dimensions) -> jax.Array:
    if w.ndim - 1 in dims.w_contracted and x.size < w.size:
        # The right operand is repacked, which is wasted on a weight that few rows use.
        y = lax.dot_general(w.astype(x.dtype), x, dims.swapped.numbers)
        return jnp.transpose(y, dims.unswap(x.ndim, w.ndim))
    return lax.dot_general(x, w.astype(x.dtype), dims.numbers)
