"""What an exporter is, and what it gives."""

import pathlib
import typing
from collections.abc import Callable, Hashable
from typing import Any

from jaxq._checkpoints.conversion import Conversion


class Export(typing.NamedTuple):
    """A model that has passed its checks.

    Attributes:
        nbytes: Gives its size on disk.
        write: Writes it to a path that does not exist yet.
    """

    nbytes: Callable[[], int]
    write: Callable[[pathlib.Path], None]


class Exporter(typing.NamedTuple):
    """Writes a flat dict of weights for another runtime, with the rest taken from a base model.

    Attributes:
        open_base: From a path or an hf:// name. The base has the `files` that it is read from.
        adapted: Limits a conversion to what the runtime loads, given the base.
        exported: From Tensors and QArrays of Tensors, the base, and any `activations`.
        budget_formats: What `--bits` chooses from.
        prepared: Gives a source's tensors the names and shapes that rules are to see.
        family: Equal for the names of weights that must have one format.
        takes_activations: Whether the layout can say how to quantize them.
        marker: As in `check_destination`.
    """

    open_base: Callable[[str], Any]
    adapted: Callable[[Conversion, Any], Conversion]
    exported: Callable[..., Export]
    budget_formats: tuple[str, ...]
    prepared: Callable[[Any, Any], Any] = lambda tree, base: tree
    family: Callable[[str], Hashable] = str
    takes_activations: bool = False
    marker: str | None = None
