"""The fused matmul in Mosaic GPU. Packed bytes stream through shared memory into registers.

Tensor cores take only their left operand from registers, so this computes the transposed product,
with a weight's channels as rows. A step multiplies the low code of every byte and then the high
one, and XLA puts the activations in that order beforehand.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxq._formats.element import Element
from jaxq._formats.format import element_of
from jaxq._kernels.decode import affine, raw_unit, raw_values
from jaxq._kernels.operations import Problem
from jaxq._kernels.pallas import backends
from jaxq._kernels.pallas.backends import (
    Backend,
    backend_for,
    group_of,
    has_mosaic_gpu,
    power_of_two_tile,
)
from jaxq._kernels.pallas.mosaic_gpu import launch, plgpu
from jaxq._numerics import blocks, coding, packing
from jaxq._numerics.meshes import shape_of
from jaxq._numerics.platforms import cuda_capability
from jaxq._qarray.qarray import QArray, leaves_of, with_dtype, with_leaves
from jaxq.dtypes import _float32 as f32

_SMALLEST_GROUP_BYTES = 8  # the width of a tile of `wgmma`'s registers
_MMA_TILE_WIDTH = 16
_FEW_ROWS = 64
_STAGED_ROWS = 32
# Enough blocks to keep several loads in flight on each multiprocessor of a large GPU.
_BLOCKS = 2048

_GroupScales = list[dict[str, jax.Array]]  # each side leaf's vector of channels, for each group


class Tiling(NamedTuple):
    rows: int
    channels: int  # for each warpgroup
    depth: int  # the bytes of each channel in one step
    stages: int
    warpgroups: int = 1  # that share the activations. With several, an extra one does the copies
    splits: int = 1  # the blocks that share one sum


def why_not(problem: Problem) -> str | None:
    if not has_mosaic_gpu():
        return "Mosaic GPU needs JAX 0.11.2 or later"
    if reason := backends.why_not(problem):
        return reason
    bits = element_of(problem.w.format).bits
    if packing.bytes_per_run(bits) > 1:
        return "Mosaic GPU takes codes of 1, 2, 4 or 8 bits"
    if backends.sizes(problem).group * bits < 8 * _SMALLEST_GROUP_BYTES:
        return f"Mosaic GPU takes groups in multiples of {8 * _SMALLEST_GROUP_BYTES // bits}"
    return None


def tilings(problem: Problem, backend: Backend | None = None) -> list[Tiling]:
    """The first is the default."""
    backend = backend or backend_for(problem.platform)
    rows, length, channels, _ = backends.sizes(problem)
    run = packing.codes_per_run(element_of(problem.w.format).bits)
    inputs = run * _arithmetic(problem).x_pieces  # in shared memory, for each row and each byte
    if rows > _FEW_ROWS and inputs <= 2 and backend.is_hopper:
        return [Tiling(256, 64, 64, 2, 2), Tiling(128, 128, 64, 3, 2), Tiling(128, 64, 64, 2)]
    shortest = 8 if backend.is_hopper else max(32 // run, 8)  # `cp.async` needs 4 KB
    tallest = min(pl.next_power_of_2(128 // inputs + 1) // 2, _FEW_ROWS)
    tall = power_of_two_tile(rows, shortest, max(tallest, shortest))
    if rows > _FEW_ROWS:
        return [Tiling(tall, width, 64, 2) for width in (64, 128)]
    found = []
    for width, depth, programs in itertools.product((64, 128), (64, 128), (_BLOCKS, _BLOCKS // 4)):
        if length % (depth * run) or max(width, tall * inputs, 32 * run) * depth > 8192:
            depth = 64
        steps, wanted = -(-length // (depth * run)), -(-programs * width // channels)
        splits = max(n for n in range(1, min(wanted, 8, -(-steps // 4)) + 1) if steps % n == 0)
        found.append(Tiling(tall, width, depth, 3 + (tall * inputs <= 32), splits=splits))
    return list(dict.fromkeys(found))


def run(problem: Problem, x: jax.Array, w: QArray, backend: Backend | None = None) -> jax.Array:
    backend = backend or backend_for(problem.platform)
    tiling = problem.tiling or tilings(problem, backend)[0]
    form = functools.partial(_matmul, backend, tiling, _arithmetic(problem), problem.op.dtype)
    return backends.for_each_matrix(form, problem, x, with_dtype(w, problem.weight_dtype))


class _Arithmetic(NamedTuple):
    """Registers cannot feed float32 to `wgmma`, so a wide operand is a sum of bfloat16 pieces."""

    dtype: Any
    x_pieces: int = 1
    w_pieces: int = 1


def _arithmetic(problem: Problem) -> _Arithmetic:
    dtypes = problem.x.dtype, problem.weight_dtype
    if problem.operand_dtype == jnp.bfloat16:
        return _Arithmetic(jnp.bfloat16)
    if dtypes == (jnp.float16, jnp.float16):
        return _Arithmetic(jnp.float16)
    # Two pieces are already finer than TF32, which is what a GPU gives float32 by default.
    pieces = {"bfloat16": 1, "float16": 2, "float32": 3 if problem.is_precise else 2}
    return _Arithmetic(jnp.bfloat16, *(pieces[dtype.name] for dtype in dtypes))


def _split(x: jax.Array, count: int, dtype: Any) -> list[jax.Array]:
    pieces = []
    for _ in range(count - 1):  # XLA would drop a pair of casts
        pieces.append(f32.from_bits(f32.to_bits(x.astype(jnp.float32)) & -0x10000))
        x = x.astype(jnp.float32) - pieces[-1]
    return [piece.astype(dtype) for piece in (*pieces, x)]


def _matmul(
    backend: Backend,
    tiling: Tiling,
    arithmetic: _Arithmetic,
    dtype: Any,
    x: jax.Array,
    q: QArray,
    axis: int,
) -> jax.Array:
    """x [rows, K] times the matrix `q`, whose `axis` is K."""
    rows, channels, data, grids = len(x), q.shape[1 - axis], leaves_of(q).data, leaves_of(q).side
    run = packing.codes_per_run(element_of(q.format).bits)
    width = tiling.channels * tiling.warpgroups
    x = _padded(x, (tiling.rows, tiling.depth * run))
    x = x.reshape(len(x), -1, tiling.depth, run).mT.reshape(x.shape)
    data = _padded(data, (width, tiling.depth) if axis else (tiling.depth, width))
    padded = data.shape[1 - axis]

    def per_channel(grid: jax.Array) -> jax.Array:
        if grid.size == 1:
            return grid
        block = [1 if a == axis else q.block_shape[a] for a in range(2)]
        shape = [grid.shape[a] if a == axis else channels for a in range(2)]
        grid = blocks.spread(grid, tuple(block), tuple(shape))
        return _padded(grid, (padded, 1) if axis else (1, padded))

    steps = data.shape[axis] // tiling.depth // tiling.splits
    final = tiling.splits == 1 and dtype in (arithmetic.dtype, jnp.float32)
    options = {"num_threads": tiling.warpgroups + 1, "thread_name": "warpgroup"}
    stored = jnp.dtype(dtype if final else jnp.float32)
    # Rows of the staged sums are 16 bytes too long, so that a column spans the banks.
    staged = (
        tiling.warpgroups,
        min(tiling.rows, _STAGED_ROWS),
        tiling.channels + 16 // stored.itemsize,
    )
    transposing = tiling.warpgroups, tiling.depth, tiling.channels
    scratch = (
        plgpu.SMEM(staged, stored),
        plgpu.SMEM(transposing, jnp.int16, transforms=_swizzled(128, 2)),
    )
    (y,) = launch(
        backend,
        _Kernel(backend, tiling, arithmetic, shape_of(q), axis, steps),
        [data, _split(x, arithmetic.x_pieces, arithmetic.dtype), jax.tree.map(per_channel, grids)],
        [jax.ShapeDtypeStruct((tiling.splits, len(x), padded), stored)],
        (tiling.splits, padded // width, len(x) // tiling.rows),
        scratch[:1] if axis else scratch,
        **options if tiling.warpgroups > 1 else {},
    )
    return y[:, :rows, :channels].sum(0, dtype=y.dtype).astype(dtype)


def _padded(x: jax.Array, tile: Sequence[int]) -> jax.Array:
    return jnp.pad(x, [(0, -length % size) for length, size in zip(x.shape, tile, strict=True)])


def _swizzled(swizzle: int, itemsize: int) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)


def _store_transposed(result: Any, total: jax.Array, staged: Any) -> None:
    """Through shared memory, a few rows at a time, so that global memory gets whole rows."""
    count, in_rows = staged.shape[0], plgpu.Layout.WG_STRIDED(staged.shape, 4)
    for row in range(0, result.shape[0], count):
        piece = total[:, row : row + count]
        staged.T[...] = plgpu.layout_cast(piece, plgpu.Layout.WGMMA_TRANSPOSED)
        result[row : row + count] = plgpu.load(staged, layout=in_rows, optimized=False)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    backend: Backend
    tiling: Tiling
    arithmetic: _Arithmetic
    q: QArray  # abstract
    axis: int
    steps: int

    def __call__(
        self,
        place: Sequence[Any],
        data: Any,
        xs: Any,
        grids: Any,
        y: Any,
        staged: Any,
        transposing: Any = None,
    ) -> None:
        (split, channel_tile, row_tile), tiling = place, self.tiling
        warpgroup = lax.axis_index("warpgroup") if tiling.warpgroups > 1 else 0
        width = tiling.channels
        own = pl.ds(warpgroup * width, width)
        channels = pl.ds((channel_tile * tiling.warpgroups + warpgroup) * width, width)
        first = split * self.steps
        accumulator: list[Any] = []
        decoder = _TileDecoder(self.q, self.axis, tiling.channels, tiling.depth, self._layout)

        def load_bytes(tile: Any) -> jax.Array:
            if self.axis:
                return plgpu.load(tile.at[own], layout=self._layout)
            wide = transposing.at[warpgroup]  # `ldmatrix` can transpose only 16-bit numbers
            wide[...] = plgpu.load(tile.at[:, own], layout=plgpu.Layout.WGMMA).astype(jnp.int16)
            return plgpu.load(wide.T, layout=self._layout)

        def step(indices: Any, tile: Any, *rest: Any) -> Any:
            *x_tiles, (scales, total) = rest
            ahead = decoder.load_scales(grids, channels, first + indices[0] + 1)
            w = decoder.weights(load_bytes(tile), scales)
            total = self._accumulate(accumulator[0] if accumulator else total, w, x_tiles)
            if cuda_capability() >= (9, 0):
                plgpu.commit_smem()  # orders these reads before TMA's next write
            return ahead, total

        def compute(pipeline: Callable[..., Any]) -> None:
            scales, shape = decoder.load_scales(grids, channels, first), (width, tiling.rows)

            def on_hopper(total: Any) -> jax.Array:
                accumulator.append(total)
                pipeline((scales, None))
                return total[...]

            if self.backend.is_hopper:
                total = pl.run_scoped(on_hopper, plgpu.ACC(shape, jnp.float32))
            else:
                zeros = jnp.zeros(shape, jnp.float32)
                layout = plgpu.Layout.MMA_ACC(self.arithmetic.dtype)
                _, total = pipeline((scales, plgpu.layout_cast(zeros, layout)))
            result = y.at[split, pl.ds(row_tile * tiling.rows, tiling.rows), channels]
            _store_transposed(result, total.astype(y.dtype), staged.at[warpgroup, :, :width])

        options = {
            "grid": (self.steps,),
            "in_specs": self._tiles(first, channel_tile, row_tile),
            "max_concurrent_steps": tiling.stages,
        }
        if tiling.warpgroups == 1:
            compute(lambda carry: plgpu.emit_pipeline(step, init_carry=carry, **options)(data, *xs))
        else:
            plgpu.emit_pipeline_warp_specialized(
                step,
                memory_registers=40,
                wg_axis="warpgroup",
                num_compute_wgs=tiling.warpgroups,
                compute_context=compute,
                **options,
            )(data, *xs)

    @property
    def _layout(self) -> Any:
        """The register layout of the tensor cores' left operand."""
        layouts = plgpu.Layout
        return layouts.WGMMA if self.backend.is_hopper else layouts.MMA_LHS(self.arithmetic.dtype)

    def _tiles(self, first: Any, channel_tile: Any, row_tile: Any) -> list[Any]:
        tiling, order = self.tiling, 1 if self.axis else -1
        inputs = tiling.depth * packing.codes_per_run(element_of(self.q.format).bits)
        data = plgpu.BlockSpec(
            (tiling.channels * tiling.warpgroups, tiling.depth)[::order],
            lambda step: (channel_tile, first + step)[::order],
            transforms=_swizzled(tiling.depth if self.axis else tiling.channels, 1),
        )
        x = plgpu.BlockSpec(
            (tiling.rows, inputs),
            lambda step: (row_tile, first + step),
            transforms=_swizzled(128, 2),
        )
        return [data, *[x] * self.arithmetic.x_pieces]

    def _accumulate(self, total: Any, w: jax.Array, x_tiles: Sequence[Any]) -> jax.Array | None:
        """On Hopper it adds to the accumulator in place. Elsewhere it returns the new sum."""
        dtype, x_pieces, w_pieces = self.arithmetic
        pairs = [
            (piece, x_tile.T)
            for i, piece in enumerate(_split(w, w_pieces, dtype))
            for x_tile in x_tiles[: max(x_pieces, w_pieces) - i]  # the rest are negligible
        ]
        if self.backend.is_hopper:
            for pair in pairs:
                plgpu.wgmma(total, *pair)
            plgpu.wgmma_wait(0)  # before the pipeline overwrites the tiles
            return None
        for left, tile in pairs:
            right = plgpu.load(tile, layout=plgpu.Layout.MMA_RHS(dtype))
            if self.backend.interpret:  # which has no `mma`
                total += jnp.dot(left, right, preferred_element_type=jnp.float32)
            else:
                total = plgpu.mma(total, left, right)
        return total


