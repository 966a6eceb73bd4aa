"""Between scaled float32 values and the int32 codes of any element."""

import jax
import jax.numpy as jnp

from jaxq._formats.element import Element
from jaxq._numerics import tables
from jaxq.dtypes import _codec as codec
from jaxq.dtypes._rounding import Rounding


def encode(
    x: jax.Array,
    element: Element,
    *,
    zero_point: jax.Array | None = None,
    table: jax.Array | None = None,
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
        return tables.encode_fixed(x, element.table, rounding, noise)
    if element.learned:
        assert table is not None
        return tables.encode_learned(x, table, rounding, noise)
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


def decode(codes: jax.Array, element: Element, table: jax.Array | None = None) -> jax.Array:
    if element.floating:
        return codec.decode_float(codes, element.floating)
    if element.table:
        return tables.selected(element.table, codes)
    if element.learned:
        assert table is not None
        return tables.look_up(table, codes)
    return codec.decode_integer(codes, element.bits, element.signed) * element.unit
