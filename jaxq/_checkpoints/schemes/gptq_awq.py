"""GPTQ and AWQ: unsigned codes in int32 words, stored as [in, out], with zero points."""

import re

import numpy as np

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import FLOATS, Config, setting, take
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray

# GPTQ's version 1 stores each zero point minus one. GPTQModel instead subtracts these from whole
# words, so that a 0 borrows from its neighbour. Since 6.1, it wraps each 3-bit field on its own.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
# AWQ's GEMM layout interleaves the eight outputs that share a word.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def take_gptq_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = setting(config, key, ["gptq", "gptq_v2"], "gptq")
    setting(config, "is_marlin_format", [False], False)
    setting(config, "pack_dtype", ["int32"], "int32")
    setting(config, "rotation", [None])
    if any(not str(pattern).startswith("-:") for pattern in config.get("dynamic") or ()):
        raise ValueError("`dynamic` settings for single layers are not supported")
    return {
        f"{prefix}.weight": _take_gptq(tensors, prefix, config, version)
        for prefix in common.prefixes(tensors, ".qweight", ".qzeros")
    }


def _take_gptq(tensors: Tensors, prefix: str, config: Config, version: str) -> QArray:
    width = setting(config, "bits", [2, 3, 4, 8])
    group = common.group_size(config.get("group_size"))
    words = common.take_matrix(tensors, f"{prefix}.qweight", ["int32"])
    outputs, inputs = words.shape[1], words.shape[0] * 32 // width
    index_name, group_index = f"{prefix}.g_idx", None
    if index_name in tensors or config.get("desc_act"):
        lengths = [(n,) for n in range(inputs, (words.shape[0] - 1) * 32 // width, -1)]
        group_index = take(tensors, index_name, ["int32", "int64"], *lengths).read()
        inputs = len(group_index)
    groups = -(-inputs // (group or inputs))
    scale = take(tensors, f"{prefix}.scales", FLOATS, (groups, outputs))
    zeros = take(
        tensors, f"{prefix}.qzeros", ["int32"], (groups, common.word_count(outputs, width))
    )

    def zero_points(stored: np.ndarray) -> np.ndarray:
        release = _gptqmodel_release(config)
        if version == "gptq" and release and (width != 3 or release < (6, 1)):
            offsets = np.resize(np.array(_WORD_OFFSETS[width], np.uint32), stored.shape[1])
            stored, offset = stored.view(np.uint32) + offsets, 0
        else:
            offset = version == "gptq"
        points = common.unpack(stored.view(np.uint8), width, outputs).T.astype(np.int32) + offset
        return points % (1 << width) if release else points

    points = zero_points(zeros.read())
    centered = config.get("sym") is not False and bool((points == 1 << (width - 1)).all())
    dtype = np.uint8 if points.max() < 1 << width else np.int32
    zero_point = zeros.map(lambda x: zero_points(x).astype(dtype), points.shape, dtype)
    q = common.weight(
        f"uint{width}",
        (group, 1),
        (outputs, inputs),
        words,
        scale.transpose((1, 0)),
        repack=lambda x: common.from_words(x.T, width, inputs),
        zero_point=None if centered else zero_point,
        centered=centered,
    )
    return q if group_index is None else common.in_act_order(q, group_index, index_name)


def _gptqmodel_release(config: Config) -> tuple[int, int] | None:
    match = re.search(r"gptqmodel(?::(\d{1,9})\.(\d{1,9}))?", str(config.get("meta")).lower())
    return (int(match[1] or 0), int(match[2] or 0)) if match else None


def take_awq_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    for key in ("version", "format"):
        setting(config, key, ["gemm"], "gemm")
    setting(config, "bits", [4], config.get("w_bit"))
    setting(config, "zero_point", [True], True)
    if config.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported")
    group = common.group_size(config.get("group_size", config.get("q_group_size")))
    prefixes = common.prefixes(tensors, ".qweight", ".qzeros")
    return {f"{prefix}.weight": _take_awq(tensors, prefix, group) for prefix in prefixes}


def _take_awq(tensors: Tensors, prefix: str, group: int) -> QArray:
    words = common.take_matrix(tensors, f"{prefix}.qweight", ["int32"])
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    groups, shape = -(-inputs // (group or inputs)), (outputs, inputs)
    scale = take(tensors, f"{prefix}.scales", FLOATS, (groups, outputs))
    zeros = take(tensors, f"{prefix}.qzeros", ["int32"], (groups, words.shape[1]))
    return common.weight(
        "uint4",
        (group, 1),
        shape,
        words,
        scale.transpose((1, 0)),
        repack=lambda x: common.pack(_awq_codes(x), 4),
        zero_point=zeros.map(_awq_codes, (outputs, groups), np.uint8),
    )


def _awq_codes(words: np.ndarray) -> np.ndarray:
    """From [n, outputs / 8] words to [outputs, n] bytes."""
    columns = np.ascontiguousarray(words.T)
    codes = np.empty((len(columns), 8, len(words)), np.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = (columns >> 4 * nibble) & 15
    return codes.reshape(-1, len(words))
