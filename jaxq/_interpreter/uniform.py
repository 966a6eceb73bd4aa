"""The axes along which a traced value is known to be constant, as a broadcast mask is."""

from collections.abc import Sequence
from typing import Any

from jaxq._interpreter.jaxprs import Equation, operand_of, result_of

Uniform = frozenset[int]

_ELEMENTWISE = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("add", "sub", "mul", "rem", "min", "max", "convert_element_type", "copy", "pvary"),
}


def uniform_operands(jaxpr: Any, given: Sequence[Uniform], eqn: Equation) -> tuple[Uniform, ...]:
    """For each operand of `eqn`. `given` is for the jaxpr's inputs, or empty."""
    known = dict(zip(map(id, jaxpr.invars), given, strict=False))
    makers = {id(var): each for each in jaxpr.eqns for var in each.outvars}

    def of(atom: Any) -> Uniform:
        if id(atom) not in known:
            known[id(atom)] = made_by(makers[id(atom)]) if id(atom) in makers else Uniform()
        return known[id(atom)] | {a for a, n in enumerate(atom.aval.shape) if n == 1}

    def made_by(maker: Equation) -> Uniform:
        name, every = maker.primitive.name, Uniform(range(result_of(maker).ndim))
        if name == "iota":
            return every - {maker.params["dimension"]}
        if name == "broadcast_in_dim":
            places, before = maker.params["broadcast_dimensions"], of(maker.invars[0])
            return every - {to for a, to in enumerate(places) if a not in before}
        if name in _ELEMENTWISE:
            arrays = (x for i, x in enumerate(maker.invars) if operand_of(maker, i).ndim)
            return every.intersection(*map(of, arrays))
        return Uniform()

    return tuple(map(of, eqn.invars))
