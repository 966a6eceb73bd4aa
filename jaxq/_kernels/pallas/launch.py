"""Runs a pure function of tiles over a grid, on a TPU or through Triton.

The launchers deal with ragged edges, orientation and runs of bytes, so that one body serves both.
A body sees integers as int32, and zeros beyond an array's edge.
"""

import jax
from jax.experimental import pallas as pl

from jaxq._kernels.pallas.backends import Backend, Program
from jaxq._numerics.meshes import match_varying_axes, varying_as


def launch(backend: Backend, program: Program, name: str) -> list[jax.Array]:
    if backend.name == "tpu":
        from jaxq._kernels.pallas.on_tpu import as_kernel
    else:
        from jaxq._kernels.pallas.on_triton import as_kernel
    arrays = match_varying_axes([tiled.array for tiled in program.inputs])
    kernel, options = as_kernel(program)
    out_shape = [varying_as(arrays[0], tiled.array) for tiled in program.outputs]
    call = pl.pallas_call(kernel, out_shape, interpret=backend.interpret, name=name, **options)
    return call(*arrays)