@dataclasses.dataclass(frozen=True)
class _TileDecoder:
    """For tiles of [channels, depth] bytes in `layout`, from an abstract `q` whose `axis` is K."""

    q: QArray
    axis: int
    channels: int
    depth: int
    layout: Any

    def load_scales(self, grids: dict[str, Any], channels: Any, step: Any) -> _GroupScales:
        """Straight from global memory, since their tiles are too small and ragged for TMA."""

        def load(grid: Any, start: Any) -> jax.Array:
            layout, block = self.layout.reduce(1), jnp.int32(self.q.block_shape[self.axis])
            if grid.size == 1:
                return plgpu.layout_cast(jnp.full(self.channels, grid[0, 0]), layout)
            index = jnp.minimum(lax.div(start, block), grid.shape[self.axis] - 1)
            vector = grid.at[channels, index] if self.axis else grid.at[index, channels]
            return plgpu.load(vector, layout=layout, optimized=False)

        first, found = jnp.int32(step) * self.depth, []
        for byte in range(0, self.depth, self._group_bytes):
            start = (first + byte) * self._run
            changing = {n: g for n, g in grids.items() if not byte or g.shape[self.axis] > 1}
            found.append({name: load(grid, start) for name, grid in changing.items()})
        return found

    def weights(self, data: jax.Array, scales: _GroupScales) -> jax.Array:
        """The first code of every byte, then the second, and so on."""
        element = element_of(self.q.format)
        unit = (
            raw_unit(element)
            if element.floating and not _has_hardware_cast(element)
            else element.unit
        )
        groups = [affine(with_leaves(self.q, **scales[0] | group), unit) for group in scales]
        grids = jax.tree.map(self._spread, *groups)
        planes = [grids.apply(_values(data, place, element)) for place in range(self._run)]
        return jnp.concatenate(planes, 1).astype(self.q.dtype)

    @property
    def _run(self) -> int:
        return packing.codes_per_run(element_of(self.q.format).bits)

    @property
    def _group_bytes(self) -> int:
        return min(group_of(self.q, self.axis) // self._run, self.depth)

    def _spread(self, *vectors: jax.Array) -> jax.Array:
        """Each group's vector over its columns. The broadcast copies no data."""
        is_narrow = self._group_bytes < _MMA_TILE_WIDTH and self.layout != plgpu.Layout.WGMMA
        shape = self.channels, _MMA_TILE_WIDTH if is_narrow else self._group_bytes

        def columns(vector: jax.Array) -> jax.Array:
            vector = plgpu.layout_cast(vector, self.layout.reduce(1))
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [0]), self.layout)

        pieces = list(map(columns, vectors))
        if is_narrow:
            column = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 1), self.layout)
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [jnp.where(column < self._group_bytes, *pair) for pair in pairs]
        return jnp.concatenate(pieces, 1)


