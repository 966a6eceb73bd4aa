"""Replays what was traced on floats, with `Weight`s for some of the inputs."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, Sharding

from jaxq import _jax_internals as internals
from jaxq._interpreter import low_rank, ragged
from jaxq._interpreter.equations import (
    CarriesNewCache,
    Scope,
    dequantized,
    evaluate,
    multiply,
    next_carry,
    sites_of,
    to_floats,
    unwrap,
    wrap_caches,
)
from jaxq._interpreter.facts import Facts, facts_of
from jaxq._interpreter.primitives import with_traced_shardings
from jaxq._interpreter.shared_inputs import SharedInputs
from jaxq._interpreter.sites import Handler, Multiply, Phase, Site, padding_p
from jaxq._interpreter.walk import results_list, walk
from jaxq._interpreter.weight import MADE, Weight, holds_cache, is_weight
from jaxq._interpreter.writes import filled
from jaxq._jax_internals import JITS, AnyJaxpr, Equation
from jaxq._numerics.meshes import (
    divisible_sharding,
    is_distributed,
    is_explicitly_sharded,
    replicated,
)
from jaxq._ops.derivatives import with_derivative_of
from jaxq._qarray import structure
from jaxq._qarray.qarray import float_type, layout_of, with_source
from jaxq._qarray.sharding import leaf_shardings, whole_blocks_per_shard
from jaxq._qarray.transforms import Factors, runs_in
from jaxq._qarray.views import view_of


def replay(
    jaxpr: AnyJaxpr, args: Sequence[Any], handler: Handler, facts: Facts | None = None
) -> list[Any]:
    """An output that is one of the inputs comes back as that very object."""
    return replay_body(jaxpr, Scope(handler, facts or facts_of(jaxpr, args)), *args)


def replay_body(closed: AnyJaxpr, outer: Scope, *args: Any) -> list[Any]:
    jaxpr, paddings = internals.open_jaxpr(closed)[0], dict[int, Any]()
    transposes = functools.cache(
        lambda: max(_backward_passes(internals.transformations_of(eqn)) for eqn in jaxpr.eqns)
    )

    shared = SharedInputs(jaxpr, args, outer.handler.order(jaxpr))

    def step(index: int, eqn: Equation, operands: list[Any]) -> list[Any]:
        if eqn.primitive is padding_p:
            paddings[id(eqn.outvars[0])] = operands[1]
        with internals.context_of(eqn):
            if (*outer.position, index) not in outer.facts.followed:
                operands = (
                    low_rank.formed(eqn, operands) if outer.facts.low_rank.steps else operands
                )
                if not any(map(is_weight, operands)):
                    return results_list(eqn, outer.handler.bind(eqn, operands))
            elif eqn.primitive.name not in JITS and internals.bodies_of(eqn):
                operands = low_rank.formed(eqn, operands)
            padding = next((paddings[id(x)] for x in eqn.invars if id(x) in paddings), None)
            scope = _scope_of(eqn, outer.at(index), transposes)
            scope = scope._replace(padding=padding, siblings=shared.siblings(index))
            return shared.noting(eqn.outvars, results_list(eqn, interpret(eqn, scope, operands)))

    return walk(closed, list(args), step, order=shared.order)


def interpret(eqn: Equation, scope: Scope, operands: Sequence[Any]) -> Any:
    """One equation that has a weight among its operands."""
    rule = scope.handler.rule(eqn) or CALLS.get(eqn.primitive.name, evaluate)
    return rule(eqn, scope, *operands)


def _scope_of(eqn: Equation, scope: Scope, transposes: Callable[[], int]) -> Scope:
    """JAX records on each equation the transformations that made it."""
    transforms, phase = internals.transformations_of(eqn), scope.phase
    if scope.may_recompute and internals.is_recomputed(eqn):
        phase = Phase.RECOMPUTED
    elif _backward_passes(transforms):
        phase = Phase.BACKWARD
    elif phase is Phase.FORWARD and "jvp" in transforms and transforms.count("jvp") > transposes():
        phase = Phase.JVP
    return scope._replace(
        phase=phase,
        is_differentiated=scope.is_differentiated or "jvp" in transforms,
        may_recompute=internals.is_backward_checkpoint(eqn),
    )


def _backward_passes(transforms: Sequence[str]) -> int:
    """Counts transposes of a JVP. Any other, as by `linear_transpose`, is a forward pass."""
    return sum(name == "transpose" and "jvp" in transforms[i:] for i, name in enumerate(transforms))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _PassedThrough:
    """Stands for an output that is the input at `index`.

    NNX's transforms return all of a module's state. Its weights must come back as they went in,
    neither copied nor dequantized.
    """

    index: int


def _withhold(outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
    places = {id(x): _PassedThrough(i) for i, x in enumerate(inputs) if is_weight(x)}
    return [places.get(id(y), y) for y in outputs]


def _put_back(outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
    return [inputs[y.index] if isinstance(y, _PassedThrough) else y for y in outputs]


def _body_as_floats(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    """Under `grad`, a weight that a body returns is a residual, for backward products only."""
    convert = dequantized if scope.is_differentiated else to_floats
    return convert(replay_body(internals.body_of(eqn), scope, *args), eqn, scope)


_COMPILED: "weakref.WeakKeyDictionary[AnyJaxpr, Callable[..., Any]]" = weakref.WeakKeyDictionary()


def inline_jit(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    shardings = eqn.params.get("in_shardings"), eqn.params.get("out_shardings")
    if any(isinstance(each, Sharding) for each in jax.tree.leaves(shardings)):
        _note_placed(eqn, scope, args)
    return _inline(internals.body_of(eqn), scope, shardings, args)


def _jit(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    """Inlined into an enclosing trace. Otherwise it is compiled, once, as the user asked."""
    if internals.is_staging():
        return inline_jit(eqn, scope, *args)
    if (body := internals.body_of(eqn)) not in _COMPILED:
        reference = weakref.ref(body)

        def run(scope: Scope, shardings: Any, args: Any) -> list[Any]:
            return _withhold(_inline(reference(), scope, shardings, args), args)

        _COMPILED[body] = jax.jit(run, static_argnums=(0, 1))
    shardings = eqn.params.get("in_shardings"), eqn.params.get("out_shardings")
    return _put_back(_COMPILED[body](scope, shardings, args), args)


def _inline(body: AnyJaxpr, scope: Scope, shardings: Any, args: Any) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, Sharding) or isinstance(x, Factors):
            return x
        if is_weight(x):
            each = leaf_shardings(x.value, sharding)
            master = None if x.master is None else constrain(x.master, sharding)
            return dataclasses.replace(
                x.holding(jax.tree.map(constrain, x.value, each)), master=master
            )
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            return jax.reshard(x, sharding)
        return lax.with_sharding_constraint(x, sharding)

    inputs, outputs = shardings
    results = replay_body(body, scope, *map(constrain, args, inputs or [None] * len(args)))
    return list(map(constrain, results, outputs or [None] * len(results)))


def _note_placed(eqn: Equation, scope: Scope, args: Sequence[Any]) -> None:
    for w in filter(is_weight, args):
        scope.handler.note("placed", w, eqn)


def _device_put(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    def put(x: Any, place: Any) -> Any:
        if place is None:
            return x
        if not is_weight(x):
            return jax.device_put(x, place)
        _note_placed(eqn, scope, [x])
        each = leaf_shardings(x.value, place) if isinstance(place, Sharding) else place
        return x.holding(jax.device_put(x.value, each))

    return list(map(put, args, eqn.params["devices"]))


def _remat(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    def body(*args: Any) -> list[Any]:
        return _withhold(replay_body(internals.body_of(eqn), scope, *args), args)

    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if internals.is_backward_checkpoint(eqn) and prevent_cse:  # this is the recomputation itself
        return _put_back(body(*lax.optimization_barrier(args)), args)
    checkpointed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])
    return _put_back(checkpointed(*args), args)


def _loop(run: Callable[..., list[Any]], eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    try:
        return run(eqn, scope, *args)
    except CarriesNewCache as found:
        layouts = found.layouts
    operands, first = list(args), internals.carried(eqn).start
    uniform = scope.facts.writes[scope.position].uniform
    for i, layout in layouts.items():
        x = to_floats([args[first + i]], eqn, scope)[0]
        operands[first + i] = Weight.of(MADE, filled(layout, x, uniform[first + i]))
    return _loop(run, eqn, scope, *operands)


def _scan(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    const_count, carry_count = internals.scan_counts(eqn)
    consts, first_x = args[:const_count], const_count + carry_count
    start = args[const_count:first_x]
    xs = [_scannable(x, eqn, scope) if is_weight(x) else x for x in args[first_x:]]

    views = {
        i: view
        for i, w in enumerate(args[first_x:])
        if is_weight(w) and xs[i].is_packed and w.value.ndim > 2 and not is_distributed(w.value)
        if (view := view_of(w.value, 1, lambda index: index))
    }

    def step(carry: list[Any], layer: Any) -> tuple[list[Any], list[Any]]:
        x, indices = list(layer[0]), layer[1]
        for i, index in indices.items():
            x[i] = x[i].holding(with_source(x[i].value, dataclasses.replace(views[i], index=index)))
        outputs = replay_body(
            internals.body_of(eqn), scope, *consts, *wrap_caches(carry, start, scope), *x
        )
        return next_carry(outputs[:carry_count], carry, eqn, scope), _withhold(
            outputs[carry_count:], x
        )

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    layers = xs, {i: view.index for i, view in views.items()}
    carry, ys = lax.scan(step, unwrap(start, eqn, scope), layers, **options)
    ys = _put_back([_stacked(y) if is_weight(y) else y for y in ys], args[first_x:])
    return wrap_caches(carry, start, scope) + ys


def _scannable(w: Weight, eqn: Equation, scope: Scope) -> Weight:
    """Ready for `scan` to slice its leaves."""
    if w.is_packed and -w.value.ndim in runs_in(layout_of(w.value)):
        w = w.holding(*dequantized([w], eqn, scope))
    length, ndim = w.value.shape[0], w.value.ndim
    return w.moved(
        structure.split_blocks(w.value, [0]) if w.is_packed else w.value,
        {name: jnp.broadcast_to(x, (length, *x.shape[1:])) for name, x in w.labels.items()},
        [[a] for a in range(1, ndim)],
    )


def _stacked(w: Weight) -> Weight:
    """`scan` has given its leaves a new first axis."""
    axes = [(), *([a] for a in range(w.value.ndim - 1))]
    return w.moved(with_source(w.value, None), w.labels, axes)


def _shard_map(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    options = internals.shard_map_options(eqn)
    operands, specs = [], []
    for x, spec in zip(args, options.pop("in_specs"), strict=True):
        if is_weight(x):
            sharding = NamedSharding(options["mesh"], spec)
            whole = whole_blocks_per_shard(with_source(x.value, None), sharding)
            x = x.holding(dequantized([x], eqn, scope)[0] if whole is None else whole)
            each = jax.tree.map(lambda leaf, s=sharding: divisible_sharding(s, leaf.shape), x)
            x = jax.reshard(x, each) if sharding.mesh.explicit_axes else x
            spec = jax.tree.map(lambda sharding: sharding.spec, each)
        operands.append(x)
        specs.append(spec)

    def body(*args: Any) -> tuple[tuple[Any, ...], Any]:
        handler, state = scope.handler.fork([i for w in filter(is_weight, args) for i in w.leaves])
        inner = scope._replace(handler=handler)
        results = replay_body(internals.body_of(eqn), inner, *args)
        return tuple(unwrap(results, eqn, inner, scope.is_differentiated)), state()

    options["out_specs"] = tuple(options["out_specs"]), jax.P()
    results, state = jax.shard_map(body, in_specs=tuple(specs), **options)(*operands)
    scope.handler.join(state)
    return wrap_caches(results, args, scope)


def _while(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    test_end, body_end = internals.while_bounds(eqn)
    body = eqn.params["body_jaxpr"]

    def opened(carry: list[Any]) -> list[Any]:
        return wrap_caches(carry, args[body_end:], scope)

    def test(carry: list[Any]) -> jax.Array:
        return replay_body(eqn.params["cond_jaxpr"], scope.at(0), *args[:test_end], *opened(carry))[
            0
        ]

    def step(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        running, old = state

        def kept_running(new: jax.Array, old: jax.Array) -> jax.Array:
            return lax.select(
                lax.broadcast_in_dim(running, old.shape, range(running.ndim)), new, old
            )

        new = replay_body(body, scope.at(1), *args[test_end:body_end], *opened(old))
        new = next_carry(new, old, eqn, scope)
        if running.ndim:  # under `vmap`, each example stops on its own
            new = jax.tree.map(kept_running, new, old)
        return test(new), new

    carry = unwrap(args[body_end:], eqn, scope)
    return opened(lax.while_loop(lambda state: jnp.any(state[0]), step, (test(carry), carry))[1])


def _cond(eqn: Equation, scope: Scope, index: jax.Array, *args: Any) -> list[Any]:
    """A result is a cache if it is the same kind of cache in every branch."""
    bodies, mixed = eqn.params["branches"], set[int]()

    def run(i: int, *args: Any) -> list[Any]:
        results = replay_body(bodies[i], scope.at(i), *args)
        results = [
            to_floats([y], eqn, scope)[0] if j in mixed else y for j, y in enumerate(results)
        ]
        return unwrap(results, eqn, scope, scope.is_differentiated)

    def branches() -> list[Callable[..., list[Any]]]:
        return [functools.partial(run, i) for i in range(len(bodies))]

    if any(map(holds_cache, args)) or scope.position in scope.facts.followed:
        kinds = [map(jax.tree.structure, jax.eval_shape(each, *args)) for each in branches()]
        mixed = {j for j, each in enumerate(zip(*kinds, strict=True)) if len(set(each)) > 1}
    platforms = internals.branch_platforms(eqn)
    if platforms is None:
        return wrap_caches(lax.switch(index, branches(), *args), args, scope)
    by_platform = {
        name: branch
        for names, branch in zip(platforms, branches(), strict=True)
        for name in names or ["default"]
    }
    return wrap_caches(lax.platform_dependent(*args, **by_platform), args, scope)


def _custom_derivative(eqn: Equation, scope: Scope, *args: Any) -> list[Any]:
    """The value always takes the quantized path. A derivative takes the user's rule, on floats."""

    def on_floats(*args: Any) -> list[Any]:
        return list(internals.bind(eqn, [x.floats() if is_weight(x) else x for x in args]))

    quantized = functools.partial(_body_as_floats, eqn, scope)
    return with_derivative_of(on_floats, quantized)(*args)


