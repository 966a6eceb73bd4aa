"""`plan`: a format for each weight, within a budget of bits."""

import dataclasses
import functools
import glob
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.sensitivity import fisher_diagonal
from jaxq._calibration.statistics import Calibration, check_calibration, statistics_for
from jaxq._formats.format import Format
from jaxq._models.leaf_plan import LeafPlan, plan_leaves
from jaxq._numerics.blocks import Shape, normalize_axes, stack_axes
from jaxq._numerics.scales import Scaling
from jaxq._ops.quantize import fake_quantize, quantize
from jaxq._qarray.qarray import is_qarray
from jaxq._trees.conventions import LeafKind
from jaxq._trees.paths import flatten
from jaxq._trees.rules import Rule, as_entries

# Searched one-byte scales buy more accuracy for their bits than wider scales on larger blocks.
DEFAULT_FORMATS = (
    *(f"{name}-e4m3-2level" for name in ("int2-g32", "int3-g16", "nf4-g64", "nf4-g32", "nf4-g16")),
    *(f"{name}-e4m3-2level" for name in ("int5-g32", "int5-g16", "int6-g32")),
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
        rules: Choices that are already made. They come first in the result, and what they quantize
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
    made = list(as_entries(rules))
    candidates = [
        Format.parse(f) for f in ([formats] if isinstance(formats, str | Format) else formats)
    ]
    if not candidates:
        raise ValueError("formats is empty; name some, such as ['int4-g64-bf16', 'int8']")
    if not all(isinstance(rule, Rule) for rule in made):
        raise TypeError("rules must all be Rules; a bare format would leave nothing to plan")
    steps = plan_leaves(leaves, [*made, candidates[0]])
    fisher: dict[int, jax.Array] = {}
    if calibration is not None:
        steps = [_with_seen_axes(step, calibration) for step in steps]
        fisher = fisher_diagonal(calibration, leaves, structure, _open(steps, made))
    return choose_formats(steps, bits_per_weight, candidates, made, scaling, fisher)


def choose_formats(
    steps: Sequence[LeafPlan],
    bits_per_weight: float,
    formats: Sequence[Format],
    made: Sequence[Any],
    scaling: Scaling | None,
    fisher: Mapping[int, jax.Array],
    read: Callable[[Any], Any] = lambda x: x,
    family: Callable[[str], Hashable] = str,
) -> list[Rule]:
    """Chooses anew for each step that quantizes, unless its rule is among those `made`.

    Paths with an equal `family` get one format.
    """
    if not isinstance(bits_per_weight, numbers.Real) or not 0 < bits_per_weight < math.inf:
        raise ValueError(f"bits_per_weight must be a positive number, got {bits_per_weight!r}")
    chosen = {i: steps[i] for i in _open(steps, made)}
    if not chosen:
        raise ValueError("the tree has no float weight that is left to plan for")
    settled = [s for i, s in enumerate(steps) if i not in chosen and _ends_quantized(s)]
    spent = sum(_nbytes(s, s.format) for s in settled)
    weights = sum(s.leaf.value.size for s in (*settled, *chosen.values()))
    options = {i: [_fitting(format, step) for format in formats] for i, step in chosen.items()}
    sizes = np.array([[_nbytes(s, f) for f in options[i]] for i, s in chosen.items()])
    budget = math.floor(Fraction(str(bits_per_weight)) * weights / 8) - spent
    if (least := sizes.min(1).sum()) > budget:
        raise ValueError(
            f"{bits_per_weight} bits per weight is too few: the smallest of these formats take "
            f"{math.ceil(8e3 * (least + spent) / weights) / 1e3}; raise the budget, or add a "
            "smaller format"
        )
    losses = np.array(
        [
            _losses(s, read(s.leaf.value), fisher.get(i), options[i], scaling)
            for i, s in chosen.items()
        ]
    )
    numbered: dict[Hashable, int] = {}
    items = [numbered.setdefault(family(s.leaf.path), len(numbered)) for s in chosen.values()]
    totals = np.zeros((2, len(numbered), len(formats)))
    np.add.at(totals, (slice(None), items), [sizes, losses])
    choices, planned = best_choices(totals[0], totals[1], budget)[items], list(made)
    for (i, step), choice in zip(chosen.items(), choices, strict=True):
        axis = step.kind.axes if i in fisher else None
        planned.append(
            Rule(glob.escape(step.leaf.path), options[i][choice], axis=axis, scaling=scaling)
        )
    return planned


def _fitting(format: Format, step: LeafPlan) -> Format:
    """With a smaller rotation, or none, where its own does not divide the weight's inputs."""
    shape = step.leaf.value.shape
    sizes = (math.gcd(format.rotation, shape[a]) for a in normalize_axes(step.kind.axes, shape))
    size = max(sizes, default=0) if format.rotation else 0
    return dataclasses.replace(format, rotation=size if size > 1 else 0)


def _with_seen_axes(step: LeafPlan, calibration: Calibration) -> LeafPlan:
    seen = step.leaf.is_array and statistics_for(calibration, step.leaf.path, step.leaf.value.shape)
    return (
        LeafPlan(step.leaf, LeafKind(step.kind.role, seen.axes), step.rule, seen) if seen else step
    )


def _ends_quantized(step: LeafPlan) -> bool:
    return is_qarray(step.leaf.value) or step.quantizes


def _open(steps: Sequence[LeafPlan], made: Any) -> list[int]:
    settled = set(map(id, as_entries(made)))
    return [i for i, step in enumerate(steps) if step.quantizes and id(step.rule) not in settled]


def _nbytes(step: LeafPlan, format: Format | None) -> int:
    x, rule = step.leaf.value, step.rule
    if rule is None or format is None or is_qarray(x):
        return x.nbytes
    return _stored_bytes(tuple(x.shape), format, normalize_axes(step.axes, x.shape))


@functools.cache
def _stored_bytes(shape: Shape, format: Format, axes: Shape) -> int:
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda x: quantize(x, format, axis=axes), x).nbytes


