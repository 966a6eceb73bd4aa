"""Runs one array equation that has a weight among its operands."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq import _jax_internals as internals
from jaxq._interpreter import low_rank, primitives
from jaxq._interpreter.cache_flow import UPDATES, Write, cache_p
from jaxq._interpreter.facts import Facts
from jaxq._interpreter.primitives import Rearrangement, with_traced_shardings
from jaxq._interpreter.sites import PRODUCTS, FloatOp, Handler, Phase, Site
from jaxq._interpreter.walk import results_list
from jaxq._interpreter.weight import MADE, Weight, holds_cache, is_weight
from jaxq._interpreter.writes import copy_target, filled, is_write, marked, reordered, write
from jaxq._jax_internals import Equation
from jaxq._kernels.operations import ALONE, Dot, Siblings
from jaxq._numerics.meshes import match_varying_axes, replicated
from jaxq._ops.quantize import tied_axes
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    is_cache,
    layout_of,
    low_rank_of,
    rounded_once,
    without,
)


class Scope(NamedTuple):
    """The handler, what is known of the whole jaxpr, and what a `Site` will say of where it is."""

    handler: Handler
    facts: Facts = Facts()
    position: tuple[int, ...] = ()
    phase: Phase = Phase.FORWARD
    is_differentiated: bool = False
    padding: Any = None
    may_recompute: bool = False
    siblings: Siblings = ALONE

    def at(self, index: int) -> "Scope":
        return self._replace(position=(*self.position, index))


def on_floats(eqn: Equation, scope: Scope, *operands: Any) -> Any:
    return internals.bind(eqn, to_floats(operands, eqn, scope))


def _write_or_floats(eqn: Equation, scope: Scope, *operands: Any) -> Any:
    if (known := scope.facts.writes.get(scope.position)) is None:
        return on_floats(eqn, scope, *operands)
    if eqn.primitive is cache_p:
        return _followed(marked(eqn, known, *operands), operands, scope)
    operands = _with_new_cache(eqn, known, operands, scope)
    if not is_write(eqn, operands):
        return on_floats(eqn, scope, *operands)
    is_update = eqn.primitive.name in UPDATES
    if known.is_kept or (is_update and operands[0].is_made):
        return write(eqn, operands, known.uniform)
    # The result is only read, and not stored, so nothing is rounded.
    for w in filter(holds_cache, operands):
        scope.handler.note("dequantized", w, eqn)
    if is_update:
        scope.handler.warn(
            eqn,
            f"{operands[0].value!r} is written to and not returned, so it is turned into floats "
            "and the new entries are not rounded; return the cache",
        )
    return on_floats(eqn, scope, *(x.floats() if holds_cache(x) else x for x in operands))


def _with_new_cache(eqn: Equation, known: Write, operands: Any, scope: Scope) -> tuple[Any, ...]:
    """Floats become a cache if `cache=` found them, or if a cache is copied into a constant."""
    index, layout = known.new_cache or (0, None)
    if holds_cache(operands[index]) or (layout and is_write(eqn, operands)):
        return operands
    x = operands[index].floats() if is_weight(operands[index]) else operands[index]
    if (q := copy_target(eqn, known, operands)) is not None:
        cache = _followed(q, operands, scope)
    elif layout:
        cache = Weight.of(MADE, filled(layout, x, known.uniform[index]))
    else:
        return operands
    return (*operands[:index], cache, *operands[index + 1 :])


def evaluate(
    eqn: Equation, scope: Scope, *operands: Any, otherwise: Callable[..., Any] = _write_or_floats
) -> Any:
    """As a product, or else as a rearrangement, or else by `otherwise`."""
    if scope.position in (sums := scope.facts.low_rank).steps:
        if (result := low_rank.apply(eqn, operands, scope.position in sums.readers)) is not None:
            return result
        operands = tuple(low_rank.formed(eqn, operands))
    if sites := sites_of(eqn, operands):
        q = reordered(sites[0], scope.facts.writes.get(scope.position), operands)
        return multiply(scope, sites[0], operands) if q is None else _followed(q, operands, scope)
    if row := primitives.rearrangement_of(eqn):
        moved = operands if row.join_axis else operands[:1]
        if all(map(is_weight, moved)) and len(set(map(holds_cache, moved))) == 1:
            return _rearrange(eqn, scope.handler, row, moved, operands[len(moved) :])
    return otherwise(eqn, scope, *operands)


def to_floats(values: Sequence[Any], eqn: Equation, scope: Scope) -> list[Any]:
    for w in filter(is_weight, values):
        scope.handler.note("lost", w, eqn)
    return dequantized(values, eqn, scope)


def dequantized(values: Sequence[Any], eqn: Equation, scope: Scope) -> list[Any]:
    return [_dequantized(x, eqn, scope.handler) if is_weight(x) else x for x in values]


def _dequantized(w: Weight, eqn: Equation, handler: Handler) -> jax.Array:
    if w.is_packed:
        handler.note("dequantized", w, eqn)
    if holds_cache(w) and _has_every_token(w):
        handler.warn(
            eqn,
            f"{eqn.primitive.name} turns all of {w.value!r} into floats; read a cache with "
            "matmuls, and write with dynamic_update_slice, .at[].set or jnp.where",
        )
    return w.floats()


def _has_every_token(w: Weight) -> bool:
    """Tokens are taken to be on the cache's longest axis, apart from those of its blocks."""
    origin = w.origins[0]
    tied = origin.sources(tied_axes(layout_of(w.value), w.value.shape))
    lengths = {a: n for a, n in enumerate(origin.shape) if a not in tied}
    if any(map(jax.export.is_symbolic_dim, origin.shape + w.value.shape)) or not lengths:
        return True
    tokens = max(lengths, key=lengths.__getitem__)
    kept = (n for n, axes in zip(w.value.shape, origin.axes, strict=True) if tokens in axes)
    return math.prod(kept) >= lengths[tokens]


