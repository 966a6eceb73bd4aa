"""MX quantize and dequantize in one pass over an array of any shape."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format, element_of, is_mx
from jaxq._kernels.operations import why_not_by_shard
from jaxq._kernels.pallas import mosaic_gpu
from jaxq._kernels.pallas.backends import (
    Backend,
    on_each_platform,
    power_of_two_tile,
)
from jaxq._kernels.pallas.launch import Program, Tiled, launch
from jaxq._kernels.pallas.mosaic_gpu import plgpu
from jaxq._kernels.per_shard import per_shard
from jaxq._numerics import blocks, coding, exact, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import apply_scale, remove_scale, saturated
from jaxq._numerics.meshes import is_distributed, is_in_shard_map, mesh_shape_of, with_mesh_of
from jaxq._numerics.platforms import PLATFORMS
from jaxq._numerics.scales import Scaling, e8m0_codes
from jaxq._qarray import structure
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, check_leaves, from_leaves, layout_of, leaves_of, relayout
from jaxq.dtypes import _float32 as f32

_BLOCK = 32
_THREADS = 128  # in a warpgroup
_VECTOR_BYTES = 8  # what a thread moves at once

Vectors = Sequence[jax.Array]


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

        branches = {
            name: by_shard for name, platform in PLATFORMS.items() if platform.custom_partitioning
        }
        return lax.platform_dependent(
            x, default=lambda x: run(jax.tree.map(_refused_p.bind, x)), **branches
        )

    return with_mesh_of(x, on_mesh(x))


def _refuse_mesh(platform: str | None) -> NoReturn:
    raise ValueError(
        f"implementation='pallas' cannot run: {why_not_by_shard(platform)}, "
        "or use implementation=None"
    )


# `platform_dependent` traces every branch, so this raises only once its branch is lowered.
_refused_p = core.Primitive("refused_on_a_mesh")
_refused_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_refused_p, lambda ctx, _: _refuse_mesh(internals.platforms_of(ctx)[-1]))


def _blocked_axis(format: Format, shape: Shape, block: Shape) -> int:
    """The axis that blocks run along. Raises for formats and blocks that the kernels lack."""
    if not is_mx(format):
        raise ValueError(
            f"implementation='pallas' quantizes and dequantizes MX formats (mxfp8, mxbfp8, mxfp6, "
            f"mxfp6_e3m2, mxfp4, mxint8), not '{format}'; use implementation=None"
        )
    if shape and sorted(block) != [1] * (len(block) - 1) + [_BLOCK]:
        raise ValueError(
            f"implementation='pallas' needs blocks of {_BLOCK} along one axis, but shape {shape} "
            f"has blocks of {block}; name one axis, or use implementation=None"
        )
    return block.index(_BLOCK) if shape else 0


def quantize_on(
    backend: Backend, x: jax.Array, format: Format, block: Shape, scaling: Scaling
) -> QArray:
    element, axis = element_of(format), _blocked_axis(format, x.shape, block)
    tiling = _Tiling(backend, x.shape or (1,), axis, element.bits)
    stack = tiling.stacked(x if x.dtype in _loadable(backend) else f32.widen(x))
    if backend.name == "mosaic_gpu":
        data, scale = _mosaic_quantize(backend, tiling.around_axis(stack), format, scaling)
    else:
        program = Program(
            lambda tile: _quantize_tile(f32.widen(tile), format, scaling),
            tiling.grid,
            [tiling.floats(stack)],
            [tiling.data(tiling.struct(tiling.bytes, element.storage_dtype)), tiling.scales()],
        )
        data, scale = launch(backend, program, "mx_quantize")
        scale = tiling.oriented(scale)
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
    tiling = _Tiling(backend, q.shape or (1,), axis, bits)
    dtype = q.dtype if q.dtype in _loadable(backend) else jnp.float32
    data, scale = map(tiling.stacked, leaves_of(q)[:2])
    if backend.name == "mosaic_gpu":
        data, scale = map(tiling.around_axis, (data, scale))
        x = _mosaic_dequantize(backend, data, scale, q.format, tiling.length, q.dtype)
        return x.reshape(q.shape).astype(q.dtype)
    program = Program(
        lambda run, scale: [_dequantize_tile(run, scale, q.format, q.dtype)],
        tiling.grid,
        [tiling.data(data), tiling.scales(tiling.oriented(scale))],
        [tiling.floats(tiling.struct(tiling.length, dtype))],
    )
    (x,) = launch(backend, program, "mx_dequantize")
    return x.reshape(q.shape).astype(q.dtype)


def _loadable(backend: Backend) -> tuple[Any, ...]:
    return (jnp.float32, jnp.bfloat16, *([] if backend.name == "tpu" else [jnp.float16]))


@dataclasses.dataclass(frozen=True)
class _Tiling:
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
            return 32 * _BLOCK, power_of_two_tile(width, 128, 256)
        if self.flipped:
            length = power_of_two_tile(self.length, _BLOCK, 1024)
            return length, power_of_two_tile(width, 1, 4096 // length)
        return _BLOCK, power_of_two_tile(width, 1, 256)

    @property
    def grid(self) -> Shape:
        count, width = self.count_and_width
        return count, *blocks.grid_shape((self.length, width), self.tile)

    @property
    def transposes_scales(self) -> bool:
        """A TPU tile has too few scales in a row to fill its lanes, so XLA transposes them."""
        return self.flipped and self.backend.name == "tpu"

    def oriented(self, scales: jax.Array) -> jax.Array:
        return scales.mT if self.transposes_scales else scales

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
        return Tiled(array, self.tile, _tile_index, self.flipped)

    def data(self, array: Any) -> Tiled:
        tile = self.tile[0] // packing.codes_per_run(self.bits), self.tile[1]
        return Tiled(array, tile, _tile_index, self.flipped, packing.bytes_per_run(self.bits))

    def scales(self, array: Any = None) -> Tiled:
        flipped = self.flipped and not self.transposes_scales
        if array is None:
            array = self.struct(-(-self.length // _BLOCK), jnp.uint8, flipped)
        return Tiled(array, (self.tile[0] // _BLOCK, self.tile[1]), _tile_index, flipped)


def _tile_index(matrix: Any, row: Any, column: Any) -> tuple[Any, Any, Any]:
    return matrix, row, column


# The tiles of a TPU and of Triton, whose blocks run down the columns.


def _codes(x: jax.Array, scale: jax.Array, format: Format) -> jax.Array:
    scaled = remove_scale(x, scale, None, format, by_reciprocal=False)
    return coding.encode(scaled, element_of(format), balanced=True)


def _values(codes: jax.Array, scale: jax.Array, format: Format, dtype: jnp.dtype) -> jax.Array:
    """As float32 within the range of `dtype`. The bits above a code are ignored."""
    element = element_of(format)
    values = coding.decode(codes & (1 << element.bits) - 1, element)
    return saturated(apply_scale(values, scale, None, format), values, element, dtype)


def _bytes_of(words: jax.Array, bits: int) -> list[jax.Array]:
    """The bytes of whole runs of codes, in the low bits of int32s."""
    return [words >> 8 * byte & 0xFF for byte in range(packing.bytes_per_run(bits))]


def _quantize_tile(
    x: jax.Array, format: Format, scaling: Scaling
) -> tuple[list[jax.Array], jax.Array]:
    element, width = element_of(format), x.shape[1]
    blocks = x.reshape(-1, _BLOCK, width)
    scale = e8m0_codes(f32.magnitude_bits(blocks).max(1), element, scaling)
    codes = _codes(blocks, scale[:, None], format)
    if element.bits == 8:
        return [codes.reshape(x.shape)], scale
    runs = codes.reshape(-1, packing.codes_per_run(element.bits), width)
    words = (runs << _shifts(runs.shape, element.bits)).sum(1, dtype=jnp.int32)
    return _bytes_of(words, element.bits), scale


def _dequantize_tile(
    run: Sequence[jax.Array], scale: jax.Array, format: Format, dtype: jnp.dtype
) -> jax.Array:
    element, (rows, width) = element_of(format), run[0].shape
    codes = functools.reduce(operator.or_, (byte << 8 * i for i, byte in enumerate(run)))
    if element.bits < 8:
        shape = rows, packing.codes_per_run(element.bits), width
        codes = codes[:, None] >> _shifts(shape, element.bits)
    values = _values(codes.reshape(-1, _BLOCK, width), scale[:, None], format, dtype)
    return values.reshape(-1, width)


def _shifts(shape: tuple[int, ...], bits: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, 1) * bits


# Mosaic GPU cannot reshape values. So each thread takes whole blocks, as 32 vectors that hold one
# entry of each block, and both the maximum and the packing are elementwise.


class _Part(NamedTuple):
    """An array with `size` entries for each block. `length` includes a short last block's."""

    size: int
    length: int
    dtype: Any