def _losses(
    step: LeafPlan, x: Any, fisher: Any, formats: Sequence[Format], scaling: Scaling | None
) -> list[float]:
    """What each format is expected to cost, from its error on a sample of the channels.

    Each matrix of a stack counts as it would if it were a leaf of its own.
    """
    x, axes = np.asarray(x), normalize_axes(step.kind.axes, x.shape)
    if not x.size:
        return [0.0] * len(formats)
    if not np.isfinite(x).all():
        raise ValueError(
            f"{step.leaf.path!r} holds NaN or Inf; repair it, or leave it alone by a rule"
        )
    stack = step.statistics.stack if step.statistics else stack_axes(x.ndim, axes)
    sample, inputs = _sample(x, stack, axes), tuple(range(2, len(axes) + 2))
    within = (1, *inputs)
    if fisher is None:  # so that the loss is each matrix's relative error
        importance = np.ones_like(sample)
        totals = 1 / np.maximum(np.square(sample, dtype=np.float64).mean(within), 1e-300)
    else:
        fisher = np.moveaxis(np.asarray(fisher), stack, range(len(stack)))
        totals = fisher.reshape(len(sample), -1).sum(1, dtype=np.float64)
        importance = _sample(np.moveaxis(fisher, range(len(stack)), stack), stack, axes)
        importance += ~importance.any(within, keepdims=True)  # the sample may miss every use

    def loss(format: Format) -> float:
        decoded = np.asarray(_rounded(sample, format, scaling))
        errors = np.square(decoded - sample, dtype=np.float64)
        return float(totals @ np.average(errors, within, importance))

    return list(map(loss, formats))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _rounded(sample: jax.Array, format: Format, scaling: Scaling | None) -> jax.Array:
    inputs = tuple(range(1, sample.ndim - 1))
    return jax.lax.map(lambda x: fake_quantize(x, format, axis=inputs, scaling=scaling), sample)


def _sample(x: np.ndarray, stack: Shape, axes: Shape) -> np.ndarray:
    """[matrices, channels, *inputs] in float32, evenly spread."""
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
    results = (_upgraded(start, sizes, losses, budget) for start in fitting)
    return min(results, key=lambda choices: losses[items, choices].sum())


def _upgraded(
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
