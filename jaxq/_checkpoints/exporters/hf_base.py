"""The Hugging Face model that an export takes its config and its other files from."""

import contextlib
import dataclasses
import hashlib
import json
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from jaxq._checkpoints import hub
from jaxq._checkpoints.containers import safetensors_file
from jaxq._checkpoints.containers.model_folder import FILES_KEY, INDEX_SUFFIX
from jaxq._checkpoints.exporters.exporter import Export
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes.select import CONFIG_FILES, config_places
from jaxq._checkpoints.source import NoWeightsError
from jaxq._checkpoints.tensor import Checkpoint, Tensors

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_INDEX_FILE = f"model{INDEX_SUFFIX}"

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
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
        model: Its own weights, unread, if it has any that jaxq opens.
    """

    name: str
    folder: pathlib.Path
    config: dict[str, Any]
    carried: tuple[pathlib.Path, ...]
    model: Checkpoint | None

    @property
    def files(self) -> tuple[pathlib.Path, ...]:
        return self.folder / CONFIG_FILE, *self.carried

    def settings(self, key: str) -> list[Any]:
        """Its value in the config, and in the config of each tower."""
        levels = [self.config, *(x for x in self.config.values() if isinstance(x, dict))]
        return [level[key] for level in levels if isinstance(level.get(key), str | int)]


def open_base(name: str) -> Base:
    given, model = name, None
    with contextlib.suppress(NoWeightsError):  # a config and a tokenizer suffice
        opened = hub.open_named(name, headers_only=True)
        name = opened.name
        model = opened if opened.folder and isinstance(opened.tree, dict) else None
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
    return Base(given, folder, config, tuple(sorted(carried)), model)


def _is_carried(name: str) -> bool:
    replaced = name in CONFIG_FILES or ("/" not in name and name.endswith(".index.json"))
    return bool(_CARRIED.fullmatch(name)) and not replaced and "/." not in f"/{name}"


def model_folder(
    base: Base, tensors: Tensors, settings: Mapping[str, Any], destination: pathlib.Path
) -> Export:
    """`settings` go over those of the base's config."""
    files = {file.relative_to(base.folder).as_posix(): file.read_bytes() for file in base.carried}
    files[CONFIG_FILE] = _as_json(base.config | dict(settings))
    # With no index, vLLM would load every safetensors file that is there.
    if {file.name for file in destination.glob("*.safetensors")} - {*weight_files(destination)}:
        places = dict.fromkeys(tensors, WEIGHTS_FILE)
        files[_INDEX_FILE] = _as_json({"metadata": {}, "weight_map": places})
    metadata = {"format": "pt"} | (base.model.metadata if base.model else {})
    metadata[FILES_KEY] = json.dumps({name: _digest(data) for name, data in files.items()})

    def nbytes() -> int:
        return safetensors_file.file_size(tensors, metadata) + sum(map(len, files.values()))

    def write(folder: pathlib.Path) -> None:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        safetensors_file.write_tensors(folder / WEIGHTS_FILE, tensors, metadata)

    return Export(nbytes, write)


def weight_files(folder: pathlib.Path) -> list[str]:
    """Those that an engine would load."""
    return [file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)]


def own_files(folder: pathlib.Path) -> list[str]:
    """Those of an earlier export that are still as it wrote them."""
    try:
        digests = dict(json.loads(safetensors_file.metadata_of(folder / WEIGHTS_FILE)[FILES_KEY]))
    except (KeyError, TypeError, ValueError):
        return []
    names = (name for name in digests if name in (CONFIG_FILE, _INDEX_FILE) or _is_carried(name))
    present = (name for name in names if (folder / name).is_file())
    return [WEIGHTS_FILE, *(n for n in present if _digest((folder / n).read_bytes()) == digests[n])]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
