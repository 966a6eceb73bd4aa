"""Chooses the form of a product with a quantized weight, by platform and by shape."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxq._formats.format import element_of
from jaxq._kernels import cpu_vector
from jaxq._kernels.cpu_tiled import tiled_dot
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.weights import scale_factors
from jaxq._numerics import blocks, elements
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, check_leaves, codes_of, to_array
from jaxq._qarray.sharding import is_explicitly_sharded

# With more rows than this, decoding a tile once beats decoding the weight for every row.
_VECTOR_ROWS = 2


@functools.partial(jax.jit, static_argnames=("dims", "precision", "dtype"))
def quantized_dot(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    """`lax.dot_general` of floats with a QArray, accumulated in at least float32."""
    check_leaves(q)
    wide = jnp.promote_types(dtype, jnp.float32)

    def portable(x: jax.Array, q: QArray) -> jax.Array:
        return portable_dot(x, q, dims, precision, wide)

    # The CPU forms cut and regroup leaves in ways that an Explicit mesh refuses.
    if x.size == 0 or q.size == 0 or is_explicitly_sharded((x, q)):
        return portable(x, q).astype(dtype)
    y = lax.platform_dependent(
        x, q, cpu=lambda x, q: _cpu_dot(x.astype(wide), q, dims), default=portable
    )
    return y.astype(dtype)


def portable_dot(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    """Scales the result if it can: accelerators fuse a bare conversion into their matmul."""
    operand = jnp.promote_types(x.dtype, q.dtype)
    element = element_of(q.format)

    def dot(w: jax.Array) -> jax.Array:
        return lax.dot_general(x.astype(operand), w.astype(operand), dims.numbers, precision, dtype)

    per_channel = all(q._scale.shape[a] == 1 for a in dims.w_contracted)
    if not per_channel or q.zero_point is not None or q.offset is not None or element.table:
        return dot(to_array(q))
    y = dot(elements.decode(codes_of(q), element) if element.bits < 8 else q.values)
    shape = tuple(1 if a in dims.w_contracted else n for a, n in enumerate(q.shape))
    order = (*dims.w_batch, *dims.w_free(q.ndim), *dims.w_contracted)
    rows = range(len(dims.w_batch), x.ndim - len(dims.x_contracted))
    for factor in scale_factors(q, unit=1):
        factor = blocks.spread(factor, q.block_shape, shape).transpose(order)
        y *= jnp.expand_dims(factor.reshape(factor.shape[: q.ndim - len(dims.w_contracted)]), rows)
    return y


def _cpu_dot(x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array:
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
        return tiled_dot(x, q, dims)
    rows = x.transpose(*x_free, *(x_axis for _, x_axis in pairs)).reshape(-1, length)
    y = _matrix_dot(rows, matrix, axis)
    return y.reshape([x.shape[a] for a in x_free] + [q.shape[a] for a in w_free])


def _matrix_dot(x: jax.Array, q: QArray, axis: int) -> jax.Array:
    if len(x) <= _VECTOR_ROWS and cpu_vector.supports(q, axis):
        return _few_rows(x, q, axis)
    return tiled_dot(x, q, Dimensions((1,), (axis,)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _few_rows(x: jax.Array, q: QArray, axis: int) -> jax.Array:
    """The one-row form, which gives way to the tiled one under `vmap` and differentiation."""

    @jax.custom_batching.custom_vmap
    def product(x: jax.Array, q: QArray) -> jax.Array:
        return cpu_vector.vector_dot(x, q, axis)

    @product.def_vmap
    def batched(size: int, mapped: Any, x: jax.Array, q: QArray) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(mapped[1])):
            y = _matrix_dot(lax.collapse(x, 0, 2), q, axis)
            return y.reshape(size, x.shape[1], q.shape[1 - axis]), True
        in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(lambda x, q: cpu_vector.vector_dot(x, q, axis), in_axes)(x, q), True

    return product(x, q)


def _few_rows_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    leaves, tree = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def product(changed: dict[int, jax.Array]) -> jax.Array:
        x, q = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | changed).values())
        return tiled_dot(x, q, Dimensions((1,), (axis,)))

    return jax.jvp(product, ({i: leaves[i] for i in moving},), (moving,))


_few_rows.defjvp(_few_rows_jvp, symbolic_zeros=True)
