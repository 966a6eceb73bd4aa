"""Named tensors in a safetensors file.

The library parses and checks every header. It cannot give FP8 tensors to NumPy, and it writes only
tensors that are all in memory at once, so the bytes are read and written here.
"""

import contextlib
import json
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors

from jaxq._checkpoints.limits import MAX_HEADER_BYTES, check_present, refuse_lookalike
from jaxq._checkpoints.tensor import DTYPES, TAGS, Tensors, in_file, raw_bytes


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and start[9:10] in b'"} \t\r\n'


def read_tensors(path: pathlib.Path) -> tuple[Tensors, dict[str, str]]:
    """The library guarantees that the tensors follow each other up to the end of the file."""
    check_present(path)
    with path.open("rb") as file:
        start = file.read(32)
    length = int.from_bytes(start[:8], "little")
    if not is_safetensors(start):
        refuse_lookalike(path, start)
    elif length > MAX_HEADER_BYTES:
        raise ValueError(
            f"{path} is not a valid safetensors file: it claims a header of {length:,} bytes, "
            f"past the limit of {MAX_HEADER_BYTES:,}"
        )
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

    offset, tensors = 8 + length, {}
    for name, (tag, shape) in headers.items():
        tensors[name] = in_file(path, offset, tuple(shape), dtype_of(tag, name, path))
        offset += tensors[name].nbytes
    return tensors, dict(sorted(metadata.items()))


def metadata_of(path: pathlib.Path) -> dict[str, str]:
    """Empty unless it is a sound safetensors file."""
    with contextlib.suppress(OSError, ValueError):
        return read_tensors(path)[1]
    return {}


def dtype_of(tag: str, name: str, path: pathlib.Path) -> np.dtype:
    if tag not in DTYPES:
        raise ValueError(f"{path}: tensor {name!r} has the unsupported dtype {tag}")
    return DTYPES[tag]


def write_tensors(path: pathlib.Path, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
    header, offsets = _header(tensors, metadata)
    with path.open("wb") as file:
        file.write(header)
        for name, tensor in tensors.items():
            file.seek(len(header) + offsets[name])
            file.write(raw_bytes(tensor.read()))


def file_size(tensors: Tensors, metadata: Mapping[str, Any]) -> int:
    return len(_header(tensors, metadata)[0]) + sum(x.nbytes for x in tensors.values())


def _header(tensors: Tensors, metadata: Mapping[str, Any]) -> tuple[bytes, dict[str, int]]:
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
    return len(text).to_bytes(8, "little") + text, offsets
