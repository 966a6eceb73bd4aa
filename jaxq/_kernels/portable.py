"""The product in plain XLA operations, for accelerators and for meshes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import element_of
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.weights import scale_factors
from jaxq._numerics import blocks, elements
from jaxq._numerics.meshes import is_explicitly_sharded
from jaxq._qarray.qarray import QArray, codes_of, to_array


def portable_dot(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    """Scales the result if it can: accelerators fuse a bare conversion into their matmul."""
    operand = jnp.promote_types(x.dtype, q.dtype)
    element = element_of(q.format)

    def dot(w: jax.Array) -> jax.Array:
        return lax.dot_general(x.astype(operand), w.astype(operand), dims.numbers, precision, dtype)

    grouped = any(q._scale.shape[a] != 1 for a in dims.w_contracted)
    shifted = q.zero_point is not None or q.offset is not None
    if grouped or shifted or element.table or is_explicitly_sharded(q):
        return dot(to_array(q))
    y = dot(elements.decode(codes_of(q), element) if element.bits < 8 else q.values)
    return scale_result(y, q, dims)


def scale_result(y: jax.Array, q: QArray, dims: Dimensions, *, left: bool = False) -> jax.Array:
    """The product with `q`, from the product `y` with its values."""
    for factor in scale_factors(q, unit=1):
        y *= on_result(factor, q, dims, y.ndim, left=left)
    return y


def on_result(
    grid: jax.Array, q: QArray, dims: Dimensions, ndim: int, *, left: bool = False
) -> jax.Array:
    """A grid that is constant along the contracted axes, shaped to broadcast against a product.

    `dims` has `q` as its weight, and `left` says that its free axes come first in the product.
    """
    shape = [1 if n == 1 else length for n, length in zip(grid.shape, q.shape, strict=True)]
    kept = (*dims.w_batch, *dims.w_free(q.ndim))
    grid = blocks.spread(grid, q.block_shape, tuple(shape)).transpose(*kept, *dims.w_contracted)
    first = len(kept) if left else len(dims.w_batch)
    others = range(first, first + ndim - len(kept))
    return jnp.expand_dims(grid.reshape(grid.shape[: len(kept)]), others)
