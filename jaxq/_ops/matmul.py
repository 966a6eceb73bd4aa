"""Products in which either side may be a `QArray`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.dot import quantized_dot
from jaxq._kernels.narrow import narrow_dot
from jaxq._ops.implementation import Implementation, wants_pallas
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_stored, to_array

Operand = jax.Array | QArray


def matmul(
    a: ArrayLike | QArray, b: ArrayLike | QArray, *, implementation: Implementation = None
) -> jax.Array:
    """`jnp.matmul`, where either side may be a QArray. `a @ b` does the same.

    It is fastest when the QArray was quantized along the axis that is contracted here.

    Args:
        a: The left operand.
        b: The right operand.
        implementation: "pallas" for the fused kernel, "xla", or None to let jaxq choose.

    >>> import jax.numpy as jnp, jaxq
    >>> w = jaxq.quantize(jnp.full((32, 2), 1.5), "mxfp4", axis=0)
    >>> jaxq.matmul(jnp.ones(32), w)
    Array([48., 48.], dtype=float32)
    """
    pallas = wants_pallas(implementation)
    left, right = (x if isinstance(x, QArray) else jnp.asarray(x) for x in (a, b))
    if not isinstance(left, QArray) and not isinstance(right, QArray):
        if pallas:
            raise ValueError("implementation='pallas' needs a QArray, but both operands are arrays")
        return jnp.matmul(left, right)
    inner = max(right.ndim - 2, 0)
    if min(left.ndim, right.ndim) == 0 or left.shape[-1] != right.shape[inner]:
        raise ValueError(
            f"cannot multiply shapes {left.shape} and {right.shape}: the last axis of the first "
            "must match the second-last (or only) axis of the second"
        )
    dtype = jnp.promote_types(left.dtype, right.dtype)
    if min(left.ndim, right.ndim) <= 2:
        y = dot_general(left, right, Dimensions((left.ndim - 1,), (inner,)), None, dtype, pallas)
        return jnp.moveaxis(y, 0, -2) if left.ndim == 2 and right.ndim > 2 else y
    batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    axes = tuple(range(len(batch)))
    dims = Dimensions((len(batch) + 1,), (len(batch),), axes, axes)
    left, right = _broadcast(left, batch), _broadcast(right, batch)
    return dot_general(left, right, dims, None, dtype, pallas)


def dot_general(
    left: Operand, right: Operand, dims: Dimensions, precision: Any, dtype: jnp.dtype, pallas: bool
) -> jax.Array:
    """Of two QArrays that have no narrow product, the larger stays quantized."""
    if isinstance(left, QArray) and (not isinstance(right, QArray) or left.size > right.size):
        y = dot_general(right, left, dims.swapped, precision, dtype, pallas)
        return y.transpose(dims.unswap(left.ndim, right.ndim))
    assert isinstance(right, QArray)
    if right._transposed:
        source, order = right._transposed
        moved = dims._replace(
            w_contracted=tuple(order[a] for a in dims.w_contracted),
            w_batch=tuple(order[a] for a in dims.w_batch),
        )
        y = dot_general(left, source, moved, precision, dtype, pallas)
        free, first = moved.w_free(source.ndim), left.ndim - len(dims.x_contracted)
        return y.transpose(*range(first), *(first + free.index(a) for a in order if a in free))
    if isinstance(left, QArray):
        narrow = narrow_dot(left, right, dims, dtype, only_scaled=pallas)
        if narrow is not None:
            return narrow
    x = to_array(left) if isinstance(left, QArray) else left
    axis = structure.order_axis(right)
    if axis in dims.w_contracted and right._order.size == right.shape[axis]:
        x_axis = dims.x_contracted[dims.w_contracted.index(axis)]
        x, right = jnp.take(x, right._order.ravel(), x_axis, mode="clip"), as_stored(right)
    return quantized_dot(x, structure.regular(right), dims, precision, dtype, pallas)


def _broadcast(x: Operand, batch: tuple[int, ...]) -> Operand:
    shape = batch + x.shape[-2:]
    if shape == x.shape:
        return x
    axes = range(len(shape) - x.ndim, len(shape))
    if isinstance(x, QArray):
        return structure.broadcast(x, shape, axes)
    return lax.broadcast_in_dim(x, shape, axes)
