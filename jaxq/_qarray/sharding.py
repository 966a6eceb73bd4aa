"""A sharding for each leaf of a `QArray`, from the sharding of the array that it stands for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jaxq._numerics.meshes import fitted, is_explicitly_sharded, with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray


def leaf_shardings(q: QArray, sharding: Sharding) -> QArray:
    """A leaf is replicated along any axis that its mesh axes do not divide."""
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda _: sharding, q)
    return jax.tree.map(lambda leaf: fitted(sharding, leaf.shape), q)


def named_sharding(x: jax.Array) -> NamedSharding | None:
    """While tracing, only an Explicit mesh tells. On an Auto one, XLA propagates it."""
    if is_explicitly_sharded(x):
        return jax.typeof(x).sharding
    sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.auto_axes else None


def sharded_as(
    sharding: NamedSharding | None, quantizer: Callable[..., QArray], *args: Any
) -> QArray:
    """`quantizer(*args)`, with each leaf sharded as the array that it was made from."""
    if sharding is None:
        return quantizer(*args)
    if is_explicitly_sharded(args):
        return with_auto_axes(quantizer, args, lambda q: leaf_shardings(q, sharding))
    q = quantizer(*args)
    return jax.lax.with_sharding_constraint(q, leaf_shardings(q, sharding))


def whole_blocks_per_shard(x: Any, sharding: NamedSharding) -> Any:
    """The same numbers, laid out so that `shard_map` can cut each leaf on its own."""
    if not isinstance(x, QArray):
        return x
    lengths = sharding.shard_shape(x.shape)
    cut = [a for a, length in enumerate(lengths) if length != x.shape[a]]
    straddled = [
        a for a in cut if lengths[a] % structure.alignment(x, a) or a == structure.order_axis(x)
    ]
    if straddled:
        split = functools.partial(structure.split_blocks, axes=straddled)
        x = with_auto_axes(split, (x,), lambda q: leaf_shardings(q, sharding))
    return jax.reshard(x, leaf_shardings(x, sharding)) if sharding.mesh.explicit_axes else x
