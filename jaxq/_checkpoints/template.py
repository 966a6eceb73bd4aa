"""Puts stored leaves on devices, in the containers, boxes and shardings of a template."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from jaxq._checkpoints.containers.orbax_folder import BareLeaves
from jaxq._checkpoints.tensor import Checkpoint, Tensor, abstract
from jaxq._qarray.leaves import WIDE_FLOATS, Leaves, child_names
from jaxq._qarray.qarray import (
    QArray,
    layout_of,
    leaves_of,
    with_dtype,
    with_stored_dtypes,
)
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.paths import Leaf, flatten


def restore_like(checkpoint: Checkpoint, like: Any) -> Any:
    """Everything is compared before any weight is read."""
    stored = {leaf.keys: leaf.value for leaf in flatten(checkpoint.tree)[0]}
    wanted, structure = flatten(like)
    values = []
    for leaf in wanted:
        # Flax and Orbax store a box as a dict with the one key "value".
        spellings = [leaf.keys + ("value",) * n for n in range(1 if leaf.box is None else 3)]
        if found := [keys for keys in spellings if keys in stored]:
            values.append(_checked(stored.pop(found[0]), leaf, checkpoint.published))
        elif callable(leaf.value):  # functions are not saved
            values.append(leaf.value)
        else:
            raise ValueError(f"`like` has {leaf.path!r}, but the file does not")
    if stored:
        raise ValueError(f"the file has {'/'.join(next(iter(stored)))!r}, but `like` does not")
    return structure.unflatten(map(_placed, values, wanted))


def to_device(x: Any, sharding: Any = None) -> Any:
    """Each process reads only its own shards. What JAX would narrow or cannot hold stays NumPy."""
    if not isinstance(x, Tensor):
        return x if sharding is None else jax.device_put(x, sharding)
    unusable = x.dtype.name.startswith("float6") or x.dtype.name in ("int1", "uint1")
    if unusable or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x.read()
    if sharding is None:
        return jax.device_put(x.read())
    in_parts = x.open_slices is not None and not sharding.is_fully_replicated
    whole = x.open_slices() if x.open_slices and in_parts else x.read()
    shards: dict[Any, np.ndarray] = {}

    def shard(index: Any) -> np.ndarray:
        if index not in shards:  # replicas are read once
            part = whole[tuple(slice(*bounds) for bounds in index)]
            shards[index] = np.array(part) if isinstance(part, np.memmap) else part
        return shards[index]

    return jax.make_array_from_callback(
        x.shape,
        sharding,
        lambda index: shard(tuple((s.start, s.stop) for s in index or ())),
        dtype=x.dtype,
    )


def _checked(x: Any, leaf: Leaf, published: bool) -> Any:
    template = leaf.value
    if isinstance(x, BareLeaves):
        if not isinstance(template, QArray) or _shapes(x.leaves) != _shapes(
            leaves_of(template).present
        ):
            raise _mismatch(x, leaf)
        # Older checkpoints have no label, and are taken on trust.
        if not x.names <= {*Leaves._fields, *child_names(layout_of(template))}:
            raise _mismatch(x, leaf)
        return QArray(layout_of(template), Leaves(**x.leaves))
    if published and isinstance(x, QArray) and str(getattr(template, "dtype", "")) in WIDE_FLOATS:
        x = with_dtype(x, template.dtype)
    if isinstance(template, QArray):
        template = with_stored_dtypes(template)
        agrees = isinstance(x, QArray) and (layout_of(x), _shapes(leaves_of(x).present)) == (
            layout_of(template),
            _shapes(leaves_of(template).present),
        )
    elif not leaf.is_array or not hasattr(x, "shape"):  # a step count may be a number in either
        agrees = getattr(x, "shape", ()) == np.shape(template) and not isinstance(x, QArray)
    else:
        agrees = (x.shape, x.dtype) == (tuple(template.shape), template.dtype)
    if not agrees:
        raise _mismatch(x, leaf)
    return x


def _shapes(leaves: dict[str, Any]) -> dict[str, Any]:
    return {name: (np.shape(x), getattr(x, "dtype", None)) for name, x in leaves.items()}


def _placed(x: Any, leaf: Leaf) -> Any:
    template = leaf.value
    try:
        if isinstance(template, QArray):
            pairs = zip(*map(jax.tree.leaves, (x, template)), strict=True)
            placed = [to_device(a, _sharding(b)) for a, b in pairs]
            return jax.tree.unflatten(jax.tree.structure(x), placed)
        sharding = _sharding(template) if hasattr(x, "shape") else None
        if not isinstance(x, QArray):
            return to_device(x, sharding)
        if sharding is None:
            return jax.tree.map(to_device, x)
        return jax.tree.map(to_device, x, leaf_shardings(abstract(x), sharding))
    except ValueError as error:
        raise ValueError(f"{leaf.path!r}: {error}") from None


def _sharding(template: Any) -> Any:
    """An array that was never placed should not tie the loaded one to its device."""
    sharding = getattr(template, "sharding", None) if getattr(template, "committed", True) else None
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    mesh = jax.sharding.get_mesh()  # `jax.eval_shape` names axes, but no devices
    if mesh.shape == sharding.mesh.shape and not mesh.empty:
        return sharding.update(mesh=mesh)
    if any(sharding.spec):
        raise ValueError(
            f"`like` shards it as {sharding.spec} over a mesh with no devices; load inside "
            "`with jax.set_mesh(mesh):`, or give `like` a NamedSharding of that mesh"
        )
    return None


def _mismatch(x: Any, leaf: Leaf) -> ValueError:
    def describe(x: Any) -> str:
        if isinstance(x, BareLeaves):
            label = min(x.names - {*Leaves._fields}, default=":unknown format").split(":")[1]
            return f"a QArray of {label} with the leaves {x.leaves}"
        plain = hasattr(x, "shape") and not isinstance(x, QArray)
        return f"{x.dtype}{list(x.shape)}" if plain else repr(x)

    return ValueError(
        f"{leaf.path!r} is {describe(x)} in the file, but {describe(leaf.value)} in `like`"
    )
