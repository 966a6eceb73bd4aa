"""A model for transformers and vLLM: which layers are quantized, and what is written."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.exporters import engines, hf_base, hf_modules
from jaxq._checkpoints.exporters.checks import (
    BUFFERS,
    check_names,
    check_related,
    checked,
    rows_of,
    sampled_rows,
)
from jaxq._checkpoints.exporters.engines import Layers, Objection
from jaxq._checkpoints.exporters.exporter import (
    SOURCE_SCALES,
    Export,
    Inputs,
    Options,
    dynamic_inputs,
    static_inputs,
)
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.exporters.hf_modules import config_of
from jaxq._checkpoints.schemes import compressed_tensors as transforms
from jaxq._checkpoints.schemes import compressed_tensors as writer
from jaxq._checkpoints.tensor import Checkpoint, Tensor, Tensors, read_all
from jaxq._models.leaf_plan import LeafPlan
from jaxq._models.quantize_tree import with_shared_scales
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import QArray, layout_of, leaves_of, without
from jaxq._qarray.transforms import Rotation
from jaxq._trees.conventions import Role, classify
from jaxq._trees.paths import Leaf, listed

_ENGINES = {"transformers": engines.transformers_objections, "vllm": engines.vllm_objections}
_CACHE_SCALES = re.compile(r"(?<!_proj)\.[qkv]_(scale|zero_point)$")


def prepared(tree: Mapping[str, Any], base: Base) -> dict[str, Any]:
    return hf_base.unstacked(tree, base)


def adapted(plan: Conversion, base: Base) -> Conversion:
    """Rules take only the layers that engines can load quantized."""
    if plan.float_dtype is not None:
        raise ValueError(f"compressed-tensors takes {writer.CHOICES}, not {plan.float_dtype}")
    linear = _linear_layers({step.leaf.path: step.leaf.value for step in plan.steps}, base)
    wanted = [step for step in plan.steps if step.quantizes]
    useful = {step.rule for step in wanted if step.leaf.path in linear}
    if wanted and not linear:
        raise _no_linear_layers()

    def adapt(step: LeafPlan) -> LeafPlan:
        name, rule = step.leaf.path, step.rule
        if not step.quantizes or rule is None:
            return step
        if name in linear and not (rule.pattern == "*" and hf_modules.head_of(name)):
            return step
        if rule not in useful and rule.pattern != "*":
            raise ValueError(
                f"engines quantize only Linear layers, and no router, nor any head but an untied "
                f"lm_head, and {name!r} is not one of those; drop the rule {rule.pattern!r}"
            )
        return dataclasses.replace(step, rule=None)

    steps = list(map(adapt, plan.steps))
    # A bare format promises no more than the Linear layers, but experts are most of a model.
    left = [
        repr(old.leaf.path)
        for old, new in zip(plan.steps, steps, strict=True)
        if old.rule and new.rule is None
        if old.rule.pattern != "*" or hf_base.is_stack(old.leaf.path, old.leaf.value)
    ]
    if left:
        warnings.warn(
            f"engines load these only as floats, so they stay so: {listed(left)}", stacklevel=2
        )
    return dataclasses.replace(plan, steps=with_shared_scales(steps, None, read_all))


def exported(tree: Mapping[str, Any], base: Base, options: Options) -> Export:
    if options.engine not in (None, *_ENGINES):
        raise ValueError(f"unknown engine {options.engine!r}; choose from {', '.join(_ENGINES)}")
    inputs = dict(options.activations or {})
    for name, wanted in list(inputs.items()):
        pieces = hf_base.expert_names(name, tree[name], base)
        inputs |= {piece: wanted for expert in pieces for piece in expert}
    tree, scales = _without_scales(prepared(tree, base), base)
    tree = _compared(tree, base, options.source)
    linear = _linear_layers(tree, base)
    weights = {name: x for name, x in tree.items() if isinstance(x, QArray) and name in linear}
    floats = _as_floats({name: x for name, x in tree.items() if name not in weights})
    if not linear:
        raise _no_linear_layers()
    if not weights:
        raise ValueError(f"compressed-tensors needs a --format, or QArrays: {writer.CHOICES}")
    rotations = _rotations(weights)
    weights = {name: _unrotated(q) for name, q in weights.items()}
    source = options.source or base.model
    cache_scheme, tensors = _cache_of(source, scales)
    if options.activations is None:
        inputs = _inputs_of(source, weights, scales, base)
    if options.engine != "transformers":
        inputs |= engines.needed_inputs(weights, inputs)
    schemes = {name: writer.scheme_of(name, q, inputs.get(name)) for name, q in weights.items()}
    layers = Layers(tree, linear, schemes, inputs, rotations, base)
    for engine, objections in _ENGINES.items():
        if options.engine in (None, engine) and (objection := next(objections(layers), None)):
            raise _refusal(layers, engine, objection)
    if options.engine != "transformers":
        weights = engines.watching_tensor_scales(
            weights, functools.partial(_refusal, layers, "vllm")
        )

    matrices = [name for name, x in floats.items() if _is_matrix(name, x)]
    config = config_of(schemes, matrices) | {"kv_cache_scheme": cache_scheme}
    if rotations:
        modules = {*map(hf_modules.module_of, [*weights, *matrices])}
        sizes = {hf_modules.module_of(name): size for name, size in rotations.items()}
        config["transform_config"], matrices_of_rotations = transforms.written(
            sizes, lambda own: hf_modules.patterns(own, modules - {*own}, exact=True)
        )
        tensors |= matrices_of_rotations
    for name in tree:
        if name in floats:
            tensors[name] = floats[name]
            continue
        parts = writer.parts_of(weights[name], schemes[name]["format"])
        tensors |= {name + suffix: part for suffix, part in parts.items()}
        static = (inputs[name].scales if name in inputs else None) or {}
        tensors |= {hf_modules.module_of(name) + suffix: x for suffix, x in static.items()}
    settings = engines.loadable(config, layers)
    return hf_base.model_folder(base, tensors, settings, options.destination)


def _refusal(layers: Layers, engine: str, objection: Objection) -> Exception:
    (other,) = _ENGINES.keys() - {engine}
    is_right_there = next(_ENGINES[other](layers), None) is None
    return ValueError(
        f"{'vLLM' if engine == 'vllm' else engine} {objection.problem}; {objection.fix}"
        + f". For {other} alone, pass engine={other!r} or --engine {other}" * is_right_there
    )


def _unrotated(q: QArray) -> QArray:
    return without(q, Rotation.of(layout_of(q), leaves_of(q)))


def _rotations(weights: Mapping[str, QArray]) -> dict[str, int]:
    rotated = {name: q for name, q in weights.items() if q.format.rotation}
    for name, q in rotated.items():
        if hf_modules.is_expert(name) or layout_of(q).rotated_axis != 1 - q.ndim:
            raise ValueError(
                f"engines rotate only the inputs of Linear layers, without experts, and {name!r} "
                f"is {q.format} along axis {layout_of(q).rotated_axis}; "
                "give it a format with no -hN"
            )
    return {name: q.format.rotation for name, q in rotated.items()}


def _without_scales(tree: Mapping[str, Any], base: Base) -> tuple[dict[str, Any], Tensors]:
    """The model's tensors, and the scales that a quantized source has for its activations."""
    theirs = base.model.tree if base.model else {}
    own = {} if any(isinstance(x, QArray) for x in theirs.values()) else theirs
    scales = {name: x for name, x in tree.items() if SOURCE_SCALES.search(name) and name not in own}
    return {name: x for name, x in tree.items() if name not in scales}, scales


