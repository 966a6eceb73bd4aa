"""`load`: puts stored leaves on devices, in the containers, boxes and shardings of `like`."""

import functools
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from jaxq._checkpoints.containers.orbax_folder import BareLeaves
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.limits import prefixed_errors
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.tensor import Checkpoint, Tensor, abstract, nbytes_of
from jaxq._qarray.leaves import WIDE_FLOATS, Leaves, child_names
from jaxq._qarray.qarray import QArray, layout_of, leaves_of, with_dtype, with_stored_dtypes
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.paths import Leaf, flatten


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a safetensors, Orbax, Flax msgpack or GGUF checkpoint, whoever wrote it.

    A model that another library quantized is a flat dict, with a QArray under the name of each
    float weight.

    Args:
        path: A file, a folder, or "hf://OWNER/MODEL".
        like: A tree whose containers, boxes and shardings the result takes. It may be abstract,
            and may have float arrays where the file has QArrays. Without it, the result is made
            of dicts, lists and tuples.

    Raises:
        ValueError: The checkpoint is damaged, unsupported or from a newer jaxq, or `like` differs
            from it in a path, a shape, a dtype or a format.
    """
    checkpoint = open_named(os.fspath(path))
    if like is None:
        refuse_bare_leaves(checkpoint, path)
    try:
        if like is None:
            return jax.tree.map(_to_device, checkpoint.tree)
        return _restore_like(checkpoint, like)
    except MemoryError:
        size = f"{nbytes_of(checkpoint.tree):,} bytes"
        raise MemoryError(f"cannot load {path}: its {size} do not fit in memory") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _restore_like(checkpoint: Checkpoint, like: Any) -> Any:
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
            raise ValueError(f"`like` has {leaf.path!r}, but the file does not{_fix(leaf.path)}")
    if stored:
        path = "/".join(next(iter(stored)))
        raise ValueError(f"the file has {path!r}, but `like` does not{_fix(path)}")
    return structure.unflatten(map(_placed, values, wanted))


def _fix(path: str) -> str:
    """For a path at which the file and `like` differ."""
    return (
        "; a module that has generated holds its KV cache. Save nnx.state(model, "
        "nnx.Not(nnx.Cache)), and load into a model that has no cache yet"
    ) * ("cache" in path.lower())


def _to_device(x: Any, sharding: Any = None) -> Any:
    """Each process reads only its own shards. What JAX would narrow or cannot hold stays NumPy."""
    if not isinstance(x, Tensor):
        return x if sharding is None else jax.device_put(x, sharding)
    unusable = x.dtype.name.startswith("float6") or x.dtype.name in ("int1", "uint1")
    if unusable or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x.read()
    if sharding is None:
        return jax.device_put(x.read())
    read_part = None if sharding.is_fully_replicated else x.read_part
    read = read_part or x.read().__getitem__

    @functools.cache  # replicas are read once
    def shard(bounds: tuple[Any, ...]) -> np.ndarray:
        return read(tuple(slice(*each) for each in bounds))

    def callback(index: Any) -> np.ndarray:
        return shard(tuple((s.start, s.stop) for s in index or ()))

    return jax.make_array_from_callback(x.shape, sharding, callback, dtype=x.dtype)


def _checked(x: Any, leaf: Leaf, published: bool) -> Any:
    """The stored value `x`, if it agrees with this leaf of `like`."""
    template = leaf.value
    if isinstance(x, BareLeaves):
        if not isinstance(template, QArray):
            raise _mismatch(x, leaf)
        layout, q = layout_of(template), QArray(layout_of(template), Leaves(**x.leaves))
        # One key names the format, but not in older checkpoints, which are taken on trust.
        if _shapes(q) != _shapes(template) or x.names - {*Leaves._fields, *child_names(layout)}:
            raise _mismatch(x, leaf)
        return q
    if published and isinstance(x, QArray) and str(getattr(template, "dtype", "")) in WIDE_FLOATS:
        x = with_dtype(x, template.dtype)
    if isinstance(template, QArray):
        template = with_stored_dtypes(template)
        has_layout = isinstance(x, QArray) and layout_of(x) == layout_of(template)
        agrees = has_layout and _shapes(x) == _shapes(template)
    elif not leaf.is_array or not hasattr(x, "shape"):  # a step count may be a number in either
        agrees = getattr(x, "shape", ()) == np.shape(template) and not isinstance(x, QArray)
    else:
        agrees = (x.shape, x.dtype) == (tuple(template.shape), template.dtype)
    if not agrees:
        raise _mismatch(x, leaf)
    return x


def _shapes(q: QArray) -> dict[str, Any]:
    leaves = leaves_of(q).present
    return {name: (np.shape(x), getattr(x, "dtype", None)) for name, x in leaves.items()}


def _placed(x: Any, leaf: Leaf) -> Any:
    template = leaf.value
    with prefixed_errors(repr(leaf.path)):
        if isinstance(template, QArray):
            pairs = zip(*map(jax.tree.leaves, (x, template)), strict=True)
            placed = [_to_device(a, _sharding(b)) for a, b in pairs]
            return jax.tree.unflatten(jax.tree.structure(x), placed)
        sharding = _sharding(template) if hasattr(x, "shape") else None
        if not isinstance(x, QArray):
            return _to_device(x, sharding)
        if sharding is None:
            return jax.tree.map(_to_device, x)
        return jax.tree.map(_to_device, x, leaf_shardings(abstract(x), sharding))


def _sharding(template: Any) -> Any:
    """Where a leaf of `like` asks to be. An uncommitted array asks for nothing."""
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
        + _fix(leaf.path)
    )
