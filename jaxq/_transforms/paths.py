"""The leaves of a parameter tree by path, looking through Flax's boxes."""

import dataclasses
import sys
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef, SequenceKey

from jaxq._qarray.qarray import is_qarray


@dataclasses.dataclass(frozen=True)
class Leaf:
    keys: tuple[str, ...]
    value: Any
    box: Any = None

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def is_array(self) -> bool:
        return hasattr(self.value, "shape") and hasattr(self.value, "dtype")


def is_flax_instance(x: object, module: str, name: str) -> bool:
    """Flax is slow to import, and none of its objects can exist until someone else has."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_box(x: object) -> bool:
    return is_flax_instance(x, "flax.nnx", "Variable") or is_flax_instance(
        x, "flax.core.meta", "AxisMetadata"
    )


def key_of(entry: Any) -> Any:
    match entry:
        case GetAttrKey():
            return entry.name
        case SequenceKey():
            return entry.idx
        case DictKey() | jax.tree_util.FlattenedIndexKey():
            return entry.key
    return str(entry)


def flatten(tree: Any) -> tuple[list[Leaf], PyTreeDef]:
    """A QArray is one leaf. The structure unflattens new values into the same boxes."""
    return _leaves(tree, (), None), jax.tree.structure(tree, is_leaf=is_qarray)


def _leaves(tree: Any, prefix: tuple[str, ...], box: Any) -> list[Leaf]:
    leaves = []
    for path, node in jax.tree.leaves_with_path(tree, lambda x: is_qarray(x) or is_box(x)):
        keys = prefix + tuple(str(key_of(entry)) for entry in path)
        if is_box(node):
            leaves += _leaves(unbox(node), keys, box if box is not None else node)
        else:
            leaves.append(Leaf(keys, node, box))
    return leaves


def unbox(box: Any) -> Any:
    (value,) = jax.tree.leaves(box, is_leaf=lambda x: x is not box)
    return value
