"""The handler that adds up the activations that meet each weight."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._calibration.ranges import Ranges, histogram, joins_inputs, widen
from jaxq._calibration.rows import ALL, AsRows, Labels, Part, flat_labels
from jaxq._interpreter.replay import Observer
from jaxq._interpreter.sites import Handler, Phase, Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Conv, Dot
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import is_explicitly_sharded, replicated
from jaxq._ops.matmul import as_multiplied
from jaxq._qarray.qarray import as_floats


class Sums(NamedTuple):
    """Running totals for each matrix of a stack, and those of `Ranges`. Arrays, or references."""

    count: Any
    minimum: Any
    maximum: Any
    squares: Any
    bounds: Any
    histogram: Any
    products: Any = None

    @classmethod
    def empty(cls, matrices: int, inputs: int, ranges: Ranges) -> "Sums":
        return cls(
            jnp.zeros(matrices, jnp.int32),
            jnp.full((matrices, inputs), jnp.inf, jnp.float32),
            jnp.full((matrices, inputs), -jnp.inf, jnp.float32),
            jnp.zeros((matrices, inputs), jnp.float32),
            jnp.array(ranges.bounds),
            jnp.array(ranges.histogram),
        )


class Target(NamedTuple):
    """What to record for one parameter. Its weight has the labels leaf, part, matrix and input.

    Attributes:
        axes: The contracted axes that its Hessian is over.
        ranges: Its parts.
        uses: The number of the product at each position. Any other counts for them all.
        sums: References, so that they can be written from inside any loop or branch.
    """

    axes: Shape
    ranges: Ranges
    uses: dict[tuple[int, ...], int]
    sums: Sums


# rounding(site, x, leaf) is what that parameter will be multiplied by.
Rounding = Callable[[Site, jax.Array, int], jax.Array]


@dataclasses.dataclass(eq=False)
class Recorder(Observer):
    """With `rounding`, each Hessian is that of the inputs and the rounded ones, side by side."""

    targets: dict[int, Target]
    part: Part = ALL
    rounding: Rounding | None = None

    def observe(self, site: Site, x: Any, w: Weight) -> None:
        is_forward = site.phase in (Phase.FORWARD, Phase.JVP)
        if is_forward and w.labels and isinstance(site.op, Dot | Conv) and x.size and w.value.size:
            self._record(site, replicated(jnp.asarray(as_floats(x))), w)

    def fork(self, leaves: Sequence[int]) -> tuple[Handler, Callable[[], Any]]:
        targets = {}
        for leaf in self.targets.keys() & leaves:
            target = self.targets[leaf]
            matrices, inputs = target.sums.minimum.shape
            empty = Sums.empty(matrices, inputs, target.ranges)
            if (products := target.sums.products) is not None:
                empty = empty._replace(products=jnp.zeros(products.shape, jnp.float32))
            targets[leaf] = target._replace(sums=jax.tree.map(jax.new_ref, empty))
        refs = {leaf: target.sums for leaf, target in targets.items()}
        return dataclasses.replace(self, targets=targets), lambda: jax.tree.map(jax.freeze, refs)

    def join(self, state: dict[int, Sums]) -> None:
        merges = jnp.add, jnp.minimum, jnp.maximum, jnp.add, _wider, jnp.add, jnp.add
        for leaf, sums in state.items():
            for ref, new, merge in zip(self.targets[leaf].sums, sums, merges, strict=True):
                if ref is not None:
                    ref[...] = merge(ref[...], new)  # type: ignore[operator]

    def _record(self, site: Site, x: jax.Array, w: Weight) -> None:
        as_rows, flat = AsRows.at(site, w), flat_labels(site, w)
        given, x = x, x.astype(jnp.float32)

        def rows(x: jax.Array) -> tuple[jax.Array, Labels]:
            x = as_rows(x.astype(jnp.float32), site.padding, self.part)
            is_shared = all(len(label) == 1 for label in flat.values())
            return _from_every_shard(x.reshape(1, -1, x.shape[2]) if is_shared else x, flat)

        moved = as_multiplied(site.op, x, w.value)[0]
        rounded = None if moved is x else rows(replicated(moved))[0]
        x, labels = rows(x)
        if not x.size:
            return
        rounded = x if rounded is None else rounded  # what a static scale will see
        targets = {leaf: self.targets[leaf] for leaf in w.leaves}
        bounds = jnp.stack([rounded.min(1), rounded.max(1)], -1)[:, :, None]
        is_joined = joins_inputs(site, w, {leaf: target.ranges for leaf, target in targets.items()})
        bounds = bounds if is_joined else widen(bounds, [1])
        for leaf, target in targets.items():
            mine = labels["leaf"] == leaf
            use = target.uses.get(site.position, slice(None))
            parts = jnp.where(mine, labels["part"], -1)
            _add_bounds(target.sums.bounds, use, parts, bounds)
            if not is_joined:  # those have no histogram of their own, and are not clipped
                _add_histogram(target.sums.histogram, use, parts, histogram(rounded))
            axes = {a for o in w.origins if o.leaf == leaf for a in o.sources(site.contracted)}
            if axes and axes <= set(target.axes):
                rounding = target.sums.products is not None and self.rounding
                served = rows(rounding(site, given, leaf))[0] if rounding else None
                _add_rows(
                    target.sums, x, served, jnp.where(mine, labels["matrix"], -1), labels["input"]
                )


def _from_every_shard(x: jax.Array, labels: Labels) -> tuple[jax.Array, Labels]:
    """Inside `shard_map`, each device records all that every device multiplies."""
    for name in jax.sharding.get_abstract_mesh().manual_axes:
        splits_inputs = name in jax.typeof(labels["input"]).manual_axis_type.varying
        axis = int(splits_inputs)

        def gathered(y: jax.Array, name: str = name) -> jax.Array:
            if name not in jax.typeof(y).manual_axis_type.varying:
                y = lax.pcast(y, name, to="varying")
            return lax.all_gather(y, name, to="invarying")

        def whole(label: jax.Array, axis: int = axis, x: jax.Array = x) -> jax.Array:
            shape = (
                (len(x), *label.shape[1:])
                if axis == 0
                else (len(label), x.shape[2], *label.shape[2:])
            )
            return jnp.broadcast_to(label, shape)

        xs, labels = gathered(x), {key: gathered(whole(y)) for key, y in labels.items()}
        if not splits_inputs:  # shards of the outputs share their rows, which count once
            same = (y[1:] == y[:-1] for y in (xs, *labels.values()))
            repeats = jnp.stack(
                [y.reshape(len(y), math.prod(y.shape[1:])).all(1) for y in same]
            ).all(0)
            xs = xs.at[1:].multiply(~repeats[:, None, None, None])
        x = jnp.concatenate(xs, 2 * axis)
        labels = {key: jnp.concatenate(y, axis) for key, y in labels.items()}
    return x, labels


def _add_bounds(ref: Any, use: int | slice, parts: jax.Array, bounds: jax.Array) -> None:
    bounds = widen(bounds, [a for a in (0, 1) if parts.shape[a] == 1])
    parts = jnp.broadcast_to(parts, jnp.broadcast_shapes(parts.shape, bounds.shape[:-1]))
    zeros = jnp.zeros(ref.shape[1], jnp.float32).at[parts]
    low = zeros.min(bounds[..., 0], mode="drop", wrap_negative_indices=False)
    high = zeros.max(bounds[..., 1], mode="drop", wrap_negative_indices=False)
    ref[use] = _wider(ref[use], jnp.stack([low, high], -1))


def _add_histogram(ref: Any, use: int | slice, parts: jax.Array, counts: jax.Array) -> None:
    """Each part that is among an entry of the batch gets that entry's counts, once."""
    present = _among_entries(parts, len(counts), ref.shape[1]).astype(jnp.float32)
    ref[use] += jnp.matmul(present.T, counts, precision=lax.Precision.HIGHEST)


