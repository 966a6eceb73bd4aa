"""AWQ's GEMM variant: [in, out], with codes interleaved along the outputs."""

import numpy as np

from jaxq._checkpoints.schemes import bits, common
from jaxq._checkpoints.schemes.common import FLOATS, Config, setting, take
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    for key in ("version", "format"):
        setting(config, key, ["gemm"], "gemm")
    setting(config, "bits", [4], config.get("w_bit"))
    setting(config, "zero_point", [True], True)
    if config.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported")
    group = common.group_size(config.get("group_size", config.get("q_group_size")))
    prefixes = common.prefixes(tensors, ".qweight", ".qzeros")
    return {f"{prefix}.weight": _take(tensors, prefix, group) for prefix in prefixes}


def _take(tensors: Tensors, prefix: str, group: int) -> QArray:
    words = common.take_matrix(tensors, f"{prefix}.qweight", ["int32"])
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    groups, shape = -(-inputs // (group or inputs)), (outputs, inputs)
    scale = take(tensors, f"{prefix}.scales", FLOATS, (groups, outputs))
    zeros = take(tensors, f"{prefix}.qzeros", ["int32"], (groups, words.shape[1]))
    return common.weight(
        "uint4",
        (group, 1),
        shape,
        words.map(lambda x: bits.pack(_codes(x), 4), common.packed_shape(shape, 4), np.uint8),
        scale.transpose((1, 0)),
        zero_point=zeros.map(_codes, (outputs, groups), np.uint8),
    )


def _codes(words: np.ndarray) -> np.ndarray:
    """From [n, outputs / 8] words to [outputs, n] bytes."""
    columns = np.ascontiguousarray(words.T)
    codes = np.empty((len(columns), 8, len(words)), np.uint8)
    for output, nibble in enumerate(_NIBBLE_OF_OUTPUT):
        codes[:, output] = (columns >> 4 * nibble) & 15
    return codes.reshape(-1, len(words))
