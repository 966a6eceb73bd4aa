"""Where a layer or an expert lies in its stack, so that a kernel can read it without a copy."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._qarray import structure
from jaxq._qarray.leaves import SHARED, Leaves
from jaxq._qarray.qarray import QArray, leaves_of, source_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """The source of a QArray whose leaves are each, byte for byte, `stack[index]`.

    It only offers another way to the same numbers, so it has no derivative and may be dropped.
    XLA removes whichever of the two a kernel does not read.

    Attributes:
        stack: The leaves that were indexed, as [pieces, size]. None of them is shared.
        index: int32, of any shape. It is negative for a piece that was filled with NaN.
        is_packed: Whether the stack's codes are packed, rather than one to a byte.
        outer: The stack's shape, as the model holds it, without the last two axes.
    """

    stack: Leaves
    index: jax.Array
    is_packed: bool = dataclasses.field(metadata={"static": True})
    outer: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def matrices(self, stored: Leaves, is_packed: bool) -> tuple[Leaves, jax.Array] | None:
        """For leaves [count, rows, columns]: the stack's, shaped alike, and `count` indices."""
        per_piece, rest = divmod(len(stored.data), self.index.size)
        sizes = {name: leaf.size for name, leaf in stored.present.items()}
        own = {name: x.shape[1] * self.index.size for name, x in self.stack.present.items()}
        # A reshape may have joined the pieces, or unpacked the codes.
        if rest or sizes != own or is_packed != self.is_packed:
            return None
        stack = jax.tree.map(lambda x, like: x.reshape(-1, *like.shape[1:]), self.stack, stored)
        return stack, _within(self.index, per_piece)


def view_of(q: QArray, lead: int, pick: Callable[[jax.Array], jax.Array]) -> View | None:
    """The view of what `pick` takes from the first `lead` axes of `q`.

    `pick` gets the index of each piece, shaped like those axes.
    """
    if structure.order_axes(q) or structure.packed_axis(q) in range(lead):
        return None
    if any(map(jax.export.is_symbolic_dim, q.shape)) or not q.size:
        return None
    shape = q.shape[:lead]
    count = math.prod(shape)
    leaves = leaves_of(structure.split_blocks(q, range(lead)))._replace(**dict.fromkeys(SHARED))
    stored = jax.tree.map(lambda x: lax.stop_gradient(x).reshape(count, 1, -1), leaves)
    is_packed = structure.packed_axis(q) is not None
    parent = source if isinstance(source := source_of(q), View) else None
    found = parent and parent.matrices(stored, is_packed)
    stack, index = found or (stored, jnp.arange(count, dtype=jnp.int32))
    stack, outer = jax.tree.map(lambda x: x.squeeze(1), stack), q.shape[:-2]
    return View(
        stack, pick(index.reshape(shape)), is_packed, parent.outer if parent and found else outer
    )


def _within(index: jax.Array, count: int) -> jax.Array:
    """The indices once each piece is cut into `count`."""
    return (index.reshape(-1, 1) * count + jnp.arange(count, dtype=jnp.int32)).ravel()
