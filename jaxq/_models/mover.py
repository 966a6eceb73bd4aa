"""The handler behind `rearrange`: it moves each weight losslessly, or says why it cannot."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxq._interpreter import rotations
from jaxq._interpreter.jaxprs import Equation
from jaxq._interpreter.primitives import REARRANGEMENTS, with_traced_shardings
from jaxq._interpreter.sites import Event, Handler, Multiply, Site
from jaxq._interpreter.weight import Weight
from jaxq._numerics.meshes import is_explicitly_sharded, with_auto_axes
from jaxq._qarray import lossless, structure
from jaxq._qarray.canonical import canonical, is_fused, shared_again, unfused
from jaxq._qarray.qarray import QArray, is_qarray, leaves_of
from jaxq._qarray.sharding import leaf_shardings, moved_sharding, named_sharding
from jaxq._qarray.widening import LossyError
from jaxq._trees.paths import Leaf, listed

# They change no entry of a weight, but put it among floats or where the walker cannot follow.
_MOVES_AS_FLOATS = (
    *("concatenate", "stack", "pad", "dynamic_update_slice", "scatter", "select_n", "gather"),
    *("scan", "while", "cond", "shard_map", "custom_jvp_call", "custom_vjp_call"),
)
_PLACEMENTS = ("sharding_constraint", "reshard")
_SMALLEST_COSTLY = 1 << 16  # weights


class Mover(Handler):
    """`costly` collects the results that are no longer smaller than floats."""

    converts = True

    def __init__(self, weights: Sequence[Leaf], shardings: dict[int, tuple[Any, Any]]) -> None:
        self._weights = weights
        self._placed: set[int] = set()
        self._grown_by: dict[int, str] = {}
        self.costly: list[str] = []
        # For abstract leaves, by id. Each is held, so that its id is not used again.
        self._shardings = shardings

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        return Multiply().product(site, x, w)

    def move(self, eqn: Equation, moved: Sequence[Weight], others: Sequence[Any]) -> Any:
        row = REARRANGEMENTS[eqn.primitive.name]
        pieces, leaves = [w.value for w in moved], [i for w in moved for i in w.leaves]

        def run(*pieces: QArray) -> Any:
            result = rotations.moved(eqn, row, row.lossless or row.packed, pieces, others)
            if result is None and any(q.format.rotation for q in pieces):
                raise LossyError(
                    "it would mix entries of different rotations, or of runs that are rotated "
                    "apart; move whole runs of weights with one -hN, or quantize after rearranging"
                )
            if result is None:
                raise LossyError("no grid of blocks describes the result")
            packed, axes = structure.packed_axis(pieces[0]), row.axes(eqn) if row.axes else ()
            along = [a for a, sources in enumerate(axes) if packed in sources]
            return jax.tree.map(lambda q: lossless.repacked(q, along), result, is_leaf=is_qarray)

        try:
            result = with_traced_shardings(run, eqn, pieces)
        except LossyError as error:
            raise self._refusal(eqn, leaves, str(error)) from None
        if eqn.primitive.name in _PLACEMENTS:
            self._placed.update(leaves)
        if _is_costly(jax.tree.leaves(result, is_leaf=is_qarray)) and not _is_costly(pieces):
            self._grown_by |= dict.fromkeys(leaves, eqn.primitive.name)
        return result

    def note(self, event: Event, w: Weight, eqn: Equation) -> None:
        if event == "placed":
            self._placed.update(w.leaves)
        elif event == "lost" and eqn.primitive.name in _MOVES_AS_FLOATS:
            raise self._refusal(
                eqn,
                w.leaves,
                "the result would be floats. Join it only to other QArrays, with jnp.stack or "
                "jnp.concatenate, or call jaxq.dequantize on it before rearrange",
            )

    def returned(self, w: Weight) -> QArray:
        q, sources = w.value, [self._weights[i].value for i in w.leaves]
        if any(q is source for source in sources):
            return q
        is_concrete = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(q))
        if is_concrete and any(map(is_fused, sources)):
            q = unfused(q)
        q = shared_again(q) if is_concrete else q
        typed = jax.typeof(leaves_of(q).data).sharding
        q = with_auto_axes(canonical, (q,), lambda q: leaf_shardings(q, typed))
        if _is_costly([q]) and (grown := [i for i in w.leaves if i in self._grown_by]):
            bits, name = 8 * q.nbytes / q.size, self._grown_by[grown[0]]
            self.costly.append(f"{self._paths(grown[:1])} ({bits:.0f} bits after {name})")
        if (sharding := self._auto_sharding(w)) is None:
            return q
        if is_concrete:
            return jax.device_put(q, leaf_shardings(q, sharding))
        each = zip(jax.tree.leaves(q), jax.tree.leaves(leaf_shardings(q, sharding)), strict=True)
        self._shardings |= {id(leaf): (leaf, sharding) for leaf, sharding in each}
        return q

    def _auto_sharding(self, w: Weight) -> NamedSharding | None:
        """On an Auto mesh, XLA would choose one for each leaf and each step on its own."""
        if not self._placed.isdisjoint(w.leaves):
            data = leaves_of(w.value).data
            return None if is_explicitly_sharded(data) else named_sharding(data)
        for origin in w.origins:
            data = leaves_of(self._weights[origin.leaf].value).data
            _, given = self._shardings.get(id(data), (data, named_sharding(data)))
            is_auto = isinstance(given, NamedSharding) and not given.mesh.explicit_axes
            if is_auto and isinstance(given.mesh, Mesh):
                return moved_sharding(given, origin.axes, w.value)
        return None

    def _paths(self, leaves: Sequence[int]) -> str:
        weights = [self._weights[i] for i in dict.fromkeys(leaves)]
        return listed([repr(leaf.path or leaf.value) for leaf in weights])

    def _refusal(self, eqn: Equation, leaves: Sequence[int], reason: str) -> ValueError:
        name = eqn.primitive.name
        return ValueError(f"cannot keep {self._paths(leaves)} quantized through {name}: {reason}")


def _is_costly(arrays: Sequence[QArray]) -> bool:
    """Whether they are large, and no smaller than 16-bit floats would be."""
    size = sum(q.size for q in arrays)
    is_large = not jax.export.is_symbolic_dim(size) and size >= _SMALLEST_COSTLY
    return is_large and sum(q.nbytes for q in arrays) >= 2 * size
