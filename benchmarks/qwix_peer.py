"""The same work in Qwix."""

from unittest import mock

import jax
import numpy as np
import qwix
from qwix.contrib import gptq

# Qwix's type and tile size for each jaxq format.
QWIX_FORMATS = {
    "int8": ("int8", None),
    "fp8": ("float8_e4m3fn", None),
    "mxfp8": ("mxfp8", 32),
    "int4-g32": ("int4", 32),
    "nf4-g64": ("nf4", 64),
    "mxfp4": ("mxfp4", 32),
    "nvfp4": ("nvfp4", 16),
}
_LONGER_GROUPS = {"int4-g64": ("int4", 64), "int4-g128": ("int4", 128)}


def _qwix_type(format):
    name, tile = (QWIX_FORMATS | _LONGER_GROUPS)[format.removesuffix("-bf16")]
    return (np.dtype(name) if name.startswith(("int", "float")) else name), tile


def qwix_quantize(w, format, axis):
    qtype, tile = _qwix_type(format)
    tiles = {axis: tile} if tile else None
    return qwix.quantize(w, qtype, channelwise_axes=[1 - axis], tiled_axes=tiles)


def qwix_matmul(x, w):
    return qwix.dot_general(x, w, (((1,), (0,)), ((), ())))


_BLOCK_LAYERS = r"(h|layers)_\d+/.*/(c_\w+|\w+_proj)"


def _quantized_model(model, rule, example):
    model = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    return model, jax.eval_shape(model.init, jax.random.key(0), example)["params"]


def qwix_model(model, variables, format, example):
    """The model and its variables, with the Dense layers of the blocks quantized."""
    qtype, tile = _qwix_type(format)
    rule = qwix.QuantizationRule(module_path=_BLOCK_LAYERS, weight_qtype=qtype, tile_size=tile)
    model, abstract = _quantized_model(model, rule, example)
    return model, {"params": qwix.quantize_params(variables["params"], abstract)}


class _HostRef:
    """Stands in for `jax.new_ref`."""

    def __init__(self, value):
        self.value = np.array(value)
        self.shape, self.dtype = self.value.shape, self.value.dtype

    def __jax_array__(self):
        return self[...]

    def __getitem__(self, index):
        return jax.device_put(self.value[index].copy())

    def __setitem__(self, index, value):
        self.value[index] = value


def host_refs():
    """Qwix's GPTQ indexes refs eagerly, which compiles at each column and takes hours a model."""
    return mock.patch.object(jax, "new_ref", _HostRef)


def qwix_gptq(model, variables, format, batches):
    """The variables after Qwix's calibration and GPTQ, with its refs in NumPy."""
    qtype, tile = _qwix_type(format)
    rule = gptq.GptqRule(module_path=_BLOCK_LAYERS, weight_qtype=qtype, tile_size=tile)
    observed = qwix.quantize_model(model, gptq.GptqCalibrationProvider([rule]))
    observe = jax.jit(lambda v, stats, x: observed.apply(v | stats, x, mutable="quant_stats")[1])
    stats = {}
    for batch in batches:
        stats = observe(variables, stats, batch)
    _, abstract = _quantized_model(model, rule, batches[0])
    with host_refs():
        return {"params": gptq.quantize_params(variables["params"], abstract, stats["quant_stats"])}


def qwix_floats(variables):
    """Dequantized variables, and the bits per weight of those that were quantized."""
    bits = weights = 0

    def to_floats(x):
        nonlocal bits, weights
        if not hasattr(x, "array"):
            return x
        bits += sum(p.size * jax.dtypes.itemsize_bits(p.dtype) for p in jax.tree.leaves(x.array))
        weights += x.array.qvalue.size
        return qwix.dequantize(x.array)

    floats = jax.tree.map(to_floats, variables, is_leaf=lambda x: hasattr(x, "array"))
    return floats, bits / weights
