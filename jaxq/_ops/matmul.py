"""Products in which either side may be a `QArray`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq._kernels.operations import Conv, Dimensions, Dot, resolved_precision
from jaxq._kernels.primitive import product
from jaxq._kernels.registry import Implementation, check_implementation, is_named
from jaxq._numerics.hadamard import rotate_activations
from jaxq._numerics.meshes import with_auto_axes
from jaxq._ops import rotated
from jaxq._ops.smoothed import scaled_inputs, with_room
from jaxq._qarray import structure
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    as_stored,
    check_leaves,
    is_qarray,
    is_transformed,
    layout_of,
    leaves_of,
    unrotated,
    unsmoothed,
    untransposed,
    with_dtype,
)
from jaxq._qarray.views import View

Operand = jax.Array | QArray


def matmul(
    a: ArrayLike | QArray,
    b: ArrayLike | QArray,
    *,
    implementation: Implementation = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`jnp.matmul`, where either side may be a QArray. `a @ b` does the same.

    It is fastest when the QArray was quantized along the axis that is contracted here.

    Args:
        a: The left operand.
        b: The right operand.
        implementation: "native" for the C++ CPU kernels, "pallas" for the fused kernel, "xla",
            a `Tuning` from `autotune`, or None to let jaxq choose.
        precision: As in `jnp.matmul`.

    >>> import jax.numpy as jnp, jaxq
    >>> w = jaxq.quantize(jnp.full((32, 2), 1.5), "mxfp4", axis=0)
    >>> jaxq.matmul(jnp.ones(32), w)
    Array([48., 48.], dtype=float32)
    """
    check_implementation(implementation)
    left, right = (x if isinstance(x, QArray) else jnp.asarray(x) for x in (a, b))
    if not isinstance(left, QArray) and not isinstance(right, QArray):
        if is_named(implementation):
            raise ValueError(f"{implementation=} needs a QArray, but both operands are arrays")
        return jnp.matmul(left, right, precision=precision)
    inner = max(right.ndim - 2, 0)
    if min(left.ndim, right.ndim) == 0 or left.shape[-1] != right.shape[inner]:
        raise ValueError(
            f"cannot multiply shapes {left.shape} and {right.shape}: the last axis of the first "
            "must match the second-last (or only) axis of the second"
        )
    dtype = jnp.promote_types(left.dtype, right.dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = (
            matmul(
                *(x if isinstance(x, QArray) else part(x) for x in (left, right)),
                implementation=implementation,
                precision=precision,
            )
            for part in (jnp.real, jnp.imag)
        )
        return lax.complex(real, imaginary).astype(dtype)
    for q in (left, right):
        if isinstance(q, QArray):
            check_leaves(q)
    return product_of(left, right, resolved_precision(precision), dtype, implementation)


def product_of(
    left: Any, right: Any, precision: Any, dtype: Any, implementation: Implementation = None
) -> jax.Array:
    """`matmul` on operands that fit, with `precision` as a jaxpr has it."""
    if min(left.ndim, right.ndim) <= 2:
        op = Dot(Dimensions((left.ndim - 1,), (max(right.ndim - 2, 0),)), precision, dtype)
        y = _either_side(op, left, right, implementation)
        return jnp.moveaxis(y, 0, -2) if left.ndim == 2 and right.ndim > 2 else y
    batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    axes = tuple(range(len(batch)))
    dims = Dimensions((len(batch) + 1,), (len(batch),), axes, axes)
    left, right = _broadcast(left, batch), _broadcast(right, batch)
    return _either_side(Dot(dims, precision, dtype), left, right, implementation)


def _either_side(op: Dot, left: Any, right: Any, implementation: Implementation) -> jax.Array:
    """Of two QArrays the larger is the weight, which always stays packed."""

    def multiply(left: Any, right: Any) -> jax.Array:
        if is_qarray(right) and not (is_qarray(left) and _is_larger(left, right)):
            return contract(op, left, right, implementation)
        y = contract(op._replace(dims=op.dims.swapped), right, left, implementation)
        return y.transpose(op.dims.unswap(left.ndim, right.ndim))

    def sharding(_: Any) -> Any:
        trace = jax.make_jaxpr(lambda *x: op.on_floats(*map(as_floats, x)))
        return trace(left, right).out_avals[0].sharding

    return with_auto_axes(multiply, (left, right), sharding)


def _is_larger(a: Operand, b: Operand) -> bool:
    return not any(map(jax.export.is_symbolic_dim, a.shape + b.shape)) and a.size > b.size


def contract(
    op: Dot | Conv,
    x: Operand,
    w: QArray,
    implementation: Implementation,
    view: View | None = None,
    unrounded: jax.Array | None = None,
) -> jax.Array:
    """Activations times a weight, which is read as it is stored.

    A transpose of the weight moves onto the result, and its smoothing, rotation and act-order onto
    the activations.
    """
    if is_transformed(w):
        x, w = with_room(x), with_room(w)
    if layout_of(w).smoothed:
        if (scaled := scaled_inputs(op, x, w)) is None:
            return op.on_floats(as_floats(x), as_floats(w)).astype(op.dtype)
        return contract(op, scaled, unsmoothed(w), implementation, view)
    if size := w.format.rotation:
        if (x_axis := rotated.input_axis(op, w)) is not None:
            x = rotated.rotated_inputs(x, size, x_axis)
            return contract(op, x, unrotated(w), implementation, view)
        if (y_axis := rotated.output_axis(op, w)) is None:
            return op.on_floats(as_floats(x), as_floats(w)).astype(op.dtype)
        if isinstance(op, Conv) and op.dtype == jnp.float16:
            return op.on_floats(as_floats(x), as_floats(w)).astype(op.dtype)
        wide = op._replace(dtype=jnp.dtype("float32")) if op.dtype == jnp.float16 else op
        y = contract(wide, x, unrotated(w), implementation, view, unrounded)
        return rotate_activations(y, size, y_axis).astype(op.dtype)
    if isinstance(x, QArray) and is_transformed(x):
        x = as_floats(x)
    if casts := layout_of(w).rounded_to:  # a kernel rounds once, so to the least precise
        dtypes = w.dtype, *map(jnp.dtype, casts)
        w = with_dtype(w, min(dtypes, key=lambda dtype: jnp.finfo(dtype).nmant))
    if isinstance(op, Dot) and (transposed := untransposed(w)):
        (source, order), dims = transposed, op.dims
        moved = dims._replace(
            w_contracted=tuple(order[a] for a in dims.w_contracted),
            w_batch=tuple(order[a] for a in dims.w_batch),
        )
        view = dataclasses.replace(view, transposed=False) if view and view.transposed else None
        stored = with_dtype(source, w.dtype)
        y = contract(op._replace(dims=moved), x, stored, implementation, view, unrounded)
        free, first = moved.w_free(source.ndim), x.ndim - len(dims.x_contracted)
        return y.transpose(*range(first), *(first + free.index(a) for a in order if a in free))
    axis, act_order = structure.order_axis(w), leaves_of(w).order
    is_contracted = axis is not None and isinstance(op, Dot) and axis in op.dims.w_contracted
    if is_contracted and act_order.size == act_order.shape[axis]:
        met = op.dims.x_contracted[op.dims.w_contracted.index(axis)]  # type: ignore
        x, w = jnp.take(as_floats(x), act_order.ravel(), met, mode="clip"), as_stored(w)
    view = None if view is None or view.transposed else view
    return product(op, x, structure.without_order(w), implementation, view, unrounded)


def _broadcast(x: Operand, batch: tuple[int, ...]) -> Operand:
    shape = batch + x.shape[-2:]
    if shape == x.shape:
        return x
    axes = range(len(shape) - x.ndim, len(shape))
    if isinstance(x, QArray):
        return structure.broadcast(x, shape, axes)
    return lax.broadcast_in_dim(x, shape, axes)
