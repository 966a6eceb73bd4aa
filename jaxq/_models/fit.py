"""`fit`."""

import collections
import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxq._calibration.calibrate import Mask, mask_of, not_finite, record, traced
from jaxq._calibration.census import (
    Census,
    Geometry,
    Matrix,
    Piece,
    followed,
    geometry_of,
    pieces_of,
)
from jaxq._calibration.gptq import Batch, Matrices, Moments, corrections, moments_of
from jaxq._calibration.held_out import Rows, beats, errors_of, judged_result
from jaxq._calibration.lockstep import Lockstep, Pair, Stream
from jaxq._calibration.rows import ALL, AsRows, matrix_axes
from jaxq._calibration.statistics import Statistics, named_parts, warn_of_no_data
from jaxq._interpreter.sites import Handler, Multiply, Site
from jaxq._interpreter.survey import Findings, survey_arrays
from jaxq._interpreter.weight import Weight
from jaxq._models.activations import (
    RoundActivations,
    Setting,
    check_activations,
    rounded_floats,
    settings_for,
)
from jaxq._models.leaf_plan import LeafPlan, plan_leaves, warn_of_guesses
from jaxq._models.quantize_tree import with_shared_scales
from jaxq._models.with_qarrays import with_qarrays
from jaxq._numerics.blocks import Shape, normalize_axes
from jaxq._numerics.meshes import replicated, row_sharding, with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_floats, is_qarray, leaves_of, to_array, with_dtype
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.conventions import LeafKind, Role
from jaxq._trees.paths import Leaf, check_parameters, flatten
from jaxq._trees.rules import Rule, Rules


class Fits(NamedTuple):
    """One weight or matrix, quantized in two ways."""

    in_turn: Any
    one_pass: Any


class Serving:
    """What `with_qarrays` will do with each weight's activations, by the planned tree's survey."""

    def __init__(self, rules: Mapping[int, Rule], findings: Mapping[int, Findings]) -> None:
        self.rules = rules
        uses = [(leaf, use) for leaf, found in findings.items() for use in found.products]
        self._rotations = {(leaf, use.site.op): use.transform for leaf, use in uses}
        # Joined to a weight whose activations have another rule.
        self.mixed = {leaf for leaf, use in uses if len({*map(rules.get, use.joined)}) > 1}

    def handler(self, leaves: int) -> Handler:
        settings = tuple(Setting("", self.rules.get(i)) for i in range(leaves))
        return RoundActivations(Multiply(), settings, False)

    def how(self, site: Site, leaf: int) -> tuple[Any, ...] | None:
        """The arguments of `rounded_floats` besides the activations, if they are rounded."""
        if leaf not in self.rules or not site.contracted:
            return None
        return site.op, self.rules[leaf], self._rotations.get((leaf, site.op))

    def rounded(self, site: Site, x: jax.Array, leaf: int) -> jax.Array:
        how = jnp.issubdtype(x.dtype, jnp.floating) and self.how(site, leaf)
        return _rounded(x, *how) if how else x


@dataclasses.dataclass
class _Product:
    site: Site
    weights: Pair
    pieces: list[Piece]
    residual: Stream | None = None