def _cache_of(source: Checkpoint | None, scales: Tensors) -> tuple[Any, Tensors]:
    """The source's scheme for the KV cache, and its scales, which are taken from `scales`."""
    settings = source.quantization if source else {}
    names = list(filter(_CACHE_SCALES.search, scales))
    if settings.get("quant_method") != "compressed-tensors" or not names:
        return None, {}
    scheme = settings.get("kv_cache_scheme")
    return scheme, {name: scales.pop(name) for name in names if scheme}


def _inputs_of(
    source: Checkpoint | None, weights: Mapping[str, QArray], scales: Tensors, base: Base
) -> dict[str, Inputs]:
    """What a quantized source does with its activations, which a repack must not change."""
    theirs, inputs = prepared(source.tree, base) if source else {}, dict[str, Inputs]()
    for name, q in weights.items():
        found, namesake = static_inputs(name, q, scales), theirs.get(name)
        if source and isinstance(namesake, QArray) and _unrotated(namesake).format == q.format:
            found = found or dynamic_inputs(name, q, source.quantization)
        inputs |= {name: found} if found else {}
    if scales:
        raise ValueError(
            f"compressed-tensors cannot keep {listed(list(map(repr, scales)))}, which the model "
            "rounds its activations or its cache with; to leave such scales out, pass "
            "--activations a format or none, or take them out of the tree"
        )
    return inputs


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
        if kind.role is Role.WEIGHT
        and kind.axes == (1,)
        and _is_matrix(leaf.path, leaf.value)
        and not hf_modules.is_plain(leaf.path)
        and hf_modules.head_of(leaf.path) in heads
    }


