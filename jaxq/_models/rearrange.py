"""`rearrange`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding

from jaxq import _jax_internals as internals
from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._interpreter.equations import Scope, evaluate, on_floats
from jaxq._interpreter.primitives import Rearrangement, with_traced_shardings
from jaxq._interpreter.replay import CALLS, inline_jit
from jaxq._interpreter.sites import PRODUCTS, Event, Handler, Multiply, Site
from jaxq._interpreter.walk import depth_first
from jaxq._interpreter.weight import Weight, is_weight
from jaxq._jax_internals import JITS, Equation
from jaxq._numerics.meshes import is_explicitly_sharded, with_auto_axes
from jaxq._qarray import lossless, structure
from jaxq._qarray.lossless import (
    LossyError,
    canonical,
    has_scales_by_piece,
    with_one_tensor_scale,
    without_copies,
)
from jaxq._qarray.qarray import QArray, is_qarray, layout_of, leaves_of, with_source
from jaxq._qarray.sharding import leaf_shardings, moved_sharding, named_sharding
from jaxq._qarray.transforms import runs_in
from jaxq._trees.paths import Leaf, listed

# They change no entry of a weight, but put it among floats or where the walker cannot follow.
_MOVES_AS_FLOATS = (
    *("concatenate", "stack", "pad", "dynamic_update_slice", "scatter", "select_n", "gather"),
    *("scan", "while", "cond", "shard_map", "custom_jvp_call", "custom_vjp_call"),
)
_PLACEMENTS = ("sharding_constraint", "reshard")
_SMALLEST_COSTLY = 1 << 16  # weights


class Mover(Handler):
    """Moves each weight losslessly, or says why it cannot.

    `costly` collects the results that are no longer smaller than floats.
    """

    def __init__(self, weights: Sequence[Leaf], shardings: dict[int, tuple[Any, Any]]) -> None:
        self._weights = weights
        self._placed: set[int] = set()
        self._grown_by: dict[int, str] = {}
        self.costly: list[str] = []
        # For abstract leaves, by id. Each is held, so that its id is not used again.
        self._shardings = shardings

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        return Multiply().product(site, x, w)

    def order(self, jaxpr: Any) -> Sequence[int]:
        """One result at a time, so that few temporaries are alive."""
        return depth_first(jaxpr)

    def bind(self, eqn: Equation, operands: Sequence[Any]) -> Any:
        """Constant indices stay concrete under `jit`, so results have the same layout there."""
        is_constant = not eqn.effects and not any(isinstance(x, jax.core.Tracer) for x in operands)
        kinds = {getattr(y.dtype, "kind", "") for y in internals.results_of(eqn)}
        if is_constant and kinds <= {"b", "i", "u"}:
            with jax.ensure_compile_time_eval():
                return internals.bind(eqn, operands)
        return internals.bind(eqn, operands)

    def rule(self, eqn: Equation) -> Callable[..., Any] | None:
        if (name := eqn.primitive.name) in JITS:
            return inline_jit
        if name in CALLS and name not in PRODUCTS:
            return None
        return functools.partial(evaluate, otherwise=_overwrite_or_floats)

    def move(self, eqn: Equation, row: Rearrangement, moved: Sequence[Weight], others: Any) -> Any:
        pieces, leaves = [w.value for w in moved], [i for w in moved for i in w.leaves]

        def run(*pieces: QArray) -> Any:
            result = row.on_qarrays(lossless, eqn, pieces, others)
            if result is None and any(runs_in(layout_of(q)) for q in pieces):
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
        q, sources = with_source(w.value, None), [self._weights[i].value for i in w.leaves]
        if any(q is source for source in sources):
            return q
        is_concrete = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(q))
        if is_concrete and any(map(has_scales_by_piece, sources)):
            q = with_one_tensor_scale(q)
        q = without_copies(q) if is_concrete else q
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


def _overwrite_or_floats(eqn: Equation, scope: Scope, *operands: Any) -> Any:
    """NNX's `param[...] = value` is a scatter of the whole array."""
    if eqn.primitive.name == "scatter" and is_weight(operands[2]):
        target, indices, update = (internals.operand_of(eqn, i) for i in range(3))
        if indices.shape == (0,) and update.shape == target.shape:
            return operands[2]
    return on_floats(eqn, scope, *operands)


