"""Writes into a cache, which round only the new entries, one row for each primitive."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq import _jax_internals as internals
from jaxq._interpreter.primitives import rearrangement_of, with_traced_shardings
from jaxq._interpreter.walk import walk
from jaxq._interpreter.weight import Weight, holds_cache, is_weight
from jaxq._jax_internals import AnyJaxpr, Equation, operand_of, result_of
from jaxq._ops.quantize import rounded_as, tied_axes
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, as_floats, is_cache, is_qarray, layout_of

# The axes along which a traced value is known to be constant, as a broadcast mask is.
Uniform = frozenset[int]

_ELEMENTWISE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("add", "sub", "mul", "rem", "min", "max", "convert_element_type", "copy", "pvary"),
}


def is_write(eqn: Equation, operands: Sequence[Any]) -> bool:
    is_cached = any(map(holds_cache, _targets(eqn, operands)))
    return is_cached and bool(internals.result_of(eqn).size)


def _targets(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in ("select_n", "concatenate"):
        return operands
    return operands[:1] if name in _WRITES or name.startswith("scatter") else ()


def kept_values(jaxpr: Any, outputs: Sequence[bool]) -> set[int]:
    """The `id`s of the variables that reach these outputs by nothing but moves and writes."""
    kept = {id(var) for i, var in enumerate(jaxpr.outvars) if not outputs or outputs[i]}
    for eqn in reversed(jaxpr.eqns):
        results = kept_results(eqn, kept)
        for _, body in internals.bodies_of(eqn) if any(results) else ():
            inner = internals.open_jaxpr(body)[0]
            inside = kept_values(inner, results)
            pairs = zip(reversed(inner.invars), reversed(eqn.invars), strict=False)
            kept |= {id(outer) for var, outer in pairs if id(var) in inside}
        moves = rearrangement_of(eqn) or eqn.primitive.name in (
            "device_put",
            "optimization_barrier",
        )
        if any(results) and (moves or _targets(eqn, eqn.invars)):
            kept |= set(map(id, eqn.invars))
    return kept


def kept_results(eqn: Equation, kept: set[int]) -> tuple[bool, ...]:
    """A loop's state is carried, whatever becomes of it afterwards."""
    name = eqn.primitive.name
    carried = (
        internals.scan_counts(eqn)[1] if name == "scan" else len(eqn.outvars) * (name == "while")
    )
    return tuple(i < carried or id(var) in kept for i, var in enumerate(eqn.outvars))


def uniform_operands(closed: AnyJaxpr, given: Sequence[Uniform]) -> list[tuple[Uniform, ...]]:
    """For the operands of each equation. `given` is for the jaxpr's inputs, or empty."""
    found = []

    def step(_: int, eqn: Equation, operands: list[Uniform]) -> list[Uniform]:
        shapes = [getattr(x.aval, "shape", ()) for x in eqn.invars]
        ones = ({a for a, n in enumerate(shape) if n == 1} for shape in shapes)
        found.append(before := tuple(map(frozenset.union, operands, ones)))
        name = eqn.primitive.name
        if name == "iota":
            varied = {eqn.params["dimension"]}
        elif name == "broadcast_in_dim":
            places = eqn.params["broadcast_dimensions"]
            varied = {to for a, to in enumerate(places) if a not in before[0]}
        elif name in _ELEMENTWISE:
            each = zip(shapes, before, strict=True)
            varied = {a for shape, axes in each for a in range(len(shape)) if a not in axes}
        else:
            return [Uniform()] * len(eqn.outvars)
        return [Uniform(range(result_of(eqn).ndim)) - varied]

    unknown = [Uniform()] * len(internals.open_jaxpr(closed)[0].invars)
    walk(closed, list(given or unknown), step, lambda *_: Uniform())
    return found


def write(eqn: Equation, operands: Sequence[Any], uniform: Sequence[Uniform]) -> Weight:
    """The cache after an equation that `is_write`."""
    name, cache = eqn.primitive.name, next(filter(holds_cache, _targets(eqn, operands)))
    if name not in _WRITES:
        raise ValueError(
            f"{name} on {cache.value!r} would round old entries again; use .at[].set with new ones"
        )
    values = [x.value if is_weight(x) else x for x in operands]
    row = functools.partial(_WRITES[name], eqn, uniform)
    value = with_traced_shardings(row, eqn, [cache.value, *values])
    # Or XLA repeats the write in each reader's fusion, and copies the cache to keep the old one.
    value = lax.optimization_barrier(value)
    return cache.holding(value)


