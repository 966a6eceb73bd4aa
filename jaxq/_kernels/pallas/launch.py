"""Runs a pure function of tiles over a grid, on a TPU or through Triton.

The launchers deal with ragged edges, orientation and runs of bytes, so that one body serves both.
A body sees integers as int32, and zeros beyond an array's edge.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxq._kernels.pallas import on_tpu, on_triton
from jaxq._kernels.pallas.backends import Backend
from jaxq._kernels.pallas.tiled import Program


def launch(backend: Backend, program: Program, name: str) -> list[jax.Array]:
    arrays, result_type = alike([tiled.array for tiled in program.inputs])
    kernel, options = (on_tpu if backend.name == "tpu" else on_triton).as_kernel(program)
    out_shape = [result_type(tiled.array) for tiled in program.outputs]
    call = pl.pallas_call(kernel, out_shape, interpret=backend.interpret, name=name, **options)
    return call(*arrays)


def alike(arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Callable[[Any], Any]]:
    """Under `shard_map`, a kernel's operands and results must all vary over the same axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    cast = [
        lax.pcast(x, tuple(every - axes), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]
    kind = jax.typeof(cast[0]).manual_axis_type
    return cast, lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=kind)
