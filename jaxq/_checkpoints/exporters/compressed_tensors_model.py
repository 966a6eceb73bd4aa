"""A model for transformers and vLLM: which layers are quantized, and their activations.

`schemes.compressed_tensors` packs each weight, and `engines` refuses what either would misread.
"""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxq._calibration.statistics import Calibration, check_calibration, check_transform, ranges_for
from jaxq._checkpoints.exporters import engines, hf_base, hf_modules
from jaxq._checkpoints.exporters.exporter import (
    BUFFERS,
    SOURCE_SCALES,
    Exporter,
    FlatTree,
    Options,
    check_names,
    check_related,
    checked,
    dequantized,
    named_leaves,
    quoted,
    rows_of,
    sampled_rows,
    split_writable,
)
from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.schemes import compressed_tensors
from jaxq._checkpoints.schemes.common import Config, reciprocal
from jaxq._checkpoints.schemes.compressed_tensors import CHOICES, TRANSFORMS, Activations
from jaxq._checkpoints.tensor import Checkpoint, Output, Tensors, in_memory, read_all
from jaxq._formats.format import Format, element_of, is_mx
from jaxq._models.leaf_plan import LeafPlan, with_shared_scales
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import QArray, leaves_of, split
from jaxq._trees.conventions import Role, classify
from jaxq._trees.paths import Leaf
from jaxq._trees.rules import Rule, assign_rules, format_of

_CACHE_SCALES = re.compile(r"(?<!_proj)\.[qkv]_(scale|zero_point)$")


def _output(tree: FlatTree, base: Base, options: Options) -> Output:
    if options.engine not in (None, *engines.ENGINES):
        choices = ", ".join(engines.ENGINES)
        raise ValueError(f"unknown engine {options.engine!r}; choose from {choices}")
    asked = _asked_activations(options)
    tree, scales = _split_scales(tree, base)
    tree = _checked_against(base, tree, options.source)
    linear = _linear_layers(tree, base)
    weights = {name: x for name, x in tree.items() if isinstance(x, QArray) and name in linear}
    floats = _as_floats({name: x for name, x in tree.items() if name not in weights})
    if not weights:
        raise ValueError(f"compressed-tensors needs a --format, or QArrays: {CHOICES}")
    transforms: dict[str, list[Any]] = {}
    for name, q in weights.items():
        weights[name], own = split_writable(name, q, "compressed-tensors", TRANSFORMS)
        transforms |= {name: own} if own else {}

    source = options.source or base.model
    cache_scheme, tensors = _take_cache_scales(source, scales)
    if asked is None:
        inputs = _source_activations(source, weights, scales)
    else:
        inputs = {n: x for n in weights if (x := asked.get(n, asked.get(hf_base.stack_of(n))))}
    is_for_vllm = options.engine in (None, "vllm")
    if is_for_vllm:
        inputs |= engines.vllm_expert_activations(weights, inputs)
    schemes = {n: compressed_tensors.scheme_of(n, q, inputs.get(n)) for n, q in weights.items()}
    layers = engines.Layers(tree, linear, schemes, inputs, transforms, base)
    engines.check(layers, options.engine)
    if is_for_vllm:
        weights = engines.with_tensor_scales_checked(weights, layers)

    matrices = [name for name, x in floats.items() if _is_matrix(name, x)]
    config = hf_modules.config_of(schemes, matrices) | {"kv_cache_scheme": cache_scheme}
    if transforms:
        modules = {*map(hf_modules.module_of, [*weights, *matrices])}
        by_module = {hf_modules.module_of(name): own for name, own in transforms.items()}
        config["transform_config"], transform_tensors = compressed_tensors.transform_config(
            by_module, lambda own: hf_modules.patterns(own, modules - {*own}, exact=True)
        )
        tensors |= transform_tensors
    for name in tree:
        if name in floats:
            tensors[name] = floats[name]
            continue
        parts = compressed_tensors.parts_of(weights[name], schemes[name]["format"])
        tensors |= {name + suffix: part for suffix, part in parts.items()}
        static = (inputs[name].scales if name in inputs else None) or {}
        tensors |= {hf_modules.module_of(name) + suffix: x for suffix, x in static.items()}
    settings = engines.config_settings(config, layers)
    return hf_base.model_folder(base, tensors, settings, options.destination)


