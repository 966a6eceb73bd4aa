"""`calibrate`, and the handler that adds up the activations that meet each weight."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._calibration.census import shared_hessians
from jaxq._calibration.matrices import (
    ALL,
    AsRows,
    Labels,
    Matrices,
    Part,
    flat_labels,
    matrices_by_leaf,
)
from jaxq._calibration.statistics import (
    Calibration,
    Ranges,
    Statistics,
    histogram,
    joins_inputs,
    merge_bounds,
)
from jaxq._interpreter.padding import with_padding
from jaxq._interpreter.replay import Observer, replay
from jaxq._interpreter.sites import FloatOp, Handler, Phase, Site
from jaxq._interpreter.survey import survey_arrays, survey_tree, trace_on_floats
from jaxq._interpreter.weight import Weight
from jaxq._jax_internals import AnyJaxpr
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import is_explicitly_sharded, replicated, row_sharding, with_sharding
from jaxq._ops.matmul import as_multiplied
from jaxq._progress import tracked
from jaxq._qarray.qarray import as_floats, is_qarray
from jaxq._trees.paths import Leaf, Structure, check_parameters, flatten

# A calibration keeps this many batches for `plan`, and small ones beyond them for `export_model`.
SAMPLES, _MOST_SAMPLES, _SAMPLE_BYTES = 4, 128, 64 << 20

Mask = Callable[[Any], Any]
# round_inputs(site, x, leaf) gives the floats that this leaf will be multiplied by when served.
RoundInputs = Callable[[Site, jax.Array, int], jax.Array]


def calibrate(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    batches: Iterable[Any],
    *,
    hessians: bool = True,
    mask: Mask | None = None,
    progress: bool = True,
) -> Calibration:
    """Runs a model on sample data, and collects what reaches each weight's matmul or convolution.

    The result serves GPTQ in `quantize_tree`, static scales in `with_qarrays`, and `plan`. It
    holds K x K floats for each input of K channels, however many batches and weights meet it.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`.
        tree: The parameters, as they will go to `quantize_tree`. They are not changed.
        batches: Any iterable of arrays, or of pytrees of them.
        hessians: Without them it holds only ranges, which suffice for all but GPTQ.
        mask: `mask(batch)` is false for each token that is padding. Its axes are those of the
            tokens in the batch, and it follows them wherever the model moves them.
        progress: Whether to show a progress bar on standard error.

    Raises:
        ValueError: There is no batch, no weight reaches a product, or an activation is not finite.

    >>> import jax.numpy as jnp, jaxq
    >>> params, batches = {"kernel": jnp.ones((2, 3))}, [jnp.array([[1.0, -2.0]])]
    >>> seen = jaxq.calibrate(lambda p, x: x @ p["kernel"], params, batches, progress=False)
    >>> seen["kernel"].second_moments.tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    return record(fn, tree, batches, mask, progress, hessians_for=None if hessians else ())


def record(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    batches: Iterable[Any],
    mask: Mask | None,
    progress: bool,
    hessians_for: Collection[int] | None,
    part: Part = ALL,
    round_inputs: RoundInputs | None = None,
) -> Calibration:
    """`hessians_for` has indices of leaves, or is None for all. The rest is as in `_Recorder`."""
    leaves, structure = flatten(tree)
    check_parameters(leaves)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    arrays = jax.tree.map(jnp.asarray, arrays)
    weights: dict[int, Matrices] = {}
    ranges: dict[int, Ranges] = {}
    sums: dict[int, _Sums] = {}
    owners: dict[int, int] = {}  # for each leaf, the one whose sums hold its Hessians

    def sharding_of(i: int) -> Any:
        return row_sharding(arrays[i], weights[i].sizes[1])

    @functools.partial(jax.jit, donate_argnums=0)
    def add_batch(sums: dict[int, _Sums], values: dict[int, Any], batch: Any, tokens: Any) -> Any:
        jaxpr, inputs = trace_model(fn, leaves, structure, values, batch, tokens)
        findings = functools.cache(lambda: survey_arrays(jaxpr, values, *inputs))
        refs, targets = jax.tree.map(jax.new_ref, sums), {}
        operands = {i: Weight.of(i, x) if is_qarray(x) else x for i, x in values.items()}
        for i, matrices in weights.items():
            count = len(ranges[i].bounds)
            uses = findings()[i].dot_numbers() if count > 1 else {}
            uses = uses if len(set(uses.values())) == count else {}  # a batch of another shape
            targets[i] = _Target(matrices.inputs, ranges[i], uses, refs[i])
            operands[i] = Weight.of(i, values[i], matrices.labels(i) | {"part": ranges[i].label})
        replay(jaxpr, [*operands.values(), *inputs], _Recorder(targets, part, round_inputs))
        sums = jax.tree.map(jax.freeze, refs)
        for i in set(owners.values()):
            sums[i] = sums[i]._replace(products=with_sharding(sums[i].products, sharding_of(i)))
        return sums

    def allocate(batch: Any) -> None:
        """A batch of another shape may take another path, on which weights stop sharing inputs."""
        findings = survey_tree(lambda tree: fn(tree, batch), leaves, structure)
        if not weights:
            weights.update(matrices_by_leaf(findings, leaves))
            for i, matrices in weights.items():
                ranges[i] = Ranges.empty(leaves[i].value, findings[i])
                sums[i] = _Sums.empty(matrices.sizes[:2], ranges[i])
        wanted = {i: m for i, m in weights.items() if hessians_for is None or i in hessians_for}
        single = [i for i in wanted if len(findings[i].products) == 1 and not is_qarray(arrays[i])]
        shared = {}
        if not round_inputs and (alike := _with_equal_shapes({i: wanted[i] for i in single})):
            jaxpr = trace_on_floats(fn, leaves, structure, arrays, batch)
            shared = shared_hessians(jaxpr, arrays, batch, alike)
        before, firsts = dict(owners), dict[Any, int]()
        for i, matrices in wanted.items():
            owners[i] = firsts.setdefault((before.get(i), shared.get(i, i)), i)
            if owners[i] == i and not before:
                count, length, _ = matrices.sizes
                shape = count, *[length * (2 if round_inputs else 1)] * 2
                sums[i] = sums[i]._replace(products=jnp.zeros(shape, "f4", device=sharding_of(i)))
            elif owners[i] == i != before[i]:
                sums[i] = sums[i]._replace(products=sums[before[i]].products.copy())

    samples, kinds = list[Any](), set()
    with tracked(batches, "Calibrating", progress) as each:
        for batch in each:
            if _has_room(samples):
                samples.append(_copy_of(batch))
            kind = jax.tree.structure(batch), *map(jax.typeof, jax.tree.leaves(batch))
            if not weights or (kind not in kinds and len(set(owners.values())) < len(owners)):
                kinds.add(kind)
                allocate(_copy_of(batch))
            sums = jax.block_until_ready(add_batch(sums, arrays, batch, mask_of(mask, batch)))
    if not samples:
        raise ValueError("batches is empty; calibrating needs at least one batch of inputs")
    seen = {}
    for i, matrices in weights.items():
        seen[i], ranges[i] = _result(leaves[i].path, matrices, ranges[i], sums.pop(i))
    for i, owner in owners.items():
        seen[i] = dataclasses.replace(seen[i], second_moments=seen[owner].second_moments)
    index = {leaf.path: i if leaf.shares is None else leaf.shares for i, leaf in enumerate(leaves)}
    statistics = {path: seen[i] for path, i in index.items() if i in seen}
    return Calibration(statistics, {path: ranges[index[path]] for path in statistics}, fn, samples)


def _copy_of(batch: Any) -> Any:
    """A loader may reuse its buffers."""
    return jax.tree.map(jnp.array, batch)


def _has_room(samples: Sequence[Any]) -> bool:
    nbytes = sum(x.nbytes for x in jax.tree.leaves(samples[:1])) * (len(samples) + 1)
    return len(samples) < SAMPLES or (len(samples) < _MOST_SAMPLES and nbytes <= _SAMPLE_BYTES)


def kept_batches(batches: Iterable[Any]) -> list[Any]:
    """Those that a calibration keeps."""
    samples = list[Any]()
    for batch in batches:
        samples.append(_copy_of(batch))
        if not _has_room(samples):
            break
    return samples


def mask_of(mask: Mask | None, batch: Any) -> jax.Array | None:
    if mask is None:
        return None
    if not callable(mask):
        raise TypeError("mask must be a function of a batch, such as lambda tokens: tokens != 0")
    return jnp.asarray(mask(batch), bool)


def trace_model(
    fn: Any, leaves: Sequence[Leaf], structure: Structure, arrays: Any, batch: Any, tokens: Any
) -> tuple[AnyJaxpr, list[Any]]:
    """The model as a jaxpr, and what it takes after the arrays. `tokens` is the mask, or None."""
    jaxpr, inputs = trace_on_floats(fn, leaves, structure, arrays, batch), jax.tree.leaves(batch)
    if tokens is None:
        return jaxpr, inputs
    return with_padding(jaxpr, len(inputs), tokens), [*inputs, tokens]


def not_finite(path: str) -> ValueError:
    return ValueError(
        f"the activations that reach {path!r} hold NaN or Inf, or overflow when squared; "
        "check the batches and the model"
    )


def _with_equal_shapes(weights: dict[int, Matrices]) -> dict[int, Matrices]:
    """Those whose Hessians have the shape of another's."""
    shapes = {i: (matrices.stack_shape, matrices.sizes[1]) for i, matrices in weights.items()}
    counts = collections.Counter(shapes.values())
    return {i: weights[i] for i, shape in shapes.items() if counts[shape] > 1}


def _result(path: str, matrices: Matrices, ranges: Ranges, sums: "_Sums") -> tuple[Any, Ranges]:
    (shape, inputs, stack, groups), bounds = matrices, np.asarray(sums.bounds)
    arrays, is_finite = _means(sums, matrices.stack_shape)
    if not np.asarray(is_finite) or not np.isfinite(bounds).all():
        raise not_finite(path)
    ranges = dataclasses.replace(ranges, bounds=bounds, histogram=np.asarray(sums.histogram))
    return Statistics(shape, inputs, stack, **arrays, groups=groups), ranges


@functools.partial(jax.jit, static_argnums=1)
def _means(sums: "_Sums", stack: Shape) -> tuple[dict[str, Any], jax.Array]:
    """The arrays of `Statistics`, and whether they are finite."""
    counts = jnp.maximum(sums.count, 1).astype(jnp.float32)[:, None]
    means = None if sums.products is None else sums.products / counts[..., None]
    arrays = {"count": sums.count, "minimum": sums.minimum, "maximum": sums.maximum}
    arrays |= {"second_moments": means, "mean_square": sums.squares / counts}
    is_finite = jnp.isfinite(sums.squares).all()  # the squares bound every product
    return jax.tree.map(lambda x: x.reshape(stack + x.shape[1:]), arrays), is_finite


class _Sums(NamedTuple):
    """The running totals behind one weight's `Statistics` and `Ranges`: arrays, or references."""

    count: Any
    minimum: Any
    maximum: Any
    squares: Any
    bounds: Any
    histogram: Any
    products: Any = None

    @classmethod
    def empty(cls, shape: Shape, ranges: Ranges) -> "_Sums":
        """`shape` is [B, K]."""
        return cls(
            jnp.zeros(shape[0], jnp.int32),
            jnp.full(shape, jnp.inf, jnp.float32),
            jnp.full(shape, -jnp.inf, jnp.float32),
            jnp.zeros(shape, jnp.float32),
            jnp.array(ranges.bounds),
            jnp.array(ranges.histogram),
        )


class _Target(NamedTuple):
    """What to record for one parameter. Its weight has the labels leaf, part, matrix and input.

    Attributes:
        axes: The contracted axes that its Hessian is over.
        ranges: Which parts have a range of their own.
        uses: The number of the product at each position. One elsewhere counts for them all.
        sums: References, so that they can be written from inside any loop or branch.
    """

    axes: Shape
    ranges: Ranges
    uses: dict[tuple[int, ...], int]
    sums: _Sums


@dataclasses.dataclass(eq=False)
class _Recorder(Observer):
    """Records this `part` of each product's rows.

    With `round_inputs`, a Hessian is [2K, 2K]: that of the inputs and the rounded ones, joined.
    """

    targets: dict[int, _Target]
    part: Part = ALL
    round_inputs: RoundInputs | None = None

    def observe(self, site: Site, x: Any, w: Weight) -> None:
        applies = site.phase in (Phase.FORWARD, Phase.JVP) and not isinstance(site.op, FloatOp)
        if applies and w.labels and x.size and w.value.size:
            self._record(site, replicated(jnp.asarray(as_floats(x))), w)

    def fork(self, leaves: Sequence[int]) -> tuple[Handler, Callable[[], Any]]:
        targets = {}
        for leaf in self.targets.keys() & leaves:
            target = self.targets[leaf]
            empty = _Sums.empty(target.sums.minimum.shape, target.ranges)
            if (products := target.sums.products) is not None:
                empty = empty._replace(products=jnp.zeros(products.shape, jnp.float32))
            targets[leaf] = target._replace(sums=jax.tree.map(jax.new_ref, empty))
        refs = {leaf: target.sums for leaf, target in targets.items()}
        return dataclasses.replace(self, targets=targets), lambda: jax.tree.map(jax.freeze, refs)

    def join(self, state: dict[int, _Sums]) -> None:
        merges = jnp.add, jnp.minimum, jnp.maximum, jnp.add, _wider, jnp.add, jnp.add
        for leaf, sums in state.items():
            for ref, new, merge in zip(self.targets[leaf].sums, sums, merges, strict=True):
                if ref is not None:
                    ref[...] = merge(ref[...], new)  # type: ignore[operator]

    def _record(self, site: Site, given: jax.Array, w: Weight) -> None:
        as_rows, flat = AsRows.at(site, w), flat_labels(site, w)

        def rows(x: jax.Array) -> tuple[jax.Array, Labels]:
            x = as_rows(x.astype(jnp.float32), site.padding)
            x = x[:, self.part.of(x.shape[1])]
            is_shared = all(len(label) == 1 for label in flat.values())
            return _from_every_shard(x.reshape(1, -1, x.shape[2]) if is_shared else x, flat)

        floats = given.astype(jnp.float32)
        (x, labels), moved = rows(floats), as_multiplied(site.op, floats, w.value)[0]
        if not x.size:
            return
        # A static scale sees the inputs once the weight's transforms have moved onto them.
        moved = x if moved is floats else rows(replicated(moved))[0]
        targets = {leaf: self.targets[leaf] for leaf in w.leaves}
        bounds = jnp.stack([moved.min(1), moved.max(1)], -1)[:, :, None]
        is_joined = joins_inputs(site, w, {leaf: target.ranges for leaf, target in targets.items()})
        bounds = bounds if is_joined else merge_bounds(bounds, [1])
        for leaf, (axes, _, uses, sums) in targets.items():
            use, mine = uses.get(site.position, slice(None)), labels["leaf"] == leaf
            parts = jnp.where(mine, labels["part"], -1)
            _add_bounds(sums.bounds, use, parts, bounds)
            if not is_joined:  # those have no histogram of their own, and are not clipped
                _add_histogram(sums.histogram, use, parts, histogram(moved))
            summed = {a for o in w.origins if o.leaf == leaf for a in o.sources(site.contracted)}
            if summed and summed <= set(axes):
                round_inputs = sums.products is not None and self.round_inputs
                rounded = rows(round_inputs(site, given, leaf))[0] if round_inputs else None
                _add_rows(sums, x, rounded, jnp.where(mine, labels["matrix"], -1), labels["input"])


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
            length = x.shape[2 * axis]  # B, or K
            return jnp.broadcast_to(label, (*label.shape[:axis], length, *label.shape[axis + 1 :]))

        xs, labels = gathered(x), {key: gathered(whole(y)) for key, y in labels.items()}
        if not splits_inputs:  # shards of the outputs share their rows, which count once
            same = (y[1:] == y[:-1] for y in (xs, *labels.values()))
            repeats = jnp.stack([y.all(range(1, y.ndim)) for y in same]).all(0)
            xs = xs.at[1:].multiply(~repeats[:, None, None, None])
        x = jnp.concatenate(xs, 2 * axis)
        labels = {key: jnp.concatenate(y, axis) for key, y in labels.items()}
    return x, labels


def _add_bounds(ref: Any, use: int | slice, parts: jax.Array, bounds: jax.Array) -> None:
    bounds = merge_bounds(bounds, [a for a in (0, 1) if parts.shape[a] == 1])
    parts = jnp.broadcast_to(parts, jnp.broadcast_shapes(parts.shape, bounds.shape[:-1]))
    zeros = jnp.zeros(ref.shape[1], jnp.float32).at[parts]
    low = zeros.min(bounds[..., 0], mode="drop", wrap_negative_indices=False)
    high = zeros.max(bounds[..., 1], mode="drop", wrap_negative_indices=False)
    ref[use] = _wider(ref[use], jnp.stack([low, high], -1))


def _add_histogram(ref: Any, use: int | slice, parts: jax.Array, counts: jax.Array) -> None:
    """Adds each of the B rows of `counts`, once, to every part that its matrix holds."""
    present = _occurs(parts, len(counts), ref.shape[1]).astype(jnp.float32)
    ref[use] += jnp.matmul(present.T, counts, precision=lax.Precision.HIGHEST)


def _occurs(labels: jax.Array, entries: int, count: int) -> jax.Array:
    """[B, count]: whether each number occurs among the labels [B, K, N] of each matrix."""
    pairs = jnp.zeros((entries, count), bool).at[jnp.arange(entries)[:, None, None], labels]
    return pairs.set(True, mode="drop", wrap_negative_indices=False)


def _wider(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([jnp.minimum(a[..., 0], b[..., 0]), jnp.maximum(a[..., 1], b[..., 1])], -1)


def _add_products(ref: Any, matrix: Any, columns: jax.Array) -> None:
    multiply = functools.partial(jnp.matmul, columns, columns.T, precision=lax.Precision.HIGHEST)
    if not is_explicitly_sharded(total := ref[...]):
        ref[matrix] += multiply()
        return
    # A reference on an Explicit mesh cannot be indexed.
    sharding = jax.typeof(total).sharding
    own = lax.dynamic_index_in_dim(total, matrix) + multiply(
        out_sharding=sharding.update(spec=jax.P(*sharding.spec[1:]))
    )
    ref[...] = lax.dynamic_update_index_in_dim(total, own, matrix, 0)


def _add_rows(
    sums: _Sums, x: jax.Array, rounded: Any, matrices: jax.Array, inputs: jax.Array
) -> None:
    """Adds each `x[b]`, once, to every matrix of the parameter that the product's `b`th holds."""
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
        if rounded is not None:
            columns = jnp.concatenate([columns, placed.add(rounded[b].T, mode="drop")])
        if sums.products is not None:
            _add_products(sums.products, m, columns)

    if len(x) == matrices.size == 1:
        return add(0, jnp.maximum(matrices[0, 0, 0], 0))
    present = _occurs(matrices, len(x), count)
    entries, numbers = jnp.nonzero(present, size=min(present.size, len(x) * matrices[0].size))
    lax.fori_loop(0, present.sum(), lambda i, _: add(entries[i], numbers[i]), None)
