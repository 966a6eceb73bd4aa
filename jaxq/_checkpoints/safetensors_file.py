"""Named NumPy arrays in a safetensors file."""

import math
import os
import pathlib
import tempfile
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import safetensors

_DTYPES = {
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

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the weights",
    b"PK\x03\x04": "a zip archive, such as a PyTorch pickle; export it as safetensors",
    b"GGUF": "a GGUF file; start from the model's safetensors file",
}


def can_store(dtype: np.dtype) -> bool:
    return dtype in _DTYPES.values()


def read_tensors(path: pathlib.Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, as read-only views of the mapped file, and the metadata.

    The library checks the header, but it cannot give FP8 tensors to NumPy. It guarantees that
    the tensors follow each other up to the end of the file, which locates their bytes.
    """
    _check_not_folder(path)
    with path.open("rb") as file:
        start = file.read(32)
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            headers = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except safetensors.SafetensorError as error:
        causes = (f"it is {what}" for magic, what in _LOOKALIKES.items() if start.startswith(magic))
        cause = next(causes, f"it may be cut short or in another format ({error})")
        raise ValueError(f"{path} is not a valid safetensors file: {cause}") from None

    data = np.asarray(np.memmap(path, np.uint8, "r"))
    offset, tensors = 8 + int.from_bytes(start[:8], "little"), {}
    for name, (tag, shape) in headers.items():
        if tag not in _DTYPES:
            raise ValueError(f"{path}: tensor {name!r} has the unsupported dtype {tag}")
        end = offset + math.prod(shape) * _DTYPES[tag].itemsize
        tensors[name], offset = data[offset:end].view(_DTYPES[tag]).reshape(shape), end
    return tensors, metadata


def write_tensors(
    path: pathlib.Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Replaces `path` with the whole file, or else leaves it as it was."""
    arrays = {name: np.require(x, requirements="C") for name, x in tensors.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=x.dtype.name, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in arrays.items()
    }
    check_destination(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jaxq-") as folder:
        draft = pathlib.Path(folder, "draft")
        draft.touch()
        usual_mode = draft.stat().st_mode  # the library's files are readable only by their owner
        try:
            safetensors.serialize_file(specs, draft, dict(metadata))
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        draft.chmod(usual_mode)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def check_destination(path: pathlib.Path) -> None:
    _check_not_folder(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: create the folder {path.parent} first")


def _check_not_folder(path: pathlib.Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.safetensors")
