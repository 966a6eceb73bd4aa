"""Hugging Face's conventions: safetensors shards, their index, and a config beside them."""

import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxq._checkpoints import manifest
from jaxq._checkpoints.containers.safetensors_file import read_tensors
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes.select import CONFIG_FILES, join_weights, might_be_quantized
from jaxq._checkpoints.tensor import Checkpoint, Tensors

INDEX_SUFFIX = ".safetensors.index.json"
# In an export's metadata, the digest of each other file that jaxq wrote in the folder.
FILES_KEY = "jaxq.files"


Reader = Callable[[pathlib.Path], tuple[Tensors, dict[str, str]]]


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_SUFFIX)


def read_file(
    path: pathlib.Path, read: Reader = read_tensors, *, alone: bool = False
) -> Checkpoint:
    """A file that is named `alone` may have nothing to do with the config beside it."""
    tensors, metadata = read(path)
    metadata.pop(FILES_KEY, None)
    if not manifest.is_described(metadata):
        if alone and not might_be_quantized(tensors):
            return Checkpoint(tensors, metadata, (path,), path.parent)
        return _published(tensors, metadata, path, [path])
    try:
        tree = manifest.from_tensors(tensors, manifest.read_description(metadata))
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return Checkpoint(tree, manifest.users_metadata(metadata), (path,), path.parent)


def read_index(index: pathlib.Path, read: Reader = read_tensors) -> Checkpoint:
    places = shards_by_tensor(index)
    shards = {name: index.parent / name for name in sorted({*places.values()})}
    tensors: Tensors = {}
    metadata: dict[str, Any] = {}
    found: dict[str, str] = {}
    for name, shard in shards.items():
        held, notes = read(shard)
        notes.pop(FILES_KEY, None)
        if manifest.is_described(notes):
            raise ValueError(f"{shard} is a whole jaxq file, not a shard; name it directly")
        if twice := held.keys() & tensors.keys():
            raise ValueError(f"{min(twice)!r} is in both {found[min(twice)]} and {shard}")
        tensors |= held
        found |= dict.fromkeys(held, name)
        for key, text in notes.items():
            metadata[key if metadata.get(key, text) == text else f"{name}:{key}"] = text
    for tensor, name in places.items():
        if found.get(tensor) != name:
            raise ValueError(f"{shards[name]} lacks {tensor!r}, though {index.name} puts it there")
    return _published(tensors, metadata, index, [index, *shards.values()])


def shards_by_tensor(index: pathlib.Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index} has no weight_map that names a file for each tensor")
    for name in places.values():
        # Links are followed, as the Hub's cache is made of them; only the name must stay inside.
        if not isinstance(name, str) or re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.($|[/\\])|\0", name):
            raise ValueError(f"{index} points outside its folder, at {name!r:.200}")
    return places


def _published(
    tensors: Tensors, metadata: dict[str, Any], path: pathlib.Path, files: Sequence[pathlib.Path]
) -> Checkpoint:
    tree, settings = join_weights(tensors, path)
    configs = (path.with_name(name) for name in CONFIG_FILES)
    return Checkpoint(
        tree, metadata, (*files, *configs), path.parent, published=True, quantization=settings
    )
