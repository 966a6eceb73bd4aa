"""`plan`: mixed precision, with a format for each weight within a budget of bits."""

import functools
import glob
import math
import numbers
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.calibrate import SAMPLES
from jaxq._calibration.statistics import (
    Calibration,
    check_calibration,
    matrices_of,
    statistics_for,
    warn_of_no_data,
)
from jaxq._formats.format import Format
from jaxq._interpreter.call import open_call, run_call
from jaxq._interpreter.sites import Multiply
from jaxq._models.leaf_plan import LeafPlan, plan_leaves
from jaxq._numerics.blocks import Shape, normalize_axes, stack_axes
from jaxq._numerics.scales import Scaling
from jaxq._ops.quantize import fake_quantize, quantize
from jaxq._qarray.qarray import is_qarray
from jaxq._trees.paths import Structure, flatten
from jaxq._trees.rules import Rule, as_entries

# Searched one-byte scales buy more accuracy for their bits than wider scales on larger blocks.
DEFAULT_FORMATS = (
    *(f"{name}-e4m3-2level" for name in ("int2-g32", "int3-g16", "nf4-g64", "nf4-g32", "nf4-g16")),
    *(f"{name}-e4m3-2level" for name in ("int5-g32", "int5-g16", "int6-g32")),
    "int8",
)
# Under `fit`, rotated tables measure best at each size. With plain rounding they do not.
FORMATS_FOR_FIT = (
    *(f"{name}-e4m3-2level-h64" for name in ("int2-g32", "lut3-g32", "lut4-g64", "lut4-g32")),
    *(f"{name}-e4m3-2level-h64" for name in ("lut4-g16", "int5-g32", "int6-g32")),
    "int8",
)
_SAMPLED_CHANNELS = 128


def plan(
    tree: Any,
    bits_per_weight: float = 4.5,
    formats: Sequence[Format | str] = DEFAULT_FORMATS,
    calibration: Calibration | None = None,
    *,
    rules: Sequence[Rule] = (),
    scaling: Scaling | None = "mse",
) -> list[Rule]:
    """Rules that spend a budget of bits where the model is most sensitive.

    Args:
        tree: The float parameters.
        bits_per_weight: The most that the quantized weights may take on average, scales included.
            Tensors that are left alone, such as embeddings, do not count.
        formats: The candidates. By default, NF4 and integers from 2.25 to 8 bits.
        calibration: From `calibrate`. The model is then differentiated on a few of its batches,
            and the first float array that it returns is read as logits, or as a loss if it is a
            scalar. Without it, each matrix's relative error counts the same.
        rules: Choices that are already given. They come first in the result, and what they quantize
            counts against the budget.
        scaling: For each new rule, as in `quantize`.

    Raises:
        ValueError: Even the smallest formats exceed the budget.

    >>> import jax, jaxq
    >>> params = {"kernel": jax.random.normal(jax.random.key(0), (64, 8))}
    >>> [(r.pattern, str(r.format)) for r in jaxq.plan(params, 5, ["mxfp4", "int8"])]
    [('kernel', 'mxfp4')]
    """
    check_calibration(calibration)
    leaves, structure = flatten(tree)
    given = list(as_entries(rules))
    candidates = [
        Format.parse(f) for f in ([formats] if isinstance(formats, str | Format) else formats)
    ]
    if not candidates:
        raise ValueError("formats is empty; name some, such as ['int4-g64-bf16', 'int8']")
    if not all(isinstance(rule, Rule) for rule in given):
        raise TypeError("rules must all be Rules; a bare format would leave nothing to plan")
    plans, fisher = plan_leaves(leaves, [*given, candidates[0]]), {}
    if calibration is not None:
        for i, leaf in enumerate(leaves):
            if seen := leaf.is_array and statistics_for(calibration, leaf.path, leaf.value.shape):
                plans[i] = plans[i].with_matrices(matrices_of(seen))
        if calibration._fn is None:
            raise ValueError(
                "plan differentiates the model, which a saved calibration does not hold; call "
                "load_calibration(path, fn, batches)"
            )
        samples = calibration._samples[:SAMPLES]
        fisher = fisher_diagonal(calibration._fn, samples, plans, structure, given)
    return choose_formats(plans, bits_per_weight, candidates, given, scaling, fisher)


