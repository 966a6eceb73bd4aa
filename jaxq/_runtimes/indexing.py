"""XLA's gathers and scatters, as one index along one axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import FLOAT, INT, Node, Shape


class _Places(NamedTuple):
    """Where the windows lie, once the axes that they do not cover are merged into one.

    Attributes:
        groups: The operand's axes, for `merged`.
        axis: Which group has those `picked` axes.
        indices: [*batch, *the window on each picked axis].
        inside: Whether each window was within bounds, with the same rank.
    """

    groups: list[list[int]]
    axis: int
    indices: Node
    inside: Node

    @property
    def order(self) -> list[int]:
        return [a for group in self.groups for a in group]


def clamped(start: Node, last: Any) -> Node:
    return g.cast(g.clip(start, 0, g.cast(g.length_of(last), start.dtype)), INT)


def _places(shape: Shape, sizes: Shape, starts: dict[int, Node], batch: Shape) -> _Places:
    """`starts` broadcast to `batch`. A window starts at 0 on other axes."""
    picked = [a for a, n in enumerate(shape) if a in starts or sizes[a] != n] or [0]
    ndim, indices, inside = len(batch) + len(picked), g.constant(0, INT), g.constant(True)
    for i, a in enumerate(picked):
        start = starts.get(a, g.constant(0, INT))
        start = g.view(start, [*range(start.ndim), *[None] * (ndim - start.ndim)])
        within = clamped(start, shape[a] - sizes[a])
        inside = g.each("And", inside, g.each("Equal", g.cast(within, start.dtype), start))
        indices = indices * g.length_of(shape[a]) + within + g.iota(sizes[a], len(batch) + i, ndim)
    others = [[a] for a in range(len(shape)) if a not in picked]
    groups = [*others[: picked[0]], picked, *others[picked[0] :]]
    return _Places(
        groups, picked[0], g.expand(indices, (*batch, *(sizes[a] for a in picked))), inside
    )


def _starts(indices: Node, axes: Sequence[int], paired: Sequence[int], own: Sequence[int]) -> Any:
    """By the operand's axis. Those that are `paired` go along with the indices' `own` axes."""
    last = indices.ndim - 1
    starts = {a: g.view(g.cut(indices, last, i, 1), range(last)) for i, a in enumerate(axes)}
    return starts | {a: g.iota(indices.shape[b], b, last) for a, b in zip(paired, own, strict=True)}


def _window_axes(places: _Places, batch: int, dropped: Any, offsets: Sequence[int]) -> list[Any]:
    """For each axis of what is taken at the places, that of XLA's result or update, or None."""
    kept = [a for a in sorted(places.order) if a not in dropped]
    windows = [offsets[kept.index(a)] if a in kept else None for a in places.order]
    batches = [a for a in range(batch + len(offsets)) if a not in offsets]
    return [*windows[: places.axis], *batches, *windows[places.axis :]]


def _along(x: Node, places: _Places, ndim: int) -> Node:
    """Something shaped like the indices, to broadcast against what is taken."""
    after = ndim - places.axis - x.ndim
    return g.view(x, [*[None] * places.axis, *range(x.ndim), *[None] * after])


def gather(result: Any, x: Node, indices: Node, **params: Any) -> Node:
    numbers, batch = params["dimension_numbers"], indices.shape[:-1]
    paired = numbers.operand_batching_dims
    starts = _starts(indices, numbers.start_index_map, paired, numbers.start_indices_batching_dims)
    places = _places(x.shape, params["slice_sizes"], starts, batch)
    y = g.take(g.merged(x, *places.groups), places.indices, places.axis)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = g.constant(np.nan if params["fill_value"] is None else params["fill_value"], y.dtype)
        y = select(_along(places.inside, places, y.ndim), y, fill)
    dropped = (*numbers.collapsed_slice_dims, *paired)
    axes = _window_axes(places, len(batch), dropped, numbers.offset_dims)
    return g.view(y, g.inverse(axes, result.ndim))


def select(condition: Node, yes: Node, no: Node) -> Node:
    if yes.dtype != bool:
        return g.where(condition, yes, no)
    otherwise = g.each("And", g.each("Not", condition), no)
    return g.each("Or", g.each("And", condition, yes), otherwise)


