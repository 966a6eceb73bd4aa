"""Replays a jaxpr that was traced on floats, with `QArray`s in the place of some inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding, Sharding

from jaxq._numerics.meshes import fitted
from jaxq._qarray import structure
from jaxq._qarray.qarray import is_qarray
from jaxq._qarray.sharding import leaf_shardings, whole_blocks_per_shard
from jaxq._transforms import jaxprs, taps
from jaxq._transforms.jaxprs import AnyJaxpr, Equation
from jaxq._transforms.taps import Tapped, is_weight, on_weight, to_floats


def replay(closed: AnyJaxpr, *args: Any) -> list[Any]:
    """An output that is one of the inputs comes back as that very object."""
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        with jaxprs.context_of(eqn):
            result = _evaluate(eqn, [read(atom) for atom in eqn.invars])
        results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _evaluate(eqn: Equation, operands: list[Any]) -> Any:
    if not any(map(is_weight, operands)):
        return jaxprs.bind(eqn, operands)
    if control_flow := _CONTROL_FLOW.get(eqn.primitive.name):
        return control_flow(eqn, *operands)
    return taps.evaluate(eqn, operands)


def _withhold(outputs: list[Any], inputs: Sequence[Any], passed: dict[int, int]) -> list[Any]:
    """Takes out the QArrays that a body only passes through, noting them in `passed`.

    NNX's transforms return all of a module's state. Its weights must come back as they went in,
    neither copied nor dequantized.
    """
    places = {id(x): i for i, x in enumerate(inputs) if is_weight(x)}
    passed.update({i: places[id(y)] for i, y in enumerate(outputs) if id(y) in places})
    return [None if i in passed else y for i, y in enumerate(outputs)]


def _put_back(outputs: list[Any], inputs: Sequence[Any], passed: dict[int, int]) -> list[Any]:
    return [inputs[passed[i]] if i in passed else y for i, y in enumerate(outputs)]


def _call(eqn: Equation, *args: Any) -> list[Any]:
    def constrain(sharding: Sharding, x: Any) -> Any:
        shardings = leaf_shardings(x, sharding) if is_qarray(x) else sharding
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
            return jax.reshard(x, shardings)
        return lax.with_sharding_constraint(x, shardings)

    def constrained(values: Sequence[Any], name: str) -> list[Any]:
        return [
            on_weight(functools.partial(constrain, s), x) if isinstance(s, Sharding) else x
            for x, s in zip(values, eqn.params.get(name, [None] * len(values)), strict=True)
        ]

    outputs = replay(jaxprs.body_of(eqn), *constrained(args, "in_shardings"))
    return constrained(outputs, "out_shardings")


def _remat(eqn: Equation, *args: Any) -> list[Any]:
    if taps.any_recording(args):
        return replay(jaxprs.body_of(eqn), *args)
    passed: dict[int, int] = {}

    def body(*args: Any) -> list[Any]:
        return _withhold(replay(jaxprs.body_of(eqn), *args), args, passed)

    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if eqn.params["differentiated"] and prevent_cse:  # this is the recomputation itself
        return _put_back(body(*lax.optimization_barrier(args)), args, passed)
    checkpointed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])
    return _put_back(checkpointed(*args), args, passed)


def _scan(eqn: Equation, *args: Any) -> list[Any]:
    const_count, carry_count = jaxprs.scan_counts(eqn)
    consts, first_x = args[:const_count], const_count + carry_count
    xs = list(map(_scannable, args[first_x:]))
    passed: dict[int, int] = {}

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = replay(jaxprs.body_of(eqn), *consts, *carry, *x)
        return to_floats(outputs[:carry_count], eqn), _withhold(outputs[carry_count:], x, passed)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, to_floats(args[const_count:first_x], eqn), xs, **options)
    return carry + _put_back(ys, args[first_x:], passed)


def _scannable(x: Any) -> Any:
    x = on_weight(lambda w: structure.split_blocks(w, [0]) if is_qarray(w) else w, x)
    return x.scannable() if isinstance(x, Tapped) else x


def _shard_map(eqn: Equation, *args: Any) -> list[Any]:
    if taps.any_recording(args):
        return jaxprs.bind(eqn, to_floats(args, eqn))
    options = jaxprs.shard_map_options(eqn)
    operands, specs = [], []
    for x, spec in zip(args, options.pop("in_specs"), strict=True):
        sharding = NamedSharding(options["mesh"], spec)
        x = on_weight(functools.partial(whole_blocks_per_shard, sharding=sharding), x)
        fit = functools.partial(fitted, sharding)
        operands.append(x)
        specs.append(jax.tree.map(lambda leaf, fit=fit: fit(leaf.shape).spec, x))

    def body(*args: Any) -> tuple[Any, ...]:
        return tuple(_replay_as_floats(eqn, jaxprs.body_of(eqn), *args))

    return list(jax.shard_map(body, in_specs=tuple(specs), **options)(*operands))


def _while(eqn: Equation, *args: Any) -> list[Any]:
    test_end = eqn.params["cond_nconsts"]
    body, body_end = eqn.params["body_jaxpr"], test_end + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: replay(eqn.params["cond_jaxpr"], *args[:test_end], *carry)[0],
        lambda carry: _replay_as_floats(eqn, body, *args[test_end:body_end], *carry),
        to_floats(args[body_end:], eqn),
    )


def _cond(eqn: Equation, index: jax.Array, *args: Any) -> list[Any]:
    branches = [functools.partial(_replay_as_floats, eqn, b) for b in eqn.params["branches"]]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, branches, *args)
    by_platform = {
        name: branch
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(*args, **by_platform)


def _custom_derivative(eqn: Equation, *args: Any) -> list[Any]:
    """The value takes the quantized path. A derivative takes the user's rule, on floats."""
    if taps.any_recording(args):
        return replay(jaxprs.body_of(eqn), *args)
    function = jax.custom_jvp(lambda *args: _replay_as_floats(eqn, jaxprs.body_of(eqn), *args))

    def on_floats(*args: Any) -> list[Any]:
        return list(jaxprs.bind(eqn, to_floats(args, eqn)))

    function.defjvp(lambda primals, tangents: jax.jvp(on_floats, primals, tangents))
    return function(*args)


def _replay_as_floats(eqn: Equation, body: AnyJaxpr, *args: Any) -> list[Any]:
    return to_floats(replay(body, *args), eqn)


_CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(jaxprs.CALLS, _call),
    **dict.fromkeys(jaxprs.REMATS, _remat),
    **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, _custom_derivative),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