def choose_formats(
    plans: Sequence[LeafPlan],
    bits_per_weight: float,
    formats: Sequence[Format],
    given: Sequence[Any],
    scaling: Scaling | None,
    fisher: Mapping[int, jax.Array],
    read: Callable[[Any], Any] = lambda x: x,
    family: Callable[[str], Hashable] = str,
) -> list[Rule]:
    """The `given` rules, and one for each other leaf that is quantized.

    `read` loads a leaf's value. Paths with an equal `family` get one format.
    """
    if not isinstance(bits_per_weight, numbers.Real) or not 0 < bits_per_weight < math.inf:
        raise ValueError(f"bits_per_weight must be a positive number, got {bits_per_weight!r}")
    if not (undecided := {i: plans[i] for i in _undecided(plans, given)}):
        raise ValueError("the tree has no float weight that is left to plan for")
    counted = {i: p for i, p in enumerate(plans) if p.quantizes or is_qarray(p.leaf.value)}
    spent = sum(_nbytes(p, p.format) for i, p in counted.items() if i not in undecided)
    weights = sum(p.leaf.value.size for p in counted.values())
    options = {i: list(map(p.shrink_to_fit, formats)) for i, p in undecided.items()}
    sizes = np.array([[_nbytes(plans[i], format) for format in options[i]] for i in options])
    budget = math.floor(Fraction(str(bits_per_weight)) * weights / 8) - spent
    if (least := sizes.min(1).sum()) > budget:
        raise ValueError(
            f"{bits_per_weight} bits per weight is too few: the smallest of these formats take "
            f"{math.ceil(8e3 * (least + spent) / weights) / 1e3}; raise the budget, or add a "
            "smaller format"
        )
    losses = [_losses(plans[i], read, fisher.get(i), options[i], scaling) for i in options]
    families: dict[Hashable, int] = {}
    items = [families.setdefault(family(p.leaf.path), len(families)) for p in undecided.values()]
    totals = np.zeros((2, len(families), len(formats)))
    np.add.at(totals, (slice(None), items), [sizes, losses])
    choices, rules = best_choices(totals[0], totals[1], budget)[items], list(given)
    for (i, p), choice in zip(undecided.items(), choices, strict=True):
        axis = p.kind.axes if i in fisher else None
        rules.append(Rule(glob.escape(p.leaf.path), options[i][choice], axis=axis, scaling=scaling))
    return rules


def _undecided(plans: Sequence[LeafPlan], given: Any) -> list[int]:
    decided = set(map(id, as_entries(given)))
    return [i for i, p in enumerate(plans) if p.quantizes and id(p.rule) not in decided]


def _nbytes(leaf_plan: LeafPlan, format: Format | None) -> int:
    if is_qarray(x := leaf_plan.leaf.value):
        return x.nbytes
    return _stored_bytes(tuple(x.shape), format, normalize_axes(leaf_plan.axes, x.shape))


@functools.cache
def _stored_bytes(shape: Shape, format: Format, axes: Shape) -> int:
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda x: quantize(x, format, axis=axes), x).nbytes


def _losses(
    leaf_plan: LeafPlan, read: Any, fisher: Any, formats: Sequence[Format], scaling: Scaling | None
) -> list[float]:
    """What each format is expected to cost, from its error on a sample of the channels.

    Each matrix of a stack counts as it would if it were a leaf of its own.
    """
    x, matrices = np.asarray(read(leaf_plan.leaf.value)), leaf_plan.matrices
    axes = normalize_axes(leaf_plan.kind.axes, x.shape)
    if not x.size:
        return [0.0] * len(formats)
    if not np.isfinite(x).all():
        raise ValueError(
            f"{leaf_plan.leaf.path!r} holds NaN or Inf; repair it, or leave it alone by a rule"
        )
    stack = matrices.stack if matrices else stack_axes(x.ndim, axes)
    sample, within = _sample(x, stack, axes), tuple(range(1, len(axes) + 2))
    if fisher is None:  # so that the loss is each matrix's relative error
        importance = np.ones_like(sample)
        totals = 1 / np.maximum(np.square(sample, dtype=np.float64).mean(within), 1e-300)
    else:
        fisher, others = np.asarray(fisher), tuple(a for a in range(x.ndim) if a not in stack)
        totals, importance = fisher.sum(others, np.float64).ravel(), _sample(fisher, stack, axes)
        importance += ~importance.any(within, keepdims=True)  # the sample may miss every use

    def loss(format: Format) -> float:
        decoded = np.asarray(_fake_quantize_each(sample, format, scaling))
        errors = np.square(decoded - sample, dtype=np.float64)
        return float(totals @ np.average(errors, within, importance))

    return list(map(loss, formats))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fake_quantize_each(sample: jax.Array, format: Format, scaling: Scaling | None) -> jax.Array:
    inputs = tuple(range(1, sample.ndim - 1))
    return jax.lax.map(lambda x: fake_quantize(x, format, axis=inputs, scaling=scaling), sample)


def _sample(x: np.ndarray, stack: Shape, axes: Shape) -> np.ndarray:
    """Evenly spaced output channels of each matrix, as float32 [matrices, channels, *inputs]."""
    rows = np.moveaxis(x, stack + axes, [*range(len(stack)), *range(-len(axes), 0)])
    matrices, inputs = rows.shape[: len(stack)], rows.shape[x.ndim - len(axes) :]
    channels = rows.shape[len(stack) : x.ndim - len(axes)] or (1,)
    count = math.prod(channels)
    taken = np.linspace(0, count - 1, min(count, _SAMPLED_CHANNELS)).astype(int)
    places: Any = (*[slice(None)] * len(stack), *np.unravel_index(taken, channels))
    rows = rows.reshape(*matrices, *channels, *inputs)[places]
    return rows.reshape(-1, len(taken), *inputs).astype(np.float32)


