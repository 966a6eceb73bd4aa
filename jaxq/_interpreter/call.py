"""Calls a function that was written for floats, with QArrays anywhere in its arguments."""

import dataclasses
import functools
import itertools
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._formats.format import Format
from jaxq._interpreter.facts import Facts, StandIns, facts_of, stand_ins
from jaxq._interpreter.replay import replay
from jaxq._interpreter.sites import Handler
from jaxq._interpreter.survey import Findings, survey
from jaxq._interpreter.weight import Weight, holds_cache, is_weight
from jaxq._qarray.qarray import as_floats, float_type, is_cache, is_qarray, layout_of, leaves_of
from jaxq._trees.changes import Changes, Containers, hidden_tracers
from jaxq._trees.paths import Leaf, flatten, is_nnx_node

# prepare(survey, facts) gives the handler. It may call survey() to see how each QArray is used.
Prepare = Callable[[Callable[[], dict[int, Findings]], Facts], Handler]

_TAG = "jaxq.with_qarrays"


def open_call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call as a pytree that shows the weights held by a partial or a method's object."""
    if isinstance(fn, functools.partial):
        return open_call(fn.func, fn.args + args, fn.keywords | kwargs)
    if isinstance(fn, types.MethodType):
        return open_call(fn.__func__, (fn.__self__, *args), kwargs)
    return fn, args, kwargs


def qarrays_of(call: Any) -> list[Leaf]:
    """In the order that numbers them, each with its path within the argument that holds it."""
    fn, args, kwargs = call
    found: list[Leaf] = []
    firsts: dict[int, int] = {}
    for tree in (fn, *args, *(kwargs[name] for name in sorted(kwargs))):
        for leaf in flatten(tree)[0]:
            if is_qarray(leaf.value):
                first = (
                    firsts.setdefault(id(leaf.box), len(found)) if is_nnx_node(leaf.box) else None
                )
                found.append(
                    dataclasses.replace(leaf, shares=None if first == len(found) else first)
                )
    return found


def run_call(
    call: Any,
    prepare: Prepare,
    converts: bool = False,
    floats: Mapping[int, int] = {},
    cache: Format | None = None,
) -> Any:
    """NNX objects and containers among the arguments end as the function left its copies.

    A function that `converts` may take its arguments apart, as by `pop`, to build its result.
    `floats` numbers the arrays that are to be followed as the QArrays are, by their places among
    the leaves of the call. `cache` is the format for the keys and values that it writes as floats.
    """
    run = functools.partial(_run, prepare=prepare, converts=converts, cache=cache)
    result, changes = _with_state(call, run, converts, floats)
    if changes:
        Containers(call[1:]).apply(changes)
    return result


def _with_state(call: Any, run: Any, converts: bool, floats: Mapping[int, int]) -> Any:
    """NNX objects are split for the call, and afterwards given the state that it changed."""
    nodes, others, join = _partition(call)
    leaves = jax.tree.leaves(call, is_leaf=is_qarray)
    places = (place for place, x in enumerate(leaves) if is_qarray(x))
    numbers = {place: number for number, place in enumerate(places)} | dict(floats)
    if not nodes:
        return run(lambda call: (_invoke(call, converts), None), call, numbers)[0]
    from flax import nnx

    untouched, join_result = False, join

    def pure(arguments: Any) -> tuple[Any, Any]:
        nonlocal untouched, join_result
        state, others = arguments
        with nnx.merge_context(_TAG, True) as context:
            inner = context.merge(graphdef, state)
        before = _snapshot(inner)
        returned, rest, join_result = _partition(_invoke(join(inner, others), converts))
        untouched = not returned and _same(before, _snapshot(inner))
        with nnx.split_context(_TAG) as context:
            return rest, context.split((inner, returned))

    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            graphdef, state = context.split(nodes)
        moved = {
            i: numbers[place] for i, place in enumerate(_places(call, state)) if place in numbers
        }
        rest, after = run(pure, (state, others), moved)
        if untouched:  # an enclosing jit or grad may forbid writing, even of the same values
            return join_result([], rest)
        with nnx.merge_context(_TAG, False) as context:
            _, returned = context.merge(*after)
    return join_result(returned, rest)


def _invoke(call: Any, converts: bool) -> tuple[Any, Changes]:
    fn, args, kwargs = call
    containers, opaque = Containers((args, kwargs)), jax.tree.leaves((args, kwargs), is_nnx_node)
    hidden = {each for _, each in hidden_tracers(opaque)}
    result = fn(*args, **kwargs)
    for holder, each in hidden_tracers((opaque, result)):
        if each not in hidden:
            raise TypeError(
                f"{getattr(fn, '__name__', 'the function')} is traced, as by jax.jit, and leaves "
                f"arrays in a {type(holder).__name__}, which is no pytree; use a dict or a "
                "NamedTuple, or register the class, as with jax.tree_util.register_dataclass"
            )
    changes = containers.changes()
    if converts and result is None and any(new for new, _ in changes.values()):
        raise ValueError(
            "the function given to rearrange changed a container among its arguments, but it only "
            "has a copy; return the new value instead"
        )
    return result, {} if converts else changes


