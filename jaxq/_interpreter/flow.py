"""What the data flow between products shows: shared inputs, one-hot lookups and routers."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxq._interpreter import jaxprs
from jaxq._interpreter.jaxprs import AnyJaxpr, Equation
from jaxq._interpreter.primitives import PRODUCTS

Position = tuple[int, ...]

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
        self._walk(jaxpr, (), [])

    def _walk(self, closed: AnyJaxpr, position: Position, args: Sequence[_Tags]) -> list[_Tags]:
        jaxpr = jaxprs.open_jaxpr(closed)[0]
        # Any operands that a call keeps for itself come first.
        known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(args), strict=False))

        def read(atom: Any) -> _Tags:
            return known.get(id(atom)) or _Tags(((position, id(atom)), "input"))

        for index, eqn in enumerate(jaxpr.eqns):
            results = self._equation(eqn, (*position, index), list(map(read, eqn.invars)))
            known.update(zip(map(id, eqn.outvars), results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Equation, position: Position, operands: list[_Tags]) -> list[_Tags]:
        name = eqn.primitive.name
        if name == "cond":
            operands = [x._replace(choices=x.choices | operands[0].choices) for x in operands]
        if bodies := jaxprs.bodies_of(eqn):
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
