"""Setting rows aside, and judging quantized models by their results on those."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.rows import Part
from jaxq._interpreter.flow import product_depths
from jaxq._interpreter.jaxprs import AnyJaxpr
from jaxq._numerics.meshes import replicated

_LEAST_ENTRIES = 16  # in a result that can be judged by; a loss alone cannot
_LEAST_BATCHES = 4  # to hold whole ones out


class Rows(NamedTuple):
    """The same part of each of some batches."""

    batches: Sequence[int]
    part: Part

    def split(self, one_in: int, has_rows: bool = True) -> tuple["Rows", "Rows"]:
        """Those that are kept, and those that are held out: whole batches, or a quarter of each."""
        if len(self.batches) >= _LEAST_BATCHES or not has_rows:
            held = self.batches[::-one_in][: max(len(self.batches) // one_in, 1)]
            kept = [index for index in self.batches if index not in held]
            return Rows(kept, self.part), Rows(held, self.part)
        start, stop = self.part
        cut = stop - (stop - start) / 4
        return Rows(self.batches, Part(start, cut)), Rows(self.batches, Part(cut, stop))


def judged_result(jaxpr: AnyJaxpr, count: int) -> int | None:
    """Of the first `count` results, the array of floats that the most products lead to in a row."""
    depths = product_depths(jaxpr)
    arrays = [
        place
        for place, y in enumerate(jaxpr.out_avals[:count])
        if jnp.issubdtype(y.dtype, jnp.floating) and y.size >= _LEAST_ENTRIES and depths[place]
    ]
    return max(arrays, key=depths.__getitem__, default=None)


@functools.partial(jax.jit, static_argnums=3)
def errors_of(y: jax.Array, exact: jax.Array, padding: Any, part: Part) -> jax.Array:
    """[3, rows]: whether each row counts, its squared error, and its KL divergence as logits."""
    width = y.shape[-1] if y.ndim > 1 and y.size >= _LEAST_ENTRIES * y.shape[-1] else 1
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
    """Whether it is better in both measures or well ahead in one, and far behind in none.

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
