"""A model as an engine will see it, and what the engine may have against it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.exporters.compressed_tensors_config import Schemes
from jaxq._checkpoints.exporters.hf_base import Base


class Layers(NamedTuple):
    """All by the names of weights.

    Attributes:
        tree: Every tensor.
        linear: The weights that could be quantized.
        schemes: For those that are, their entry of `config_groups`.
        inputs: For those whose activations are quantized too.
        rotations: For those that are rotated, the size.
        base: The model's config.
    """

    tree: Mapping[str, Any]
    linear: Collection[str]
    schemes: Schemes
    inputs: Mapping[str, Inputs]
    rotations: Mapping[str, int]
    base: Base


class Objection(NamedTuple):
    """`problem` follows the engine's name."""

    problem: str
    fix: str