def _update_slice(eqn: Equation, _: Any, cache: QArray, old: Any, new: Any, *starts: Any) -> QArray:
    _check_covers(cache, [a for a, n in enumerate(new.shape) if n == cache.shape[a]])
    update = functools.partial(
        lax.dynamic_update_slice, start_indices=starts, allow_negative_indices=False
    )
    return jax.tree.map(update, *_alike(cache, [old, new]))


def _scatter(eqn: Equation, _: Any, cache: QArray, old: Any, indices: Any, new: Any) -> QArray:
    numbers = eqn.params["dimension_numbers"]
    if eqn.params["update_jaxpr"] is not None:
        raise ValueError(f".at[].apply on {cache!r} would round old entries again; use .at[].set")
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = (a for a in range(cache.ndim) if a not in dropped)
    places = dict(zip(kept, numbers.update_window_dims, strict=True))
    _check_covers(cache, [a for a, to in places.items() if new.shape[to] == cache.shape[a]])

    extents = {to: cache.block_shape[a] for a, to in places.items()}
    like = layout_of(cache).moved(
        [extents.get(to, 1) for to in range(new.ndim)],
        lambda axis: places[axis + cache.ndim] - new.ndim,
    )
    entries = _entries(like.for_shape(new.shape), new)
    leaves = zip(*map(jax.tree.leaves, (cache, entries)), strict=True)
    options = {name: eqn.params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    return _holding(cache, (lax.scatter(a, indices, b, numbers, **options) for a, b in leaves))


def _select(
    eqn: Equation, uniform: Sequence[Uniform], cache: QArray, mask: Any, *cases: Any
) -> Any:
    def narrowed(x: Any, axes: Collection[int]) -> Any:
        return x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]

    tied = tied_axes(layout_of(cache), cache.shape)
    _check_covers(cache, uniform[0] if operand_of(eqn).ndim else tied, "mask")
    mask = narrowed(jnp.asarray(mask), tied)
    cases = tuple(
        x if is_qarray(x) else narrowed(x, axes.difference(tied))
        for x, axes in zip(cases, uniform[1:], strict=True)
    )
    each = [jax.tree.leaves(_entries(layout_of(cache).for_shape(x.shape), x)) for x in cases]
    return _holding(
        cache,
        (
            lax.select_n(*(jnp.broadcast_to(x, old.shape) for x in (mask, *leaves)))
            for old, *leaves in zip(jax.tree.leaves(cache), *each, strict=True)
        ),
    )


def _concatenate(eqn: Equation, _: Any, cache: QArray, *pieces: Any) -> QArray:
    _check_covers(cache, [a for a in range(cache.ndim) if a != eqn.params["dimension"]])
    return jax.tree.map(
        lambda *x: lax.concatenate(x, eqn.params["dimension"]), *_alike(cache, pieces)
    )


# row(eqn, the operands' uniform axes, the cache, *operands)
_WRITES: dict[str, Callable[..., QArray]] = {
    "dynamic_update_slice": _update_slice,
    "scatter": _scatter,
    "select_n": _select,
    "concatenate": _concatenate,
}


def _alike(cache: QArray, pieces: Sequence[Any]) -> list[QArray]:
    return [_entries(layout_of(cache).for_shape(x.shape), x) for x in pieces]


def _entries(layout: Layout, x: Any) -> QArray:
    """Entries that were read from a cache like this one keep their codes."""
    if is_cache(x) and layout_of(x) == layout:
        return x
    return rounded_as(layout, jnp.asarray(as_floats(x)))


def _holding(cache: QArray, leaves: Iterable[jax.Array]) -> QArray:
    return jax.tree.unflatten(jax.tree.structure(cache), leaves)


def _check_covers(cache: QArray, whole: Collection[int], what: str = "write") -> None:
    if missed := [a for a in tied_axes(layout_of(cache), cache.shape) if a not in whole]:
        fits = [a - cache.ndim for a in sorted(whole) if cache.shape[a] != 1]
        fix = f"use quantize_cache(..., axis={fits[-1]})" if fits else "write whole rows"
        fix += ", or give the mask length 1 on that axis" * (what == "mask")
        raise ValueError(
            f"this {what} takes part of axis {missed[0] - cache.ndim} of {cache!r}, whose entries "
            f"are rounded together, so it would round old ones again; {fix}"
        )
