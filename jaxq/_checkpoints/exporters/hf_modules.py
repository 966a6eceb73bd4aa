"""What a tensor's name says about the module that transformers and vLLM build for it."""

import collections
import json
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from jaxq._trees.conventions import joined_family

# A tied head has no tensor of its own.
OUTPUT_HEADS = (
    *("lm_head", "proj_out", "decoder", "embed_out", "output_projection", "lm_head.out_proj"),
    *("vocab_projector", "generator_lm_head", "pred_layer.proj", "lm_loss"),
)
# A task's head may be added when the model is loaded.
TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs", "pooler.dense")
# An engine may give a router the other of these names.
ROUTERS = ("gate", "router")
# Routers, tables and other modules that have a matrix, but are not built as a quantized Linear.
_PLAIN = re.compile(
    r"(^|\.)((gate|router|router_mlp|shared_expert_gate|embed_tokens|embed_positions"
    r"|relative_attention_bias_layer)\.|transformer\.w\.weight|(vte|unembed)\.weight)"
)
_EXPERT = re.compile(r"(^|\.)experts\.\d+\.")
# Levels that transformers adds to a name, or drops from it.
_WRAPPERS = ("model", "text_model", "vision_model")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_plain(name: str) -> bool:
    return bool(_PLAIN.search(name))


def head_of(name: str) -> str | None:
    return next((head for head in OUTPUT_HEADS if f".{name}".endswith(f".{head}.weight")), None)


def is_expert(name: str) -> bool:
    return bool(_EXPERT.search(name))


def layer_family(name: str) -> Hashable:
    """Equal for the weights that vLLM runs as one layer."""
    expert = _EXPERT.search(name)
    return (name[: expert.start()], "experts") if expert else joined_family(name)


def format_family(name: str) -> Hashable:
    """Equal for weights that need one format. transformers has one for all experts."""
    return "experts" if is_expert(name) else joined_family(name)


def patterns(modules: Iterable[str], others: Collection[str], exact: bool = False) -> list[str]:
    """Patterns that match each of `modules`, none of `others`, and if `exact` no container.

    Engines put modules under other parents than the checkpoint has, so a pattern leaves out as much
    of a name as it can, and relies on a wrapper only if nothing else tells two modules apart.
    """
    loose, strict = _Ends(others, _WRAPPERS), _Ends(others, ())
    return sorted({loose.pattern(x, exact) or strict.pattern(x, exact) or x for x in modules})


class _Ends:
    """Finds the shortest end of the largest subtree that has none of the `others`."""

    def __init__(self, others: Iterable[str], optional: Collection[str]) -> None:
        self.optional = optional
        names = [tuple(p for p in name.split(".") if p not in optional) for name in others]
        self.taken = {parts[i:j] for parts in names for i, j in _spans(len(parts))}
        self.subtrees = {parts[:n] for parts in names for n in range(len(parts) + 1)}

    def pattern(self, module: str, exact: bool) -> str | None:
        whole = module.split(".")
        places = [i for i, part in enumerate(whole) if part not in self.optional]
        parts = tuple(whole[i] for i in places)
        for n in [len(parts)] if exact else range(1, len(parts) + 1):
            # An exact one names a parent, since a container may be named as a layer is elsewhere.
            for i in () if parts[:n] in self.subtrees else reversed(range(n - exact)):
                if parts[i:n] not in self.taken and (not parts[i].isdigit() or i == 0):
                    *parents, last = map(re.escape, whole[places[i] : places[n - 1] + 1])
                    path = "".join(
                        rf"({p}\.)?" if p in self.optional else rf"{p}\." for p in parents
                    )
                    return rf"re:(.*\.)?{path}{last}" + ("$" if exact else r"(\..*)?$")
        return None


def ending_in(*ends: str) -> str:
    return rf"re:(.*\.)?({'|'.join(map(re.escape, ends))})$"


def _spans(length: int) -> Iterator[tuple[int, int]]:
    return ((i, j) for i in range(length) for j in range(i + 1, length + 1))


Schemes = Mapping[str, dict[str, Any]]


def config_of(schemes: Schemes, floats: Collection[str]) -> dict[str, Any]:
    """Both are by the names of weights. `floats` are the matrices that are not quantized."""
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
        for head in (*OUTPUT_HEADS, *TASK_HEADS, *ROUTERS)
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
        "ignore": ["lm_head"] * ("lm_head" in heads) + [ending_in(*heads), *ignored],
        "kv_cache_scheme": None,
        "version": "0.21.0",  # the release whose layouts these are
    }


def _targets(names: list[str], schemes: Collection[str]) -> list[str]:
    """A class survives renaming. But in vLLM it outranks the names of layers that are joined."""
    others = sorted({*schemes} - {*names})
    has_experts = any(map(is_expert, names))
    has_head = "lm_head" in map(head_of, names)
    if all(is_expert(name) or head_of(name) for name in others) and not (others and has_experts):
        return ["Linear"] + [ending_in("lm_head")] * has_head
    dense = (module_of(name) for name in names if not is_expert(name))
    by_name = patterns(dense, [*map(module_of, others)])
    return [r"re:(.*\.)?experts\..*"] * has_experts + by_name
