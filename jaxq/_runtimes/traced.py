"""A model that is traced once, to be translated and then to be compared with its file."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import _jax_internals as internals
from jaxq._interpreter.facts import StandIns, primitives_in, stand_ins
from jaxq._interpreter.replay import replay
from jaxq._interpreter.sites import Handler, Multiply
from jaxq._interpreter.survey import survey, trace_on_floats
from jaxq._interpreter.weight import is_weight
from jaxq._models.activations import RoundActivations, Setting, settings_for
from jaxq._models.with_qarrays import Options, running
from jaxq._qarray.qarray import is_cache, is_qarray
from jaxq._runtimes.products import check_activation_rule
from jaxq._trees.paths import Leaf, check_parameters, flatten, is_flax_instance
from jaxq._trees.rules import Rule


class Traced:
    """`fn(tree, *args)`, on floats.

    Attributes:
        jaxpr: It takes the tree's arrays, and then the leaves of `args`.
        output_count: How many of its results are the function's. The rest are an NNX model's state.
        weights: The QArrays, in the order that numbers them.
        settings: For each one's activations, if any are rounded.
        is_static: Whether their scales are.
    """

    def __init__(self, fn: Callable[..., Any], tree: Any, args: Any, options: Options) -> None:
        leaves, structure = flatten(tree)
        check_parameters(leaves)
        arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
        self._arrays, self.is_static = list(arrays.values()), options.calibration is not None
        self.weights = [dataclasses.replace(x, shares=None) for x in leaves if is_qarray(x.value)]
        if any(
            isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves(arrays)
        ):
            raise TypeError("the tree has abstract arrays; export real weights, outside jax.jit")
        if caches := [leaf.path for leaf in self.weights if is_cache(leaf.value)]:
            raise ValueError(f"{caches[0]!r} is a cache; pass it in floats among the inputs")
        self._state = [leaves[i] for i in arrays if _is_state(leaves[i])]

        def with_state(tree: Any, *args: Any) -> tuple[Any, list[Any]]:
            # As under `with_qarrays`, a model from `quantize_model` then refuses other options.
            token = running.set(options)
            try:
                with stand_ins(StandIns.REPLAYED):
                    result = fn(tree, *args)
            finally:
                running.reset(token)
            after = {leaf.keys: leaf.value for leaf in flatten(tree)[0]}
            return result, [jnp.asarray(after.get(x.keys, x.value)) for x in self._state]

        self.jaxpr = trace_on_floats(with_state, leaves, structure, arrays, *args)
        self.output_count = len(self.jaxpr.out_avals) - len(self._state)
        if not self.output_count:
            raise ValueError("the function returns no array, so the file would have no output")
        self.settings: tuple[Setting, ...] = ()
        if options.activations is not None:
            inputs = self.jaxpr.in_avals[len(arrays) :]
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            findings = functools.partial(survey, self.jaxpr, [*self.fixed(Multiply()), *types])
            self.settings = settings_for(
                self.weights, options.activations, options.calibration, findings
            )
        for rule in {setting.rule for setting in self.settings if setting.rule}:
            check_activation_rule(rule, self.is_static)

    @property
    def is_in_float32(self) -> bool:
        return not self.settings and not _has_16_bit_floats(self.jaxpr)

    def check_state(self, results: Sequence[Any], varies: Callable[[Any], bool]) -> None:
        """A file has no state, so each of its calls would start from this one's."""
        for leaf, y in zip(self._state, results[self.output_count :], strict=True):
            if is_flax_instance(leaf.box, "flax.nnx", "RngState"):
                is_count = is_flax_instance(leaf.box, "flax.nnx", "RngCount")
                matters = is_count and "random_bits" in primitives_in(self.jaxpr)
                fix = "call model.eval() first"
            else:
                matters = True
                fix = "call model.eval() first, or pass that state among the inputs and return it"
            if matters and (varies(y) or not np.array_equal(y, leaf.value, equal_nan=True)):
                raise ValueError(f"the call changes {leaf.path!r}, which a file cannot; {fix}")

    def fixed(self, handler: Handler, arrays: Sequence[Any] | None = None) -> list[Any]:
        """The jaxpr's first arguments."""
        numbers, given = iter(range(len(self.weights))), self._arrays if arrays is None else arrays
        return [handler.entered(next(numbers), x) if is_qarray(x) else x for x in given]

    def results(self, inputs: Sequence[Any], formats: Mapping[int, str]) -> list[jax.Array]:
        """As from `with_qarrays`, but with these formats for some weights' activations."""
        settings = tuple(
            setting._replace(rule=Rule("*", formats[i])) if i in formats else setting
            for i, setting in enumerate(self.settings)
        )
        handler = RoundActivations(Multiply(), settings, self.is_static) if settings else Multiply()

        def run(arrays: Sequence[Any], inputs: Sequence[Any]) -> list[jax.Array]:
            results = replay(self.jaxpr, [*self.fixed(handler, arrays), *inputs], handler)
            return [y.floats() if is_weight(y) else y for y in results[: self.output_count]]

        return jax.jit(run)(self._arrays, inputs)


def _is_state(leaf: Leaf) -> bool:
    is_parameter = is_flax_instance(leaf.box, "flax.nnx", "Param") or is_qarray(leaf.value)
    return is_flax_instance(leaf.box, "flax.nnx", "Variable") and not is_parameter


def _has_16_bit_floats(closed: Any) -> bool:
    jaxpr = internals.open_jaxpr(closed)[0]
    values = *jaxpr.invars, *(y for eqn in jaxpr.eqns for y in eqn.outvars)
    bodies = (body for eqn in jaxpr.eqns for _, body in internals.bodies_of(eqn))
    is_narrow = (str(getattr(x.aval, "dtype", "")).endswith("float16") for x in values)
    return any(is_narrow) or any(map(_has_16_bit_floats, bodies))
