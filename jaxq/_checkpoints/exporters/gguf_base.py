"""The GGUF that an export takes its metadata from, and is compared with."""

import contextlib
import dataclasses
import pathlib
import re
import warnings
from typing import Any

import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.containers.gguf_file import Entry, Field
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.tensor import DTYPES

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_SAMPLED_ROWS = 64
# Unrelated weights correlate by about 0, and a fine-tune falls to this only if its changes are five
# times the size of the weights.
_LEAST_CORRELATION = 0.2
_ROTARY = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What llama.cpp's converter does to a Hugging Face model, besides renaming its tensors."""

    interleaves_rotary: bool = False
    transposes: bool = False
    shifts_norms: bool = False
    cuts_vocabulary: bool = False
    # Whether llama.cpp loads the model with an output head of its own, and without.
    may_have_head: bool = True
    may_lack_head: bool = True


ARCHITECTURES = {
    "gemma": Architecture(shifts_norms=True, may_have_head=False),
    "gemma2": Architecture(shifts_norms=True, may_have_head=False),
    "gemma3": Architecture(shifts_norms=True, cuts_vocabulary=True),
    "gpt2": Architecture(transposes=True),
    "llama": Architecture(interleaves_rotary=True),
    "qwen2": Architecture(),
    "qwen2moe": Architecture(may_lack_head=False),
    "qwen3": Architecture(),
    "qwen3moe": Architecture(),
}
_UNKNOWN = Architecture(may_have_head=False, may_lack_head=False)


@dataclasses.dataclass(frozen=True)
class Base:
    name: str
    fields: dict[str, Field]
    entries: dict[str, Entry]
    files: tuple[pathlib.Path, ...]

    def value(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    @property
    def family(self) -> str:
        return self.value("general.architecture")

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.family, _UNKNOWN)

    def rotary_order(self, name: str) -> np.ndarray | None:
        """For a query or key tensor, the rows that make each head's rotary pairs neighbours."""
        if not (match := _ROTARY.fullmatch(name)) or self.family not in ARCHITECTURES:
            return None
        key, rows = f"{self.family}.attention.head_count", self.entries[name].shape[0]
        heads = (match[1] == "k" and self.value(f"{key}_kv")) or self.value(key)
        if type(heads) is not int or heads < 1 or rows % (2 * heads):
            raise ValueError(f"{self.name} has a {key} that does not fit the rows of {name!r}")
        return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()

    def is_tied(self) -> bool:
        """Whether its head is its embedding. Some files hold a copy, in another type."""
        head, embedding = self.entries.get(HEAD), self.entries.get(EMBEDDING)
        if head is None or embedding is None or head.shape != embedding.shape:
            return head is None
        rows = _sampled_rows(head)
        with contextlib.suppress(NotImplementedError):
            return _correlation(_stored_rows(head, rows), _stored_rows(embedding, rows)) > 0.8
        return False

    def compare(self, name: str, source: str, kind: str, data: np.ndarray) -> None:
        """Refuses a tensor, as it is about to be written, that is not a version of the base's."""
        if (entry := self.entries.get(name)) is None or not data.size:
            return
        about, is_vector = repr(source), data.size == data.shape[-1]
        rows = _sampled_rows(entry)
        try:
            theirs = _stored_rows(entry, rows)
        except NotImplementedError:  # a type that the package cannot decode
            return
        ours = _floats(kind, data, rows)
        if self.architecture.shifts_norms and name.endswith("norm.weight"):
            _check_shift(about, ours - theirs)
        if is_vector:
            ours, theirs = ours.T, theirs.T
        if not np.ptp(theirs, axis=0).any():
            return
        correlation = _correlation(ours, theirs)
        if (order := self.rotary_order(name)) is not None:
            for other in (order, np.argsort(order)):
                moved = ours[other] if is_vector else _floats(kind, data, other[rows])
                if _correlation(moved, theirs) > max(correlation, 0.4) + 0.1:
                    raise ValueError(
                        f"{about} has the rows of each head in the wrong rotary order for "
                        f"{self.name}; Hugging Face names go with Hugging Face's order, and GGUF "
                        "names with llama.cpp's"
                    )
        if is_vector:  # training may change one that is nearly constant beyond recognition
            return
        if correlation < _LEAST_CORRELATION:
            raise ValueError(
                f"{about} is unrelated to {name!r} in {self.name} (correlation {correlation:.2f}); "
                "check that it is not transposed or misnamed. If it was trained anew, make a base "
                "from your float model with llama.cpp's convert_hf_to_gguf.py"
            )
        if not 1 / 4 < (ratio := ours.std() / theirs.std()) < 4:
            warnings.warn(
                f"{about} is {ratio:.3g} times {name!r} in {self.name}; check that no factor that "
                "the model applies was folded into it",
                stacklevel=2,
            )


def open_base(name: str) -> Base:
    """From a path or an hf:// name, whatever the types of its tensors."""
    try:
        files = open_named(name, headers_only=True).files
    except gguf_file.UnsupportedTypeError as error:
        files = (error.path,)
    if (path := next(filter(_is_gguf, files), None)) is None:
        raise ValueError(
            f"a GGUF export takes its metadata and tokenizer from a GGUF of the same model, and "
            f"{name} is not one; name it with --base or base=, in any quantization"
        )
    base = Base(name, *gguf_file.read_model(path))
    if not isinstance(base.family, str) or not base.entries:
        raise ValueError(
            f"{name} cannot be a base, since it lacks general.architecture or tensors; name a "
            "whole model that llama.cpp runs"
        )
    return base


def _is_gguf(path: pathlib.Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(gguf_file.MAGIC)) == gguf_file.MAGIC


def _sampled_rows(entry: Entry) -> np.ndarray:
    count = entry.data.size // entry.data.shape[-1]
    # At random, since evenly spaced rows could all be the first of a head, which never moves.
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED_ROWS), replace=False))


def _stored_rows(entry: Entry, rows: np.ndarray) -> np.ndarray:
    return _floats(entry.kind, (entry.data.open_slices or entry.data.read)(), rows)


def _floats(kind: str, data: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sample, gguf = np.asarray(data.reshape(-1, data.shape[-1])[rows]), gguf_file.package()
    if kind not in DTYPES:
        sample = gguf.dequantize(sample, gguf.GGMLQuantizationType[kind])
    return sample.astype(np.float64)


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Without the mean row, which any two rows of an embedding have much of in common."""
    a, b = a - a.mean(0), b - b.mean(0)
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _check_shift(about: str, difference: np.ndarray) -> None:
    for shift in (-1, 1):
        if np.linalg.norm(difference - shift) < np.linalg.norm(difference) / 4:
            raise ValueError(
                f"{about} is off by {shift:+} from the base; Gemma's norm weights hold w under "
                "Hugging Face names, and 1 + w under GGUF names"
            )
