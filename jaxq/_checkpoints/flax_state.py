"""Trees as nested dicts, which is how Flax's msgpack files and Orbax hold them.

Importing this module also registers QArray with `flax.serialization`.
"""

import copy
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxq._checkpoints import manifest
from jaxq._checkpoints.limits import check_depth
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.leaves import ALWAYS_NAMED, Leaves, child_names, unlabelled
from jaxq._qarray.qarray import QArray, children_of, with_stored_dtypes
from jaxq._trees.paths import flatten

# The keys that a state dict reserves: for jaxq's metadata, for an array that Flax split into
# chunks, and for the description of a QArray.
METADATA_KEY, CHUNKED_KEY, _LABEL_KEY = "__jaxq__", "__msgpack_chunked_array__", "jaxq.qarray"
_SERIALIZATION = "flax.serialization"


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a named tensor in a nested tree."""

    name: str
    key_impl: str | None = None


def skeleton(description: Any, *, state_dict: bool) -> dict[str, Any]:
    """A described tree as dicts, lists, plain values and Slots.

    A state dict, unlike Orbax's tree, has no lists, and has each QArray's description in it.
    """
    taken: set[str] = set()

    def nest(node: Any, prefix: str, depth: int) -> Any:
        check_depth(depth)
        match node:
            case {"dict": list(items)}:
                keys = [free_key(str(key), prefix) for key, _ in items]
                pairs = zip(keys, items, strict=True)
                return {k: nest(child, f"{prefix}{k}.", depth + 1) for k, (_, child) in pairs}
            case {"list": list(items)} | {"tuple": list(items)}:
                nested = nest({"dict": list(enumerate(items))}, prefix, depth)
                in_order = list(nested) == list(map(str, range(len(items))))
                return list(nested.values()) if depth and in_order and not state_dict else nested
            case {"qarray": {"tensors": dict(names)} as described}:
                last = max(i for i, part in enumerate(Leaves._fields) if part in names)
                parts = Leaves._fields[: max(len(ALWAYS_NAMED), last + 1)]
                labels = parts if state_dict else child_names(manifest.layout_from(described))
                slots = {
                    free_key(key, prefix): Slot(names[part]) if part in names else None
                    for part, key in zip(parts, labels, strict=False)
                }
                return slots | _label(described) if state_dict else slots
            case {"array": str(name)} | {"key": str(name)}:
                return Slot(name, node.get("impl"))
            case {"value": value}:
                fits = not isinstance(value, int) or -(1 << 63) <= value < 1 << 63
                return value if fits else None  # the description has it anyway
        raise ValueError(f"unknown node {str(node)[:80]}")

    def free_key(key: str, prefix: str) -> str:
        """Orbax names an array by its keys joined with dots, and cannot store every name."""
        if not state_dict and {"", ".", ".."} & {*key.split("/")}:
            key = f"_{key.replace('/', '_')}"
        while prefix + key in taken or key in (METADATA_KEY, CHUNKED_KEY, _LABEL_KEY):
            key += "_"
        taken.add(prefix + key)
        return key

    nested = nest(description, "", 0)
    return nested if isinstance(nested, dict) else {"value": nested}


def named_tensors(stored: Any, description: Any, *, state_dict: bool) -> Tensors:
    """The inverse of `skeleton`: the tensors of a nested tree, by the names of their Slots."""

    def by_keys(tree: Any) -> dict[tuple[str, ...], Any]:
        return {tuple(map(unlabelled, leaf.keys)): leaf.value for leaf in flatten(tree)[0]}

    with manifest.checking_description():
        slots = by_keys(skeleton(description, state_dict=state_dict))
    tensors = {}
    for keys, leaf in by_keys(stored).items():
        if isinstance(leaf, Tensor):
            slot = slots.get(keys)
            if not isinstance(slot, Slot) or slot.name in tensors:
                raise ValueError(f"its description leaves out the tensor {'/'.join(keys)!r}")
            tensors[slot.name] = leaf
    return tensors


def restore_qarrays(stored: Any, other: Callable[[dict[str, Any]], Any] = lambda node: None) -> Any:
    """For a tree that jaxq did not write: each labelled dict becomes a QArray.

    `other` may give a replacement for any dict without a label.
    """
    if isinstance(stored, list | tuple):
        return [restore_qarrays(child, other) for child in stored]
    if not isinstance(stored, dict):
        return stored
    if _LABEL_KEY in stored:
        return _from_state(stored)
    return other(stored) or {key: restore_qarrays(child, other) for key, child in stored.items()}


def _label(description: Mapping[str, Any]) -> dict[str, str]:
    fields = {key: value for key, value in description.items() if key != "tensors"}
    return {_LABEL_KEY: json.dumps({"version": manifest.version_of(fields)} | fields)}


def _to_state(q: QArray) -> dict[str, Any]:
    q = with_stored_dtypes(q)
    return children_of(q) | _label(manifest.describe_qarray(q))


def _from_state(state: Mapping[str, Any]) -> QArray:
    with manifest.checking_description():
        description = dict(json.loads(state[_LABEL_KEY]))
    manifest.check_version(description.get("version"))
    leaves = {key: x for key, x in state.items() if key != _LABEL_KEY and x is not None}
    with manifest.checking_description():
        if not all(hasattr(x, "shape") for x in leaves.values()):
            raise TypeError("a leaf of a QArray is not an array")
        return manifest.build_qarray(description | {"tensors": {}}, leaves)


def _register(serialization: Any) -> None:
    def restore(target: QArray, state: Any) -> QArray:
        where = f"at path {serialization.current_path()}"
        if not isinstance(state, Mapping) or _LABEL_KEY not in state:
            raise ValueError(f"the target has {target!r} {where}, but the state has no QArray")
        q, target = _from_state(state), with_stored_dtypes(target)
        if (jax.tree.structure(q), q.shape) != (jax.tree.structure(target), target.shape):
            raise ValueError(f"the target has {target!r} {where}, but the state has {q!r}")
        return q

    serialization.register_serialization_state(QArray, _to_state, restore, override=True)


class _RegisterOnImport:
    """Flax is slow to import and may lag behind JAX, so `import jaxq` must not import it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _SERIALIZATION:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        loader, spec.loader = spec.loader, copy.copy(spec.loader)  # other modules may share it

        def exec_module(module: Any) -> None:
            loader.exec_module(module)
            _register(module)

        spec.loader.exec_module = exec_module
        return spec


if _SERIALIZATION in sys.modules:
    _register(sys.modules[_SERIALIZATION])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
