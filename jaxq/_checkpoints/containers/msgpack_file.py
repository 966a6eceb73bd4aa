"""The files of `flax.serialization`.

Flax and msgpack hold a whole file, or a whole array, in memory. To read an array only when it is
wanted, this module parses the maps and the arrays' headers itself, and leaves numbers to msgpack.
"""

import json
import math
import pathlib
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import msgpack  # type: ignore[import-untyped]
import numpy as np

from jaxq._checkpoints import flax_state, manifest
from jaxq._checkpoints.flax_state import CHUNKED_KEY, METADATA_KEY
from jaxq._checkpoints.limits import (
    MAX_HEADER_BYTES,
    MAX_HEADER_VALUES,
    check_depth,
    check_shape,
    prefixed_errors,
)
from jaxq._checkpoints.tensor import (
    Checkpoint,
    Output,
    Tensor,
    aligned_empty,
    deferred,
    in_file,
    sequential_file,
)

# Flax's extension types, and how it splits an array that is too long for msgpack.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNK_BYTES = 1 << 30

# By a value's first byte: its kind, how many bytes hold its length, and the length if none do.
_FRAMES = {
    **{0x80 + n: ("map", 0, n) for n in range(16)},
    **{0x90 + n: ("list", 0, n) for n in range(16)},
    **{0xA0 + n: ("str", 0, n) for n in range(32)},
    **{0xC4 + n: ("bin", 1 << n, 0) for n in range(3)},
    **{0xC7 + n: ("ext", 1 << n, 0) for n in range(3)},
    **{0xD4 + n: ("ext", 0, 1 << n) for n in range(5)},
    **{0xD9 + n: ("str", 1 << n, 0) for n in range(3)},
    **{0xDC + n: ("list", 2 << n, 0) for n in range(2)},
    **{0xDE + n: ("map", 2 << n, 0) for n in range(2)},
}
# jaxq's root has the longest kind of map header, which other writers keep for 65,536 keys or more.
_OWN_START = b"\xdf\0\0"
_NUMBER_BYTES = {0xCA: 4, 0xCB: 8, **{0xCC + n: 1 << n % 4 for n in range(8)}}


def is_msgpack(start: bytes) -> bool:
    """The length that a damaged safetensors file starts with could pass for a tiny tree."""
    if len(start) <= 8:
        return len(start) > 1 and _FRAMES.get(start[0], ("",))[0] == "map"
    is_length = int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES
    return not is_length and _FRAMES.get(start[0], ("",))[0] in ("map", "list", "ext")


def is_own(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OWN_START)) == _OWN_START


def read(path: pathlib.Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            reader = _Reader(path, file)
            stored = reader.value(0)
            if file.tell() != reader.size:
                raise ValueError(f"{reader.size - file.tell():,} bytes follow its end")
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a valid Flax msgpack file: {error!s:.300}; it may be cut short or "
                "in another format"
            ) from None
    with prefixed_errors(f"cannot load {path}"):
        if not isinstance(stored, dict) or METADATA_KEY not in stored:
            return Checkpoint(flax_state.restore_qarrays(stored), files=(path,))
        with manifest.checking_description():
            metadata = dict(json.loads(stored.pop(METADATA_KEY)))
        description = manifest.read_description(metadata)
        tensors = flax_state.named_tensors(stored, description, state_dict=True)
        tree = manifest.from_tensors(tensors, description)
        return Checkpoint(tree, manifest.users_metadata(metadata), (path,))


