"""Quantization for JAX."""

from jaxq._formats.format import Format
from jaxq._ops.matmul import matmul
from jaxq._ops.quantize import dequantize, fake_quantize, quantize
from jaxq._qarray.qarray import QArray

__all__ = ["Format", "QArray", "dequantize", "fake_quantize", "matmul", "quantize"]
