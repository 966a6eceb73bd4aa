"""`fit`: sequential GPTQ, in which each layer makes up for the errors of those before it."""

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

from jaxq._calibration.calibrate import Mask, mask_of, not_finite, record, trace_model
from jaxq._calibration.census import Census, MatrixId, Piece, labelled, pieces_of
from jaxq._calibration.gptq import Batch, Moments, corrections, moments_of
from jaxq._calibration.held_out import Rows, beats, errors_of, judged_result, split_for_check
from jaxq._calibration.lockstep import Lockstep, Pair, Stream, host_part, on_host
from jaxq._calibration.matrices import AsRows, Matrices, matrices_by_leaf
from jaxq._calibration.statistics import Statistics, named_parts, warn_of_no_data
from jaxq._interpreter.sites import Multiply, Site
from jaxq._interpreter.survey import Findings, survey_arrays
from jaxq._interpreter.weight import Weight
from jaxq._models.activations import RoundActivations, Setting, fake_quantize_inputs, settings_for
from jaxq._models.leaf_plan import LeafPlan, plan_leaves, warn_of_guesses, with_shared_scales
from jaxq._models.with_qarrays import with_qarrays
from jaxq._numerics.blocks import normalize_axes
from jaxq._numerics.meshes import replicated, row_sharding, with_auto_axes
from jaxq._progress import progress_bar, tracked
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_floats, is_qarray, leaves_of, with_dtype
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.conventions import Role
from jaxq._trees.paths import check_parameters, flatten
from jaxq._trees.rules import Rule, Rules

# Of the others' error. A fit that wins by this much need not be made again with the held-out rows.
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
    model = _Model(fn, tree, rules, _copies_of(batches), activations, mask, progress)
    everything = Rows(range(len(model.batches)))
    if (check := split_for_check(everything, model.judged_rows)) is None:
        warnings.warn(
            "fn returns too few floats to compare the fit with GPTQ and rounding; pass several "
            "batches, and return the model's outputs, such as its logits, and not only a loss",
            stacklevel=2,
        )
        return model.result(model.fit(everything)[0].sequential)
    fits, float_results = model.fit(check.kept, check.held_out.batches)
    rounded = model.round()
    sequential, one_pass, rounding = model.errors([*fits, rounded], float_results, check.held_out)
    rounding_wins = check.is_scant or beats(rounding, one_pass)
    sequential_wins = beats(sequential, rounding if rounding_wins else one_pass)
    is_clear = sequential[1].sum() < _CLEAR_WIN * min(one_pass[1].sum(), rounding[1].sum())
    if sequential_wins and is_clear and check.keeps_most and not model.unseen:
        return model.result(fits.sequential)
    if rounding_wins and not sequential_wins:
        return model.result(rounded)
    del fits, rounded  # to make room
    fits = model.fit(everything)[0]
    return model.result(fits.sequential if sequential_wins else fits.one_pass)


class _Fits(NamedTuple):
    """The two results of a fit: its own, and one pass of GPTQ on the float model's inputs."""

    sequential: Any
    one_pass: Any


