"""MX quantize and dequantize in one pass over an array of any shape."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format, element_of, is_mx
from jaxq._kernels.operations import why_not_by_shard
from jaxq._kernels.pallas import mosaic_mx
from jaxq._kernels.pallas.backends import (
    Backend,
    Program,
    Tiled,
    on_each_platform,
    power_of_two_tile,
)
from jaxq._kernels.pallas.launch import launch
from jaxq._kernels.pallas.mx_tiles import BLOCK, dequantize_tile, quantize_tile
from jaxq._kernels.per_shard import per_shard
from jaxq._numerics import blocks, exact, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import saturated
from jaxq._numerics.meshes import is_distributed, is_in_shard_map, mesh_shape_of, with_mesh_of
from jaxq._numerics.platforms import PLATFORMS
from jaxq._numerics.scales import Scaling
from jaxq._qarray import structure
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, check_leaves, from_leaves, layout_of, leaves_of, relayout
from jaxq.dtypes import _float32 as f32


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize(x: jax.Array, format: Format, block: Shape, scaling: Scaling) -> QArray:
    def kernel(backend: Backend, x: jax.Array) -> QArray:
        return quantize_on(backend, x, format, block, scaling)

    return _on_each_device(kernel, x, f"quantize {format} {block} {scaling}")


@jax.jit
def dequantize(q: QArray) -> jax.Array:
    if not (casts := layout_of(q).rounded_to):
        return _on_each_device(dequantize_on, q, "dequantize")
    x = dequantize(relayout(q, dtype=np.dtype("float32"), rounded_to=()))
    for dtype in casts:
        x = exact.rounded(dtype, saturated(x, x, element_of(q.format), dtype))
    return saturated(x, x, element_of(q.format), q.dtype).astype(q.dtype)


def _on_each_device(kernel: Callable[[Backend, Any], Any], x: Any, description: str) -> Any:
    run = functools.partial(on_each_platform, kernel)
    if not is_distributed(x) or not x.ndim:
        return run(x)
    if is_in_shard_map(x):
        _refuse_mesh(None)
    labels = [range(x.ndim)] * 2

    @jax.custom_batching.sequential_vmap  # `custom_partitioning` has no rule for it
    def on_mesh(x: Any) -> Any:
        def by_shard(x: Any) -> Any:
            shape = mesh_shape_of(x)
            return per_shard(run, run, [x], labels, shape, description, whole_blocks=True)

        able = {name: by_shard for name, can in PLATFORMS.items() if can.custom_partitioning}
        return lax.platform_dependent(
            x, default=lambda x: run(jax.tree.map(_refused_p.bind, x)), **able
        )

    return with_mesh_of(x, on_mesh(x))


def _refuse_mesh(platform: str | None) -> NoReturn:
    raise ValueError(
        f"implementation='pallas' cannot run: {why_not_by_shard(platform)}, "
        "or use implementation=None"
    )


# Every platform's branch is traced, so this waits until its own is lowered.
_refused_p = core.Primitive("refused_on_a_mesh")
_refused_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_refused_p, lambda ctx, _: _refuse_mesh(internals.platforms_of(ctx)[-1]))


def _blocked_axis(format: Format, shape: Shape, block: Shape) -> int:
    """Refuses what the kernels cannot do."""
    if not is_mx(format):
        raise ValueError(
            f"implementation='pallas' quantizes and dequantizes MX formats (mxfp8, mxbfp8, mxfp6, "
            f"mxfp6_e3m2, mxfp4, mxint8), not '{format}'; use implementation=None"
        )
    if shape and sorted(block) != [1] * (len(block) - 1) + [BLOCK]:
        raise ValueError(
            f"implementation='pallas' needs blocks of {BLOCK} along one axis, but shape {shape} "
            f"has blocks of {block}; name one axis, or use implementation=None"
        )
    return block.index(BLOCK) if shape else 0


def quantize_on(
    backend: Backend, x: jax.Array, format: Format, block: Shape, scaling: Scaling
) -> QArray:
    element, axis = element_of(format), _blocked_axis(format, x.shape, block)
    cut = _Cut(backend, x.shape or (1,), axis, element.bits)
    stack = cut.stacked(x if x.dtype in _loadable(backend) else f32.widen(x))
    if backend.name == "mosaic_gpu":
        data, scale = mosaic_mx.quantize(backend, cut.around_axis(stack), format, scaling)
    else:
        program = Program(
            lambda tile: quantize_tile(f32.widen(tile), format, scaling),
            cut.grid,
            [cut.floats(stack)],
            [cut.data(cut.struct(cut.bytes, element.storage_dtype)), cut.scales()],
        )
        data, scale = launch(backend, program, "mx_quantize")
        scale = cut.turned(scale)
    layout = Layout(format, x.dtype, block)
    if not x.ndim:
        return from_leaves(layout, Leaves(data.reshape(()), scale.reshape(())))
    data = data.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    scale = scale.reshape(blocks.grid_shape(x.shape, block))
    return from_leaves(layout.packed_along(axis, x.shape), Leaves(data, scale))


def dequantize_on(backend: Backend, q: QArray) -> jax.Array:
    check_leaves(q)
    axis, bits = _blocked_axis(q.format, q.shape, q.block_shape), element_of(q.format).bits
    packed = structure.packed_axis(q) == (axis if bits < 8 and q.ndim else None)
    if not packed or len(jax.tree.leaves(q)) > 2:
        raise ValueError(
            f"implementation='pallas' cannot dequantize {q!r}, which has an offset, scattered "
            "blocks or codes that are not packed along its blocks; use implementation=None"
        )
    cut = _Cut(backend, q.shape or (1,), axis, bits)
    dtype = q.dtype if q.dtype in _loadable(backend) else jnp.float32
    data, scale = map(cut.stacked, leaves_of(q)[:2])
    if backend.name == "mosaic_gpu":
        data, scale = map(cut.around_axis, (data, scale))
        x = mosaic_mx.dequantize(backend, data, scale, q.format, cut.length, q.dtype)
        return x.reshape(q.shape).astype(q.dtype)
    program = Program(
        lambda run, scale: [dequantize_tile(run, scale, q.format, q.dtype)],
        cut.grid,
        [cut.data(data), cut.scales(cut.turned(scale))],
        [cut.floats(cut.struct(cut.length, dtype))],
    )
    (x,) = launch(backend, program, "mx_dequantize")
    return x.reshape(q.shape).astype(q.dtype)


def _loadable(backend: Backend) -> tuple[Any, ...]:
    return (jnp.float32, jnp.bfloat16, *([] if backend.name == "tpu" else [jnp.float16]))


@dataclasses.dataclass(frozen=True)
class _Cut:
    """An array as matrices [length, width] that are blocked along their length, in tiles.

    If the blocked axis is the last, there is one matrix and it is stored flipped.
    """

    backend: Backend
    shape: Shape
    axis: int
    bits: int

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def bytes(self) -> int:
        return packing.packed_length(self.length, self.bits)

    @property
    def flipped(self) -> bool:
        return math.prod(self.shape[self.axis + 1 :]) == 1

    @property
    def count_and_width(self) -> tuple[int, int]:
        before, after = math.prod(self.shape[: self.axis]), math.prod(self.shape[self.axis + 1 :])
        return (1, before) if self.flipped else (before, after)

    @property
    def tile(self) -> tuple[int, int]:
        width = self.count_and_width[1]
        if self.backend.name == "tpu":  # a tile of bytes must be a multiple of (32, 128)
            return 32 * BLOCK, power_of_two_tile(width, 128, 256)
        if self.flipped:
            length = power_of_two_tile(self.length, BLOCK, 1024)
            return length, power_of_two_tile(width, 1, 4096 // length)
        return BLOCK, power_of_two_tile(width, 1, 256)

    @property
    def grid(self) -> Shape:
        count, width = self.count_and_width
        return count, *blocks.grid_shape((self.length, width), self.tile)

    @property
    def turns_scales(self) -> bool:
        """A TPU tile has too few scales in a row to fill its lanes, so XLA transposes them."""
        return self.flipped and self.backend.name == "tpu"

    def turned(self, scales: jax.Array) -> jax.Array:
        return scales.mT if self.turns_scales else scales

    def struct(self, length: int, dtype: Any, flipped: bool = True) -> jax.ShapeDtypeStruct:
        count, width = self.count_and_width
        matrix = (width, length) if self.flipped and flipped else (length, width)
        return jax.ShapeDtypeStruct((count, *matrix), dtype)

    def stacked(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.struct((x.shape or (1,))[self.axis], x.dtype).shape)

    def around_axis(self, stack: jax.Array) -> jax.Array:
        """As [all before the blocked axis, that axis, all after it]."""
        return stack.reshape(-1, stack.shape[2], 1) if self.flipped else stack

    def floats(self, array: Any) -> Tiled:
        return Tiled(array, self.tile, _same, self.flipped)

    def data(self, array: Any) -> Tiled:
        tile = self.tile[0] // packing.codes_per_run(self.bits), self.tile[1]
        return Tiled(array, tile, _same, self.flipped, packing.bytes_per_run(self.bits))

    def scales(self, array: Any = None) -> Tiled:
        flipped = self.flipped and not self.turns_scales
        if array is None:
            array = self.struct(-(-self.length // BLOCK), jnp.uint8, flipped)
        return Tiled(array, (self.tile[0] // BLOCK, self.tile[1]), _same, flipped)


def _same(matrix: Any, row: Any, column: Any) -> tuple[Any, Any, Any]:
    return matrix, row, column
