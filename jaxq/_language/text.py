"""A text file as windows of tokens."""

import functools
import io
import itertools
import json
import pathlib
import warnings
from typing import Any

import numpy as np

from jaxq._checkpoints.hub import model_files
from jaxq._checkpoints.limits import read_json
from jaxq._extras import import_extra

_FEWEST_TOKENS = 16
_BYTES_PER_TOKEN = 64  # more than any text needs, so that the rest of a corpus is never read


def windows_of(path: pathlib.Path, tokenizer: str, count: int, length: int) -> np.ndarray:
    """The first `count`, or as many as there are. Each starts with any token that a text does."""
    encode, text = _tokenizer(tokenizer).encode, _read(path, count * length * _BYTES_PER_TOKEN)
    marked, bare = (encode("a", add_special_tokens=each).ids for each in (True, False))
    start = marked[: marked.index(bare[0])] if bare else []
    tokens = np.array(encode(text, add_special_tokens=False).ids, np.int32)
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(f"{path} has only {len(tokens)} tokens; give some pages of text")
    own = min(length - len(start), len(tokens))
    if (found := min(count, len(tokens) // own)) * own < count * (length - len(start)):
        warnings.warn(
            f"{path} has {len(tokens):,} tokens, too few for {count} windows of {length}; using "
            f"{found} of {own + len(start)}",
            stacklevel=2,
        )
    starts = np.broadcast_to(np.array(start, np.int32), (found, len(start)))
    return np.concatenate([starts, tokens[: found * own].reshape(found, own)], 1)


def _read(path: pathlib.Path, most_bytes: int) -> str:
    webencodings, size = import_extra("webencodings", "reading a text"), 1 << 16
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, size), b"")
        try:
            pieces = webencodings.iter_decode(chunks, "utf-8", "strict")[0]
            text = "".join(itertools.islice(pieces, most_bytes // size + 1))
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not UTF-8 text ({error.reason}); save it as that"
            ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text, as it holds a zero byte; save it as that")
    return io.StringIO(text, newline=None).read()


def _tokenizer(name: str) -> Any:
    tokenizers, path = import_extra("tokenizers", "reading a text"), pathlib.Path(name).expanduser()
    if path.suffix.lower() != ".json" or path.name.endswith(".index.json") or not path.is_file():
        path = model_files(name, "tokenizer.json".__eq__) / "tokenizer.json"
    if not path.is_file():
        raise ValueError(f"{name} has no tokenizer.json; name one, or its folder, with --tokenizer")
    settings = read_json(path) | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"{path} is no tokenizer that `tokenizers` reads: {error}") from None
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1
