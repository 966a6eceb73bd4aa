"""Rounding new entries as a cache holds them."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxq._formats.format import without_rotation
from jaxq._numerics.blocks import Shape
from jaxq._numerics.hadamard import rotate_activations
from jaxq._ops.quantize import quantize_in_blocks
from jaxq._qarray import structure
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, from_leaves, leaves_of


def tied_axes(layout: Layout, shape: Shape) -> Shape:
    """Those along which entries share a scale, a byte or a rotation."""
    special, block = (layout.packed_axis, layout.rotated_axis), layout.block_shape(len(shape))
    return tuple(a for a, n in enumerate(block) if n != 1 or a - len(shape) in special)


def rounded_as(layout: Layout, x: jax.Array) -> QArray:
    """`x` is as long as the cache on the tied axes."""
    x, format, packed = _without_derivative(x), layout.format, layout.packed_axis
    if layout.rotated_axis is not None:
        x = rotate_activations(x.astype("float32"), format.rotation, layout.rotated_axis + x.ndim)
    axes = tied_axes(layout, x.shape) or tuple(range(x.ndim))[-1:]
    q = quantize_in_blocks(x, without_rotation(format), axes, layout.block_shape(x.ndim))
    q = structure.packed_along(q, packed and packed + x.ndim)
    return from_leaves(layout, leaves_of(q))


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


def _refuse(primals: Any, tangents: Any) -> Any:
    if type(tangents[0]) is SymbolicZero:
        return primals[0], tangents[0]
    raise TypeError(
        "a quantized cache holds codes, which have no derivative; train with a float cache, or "
        "call jax.lax.stop_gradient on what is written"
    )


_without_derivative.defjvp(_refuse, symbolic_zeros=True)
