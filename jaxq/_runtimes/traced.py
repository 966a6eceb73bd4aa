"""A model that is traced once, to be translated and then to be compared with its file."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxq import _jax_internals as internals
from jaxq._interpreter.replay import replay
from jaxq._interpreter.sites import Handler, Multiply
from jaxq._interpreter.survey import survey, trace_on_floats
from jaxq._interpreter.weight import is_weight
from jaxq._models.activations import RoundActivations, Setting, settings_for
from jaxq._models.with_qarrays import Options
from jaxq._qarray.qarray import is_cache, is_qarray
from jaxq._runtimes.products import check_activation_rule
from jaxq._trees.paths import check_parameters, flatten
from jaxq._trees.rules import Rule


class Traced:
    """`fn(tree, *args)`, on floats.

    Attributes:
        jaxpr: It takes the tree's arrays, and then the leaves of `args`.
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
        self.jaxpr = trace_on_floats(fn, leaves, structure, arrays, *args)
        if not self.jaxpr.out_avals:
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
            return [y.floats() if is_weight(y) else y for y in results]

        return jax.jit(run)(self._arrays, inputs)


def _has_16_bit_floats(closed: Any) -> bool:
    jaxpr = internals.open_jaxpr(closed)[0]
    values = *jaxpr.invars, *(y for eqn in jaxpr.eqns for y in eqn.outvars)
    bodies = (body for eqn in jaxpr.eqns for _, body in internals.bodies_of(eqn))
    is_narrow = (str(getattr(x.aval, "dtype", "")).endswith("float16") for x in values)
    return any(is_narrow) or any(map(_has_16_bit_floats, bodies))
