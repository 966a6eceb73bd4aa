"""`quant_method: fp8`: E4M3 with a scale for each block, or for the whole tensor."""

from jaxq._checkpoints.layouts import weights
from jaxq._checkpoints.layouts.weights import E4M3, E8M0, FLOATS, Config
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    weights.setting(config, "fmt", ["e4m3"], "e4m3")
    weights.setting(config, "expert_dtype", ["fp8"], "fp8")
    scale_format = weights.setting(config, "scale_fmt", ["float", "ue8m0"], "float")
    dtypes = [*FLOATS, E8M0, *(["uint8"] if scale_format == "ue8m0" else [])]
    size = config.get("weight_block_size")
    block = (0, 0) if size is None else weights.block_size(size)
    found = {}
    scaled = [f"{p}.weight" for p in weights.prefixes(tensors, ".weight_scale")]
    for name in {*weights.prefixes(tensors, "_scale_inv"), *scaled}:
        # Despite its name, `_scale_inv` multiplies too.
        suffix = "_scale_inv" if f"{name}_scale_inv" in tensors else "_scale"
        data = weights.take_matrix(tensors, name, [E4M3], stacked=size is not None)
        scale = weights.take_scale(tensors, name + suffix, dtypes, data.shape, block)
        found[name] = weights.weight("fp8", block, data.shape, data, scale)
    return found
