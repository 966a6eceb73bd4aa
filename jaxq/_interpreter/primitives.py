"""What each array primitive does with a weight, one row each. Any other gets floats."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._interpreter.walk import results_list
from jaxq._interpreter.weight import AxisMap
from jaxq._jax_internals import Equation, bind, operand_of, result_of, results_of
from jaxq._numerics.meshes import is_distributed, match_varying_axes, with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.leaves import WIDE_FLOATS
from jaxq._qarray.qarray import (
    QArray,
    cast,
    is_qarray,
    source_of,
    transforms_of,
    with_source,
    with_transforms,
    without,
)
from jaxq._qarray.sharding import leaf_shardings
from jaxq._qarray.views import View, view_of

Pick = Callable[[jax.Array], jax.Array]


class Rearrangement(NamedTuple):
    """A primitive that moves the entries of its first operand, and changes none.

    Attributes:
        move: `move(ops, eqn, q, *others)` does it to a QArray, or gives None. `ops` is the module
            `structure`, which gives up where floats are cheaper, or `lossless`.
        axes: Where the result's axes come from. None says that no entry moves at all.
        keeps_runs: `keeps_runs(eqn, axis, size, *others)` says whether a transform's runs of `size`
            entries along `axis` stay whole. None says that `move` sees to them itself.
        pick: `pick(eqn, lead, *others)` does to an array of `lead` axes what the equation does to
            its first ones, if it takes whole matrices from a stack.
        join_axis: For a primitive that joins all its operands, the axis that it joins along.
    """

    move: Callable[..., Any]
    axes: Callable[[Equation], AxisMap] | None = None
    keeps_runs: Callable[..., bool] | None = None
    pick: Callable[..., Pick | None] | None = None
    join_axis: Callable[[Equation], int] | None = None

    def on_qarrays(self, ops: Any, eqn: Equation, pieces: Sequence[QArray], others: Any) -> Any:
        """None if no grid of blocks describes the result, or if it would mix different runs."""
        each = {tuple(t for t in transforms_of(q) if t.run) for q in pieces}
        if len(each) > 1:
            return None
        if not (transforms := each.pop()) or self.keeps_runs is None or self.axes is None:
            return self.move(ops, eqn, *pieces, *others)
        ndim, numbers = result_of(eqn).ndim, eqn.params.get("dimension_numbers")
        places = numbers.offset_dims if numbers else range(ndim)  # not those of a gather's indices
        moved = []
        for transform in transforms:
            assert transform.run
            axis, size = transform.run[0] + pieces[0].ndim, transform.run[1]
            if not self.keeps_runs(eqn, axis, size, *others):
                return None
            moved.append(
                transform.along(max(a for a in places if axis in self.axes(eqn)[a]) - ndim)
            )
        result = self.move(ops, eqn, *(without(q, *transforms) for q in pieces), *others)
        return jax.tree.map(lambda q: with_transforms(q, *moved), result, is_leaf=is_qarray)

    def with_views(self, eqn: Equation, q: QArray, others: Any, result: Any) -> Any:
        """The result on `q`, knowing where it lies in any stack that it was taken from."""
        view = source if isinstance(source := source_of(q), View) else None
        name = eqn.primitive.name
        is_reshape = name in ("squeeze", "broadcast_in_dim") or (
            name == "reshape" and eqn.params["dimensions"] is None
        )
        if view and (self.axes is None or (is_reshape and q.size == result.size)):
            return with_source(result, view)
        # No kernel reads in place on a mesh, where flattening the stack could move it.
        if self.pick is None or self.axes is None or is_distributed(q):
            return result
        old, new, axis_map = q.shape, result_of(eqn).shape, self.axes(eqn)
        whole = 0  # how many of the last axes it leaves alone
        while whole < min(len(old) - 1, len(new)):
            if new[~whole] != old[~whole] or [*axis_map[~whole]] != [len(old) - 1 - whole]:
                break
            whole += 1
        pick = self.pick(eqn, len(old) - whole, *others) if whole > 1 else None
        if pick is None or (view := view_of(q, len(old) - whole, pick)) is None:
            return result
        if not eqn.primitive.multiple_results:
            return with_source(result, view)
        views = (dataclasses.replace(view, index=index) for index in view.index)
        return list(map(with_source, result, views))


def _same_axes(eqn: Equation) -> AxisMap:
    return [[a] for a in range(operand_of(eqn).ndim)]


def _placed(eqn: Equation, sources: dict[int, Sequence[int]]) -> AxisMap:
    return [sources.get(a, ()) for a in range(result_of(eqn).ndim)]


def _always(*_: Any) -> bool:
    return True


def _reshape(ops: Any, eqn: Equation, q: QArray) -> QArray | None:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        q = q.transpose(eqn.params["dimensions"])
    return ops.reshape(q, result_of(eqn).shape)


def _reshape_groups(eqn: Equation) -> list[tuple[list[int], list[int]]]:
    old, new = operand_of(eqn).shape, result_of(eqn).shape
    order = (eqn.primitive.name == "reshape" and eqn.params["dimensions"]) or range(len(old))
    groups = structure.axis_groups(tuple(old[a] for a in order), new)
    return [([order[a] for a in source], target) for source, target in groups]


def _reshape_axes(eqn: Equation) -> AxisMap:
    return _placed(eqn, {a: source for source, target in _reshape_groups(eqn) for a in target})


def _reshape_keeps_runs(eqn: Equation, axis: int, size: int) -> bool:
    new = result_of(eqn).shape
    return any(old[-1] == axis and new[to[-1]] % size == 0 for old, to in _reshape_groups(eqn))


def _broadcast(_: Any, eqn: Equation, q: QArray) -> QArray | None:
    axes = eqn.params["broadcast_dimensions"]
    return structure.broadcast(q, eqn.params["shape"], axes) if list(axes) == sorted(axes) else None


def _broadcast_axes(eqn: Equation) -> AxisMap:
    return _placed(eqn, {to: [a] for a, to in enumerate(eqn.params["broadcast_dimensions"])})


def _bounds(eqn: Equation) -> tuple[Any, Any, Any]:
    starts = eqn.params["start_indices"]
    return starts, eqn.params["limit_indices"], eqn.params["strides"] or [1] * len(starts)


def _slice(ops: Any, eqn: Equation, q: QArray) -> QArray:
    for axis, (start, limit, stride) in enumerate(zip(*_bounds(eqn), strict=True)):
        q = ops.strided(structure.cut(q, axis, start, limit - start), axis, stride)
    return q


def _slice_keeps_runs(eqn: Equation, axis: int, size: int) -> bool:
    start, limit, stride = (each[axis] for each in _bounds(eqn))
    return start % size == limit % size == 0 and stride == 1


def _slice_pick(eqn: Equation, lead: int) -> Pick:
    return lambda index: lax.slice(index, *(each[:lead] for each in _bounds(eqn)))


def _dynamic_slice(_: Any, eqn: Equation, q: QArray, *starts: Any) -> QArray:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        last = q.shape[axis] - size
        if isinstance(start, jax.core.Tracer) or not isinstance(last, int):
            start = jnp.asarray(start)
            start = start if start.dtype.itemsize >= 4 else start.astype("int32")  # to hold `last`
            q = structure.cut(q, axis, jnp.clip(start, 0, last).astype(jnp.int32), size)
        else:
            q = structure.cut(q, axis, min(max(int(start), 0), last), size)
    return q


def _dynamic_slice_keeps_runs(eqn: Equation, axis: int, size: int, *starts: Any) -> bool:
    length, taken = operand_of(eqn).shape[axis], eqn.params["slice_sizes"][axis]
    is_known = not isinstance(starts[axis], jax.core.Tracer)
    return taken == length or (is_known and taken % size == int(starts[axis]) % size == 0)


def _dynamic_slice_pick(eqn: Equation, lead: int, *starts: Any) -> Pick:
    sizes = eqn.params["slice_sizes"][:lead]
    return lambda index: lax.dynamic_slice_p.bind(
        *match_varying_axes([index, *starts[:lead]]), slice_sizes=sizes
    )


def _split(_: Any, eqn: Equation, q: QArray) -> list[QArray]:
    sizes = list(map(int, eqn.params["sizes"]))
    return [
        structure.cut(q, eqn.params["axis"], sum(sizes[:i]), size) for i, size in enumerate(sizes)
    ]


def _split_keeps_runs(eqn: Equation, axis: int, size: int) -> bool:
    return eqn.params["axis"] != axis or all(n % size == 0 for n in eqn.params["sizes"])


def _unstack(_: Any, eqn: Equation, q: QArray) -> list[QArray | None] | None:
    axis, shape = eqn.params["axis"], result_of(eqn).shape
    pieces = [structure.reshape(structure.cut(q, axis, i, 1), shape) for i in range(q.shape[axis])]
    return None if any(piece is None for piece in pieces) else pieces


def _stack(ops: Any, eqn: Equation, *pieces: QArray) -> QArray | None:
    axis, shape = eqn.params["axis"], pieces[0].shape
    kept = [a + (a >= axis) for a in range(len(shape))]
    layers = [structure.broadcast(q, (*shape[:axis], 1, *shape[axis:]), kept) for q in pieces]
    return ops.concatenate(layers, axis)


def _stack_axes(eqn: Equation) -> AxisMap:
    axes, axis = _same_axes(eqn), eqn.params["axis"]
    return [*axes[:axis], (), *axes[axis:]]


def _tile(ops: Any, eqn: Equation, q: QArray | None) -> QArray | None:
    for axis, copies in enumerate(eqn.params["reps"]):
        if q is not None and copies != 1:
            q = ops.concatenate([q] * copies, axis) if copies else None
    return q


def _gather_options(eqn: Equation) -> tuple[Any, Any, Any]:
    return eqn.params["dimension_numbers"], eqn.params["slice_sizes"], eqn.params["mode"]


def _gather_axes(eqn: Equation) -> AxisMap:
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = ([a] for a in range(operand_of(eqn).ndim) if a not in dropped)
    sliced = dict(zip(numbers.offset_dims, kept, strict=True))
    indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    return [sliced.get(a, indexed) for a in range(result_of(eqn).ndim)]


def _gather_pick(eqn: Equation, lead: int, indices: jax.Array) -> Pick | None:
    numbers, sizes, mode = _gather_options(eqn)
    indices, numbers = structure.needed_indices(
        operand_of(eqn).shape, indices, numbers, sizes, mode
    )
    if max((*numbers.start_index_map, *numbers.operand_batching_dims), default=0) >= lead:
        return None
    return lambda index: lax.gather(
        jnp.expand_dims(index, range(lead, len(sizes))),
        indices,
        numbers,
        (*sizes[:lead], *[1] * (len(sizes) - lead)),
        mode=mode,
        fill_value=-1,
    )


def _on_each_leaf(_: Any, eqn: Equation, q: QArray) -> QArray:
    return jax.tree.map(lambda leaf: bind(eqn, [leaf]), q)


def _reshard(_: Any, eqn: Equation, q: QArray) -> QArray:
    return jax.reshard(q, leaf_shardings(q, eqn.params["dst_sharding"]))


def _constrain(_: Any, eqn: Equation, q: QArray) -> QArray:
    return lax.with_sharding_constraint(q, leaf_shardings(q, eqn.params["sharding"]))


REARRANGEMENTS = {
    "transpose": Rearrangement(
        lambda _, eqn, q: q.transpose(eqn.params["permutation"]),
        lambda eqn: [[a] for a in eqn.params["permutation"]],
    ),
    "reshape": Rearrangement(_reshape, _reshape_axes, _reshape_keeps_runs),
    "squeeze": Rearrangement(_reshape, _reshape_axes, _reshape_keeps_runs),
    "broadcast_in_dim": Rearrangement(_broadcast, _broadcast_axes),
    "slice": Rearrangement(_slice, _same_axes, _slice_keeps_runs, _slice_pick),
    "dynamic_slice": Rearrangement(
        _dynamic_slice, _same_axes, _dynamic_slice_keeps_runs, _dynamic_slice_pick
    ),
    "split": Rearrangement(_split, _same_axes, _split_keeps_runs),
    "unstack": Rearrangement(
        _unstack,
        lambda eqn: [axes for axes in _same_axes(eqn) if axes != [eqn.params["axis"]]],
        keeps_runs=lambda eqn, axis, _: eqn.params["axis"] != axis,
        pick=lambda eqn, _: (lambda index: index) if eqn.params["axis"] == 0 else None,
    ),
    "rev": Rearrangement(
        lambda ops, eqn, q: ops.reverse(q, eqn.params["dimensions"]),
        _same_axes,
        keeps_runs=lambda eqn, axis, _: axis not in eqn.params["dimensions"],
    ),
    "tile": Rearrangement(_tile, _same_axes, _always),
    "gather": Rearrangement(
        lambda ops, eqn, q, indices: ops.gather(q, indices, *_gather_options(eqn)),
        _gather_axes,
        keeps_runs=lambda eqn, a, *_: eqn.params["slice_sizes"][a] == operand_of(eqn).shape[a],
        pick=_gather_pick,
    ),
    "concatenate": Rearrangement(
        lambda ops, eqn, *pieces: ops.concatenate(pieces, eqn.params["dimension"]),
        _same_axes,
        _always,
        join_axis=lambda eqn: eqn.params["dimension"],
    ),
    "stack": Rearrangement(_stack, _stack_axes, _always, join_axis=lambda eqn: eqn.params["axis"]),
    "convert_element_type": Rearrangement(lambda _, eqn, q: cast(q, result_of(eqn).dtype)),
    **dict.fromkeys(["copy", "name", "pvary"], Rearrangement(_on_each_leaf)),
    "stop_gradient": Rearrangement(lambda _, eqn, q: lax.stop_gradient(q)),
    "sharding_constraint": Rearrangement(_constrain),
    "reshard": Rearrangement(_reshard),
}


def rearrangement_of(eqn: Equation) -> Rearrangement | None:
    """Its row, unless these parameters make it change entries after all."""
    fill = eqn.params.get("fill_value")
    if fill is not None and not math.isnan(fill):
        return None
    if (row := REARRANGEMENTS.get(eqn.primitive.name)) and eqn.outvars:
        return row if result_of(eqn).dtype.name in WIDE_FLOATS else None
    return None


def with_traced_shardings(rule: Callable[..., Any], eqn: Equation, operands: Sequence[Any]) -> Any:
    """`rule(*operands)`. On an Explicit mesh, results get the shardings that were traced."""

    def shardings(result: Any) -> Any:
        results = results_list(eqn, result)
        each = [
            leaf_shardings(y, aval.sharding) if isinstance(y, QArray) else aval.sharding
            for y, aval in zip(results, results_of(eqn), strict=True)
        ]
        return each if eqn.primitive.multiple_results else each[0]

    if eqn.primitive.name == "reshard":  # it is also the way into `auto_axes`, and out
        return rule(*operands)
    return with_auto_axes(rule, tuple(operands), shardings)
