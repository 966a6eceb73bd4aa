"""What a conversion will do to each tensor, decided from names, shapes and dtypes alone."""

import dataclasses
from typing import Any

import numpy as np

from jaxq._checkpoints.tensor import Checkpoint
from jaxq._models.steps import Step, steps_for
from jaxq._qarray.qarray import is_qarray
from jaxq._trees.conventions import is_optimizer_state
from jaxq._trees.paths import Structure, flatten
from jaxq._trees.rules import Rules


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What is to become of a checkpoint.

    Attributes:
        source: With only the leaves that are kept.
        structure: Of its tree.
        steps: One for each leaf, whose value is still unread.
        float_dtype: What the QArrays that no rule takes are turned into, if anything.
    """

    source: Checkpoint
    structure: Structure
    steps: list[Step]
    float_dtype: np.dtype | None

    def dequantizes(self, step: Step) -> bool:
        return self.float_dtype is not None and step.rule is None and is_qarray(step.leaf.value)


def conversion_of(
    source: Checkpoint,
    rules: Rules,
    *,
    float_dtype: np.dtype | None = None,
    drop_optimizer: bool = False,
) -> Conversion:
    if drop_optimizer:
        source = dataclasses.replace(source, tree=_without_optimizer(source.tree, ()))
    leaves, structure = flatten(unboxed(source.tree))[0], flatten(source.tree)[1]
    steps = [
        dataclasses.replace(step, rule=None) if is_optimizer_state(step.leaf.keys) else step
        for step in steps_for(leaves, structure, rules, None)
    ]
    return Conversion(source, structure, steps, float_dtype)


def unboxed(node: Any) -> Any:
    """Flax and Orbax store a box as {"value": array}. Rules and reports leave that key out."""
    if isinstance(node, list | tuple):
        return type(node)(map(unboxed, node))
    if not isinstance(node, dict):
        return node
    inside = {key: unboxed(child) for key, child in node.items()}
    return inside["value"] if inside.keys() == {"value"} and _is_array(inside["value"]) else inside


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape")


def _without_optimizer(node: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(_without_optimizer(x, (*keys, str(i))) for i, x in enumerate(node))
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, child in node.items():
        inside = [(*keys, str(key), *leaf.keys) for leaf in flatten(child)[0]]
        if not all(map(is_optimizer_state, inside or [(*keys, str(key))])):
            kept[key] = _without_optimizer(child, (*keys, str(key)))
    return kept
