"""How transformers 5.27 loads compressed-tensors: what it needs, and what it gets wrong."""

import json
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from jaxq._checkpoints.exporters import hf_experts, hf_modules
from jaxq._checkpoints.exporters.compressed_tensors_config import Schemes
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.exporters.hf_model_types import NEED_FLOAT_WEIGHTS, RENAMED

# transformers decodes a model's stacked experts by the first group that mentions experts, and only
# its FP8 decoder lets floats through. This group selects that decoder, and matches no module.
_FOR_FLOAT_EXPERTS = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
    "input_activations": None,
    "targets": ["re:experts_stay_in_floats$"],
}


def loadable(
    config: dict[str, Any], linear: Collection[str], schemes: Schemes, base: Base
) -> dict[str, Any]:
    """`config`, with what transformers needs to load it. Other engines pass over the additions."""
    experts = {n for n in linear if hf_modules.is_expert(n) and hf_experts.are_restacked(base)}
    dense = {name: scheme for name, scheme in schemes.items() if name not in experts}
    if experts and experts.isdisjoint(schemes):
        groups = {"experts_in_floats": _FOR_FLOAT_EXPERTS} | config["config_groups"]
        config = config | {"config_groups": groups}
    cautions = [*_about_experts(experts, schemes)]
    # Decoding as it loads, rather than at the first call, works for every model. But it knows only
    # one format besides the experts', and leaves activations alone.
    is_mixed = len({*map(json.dumps, dense.values())}) > 1
    if not is_mixed and not any(scheme["input_activations"] for scheme in schemes.values()):
        config = config | {"dequantize": True}
    else:
        left = [name for name in linear if name not in schemes and not hf_modules.head_of(name)]
        cautions += _about_packed_modules(dense, base, by_name=is_mixed or bool(left))
    for text in cautions:
        warnings.warn(text, stacklevel=2)
    return config


def warn_of_rotations() -> None:
    warnings.warn(
        "transformers ignores rotations, and gives wrong results with no error; run this model in "
        "vLLM, or use a format with no -hN",
        stacklevel=2,
    )


def _about_experts(experts: Collection[str], schemes: Schemes) -> Iterator[str]:
    used = {json.dumps(schemes[name]): schemes[name] for name in experts if name in schemes}
    for scheme in used.values():
        weights = scheme["weights"]
        if weights["strategy"] == "tensor_group" or not weights["symmetric"]:
            yield (
                "transformers misreads NVFP4 and asymmetric experts, with no error; run this model "
                "in vLLM, or give the experts int4-g32, mxfp4 or fp8"
            )
        elif scheme["format"] == "mxfp8-quantized" or weights["strategy"] == "block":
            yield (
                "transformers cannot load experts in FP8 with groups or blocks; run this model in "
                "vLLM, or give the experts fp8"
            )
    is_packed = any(scheme["format"] != "float-quantized" for scheme in used.values())
    if len(used) > 1 or (is_packed and not all(name in schemes for name in experts)):
        yield (
            "transformers has one format for a model's experts; run this model in vLLM, or "
            "quantize all the experts alike"
        )


def _about_packed_modules(dense: Schemes, base: Base, by_name: bool) -> Iterator[str]:
    kinds = set(base.settings("model_type"))
    formats = {scheme["format"] for scheme in dense.values()}
    needs_floats = any("pack" in format for format in formats) and kinds & NEED_FLOAT_WEIGHTS
    if needs_floats:
        yield (
            f"transformers loads {min(needs_floats)} with several formats or with quantized "
            "activations only in fp8, or in int8 on both sides; use those, or one format alone"
        )
    if by_name and (renamed := kinds & RENAMED):
        yield (
            f"transformers renames the layers of {min(renamed)} as it loads, and then misses the "
            "config's names for them; give all the Linear layers one format, or leave activations "
            "in floats and use one format for some"
        )
    dtypes = base.settings("dtype") + base.settings("torch_dtype")
    if any(format[:2] in ("mx", "nv") for format in formats) and {*dtypes} != {"bfloat16"}:
        yield "transformers decodes MX and NVFP4 to bfloat16, so load this with dtype='bfloat16'"
