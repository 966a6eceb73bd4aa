"""The leaves of a parameter tree by path, looking through Flax's boxes."""

import dataclasses
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef, SequenceKey

from jaxq._qarray.qarray import is_qarray


@dataclasses.dataclass(frozen=True)
class Leaf:
    """`shares` is the index of an earlier leaf that is the same NNX variable, if there is one."""

    keys: tuple[str, ...]
    value: Any
    box: Any = None
    shares: int | None = None

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def is_array(self) -> bool:
        dtype = getattr(self.value, "dtype", None)
        is_jax = isinstance(self.value, jax.Array | jax.ShapeDtypeStruct)
        return hasattr(self.value, "shape") and (is_jax or isinstance(dtype, np.dtype))


def check_parameters(leaves: Sequence[Leaf]) -> None:
    """Refuses another library's model or variables, which would seem to have no weights."""
    has_arrays = any(leaf.is_array for leaf in leaves)
    for leaf in (leaf for leaf in leaves if not leaf.is_array):
        x = leaf.value
        is_plain = isinstance(x, numbers.Number | str | bytes | type)
        holds_weights = any(hasattr(type(x), name) for name in ("weights", "parameters", "shape"))
        if not is_plain and (holds_weights or not has_arrays):
            raise TypeError(
                f"{repr(leaf.path) if leaf.keys else 'the tree'} is a {type(x).__name__}, which is "
                "neither a JAX or NumPy array nor a pytree of them; pass the parameters, such as "
                "Linen's variables, model.params, or in Keras "
                "{v.path: v.value for v in model.weights}"
            )


def is_flax_instance(x: object, module: str, name: str) -> bool:
    """Flax is slow to import, and none of its objects exists until it has been imported."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_box(x: object) -> bool:
    """Whether it is an NNX variable, or a Linen wrapper such as `nn.Partitioned`."""
    is_linen_box = is_flax_instance(x, "flax.core.meta", "AxisMetadata")
    return is_linen_box or is_flax_instance(x, "flax.nnx", "Variable")


def is_nnx_node(x: object) -> bool:
    return any(is_flax_instance(x, "flax.nnx", name) for name in ("Pytree", "Variable"))


def key_of(entry: Any) -> Any:
    match entry:
        case GetAttrKey():
            return entry.name
        case SequenceKey():
            return entry.idx
        case DictKey() | jax.tree_util.FlattenedIndexKey():
            return entry.key
    return str(entry)


class Structure(NamedTuple):
    """`sharing` is the original tree, if some NNX object is at several of its paths."""

    treedef: PyTreeDef
    sharing: Any = None

    def unflatten(self, values: Iterable[Any]) -> Any:
        """New values in the same boxes. What was one object is still one, with its first value."""
        tree, made = jax.tree.unflatten(self.treedef, values), {}

        def share(old: Any, new: Any) -> Any:
            if is_nnx_node(old) and id(old) not in made:
                made[id(old)] = inside(old, new)
            return made.get(id(old), new)

        def inside(old: Any, new: Any) -> Any:
            return jax.tree.map(
                share, old, new, is_leaf=lambda x: x is not old and (is_nnx_node(x) or is_qarray(x))
            )

        return tree if self.sharing is None else inside(self.sharing, tree)


def flatten(tree: Any) -> tuple[list[Leaf], Structure]:
    """A QArray is one leaf, and a box adds no key to its value's path."""
    leaves: list[Leaf] = []
    starts: dict[int, int] = {}

    def is_visited(x: Any) -> bool:
        return is_qarray(x) or is_box(x) or is_nnx_node(x)

    def visit(node: Any, keys: tuple[str, ...], box: Any) -> None:
        start = len(leaves)
        if is_box(node):
            visit(unbox(node), keys, node if box is None else box)
        else:
            for path, child in jax.tree.leaves_with_path(
                node, lambda x: is_qarray(x) or (x is not node and is_visited(x))
            ):
                child_keys = keys + tuple(str(key_of(entry)) for entry in path)
                if is_visited(child) and not is_qarray(child):
                    visit(child, child_keys, box)
                else:
                    leaves.append(Leaf(child_keys, child, box))
        # An NNX object that was met before: its leaves point back at those of the first visit.
        if is_nnx_node(node) and (distance := start - starts.setdefault(id(node), start)):
            for i in range(start, len(leaves)):
                if leaves[i].shares is None:
                    leaves[i] = dataclasses.replace(leaves[i], shares=i - distance)

    visit(tree, (), None)
    sharing = tree if any(leaf.shares is not None for leaf in leaves) else None
    return leaves, Structure(jax.tree.structure(tree, is_leaf=is_qarray), sharing)


def unbox(box: Any) -> Any:
    (value,) = jax.tree.leaves(box, is_leaf=lambda x: x is not box)
    return value


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)
