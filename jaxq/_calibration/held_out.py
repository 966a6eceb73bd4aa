"""Holding rows out of a fit, and comparing quantized models by their results on those."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.matrices import ALL, Part
from jaxq._interpreter.flow import product_depths
from jaxq._jax_internals import AnyJaxpr
from jaxq._numerics.meshes import replicated

_MIN_ENTRIES = 16  # in a result that models can be compared by; a loss alone has too few
_MIN_BATCHES = 4  # to hold whole ones out
_MIN_ROWS = 4  # in a batch's result, for a quarter of them to be other examples than the rest
_CHECKED_ONE_IN, _TUNED_ONE_IN = 8, 4  # of the batches


class Rows(NamedTuple):
    """The same part of each of some batches."""

    batches: Sequence[int]
    part: Part = ALL

    def split(self, one_in: int = _TUNED_ONE_IN, whole: bool = False) -> tuple["Rows", "Rows"]:
        """Kept and held-out rows: by batch if there are enough or `whole`, or else by quarters."""
        if whole or len(self.batches) >= _MIN_BATCHES:
            held = self.batches[::-one_in][: max(len(self.batches) // one_in, 1)]
            kept = [index for index in self.batches if index not in held]
            return Rows(kept, self.part), Rows(held, self.part)
        start, stop = self.part
        cut = stop - (stop - start) / 4
        return Rows(self.batches, Part(start, cut)), Rows(self.batches, Part(cut, stop))


class Check(NamedTuple):
    """The rows to fit to, and those to compare the results on.

    Attributes:
        is_scant: Whether too few are held out to show that GPTQ has not overfitted.
        keeps_most: Whether so few are that fitting to them too would gain little.
    """

    kept: Rows
    held_out: Rows
    is_scant: bool
    keeps_most: bool


def split_for_check(data: Rows, per_batch: int) -> Check | None:
    """`per_batch` counts the rows in a batch's result. None if nothing can be held out."""
    has_few = per_batch < _MIN_ROWS
    if not per_batch or (has_few and len(data.batches) == 1):
        return None
    kept, held_out = data.split(_CHECKED_ONE_IN, whole=has_few)
    count = len(held_out.batches)
    return Check(
        kept, held_out, count * per_batch < _MIN_ROWS, count * _CHECKED_ONE_IN <= len(data.batches)
    )


def judged_result(jaxpr: AnyJaxpr, count: int) -> int | None:
    """Of the first `count` results, the array of floats behind the longest chain of products."""
    depths = product_depths(jaxpr)
    arrays = [
        place
        for place, y in enumerate(jaxpr.out_avals[:count])
        if jnp.issubdtype(y.dtype, jnp.floating) and y.size >= _MIN_ENTRIES and depths[place]
    ]
    return max(arrays, key=depths.__getitem__, default=None)


@functools.partial(jax.jit, static_argnums=3)
def errors_of(y: jax.Array, exact: jax.Array, padding: Any, part: Part) -> jax.Array:
    """[3, rows]: whether each row counts, its squared error, and its KL divergence as logits."""
    width = y.shape[-1] if y.ndim > 1 and y.size >= _MIN_ENTRIES * y.shape[-1] else 1
    padding = jnp.broadcast_to(replicated(jnp.asarray(padding)), y.shape)
    y, exact, padding = (replicated(x).reshape(-1, width) for x in (y, exact, padding))
    y, exact, padding = (
        x[part.of(len(x))] for x in (y.astype("float32"), exact.astype("float32"), padding)
    )
    counts = jnp.isfinite(exact) & ~padding
    p, q = (jax.nn.log_softmax(x, where=counts) for x in (exact, y))
    terms = jnp.where(counts, jnp.stack([counts, (y - exact) ** 2, jnp.exp(p) * (p - q)]), 0)
    return jnp.nan_to_num(terms.sum(-1), nan=1e30, posinf=1e30)


def beats(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether our `errors_of` win in both measures or clearly in one, and lose clearly in none.

    Results may be logits or not, so both the squared error and the KL divergence have a say. The
    few rows that a router sends elsewhere can swamp both, so it must not lose most rows either.
    """
    ours, theirs = (each[1:, ours[0] > 0].astype(np.float64) for each in (ours, theirs))
    if not ours.size:
        return False
    differences = np.concatenate([ours - theirs, np.sign(ours - theirs)[:1]])
    means, noise = differences.mean(1), differences.std(1) / np.sqrt(differences.shape[1])
    is_ahead = (means < 0)[:2].all() or (means < -noise)[:2].any()
    return bool(is_ahead and not (means > 2 * noise).any())
