"""What the data flow between products shows: shared inputs, lookups, routers and depth."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxq import _jax_internals as internals
from jaxq._interpreter.sites import PRODUCTS
from jaxq._interpreter.walk import Position, walk
from jaxq._jax_internals import AnyJaxpr, Equation

_CHOOSES = {"top_k", "approx_top_k", "argmax", "argmin", "sort"}
_COMPARES = {"eq", "ne", "ge", "gt", "le", "lt"}
_KEEPS_VALUES = {
    "convert_element_type",
    "reshape",
    "broadcast_in_dim",
    "copy",
    "name",
    "sharding_constraint",
}


class _Tags(NamedTuple):
    """What is known of a value.

    Attributes:
        source: The equation that made it, but for casts and reshapes, and that one's primitive.
        scores: The parameters whose products it follows from, entry by entry.
        choices: Those whose products chose it, as by `top_k`.
    """

    source: tuple[Any, str]
    scores: frozenset[int] = frozenset()
    choices: frozenset[int] = frozenset()


class Flow:
    """Takes the parameters of the product at each position, and its activations' operand.

    Attributes:
        inputs: By parameter, the sources of its activations.
        routers: The parameters whose results choose among the results or inputs of other products.
    """

    def __init__(self, jaxpr: AnyJaxpr, products: Mapping[Position, tuple[int, set[int]]]) -> None:
        self.inputs: dict[int, set[tuple[Any, str]]] = collections.defaultdict(set)
        self.routers: set[int] = set()
        self._products = products
        inputs = internals.open_jaxpr(jaxpr)[0].invars
        self._walk(jaxpr, (), [_Tags((id(var), "input")) for var in inputs])

    def _walk(self, jaxpr: AnyJaxpr, position: Position, args: Sequence[_Tags]) -> list[_Tags]:
        return walk(
            jaxpr,
            list(args),
            lambda index, eqn, operands: self._equation(eqn, (*position, index), operands),
            lambda atom, _: _Tags(((position, id(atom)), "input")),
        )

    def _equation(self, eqn: Equation, position: Position, operands: list[_Tags]) -> list[_Tags]:
        name = eqn.primitive.name
        if name == "cond":
            operands = [x._replace(choices=x.choices | operands[0].choices) for x in operands]
        if bodies := internals.bodies_of(eqn):
            each = [self._walk(body, position + place, operands) for place, body in bodies]
            return each[-1]
        scores = frozenset[int]().union(*(x.scores for x in operands))
        choices = frozenset[int]().union(*(x.choices for x in operands))
        side, leaves = self._products.get(position, (0, set()))
        for leaf in leaves:
            self.inputs[leaf].add(operands[side].source)
        self.routers |= choices if name in PRODUCTS or scores - choices else set()
        if name in PRODUCTS or name.startswith("reduce_"):
            scores = frozenset(leaves)
        elif name in _CHOOSES or (
            name in _COMPARES and any(x.source[1] == "reduce_max" for x in operands)
        ):
            scores, choices = frozenset(), choices | scores
        if name in _KEEPS_VALUES:
            return operands
        return [_Tags(((position, i), name), scores, choices) for i in range(len(eqn.outvars))]


def product_depths(jaxpr: AnyJaxpr, given: Sequence[int] | None = None) -> list[int]:
    """For each result, the most products in a row that lead to it."""

    def step(_: int, eqn: Equation, operands: list[int]) -> list[int]:
        if bodies := [product_depths(body, operands) for _, body in internals.bodies_of(eqn)]:
            return [max(depths) for depths in zip(*bodies, strict=True)]
        return [max(operands, default=0) + (eqn.primitive.name in PRODUCTS)] * len(eqn.outvars)

    return walk(jaxpr, [0] * len(jaxpr.in_avals) if given is None else [*given], step, lambda *_: 0)
