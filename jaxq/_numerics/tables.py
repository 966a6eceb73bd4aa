"""Codebooks, fixed as NF4 is or learned: looking codes up, and finding the codes of numbers.

A learned table has the axes of what it broadcasts against, and then an axis of entries.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._numerics import blocks, exact
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import Rounding

_MAX_SELECTED = 16  # entries. A longer table is gathered from


def per_block(table: jax.Array) -> jax.Array:
    """As `blocks.per_block`, for a learned table."""
    return blocks.per_block(table).squeeze(-1)


def selected(entries: Sequence[Any], codes: jax.Array) -> jax.Array:
    """A tree of selects, one level for each bit: it vectorizes and shards, unlike a gather."""
    level = [jnp.float32(value) for value in entries]
    for bit in range(len(entries).bit_length() - 1):
        odd = (codes & (1 << bit)) != 0
        level = [jnp.where(odd, b, a) for a, b in zip(level[::2], level[1::2], strict=True)]
    return level[0]


def gathered(table: jax.Array, codes: jax.Array) -> jax.Array:
    *cells, entries = table.shape
    starts = jnp.arange(math.prod(cells), dtype=jnp.int32).reshape(cells) * entries
    places = table.ravel().at[starts + codes.astype(jnp.int32)]
    return places.get(mode="promise_in_bounds", wrap_negative_indices=False)


def look_up(table: jax.Array, codes: jax.Array) -> jax.Array:
    if table.shape[-1] > _MAX_SELECTED:
        return gathered(table, codes)
    return selected(jnp.unstack(table, axis=-1), codes)


def encode_fixed(
    x: jax.Array, table: tuple[float, ...], rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    x, codes = f32.zero_nan(x), jnp.zeros_like(x, jnp.int32)
    for below, above in itertools.pairwise(np.array(table, np.float32)):
        codes += _rounds_up(x, below, above, 1 / (above - below), rounding, noise)
    return codes


def encode_learned(
    x: jax.Array, table: jax.Array, rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    """The entries are in increasing order."""
    x, next_entries = f32.zero_nan(x), jnp.roll(table, -1, -1)
    if rounding == "nearest_even":
        return count_below((table + next_entries) / 2, x)
    lower = jnp.minimum(count_below(next_entries, x), table.shape[-1] - 2)
    below, above = look_up(table, lower), look_up(next_entries, lower)
    return lower + _rounds_up(x, below, above, exact.divide(1.0, above - below), rounding, noise)


def count_below(limits: jax.Array, x: jax.Array) -> jax.Array:
    """How many of the sorted `limits`, leaving out the last, are less than `x`."""
    codes, count = jnp.zeros_like(x, jnp.int32), limits.shape[-1]
    if count <= _MAX_SELECTED:
        return sum((x > limit for limit in jnp.unstack(limits, axis=-1)[:-1]), codes)
    for bit in reversed(range(count.bit_length() - 1)):
        codes += (x > gathered(limits, codes + (1 << bit) - 1)).astype(jnp.int32) << bit
    return codes


def _rounds_up(
    x: jax.Array, below: Any, above: Any, per_gap: Any, rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    """Whether `x` goes to `above`. "nearest_even" sends a tie down, as bitsandbytes does."""
    if noise is not None:
        return noise < (x - below) * per_gap
    middle = (below + above) / 2
    if rounding == "toward_zero":
        return jnp.where(middle > 0, x >= above, x > below)
    if rounding == "nearest_away":
        return jnp.where(middle > 0, x >= middle, x > middle)
    return x > middle
