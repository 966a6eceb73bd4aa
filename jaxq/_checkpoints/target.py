"""Where a checkpoint goes, and as what."""

import contextlib
import dataclasses
import mimetypes
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from jaxq._checkpoints import writers
from jaxq._checkpoints.destination import (
    Destination,
    FolderKind,
    Replace,
)
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.exporters.registry import EXPORTERS
from jaxq._checkpoints.source import PICKLE_SUFFIXES
from jaxq._checkpoints.writers import WRITERS

KINDS = (*WRITERS, *EXPORTERS)

# What other programs read. `mimetypes` knows the kinds of file that are not for models.
_MODEL_SUFFIXES = {
    *(".onnx", ".ort", ".tflite", ".litertlm", ".task", ".mlpackage", ".mlmodel", ".mlmodelc"),
    *(".aimodel", ".pte", ".pt2", ".ptl", ".torchscript", ".npy", ".npz", ".joblib", ".keras"),
    *(".h5", ".hdf5", ".pb", ".engine", ".plan", ".trt", ".ggml", ".mlir", ".vmfb", ".eqx"),
    *(".nemo", ".zarr", ".parquet", ".yaml", ".yml", ".gz", *PICKLE_SUFFIXES),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """`to` is one of `KINDS`. With `new_folder`, the file appears together with its folder."""

    path: pathlib.Path
    to: str
    replace: Replace
    new_folder: bool = False

    @property
    def exporter(self) -> Exporter | None:
        return EXPORTERS.get(self.to)

    def check(self) -> None:
        if self.to in WRITERS:
            WRITERS[self.to].check_path(self.path)
        self._destination.check()

    @contextlib.contextmanager
    def draft(self) -> Iterator[pathlib.Path]:
        self.check()
        with self._destination.draft() as draft:
            if self.new_folder:
                draft.mkdir()
            yield draft / self.path.name if self.new_folder else draft

    def refuse_unused(self, **options: Any) -> None:
        """Takes the options that only exporters have."""
        for option, value in options.items():
            kinds = [kind for kind, row in EXPORTERS.items() if option in row.options]
            if value is not None and self.to not in kinds:
                raise ValueError(
                    f"{option} applies only when writing {' or '.join(kinds)}, not {self.to}; "
                    "leave it out, or choose one of those"
                )

    @property
    def _destination(self) -> Destination:
        is_own = self.exporter.is_own if self.exporter else writers.is_own
        if not self.new_folder:
            return Destination(self.path, self.replace, is_own, _folder_kind(self.to))
        only_the_file = FolderKind(self.path.name, lambda _: (), lambda _: ())
        return Destination(self.path.parent, self.replace, is_own, only_the_file)


def target_of(name: str, to: str | None, *, replace: Replace) -> Target:
    """Without `to`, the name's suffix tells the kind. A name that ends in a slash is a folder."""
    if (url := re.match(r"\w{2,}://", name)) and not os.path.lexists(name):
        raise ValueError(
            f"cannot write {name}: jaxq writes local paths, not {url[0]} URLs; write to this "
            "machine and upload the result, or mount the bucket"
        )
    path = pathlib.Path(os.path.expanduser(name))
    suffix = path.suffix[1:].lower()
    kind = (suffix if suffix in KINDS else "safetensors") if to is None else str(to).strip().lower()
    if kind not in KINDS:
        raise ValueError(f"cannot save to {to!r}; choose from {', '.join(KINDS)}")
    if name.endswith(("/", os.sep)) and _folder_kind(kind) is None:
        return Target(path / f"model.{kind}", kind, replace, new_folder=not os.path.lexists(path))
    if to is None and suffix != kind and f".{suffix}" in {*_MODEL_SUFFIXES, *mimetypes.types_map}:
        raise ValueError(
            f"cannot write {name}: jaxq writes no .{suffix} files. End the name in .safetensors, "
            ".msgpack, .orbax or .gguf, or keep it and name the kind with to= or --to. For a "
            "compiler such as IREE, jax.export gives StableHLO"
        )
    return Target(path, kind, replace)


def _folder_kind(kind: str) -> FolderKind | None:
    return EXPORTERS[kind].folder if kind in EXPORTERS else WRITERS[kind].folder
