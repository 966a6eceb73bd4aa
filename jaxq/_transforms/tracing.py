"""Finds the axes that a model contracts, by following each parameter through its jaxpr."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.tree_util import PyTreeDef

from jaxq._qarray.qarray import is_qarray
from jaxq._qarray.structure import axis_groups
from jaxq._transforms import jaxprs
from jaxq._transforms.conventions import Role, Use
from jaxq._transforms.jaxprs import AnyJaxpr, Equation
from jaxq._transforms.paths import Leaf


@dataclasses.dataclass(frozen=True)
class _View:
    """A rearranged parameter: for each axis, the parameter's own axes that it is made of."""

    leaf: int
    axes: tuple[tuple[int, ...], ...]

    def select(self, axes: Sequence[int]) -> "_View":
        return _View(self.leaf, tuple(self.axes[a] for a in axes))

    def without(self, axes: Sequence[int]) -> "_View":
        return self.select([a for a in range(len(self.axes)) if a not in axes])

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(sorted({a for group in self.axes for a in group}))


_Views = list[_View | None]
_Uses = dict[int, list[Use]]

_SAME_AXES = {
    *("convert_element_type", "copy", "name", "stop_gradient", "sharding_constraint", "reshard"),
    *("slice", "dynamic_slice", "split", "rev"),
}


def uses_by_trace(
    trace: Callable[[Any], Any], leaves: Sequence[Leaf], structure: PyTreeDef
) -> dict[int, Use]:
    """The use of each leaf that reaches a matmul, a convolution or a lookup, by its index."""
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}

    def flat(*values: jax.Array) -> list[jax.Array]:
        standins = dict(zip(arrays, values, strict=True))
        tree = structure.unflatten(standins.get(i, leaf.value) for i, leaf in enumerate(leaves))
        return [y for y in jax.tree.leaves(trace(tree)) if isinstance(y, jax.Array)]

    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) if is_qarray(x) else x for x in arrays.values()
    ]
    views: _Views = [_View(i, tuple((a,) for a in range(x.ndim))) for i, x in arrays.items()]
    seen: _Uses = {}
    _follow(jax.make_jaxpr(flat)(*shapes), views, seen)
    return {leaf: _combine(uses) for leaf, uses in seen.items()}


def _combine(uses: list[Use]) -> Use:
    """A product decides the axes; a tied embedding stays an embedding."""
    products = [use.axes for use in uses if use.role is Role.WEIGHT]
    role = Role.WEIGHT if len(products) == len(uses) else Role.EMBEDDING
    return Use(role, products[0] if products else uses[0].axes, guessed=len(set(products)) > 1)


def _follow(closed: AnyJaxpr, inputs: _Views, seen: _Uses) -> _Views:
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    views = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _View | None:
        return None if isinstance(atom, core.Literal) else views.get(atom)

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if any(operands):
            _record(eqn, operands, seen)
            outputs = _follow_calls(eqn, operands, seen) or _rearrange(eqn, operands[0])
            views.update(zip(eqn.outvars, outputs, strict=False))
    return [read(atom) for atom in jaxpr.outvars]


def _record(eqn: Equation, operands: _Views, seen: _Uses) -> None:
    def note(view: _View | None, role: Role, axes: Sequence[int]) -> None:
        if view and (sources := view.select(axes).sources):
            seen.setdefault(view.leaf, []).append(Use(role, sources))

    numbers: Any = eqn.params.get("dimension_numbers")
    if eqn.primitive.name == "dot_general":
        for view, axes in zip(operands, numbers[0], strict=True):
            note(view, Role.WEIGHT, axes)
    elif eqn.primitive.name == "conv_general_dilated":
        note(operands[1], Role.WEIGHT, numbers.rhs_spec[1:])
    elif eqn.primitive.name == "gather" and (table := operands[0]) and len(table.axes) == 2:
        note(table, Role.EMBEDDING, [a for a in (0, 1) if a not in numbers.start_index_map])


def _follow_calls(eqn: Equation, operands: _Views, seen: _Uses) -> _Views:
    name, params = eqn.primitive.name, eqn.params
    if name in (*jaxprs.CALLS, *jaxprs.REMATS, *jaxprs.CUSTOM_DERIVATIVES):
        return _follow(jaxprs.body_of(eqn), operands, seen)
    if name == "scan":
        first_x = sum(jaxprs.scan_counts(eqn))
        slices = [view and view.without([0]) for view in operands[first_x:]]
        _follow(jaxprs.body_of(eqn), operands[:first_x] + slices, seen)
    elif name == "while":
        _follow(params["body_jaxpr"], operands[params["cond_nconsts"] :], seen)
    elif name == "cond":
        for branch in params["branches"]:
            _follow(branch, operands[1:], seen)
    return []


def _rearrange(eqn: Equation, view: _View | None) -> _Views:
    name, params = eqn.primitive.name, eqn.params
    if view is None:
        return []
    if name in _SAME_AXES:
        return [view] * len(eqn.outvars)
    if name == "transpose":
        return [view.select(params["permutation"])]
    if name == "unstack":
        return [view.without([params["axis"]])] * len(eqn.outvars)
    if name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], view.axes, strict=True))
    elif name == "gather" and len(view.axes) > 2:  # choosing among experts
        numbers = params["dimension_numbers"]
        kept = view.without((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        placed = dict(zip(numbers.offset_dims, kept.axes, strict=True))
    elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        operand: Any = eqn.invars[0].aval
        old, new = operand.shape, jaxprs.result_of(eqn).shape
        groups = axis_groups(old, new) if 0 not in old else ()
        placed = {a: view.select(source).sources for source, target in groups for a in target}
    else:
        return []
    return [_View(view.leaf, tuple(placed.get(a, ()) for a in range(jaxprs.result_of(eqn).ndim)))]
