"""Reading the mesh and the sharding from an array's type, and changing them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding


def is_distributed(tree: Any) -> bool:
    """Whether XLA will partition work on these arrays, which it does not inside `shard_map`."""
    return any(
        math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes) > 1
        for mesh in _meshes(tree)
    )


def mesh_shape_of(tree: Any) -> tuple[int, ...]:
    """Empty if the arrays' types name no mesh."""
    return max((mesh.axis_sizes for mesh in _meshes(tree)), key=math.prod, default=())


def with_mesh_of(source: Any, tree: Any) -> Any:
    """Puts the Auto mesh in the types of a kernel's results, so that the next kernel sees it."""
    mesh = max(_meshes(source), key=lambda mesh: mesh.size)

    def typed(x: jax.Array) -> jax.Array:
        free = jax.P(*[jax.P.UNCONSTRAINED] * x.ndim)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    return tree if mesh.explicit_axes else jax.tree.map(typed, tree)


def whole_along(x: jax.Array, axis: int) -> jax.Array:
    """Asks XLA not to shard that axis, if the array's type names an Auto mesh."""
    if not (mesh := jax.typeof(x).sharding.mesh).auto_axes:
        return x
    spec = (None if a == axis else jax.P.UNCONSTRAINED for a in range(x.ndim))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P(*spec)))


def is_in_shard_map(tree: Any) -> bool:
    return any(mesh.manual_axes for mesh in _meshes(tree))


def is_explicitly_sharded(tree: Any) -> bool:
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(tree))


def replicated(x: jax.Array) -> jax.Array:
    """On an Explicit mesh, a copy on every device. Otherwise `x` itself."""
    if not is_explicitly_sharded(x):
        return x
    return jax.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, jax.P()))


def in_current_mesh(x: jax.Array) -> jax.Array:
    """A replicated array from outside `auto_axes`, made usable within."""
    own, mesh = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_foreign = own.explicit_axes and mesh.auto_axes and own != mesh
    return jax.reshard(x, NamedSharding(mesh, jax.P())) if is_foreign else x


def row_sharding(like: Any, rows: int) -> NamedSharding | None:
    """Shards the rows of [count, rows, columns] over the mesh axes of `like` that divide them."""
    given = getattr(jax.tree.leaves(like)[0], "sharding", None)
    if not isinstance(given, NamedSharding):
        return None
    names: tuple[str, ...] = ()
    for name in given.mesh.explicit_axes or given.mesh.auto_axes:
        if rows % math.prod(given.mesh.shape[each] for each in (*names, name)) == 0:
            names += (name,)
    return NamedSharding(given.mesh, jax.P(None, names or None))


def with_sharding(x: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    if sharding is None:
        return x
    return (jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint)(
        x, sharding
    )


def with_auto_axes(fn: Callable[..., Any], args: Any, shardings: Callable[[Any], Any]) -> Any:
    """`fn(*args)`, free to cut and regroup axes in ways that an Explicit mesh refuses.

    `shardings` maps the shapes of the result to its shardings.
    """
    if not is_explicitly_sharded(args):
        return fn(*args)
    mesh = next(mesh for mesh in _meshes(args) if mesh.explicit_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        whole = NamedSharding(mesh, jax.P())
        like = jax.tree.map(lambda x: x.update(sharding=whole), shape_of(args))
        if (result := jax.eval_shape(fn, *like)) is None:
            return None
        on_auto = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes)
        return on_auto(*args, out_sharding=shardings(result))


def divisible_sharding(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Replicated along any axis of `shape` that its mesh axes do not divide."""

    def fit(length: int, names: Any) -> Any:
        if not isinstance(names, str | tuple):
            return names
        axes = (names,) if isinstance(names, str) else names
        return None if length % math.prod(sharding.mesh.shape[a] for a in axes) else names

    return sharding.update(spec=jax.P(*map(fit, shape, sharding.spec)))


def match_varying_axes(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, a primitive's operands must all vary over the same mesh axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(every - axes), to="varying") if axes != every else x
        for x, axes in zip(arrays, varying, strict=True)
    ]


def varying_as(operand: jax.Array, result: Any) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result, which under `shard_map` varies as its operands do."""
    kind = jax.typeof(operand).manual_axis_type
    return jax.ShapeDtypeStruct(result.shape, result.dtype, manual_axis_type=kind)


def shape_of(tree: Any) -> Any:
    """Each leaf's shape and dtype, with no sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _meshes(tree: Any) -> list[AbstractMesh]:
    return [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
