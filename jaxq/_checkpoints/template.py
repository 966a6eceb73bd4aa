"""Puts loaded leaves into the containers, boxes and shardings of a template."""

from typing import Any

import jax
import numpy as np

from jaxq._qarray.qarray import QArray
from jaxq._qarray.sharding import leaf_shardings
from jaxq._transforms.paths import Leaf, flatten


def restore_like(tree: Any, like: Any) -> Any:
    stored = {leaf.keys: leaf.value for leaf in flatten(tree)[0]}
    wanted, structure = flatten(like)
    values = []
    for leaf in wanted:
        if leaf.keys in stored:
            values.append(_restore(stored.pop(leaf.keys), leaf))
        elif callable(leaf.value):  # functions are not saved
            values.append(leaf.value)
        else:
            raise ValueError(f"`like` has {leaf.path!r}, but the file does not")
    if stored:
        raise ValueError(f"the file has {'/'.join(next(iter(stored)))!r}, but `like` does not")
    return structure.unflatten(values)


def to_device(x: Any, sharding: Any = None) -> Any:
    """Copies out of the mapped file. 64-bit arrays stay in NumPy if JAX would narrow them."""
    if not isinstance(x, np.ndarray):
        return x if sharding is None else jax.device_put(x, sharding)
    unusable = x.dtype.name.startswith("float6") or x.dtype.name in ("int1", "uint1")
    if unusable or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return np.array(x)
    return jax.device_put(np.array(x), sharding)


def _restore(x: Any, leaf: Leaf) -> Any:
    template = leaf.value
    if isinstance(template, QArray):
        if _signature(x) != _signature(template):
            raise _mismatch(x, leaf)
        return jax.tree.map(lambda part, like: to_device(part, _sharding(like)), x, template)
    if not leaf.is_array or not hasattr(x, "shape"):  # a step count may be a number in either
        if np.shape(x) != np.shape(template):
            raise _mismatch(x, leaf)
        return to_device(x)
    if (x.shape, x.dtype) != (tuple(template.shape), template.dtype):
        raise _mismatch(x, leaf)
    sharding = _sharding(template)
    if isinstance(x, QArray) and sharding is not None:
        return jax.tree.map(to_device, x, leaf_shardings(x, sharding))
    return jax.tree.map(lambda part: to_device(part, sharding), x)


def _signature(q: Any) -> Any:
    leaves, structure = jax.tree.flatten(q)
    return structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]


def _sharding(template: Any) -> Any:
    """An array that was never placed should not tie the loaded one to its device."""
    return getattr(template, "sharding", None) if getattr(template, "committed", True) else None


def _mismatch(x: Any, leaf: Leaf) -> ValueError:
    def describe(x: Any) -> str:
        plain = hasattr(x, "shape") and not isinstance(x, QArray)
        return f"{x.dtype}{list(x.shape)}" if plain else repr(x)

    return ValueError(
        f"{leaf.path!r} is {describe(x)} in the file, but {describe(leaf.value)} in `like`"
    )