class _Model:
    """A model with its data and its plans. Quantized weights are held in dicts, by leaf.

    Attributes:
        batches: The data.
        judged_rows: How many rows of a batch's results candidates are compared on.
        unseen: The names of the weights that saw no data in the last `fit`.
    """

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
        self._served = with_qarrays(fn, activations=activations)  # which checks them
        self._fn, self._tree, self._mask, self._progress = fn, tree, mask, progress
        leaves, self._structure = flatten(tree)
        check_parameters(leaves)
        arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
        masks = [mask_of(mask, batch) for batch in batches]
        self._jaxpr, inputs = trace_model(fn, leaves, self._structure, arrays, batches[0], masks[0])
        by_batch = map(jax.tree.leaves, zip(batches, masks, strict=True))
        self._inputs = list(zip(*by_batch, strict=True))
        findings = survey_arrays(self._jaxpr, arrays, *inputs)
        weights, plans = matrices_by_leaf(findings, leaves), plan_leaves(leaves, rules, findings)
        self._weights = {i: matrices for i, matrices in weights.items() if plans[i].quantizes}
        for i, plan in enumerate(plans):
            if plan.quantizes and plan.rule and (rounding := plan.rule.rounding) != "nearest_even":
                raise ValueError(f"fit does its own rounding; drop rounding={rounding!r}")
            plans[i] = plan.with_matrices(weights[i]) if i in self._weights else plan
        warn_of_guesses(plans, 1)
        self._plans = with_shared_scales(plans, findings, jnp.asarray)
        # This also makes a bad rule fail before the work.
        abstract = {i: plan.eval_shape() for i, plan in enumerate(plans) if plan.quantizes}
        input_rules = _activation_rules(plans, activations)
        served = survey_arrays(self._jaxpr, arrays | abstract, *inputs) if input_rules else {}
        self._rounding = _InputRounding(input_rules, served)
        self._floats = {i: as_floats(x) for i, x in arrays.items()}
        self._sequential = self._sequentially_fittable()
        # With a mask, the jaxpr's results are followed by the padding of each.
        self._outputs = len(results := self._jaxpr.out_avals) // (1 if mask is None else 2)
        self._judged = judged = judged_result(self._jaxpr, self._outputs)
        self.judged_rows = 0 if judged is None else math.prod(results[judged].shape[:-1])

    def fit(self, rows: Rows, shown: Sequence[int] = ()) -> tuple[_Fits, Iterator[list[Any]]]:
        """Weights fitted to these rows, and the float model's results on the `shown` batches."""
        plans, parts, self.unseen = self._plans, rows.split(), []
        fits = self._fit_at_once(parts)
        for i, plan in enumerate(plans):
            if i not in self._weights and plan.format:
                fits[i] = _Fits(*[plan.apply()] * 2)
                if plan.quantizes and plan.kind.role is Role.WEIGHT:
                    self.unseen.append(repr(plan.leaf.path))
        fixed = {i: plan.leaf.value for i, plan in enumerate(plans) if is_qarray(plan.leaf.value)}
        fixed |= {i: each.sequential for i, each in fits.items()}
        rules = self._rounding.rules
        settings = tuple(Setting("", rules.get(i)) for i in range(len(plans)))
        handler = RoundActivations(Multiply(), settings, is_static=False)
        pairs = {
            i: Pair(on_host(self._floats[i]), handler.entered(i, q) if i in rules else as_floats(q))
            for i, q in fixed.items()
        }
        counts = {i: self._weights[i].sizes[0] for i in self._sequential}
        work = sum(self._floats[i].size for i in counts)
        with progress_bar("Fitting", work, self._progress) as advance:
            fitter = _Fitter(plans, self._rounding, parts, advance)
            lockstep = Lockstep(fitter, len(self.batches), handler)
            results = lockstep.run(self._jaxpr, self._arguments(self._sequential, pairs), shown)
        self.unseen += [repr(plans[i].leaf.path) for i in sorted(fitter.unseen)]
        for i, count in counts.items():
            both = zip(*(fitter.fitted.pop((i, m)) for m in range(count)), strict=True)
            fits[i] = _Fits(*(_stack_matrices(plans[i], list(each)) for each in both))
        return _Fits(*({i: each[way] for i, each in fits.items()} for way in (0, 1))), results

    def round(self) -> dict[int, QArray]:
        """By rounding alone. What `fit` reads a matrix at a time is read so here too."""
        rounded = {}
        for i, plan in enumerate(self._plans):
            if i in self._sequential:
                each = (_matrix_plan(plan, m) for m in range(self._weights[i].sizes[0]))
                rounded[i] = _stack_matrices(plan, [matrix.apply() for matrix in each])
            elif plan.quantizes:
                rounded[i] = plan.apply()
        return rounded

    def errors(
        self, candidates: Sequence[Any], float_results: Iterator[list[Any]], rows: Rows
    ) -> list[np.ndarray]:
        """`errors_of` each candidate on these rows, when `with_qarrays` runs it."""
        arrays = {i: plan.leaf.value for i, plan in enumerate(self._plans) if plan.leaf.is_array}

        @jax.jit
        def run(arrays: dict[int, Any], batch: Any) -> Any:
            y = jax.tree.leaves(self._served(self._tree_with(arrays), batch))
            return [x for x in y if isinstance(x, jax.Array)][self._judged or 0]

        found: list[list[Any]] = [[] for _ in candidates]
        with tracked(rows.batches, "Checking", self._progress) as indices:
            for index, results in zip(indices, float_results, strict=True):
                y, *padding = results[self._judged :: self._outputs]
                for errors, candidate in zip(found, candidates, strict=True):
                    served = run(arrays | candidate, self.batches[index])
                    error = errors_of(served, y, (*padding, False)[0], rows.part)
                    errors.append(np.asarray(error))
        return [np.concatenate(errors, 1) for errors in found]

    def result(self, weights: Mapping[int, QArray]) -> Any:
        if self.unseen:
            warn_of_no_data(self.unseen, "are rounded without GPTQ there", 2)
        return self._tree_with(weights)

    def _tree_with(self, values: Mapping[int, Any]) -> Any:
        leaves = (values.get(i, plan.leaf.value) for i, plan in enumerate(self._plans))
        return self._structure.unflatten(leaves)

    def _arguments(
        self, sequential: Iterable[int], pairs: dict[int, Pair], batches: int | None = None
    ) -> list[Any]:
        weights = {i: labelled(i, self._floats[i], self._weights[i]) for i in sequential}
        streams = [Stream((list(each)[:batches],) * 2) for each in self._inputs]  # type: ignore[arg-type]
        given = self._floats | pairs | weights
        return [
            *(x if i in weights else jax.tree.map(on_host, x) for i, x in given.items()),
            *streams,
        ]

    def _sequentially_fittable(self) -> set[int]:
        """A leaf that drops out takes those that it is joined to with it, so this repeats."""
        leaves = {i for i in self._weights if _has_blocks_within_matrices(self._plans[i])}
        leaves, previous = leaves - self._rounding.mixed, None
        while leaves != previous:
            census, previous = Census(self._weights), leaves
            Lockstep(census, 0).run(self._jaxpr, self._arguments(leaves, {}, 0))
            leaves = census.sequentially_fittable()
        return leaves

    def _fit_at_once(self, parts: Sequence[Rows]) -> dict[int, _Fits]:
        """The weights that cannot be fitted sequentially, from their inputs in the float model."""
        if not (leaves := self._weights.keys() - self._sequential):
            return {}
        rounding = self._rounding.of_array if leaves & self._rounding.rules.keys() else None

        def calibrate(rows: Rows) -> Mapping[str, Statistics]:
            data = [self.batches[i] for i in rows.batches], self._mask, self._progress
            return record(self._fn, self._tree, *data, leaves, rows.part, rounding)

        fits, calibrations = {}, list(map(calibrate, parts))
        for i in sorted(leaves):
            plan = self._plans[i]
            seen = [calibration[plan.leaf.path] for calibration in calibrations]
            fits[i] = _fit_to_statistics(plan.with_value(jnp.asarray(plan.leaf.value)), seen)
            if not np.all(counts := sum(np.asarray(each.count) for each in seen)):
                self.unseen.append(named_parts(plan.leaf.path, counts))
        return fits