class _Reader:
    def __init__(self, path: pathlib.Path, file: BinaryIO) -> None:
        self.path, self.file, self.size = path, file, path.stat().st_size
        self.bytes_left, self.values_left = MAX_HEADER_BYTES, MAX_HEADER_VALUES

    def value(self, depth: int) -> Any:
        check_depth(depth - 3)  # a QArray's leaves and their chunks are further down
        kind, length = self.frame()
        if kind in ("map", "list"):
            self.values_left -= length
            if self.values_left < 0:
                raise ValueError(f"it is past the limit of {MAX_HEADER_VALUES:,} values")
        match kind:
            case "map":
                node = {self.value(depth + 1): self.value(depth + 1) for _ in range(length)}
                if len(node) < length or not manifest.has_plain_keys(node):
                    raise ValueError("the keys of a map are not distinct strings or integers")
                return self.chunked_array(node) if CHUNKED_KEY in node else node
            case "list":
                return [self.value(depth + 1) for _ in range(length)]
            case "str":
                return self.take(length).decode()
            case "bin":
                return self.take(length)
            case "ext":
                return self.extension(self.take(1)[0], length, depth)
        return msgpack.unpackb(bytes([length]) + self.take(_NUMBER_BYTES.get(length, 0)))

    def frame(self) -> tuple[str, int]:
        """The kind of the next value and its length, or "other" and its first byte."""
        first = self.take(1)[0]
        kind, width, length = _FRAMES.get(first, ("other", 0, first))
        return kind, length + int.from_bytes(self.take(width), "big")

    def take(self, count: int) -> bytes:
        self.bytes_left -= count
        if self.bytes_left < 0:
            raise ValueError(f"it is past the limit of {MAX_HEADER_BYTES:,} bytes besides arrays")
        if len(data := self.file.read(count)) < count:
            raise ValueError("it ends in the middle of a value")
        return data

    def extension(self, code: int, length: int, depth: int) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(self.take(length)))
        end = self.file.tell() + length
        if code not in (_ARRAY, _SCALAR) or self.frame() != ("list", 3):
            raise ValueError(f"it has an unknown extension of type {code}")
        shape, dtype = _shape(self.value(depth + 1), self.path), _dtype(self.value(depth + 1))
        frame, start = self.frame(), self.file.tell()
        nbytes = math.prod(shape) * dtype.itemsize
        if frame != ("bin", nbytes) or not start + nbytes == end <= self.size:
            raise ValueError(f"the array {dtype}{list(shape)} at byte {start:,} lacks its bytes")
        self.file.seek(end)
        return in_file(self.path, start, shape, dtype)

    def chunked_array(self, node: dict[Any, Any]) -> Tensor:
        sizes, chunks = (
            [x[str(i)] for i in range(len(x))] for x in (node["shape"], node["chunks"])
        )
        shape = _shape(sizes, self.path)
        if not all(isinstance(x, Tensor) and x.dtype == chunks[0].dtype for x in chunks) or (
            sum(x.size for x in chunks) != math.prod(shape)
        ):
            raise ValueError(f"the chunks of an array do not make up its shape, {shape}")

        def read() -> np.ndarray:
            whole, start = aligned_empty(shape, chunks[0].dtype), 0
            for chunk in chunks:
                whole.reshape(-1)[start : start + chunk.size] = chunk.read().reshape(-1)
                start += chunk.size
            return whole

        return Tensor(shape, chunks[0].dtype, read)


def _shape(sizes: Any, path: pathlib.Path) -> tuple[int, ...]:
    if not isinstance(sizes, list) or not all(type(n) is int and n >= 0 for n in sizes):
        raise ValueError(f"an array has the shape {sizes!r:.80}")
    check_shape(tuple(sizes), path)
    return tuple(sizes)


def _dtype(name: Any) -> np.dtype:
    if isinstance(name, str) and name.isidentifier() and name in np.sctypeDict:
        dtype = np.dtype(name)
        if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number):
            return dtype
    raise ValueError(f"an array has the unsupported dtype {name!r:.80}")


def output(contents: manifest.Contents) -> Output:
    packer, tensors = msgpack.Packer(), contents.tensors

    def pieces(node: Any) -> Iterator[bytes | Tensor]:
        node = tensors[node.name] if isinstance(node, flax_state.Slot) else node
        if isinstance(node, Tensor) and node.nbytes > _CHUNK_BYTES:
            node = _chunked(node)
        if isinstance(node, dict):
            yield packer.pack_map_header(len(node))
            for key, child in node.items():
                yield packer.pack(key)
                yield from pieces(child)
        elif isinstance(node, Tensor):
            fields = packer.pack(node.shape) + packer.pack(node.dtype.name)
            head = packer.pack_array_header(3) + fields + struct.pack(">BI", 0xC6, node.nbytes)
            yield struct.pack(">BIB", 0xC9, len(head) + node.nbytes, _ARRAY) + head
            yield node
        else:
            yield packer.pack(node)

    state = flax_state.skeleton(contents.description, state_dict=True)
    is_dict = bool(contents.description.get("dict"))
    if contents.metadata or not is_dict or _needs_description(contents.description, state):
        state = {METADATA_KEY: json.dumps(contents.metadata | contents.own_metadata)} | state
    _, *entries = pieces(state)
    return sequential_file([struct.pack(">BI", _OWN_START[0], len(state)), *entries])


def _needs_description(description: Any, state: Any) -> bool:
    """Whether the state dict alone would load as another tree."""
    match description:
        case {"dict": items}:
            keys = [key for key, _ in items]
            return keys != list(state) or any(
                _needs_description(child, state[key]) for key, child in items
            )
        case {"value": value}:
            return value is not state
    return description.keys() not in ({"array"}, {"qarray"})


def _chunked(x: Tensor) -> dict[str, Any]:
    step = _CHUNK_BYTES // x.dtype.itemsize
    starts = range(0, x.size, step)
    chunks = deferred(
        [jax.ShapeDtypeStruct((min(step, x.size - start),), x.dtype) for start in starts],
        lambda: np.split(x.read().reshape(-1), starts[1:]),
    )
    return {
        CHUNKED_KEY: True,
        "shape": {str(i): n for i, n in enumerate(x.shape)},
        "chunks": {str(i): chunk for i, chunk in enumerate(chunks)},
    }
