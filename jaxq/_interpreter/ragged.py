"""A ragged dot as ordinary products, each of a tile of rows with the one expert that they chose.

The walker replays this in its place. So experts are gathered as any weight is, and every handler,
kernel and derivative that serves `dot_general` serves them too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._jax_internals import Equation, operand_of, result_of
from jaxq._kernels.operations import Axes, Dimensions, Dot
from jaxq._numerics.meshes import match_varying_axes

_MOST_ROWS = 256  # in a tile
_MOST_TILES = 8  # in one product, since a kernel that cannot read them in place copies each expert


def as_dots(eqn: Equation) -> Callable[..., jax.Array] | None:
    """A function of its operands, or None if it sums over the ragged axis or has no fixed size."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    dims, (ragged,) = Dimensions.of(numbers.dot_dimension_numbers), numbers.lhs_ragged_dimensions
    op = Dot(dims, eqn.params["precision"], result_of(eqn).dtype)
    if ragged in dims.x_batch:
        return lambda x, w, _: op.on_floats(x, w)
    is_fixed = all(isinstance(n, int) and n for i in (0, 1) for n in operand_of(eqn, i).shape)
    if ragged in dims.x_contracted or eqn.params["group_offset"] is not None or not is_fixed:
        return None
    return functools.partial(_by_expert, op, ragged, *numbers.rhs_group_dimensions)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_expert(
    op: Dot, ragged: int, group: int, x: jax.Array, w: jax.Array, sizes: Any
) -> jax.Array:
    dims, free = op.dims, op.dims.x_free(x.ndim)
    first = len(dims.x_batch) + free.index(ragged)  # each index of earlier axes has its own groups
    within = [a for a in range(w.ndim) if a not in (group, *dims.w_batch)]
    inputs = tuple(1 + within.index(a) for a in dims.w_contracted)
    dot = functools.partial(
        lax.dot_general, precision=op.precision, preferred_element_type=op.dtype
    )
    fn: Callable[..., jax.Array] = functools.partial(_tiled, dot, inputs)
    for axis in reversed(range(first)):
        fn = jax.vmap(fn, (0, 0 if axis < len(dims.w_batch) else None, 0))
    x = x.transpose(*dims.x_batch, *free, *dims.x_contracted)
    sizes = jnp.broadcast_to(sizes.astype(jnp.int32), (*x.shape[:first], sizes.shape[-1]))
    return fn(x, w.transpose(*dims.w_batch, group, *within), sizes)


def _tiled(dot: Any, inputs: Axes, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """`x` is [rows, ..., *inputs], and `w` is [experts, ...]."""
    experts, rows = tiles_of(len(x), sizes, tile_size(len(x), len(w)))
    contracted = tuple(range(x.ndim + 1 - len(inputs), x.ndim + 1))

    def multiply(experts: jax.Array, tiles: jax.Array) -> jax.Array:
        chosen = w.at[experts].get(mode="fill", wrap_negative_indices=False)
        return dot(tiles, chosen, ((contracted, inputs), ((0,), (0,))))

    if len(experts) <= _MOST_TILES:
        products = multiply(experts, into_tiles(x, rows))
    else:
        spare = 0, -len(experts) % _MOST_TILES
        experts = jnp.pad(experts, spare, constant_values=len(w))
        rows = jnp.pad(rows, (spare, (0, 0)), constant_values=len(x))
        steps = [y.reshape(-1, _MOST_TILES, *y.shape[1:]) for y in (experts, into_tiles(x, rows))]
        like = jax.eval_shape(multiply, *(y[0] for y in steps))

        def skip(experts: jax.Array, tiles: jax.Array) -> jax.Array:
            return _zeros(like.shape, like.dtype, tiles, w)

        # Without `checkpoint`, the backward pass would keep a copy of each tile's expert.
        step = jax.checkpoint(
            lambda step: lax.cond(step[0][0] < len(w), multiply, skip, *step), prevent_cse=False
        )
        products = lax.collapse(lax.map(step, steps), 0, 2)
    return out_of_tiles(products, rows, len(x))


def into_tiles(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def out_of_tiles(tiles: jax.Array, rows: jax.Array, length: int) -> jax.Array:
    y = _zeros((length, *tiles.shape[2:]), tiles.dtype, tiles)
    return y.at[rows].set(tiles, mode="drop", wrap_negative_indices=False)


def _zeros(shape: Axes, dtype: Any, *varying_as: jax.Array) -> jax.Array:
    return match_varying_axes([jnp.zeros(shape, dtype), *varying_as])[0]


def tile_size(length: int, experts: int) -> int:
    """The largest power of two within the mean group, so that padding adds at most as many rows."""
    return min(1 << max(length // experts, 1).bit_length() - 1, _MOST_ROWS)


def tiles_of(length: int, sizes: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Each tile's expert, and its rows. Spare tiles and spare rows have indices out of range."""
    count = len(sizes)
    tiles = jnp.arange((length + min(count, length) * (size - 1)) // size, dtype=jnp.int32)
    ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), length)
    starts = jnp.pad(ends[:-1], (1, 0))
    needed = (ends - starts + size - 1) // size
    last_tiles = jnp.cumsum(needed, dtype=jnp.int32)
    experts = (last_tiles <= tiles[:, None]).sum(1, dtype=jnp.int32)
    own = jnp.minimum(experts, count - 1)
    firsts = (starts - (last_tiles - needed) * size)[own] + tiles * size
    rows = firsts[:, None] + jnp.arange(size, dtype=jnp.int32)
    return experts, jnp.where(rows < ends[own, None], rows, length)
