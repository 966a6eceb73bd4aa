"""NVIDIA ModelOpt's FP8 and NVFP4, alone or mixed."""

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import E4M3, FLOATS, Config, setting, take_matrix, take_scale
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

_ALGORITHMS = ["fp8", "nvfp4", "w4a16_nvfp4"]


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    is_mixed = setting(config, "quant_algo", [*_ALGORITHMS, "mixed_precision"]) == "mixed_precision"
    if smoothed := common.prefixes(tensors, "pre_quant_scale"):
        raise ValueError(f"the tensor '{smoothed[0]}pre_quant_scale' is not supported")
    found = {}
    for name, scale_name in common.weight_scales(tensors).items():
        layer = _layer_config(name, config) if is_mixed else config
        if setting(layer, "quant_algo", _ALGORITHMS) == "fp8":
            found[name] = _take_fp8(tensors, name, scale_name)
        else:
            group = common.group_size(layer.get("group_size") or 16)
            found[name] = _take_nvfp4(tensors, name, scale_name, group)
    return found


def _layer_config(name: str, config: Config) -> Config:
    """That of the nearest module around the weight: experts share their container's."""
    layers, module = config.get("quantized_layers"), name
    while module and isinstance(layers, dict):
        if isinstance(layers.get(module), dict):
            return layers[module]
        module = module.rpartition(".")[0]
    raise ValueError(f"quantized_layers has no entry for {name!r}")


def _take_fp8(tensors: Tensors, name: str, scale_name: str) -> QArray:
    data = take_matrix(tensors, name, [E4M3], stacked=True)
    scale = take_scale(tensors, scale_name, FLOATS, data.shape, (0, 0))
    return common.weight("fp8", (0, 0), data.shape, data, scale)


def _take_nvfp4(tensors: Tensors, name: str, scale_name: str, group: int) -> QArray:
    data, swap = take_matrix(tensors, name, ["uint8"], stacked=True), (0, 2, 1)
    # The experts of Llama 4 and gpt-oss are [experts, in, out], with blocks down the columns.
    stored = tensors[scale_name]
    if is_swapped := data.ndim == stored.ndim == 3 and data.shape[1] != stored.shape[1]:
        data, tensors[scale_name] = data.transpose(swap), stored.transpose(swap)
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    scale = take_scale(tensors, scale_name, [E4M3], shape, (group, 1))
    second = tensors.get(f"{scale_name}_2")
    is_halved = len(shape) == 3 and shape[1] % 2 == 0 and not is_swapped
    if is_halved and second and second.shape == (shape[0], 2):
        # One for the gate's rows, and one for those of the up projection.
        multiplier = common.take(tensors, f"{scale_name}_2", ["float32"]).map(
            lambda x: x.repeat(shape[-2] // 2, axis=-1)[..., None], (*shape[:-1], 1), "float32"
        )
    else:
        multiplier = take_scale(tensors, f"{scale_name}_2", ["float32"], shape, (0, 0))
    q = common.weight("fp4", (group, 1), shape, data, scale, tensor_scale=multiplier)
    return q.transpose(swap) if is_swapped else q