def _no_linear_layers() -> Exception:
    return ValueError(
        "compressed-tensors quantizes only Linear layers, with [out, in] weights under Hugging "
        "Face's names, and this model has none; write it as safetensors, or as gguf"
    )


def _compared(tree: Mapping[str, Any], base: Base, source: Checkpoint | None) -> dict[str, Any]:
    """Names and shapes are checked now, and values as each tensor is read."""
    if (model := base.model) is None:
        warnings.warn(
            f"{base.name} has no safetensors weights, so the tree's names, shapes and values "
            "cannot be checked against it; engines fill a misnamed tensor with random numbers",
            stacklevel=2,
        )
        return dict(tree)
    theirs = _without_scales(prepared(model.tree, base), base)[0]
    is_tied = any(base.settings("tie_word_embeddings"))

    def needed(names: Iterable[str]) -> list[str]:
        kept = (name for name in names if not BUFFERS.search(name))
        return sorted(name for name in kept if not (is_tied and name.endswith("lm_head.weight")))

    fix = "Give it the base's names and shapes, as with jaxq.rearrange"
    check_names(needed(tree.keys() - theirs), needed(theirs.keys() - tree), base.name, fix)

    def compared(name: str, x: Any) -> Any:
        if x.shape != (namesake := theirs[name]).shape:
            raise ValueError(
                f"the tree does not fit its base, {base.name}: {name!r} is {list(x.shape)} in the "
                f"tree and {list(namesake.shape)} in the base. {fix}"
            )
        is_new = hf_modules.module_of(name).endswith(hf_modules.TASK_HEADS)
        if not _is_matrix(name, x) or is_new or (source and source.name == model.name):
            return x

        def check(value: Any) -> None:
            ours, base_rows = (rows_of(each, sampled_rows(x.shape)) for each in (value, namesake))
            other = "name a base with those weights, or with only the config and the tokenizer"
            check_related(name, ours, base_rows, f"its namesake in {base.name}", other)

        return checked(x, check)

    return {name: compared(name, x) if name in theirs else x for name, x in tree.items()}


def _as_floats(tree: Mapping[str, Any]) -> Tensors:
    """Engines have no quantized form of these modules, and floats hold the same values."""
    quantized = {name: x for name, x in tree.items() if isinstance(x, QArray)}
    for name, q in quantized.items():
        if hf_base.is_stack(name, q):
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