class _InputRounding:
    """Rounds each leaf's activations as `with_qarrays` will, by a survey of the quantized tree.

    Attributes:
        rules: For the leaves whose activations are rounded.
        mixed: The leaves that are joined to one with another rule.
    """

    def __init__(self, rules: Mapping[int, Rule], findings: Mapping[int, Findings]) -> None:
        uses = [(leaf, use) for leaf, found in findings.items() for use in found.products]
        self.rules = rules
        self.mixed = {leaf for leaf, use in uses if len({*map(rules.get, use.joined)}) > 1}
        self._transforms = {(leaf, use.site.op): use.transform for leaf, use in uses}
        self._streams = weakref.WeakKeyDictionary[Stream, dict[Any, Stream]]()

    def of_array(self, site: Site, x: jax.Array, leaf: int) -> jax.Array:
        options = jnp.issubdtype(x.dtype, jnp.floating) and self._options(site, leaf)
        return _fake_quantize(x, *options) if options else x

    def of_stream(self, site: Site, x: Stream, leaf: int) -> Stream:
        """Weights that round one stream alike get the same result, and so share their Hessian."""
        if (options := self._options(site, leaf)) is None or not x.arrays:
            return x
        known = self._streams.setdefault(x, {})
        if options not in known:
            floats, quantized = x.arrays
            known[options] = Stream((floats, [self.of_array(site, y, leaf) for y in quantized]))
        return known[options]

    def _options(self, site: Site, leaf: int) -> tuple[Any, ...] | None:
        if leaf not in self.rules or not site.contracted:
            return None
        return site.op, self.rules[leaf], self._transforms.get((leaf, site.op))


