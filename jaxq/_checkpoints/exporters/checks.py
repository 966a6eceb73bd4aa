"""The checks that every export passes: its names and its values, against those of its base."""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.tensor import Tensor, abstract, check_finite, deferred, read_all
from jaxq._qarray.qarray import QArray, to_array, with_dtype
from jaxq._trees.paths import listed

# Models compute these, so a checkpoint may have them or not.
BUFFERS = re.compile(r"(position_ids|inv_freq|masked_bias|\b(attn|attention)\.bias)$")

_SAMPLED_ROWS = 64
# Unrelated weights correlate by about 0, and a fine-tune falls to this only if its changes are five
# times the size of the weights.
_LEAST_CORRELATION = 0.2
_MOST_FACTOR = 4


def check_names(ours: Collection[str], theirs: Collection[str], base: str, fix: str) -> None:
    """Takes the names that only the tree has, and those that only the base has."""
    problems = [
        f"{text} {listed(list(map(repr, names)))}"
        for text, names in (
            ("the base has no place for", ours),
            ("the tree has nothing for", theirs),
        )
        if names
    ]
    if problems:
        raise ValueError(f"the tree does not fit its base, {base}: {'; '.join(problems)}. {fix}")


def check_related(
    name: str, ours: np.ndarray, theirs: np.ndarray, namesake: str, other_base: str
) -> None:
    """Takes the same rows of a matrix and of the base's. `other_base` says how to get a new one."""
    if not np.ptp(theirs, axis=0).any():
        return
    if (found := correlation(ours, theirs)) < _LEAST_CORRELATION:
        raise ValueError(
            f"{name!r} is unrelated to {namesake} (correlation {found:.2f}); check that it is not "
            f"transposed or misnamed. If it was trained anew, {other_base}"
        )
    # The slope of one against the other, which a fine-tune's own changes leave at 1.
    ratio = found * np.sqrt(ours.var(0).sum() / theirs.var(0).sum())
    if not 1 / _MOST_FACTOR < ratio < _MOST_FACTOR:
        raise ValueError(
            f"{name!r} is {ratio:.3g} times {namesake}; check that no factor that the model "
            f"applies was folded into it. If that is meant, {other_base}"
        )


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Without the mean row, which any two rows of an embedding have much of in common."""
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
    return np.asarray(((x.open_slices or x.read)() if isinstance(x, Tensor) else x)[rows], "f8")


@jax.jit
def _decoded_rows(q: QArray, rows: np.ndarray) -> jax.Array:
    return to_array(with_dtype(q, jnp.float32))[rows]


def checked(x: Any, check: Callable[[Any], None]) -> Any:
    """An unread array or QArray that calls `check` on its value as it is read."""

    def read() -> Any:
        check(value := read_all(x))
        return value

    return deferred(abstract(x), read)


def kept_finite(name: str, x: Any) -> Any:
    """A scalar may be a limit, which can be infinite."""
    is_weight = x.ndim and not BUFFERS.search(name)
    return checked(x, functools.partial(check_finite, name)) if is_weight else x
