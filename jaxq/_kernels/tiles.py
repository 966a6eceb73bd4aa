"""Runs a product over one slice of a weight at a time, so the float weight never exists whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

# A float32 tile of this many weights stays in cache, and is still worth a second thread.
LARGEST_TILE = 1 << 20
_SMALLEST_TILE = 1 << 16


def tile_size(q: QArray, activations: int) -> int:
    """Each tile rereads the activations, so it should be no smaller than they are."""
    if q.size <= _SMALLEST_TILE:
        return q.size
    wanted = max(min(q.size // 8, LARGEST_TILE), _SMALLEST_TILE, activations)
    # Two tiles at least: outside a loop, XLA dequantizes every layer's weight before using any.
    return min(wanted, q.size // 2)


def map_tiles(
    product: Callable[[QArray, int | jax.Array], jax.Array],
    q: QArray,
    axis: int,
    size: int,
    out_axis: int | None,
) -> jax.Array:
    """Calls `product(tile, start)` on tiles of about `size` weights, cut along `axis`.

    The results are joined along `out_axis`, or added up if that is None.
    """
    length, step = q.shape[axis], _step(q, axis, size)
    if step >= length:
        return product(q, 0)
    count, rest = divmod(length, step)

    @jax.checkpoint  # or the backward pass would keep every float tile
    def on_tile(start: jax.Array) -> jax.Array:
        return product(structure.slice_axis(q, axis, start, step), start)

    starts = jnp.arange(count, dtype=jnp.int32) * step
    if out_axis is None:
        total, _ = lax.scan(lambda y, at: (y + on_tile(at), None), on_tile(starts[0]), starts[1:])
    else:
        total = lax.collapse(
            jnp.moveaxis(lax.map(on_tile, starts), 0, out_axis), out_axis, out_axis + 2
        )
    if not rest:
        return total
    last = product(structure.slice_axis(q, axis, length - rest, rest), length - rest)
    return total + last if out_axis is None else jnp.concatenate([total, last], out_axis)


def _step(q: QArray, axis: int, size: int) -> int:
    """The length of a tile: aligned, and if possible one that leaves no remainder."""
    length, unit = q.shape[axis], structure.alignment(q, axis)
    if size >= q.size:
        return length
    units = max(size * length // q.size // unit, 1)
    steps = [unit * n for n in range(units, units // 2, -1)]
    vectors = [step for step in steps if step % 16 == 0] or steps
    return next((step for step in vectors if length % step == 0), vectors[0])
