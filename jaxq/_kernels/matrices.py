"""Any product as rows times a matrix, for the kernels that can do only that."""

import math
from collections.abc import Callable

import jax

from jaxq._kernels.operations import Axes, Dimensions
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of

# form(x, q, axis) is x [rows, K] times the matrix q, whose `axis` is K.
Form = Callable[[jax.Array, QArray, int], jax.Array]


def contracted_axis(q: QArray, dims: Dimensions) -> int | None:
    """Which axis of the matrix is K, or None if contracted and free axes alternate."""
    contracted, free = tuple(sorted(dims.w_contracted)), dims.w_free(q.ndim)
    for axis, order in enumerate((contracted + free, free + contracted)):
        if list(order) == sorted(order):
            return axis
    return None


def row_count(x: jax.Array, dims: Dimensions) -> int:
    return math.prod(x.shape[a] for a in dims.x_free(x.ndim))


def keeps_axis_order(q: QArray, dims: Dimensions) -> bool:
    """Whether `as_stack` only reshapes."""
    order = [a for group in _axis_groups(q, dims) for a in group]
    return order == sorted(order)


def _axis_groups(q: QArray, dims: Dimensions) -> tuple[Axes, Axes, Axes]:
    contracted, free = tuple(sorted(dims.w_contracted)), dims.w_free(q.ndim)
    rows, columns = (contracted, free) if contracted_axis(q, dims) == 0 else (free, contracted)
    return dims.w_batch, rows, columns


def as_stack(q: QArray, dims: Dimensions) -> tuple[QArray | None, int]:
    """`q` as [*batch, K, N] or [*batch, N, K], and which of its last two axes is K.

    The stack is None if flattening the axes would break the blocks.
    """
    axis, (_, rows, columns) = int(contracted_axis(q, dims) != 0), _axis_groups(q, dims)
    if not keeps_axis_order(q, dims):
        q = q.transpose(*dims.w_batch, *rows, *columns)
    batch, middle = len(dims.w_batch), len(dims.w_batch) + len(rows)
    shape = (*q.shape[:batch], math.prod(q.shape[batch:middle]), math.prod(q.shape[middle:]))
    stack = q if shape == q.shape else structure.reshape(q, shape)
    return stack and structure.split_blocks(stack, range(batch)), axis


def abstract_stack(q: QArray, dims: Dimensions) -> tuple[QArray | None, int]:
    stack = jax.eval_shape(lambda q: as_stack(q, dims)[0], q)
    return stack, int(contracted_axis(q, dims) != 0)


def why_not_one_table(stack: QArray) -> str | None:
    table = leaves_of(stack).table
    if table is not None and table.shape[-3:-1] != (1, 1):
        return "parts of a matrix have tables of their own"
    return None


def as_matrices(form: Form, x: jax.Array, q: QArray, dims: Dimensions) -> jax.Array:
    """The product. `form` gets the batch axes in front of both operands."""
    stack, axis = as_stack(q, dims)
    assert stack is not None
    x_free, w_free = dims.x_free(x.ndim), dims.w_free(q.ndim)
    batch, free = stack.shape[:-2], [x.shape[a] for a in x_free]
    rows = x.transpose(*dims.x_batch, *x_free, *dims.x_inputs)
    y = form(rows.reshape(*batch, math.prod(free), stack.shape[axis - 2]), stack, axis)
    return y.reshape(*batch, *free, *(q.shape[a] for a in w_free))
