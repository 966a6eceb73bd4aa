"""A described tree as Flax and Orbax would nest it, so that they can read jaxq's files too."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxq._checkpoints import flax_state, manifest
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.leaves import ALWAYS_NAMED, Leaves, child_names, unlabelled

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
                return slots | flax_state.label(described) if state_dict else slots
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
        while prefix + key in taken or key in (METADATA_KEY, CHUNKED_KEY, flax_state.LABEL_KEY):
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
    if flax_state.LABEL_KEY in stored:
        return flax_state.from_state(stored)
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
