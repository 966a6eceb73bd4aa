"""An elementwise operation with one form for a CPU and another for accelerators.

`lax.platform_dependent` traces both forms, which would double the time to trace a quantizer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxq._numerics.meshes import match_varying_axes

Elementwise = Callable[..., jax.Array]


def by_platform(name: str, plain: Elementwise, cpu: Elementwise, other: Elementwise) -> Elementwise:
    """`plain` gives the result's type and its derivatives. Operands are broadcast."""
    primitive = core.Primitive(name)

    def bind(*operands: jax.Array) -> jax.Array:
        return primitive.bind(*match_varying_axes(operands))

    def run_now(*operands: jax.Array) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(*operands)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        changes = tuple(map(ad.instantiate_zeros, tangents))
        return bind(*primals), jax.jvp(plain, tuple(primals), changes)[1]

    def batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
        pairs = list(zip(operands, axes, strict=True))
        rank = max(x.ndim + (axis is None) for x, axis in pairs)

        def aligned(x: jax.Array, axis: int) -> jax.Array:
            return jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 1 + rank - x.ndim))

        return bind(*(x if axis is None else aligned(x, axis) for x, axis in pairs)), 0

    compiled = jax.jit(bind)
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(lambda *avals: jax.make_jaxpr(plain)(*avals).out_avals[0])
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    lowering = functools.partial(mlir.lower_fun, multiple_results=False)
    mlir.register_lowering(primitive, lowering(other))
    mlir.register_lowering(primitive, lowering(cpu), "cpu")
    return bind
