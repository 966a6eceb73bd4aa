"""FP8 and FP4 weights, as transformers, Mistral, ModelOpt and gpt-oss store them."""

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, setting
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

_MODELOPT_ALGORITHMS = ["fp8", "nvfp4", "w4a16_nvfp4"]


def take_fp8_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    setting(config, "fmt", ["e4m3", "e4m3fn", "fp8_e4m3", E4M3], "e4m3")
    setting(config, "expert_dtype", ["fp8", "fp4"], "fp8")
    scale_format = setting(config, "scale_fmt", ["float", "ue8m0"], "float")
    dtypes = [*FLOATS, E8M0, *(["uint8"] if scale_format == "ue8m0" else [])]
    size = config.get("weight_block_size")
    fp8_block = (0, 0) if size is None else common.block_size(size)
    found = {}
    for name, scale_name in _scale_names(tensors).items():
        data = common.take_matrix(tensors, name, [E4M3, "int8"], stacked=True)
        element, block, shape = "fp8", fp8_block, data.shape
        if data.dtype == "int8":  # pairs of FP4 codes, whatever the config's block
            element, block, shape = "fp4", (32, 1), (*shape[:-1], 2 * shape[-1])
        scale = common.take_scale(tensors, scale_name, dtypes, shape, block)
        found[name] = common.weight(element, block, shape, data, scale)
    return found


def take_mistral_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    """The same layout, as the `params.json` of Mistral's own format describes it."""
    setting(config, "qformat_weight", ["fp8_e4m3"])
    is_blocked = setting(config, "qscheme_weight", ["tensor", "block"], "tensor") == "block"
    block = [config.get("block_size_out"), config.get("block_size_in")] if is_blocked else None
    scale_format = "ue8m0" if config.get("use_ue8m0_for_qscales") else "float"
    return take_fp8_weights(tensors, {"weight_block_size": block, "scale_fmt": scale_format})


def _scale_names(tensors: Tensors) -> dict[str, str]:
    """The name of each weight's scale, in any of FP8's spellings."""
    names = common.weight_scales(tensors)
    for module in common.prefixes(tensors, ".scale"):  # which a norm may have too
        codes = tensors.get(f"{module}.weight")
        if codes and codes.dtype.itemsize == 1:
            names[f"{module}.weight"] = f"{module}.scale"
    # Despite its name, `_scale_inv` multiplies too.
    return names | {name: f"{name}_scale_inv" for name in common.prefixes(tensors, "_scale_inv")}


def take_modelopt_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    is_mixed = (
        setting(config, "quant_algo", [*_MODELOPT_ALGORITHMS, "mixed_precision"])
        == "mixed_precision"
    )
    if smoothed := common.prefixes(tensors, "pre_quant_scale"):
        raise ValueError(f"the tensor '{smoothed[0]}pre_quant_scale' is not supported")
    found = {}
    for name, scale_name in common.weight_scales(tensors).items():
        layer = _layer_config(name, config) if is_mixed else config
        if setting(layer, "quant_algo", _MODELOPT_ALGORITHMS) == "fp8":
            data = common.take_matrix(tensors, name, [E4M3], stacked=True)
            scale = common.take_scale(tensors, scale_name, FLOATS, data.shape, (0, 0))
            found[name] = common.weight("fp8", (0, 0), data.shape, data, scale)
        else:
            group = common.group_size(layer.get("group_size") or 16)
            found[name] = _take_nvfp4(tensors, name, scale_name, group)
    return found


def _layer_config(name: str, config: Config) -> Config:
    """The entry of the weight's nearest parent that has one, as experts share their layer's."""
    layers, module = config.get("quantized_layers"), name
    while module and isinstance(layers, dict):
        if isinstance(layers.get(module), dict):
            return layers[module]
        module = module.rpartition(".")[0]
    raise ValueError(f"quantized_layers has no entry for {name!r}")


def _take_nvfp4(tensors: Tensors, name: str, scale_name: str, group: int) -> QArray:
    data, swap = common.take_matrix(tensors, name, ["uint8"], stacked=True), (0, 2, 1)
    # The experts of Llama 4 and gpt-oss are [experts, in, out], with blocks down the columns.
    stored = tensors[scale_name]
    if is_swapped := data.ndim == stored.ndim == 3 and data.shape[1] != stored.shape[1]:
        data, tensors[scale_name] = data.transpose(swap), stored.transpose(swap)
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    scale = common.take_scale(tensors, scale_name, [E4M3], shape, (group, 1))
    second = tensors.get(f"{scale_name}_2")
    is_halved = len(shape) == 3 and shape[1] % 2 == 0 and not is_swapped
    if is_halved and second and second.shape == (shape[0], 2):
        # One for the gate's rows, and one for those of the up projection.
        multiplier = common.take(tensors, f"{scale_name}_2", ["float32"]).map(
            lambda x: x.repeat(shape[-2] // 2, axis=-1)[..., None], (*shape[:-1], 1), "float32"
        )
    else:
        multiplier = common.take_scale(tensors, f"{scale_name}_2", ["float32"], shape, (0, 0))
    q = common.weight("fp4", (group, 1), shape, data, scale, tensor_scale=multiplier)
    return q.transpose(swap) if is_swapped else q


def take_gpt_oss_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    names = common.prefixes(tensors, "_blocks", "_scales")
    return {name: _take_gpt_oss(tensors, name) for name in names}


def _take_gpt_oss(tensors: Tensors, name: str) -> QArray:
    """MXFP4 experts, stored as [experts, out, in] for a float [experts, in, out]."""
    blocks = common.take(tensors, f"{name}_blocks", ["uint8"])
    if blocks.ndim < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"the tensor '{name}_blocks' is {blocks}, not rows of 16-byte blocks")
    *rows, count, _ = blocks.shape
    shape = (*rows, 32 * count)
    scale = common.take_scale(tensors, f"{name}_scales", ["uint8", E8M0], shape, (32, 1))
    q = common.weight("fp4", (32, 1), shape, blocks.reshape((*rows, 16 * count)), scale)
    return q.transpose(*range(q.ndim - 2), -1, -2)
