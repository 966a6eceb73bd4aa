"""The layouts of the compressed-tensors library: reading them, then writing them.

Integers are written as `pack-quantized`, except with 8 bits on both sides, since only then does
vLLM take `int-quantized`.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, reciprocal, setting, take
from jaxq._checkpoints.tensor import Tensor, Tensors, in_memory
from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._numerics.hadamard import signs
from jaxq._qarray.qarray import QArray, layout_of, leaves_of, with_transforms
from jaxq._qarray.transforms import Rotation

# For each `format`, the kinds of number that it stores and the dtypes of their scales.
_FORMATS = {
    "int-quantized": (["int"], FLOATS),
    "float-quantized": (["float"], FLOATS),
    "naive-quantized": (["int", "float"], FLOATS),
    "pack-quantized": (["int"], FLOATS),
    "nvfp4-pack-quantized": (["float"], (E4M3,)),
    "mxfp4-pack-quantized": (["float"], ("uint8", E8M0)),
    "mxfp8-quantized": (["float"], ("uint8", E8M0)),
}
# For each preset: its `format`, its `strategy` and its `scale_dtype`.
_MICROSCALED = {
    "mxfp4": ("mxfp4-pack-quantized", "group", "torch.uint8"),
    "mxfp8": ("mxfp8-quantized", "group", "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
CHOICES = "int2 to int8 by channel or -gN, fp8, fp8-tensor, fp8-gNxM, mxfp8, mxfp4 or nvfp4"
# What `transform_config` can write.
TRANSFORMS = (Rotation,)
# A transform at these locations was folded into the weights, and leaves an ordinary model.
_FOLDED = ["weight_input", "weight_output"]


class Activations(NamedTuple):
    """How a layer's input is quantized. Static `scales` are keyed by their names' suffixes."""

    format: Format
    scales: Tensors | None = None


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    sparsity = _object(config, "sparsity_config").get("format")
    if sparsity not in (None, "dense"):
        raise ValueError(f"the sparsity_config format {sparsity!r:.80} is not supported")
    for group in (groups := _groups(config)):
        _format(group, config)
    found = {}
    for module in common.prefixes(tensors, ".weight_scale", ".weight_packed"):
        group = _group_of(module, groups)
        name = f"{module}.weight"
        found[name] = _take(tensors, name, _format(group, config), group["weights"], config)
    rotations = config.get("transform_config")
    return _with_rotations(found, tensors, rotations) if rotations else found


def input_scheme(module: str, config: Config) -> Config:
    """Empty if the module's activations stay in floats."""
    return _object(_group_of(module, _groups(config)), "input_activations")


def _groups(config: Config) -> list[Config]:
    listed = _object(config, "config_groups")
    return [group for name in listed if _object(group := _object(listed, name), "weights")]


def _object(config: Config, key: str) -> Config:
    if not isinstance(value := config.get(key) or {}, dict):
        raise ValueError(f"{key!r:.80} must be an object, not {value!r:.80}")
    return value


def _format(group: Config, config: Config) -> str:
    if config.get("format") != "mixed-precision":
        setting(config, "format", _FORMATS, group.get("format"))
    return setting(group, "format", _FORMATS, config.get("format"))


def _group_of(module: str, groups: list[Config]) -> Config:
    """As in the library, a module's name comes before a pattern, and that before its class."""
    if len(groups) == 1:
        return groups[0]
    targets = {str(target): group for group in groups for target in group.get("targets") or ()}
    if module in targets:
        return targets[module]
    for target in sorted(targets):
        if _matches_pattern(module, target):
            return targets[target]
    if (kind := _module_class(module)) not in targets:
        raise ValueError(f"no entry of config_groups has {module!r} among its targets")
    return targets[kind]


def _module_class(module: str) -> str:
    is_embedding = re.search(r"embed(?!.*proj)|^wte$", module.rpartition(".")[2])
    return "Embedding" if is_embedding else "Linear"


def _matches_pattern(module: str, target: str) -> bool:
    try:
        return target.startswith("re:") and bool(re.match(target.removeprefix("re:"), module))
    except re.error as error:
        raise ValueError(f"the target {target!r:.80} is not a valid pattern: {error}") from None


