"""Prints the model types in `exporters/engines.py`, from transformers. It takes minutes."""

import sys
import textwrap

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES


def linear_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


def is_renamed(model):
    """Whether a Linear layer has another name in a checkpoint, leaving parents aside."""
    weights = {f"{name}.weight": m.weight for name, m in linear_layers(model).items()}

    def ends(names):
        return {tuple(name.split(".")[-3:]) for name in names}

    saved = revert_weight_conversion(model, model.state_dict())
    return bool(ends(weights) - ends(saved))


def splits_weights(model):
    """Whether it makes several layers of one weight as it loads."""
    return any(
        len(step.target_patterns) > 1 and step.source_patterns[0].rstrip("$").endswith("weight")
        for step in get_model_conversion_mapping(model)
    )


def needs_float_weights(model):
    """Whether its initializer reads the `weight` that a packed layer lacks."""
    for module in model.modules():
        module._is_hf_initialized = False
    for name, module in linear_layers(model).items():
        if not name.endswith((".gate", ".router")):  # routers stay in floats
            del module.weight
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False


if __name__ == "__main__":
    found = {is_renamed: [], splits_weights: [], needs_float_weights: []}
    for kind in MODEL_MAPPING_NAMES:
        try:
            with torch.device("meta"):
                model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
            for check, kinds in found.items():
                kinds += [kind] * check(model)
        except Exception as error:  # some have no default config, or need another package
            print(f"skipped {kind}: {type(error).__name__}", file=sys.stderr)
    for check, kinds in found.items():
        lines = textwrap.wrap(" ".join(sorted(kinds)), 96, break_on_hyphens=False)
        print(check.__name__, *lines, sep="\n")