def scatter(reduction: str, _: Any, x: Node, indices: Node, updates: Node, **params: Any) -> Node:
    if reduction == "none" and params["update_jaxpr"] is not None:
        raise g.Unsupported("it applies a function to each entry")
    numbers, batch = params["dimension_numbers"], indices.shape[:-1]
    paired = numbers.operand_batching_dims
    dropped, lengths = (*numbers.inserted_window_dims, *paired), iter(numbers.update_window_dims)
    sizes = tuple(1 if a in dropped else updates.shape[next(lengths)] for a in range(x.ndim))
    own = numbers.scatter_indices_batching_dims
    starts = _starts(indices, numbers.scatter_dims_to_operand_dims, paired, own)
    places = _places(x.shape, sizes, starts, batch)
    updates = g.view(updates, _window_axes(places, len(batch), dropped, numbers.update_window_dims))
    drops = params["mode"] != lax.GatherScatterMode.CLIP and places.inside.scalar is not True
    return _scattered(x, places, updates, reduction, drops)


def _scattered(x: Node, places: _Places, updates: Node, reduction: str, drops: bool) -> Node:
    """What is dropped goes into a spare row."""
    axis, indices, dtype = places.axis, places.indices, INT if x.dtype == bool else x.dtype
    rows = g.cast(g.merged(x, *places.groups), dtype)
    count = rows.shape[axis]
    if drops:
        indices = g.where(places.inside, indices, g.length_of(count))
        rows = g.concatenate([rows, g.cut(rows, axis, 0, 1)], axis)
    indices = g.reshape(indices, [math.prod(indices.shape)])
    updates = g.reshape(g.cast(updates, dtype), g.resized(rows.shape, axis, *indices.shape))
    y = g.make("Scatter", [rows, indices, updates], rows.shape, axis=axis, reduction=reduction)
    y = g.reshape(g.cut(y, axis, 0, count), [x.shape[a] for a in places.order])
    return g.cast(g.view(y, g.inverse(places.order, x.ndim)), x.dtype)


def dynamic_slice(x: Node, starts: Sequence[Node], sizes: Shape) -> Node:
    for axis, size in enumerate(sizes):
        if size != x.shape[axis]:
            start = clamped(starts[axis], x.shape[axis] - size)
            is_known = start.scalar is not None
            x = (
                g.cut(x, axis, start.scalar, size)
                if is_known
                else g.take(x, start + g.iota(size), axis)
            )
    return x


def update(x: Node, new: Node, starts: Sequence[Node]) -> Node:
    """As `lax.dynamic_update_slice`."""
    if new.shape == x.shape or 0 in new.shape:
        return new if new.shape == x.shape else x
    within = (clamped(i, n - m) for i, n, m in zip(starts, x.shape, new.shape, strict=True))
    return g.make("Update", [x, new, *within], x.shape)


def update_as_scatter(node: Node) -> Node:
    x, new, *starts = node.inputs
    partial = {a: start for a, start in enumerate(starts) if new.shape[a] != x.shape[a]}
    places = _places(x.shape, new.shape, partial, ())
    return _scattered(x, places, g.view(new, places.order), "none", drops=False)


def top_k(x: Node, k: Any, axis: int) -> list[Node]:
    """Of equal entries, the first comes first."""
    order = [*(a for a in range(x.ndim) if a != axis), axis]
    rows = g.view(x, order)
    node = g.make("TopK", [rows], (*rows.shape[:-1], k))
    both = g.results(node, [node, g.parameter(node.shape, INT)])
    return [g.view(y, g.inverse(order, x.ndim)) for y in both]


def sort(_: Any, *xs: Node, dimension: int, num_keys: int, **__: Any) -> list[Node]:
    """One stable sort for each key, from the last."""
    shape = xs[0].shape
    for index in reversed(range(num_keys)):
        key = g.cast(xs[index], INT) if xs[index].dtype == bool else xs[index]
        descending = -key if key.dtype == FLOAT else g.each("Sub", -1, key)
        if key.dtype == FLOAT:  # NaN sorts last
            descending = g.where(g.each("Equal", key, key), descending, -np.inf)
        order, places = top_k(descending, shape[dimension], dimension)[1], g.constant(0, INT)
        for a, n in enumerate(shape):
            places = places * g.length_of(n) + (
                order if a == dimension else g.iota(n, a, len(shape))
            )
        xs = tuple(g.take(g.reshape(x, [math.prod(shape)]), places) for x in xs)
    return list(xs)