@dataclasses.dataclass
class _Product:
    """One whose weights wait to be fitted. `residual` is the stream that its result is added to."""

    matrices: Matrices
    weights: Pair
    pieces: list[Piece]
    residual: Stream | None = None


@dataclasses.dataclass
class _Fitter:
    """Visits a `Lockstep`, and fits each matrix to the inputs that reach it when quantized."""

    _plans: Sequence[LeafPlan]
    _rounding: _InputRounding
    _rows: Sequence[Rows]  # those to fit to, and those that tune the fit
    _advance: Callable[[int], None]  # called with the size of each matrix

    def __post_init__(self) -> None:
        self.fitted: dict[MatrixId, _Fits] = {}
        self.unseen: set[int] = set()  # the leaves with a matrix that saw no data
        self._waiting: dict[tuple[Stream, Stream, AsRows], list[_Product]] = {}

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        rounded = self._rounding.of_stream(site, x, w.leaves[0])
        weights = Pair(jnp.asarray(w.floats()))
        product = _Product(Matrices.at(site, w), weights, pieces_of(site, w) or [])
        self._waiting.setdefault((x, rounded, AsRows.at(site, w)), []).append(product)
        return rounded, weights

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

    def _fit(self, x: Stream, rounded: Stream, as_rows: AsRows, products: list[_Product]) -> None:
        """Quantizes the weights of products that share an input."""

        def pair(stream: Stream | None, batch: int) -> Any:
            return stream and stream.arrays and (stream.arrays[0][batch], stream.arrays[1][batch])

        def batch(i: int) -> Batch:
            residuals, padding = [pair(p.residual, i) for p in products], pair(x.padding, i)
            return Batch(pair(x, i), pair(rounded, i)[1], residuals, padding)

        weights = [_flatten(product.weights.exact, product.matrices) for product in products]
        sharding = row_sharding(products[0].weights.exact, weights[0].shape[1])
        fitting, tuning = (
            moments_of(weights, map(batch, rows.batches), rows.part, as_rows, sharding)
            for rows in self._rows
        )
        hessian, changes = corrections(fitting, tuning)
        hessians = hessian, replicated(fitting.float_hessian + tuning.float_hessian)
        del fitting, tuning
        pieces = collections.defaultdict(list)
        for product, change in zip(products, changes, strict=True):
            for piece in product.pieces:
                pieces[piece.matrix].append((piece, change))
        if not all(jnp.isfinite(each).all() for each in hessians):
            raise not_finite(self._plans[min(pieces)[0]].leaf.path)
        for matrix, own in pieces.items():
            if matrix not in self.fitted:
                self._fit_matrix(matrix, own, hessians)
        for product, w in zip(products, weights, strict=True):
            for piece in product.pieces:
                q, plan = self.fitted[piece.matrix].sequential, self._plans[piece.matrix[0]]
                values = _flatten(q, _matrices_of(plan)._replace(shape=q.shape))
                w = _copy_entries(values, piece.in_matrix, w, piece.in_product)
            floats = product.weights.exact
            w = product.matrices.unflatten(w).astype(floats.dtype)
            product.weights.quantized = jax.device_put(w, _mesh_sharding(floats))

    def _fit_matrix(
        self, matrix: MatrixId, pieces: list[tuple[Piece, jax.Array]], hessians: Sequence[jax.Array]
    ) -> None:
        """Each piece comes with its product's correction. The Hessians are the products' too."""
        plan, first = _matrix_plan(self._plans[matrix[0]], matrix[1]), pieces[0][0]
        change = jnp.zeros(_matrices_of(plan).sizes, jnp.float32)
        for piece, source in pieces:
            change = _copy_entries(source, piece.in_product, change, piece.in_matrix)
        order = first.rows[np.argsort(first.inputs)]
        hessian, float_hessian = (_reorder(each, first.entry, order) for each in hessians)
        if not float_hessian.any():
            self.unseen.add(matrix[0])
        self.fitted[matrix] = _both_fits(plan, change, hessian, float_hessian)
        self._advance(plan.leaf.value.size)