def _adapt_plans(plans: list[LeafPlan], base: Base) -> list[LeafPlan]:
    """Leaves in floats what engines cannot load quantized."""
    linear = _linear_layers({plan.leaf.path: plan.leaf.value for plan in plans}, base)
    effective_rules = {plan.rule for plan in plans if plan.quantizes and plan.leaf.path in linear}
    adapted, kept_in_floats = [], []
    for plan in plans:
        name, rule = plan.leaf.path, plan.rule
        is_bare = rule is not None and rule.pattern == "*"
        is_loadable = name in linear and not (is_bare and hf_modules.head_of(name))
        if rule is None or not plan.quantizes or is_loadable:
            adapted.append(plan)
            continue
        if not is_bare and rule not in effective_rules:
            raise ValueError(
                f"engines quantize only Linear layers, and no router, nor any head but an untied "
                f"lm_head, and {name!r} is not one of those; drop the rule {rule.pattern!r}"
            )
        adapted.append(dataclasses.replace(plan, rule=None))
        # A bare format promises only the Linear layers, but experts are most of a model.
        if not is_bare or hf_base.is_expert_stack(name, plan.leaf.value):
            kept_in_floats.append(name)
    if kept_in_floats:
        warnings.warn(
            f"engines load these only as floats, so they stay so: {quoted(kept_in_floats)}",
            stacklevel=2,
        )
    return with_shared_scales(adapted, None, read_all)


def _is_matrix(name: str, x: Any) -> bool:
    return name.endswith(".weight") and len(x.shape) == 2


def _linear_layers(tree: FlatTree, base: Base) -> set[str]:
    """The weights that engines can load quantized."""
    leaves = [Leaf((name,), x) for name, x in tree.items()]
    ties = base.settings("tie_word_embeddings")
    heads = (None, "lm_head") if ties and not any(ties) else (None,)
    linear = {
        leaf.path
        for leaf, kind in zip(leaves, classify(leaves), strict=True)
        if kind.role is Role.WEIGHT
        and kind.axes == (1,)
        and _is_matrix(leaf.path, leaf.value)
        and not hf_modules.is_never_linear(leaf.path)
        and hf_modules.head_of(leaf.path) in heads
    }
    if not linear:
        raise ValueError(
            "compressed-tensors quantizes only Linear layers, with [out, in] weights under Hugging "
            "Face's names, and this model has none; write it as safetensors, or as gguf"
        )
    return linear


def _checked_against(base: Base, tree: FlatTree, source: Checkpoint | None) -> FlatTree:
    """Names and shapes are checked now, and values as each tensor is read."""
    if (model := base.model) is None:
        warnings.warn(
            f"{base.name} has no safetensors weights, so the tree's names, shapes and values "
            "cannot be checked against it; engines fill a misnamed tensor with random numbers",
            stacklevel=2,
        )
        return tree
    theirs = _split_scales(model.tree, base)[0]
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
        is_task_head = hf_modules.module_of(name).endswith(hf_modules.TASK_HEADS)
        if not _is_matrix(name, x) or is_task_head or (source and source.name == model.name):
            return x

        def check(value: Any) -> None:
            ours, base_rows = (rows_of(each, sampled_rows(x.shape)) for each in (value, namesake))
            other = "name a base with those weights, or with only the config and the tokenizer"
            check_related(name, ours, base_rows, f"its namesake in {base.name}", other)

        return checked(x, check)

    return {name: compared(name, x) if name in theirs else x for name, x in tree.items()}