def _has_hardware_cast(element: Element) -> bool:
    return element.name in ("float8_e4m3fn", "float8_e5m2") and cuda_capability() >= (9, 0)


def _values(data: jax.Array, place: int, element: Element) -> jax.Array:
    """Decodes the code at one place in each byte. Floats come out divided by `raw_unit`."""
    if _has_hardware_cast(element):
        return lax.bitcast_convert_type(data.astype(jnp.uint8), element.name).astype(jnp.float32)
    shift, data = place * element.bits, data.astype(jnp.int32)
    if element.name == "float4_e2m1fn":  # as `raw_values`, in the 32-bit operations that a GPU has
        half = (data << 28 - shift) >> 19 & 0x8E00
        return lax.bitcast_convert_type(half.astype(jnp.int16), jnp.float16).astype(jnp.float32)
    if element.floating:
        return raw_values((data << 8 - element.bits - shift).astype(jnp.int8), element)
    if element.table:
        return coding.decode(data >> shift, element)
    # Converting an integer is slow. Under this exponent, the code's last bit is worth one.
    exponent, bias = f32.MANTISSA_BITS - shift, -element.lowest
    anchor = (f32.BIAS + exponent) << f32.MANTISSA_BITS | bias << shift
    mask = (1 << element.bits) - 1 << shift
    return f32.from_bits(data & mask ^ anchor) - (2.0**exponent + bias)