def _take(tensors: Tensors, name: str, format: str, scheme: Config, config: Config) -> QArray:
    kinds, scale_dtypes = _FORMATS[format]
    block = _block(scheme)
    if setting(scheme, "type", kinds, "int") == "int":
        q = _take_integers(tensors, name, format, scheme, config)
    else:
        width = setting(scheme, "num_bits", [4 if "fp4" in format else 8], 8)
        setting(scheme, "symmetric", [True], True)
        stored = (f"{name}_packed", ["uint8"]) if width == 4 else (name, [E4M3])
        data = common.take_matrix(tensors, *stored)
        shape = (data.shape[0], data.shape[1] * 8 // width)
        scale = common.take_scale(tensors, f"{name}_scale", scale_dtypes, shape, block)
        multiplier = None
        if format.startswith("nvfp4"):
            divisor = take(tensors, f"{name}_global_scale", ["float32"], (1,), ())
            multiplier = divisor.map(reciprocal, divisor.shape, np.float32).reshape((1, 1))
        q = common.weight(f"fp{width}", block, shape, data, scale, tensor_scale=multiplier)
    # Older releases store zeros here for symmetric weights, and -1 for groups that are in order.
    unused = tensors.pop(f"{name}_zero_point", None)
    if unused and unused.read().astype(np.float32).any():
        raise ValueError(f"the tensor '{name}_zero_point' is not zero, but `symmetric` is true")
    has_act_order = scheme.get("actorder") in (True, "group", "dynamic")
    if f"{name}_g_idx" not in tensors and not has_act_order:
        return q
    index = take(tensors, f"{name}_g_idx", ["int32", "int64"], q.shape[1:]).read()
    return q if (index == -1).all() else common.in_act_order(q, index, f"{name}_g_idx")


def _block(scheme: Config) -> tuple[int, int]:
    group = scheme.get("group_size")
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    match setting(scheme, "strategy", strategies, implied):
        case "tensor":
            return 0, 0
        case "channel":
            return 0, 1
        case "block":
            size = scheme.get("block_structure")
            is_text = isinstance(size, str) and re.fullmatch(r"\d{1,8}x\d{1,8}", size)
            return common.block_size([*map(int, str(size).split("x"))] if is_text else size)
    return common.group_size(group), 1


def _take_integers(
    tensors: Tensors, name: str, format: str, scheme: Config, config: Config
) -> QArray:
    width, block = setting(scheme, "num_bits", range(1, 9), 8), _block(scheme)
    if format == "pack-quantized":
        shape = tuple(take(tensors, f"{name}_shape", ["int64", "int32"], (2,)).read().tolist())
        if min(shape) < 1:
            raise ValueError(f"the tensor '{name}_shape' holds {list(shape)}, which is no shape")
        _refuse_padded_words(tensors.get(f"{name}_packed"), shape, width, config.get("version"))
        stored = (shape[0], common.word_count(shape[1], width))
        data = take(tensors, f"{name}_packed", ["int32"], stored).map(
            lambda x: common.flip_signs(common.from_words(x, width, shape[1]), width, shape[1]),
            common.packed_shape(shape, width),
            np.uint8,
        )
    else:
        data = common.take_matrix(tensors, name, ["int8"])
        shape = data.shape
        if width < 8:
            packed = common.packed_shape(shape, width)
            data = data.map(lambda x: _packed_int8(x, width, name), packed, np.uint8)
    scale = common.take_scale(tensors, f"{name}_scale", FLOATS, shape, block)
    zero_point = None
    if not setting(scheme, "symmetric", [True, False], True):
        zero_point = _take_zero_point(tensors, f"{name}_zero_point", width, shape, block, scale)
    return common.weight(f"int{width}", block, shape, data, scale, zero_point=zero_point)


def _refuse_padded_words(words: Tensor | None, shape: Shape, width: int, version: Any) -> None:
    """Older releases let no code span two words. In short rows, only the version shows that."""
    padded = -(-shape[1] // (32 // width))
    if 32 % width == 0 or padded == 1 or words is None or words.shape != (shape[0], padded):
        return
    release = [int(n) for n in re.findall(r"\d{1,9}", str(version))[:2]]
    if padded != common.word_count(shape[1], width) or [0] <= release < [0, 21]:
        raise ValueError(
            f"{width}-bit codes padded to whole words, as older releases wrote them, are not "
            "supported; compress the model again with a current compressed-tensors"
        )


def _packed_int8(values: np.ndarray, width: int, name: str) -> np.ndarray:
    if values.min() < -(1 << width - 1) or values.max() >= 1 << width - 1:
        raise ValueError(f"the tensor {name!r} has values that do not fit in {width} bits")
    return common.pack(values.view(np.uint8) & (1 << width) - 1, width)


def _take_zero_point(
    tensors: Tensors, name: str, width: int, shape: Shape, block: tuple[int, int], scale: Tensor
) -> Tensor:
    if name not in tensors or tensors[name].dtype != np.int32:
        return common.take_scale(tensors, name, ["int8"], shape, block)
    rows, columns = scale.shape

    def unpack(words: np.ndarray) -> np.ndarray:
        codes = common.unpack(common.from_words(words.T, width, rows), width, rows).T
        return (codes - np.uint8(1 << width - 1)).view(np.int8)

    words = take(tensors, name, ["int32"], (common.word_count(rows, width), columns))
    return words.map(unpack, scale.shape, np.int8)


def _with_rotations(
    weights: Mapping[str, QArray], others: Tensors, config: Any
) -> dict[str, QArray]:
    """Takes the transforms' own matrices out of `others`."""
    online, result = _online_transforms(config), dict(weights)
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
            result[name] = with_transforms(weights[name], Rotation(size, -1))
            if x.shape[1] % size:
                raise ValueError(f"the head_dim {size} does not divide the inputs of {name!r}")
    return result


def _online_transforms(config: Any) -> list[tuple[str, Config, Config]]:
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
        _matches_pattern(module, target) or target in (module, _module_class(module))
        for target in map(str, [targets] if isinstance(targets, str) else targets or ())
    )


def scheme_of(name: str, q: QArray, inputs: Activations | None) -> dict[str, Any]:
    """For a QArray with no transforms, an entry of `config_groups` without its targets."""
    layout, weights = _weight_scheme(name, q, inputs is not None)
    activations = None if inputs is None else _activation_scheme(name, q, inputs)
    return {"format": layout, "weights": weights, "input_activations": activations}


def _quantization_args(format: Format) -> dict[str, Any]:
    element, (along, across) = element_of(format), format.block
    arguments = {
        "num_bits": element.bits,
        "type": "int" if element.is_integer else "float",
        "symmetric": not format.asymmetric,
        "strategy": {(0, 1): "channel", (0, 0): "tensor"}.get(format.block, "group"),
        "group_size": along if across == 1 and along else None,
        "dynamic": False,
    }
    if str(format) in _MICROSCALED:
        _, arguments["strategy"], arguments["scale_dtype"] = _MICROSCALED[str(format)]
    return arguments


def _weight_scheme(name: str, q: QArray, has_inputs: bool) -> tuple[str, dict[str, Any]]:
    format, element, stored = q.format, element_of(q.format), leaves_of(q)
    along, across = format.block
    weights = _quantization_args(format) | {"symmetric": stored.zero_point is None}
    layout, is_plain = None, format.scale_dtype in FLOATS and stored.offset is None
    if str(format) in _MICROSCALED:
        layout = _MICROSCALED[str(format)][0]
    elif is_plain and has_inputs and element.name == "int8" and not along:
        layout = "int-quantized"
    elif is_plain and element.is_integer and element.bits > 1 and across == 1:
        layout = "pack-quantized"
    elif is_plain and element.name == E4M3 and (along > 0) == (across > 1):
        layout = "float-quantized"
        if along:
            weights |= {"strategy": "block", "block_structure": [across, along]}
    wide = stored.zero_point is not None and stored.zero_point.dtype.itemsize > 1
    uncentered = not element.signed and stored.zero_point is None and not layout_of(q).centered
    if layout is None or wide or uncentered:
        raise ValueError(
            f"compressed-tensors has no layout for {name!r} in {format}; use {CHOICES}"
        )
    packed_axis = -1 if element.bits < 8 else None
    block_shape = blocks.block_shape(q.shape, [1], format.block)
    if (q.block_shape, layout_of(q).packed_axis) != (block_shape, packed_axis):
        raise ValueError(f"compressed-tensors needs the blocks of {name!r} along its last axis")
    if weights["group_size"] and q.shape[1] % along:
        raise ValueError(
            f"compressed-tensors needs whole groups, and {name!r} has {q.shape[1]} inputs, which "
            f"{along} does not divide; choose another group size, or pass --rule '{name}=none'"
        )
    scales = stored.tensor_scale
    if scales is not None and scales.size > 1:
        raise ValueError(
            f"compressed-tensors has one tensor scale for a matrix, and {name!r} was joined from "
            "pieces that each have their own; quantize it after joining them"
        )
    return layout, weights


def activation_formats(q: QArray) -> list[str]:
    """The activations that engines can multiply this weight by, the usual format first."""
    format, element = q.format, element_of(q.format)
    if str(format) in _MICROSCALED:
        return [str(format)]
    if element.name == E4M3:
        own = {(0, 1): ["fp8"], (0, 0): ["fp8-tensor", "fp8"]}
        return own.get(format.block, [f"fp8-g{format.block[0]}"])
    return [] if format.asymmetric else ["int8", "int8-asym"]


def _activation_scheme(name: str, q: QArray, inputs: Activations) -> dict[str, Any]:
    format, is_static = inputs.format, inputs.scales is not None
    if is_static and format.block == (0, 0):  # a static scale is one for the whole tensor anyway
        format = dataclasses.replace(format, block=(0, 1))
    if str(format) not in (choices := activation_formats(q)):
        raise ValueError(
            f"no engine multiplies {name!r}, which is {q.format}, by {format} activations; "
            + (f"use {' or '.join(choices)}" if choices else "use symmetric weights")
            + ", or --activations none"
        )
    arguments = _quantization_args(format)
    if format.two_level:
        if not is_static:
            raise ValueError(
                "nvfp4 activations have a fixed tensor scale in compressed-tensors; pass a "
                "calibration to jaxq.save, or leave the activations in floats"
            )
        return arguments | {"dynamic": "local"}
    if not is_static:
        strategy = "token" if format.block == (0, 1) else arguments["strategy"]
        return arguments | {"strategy": strategy, "dynamic": True}
    if q.format.block[0] or element_of(q.format).bits < 8:
        raise ValueError(
            f"engines take static scales only with int8, fp8 or nvfp4 weights and no other groups, "
            f"and {name!r} is {q.format}; drop the calibration for dynamic scales"
        )
    return arguments | {"strategy": "tensor"}


def parts_of(q: QArray, layout: str) -> Tensors:
    """The tensors to store, by the suffix that each adds to the weight's name."""
    if layout == "pack-quantized":
        return _integer_parts(q)
    stored = leaves_of(q)
    scale = stored.scale.reshape((1,)) if q.format.block == (0, 0) else stored.scale
    if element_of(q.format).bits == 8:
        return {"": stored.data.view(q.format.element), "_scale": scale}
    if stored.tensor_scale is None:
        return {"_packed": stored.data, "_scale": scale}
    divisor = stored.tensor_scale.reshape((1,)).map(reciprocal, (1,), np.float32)
    return {"_packed": stored.data, "_scale": scale.view(E4M3), "_global_scale": divisor}


def _integer_parts(q: QArray) -> Tensors:
    """Codes and zero points are stored plus 2**(bits - 1), which unsigned ones are already."""
    element, (rows, columns) = element_of(q.format), q.shape
    width, stored = element.bits, leaves_of(q)

    def codes(data: np.ndarray) -> np.ndarray:
        data = data.view(np.uint8)
        return common.to_words(common.flip_signs(data, width, columns) if element.signed else data)

    def zero_points(points: np.ndarray) -> np.ndarray:
        unsigned = points.view(np.uint8) + np.uint8(-element.lowest)
        return common.to_words(common.pack(unsigned.T, width)).T

    parts = {
        "_packed": stored.data.map(codes, (rows, common.word_count(columns, width)), np.int32),
        "_scale": stored.scale,
        "_shape": in_memory(np.array(q.shape, np.int64)),
    }
    if stored.zero_point is not None:
        shape = (common.word_count(rows, width), stored.scale.shape[1])
        parts["_zero_point"] = stored.zero_point.map(zero_points, shape, np.int32)
    return parts


def transform_config(
    transforms: Mapping[str, list[Any]], targets_of: Callable[[list[str]], list[str]]
) -> tuple[Config, Tensors]:
    """The config, and the one matrix that each group shares, for these modules' rotations."""
    sizes = {module: rotation.size for module, (rotation,) in transforms.items()}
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