def _as_floats(tree: FlatTree) -> Tensors:
    """Engines have no quantized form of these modules, and floats hold the same values."""
    quantized = {name: x for name, x in tree.items() if isinstance(x, QArray)}
    for name, q in quantized.items():
        if hf_base.is_expert_stack(name, q):
            raise ValueError(
                f"transformers loads this model's experts only as a stack, such as {name!r}, which "
                "compressed-tensors cannot hold; leave them in floats, or write safetensors"
            )
    if quantized:
        warnings.warn(
            "engines load these only as floats, so they are written dequantized; leaving them out "
            f"of the rules would be more accurate: {quoted(quantized)}",
            stacklevel=2,
        )
    return tree | {name: dequantized(q, q.dtype) for name, q in quantized.items()}


def _asked_activations(options: Options) -> dict[str, Activations] | None:
    """By weight, from the same arguments as `with_qarrays` takes. None keeps the source's."""
    rules, calibration = options.activations, options.calibration
    check_calibration(calibration)
    if rules is None:
        if calibration is not None:
            raise ValueError("a calibration only sets activations' scales; pass activations too")
        return None
    weights = {n: x for n, x in named_leaves(options.tree).items() if isinstance(x.value, QArray)}
    leaves, found = list(weights.values()), {}
    assigned = assign_rules(rules, leaves, [Role.WEIGHT] * len(leaves))
    for name, leaf, rule in zip(weights, leaves, assigned, strict=True):
        if rule is None or (format := format_of(rule)) is None:
            continue
        scalings = (None,) if calibration is None else (None, "mse", "range")
        if (rule.axis, rule.rounding) != (None, "nearest_even") or rule.scaling not in scalings:
            raise ValueError(
                f"rule {rule.pattern!r}: an engine rounds activations in its own way; leave out "
                "axis, scaling and rounding"
            )
        scales = None if calibration is None else _static_scales(calibration, leaf, rule, format)
        found[name] = Activations(format, scales)
    return found


def _static_scales(calibration: Calibration, leaf: Leaf, rule: Rule, format: Format) -> Tensors:
    """As in `with_qarrays`, but for all of a weight's uses and experts, since engines keep one."""
    ranges = ranges_for(calibration, leaf.path, leaf.value.shape)
    if ranges is None or not ranges.seen.any():
        raise ValueError(
            f"{leaf.path!r} saw no data in the calibration, so its activations have no static "
            "scale; calibrate the tree that you export, under these names, on batches that reach it"
        )
    check_transform(leaf, ranges)
    ranges = ranges if rule.scaling == "range" else ranges.clipped(format)
    bounds = np.array([ranges.bounds[..., 0].min(), ranges.bounds[..., 1].max()], np.float32)
    if format.two_level:
        tensor_scale = np.asarray(quantize(bounds, format).tensor_scale).reshape(1)
        return {".input_global_scale": in_memory(reciprocal(tensor_scale))}
    ends = leaves_of(quantize(bounds, format, scaling="range"))
    parts = {".input_scale": ends.scale, ".input_zero_point": ends.zero_point}
    return {name: in_memory(np.asarray(x)) for name, x in parts.items() if x is not None}


def _split_scales(tree: FlatTree, base: Base) -> tuple[FlatTree, Tensors]:
    """The model's own tensors, and the static scales that came with a quantized source."""
    theirs = base.model.tree if base.model else {}
    own = {} if any(isinstance(x, QArray) for x in theirs.values()) else theirs
    scales = {name: x for name, x in tree.items() if SOURCE_SCALES.search(name) and name not in own}
    return {name: x for name, x in tree.items() if name not in scales}, scales


def _take_cache_scales(source: Checkpoint | None, scales: Tensors) -> tuple[Any, Tensors]:
    """The source's scheme for the KV cache, and its scales, which are removed from `scales`."""
    settings = source.quantization if source else {}
    names = list(filter(_CACHE_SCALES.search, scales))
    if settings.get("quant_method") != "compressed-tensors" or not names:
        return None, {}
    scheme = settings.get("kv_cache_scheme")
    return scheme, {name: scales.pop(name) for name in names if scheme}


