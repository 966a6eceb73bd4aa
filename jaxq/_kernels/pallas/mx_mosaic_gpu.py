"""MX quantize in Mosaic GPU, for arrays made of whole tiles.

Mosaic GPU cannot reshape values. So each thread takes whole blocks, as 32 vectors that hold one
entry of each block, and both the maximum and the packing are elementwise.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq._formats.format import Format, element_of
from jaxq._kernels.pallas.backends import Backend
from jaxq._kernels.pallas.launch import alike
from jaxq._kernels.pallas.mx_tiles import BLOCK, bytes_of, mx_codes
from jaxq._numerics import packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.scales import Scaling, e8m0_codes
from jaxq.dtypes import _float32 as f32

_THREADS = 128
_COLUMNS = 4 * _THREADS  # so that a thread stores four bytes at once
_VECTOR_BYTES = 8  # what a thread loads at once


def fits(shape: Shape, flipped: bool) -> bool:
    _, rows, columns = shape
    if flipped:
        return columns % BLOCK == 0 and rows * columns % (_THREADS * BLOCK) == 0
    return rows % BLOCK == 0 and columns % _COLUMNS == 0


def quantize(
    backend: Backend, stack: jax.Array, format: Format, scaling: Scaling, flipped: bool
) -> tuple[jax.Array, jax.Array]:
    """The packed data and the scales, each in the right order but in no particular shape."""
    element = element_of(format)
    run, block_bytes = packing.codes_per_run(element.bits), BLOCK * element.bits // 8

    def encode(entries: Sequence[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        entries = [entry.astype(jnp.float32) for entry in entries]
        amax = functools.reduce(jnp.maximum, map(f32.magnitude_bits, entries))
        scale, data = e8m0_codes(amax, element, scaling), []
        codes_of = jax.jit(lambda entry, scale: mx_codes(entry, scale, format))  # traced once
        for first in range(0, BLOCK, run):
            codes = (codes_of(entries[first + i], scale) << i * element.bits for i in range(run))
            data += bytes_of(functools.reduce(operator.or_, codes), element.bits)
        return [byte.astype(element.storage_dtype) for byte in data], scale.astype(jnp.uint8)

    def down_columns(x_ref: Any, data_ref: Any, scale_ref: Any) -> None:
        tile, across = lax.axis_index("tile"), jnp.int32(x_ref.shape[2] // _COLUMNS)
        block, columns = lax.div(tile, across), jax.ds(lax.rem(tile, across) * _COLUMNS, _COLUMNS)
        data, scale_ref[block, columns] = encode([x_ref[block, i, columns] for i in range(BLOCK)])
        for i, byte in enumerate(data):
            data_ref[block, i, columns] = byte

    def along_rows(x_ref: Any, data_ref: Any, scale_ref: Any, x_smem: Any, data_smem: Any) -> None:
        """Shared memory turns coalesced reads and writes into a block for each thread."""
        tile = lax.axis_index("tile")
        x_smem[:, :BLOCK] = x_ref[tile]
        data, scale_ref[tile] = encode([x_smem[:, i : i + 1] for i in range(BLOCK)])
        for i, byte in enumerate(data):
            data_smem[:, i : i + 1] = byte
        data_ref[tile] = data_smem[:, :block_bytes]

    shapes: list[Shape]
    if flipped:
        x = stack.reshape(-1, _THREADS, BLOCK)
        shapes, tiles = [(len(x), _THREADS, n) for n in (block_bytes, 1)], len(x)
        scratch = [_staggered(BLOCK, x.dtype), _staggered(block_bytes, element.storage_dtype)]
    else:
        x = stack.reshape(-1, BLOCK, stack.shape[2])
        shapes, scratch = [(len(x), block_bytes, x.shape[2]), (len(x), x.shape[2])], []
        tiles = x.size // (BLOCK * _COLUMNS)
    outputs = map(jax.ShapeDtypeStruct, shapes, (element.storage_dtype, jnp.uint8))
    return _launch(backend, along_rows if flipped else down_columns, x, [*outputs], tiles, scratch)


def _staggered(width: int, dtype: Any) -> Any:
    """A row for each thread, an odd number of vectors long so that a column spans the banks."""
    return plgpu.SMEM((_THREADS, width | _VECTOR_BYTES // jnp.dtype(dtype).itemsize), dtype)


def _launch(
    backend: Backend,
    kernel: Callable[..., None],
    x: jax.Array,
    outputs: list[Any],
    tiles: int,
    scratch: list[Any],
) -> tuple[jax.Array, jax.Array]:
    (x,), result_type = alike([x])
    interpret: Any = {}
    if backend.interpret:  # from JAX 0.11 on
        interpret["interpret"] = plgpu.InterpretGPUParams()  # type: ignore[attr-defined]
    return plgpu.kernel(
        kernel,
        out_type=tuple(map(result_type, outputs)),
        scratch_types=scratch,
        grid=(tiles,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        **interpret,
    )(x)
