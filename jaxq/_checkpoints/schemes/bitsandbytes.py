"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, and LLM.int8() by rows."""

import json
import math
from typing import cast

import ml_dtypes
import numpy as np

from jaxq._checkpoints.schemes import common
from jaxq._checkpoints.schemes.common import FLOATS, Config, setting, take
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._qarray.qarray import QArray

_STATE = ".quant_state.bitsandbytes__"

# Its FP4 is not E2M1, but FP6 has each of these values. A block's largest magnitude becomes 12.
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3])
_FP4_AS_FP6 = np.r_[_FP4_MAGNITUDES, -_FP4_MAGNITUDES].astype(ml_dtypes.float6_e3m2fn)
# The element, its width, the code for each stored nibble, and the value that absmax scales to.
_TYPES = {
    "nf4": ("nf4", 4, np.arange(16, dtype=np.uint8), 1),
    "fp4": ("fp6_e3m2", 6, _FP4_AS_FP6.view(np.uint8), 12),
}
_MAX_STATE_BYTES = 4096


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    found = {f"{p}.weight": _take_int8(tensors, p) for p in common.prefixes(tensors, ".SCB")}
    for kind in _TYPES:
        for name in common.prefixes(tensors, _STATE + kind):
            found[name] = _take_4bit(tensors, name, kind)
    return found


def is_part(name: str) -> bool:
    return _STATE in name or name.endswith(".weight.absmax")


def _take_int8(tensors: Tensors, module: str) -> QArray:
    data = common.take_matrix(tensors, f"{module}.weight", ["int8"])
    absmax = common.take_scale(tensors, f"{module}.SCB", FLOATS, data.shape, (0, 1))
    if (order := tensors.pop(f"{module}.weight_format", None)) and order.read().any():
        raise ValueError(
            f"'{module}.weight' is stored in a GPU's tile order; load the model with the "
            "bitsandbytes that wrote it, and save it in rows"
        )
    scale = absmax.map(lambda x: x.astype(np.float32) / 127, absmax.shape, np.float32)
    return common.weight("int8", (0, 1), data.shape, data, scale)


def _take_4bit(tensors: Tensors, name: str, kind: str) -> QArray:
    element, width, codes, peak = _TYPES[kind]
    state = _take_state(tensors, name + _STATE + kind)
    setting(state, "quant_type", [kind])
    shape, blocksize = tuple(state["shape"]), _blocksize(state, "blocksize")
    size = math.prod(shape)
    # For FSDP, the bytes may be stored under a float dtype.
    stored = take(tensors, name, ["uint8", "int8", *FLOATS])
    if stored.nbytes != -(-size // 2):
        raise ValueError(f"the tensor {name!r} is {stored}, not 4-bit codes for {list(shape)}")
    take(tensors, f"{name}.quant_map", FLOATS, (16,))  # unused, as in the library
    absmax = _take_absmax(tensors, name, state, -(-size // blocksize))
    # Its blocks may span two rows, so each is split into groups of a size that divides a row.
    group = math.gcd(shape[-1], blocksize)
    grid = (*shape[:-1], shape[-1] // group)

    def repack(x: np.ndarray) -> np.ndarray:
        pairs = x.reshape(-1).view(np.uint8)
        nibbles = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(-1)[:size]
        return common.pack(codes[nibbles].reshape(shape), width)

    def scales(x: np.ndarray) -> np.ndarray:
        return (x / np.float32(peak))[np.arange(0, size, group) // blocksize].reshape(grid)

    scale = absmax.map(scales, grid, np.float32)
    return common.weight(element, (group, 1), shape, stored, scale, repack=repack)


def _take_state(tensors: Tensors, name: str) -> Config:
    """The weight's settings are JSON, stored as a tensor of bytes."""
    text = take(tensors, name, ["uint8"])
    try:
        state = json.loads(text.read().tobytes()) if text.size <= _MAX_STATE_BYTES else None
    except (RecursionError, ValueError):
        state = None
    match state:
        case {"shape": [_, _, *_] as shape} if all(type(n) is int and n > 0 for n in shape):
            return cast(Config, state)
    raise ValueError(f"the tensor {name!r} is not the JSON that describes a matrix")


def _blocksize(state: Config, key: str) -> int:
    return setting(state, key, [2**n for n in range(5, 13)])


def _take_absmax(tensors: Tensors, name: str, state: Config, count: int) -> Tensor:
    if "nested_blocksize" not in state:
        return take(tensors, f"{name}.absmax", ["float32"], (count,))
    # Double quantization: each absmax is an index into a table, with a scale and an offset.
    blocksize, offset = _blocksize(state, "nested_blocksize"), state.get("nested_offset")
    setting(state, "nested_dtype", ["float32"])
    if not isinstance(offset, float):
        raise ValueError(f"the nested_offset of {name!r} is {offset!r:.80}, not a float")
    indices = take(tensors, f"{name}.absmax", ["uint8"], (count,))
    table = take(tensors, f"{name}.nested_quant_map", ["float32"], (256,))
    scale = take(tensors, f"{name}.nested_absmax", ["float32"], (-(-count // blocksize),))
    return indices.map(
        lambda x: table.read()[x] * scale.read().repeat(blocksize)[:count] + np.float32(offset),
        (count,),
        np.float32,
    )
