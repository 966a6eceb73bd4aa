"""Stacked experts, as the matrix for each expert that compressed-tensors holds."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.exporters.hf_base import Base
from jaxq._checkpoints.tensor import Tensor
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, from_leaves, layout_of, leaves_of

_STACK = re.compile(r"(?P<parent>(.*\.)?experts)\.(?P<kind>gate_up_proj|down_proj)")
_USUAL = (
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe "
    "flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba llama4_text "
    "longcat_flash olmoe qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text solar_open"
)
# By model type, what transformers calls the gate, up and down matrices of a single expert.
_NAMES = {
    **dict.fromkeys(_USUAL.split(), ("gate_proj", "up_proj", "down_proj")),
    **dict.fromkeys(["lfm2_moe", "minimax", "minimax_m2", "mixtral", "phimoe"], ("w1", "w3", "w2")),
}
# Its stacks are [experts, in, out], and it loads compressed-tensors only with single experts.
_LLAMA4 = "llama4_text"


def is_stack(name: str, x: Any) -> bool:
    return len(x.shape) == 3 and bool(re.search(r"experts\.|moe\.", name)) and "conv" not in name


def are_restacked(base: Base) -> bool:
    """Whether transformers joins the single experts of a checkpoint into stacks."""
    return any(kind in _NAMES and kind != _LLAMA4 for kind in base.settings("model_type"))


def expert_names(name: str, x: Any, base: Base) -> list[list[str]]:
    """[experts, matrices], or nothing unless this is a stack that transformers loads in pieces."""
    match = _STACK.fullmatch(name)
    names = next((_NAMES[kind] for kind in base.settings("model_type") if kind in _NAMES), None)
    if match is None or names is None or len(x.shape) != 3:
        return []
    kinds = names[2:] if match["kind"] == "down_proj" else names[:2]
    return [[f"{match['parent']}.{e}.{kind}.weight" for kind in kinds] for e in range(x.shape[0])]


def unstacked(tree: Mapping[str, Any], base: Base) -> dict[str, Any]:
    """Nothing is read until a piece is."""
    transposed, result = _LLAMA4 in base.settings("model_type"), {}
    # The pieces of one stack are read in a row, so the leaves of one QArray are enough to keep.
    read = functools.lru_cache(len(Leaves._fields))(lambda leaf: leaf.read())
    for name, x in tree.items():
        experts = expert_names(name, x, base)
        if not experts:
            result[name] = x
        elif isinstance(x, QArray):
            _check_separable(name, x, transposed, len(experts[0]))
        for expert, names in enumerate(experts):
            for part, own in enumerate(names):
                if own in tree:
                    raise ValueError(f"{own!r} is in the tree, and in the stack {name!r} too")
                cut = functools.partial(_piece, read, expert, transposed, part, len(names))
                result[own] = _matrix(x, cut, transposed) if isinstance(x, QArray) else cut(x)
    return result


def _check_separable(name: str, q: QArray, transposed: bool, parts: int) -> None:
    layout, outputs = layout_of(q), -1 if transposed else -2
    if leaves_of(q).table is not None:
        raise ValueError(f"compressed-tensors has no learned tables, and {name!r} is {q.format}")
    rows, extent = q.shape[outputs], q.block_shape[outputs]
    if (
        layout.packed_axis in (-3, outputs)
        or layout.order_axis is not None
        or q.block_shape[0] not in (1, q.shape[0])
        or (rows // parts % extent and extent < rows)
    ):
        raise ValueError(
            f"compressed-tensors holds each expert on its own, and the blocks {q.block_shape} of "
            f"{name!r} cannot be cut so; quantize it with Rule({name!r}, ..., axis={-3 - outputs})"
        )


def _matrix(q: QArray, cut: Callable[[Tensor], Tensor], transposed: bool) -> QArray:
    layout = layout_of(q)
    leaves = Leaves(**{name: cut(leaf) for name, leaf in leaves_of(q).present.items()})
    rows, columns = q.block_shape[:0:-1] if transposed else q.block_shape[1:]
    block = (min(rows, leaves.data.shape[0]), columns)
    packed_axis = layout.packed_axis and -1
    return from_leaves(dataclasses.replace(layout, block=block, packed_axis=packed_axis), leaves)


def _piece(
    read: Callable[[Tensor], np.ndarray],
    expert: int,
    transposed: bool,
    part: int,
    parts: int,
    leaf: Tensor,
) -> Tensor:
    """An axis of length 1 is one that the experts, or the gate and up matrices, share."""
    rows, columns = leaf.shape[:0:-1] if transposed else leaf.shape[1:]
    size = max(rows // parts, 1)
    start = part * size % rows

    def read_piece() -> np.ndarray:
        matrix = (leaf.open_slices() if leaf.open_slices else read(leaf))[expert % leaf.shape[0]]
        return np.array((matrix.T if transposed else matrix)[start : start + size], order="C")

    return Tensor((size, columns), leaf.dtype, read_piece)
