"""`fit`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.calibrate import (
    Mask,
    mask_of,
    record,
    warn_of_unmasked,
)
from jaxq._calibration.census import Census, followed
from jaxq._calibration.geometry import Geometry, geometry_of
from jaxq._calibration.lockstep import Lockstep, Visitor
from jaxq._calibration.statistics import named_parts, warn_of_no_data
from jaxq._calibration.streams import Pair, Stream
from jaxq._interpreter.survey import survey_tree, trace_on_floats
from jaxq._models.activations import check_activations
from jaxq._models.fitter import Fitter
from jaxq._models.steps import Step, steps_from, warn_of_costly_guesses
from jaxq._numerics.blocks import normalize_axes
from jaxq._qarray.qarray import as_floats, is_qarray
from jaxq._trees.conventions import LeafKind, Role
from jaxq._trees.paths import flatten
from jaxq._trees.rules import Rule, Rules, assign_rules


def fit(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    rules: Rules,
    batches: Iterable[Any],
    *,
    activations: Rules | None = None,
    mask: Mask | None = None,
    progress: bool = True,
) -> Any:
    """Quantizes a model for the least error on sample data, a layer at a time.

    Each weight is fitted by GPTQ to the inputs that reach it once earlier ones are quantized, and
    makes up for their errors as far as held-out rows show that to help. It holds one layer's
    Hessians, and one layer's activations for every batch.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`.
        tree: The parameters. NumPy arrays, mapped from disk or not, are read a matrix at a time.
        rules: As in `quantize_tree`.
        batches: Arrays, or pytrees of them, all of one shape.
        activations: As they will be in `with_qarrays`, with dynamic scales.
        mask: As in `calibrate`.
        progress: Whether to show a progress bar on standard error.

    Raises:
        ValueError: There is no batch, batches differ in shape, no weight reaches a product, or an
            activation is not finite.

    >>> import jax, jaxq
    >>> params = {"kernel": jax.random.normal(jax.random.key(0), (64, 8))}
    >>> batches = jax.random.normal(jax.random.key(1), (4, 32, 64))
    >>> jaxq.fit(lambda p, x: x @ p["kernel"], params, "int4-g32-h32", batches, progress=False)
    {'kernel': QArray(float32[64, 8] as int4-g32-h32, block=(32, 1))}
    """
    from rich.console import Console
    from rich.progress import Progress

    check_activations(activations, None)
    batches = _alike(batches)
    leaves, structure = flatten(tree)
    findings = survey_tree(lambda tree: fn(tree, batches[0]), leaves, structure)
    geometry = geometry_of(findings, leaves)
    steps = steps_from(leaves, rules, findings)
    geometry = {i: each for i, each in geometry.items() if steps[i].quantizes}
    for i, each in geometry.items():
        steps[i] = dataclasses.replace(steps[i], kind=LeafKind(steps[i].kind.role, each.axes))
    warn_of_costly_guesses(steps)
    for step in steps:  # so that a bad rule fails before the work
        _check(step)
    rounding = _activation_rules(steps, activations)

    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    jaxpr = trace_on_floats(fn, leaves, structure, arrays, batches[0])

    def walk(visitor: Visitor, values: Mapping[int, Any], count: int) -> None:
        inputs = zip(*map(jax.tree.leaves, batches), strict=True)
        streams = [Stream((list(each)[:count],) * 2) for each in inputs]  # type: ignore[arg-type]
        Lockstep(visitor, count).run(
            jaxpr, [*(values.get(i, x) for i, x in arrays.items()), *streams]
        )

    arrays = {i: as_floats(x) for i, x in arrays.items()}
    # One that is joined to a weight which cannot be fitted in turn is lost as well.
    in_turn, previous = {i for i, each in geometry.items() if _is_by_matrix(steps[i], each)}, None
    while in_turn != previous:
        census, previous = Census(geometry), in_turn
        walk(census, {i: followed(i, arrays[i], geometry[i]) for i in in_turn}, 0)
        in_turn = census.regular()

    at_once = geometry.keys() - in_turn
    seen = record(fn, tree, batches, mask, progress, only=at_once) if at_once else {}
    unseen = {
        i
        for i, s in enumerate(steps)
        if s.quantizes and i not in geometry and s.kind.role is Role.WEIGHT
    }
    results, counts = {}, {}
    for i, step in enumerate(steps):
        if i in at_once:
            step = dataclasses.replace(step, statistics=seen[step.leaf.path])
            counts[i] = np.asarray(seen[step.leaf.path].count)
            unseen |= set() if counts[i].all() else {i}
        if i not in in_turn:
            results[i] = step.apply()
    del seen

    values: dict[int, Any] = {i: followed(i, arrays[i], geometry[i]) for i in in_turn}
    values |= {i: Pair(arrays[i], as_floats(q)) for i, q in results.items() if steps[i].quantizes}
    with Progress(
        console=Console(stderr=True, quiet=not progress), disable=not progress, transient=True
    ) as bar:
        task = bar.add_task("Fitting", total=sum(geometry[i].matrices for i in in_turn))
        masks = [mask_of(mask, batch) for batch in batches]
        fitter = Fitter(
            dict(enumerate(steps)), geometry, rounding, masks, lambda: bar.advance(task)
        )
        walk(fitter, values, len(batches))
    if unseen := unseen | fitter.unseen:
        names = [named_parts(leaves[i].path, counts.get(i, 0)) for i in sorted(unseen)]
        warn_of_no_data(names, "are rounded without GPTQ there", 1)
    warn_of_unmasked([leaves[i].path for i in sorted(fitter.unmasked)])
    return structure.unflatten(
        fitter.result(i) if i in in_turn else results[i] for i in range(len(steps))
    )


def _alike(batches: Iterable[Any]) -> list[Any]:
    copies = [jax.tree.map(jnp.array, batch) for batch in batches]  # a loader may reuse buffers
    if not copies:
        raise ValueError("batches is empty; fitting needs at least one batch of inputs")
    kinds = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", batch) for batch in copies]
    for index, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(
                f"batch {index} is {kind}, but the first is {kinds[0]}; drop it, or pad them to "
                "one shape and pass mask="
            )
    return copies


def _check(step: Step) -> None:
    if step.quantizes and step.rule and step.rule.rounding != "nearest_even":
        raise ValueError(f"fit does its own rounding; drop rounding={step.rule.rounding!r}")
    if step.quantizes:
        like = jax.ShapeDtypeStruct(step.leaf.value.shape, step.leaf.value.dtype)
        jax.eval_shape(
            lambda x: dataclasses.replace(
                step, leaf=dataclasses.replace(step.leaf, value=x)
            ).apply(),
            like,
        )


def _activation_rules(steps: Sequence[Step], rules: Rules | None) -> dict[int, Rule | None]:
    weights = {i: s.leaf for i, s in enumerate(steps) if s.quantizes or is_qarray(s.leaf.value)}
    if rules is None:
        return dict.fromkeys(weights)
    assigned = assign_rules(rules, list(weights.values()), [Role.WEIGHT] * len(weights))
    return dict(zip(weights, assigned, strict=True))


def _is_by_matrix(step: Step, geometry: Geometry) -> bool:
    """Whether the rule's blocks run within the matrices of a stack."""
    axis = step.rule.axis if step.rule else None
    return axis is None or not {*normalize_axes(axis, geometry.ranges.shape)} & {*geometry.stack}
