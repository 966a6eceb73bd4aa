"""A model for transformers and vLLM: which layers are quantized, and what is written."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.exporters import hf_base, hf_experts, hf_modules, in_transformers, in_vllm
from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.exporters.compressed_tensors_config import config_of
from jaxq._checkpoints.exporters.exporter import Export
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.exporters.shared_scales import with_shared_scales
from jaxq._checkpoints.schemes import compressed_tensors_transforms as transforms
from jaxq._checkpoints.schemes import compressed_tensors_writer as writer
from jaxq._checkpoints.tensor import Tensor, Tensors, read_all
from jaxq._models.steps import Step
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import QArray, unrotated
from jaxq._trees.conventions import Role, classify
from jaxq._trees.paths import Leaf, listed

# What a quantized source has for activations and the KV cache, which the new config leaves out.
_OLD_SCALES = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$"
    r"|\.((q|k|v|kv|prob)_(scale|zero_point)|qscale_act)$"
)
_BUFFERS = re.compile(r"(position_ids|inv_freq|masked_bias|attn\.bias|attention\.bias)$")


def prepared(tree: Mapping[str, Any], base: Base) -> dict[str, Any]:
    """Without a source's stale scales, and with single experts."""
    if any(isinstance(x, QArray) for x in (base.tensors or tree).values()):
        stale = {name for name in tree if _OLD_SCALES.search(name)}
    else:
        stale = {name for name in tree.keys() - (base.tensors or {}) if _OLD_SCALES.search(name)}
    return hf_experts.unstacked({name: x for name, x in tree.items() if name not in stale}, base)


def adapted(plan: Conversion, base: Base) -> Conversion:
    """Rules take only the layers that engines can load quantized."""
    if plan.float_dtype is not None:
        raise ValueError(f"compressed-tensors takes {writer.CHOICES}, not {plan.float_dtype}")
    linear = _linear_layers({step.leaf.path: step.leaf.value for step in plan.steps}, base)
    wanted = [step for step in plan.steps if step.quantizes]
    useful = {step.rule for step in wanted if step.leaf.path in linear}
    if wanted and not linear:
        raise _no_linear_layers()

    def adapt(step: Step) -> Step:
        name, rule = step.leaf.path, step.rule
        if not step.quantizes or rule is None:
            return step
        if name in linear and not (rule.pattern == "*" and hf_modules.head_of(name)):
            return step
        if rule not in useful and rule.pattern != "*":
            raise ValueError(
                f"engines quantize only Linear layers, without routers and tied heads, and "
                f"{name!r} is not the weight of one; drop the rule {rule.pattern!r}"
            )
        return dataclasses.replace(step, rule=None)

    steps = list(map(adapt, plan.steps))
    # A bare format promises no more than the Linear layers, but experts are most of a model.
    left = [
        repr(old.leaf.path)
        for old, new in zip(plan.steps, steps, strict=True)
        if old.rule and new.rule is None
        if old.rule.pattern != "*" or hf_experts.is_stack(old.leaf.path, old.leaf.value)
    ]
    if left:
        warnings.warn(
            f"engines load these only as floats, so they stay so: {listed(left)}", stacklevel=2
        )
    return dataclasses.replace(plan, steps=with_shared_scales(steps))


