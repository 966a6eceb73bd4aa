"""gpt-oss: experts in MXFP4, stored as [experts, out, in] for a float [experts, in, out]."""

from jaxq._checkpoints.schemes.common import E8M0, Config, prefixes, take, take_scale, weight
from jaxq._checkpoints.tensor import Tensors
from jaxq._qarray.qarray import QArray


def take_weights(tensors: Tensors, config: Config) -> dict[str, QArray]:
    return {name: _take(tensors, name) for name in prefixes(tensors, "_blocks", "_scales")}


def _take(tensors: Tensors, name: str) -> QArray:
    blocks = take(tensors, f"{name}_blocks", ["uint8"])
    if blocks.ndim < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"the tensor '{name}_blocks' is {blocks}, not rows of 16-byte blocks")
    *rows, count, _ = blocks.shape
    shape = (*rows, 32 * count)
    scale = take_scale(tensors, f"{name}_scales", ["uint8", E8M0], shape, (32, 1))
    q = weight("fp4", (32, 1), shape, blocks.reshape((*rows, 16 * count)), scale)
    return q.transpose(*range(q.ndim - 2), -1, -2)
