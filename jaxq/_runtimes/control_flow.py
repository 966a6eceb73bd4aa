"""`cond`, `while` and `scan` in the graph. Weights and constants reach a body directly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import lax

from jaxq import _jax_internals as internals
from jaxq._interpreter.equations import Scope
from jaxq._interpreter.replay import replay_body
from jaxq._interpreter.weight import is_weight
from jaxq._jax_internals import Equation
from jaxq._runtimes import graph as g
from jaxq._runtimes import indexing
from jaxq._runtimes.graph import INT, Graph, Node
from jaxq._runtimes.primitives import held_as

_SHORT = 4  # steps, which are unrolled

Function = Callable[..., Sequence[Any]]


class Translator(Protocol):
    def node(self, x: Any) -> Node:
        """Any value as a node."""

    def traced(self, fn: Callable[..., Any], *values: Any) -> list[Any]:
        """The leaves of `fn(*values)`, which is written in JAX."""


def _body(front: Translator, fn: Function, operands: Sequence[Any]) -> Graph:
    """With an input for each operand that is a node."""
    inner = [g.parameter(x.shape, x.dtype) if isinstance(x, Node) else x for x in operands]
    return Graph(_nodes(inner), tuple(map(front.node, fn(*inner))))


def _nodes(values: Sequence[Any]) -> tuple[Node, ...]:
    return tuple(x for x in values if isinstance(x, Node))


def _cond(front: Translator, eqn: Equation, scope: Scope, index: Any, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    if platforms := internals.branch_platforms(eqn):
        index = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)

    def branch(i: int, _: Any, *operands: Any) -> list[Any]:
        return replay_body(branches[i], scope.at(i), *operands)

    def choose(i: int, index: Node, *operands: Any) -> list[Any]:
        if i == len(branches) - 1:
            return branch(i, index, *operands)
        ways = functools.partial(branch, i), functools.partial(choose, i + 1)
        bodies = tuple(_body(front, way, [index, *operands]) for way in ways)
        node = g.make(
            "If", [g.each("Equal", index, i), index, *_nodes(operands)], (), bodies=bodies
        )
        return g.results(node, bodies[0].outputs)

    return (
        choose(0, index, *operands)
        if isinstance(index, Node)
        else branch(int(index), index, *operands)
    )


def _loop(
    front: Translator, test: Function, step: Function, fixed: Sequence[Any], state: Sequence[Any]
) -> list[Node]:
    """Both functions take `fixed` and then the state, and `step` gives the next state."""

    def with_fixed(*operands: Any) -> list[Any]:
        return [*_nodes(operands[: len(fixed)]), *step(*operands)]

    operands = [*fixed, *map(front.node, state)]
    bodies = _body(front, test, operands), _body(front, with_fixed, operands)
    node = g.make("While", _nodes(operands), (), bodies=bodies)
    return g.results(node, node.inputs)[len(_nodes(fixed)) :]


def _while(front: Translator, eqn: Equation, scope: Scope, *operands: Any) -> list[Any]:
    test_end, body_end = internals.while_bounds(eqn)

    def running(*xs: Any) -> Node:
        jaxpr = eqn.params["cond_jaxpr"]
        return front.node(replay_body(jaxpr, scope.at(0), *xs[:test_end], *xs[body_end:])[0])

    def test(*xs: Any) -> list[Node]:
        if not (flags := running(*xs)).ndim:
            return [flags]
        return front.traced(lambda flags: flags.any(), flags)

    def step(*xs: Any) -> list[Any]:
        new = replay_body(eqn.params["body_jaxpr"], scope.at(1), *xs[test_end:])
        if not eqn.params["cond_jaxpr"].out_avals[0].ndim:
            return new
        flags = running(*xs)  # under `vmap`, each example stops on its own
        return [
            indexing.select(
                g.view(flags, g.inverse(range(flags.ndim), old.ndim)), front.node(y), old
            )
            for y, old in zip(new, xs[body_end:], strict=True)
        ]

    return _loop(front, test, step, operands[:body_end], operands[body_end:])


def _scan(front: Translator, eqn: Equation, scope: Scope, *operands: Any) -> list[Any]:
    """Layers are unrolled, so that each has weights of its own. Time stays a loop."""
    (const_count, count), length = internals.scan_counts(eqn), eqn.params["length"]
    consts, carry = operands[:const_count], operands[const_count : const_count + count]
    xs, body = operands[const_count + count :], internals.body_of(eqn)
    types, reverse = internals.results_of(eqn)[count:], eqn.params["reverse"]

    def run(consts: Any, carry: Any, xs: Any, index: Any) -> list[Any]:
        pick = functools.partial(
            lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
        )
        return replay_body(
            body, scope, *consts, *carry, *(front.traced(pick, x, index)[0] for x in xs)
        )

    fixed = [
        x.value if is_weight(x) else x for x in (*consts, *carry, *xs) if not isinstance(x, Node)
    ]
    has_layers = any(map(is_weight, xs)) or any(
        getattr(x, "ndim", 0) > 2 and x.shape[0] == length for x in fixed
    )
    if g.is_static(length) and length and (has_layers or length <= _SHORT):
        layers = []
        for index in range(length)[:: -1 if reverse else 1]:
            results = run(consts, carry, xs, INT.type(index))
            carry = tuple(results[:count])
            layers.append(results[count:])
        stacks = zip(*layers[:: -1 if reverse else 1], strict=True)
        return [*carry, *(front.traced(lambda *ys: lax.stack(ys), *ys)[0] for ys in stacks)]

    def step(*values: Any) -> list[Any]:
        counter, *state = values[len(consts) + len(xs) :]
        index = g.length_of(length - 1) - counter if reverse else counter
        results = run(values[: len(consts)], state[:count], values[len(consts) :][: len(xs)], index)
        for i, y in enumerate(map(front.node, results[count:]), count):
            starts = [index, *[g.constant(0, INT)] * y.ndim]
            results[i] = indexing.update(state[i], g.stack([y]), starts)
        return [counter + 1, *results]

    def test(*values: Any) -> list[Node]:
        return [g.each("Less", values[len(consts) + len(xs)], g.length_of(length))]

    buffers = [g.expand(g.constant(0, held_as(y.dtype)), y.shape) for y in types]
    state = [g.constant(0, INT), *carry, *buffers]
    return _loop(front, test, step, [*consts, *xs], state)[1:] if length != 0 else state[1:]


ROWS: dict[str, Callable[..., list[Any]]] = {"cond": _cond, "while": _while, "scan": _scan}
