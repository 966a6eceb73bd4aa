"""One tensor scale for the weights that read one input, which engines join into one matrix."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._formats.format import Format
from jaxq._interpreter.survey import Findings
from jaxq._models.steps import Step
from jaxq._numerics.meshes import replicated
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import leaves_of
from jaxq._trees.conventions import joined_family

# E4M3 block scales span 2**14.8, so a weight this much smaller than another still has room.
_MOST_RATIO = 256


def with_shared_scales(
    steps: Sequence[Step],
    findings: Mapping[int, Findings] | None,
    read: Callable[[Any], Any] = lambda x: x,
) -> list[Step]:
    """A family is what a trace shows to read one input, with whatever engines join by name."""
    families: dict[int, set[int]] = {}
    firsts: dict[Hashable, int] = {}
    for i, step in enumerate(steps):
        if step.quantizes and step.format and step.format.two_level:
            keys = [joined_family(step.leaf.path), *(findings[i].inputs if findings else ())]
            others = (families.get(firsts.setdefault((key, step.format), i), ()) for key in keys)
            family = {i}.union(*others)
            families |= dict.fromkeys(family, family)

    @functools.cache
    def own(i: int) -> jax.Array:
        return _tensor_scale(read(steps[i].leaf.value), steps[i].format, steps[i].axes)

    def shared(i: int) -> jax.Array:
        scales = jnp.stack([own(j) for j in sorted(families[i])])
        return jnp.where(scales <= own(i) * _MOST_RATIO, scales, 0).max()

    return [
        dataclasses.replace(step, tensor_scale=functools.partial(shared, i))
        if len(families.get(i, ())) > 1
        else step
        for i, step in enumerate(steps)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tensor_scale(x: jax.Array, format: Format, axes: Any) -> jax.Array:
    return replicated(leaves_of(quantize(x, format, axis=axes)).tensor_scale).max()
