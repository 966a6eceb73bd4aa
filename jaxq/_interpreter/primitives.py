"""What each array primitive does with a weight, one row each. Any other gets floats."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._interpreter.jaxprs import Equation, bind, operand_of, result_of, results_of
from jaxq._interpreter.sites import FloatOp, Site
from jaxq._interpreter.weight import AxisMap
from jaxq._kernels.operations import Conv, Dimensions, Dot
from jaxq._numerics.meshes import with_auto_axes
from jaxq._qarray import lossless, structure
from jaxq._qarray.leaves import WIDE_FLOATS
from jaxq._qarray.qarray import QArray, cast
from jaxq._qarray.sharding import leaf_shardings


class Rearrangement(NamedTuple):
    """A primitive that moves the entries of its first operand, and changes none.

    Attributes:
        packed: `packed(eqn, q, *others)` does it to a QArray, or returns None to ask for floats.
        axes: Where the result's axes come from. None says that no entry moves at all.
        join_axis: For a primitive that joins all its operands, the axis that it joins along.
        lossless: Takes the place of `packed` in `rearrange`, where floats will not do.
    """

    packed: Callable[..., Any]
    axes: Callable[[Equation], AxisMap] | None = None
    join_axis: Callable[[Equation], int] | None = None
    lossless: Callable[..., Any] | None = None


def _same_axes(eqn: Equation) -> AxisMap:
    return [[a] for a in range(operand_of(eqn).ndim)]


def _placed(eqn: Equation, sources: dict[int, Sequence[int]]) -> AxisMap:
    return [sources.get(a, ()) for a in range(result_of(eqn).ndim)]


def _reshape(eqn: Equation, q: QArray, using: Any = structure) -> QArray | None:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        q = q.transpose(eqn.params["dimensions"])
    return using.reshape(q, result_of(eqn).shape)


def _reshape_axes(eqn: Equation) -> AxisMap:
    old, new = operand_of(eqn).shape, result_of(eqn).shape
    order = (eqn.primitive.name == "reshape" and eqn.params["dimensions"]) or range(len(old))
    groups = structure.axis_groups(tuple(old[a] for a in order), new)
    return _placed(
        eqn, {a: [order[s] for s in source] for source, target in groups for a in target}
    )


def _broadcast(eqn: Equation, q: QArray) -> QArray | None:
    axes = eqn.params["broadcast_dimensions"]
    return structure.broadcast(q, eqn.params["shape"], axes) if list(axes) == sorted(axes) else None


def _broadcast_axes(eqn: Equation) -> AxisMap:
    return _placed(eqn, {to: [a] for a, to in enumerate(eqn.params["broadcast_dimensions"])})


def _slice(eqn: Equation, q: QArray, using: Any = structure) -> QArray:
    params = eqn.params
    bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * q.ndim
    for axis, (start, limit, stride) in enumerate(zip(*bounds, strict=True)):
        q = using.strided(structure.cut(q, axis, start, limit - start), axis, stride)
    return q


def _dynamic_slice(eqn: Equation, q: QArray, *starts: Any) -> QArray:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        last = q.shape[axis] - size
        if isinstance(start, jax.core.Tracer) or not isinstance(last, int):
            start = jnp.asarray(start)
            start = start if start.dtype.itemsize >= 4 else start.astype("int32")  # to hold `last`
            q = structure.cut(q, axis, jnp.clip(start, 0, last).astype(jnp.int32), size)
        else:
            q = structure.cut(q, axis, min(max(int(start), 0), last), size)
    return q


def _split(eqn: Equation, q: QArray) -> list[QArray]:
    sizes = list(map(int, eqn.params["sizes"]))
    return [
        structure.cut(q, eqn.params["axis"], sum(sizes[:i]), size) for i, size in enumerate(sizes)
    ]


def _unstack(eqn: Equation, q: QArray) -> list[QArray | None] | None:
    axis, shape = eqn.params["axis"], result_of(eqn).shape
    pieces = [structure.reshape(structure.cut(q, axis, i, 1), shape) for i in range(q.shape[axis])]
    return None if any(piece is None for piece in pieces) else pieces


def _unstack_axes(eqn: Equation) -> AxisMap:
    return [axes for axes in _same_axes(eqn) if axes != [eqn.params["axis"]]]


def _reverse(eqn: Equation, q: QArray, using: Any = structure) -> QArray:
    return using.reverse(q, eqn.params["dimensions"])


def _concatenate(eqn: Equation, *pieces: QArray, using: Any = structure) -> QArray | None:
    return using.concatenate(pieces, eqn.params["dimension"])


def _stack(eqn: Equation, *pieces: QArray, using: Any = structure) -> QArray | None:
    axis, shape = eqn.params["axis"], pieces[0].shape
    kept = [a + (a >= axis) for a in range(len(shape))]
    layers = [structure.broadcast(q, (*shape[:axis], 1, *shape[axis:]), kept) for q in pieces]
    return using.concatenate(layers, axis)


def _stack_axes(eqn: Equation) -> AxisMap:
    axes, axis = _same_axes(eqn), eqn.params["axis"]
    return [*axes[:axis], (), *axes[axis:]]


def _tile(eqn: Equation, q: QArray | None, using: Any = structure) -> QArray | None:
    for axis, copies in enumerate(eqn.params["reps"]):
        if q is not None and copies != 1:
            q = using.concatenate([q] * copies, axis) if copies else None
    return q


def _gather(eqn: Equation, q: QArray, indices: jax.Array, using: Any = structure) -> QArray | None:
    params = eqn.params
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    return using.gather(q, indices, numbers, sizes, params["mode"])


def _gather_axes(eqn: Equation) -> AxisMap:
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = ([a] for a in range(operand_of(eqn).ndim) if a not in dropped)
    sliced = dict(zip(numbers.offset_dims, kept, strict=True))
    indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    return [sliced.get(a, indexed) for a in range(result_of(eqn).ndim)]


def _on_each_leaf(eqn: Equation, q: QArray) -> QArray:
    return jax.tree.map(lambda leaf: bind(eqn, [leaf]), q)


def _reshard(eqn: Equation, q: QArray) -> QArray:
    return jax.reshard(q, leaf_shardings(q, eqn.params["dst_sharding"]))


def _constrain(eqn: Equation, q: QArray) -> QArray:
    return lax.with_sharding_constraint(q, leaf_shardings(q, eqn.params["sharding"]))


def _two_ways(rule: Callable[..., Any], *fields: Any) -> Rearrangement:
    """For a rule that calls a function which both `structure` and `lossless` have."""
    return Rearrangement(rule, *fields)._replace(lossless=functools.partial(rule, using=lossless))


REARRANGEMENTS = {
    "transpose": Rearrangement(
        lambda eqn, q: q.transpose(eqn.params["permutation"]),
        lambda eqn: [[a] for a in eqn.params["permutation"]],
    ),
    "reshape": _two_ways(_reshape, _reshape_axes),
    "squeeze": _two_ways(_reshape, _reshape_axes),
    "broadcast_in_dim": Rearrangement(_broadcast, _broadcast_axes),
    "slice": _two_ways(_slice, _same_axes),
    "dynamic_slice": Rearrangement(_dynamic_slice, _same_axes),
    "split": Rearrangement(_split, _same_axes),
    "unstack": Rearrangement(_unstack, _unstack_axes),
    "rev": _two_ways(_reverse, _same_axes),
    "tile": _two_ways(_tile, _same_axes),
    "gather": _two_ways(_gather, _gather_axes),
    "concatenate": _two_ways(_concatenate, _same_axes, lambda eqn: eqn.params["dimension"]),
    "stack": _two_ways(_stack, _stack_axes, lambda eqn: eqn.params["axis"]),
    "convert_element_type": Rearrangement(
        lambda eqn, q: q,  # `Weight.casts` records it
        lossless=lambda eqn, q: cast(q, result_of(eqn).dtype),
    ),
    "copy": Rearrangement(_on_each_leaf),
    "name": Rearrangement(_on_each_leaf),
    "pvary": Rearrangement(_on_each_leaf),
    "stop_gradient": Rearrangement(lambda eqn, q: lax.stop_gradient(q)),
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


def _dot_site(eqn: Equation, side: int, *_: Any) -> Site | None:
    contracted, batch = eqn.params["dimension_numbers"]
    dims = Dimensions(*map(tuple, (*contracted, *batch)))
    dims = dims if side else dims.swapped
    op = Dot(dims, eqn.params["precision"], result_of(eqn).dtype)
    return Site(eqn, op, dims.w_contracted, dims.w_batch)


def _conv_site(eqn: Equation, side: int, *_: Any) -> Site | None:
    params: dict[str, Any] = eqn.params | {"out_sharding": None}
    groups_examples = params["batch_group_count"] > 1  # as only some weight gradients do
    op = FloatOp(eqn) if groups_examples else Conv(tuple(params.items()), result_of(eqn).dtype)
    return Site(eqn, op, params["dimension_numbers"].rhs_spec[1:], ()) if side else None


def _ragged_site(eqn: Equation, side: int, *others: Any) -> Site | None:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    batch = (*batch, *numbers.rhs_group_dimensions)
    return Site(eqn, FloatOp(eqn, others), tuple(contracted), batch) if side else None


# row(eqn, side, *operands after the second) is the site if the weight may be operand `side`.
PRODUCTS: dict[str, Callable[..., Site | None]] = {
    "dot_general": _dot_site,
    "conv_general_dilated": _conv_site,
    "ragged_dot_general": _ragged_site,
}


def with_traced_shardings(rule: Callable[..., Any], eqn: Equation, operands: Sequence[Any]) -> Any:
    """`rule(*operands)`. On an Explicit mesh, results get the shardings that were traced."""

    def shardings(result: Any) -> Any:
        results = result if eqn.primitive.multiple_results else [result]
        each = [
            leaf_shardings(y, aval.sharding) if isinstance(y, QArray) else aval.sharding
            for y, aval in zip(results, results_of(eqn), strict=True)
        ]
        return each if eqn.primitive.multiple_results else each[0]

    if eqn.primitive.name == "reshard":  # it is also the way into `auto_axes`, and out
        return rule(*operands)
    return with_auto_axes(rule, tuple(operands), shardings)
