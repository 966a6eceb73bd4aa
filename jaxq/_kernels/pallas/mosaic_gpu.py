"""Launches a kernel in Mosaic GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from jaxq._kernels.pallas.backends import Backend
from jaxq._numerics.meshes import match_varying_axes, varying_as

plgpu: Any = mosaic_gpu  # the type checker also sees JAX 0.10, which lacks some of its names


def launch(
    backend: Backend,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    grid: Sequence[int],
    scratch: Sequence[Any] = (),
    **options: Any,
) -> Sequence[jax.Array]:
    """Calls `kernel(place, *refs)` at each place in the grid, with the last axis fastest."""

    def at_place(*refs: Any) -> None:
        index, place = lax.axis_index("block"), []
        for length in map(jnp.int32, reversed(grid)):
            place.append(lax.rem(index, length))
            index = lax.div(index, length)
        kernel(place[::-1], *jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])

    leaves, tree = jax.tree.flatten(inputs)
    leaves = match_varying_axes(leaves)
    return plgpu.kernel(
        at_place,
        out_type=tuple(varying_as(leaves[0], output) for output in outputs),
        scratch_types=list(scratch),
        grid=(math.prod(grid),),  # only CUDA's first axis can be long
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend.interpret else None,
        **options,
    )(*leaves)
