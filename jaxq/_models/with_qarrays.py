"""`with_qarrays`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from jaxq import _jax_internals as internals
from jaxq._calibration.statistics import Calibration, check_calibration
from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._interpreter.sites import Event, Handler, Multiply, Phase, Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Conv, Dot
from jaxq._kernels.registry import Implementation, KernelRefusal, check_implementation, is_named
from jaxq._models.activations import RoundActivations, check_activations, settings_for
from jaxq._qarray.qarray import is_cache
from jaxq._trees.conventions import Role, role_of
from jaxq._trees.paths import listed
from jaxq._trees.rules import Rules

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
    so flags stay static. A QArray that `fn` returns unchanged is still a QArray, and so is a
    cache from `quantize_cache` that it writes into.

    NNX objects among the arguments keep the state that the call changes. As with any NNX code,
    compile such a call with `nnx.jit`, since `jax.jit` hands the function a copy.

    Args:
        fn: A function, such as `model.apply`, or a callable module. It is traced as by `jax.jit`.
        activations: A format, or rules over the QArrays' paths, for what each one is multiplied
            by. Scales are chosen at each call: one per token, or as the format's block says.
            Gradients pass straight through.
        calibration: From `calibrate`, to give the activations at each use of each matrix one
            fixed scale instead.
        implementation: As in `matmul`, for every matmul with a QArray.

    Where an option cannot apply, a warning names the weight.

    >>> import jax, jax.numpy as jnp, jaxq
    >>> params = jaxq.quantize_tree({"kernel": jnp.full((32, 2), 1.5)}, "mxfp4")
    >>> jax.jit(jaxq.with_qarrays(lambda p, x: x @ p["kernel"]))(params, jnp.ones(32))
    Array([48., 48.], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(
            f"with_qarrays needs a function, such as model.apply, got {type(fn).__name__}"
        )

    check_implementation(implementation)
    check_calibration(calibration)
    check_activations(activations, calibration)

    def handler_for(call: Any, survey: Any) -> Handler:
        handler: Handler = Multiply(implementation)
        named = str(implementation) if is_named(implementation) else None
        if activations is None and named is None:
            return handler
        weights = qarrays_of(call)
        rounds = [False] * len(weights)
        if activations is not None:
            settings = settings_for(weights, activations, calibration, survey)
            handler = RoundActivations(handler, settings, calibration is not None)
            rounds = [setting.rule is not None for setting in settings]
        asked = tuple(
            _Asked(
                repr(leaf.path or leaf.value),
                role_of(leaf) is Role.WEIGHT and not is_cache(leaf.value),
                is_rounded,
            )
            for leaf, is_rounded in zip(weights, rounds, strict=True)
        )
        return _ExplainOptions(handler, named, asked)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = open_call(fn, args, kwargs)
        return run_call(call, functools.partial(handler_for, call))

    return wrapped


class _Asked(NamedTuple):
    name: str
    is_matrix: bool  # unlike an embedding or a bias, which other operations are expected to take
    rounds_activations: bool


@dataclasses.dataclass(frozen=True)
class _ExplainOptions(Handler):
    """Names the weight wherever `activations=` or `implementation=` cannot be honoured."""

    inner: Handler
    implementation: str | None
    asked: tuple[_Asked, ...]

    def labels(self, leaf: int, ndim: int) -> dict[str, Any]:
        return self.inner.labels(leaf, ndim)

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        if site.phase is Phase.BACKWARD:  # as when `grad` is outside
            return self.inner.product(site, x, w)
        if not isinstance(site.op, Dot):
            reason = f"is in a {site.eqn.primitive.name} for which there is no such kernel"
            self._warn(w, reason, activations=not isinstance(site.op, Conv))
        elif not w.is_packed:
            self._warn(w, "is rearranged in a way that breaks its blocks", activations=False)
        try:
            return self.inner.product(site, x, w)
        except KernelRefusal as error:
            raise ValueError(f"{self._paths(w.leaves)}: {error}") from None

    def note(self, event: Event, w: Weight, eqn: internals.Equation) -> None:
        is_matrix = not w.is_lookup and self.asked[w.leaves[0]].is_matrix
        gives_matrix = any(getattr(y, "ndim", 0) > 1 for y in internals.results_of(eqn))
        if event == "lost" and is_matrix and gives_matrix:
            self._warn(w, f"is changed by {eqn.primitive.name}, and is a float array from there")

    def _paths(self, leaves: Sequence[int]) -> str:
        return listed([self.asked[leaf].name for leaf in leaves])

    def _warn(self, w: Weight, reason: str, activations: bool = True) -> None:
        rounded = [leaf for leaf in w.leaves if activations and self.asked[leaf].rounds_activations]
        named = self.implementation is not None
        options = ["activations="] * bool(rounded) + [
            f"implementation={self.implementation!r}"
        ] * named
        if options:
            paths = self._paths(w.leaves if named else rounded)
            warnings.warn(
                f"with_qarrays cannot honour {' or '.join(options)} here: {paths} {reason}",
                stacklevel=2,
            )
