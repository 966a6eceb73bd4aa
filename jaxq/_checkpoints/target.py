"""The kinds of checkpoint that jaxq writes, and which of them a destination asks for."""

import contextlib
import dataclasses
import mimetypes
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxq._checkpoints import manifest
from jaxq._checkpoints.containers import msgpack_file, orbax_folder, safetensors_file
from jaxq._checkpoints.destination import Destination, FolderKind, Replace
from jaxq._checkpoints.exporters import compressed_tensors_model, gguf_model
from jaxq._checkpoints.exporters.exporter import Exporter
from jaxq._checkpoints.manifest import Contents
from jaxq._checkpoints.source import PICKLE_SUFFIXES
from jaxq._checkpoints.tensor import Output, nbytes_of

# Suffixes of model files that jaxq does not write. `mimetypes` knows those of other files.
_MODEL_SUFFIXES = {
    *(".onnx", ".ort", ".tflite", ".litertlm", ".task", ".mlpackage", ".mlmodel", ".mlmodelc"),
    *(".aimodel", ".pte", ".pt2", ".ptl", ".torchscript", ".npy", ".npz", ".joblib", ".keras"),
    *(".h5", ".hdf5", ".pb", ".engine", ".plan", ".trt", ".ggml", ".mlir", ".vmfb", ".eqx"),
    *(".nemo", ".zarr", ".parquet", ".yaml", ".yml", ".gz", *PICKLE_SUFFIXES),
}


def _is_own_file(file: pathlib.Path) -> bool:
    return msgpack_file.is_own(file) or manifest.is_described(safetensors_file.metadata_of(file))


def _orbax_output(contents: Contents) -> Output:
    from jaxq._checkpoints.containers import orbax_writer  # Orbax is slow to import

    return Output(nbytes_of(contents.arrays), lambda path: orbax_writer.write(path, contents))


class Container(NamedTuple):
    """A kind of checkpoint that holds any tree. `folder` and `is_own` are as in `Destination`."""

    output: Callable[[Contents], Output]
    folder: FolderKind | None = None
    is_own: Callable[[pathlib.Path], bool] = _is_own_file


CONTAINERS = {
    "safetensors": Container(
        lambda c: safetensors_file.output(c.tensors, c.metadata | c.own_metadata)
    ),
    "orbax": Container(
        _orbax_output,
        FolderKind(orbax_folder.TREE_FILE, orbax_folder.entries, orbax_folder.own_entries),
    ),
    "msgpack": Container(msgpack_file.output),
}
EXPORTERS = {"compressed-tensors": compressed_tensors_model.EXPORTER, "gguf": gguf_model.EXPORTER}
KINDS: dict[str, Container | Exporter] = CONTAINERS | EXPORTERS


@dataclasses.dataclass(frozen=True)
class Target:
    """Where to write, and which of `KINDS`. `destination` is `path`, or its new folder."""

    path: pathlib.Path
    to: str
    destination: Destination

    @property
    def exporter(self) -> Exporter | None:
        return EXPORTERS.get(self.to)

    def check(self) -> None:
        if self.to == "orbax":
            orbax_folder.check_destination(self.path)
        self.destination.check()

    @contextlib.contextmanager
    def draft(self) -> Iterator[pathlib.Path]:
        self.check()
        with self.destination.draft() as draft:
            if self.destination.path == self.path:
                yield draft
            else:
                draft.mkdir()
                yield draft / self.path.name

    def write(self, output: Output) -> None:
        with self.draft() as draft:
            output.write(draft)

    def refuse_unused(self, **options: Any) -> None:
        """Refuses an exporter's option that this kind would ignore."""
        for option, value in options.items():
            kinds = [kind for kind, row in EXPORTERS.items() if option in row.options]
            if value is not None and self.to not in kinds:
                raise ValueError(
                    f"{option} applies only when writing {' or '.join(kinds)}, not {self.to}; "
                    "leave it out, or choose one of those"
                )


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
    is_own, folder = KINDS[kind].is_own, KINDS[kind].folder
    if name.endswith(("/", os.sep)) and folder is None:
        path = path / f"model.{kind}"
        if not os.path.lexists(path.parent):  # so that the folder appears only with its file
            empty = FolderKind(path.name, lambda _: (), lambda _: ())
            return Target(path, kind, Destination(path.parent, replace, is_own, empty))
    elif to is None and suffix != kind and f".{suffix}" in {*_MODEL_SUFFIXES, *mimetypes.types_map}:
        raise ValueError(
            f"cannot write {name}: jaxq writes no .{suffix} files. End the name in .safetensors, "
            ".msgpack, .orbax or .gguf, or keep it and name the kind with to= or --to. For a "
            "compiler such as IREE, jax.export gives StableHLO"
        )
    return Target(path, kind, Destination(path, replace, is_own, folder))
