"""A sharding for each leaf of a `QArray`, from the sharding of the array that it stands for."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxq._qarray.qarray import QArray


def leaf_shardings(q: QArray, sharding: Sharding) -> QArray:
    """A leaf is replicated along any axis that its mesh axes do not divide."""
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda _: sharding, q)

    def fit(length: int, names: Any) -> Any:
        if not isinstance(names, str | tuple):
            return names
        axes = (names,) if isinstance(names, str) else names
        return None if length % math.prod(sharding.mesh.shape[a] for a in axes) else names

    return jax.tree.map(
        lambda leaf: sharding.update(spec=PartitionSpec(*map(fit, leaf.shape, sharding.spec))), q
    )


def is_explicitly_sharded(tree: Any) -> bool:
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(tree))
