"""A program in Triton, which loads and stores each tile under a mask."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxq._kernels.pallas.backends import Program, Tiled, widened


def as_kernel(program: Program) -> tuple[Callable[..., None], dict[str, Any]]:
    """The kernel, and the options that `pallas_call` needs for it."""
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
            tile = widened(pltriton.load(window(ref, tiled, place, byte), **masked))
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
