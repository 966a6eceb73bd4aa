"""`quant_method: fp8`: E4M3 with a scale for each block or each matrix, and FP4 experts."""

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import E4M3, E8M0, FLOATS, Config, setting
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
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
    return take_weights(tensors, {"weight_block_size": block, "scale_fmt": scale_format})


def _scale_names(tensors: Tensors) -> dict[str, str]:
    """By the name of the weight."""
    names = common.weight_scales(tensors)
    for module in common.prefixes(tensors, ".scale"):  # which a norm may have too
        codes = tensors.get(f"{module}.weight")
        if codes and codes.dtype.itemsize == 1:
            names[f"{module}.weight"] = f"{module}.scale"
    # Despite its name, `_scale_inv` multiplies too.
    return names | {name: f"{name}_scale_inv" for name in common.prefixes(tensors, "_scale_inv")}
