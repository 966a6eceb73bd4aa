"""`quantize_model`: a subclass for each module, whose methods run under `with_qarrays`."""

import copy
import dataclasses
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxq._calibration.statistics import Calibration
from jaxq._formats.format import Format
from jaxq._interpreter.facts import Facts, StandIns, stand_ins
from jaxq._kernels.registry import Implementation
from jaxq._models.quantize_cache import with_narrow_keys_and_values
from jaxq._models.quantize_tree import quantize_tree
from jaxq._models.with_qarrays import NO_CACHE, Options, running
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import is_cache, is_qarray
from jaxq._trees.paths import flatten, is_flax_instance
from jaxq._trees.rules import Rule, Rules

Model = TypeVar("Model")
_Check = Callable[[Facts], None]

_FRAMEWORKS = "flax.nnx", "flax.linen", "equinox"
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def quantize_model(
    model: Model,
    rules: Rules | None = None,
    *,
    trace: Callable[[Model], Any] | None = None,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    cache: Format | str | None = None,
    implementation: Implementation = None,
) -> Model:
    """A copy of an NNX, Linen or Equinox module that runs on QArrays, with no wrapping.

    It is an instance of the model's class, so a sampler or a trainer takes it as it took the float
    model. Each method runs under `with_qarrays`, as do those of its submodules.

    Args:
        model: The module. It is not changed, and nor is its class. If it is quantized already,
            it keeps the options that are not given again, and `"none"` takes away `activations`
            or `cache`.
        rules: As in `quantize_tree`. Without them it runs the QArrays that it has, as from `fit`
            or `load`. A Linen module holds no weights: quantize its variables with `quantize_tree`.
        trace: A function of the model that runs it, to see which axes each weight contracts.
        activations: As in `with_qarrays`.
        calibration: Likewise.
        cache: Likewise. The keys and values that an `init_cache` method returns are narrow too.
        implementation: Likewise.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxq
    >>> layer, x = jaxq.quantize_model(nn.Dense(2)), jnp.ones(64)
    >>> variables = jaxq.quantize_tree(layer.init(jax.random.key(0), x), "int4-g32")
    >>> isinstance(layer, nn.Dense), layer.apply(variables, x).shape
    (True, (2,))
    """
    given: dict[str, Any] = {"activations": activations, "calibration": calibration, "cache": cache}
    given["implementation"] = implementation
    earlier = _ROLES[type(model)].options if type(model) in _ROLES else Options()
    dropped = [k for k in ("activations", "cache") if given[k] == "none"]
    dropped += ["calibration"] * ("activations" in dropped and calibration is None)
    given = {k: getattr(earlier, k) if x is None else x for k, x in given.items()}
    options = Options.checked(**(given | dict.fromkeys(dropped)))
    if (framework := _framework_of(model)) is None:
        raise TypeError(
            f"quantize_model takes an NNX, Linen or Equinox module, got {type(model).__name__}; "
            "for anything else, use quantize_tree on the weights and with_qarrays on the function"
        )
    if _is_linen(model):
        if rules is not None or trace is not None:
            raise ValueError(
                "a Linen module holds no weights; give rules and trace to "
                "quantize_tree(variables, ...), and its result to this module's apply"
            )
        return _become(_linen_copy(model), options)
    if rules is None and trace is not None:
        raise ValueError("trace= finds the axes to quantize along; pass rules too, such as 'int8'")
    leaves, structure = flatten(
        model if rules is None else quantize_tree(model, rules, trace=trace)
    )
    if options.cache is None and not any(is_qarray(leaf.value) for leaf in leaves):
        raise ValueError(f"this {type(model).__name__} has no QArray; pass rules, such as 'int8'")
    values = (x.value for x in leaves)
    if "cache" in dropped:
        values = (dequantize(x) if is_cache(x) else x for x in values)
    result = structure.unflatten(values)
    _adopt_submodules(result, framework, options)
    _narrow_cache_variables(result, options)
    return _become(result, options)


def _framework_of(x: Any) -> type | None:
    """The `Module` that it is an instance of."""
    names = (name for name in _FRAMEWORKS if is_flax_instance(x, name, "Module"))
    return next((sys.modules[name].Module for name in names), None)


def _is_linen(x: Any) -> bool:
    return is_flax_instance(x, "flax.linen", "Module")


def _holds_qarrays(tree: Any) -> bool:
    return any(map(is_qarray, jax.tree.leaves(tree, is_leaf=is_qarray)))


