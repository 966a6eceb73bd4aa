"""How transformers 5.27 loads compressed-tensors: what it needs, and what it gets wrong."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from jaxq._checkpoints.exporters import hf_experts, hf_modules
from jaxq._checkpoints.exporters.compressed_tensors_config import Schemes
from jaxq._checkpoints.exporters.hf_model_types import NEED_FLOAT_WEIGHTS, RENAMED, SPLIT
from jaxq._checkpoints.exporters.layers import Layers, Objection

# transformers decodes a model's stacked experts by the first group that mentions experts, and only
# its FP8 decoder lets floats through. This group selects that decoder, and matches no module.
_FOR_FLOAT_EXPERTS = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
    "input_activations": None,
    "targets": ["re:experts_stay_in_floats$"],
}
_FOR_EXPERTS = "give the experts int4-g32 or int8 with float activations, or fp8"


def loadable(config: dict[str, Any], layers: Layers) -> dict[str, Any]:
    """The settings of config.json with which it loads. Other engines pass over the additions."""
    experts, dense = _experts(layers), _dense(layers)
    if experts and experts.isdisjoint(layers.schemes):
        groups = {"experts_in_floats": _FOR_FLOAT_EXPERTS} | config["config_groups"]
        config = config | {"config_groups": groups}
    if _decodes_on_loading(layers):
        return {"quantization_config": config | {"dequantize": True}}
    settings: dict[str, Any] = {"quantization_config": config}
    # Packed MX and NVFP4 layers decode to bfloat16, whatever the rest of the model is.
    if any(scheme["format"][:2] in ("mx", "nv") for scheme in dense.values()):
        keys = {"dtype"} | ({"torch_dtype"} & layers.base.config.keys())
        settings |= dict.fromkeys(sorted(keys), "bfloat16")
    return settings


def objections(layers: Layers) -> Iterator[Objection]:
    if split := SPLIT.intersection(layers.base.settings("model_type")):
        problem = f"splits a weight of {min(split)} as it loads, which fails in a quantized model"
        yield Objection(problem, "keep this model in floats there")
    for name in layers.rotations:
        yield Objection(f"ignores rotations, such as that of {name!r}", "use a format with no -hN")
    yield from _about_experts(_experts(layers), layers.schemes)
    if not _decodes_on_loading(layers):
        yield from _about_packed_modules(layers)


def _experts(layers: Layers) -> set[str]:
    """Those that it joins into stacks."""
    joins = hf_experts.are_restacked(layers.base)
    return {name for name in layers.linear if joins and hf_modules.is_expert(name)}


def _dense(layers: Layers) -> Schemes:
    experts = _experts(layers)
    return {name: scheme for name, scheme in layers.schemes.items() if name not in experts}


def _is_mixed(schemes: Schemes) -> bool:
    return len({*map(json.dumps, schemes.values())}) > 1


def _decodes_on_loading(layers: Layers) -> bool:
    """That works for every model, but knows one format besides the experts', and no activations."""
    has_inputs = any(scheme["input_activations"] for scheme in layers.schemes.values())
    return not has_inputs and not _is_mixed(_dense(layers))


def _about_experts(experts: Collection[str], schemes: Schemes) -> Iterator[Objection]:
    used = {name: schemes[name] for name in experts if name in schemes}
    for scheme in used.values():
        weights = scheme["weights"]
        if weights["strategy"] == "tensor_group" or not weights["symmetric"]:
            yield Objection("misreads NVFP4 and asymmetric experts", _FOR_EXPERTS)
        elif scheme["format"] == "mxfp8-quantized" or weights["strategy"] == "block":
            yield Objection("cannot load experts in FP8 with groups or blocks", _FOR_EXPERTS)
        elif scheme["format"] == "int-quantized":
            yield Objection("cannot load int8 experts with int8 activations", _FOR_EXPERTS)
    is_packed = any(scheme["format"] != "float-quantized" for scheme in used.values())
    if _is_mixed(used) or (is_packed and len(used) < len(experts)):
        yield Objection("has one format for a model's experts", "quantize all the experts alike")


def _about_packed_modules(layers: Layers) -> Iterator[Objection]:
    kinds, dense = set(layers.base.settings("model_type")), _dense(layers)
    is_packed = any("pack" in scheme["format"] for scheme in dense.values())
    if is_packed and (needs_floats := kinds & NEED_FLOAT_WEIGHTS):
        yield Objection(
            f"cannot load {min(needs_floats)} with packed weights in several formats or beside "
            "quantized activations",
            "use fp8, int8 on both sides, or one format alone",
        )
    left = [n for n in layers.linear if n not in layers.schemes and not hf_modules.head_of(n)]
    if (left or _is_mixed(dense)) and (renamed := kinds & RENAMED):
        yield Objection(
            f"renames the layers of {min(renamed)}, and then misses the config's names for them",
            "give all the Linear layers one format, or leave activations in floats and use one "
            "format for some",
        )
