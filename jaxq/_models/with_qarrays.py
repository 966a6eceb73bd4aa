"""`with_qarrays`."""

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax

from jaxq import _jax_internals as internals
from jaxq._calibration.statistics import Calibration, check_calibration
from jaxq._formats.format import Format
from jaxq._interpreter.call import open_call, qarrays_of, run_call
from jaxq._interpreter.facts import Facts
from jaxq._interpreter.sites import Event, Handler, Multiply, Phase, Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Conv, Dot
from jaxq._kernels.registry import Implementation, KernelRefusal, check_implementation, is_named
from jaxq._models.activations import RoundActivations, check_activations, settings_for
from jaxq._ops.quantize import cache_format
from jaxq._qarray.qarray import is_cache
from jaxq._trees.conventions import Role, role_of
from jaxq._trees.paths import listed
from jaxq._trees.rules import Rule, Rules, as_entries

P = ParamSpec("P")
Result = TypeVar("Result")

NO_CACHE = (
    "cache= found no keys and values: arrays that are written a part at a time, and multiplied on "
    "the two sides of a softmax. Run the model with its cache, or name that with quantize_cache"
)


def with_qarrays(
    fn: Callable[P, Result],
    *,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    cache: Format | str | None = None,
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
        cache: A format for the keys and values that `fn` keeps in floats, whether it makes them or
            is given them. They are found by how they are written and read, and it is an error if
            there are none. A cache from `quantize_cache` keeps its own format.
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
    options = Options.checked(activations, calibration, cache, implementation)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Result:
        return options.run(fn, args, kwargs, _require_cache)

    return wrapped


def _require_cache(_: Facts) -> None:
    raise ValueError(NO_CACHE)


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `with_qarrays`. It is true if any is set."""

    activations: tuple[Rule | Format | str, ...] | None = None
    calibration: Calibration | None = dataclasses.field(default=None, compare=False)
    cache: Format | None = None
    implementation: Implementation = None
    calibration_id: int = id(None)

    @classmethod
    def checked(
        cls,
        activations: Rules | None,
        calibration: Calibration | None,
        cache: Format | str | None,
        implementation: Implementation,
    ) -> Self:
        check_implementation(implementation)
        check_calibration(calibration)
        check_activations(activations, calibration)
        entries = None if activations is None else tuple(as_entries(activations))
        format = None if cache is None else cache_format(cache)
        return cls(entries, calibration, format, implementation, id(calibration))

    @property
    def names(self) -> str:
        names = "activations", "calibration", "cache", "implementation"
        return " and ".join(f"{name}=" for name in names if getattr(self, name) is not None)

    def __bool__(self) -> bool:
        return bool(self.names)

    def run(self, fn: Any, args: Any, kwargs: Any, without_cache: Callable[[Facts], None]) -> Any:
        """`without_cache` is called if `cache=` finds none."""

        def prepare(survey: Any, facts: Facts) -> Handler:
            if self.cache and not facts.has_cache:
                without_cache(facts)
            return self._handler(call, survey)

        call, token = open_call(fn, args, kwargs), running.set(self)
        try:
            return run_call(call, prepare, cache=self.cache)
        finally:
            running.reset(token)

    def _handler(self, call: Any, survey: Any) -> Handler:
        handler: Handler = Multiply(self.implementation)
        named = str(self.implementation) if is_named(self.implementation) else None
        if self.activations is None and named is None:
            return handler
        weights = qarrays_of(call)
        rounds = [False] * len(weights)
        if self.activations is not None:
            settings = settings_for(weights, self.activations, self.calibration, survey)
            handler = RoundActivations(handler, settings, self.calibration is not None)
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


# Those of the innermost call that is in progress.
running = contextvars.ContextVar[Options | None]("running", default=None)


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
        if w.is_made or site.phase is Phase.BACKWARD:  # as when `grad` is outside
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
        is_matrix = not (w.is_lookup or w.is_made) and self.asked[w.leaves[0]].is_matrix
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