def _narrow_cache_variables(module: Any, options: Options) -> None:
    """Before the first call, which may be a step of a loop, whose state cannot change its type."""
    if options.cache and is_flax_instance(module, "flax.nnx", "Module"):
        from flax import nnx

        nnx.update(module, with_narrow_keys_and_values(nnx.state(module, nnx.Cache), options.cache))


def _adopt_submodules(module: Any, framework: type, options: Options) -> None:
    def is_leaf(x: Any) -> bool:
        return is_qarray(x) or (x is not module and isinstance(x, framework))

    for child in jax.tree.leaves(module, is_leaf=is_leaf):
        if isinstance(child, framework) and _holds_qarrays(child):
            _adopt_submodules(child, framework, options)
            _adopt(child, options)


def _adopt(child: Any, options: Options) -> None:
    """A container stays as it is, and so does a model that has options of its own."""
    role = _ROLES.get(type(child))
    if not hasattr(child, "__setitem__") and not (role and role.is_root and role.options):
        _become(child, options, is_root=False)


@dataclasses.dataclass(frozen=True)
class _Role:
    """What a subclass is for."""

    base: type
    framework: type
    options: Options
    is_root: bool

    def call(self, fn: Any, args: Any, kwargs: Any, check: _Check) -> Any:
        """`fn(*args, **kwargs)`, under `with_qarrays` if that changes anything."""
        has_options = self.is_root and self.options
        if self.is_in_a_trace() or not (has_options or _holds_qarrays((args, kwargs))):
            return fn(*args, **kwargs)
        if self.options.activations is not None and not _holds_qarrays((args, kwargs)):
            raise ValueError(
                f"this {self.base.__name__} has activations=, but its weights are floats; pass "
                "quantized weights, or run the floats in the model that it was made from"
            )
        names_paths = any(isinstance(x, Rule) for x in self.options.activations or ())
        if not self.is_root and (names_paths or self.options.calibration is not None):
            raise ValueError(
                f"this {self.base.__name__} is part of a model whose activations= or calibration= "
                "go by paths from its root, so it cannot run alone; call it from a method of the "
                "model that needs no values, or give activations= one format"
            )
        return self.options.run(fn, args, kwargs, check)

    def is_in_a_trace(self) -> bool:
        """Whether jaxq is tracing with floats for the QArrays, as in a call between methods."""
        if stand_ins.value is StandIns.REPLAYED and self.options not in (Options(), running.get()):
            raise ValueError(
                f"this {self.base.__name__} has {self.options.names} from quantize_model, but it "
                "runs inside another quantized model or wrapped function, whose options hold for "
                "all of it; give this one none, or the outer one the same, if it takes them"
            )
        return stand_ins.value is not None

    def check_for(self, method: str) -> _Check:
        """Only the model's main call is expected to have a cache."""
        return expect_cache if self.is_root and method == "__call__" else lambda facts: None


def expect_cache(facts: Facts) -> None:
    """For a model with `cache=` that is called without one."""
    if not facts.has_attention:
        raise ValueError(NO_CACHE)
    warnings.warn(f"{NO_CACHE}. That is as it should be in training or scoring", stacklevel=2)


_ROLES: dict[type, _Role] = {}


def options_of(model: Any) -> Options:
    """Those that `quantize_model` gave it, if any."""
    return _ROLES[type(model)].options if type(model) in _ROLES else Options()


def _become(module: Model, options: Options, is_root: bool = True) -> Model:
    base = _ROLES[type(module)].base if type(module) in _ROLES else type(module)
    role = _Role(base, _framework_of(module) or object, options, is_root or not options)
    object.__setattr__(module, "__class__", _subclass(role))
    return module


@functools.cache  # so that models made alike have one structure, and share compiled code
def _subclass(role: _Role) -> type:
    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return _new, (role,), *super(cls, self).__reduce_ex__(max(protocol, 2))[2:]

    base, is_linen = role.base, role.framework.__module__.startswith("flax.linen")
    wrap = _linen_method if is_linen else _method
    members: dict[str, Any] = {name: wrap(role, name, fn) for name, fn in _methods(role)}
    members |= _linen_members(role) if is_linen else {}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = _not_for_linen(__reduce_ex__)
    cls: Any = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))
    _ROLES[cls] = role
    return cls


def _new(role: _Role) -> Any:
    return object.__new__(_subclass(role))


