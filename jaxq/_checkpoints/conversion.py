"""What a conversion will do to each tensor, decided from names, shapes and dtypes alone."""

import concurrent.futures
import dataclasses
import gc
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.tensor import (
    Checkpoint,
    Tensor,
    abstract,
    check_finite,
    deferred,
    nbytes_of,
    read_all,
)
from jaxq._models.leaf_plan import LeafPlan, plan_leaves
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import QArray, is_qarray, with_leaves
from jaxq._trees.conventions import is_optimizer_state
from jaxq._trees.paths import Leaf, Structure, flatten
from jaxq._trees.rules import Rules


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What is to become of a checkpoint.

    Attributes:
        source: With only the leaves that are kept.
        structure: Of its tree.
        steps: One for each leaf, whose value is still unread.
        float_dtype: What the QArrays that no rule takes are turned into, if anything.
    """

    source: Checkpoint
    structure: Structure
    steps: list[LeafPlan]
    float_dtype: np.dtype | None

    def dequantizes(self, step: LeafPlan) -> bool:
        return self.float_dtype is not None and step.rule is None and is_qarray(step.leaf.value)


def conversion_of(
    source: Checkpoint,
    rules: Rules,
    *,
    float_dtype: np.dtype | None = None,
    drop_optimizer: bool = False,
) -> Conversion:
    if drop_optimizer:
        source = dataclasses.replace(source, tree=_without_optimizer(source.tree, ()))
    leaves, structure = flatten(unboxed(source.tree))[0], flatten(source.tree)[1]
    steps = [
        dataclasses.replace(step, rule=None) if is_optimizer_state(step.leaf.keys) else step
        for step in plan_leaves(leaves, rules)
    ]
    return Conversion(source, structure, steps, float_dtype)


def unboxed(node: Any) -> Any:
    """Flax and Orbax store a box as {"value": array}. Rules and reports leave that key out."""
    if isinstance(node, list | tuple):
        return type(node)(map(unboxed, node))
    if not isinstance(node, dict):
        return node
    inside = {key: unboxed(child) for key, child in node.items()}
    return inside["value"] if inside.keys() == {"value"} and _is_array(inside["value"]) else inside


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape")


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


_READ_AHEAD_BYTES = 1 << 27  # a larger tensor waits its turn, to bound the memory


class Observer(typing.Protocol):
    def quantized(self, leaf: Leaf, q: QArray, original: jax.Array) -> None: ...

    def advanced(self, source_bytes: int) -> None: ...


def converted_tree(plan: Conversion, observer: Observer, pool: concurrent.futures.Executor) -> Any:
    reader = _ReadAhead([step.leaf.value for step in plan.steps], pool)
    planned: dict[Any, QArray] = {}

    def result(index: int) -> Any:
        step = plan.steps[index]
        leaf, x = step.leaf, step.leaf.value

        def copy() -> Any:
            value = reader.read(index)
            if isinstance(value, QArray):
                check_finite(leaf.path, value)
            observer.advanced(nbytes_of(x))
            return value

        def quantize() -> QArray:
            original = jax.device_put(reader.read(index))
            q = step.with_value(original).apply()
            # Such a value makes the scale of its block NaN, and the scales are far fewer to read.
            hint = f", or keep it as it is with --rule {leaf.path + '=none'!r}"
            check_finite(leaf.path, with_leaves(q, data=None), hint)
            observer.quantized(leaf, q, original)
            observer.advanced(nbytes_of(x))
            return q

        if step.quantizes:
            signature = (step.kind, id(step.rule), x.shape, x.dtype) if leaf.is_array else index
            if signature not in planned:
                planned[signature] = step.eval_shape()
            return deferred(planned[signature], quantize)
        if step.format:
            step.apply()  # refuses a QArray in another format
        if plan.float_dtype is not None and plan.dequantizes(step):
            dtype = plan.float_dtype
            return Tensor(x.shape, dtype, lambda: _floats(leaf, copy(), dtype))
        return deferred(abstract(x), copy) if isinstance(x, Tensor | QArray) else x

    return plan.structure.unflatten(map(result, range(len(plan.steps))))


def _floats(leaf: Leaf, q: QArray, dtype: np.dtype) -> np.ndarray:
    x = np.asarray(dequantize(q, dtype=np.float32 if dtype == np.float64 else dtype))
    if dtype == np.float16 and (x.view(np.uint16) & 0x7FFF).max(initial=0) >= 0x7BFF:
        # `dequantize` saturates, which here would change a weight with no one the wiser.
        peak = float(jnp.abs(dequantize(q, dtype=np.float32)).max())
        if peak >= 65520:
            raise ValueError(f"tensor {leaf.path!r} reaches {peak:g}, past float16; use bfloat16")
    return x.astype(dtype, copy=False)


class _ReadAhead:
    """Reads the next leaf while this one is converted and written."""

    def __init__(self, leaves: Sequence[Any], pool: concurrent.futures.Executor) -> None:
        self._leaves, self._pool = leaves, pool
        self._ahead: dict[int, concurrent.futures.Future[Any]] = {}

    def read(self, index: int) -> Any:
        gc.collect(0)  # JAX lets go of the NumPy arrays that it has finished with only then
        ahead, self._ahead = self._ahead.get(index), {}
        value = ahead.result() if ahead else read_all(self._leaves[index])
        for following in self._leaves[index + 1 : index + 2]:
            if nbytes_of(following) <= _READ_AHEAD_BYTES:
                self._ahead = {index + 1: self._pool.submit(read_all, following)}
        return value
