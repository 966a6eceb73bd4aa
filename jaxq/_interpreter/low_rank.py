"""Keeps `q + a @ b` as a QArray with a low-rank term, so that `a @ b` is never formed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq import _jax_internals as internals
from jaxq._interpreter.primitives import REARRANGEMENTS, rearrangement_of
from jaxq._interpreter.sites import PRODUCTS
from jaxq._interpreter.walk import Position, walk
from jaxq._interpreter.weight import holds_cache, is_weight
from jaxq._jax_internals import JITS, AnyJaxpr, Equation, operand_of, result_of
from jaxq._kernels.operations import Dimensions, Dot
from jaxq._numerics.meshes import replicated
from jaxq._qarray import structure
from jaxq._qarray.qarray import act_order_of, low_rank_of, with_transforms, without
from jaxq._qarray.transforms import Factors, LowRank


class _Tags(NamedTuple):
    """What is known of a value.

    Attributes:
        is_weight: Whether it is followed as a weight.
        steps: If it is a low-rank product, the equations that made it.
        sums: If it is a weight, the sums that added a term to it.
    """

    is_weight: bool = False
    steps: frozenset[Position] = frozenset()
    sums: frozenset[Position] = frozenset()


_PLAIN = _Tags()


class Sums(NamedTuple):
    """The equations for `apply`.

    Attributes:
        steps: Each sum that is multiplied or looked up, and those that make its term.
        readers: In a backward pass, the sum's gradient is a term too. These multiply by it.
    """

    steps: frozenset[Position] = frozenset()
    readers: frozenset[Position] = frozenset()


def find_sums(jaxpr: AnyJaxpr, are_weights: Sequence[bool]) -> Sums:
    """A sum that is returned is left out, so that merging an adapter gives the bits of floats."""
    terms: dict[Position, frozenset[Position]] = {}
    used: set[Position] = set()
    escaped: set[Position] = set()
    readers: set[Position] = set()
    sizes: set[int] = set()

    def follow(jaxpr: AnyJaxpr, position: Position, args: Sequence[_Tags]) -> list[_Tags]:
        def step(index: int, eqn: Equation, operands: list[_Tags]) -> list[_Tags]:
            run = call if internals.bodies_of(eqn) else equation
            return run(eqn, (*position, index), operands)

        return walk(jaxpr, list(args), step, lambda *_: _PLAIN)

    def call(eqn: Equation, position: Position, operands: list[_Tags]) -> list[_Tags]:
        if eqn.primitive.name in JITS:
            args = [x._replace(steps=x.steps | {position}) if x.steps else x for x in operands]
            return follow(internals.body_of(eqn), position, args)
        args = [x._replace(steps=frozenset()) for x in operands]
        each = [follow(body, position + at, args) for at, body in internals.bodies_of(eqn)]
        escaped.update(*(y.steps for results in each for y in results))
        return [y._replace(steps=frozenset()) for y in each[-1]]

    def equation(eqn: Equation, position: Position, operands: list[_Tags]) -> list[_Tags]:
        name, weights = eqn.primitive.name, [x for x in operands if x.is_weight]
        steps = frozenset[Position]().union(*(x.steps for x in operands))
        sums = frozenset[Position]().union(*(x.sums for x in weights))
        if name in PRODUCTS or name == "gather":
            used.update(sums)
        if name == "dot_general" and len(weights) != 1:  # the factors may be weights too
            is_backward = bool(sizes) and "transpose" in internals.transformations_of(eqn)
            if is_backward and steps:
                terms[position] = steps
                readers.add(position)
                return [_PLAIN]
            is_term = result_of(eqn).size in sizes if is_backward else _is_low_rank(eqn)
            return [_Tags(steps=frozenset([position])) if is_term and not sums else _PLAIN]
        if not weights:
            is_step = steps and name in _STEPS
            return [_Tags(steps=steps | {position}) if is_step else _PLAIN] * len(eqn.outvars)
        if name in ("add", "sub") and steps and operand_of(eqn).shape == operand_of(eqn, 1).shape:
            terms[position] = steps
            sizes.add(result_of(eqn).size)
            return [_Tags(True, sums=sums | {position})]
        moved = _Tags(True, sums=frozenset() if name == "gather" else sums)
        return [moved if rearrangement_of(eqn) else _PLAIN] * len(eqn.outvars)

    results = follow(jaxpr, (), [_Tags(x) for x in are_weights])
    escaped.update(*(y.steps | y.sums for y in results))
    kept = ({position, *terms[position]} for position in used | readers)
    steps = frozenset[Position]().union(*(each for each in kept if each.isdisjoint(escaped)))
    return Sums(steps, steps & readers)


def _is_low_rank(eqn: Equation) -> bool:
    """Whether the factors are smaller than their product."""
    sizes = operand_of(eqn, 0).size, operand_of(eqn, 1).size, result_of(eqn).size
    is_real = result_of(eqn).dtype.name in ("float16", "bfloat16", "float32")
    return is_real and not any(map(jax.export.is_symbolic_dim, sizes)) and sum(sizes[:2]) < sizes[2]


def apply(eqn: Equation, operands: Sequence[Any], is_reader: bool) -> Any:
    """`Factors`, a `Weight` with a low-rank term, an array, or None if it needs floats."""
    if eqn.primitive.name == "dot_general":
        operands = [x.floats() if is_weight(x) else x for x in operands]
        if is_reader:
            return _product(eqn, *operands)
        return _factors(Dimensions.of(eqn.params["dimension_numbers"]), *formed(eqn, operands))
    if not any(isinstance(x, Factors) for x in operands):
        return None
    return _STEPS[eqn.primitive.name](eqn, *operands)


def formed(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """With floats in the place of `Factors`."""

    def floats(x: Factors, like: Any) -> jax.Array:
        y = jnp.broadcast_to(x.floats(), like.shape).astype(like.dtype)
        return jax.reshard(y, like.sharding) if any(like.sharding.spec) else y

    pairs = enumerate(operands)
    return [floats(x, operand_of(eqn, i)) if isinstance(x, Factors) else x for i, x in pairs]


def _product(eqn: Equation, a: Any, b: Any) -> Any:
    dims, y = Dimensions.of(eqn.params["dimension_numbers"]), result_of(eqn)
    if not isinstance(a, Factors) and not isinstance(b, Factors):
        return None
    swaps = not isinstance(b, Factors)
    x, term = (b, a) if swaps else (formed(eqn, [a])[0], b)
    op = Dot(dims.swapped if swaps else dims, eqn.params["precision"], y.dtype)
    if jnp.broadcast_shapes(*(f.shape for f in term))[:-1] != operand_of(eqn, 1 - swaps).shape:
        return None
    result = op.on_factors(*term)(replicated(x)).astype(y.dtype)
    result = result.transpose(dims.unswap(term.left.ndim - 1, x.ndim)) if swaps else result
    return jax.reshard(result, y.sharding) if any(y.sharding.spec) else result


def _factors(dims: Dimensions, a: jax.Array, b: jax.Array) -> Factors:
    def factor(x: jax.Array, dims: Dimensions, others: range) -> jax.Array:
        kept = (*dims.x_batch, *dims.x_free(x.ndim))
        x = replicated(jnp.asarray(x, jnp.float32)).transpose(*kept, *dims.x_contracted)
        return jnp.expand_dims(x.reshape(*x.shape[: len(kept)], -1), others)

    middle = a.ndim - len(dims.x_contracted)
    columns = range(middle, middle + len(dims.w_free(b.ndim)))
    rows = range(len(dims.x_batch), middle)
    return Factors(factor(a, dims, columns), factor(b, dims.swapped, rows))


def _add(eqn: Equation, first: Any, second: Any) -> Any:
    if eqn.primitive.name == "sub":
        if not isinstance(second, Factors):
            return None
        second = _negate(eqn, second)
    w, term = (first, second) if isinstance(second, Factors) else (second, first)
    if isinstance(w, Factors):
        return _joined(w, term)
    if not is_weight(w) or w.master is not None or holds_cache(w) or w.is_lookup:
        return None
    if not w.is_packed:  # as for `trace=`, which sees that the sum is multiplied
        return w.holding(w.value + formed(eqn, [term])[0])
    earlier = low_rank_of(w.value)
    if (total := _joined(earlier.factors, term) if earlier else term) is None:
        return None
    added = LowRank.sorted_by(act_order_of(w.value), total)
    return w.holding(with_transforms(without(w.value, earlier), added))


def _joined(a: Factors, b: Factors) -> Factors | None:
    """One term with the ranks of both, if their factors vary along the same axes."""
    for other in b, Factors(b.right, b.left):
        if all(x.shape[:-1] == y.shape[:-1] for x, y in zip(a, other, strict=True)):
            return Factors(*(jnp.concatenate(pair, -1) for pair in zip(a, other, strict=True)))
    return None


def _negate(_: Equation, term: Factors) -> Factors:
    return term._replace(left=-term.left)


def _scale(eqn: Equation, first: Any, second: Any) -> Factors | None:
    """By a number, or by a vector along which one factor already varies."""
    divides = eqn.primitive.name == "div"
    term, by = (first, second) if isinstance(first, Factors) else (second, first)
    if isinstance(by, Factors) or is_weight(by) or (divides and term is second):
        return None
    by = replicated(jnp.asarray(by, jnp.float32))[..., None]
    for name, x in term._asdict().items():
        if jnp.broadcast_shapes(x.shape, by.shape) == x.shape:
            return term._replace(**{name: x / by if divides else x * by})
    return None


def _reshape(eqn: Equation, term: Factors) -> Factors | None:
    """None if it merges rows with columns."""
    old, new = operand_of(eqn).shape, result_of(eqn).shape
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return None
    groups, moved = list(structure.axis_groups(old, new)), []
    for x in term:
        kept = {
            a for source, target in groups if any(x.shape[a] != 1 for a in source) for a in target
        }
        shape = [n if a in kept else 1 for a, n in enumerate(new)]
        if math.prod(shape) != math.prod(x.shape[:-1]):
            return None
        moved.append(x.reshape(*shape, x.shape[-1]))
    return Factors(*moved)


def _broadcast(eqn: Equation, term: Factors) -> Factors:
    axes = eqn.params["broadcast_dimensions"]

    def placed(x: jax.Array) -> jax.Array:
        lengths = dict(zip(axes, x.shape, strict=True))
        return lax.broadcast_in_dim(
            x, [lengths.get(a, 1) for a in range(result_of(eqn).ndim)], axes
        )

    return term.map(placed)


def _unmoved(eqn: Equation, term: Factors) -> Factors | None:
    return term if rearrangement_of(eqn) else None  # a cast to an integer changes it


# row(eqn, *operands), of which at least one is `Factors`, is as `apply`.
_STEPS: dict[str, Callable[..., Any]] = {
    **{name: _unmoved for name, row in REARRANGEMENTS.items() if row.axes is None},
    "add": _add,
    "add_any": _add,
    "sub": _add,
    "neg": _negate,
    "mul": _scale,
    "div": _scale,
    "transpose": lambda eqn, term: term.map(lambda x: x.transpose(eqn.params["permutation"])),
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "stop_gradient": lambda _, term: lax.stop_gradient(term),
}
