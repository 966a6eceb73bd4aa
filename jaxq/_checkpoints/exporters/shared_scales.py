"""One NVFP4 tensor scale for the weights that vLLM joins."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._checkpoints.exporters.hf_modules import joined_family
from jaxq._checkpoints.tensor import Tensor
from jaxq._models.steps import Step
from jaxq._qarray import structure


@dataclasses.dataclass(frozen=True)
class _JoinedStep(Step):
    peak: Callable[[], jax.Array] = dataclasses.field(kw_only=True)

    def apply(self, key: jax.Array | None = None) -> Any:
        """One more row, which holds the largest magnitude of them all, sets the tensor scale."""
        x = self.leaf.value
        if not isinstance(x, jax.core.Tracer):
            x = jnp.pad(x, [(0, 1), (0, 0)], constant_values=self.peak().astype(x.dtype))
        q = Step(dataclasses.replace(self.leaf, value=x), self.kind, self.rule).apply(key)
        return structure.slice_axis(q, 0, 0, self.leaf.value.shape[0])


def with_shared_scales(steps: list[Step]) -> list[Step]:
    families = collections.defaultdict(list)
    for index, step in enumerate(steps):
        if step.quantizes and step.format and step.format.two_level:
            families[joined_family(step.leaf.path)].append(index)
    shared = list(steps)
    for family in families.values():
        peak = functools.cache(functools.partial(_peak, [steps[i].leaf.value for i in family]))
        for i in family if len(family) > 1 else ():
            shared[i] = _JoinedStep(steps[i].leaf, steps[i].kind, steps[i].rule, peak=peak)
    return shared


def _peak(weights: list[Tensor]) -> jax.Array:
    return jnp.asarray(max(float(jnp.abs(weight.read()).max(initial=0)) for weight in weights))
