"""Products in which either side may be a `QArray`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq._kernels.operations import ALONE, Conv, Dimensions, Dot, Siblings, resolved_precision
from jaxq._kernels.primitive import product
from jaxq._kernels.registry import Implementation, check_implementation, is_named
from jaxq._numerics.meshes import with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.qarray import (
    QArray,
    Transposed,
    as_floats,
    check_leaves,
    is_qarray,
    layout_of,
    needs_arithmetic,
    rounded_once,
    source_of,
    split,
    transforms_of,
    with_dtype,
    without,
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
    unrounded: jax.Array | None = None,
    siblings: Siblings = ALONE,
) -> jax.Array:
    """Activations times a weight, which is read as it is stored.

    The weight's transforms move onto the activations or the result, as does a transpose.
    `siblings` are QArrays that are stored as it is.
    """
    if needs_arithmetic(w):
        x, w = widened(x), widened(w)
    rest = functools.partial(contract, implementation=implementation, siblings=siblings)
    if (y := without_transform(op, x, w, rest, unrounded)) is not None:
        return y
    if needs_arithmetic(w):
        return op.on_floats(as_floats(x), as_floats(w)).astype(op.dtype)
    x, w = as_floats(x) if needs_arithmetic(x) else x, rounded_once(w)
    source = source_of(w)
    if not isinstance(source, Transposed) or isinstance(op, Conv):
        view, w = source if isinstance(source, View) else None, structure.without_order(w)
        return product(op, x, w, implementation, view, unrounded, siblings.map(_as_stored))
    order, dims = source.order, op.dims
    moved = dims._replace(
        w_contracted=tuple(order[a] for a in dims.w_contracted),
        w_batch=tuple(order[a] for a in dims.w_batch),
    )
    y = rest(op._replace(dims=moved), x, source.original, unrounded=unrounded)
    free, first = moved.w_free(w.ndim), x.ndim - len(dims.x_contracted)
    return y.transpose(*range(first), *(first + free.index(a) for a in order if a in free))


def are_stored_alike(a: QArray, b: QArray) -> bool:
    """Whether `contract` does the same to the activations for both, and reads them the same way."""
    kinds = [
        (layout_of(q), transforms_of(q), [x.dtype for x in jax.tree.leaves(q)]) for q in (a, b)
    ]
    if kinds[0] != kinds[1]:
        return False
    first, second = (source_of(rounded_once(split(q)[0])) for q in (a, b))
    if isinstance(first, Transposed) and isinstance(second, Transposed):
        return first.order == second.order and are_stored_alike(first.original, second.original)
    return not isinstance(first, Transposed) and not isinstance(second, Transposed)


def _as_stored(q: QArray) -> tuple[QArray, View | None]:
    q = rounded_once(split(widened(q) if needs_arithmetic(q) else q)[0])
    source = source_of(q)
    return _as_stored(source.original) if isinstance(source, Transposed) else (q, source)


def without_transform(
    op: Dot | Conv, x: Any, w: QArray, rest: Callable[..., jax.Array], unrounded: jax.Array | None
) -> jax.Array | None:
    """The product, if an outermost transform can move onto the activations or the result."""
    if (transform := next(iter(transforms_of(w)), None)) is None:
        return None
    stored = without(w, transform)
    if on_inputs := transform.on_inputs(op, x.shape, w.ndim):
        is_ready = transforms_of(x)[:1] == [on_inputs]  # it was quantized in this transform
        x = without(x, on_inputs) if is_ready else on_inputs.apply(as_floats(x))
        return rest(op, x, stored)
    finish, is_half = transform.on_result(op, w.ndim), op.dtype == jnp.float16
    if finish is None or (is_half and isinstance(op, Conv)):  # its result cannot be widened
        return None
    wide = op._replace(dtype=jnp.dtype("float32")) if is_half else op
    return finish(rest(wide, x, stored, unrounded=unrounded), as_floats(x)).astype(op.dtype)


def as_multiplied(op: Dot | Conv, x: Any, w: Any) -> tuple[Any, Any]:
    """The float activations that are to be rounded, and the weight that they then meet.

    Transforms that only move entries stay on the weight, as they change nothing that is rounded.
    """
    if needs_arithmetic(w):
        x, w = widened(x), widened(w)
    for transform in transforms_of(w):
        if not transform.computes or not (on_inputs := transform.on_inputs(op, x.shape, w.ndim)):
            break
        x, w = on_inputs.apply(x), without(w, transform)
    return x, w


def widened(x: Any) -> Any:
    """float16 as float32, since transformed values can leave its range."""
    if not is_qarray(x):
        return x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    if "float16" not in (x.dtype.name, *layout_of(x).rounded_to):
        return x
    return with_dtype(with_dtype(x, jnp.float16), jnp.float32)


def _broadcast(x: Operand, batch: tuple[int, ...]) -> Operand:
    shape = batch + x.shape[-2:]
    if shape == x.shape:
        return x
    axes = range(len(shape) - x.ndim, len(shape))
    if isinstance(x, QArray):
        return structure.broadcast(x, shape, axes)
    return lax.broadcast_in_dim(x, shape, axes)
