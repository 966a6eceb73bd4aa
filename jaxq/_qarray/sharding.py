"""A sharding for each leaf of a `QArray`, from the sharding of the array that it stands for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxq._formats.format import element_of
from jaxq._numerics.meshes import divisible_sharding, is_explicitly_sharded, with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, layout_of, leaves_of, relayout, with_leaves
from jaxq._qarray.transforms import runs_in


def leaf_shardings(q: QArray, sharding: Sharding) -> QArray:
    """A leaf is replicated along any axis that its mesh axes do not divide."""
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda _: sharding, q)
    return jax.tree.map(lambda leaf: divisible_sharding(sharding, leaf.shape), q)


def moved_sharding(
    sharding: NamedSharding, sources: Sequence[Sequence[int]], q: QArray
) -> NamedSharding:
    """For `q`, whose axes are made of these axes of an array with that sharding."""
    spec: list[tuple[str, ...]] = [()] * q.ndim
    for source, names in enumerate(sharding.spec):
        for name in (names,) if isinstance(names, str) else names or ():
            for a in range(q.ndim):
                parts = math.prod(sharding.mesh.shape[each] for each in (*spec[a], name))
                if source in sources[a] and leaves_of(q).data.shape[a] % parts == 0:
                    spec[a] += (name,)
                    break
    return sharding.update(spec=jax.P(*(names or None for names in spec)))


def named_sharding(x: jax.Array) -> NamedSharding | None:
    """While tracing, only an Explicit mesh tells. On an Auto one, XLA propagates it."""
    if is_explicitly_sharded(x):
        return jax.typeof(x).sharding
    sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.auto_axes else None


def sharded_as(sharding: NamedSharding | None, quantizer: Callable[..., Any], *args: Any) -> Any:
    """`quantizer(*args)`, with each leaf sharded as the array that it was made from."""
    if sharding is None:
        return quantizer(*args)
    if is_explicitly_sharded(args):
        return with_auto_axes(quantizer, args, lambda q: leaf_shardings(q, sharding))
    q = quantizer(*args)
    return jax.lax.with_sharding_constraint(q, leaf_shardings(q, sharding))


def whole_blocks_per_shard(x: Any, sharding: NamedSharding) -> Any:
    """The same numbers, laid out so that `shard_map` can cut each leaf on its own.

    None if it cuts runs that a transform mixes.
    """
    if not isinstance(x, QArray):
        return x
    lengths = sharding.shard_shape(x.shape)
    if any(lengths[axis] % run for axis, run in runs_in(layout_of(x)).items()):
        return None
    cut = [a for a, length in enumerate(lengths) if length != x.shape[a]]
    straddled = [
        a for a in cut if lengths[a] % structure.alignment(x, a) or a in structure.order_axes(x)
    ]
    if not straddled:
        return x
    split = functools.partial(structure.split_blocks, axes=straddled)
    return with_auto_axes(split, (x,), lambda q: leaf_shardings(q, sharding))


def can_cut(x: Any, axis: int, parts: int, whole_blocks: bool) -> bool:
    """Whether equal shards of an array or QArray cut no byte and, if asked, no block."""
    length, rest = divmod(x.shape[axis], parts)
    if rest or not isinstance(x, QArray):
        return not rest
    cuts_bytes = axis == structure.packed_axis(x) and length * element_of(x.format).bits % 8
    return not cuts_bytes and not (whole_blocks and length % x.block_shape[axis])


def shardings_for_cut(x: Any, mesh: Mesh, cut: jax.P) -> list[NamedSharding]:
    """For each leaf. Grids are whole along an axis on which blocks straddle the shards."""
    _, *grids = jax.tree.leaves(x)
    lengths = NamedSharding(mesh, cut).shard_shape(x.shape)
    specs = [cut]
    for grid in grids:
        axes = zip(cut, lengths, x.block_shape, grid.shape[: x.ndim], strict=True)
        specs.append(jax.P(*(None if n % extent or g == 1 else by for by, n, extent, g in axes)))
    return [NamedSharding(mesh, spec) for spec in specs]


def own_shard(local: Any, whole: Any, mesh: Mesh, cut: jax.P) -> Any:
    """A device's part of the abstract `whole`, from leaves sharded by `shardings_for_cut`."""
    if not isinstance(whole, QArray):
        return local
    lengths = NamedSharding(mesh, cut).shard_shape(whole.shape)
    side, block = leaves_of(local).side, list(whole.block_shape)
    for axis, (names, length, extent) in enumerate(
        zip(cut, lengths, whole.block_shape, strict=True)
    ):
        if names and structure.grid_shape(whole)[axis] == 1:
            block[axis] = length
        elif names and length % extent:
            block[axis] = math.gcd(length, extent)
            starts = jax.lax.axis_index(names) * length + jnp.arange(0, length, block[axis])
            for name, grid in side.items():
                if grid.shape[axis] > 1:
                    side[name] = jnp.take(grid, starts // extent, axis, mode="clip")
    return relayout(with_leaves(local, **side), block=tuple(block))