def _among_entries(labels: jax.Array, entries: int, count: int) -> jax.Array:
    """[entries, count]: whether each number is among each entry's labels."""
    pairs = jnp.zeros((entries, count), bool).at[jnp.arange(entries)[:, None, None], labels]
    return pairs.set(True, mode="drop", wrap_negative_indices=False)


def _wider(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([jnp.minimum(a[..., 0], b[..., 0]), jnp.maximum(a[..., 1], b[..., 1])], -1)


def _add_products(ref: Any, matrix: Any, columns: jax.Array) -> None:
    multiply = functools.partial(jnp.matmul, columns, columns.T, precision=lax.Precision.HIGHEST)
    if not is_explicitly_sharded(total := ref[...]):
        ref[matrix] += multiply()
        return
    # Such a reference takes no index.
    sharding = jax.typeof(total).sharding
    own = lax.dynamic_index_in_dim(total, matrix) + multiply(
        out_sharding=sharding.update(spec=jax.P(*sharding.spec[1:]))
    )
    ref[...] = lax.dynamic_update_index_in_dim(total, own, matrix, 0)


def _add_rows(
    sums: Sums, x: jax.Array, served: Any, matrices: jax.Array, inputs: jax.Array
) -> None:
    """Each matrix that is among an entry of the batch gets that entry's rows, once."""
    count, length = sums.minimum.shape

    def add(b: Any, m: Any) -> None:
        own = matrices[jnp.minimum(b, len(matrices) - 1)] == m
        own, places = jnp.broadcast_arrays(own, inputs[jnp.minimum(b, len(inputs) - 1)])
        column = own.any(0).argmax()
        # No one Hessian describes outputs that take their inputs in different orders.
        is_consistent = (~own | (places == places[:, column, None])).all()
        places = jnp.where(own[:, column] & is_consistent, places[:, column], length)
        places = jnp.broadcast_to(places, x.shape[2:])
        placed = jnp.zeros((length, x.shape[1]), x.dtype).at[places]
        columns = placed.add(x[b].T, mode="drop")
        is_data = (columns != 0).any(0)  # routing and padding leave rows of zeros
        columns = jnp.where(jnp.isnan(columns), jnp.inf, columns)  # a maximum may drop NaN
        seen = jnp.zeros(length, bool).at[places].set(True, mode="drop")[:, None] & is_data
        sums.count[m] += is_data.sum(dtype=jnp.int32)
        sums.minimum[m] = jnp.minimum(sums.minimum[m], jnp.where(seen, columns, jnp.inf).min(1))
        sums.maximum[m] = jnp.maximum(sums.maximum[m], jnp.where(seen, columns, -jnp.inf).max(1))
        sums.squares[m] += jnp.square(columns).sum(1)
        if served is not None:
            columns = jnp.concatenate([columns, placed.add(served[b].T, mode="drop")])
        if sums.products is not None:
            _add_products(sums.products, m, columns)

    if len(x) == matrices.size == 1:
        return add(0, jnp.maximum(matrices[0, 0, 0], 0))
    present = _among_entries(matrices, len(x), count)
    entries, numbers = jnp.nonzero(present, size=min(present.size, len(x) * matrices[0].size))
    lax.fori_loop(0, present.sum(), lambda i, _: add(entries[i], numbers[i]), None)
