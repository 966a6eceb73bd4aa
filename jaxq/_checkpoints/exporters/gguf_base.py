"""The GGUF that an export takes its metadata from, and is compared with."""

import dataclasses
import math
import pathlib
import re
from typing import Any

import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.containers.gguf_file import Entry, Field
from jaxq._checkpoints.exporters.checks import check_related, correlation, sampled_rows
from jaxq._checkpoints.hub import open_named

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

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
    # Whether its layers apply NVFP4's tensor scales. Others, such as qwen2, load and ignore some.
    scales_tensors: bool = False


ARCHITECTURES = {
    "gemma": Architecture(shifts_norms=True, may_have_head=False),
    "gemma2": Architecture(shifts_norms=True, may_have_head=False),
    "gemma3": Architecture(shifts_norms=True, cuts_vocabulary=True),
    "gpt2": Architecture(transposes=True),
    "llama": Architecture(interleaves_rotary=True, scales_tensors=True),
    "qwen2": Architecture(),
    "qwen2moe": Architecture(may_lack_head=False),
    "qwen3": Architecture(scales_tensors=True),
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
        if not (gguf_file.can_decode(head.kind) and gguf_file.can_decode(embedding.kind)):
            return False
        rows = sampled_rows(head.shape)
        return correlation(_rows(head, rows), _rows(embedding, rows)) > 0.8

    def compare(self, name: str, source: str, ours: Entry) -> None:
        """Refuses a tensor, as it is about to be written, that is not a version of the base's."""
        entry = self.entries.get(name)
        if entry is None or not entry.data.size or not gguf_file.can_decode(entry.kind):
            return
        rows, is_vector = sampled_rows(entry.shape), math.prod(entry.shape[:-1]) == 1
        mine, theirs = _rows(ours, rows), _rows(entry, rows)
        if self.architecture.shifts_norms and name.endswith("norm.weight"):
            _check_shift(repr(source), mine - theirs)
        if is_vector:
            mine, theirs = mine.T, theirs.T
        if (order := self.rotary_order(name)) is not None:
            for other in (order, np.argsort(order)):
                moved = mine[other] if is_vector else _rows(ours, other[rows])
                if correlation(moved, theirs) > max(correlation(mine, theirs), 0.4) + 0.1:
                    raise ValueError(
                        f"{source!r} has the rows of each head in the wrong rotary order for "
                        f"{self.name}; Hugging Face names go with Hugging Face's order, and GGUF "
                        "names with llama.cpp's"
                    )
        if not is_vector:  # training may change one that is nearly constant beyond recognition
            other_base = "make a base from your float model with llama.cpp's convert_hf_to_gguf.py"
            check_related(source, mine, theirs, f"{name!r} in {self.name}", other_base)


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


def _rows(entry: Entry, rows: np.ndarray) -> np.ndarray:
    data = (entry.data.open_slices or entry.data.read)()
    sample = gguf_file.floats(entry.kind, np.asarray(data.reshape(-1, data.shape[-1])[rows]))
    if entry.scale is None:
        return sample.astype(np.float64)
    scales = entry.scale.read().astype(np.float64).ravel()
    return sample * scales[rows * len(scales) // math.prod(entry.shape[:-1]), None]


def _check_shift(about: str, difference: np.ndarray) -> None:
    for shift in (-1, 1):
        if np.linalg.norm(difference - shift) < np.linalg.norm(difference) / 4:
            raise ValueError(
                f"{about} is off by {shift:+} from the base; Gemma's norm weights hold w under "
                "Hugging Face names, and 1 + w under GGUF names"
            )