def _mosaic_quantize(
    backend: Backend, x: jax.Array, format: Format, scaling: Scaling
) -> Sequence[jax.Array]:
    """The packed data and the scales of [count, length, width], blocked along its length."""
    element = element_of(format)
    run = packing.codes_per_run(element.bits)
    codes_of = jax.jit(lambda entry, scale: _codes(entry, scale, format))  # traced once

    def encode(entries: Vectors) -> Sequence[Vectors]:
        entries = [entry.astype(jnp.float32) for entry in entries]
        amax = functools.reduce(jnp.maximum, map(f32.magnitude_bits, entries))
        scale, data = e8m0_codes(amax, element, scaling), []
        for first in range(0, _BLOCK, run):
            codes = (codes_of(entries[first + i], scale) << i * element.bits for i in range(run))
            data += _bytes_of(functools.reduce(operator.or_, codes), element.bits)
        return data, [scale]

    floats, *stored = _parts(format, x.shape[1], x.dtype)
    return _map_blocks(backend, encode, [x], [floats], stored)


def _mosaic_dequantize(
    backend: Backend, data: jax.Array, scale: jax.Array, format: Format, length: int, dtype: Any
) -> jax.Array:
    """The inverse of `_mosaic_quantize`."""
    bits = element_of(format).bits
    values_of = jax.jit(lambda codes, scale: _values(codes, scale, format, dtype))

    def decode(data: Vectors, scales: Vectors) -> Sequence[Vectors]:
        fields = (packing.run_field(data, i * bits, bits) for i in range(_BLOCK))
        return [[values_of(field, scales[0].astype(jnp.int32)) for field in fields]]

    floats, *stored = _parts(format, length, dtype)
    return _map_blocks(backend, decode, [data, scale], stored, [floats])[0]


