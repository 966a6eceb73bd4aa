"""Any product as rows times a matrix, for the forms that can do only that."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxq._kernels.derivatives import with_derivative_of
from jaxq._kernels.dimensions import Dimensions
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

# form(x, q, axis) is x [rows, K] times the matrix q, whose `axis` is K.
Form = Callable[[jax.Array, QArray, int], jax.Array]


def as_matrices(form: Form, x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array | None:
    """The product, or None if `q` is no matrix without moving its codes or breaking its blocks."""
    x_free, w_free = dims.x_free(x.ndim), dims.w_free(q.ndim)
    pairs = sorted(zip(dims.w_contracted, dims.x_contracted, strict=True))
    contracted = tuple(w_axis for w_axis, _ in pairs)
    length = math.prod(q.shape[a] for a in contracted)
    matrix = None
    if contracted + w_free == tuple(range(q.ndim)):
        matrix, axis = structure.reshape(q, (length, q.size // length)), 0
    elif w_free + contracted == tuple(range(q.ndim)):
        matrix, axis = structure.reshape(q, (q.size // length, length)), 1
    if matrix is None:
        return None
    rows = x.transpose(*x_free, *(x_axis for _, x_axis in pairs)).reshape(-1, length)
    y = form(rows, matrix, axis)
    return y.reshape([x.shape[a] for a in x_free] + [q.shape[a] for a in w_free])


def transformable(form: Form, *, on_more_rows: Form, differentiable: Form) -> Form:
    """Gives `form` rules for `vmap`, which adds rows, and for derivatives."""

    def batchable(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        product = jax.custom_batching.custom_vmap(lambda x, q: form(x, q, axis))

        @product.def_vmap
        def batched(size: int, mapped: Any, x: jax.Array, q: QArray) -> tuple[jax.Array, bool]:
            if not any(jax.tree.leaves(mapped[1])):
                y = on_more_rows(lax.collapse(x, 0, 2), q, axis)
                return y.reshape(size, x.shape[1], q.shape[1 - axis]), True
            in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            return jax.vmap(lambda x, q: form(x, q, axis), in_axes)(x, q), True

        return product(x, q)

    return lambda x, q, axis: with_derivative_of(
        lambda x, q: differentiable(x, q, axis), lambda x, q: batchable(x, q, axis)
    )(x, q)
