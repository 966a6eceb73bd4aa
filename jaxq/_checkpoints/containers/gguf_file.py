"""GGUF files.

The gguf package gives the types and their sizes. Headers are parsed here, since its reader takes
many seconds over a vocabulary, and trusts every count in a header.
"""

import contextlib
import functools
import math
import mmap
import pathlib
import re
import struct
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.limits import MAX_DEPTH, MAX_HEADER_BYTES, MAX_HEADER_VALUES
from jaxq._checkpoints.schemes import gguf_blocks
from jaxq._checkpoints.tensor import DTYPES, Checkpoint, Output, Tensor, in_file, sequential_file
from jaxq._extras import import_extra
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray

MAGIC = b"GGUF"
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ALIGNMENT_KEY = "general.alignment"

_UINT32, _STRING, _ARRAY = 4, 8, 9
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_MAX_RANK = 4
_ALIGNMENT = 32  # unless a file names another


class Field(typing.NamedTuple):
    """A metadata value, and its type and bytes as a file has them."""

    value: Any
    encoded: bytes


class Entry(typing.NamedTuple):
    """A tensor as it is stored. For a block type, the last axis of `data` is a row's bytes.

    NVFP4 may have a `scale` for each matrix, which the file holds as another tensor.
    """

    kind: str
    shape: Shape
    data: Tensor
    scale: Tensor | None = None


class Model(typing.NamedTuple):
    fields: dict[str, Field]
    entries: dict[str, Entry]
    files: tuple[pathlib.Path, ...]


class UnsupportedTypeError(ValueError):
    """The file is valid, and `read_model` opens it, but nothing decodes one of its types."""

    def __init__(self, message: str, path: pathlib.Path) -> None:
        super().__init__(message)
        self.path = path


