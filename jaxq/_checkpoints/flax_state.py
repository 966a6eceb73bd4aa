"""A QArray as a `flax.serialization` state dict: its leaves, and a label that describes them."""

import dataclasses
import importlib.machinery
import json
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxq._checkpoints import manifest
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.leaves import ALWAYS_NAMED, Leaves, child_names, unlabelled
from jaxq._qarray.qarray import QArray, children_of, with_stored_dtypes

LABEL_KEY = "jaxq.qarray"
_MODULE = "flax.serialization"


def label(description: Mapping[str, Any]) -> dict[str, str]:
    fields = {key: value for key, value in description.items() if key != "tensors"}
    return {LABEL_KEY: json.dumps({"version": manifest.version_of(fields)} | fields)}


def to_state(q: QArray) -> dict[str, Any]:
    q = with_stored_dtypes(q)
    return children_of(q) | label(manifest.describe_qarray(q))


def from_state(state: Mapping[str, Any]) -> QArray:
    with manifest.checking_description():
        description = dict(json.loads(state[LABEL_KEY]))
    manifest.check_version(description.get("version"))
    leaves = {key: x for key, x in state.items() if key != LABEL_KEY and x is not None}
    with manifest.checking_description():
        if not all(hasattr(x, "shape") for x in leaves.values()):
            raise TypeError("a leaf of a QArray is not an array")
        return manifest.build_qarray(description | {"tensors": {}}, leaves)


def _register(serialization: Any) -> None:
    def restore(target: QArray, state: Any) -> QArray:
        where = f"at path {serialization.current_path()}"
        if not isinstance(state, Mapping) or LABEL_KEY not in state:
            raise ValueError(f"the target has {target!r} {where}, but the state has no QArray")
        q, target = from_state(state), with_stored_dtypes(target)
        if (jax.tree.structure(q), q.shape) != (jax.tree.structure(target), target.shape):
            raise ValueError(f"the target has {target!r} {where}, but the state has {q!r}")
        return q

    serialization.register_serialization_state(QArray, to_state, restore, override=True)


class _RegisterOnImport:
    """Flax takes too long to import for jaxq to do it, and its registry cannot be filled later."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        self._loader.exec_module(module)
        sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, _RegisterOnImport)]
        _register(module)


if _MODULE in sys.modules:
    _register(sys.modules[_MODULE])
else:
    sys.meta_path.insert(0, _RegisterOnImport())


# Keys with a meaning of their own in a state dict.
METADATA_KEY, CHUNKED_KEY = "__jaxq__", "__msgpack_chunked_array__"


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a named tensor goes."""

    name: str
    key_impl: str | None = None


def skeleton(description: Any, *, state_dict: bool) -> dict[str, Any]:
    """Dicts, lists, plain values and Slots. A state dict has no lists, and describes QArrays."""
    taken: set[str] = set()

    def nest(node: Any, prefix: str, depth: int) -> Any:
        manifest.check_depth(depth)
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
                labels = (
                    Leaves._fields if state_dict else child_names(manifest.layout_from(described))
                )
                slots = {
                    free_key(key, prefix): Slot(names[part]) if part in names else None
                    for part, key in zip(
                        Leaves._fields[: max(len(ALWAYS_NAMED), last + 1)], labels, strict=False
                    )
                }
                return slots | label(described) if state_dict else slots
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
        while prefix + key in taken or key in (METADATA_KEY, CHUNKED_KEY, LABEL_KEY):
            key += "_"
        taken.add(prefix + key)
        return key

    nested = nest(description, "", 0)
    return nested if isinstance(nested, dict) else {"value": nested}


def fill(nested: Any, arrays: Callable[[Slot], Any]) -> Any:
    if isinstance(nested, list):
        return [fill(child, arrays) for child in nested]
    if isinstance(nested, dict):
        return {key: fill(child, arrays) for key, child in nested.items()}
    return arrays(nested) if isinstance(nested, Slot) else nested


def restored(stored: Any, bare: Callable[[dict[str, Any]], Any] = lambda node: None) -> Any:
    """A tree with no description, and a QArray for each labelled dict. `bare` may take others."""
    if isinstance(stored, list | tuple):
        return [restored(child, bare) for child in stored]
    if not isinstance(stored, dict):
        return stored
    if LABEL_KEY in stored:
        return from_state(stored)
    return bare(stored) or {key: restored(child, bare) for key, child in stored.items()}


def named_tensors(stored: Any, description: Any, *, state_dict: bool) -> Tensors:
    """The tensors of a nested tree that `skeleton` laid out."""
    with manifest.checking_description():
        wanted = dict(_leaves(skeleton(description, state_dict=state_dict), ()))
    tensors = {}
    for keys, leaf in _leaves(stored, ()):
        if isinstance(leaf, Tensor):
            slot = wanted.get(keys)
            if not isinstance(slot, Slot) or slot.name in tensors:
                raise ValueError(f"its description leaves out the tensor {'/'.join(keys)!r}")
            tensors[slot.name] = leaf
    return tensors


def _leaves(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, (*keys, unlabelled(str(key))))
    else:
        yield keys, node
