"""The modules that transformers and vLLM build, and the config that names them for quantizing.

No model code is run, so a module's kind is judged by its tensor's name.
"""

import collections
import itertools
import json
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from jaxq._trees.conventions import joined_family

# The config must list these as ignored even if the checkpoint lacks them: a tied head has no
# tensor, a task's head may be added on loading, and an engine may give a router its other name.
_OUTPUT_HEADS = (
    *("lm_head", "proj_out", "decoder", "embed_out", "output_projection", "lm_head.out_proj"),
    *("vocab_projector", "generator_lm_head", "pred_layer.proj", "lm_loss"),
)
TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs", "pooler.dense")
_ROUTERS = ("gate", "router")
# Routers, tables and other modules that have a matrix, but are not built as a quantized Linear.
_NOT_LINEAR = re.compile(
    rf"(^|\.)(({'|'.join(_ROUTERS)}|router_mlp|shared_expert_gate|embed_tokens|embed_positions"
    r"|relative_attention_bias_layer)\.|transformer\.w\.weight|(vte|unembed)\.weight)"
)
_EXPERT = re.compile(r"(^|\.)experts\.\d+\.")
# Levels that transformers adds to a name, or drops from it.
_WRAPPERS = ("model", "text_model", "vision_model")

# By the name of a weight, its entry of `config_groups`.
Schemes = Mapping[str, dict[str, Any]]


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_never_linear(name: str) -> bool:
    return bool(_NOT_LINEAR.search(name))


def head_of(name: str) -> str | None:
    return next((head for head in _OUTPUT_HEADS if f".{name}".endswith(f".{head}.weight")), None)


def is_expert(name: str) -> bool:
    return bool(_EXPERT.search(name))


def vllm_layer(name: str) -> Hashable:
    """Equal for the weights that vLLM runs as one layer."""
    expert = _EXPERT.search(name)
    return (name[: expert.start()], "experts") if expert else joined_family(name)


def format_family(name: str) -> Hashable:
    """Equal for weights that need one format. transformers has one for all experts."""
    return "experts" if is_expert(name) else joined_family(name)


def config_of(schemes: Schemes, floats: Collection[str]) -> dict[str, Any]:
    """The `quantization_config`. `floats` are the names of the matrices that are not quantized."""
    modules = [*map(module_of, schemes)]
    members = collections.defaultdict(list)
    # transformers takes the first group that mentions experts to be theirs.
    for name in sorted(schemes, key=lambda name: not is_expert(name)):
        members[json.dumps(schemes[name])].append(name)
    groups = [
        json.loads(scheme) | {"targets": _targets(names, schemes)}
        for scheme, names in members.items()
    ]
    heads = [
        head
        for head in (*_OUTPUT_HEADS, *TASK_HEADS, *_ROUTERS)
        if not any(f".{module}".endswith(f".{head}") for module in modules)
    ]
    # vLLM asks about single experts, even where the checkpoint has them in a stack.
    absent = ["experts"] * (not any("experts" in module.split(".") for module in modules))
    ignored = patterns([*map(module_of, floats), *absent], modules)
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ["lm_head"] * ("lm_head" in heads) + [_ending_in(*heads), *ignored],
        "kv_cache_scheme": None,
        "version": "0.21.0",  # the release whose layouts these are
    }


def _targets(names: list[str], schemes: Collection[str]) -> list[str]:
    """Targets `Linear` if no other dense layer differs: vLLM prefers it to a fused layer's name."""
    others = sorted({*schemes} - {*names})
    has_experts = any(map(is_expert, names))
    has_head = "lm_head" in map(head_of, names)
    if all(is_expert(name) or head_of(name) for name in others) and not (others and has_experts):
        return ["Linear"] + [_ending_in("lm_head")] * has_head
    dense = (module_of(name) for name in names if not is_expert(name))
    by_name = patterns(dense, [*map(module_of, others)])
    return [r"re:(.*\.)?experts\..*"] * has_experts + by_name


def patterns(modules: Iterable[str], others: Collection[str], exact: bool = False) -> list[str]:
    """Regexes that match each of `modules`, none of `others`, and if `exact` no container.

    Engines put modules under other parents than the checkpoint has, so a pattern leaves out as much
    of a name as it can, and relies on a wrapper only if nothing else tells two modules apart.
    """
    loose, strict = _Suffixes(others, _WRAPPERS), _Suffixes(others, ())
    return sorted({loose.pattern(x, exact) or strict.pattern(x, exact) or x for x in modules})


class _Suffixes:
    """Finds the shortest suffix regex that matches a module and none of the `others`.

    Unless it is to be exact, it matches the module's outermost parent that holds none of them.
    """

    def __init__(self, others: Iterable[str], optional: Collection[str]) -> None:
        self.optional = optional
        names = [tuple(p for p in name.split(".") if p not in optional) for name in others]
        self.taken = {
            parts[i:j]
            for parts in names
            for i, j in itertools.combinations(range(len(parts) + 1), 2)
        }
        self.subtrees = {parts[:n] for parts in names for n in range(len(parts) + 1)}

    def pattern(self, module: str, exact: bool) -> str | None:
        whole = module.split(".")
        places = [i for i, part in enumerate(whole) if part not in self.optional]
        parts = tuple(whole[i] for i in places)
        for n in [len(parts)] if exact else range(1, len(parts) + 1):
            # An exact regex includes a parent, as a container elsewhere may have the layer's name.
            for i in () if parts[:n] in self.subtrees else reversed(range(n - exact)):
                if parts[i:n] not in self.taken and (not parts[i].isdigit() or i == 0):
                    *parents, last = map(re.escape, whole[places[i] : places[n - 1] + 1])
                    path = "".join(
                        rf"({p}\.)?" if p in self.optional else rf"{p}\." for p in parents
                    )
                    return rf"re:(.*\.)?{path}{last}" + ("$" if exact else r"(\..*)?$")
        return None


def _ending_in(*ends: str) -> str:
    return rf"re:(.*\.)?({'|'.join(map(re.escape, ends))})$"
