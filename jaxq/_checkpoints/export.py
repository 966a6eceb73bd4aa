"""From any tree to the flat tensors that an exporter takes."""

import dataclasses
from typing import Any

import jax

from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints.destination import check_apart
from jaxq._checkpoints.exporters.checks import kept_finite
from jaxq._checkpoints.exporters.exporter import Export, Options, inputs_by_weight
from jaxq._checkpoints.processes import host_tensor, is_spread
from jaxq._checkpoints.target import Target
from jaxq._checkpoints.tensor import Checkpoint, in_memory
from jaxq._qarray.qarray import QArray, check_leaves, with_stored_dtypes
from jaxq._trees.paths import Leaf, flatten
from jaxq._trees.rules import Rules


def open_base(target: Target, name: str) -> Any:
    assert target.exporter is not None
    base = target.exporter.open_base(name)
    check_apart(base.files, target.path, "base")
    return base


def flat_tensors(tree: Any) -> dict[str, Any]:
    """Only one process writes, so an array that is spread over several is gathered now."""

    def tensor(x: Any) -> Any:
        return in_memory(host_tensor(x).read()) if is_spread(x) else host_tensor(x)

    return {name: jax.tree.map(tensor, leaf.value) for name, leaf in _named(tree).items()}


def exported(
    target: Target,
    tree: Any,
    base: Any,
    activations: Rules | None,
    calibration: Calibration | None = None,
    engine: str | None = None,
    source: Checkpoint | None = None,
) -> Export:
    assert target.exporter is not None
    weights = {name: leaf for name, leaf in _named(tree).items() if isinstance(leaf.value, QArray)}
    inputs = inputs_by_weight(weights, activations, calibration)
    tensors = {name: kept_finite(name, x) for name, x in flat_tensors(tree).items()}
    return target.exporter.exported(tensors, base, Options(target.path, inputs, engine, source))


def _named(tree: Any) -> dict[str, Leaf]:
    """The keys of nested dicts are joined by dots, as PyTorch joins the names of modules."""
    named: dict[str, Leaf] = {}
    for leaf in flatten(tree)[0]:
        name = ".".join(leaf.keys)
        if not leaf.is_array or isinstance(leaf.value, jax.ShapeDtypeStruct):
            raise TypeError(f"cannot export {leaf.path!r}: {leaf.value!r:.80} is not an array")
        if named.setdefault(name, leaf) is not leaf:
            raise ValueError(f"{leaf.path!r} and {named[name].path!r} would both be {name!r}")
        if isinstance(leaf.value, QArray):
            check_leaves(leaf.value)
            named[name] = dataclasses.replace(leaf, value=with_stored_dtypes(leaf.value))
    return named
