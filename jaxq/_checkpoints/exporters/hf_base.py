"""The Hugging Face model that an export takes its config and its other files from."""

import contextlib
import dataclasses
import json
import pathlib
import re
import shutil
from collections.abc import Mapping
from typing import Any

from jaxq._checkpoints import hub
from jaxq._checkpoints.containers import safetensors_file
from jaxq._checkpoints.exporters.exporter import Export
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes.select import CONFIG_FILES, config_places
from jaxq._checkpoints.tensor import Tensors

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"

_CARRIED = re.compile(
    r"[^/]*\.(json|txt|model(\.v\d+)?|tiktoken|jinja|py|md|spm|vocab|codes|ya?ml)|licen[cs]e|notice"
    # The modules of sentence-transformers, with their weights, and further tokenizers.
    r"|(\d+_\w+|additional_chat_templates|\w*tokenizer\w*)/.+",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Base:
    """A model's folder.

    Attributes:
        config: Without any quantization settings.
        carried: The files to copy as they are.
        tensors: The model's own, unread, if it has any that jaxq opens.
        metadata: Of its safetensors files.
    """

    folder: pathlib.Path
    config: dict[str, Any]
    carried: tuple[pathlib.Path, ...]
    tensors: dict[str, Any] | None
    metadata: dict[str, Any]

    @property
    def files(self) -> tuple[pathlib.Path, ...]:
        return self.folder / CONFIG_FILE, *self.carried

    def settings(self, key: str) -> list[Any]:
        """Its value in the config, and in the config of each tower."""
        levels = [self.config, *(x for x in self.config.values() if isinstance(x, dict))]
        return [level[key] for level in levels if isinstance(level.get(key), str | int)]


def open_base(name: str) -> Base:
    tensors, metadata = None, {}
    with contextlib.suppress(FileNotFoundError, ValueError):  # a config and a tokenizer suffice
        model = hub.open_named(name, headers_only=True)
        name = model.name
        if model.folder and isinstance(model.tree, dict):
            tensors, metadata = model.tree, model.metadata
    folder = hub.model_files(name, lambda file: file == CONFIG_FILE or _is_carried(file))
    if not (folder / CONFIG_FILE).is_file():
        raise ValueError(
            f"compressed-tensors needs a Hugging Face model, and {name} has no {CONFIG_FILE}; "
            "name the float model's folder as the base"
        )
    config = read_json(folder / CONFIG_FILE)
    for level, key in config_places(config):
        del level[key]
    entries = [*folder.iterdir()]
    entries += [f for e in entries if _is_carried(f"{e.name}/file") for f in e.rglob("*")]
    carried = (f for f in entries if _is_carried(f.relative_to(folder).as_posix()) and f.is_file())
    return Base(folder, config, tuple(sorted(carried)), tensors, metadata)


def _is_carried(name: str) -> bool:
    replaced = name in CONFIG_FILES or ("/" not in name and name.endswith(".index.json"))
    return bool(_CARRIED.fullmatch(name)) and not replaced and "/." not in f"/{name}"


def model_folder(base: Base, tensors: Tensors, settings: Mapping[str, Any]) -> Export:
    config = json.dumps(base.config | {"quantization_config": settings}, indent=2).encode() + b"\n"
    metadata = {"format": "pt"} | base.metadata

    def nbytes() -> int:
        others = len(config) + sum(file.stat().st_size for file in base.carried)
        return safetensors_file.file_size(tensors, metadata) + others

    def write(folder: pathlib.Path) -> None:
        folder.mkdir()
        for file in base.carried:
            copy = folder / file.relative_to(base.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        (folder / CONFIG_FILE).write_bytes(config)
        safetensors_file.write_tensors(folder / WEIGHTS_FILE, tensors, metadata)

    return Export(nbytes, write)
