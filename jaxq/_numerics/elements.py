"""Between scaled float32 values and the int32 codes of any element."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.element import Element
from jaxq.dtypes import _codec as codec
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._rounding import Rounding


def encode(
    x: jax.Array,
    element: Element,
    *,
    zero_point: jax.Array | None = None,
    balanced: bool = False,
    rounding: Rounding = "nearest_even",
    noise: jax.Array | None = None,
) -> jax.Array:
    """The saturated codes of `x + zero_point`.

    `balanced` makes an integer symmetric about its center, by leaving its lowest code unused.
    """
    if element.floating:
        return codec.encode_float(x, element.floating, rounding, noise)
    if element.table:
        return _encode_table(x, element.table, rounding, noise)
    if balanced and element.bits == 1:
        whole = element.lowest + (x >= 0 if noise is None else noise < x + 0.5).astype(jnp.int32)
    elif balanced and element.is_integer:
        peak = int(element.peak)
        whole = codec.encode_integer(x, -peak, peak, rounding, noise) + int(element.center)
    else:
        zero = 0 if zero_point is None else zero_point.astype(jnp.int32)
        low, high = element.lowest - zero, element.highest - zero
        whole = codec.encode_integer(x * (1 / element.unit), low, high, rounding, noise) + zero
    return whole & ((1 << element.bits) - 1)


def decode(codes: jax.Array, element: Element) -> jax.Array:
    if element.floating:
        return codec.decode_float(codes, element.floating)
    if element.table:
        return _look_up(element.table, codes)
    return codec.decode_integer(codes, element.bits, element.signed) * element.unit


def _look_up(table: tuple[float, ...], codes: jax.Array) -> jax.Array:
    """A tree of selects, one level for each bit: it vectorizes and shards, unlike a gather."""
    level = [jnp.float32(value) for value in table]
    for bit in range(len(table).bit_length() - 1):
        odd = (codes & (1 << bit)) != 0
        level = [jnp.where(odd, b, a) for a, b in zip(level[::2], level[1::2], strict=True)]
    return level[0]


def _encode_table(
    x: jax.Array, table: tuple[float, ...], rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    """A table has no even entries, so "nearest_even" sends a tie down, as bitsandbytes does."""
    x = f32.zero_nan(x)
    entries = np.array(table, np.float32)
    codes = jnp.zeros_like(x, jnp.int32)
    for below, above in itertools.pairwise(entries):
        middle = (below + above) / 2
        if noise is not None:
            codes += noise < (x - below) * (1 / (above - below))
        elif rounding == "toward_zero":
            codes += x >= above if middle > 0 else x > below
        else:
            codes += x >= middle if rounding == "nearest_away" and middle > 0 else x > middle
    return codes
