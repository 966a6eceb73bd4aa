"""Brings any product to the fused kernel, which multiplies matrices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.matrices import as_matrices, transformable
from jaxq._kernels.pallas import matmul
from jaxq._kernels.pallas.backends import on_each_platform
from jaxq._kernels.portable import portable_dot
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray


def pallas_dot(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    if dims.w_batch:
        return _batched(x, q, dims, precision, dtype)
    operand = jnp.promote_types(x.dtype, q.dtype)
    if operand == jnp.float64:
        raise ValueError(
            "implementation='pallas' accumulates in float32, so it takes no float64; "
            "cast the operands, or use implementation=None"
        )

    def fused(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        matmul.check(q, axis)
        kernel = functools.partial(matmul.fused_dot, axis=axis, precision=precision, dtype=dtype)
        return on_each_platform(kernel, x, q)

    def in_xla(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        wide = jnp.dtype(jnp.float32)
        return portable_dot(x, q, Dimensions((1,), (axis,)), precision, wide).astype(dtype)

    def form(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        return transformable(fused, on_more_rows=form, differentiable=in_xla)(x, q, axis)

    x = x.astype(operand)
    y = as_matrices(form, x, q, dims)
    if y is None:  # contracted and free axes alternate, so the packed codes are transposed
        free = dims.w_free(q.ndim)
        moved = dims._replace(w_contracted=tuple(range(len(free), q.ndim)))
        y = as_matrices(form, x, q.transpose(*free, *dims.w_contracted), moved)
    if y is None:
        raise ValueError(
            f"implementation='pallas' cannot flatten {q!r} into a matrix without breaking its "
            "blocks; use blocks that divide their axis, or implementation=None"
        )
    return y


def _batched(
    x: jax.Array, q: QArray, dims: Dimensions, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    x_axis, w_axis = dims.x_batch[0], dims.w_batch[0]
    inner = Dimensions(
        _without(dims.x_contracted, x_axis),
        _without(dims.w_contracted, w_axis),
        _without(dims.x_batch, x_axis),
        _without(dims.w_batch, w_axis),
    )
    stack = q.transpose(w_axis, *(a for a in range(q.ndim) if a != w_axis))
    product = jax.vmap(lambda x, q: pallas_dot(x, q, inner, precision, dtype), (x_axis, 0))
    return product(x, structure.split_blocks(stack, [0]))


def _without(axes: tuple[int, ...], gone: int) -> tuple[int, ...]:
    return tuple(a - (a > gone) for a in axes if a != gone)
