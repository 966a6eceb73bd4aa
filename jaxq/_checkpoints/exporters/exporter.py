"""What an exporter is, and the checks of names and values against a base that all of them make."""

import dataclasses
import functools
import math
import pathlib
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints.destination import FolderKind, check_apart
from jaxq._checkpoints.tensor import (
    Checkpoint,
    Output,
    Tensor,
    check_finite,
    deferred,
    host_tensor,
    in_memory,
    read_all,
    spans_processes,
)
from jaxq._models.leaf_plan import LeafPlan
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import (
    QArray,
    check_leaves,
    split,
    to_array,
    with_dtype,
    with_stored_dtypes,
)
from jaxq._qarray.transforms import Transform
from jaxq._trees.paths import Leaf, flatten, listed
from jaxq._trees.rules import Rules

# Models compute these, so a checkpoint may have them or not.
BUFFERS = re.compile(r"(position_ids|inv_freq|masked_bias|\b(attn|attention)\.bias)$")
# The static scales that a quantized source has for its activations and its KV cache.
SOURCE_SCALES = re.compile(
    r"[._](input|output|activation)_(global_)?(scale|zero_point)$"
    r"|\.((q|k|v|kv|prob)_(scale|zero_point)|qscale_act)$"
)

_SAMPLED_ROWS = 64
# Unrelated weights correlate by about 0, and a fine-tune falls to this only if its changes are five
# times the size of the weights.
_MIN_CORRELATION = 0.2
_MAX_FACTOR = 4

# Tensors and QArrays of Tensors, by name.
FlatTree = dict[str, Any]


class Options(NamedTuple):
    """What an export is asked for, besides its tensors and its base.

    Attributes:
        destination: Where it will be.
        tree: The caller's own tree, whose paths `activations` and `calibration` go by.
        activations: As in `save`, like `calibration` and `engine`.
        source: The checkpoint that is being converted, if there is one.
    """

    destination: pathlib.Path
    tree: Any
    activations: Rules | None = None
    calibration: Calibration | None = None
    engine: str | None = None
    source: Checkpoint | None = None


class Exporter(NamedTuple):
    """How to write a model for another runtime.

    Attributes:
        open_base: From a path or an hf:// name. The base has the `files` that it is read from.
        output: Checks the tensors against the base, and lays out the model.
        adapt_plans: For `jaxq convert`, limits the plans to what the runtime loads quantized.
        budget_formats: What `--bits` chooses from.
        embedding_format: What to advise for an embedding, if the runtime loads one quantized.
        adapt_weight: For `jaxq convert`, changes a named weight just after it is quantized.
        unstack: Splits tensors that the runtime loads in pieces.
        format_family: Equal for the names of weights that must have one format.
        options: The keywords of `save` that it takes.
        folder: As in `Destination`, like `is_own`.
    """

    open_base: Callable[[str], Any]
    output: Callable[[FlatTree, Any, Options], Output]
    adapt_plans: Callable[[list[LeafPlan], Any], list[LeafPlan]]
    budget_formats: tuple[str, ...]
    embedding_format: str | None = None
    adapt_weight: Callable[[str, QArray], QArray] = lambda name, q: q
    unstack: Callable[[FlatTree, Any], FlatTree] = lambda tree, base: tree
    format_family: Callable[[str], Hashable] = str
    options: tuple[str, ...] = ("base",)
    folder: FolderKind | None = None
    is_own: Callable[[pathlib.Path], bool] = lambda path: False

    def base_for(self, name: str, destination: pathlib.Path) -> Any:
        base = self.open_base(name)
        check_apart(base.files, destination, "base")
        return base

    def tensors_of(self, tree: Any, base: Any) -> FlatTree:
        """Only one process writes, so an array that spans several is gathered now."""

        def tensor(x: Any) -> Tensor:
            return in_memory(host_tensor(x).read()) if spans_processes(x) else host_tensor(x)

        leaves = named_leaves(tree)
        return self.unstack({n: jax.tree.map(tensor, x.value) for n, x in leaves.items()}, base)

    def export(self, tensors: FlatTree, base: Any, options: Options) -> Output:
        def finite(name: str, x: Any) -> Any:
            is_weight = x.ndim and not BUFFERS.search(name)  # a scalar may be an infinite limit
            return checked(x, functools.partial(check_finite, name)) if is_weight else x

        return self.output({name: finite(name, x) for name, x in tensors.items()}, base, options)


