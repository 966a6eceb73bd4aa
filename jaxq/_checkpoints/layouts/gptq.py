"""GPTQ, as AutoGPTQ and GPTQModel write it: [in, out], with codes packed along the inputs."""

import numpy as np

from jaxq._checkpoints.layouts import bits, weights
from jaxq._checkpoints.layouts.weights import FLOATS, Config, setting, take
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = setting(config, key, ["gptq", "gptq_v2"], "gptq")
    setting(config, "is_marlin_format", [False], False)
    setting(config, "pack_dtype", ["int32"], "int32")
    setting(config, "rotation", [None])
    if any(not str(pattern).startswith("-:") for pattern in config.get("dynamic") or ()):
        raise ValueError("`dynamic` settings for single layers are not supported")
    return {
        f"{prefix}.weight": _take(tensors, prefix, config, version)
        for prefix in weights.prefixes(tensors, ".qweight", ".qzeros")
    }


def _take(tensors: Tensors, prefix: str, config: Config, version: str) -> QArray:
    width = setting(config, "bits", [2, 3, 4, 8])
    group = weights.group_size(config.get("group_size"))
    words = weights.take_matrix(tensors, f"{prefix}.qweight", ["int32"])
    outputs, inputs = words.shape[1], words.shape[0] * 32 // width
    index_name, group_index = f"{prefix}.g_idx", None
    if index_name in tensors or config.get("desc_act"):
        lengths = [(n,) for n in range(inputs, (words.shape[0] - 1) * 32 // width, -1)]
        group_index = take(tensors, index_name, ["int32", "int64"], *lengths).read()
        inputs = len(group_index)
    groups = -(-inputs // (group or inputs))
    scale = take(tensors, f"{prefix}.scales", FLOATS, (groups, outputs))
    zeros = take(tensors, f"{prefix}.qzeros", ["int32"], (groups, bits.word_count(outputs, width)))

    def zero_points(stored: np.ndarray) -> np.ndarray:
        points = bits.unpack(stored.view(np.uint8), width, outputs).T.astype(np.int32)
        points += version == "gptq"
        # GPTQModel stores a zero point of 0 as all ones. To other readers that is 2**bits.
        by_gptqmodel = "gptqmodel" in str(config.get("meta")).lower()
        return points % (1 << width) if by_gptqmodel else points

    points = zero_points(zeros.read())
    centered = config.get("sym") is not False and bool((points == 1 << (width - 1)).all())
    dtype = np.uint8 if points.max() < 1 << width else np.int32
    zero_point = zeros.map(lambda x: zero_points(x).astype(dtype), points.shape, dtype)
    shape = (outputs, inputs)
    data = words.map(
        lambda x: bits.stream(x.T, width, inputs), weights.packed_shape(shape, width), np.uint8
    )
    q = weights.weight(
        f"uint{width}",
        (group, 1),
        shape,
        data,
        scale.transpose((1, 0)),
        zero_point=None if centered else zero_point,
        centered=centered,
    )
    return q if group_index is None else weights.scattered(q, group_index, index_name)
