"""Products with a rotated weight: `x @ (R @ stored)` is `(x @ R) @ stored`."""

from typing import Any

import jax

from jaxq._kernels.operations import Conv, Dot
from jaxq._numerics.hadamard import rotate_activations
from jaxq._qarray.qarray import QArray, as_floats, is_qarray, rotated_axis_of, unrotated


def input_axis(op: Any, w: Any) -> int | None:
    """The axis of the activations that meets the rotated axis of `w`, if there is one."""
    if not is_qarray(w) or (axis := rotated_axis_of(w)) is None:
        return None
    if isinstance(op, Dot) and axis in op.dims.w_contracted:
        return op.dims.x_contracted[op.dims.w_contracted.index(axis)]
    if isinstance(op, Conv) and axis == op.numbers.rhs_spec[1]:
        return op.numbers.lhs_spec[1]
    return None


def output_axis(op: Dot | Conv, w: QArray) -> int | None:
    """The axis of the result that the rotated axis of `w` becomes, if there is one."""
    axis = rotated_axis_of(w)
    if isinstance(op, Conv):
        return op.numbers.out_spec[1] if axis == op.numbers.rhs_spec[0] else None
    free = op.dims.w_free(w.ndim)
    return free.index(axis) - len(free) if axis in free else None


def rotated_inputs(x: jax.Array | QArray, size: int, axis: int) -> jax.Array | QArray:
    """Activations that were quantized in this rotation are ready as they are stored."""
    if isinstance(x, QArray) and (x.format.rotation, rotated_axis_of(x)) == (size, axis):
        return unrotated(x)
    return rotate_activations(as_floats(x), size, axis)
