"""NVIDIA ModelOpt's FP8 and NVFP4."""

from jaxq._checkpoints.layouts import weights
from jaxq._checkpoints.layouts.weights import E4M3, FLOATS, Config, take_matrix, take_scale
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    algorithm = weights.setting(config, "quant_algo", ["fp8", "nvfp4", "w4a16_nvfp4"])
    if smoothed := weights.prefixes(tensors, "pre_quant_scale"):
        raise ValueError(f"the tensor '{smoothed[0]}pre_quant_scale' is not supported")
    group = weights.group_size(config.get("group_size") or 16)
    names = [f"{prefix}.weight" for prefix in weights.prefixes(tensors, ".weight_scale")]
    if algorithm == "fp8":
        return {name: _take_fp8(tensors, name) for name in names}
    return {name: _take_nvfp4(tensors, name, group) for name in names}


def _take_fp8(tensors: Tensors, name: str) -> QArray:
    data = take_matrix(tensors, name, [E4M3])
    scale = take_scale(tensors, f"{name}_scale", FLOATS, data.shape, (0, 0))
    return weights.weight("fp8", (0, 0), data.shape, data, scale)


def _take_nvfp4(tensors: Tensors, name: str, group: int) -> QArray:
    data = take_matrix(tensors, name, ["uint8"])
    shape = (data.shape[0], 2 * data.shape[1])
    scale = take_scale(tensors, f"{name}_scale", [E4M3], shape, (group, 1))
    multiplier = take_scale(tensors, f"{name}_scale_2", ["float32"], shape, (0, 0))
    return weights.weight("fp4", (group, 1), shape, data, scale, tensor_scale=multiplier)
