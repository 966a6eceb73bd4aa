"""`Tensor`: an array whose shape and dtype are known, and whose bytes are read on demand.

An opened checkpoint is a tree of these, with QArrays whose leaves are these too. That is enough to
plan, report and write a header, so that only the tensor being copied is ever in memory.
"""

import dataclasses
import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jaxq._checkpoints.limits import check_shape
from jaxq._formats.format import element_of
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray, leaves_of

# The dtypes that every container holds as they are, by their safetensors tags.
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * n}": np.dtype(f"{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
TAGS = {dtype: tag for tag, dtype in DTYPES.items()}
_XLA_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """An array that has not been read yet.

    Attributes:
        read: Gives the whole array, which does not depend on any file.
        read_part: Gives `read()[index]` without reading the rest, if the container can.
    """

    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_part: Callable[[Any], np.ndarray] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def part(self, index: Any) -> np.ndarray:
        return self.read_part(index) if self.read_part else self.read()[index]

    def map(
        self, change: Callable[[np.ndarray], np.ndarray], shape: Shape, dtype: DTypeLike
    ) -> "Tensor":
        return Tensor(shape, np.dtype(dtype), lambda: change(self.read()))

    def view(self, dtype: DTypeLike) -> "Tensor":
        """The same bits, as another dtype of the same width."""
        if dtype == self.dtype:
            return self
        return self.map(lambda x: x.view(dtype), self.shape, dtype)

    def reshape(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        return self.map(lambda x: x.reshape(shape), shape, self.dtype)

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        shape = tuple(self.shape[axis] for axis in axes)
        return self.map(lambda x: x.transpose(axes).copy(), shape, self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Tensors = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An opened source.

    Attributes:
        tree: Dicts, lists and tuples of Tensors, QArrays of Tensors, PRNG keys and plain values.
        metadata: What the source says besides, as JSON values.
        files: The files and folders that it is read from.
        folder: For safetensors, where the model's config and tokenizer would be.
        published: Whether another library made its QArrays, which then have no dtype of their own.
        name: A path or hf:// name that opens it again, at the same commit.
        quantization: The settings that a published model's config gives.
    """

    tree: Any
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: tuple[pathlib.Path, ...] = ()
    folder: pathlib.Path | None = None
    published: bool = False
    name: str = ""
    quantization: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Output(NamedTuple):
    """A file or folder that is ready to be written, with none of its tensors read yet.

    Attributes:
        nbytes: Its size on disk. Orbax compresses, so there it is an estimate.
        write: Reads each tensor in turn, and writes all to a path that does not exist yet.
    """

    nbytes: int
    write: Callable[[pathlib.Path], None]


def sequential_file(pieces: Sequence[bytes | Tensor]) -> Output:
    def write(path: pathlib.Path) -> None:
        with path.open("xb") as file:
            for piece in pieces:
                file.write(raw_bytes(piece.read()) if isinstance(piece, Tensor) else piece)

    return Output(sum(x.nbytes if isinstance(x, Tensor) else len(x) for x in pieces), write)


def in_memory(x: np.ndarray) -> Tensor:
    return Tensor(x.shape, x.dtype, lambda: x)


def in_file(path: pathlib.Path, offset: int, shape: Shape, dtype: DTypeLike) -> Tensor:
    """Row-major bytes, which the caller has checked to lie inside the file."""
    check_shape(shape, path)
    dtype, version = np.dtype(dtype), _version(path.stat())

    def read() -> np.ndarray:
        x = aligned_empty(shape, dtype)
        with path.open("rb") as file:
            file.seek(offset)
            check_unchanged(file, file.readinto(raw_bytes(x)) == x.nbytes)
        return x

    def read_part(index: Any) -> np.ndarray:
        with path.open("rb") as file:
            check_unchanged(file, True)
            mapped = np.memmap(file, np.uint8, "r", offset, math.prod(shape) * dtype.itemsize)
            return np.array(mapped.view(dtype).reshape(shape)[index])

    def check_unchanged(file: Any, complete: bool) -> None:
        if not complete or _version(os.fstat(file.fileno())) != version:
            raise ValueError(f"{path} changed while it was being read; try again")

    return Tensor(shape, dtype, read, read_part if math.prod(shape) else None)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def spans_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def host_tensor(x: Any) -> Tensor:
    """If `x` spans processes, all of them must read the result together."""
    if isinstance(x, Tensor):
        return x

    def read() -> np.ndarray:
        if not spans_processes(x):
            return np.asarray(x)
        with jax.set_mesh(None):
            return multihost_utils.process_allgather(x, tiled=True)

    return Tensor(tuple(x.shape), np.dtype(x.dtype), read)


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """XLA's CPU back end takes such an array without copying it."""
    nbytes = math.prod(shape) * dtype.itemsize
    buffer = np.empty(nbytes + _XLA_ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _XLA_ALIGNMENT
    return buffer[start : start + nbytes].view(dtype).reshape(shape)


def raw_bytes(x: np.ndarray) -> memoryview:
    """In row-major order, whatever the strides of `x`."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8).data


def deferred(like: Any, compute: Callable[[], Any]) -> Any:
    """`compute()` as a tree of Tensors, with the shapes and dtypes of `like`.

    It runs once for all the leaves, and each is freed once it has been read.
    """
    structure: Any = jax.tree.structure(like)
    unread: dict[int, Any] = {}

    def tensor(index: int, leaf: Any) -> Tensor:
        def read() -> np.ndarray:
            if index not in unread:
                unread.update(enumerate(jax.tree.leaves(compute())))
            return np.asarray(unread.pop(index))

        return Tensor(tuple(leaf.shape), np.dtype(leaf.dtype), read)

    return structure.unflatten(tensor(*item) for item in enumerate(jax.tree.leaves(like)))


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def read_all(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.read() if isinstance(x, Tensor) else x, tree)


def nbytes_of(tree: Any) -> int:
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


def check_finite(name: str, x: Any, hint: str = "") -> None:
    """For an array or a QArray that has been read, in whose leaves FP8 is held as bytes."""
    parts, byte_types = {"": x}, {}
    if isinstance(x, QArray):
        element, parts = element_of(x.format), leaves_of(x).present
        byte_types = {"scale": x.format.scale_dtype} | (
            {"data": element.name} if element.holds_nan else {}
        )
    for key, part in parts.items():
        y = np.asarray(part)
        if key in byte_types and y.dtype == np.uint8:
            every_byte = np.arange(256, dtype=np.uint8).view(byte_types[key])
            bad = np.flatnonzero(~np.isfinite(every_byte.astype(np.float32))).astype(np.uint8)
            is_bad = any((y == code).any() for code in bad)
        else:
            is_bad = jnp.issubdtype(y.dtype, jnp.floating) and not np.isfinite(y).all()
        if is_bad:
            raise ValueError(f"tensor {name!r} holds NaN or Inf; repair it{hint}")