def _is_costly(arrays: Sequence[QArray]) -> bool:
    """Whether they are large, and no smaller than 16-bit floats would be."""
    size = sum(q.size for q in arrays)
    is_large = not jax.export.is_symbolic_dim(size) and size >= _SMALLEST_COSTLY
    return is_large and sum(q.nbytes for q in arrays) >= 2 * size


P = ParamSpec("P")
Result = TypeVar("Result")


def rearrange(fn: Callable[P, Result]) -> Callable[P, Result]:
    """Lets a converter that was written for float weights move QArrays, and keeps them packed.

    `dequantize(rearrange(fn)(tree))` has the bits of `fn(dequantize(tree))`. A weight that `fn`
    only renames, transposes, reshapes, indexes, splits, joins, stacks or casts comes back as a
    QArray, and is never rounded again. Pieces in different formats are widened to one that holds
    them all. A weight that `fn` does arithmetic on comes back as floats.

    Args:
        fn: A function of any arguments, written with `jax.numpy`. It is traced on shapes, and then
            run one result at a time. The arguments may be abstract, sharded, or traced by `jit`.

    Raises:
        ValueError: No QArray holds a moved weight exactly. The message names it and the operation.
        TypeError: `fn` gives a weight to NumPy.

    >>> import jax.numpy as jnp, jaxq
    >>> formats = {"layers.0.weight": "int4-g32", "layers.1.weight": "int8"}
    >>> tensors = {name: jaxq.quantize(jnp.ones((8, 64)), f) for name, f in formats.items()}
    >>> jaxq.rearrange(lambda t: jnp.stack([w.T for w in t.values()]))(tensors)
    QArray(float32[2, 64, 8] as int8-g32, block=(1, 32, 1))
    """
    if not callable(fn):
        raise TypeError(f"rearrange needs a function of the weights, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        try:
            result, mover = _run_on_shapes(call) if _is_abstract(call) else _run(call, {})
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "the function given to rearrange passes a weight to NumPy, which cannot keep it "
                "packed; use jax.numpy there (jnp.stack for np.stack, jnp.asarray for np.asarray)"
            ) from error
        if mover.costly:
            warnings.warn(
                f"the blocks of {listed(mover.costly)} had to be cut so small that they are no "
                "longer smaller than floats; move whole blocks, or quantize after rearranging",
                stacklevel=2,
            )
        return result

    return wrapped


def _run(call: Any, shardings: dict[int, tuple[Any, Any]]) -> tuple[Any, Mover]:
    mover = Mover(qarrays_of(call), shardings)
    return run_call(call, lambda *_: mover, converts=True), mover


def _is_abstract(call: Any) -> bool:
    """A template of shapes beside real weights is not."""
    weights = [leaf.value for leaf in qarrays_of(call)]
    if weights:
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weights))
    kinds = [x for x in jax.tree.leaves(call) if hasattr(x, "shape")]
    return bool(kinds) and all(isinstance(x, jax.ShapeDtypeStruct) for x in kinds)


def _run_on_shapes(call: Any) -> tuple[Any, Mover]:
    """`eval_shape`, for any leaves, and with the shardings that it drops on an Auto mesh."""
    leaves, tree = jax.tree.flatten(call)
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    found: list[Any] = []

    def run(tracers: dict[int, Any]) -> dict[int, Any]:
        given = {id(tracers[i]): (tracers[i], x.sharding) for i, x in abstract.items()}
        traced = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | tracers).values())
        result, mover = _run(traced, given)
        results, result_tree = jax.tree.flatten(result)
        arrays = {i: y for i, y in enumerate(results) if isinstance(y, jax.Array)}
        shardings = {i: given[id(y)][1] for i, y in arrays.items() if id(y) in given}
        others = [None if i in arrays else y for i, y in enumerate(results)]
        found.extend([others, result_tree, shardings, mover])
        given.clear()
        return arrays

    shapes = jax.eval_shape(run, abstract)
    results, result_tree, shardings, mover = found
    named = (x.sharding for x in abstract.values() if isinstance(x.sharding, NamedSharding))
    meshes: dict[Any, Any] = {each.mesh.abstract_mesh: each.mesh for each in named}
    for i, y in shapes.items():
        sharding = shardings.get(i) or y.sharding
        if isinstance(sharding, NamedSharding):  # an Explicit mesh comes back without its devices
            sharding = sharding.update(mesh=meshes.get(sharding.mesh, sharding.mesh))
        results[i] = y.update(sharding=sharding) if sharding else y
    return jax.tree.unflatten(result_tree, results), mover
