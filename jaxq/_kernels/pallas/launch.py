"""Runs a pure function of tiles over a grid, on a TPU or through Triton.

The launchers deal with ragged edges, orientation and runs of bytes, so that one body serves both.
A body sees integers as int32, and zeros beyond an array's edge.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq._kernels.pallas.backends import Backend
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import match_varying_axes, varying_as


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A stack of matrices, and how it is cut.

    Attributes:
        array: The stack. For an output, its shape and dtype.
        shape: The tile's shape in the body.
        index: From a place in the grid to (matrix, tile row, tile column), as the body sees them.
        flipped: Whether the matrices are stored transposed.
        run_bytes: For packed codes, the bytes in a run. Each row of the tile is then this many
            stored rows, and the body takes or returns a list with a tile for each byte.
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
        """How many stored entries a tile covers, along each of the body's axes."""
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


class Program(NamedTuple):
    """`body` maps the inputs' tiles to the outputs', at each place in the grid.

    With `summed`, its results are added up in float32 along the grid's last axis.
    """

    body: Callable[..., Sequence[Any]]
    grid: Shape
    inputs: Sequence[Tiled]
    outputs: Sequence[Tiled]
    summed: bool = False
    warps: int = 4


def launch(backend: Backend, program: Program, name: str) -> list[jax.Array]:
    arrays = match_varying_axes([tiled.array for tiled in program.inputs])
    kernel, options = (_tpu_kernel if backend.name == "tpu" else _triton_kernel)(program)
    out_shape = [varying_as(arrays[0], tiled.array) for tiled in program.outputs]
    call = pl.pallas_call(kernel, out_shape, interpret=backend.interpret, name=name, **options)
    return call(*arrays)


def _tpu_kernel(program: Program) -> tuple[Callable[..., None], dict[str, Any]]:
    """The kernel, and the options that `pallas_call` needs for it. A pipeline loads the tiles."""
    body, grid, inputs, outputs, summed, _ = program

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


def _triton_kernel(program: Program) -> tuple[Callable[..., None], dict[str, Any]]:
    """As `_tpu_kernel`. Each tile is loaded and stored under a mask."""
    from jax.experimental.pallas import triton as pltriton  # JAX 0.12.2 has none

    body, grid, inputs, outputs, summed, warps = program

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


def _widened(tile: jax.Array) -> jax.Array:
    return tile.astype(jnp.int32) if jnp.issubdtype(tile.dtype, jnp.integer) else tile
