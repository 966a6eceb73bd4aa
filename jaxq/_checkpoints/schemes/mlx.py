"""MLX: each row is a stream of codes in uint32 words, beside `scales` and perhaps `biases`."""

import numpy as np

from jaxq._checkpoints.schemes import bits, common
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, setting, take_scale
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

# The bits and group size of each mode. Only "affine" may have others.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_NVFP4_PEAK = np.float32(6 * 448)


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    found = {}
    for module in common.prefixes(tensors, ".scales", ".biases"):
        name = f"{module}.weight"
        if name in tensors and tensors[name].dtype.name in FLOATS:
            continue  # a float layer's own parameters
        # A layer's entry inherits nothing from the top level, not even the mode.
        own = config.get(module)
        found[name] = _take(tensors, module, own if isinstance(own, dict) else config)
    return found


def _take(tensors: Tensors, module: str, config: Config) -> QArray:
    mode = setting(config, "mode", _MODES, "affine")
    width, group = _MODES[mode]
    width = setting(config, "bits", [1, 2, 3, 4, 5, 6, 8] if mode == "affine" else [width], width)
    if mode == "affine":
        group = common.group_size(config.get("group_size") or group)
    else:
        setting(config, "group_size", [group], group)
    words = common.take_matrix(tensors, f"{module}.weight", ["uint32"], stacked=True)
    inputs, spare = divmod(32 * words.shape[-1], width)
    if spare or not group or inputs % group:
        raise ValueError(
            f"the tensor '{module}.weight' is {words}, which is not rows of {width}-bit codes in "
            f"groups of {group}"
        )
    shape, block = (*words.shape[:-1], inputs), (group, 1)
    data = words.map(
        lambda x: bits.stream(x, width, inputs), common.packed_shape(shape, width), np.uint8
    )
    dtypes = FLOATS if mode == "affine" else ["uint8"]
    scale = take_scale(tensors, f"{module}.scales", dtypes, shape, block)
    if mode == "affine":
        offset = take_scale(tensors, f"{module}.biases", FLOATS, shape, block)
        return common.weight(f"uint{width}", block, shape, data, scale, offset=offset)
    multiplier = None
    if mode == "nvfp4" and (config.get("global_scale") or f"{module}.global_scale" in tensors):
        amax = take_scale(tensors, f"{module}.global_scale", ["float32"], shape, (0, 0))
        multiplier = amax.map(lambda x: x / _NVFP4_PEAK, amax.shape, np.float32)
    scale = scale.view(E4M3 if mode == "nvfp4" else E8M0)
    return common.weight(f"fp{width}", block, shape, data, scale, tensor_scale=multiplier)