def _run(
    function: Callable[[Any], Any],
    inputs: Any,
    numbers: Mapping[int, int],
    prepare: Prepare,
    converts: bool,
    cache: Format | None,
) -> tuple[Any, Any]:
    """Traces `function` with floats for the leaves in `numbers`, and replays it with them."""
    leaves, structure = jax.tree.flatten(inputs, is_leaf=is_qarray)
    given = set(map(id, leaves))
    outputs: list[Any] = []
    computed: list[int] = []
    output_structure = structure

    def on_floats(*arrays: jax.Array) -> list[Any]:
        nonlocal output_structure
        standins = dict(zip(numbers, arrays, strict=True))
        result = function(
            jax.tree.unflatten(structure, (dict(enumerate(leaves)) | standins).values())
        )
        outputs[:], output_structure = jax.tree.flatten(result)
        computed[:] = [
            i for i, y in enumerate(outputs) if isinstance(y, jax.Array) and id(y) not in given
        ]
        tracers = [outputs[i] for i in computed]
        for i in computed:  # none may outlive the trace
            outputs[i] = None
        return tracers

    try:
        with stand_ins(None if converts else StandIns.REPLAYED):
            jaxpr = jax.make_jaxpr(on_floats)(*(float_type(leaves[i]) for i in numbers))
    except TypeError as error:
        _explain_codes_dtype(error, inputs)
        raise
    given_weights = {index: leaves[i] for i, index in numbers.items()}
    plain = [Weight.of(index, leaves[i]) for i, index in numbers.items()]
    facts = facts_of(jaxpr, plain, cache)
    handler = prepare(lambda: survey(jaxpr, plain, facts), facts)
    weights = [handler.entered(index, leaves[i]) for i, index in numbers.items()]
    results = replay(jaxpr, weights, handler, facts)
    _warn_of_replaced_caches(plain, results, facts)
    for i in reversed(computed):
        y = results.pop()
        if is_weight(y) and not converts and _was_cast(y, given_weights):
            y = y.floats()  # in a module's state too, as when master weights are made for training
        outputs[i] = handler.returned(y) if is_weight(y) else jnp.asarray(y)
    result, state = jax.tree.unflatten(output_structure, outputs)
    if converts:
        return result, state
    return jax.tree.map(
        lambda y: y if id(y) in given or is_cache(y) else as_floats(y), result, is_leaf=is_qarray
    ), state


def _was_cast(w: Weight, given: Mapping[int, Any]) -> bool:
    before, q = given.get(w.leaves[0]), w.value
    if before is None or not is_qarray(before) or not is_qarray(q) or is_cache(q):
        return False
    return (q.dtype, layout_of(q).rounded_to) != (before.dtype, layout_of(before).rounded_to)


def _warn_of_replaced_caches(given: list[Weight], results: list[Any], facts: Facts) -> None:
    returned = {leaf for y in results if is_weight(y) for leaf in y.leaves}
    buffers = {
        (results[i].shape, results[i].dtype) for i in facts.written if not is_weight(results[i])
    }
    for w in filter(holds_cache, given):
        if w.leaves[0] not in returned and (w.value.shape, w.value.dtype) in buffers:
            warnings.warn(
                f"the function returns new floats in the place of {w.value!r}; write into the "
                "cache itself, or call quantize_cache on the new one",
                stacklevel=6,
            )
            return


def _explain_codes_dtype(error: TypeError, inputs: Any) -> None:
    """Samplers may take a cache's dtype from the first leaf of the parameters."""
    leaves = flatten(inputs)[0]
    if (first := next((leaf for leaf in leaves if is_qarray(leaf.value)), None)) is None:
        return
    codes = leaves_of(first.value).data.dtype
    buffers = (x.value for x in leaves if x.is_array and not is_qarray(x.value))
    if codes.name in str(error) and any(x.dtype == codes and x.ndim > 2 for x in buffers):
        raise TypeError(
            f"{error} An argument has the dtype of the codes of {first.value!r}, as when a "
            "sampler takes its cache's dtype from the first leaf of the parameters. Put a float "
            f"first, as in {{'_dtype': jnp.zeros((), '{first.value.dtype}')}} | params"
        ) from error


def _places(call: Any, state: Any) -> list[int | None]:
    """The place in the call of each leaf of NNX's state, then of each that is outside it."""
    in_nodes: dict[tuple[str, ...], int] = {}
    outside, place, node = [], itertools.count(), itertools.count()
    for x in jax.tree.leaves(call, is_leaf=lambda x: is_nnx_node(x) or is_qarray(x)):
        if is_nnx_node(x):
            key = str(next(node))
            in_nodes |= {(key, *leaf.keys): next(place) for leaf in flatten(x)[0]}
        else:
            outside.append(next(place))
    return [*(in_nodes.get(leaf.keys) for leaf in flatten(state)[0]), *outside]


def _partition(tree: Any) -> tuple[list[Any], list[Any], Callable[[list[Any], list[Any]], Any]]:
    """The NNX objects in a tree, its other leaves, and a function that joins the two again."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: is_nnx_node(x) or is_qarray(x))
    flags = list(map(is_nnx_node, leaves))

    def join(nodes: list[Any], others: list[Any]) -> Any:
        sources = {True: iter(nodes), False: iter(others)}
        return jax.tree.unflatten(structure, [next(sources[flag]) for flag in flags])

    return list(filter(is_nnx_node, leaves)), [x for x in leaves if not is_nnx_node(x)], join


def _snapshot(nodes: list[Any]) -> tuple[Any, list[Any]]:
    from flax import nnx

    graphdef, state = nnx.split(nodes, graph=True)
    return graphdef, jax.tree.leaves(state)


def _same(before: tuple[Any, list[Any]], after: tuple[Any, list[Any]]) -> bool:
    return before[0] == after[0] and list(map(id, before[1])) == list(map(id, after[1]))
