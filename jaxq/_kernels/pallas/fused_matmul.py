"""The fused matmul for a TPU and for Triton, which decodes a packed matrix one tile at a time.

Interleaving the codes of a run would shuffle every weight. Instead each place in a run gets a
product of its own, with the activations that belong to it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._kernels.decode import affine, raw_unit, raw_values
from jaxq._kernels.operations import Problem
from jaxq._kernels.pallas import backends
from jaxq._kernels.pallas.backends import (
    Backend,
    backend_for,
    has_triton,
    power_of_two_tile,
)
from jaxq._kernels.pallas.launch import Program, Tiled, launch
from jaxq._numerics import blocks, coding, packing
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, with_dtype, with_leaves

# Enough programs to keep several loads in flight on each multiprocessor of a large GPU.
_PROGRAMS = 512


class Tiling(NamedTuple):
    rows: int
    depth: int  # along the contracted axis
    channels: int
    group: int  # how many consecutive inputs the kernel gives one scale
    warps: int = 4
    splits: int = 1  # the programs that share one sum


def why_not(problem: Problem) -> str | None:
    if problem.platform == "cuda" and not has_triton():
        return f"JAX {jax.__version__} has no Triton"
    return backends.why_not(problem)


def run(problem: Problem, x: jax.Array, w: QArray, backend: Backend | None = None) -> jax.Array:
    backend, op = backend or _backend(problem), problem.op
    tiling = problem.tiling or tilings(problem, backend)[0]
    w = with_dtype(w, problem.weight_dtype)
    form = functools.partial(_fused_dot, backend, tiling, _precision(problem), op.dtype)
    return backends.for_each_matrix(form, problem, x.astype(problem.operand_dtype), w)


def _precision(problem: Problem) -> lax.Precision:
    """Mosaic has only these two, and no algorithms. One pass is exact for bfloat16."""
    one_pass = problem.op.precision is lax.DotAlgorithmPreset.BF16_BF16_F32
    is_fast = not problem.is_precise or one_pass or problem.operand_dtype == jnp.bfloat16
    return lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST


def _backend(problem: Problem) -> Backend:
    backend = backend_for(problem.platform)
    return backend if backend.name == "tpu" else dataclasses.replace(backend, name="triton")


def _fused_dot(
    backend: Backend, tiling: Tiling, precision: Any, dtype: Any, x: jax.Array, q: QArray, axis: int
) -> jax.Array:
    """x [rows, K] times the matrix `q`, whose `axis` is K, accumulated in float32."""
    on_tpu, element = backend.name == "tpu", element_of(q.format)
    x = x.astype(jnp.float32) if on_tpu and x.dtype == jnp.float16 else x
    has_dtype = q.dtype != jnp.float16 or not on_tpu or backend.interpret
    rounded_to = q.dtype if has_dtype else jnp.float32
    (rows, length), channels = x.shape, q.shape[1 - axis]
    run = packing.codes_per_run(element.bits)
    steps = -(-length // tiling.depth) // tiling.splits

    def of_weight(row: Any, channel: Any, split: Any, step: Any) -> tuple[Any, Any, Any]:
        return 0, split * steps + step, channel

    def per_group(grid: jax.Array) -> Tiled:
        shape = [-(-n // tiling.group) if a == axis else n for a, n in enumerate(q.shape)]
        block = [-(-n // tiling.group) if a == axis else n for a, n in enumerate(q.block_shape)]
        grid = blocks.spread(grid, tuple(block), tuple(shape))
        tile = tiling.depth // tiling.group, tiling.channels
        if on_tpu:  # it needs the channels last, no float16, and 32 bytes down each column
            if grid.dtype == jnp.float16 or tile[0] * grid.dtype.itemsize < 32:
                grid = grid.astype(jnp.float32 if grid.dtype.itemsize > 1 else jnp.int32)
            grid = grid.T if axis else grid
        return Tiled(grid[None], tile, of_weight, flipped=bool(axis) and not on_tpu)

    def side_leaf(leaf: jax.Array) -> Tiled:
        if leaf.size == 1 and leaf.shape != structure.grid_shape(q):
            return Tiled(leaf[None], (1, 1), lambda *_: (0, 0, 0))
        return per_group(jnp.broadcast_to(leaf, structure.grid_shape(q)))

    def of_place(place: int) -> Tiled:
        tile = tiling.rows, tiling.depth // run
        return Tiled(by_place, tile, lambda row, _, split, step: (place, row, split * steps + step))

    def body(data: Sequence[jax.Array], *tiles: jax.Array) -> list[jax.Array]:
        parts = dict(zip(grids, tiles[run:], strict=True))
        total = None
        for place, xs in enumerate(tiles[:run]):
            w = _weights(data, place, q, parts, on_tpu).astype(rounded_to).astype(xs.dtype)
            # Tensor cores take only their left operand from registers, where the weights are.
            left, right, axes = (xs, w, ((1,), (0,))) if on_tpu else (w, xs, ((0,), (1,)))
            y = lax.dot_general(left, right, (axes, ((), ())), precision, jnp.float32)
            total = y if total is None else total + y
        assert total is not None
        return [total]

    by_place = jnp.pad(x, ((0, 0), (0, -length % run))).reshape(rows, -1, run).transpose(2, 0, 1)
    grids = {name: side_leaf(leaf) for name, leaf in leaves_of(q).side.items()}
    data_tile = tiling.depth // run, tiling.channels
    run_bytes = packing.bytes_per_run(element.bits)
    final = tiling.splits == 1 and dtype in (x.dtype, jnp.float32)
    sums = jax.ShapeDtypeStruct((tiling.splits, rows, channels), dtype if final else jnp.float32)
    if on_tpu:
        output = Tiled(sums, (tiling.rows, tiling.channels), lambda r, c, s, _: (s, r, c))
    else:
        output = Tiled(sums, (tiling.channels, tiling.rows), lambda r, c, s, _: (s, c, r), True)
    program = Program(
        body,
        (-(-rows // tiling.rows), -(-channels // tiling.channels), tiling.splits, steps),
        [
            Tiled(leaves_of(q).data[None], data_tile, of_weight, bool(axis), run_bytes),
            *map(of_place, range(run)),
            *grids.values(),
        ],
        [output],
        summed=True,
        warps=tiling.warps,
    )
    (y,) = launch(backend, program, "fused_matmul")
    return y[0] if final else y.sum(0).astype(dtype)


def _weights(
    data: Sequence[jax.Array], place: int, q: QArray, parts: dict[str, jax.Array], on_tpu: bool
) -> jax.Array:
    """The float32 weights at one place in each run of a tile."""
    element = element_of(q.format)
    if element.floating and not on_tpu:  # a GPU widens float16 in one instruction
        top = packing.run_field(data, place * element.bits, element.bits, to=8 - element.bits)
        values, unit = raw_values(top.astype(jnp.int8), element), raw_unit(element)
    else:
        codes = packing.run_field(data, place * element.bits, element.bits)
        values, unit = coding.decode(codes & (1 << element.bits) - 1, element), 1.0
    groups = with_leaves(q, **{name: part[:, None] for name, part in parts.items()})
    by_group = values.reshape(len(parts["scale"]), -1, values.shape[1])
    return affine(groups, unit, through_float16=False).apply(by_group).reshape(values.shape)


def tilings(problem: Problem, backend: Backend | None = None) -> list[Tiling]:
    """The first is the default."""
    first = _default_tiling(problem, backend or _backend(problem))
    others = {"channels": 2 * first.channels}, {"rows": max(first.rows // 2, 16)}, {"splits": 1}
    return list(dict.fromkeys([first, *(first._replace(**change) for change in others)]))


def _default_tiling(problem: Problem, backend: Backend) -> Tiling:
    rows, length, channels, group = backends.sizes(problem)
    run = packing.codes_per_run(element_of(problem.w.format).bits)
    itemsize = problem.operand_dtype.itemsize
    if backend.name == "tpu":  # each stored tile must be a multiple of (8, 128)
        depth = power_of_two_tile(length, max(128 * run, 256), 1024)
        width = power_of_two_tile(channels, 128, 512)
        return Tiling(power_of_two_tile(rows, 16, 256), depth, width, min(group, depth // 8))
    if rows > 64:
        # Tall tiles decode each weight fewer times, as far as shared memory allows.
        tallest = (512 if backend.is_hopper else 256) // itemsize
        depth = max(64, 16 * run)
        tallest = tallest * 64 // depth
        return Tiling(power_of_two_tile(rows, 16, tallest), depth, 128, min(group, depth), warps=8)
    # Few rows only wait for memory, so the sum is split until the whole GPU is reading.
    depth = power_of_two_tile(length, 16 * run, max(256 // itemsize, 16 * run))
    steps, wanted = -(-length // depth), -(-_PROGRAMS // -(-channels // 64))
    splits = max(n for n in range(1, min(wanted, 8) + 1) if steps % n == 0)
    return Tiling(power_of_two_tile(rows, 16, 64), depth, 64, min(group, depth), splits=splits)