@dataclasses.dataclass
class Fitter:
    """Quantizes each matrix against the inputs that reach it in the quantized model.

    It also gives each one pass of GPTQ, on those of the float model, to be compared with.

    Attributes:
        steps: By leaf.
        geometry: By leaf.
        serving: How activations will be rounded.
        rows: Those to fit to, and those that tune the fit.
        advance: Called after each matrix.
        unseen: The leaves with a matrix that saw no data.
    """

    steps: Sequence[LeafPlan]
    geometry: Mapping[int, Geometry]
    serving: Serving
    rows: tuple[Rows, Rows]
    advance: Callable[[], None]
    unseen: set[int] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._fitted: dict[Matrix, Fits] = {}
        self._waiting: dict[tuple[Stream, Stream, AsRows], list[_Product]]
        self._waiting = collections.defaultdict(list)
        self._rounded: weakref.WeakKeyDictionary[Stream, dict[Any, Stream]]
        self._rounded = weakref.WeakKeyDictionary()

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        inputs, weights = self._with_rounding(site, x, w), Pair(jnp.asarray(w.floats()))
        self._waiting[x, inputs, AsRows.at(site, w)].append(
            _Product(site, weights, pieces_of(site, w) or [])
        )
        return inputs, weights

    def escaped(self, w: Weight) -> None:
        raise AssertionError("the census leaves out any weight that escapes")

    def residual(self, weights: Pair, stream: Stream) -> None:
        for products in self._waiting.values():
            for product in products:
                product.residual = stream if product.weights is weights else product.residual

    def settle(self) -> None:
        while self._waiting:
            key = next(iter(self._waiting))
            self._fit(*key, self._waiting.pop(key))

    def result(self, leaf: int) -> Fits:
        fits = [self._fitted.pop((leaf, m)) for m in range(self.geometry[leaf].matrices)]
        step, stack = self.steps[leaf], self.geometry[leaf].stack
        return Fits(*(_stacked(step, stack, list(parts)) for parts in zip(*fits, strict=True)))

    def _with_rounding(self, site: Site, x: Stream, w: Weight) -> Stream:
        if (how := self.serving.how(site, w.leaves[0])) is None or not x.arrays:
            return x
        known = self._rounded.setdefault(x, {})
        if how not in known:
            rounded = [self.serving.rounded(site, y, w.leaves[0]) for y in x.arrays[1]]
            known[how] = Stream((x.arrays[0], rounded))
        return known[how]

    def _fit(self, x: Stream, rounded: Stream, as_rows: AsRows, products: list[_Product]) -> None:
        def pair(stream: Stream | None, batch: int) -> Any:
            return stream and stream.arrays and (stream.arrays[0][batch], stream.arrays[1][batch])

        def batch(i: int) -> Batch:
            residuals, padding = [pair(p.residual, i) for p in products], pair(x.padding, i)
            return Batch(pair(x, i), pair(rounded, i)[1], residuals, padding)

        axes = [matrix_axes(p.site, p.weights.exact.ndim) for p in products]
        weights = [_as_matrices(p.weights.exact, a) for p, a in zip(products, axes, strict=True)]
        sharding = row_sharding(products[0].weights.exact, weights[0].shape[1])
        fitting, tuning = (
            moments_of(weights, map(batch, rows.batches), rows.part, as_rows, sharding)
            for rows in self.rows
        )
        hessian, changes = corrections(fitting, tuning)
        exact = replicated(fitting.exact + tuning.exact)
        del fitting, tuning
        places = collections.defaultdict(list)
        for product, change in zip(products, changes, strict=True):
            for piece in product.pieces:
                places[piece.matrix].append((piece, change))
        if not (jnp.isfinite(hessian).all() and jnp.isfinite(exact).all()):
            raise not_finite(self.steps[min(places)[0]].leaf.path)
        for matrix, found in places.items():
            if matrix not in self._fitted:
                self._fitted[matrix] = self._quantized(matrix, Fits(hessian, exact), found)
                self.advance()
        for product, w, own in zip(products, weights, axes, strict=True):
            for piece in product.pieces:
                w = _with_piece(
                    w, self._fitted[piece.matrix].in_turn, self._axes(piece.matrix), *piece[1:]
                )
            product.weights.quantized = _shaped_like(product.weights.exact, w, own)

    def _axes(self, matrix: Matrix) -> tuple[Shape, Shape, Shape]:
        geometry = self.geometry[matrix[0]]
        return geometry.stack, geometry.axes, geometry.channels

    def _quantized(
        self, matrix: Matrix, hessians: Fits, found: list[tuple[Piece, jax.Array]]
    ) -> Fits:
        step, axes, first = self.steps[matrix[0]], self._axes(matrix), found[0][0]
        value = _matrix_of(step, axes[0], matrix[1])
        target = floats = _as_matrices(value, axes)
        for piece, change in found:
            target = _corrected(target, floats, change, *piece[1:])
        order = first.rows[np.argsort(first.inputs)]
        hessians = Fits(*(_reordered(each, first.entry, order) for each in hessians))
        if not hessians.one_pass.any():
            self.unseen.add(matrix[0])
        geometry, target = self.geometry[matrix[0]], _shaped_like(value, target, axes, "float32")
        return _both(step.with_value(value), geometry, target, hessians)


def fitted_at_once(step: LeafPlan, geometry: Geometry, seen: Sequence[Statistics]) -> Fits:
    """A weight that cannot be fitted in turn, from its inputs in the fitting and tuning rows.

    Their Hessians may be of the inputs and the rounded ones together, as `Recorder` makes them.
    """
    value, length = jnp.asarray(step.leaf.value), geometry.inputs
    matrices = Matrices(value.shape, geometry.stack, geometry.axes, geometry.groups)
    w = matrices.of(replicated(value).astype(jnp.float32))

    def moments(seen: Statistics) -> Moments:
        sums = replicated(seen.second_moments) * seen.count[..., None, None]
        sums = sums.reshape(-1, *sums.shape[-2:])
        exact, hessian = sums[:, :length, :length], sums[:, -length:, -length:]
        errors = jnp.matmul(sums[:, -length:, :length] - hessian, w, precision="highest")
        return Moments(exact, hessian, [errors])

    fitting, tuning = map(moments, seen)
    hessian, (change,) = corrections(fitting, tuning)
    target = jax.device_put(matrices.back(w + change), _mesh_sharding(value))
    return _both(step, geometry, target, Fits(hessian, fitting.exact + tuning.exact))


