"""Makes a call on NNX objects pure, and afterwards gives them the state that it changed."""

from collections.abc import Callable
from typing import Any

import jax

from jaxq._qarray.qarray import is_qarray
from jaxq._transforms.paths import is_flax_instance

Call = Callable[[Any], Any]
# run(function, inputs) is function(inputs), which returns (result, state).
Runner = Callable[[Call, Any], tuple[Any, Any]]

_TAG = "jaxq.with_qarrays"


def run_with_modules(run: Runner, call: Call, inputs: Any) -> Any:
    """`call(inputs)` through `run`, which only takes pure functions of pytrees."""
    nodes, others, join = _partition(inputs)
    if not nodes:
        return run(lambda inputs: (call(inputs), None), inputs)[0]
    from flax import nnx

    untouched, join_result = False, join

    def pure(arguments: Any) -> tuple[Any, Any]:
        nonlocal untouched, join_result
        state, others = arguments
        with nnx.merge_context(_TAG, True) as context:
            inner = context.merge(graphdef, state)
        before = _snapshot(inner)
        returned, rest, join_result = _partition(call(join(inner, others)))
        untouched = not returned and _same(before, _snapshot(inner))
        with nnx.split_context(_TAG) as context:
            return rest, context.split((inner, returned))

    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            graphdef, state = context.split(nodes)
        rest, after = run(pure, (state, others))
        if untouched:  # an enclosing jit or grad may forbid writing, even of the same values
            return join_result([], rest)
        with nnx.merge_context(_TAG, False) as context:
            _, returned = context.merge(*after)
    return join_result(returned, rest)


def is_node(x: object) -> bool:
    return any(is_flax_instance(x, "flax.nnx", name) for name in ("Pytree", "Variable"))


def _partition(tree: Any) -> tuple[list[Any], list[Any], Callable[[list[Any], list[Any]], Any]]:
    """The NNX objects in a tree, its other leaves, and a function that joins the two again."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: is_node(x) or is_qarray(x))
    flags = list(map(is_node, leaves))

    def join(nodes: list[Any], others: list[Any]) -> Any:
        sources = {True: iter(nodes), False: iter(others)}
        return jax.tree.unflatten(structure, [next(sources[flag]) for flag in flags])

    return list(filter(is_node, leaves)), [x for x in leaves if not is_node(x)], join


def _snapshot(nodes: list[Any]) -> tuple[Any, list[Any]]:
    from flax import nnx

    graphdef, state = nnx.split(nodes, graph=True)
    return graphdef, jax.tree.leaves(state)


def _same(before: tuple[Any, list[Any]], after: tuple[Any, list[Any]]) -> bool:
    return before[0] == after[0] and list(map(id, before[1])) == list(map(id, after[1]))
