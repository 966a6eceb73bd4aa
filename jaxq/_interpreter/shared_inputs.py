"""Finds the products that share their activations, as query, key and value do."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from jaxq import _jax_internals as internals
from jaxq._interpreter.primitives import rearrangement_of
from jaxq._interpreter.sites import PRODUCTS
from jaxq._interpreter.walk import depth_first
from jaxq._interpreter.weight import holds_cache, is_weight
from jaxq._kernels.operations import ALONE, Dimensions, Siblings
from jaxq._numerics.meshes import is_distributed
from jaxq._ops.matmul import are_stored_alike

# An LSTM has four gates. The size limits what is wasted if the caller drops a result.
_MOST_PRODUCTS, _MOST_UNEQUAL = 4, 4


class SharedInputs:
    """For one replay of a jaxpr.

    Attributes:
        order: The given one, except that a group's weights are all ready for its first product.
    """

    def __init__(self, jaxpr: Any, args: Sequence[Any], order: Sequence[int]) -> None:
        self._eqns = jaxpr.eqns
        self._makers = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self._groups: dict[int, dict[int, Any]] = {}
        self._values: dict[int, Any] = {}
        given = zip(jaxpr.invars, args[len(args) - len(jaxpr.invars) :], strict=True)
        weights = {id(var): x for var, x in given if _may_share(x)}
        groups = list(self._groups_of(set(weights), jaxpr)) if len(weights) > 1 else []
        early: dict[int, list[int]] = {}
        for group in groups if groups and internals.is_staging() else ():
            if (needed := self._needed_for(group)) is not None:
                early[min(group)] = needed
                self._groups |= dict.fromkeys(group, group)
                self._values |= {id(var): weights.get(id(var)) for var in group.values()}
        self.order = list(dict.fromkeys(j for i in order for j in (*early.get(i, ()), i)))

    def noting(self, variables: Sequence[Any], values: list[Any]) -> list[Any]:
        for var, value in zip(variables, values, strict=True):
            if id(var) in self._values:
                self._values[id(var)] = value
        return values

    def siblings(self, index: int) -> Siblings:
        group = self._groups.get(index, {})
        weights = tuple(self._values[id(var)] for var in group.values())
        if not weights or not all(map(_may_share, weights)):
            return ALONE
        if not all(are_stored_alike(weights[0].value, w.value) for w in weights[1:]):
            return ALONE
        own = list(group).index(index)
        return Siblings(weights[:own], weights[own + 1 :])

    def _groups_of(self, weights: set[int], jaxpr: Any) -> Iterator[dict[int, Any]]:
        """Each has the weight of every product, by the index of its equation."""
        alike, live = collections.defaultdict(list), set(depth_first(jaxpr))
        for i, eqn in enumerate(self._eqns):
            sides = [side for side, atom in enumerate(eqn.invars) if id(atom) in weights]
            if sides == [0] and rearrangement_of(eqn):
                weights.update(map(id, eqn.outvars))
            if eqn.primitive.name != "dot_general" or len(sides) != 1 or i not in live:
                continue
            dims, w = Dimensions.of(eqn.params["dimension_numbers"]), eqn.invars[sides[0]]
            if not dims.w_batch and isinstance(w.aval.size, int):
                source = self._source(eqn.invars[1 - sides[0]])
                alike[source, sides[0], dims, w.aval.ndim, eqn.params["precision"]].append((i, w))
        for products in alike.values():
            groups: list[dict[int, Any]] = [{}]
            uses = collections.Counter(self._source(w) for _, w in products)
            # XLA merges equal products itself.
            for i, w in (each for each in products if uses[self._source(each[1])] == 1):
                sizes = [each.aval.size for each in (w, *groups[-1].values())]
                if len(sizes) > _MOST_PRODUCTS or max(sizes) > _MOST_UNEQUAL * min(sizes):
                    groups.append({})
                groups[-1][i] = w
            yield from (group for group in groups if len(group) > 1)

    def _source(self, atom: Any) -> Any:
        """The same for values that XLA will find to be the same, as when each layer casts one."""
        eqn = self._eqns[self._makers[id(atom)]] if id(atom) in self._makers else None
        if eqn is None or len(eqn.invars) + len(eqn.outvars) != 2 or not rearrangement_of(eqn):
            return id(atom)
        return self._source(eqn.invars[0]), eqn.primitive, str(eqn.params)

    def _needed_for(self, group: dict[int, Any]) -> list[int] | None:
        """What must run before the first product, or None if that would move any real work."""
        needed, pending = set(), list(group.values())
        while pending:
            i = self._makers.get(id(pending.pop()), -1)
            if i < min(group) or i in needed:
                continue
            eqn = self._eqns[i]
            if eqn.effects or eqn.primitive.name in PRODUCTS or internals.bodies_of(eqn):
                return None
            needed.add(i)
            pending += eqn.invars
        return sorted(needed)


def _may_share(x: Any) -> bool:
    if not is_weight(x) or not x.is_packed or x.master is not None or holds_cache(x):
        return False
    return not x.is_lookup and not is_distributed(x.value)
