"""Reading the layouts of the compressed-tensors library."""

import re
from typing import Any

import numpy as np

from jaxq._checkpoints.schemes import bits, common
from jaxq._checkpoints.schemes import compressed_tensors_transforms as transforms
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, setting, take, take_matrix
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray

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
    return transforms.with_rotations(found, tensors, rotations) if rotations else found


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
        if transforms.matches_pattern(module, target):
            return targets[target]
    if (kind := transforms.module_class(module)) not in targets:
        raise ValueError(f"no entry of config_groups has {module!r} among its targets")
    return targets[kind]


def _take(tensors: Tensors, name: str, format: str, scheme: Config, config: Config) -> QArray:
    kinds, scale_dtypes = _FORMATS[format]
    block = _block(scheme)
    if setting(scheme, "type", kinds, "int") == "int":
        q = _take_integers(tensors, name, format, scheme, config)
    else:
        width = setting(scheme, "num_bits", [4 if "fp4" in format else 8], 8)
        setting(scheme, "symmetric", [True], True)
        stored = (f"{name}_packed", ["uint8"]) if width == 4 else (name, [E4M3])
        data = take_matrix(tensors, *stored)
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
    is_scattered = scheme.get("actorder") in (True, "group", "dynamic")
    if f"{name}_g_idx" not in tensors and not is_scattered:
        return q
    index = take(tensors, f"{name}_g_idx", ["int32", "int64"], q.shape[1:]).read()
    return q if (index == -1).all() else common.scattered(q, index, f"{name}_g_idx")


def reciprocal(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.float32(1) / x)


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
        stored = (shape[0], bits.word_count(shape[1], width))
        data = take(tensors, f"{name}_packed", ["int32"], stored).map(
            lambda x: bits.flip_signs(bits.stream(x, width, shape[1]), width, shape[1]),
            common.packed_shape(shape, width),
            np.uint8,
        )
    else:
        data = take_matrix(tensors, name, ["int8"])
        shape = data.shape
        if width < 8:
            packed = common.packed_shape(shape, width)
            data = data.map(lambda x: _packed(x, width, name), packed, np.uint8)
    scale = common.take_scale(tensors, f"{name}_scale", FLOATS, shape, block)
    zero_point = None
    if not setting(scheme, "symmetric", [True, False], True):
        zero_point = _take_zero_point(tensors, f"{name}_zero_point", width, shape, block, scale)
    return common.weight(f"int{width}", block, shape, data, scale, zero_point=zero_point)


def _refuse_padded_words(words: Tensor | None, shape: Shape, width: int, version: Any) -> None:
    """Older releases let no code span two words. Only in short rows does that go unseen."""
    padded = -(-shape[1] // (32 // width))
    if 32 % width == 0 or padded == 1 or words is None or words.shape != (shape[0], padded):
        return
    release = [int(n) for n in re.findall(r"\d{1,9}", str(version))[:2]]
    if padded != bits.word_count(shape[1], width) or [0] <= release < [0, 21]:
        raise ValueError(
            f"{width}-bit codes padded to whole words, as older releases wrote them, are not "
            "supported; compress the model again with a current compressed-tensors"
        )


def _packed(values: np.ndarray, width: int, name: str) -> np.ndarray:
    if values.min() < -(1 << width - 1) or values.max() >= 1 << width - 1:
        raise ValueError(f"the tensor {name!r} has values that do not fit in {width} bits")
    return bits.pack(values.view(np.uint8) & (1 << width) - 1, width)


def _take_zero_point(
    tensors: Tensors, name: str, width: int, shape: Shape, block: tuple[int, int], scale: Tensor
) -> Tensor:
    if name not in tensors or tensors[name].dtype != np.int32:
        return common.take_scale(tensors, name, ["int8"], shape, block)
    rows, columns = scale.shape

    def unpack(words: np.ndarray) -> np.ndarray:
        codes = bits.unpack(bits.stream(words.T, width, rows), width, rows).T
        return (codes - np.uint8(1 << width - 1)).view(np.int8)

    words = take(tensors, name, ["int32"], (bits.word_count(rows, width), columns))
    return words.map(unpack, scale.shape, np.int8)
