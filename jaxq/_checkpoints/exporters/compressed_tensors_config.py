"""The `quantization_config` that tells an engine each module's scheme."""

import collections
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxq._checkpoints.exporters import hf_modules

Schemes = Mapping[str, dict[str, Any]]


def config_of(schemes: Schemes, floats: Collection[str]) -> dict[str, Any]:
    """Both are by the names of weights. `floats` are the matrices that are not quantized."""
    modules = [*map(hf_modules.module_of, schemes)]
    members = collections.defaultdict(list)
    # transformers takes the first group that mentions experts to be theirs.
    for name in sorted(schemes, key=lambda name: not hf_modules.is_expert(name)):
        members[json.dumps(schemes[name])].append(name)
    groups = [
        json.loads(scheme) | {"targets": _targets(names, schemes)}
        for scheme, names in members.items()
    ]
    heads = [
        head
        for head in (*hf_modules.OUTPUT_HEADS, *hf_modules.TASK_HEADS, *hf_modules.ROUTERS)
        if not any(f".{module}".endswith(f".{head}") for module in modules)
    ]
    # vLLM asks about single experts, even where the checkpoint has them in a stack.
    absent = ["experts"] * (not any("experts" in module.split(".") for module in modules))
    ignored = hf_modules.patterns([*map(hf_modules.module_of, floats), *absent], modules)
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ["lm_head"] * ("lm_head" in heads) + [hf_modules.ending_in(*heads), *ignored],
        "kv_cache_scheme": None,
        "version": "0.21.0",  # the release whose layouts these are
    }


def _targets(names: list[str], schemes: Collection[str]) -> list[str]:
    """A class survives renaming. But in vLLM it outranks the names of layers that are joined."""
    others = sorted({*schemes} - {*names})
    has_experts = any(map(hf_modules.is_expert, names))
    has_head = "lm_head" in map(hf_modules.head_of, names)
    if all(hf_modules.is_expert(name) or hf_modules.head_of(name) for name in others) and not (
        others and has_experts
    ):
        return ["Linear"] + [hf_modules.ending_in("lm_head")] * has_head
    dense = (hf_modules.module_of(name) for name in names if not hf_modules.is_expert(name))
    by_name = hf_modules.patterns(dense, [*map(hf_modules.module_of, others)])
    return [r"re:(.*\.)?experts\..*"] * has_experts + by_name
