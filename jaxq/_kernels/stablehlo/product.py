"""An exported product is the operation on floats, which compilers fuse with the composites."""

from typing import Any

import jax

from jaxq._kernels.operations import Conv, Dot, Problem
from jaxq._kernels.portable import on_floats
from jaxq._kernels.registry import Implementation, choose
from jaxq._kernels.stablehlo.dequantize import dequantize
from jaxq._numerics.by_export import Value, emit
from jaxq._numerics.meshes import shape_of
from jaxq._qarray.qarray import QArray, with_dtype


def exported_product(
    ctx: Any, op: Dot | Conv, x: Value | QArray, w: QArray, implementation: Implementation
) -> Value:
    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        return on_floats(op, x, w).astype(op.dtype)

    platforms = ctx.module_context.platforms
    platform = "cpu" if "cpu" in platforms else platforms[0]
    problem = Problem(op, shape_of(x), shape_of(w), platform, exported=True)
    if implementation is not None:
        choose(problem, implementation)  # a Tuning warns that it does not apply
    x = dequantize(ctx, x) if isinstance(x, QArray) else x
    written = None
    if isinstance(op, Conv):  # IREE is some 50 times slower with any other kernel, or a fused one
        outputs, inputs, *window = op.numbers.rhs_spec
        written = (*window, inputs, outputs)
    return emit(ctx, multiply, x, dequantize(ctx, with_dtype(w, problem.weight_dtype), written))
