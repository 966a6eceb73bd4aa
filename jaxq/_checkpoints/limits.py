"""Limits on what an untrusted file may claim, as docs/checkpoints.md states them."""

import contextlib
import json
import math
import pathlib
from collections.abc import Iterator
from typing import Any

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_HEADER_VALUES = 2_000_000
MAX_DEPTH = 100
MAX_RANK = 32

_NO_PICKLES = "which jaxq never opens because it can run code; export it as safetensors"
# Files that are often mistaken for weights, by their first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the weights",
    b"PK\x03\x04": f"a zip archive, such as a PyTorch pickle, {_NO_PICKLES}",
    **{bytes([0x80, protocol]): f"a pickle, {_NO_PICKLES}" for protocol in range(2, 6)},
}


@contextlib.contextmanager
def prefixed_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}") from None


def check_shape(shape: tuple[int, ...], path: pathlib.Path) -> None:
    # An empty tensor takes no bytes, so the size of the file does not bound its other axes.
    if len(shape) > MAX_RANK or math.prod(max(n, 1) for n in shape) >= 1 << 48:
        raise ValueError(
            f"{path} has a tensor of shape {str(shape)[:80]}, past the limits of {MAX_RANK} axes "
            "and 2**48 values"
        )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"trees may nest at most {MAX_DEPTH} deep")


def check_present(path: pathlib.Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; copy or download the checkpoint again")


def check_header_size(path: pathlib.Path) -> None:
    check_present(path)
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_HEADER_BYTES:,} bytes for a header")


def read_json(path: pathlib.Path) -> dict[str, Any]:
    """A JSON object, within the limits."""
    check_header_size(path)
    data = path.read_bytes()
    refuse_lookalike(path, data)
    too_deep = ValueError(f"{path} is past the limit of {MAX_DEPTH} levels of nesting")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (c for x in level for c in (x.values() if isinstance(x, dict) else x))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def refuse_lookalike(path: pathlib.Path, start: bytes) -> None:
    for magic, what in _LOOKALIKES.items():
        if start.startswith(magic):
            raise ValueError(f"{path} is {what}")
