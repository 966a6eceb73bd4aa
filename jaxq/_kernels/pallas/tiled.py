"""How a kernel's operands are cut into tiles."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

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


class Program(NamedTuple):
    """`body` maps the inputs' tiles to the outputs', at each place in the grid.

    With `summed`, its results are added up in float32 along the grid's last axis.
    """

    body: Body
    grid: Shape
    inputs: Sequence[Tiled]
    outputs: Sequence[Tiled]
    summed: bool = False
    warps: int = 4


def power_of_two_tile(length: int, smallest: int, largest: int) -> int:
    return min(max(pl.next_power_of_2(length), smallest), largest)


def widened(tile: jax.Array) -> jax.Array:
    return tile.astype(jnp.int32) if jnp.issubdtype(tile.dtype, jnp.integer) else tile