def _fit_to_statistics(plan: LeafPlan, seen: Sequence[Statistics]) -> _Fits:
    """`seen` are of the fitting and the tuning rows, with or without the rounded inputs."""
    w = _flatten(plan.leaf.value, _matrices_of(plan))
    length = w.shape[1]

    def moments(seen: Statistics) -> Moments:
        sums = replicated(seen.second_moments) * seen.count[..., None, None]
        sums = sums.reshape(-1, *sums.shape[-2:])
        floats, rounded = sums[:, :length, :length], sums[:, -length:, -length:]
        cross_covariance = jnp.matmul(sums[:, -length:, :length] - rounded, w, precision="highest")
        return Moments(floats, rounded, [cross_covariance])

    fitting, tuning = map(moments, seen)
    hessian, (change,) = corrections(fitting, tuning)
    return _both_fits(plan, change, hessian, fitting.float_hessian + tuning.float_hessian)


def _both_fits(plan: LeafPlan, change: jax.Array, hessian: Any, float_hessian: Any) -> _Fits:
    """GPTQ on the weight plus its correction [B, K, N], and on the weight as it is."""
    w = plan.leaf.value
    target = replicated(w).astype(jnp.float32) + _matrices_of(plan).unflatten(change)
    q = plan.with_value(jax.device_put(target, _mesh_sharding(w)), hessians=hessian).apply()
    one_pass = dataclasses.replace(plan, hessians=float_hessian).apply()
    return _Fits(with_dtype(q, one_pass.dtype), one_pass)


def _matrices_of(plan: LeafPlan) -> Matrices:
    assert plan.matrices is not None
    return plan.matrices


def _matrix_plan(plan: LeafPlan, index: int) -> LeafPlan:
    """For one matrix of a stack, with axes of length 1. Only that is read from the host or disk."""
    w, matrices = plan.leaf.value, _matrices_of(plan)
    places = np.unravel_index(index, matrices.stack_shape)
    for axis, place in zip(matrices.stack, map(int, places), strict=True):
        part = host_part(w, (*[slice(None)] * axis, slice(place, place + 1)))
        w = jax.lax.dynamic_slice_in_dim(w, place, 1, axis) if part is None else part
    return plan.with_value(jnp.asarray(w), matrices=matrices._replace(shape=w.shape))


def _stack_matrices(plan: LeafPlan, parts: list[Any]) -> QArray:
    """Joins the results of each `_matrix_plan`, sharded as the weight is."""
    w = plan.leaf.value

    def join(parts: list[Any]) -> Any:
        for axis in reversed(_matrices_of(plan).stack):
            starts = range(0, len(parts), length := w.shape[axis])
            parts = [structure.concatenate(parts[i : i + length], axis) for i in starts]
        return parts[0]

    of_parts, sharding = jax.typeof(leaves_of(parts[0]).data).sharding, _mesh_sharding(w)
    q = with_auto_axes(join, (parts,), lambda q: leaf_shardings(q, of_parts))
    return q if sharding is None else jax.device_put(q, leaf_shardings(q, sharding))


def _mesh_sharding(x: Any) -> NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _fake_quantize(x: jax.Array, op: Any, rule: Rule, transform: Any) -> jax.Array:
    rounded = functools.partial(fake_quantize_inputs, op, rule=rule, transform=transform)
    return with_auto_axes(rounded, (x,), lambda _: jax.typeof(x).sharding)


@functools.partial(jax.jit, static_argnums=1)
def _flatten(w: Any, matrices: Matrices) -> jax.Array:
    return matrices.flatten(replicated(as_floats(w)).astype(jnp.float32))


@jax.jit
def _copy_entries(source: jax.Array, places: Any, target: jax.Array, to: Any) -> jax.Array:
    return target.at[to].set(source[places])


@jax.jit
def _reorder(hessians: jax.Array, entry: Any, rows: Any) -> jax.Array:
    return hessians[entry][rows][:, rows]


def _copies_of(batches: Iterable[Any]) -> list[Any]:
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


def _activation_rules(plans: Sequence[LeafPlan], rules: Rules | None) -> dict[int, Rule]:
    """For the leaves whose activations are rounded."""
    if rules is None:
        return {}
    weights = {i: p.leaf for i, p in enumerate(plans) if p.quantizes or is_qarray(p.leaf.value)}
    leaves = [dataclasses.replace(leaf, shares=None) for leaf in weights.values()]
    settings = settings_for(leaves, rules, None, dict)
    return {i: each.rule for i, each in zip(weights, settings, strict=True) if each.rule}


def _has_blocks_within_matrices(plan: LeafPlan) -> bool:
    matrices = _matrices_of(plan)
    return set(matrices.stack).isdisjoint(normalize_axes(plan.axes, matrices.shape))