def _source_activations(
    source: Checkpoint | None, weights: Mapping[str, QArray], scales: Tensors
) -> dict[str, Activations]:
    """How a quantized source rounds its activations, which a repack must not change."""
    inputs = {}
    for name, q in weights.items():
        found = _take_static_activations(name, q, scales)
        original = source.tree.get(name) if source else None
        if source and isinstance(original, QArray) and split(original)[0].format == q.format:
            found = found or _dynamic_activations(name, q, source.quantization)
        if found:
            inputs[name] = found
    if scales:
        raise ValueError(
            f"compressed-tensors cannot keep {quoted(scales)}, which the model rounds its "
            "activations or its cache with; to leave such scales out, pass --activations a format "
            "or none, or take them out of the tree"
        )
    return inputs


def dynamic_activations(source: Checkpoint) -> dict[str, Format]:
    """By weight, what a published model rounds its activations to."""
    if not source.published:
        return {}
    weights = {name: x for name, x in source.tree.items() if isinstance(x, QArray)}
    scales = {name: x for name, x in source.tree.items() if SOURCE_SCALES.search(name)}
    if scales:
        raise ValueError(
            f"{source.name} has static scales, such as {quoted(scales)}, which are not applied "
            "here; pass --activations a format for dynamic ones, or none"
        )
    return {name: x.format for name, x in _source_activations(source, weights, {}).items()}


def _take_static_activations(name: str, q: QArray, scales: Tensors) -> Activations | None:
    """Removes a weight's own scales from those of a quantized source, if it has any."""
    module, found = name.removesuffix(".weight"), {}
    for part in ("input_scale", "activation_scale", "qscale_act", "input_global_scale"):
        if (x := scales.get(f"{module}.{part}")) and x.size == 1:
            found[part] = scales.pop(f"{module}.{part}").reshape((1,))
    if not found:
        return None
    (part, scale), *_ = found.items()
    zero_point = scales.pop(f"{module}.input_zero_point", None)
    if q.format.two_level:
        divisor = scale if "global" in part else scale.map(reciprocal, (1,), np.float32)
        return Activations(q.format, {".input_global_scale": divisor})
    if not element_of(q.format).is_integer:
        return Activations(Format.parse("fp8"), {".input_scale": scale})
    if zero_point is None or not zero_point.read().any():
        return Activations(Format.parse("int8"), {".input_scale": scale})
    parts = {".input_scale": scale, ".input_zero_point": zero_point}
    return Activations(Format.parse("int8-asym"), parts)


def _dynamic_activations(name: str, q: QArray, settings: Config) -> Activations | None:
    """What the config of a quantized source asks for."""
    method, (along, _) = settings.get("quant_method"), q.format.block
    if method == "fp8" and settings.get("activation_scheme") == "dynamic":
        is_fp8 = element_of(q.format).bits == 8
        return Activations(Format("fp8", block=(along, int(along > 0)))) if is_fp8 else None
    if method != "compressed-tensors":
        return None
    asked = compressed_tensors.input_scheme(name.removesuffix(".weight"), settings)
    if asked.get("dynamic") is not True:
        return None
    element = f"{'fp' if asked.get('type') == 'float' else 'int'}{asked.get('num_bits', 8)}"
    group = 0 if asked.get("strategy") in ("token", "tensor") else asked.get("group_size") or 0
    format = Format(
        element,
        block=(group, int(asked.get("strategy") != "tensor")),
        asymmetric=asked.get("symmetric") is False,
        scale_dtype="e8m0" if group and is_mx(q.format) else "f32",
    )
    return Activations(format)


EXPORTER = Exporter(
    hf_base.open_base,
    _output,
    _adapt_plans,
    budget_formats=("int4-g64-bf16", "int4-g32-bf16", "int8-bf16"),
    unstack=hf_base.unstack,
    format_family=hf_modules.format_family,
    options=("base", "activations", "calibration", "engine"),
    folder=hf_base.FOLDER,
)
