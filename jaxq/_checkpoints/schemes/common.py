"""What the schemes share: checking a config, taking a weight's tensors, and making its QArray.

A `take` function removes tensors from a dict, so that what is left at the end is unquantized. Bits
are packed in NumPy, so that reading a weight compiles nothing.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints.limits import prefixed_errors
from jaxq._checkpoints.tensor import Tensor, Tensors, in_memory
from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._numerics.packing import bytes_per_run, codes_per_run, packed_length
from jaxq._numerics.scales import scale_storage_dtype
from jaxq._qarray import parts
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, from_leaves, leaves_of, with_leaves, with_transforms
from jaxq._qarray.transforms import ActOrder

Config = Mapping[str, Any]

FLOATS = ("float32", "bfloat16", "float16")
E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"


def prefixes(tensors: Tensors, *suffixes: str) -> list[str]:
    """What comes before a suffix, in the names that end in one."""
    return sorted({name.removesuffix(s) for name in tensors for s in suffixes if name.endswith(s)})


def weight_scales(tensors: Tensors) -> dict[str, str]:
    """The name of each weight's scale. A stack of experts has no ".weight" in its own name."""
    layers = {f"{p}.weight": f"{p}.weight_scale" for p in prefixes(tensors, ".weight_scale")}
    return layers | {name: f"{name}_weight_scale" for name in prefixes(tensors, "_weight_scale")}


def take(tensors: Tensors, name: str, dtypes: Collection[str], *shapes: Shape) -> Tensor:
    """Removes a tensor that must have one of these dtypes and, if any are given, shapes."""
    if name not in tensors:
        raise ValueError(f"the tensor {name!r} is missing; if there are shards, name their folder")
    x = tensors.pop(name)
    if x.dtype.name not in dtypes or (shapes and x.shape not in shapes):
        wanted = " or ".join(dtypes) + (f" of shape {list(shapes[0])}" if shapes else "")
        raise ValueError(f"the tensor {name!r} is {x}, but the config calls for {wanted}")
    return x


def take_matrix(
    tensors: Tensors, name: str, dtypes: Collection[str], *, stacked: bool = False
) -> Tensor:
    x = take(tensors, name, dtypes)
    if x.ndim < 2 or x.size == 0 or (x.ndim > 2 and not stacked):
        raise ValueError(f"the tensor {name!r} is {x}, which is not a matrix")
    return x


def take_scale(
    tensors: Tensors, name: str, dtypes: Collection[str], shape: Shape, block: tuple[int, int]
) -> Tensor:
    """A tensor with a number for each block. Axes of length 1 at its end may be left out."""
    grid = blocks.grid_shape(shape, _block_shape(shape, block))
    shorter = (grid[:n] for n in range(len(grid)) if {*grid[n:]} == {1})
    shared = [(1,) * n for n in range(len(grid) + 1) if block == (0, 0)]
    scale = take(tensors, name, dtypes, grid, *shorter, *shared)
    if scale.size == 1:  # each matrix of a stack gets a copy, so that `scan` can slice them
        scale = scale.map(lambda x: np.tile(x.reshape(()), grid), grid, scale.dtype)
    scale = scale.reshape(grid)
    return scale.view(E8M0) if scale.dtype == np.uint8 else scale


def _block_shape(shape: Shape, block: tuple[int, int]) -> Shape:
    """No block spans two matrices of a stack."""
    matrix = shape[-2:]
    return (1,) * len(shape[:-2]) + blocks.block_shape(matrix, [len(matrix) - 1], block)


def setting(config: Config, key: str, choices: Collection[Any], default: Any = None) -> Any:
    """A config's value, which must be one of `choices`. Text may be in any case."""
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        supported = ", ".join(map(repr, choices))
        raise ValueError(f"{key} {config.get(key)!r:.80} is not supported; jaxq reads {supported}")
    return value


def group_size(value: Any) -> int:
    """As in `Format.block`, where 0 is a whole row."""
    if type(value) is not int or not (0 < value < 10**9 or value == -1):
        raise ValueError(f"the group size {value!r:.80} is neither a positive integer nor -1")
    return max(value, 0)


