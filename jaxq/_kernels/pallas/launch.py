"""Runs a pure function of tiles over a grid, on a TPU or through Triton.

The launchers deal with ragged edges, orientation and runs of bytes, so that one body serves both.
A body sees integers as int32, and zeros beyond an array's edge.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxq._kernels.pallas.backends import Backend
from jaxq._numerics.blocks import Shape

Body = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A stack of matrices, and how it is cut.

    Attributes:
        array: The stack. For an output, its shape and dtype.
        shape: The tile's shape in the body.
        index: From a place in the grid to (matrix, tile row, tile column), as the body sees them.
        flipped: Whether the matrices are stored transposed.
        run_bytes: If set, each row of the tile is this many stored rows, and the body deals in a
            list with a tile for each.
    """

    array: Any
    shape: tuple[int, int]
    index: Callable[..., tuple[Any, Any, Any]]
    flipped: bool = False
    run_bytes: int = 0

    def stored(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.flipped else (row, column)

    @property
    def extents(self) -> tuple[int, int]:
        """The stored rows and columns in one tile, as the body is oriented."""
        return self.shape[0] * max(self.run_bytes, 1), self.shape[1]

    def steps(self, axis: int) -> jax.Array:
        """Each entry's index along one of the body's axes, in a tile as it is stored."""
        return lax.broadcasted_iota(jnp.int32, self.stored(*self.shape), axis ^ self.flipped)

    def inside(self, place: Sequence[Any], byte: int = 0) -> jax.Array | None:
        """Which entries of a tile lie within the array, as stored. None if all always do."""
        _, *corner = self.index(*place)
        masks = []
        for axis, length in enumerate(self.stored(*self.array.shape[1:])):
            if length % self.extents[axis]:
                steps = self.steps(axis)
                steps = steps if axis else steps * max(self.run_bytes, 1) + byte
                masks.append(steps < length - corner[axis] * self.extents[axis])
        return functools.reduce(operator.and_, masks) if masks else None


def launch(
    backend: Backend,
    body: Body,
    grid: Shape,
    inputs: Sequence[Tiled],
    outputs: Sequence[Tiled],
    *,
    name: str,
    summed: bool = False,
    warps: int = 4,
) -> list[jax.Array]:
    """With `summed`, the results are added up in float32 along the grid's last axis."""
    arrays, result_type = alike([tiled.array for tiled in inputs])
    form = _on_tpu if backend.name == "tpu" else _on_triton
    kernel, options = form(body, grid, inputs, outputs, summed, warps)
    out_shape = [result_type(tiled.array) for tiled in outputs]
    call = pl.pallas_call(kernel, out_shape, interpret=backend.interpret, name=name, **options)
    return call(*arrays)


def alike(arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Callable[[Any], Any]]:
    """Under `shard_map`, a kernel's operands and results must all vary over the same axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    cast = [
        lax.pcast(x, tuple(every - axes), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]
    kind = jax.typeof(cast[0]).manual_axis_type
    return cast, lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=kind)


def power_of_two_tile(length: int, smallest: int, largest: int) -> int:
    return min(max(pl.next_power_of_2(length), smallest), largest)


def _widened(tile: jax.Array) -> jax.Array:
    return tile.astype(jnp.int32) if jnp.issubdtype(tile.dtype, jnp.integer) else tile


def _on_tpu(
    body: Body,
    grid: Shape,
    inputs: Sequence[Tiled],
    outputs: Sequence[Tiled],
    summed: bool,
    warps: int,
) -> tuple[Callable[..., None], dict[str, Any]]:
    from jax.experimental.pallas import tpu as pltpu

    def read(ref: Any, tiled: Tiled, place: Sequence[Any]) -> Any:
        tile = _widened(ref[...])
        whole = dataclasses.replace(tiled, shape=tiled.extents, run_bytes=0)
        if (inside := whole.inside(place)) is not None:
            tile = jnp.where(inside, tile, 0)
        tile = tile.T if tiled.flipped else tile
        if tiled.run_bytes < 2:
            return [tile] if tiled.run_bytes else tile
        runs = tile.reshape(-1, tiled.run_bytes, tiled.shape[1])
        return [runs[:, byte] for byte in range(tiled.run_bytes)]

    def as_stored(tile: Any, tiled: Tiled) -> jax.Array:
        if tiled.run_bytes:
            tile = jnp.stack(tile, 1).reshape(tiled.extents) if len(tile) > 1 else tile[0]
        return (tile.T if tiled.flipped else tile).astype(tiled.array.dtype)

    def kernel(*refs: Any) -> None:
        place = [pl.program_id(axis) for axis in range(len(grid))]
        tiles = body(*(read(ref, tiled, place) for ref, tiled in zip(refs, inputs, strict=False)))
        for i, (tile, tiled) in enumerate(zip(tiles, outputs, strict=True)):
            if summed:
                total = refs[len(inputs) + len(outputs) + i]
                tile = total[...] = jnp.where(place[-1] == 0, 0, total[...]) + tile
            refs[len(inputs) + i][...] = as_stored(tile, tiled)

    def spec(tiled: Tiled) -> pl.BlockSpec:
        def index(*place: Any) -> tuple[Any, ...]:
            matrix, *corner = tiled.index(*place)
            return tuple(map(jnp.int32, (matrix, *tiled.stored(*corner))))

        return pl.BlockSpec((None, *tiled.stored(*tiled.extents)), index)

    order: Any = ("parallel",) * (len(grid) - 1) + ("arbitrary" if summed else "parallel",)
    return kernel, {
        "grid": grid,
        "in_specs": list(map(spec, inputs)),
        "out_specs": list(map(spec, outputs)),
        "scratch_shapes": [pltpu.VMEM(tiled.shape, jnp.float32) for tiled in outputs if summed],
        "compiler_params": pltpu.CompilerParams(dimension_semantics=order),
    }


def _on_triton(
    body: Body,
    grid: Shape,
    inputs: Sequence[Tiled],
    outputs: Sequence[Tiled],
    summed: bool,
    warps: int,
) -> tuple[Callable[..., None], dict[str, Any]]:
    from jax.experimental.pallas import triton as pltriton

    def window(ref: Any, tiled: Tiled, place: Sequence[Any], byte: int) -> Any:
        (matrix, row, column), (height, width) = tiled.index(*place), tiled.extents
        rows: Any = pl.ds(row * height, height)
        columns: Any = pl.ds(column * width, width)
        if tiled.run_bytes > 1:  # the interpreter has no strided slices
            rows = tiled.steps(0) * tiled.run_bytes + row * height + byte
            columns = tiled.steps(1) + column * width
        return ref.at[(jnp.int32(matrix), *tiled.stored(rows, columns))]

    def read(ref: Any, tiled: Tiled, place: Sequence[Any]) -> Any:
        tiles = []
        for byte in range(max(tiled.run_bytes, 1)):
            inside = tiled.inside(place, byte)
            masked: Any = {} if inside is None else {"mask": inside, "other": 0}
            tile = _widened(pltriton.load(window(ref, tiled, place, byte), **masked))
            tiles.append(tile.T if tiled.flipped else tile)
        return tiles if tiled.run_bytes else tiles[0]

    def kernel(*refs: Any) -> None:
        def results(*place: Any) -> Sequence[Any]:
            return body(*(read(r, tiled, place) for r, tiled in zip(refs, inputs, strict=False)))

        def add(step: Any, totals: Any) -> Any:
            return list(map(operator.add, totals, results(*place[:-1], step)))

        place: list[Any] = [pl.program_id(axis) for axis in range(len(grid) - summed)]
        if summed:  # programs run in no order, so each one loops
            place.append(0)
            zeros = [jnp.zeros(tiled.shape, jnp.float32) for tiled in outputs]
            tiles = lax.fori_loop(jnp.int32(0), jnp.int32(grid[-1]), add, zeros)
        else:
            tiles = results(*place)
        for ref, result, tiled in zip(refs[len(inputs) :], tiles, outputs, strict=True):
            for byte, tile in enumerate(result if tiled.run_bytes else [result]):
                tile = (tile.T if tiled.flipped else tile).astype(tiled.array.dtype)
                inside = tiled.inside(place, byte)
                pltriton.store(window(ref, tiled, place, byte), tile, mask=inside)

    params = pltriton.CompilerParams(num_warps=warps, num_stages=3 if summed else 1)
    return kernel, {"grid": grid[: len(grid) - summed], "compiler_params": params}
