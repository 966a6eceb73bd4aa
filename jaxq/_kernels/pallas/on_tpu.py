"""A program on a TPU, whose pipeline brings each tile in."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxq._kernels.pallas.backends import Program, Tiled, widened


def as_kernel(program: Program) -> tuple[Callable[..., None], dict[str, Any]]:
    """The kernel, and the options that `pallas_call` needs for it."""
    body, grid, inputs, outputs, summed, _ = program

    def read(ref: Any, tiled: Tiled, place: Sequence[Any]) -> Any:
        tile = widened(ref[...])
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