def is_gguf(path: pathlib.Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """All the files of a model that was split, from the name of one."""
    if not (match := _PART.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{n:05}-of-{count}.gguf" for n in range(1, int(count) + 1)] or [name]


def read(path: pathlib.Path) -> Checkpoint:
    fields, entries, files = read_model(path)
    for name, entry in entries.items():
        if not can_decode(entry.kind):
            raise UnsupportedTypeError(
                f"{path}: tensor {name!r} has the GGUF type {entry.kind}, which the gguf package "
                "cannot decode; upgrade that, or use a file in another type",
                path,
            )
    tree = {name: decoded(entry) for name, entry in entries.items()}
    return Checkpoint(tree, {key: x.value for key, x in fields.items()}, files, published=True)


def decoded(entry: Entry) -> Tensor | QArray:
    if entry.kind in DTYPES:
        return entry.data
    kind, shape, data, scale = entry
    if kind not in gguf_blocks.TYPES:
        return data.map(functools.partial(floats, kind), shape, np.float32)
    return gguf_blocks.weight(kind, shape, data, _block_size(kind)[1], scale)


def floats(kind: str, rows: np.ndarray) -> np.ndarray:
    """The rows as the gguf package decodes them, without any `scale`."""
    return rows if kind in DTYPES else package().dequantize(rows, _type(kind))


@functools.cache
def can_decode(kind: str) -> bool:
    with contextlib.suppress(NotImplementedError):
        floats(kind, np.zeros(*stored_as(kind, (1, _block_size(kind)[0]))))
        return True
    return False


def _scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def read_model(path: pathlib.Path) -> Model:
    """The headers of all the parts of a model. Its tensors may be of any type."""
    import_extra("gguf", path)
    files = tuple(path.with_name(name) for name in part_names(path.name))
    fields: dict[str, Field] = {}
    entries: dict[str, Entry] = {}
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} is a part of it")
        try:
            part = _read_part(file)
        except ValueError as error:
            raise ValueError(
                f"{file} is not a valid GGUF file: it may be cut short or damaged ({error!s:.300})"
            ) from None
        if (count := part.fields.get("split.count")) and count.value not in (0, len(files)):
            raise ValueError(
                f"{file} is one of {count.value!r:.20} parts; keep them together, with "
                "names that end like -00001-of-00002.gguf"
            )
        if twice := part.entries.keys() & entries.keys():
            raise ValueError(f"{file} repeats the tensor {min(twice)!r}")
        fields |= {key: field for key, field in part.fields.items() if key not in fields}
        entries |= part.entries
    for name, entry in list(entries.items()):
        scale, matrices = entries.get(_scale_name(name)), math.prod(entry.shape[:-2])
        if entry.kind == "NVFP4" and scale and scale.kind == "F32":
            if scale.data.size not in (1, matrices):
                raise ValueError(f"{path}: {_scale_name(name)!r} is not one for each matrix")
            entries[name] = entry._replace(scale=entries.pop(_scale_name(name)).data)
    return Model(fields, entries, files)


def _read_part(path: pathlib.Path) -> Model:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header, size = _Header(data), len(data)
        fields, records = header.parse()
    alignment, encoded = fields.get(_ALIGNMENT_KEY, uint32(_ALIGNMENT))
    if encoded[0] != _UINT32 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two in a uint32")
    start = end = header.position + -header.position % alignment
    entries = {}
    for name, (offset, kind, shape) in records.items():
        entries[name] = Entry(kind, shape, in_file(path, start + offset, *stored_as(kind, shape)))
    # As llama.cpp requires, only padding lies between tensors. That exposes a wrong size.
    spans = sorted((records[name][0], x.data.nbytes, name) for name, x in entries.items())
    for offset, nbytes, name in spans:
        if start + offset != end:
            raise ValueError(f"the tensor {name!r} does not start where the last one ends")
        if end + nbytes > size:
            raise ValueError(f"the tensor {name!r} lies past its end")
        end += nbytes + -nbytes % alignment
    if size > end:
        raise ValueError(f"{size - end:,} bytes follow its last tensor")
    return Model(fields, entries, (path,))


def stored_as(kind: str, shape: Shape) -> tuple[Shape, np.dtype]:
    """The shape and dtype of an entry's data."""
    if kind in DTYPES:
        return shape, DTYPES[kind]
    values, nbytes = _block_size(kind)
    if shape[-1] % values:
        raise ValueError(f"rows of {shape[-1]} values do not hold whole blocks of {kind}")
    return (*shape[:-1], shape[-1] // values * nbytes), np.dtype(np.uint8)


def package() -> Any:
    return import_extra("gguf", "GGUF")


def _type(kind: str) -> int:
    return package().GGMLQuantizationType[kind]


def _block_size(kind: str) -> tuple[int, int]:
    """In values and in bytes."""
    return package().GGML_QUANT_SIZES[_type(kind)]


class _Header:
    """Each count is checked against the limits before anything loops or allocates by it."""

    def __init__(self, data: mmap.mmap) -> None:
        self.position = len(MAGIC)
        self._data, self._values_left = data, MAX_HEADER_VALUES

    def parse(self) -> tuple[dict[str, Field], dict[str, tuple[int, str, Shape]]]:
        """The metadata, and each tensor's offset, type and shape."""
        if (version := self._number("I")) not in (2, 3):
            is_swapped = version and not version & 0xFFFF
            found = "is big-endian" if is_swapped else f"has version {version}"
            raise ValueError(f"it {found}, and jaxq reads little-endian versions 2 and 3")
        tensor_count, field_count = self._count(), self._count()
        fields = {self._string(): self._field() for _ in range(field_count)}
        records = {self._string(): self._record() for _ in range(tensor_count)}
        if (len(records), len(fields)) != (tensor_count, field_count):
            raise ValueError("it repeats a key or the name of a tensor")
        return fields, records

    def _field(self) -> Field:
        start = self.position
        (value,) = self._values(self._number("I"), 1, 0)
        return Field(value, self._data[start : self.position])

    def _record(self) -> tuple[int, str, Shape]:
        if not 1 <= (rank := self._number("I")) <= _MAX_RANK:
            raise ValueError(f"a tensor has {rank} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        if math.prod(max(n, 1) for n in shape) > 8 * len(self._data):
            raise ValueError("a tensor lies past its end")
        kind = package().GGMLQuantizationType(self._number("I")).name
        return self._number("Q"), kind, shape

    def _values(self, kind: int, n: int, depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise ValueError(f"its header is past the limit of {MAX_DEPTH} levels of nesting")
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            return np.frombuffer(self._take(n * dtype.itemsize), dtype).tolist()
        if kind == _STRING:
            return [self._string() for _ in range(n)]
        if kind == _ARRAY:
            return [self._values(self._number("I"), self._count(), depth + 1) for _ in range(n)]
        raise ValueError(f"its header has a value of the unknown type {kind}")

    def _string(self) -> str:
        return self._take(self._number("Q")).decode()

    def _count(self) -> int:
        self._values_left -= (n := self._number("Q"))
        if self._values_left < 0:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_VALUES:,} values")
        return n

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _take(self, nbytes: int) -> bytes:
        self.position += nbytes
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        if self.position > len(self._data):
            raise ValueError("its header runs past its end")
        return self._data[self.position - nbytes : self.position]


def uint32(value: int) -> Field:
    return Field(value, struct.pack("<II", _UINT32, value))


def output(fields: Mapping[str, Field], entries: Mapping[str, Entry]) -> Output:
    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text.encode())) + text.encode()

    stored = {}
    for name, entry in entries.items():
        stored[name] = entry
        if entry.scale:
            stored[_scale_name(name)] = Entry("F32", entry.scale.shape, entry.scale)
    header = bytearray(MAGIC + struct.pack("<IQQ", 3, len(stored), len(fields)))
    header += b"".join(string(key) + field.encoded for key, field in fields.items())
    body: list[bytes | Tensor] = []
    offset = 0
    for name, (kind, shape, data, _) in stored.items():
        numbers = len(shape), *reversed(shape), _type(kind), offset
        header += string(name) + struct.pack(f"<I{len(shape)}QIQ", *numbers)
        padding = bytes(-data.nbytes % _ALIGNMENT)
        body += [data, padding]
        offset += data.nbytes + len(padding)
    return sequential_file([bytes(header), bytes(-len(header) % _ALIGNMENT), *body])
