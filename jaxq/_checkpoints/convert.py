"""Converting one checkpoint into another, a tensor at a time.

The plan comes from names, shapes and dtypes alone. The result is a tree of Tensors, and writing
one of them is what reads and quantizes its source.
"""

import collections
import concurrent.futures
import dataclasses
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.matrices import matrices_by_leaf
from jaxq._checkpoints import manifest
from jaxq._checkpoints.destination import check_apart
from jaxq._checkpoints.exporters.exporter import Options
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.schemes.select import refuse_loose_parts
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import CONTAINERS, Target
from jaxq._checkpoints.tensor import (
    Checkpoint,
    Output,
    Tensor,
    check_finite,
    deferred,
    nbytes_of,
    read_all,
)
from jaxq._interpreter.survey import Findings
from jaxq._models.leaf_plan import LeafPlan, plan_leaves, warn_of_guesses
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import QArray, is_qarray, with_leaves
from jaxq._trees.conventions import is_optimizer_state
from jaxq._trees.paths import Leaf, Structure, flatten
from jaxq._trees.rules import Rules

_READ_AHEAD_BYTES = 1 << 27  # a larger tensor waits its turn, to bound the memory

# Called after each leaf is read. If it was quantized, also given the result and the original.
Observer = Callable[[Leaf, QArray | None, jax.Array | None], None]
# How a model uses each leaf of a tree.
Survey = Callable[[Sequence[Leaf], Structure], dict[int, Findings]]


class Converter:
    """An opened source, and where it goes. Call `plan`, then `prepare`, then `write`.

    Args:
        source: A path or an hf:// name.
        target: Where to write, and as what.
        base: For an export, the base model, if that is not the source.
        float_dtype: What the QArrays that no rule takes are dequantized to, if anything.
        drop_optimizer: Whether to leave out the optimizer's state.
        headers_only: As in `open_named`.
    """

    def __init__(
        self,
        source: str,
        target: Target,
        base: str | None,
        *,
        float_dtype: str | None,
        drop_optimizer: bool,
        headers_only: bool,
    ) -> None:
        target.check()
        opened = open_named(source, headers_only=headers_only)
        check_apart(opened.files, target.path, "source")
        refuse_bare_leaves(opened, source)
        if opened.published:
            refuse_loose_parts(opened.tree, source)
        tree = _without_optimizer(opened.tree, ()) if drop_optimizer else opened.tree
        if exporter := target.exporter:
            self._base = exporter.base_for(base or opened.name, target.path)
            tree = exporter.tensors_of(tree, self._base)
        self._source = dataclasses.replace(opened, tree=tree)
        self._target, self._exporter, self._float_dtype = target, exporter, float_dtype
        self._pool = concurrent.futures.ThreadPoolExecutor(1)

    @property
    def source(self) -> Checkpoint:
        return self._source

    def plan(self, rules: Rules, survey: Survey | None = None) -> list[LeafPlan]:
        """With no rules and no `float_dtype`, only the container changes."""
        leaves, structure = flatten(unboxed(self._source.tree))
        findings = survey(leaves, structure) if survey else None
        plans = plan_leaves(leaves, rules, findings)
        for i, matrices in matrices_by_leaf(findings, leaves).items() if findings else ():
            plans[i] = plans[i].with_matrices(matrices)
        plans = [
            dataclasses.replace(plan, rule=None) if is_optimizer_state(plan.leaf.keys) else plan
            for plan in plans
        ]
        if self._exporter:
            plans = self._exporter.adapt_plans(plans, self._base)
        if self._float_dtype and not any(map(self.dequantizes, plans)):
            raise ValueError(
                f"the source has no quantized weight to turn into {self._float_dtype}; other "
                "tensors are never cast, and leaving out --format copies them"
            )
        if not self._float_dtype and rules and not any(plan.format for plan in plans):
            raise ValueError(
                "the source has no weight that these rules quantize; `jaxq inspect` shows why each "
                "tensor is left alone, and --rule can name one"
            )
        return plans

    def structure_of(self, plans: list[LeafPlan]) -> Structure:
        """That of their leaves. An exporter's tree is flat, and it may have dropped some."""
        flat = {plan.leaf.path: 0 for plan in plans}
        return flatten(
            collections.OrderedDict(flat) if self._exporter else unboxed(self._source.tree)
        )[1]

    def dequantizes(self, plan: LeafPlan) -> bool:
        return bool(self._float_dtype) and plan.rule is None and is_qarray(plan.leaf.value)

    def prepare(
        self,
        plans: list[LeafPlan],
        activations: Rules | None,
        engine: str | None,
        observe: Observer,
        fitted: Mapping[tuple[str, ...], QArray] = {},
    ) -> tuple[Any, Output]:
        """The converted tree, still unread, and the checkpoint that holds it.

        `fitted` has the weights that are quantized already, by their keys.
        """
        warn_of_guesses(plans)
        source, results = self._source, self._results(plans, observe, fitted)
        if self._exporter is None:
            tree = flatten(source.tree)[1].unflatten(results)
            contents = manifest.to_contents(tree, source.metadata)
            return tree, CONTAINERS[self._target.to].output(contents)
        tree = {plan.leaf.path: x for plan, x in zip(plans, results, strict=True)}
        options = Options(self._target.path, tree, activations, engine=engine, source=source)
        return tree, self._exporter.export(tree, self._base, options)

    def write(self, output: Output) -> None:
        with self._pool:
            self._target.write(output)

    def _results(self, plans: list[LeafPlan], observe: Observer, fitted: Any) -> list[Any]:
        read = _ReadAhead([plan.leaf.value for plan in plans], self._pool).read
        abstract_results: dict[Any, QArray] = {}  # like weights are traced once

        def adapted(leaf: Leaf, q: QArray) -> QArray:
            return self._exporter.adapt_weight(leaf.path, q) if self._exporter else q

        def result(index: int, plan: LeafPlan) -> Any:
            leaf, x = plan.leaf, plan.leaf.value

            def copy() -> Any:
                if isinstance(value := read(index), QArray):
                    check_finite(leaf.path, value)
                observe(leaf, None, None)
                return value

            def quantize() -> QArray:
                original = jax.device_put(read(index))
                q = fitted[leaf.keys] if fitted else plan.with_value(original).apply()
                q = adapted(leaf, q)
                # NaN or Inf makes its block's scale NaN, and the scales are far fewer to check.
                hint = f", or keep it as it is with --rule {leaf.path + '=none'!r}"
                check_finite(leaf.path, with_leaves(q, data=None), hint)
                observe(leaf, q, original)
                return q

            if plan.quantizes:
                key = (
                    (plan.kind, plan.rule, x.shape, x.dtype)
                    if leaf.is_array and not fitted
                    else index
                )
                if key not in abstract_results:
                    abstract_results[key] = jax.eval_shape(
                        lambda q: adapted(leaf, q),
                        fitted[leaf.keys] if fitted else plan.eval_shape(),
                    )
                return deferred(abstract_results[key], quantize)
            if plan.format:
                plan.apply()  # refuses a QArray in another format
            if self.dequantizes(plan):
                dtype = np.dtype(self._float_dtype)
                return Tensor(x.shape, dtype, lambda: _dequantized(leaf.path, copy(), dtype))
            return deferred(x, copy) if isinstance(x, Tensor | QArray) else x

        return [result(index, plan) for index, plan in enumerate(plans)]