def block_size(value: Any) -> tuple[int, int]:
    """From a config's [rows, columns]."""
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"the block size {value!r:.80} is not two integers")
    return group_size(value[1]), group_size(value[0])


def weight(
    element: str,
    block: tuple[int, int],
    shape: Shape,
    data: Tensor,
    scale: Tensor,
    *,
    repack: Callable[[np.ndarray], np.ndarray] | None = None,
    zero_point: Tensor | None = None,
    offset: Tensor | None = None,
    tensor_scale: Tensor | None = None,
    centered: bool = False,
) -> QArray:
    """A QArray whose blocks run along the last axis.

    `data` is its codes, packed along that axis as jaxq packs them, or `repack` makes those of it.
    """
    format = Format(
        element,
        block=block,
        asymmetric=zero_point is not None or offset is not None,
        scale_dtype=scale.dtype.name,
        two_level=tensor_scale is not None,
    )
    width = element_of(format).bits
    layout = Layout(
        format,
        np.dtype(np.float32),
        _block_shape(shape, block),
        packed_axis=-1 if width < 8 else None,
        spare_bits=-shape[-1] * width % 8,
        centered=centered,
    )
    if repack:
        data = data.map(repack, packed_shape(shape, width), np.uint8)
    data = data.view(element_of(format).storage_dtype)
    scale = scale.view(scale_storage_dtype(format))
    return from_leaves(layout, Leaves(data, scale, zero_point, offset, tensor_scale))


def packed_shape(shape: Shape, width: int) -> Shape:
    return (*shape[:-1], packed_length(shape[-1], width))


def in_act_order(q: QArray, group_index: np.ndarray, name: str) -> QArray:
    """Sorts a matrix's codes by group, given the group of each input, as in GPTQ's `g_idx`."""
    with prefixed_errors(f"the tensor {name!r} has uneven groups"):
        order = parts.checked_order(group_index, q.shape, q.block_shape, (1,))
    if order is None:
        return q
    columns, width, data = np.asarray(order), element_of(q.format).bits, leaves_of(q).data

    def sort(stream: np.ndarray) -> np.ndarray:
        codes = unpack(stream.view(np.uint8), width, q.shape[1])
        return pack(codes.take(columns[0], axis=1), width).view(data.dtype)

    order_leaf: Any = in_memory(columns)
    q = with_leaves(q, data=data.map(sort, data.shape, data.dtype))
    return with_transforms(q, ActOrder(order_leaf, (-1,)))


def reciprocal(x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.float32(1) / x)


def word_count(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def from_words(words: np.ndarray, bits: int, length: int) -> np.ndarray:
    """The bytes that hold the first `length` codes of each row of int32 words."""
    data = np.ascontiguousarray(words).view(np.uint8)[..., : packed_length(length, bits)]
    if spare := -length * bits % 8:
        data = data.copy()
        data[..., -1] &= 0xFF >> spare
    return data


def to_words(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_padded(data, 4)).view(np.int32)


def flip_signs(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Turns two's complement into offset binary, and back."""
    return data ^ pack(np.full(length, 1 << (bits - 1), np.uint8), bits)


def unpack(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """One code in each byte."""
    runs = _runs(data, bytes_per_run(bits))
    codes = np.empty((*runs.shape[:-1], codes_per_run(bits)), np.uint8)
    for place in range(codes.shape[-1]):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., place] = code & ((1 << bits) - 1)
    return _merged(codes)[..., :length]


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """`codes` are uint8 below 2**bits."""
    if bits == 8:
        return codes
    runs = _runs(codes, codes_per_run(bits))
    data = np.zeros((*runs.shape[:-1], bytes_per_run(bits)), np.uint8)
    for place in range(runs.shape[-1]):
        byte, shift = divmod(place * bits, 8)
        data[..., byte] |= runs[..., place] * np.uint8(1 << shift)  # NumPy's << is slower
        if shift + bits > 8:
            data[..., byte + 1] |= runs[..., place] >> (8 - shift)
    return _merged(data)[..., : packed_length(codes.shape[-1], bits)]


def _padded(x: np.ndarray, multiple: int) -> np.ndarray:
    spare = -x.shape[-1] % multiple
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x


def _runs(x: np.ndarray, size: int) -> np.ndarray:
    x = _padded(x, size)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _merged(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