def ragged_dot(
    eqn: Equation, scope: Scope, *args: Any, with_shardings: Any = with_traced_shardings
) -> Any:
    """As the gathers and dots of `ragged.py`."""
    if not is_weight(args[1]) or not sites_of(eqn, args) or (dots := ragged.as_dots(eqn)) is None:
        return evaluate(eqn, scope, *args)
    if (padding := scope.padding) is not None:  # rows of zeros are no data
        scope = scope._replace(padding=None)
        interpret(eqn, scope, [jnp.where(padding, 0, args[0]), *args[1:]])
        return ragged_dot(eqn, scope._replace(handler=Multiply()), *args)

    def run(*args: Any) -> jax.Array:
        jaxpr = jax.make_jaxpr(dots)(*(float_type(x.value if is_weight(x) else x) for x in args))
        return replay_body(jaxpr, scope, *args)[0]

    return with_shardings(run, eqn, args)


_REMATS = ("remat2", "checkpoint")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

# The primitives that hold or become a jaxpr, or pass several operands through.
CALLS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(JITS, _jit),
    **dict.fromkeys(_REMATS, _remat),
    **dict.fromkeys(_CUSTOM_DERIVATIVES, _custom_derivative),
    "device_put": _device_put,
    "scan": functools.partial(_loop, _scan),
    "while": functools.partial(_loop, _while),
    "cond": _cond,
    "shard_map": _shard_map,
    "ragged_dot_general": ragged_dot,
    "optimization_barrier": lambda eqn, scope, *args: list(lax.optimization_barrier(args)),
}


