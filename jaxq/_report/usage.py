"""Finds where a model takes each QArray as it is, and where it needs floats."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxq._qarray.qarray import is_qarray
from jaxq._transforms.interpreter import replay
from jaxq._transforms.paths import flatten
from jaxq._transforms.taps import Tap, Tapped
from jaxq._transforms.tracing import traced_on_arrays


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Usage(Tap):
    consumed_by: set[str] = dataclasses.field(default_factory=set)
    fallbacks: set[str] = dataclasses.field(default_factory=set)

    def used(self, operation: str, *, quantized: bool) -> None:
        (self.consumed_by if quantized else self.fallbacks).add(operation)


def trace_usage(qtree: Any, trace: Callable[[Any], Any]) -> list[Usage]:
    """One for each array. It comes from the interpreter itself, and nothing is computed."""
    leaves, structure = flatten(qtree)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    usage = [Usage() for _ in arrays]
    jaxpr = traced_on_arrays(trace, leaves, structure, arrays)

    def run(*values: Any) -> None:
        operands = [t.attach(x) if is_qarray(x) else x for t, x in zip(usage, values, strict=True)]
        untouched = set(map(id, operands))
        for y in replay(jaxpr, *operands):
            if isinstance(y, Tapped) and is_qarray(y.weight) and id(y) not in untouched:
                y.tap.used("return", quantized=False)

    jax.eval_shape(run, *arrays.values())
    return usage