def best_choices(sizes: np.ndarray, losses: np.ndarray, budget: int) -> np.ndarray:
    """A knapsack: one option for each item, for a small total loss within a total size.

    Both tables are [items, options], and the smallest options must fit.
    Greedy steps can strand bytes, so they also start from each uniform choice that fits. No
    single option then has a smaller loss than the result.
    """
    items = np.arange(len(sizes))
    starts = [sizes.argmin(1), *(np.full(len(sizes), n) for n in range(sizes.shape[1]))]
    fitting = (start for start in starts if sizes[items, start].sum() <= budget)
    results = (_greedy_upgrades(start, sizes, losses, budget) for start in fitting)
    return min(results, key=lambda choices: losses[items, choices].sum())


def _greedy_upgrades(
    choices: np.ndarray, sizes: np.ndarray, losses: np.ndarray, budget: int
) -> np.ndarray:
    """Keeps taking the change that saves the most loss for each byte."""
    items = np.arange(len(sizes))
    while True:
        cost = sizes - sizes[items, choices, None]
        saving = losses[items, choices, None] - losses
        affordable = cost <= budget - sizes[items, choices].sum()
        value = np.where(affordable, saving / np.maximum(cost, 1), 0)
        if value.max() <= 0:
            return choices
        item, option = np.unravel_index(value.argmax(), value.shape)
        choices[item] = option


def fisher_diagonal(
    fn: Any, batches: Sequence[Any], plans: Sequence[LeafPlan], structure: Structure, given: Any
) -> dict[int, jax.Array]:
    """For each entry of the undecided leaves, the mean square of its effect on the output.

    One backward pass from a random change of the output gives an unbiased estimate of them all.
    """
    leaves, wanted = [plan.leaf for plan in plans], _undecided(plans, given)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    arrays = jax.tree.map(jnp.asarray, arrays)
    weights = {i: arrays.pop(i) for i in wanted}

    @jax.jit(donate_argnums=0)
    def add(total: Any, weights: Any, others: Any, batch: Any, key: jax.Array) -> Any:
        def probed(weights: Any) -> jax.Array:
            values = others | weights
            tree = structure.unflatten(values.get(i, leaf.value) for i, leaf in enumerate(leaves))
            return _probe(run_call(open_call(fn, (tree, batch), {}), lambda *_: Multiply()), key)

        gradients = jax.grad(probed)(weights)
        return jax.tree.map(lambda t, g: t + g.astype(jnp.float32) ** 2, total, gradients)

    total = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), weights)
    try:
        for seed, batch in enumerate(batches):
            total = add(total, weights, arrays, batch, jax.random.key(seed))
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"plan differentiates the function that was calibrated, and could not: {error}. "
            "Calibrate one that returns logits or a loss, or plan without a calibration"
        ) from error
    for i, squares in total.items():
        if not jnp.isfinite(squares).all():
            raise ValueError(
                f"the model's gradient for {leaves[i].path!r} is NaN or Inf; check the model, or "
                "plan without a calibration"
            )
    # A weight that these batches did not use would otherwise get the fewest bits.
    means = {i: float(squares.mean()) for i, squares in total.items() if squares.any()}
    if unseen := [i for i in total if i not in means]:
        paths = [repr(leaves[i].path) for i in unseen]
        warn_of_no_data(paths, "count as of average sensitivity", 2)
    average = statistics.fmean(means.values() or [1.0])
    return total | {i: jnp.full_like(total[i], average) for i in unseen}


def _probe(outputs: Any, key: jax.Array) -> jax.Array:
    """A random projection of the first float output, which is read as logits or as a loss."""
    arrays = map(jnp.asarray, jax.tree.leaves(outputs))
    floats = (y for y in arrays if jnp.issubdtype(y.dtype, jnp.floating))
    if (y := next(floats, None)) is None:
        raise ValueError("it returns no floats")
    return random_projection(y, key, logits=y.ndim > 0 and y.shape[-1] > 1)


def random_projection(y: jax.Array, key: jax.Array, logits: bool, counts: Any = True) -> jax.Array:
    """The mean square of its change is the squared change of `y`, or twice the KL divergence."""
    y = y.astype(jnp.float32)
    counts, noise = counts & jnp.isfinite(y), jax.random.rademacher(key, y.shape, y.dtype)
    if logits:
        y = jax.nn.log_softmax(jnp.where(counts, y, -1e30))
        noise *= jnp.exp(jax.lax.stop_gradient(y) / 2)
    return jnp.where(counts, y * noise, 0).sum()
