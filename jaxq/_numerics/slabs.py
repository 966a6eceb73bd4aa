"""Working through a large array in slabs, so that temporaries are the size of one slab.

XLA fuses neither a rotation nor a histogram, and would hold several float32 copies of the array.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import is_distributed
from jaxq.dtypes import _float32 as f32

_LARGE = 1 << 26  # entries; activations are mostly smaller, and a loop would slow them
_SMALLEST = 1 << 20  # entries in a slab
_MAX_SLABS = 256


class Cut(NamedTuple):
    """Slabs of `length` along `axis`, where blocks have `extent`. The last takes any remainder."""

    axis: int
    length: int
    extent: int


def choose_cut(x: jax.Array, block: Shape, units: Sequence[int], whole_blocks: bool) -> Cut | None:
    """Where to cut: at multiples of an axis's unit, or None for an array that is best left whole.

    A block that spans an axis is cut only if nothing else will do, and never with `whole_blocks`.
    """
    if any(map(jax.export.is_symbolic_dim, x.shape)) or x.size < _LARGE or is_distributed(x):
        return None
    count, cuts = min(x.size // _SMALLEST, _MAX_SLABS), []
    for axis, (n, extent, unit) in enumerate(zip(x.shape, block, units, strict=True)):
        spans = extent >= n
        unit = unit if spans else math.lcm(unit, extent)
        length = unit * -(-n // (unit * count))
        if n >= 2 * length and not (spans and whole_blocks):
            cuts.append((-min(n // length, count // 4), spans, Cut(axis, length, extent)))
    return min(cuts)[-1] if cuts else None


class Slabs:
    """The float32 array `prepare(source)`. With a cut, it is computed a slab at a time."""

    def __init__(
        self,
        source: jax.Array,
        cut: Cut | None = None,
        prepare: Callable[[jax.Array], jax.Array] = f32.widen,
    ) -> None:
        self.source, self.cut, self._prepare = source if cut else prepare(source), cut, prepare
        self._reduced: dict[Any, Any] = {}

    def map(
        self,
        fn: Callable[..., Any],
        *operands: Any,
        combine: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    ) -> Any:
        """`fn(array, *operands)`, a slab at a time.

        Along the cut axis, an operand has the array's length, the grid's, or length 1. A result
        that is not cut along that axis is accumulated with `combine`, starting from zero.
        """
        if self.cut is None:
            return fn(self.source, *operands)
        axis, length, extent = self.cut
        count, rest = divmod(self.source.shape[axis], length)

        def apply(x: jax.Array, *operands: Any) -> Any:
            return fn(self._prepare(x), *operands)

        def step(i: Any, totals: list[jax.Array], is_last: bool = False) -> list[jax.Array]:
            def slab(x: jax.Array) -> jax.Array:
                if x.shape[axis] == 1:
                    return x
                n = length if x.shape[axis] == self.source.shape[axis] else length // extent
                return _sliced(x, i * n, x.shape[axis] - i * n if is_last else n, axis)

            def put(total: jax.Array, part: jax.Array) -> jax.Array:
                if part.shape == total.shape:
                    return combine(total, part) if combine else part
                n = part.shape[axis]
                start = total.shape[axis] - n if is_last else i * n
                return lax.dynamic_update_slice_in_dim(total, part, start, axis)

            parts = apply(*jax.tree.map(slab, (self.source, *operands)))
            return list(map(put, totals, jax.tree.leaves(parts)))

        whole, result = jax.make_jaxpr(apply, return_shape=True)(self.source, *operands)
        totals = lax.fori_loop(0, count - bool(rest), step, list(map(_zeros, whole.out_avals)))
        if rest:
            totals = step(count - 1, totals, is_last=True)
        return jax.tree.unflatten(jax.tree.structure(result), totals)

    def reduce_blocks(self, measure: Callable[[jax.Array, Shape], Any], block: Shape) -> Any:
        """`measure(array, block)`, such as `block_amax`. Across slabs, the largest one wins."""
        if (measure, block) not in self._reduced:
            self._reduced[measure, block] = self.map(lambda x: measure(x, block), combine=_larger)
        return self._reduced[measure, block]


def _sliced(x: jax.Array, start: Any, length: int, axis: int) -> jax.Array:
    """On a CPU, JAX 0.10 would widen all of a bfloat16 array to slice it, so this slices bits."""
    if x.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(x, start, length, axis)
    x, start = lax.optimization_barrier((x, start))  # keeps the bitcast in the loop
    bits = _sliced(lax.bitcast_convert_type(x, jnp.uint16), start, length, axis)
    return lax.bitcast_convert_type(bits, x.dtype)


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(f32.magnitude_bits(a) > f32.magnitude_bits(b), a, b)


def _zeros(aval: Any) -> jax.Array:
    """Under `shard_map`, a loop's state must start out varying as it will later."""
    zeros, varying = jnp.zeros(aval.shape, aval.dtype), tuple(aval.manual_axis_type.varying)
    return lax.pcast(zeros, varying, to="varying") if varying else zeros
