"""Finds the axes that a model contracts, by following each parameter through its jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.tree_util import PyTreeDef

from jaxq._qarray.qarray import is_qarray, to_array
from jaxq._transforms import jaxprs
from jaxq._transforms.conventions import Role, Use
from jaxq._transforms.jaxprs import AnyJaxpr, Equation
from jaxq._transforms.paths import Leaf
from jaxq._transforms.views import View, Views, rearrange


class Sighting(NamedTuple):
    """A leaf at one operation. Its axes that are neither `axes` nor `channels` make a stack."""

    role: Role
    axes: tuple[int, ...]
    channels: tuple[int, ...]


_Uses = dict[int, list[Sighting]]


def uses_by_trace(
    trace: Callable[[Any], Any], leaves: Sequence[Leaf], structure: PyTreeDef
) -> dict[int, Use]:
    """The use of each leaf that reaches a matmul, a convolution or a lookup, by its index."""
    return {i: _combine(seen) for i, seen in sightings(trace, leaves, structure).items()}


def sightings(trace: Callable[[Any], Any], leaves: Sequence[Leaf], structure: PyTreeDef) -> _Uses:
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    views: Views = [View.whole(i, x.ndim) for i, x in arrays.items()]
    seen: _Uses = {}
    _follow(traced_on_arrays(trace, leaves, structure, arrays), views, seen)
    return seen


def traced_on_arrays(
    trace: Callable[[Any], Any],
    leaves: Sequence[Leaf],
    structure: PyTreeDef,
    arrays: dict[int, Any],
) -> AnyJaxpr:
    """`trace` as a function of the leaves with these indices, taking QArrays as floats."""

    def flat(*values: jax.Array) -> list[jax.Array]:
        standins = dict(zip(arrays, values, strict=True))
        tree = structure.unflatten(standins.get(i, leaf.value) for i, leaf in enumerate(leaves))
        return [y for y in jax.tree.leaves(trace(tree)) if isinstance(y, jax.Array)]

    shapes = (jax.eval_shape(to_array, x) if is_qarray(x) else x for x in arrays.values())
    return jax.make_jaxpr(flat)(*shapes)


def _combine(uses: list[Sighting]) -> Use:
    """A product decides the axes; a tied embedding stays an embedding."""
    products = [use.axes for use in uses if use.role is Role.WEIGHT]
    role = Role.WEIGHT if len(products) == len(uses) else Role.EMBEDDING
    return Use(role, products[0] if products else uses[0].axes, guessed=len(set(products)) > 1)


def _follow(closed: AnyJaxpr, inputs: Views, seen: _Uses) -> Views:
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    views = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> View | None:
        return None if isinstance(atom, core.Literal) else views.get(atom)

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if any(operands):
            _record(eqn, operands, seen)
            outputs = _follow_calls(eqn, operands, seen) or rearrange(eqn, operands)
            views.update(zip(eqn.outvars, outputs, strict=False))
    return [read(atom) for atom in jaxpr.outvars]


def _record(eqn: Equation, operands: Views, seen: _Uses) -> None:
    def note(view: View | None, role: Role, axes: Sequence[int], batch: Sequence[int] = ()) -> None:
        if view and (sources := view.select(axes).sources):
            channels = [a for a in view.without([*axes, *batch]).sources if a not in sources]
            for leaf in view.leaves:
                seen.setdefault(leaf, []).append(Sighting(role, sources, tuple(channels)))

    numbers: Any = eqn.params.get("dimension_numbers")
    if eqn.primitive.name == "dot_general":
        for view, axes, batch in zip(operands, *numbers, strict=True):
            note(view, Role.WEIGHT, axes, batch)
    elif eqn.primitive.name == "ragged_dot_general":
        ragged = eqn.params["ragged_dot_dimension_numbers"]
        (_, axes), (_, batch) = ragged.dot_dimension_numbers
        note(operands[1], Role.WEIGHT, axes, [*batch, *ragged.rhs_group_dimensions])
    elif eqn.primitive.name == "conv_general_dilated":
        note(operands[1], Role.WEIGHT, numbers.rhs_spec[1:])
    elif eqn.primitive.name == "gather" and (table := operands[0]) and len(table.axes) == 2:
        note(table, Role.EMBEDDING, [a for a in (0, 1) if a not in numbers.start_index_map])


def _follow_calls(eqn: Equation, operands: Views, seen: _Uses) -> Views:
    name, params = eqn.primitive.name, eqn.params
    if name in (*jaxprs.CALLS, *jaxprs.REMATS, *jaxprs.CUSTOM_DERIVATIVES):
        return _follow(jaxprs.body_of(eqn), operands, seen)
    if name == "scan":
        first_x = sum(jaxprs.scan_counts(eqn))
        slices = [view and view.without([0]) for view in operands[first_x:]]
        _follow(jaxprs.body_of(eqn), [*operands[:first_x], *slices], seen)
    elif name == "while":
        _follow(params["body_jaxpr"], operands[params["cond_nconsts"] :], seen)
    elif name == "cond":
        for branch in params["branches"]:
            _follow(branch, operands[1:], seen)
    return []
