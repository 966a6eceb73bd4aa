"""What an exporter is, and what it gives."""

import pathlib
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.destination import FolderKind
from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.tensor import Checkpoint


class Export(typing.NamedTuple):
    """A model that has passed its checks.

    Attributes:
        nbytes: Gives its size on disk.
        write: Writes it to a path that does not exist yet.
    """

    nbytes: Callable[[], int]
    write: Callable[[pathlib.Path], None]


class Options(typing.NamedTuple):
    """What an export is asked for, besides its weights and its base.

    Attributes:
        destination: Where it will be.
        activations: By weight, or None to keep what a quantized source does.
        engine: The one engine that it must be right in, or None for all.
        source: What is being converted, if the tree comes from a checkpoint.
    """

    destination: pathlib.Path
    activations: Mapping[str, Inputs] | None = None
    engine: str | None = None
    source: Checkpoint | None = None


class Exporter(typing.NamedTuple):
    """Writes a flat dict of weights for another runtime, with the rest taken from a base model.

    Attributes:
        open_base: From a path or an hf:// name. The base has the `files` that it is read from.
        adapted: Limits a conversion to what the runtime loads, given the base.
        exported: From Tensors and QArrays of Tensors, the base, and `Options`.
        budget_formats: What `--bits` chooses from.
        prepared: Gives a source's tensors the names and shapes that rules are to see.
        family: Equal for the names of weights that must have one format.
        options: The keywords of `save` that it takes.
        is_own: As in `Destination`.
        folder: Likewise.
    """

    open_base: Callable[[str], Any]
    adapted: Callable[[Conversion, Any], Conversion]
    exported: Callable[[Any, Any, Options], Export]
    budget_formats: tuple[str, ...]
    prepared: Callable[[Any, Any], Any] = lambda tree, base: tree
    family: Callable[[str], Hashable] = str
    options: tuple[str, ...] = ("base",)
    is_own: Callable[[pathlib.Path], bool] = lambda path: False
    folder: FolderKind | None = None
