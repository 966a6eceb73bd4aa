"""A traced function has a copy of its arguments. This repeats its edits on the caller's own."""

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
        self._before = list(map(_contents, self._nodes))

    def changes(self) -> Changes:
        found: Changes = {}
        for place, (node, before) in enumerate(zip(self._nodes, self._before, strict=True)):
            after = _contents(node)
            new = {key: x for key, x in after.items() if key not in before or x is not before[key]}
            if not new and len(after) == len(before):
                continue
            if not isinstance(node, dict | list):
                raise ValueError(
                    f"the function changed a {type(node).__name__} among its arguments, but it "
                    "only has a copy; return the new value instead"
                )
            found[place] = new, [key for key in before if key not in after]
        return found

    def apply(self, changes: Changes) -> None:
        """Those of a tree with the same structure."""
        for place, (new, gone) in changes.items():
            node = self._nodes[place]
            for key in reversed(gone):
                del node[key]
            for key, x in new.items():
                if isinstance(node, list):
                    node[key : key + 1] = [x]
                else:
                    node[key] = x


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, dict):
        return dict(node)
    return dict(enumerate(jax.tree.leaves(node, is_leaf=lambda x: x is not node)))
