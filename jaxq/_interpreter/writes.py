"""Writes into a cache, which round only the new entries, one row for each primitive."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq import _jax_internals as internals
from jaxq._interpreter.cache_flow import Uniform, Write, window_axes
from jaxq._interpreter.primitives import with_traced_shardings
from jaxq._interpreter.sites import Site
from jaxq._interpreter.weight import Weight, holds_cache, is_weight
from jaxq._jax_internals import Equation, operand_of, result_of
from jaxq._numerics.meshes import with_auto_axes
from jaxq._ops.quantize import rounded_as, tied_axes
from jaxq._qarray import structure
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    cast,
    is_cache,
    is_qarray,
    layout_of,
    low_rank_of,
    map_leaves,
    relayout,
    with_dtype,
    with_transforms,
    without,
)
from jaxq._qarray.sharding import leaf_shardings
from jaxq._qarray.transforms import Factors, LowRank


def is_write(eqn: Equation, operands: Sequence[Any]) -> bool:
    is_cached = any(map(holds_cache, _targets(eqn, operands)))
    return is_cached and bool(internals.result_of(eqn).size)


def _targets(eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in ("select_n", "concatenate"):
        return operands
    return operands[:1] if name in _WRITES or name.startswith("scatter") else ()


def write(eqn: Equation, operands: Sequence[Any], uniform: Sequence[Uniform]) -> Weight:
    """The cache after an equation that `is_write`."""
    name, cache = eqn.primitive.name, next(filter(holds_cache, _targets(eqn, operands)))
    if name not in _WRITES:
        raise ValueError(
            f"{name} on {cache.value!r} would round old entries again; use .at[].set with new ones"
        )
    values = [x.value if is_weight(x) else x for x in operands]
    row = functools.partial(_around_mean, _WRITES[name], eqn, uniform)
    value = with_traced_shardings(row, eqn, [cache.value, *values])
    # Or XLA repeats the write in each reader's fusion, and copies the cache to keep the old one.
    value = lax.optimization_barrier(value)
    return cache.holding(value)


def _around_mean(
    row: "_Row", eqn: Equation, uniform: Sequence[Uniform], cache: QArray, *operands: Any
) -> QArray:
    """A cache made with `sample=` stores each entry less the mean of the place that it goes to."""
    if (term := low_rank_of(cache)) is None:
        return row.write(eqn, uniform, cache, *operands)
    mean, plain = term.factors.floats(), without(cache, term)
    varied = {a for a, n in enumerate(mean.shape) if n != 1}
    if any(cache.shape[a] != result_of(eqn).shape[a] for a in varied):
        raise ValueError(
            f"{eqn.primitive.name} grows {cache!r} along an axis on which its sample's mean "
            "varies, so the new entries have none; make the cache at that size"
        )
    means = row.means(eqn, mean, *operands)
    operands = tuple(_less(x, means[i]) if i in means else x for i, x in enumerate(operands))
    uniform = [axes - varied if i in means else axes for i, axes in enumerate(uniform)]
    return with_transforms(row.write(eqn, uniform, plain, *operands), term)


def _less(x: Any, mean: jax.Array) -> Any:
    """Entries of a cache keep their codes if it has that very mean."""
    if not is_cache(x) or (term := low_rank_of(x)) is None:
        return as_floats(x).astype(jnp.float32) - mean
    return lax.cond(
        (term.factors.floats() == mean).all(),
        lambda: without(x, term),
        lambda: rounded_as(layout_of(without(x, term)), as_floats(with_dtype(x, "float32")) - mean),
    )


def filled(layout: Layout, x: jax.Array, uniform: Uniform, term: LowRank | None = None) -> QArray:
    """A new cache that holds `x`. Where that is constant, as zeros are, it is rounded just once."""

    def fill(x: jax.Array, factors: Factors | None) -> QArray:
        once = _narrowed(x, uniform.difference(tied_axes(layout, x.shape)))
        once = once.astype(jnp.float32) - factors.floats() if factors else once
        q = structure.broadcast(
            _entries(layout.for_shape(once.shape), once), x.shape, range(x.ndim)
        )
        return with_transforms(q, factors and LowRank(factors))

    args = jnp.asarray(x), term and term.factors
    return with_auto_axes(fill, args, lambda q: leaf_shardings(q, jax.typeof(x).sharding))


def marked(eqn: Equation, known: Write, x: Any, *factors: jax.Array) -> QArray:
    """What `quantize_cache` makes of `x`, in the function that is replayed."""
    layout = eqn.params["layout"]
    if not holds_cache(x):
        term = LowRank(Factors(*factors)) if factors else None
        return filled(layout, x.floats() if is_weight(x) else x, known.uniform[0], term)
    if x.value.format != layout.format or factors:
        raise ValueError(f"quantize_cache was given {x.value!r}; start from the floats")
    return x.value


def copy_target(eqn: Equation, known: Write, operands: Sequence[Any]) -> QArray | None:
    """For a constant, such as zeros, that a cache is copied into: that as a cache of its kind."""
    if not known.is_kept or (places := window_axes(eqn)) is None:
        return None
    x, new = operands[0], operands[2 if eqn.primitive.name == "scatter" else 1]
    if is_weight(x) or not holds_cache(new) or len(known.uniform[0]) < x.ndim:
        return None
    term, sources = low_rank_of(new.value), {to: a for a, to in places.items()}
    q = without(new.value, term)
    needed = {*tied_axes(layout_of(q), q.shape)}
    if term:
        needed |= {a for factor in term.stored for a, n in enumerate(factor.shape[:-1]) if n != 1}
    if any(a not in sources or q.shape[a] != x.shape[sources[a]] for a in needed):
        return None
    layout = layout_of(q).moved(
        [q.block_shape[places[a]] if a in places else 1 for a in range(x.ndim)],
        lambda axis: sources[axis + q.ndim] - x.ndim,
    )

    def placed(factor: jax.Array) -> jax.Array:
        return factor.reshape(
            [factor.shape[places[a]] if a in places else 1 for a in range(x.ndim)]
        )

    return filled(layout, x, known.uniform[0], term and LowRank(term.stored.map(placed)))


def reordered(site: Site, known: Write | None, operands: Sequence[Any]) -> QArray | None:
    """A product that only picks rows of a cache by one-hot rows, as beam search does."""
    eqn, cache, picks = site.eqn, operands[site.side], operands[1 - site.side]
    if not known or not known.is_kept or not holds_cache(cache) or is_weight(picks):
        return None
    dims, q = site.op.dims, cache.value
    if not {*dims.w_contracted, *dims.w_batch}.isdisjoint(tied_axes(layout_of(q), q.shape)):
        return None

    def pick(picks: jax.Array, q: QArray) -> QArray:
        picks = picks.transpose(*dims.x_batch, *dims.x_free(picks.ndim), *dims.x_contracted)
        free, batch = dims.w_free(q.ndim), tuple(range(len(dims.x_batch)))
        places = tuple(range(picks.ndim - 1, picks.ndim - 1 + len(free)))
        q = q.transpose(*dims.w_batch, *dims.w_contracted, *free)
        numbers = lax.GatherDimensionNumbers(places, (len(batch),), (len(batch),), batch, batch)
        sizes = (1,) * (len(batch) + 1) + q.shape[len(batch) + 1 :]
        indices = picks.argmax(-1, keepdims=True)
        rows = structure.gather(q, indices, numbers, sizes, lax.GatherScatterMode.CLIP)
        is_picked = jnp.expand_dims(picks.any(-1), places)
        rows = map_leaves(lambda leaf: jnp.where(is_picked, leaf, 0).astype(leaf.dtype), rows)
        rows = rows if site.side else rows.transpose(dims.swapped.unswap(q.ndim, picks.ndim))
        return cast(rows, result_of(eqn).dtype)

    return with_traced_shardings(pick, eqn, [picks, q])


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
    places = window_axes(eqn) or {}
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
    tied = tied_axes(layout_of(cache), cache.shape)
    _check_covers(cache, uniform[0] if operand_of(eqn).ndim else tied, "mask")
    mask = _narrowed(jnp.asarray(mask), tied)
    cases = tuple(
        x if is_qarray(x) else _narrowed(x, axes.difference(tied))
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


def _pad(eqn: Equation, _: Any, cache: QArray, old: Any, fill: Any) -> QArray:
    config = eqn.params["padding_config"]
    _check_covers(cache, [a for a, widths in enumerate(config) if not any(widths)])
    tied = tied_axes(layout_of(cache), cache.shape)
    row = [n if a in tied else 1 for a, n in enumerate(cache.shape)]
    is_old = lax.pad(
        jnp.ones([1 if a in tied else n for a, n in enumerate(cache.shape)], bool), False, config
    )
    (fill,) = _alike(cache, [jnp.zeros(row, cache.dtype) + as_floats(fill)])
    leaves = zip(*map(jax.tree.leaves, (old, fill)), strict=True)
    return _holding(
        cache, (jnp.where(is_old, lax.pad(a, a.dtype.type(0), config), b) for a, b in leaves)
    )


def _slice_means(eqn: Equation, mean: jax.Array, old: Any, new: Any, *starts: Any) -> Any:
    sizes = [n if m != 1 else 1 for n, m in zip(new.shape, mean.shape, strict=True)]
    return {0: mean, 1: lax.dynamic_slice(mean, starts, sizes, allow_negative_indices=False)}


def _scatter_means(eqn: Equation, mean: jax.Array, old: Any, indices: Any, new: Any) -> Any:
    def add(new: jax.Array) -> jax.Array:
        zeros, numbers = jnp.zeros(old.shape, new.dtype), eqn.params["dimension_numbers"]
        return lax.scatter_add(zeros, indices, new, numbers, mode=eqn.params["mode"])

    gather = jax.vjp(add, jnp.zeros(new.shape, mean.dtype))[1]
    return {0: mean, 2: gather(jnp.broadcast_to(mean, old.shape))[0]}


def _same_means(first: int) -> Callable[..., dict[int, jax.Array]]:
    return lambda _, mean, *operands: dict.fromkeys(range(first, len(operands)), mean)


class _Row(NamedTuple):
    """A primitive that writes into a cache.

    Attributes:
        write: `write(eqn, the operands' uniform axes, the cache, *operands)` gives the new cache.
        means: `means(eqn, mean, *operands)` gives, by operand, the cache's mean where it lands.
    """

    write: Callable[..., QArray]
    means: Callable[..., dict[int, jax.Array]]


_WRITES = {
    "dynamic_update_slice": _Row(_update_slice, _slice_means),
    "scatter": _Row(_scatter, _scatter_means),
    "select_n": _Row(_select, _same_means(1)),
    "concatenate": _Row(_concatenate, _same_means(0)),
    "pad": _Row(_pad, _same_means(0)),
}


def _narrowed(x: Any, axes: Collection[int]) -> Any:
    return x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]


def _alike(cache: QArray, pieces: Sequence[Any]) -> list[QArray]:
    return [_entries(layout_of(cache).for_shape(x.shape), x) for x in pieces]


def _entries(layout: Layout, x: Any) -> QArray:
    """Entries that were read from a cache like this one keep their codes."""
    if is_cache(x) and layout_of(x) == layout:
        return x
    return rounded_as(layout, jnp.asarray(as_floats(x)))


def _holding(cache: QArray, leaves: Iterable[jax.Array]) -> QArray:
    return relayout(jax.tree.unflatten(jax.tree.structure(cache), leaves))


def _check_covers(cache: QArray, whole: Collection[int], what: str = "write") -> None:
    if missed := [a for a in tied_axes(layout_of(cache), cache.shape) if a not in whole]:
        fits = [a - cache.ndim for a in sorted(whole) if cache.shape[a] != 1]
        fix = f"use quantize_cache(..., axis={fits[-1]})" if fits else "write whole rows"
        fix += ", or give the mask length 1 on that axis" * (what == "mask")
        raise ValueError(
            f"this {what} takes part of axis {missed[0] - cache.ndim} of {cache!r}, whose entries "
            f"are rounded together, so it would round old ones again; {fix}"
        )