def sites_of(eqn: Equation, operands: Sequence[Any]) -> list[Site]:
    """One for each operand of a product that is a weight, the right one first."""
    row = PRODUCTS.get(eqn.primitive.name)
    if row is None or not jnp.issubdtype(internals.result_of(eqn).dtype, jnp.floating):
        return []
    sites = []
    for side in (1, 0):
        w, other = operands[side], operands[1 - side]
        if not is_weight(w) or (site := row(eqn, side, *operands[2:])) is None:
            continue
        origin = w.origins[0]
        is_contracted = not set(origin.gathered).isdisjoint(origin.sources(site.contracted))
        meets_weight = is_weight(other) and not other.is_lookup
        if not w.is_lookup or (not meets_weight and (side == 1 or is_contracted)):
            sites.append(site._replace(side=side))
    return sites


def multiply(scope: Scope, site: Site, operands: Sequence[Any]) -> jax.Array:
    handler, eqn, op = scope.handler, site.eqn, site.op
    site = site._replace(phase=scope.phase, position=scope.position, padding=scope.padding)
    x, w = operands[1 - site.side], operands[site.side]
    site = site if is_weight(x) else site._replace(siblings=scope.siblings)
    if is_weight(x):
        stays_packed = isinstance(op, Dot) and x.master is None
        x = rounded_once(x.value) if stays_packed else _dequantized(x, eqn, handler)
    if isinstance(op, FloatOp) and w.master is None:
        w = w.holding(_dequantized(w, eqn, handler))
    handler.observe(site, x, _without_low_rank(op, w)[0])

    def run(x: Any, w: Weight) -> jax.Array:
        w, finish = _without_low_rank(op, w)
        y = handler.product(site, x, w)
        y = finish(y, as_floats(x)) if finish else y
        if site.side == 0 and isinstance(op, Dot):
            return y.transpose(op.dims.swapped.unswap(w.value.ndim, x.ndim))
        return y

    return run(x, w) if isinstance(op, FloatOp) else with_traced_shardings(run, eqn, (x, w))


def _without_low_rank(op: Any, w: Weight) -> tuple[Weight, Callable[..., jax.Array] | None]:
    """The term is added to the handler's result, so an adapter changes nothing that is rounded."""
    term = low_rank_of(w.value)
    finish = term.on_result(op, w.value.ndim) if term else None
    return (w.holding(without(w.value, term)) if finish else w), finish