class _ReadAhead:
    """Reads the next leaf while this one is converted and written."""

    def __init__(self, leaves: list[Any], pool: concurrent.futures.Executor) -> None:
        self._leaves, self._pool = leaves, pool
        self._ahead: dict[int, concurrent.futures.Future[Any]] = {}

    def read(self, index: int) -> Any:
        gc.collect(0)  # only then does JAX free the NumPy arrays that it has finished with
        ahead, self._ahead = self._ahead.get(index), {}
        value = ahead.result() if ahead else read_all(self._leaves[index])
        for following in self._leaves[index + 1 : index + 2]:
            if nbytes_of(following) <= _READ_AHEAD_BYTES:
                self._ahead = {index + 1: self._pool.submit(read_all, following)}
        return value


def unboxed(node: Any) -> Any:
    """Flax and Orbax store a box as {"value": array}. Rules and reports leave that key out."""
    if isinstance(node, list | tuple):
        return type(node)(map(unboxed, node))
    if not isinstance(node, dict):
        return node
    inside = {key: unboxed(child) for key, child in node.items()}
    is_box = inside.keys() == {"value"} and hasattr(inside["value"], "shape")
    return inside["value"] if is_box else inside


def _without_optimizer(node: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(_without_optimizer(x, (*keys, str(i))) for i, x in enumerate(node))
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, child in node.items():
        inside = [(*keys, str(key), *leaf.keys) for leaf in flatten(child)[0]]
        if not all(map(is_optimizer_state, inside or [(*keys, str(key))])):
            kept[key] = _without_optimizer(child, (*keys, str(key)))
    return kept


def _dequantized(path: str, q: QArray, dtype: np.dtype) -> np.ndarray:
    x = np.asarray(dequantize(q, dtype=np.float32 if dtype == np.float64 else dtype))
    if dtype == np.float16 and (x.view(np.uint16) & 0x7FFF).max(initial=0) >= 0x7BFF:
        # It holds float16's largest value, so `dequantize` may have silently clipped a weight.
        peak = float(jnp.abs(dequantize(q, dtype=np.float32)).max())
        if peak >= 65520:
            raise ValueError(f"tensor {path!r} reaches {peak:g}, past float16; use bfloat16")
    return x.astype(dtype, copy=False)
