"""What vLLM 0.36 needs of a model's schemes, and what it misreads, going by its source."""

import collections
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.exporters import hf_modules
from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.exporters.checks import checked
from jaxq._checkpoints.exporters.layers import Layers, Objection
from jaxq._checkpoints.schemes.common import E4M3
from jaxq._checkpoints.schemes.compressed_tensors_writer import activation_formats
from jaxq._formats.format import Format, is_mx, without_rotation
from jaxq._qarray.qarray import QArray, leaves_of, with_leaves
from jaxq._trees.conventions import joined_family


def needed_inputs(weights: Mapping[str, QArray], given: Collection[str]) -> dict[str, Inputs]:
    """It has FP8 experts only with FP8 activations."""
    needed = {
        name: Inputs(Format.parse(activation_formats(q)[0]))
        for name, q in weights.items()
        if q.format.element == E4M3 and not is_mx(q.format)
        if hf_modules.is_expert(name) and name not in given
    }
    if needed:
        warnings.warn(
            f"vLLM needs quantized activations for experts such as {min(needed)!r}, so the config "
            f"asks for dynamic {needed[min(needed)].format} there; engine='transformers' does not",
            stacklevel=2,
        )
    return needed


def objections(layers: Layers) -> Iterator[Objection]:
    yield from _about_families(layers)
    for name, scheme in layers.schemes.items():
        yield from _about_scheme(name, layers.tree[name].format, scheme)
    for name in layers.rotations:
        if f"{hf_modules.module_of(name)}.bias" in layers.tree:
            problem = f"rotates only layers with no bias, and {name!r} has one"
            yield Objection(problem, "give it a format with no -hN")


def _about_scheme(name: str, format: Format, scheme: dict[str, Any]) -> Iterator[Objection]:
    layout, weights, inputs = scheme["format"], scheme["weights"], scheme["input_activations"]
    is_expert = hf_modules.is_expert(name)
    if inputs is None:
        if layout == "mxfp8-quantized" or (layout.startswith("mxfp4") and not is_expert):
            yield Objection(
                f"rounds the activations of {name!r} to {format} too, on a Blackwell GPU",
                f"ask for that with --activations {without_rotation(format)}, or use "
                + ("fp8" if layout == "mxfp8-quantized" else "nvfp4 or int4-g32"),
            )
    elif is_expert and weights["type"] == "int":
        kind = layout, weights["strategy"], inputs["strategy"], inputs["symmetric"]
        if kind != ("int-quantized", "channel", "token", True):
            yield Objection(
                f"has no kernel for the expert {name!r} in {format} with such activations",
                "leave the activations in floats, or use fp8 on both sides",
            )
    elif is_expert and layout == "float-quantized":
        if (weights["strategy"] == "tensor") != (inputs["strategy"] == "tensor"):
            yield Objection(
                f"has no kernel for the expert {name!r} in {format} with such activations",
                "use fp8 with dynamic fp8 activations, or fp8-tensor on both sides",
            )
    elif layout == "pack-quantized" and not inputs["symmetric"]:
        yield Objection(
            f"has no scheme for {name!r} in {format} with asymmetric activations",
            "use int8 activations, or int8 weights with no groups",
        )


def _about_families(layers: Layers) -> Iterator[Objection]:
    tree, linear, schemes, inputs, rotations, _ = layers

    def described(name: str) -> str:
        activations = f" with {inputs[name].format} activations" if name in inputs else ""
        return f"{name!r} is {tree[name].format if name in schemes else 'floats'}{activations}"

    for first, *others in _families(linear, hf_modules.layer_family):
        for name in others:
            if any(each.get(name) != each.get(first) for each in (schemes, rotations)):
                yield Objection(
                    f"runs layers that it joins in one format, but {described(first)} and "
                    f"{described(name)}",
                    "give them the same rule",
                )


def watching_tensor_scales(
    weights: Mapping[str, QArray], refuse: Callable[[Objection], Exception]
) -> dict[str, QArray]:
    """Raises as the scales are written, since reading one may mean quantizing its weight."""
    first: dict[Hashable, tuple[str, np.ndarray]] = {}

    def watched(name: str, q: QArray) -> QArray:
        def compare(scale: np.ndarray) -> None:
            other, known = first.setdefault(joined_family(name), (name, scale))
            if known != scale:
                raise refuse(
                    Objection(
                        f"keeps one tensor scale for layers that it joins, but {other!r} and "
                        f"{name!r} have their own",
                        "quantize the floats with quantize_tree(..., share_scales=True), with fit "
                        "or with `jaxq convert`",
                    )
                )

        scale = leaves_of(q).tensor_scale
        return q if scale is None else with_leaves(q, tensor_scale=checked(scale, compare))

    return {name: watched(name, q) for name, q in weights.items()}


def _families(names: Collection[str], family: Callable[[str], Hashable]) -> list[list[str]]:
    members = collections.defaultdict(list)
    for name in sorted(names):
        members[family(name)].append(name)
    return list(members.values())