def _parts(format: Format, length: int, dtype: Any) -> list[_Part]:
    """The floats, the packed data and the scales."""
    element = element_of(format)
    size, packed = (packing.packed_length(n, element.bits) for n in (_BLOCK, length))
    return [
        _Part(_BLOCK, length, dtype if dtype != jnp.float64 else jnp.float32),
        _Part(size, packed, element.storage_dtype),
        _Part(1, -(-length // _BLOCK), jnp.uint8),
    ]


def _map_blocks(
    backend: Backend,
    fn: Callable[..., Sequence[Vectors]],
    arrays: Sequence[jax.Array],
    inputs: Sequence[_Part],
    outputs: Sequence[_Part],
) -> Sequence[jax.Array]:
    """`fn` on each block of [count, length, width] arrays.

    Mosaic GPU has no masks. One kernel does the whole tiles in place, and then another does a
    padded copy of each ragged edge. A ragged last axis is copied whole.
    """
    (count, _, width), parts = arrays[0].shape, [*inputs, *outputs]
    whole, blocks = min(p.length // p.size for p in parts), -(-parts[0].length // parts[0].size)

    def shaped(parts: Sequence[_Part], blocks: int) -> list[_Part]:
        return [part._replace(length=blocks * part.size) for part in parts]

    if width == 1 and (blocks > 1 or not whole):
        # A store needs aligned rows. Padded to whole blocks, they also run on into each other.
        flat = [
            jnp.pad(x[..., 0], [(0, 0), (0, blocks * part.size - part.length)]).reshape(
                -1, part.size, 1
            )
            for x, part in zip(arrays, inputs, strict=True)
        ]
        done = _map_blocks(backend, fn, flat, shaped(inputs, 1), shaped(outputs, 1))
        return [y.reshape(count, -1, 1)[:, : p.length] for y, p in zip(done, outputs, strict=True)]
    across = 2 if width > 1 else 0  # the axis that threads lie along
    lanes = arrays[0].shape[across]
    vector = math.gcd(width if width % _THREADS else width // _THREADS, 4)
    tile = _THREADS * (vector if width >= 4 * _THREADS else 1)
    if whole and lanes >= tile:
        results = [*_whole_tiles(backend, fn, arrays, inputs, outputs, whole, tile)]
    else:
        results = [jnp.zeros((count, part.length, width), part.dtype) for part in outputs]
    covered = lanes // tile * tile * bool(whole)
    for first, start, stop in ((whole, 0, covered), (0, covered, lanes)):
        if first == blocks or start == stop:
            continue
        edge = []
        for x, part in zip(arrays, inputs, strict=True):
            x = lax.slice_in_dim(x[:, first * part.size :], start, stop, axis=across)
            padding = [(0, 0), (0, blocks * part.size - part.length), (0, 0)]
            padding[across] = 0, (start - stop) % _THREADS
            edge.append(jnp.pad(x, padding))
        done = _map_blocks(
            backend, fn, edge, *(shaped(p, blocks - first) for p in (inputs, outputs))
        )
        for i, (y, part) in enumerate(zip(done, outputs, strict=True)):
            y = lax.slice_in_dim(
                y[:, : part.length - first * part.size], 0, stop - start, 1, across
            )
            corner = [start * (across == 0), first * part.size, start * (across == 2)]
            results[i] = lax.dynamic_update_slice(results[i], y, corner)
    return results


def _whole_tiles(
    backend: Backend,
    fn: Callable[..., Sequence[Vectors]],
    arrays: Sequence[jax.Array],
    inputs: Sequence[_Part],
    outputs: Sequence[_Part],
    blocks: int,
    tile: int,
) -> Sequence[jax.Array]:
    """Leaves unwritten what lies beyond `blocks`, or beyond the last whole tile of threads."""
    (count, _, width), parts = arrays[0].shape, [*inputs, *outputs]

    def load(ref: Any, vector: int) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED(ref.shape, vector)
        return plgpu.load(ref, layout=layout, optimized=False)

    def down_columns(place: Sequence[Any], *refs: Any) -> None:
        matrix, block, columns = *place[:2], jax.ds(place[2] * tile, tile)
        rows = [
            [ref.at[matrix, block * part.size + i, columns] for i in range(part.size)]
            for ref, part in zip(refs, parts, strict=True)
        ]
        results = fn(*([load(row, tile // _THREADS) for row in x] for x in rows[: len(inputs)]))
        for y, vectors in zip(rows[len(inputs) :], results, strict=True):
            for row, vector in zip(y, vectors, strict=True):
                row[...] = vector.astype(row.dtype)

    def along_rows(place: Sequence[Any], *refs: Any) -> None:
        """Goes through shared memory, so that global reads and writes are coalesced."""
        rows = jax.ds(place[0] * tile, tile)
        tiles = [
            (ref.at[rows], staged, part)
            for ref, staged, part in zip(refs, refs[len(parts) :], parts, strict=False)
        ]
        vectors = []
        for x, staged, part in tiles[: len(inputs)]:
            staged[:, : part.size] = load(x, _aligned_vector(part))
            vectors.append([staged[:, i : i + 1] for i in range(part.size)])
        for (y, staged, part), result in zip(tiles[len(inputs) :], fn(*vectors), strict=True):
            for i, vector in enumerate(result):
                staged[:, i : i + 1] = vector.astype(part.dtype)
            y[...] = load(staged.at[:, : part.size], _aligned_vector(part))

    if width > 1:
        results = [jax.ShapeDtypeStruct((count, p.length, width), p.dtype) for p in outputs]
        return mosaic_gpu.launch(
            backend, down_columns, arrays, results, (count, blocks, width // tile)
        )
    results = [jax.ShapeDtypeStruct((count, p.length), p.dtype) for p in outputs]
    matrices, scratch = [x[..., 0] for x in arrays], list(map(_staggered, parts))
    found = mosaic_gpu.launch(backend, along_rows, matrices, results, [count // tile], scratch)
    return [y[..., None] for y in found]


def _aligned_vector(part: _Part) -> int:
    return math.gcd(part.size, _VECTOR_BYTES // jnp.dtype(part.dtype).itemsize)


def _staggered(part: _Part) -> Any:
    """A row for each thread, an odd number of vectors long so that a column spans the banks."""
    vector = _VECTOR_BYTES // jnp.dtype(part.dtype).itemsize
    return plgpu.SMEM((_THREADS, (-(-part.size // vector) | 1) * vector), part.dtype)
