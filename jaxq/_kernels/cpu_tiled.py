"""Products on a CPU that dequantize one tile at a time, so the float weight never exists whole."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels.decode import DECODED_LEAVES, weights
from jaxq._kernels.operations import Conv, Dimensions, Kernel, Problem
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, to_array, with_dtype

# A float32 tile of this many weights stays in cache, and is still worth a second thread.
_LARGEST_TILE = 1 << 20
_SMALLEST_TILE = 1 << 16


class Tiling(NamedTuple):
    weights: int = _LARGEST_TILE


def _tilings(problem: Problem) -> list[Tiling]:
    """The default first, and then any that give this weight tiles of another size."""
    tilings = [Tiling(_LARGEST_TILE * n // 4) for n in (4, 1, 16)]
    sizes = [_tile_size(problem.w, problem.x.size, tiling) for tiling in tilings]
    return [tilings[sizes.index(size)] for size in dict.fromkeys(sizes)]


def _why_not(problem: Problem) -> str | None:
    return problem.why_not_local


def _run_dot(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    x = x.astype(jnp.promote_types(problem.op.dtype, jnp.float32))
    w = w if problem.rounds_weight else with_dtype(w, "float32")
    return _tiled_dot(x, w, problem.op.dims, problem.tiling or Tiling())


def _run_conv(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    """A large kernel is taken a few output features at a time."""
    op = problem.op
    size = max(_LARGEST_TILE, x.size) if op.groups == 1 else w.size
    axis, out_axis = op.numbers.rhs_spec[0], op.numbers.out_spec[1]
    return _map_tiles(lambda tile, _: op.on_floats(x, to_array(tile)), w, axis, size, out_axis)


TILED_DOT = Kernel(
    "cpu_tiled", (None, "xla"), ("cpu",), DECODED_LEAVES, _why_not, _run_dot, tilings=_tilings
)
TILED_CONV = Kernel(
    "cpu_tiled_conv", (None, "xla"), ("cpu",), DECODED_LEAVES, _why_not, _run_conv, Conv
)


def _tiled_dot(x: jax.Array, q: QArray, dims: Dimensions, tiling: Tiling) -> jax.Array:
    if q.ndim == 0:
        return _dot(x, weights(q), dims)
    size, free = _tile_size(q, x.size, tiling), dims.w_free(q.ndim)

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
            return _dot(x, weights(tile), dims)
        part = lax.dynamic_slice_in_dim(x, start, tile.shape[axis], partners[axis])
        return _dot(part, weights(tile), dims)

    return _map_tiles(product, q, axis, size, places.index(axis) if axis in places else None)


def _dot(x: jax.Array, w: jax.Array, dims: Dimensions) -> jax.Array:
    if w.ndim - 1 in dims.w_contracted and x.size < w.size:
        # XLA copies a dot's right operand into panels, so let that be the smaller one.
        y = lax.dot_general(w.astype(x.dtype), x, dims.swapped.numbers)
        return jnp.transpose(y, dims.unswap(x.ndim, w.ndim))
    return lax.dot_general(x, w.astype(x.dtype), dims.numbers)


def _tile_size(q: QArray, activations: int, tiling: Tiling) -> int:
    """Each tile rereads the activations, so it should be no smaller than they are."""
    if q.size <= _SMALLEST_TILE:
        return q.size
    wanted = max(min(q.size // 8, tiling.weights), _SMALLEST_TILE, activations)
    # Two tiles at least: outside a loop, XLA dequantizes every layer's weight before using any.
    return min(wanted, q.size // 2)


def _map_tiles(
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