def _both(step: LeafPlan, geometry: Geometry, target: jax.Array, hessians: Fits) -> Fits:
    def gptq(w: Any, hessian: jax.Array) -> QArray:
        unused = jnp.zeros(())
        seen = Statistics(
            w.shape,
            geometry.axes,
            geometry.stack,
            unused,
            unused,
            unused,
            hessian,
            groups=geometry.groups,
        )
        return with_dtype(step.with_value(w, statistics=seen).apply(), step.leaf.value.dtype)

    return Fits(*map(gptq, (target, step.leaf.value), hessians))


def rounded_by_matrix(step: LeafPlan, geometry: Geometry) -> QArray:
    each = (_matrix_of(step, geometry.stack, m) for m in range(geometry.matrices))
    return _stacked(step, geometry.stack, [step.with_value(x).apply() for x in each])


def _matrix_of(step: LeafPlan, stack: Shape, index: int) -> jax.Array:
    value = step.leaf.value
    for axis, place in zip(
        stack, np.unravel_index(index, [value.shape[a] for a in stack]), strict=True
    ):
        value = _layer(value, axis, int(place))
    return jnp.asarray(value)


def _stacked(step: LeafPlan, stack: Shape, parts: list[Any]) -> QArray:
    value = step.leaf.value

    def joined(parts: list[Any]) -> Any:
        for axis in reversed(stack):
            starts = range(0, len(parts), length := value.shape[axis])
            parts = [structure.concatenate(parts[i : i + length], axis) for i in starts]
        return parts[0]

    q = with_auto_axes(
        joined, (parts,), lambda q: leaf_shardings(q, jax.typeof(leaves_of(parts[0]).data).sharding)
    )
    sharding = _mesh_sharding(value)
    return q if sharding is None else jax.device_put(q, leaf_shardings(q, sharding))


def _mesh_sharding(x: Any) -> NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _layer(x: Any, axis: int, index: int) -> Any:
    """Only this much leaves the host, or the disk."""
    if isinstance(x, np.ndarray):
        return x.take([index], axis)
    return jax.lax.dynamic_slice_in_dim(x, index, 1, axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rounded(x: jax.Array, op: Any, rule: Rule, rotated: Any) -> jax.Array:
    def rounded(x: jax.Array) -> jax.Array:
        return rounded_floats(op, x, rule, rotated)

    return with_auto_axes(rounded, (x,), lambda _: jax.typeof(x).sharding)


@functools.partial(jax.jit, static_argnums=1)
def _as_matrices(w: jax.Array, axes: tuple[Shape, ...]) -> jax.Array:
    sizes = [math.prod(w.shape[a] for a in group) for group in axes]
    return replicated(w).astype(jnp.float32).transpose(sum(axes, ())).reshape(sizes)


def _shaped_like(
    like: jax.Array, w: jax.Array, axes: tuple[Shape, ...], dtype: Any = None
) -> jax.Array:
    """Undoes `_as_matrices`."""
    order = sum(axes, ())
    w = w.reshape([like.shape[a] for a in order]).transpose(np.argsort(order))
    return jax.device_put(w.astype(dtype or like.dtype), _mesh_sharding(like))


@jax.jit
def _corrected(target: Any, floats: Any, change: Any, entry: Any, *places: Any) -> jax.Array:
    rows, columns, inputs, outputs = places
    own = 0, inputs[:, None], outputs
    return target.at[own].set(floats[own] + change[entry, rows[:, None], columns])


@functools.partial(jax.jit, static_argnums=2)
def _with_piece(w: Any, q: QArray, axes: Any, entry: Any, *places: Any) -> jax.Array:
    rows, columns, inputs, outputs = places
    values = _as_matrices(to_array(q), axes)[0, inputs[:, None], outputs]
    return w.at[entry, rows[:, None], columns].set(values)


@jax.jit
def _reordered(hessians: jax.Array, entry: Any, rows: Any) -> jax.Array:
    return hessians[entry][rows][:, rows]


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
        planned = {i: s.eval_shape() for i, s in enumerate(self._steps) if s.quantizes}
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
) -> tuple[list[LeafPlan], dict[int, Geometry]]:
    geometry, steps = geometry_of(findings, leaves), plan_leaves(leaves, rules, findings)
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


def _activation_rules(steps: Sequence[LeafPlan], rules: Rules | None) -> dict[int, Rule]:
    """For the leaves whose activations are rounded."""
    weights = {i: s.leaf for i, s in enumerate(steps) if s.quantizes or is_qarray(s.leaf.value)}
    if rules is None:
        return {}
    leaves = [dataclasses.replace(leaf, shares=None) for leaf in weights.values()]
    settings = settings_for(leaves, rules, None, dict)
    return {i: each.rule for i, each in zip(weights, settings, strict=True) if each.rule}


def _is_by_matrix(step: LeafPlan, geometry: Geometry) -> bool:
    """Whether the rule's blocks run within the matrices of a stack."""
    axis = step.rule.axis if step.rule else None
    return axis is None or not {*normalize_axes(axis, geometry.ranges.shape)} & {*geometry.stack}
