"""Safetensors files, and the index of a model that is split into several.

The library parses and checks every header. It cannot give FP8 tensors to NumPy, and it writes only
tensors that are all in memory at once, so the bytes are read and written here.
"""

import contextlib
import json
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors

from jaxq._checkpoints import manifest
from jaxq._checkpoints.limits import (
    MAX_HEADER_BYTES,
    check_present,
    prefixed_errors,
    read_json,
    refuse_lookalike,
)
from jaxq._checkpoints.schemes.select import CONFIG_FILES, join_weights, might_be_quantized
from jaxq._checkpoints.tensor import DTYPES, TAGS, Checkpoint, Output, Tensors, in_file, raw_bytes

INDEX_SUFFIX = ".safetensors.index.json"
# In an export's metadata, the digest of each other file that jaxq wrote in the folder.
FILES_KEY = "jaxq.files"

# Gives a file's tensors and metadata. The Hub has one that downloads only the header.
Reader = Callable[[pathlib.Path], tuple[Tensors, dict[str, str]]]


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and start[9:10] in b'"} \t\r\n'


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_SUFFIX)


def read_tensors(path: pathlib.Path) -> tuple[Tensors, dict[str, str]]:
    check_present(path)
    with path.open("rb") as file:
        start = file.read(32)
    if not is_safetensors(start):
        refuse_lookalike(path, start)
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            headers = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except safetensors.SafetensorError as error:
        if newer := re.search(r"unknown variant `(F8_E4M3FNUZ|F8_E5M2FNUZ)`", str(error)):
            raise ValueError(
                f"{path} has a tensor of dtype {newer[1]}, which this version of safetensors "
                'cannot read; run `pip install "safetensors>=0.8"`'
            ) from None
        raise ValueError(
            f"{path} is not a valid safetensors file: it may be cut short or in another format "
            f"({error!s:.300})"
        ) from None
    except (MemoryError, OSError) as error:
        raise OSError(
            f"cannot open {path}: reading its header maps all {path.stat().st_size:,} bytes, and "
            f"the system refused ({error}); check that it is the right file, or raise `ulimit -v`"
        ) from None

    # The library has checked the header's size, and that the tensors follow it with no gaps.
    offset, tensors = 8 + int.from_bytes(start[:8], "little"), {}
    for name, (tag, shape) in headers.items():
        tensors[name] = in_file(path, offset, tuple(shape), dtype_of(tag, name, path))
        offset += tensors[name].nbytes
    return tensors, dict(sorted(metadata.items()))


def read_file(
    path: pathlib.Path, read: Reader = read_tensors, *, alone: bool = False
) -> Checkpoint:
    """`alone` says that the user named the file, so a config beside it may be unrelated."""
    tensors, metadata = read(path)
    metadata.pop(FILES_KEY, None)
    if not manifest.is_described(metadata):
        if alone and not might_be_quantized(tensors):
            return Checkpoint(tensors, metadata, (path,), path.parent)
        return _published(tensors, metadata, path, [path])
    with prefixed_errors(f"cannot load {path}"):
        tree = manifest.from_tensors(tensors, manifest.read_description(metadata))
    return Checkpoint(tree, manifest.users_metadata(metadata), (path,), path.parent)


def read_index(index: pathlib.Path, read: Reader = read_tensors) -> Checkpoint:
    weight_map = shards_by_tensor(index)
    shards = {name: index.parent / name for name in sorted({*weight_map.values()})}
    tensors: Tensors = {}
    metadata: dict[str, Any] = {}
    shard_of: dict[str, str] = {}
    for name, shard in shards.items():
        held, own_metadata = read(shard)
        own_metadata.pop(FILES_KEY, None)
        if manifest.is_described(own_metadata):
            raise ValueError(f"{shard} is a whole jaxq file, not a shard; name it directly")
        if twice := held.keys() & tensors.keys():
            raise ValueError(f"{min(twice)!r} is in both {shard_of[min(twice)]} and {shard}")
        tensors |= held
        shard_of |= dict.fromkeys(held, name)
        for key, text in own_metadata.items():
            metadata[key if metadata.get(key, text) == text else f"{name}:{key}"] = text
    for tensor, name in weight_map.items():
        if shard_of.get(tensor) != name:
            raise ValueError(f"{shards[name]} lacks {tensor!r}, though {index.name} puts it there")
    return _published(tensors, metadata, index, [index, *shards.values()])


def shards_by_tensor(index: pathlib.Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map that names a file for each tensor")
    for name in weight_map.values():
        # Links are followed, as the Hub's cache is made of them; only the name must stay inside.
        if not isinstance(name, str) or re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.($|[/\\])|\0", name):
            raise ValueError(f"{index} points outside its folder, at {name!r:.200}")
    return weight_map


def _published(
    tensors: Tensors, metadata: dict[str, Any], path: pathlib.Path, files: Sequence[pathlib.Path]
) -> Checkpoint:
    tree, settings = join_weights(tensors, path)
    configs = (path.with_name(name) for name in CONFIG_FILES)
    return Checkpoint(
        tree, metadata, (*files, *configs), path.parent, published=True, quantization=settings
    )


def metadata_of(path: pathlib.Path) -> dict[str, str]:
    """Empty unless it is a valid safetensors file."""
    with contextlib.suppress(OSError, ValueError):
        return read_tensors(path)[1]
    return {}


def dtype_of(tag: str, name: str, path: pathlib.Path) -> np.dtype:
    if tag not in DTYPES:
        raise ValueError(f"{path}: tensor {name!r} has the unsupported dtype {tag}")
    return DTYPES[tag]


def output(tensors: Tensors, metadata: Mapping[str, Any]) -> Output:
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
    entries: dict[str, Any] = {"__metadata__": texts}
    offsets, end = {}, 0
    # The widest dtypes come first, which leaves every tensor aligned.
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets[name], end = end, end + x.nbytes
        span = [offsets[name], end]
        entries[name] = {"dtype": TAGS[x.dtype], "shape": x.shape, "data_offsets": span}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would take {len(text):,} bytes, past the limit of {MAX_HEADER_BYTES:,}; "
            "save fewer tensors or less text in one file"
        )

    def write(path: pathlib.Path) -> None:
        with path.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name, tensor in tensors.items():  # in their own order, which keeps a QArray whole
                file.seek(8 + len(text) + offsets[name])
                file.write(raw_bytes(tensor.read()))

    return Output(8 + len(text) + end, write)
