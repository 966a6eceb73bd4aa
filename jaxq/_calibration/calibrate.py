"""`calibrate`."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.census import Geometry, geometry_of, sharing
from jaxq._calibration.ranges import Ranges
from jaxq._calibration.recorder import Recorder, Rounding, Sums, Target
from jaxq._calibration.rows import ALL, Part
from jaxq._calibration.statistics import Calibration, Statistics
from jaxq._interpreter.jaxprs import AnyJaxpr
from jaxq._interpreter.padding import with_padding
from jaxq._interpreter.replay import replay
from jaxq._interpreter.survey import Findings, survey_arrays, survey_tree, trace_on_floats
from jaxq._interpreter.weight import Weight
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import row_sharding, with_sharding
from jaxq._qarray.qarray import is_qarray
from jaxq._trees.paths import Leaf, Structure, check_parameters, flatten

_SAMPLES = 4

Mask = Callable[[Any], Any]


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
    return record(fn, tree, batches, mask, progress, hessians=hessians)


def record(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    batches: Iterable[Any],
    mask: Mask | None,
    progress: bool,
    hessians: bool = True,
    only: Collection[int] | None = None,
    part: Part = ALL,
    rounding: Rounding | None = None,
) -> Calibration:
    """`only` has the indices of the leaves that need Hessians, if not all do.

    `part` and `rounding` are as in `Recorder`.
    """
    from rich.console import Console
    from rich.progress import track

    leaves, structure = flatten(tree)
    check_parameters(leaves)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    arrays = jax.tree.map(jnp.asarray, arrays)
    geometry: dict[int, Geometry] = {}
    sums: dict[int, Sums] = {}
    owners: dict[int, int] = {}  # the leaf whose sums have each one's Hessians
    shardings: dict[int, Any] = {}
    samples: list[Any] = []
    kinds: set[Any] = set()

    @functools.partial(jax.jit, donate_argnums=0)
    def add_batch(sums: dict[int, Sums], arrays: dict[int, Any], batch: Any, tokens: Any) -> Any:
        jaxpr, inputs = traced(fn, leaves, structure, arrays, batch, tokens)
        findings = functools.cache(lambda: survey_arrays(jaxpr, arrays, *inputs))
        refs, operands, targets = jax.tree.map(jax.new_ref, sums), dict(arrays), {}
        operands |= {i: Weight.of(i, x) for i, x in arrays.items() if is_qarray(x)}
        for i, each in geometry.items():
            count = len(each.ranges.bounds)
            uses = findings()[i].dot_numbers() if count > 1 else {}
            uses = uses if len(set(uses.values())) == count else {}  # a batch of another shape
            targets[i] = Target(each.axes, each.ranges, uses, refs[i])
            operands[i] = Weight.of(i, arrays[i], each.labels(i))
        replay(jaxpr, [*operands.values(), *inputs], Recorder(targets, part, rounding))
        return {
            i: each._replace(products=with_sharding(each.products, shardings.get(i)))
            for i, each in jax.tree.map(jax.freeze, refs).items()
        }

    def prepare_for(batch: Any) -> None:
        """A batch of another shape may take another path, on which weights stop sharing inputs."""
        findings = survey_tree(lambda tree: fn(tree, batch), leaves, structure)
        if not geometry:
            geometry.update(geometry_of(findings, leaves))
            sums.update(
                {i: Sums.empty(g.matrices, g.inputs, g.ranges) for i, g in geometry.items()}
            )
        wanted = {i: g for i, g in geometry.items() if hessians and (only is None or i in only)}
        shared = {}
        if not rounding and (alike := _may_share(wanted, findings, leaves)):
            jaxpr = trace_on_floats(fn, leaves, structure, arrays, batch)
            shared = sharing(jaxpr, arrays, batch, alike)
        before, firsts = dict(owners), dict[Any, int]()
        for i, each in wanted.items():
            owners[i] = firsts.setdefault((before.get(i), shared.get(i, i)), i)
            if owners[i] == i != before.get(i):
                shardings[i] = row_sharding(arrays[i], each.inputs)
                shape = each.matrices, *[each.inputs * (2 if rounding else 1)] * 2
                if before:
                    products = sums[before[i]].products.copy()
                else:
                    products = jnp.zeros(shape, jnp.float32, device=shardings[i])
                sums[i] = sums[i]._replace(products=products)

    bar = {
        "console": Console(stderr=True, quiet=not progress),
        "disable": not progress,
        "transient": True,
    }
    for batch in track(batches, "Calibrating", **bar):  # type: ignore[arg-type]
        if len(samples) < _SAMPLES:
            samples += first_batches([batch])
        kind = jax.tree.structure(batch), *map(jax.typeof, jax.tree.leaves(batch))
        if not geometry or (kind not in kinds and len(set(owners.values())) < len(owners)):
            kinds.add(kind)
            prepare_for(first_batches([batch])[0])
        sums = jax.block_until_ready(add_batch(sums, arrays, batch, mask_of(mask, batch)))
    if not samples:
        raise ValueError("batches is empty; calibrating needs at least one batch of inputs")
    results = {i: _result(leaves[i], each, sums.pop(i)) for i, each in geometry.items()}
    for i, owner in owners.items():
        seen = dataclasses.replace(results[i][0], second_moments=results[owner][0].second_moments)
        results[i] = seen, results[i][1]
    firsts = {leaf.path: i if leaf.shares is None else leaf.shares for i, leaf in enumerate(leaves)}
    statistics = {path: results[i][0] for path, i in firsts.items() if i in results}
    return Calibration(
        statistics, {path: results[firsts[path]][1] for path in statistics}, fn, samples
    )


def first_batches(batches: Iterable[Any]) -> list[Any]:
    """Copies, as a loader may reuse its buffers."""
    return [jax.tree.map(jnp.array, batch) for batch in itertools.islice(batches, _SAMPLES)]


def _may_share(
    geometry: dict[int, Geometry], findings: dict[int, Findings], leaves: Sequence[Leaf]
) -> dict[int, Geometry]:
    """Float weights with one product each, of which another has Hessians of the same shape."""
    shapes = {
        i: (each.stack_shape, each.inputs)
        for i, each in geometry.items()
        if len(findings[i].products) == 1 and not is_qarray(leaves[i].value)
    }
    counts = collections.Counter(shapes.values())
    return {i: geometry[i] for i, shape in shapes.items() if counts[shape] > 1}


def mask_of(mask: Mask | None, batch: Any) -> jax.Array | None:
    if mask is None:
        return None
    if not callable(mask):
        raise TypeError("mask must be a function of a batch, such as lambda tokens: tokens != 0")
    return jnp.asarray(mask(batch), bool)


def traced(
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


def _result(leaf: Leaf, geometry: Geometry, sums: Sums) -> tuple[Statistics, Ranges]:
    (axes, stack, ranges, groups), bounds = geometry, np.asarray(sums.bounds)
    *arrays, finite = _finished(sums, geometry.stack_shape)
    if not np.asarray(finite) or not np.isfinite(bounds).all():
        raise not_finite(leaf.path)
    ranges = dataclasses.replace(ranges, bounds=bounds, histogram=np.asarray(sums.histogram))
    return dataclasses.replace(
        Statistics(ranges.shape, axes, stack, *arrays), groups=groups
    ), ranges


@functools.partial(jax.jit, static_argnums=1)
def _finished(sums: Sums, stack: Shape) -> tuple[Any, ...]:
    counts = jnp.maximum(sums.count, 1).astype(jnp.float32)[:, None]
    means = None if sums.products is None else sums.products / counts[..., None]
    arrays = sums.count, sums.minimum, sums.maximum, means, sums.squares / counts
    is_finite = jnp.isfinite(sums.squares).all()  # which bound every product
    return *jax.tree.map(lambda x: x.reshape(stack + x.shape[1:]), arrays), is_finite
