"""`compare`: what quantizing did to a model's output, and each weight's share of that.

To first order, a weight's error moves the output by the Jacobian times that error. So one backward
pass from a random change of the output estimates the square of that for every weight. Rounding is
independent between output channels, and summing their squares apart takes most of the noise out.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._calibration.calibrate import Mask, mask_of, trace_model
from jaxq._calibration.statistics import Calibration
from jaxq._interpreter.flow import product_depths
from jaxq._interpreter.padding import with_padding
from jaxq._interpreter.replay import replay
from jaxq._interpreter.sites import FloatOp, Handler, Multiply, Site
from jaxq._interpreter.survey import Findings, survey_arrays
from jaxq._interpreter.weight import Weight
from jaxq._jax_internals import AnyJaxpr
from jaxq._models.activations import RoundActivations, settings_for
from jaxq._models.plan import random_projection
from jaxq._models.quantize_model import expect_cache, options_of
from jaxq._models.with_qarrays import Options
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated
from jaxq._progress import tracked
from jaxq._qarray.qarray import as_floats, is_qarray, with_dtype
from jaxq._report.comparison import Comparison, Share
from jaxq._trees.paths import Leaf, check_parameters, flatten, listed
from jaxq._trees.rules import Rules

_FEWEST_PROBES, _MOST_PROBES = 2, 8  # backward passes, each on one batch
_MASKED_LOGIT = -9000  # models mask with -1e4, -1e9 or the like


def compare(
    fn: Callable[[Any, Any], Any],
    tree: Any,
    quantized: Any,
    batches: Iterable[Any],
    *,
    logits: bool = False,
    labels: Callable[[Any], Any] | None = None,
    mask: Mask | None = None,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    shares: bool = True,
    progress: bool = True,
) -> Comparison:
    """Measures how far a quantized model's output is from the original's, and finds the cause.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`. Of several results,
            the array of floats behind the most products is compared, and a tie is an error.
        tree: The original parameters.
        quantized: The same tree, after `quantize_tree`, `fit` or any other change.
        batches: Any iterable of arrays, or of pytrees of them. Use data that was not fitted to.
        logits: Whether the output's last axis holds logits. It adds the KL divergence and the
            top-1 agreement, and makes the shares those of the KL.
        labels: With `logits`, `labels(batch)` is the right class for each row, or -1. It adds
            both models' perplexity.
        mask: As in `calibrate`.
        activations: As in `with_qarrays`. A module from `quantize_model` has its own.
        calibration: As in `with_qarrays`.
        shares: Whether to find each weight's share of the error, which differentiates the model on
            the first eight batches.
        progress: Whether to show progress on standard error.

    Raises:
        ValueError: The trees differ in a path or a shape, there is no data, or the original
            model's output is NaN.

    >>> import jax, jaxq
    >>> params = dict(zip("ab", jax.random.normal(jax.random.key(0), (2, 64, 64))))
    >>> rules = [jaxq.Rule("a", "int8", axis=0), jaxq.Rule("b", "int3", axis=0)]
    >>> batches = jax.random.normal(jax.random.key(1), (2, 16, 64))
    >>> fn = lambda p, x: x @ p["a"] @ p["b"]
    >>> result = jaxq.compare(fn, params, jaxq.quantize_tree(params, rules), batches)
    >>> round(result.sqnr_db), [(row.path, round(row.share, 2)) for row in result.rows]
    (12, [('b', 1.0), ('a', 0.0)])
    """
    if not callable(fn):
        raise TypeError(f"compare needs a function, such as model.apply, got {type(fn).__name__}")
    if labels is not None and not (logits and callable(labels)):
        raise ValueError("labels needs logits=True, and is a function such as lambda b: b['label']")
    models = _Models(fn, tree, quantized, logits, activations, calibration)
    errors, probed = [], list[Any]()
    with tracked(batches, "Comparing", progress) as each:
        for batch in each:
            batch = jax.tree.map(jnp.array, batch)  # a loader may reuse its buffers
            tokens, right = mask_of(mask, batch), labels and jnp.asarray(labels(batch))
            errors.append(models.errors(batch, tokens, right))
            probed += [(batch, tokens)] * (len(probed) < _MOST_PROBES)
    if not sum(len(each.signal) for each in errors):
        raise ValueError("there is nothing to compare: batches is empty, or all of it is masked")
    rows = models.shares(probed * -(-_FEWEST_PROBES // len(probed)), progress) if shares else ()
    return Comparison(rows=rows, **_summary(errors, logits, labels is not None))


class _Errors(NamedTuple):
    """For each row of one batch's output. The losses are NaN where there is no label."""

    signal: Any
    noise: Any
    kl: Any = None
    top1: Any = None
    loss: Any = None
    original_loss: Any = None


class _Models:
    """The two models. Their arrays are in dicts, by the original's leaves."""

    def __init__(
        self,
        fn: Any,
        tree: Any,
        quantized: Any,
        logits: bool,
        activations: Rules | None,
        calibration: Calibration | None,
    ) -> None:
        own = options_of(quantized)
        activations = own.activations if activations is None else activations
        calibration = own.calibration if calibration is None else calibration
        self._options = Options.checked(activations, calibration, own.cache, own.implementation)
        self._fn, self._logits, self._rounding = fn, logits, (activations, calibration)
        (self._leaves, self._structure), self._theirs = flatten(tree), flatten(quantized)
        self._places = _matched(self._leaves, self._theirs[0])
        pairs = {i: (self._leaves[i], self._theirs[0][j]) for i, j in self._places.items()}
        self._changed = {i: new for i, (old, new) in pairs.items() if _differ(old, new)}
        self._original, self._quantized = (
            jax.tree.map(jnp.asarray, {i: pair[side].value for i, pair in pairs.items()})
            for side in (0, 1)
        )
        self._errors, self._probe = jax.jit(self._errors_of), jax.jit(self._probe_once)

    def errors(self, batch: Any, tokens: Any, labels: Any) -> _Errors:
        found, counts = self._errors(self._original, self._quantized, batch, tokens, labels)
        found = jax.tree.map(lambda x: np.asarray(x, np.float64)[np.asarray(counts)], found)
        if np.isnan(found.signal).any():
            raise ValueError("the original model's output holds NaN; check it and the batches")
        if labels is not None and np.isinf(found.original_loss).any():
            raise ValueError("a label is no class of the logits, or a masked one; use -1 for none")
        return found

    def shares(self, batches: Sequence[Any], progress: bool) -> tuple[Share, ...]:
        totals: Any = None
        with tracked(batches, "Finding the causes", progress) as each:
            for seed, (batch, tokens) in enumerate(each):
                operands = self._original, self._quantized, batch, tokens, jax.random.key(seed)
                try:
                    found = jax.tree.map(np.float64, self._probe(*operands))
                except (NotImplementedError, ValueError) as error:
                    return _no_shares(f"fn cannot be differentiated ({error})")
                totals = found if totals is None else jax.tree.map(np.add, totals, found)
        whole = sum(x.sum() for x in jax.tree.leaves(totals))
        if not np.isfinite(whole):
            return _no_shares("a weight's error or the model's gradient is NaN or Inf")
        rows = []
        for i, (of_weight, of_inputs) in totals.items():
            leaf, count = self._changed[i], np.size(of_weight)
            format = str(leaf.value.format if is_qarray(leaf.value) else leaf.value.dtype)
            sizes = leaf.value.size // count, leaf.value.nbytes // count
            for index in np.ndindex(np.shape(of_weight)):
                own, inputs = (float(x[index] / (whole or 1)) for x in (of_weight, of_inputs))
                rows.append(Share(leaf.path, index, format, own + inputs, inputs, *sizes))
        return tuple(sorted(rows, key=lambda row: -row.share))

    def _traced(self, arrays: Any, batch: Any, tokens: Any) -> tuple[AnyJaxpr, int, Any]:
        """The model, the place of its output, and where that is padding."""
        jaxpr, inputs = trace_model(self._fn, self._leaves, self._structure, arrays, batch, None)
        place = _output_of(jaxpr)
        if tokens is None:
            return jaxpr, place, False
        masked = with_padding(jaxpr, len(inputs), tokens)
        results = replay(masked, [*map(as_floats, arrays.values()), *inputs, tokens], Multiply())
        return jaxpr, place, replicated(jnp.asarray(results[len(jaxpr.out_avals) + place]))

    def _errors_of(
        self, original: Any, quantized: Any, batch: Any, tokens: Any, labels: Any
    ) -> tuple[_Errors, jax.Array]:
        jaxpr, place, padding = self._traced(original, batch, tokens)
        operands = [Weight.of(i, x) if is_qarray(x) else x for i, x in original.items()]
        exact = replay(jaxpr, [*operands, *jax.tree.leaves(batch)], Multiply())[place]
        exact = exact.floats() if isinstance(exact, Weight) else exact
        leaves, structure = self._theirs
        values = {self._places[i]: x for i, x in quantized.items()}
        tree = structure.unflatten(values.get(j, leaf.value) for j, leaf in enumerate(leaves))
        served = self._options.run(self._fn, (tree, batch), {}, expect_cache)
        results = [y for y in jax.tree.leaves(served) if isinstance(y, jax.Array)]
        return _row_errors(results[place], exact, padding, self._logits, labels)

    def _probe_once(self, original: Any, quantized: Any, batch: Any, tokens: Any, key: Any) -> Any:
        """By leaf, what its own error and its activations' add to the output's, for each matrix."""
        jaxpr, place, padding = self._traced(original, batch, tokens)
        inputs, floats = jax.tree.leaves(batch), {i: as_floats(x) for i, x in original.items()}
        findings = survey_arrays(jaxpr, floats, *inputs)
        axes = {i: _axes_of(findings[i], floats[i].ndim) for i in self._changed}
        handler, numbers = self._handler(jaxpr, quantized, inputs)

        def projected(variables: Any) -> jax.Array:
            operands = dict(floats)
            for i, (amounts, tap) in variables.items():
                change = as_floats(quantized[i]).astype("float32") - floats[i].astype("float32")
                operands[i] = floats[i] + (amounts * change).astype(floats[i].dtype)
                if i in numbers:
                    w = handler.entered(numbers[i], with_dtype(quantized[i], floats[i].dtype))
                    labels = w.labels | {"tap": tap}
                    operands[i] = dataclasses.replace(w, labels=labels, master=operands[i])
            y = replay(jaxpr, [*operands.values(), *inputs], handler)[place]
            y = replicated(y.floats() if isinstance(y, Weight) else y)
            return random_projection(y, key, self._logits, ~jnp.asarray(padding))

        def zeros(i: int, kept: Iterable[int]) -> jax.Array:
            return jnp.zeros([n if a in kept else 1 for a, n in enumerate(floats[i].shape)], "f4")

        start = {
            i: (zeros(i, stack + outputs), zeros(i, stack)) for i, (stack, outputs) in axes.items()
        }
        found = {}
        for i, (by_channel, tap) in jax.grad(projected)(start).items():
            others = [a for a in range(tap.ndim) if a not in axes[i][0]]
            found[i] = jnp.square(replicated(by_channel)).sum(others), replicated(tap).sum(others)
        return found

    def _handler(self, jaxpr: AnyJaxpr, arrays: Any, inputs: Any) -> tuple[Handler, dict[int, int]]:
        """And the number that it knows each QArray by, if their activations are rounded."""
        rules, calibration = self._rounding
        if rules is None:
            return Multiply(), {}
        weights = {i: leaf for i, leaf in self._changed.items() if is_qarray(leaf.value)}

        def survey() -> dict[int, Findings]:
            findings = survey_arrays(jaxpr, arrays, *inputs)
            return {number: findings[i] for number, i in enumerate(weights)}

        leaves = [dataclasses.replace(leaf, shares=None) for leaf in weights.values()]
        settings = settings_for(leaves, rules, calibration, survey)
        rounding = RoundActivations(Multiply(), settings, calibration is not None)
        return _TapActivations(rounding), {i: number for number, i in enumerate(weights)}


@dataclasses.dataclass(frozen=True)
class _TapActivations(Handler):
    """Runs the original model. The gradient of the label "tap" is the cost of rounding inputs."""

    rounding: RoundActivations

    def labels(self, leaf: int, ndim: int) -> dict[str, Any]:
        return self.rounding.labels(leaf, ndim)

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if w.master is None or "tap" not in w.labels:
            return Multiply().product(site, x, w)
        y = site.op.on_floats(as_floats(x), w.master)
        if isinstance(site.op, FloatOp):
            return y
        x, served = lax.stop_gradient((x, dataclasses.replace(w, master=None)))
        change = self.rounding.product(site, x, served) - Multiply().product(site, x, served)
        summed = [site.op.result_axis(a, w.value.ndim) for a in range(w.value.ndim)]
        outputs = tuple(a for a in summed if a is not None)
        return _tapped(outputs, y, change, jnp.nan_to_num(w.labels["tap"]).mean())


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped(outputs: Shape, y: jax.Array, change: jax.Array, tap: jax.Array) -> jax.Array:
    return y


def _tapped_backward(outputs: Shape, change: jax.Array, dy: jax.Array) -> tuple[Any, ...]:
    """Rounding is independent between tokens, so each has a square of its own."""
    return dy, None, jnp.square((dy.astype("float32") * change).sum(outputs)).sum()


_tapped.defvjp(lambda _, y, change, tap: (y, change), _tapped_backward)


def _no_shares(reason: str) -> tuple[Share, ...]:
    warnings.warn(f"there are no rows, since {reason}; shares=False skips them", stacklevel=4)
    return ()


def _matched(original: Sequence[Leaf], quantized: Sequence[Leaf]) -> dict[int, int]:
    """The place in the quantized tree of each of the original's arrays."""
    for leaves in original, quantized:
        check_parameters(leaves)
    old, new = (
        {leaf.keys: i for i, leaf in enumerate(leaves) if leaf.is_array}
        for leaves in (original, quantized)
    )
    if odd := sorted(repr("/".join(keys)) for keys in old.keys() ^ new.keys()):
        raise ValueError(f"only one of the two trees has {listed(odd)}; compare trees of one model")
    for keys in old:
        before, after = (tuple(x.value.shape) for x in (original[old[keys]], quantized[new[keys]]))
        if before != after:
            raise ValueError(
                f"{'/'.join(keys)!r} has shape {before} in the original, and {after} in the "
                "quantized tree; compare trees of one model"
            )
    return {i: new[keys] for keys, i in old.items()}


def _differ(old: Leaf, new: Leaf) -> bool:
    a, b = old.value, new.value
    if old.shares is not None or not a.size or not jnp.issubdtype(a.dtype, jnp.floating):
        return False
    return is_qarray(a) or is_qarray(b) or (a is not b and not np.array_equal(a, b))


def _output_of(jaxpr: AnyJaxpr) -> int:
    results, depths = jaxpr.out_avals, product_depths(jaxpr)
    floats = [i for i, y in enumerate(results) if jnp.issubdtype(y.dtype, jnp.floating)]
    if not floats:
        raise ValueError("fn returns no floats; return the model's output, such as its logits")
    arrays = [i for i in floats if results[i].ndim] or floats  # a loss yields to the logits
    deepest = [i for i in arrays if depths[i] == max(depths[j] for j in arrays)]
    if len(deepest) > 1:
        shapes = listed([str(results[i].shape) for i in deepest])
        raise ValueError(
            f"fn returns several outputs that are equally deep, of shapes {shapes}; return only "
            "the one to compare"
        )
    return deepest[0]


def _axes_of(found: Findings, ndim: int) -> tuple[Shape, Shape]:
    """A weight's stack axes and its output axes. Without a product, its rows stand for those."""
    if not found.products:
        return (), tuple(range(max(ndim - 1, min(ndim, 1))))
    use = found.products[0]
    return use.stack, tuple(a for a in range(ndim) if a not in use.contracted + use.stack)


def _row_errors(
    y: jax.Array, exact: jax.Array, padding: Any, logits: bool, labels: Any
) -> tuple[_Errors, jax.Array]:
    """And which rows count. Masked logits and the original's infinities do not."""
    if logits and (not y.ndim or y.shape[-1] < 2):
        raise ValueError(
            f"logits=True needs an axis of classes, and the output's shape is {y.shape}"
        )
    if labels is not None and (labels.shape != y.shape[:-1] or labels.dtype.kind not in "iu"):
        raise ValueError(
            f"the labels are {labels.dtype}{list(labels.shape)}, and the logits' shape is "
            f"{y.shape}; give an integer for each row of logits"
        )
    width = y.shape[-1] if logits or y.ndim > 1 else 1
    y, exact = (replicated(x).astype("float32") for x in (y, exact))
    is_masked = jnp.isinf(exact) | (exact < _MASKED_LOGIT) & logits
    counts = (~is_masked & ~jnp.asarray(padding)).reshape(-1, width)
    y, exact = y.reshape(-1, width), exact.reshape(-1, width)
    found = _Errors(*(jnp.square(x).sum(-1, where=counts) for x in (exact, y - exact)))
    if logits:
        p, q = (jax.nn.log_softmax(x, where=counts) for x in (exact, y))
        kl = (jnp.exp(p) * (p - q)).sum(-1, where=counts)
        found = found._replace(kl=kl, top1=(p.argmax(-1) == q.argmax(-1)) & ~jnp.isnan(kl))
    if labels is not None:
        right = replicated(labels).reshape(-1, 1)
        taken = (jnp.take_along_axis(x, right, -1, mode="fill", fill_value=-np.inf) for x in (q, p))
        loss, original_loss = (jnp.where(right < 0, np.nan, -x)[:, 0] for x in taken)
        found = found._replace(loss=loss, original_loss=original_loss)
    return found, counts.any(-1)


@np.errstate(all="ignore")
def _summary(errors: Sequence[_Errors], logits: bool, has_labels: bool) -> dict[str, Any]:
    batch = np.concatenate([np.full(len(each.signal), i) for i, each in enumerate(errors)])
    rows = jax.tree.map(lambda *x: np.concatenate(x), *errors)
    signal, noise = rows.signal.mean(), rows.noise.mean()
    spread = _standard_error(rows.signal / signal - rows.noise / noise, batch) if noise else 0.0
    found: dict[str, Any] = {
        "sqnr_db": float(10 * np.log10(signal / noise)) if noise else math.inf,
        "sqnr_db_error": 10 / math.log(10) * spread,
        "count": len(batch),
    }
    for name in ("kl", "top1") * logits:
        each = getattr(rows, name)
        found |= {name: float(each.mean()), f"{name}_error": _standard_error(each, batch)}
    if has_labels:
        known = ~np.isnan(rows.original_loss)
        ours, original = (float(np.exp(x[known].mean())) for x in (rows.loss, rows.original_loss))
        spread = _standard_error((rows.loss - rows.original_loss)[known], batch[known])
        found |= {"perplexity": ours, "original_perplexity": original}
        found["perplexity_error"] = ours * spread
    return found


def _standard_error(values: np.ndarray, batch: np.ndarray) -> float:
    """Of the mean. Rows may be tokens of one text, so whole batches are tried as samples too."""
    deviations = values - values.mean()
    groups = deviations, np.bincount(batch, deviations)[np.unique(batch)]
    squares = [np.square(x).sum() * len(x) / (len(x) - 1) for x in groups if len(x) > 1]
    return float(np.sqrt(np.max(squares)) / len(values)) if squares else math.nan
