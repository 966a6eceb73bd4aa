"""The block Hadamard rotation: Sylvester's matrix over its norm, on each run of `size` entries.

It is symmetric and orthonormal, and so its own inverse.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.dtypes import _float32 as f32


def signs(size: int) -> np.ndarray:
    """Sylvester's matrix, of ones and minus ones."""
    steps = [[[1, 1], [1, -1]]] * (size.bit_length() - 1)
    return functools.reduce(np.kron, np.array(steps, np.float32))


@functools.cache  # JAX passes each distinct array as an argument, which XLA cannot tell are equal
def _matrix(size: int, dtype: np.dtype) -> np.ndarray:
    return signs(size).astype(dtype) * size**-0.5


def rotate(x: jax.Array, size: int, axis: int) -> jax.Array:
    """As float32. Sums are taken in a fixed order, so the bits are the same everywhere."""
    shape, axis = x.shape, axis % x.ndim
    x = f32.unfused(f32.opaque(f32.widen(x)) * np.float32(size**-0.5))
    steps = size.bit_length() - 1
    for count in [2] * (steps // 2) + [1] * (steps % 2):  # two steps in each pass over memory
        split = *shape[:axis], shape[axis] // size, size >> count, 1 << count, *shape[axis + 1 :]
        # Without the barrier, XLA works each earlier sum out again for all of its uses.
        x = lax.optimization_barrier(x).reshape(split)
        terms = [lax.index_in_dim(x, i, axis + 2, keepdims=False) for i in range(1 << count)]
        for _ in range(count):
            pairs = list(zip(terms[::2], terms[1::2], strict=True))
            terms = [a + b for a, b in pairs] + [a - b for a, b in pairs]
        x = lax.concatenate(terms, axis + 1)
    return x.reshape(shape)


def rotate_activations(x: jax.Array, size: int, axis: int) -> jax.Array:
    """By a matmul, which is faster. Its last bits depend on the device, as any product's do."""
    is_wide = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    dtype = x.dtype if is_wide else jnp.float32
    rows = jnp.moveaxis(x, axis, -1).astype(jnp.promote_types(dtype, jnp.float32))
    runs = rows.reshape(*rows.shape[:-1], rows.shape[-1] // size, size)
    matrix = _matrix(size, rows.dtype)
    turned = jnp.matmul(runs, matrix, precision=lax.Precision.HIGHEST).reshape(rows.shape)
    return jnp.moveaxis(turned, -1, axis).astype(dtype)