def named_leaves(tree: Any) -> dict[str, Leaf]:
    """The keys of nested dicts are joined by dots, as PyTorch joins the names of modules."""
    named: dict[str, Leaf] = {}
    for leaf in flatten(tree)[0]:
        name = ".".join(leaf.keys)
        if not leaf.is_array or isinstance(leaf.value, jax.ShapeDtypeStruct):
            raise TypeError(f"cannot export {leaf.path!r}: {leaf.value!r:.80} is not an array")
        if named.setdefault(name, leaf) is not leaf:
            raise ValueError(f"{leaf.path!r} and {named[name].path!r} would both be {name!r}")
        if isinstance(leaf.value, QArray):
            check_leaves(leaf.value)
            named[name] = dataclasses.replace(leaf, value=with_stored_dtypes(leaf.value))
    return named


def split_writable(
    name: str, q: QArray, kind: str, writable: tuple[type[Transform], ...]
) -> tuple[QArray, list[Transform]]:
    """`split`, for a weight that is to be packed. It refuses the transforms that `kind` lacks."""
    plain, transforms = split(q)
    for transform in transforms:
        if not isinstance(transform, writable):
            raise ValueError(
                f"{name!r} is {transform.name}, which {kind} cannot hold; quantize its floats "
                "without that, or leave it in floats"
            )
    return plain, transforms


def checked(x: Any, check: Callable[[Any], None]) -> Any:
    """An unread array or QArray that calls `check` on its value as it is read."""

    def read() -> Any:
        check(value := read_all(x))
        return value

    return deferred(x, read)


def dequantized(q: QArray, dtype: np.dtype) -> Tensor:
    return Tensor(q.shape, dtype, lambda: np.asarray(dequantize(read_all(q), dtype=dtype)))


def quoted(names: Collection[str]) -> str:
    return listed(list(map(repr, names)))


def check_names(extra: Collection[str], missing: Collection[str], base: str, fix: str) -> None:
    problems = [f"the base has no place for {quoted(extra)}"] * bool(extra)
    problems += [f"the tree has nothing for {quoted(missing)}"] * bool(missing)
    if problems:
        raise ValueError(f"the tree does not fit its base, {base}: {'; '.join(problems)}. {fix}")


def check_related(
    name: str, ours: np.ndarray, theirs: np.ndarray, namesake: str, other_base: str
) -> None:
    """Compares the same rows of a matrix and of the base's. `other_base` ends the message."""
    if not np.ptp(theirs, axis=0).any():
        return
    if (found := correlation(ours, theirs)) < _MIN_CORRELATION:
        raise ValueError(
            f"{name!r} is unrelated to {namesake} (correlation {found:.2f}); check that it is not "
            f"transposed or misnamed. If it was trained anew, {other_base}"
        )
    # The slope of one against the other, which a fine-tune's own changes leave at 1.
    ratio = found * np.sqrt(ours.var(0).sum() / theirs.var(0).sum())
    if not 1 / _MAX_FACTOR < ratio < _MAX_FACTOR:
        raise ValueError(
            f"{name!r} is {ratio:.3g} times {namesake}; check that no factor that the model "
            f"applies was folded into it. If that is meant, {other_base}"
        )


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """After subtracting the mean row, which would make any two embeddings look alike."""
    a, b = a - a.mean(0), b - b.mean(0)
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def sampled_rows(shape: Sequence[int]) -> np.ndarray:
    count = math.prod(shape[:-1])
    # At random, since evenly spaced rows could all be the first of a head, which never moves.
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED_ROWS), replace=False))


def rows_of(x: Any, rows: np.ndarray) -> np.ndarray:
    """As float64, from a matrix that may be unread or quantized."""
    if isinstance(x, QArray):
        return np.asarray(_decoded_rows(read_all(x), rows), np.float64)
    return np.asarray(host_tensor(x).part(rows), np.float64)


@jax.jit
def _decoded_rows(q: QArray, rows: np.ndarray) -> jax.Array:
    return to_array(with_dtype(q, jnp.float32))[rows]
