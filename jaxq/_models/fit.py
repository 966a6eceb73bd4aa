"""`fit`."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.calibrate import (
    Mask,
    mask_of,
    record,
    traced,
)
from jaxq._calibration.census import Census, followed
from jaxq._calibration.geometry import Geometry, geometry_of
from jaxq._calibration.held_out import Rows, beats, errors_of, judged_result
from jaxq._calibration.lockstep import Lockstep
from jaxq._calibration.rows import ALL
from jaxq._calibration.statistics import named_parts, warn_of_no_data
from jaxq._calibration.streams import Pair, Stream
from jaxq._interpreter.survey import Findings, survey_arrays
from jaxq._models.activations import check_activations, settings_for
from jaxq._models.fitter import Fits, Fitter, Serving, fitted_at_once, rounded_by_matrix
from jaxq._models.shared_scales import with_shared_scales
from jaxq._models.steps import Step, steps_from, warn_of_guesses
from jaxq._models.with_qarrays import with_qarrays
from jaxq._numerics.blocks import normalize_axes
from jaxq._qarray.qarray import QArray, as_floats, is_qarray
from jaxq._trees.conventions import LeafKind, Role
from jaxq._trees.paths import Leaf, check_parameters, flatten
from jaxq._trees.rules import Rule, Rules

_CHECKED_ONE_IN, _TUNED_ONE_IN = 8, 4  # of the batches
_LEAST_ROWS = 4  # in a batch's result, for a quarter of them to be other examples than the rest
# Of one pass's error. A fit that wins by this much need not be made again with the last eighth.
_CLEAR_WIN = 0.85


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
    Hessians, and one layer's activations for every batch. The whole model is then compared with
    one pass of GPTQ and with plain rounding on held-out data, and the best is returned.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`. The result is judged
            by its deepest array of floats, such as the logits.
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
    check_activations(activations, None)
    model = _Model(fn, tree, rules, _alike(batches), activations, mask, progress)
    everything = Rows(range(len(model.batches)), ALL)
    has_rows = model.rows >= _LEAST_ROWS
    if model.judged is None or (len(model.batches) == 1 and not has_rows):
        warnings.warn(
            "fn returns too few floats to compare the fit with GPTQ and rounding; pass several "
            "batches, and return the model's outputs, such as its logits, and not only a loss",
            stacklevel=2,
        )
        return model.finished(model.fitted(everything)[0].in_turn)
    kept, held_out = everything.split(_CHECKED_ONE_IN, has_rows)
    fits, exact = model.fitted(kept, held_out.batches)
    rounded = model.rounded()
    in_turn, one_pass, rounding = model.errors([*fits, rounded], exact, held_out)
    # So little data cannot show that one pass has not overfitted.
    is_scant = not has_rows and len(held_out.batches) * model.rows < _LEAST_ROWS
    rounding_wins = is_scant or beats(rounding, one_pass)
    if beats(in_turn, rounding if rounding_wins else one_pass):
        had_most = len(held_out.batches) * _CHECKED_ONE_IN <= len(everything.batches)
        is_clear = in_turn[1].sum() < _CLEAR_WIN * min(one_pass[1].sum(), rounding[1].sum())
        if had_most and is_clear and not model.unseen:
            return model.finished(fits.in_turn)
        del fits, rounded
        return model.finished(model.fitted(everything)[0].in_turn)
    del fits
    return model.finished(rounded if rounding_wins else model.fitted(everything)[0].one_pass)


class _Model:
    """A model with its data, and what is to become of each weight. Results are by leaf."""

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        tree: Any,
        rules: Rules,
        batches: list[Any],
        activations: Rules | None,
        mask: Mask | None,
        progress: bool,
    ) -> None:
        self.batches, self.unseen = batches, list[str]()
        self._fn, self._tree, self._mask, self._progress = fn, tree, mask, progress
        leaves, self._structure = flatten(tree)
        check_parameters(leaves)
        arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
        masks = [mask_of(mask, batch) for batch in batches]
        self._jaxpr, inputs = traced(fn, leaves, self._structure, arrays, batches[0], masks[0])
        self._inputs = list(
            zip(*map(jax.tree.leaves, zip(batches, masks, strict=True)), strict=True)
        )
        findings = survey_arrays(self._jaxpr, arrays, *inputs)
        self._steps, self._geometry = _steps(leaves, rules, findings)
        # Planning also makes a bad rule fail before the work.
        planned = {i: s.planned() for i, s in enumerate(self._steps) if s.quantizes}
        inputs_rules = _activation_rules(self._steps, activations)
        served = survey_arrays(self._jaxpr, arrays | planned, *inputs) if inputs_rules else {}
        self._serving, self._activations = Serving(inputs_rules, served), activations
        self._arrays = {i: as_floats(x) for i, x in arrays.items()}
        self._in_turn = self._fittable_in_turn()
        results = self._jaxpr.out_avals
        self.judged = judged_result(self._jaxpr, len(results) // (1 + (mask is not None)))
        self.rows = 0 if self.judged is None else math.prod(results[self.judged].shape[:-1])

    def fitted(self, rows: Rows, shown: Sequence[int] = ()) -> tuple[Fits, Iterator[list[Any]]]:
        """The weights, and the float model's results for the batches that are `shown`."""
        from rich.console import Console
        from rich.progress import Progress

        steps, geometry, parts = self._steps, self._geometry, rows.split(_TUNED_ONE_IN)
        self.unseen = []
        fits = self._fitted_at_once(parts)
        for i, step in enumerate(steps):
            if i not in geometry and step.format:
                fits[i] = Fits(*[step.apply()] * 2)
                self.unseen += [repr(step.leaf.path)] * (
                    step.quantizes and step.kind.role is Role.WEIGHT
                )
        settled = {i: s.leaf.value for i, s in enumerate(steps) if is_qarray(s.leaf.value)}
        settled |= {i: each.in_turn for i, each in fits.items()}
        handler = self._serving.handler(len(steps))
        values: dict[int, Any] = {
            i: Pair(
                self._arrays[i], handler.entered(i, q) if i in self._serving.rules else as_floats(q)
            )
            for i, q in settled.items()
        }
        console = Console(stderr=True, quiet=not self._progress)
        with Progress(console=console, disable=not self._progress, transient=True) as bar:
            task = bar.add_task("Fitting", total=sum(geometry[i].matrices for i in self._in_turn))
            fitter = Fitter(steps, geometry, self._serving, parts, lambda: bar.advance(task))
            lockstep = Lockstep(fitter, len(self.batches), handler)
            exact = lockstep.run(self._jaxpr, self._arguments(self._in_turn, values), shown)
        self.unseen += [repr(steps[i].leaf.path) for i in sorted(fitter.unseen)]
        fits |= {i: fitter.result(i) for i in self._in_turn}
        return Fits(*({i: each[way] for i, each in fits.items()} for way in (0, 1))), exact

    def rounded(self) -> dict[int, QArray]:
        return {
            i: rounded_by_matrix(step, self._geometry[i]) if i in self._in_turn else step.apply()
            for i, step in enumerate(self._steps)
            if step.quantizes
        }

    def errors(
        self, results: Sequence[Any], exact: Iterator[list[Any]], rows: Rows
    ) -> list[np.ndarray]:
        """Those of each result, when it is served."""
        arrays = {i: s.leaf.value for i, s in enumerate(self._steps) if s.leaf.is_array}

        @jax.jit
        def run(arrays: dict[int, Any], batch: Any) -> Any:
            y = with_qarrays(self._fn, activations=self._activations)(self._with(arrays), batch)
            return [x for x in jax.tree.leaves(y) if isinstance(x, jax.Array)][self.judged or 0]

        found: list[list[Any]] = [[] for _ in results]
        for index, outputs in zip(rows.batches, exact, strict=True):
            y, *padding = outputs[self.judged :: len(outputs) // (1 + (self._mask is not None))]
            for errors, result in zip(found, results, strict=True):
                served = run(arrays | result, self.batches[index])
                errors.append(np.asarray(errors_of(served, y, (*padding, False)[0], rows.part)))
        return [np.concatenate(errors, 1) for errors in found]

    def finished(self, result: Mapping[int, QArray]) -> Any:
        if self.unseen:
            warn_of_no_data(self.unseen, "are rounded without GPTQ there", 2)
        return self._with(result)

    def _with(self, values: Mapping[int, Any]) -> Any:
        return self._structure.unflatten(
            values.get(i, s.leaf.value) for i, s in enumerate(self._steps)
        )

    def _arguments(
        self, in_turn: Iterable[int], values: Mapping[int, Any], count: int | None = None
    ) -> list[Any]:
        weights = {i: followed(i, self._arrays[i], self._geometry[i]) for i in in_turn}
        streams = [Stream((list(each)[:count],) * 2) for each in self._inputs]  # type: ignore[arg-type]
        return [*(self._arrays | dict(values) | weights).values(), *streams]

    def _fittable_in_turn(self) -> set[int]:
        """One that is joined to a weight which cannot be fitted in turn is lost as well."""
        in_turn = {i for i, each in self._geometry.items() if _is_by_matrix(self._steps[i], each)}
        in_turn, previous = in_turn - self._serving.mixed, None
        while in_turn != previous:
            census, previous = Census(self._geometry), in_turn
            Lockstep(census, 0).run(self._jaxpr, self._arguments(in_turn, {}, 0))
            in_turn = census.regular()
        return in_turn

    def _fitted_at_once(self, parts: Sequence[Rows]) -> dict[int, Fits]:
        if not (at_once := self._geometry.keys() - self._in_turn):
            return {}
        rounding = self._serving.rounded if at_once & self._serving.rules.keys() else None
        records = [
            record(
                self._fn,
                self._tree,
                [self.batches[i] for i in rows.batches],
                self._mask,
                self._progress,
                only=at_once,
                part=rows.part,
                rounding=rounding,
            )
            for rows in parts
        ]
        fits = {}
        for i in sorted(at_once):
            path = self._steps[i].leaf.path
            seen = [each[path] for each in records]
            fits[i] = fitted_at_once(self._steps[i], self._geometry[i], seen)
            counts = sum(np.asarray(each.count) for each in seen)
            self.unseen += [] if np.all(counts) else [named_parts(path, counts)]
        return fits


def _steps(
    leaves: list[Leaf], rules: Rules, findings: dict[int, Findings]
) -> tuple[list[Step], dict[int, Geometry]]:
    geometry, steps = geometry_of(findings, leaves), steps_from(leaves, rules, findings)
    geometry = {i: each for i, each in geometry.items() if steps[i].quantizes}
    for i, each in geometry.items():
        steps[i] = dataclasses.replace(steps[i], kind=LeafKind(steps[i].kind.role, each.axes))
    for step in steps:
        if step.quantizes and step.rule and step.rule.rounding != "nearest_even":
            raise ValueError(f"fit does its own rounding; drop rounding={step.rule.rounding!r}")
    warn_of_guesses(steps, 2)
    return with_shared_scales(steps, findings), geometry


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


def _activation_rules(steps: Sequence[Step], rules: Rules | None) -> dict[int, Rule]:
    """For the leaves whose activations are rounded."""
    weights = {i: s.leaf for i, s in enumerate(steps) if s.quantizes or is_qarray(s.leaf.value)}
    if rules is None:
        return {}
    leaves = [dataclasses.replace(leaf, shares=None) for leaf in weights.values()]
    settings = settings_for(leaves, rules, None, dict)
    return {i: each.rule for i, each in zip(weights, settings, strict=True) if each.rule}


def _is_by_matrix(step: Step, geometry: Geometry) -> bool:
    """Whether the rule's blocks run within the matrices of a stack."""
    axis = step.rule.axis if step.rule else None
    return axis is None or not {*normalize_axes(axis, geometry.ranges.shape)} & {*geometry.stack}
