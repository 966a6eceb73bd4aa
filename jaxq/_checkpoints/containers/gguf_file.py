"""GGUF files, through the gguf package."""

import math
import mmap
import pathlib
import re
import struct
from typing import Any

import numpy as np

from jaxq._checkpoints.dtype_tags import DTYPES
from jaxq._checkpoints.layouts import gguf_blocks
from jaxq._checkpoints.limits import MAX_DEPTH, MAX_HEADER_BYTES, MAX_HEADER_VALUES
from jaxq._checkpoints.tensor import Checkpoint, in_file
from jaxq._extras import import_extra

MAGIC = b"GGUF"
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_STRING, _ARRAY = 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MAX_RANK = 4


def part_names(name: str) -> list[str]:
    """All the files of a model that was split, from the name of one."""
    if not (match := PART.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{n:05}-of-{count}.gguf" for n in range(1, int(count) + 1)] or [name]


def read(path: pathlib.Path) -> Checkpoint:
    files = [path.with_name(name) for name in part_names(path.name)]
    tree: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} is a part of it")
        tensors, fields = _read_part(file)
        if fields.get("split.count", 1) not in (0, len(files)):
            raise ValueError(
                f"{file} is one of {fields['split.count']!r:.20} parts; keep them together, with "
                "names that end like -00001-of-00002.gguf"
            )
        if twice := tensors.keys() & tree.keys():
            raise ValueError(f"{file} repeats the tensor {min(twice)!r}")
        tree, metadata = tree | tensors, fields | metadata
    return Checkpoint(tree, metadata, tuple(files), published=True)


def _read_part(path: pathlib.Path) -> tuple[dict[str, Any], dict[str, Any]]:
    gguf = import_extra("gguf", path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _check_header(data)
        with np.errstate(all="raise"):
            reader = gguf.GGUFReader(path)
        fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        # As llama.cpp requires, only padding lies between tensors. That exposes a wrong size.
        end, alignment = int(reader.data_offset), int(reader.alignment)
        for x in sorted(reader.tensors, key=lambda x: (x.data_offset, x.n_bytes)):
            if x.data_offset != end:
                raise ValueError(f"the tensor {x.name!r} does not start where the last one ends")
            end += x.n_bytes + -x.n_bytes % alignment
        if len(reader.data) > end:
            raise ValueError(f"{len(reader.data) - end:,} bytes follow its last tensor")
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a valid GGUF file: it may be cut short or damaged ({error!s:.300})"
        ) from None

    tensors: dict[str, Any] = {}
    for x in reader.tensors:
        kind, shape = x.tensor_type.name, tuple(reversed(x.shape.tolist()))
        if kind in DTYPES:
            tensors[x.name] = in_file(path, x.data_offset, shape, DTYPES[kind])
        elif kind in gguf_blocks.TYPES:
            rows = in_file(path, x.data_offset, x.data.shape, np.uint8)
            block_bytes = gguf.GGML_QUANT_SIZES[x.tensor_type][1]
            tensors[x.name] = gguf_blocks.weight(kind, shape, rows, block_bytes)
        else:
            raise ValueError(
                f"{path}: tensor {x.name!r} has the unsupported GGUF type {kind}; jaxq reads "
                f"{', '.join(gguf_blocks.TYPES)} and plain types"
            )
    return tensors, fields


def _check_header(data: mmap.mmap) -> None:
    """The package believes every count, and would loop and allocate for as long as one says."""
    position, values_left = len(MAGIC), MAX_HEADER_VALUES

    def skip(nbytes: int) -> None:
        nonlocal position
        position += nbytes
        if position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        if position > len(data):
            raise ValueError("its header runs past its end")

    def number(code: str) -> int:
        skip(nbytes := struct.calcsize(code))
        return struct.unpack_from(code, data, position - nbytes)[0]

    def count() -> int:
        nonlocal values_left
        values_left -= (n := number("<Q"))
        if values_left < 0:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_VALUES:,} values")
        return n

    def skip_values(kind: int, n: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"its header is past the limit of {MAX_DEPTH} levels of nesting")
        if kind in _SCALAR_BYTES:
            return skip(n * _SCALAR_BYTES[kind])
        if kind not in (_STRING, _ARRAY):
            raise ValueError(f"its header has a value of the unknown type {kind}")
        for _ in range(n):
            skip(number("<Q")) if kind == _STRING else skip_values(number("<I"), count(), depth + 1)

    if (version := number("<I")) not in (2, 3):
        found = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
        raise ValueError(f"it {found}, and jaxq reads little-endian versions 2 and 3")
    tensors, fields = count(), count()
    for _ in range(fields):
        skip_values(_STRING, 1, 0)
        skip_values(number("<I"), 1, 0)
    for _ in range(tensors):
        skip_values(_STRING, 1, 0)
        if not 1 <= (rank := number("<I")) <= _MAX_RANK:
            raise ValueError(f"a tensor has {rank} axes")
        size = math.prod(max(number("<Q"), 1) for _ in range(rank))
        skip(4)
        if number("<Q") > len(data) or size > 8 * len(data):
            raise ValueError("a tensor lies past its end")
