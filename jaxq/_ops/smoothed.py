"""Products with a smoothed weight: `x @ (input_scale * stored)` is `(x * input_scale) @ stored`."""

from typing import Any

import jax.numpy as jnp

from jaxq._kernels.operations import Conv, Dot
from jaxq._numerics.hadamard import rotate_activations
from jaxq._ops import rotated
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    is_qarray,
    is_transformed,
    layout_of,
    unrotated,
    unsmoothed,
    with_dtype,
)


def scaled_inputs(op: Dot | Conv, x: Any, w: QArray) -> Any | None:
    """The inputs for `unsmoothed(w)`, or None if outputs differ in their factors."""
    factors = w.input_scale
    assert factors is not None
    if isinstance(op, Dot):
        if any(factors.shape[a] != 1 for a in op.dims.w_free(w.ndim)):
            return None
        factors = op.dims.like_x(factors, x.ndim)
    elif op.groups > 1 or factors.size != factors.shape[op.numbers.rhs_spec[1]]:
        return None
    else:
        features = op.numbers.lhs_spec[1]
        factors = factors.reshape([-1 if a == features else 1 for a in range(x.ndim)])
    x = as_floats(x)
    return (x * factors).astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else "float32")


def with_room(x: Any) -> Any:
    """float16 as float32, since smoothed or rotated values can leave its range."""
    if not is_qarray(x):
        return x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    if "float16" not in (x.dtype.name, *layout_of(x).rounded_to):
        return x
    return with_dtype(with_dtype(x, jnp.float16), jnp.float32)


def as_multiplied(op: Dot | Conv, x: Any, w: Any) -> tuple[Any, Any]:
    """Both operands, once any smoothing and rotation have moved onto the float inputs."""
    if is_qarray(w) and is_transformed(w):
        x, w = with_room(x), with_room(w)
    if is_qarray(w) and layout_of(w).smoothed:
        if (scaled := scaled_inputs(op, x, w)) is None:
            return x, w
        x, w = scaled, unsmoothed(w)
    if (axis := rotated.input_axis(op, w)) is not None:
        x, w = rotate_activations(x, w.format.rotation, axis), unrotated(w)
    return x, w
