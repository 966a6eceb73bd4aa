"""Chooses the form of a product with a quantized weight, by platform and by shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._kernels import cpu_vector
from jaxq._kernels.cpu_tiled import tiled_dot
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.matrices import as_matrices, transformable
from jaxq._kernels.portable import portable_dot
from jaxq._numerics.meshes import is_distributed
from jaxq._qarray.qarray import QArray, check_leaves

# With more rows than this, decoding a tile once beats decoding the weight for every row.
_VECTOR_ROWS = 2


@functools.partial(jax.jit, static_argnames=("dims", "precision", "dtype", "pallas"))
def quantized_dot(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype, pallas: bool
) -> jax.Array:
    """`lax.dot_general` of floats with a QArray, accumulated in at least float32."""
    check_leaves(q)
    wide = jnp.promote_types(dtype, jnp.float32)

    def portable(x: jax.Array, q: QArray) -> jax.Array:
        return portable_dot(x, q, dims, precision, wide)

    def on_cpu(x: jax.Array, q: QArray) -> jax.Array:
        y = as_matrices(_cpu_matrix_dot, x.astype(wide), q, dims)
        return tiled_dot(x.astype(wide), q, dims) if y is None else y

    if x.size == 0 or q.size == 0:
        y = portable(x, q)
    elif pallas:
        from jaxq._kernels.pallas.dot import pallas_dot

        y = pallas_dot(x, q, dims, precision, dtype)
    elif is_distributed((x, q)):  # the CPU forms loop over axes that may be sharded
        y = portable(x, q)
    else:
        y = lax.platform_dependent(x, q, cpu=on_cpu, default=portable)
    return y.astype(dtype)


def _cpu_matrix_dot(x: jax.Array, q: QArray, axis: int) -> jax.Array:
    few = len(x) <= _VECTOR_ROWS and cpu_vector.supports(q, axis)
    return (_few_rows if few else _many_rows)(x, q, axis)


def _many_rows(x: jax.Array, q: QArray, axis: int) -> jax.Array:
    return tiled_dot(x, q, Dimensions((1,), (axis,)))


_few_rows = transformable(
    cpu_vector.vector_dot, on_more_rows=_cpu_matrix_dot, differentiable=_many_rows
)
