"""The product in plain XLA operations, for whatever no other kernel takes."""

import jax
import jax.numpy as jnp

from jaxq._kernels.decode import affine, weights
from jaxq._kernels.operations import Conv, Dot, Kernel, Problem
from jaxq._qarray.qarray import QArray, to_array, with_dtype


def on_floats(op: Dot | Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    if isinstance(op, Dot):  # accumulate in at least float32
        op = op._replace(dtype=jnp.promote_types(op.dtype, jnp.float32))
    return op.on_floats(x, w)


def _run(problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    w = with_dtype(w, problem.weight_dtype)
    if problem.why_not_local or not w.size:
        return on_floats(problem.op, x, to_array(w))
    return on_floats(problem.op, x, weights(w, affine(w)).astype(w.dtype))


PORTABLE = Kernel("portable", (None, "xla"), None, lambda _: None, _run, (Dot, Conv))
