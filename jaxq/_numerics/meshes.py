"""What an array's type says about the devices that it is spread over."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding


def is_distributed(tree: Any) -> bool:
    """Whether XLA will partition work on these arrays, which it does not inside `shard_map`."""
    return any(
        math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes) > 1
        for mesh in _meshes(tree)
    )


def is_explicitly_sharded(tree: Any) -> bool:
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(tree))


def with_auto_axes(fn: Callable[..., Any], args: Any, shardings: Callable[[Any], Any]) -> Any:
    """`fn(*args)`, free to cut and regroup axes in ways that an Explicit mesh refuses.

    `shardings` maps the shapes of the result to its shardings.
    """
    if not is_explicitly_sharded(args):
        return fn(*args)
    mesh = next(mesh for mesh in _meshes(args) if mesh.explicit_axes)
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    with jax.sharding.use_abstract_mesh(mesh):
        if (result := jax.eval_shape(fn, *unsharded)) is None:
            return None
        on_auto = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes)
        return on_auto(*args, out_sharding=shardings(result))


def fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Replicated along any axis of `shape` that its mesh axes do not divide."""

    def fit(length: int, names: Any) -> Any:
        if not isinstance(names, str | tuple):
            return names
        axes = (names,) if isinstance(names, str) else names
        return None if length % math.prod(sharding.mesh.shape[a] for a in axes) else names

    return sharding.update(spec=jax.P(*map(fit, shape, sharding.spec)))


def _meshes(tree: Any) -> list[AbstractMesh]:
    return [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
