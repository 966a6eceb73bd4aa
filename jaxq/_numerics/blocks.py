"""Block geometry. A block is the values that share a scale, and a grid has one entry per block."""

import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._numerics.meshes import is_distributed

Shape = tuple[int, ...]

# XLA's CPU back end fuses the producer of a reduction only up to this length.
_FUSED_REDUCTION = 32
# LLVM vectorizes across blocks, and can shuffle apart only this many neighbours. With more it
# loads each entry alone, or on AVX-512 does not vectorize at all.
_SHUFFLED_REDUCTION = 8
_WORTH_TWO_STAGES = 1 << 20  # entries


def normalize_axes(axis: int | Sequence[int], shape: Shape) -> tuple[int, ...]:
    """The named axes, counted from the left and sorted."""
    try:
        axes = [operator.index(a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(f"axis must be an int or a tuple of ints, got {axis!r}") from None
    rank = len(shape)
    if rank == 0 and axes in ([], [-1]):
        return ()
    inside = {a % rank for a in axes if -rank <= a < rank}
    if not axes or len(inside) < len(axes):
        choices = f"one or more distinct axes from {-rank} to {rank - 1}" if rank else "axis=-1"
        raise ValueError(f"axis={axis!r} does not fit an array of shape {shape}; use {choices}")
    return tuple(sorted(inside))


def main_axis(shape: Shape, axes: Sequence[int], along: int) -> int:
    """The contracted axis that groups and packing run along: the last one that is long enough."""
    return max(axes, key=lambda a: (min(shape[a], along or 8), a))


def block_shape(shape: Shape, axes: Sequence[int], block: tuple[int, int]) -> Shape:
    """The extent on each axis of an `(along, across)` block, when `axes` are contracted."""
    along, across = block
    whole = [max(length, 1) for length in shape]
    extents = [1] * len(shape)
    channels = [a for a in range(len(shape)) if a not in axes]
    for a in [*(axes if along == 0 else ()), *(channels if across == 0 else ())]:
        extents[a] = whole[a]
    if across and channels:
        extents[channels[-1]] = across
    if along and axes:
        main = main_axis(shape, axes, along)
        extents[main] = along if len(axes) == 1 else min(along, whole[main])
        # A group longer than its axis, as on a 3 x 3 x 3 kernel, takes in the other axes.
        for a in reversed(axes):
            if a != main:
                extents[a] = min(along // math.prod(extents[i] for i in axes), whole[a])
    return tuple(extents)


def grid_shape(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-length // extent) for length, extent in zip(shape, block, strict=True))


def to_blocks(x: jax.Array, block: Shape) -> jax.Array:
    """Splits each axis into (blocks, extent), padding a short last block with zeros."""
    grid, extents = grid_shape(x.shape, block), _clipped_extents(x.shape, block)
    padding = [(0, g * e - length) for g, e, length in zip(grid, extents, x.shape, strict=True)]
    if any(spare for _, spare in padding):
        x = jnp.pad(x, padding)
    return _reshape(x, [n for pair in zip(grid, extents, strict=True) for n in pair])


def from_blocks(blocks: jax.Array, shape: Shape) -> jax.Array:
    padded = [g * e for g, e in zip(blocks.shape[::2], blocks.shape[1::2], strict=True)]
    return lax.slice(_reshape(blocks, padded), [0] * len(shape), shape)


def stack_axes(ndim: int, contracted: Sequence[int]) -> Shape:
    """The leading axes that index a stack of matrices, judging by the shape alone."""
    return tuple(range(min([*contracted, max(ndim - 2, 0)])))


def per_block(grid: jax.Array) -> jax.Array:
    """A grid, shaped to broadcast against the result of `to_blocks`."""
    return jnp.expand_dims(grid, range(1, 2 * grid.ndim, 2))


def spread(grid: jax.Array, block: Shape, shape: Shape) -> jax.Array:
    """Repeats each entry of a grid over its block."""
    pairs = zip(grid_shape(shape, block), _clipped_extents(shape, block), strict=True)
    return from_blocks(jnp.broadcast_to(per_block(grid), [n for p in pairs for n in p]), shape)


def block_max(x: jax.Array, block: Shape) -> jax.Array:
    """The grid of each block's largest entry, for int32 `x` with no entry below 0.

    The reductions start from 0, which XLA takes for their identity and may leave out.
    Callers pass the bits of floats: that is faster on a CPU, where a float reduction also flushes
    subnormals and, before JAX 0.12, drops NaN.
    """
    extents = _clipped_extents(x.shape, block)
    if any(map(jax.export.is_symbolic_dim, x.shape)) or is_distributed(x):
        return _plain_max(x, extents)
    longest = _SHUFFLED_REDUCTION if x.size >= _WORTH_TWO_STAGES else _FUSED_REDUCTION
    if math.prod(extents) <= longest:
        return _plain_max(x, extents)
    return lax.platform_dependent(
        x, cpu=lambda x: _staged_max(x, extents), default=lambda x: _plain_max(x, extents)
    )


def _plain_max(x: jax.Array, block: Shape) -> jax.Array:
    """`block_max` as one reduction."""
    blocks = to_blocks(x, block)
    return lax.reduce(blocks, np.int32(0), lax.max, range(1, blocks.ndim, 2))


def _staged_max(x: jax.Array, block: Shape) -> jax.Array:
    """Reduces one axis a little first, so that no temporary is as large as the array."""

    def first_step(axis: int) -> int:
        step = max(n for n in range(1, _FUSED_REDUCTION + 1) if block[axis] % n == 0)
        return _FUSED_REDUCTION if step < 8 < block[axis] == x.shape[axis] else step

    axis = max(reversed(range(x.ndim)), key=first_step)
    step = first_step(axis)
    if block[axis] < 16 * step and block[axis] % _SHUFFLED_REDUCTION == 0:
        step = _SHUFFLED_REDUCTION
    steps = tuple(step if a == axis else 1 for a in range(x.ndim))
    window = grid_shape(block, steps)
    even = x.size and x.shape[axis] % block[axis] == block[axis] % steps[axis] == 0
    if axis == x.ndim - 1 and window[axis] >= 16 and even:
        # Taking entries a window apart compares whole vectors, instead of the lanes of one.
        runs = x.reshape(*x.shape[:axis], -1, steps[axis], window[axis])
        partial = lax.collapse(lax.reduce(runs, np.int32(0), lax.max, [axis + 1]), axis)
    else:
        partial = _plain_max(x, steps)
    # Unlike a second reduce, a window is not merged with the first or fused around it.
    padding = [(0, -n % size) for n, size in zip(partial.shape, window, strict=True)]
    return lax.reduce_window(partial, np.int32(0), lax.max, window, window, padding)


def _reshape(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """On an Explicit mesh, JAX 0.10 fails on a reshape that also moves axes of length 1."""
    units = [a for a, length in enumerate(shape) if length == 1]
    x = x.squeeze([a for a, length in enumerate(x.shape) if length == 1])
    return jnp.expand_dims(x.reshape([n for n in shape if n != 1]), units)


def _clipped_extents(shape: Shape, block: Shape) -> Shape:
    pairs = zip(shape, block, strict=True)
    return tuple(jax.core.min_dim(extent, jax.core.max_dim(n, 1)) for n, extent in pairs)