def _rearrange(
    eqn: Equation, handler: Handler, row: Rearrangement, moved: Sequence[Weight], others: Any
) -> Any:
    first = moved[0]
    if (result := handler.move(eqn, row, moved, others)) is None:
        result = internals.bind(eqn, [*(_dequantized(w, eqn, handler) for w in moved), *others])
    masters = [None] * len(eqn.outvars)
    if any(w.master is not None for w in moved):
        floats = (w.floats() if w.master is None else w.master for w in moved)
        masters = results_list(eqn, internals.bind(eqn, [*floats, *others]))
    if row.axes is None:
        return dataclasses.replace(first, value=result, master=masters[0])

    origins = [origin for w in moved for origin in w.origins]
    if eqn.primitive.name == "gather":
        indexed = eqn.params["dimension_numbers"].start_index_map
        origins = [o._replace(gathered=(*o.gathered, *o.sources(indexed))) for o in origins]
    origins = list(dict.fromkeys(origin.moved(row.axes(eqn)) for origin in origins))
    labels = {
        name: moved_label(eqn, row, [w.labels[name] for w in moved], others)
        for name in first.labels
        if all(name in w.labels for w in moved)
    }
    weights = [
        Weight(value, {name: each[i] for name, each in labels.items()}, tuple(origins), masters[i])
        for i, value in enumerate(results_list(eqn, result))
    ]
    if weights[0].is_lookup and not first.is_lookup:
        handler.note("lookup", weights[0], eqn)
    return weights if eqn.primitive.multiple_results else weights[0]


def moved_label(eqn: Equation, row: Rearrangement, labels: list[Any], others: Any) -> list[Any]:
    """Applies the equation to a label. XLA fuses the broadcast away, and never writes it."""
    assert row.axes is not None
    first, axis_map = labels[0], row.axes(eqn)
    if first.size == 1 and all(label is first or _are_equal(label, first) for label in labels):
        return [first.reshape((1,) * len(axis_map))] * len(eqn.outvars)
    varies = [any(label.shape[a] != 1 for label in labels for a in axes) for axes in axis_map]
    if row.join_axis:
        varies[row.join_axis(eqn)] = True
    whole = [jnp.broadcast_to(x, internals.operand_of(eqn, i).shape) for i, x in enumerate(labels)]
    moved = internals.bind(eqn, match_varying_axes([*whole, *others]))
    return [
        lax.slice(
            y, [0] * y.ndim, [n if v else min(n, 1) for n, v in zip(y.shape, varies, strict=True)]
        )
        for y in map(replicated, results_list(eqn, moved))
    ]


def _are_equal(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b)


def unwrap(
    values: Sequence[Any], eqn: Equation, scope: Scope, residuals: bool = False
) -> list[Any]:
    """What may leave a body: arrays, and a QArray for each cache.

    Residuals are only for backward products, so they do not count as lost.
    """
    convert = dequantized if residuals else to_floats
    return [x.value if holds_cache(x) else convert([x], eqn, scope)[0] for x in values]


def wrap_caches(values: Sequence[Any], operands: Sequence[Any], scope: Scope) -> list[Any]:
    """Undoes `unwrap`. Each cache counts as one of the equation's operands, if possible its own."""
    owns = [None] * len(values) + list(operands)
    pairs = zip(values, owns[len(owns) - len(values) :], strict=True)
    return [_followed(x, [own, *operands], scope) if is_cache(x) else x for x, own in pairs]


def _followed(cache: QArray, sources: Sequence[Any], scope: Scope) -> Weight:
    """As the first cache among the sources."""
    leaf = next((x.leaves[0] for x in sources if holds_cache(x)), MADE)
    return Weight.of(leaf, cache, {} if leaf == MADE else scope.handler.labels(leaf, cache.ndim))


class CarriesNewCache(Exception):
    """A loop's body made caches of these entries of its state, so it must start with caches."""

    def __init__(self, layouts: dict[int, Layout]) -> None:
        self.layouts = layouts


def next_carry(new: Sequence[Any], old: Sequence[Any], eqn: Equation, scope: Scope) -> list[Any]:
    """A loop's next state, with the types of the unwrapped state `old`."""
    made = {i: x.value for i, x in enumerate(new) if holds_cache(x) and x.is_made}
    if started := {i: q for i, q in made.items() if not (is_cache(old[i]) or low_rank_of(q))}:
        raise CarriesNewCache({i: layout_of(q) for i, q in started.items()})

    def like(x: Any, before: Any) -> Any:
        if not is_cache(before):
            return to_floats([x], eqn, scope)[0]
        if not holds_cache(x) or layout_of(x.value) != layout_of(before):
            raise ValueError(
                f"a {eqn.primitive.name} computes {before!r} anew at each step, which would round "
                "old entries again; write with dynamic_update_slice, .at[].set or jnp.where"
            )
        return x.value

    return list(map(like, new, old))
