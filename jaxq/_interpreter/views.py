"""Keeps track of where a weight lies in the stack that it was taken from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._interpreter import jaxprs
from jaxq._interpreter.jaxprs import Equation
from jaxq._interpreter.weight import AxisMap, Weight
from jaxq._numerics.meshes import is_distributed, match_varying_axes
from jaxq._qarray.structure import needed_indices
from jaxq._qarray.views import View, view_of


def views_after(
    eqn: Equation, w: Weight, axis_map: AxisMap, others: Sequence[Any]
) -> list[View | None]:
    """For each result of a rearrangement that left `w` packed."""
    name, view = eqn.primitive.name, w.view
    none: list[View | None] = [None] * len(eqn.outvars)
    old, new = w.value.shape, jaxprs.result_of(eqn).shape
    if view is not None and not view.transposed:
        is_plain_reshape = name == "reshape" and eqn.params["dimensions"] is None
        if is_plain_reshape or name in ("squeeze", "broadcast_in_dim"):
            return [view] if w.value.size == jaxprs.result_of(eqn).size else none
        if name == "transpose":
            return [dataclasses.replace(view, transposed=True)]
    if name not in _PICKS or not can_view(w):
        return none
    whole = 0  # the last axes, which it leaves alone
    while whole < min(len(old) - 1, len(new)) and (new[~whole], [*axis_map[~whole]]) == (
        old[~whole],
        [len(old) - 1 - whole],
    ):
        whole += 1
    lead = len(old) - whole
    if whole < 2 or (pick := _PICKS[name](eqn, lead, *others)) is None:
        return none
    if (view := view_of(w.value, view, lead, pick)) is None:
        return none
    if name == "unstack":
        return [dataclasses.replace(view, index=index) for index in view.index]
    return [view]


def can_view(w: Weight) -> bool:
    """No kernel reads in place on a mesh, where flattening the stack could move it."""
    return w.is_packed and not is_distributed(w.value)


Pick = Callable[[jax.Array], jax.Array]


def _slice(eqn: Equation, lead: int) -> Pick:
    bounds = (eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    start, limit, strides = (each and each[:lead] for each in bounds)
    return lambda index: lax.slice(index, start, limit, strides)


def _dynamic_slice(eqn: Equation, lead: int, *starts: Any) -> Pick:
    sizes = eqn.params["slice_sizes"][:lead]
    return lambda index: lax.dynamic_slice_p.bind(
        *match_varying_axes([index, *starts[:lead]]), slice_sizes=sizes
    )


def _gather(eqn: Equation, lead: int, indices: jax.Array) -> Pick | None:
    numbers, sizes, mode = (eqn.params[k] for k in ("dimension_numbers", "slice_sizes", "mode"))
    indices, numbers = needed_indices(jaxprs.operand_of(eqn).shape, indices, numbers, sizes, mode)
    whole = len(sizes) - lead
    if max((*numbers.start_index_map, *numbers.operand_batching_dims), default=0) >= lead:
        return None
    return lambda index: lax.gather(
        jnp.expand_dims(index, range(lead, len(sizes))),
        indices,
        numbers,
        (*sizes[:lead], *[1] * whole),
        mode=mode,
        fill_value=-1,
    )


def _unstack(eqn: Equation, lead: int) -> Pick | None:
    return (lambda index: index) if eqn.params["axis"] == 0 else None


# row(eqn, lead, *other operands) does to an array of `lead` axes what `eqn` does to its first ones.
_PICKS: dict[str, Callable[..., Pick | None]] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "unstack": _unstack,
}
