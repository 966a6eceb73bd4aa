"""Rearranging a rotated weight, which stays packed only while its runs move whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxq._interpreter.jaxprs import Equation, operand_of, result_of
from jaxq._interpreter.primitives import Rearrangement
from jaxq._qarray.qarray import QArray, is_qarray, rotated_axis_of, unrotated, with_rotation
from jaxq._qarray.structure import axis_groups


def moved(
    eqn: Equation,
    row: Rearrangement,
    rule: Callable[..., Any],
    pieces: Sequence[QArray],
    others: Sequence[Any],
) -> Any:
    """`rule(eqn, *pieces, *others)`, or None if that would mix entries of different runs."""
    rotations = {(q.format.rotation, rotated_axis_of(q)) for q in pieces}
    size, axis = next(iter(rotations))
    if len(rotations) > 1:
        return None
    if axis is None or row.axes is None or eqn.primitive.name == "transpose":
        return rule(eqn, *pieces, *others)
    if not _KEEPS_RUNS[eqn.primitive.name](eqn, axis, size, *others):
        return None
    numbers = eqn.params.get("dimension_numbers")  # a gather's other axes come from its indices
    places = numbers.offset_dims if numbers else range(result_of(eqn).ndim)
    after = max(a for a in places if axis in row.axes(eqn)[a])
    result = rule(eqn, *map(unrotated, pieces), *others)
    return jax.tree.map(lambda q: with_rotation(q, size, after), result, is_leaf=is_qarray)


def _reshape(eqn: Equation, axis: int, size: int) -> bool:
    old, new = operand_of(eqn).shape, result_of(eqn).shape
    order = (eqn.primitive.name == "reshape" and eqn.params["dimensions"]) or range(len(old))
    groups = axis_groups(tuple(old[a] for a in order), new)
    return any(order[source[-1]] == axis and new[to[-1]] % size == 0 for source, to in groups)


def _slice(eqn: Equation, axis: int, size: int) -> bool:
    start, limit, strides = (eqn.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return start[axis] % size == limit[axis] % size == 0 and (not strides or strides[axis] == 1)


def _dynamic_slice(eqn: Equation, axis: int, size: int, *starts: Any) -> bool:
    length, taken = operand_of(eqn).shape[axis], eqn.params["slice_sizes"][axis]
    is_known = not isinstance(starts[axis], jax.core.Tracer)
    return taken == length or (is_known and taken % size == int(starts[axis]) % size == 0)


def _gather(eqn: Equation, axis: int, size: int, indices: Any) -> bool:
    return eqn.params["slice_sizes"][axis] == operand_of(eqn).shape[axis]


def _split(eqn: Equation, axis: int, size: int) -> bool:
    return eqn.params["axis"] != axis or all(n % size == 0 for n in eqn.params["sizes"])


# row(eqn, the rotated axis, the length of a run, *other operands)
_KEEPS_RUNS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "stack", "tile"], lambda *_: True),
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "split": _split,
    "unstack": lambda eqn, axis, _: eqn.params["axis"] != axis,
    "rev": lambda eqn, axis, _: axis not in eqn.params["dimensions"],
}
