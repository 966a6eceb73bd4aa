"""`with_qarrays`."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxq._ops.implementation import Implementation, wants_pallas
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import is_qarray, to_array
from jaxq._transforms.activations import activation_taps, check_activations
from jaxq._transforms.interpreter import replay
from jaxq._transforms.modules import Call, is_node, run_with_modules
from jaxq._transforms.paths import Leaf, flatten
from jaxq._transforms.rules import Rules
from jaxq._transforms.statistics import Calibration, check_calibration
from jaxq._transforms.taps import Tap, untapped

P = ParamSpec("P")
Result = TypeVar("Result")


def with_qarrays(
    fn: Callable[P, Result],
    *,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    implementation: Implementation = None,
) -> Callable[P, Result]:
    """Lets a function written for float arrays take QArrays, anywhere in its arguments.

    `with_qarrays(fn)(*args)` is `fn(*dequantize(args))` up to rounding, but weights stay packed
    until the matmul, gather or convolution that uses them. Other arguments reach `fn` untouched,
    so flags stay static. A QArray that `fn` returns unchanged is still a QArray.

    NNX objects among the arguments keep the state that the call changes. As with any NNX code,
    compile such a call with `nnx.jit`, since `jax.jit` hands the function a copy.

    Args:
        fn: A function, such as `model.apply`, or a callable module. It is traced as by `jax.jit`.
        activations: A format, or rules over the QArrays' paths, for what each one is multiplied
            by. Scales are chosen at each call: one per token, or as the format's block says.
            Gradients pass straight through.
        calibration: From `calibrate`, to give each weight's activations one fixed scale instead.
        implementation: As in `matmul`, for every product with a QArray.

    >>> import jax, jax.numpy as jnp, jaxq
    >>> params = jaxq.quantize_tree({"kernel": jnp.full((32, 2), 1.5)}, "mxfp4")
    >>> jax.jit(jaxq.with_qarrays(lambda p, x: x @ p["kernel"]))(params, jnp.ones(32))
    Array([48., 48.], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(
            f"with_qarrays needs a function, such as model.apply, got {type(fn).__name__}"
        )

    pallas = wants_pallas(implementation)
    check_calibration(calibration)
    check_activations(activations, calibration)

    def taps_for(weights: Sequence[Leaf]) -> Sequence[Tap]:
        if activations is None:
            return [Tap(pallas=True)] * len(weights)
        return activation_taps(weights, activations, calibration, pallas)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        is_plain = activations is None and not pallas
        return _call_tapped(fn, args, kwargs, None if is_plain else taps_for)

    return wrapped


def _call_tapped(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    taps_for: Callable[[Sequence[Leaf]], Sequence[Tap]] | None,
) -> Any:
    """`taps_for` is given the QArrays among the arguments, and returns a tap for each."""
    opened, taps = _open_call(fn, args, kwargs), {}
    if taps_for:
        trees = opened[0], *opened[1], *opened[2].values()
        weights = [leaf for tree in trees for leaf in flatten(tree)[0] if is_qarray(leaf.value)]
        # By the identity of each QArray's data, which stays the same when NNX copies its boxes.
        pairs = zip(weights, taps_for(weights), strict=True)
        taps = {id(leaf.value._data): tap for leaf, tap in pairs}
    return run_with_modules(functools.partial(_run, taps=taps), _call, opened)


def _open_call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call as a pytree that shows the weights held by a partial or a method's object."""
    if isinstance(fn, functools.partial):
        return _open_call(fn.func, fn.args + args, fn.keywords | kwargs)
    if isinstance(fn, types.MethodType):
        return _open_call(fn.__func__, (fn.__self__, *args), kwargs)
    return fn, args, kwargs


def _call(opened: Any) -> Any:
    fn, args, kwargs = opened
    before, structure = jax.tree.flatten((args, kwargs), is_leaf=is_node)
    result = fn(*args, **kwargs)
    after, new_structure = jax.tree.flatten((args, kwargs), is_leaf=is_node)
    if (structure, *map(id, before)) != (new_structure, *map(id, after)):
        raise ValueError(
            "the function given to with_qarrays changed a container among its arguments, but it "
            "only has a copy; return the new value instead"
        )
    return result


def _run(function: Call, inputs: Any, taps: dict[int, Tap]) -> tuple[Any, Any]:
    """Traces `function` with floats for the QArrays, and replays it with the QArrays."""
    leaves, structure = jax.tree.flatten(inputs, is_leaf=is_qarray)
    weights = {i: leaf for i, leaf in enumerate(leaves) if is_qarray(leaf)}
    given = set(map(id, leaves))
    outputs: list[Any] = []
    computed: list[int] = []
    output_structure = structure

    def on_floats(*floats: jax.Array) -> list[Any]:
        nonlocal output_structure
        standins = dict(zip(weights, floats, strict=True))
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

    jaxpr = jax.make_jaxpr(on_floats)(*(jax.eval_shape(to_array, q) for q in weights.values()))
    operands = [taps[id(q._data)].attach(q) if id(q._data) in taps else q for q in weights.values()]
    for i, value in zip(computed, map(untapped, replay(jaxpr, *operands)), strict=True):
        outputs[i] = value if is_qarray(value) else jnp.asarray(value)
    result, state = jax.tree.unflatten(output_structure, outputs)
    return jax.tree.map(
        lambda y: y if id(y) in given else dequantize(y), result, is_leaf=is_qarray
    ), state
