"""What is worked out from a whole jaxpr before it is replayed."""

import dataclasses
import enum
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format
from jaxq._interpreter.cache_flow import CacheFlow, Write, cache_p
from jaxq._interpreter.low_rank import Sums, find_sums
from jaxq._interpreter.walk import Position
from jaxq._interpreter.weight import holds_cache, is_weight
from jaxq._jax_internals import AnyJaxpr


class StandIns(enum.Enum):
    """Why a function is being traced with floats in the place of its QArrays."""

    REPLAYED = enum.auto()  # to run it, as by `with_qarrays`
    OBSERVED = enum.auto()  # to learn from it, as by `trace=`, `calibrate` or `fit`


# It holds a `StandIns` or None. Unlike a context variable, it is in the key of `jit`'s cache.
stand_ins: Any = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Facts:
    """By the position of an equation.

    Attributes:
        followed: Those that are interpreted even with no weight among their operands.
        low_rank: The sums of a weight and a low-rank product, and the steps to each product.
        writes: If there is any cache, those that might write into one.
        written: The indices of the results that hold a write.
        has_cache: Whether a cache is given, made or found.
        has_attention: With `cache=`, whether a softmax lies between two products.
    """

    followed: frozenset[Position] = frozenset()
    low_rank: Sums = dataclasses.field(default_factory=Sums)
    writes: Mapping[Position, Write] = dataclasses.field(default_factory=dict, hash=False)
    written: tuple[int, ...] = ()
    has_cache: bool = False
    has_attention: bool = False


def facts_of(jaxpr: AnyJaxpr, args: Sequence[Any], cache: Format | None = None) -> Facts:
    """`cache` is the format for the keys and values that the jaxpr writes as floats."""
    names, is_given = primitives_in(jaxpr), any(map(holds_cache, args))
    weights = [is_weight(x) and not holds_cache(x) for x in args]
    may_add = any(weights) and "dot_general" in names and not names.isdisjoint(["add", "sub"])
    sums = find_sums(jaxpr, weights) if may_add else Sums()
    if not (cache or is_given or cache_p.name in names):
        return Facts(_with_enclosing(sums.steps), sums)
    flow = CacheFlow(jaxpr, cache)
    followed, has_cache = _with_enclosing(sums.steps | flow.made), is_given or bool(flow.made)
    return Facts(followed, sums, flow.writes, flow.written, has_cache, bool(flow.attentions))


def _with_enclosing(positions: frozenset[Position]) -> frozenset[Position]:
    return frozenset(each[: i + 1] for each in positions for i in range(len(each)))


_PRIMITIVES: "weakref.WeakKeyDictionary[AnyJaxpr, set[str]]" = weakref.WeakKeyDictionary()


def primitives_in(closed: AnyJaxpr) -> set[str]:
    if closed not in _PRIMITIVES:
        eqns = internals.open_jaxpr(closed)[0].eqns
        inner = (primitives_in(body) for eqn in eqns for _, body in internals.bodies_of(eqn))
        _PRIMITIVES[closed] = {eqn.primitive.name for eqn in eqns}.union(*inner)
    return _PRIMITIVES[closed]
