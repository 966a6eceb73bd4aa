"""A traced function has a copy of its arguments. This repeats its edits on the caller's own."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxq._qarray.qarray import is_qarray
from jaxq._trees.paths import is_nnx_node

# By a container's place: the entries that are new, and the keys or indices that are gone.
Changes = dict[int, tuple[dict[Any, Any], list[Any]]]


class Containers:
    """Those of a tree, with what each holds now. NNX objects keep track of their own changes."""

    def __init__(self, tree: Any) -> None:
        self._nodes: list[Any] = []

        def visit(x: Any) -> bool:
            is_leaf = is_nnx_node(x) or is_qarray(x) or jax.tree_util.all_leaves([x])
            self._nodes += [] if is_leaf else [x]
            return is_leaf

        jax.tree.leaves(tree, is_leaf=visit)
        self._before = [(_contents(node), _children(node)) for node in self._nodes]

    def changes(self) -> Changes:
        found: Changes = {}
        for place, node in enumerate(self._nodes):
            (before, children), after = self._before[place], _contents(node)
            new = {key: x for key, x in after.items() if key not in before or x is not before[key]}
            if new or len(after) != len(before):
                found[place] = new, [key for key in before if key not in after]
            elif [*map(id, children)] != [*map(id, _children(node))]:
                raise ValueError(
                    f"the function changed a {type(node).__name__} among its arguments, but it "
                    "only has a copy; return the new value instead"
                )
        return found

    def apply(self, changes: Changes) -> None:
        """Those of a tree with the same structure."""
        for place, (new, gone) in changes.items():
            node = self._nodes[place]
            node = node if isinstance(node, dict | list) else vars(node)
            for key in reversed(gone):
                del node[key]
            for key, x in new.items():
                if isinstance(node, list):
                    node[key : key + 1] = [x]
                else:
                    node[key] = x


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, list):
        return dict(enumerate(node))
    return dict(node if isinstance(node, dict) else getattr(node, "__dict__", {}))


def _children(node: Any) -> list[Any]:
    """Only arrays, since a container may make its inner ones anew when it is flattened."""
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    return [x for x in children if isinstance(x, jax.Array)]


def hidden_tracers(tree: Any) -> Iterator[tuple[Any, int]]:
    """Each object that is no pytree but has a traced array as an attribute, and that one's id."""
    for leaf in jax.tree.leaves(tree, is_leaf=is_nnx_node):
        if not isinstance(leaf, jax.Array) and not is_nnx_node(leaf):
            values = jax.tree.leaves([*getattr(leaf, "__dict__", {}).values()])
            yield from ((leaf, id(x)) for x in values if isinstance(x, jax.core.Tracer))