class Observer(Handler):
    """A handler that only watches, and may write what it sees into references."""

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        return Multiply().product(site, x, w)

    def rule(self, eqn: Equation) -> Callable[..., Any] | None:
        return _OBSERVING.get(eqn.primitive.name)

    def warn(self, eqn: Equation, text: str) -> None:
        """Says nothing, since running the model gives the same warnings."""


def _each_side(eqn: Equation, scope: Scope, *args: Any) -> jax.Array:
    """A product of two weights is shown once for each."""
    result = evaluate(eqn, scope, *args)
    for site in sites_of(eqn, args)[1:]:
        multiply(scope, site, args)
    return result


def _replicated_if_explicit(run: Callable[..., Any], eqn: Equation, args: Any) -> jax.Array:
    """References cannot meet Auto mesh axes."""
    if not is_explicitly_sharded(args):
        return run(*args)
    return jax.reshard(run(*jax.tree.map(replicated, args)), internals.result_of(eqn).sharding)


# Calls are inlined, since `remat` and custom derivatives refuse effects.
_OBSERVING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(JITS, inline_jit),
    **dict.fromkeys(_REMATS, lambda eqn, *args: replay_body(internals.body_of(eqn), *args)),
    **dict.fromkeys(_CUSTOM_DERIVATIVES, _body_as_floats),
    "dot_general": _each_side,
    "ragged_dot_general": functools.partial(ragged_dot, with_shardings=_replicated_if_explicit),
}
