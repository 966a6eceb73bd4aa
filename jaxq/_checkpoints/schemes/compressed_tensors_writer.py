"""Writing the layouts of the compressed-tensors library.

Integers are `pack-quantized`, except with 8 bits on both sides: only then does vLLM take
`int-quantized`.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxq._checkpoints.exporters.activations import Inputs
from jaxq._checkpoints.schemes import bits
from jaxq._checkpoints.schemes.common import E4M3, FLOATS
from jaxq._checkpoints.schemes.compressed_tensors import reciprocal
from jaxq._checkpoints.tensor import Tensors, in_memory
from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._qarray.qarray import QArray, layout_of, leaves_of

_MICROSCALED = {
    "mxfp4": ("mxfp4-pack-quantized", "group", "torch.uint8"),
    "mxfp8": ("mxfp8-quantized", "group", "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
CHOICES = "int2 to int8 by channel or -gN, fp8, fp8-tensor, fp8-gNxM, mxfp8, mxfp4 or nvfp4"


def scheme_of(name: str, q: QArray, inputs: Inputs | None) -> dict[str, Any]:
    """An entry of `config_groups`, without its targets."""
    layout, weights = _weights(name, q, inputs is not None)
    activations = None if inputs is None else _activations(name, q, inputs)
    return {"format": layout, "weights": weights, "input_activations": activations}


def _arguments(format: Format) -> dict[str, Any]:
    element, (along, across) = element_of(format), format.block
    arguments = {
        "num_bits": element.bits,
        "type": "int" if element.is_integer else "float",
        "symmetric": not format.asymmetric,
        "strategy": {(0, 1): "channel", (0, 0): "tensor"}.get(format.block, "group"),
        "group_size": along if across == 1 and along else None,
        "dynamic": False,
    }
    if str(format) in _MICROSCALED:
        _, arguments["strategy"], arguments["scale_dtype"] = _MICROSCALED[str(format)]
    return arguments


def _weights(name: str, q: QArray, has_inputs: bool) -> tuple[str, dict[str, Any]]:
    format, element, stored = q.format, element_of(q.format), leaves_of(q)
    along, across = format.block
    weights = _arguments(format) | {"symmetric": stored.zero_point is None}
    layout, is_plain = None, format.scale_dtype in FLOATS and stored.offset is None
    if str(format) in _MICROSCALED:
        layout = _MICROSCALED[str(format)][0]
    elif is_plain and has_inputs and element.name == "int8" and not along:
        layout = "int-quantized"
    elif is_plain and element.is_integer and element.bits > 1 and across == 1:
        layout = "pack-quantized"
    elif is_plain and element.name == E4M3 and (along > 0) == (across > 1):
        layout = "float-quantized"
        if along:
            weights |= {"strategy": "block", "block_structure": [across, along]}
    wide = stored.zero_point is not None and stored.zero_point.dtype.itemsize > 1
    uncentered = not element.signed and stored.zero_point is None and not layout_of(q).centered
    if layout is None or wide or uncentered:
        raise ValueError(
            f"compressed-tensors has no layout for {name!r} in {format}; use {CHOICES}"
        )
    if stored.input_scale is not None:
        raise ValueError(
            f"compressed-tensors has no input scale, and {name!r} is smoothed; drop smooth=True"
        )
    if stored.order is not None:
        raise ValueError(f"compressed-tensors no longer holds act-order weights, such as {name!r}")
    packed_axis = -1 if element.bits < 8 else None
    if (q.block_shape, layout_of(q).packed_axis) != (
        blocks.block_shape(q.shape, [1], format.block),
        packed_axis,
    ):
        raise ValueError(f"compressed-tensors needs the blocks of {name!r} along its last axis")
    if weights["group_size"] and q.shape[1] % along:
        raise ValueError(
            f"compressed-tensors needs whole groups, and {name!r} has {q.shape[1]} inputs, which "
            f"{along} does not divide; choose another group size, or pass --rule '{name}=none'"
        )
    scales = stored.tensor_scale
    if scales is not None and scales.size > 1:
        raise ValueError(
            f"compressed-tensors has one tensor scale for a matrix, and {name!r} was joined from "
            "pieces that each have their own; quantize it after joining them"
        )
    return layout, weights


def activation_formats(q: QArray) -> list[str]:
    """What engines multiply this weight by. The first is the usual one."""
    format, element = q.format, element_of(q.format)
    if str(format) in _MICROSCALED:
        return [str(format)]
    if element.name == E4M3:
        own = {(0, 1): ["fp8"], (0, 0): ["fp8-tensor", "fp8"]}
        return own.get(format.block, [f"fp8-g{format.block[0]}"])
    return [] if format.asymmetric else ["int8", "int8-asym"]


def _activations(name: str, q: QArray, inputs: Inputs) -> dict[str, Any]:
    format, is_static = inputs.format, inputs.scales is not None
    if is_static and format.block == (0, 0):  # a static scale is one for the whole tensor anyway
        format = dataclasses.replace(format, block=(0, 1))
    if str(format) not in (choices := activation_formats(q)):
        raise ValueError(
            f"no engine multiplies {name!r}, which is {q.format}, by {format} activations; "
            + (f"use {' or '.join(choices)}" if choices else "use symmetric weights")
            + ", or --activations none"
        )
    arguments = _arguments(format)
    if format.two_level:
        if not is_static:
            raise ValueError(
                "nvfp4 activations have a fixed tensor scale in compressed-tensors; pass a "
                "calibration to jaxq.save, or leave the activations in floats"
            )
        return arguments | {"dynamic": "local"}
    if not is_static:
        strategy = "token" if format.block == (0, 1) else arguments["strategy"]
        return arguments | {"strategy": strategy, "dynamic": True}
    if q.format.block[0] or element_of(q.format).bits < 8:
        raise ValueError(
            f"engines take static scales only with int8, fp8 or nvfp4 weights and no other groups, "
            f"and {name!r} is {q.format}; drop the calibration for dynamic scales"
        )
    return arguments | {"strategy": "tensor"}


def parts_of(q: QArray, layout: str) -> Tensors:
    """By what follows the weight's name."""
    if layout == "pack-quantized":
        return _integer_parts(q)
    stored = leaves_of(q)
    scale = stored.scale.reshape((1,)) if q.format.block == (0, 0) else stored.scale
    if element_of(q.format).bits == 8:
        return {"": stored.data.view(q.format.element), "_scale": scale}
    if stored.tensor_scale is None:
        return {"_packed": stored.data, "_scale": scale}
    divisor = stored.tensor_scale.reshape((1,)).map(reciprocal, (1,), np.float32)
    return {"_packed": stored.data, "_scale": scale.view(E4M3), "_global_scale": divisor}


def _integer_parts(q: QArray) -> Tensors:
    """Codes and zero points are stored plus 2**(bits - 1), which unsigned ones are already."""
    element, (rows, columns) = element_of(q.format), q.shape
    width, stored = element.bits, leaves_of(q)

    def codes(data: np.ndarray) -> np.ndarray:
        data = data.view(np.uint8)
        return bits.words(bits.flip_signs(data, width, columns) if element.signed else data)

    def zero_points(points: np.ndarray) -> np.ndarray:
        unsigned = points.view(np.uint8) + np.uint8(-element.lowest)
        return bits.words(bits.pack(unsigned.T, width)).T

    parts = {
        "_packed": stored.data.map(codes, (rows, bits.word_count(columns, width)), np.int32),
        "_scale": stored.scale,
        "_shape": in_memory(np.array(q.shape, np.int64)),
    }
    if stored.zero_point is not None:
        shape = (bits.word_count(rows, width), stored.scale.shape[1])
        parts["_zero_point"] = stored.zero_point.map(zero_points, shape, np.int32)
    return parts