def _methods(role: _Role) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The model's own, as functions of `self`. A dataclass field's default is no method."""
    others = {*dir(role.framework), *getattr(role.base, "__dataclass_fields__", ())}
    for name in dir(role.base):
        member = inspect.getattr_static(role.base, name)
        is_method = callable(member) and hasattr(type(member), "__get__")
        is_own = name == "__call__" or not (name in others or name.startswith("__"))
        if not (is_method and is_own) or isinstance(member, staticmethod | type):
            continue
        if not inspect.isgeneratorfunction(inspect.unwrap(member)):
            yield name, member if inspect.isfunction(member) else _unbound(member)


def _unbound(member: Any) -> Callable[..., Any]:
    """For a method that a decorator such as `nnx.jit` made into an object."""

    def function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(self, type(self))(*args, **kwargs)

    return functools.wraps(member, updated=())(function)


def _traced_if_possible(run: Any, fn: Any, args: Any, kwargs: Any, check: _Check) -> Any:
    try:
        return run(fn, args, kwargs, check)
    except _NEEDS_VALUES:  # as a Python loop that stops at a token does; it calls other methods
        if stand_ins.value is not None:
            raise
        return fn(*args, **kwargs)


def _method(role: _Role, name: str, fn: Any, run: Any = None) -> Callable[..., Any]:
    @functools.wraps(fn)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = _traced_if_possible(run or role.call, fn, args, kwargs, role.check_for(name))
        if name == "init_cache" and role.options.cache:
            _narrow_cache_variables(args[0], role.options)
            return with_narrow_keys_and_values(result, role.options.cache)
        return result

    return method


def _not_for_linen(fn: Any) -> Any:
    """As `nn.nowrap` does. The method that it calls has Linen's wrapper already."""
    fn.nowrap = True
    return fn


def _linen_copy(model: Any) -> Any:
    return model.clone(parent=model.parent) if model.scope is None else copy.copy(model)


def _linen_method(role: _Role, name: str, fn: Any) -> Callable[..., Any]:
    """A bound module's variables are in its scope, which Linen lifts as it does for `nn.jit`."""
    from flax.core import lift
    from flax.linen.transforms import lift_transform

    def run(fn: Any, args: Any, kwargs: Any, check: _Check) -> Any:
        self = args[0]
        if self.scope is None or self.is_initializing() or hasattr(fn, "nowrap"):
            is_plain = self.scope is not None or not _holds_qarrays((args, kwargs))
            return fn(*args, **kwargs) if is_plain else role.call(fn, args, kwargs, check)
        if role.is_in_a_trace():
            return fn(*args, **kwargs)
        if not (role.is_root and role.options) and not _holds_qarrays(
            (self.variables, args, kwargs)
        ):
            return fn(*args, **kwargs)

        def transform(on_scopes: Any) -> Any:
            def packed(
                to_scopes: Any, repack: Any, variables: Any, rngs: Any, *a: Any, **k: Any
            ) -> Any:
                count = len(variables[0])

                def pure(*given: Any, **options: Any) -> Any:  # an argument's paths start at it
                    scopes = to_scopes((given[:count],), rngs)
                    return on_scopes(scopes, *given[count:], **options), repack(scopes)

                return role.call(pure, (*variables[0], *a), k, check)

            return lift.pack(packed, (True,), (True,), (True,), enable_kwargs=True)

        return lift_transform(transform, fn)(*args, **kwargs)

    return _not_for_linen(_method(role, name, fn, run))


def _linen_members(role: _Role) -> dict[str, Any]:
    base: Any = role.base

    @functools.wraps(base.apply)
    def apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        method = kwargs.get("method") or "__call__"
        check = role.check_for(getattr(method, "__name__", method))
        return _traced_if_possible(role.call, base.apply, (self, variables, *args), kwargs, check)

    def param(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """`setup` runs outside any method, and would check the codes' shape."""
        stored = self.get_variable("params", name) if self.scope else None
        if _holds_qarrays(stored):
            return base.param(self, name, lambda _: stored, unbox=kwargs.get("unbox", True))
        return base.param(self, name, *args, **kwargs)

    def setup(self: Any) -> None:
        base.setup(self)
        if stand_ins.value is None and _holds_qarrays(self.variables):
            for child in jax.tree.leaves(list(vars(self).values())):
                if _is_linen(child) and child.parent is self:
                    _adopt(child, role.options)

    members = {"apply": _not_for_linen(apply), "param": _not_for_linen(param), "setup": setup}
    return members | {"__eq__": base.__eq__, "__hash__": base.__hash__}