def exported(tree: Mapping[str, Any], base: Base, activations: Mapping[str, Inputs]) -> Export:
    inputs = dict(activations)
    for name, wanted in activations.items():
        pieces = hf_experts.expert_names(name, tree[name], base)
        inputs |= {piece: wanted for expert in pieces for piece in expert}
    tree = prepared(tree, base)
    _check_fits(tree, base)
    linear = _linear_layers(tree, base)
    weights = {name: x for name, x in tree.items() if isinstance(x, QArray) and name in linear}
    others = {name: x for name, x in tree.items() if name not in weights}
    floats = _as_floats(others)
    if not linear:
        raise _no_linear_layers()
    if not weights:
        raise ValueError(f"compressed-tensors needs a --format, or QArrays: {writer.CHOICES}")
    rotations = in_vllm.rotations(weights)
    weights = {name: unrotated(q) for name, q in weights.items()}
    inputs |= in_vllm.needed_inputs(weights, inputs)
    schemes = {name: writer.scheme_of(name, q, inputs.get(name)) for name, q in weights.items()}
    in_vllm.check_families(tree, linear, schemes, inputs)
    matrices = [name for name, x in floats.items() if _is_matrix(name, x)]
    config = in_transformers.loadable(config_of(schemes, matrices), linear, schemes, base)
    weights = in_vllm.watching_tensor_scales(weights)

    tensors: Tensors = {}
    if rotations:
        in_transformers.warn_of_rotations()
        modules = [*map(hf_modules.module_of, [*weights, *matrices])]
        config["transform_config"], tensors = transforms.written(rotations, modules)
    for name in tree:
        if name in floats:
            tensors[name] = floats[name]
            continue
        parts = writer.parts_of(weights[name], schemes[name]["format"])
        tensors |= {name + suffix: part for suffix, part in parts.items()}
        scales = writer.input_parts(inputs[name]) if name in inputs else {}
        tensors |= {hf_modules.module_of(name) + suffix: x for suffix, x in scales.items()}
    return hf_base.model_folder(base, tensors, config)


def _is_matrix(name: str, x: Any) -> bool:
    return name.endswith(".weight") and len(x.shape) == 2


def _linear_layers(tree: Mapping[str, Any], base: Base) -> set[str]:
    """The weights that engines can load quantized."""
    leaves = [Leaf((name,), x) for name, x in tree.items()]
    ties = base.settings("tie_word_embeddings")
    heads = (None, "lm_head") if ties and not any(ties) else (None,)
    return {
        leaf.path
        for leaf, kind in zip(leaves, classify(leaves), strict=True)
        if (kind.role, kind.axes) == (Role.WEIGHT, (1,))
        and _is_matrix(leaf.path, leaf.value)
        and not hf_modules.is_plain(leaf.path)
        and hf_modules.head_of(leaf.path) in heads
    }


def _no_linear_layers() -> Exception:
    return ValueError(
        "compressed-tensors quantizes only Linear layers, with [out, in] weights under Hugging "
        "Face's names, and this model has none; write it as safetensors, or as gguf"
    )


def _check_fits(tree: Mapping[str, Any], base: Base) -> None:
    """transformers would load a misnamed tensor's module with random weights."""
    if base.tensors is None:
        return
    own = prepared(base.tensors, base)
    for name in sorted(tree.keys() | own.keys()):
        ours, theirs = (list(x[name].shape) if name in x else "absent" for x in (tree, own))
        is_optional = name.endswith("lm_head.weight") and any(base.settings("tie_word_embeddings"))
        if ours != theirs and not (
            "absent" in (ours, theirs) and (is_optional or _BUFFERS.search(name))
        ):
            raise ValueError(
                f"the tree does not fit its base: {name!r} is {ours} in the tree and {theirs} in "
                "the base; give it the base's names and shapes, as with jaxq.rearrange"
            )


def _as_floats(tree: Mapping[str, Any]) -> Tensors:
    """Engines have no quantized form of these modules, and floats hold the same values."""
    quantized = {name: x for name, x in tree.items() if isinstance(x, QArray)}
    for name, q in quantized.items():
        if hf_experts.is_stack(name, q):
            raise ValueError(
                f"transformers loads this model's experts only as a stack, such as {name!r}, which "
                "compressed-tensors cannot hold; leave them in floats, or write safetensors"
            )
    if quantized:
        warnings.warn(
            "engines load these only as floats, so they are written dequantized; leaving them out "
            f"of the rules would be more accurate: {listed(list(map(repr, quantized)))}",
            stacklevel=2,
        )

    def dequantized(q: QArray) -> Tensor:
        return Tensor(q.shape, q.dtype, lambda: np.asarray(dequantize(read_all(q))))

    return {name: dequantized(x) if name in quantized else x for name, x in tree.items()}
