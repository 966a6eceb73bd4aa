"""What vLLM 0.35 needs of a model's schemes, and what it misreads."""

import collections
import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.exporters import hf_modules
from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.exporters.compressed_tensors_config import Schemes
from jaxq._checkpoints.schemes.common import E4M3
from jaxq._checkpoints.schemes.compressed_tensors_writer import activation_formats
from jaxq._formats.format import Format, is_mx
from jaxq._qarray.qarray import QArray, leaves_of, rotated_axis_of, with_leaves


def needed_inputs(weights: Mapping[str, QArray], given: Collection[str]) -> dict[str, Inputs]:
    """vLLM runs FP8 blocks and FP8 experts only on FP8 activations."""
    needed = {
        name: Inputs(Format.parse(activation_formats(q)[0]), None)
        for name, q in weights.items()
        if q.format.element == E4M3 and not is_mx(q.format) and name not in given
        if q.format.block[0] or hf_modules.is_expert(name)
    }
    if needed:
        warnings.warn(
            f"vLLM needs quantized activations for weights such as {min(needed)!r}, so the config "
            f"asks for dynamic {needed[min(needed)].format} there",
            stacklevel=2,
        )
    return needed


def rotations(weights: Mapping[str, QArray]) -> dict[str, int]:
    """By module. vLLM rotates the inputs of Linear layers, and has no such step for experts."""
    rotated = {name: q for name, q in weights.items() if q.format.rotation}
    for name, q in rotated.items():
        if hf_modules.is_expert(name) or rotated_axis_of(q) != 1:
            raise ValueError(
                f"engines rotate only the inputs of Linear layers, without experts, and {name!r} "
                f"is {q.format} along axis {rotated_axis_of(q)}; give it a format with no -hN"
            )
    return {hf_modules.module_of(name): q.format.rotation for name, q in rotated.items()}


def check_families(
    tree: Mapping[str, Any], linear: Collection[str], schemes: Schemes, inputs: Mapping[str, Inputs]
) -> None:
    def described(name: str) -> str:
        activations = f" with {inputs[name].format} activations" if name in inputs else ""
        return f"{name!r} is {tree[name].format if name in schemes else 'floats'}{activations}"

    def kind(name: str) -> Any:
        return name in schemes and (schemes[name], tree[name].format.rotation)

    for first, *others in _families(linear, hf_modules.layer_family):
        for name in others:
            if kind(name) != kind(first):
                raise ValueError(
                    f"engines run layers that they join in one format, but {described(first)} and "
                    f"{described(name)}; give them the same rule"
                )


def watching_tensor_scales(weights: Mapping[str, QArray]) -> dict[str, QArray]:
    """Warns as the scales are written, since reading one may mean quantizing its weight."""
    first: dict[Hashable, tuple[str, np.ndarray]] = {}
    differing: list[str] = []

    def compare(name: str, scale: np.ndarray) -> np.ndarray:
        other, known = first.setdefault(hf_modules.joined_family(name), (name, scale))
        if known != scale and not differing:
            differing.append(name)
            warnings.warn(
                f"vLLM keeps one tensor scale for layers that it joins, but {other!r} and {name!r} "
                "have their own; for vLLM, quantize them as one matrix, or use `jaxq convert`",
                stacklevel=2,
            )
        return scale

    def watched(name: str, q: QArray) -> QArray:
        if (scale := leaves_of(q).tensor_scale) is None:
            return q
        compared = scale.map(functools.partial(compare, name), scale.shape, scale.dtype)
        return with_leaves(q, tensor_scale=compared)

    return {name: watched(name, q) for name, q in weights.items()}


def _families(names: Collection[str], family: Callable[[str], Hashable]) -> list[list[str]]:
    members = collections.defaultdict(list)
    for name in sorted(names):
        members[family(name)].append(name)
    return list(members.values())
