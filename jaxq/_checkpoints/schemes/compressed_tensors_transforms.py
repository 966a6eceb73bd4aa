"""compressed-tensors' `transform_config`, for the Hadamard that engines apply to a layer's input.

Transforms of the weights alone were folded in before saving, and leave an ordinary model.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.schemes.common import Config, setting
from jaxq._checkpoints.tensor import Tensors, in_memory
from jaxq._numerics.hadamard import signs
from jaxq._qarray.qarray import QArray, with_rotation

_FOLDED = ["weight_input", "weight_output"]


def module_class(module: str) -> str:
    is_embedding = re.search(r"embed(?!.*proj)|^wte$", module.rpartition(".")[2])
    return "Embedding" if is_embedding else "Linear"


def matches_pattern(module: str, target: str) -> bool:
    try:
        return target.startswith("re:") and bool(re.match(target.removeprefix("re:"), module))
    except re.error as error:
        raise ValueError(f"the target {target!r:.80} is not a valid pattern: {error}") from None


def with_rotations(
    weights: Mapping[str, QArray], others: Tensors, config: Any
) -> dict[str, QArray]:
    """Takes the transforms' own matrices out of `others`."""
    online, result = _online(config), dict(weights)
    for group, _, _ in online:
        for name in [name for name in others if name.endswith(f".{group}_input.weight")]:
            matrix = others.pop(name).read().astype(np.float32)
            if matrix.ndim != 2 or not np.array_equal(matrix, signs(max(len(matrix), 2))):
                raise ValueError(f"the tensor {name!r} is not Sylvester's Hadamard matrix")
    every: dict[str, Any] = {**others, **weights}
    for name, x in every.items():
        module = name.removesuffix(".weight")
        for _, scheme, use in online if module != name and x.ndim == 2 else ():
            if not _matches(module, use.get("targets")) or _matches(module, use.get("ignore")):
                continue
            if name not in weights or result[name].format.rotation:
                raise ValueError(f"{name!r} is rotated twice, or stored rotated and in floats")
            size = scheme.get("head_dim") or x.shape[1]
            result[name] = with_rotation(weights[name], size, 1)
            if x.shape[1] % size:
                raise ValueError(f"the head_dim {size} does not divide the inputs of {name!r}")
    return result


def _online(config: Any) -> list[tuple[str, Config, Config]]:
    """(group, its scheme, where it applies) for each transform that runs with the model."""
    found = []
    try:
        for group, scheme in config["config_groups"].items():
            for use in scheme["apply"]:
                if setting(use, "location", ["input", *_FOLDED]) == "input":
                    setting(scheme, "type", ["hadamard"])
                    setting(scheme, "randomize", [False], False)
                    setting(scheme, "requires_grad", [False], False)
                    found.append((group, scheme, use))
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            "transform_config needs config_groups, each with a list to apply"
        ) from None
    except ValueError as error:
        raise ValueError(f"in transform_config, {error}") from None
    return found


def _matches(module: str, targets: Any) -> bool:
    return any(
        matches_pattern(module, target) or target in (module, module_class(module))
        for target in map(str, [targets] if isinstance(targets, str) else targets or ())
    )


def written(
    sizes: Mapping[str, int], targets_of: Callable[[list[str]], list[str]]
) -> tuple[Config, Tensors]:
    """The config, and the one matrix that each group shares, for these modules' rotations."""
    groups, tensors = {}, {}
    for size in sorted(set(sizes.values())):
        own = [module for module in sizes if sizes[module] == size]
        targets = targets_of(own)
        groups[f"h{size}"] = {
            "type": "hadamard",
            "head_dim": size,
            "apply": [
                {"targets": targets, "location": "input"},
                {"targets": targets, "location": "weight_input", "inverse": True},
            ],
        }
        tensors[f"{own[0]}.h{size}_input.weight"] = in_memory(signs(size))
    return {"config_groups": groups}, tensors
