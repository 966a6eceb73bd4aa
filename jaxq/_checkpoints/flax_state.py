"""A QArray as a `flax.serialization` state dict: its leaves, and a label that describes them."""

import importlib.machinery
import json
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxq._checkpoints import manifest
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
