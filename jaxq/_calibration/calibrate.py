"""`calibrate`."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.ranges import Ranges
from jaxq._calibration.recorder import Recorder, Sums, Target
from jaxq._calibration.statistics import Calibration, Statistics
from jaxq._interpreter.replay import replay
from jaxq._interpreter.sites import Multiply
from jaxq._interpreter.survey import Findings, survey_tree, trace_on_floats
from jaxq._interpreter.weight import Weight, index_label, leaf_label
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import is_qarray
from jaxq._trees.paths import Leaf, flatten, listed

_SAMPLES = 4

Mask = Callable[[Any], Any]


class Geometry(NamedTuple):
    """How a parameter divides into matrices, each with a Hessian, and into parts with a range."""

    axes: Shape
    stack: Shape
    ranges: Ranges

    def labels(self, leaf: int) -> dict[str, np.ndarray]:
        shape = self.ranges.shape
        return {
            "leaf": leaf_label(leaf, len(shape)),
            "part": self.ranges.label,
            "matrix": index_label(shape, self.stack),
            "input": index_label(shape, self.axes),
        }

    @property
    def channels(self) -> Shape:
        return tuple(a for a in range(len(self.ranges.shape)) if a not in self.axes + self.stack)

    @property
    def matrices(self) -> int:
        return math.prod(self.ranges.shape[a] for a in self.stack)

    @property
    def inputs(self) -> int:
        return math.prod(self.ranges.shape[a] for a in self.axes)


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
    holds K x K floats for a weight with K inputs, however many batches there are.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`.
        tree: The parameters, as they will go to `quantize_tree`. They are not changed.
        batches: Any iterable of arrays, or of pytrees of them.
        hessians: Without them it holds only ranges, which suffice for static scales and `plan`.
        mask: `mask(batch)` is false for each token that is padding. It applies to the matmuls whose
            rows have its shape, and a warning names the others.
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
) -> Calibration:
    """`only` has the indices of the leaves that need Hessians, if not all do."""
    from rich.console import Console
    from rich.progress import track

    leaves, structure = flatten(tree)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    arrays = jax.tree.map(jnp.asarray, arrays)
    geometry: dict[int, Geometry] = {}
    sums: dict[int, Sums] = {}
    samples: list[Any] = []
    unmasked: set[int] = set()

    @functools.partial(jax.jit, donate_argnums=0)
    def add_batch(sums: dict[int, Sums], arrays: dict[int, Any], batch: Any) -> dict[int, Sums]:
        def trace(tree: Any) -> Any:
            return fn(tree, batch)

        findings = functools.cache(lambda: survey_tree(trace, leaves, structure))
        refs, operands, targets = jax.tree.map(jax.new_ref, sums), dict(arrays), {}
        for i, each in geometry.items():
            count = len(each.ranges.bounds)
            uses = findings()[i].dot_numbers() if count > 1 else {}
            uses = uses if len(set(uses.values())) == count else {}  # a batch of another shape
            targets[i] = Target(each.axes, each.ranges, uses, refs[i])
            operands[i] = Weight.of(i, arrays[i], each.labels(i))
        jaxpr = trace_on_floats(trace, leaves, structure, arrays)
        replay(
            jaxpr,
            list(operands.values()),
            Recorder(targets, Multiply(), mask_of(mask, batch), unmasked),
        )
        return jax.tree.map(jax.freeze, refs)

    bar = {
        "console": Console(stderr=True, quiet=not progress),
        "disable": not progress,
        "transient": True,
    }
    for batch in track(batches, "Calibrating", **bar):  # type: ignore[arg-type]
        if len(samples) < _SAMPLES:
            samples.append(jax.tree.map(jnp.array, batch))  # a loader may reuse its buffers
        if not geometry:
            findings = survey_tree(lambda tree: fn(tree, samples[0]), leaves, structure)
            geometry |= geometry_of(findings, leaves)
            sums = {
                i: Sums.empty(
                    g.matrices, g.inputs, g.ranges, hessians and (only is None or i in only)
                )
                for i, g in geometry.items()
            }
        sums = jax.block_until_ready(add_batch(sums, arrays, batch))
    if not samples:
        raise ValueError("batches is empty; calibrating needs at least one batch of inputs")
    warn_of_unmasked([leaves[i].path for i in sorted(unmasked) if only is None or i in only], 2)
    results = {i: _result(leaves[i], each, sums.pop(i)) for i, each in geometry.items()}
    firsts = {leaf.path: i if leaf.shares is None else leaf.shares for i, leaf in enumerate(leaves)}
    statistics = {path: results[i][0] for path, i in firsts.items() if i in results}
    return Calibration(
        statistics, {path: results[firsts[path]][1] for path in statistics}, fn, samples
    )


def mask_of(mask: Mask | None, batch: Any) -> jax.Array | None:
    if mask is None:
        return None
    if not callable(mask):
        raise TypeError("mask must be a function of a batch, such as lambda tokens: tokens != 0")
    return jnp.asarray(mask(batch), bool)


def warn_of_unmasked(paths: Sequence[str], depth: int = 1) -> None:
    if paths:
        warnings.warn(
            f"the rows that reach {listed(list(map(repr, paths)))} do not have the mask's shape, "
            "so all of them count there",
            stacklevel=depth + 2,
        )


def not_finite(path: str) -> ValueError:
    return ValueError(
        f"the activations that reach {path!r} hold NaN or Inf, or overflow when squared; "
        "check the batches and the model"
    )


def geometry_of(findings: dict[int, Findings], leaves: list[Leaf]) -> dict[int, Geometry]:
    """A Hessian is over the axes of the weight's first product."""
    geometry, several = {}, []
    for i, found in sorted(findings.items()):
        if found.products and leaves[i].value.size:
            axes, count = found.products[0].contracted, len(set(found.dot_numbers().values()))
            uses = [use for use in found.products if set(use.contracted) <= set(axes)]
            stack = tuple(sorted({a for use in uses for a in use.stack if a not in axes}))
            ranges = Ranges.empty(tuple(leaves[i].value.shape), found.products, count)
            if is_qarray(leaves[i].value):
                ranges = dataclasses.replace(ranges, rotation=leaves[i].value.format.rotation)
            geometry[i] = Geometry(axes, stack, ranges)
            several += [repr(leaves[i].path)] * (len(uses) < len(found.products))
    if several:
        warnings.warn(
            f"the model contracts different axes of {listed(several)} in different products, and "
            "GPTQ will fit only the first",
            stacklevel=3,
        )
    if geometry:
        return geometry
    changed = [
        f"{leaves[i].path!r} (by {', '.join(sorted(found.lost_at))})"
        for i, found in findings.items()
        if found.lost_at and leaves[i].value.ndim > 1
    ]
    raise ValueError(
        "no array of the tree reaches a matmul or a convolution"
        + (
            f" unchanged; the model first changes {listed(changed)}, so do that outside fn"
            if changed
            else "; fn(tree, batch) must run the model on the tree that it is given, not on one "
            "that it closes over"
        )
    )


def _result(leaf: Leaf, geometry: Geometry, sums: Sums) -> tuple[Statistics, Ranges]:
    (axes, stack, ranges), bounds = geometry, np.asarray(sums.bounds)
    *arrays, finite = _finished(sums, tuple(ranges.shape[a] for a in stack))
    if not np.asarray(finite) or not np.isfinite(bounds).all():
        raise not_finite(leaf.path)
    return Statistics(ranges.shape, axes, stack, *arrays), dataclasses.replace(
        ranges, bounds=bounds
    )


@functools.partial(jax.jit, static_argnums=1)
def _finished(sums: Sums, stack: Shape) -> tuple[Any, ...]:
    counts = jnp.maximum(sums.count, 1).astype(jnp.float32)[:, None, None]
    means = None if sums.products is None else sums.products / counts
    arrays = sums.count, sums.minimum, sums.maximum, means
    # An input that saw no data has Inf for its least value.
    is_finite = (sums.minimum > -jnp.inf).all() & (sums.maximum < jnp.inf).all()
    is_finite = is_finite if means is None else jnp.isfinite(means).all()
    return *jax.tree.map(lambda x: x.reshape(stack + x.shape[1:]), arrays), is_finite
