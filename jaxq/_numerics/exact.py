"""Float32 arithmetic that XLA performs as written, eagerly and under `jit`, on every device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

from jaxq._numerics.meshes import match_varying_axes
from jaxq.dtypes import _float32 as f32

_Elementwise = Callable[..., jax.Array]
_LEADING_ONE = 1 << f32.MANTISSA_BITS
_MAX_EXPONENT = f32.INF >> f32.MANTISSA_BITS


def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Correctly rounded on every device. Subnormals count as zeros, as they do on a CPU."""
    return _divide(jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32))


def flushed(x: jax.Array) -> jax.Array:
    """Makes subnormals zero on an accelerator, as the arithmetic that follows does on a CPU."""
    return _flush(x)


def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
    """A product that is rounded on its own, whatever comes before and after it."""
    return f32.unfused(f32.opaque(x) * f32.opaque(y))


def rounded(dtype: DTypeLike, x: ArrayLike) -> jax.Array:
    """Float32 `x` rounded to `dtype`. After one operation, that equals computing in `dtype`."""
    x = f32.unfused(jnp.asarray(x, jnp.float32))
    return x if dtype == jnp.float32 else f32.widen(x.astype(dtype))


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clips to the finite range of `dtype`, keeping NaN and subnormals."""
    largest = min(float(jnp.finfo(dtype).max), f32.LARGEST)
    # Two comparisons would become a float minimum and maximum, which flush subnormals.
    bound = f32.from_bits(f32.to_bits(x) & f32.SIGN | int(np.float32(largest).view(np.int32)))
    return jnp.where(jnp.abs(x) > largest, bound, x)


def divide_by_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x / 2**exponent, for |exponent| <= 127 and finite x, which may be subnormal.

    A result below 2**-126 is only known to be that small.
    """
    magnitude, shift = f32.magnitude_bits(x), exponent << f32.MANTISSA_BITS
    overflow = f32.INF + jnp.minimum(shift, 0)
    moved = jnp.minimum(jnp.maximum(magnitude, shift), overflow) - shift
    # Moving a subnormal's exponent gave it a leading one. This takes that off, and is only
    # smaller than `moved` if x was subnormal. A TPU has no unsigned minimum.
    leading_one = f32.from_bits(jnp.where(shift < 0, (1 << f32.MANTISSA_BITS) - shift, 0))
    bits = jnp.minimum(moved, f32.to_bits(2 * f32.from_bits(moved) - leading_one))
    return f32.from_bits(bits | (f32.to_bits(x) & f32.SIGN))


def multiply_by_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """x * 2**exponent, for |exponent| <= 127 and an element x. The result may be subnormal."""
    halved = jnp.where(exponent < -126, x * 0.5, x)
    normal = halved * f32.power_of_two(jnp.maximum(exponent, -126))
    units = jnp.abs(x) * f32.power_of_two(jnp.minimum(exponent, -100) + 149)
    # `units` counts the smallest subnormal. Adding 2**23 rounds it, since Triton has no `round`.
    count = f32.to_bits(units + 2.0**f32.MANTISSA_BITS) - (f32.BIAS + 23 << f32.MANTISSA_BITS)
    subnormal = f32.from_bits(count | (f32.to_bits(x) & f32.SIGN))
    return jnp.where(jnp.abs(normal) < f32.SMALLEST_NORMAL, subnormal, normal)


@functools.partial(jax.jit, static_argnums=2)  # traced once for each shape
def rounded_quotient(
    x: jax.Array, y: jax.Array, reciprocal: Callable[[jax.Array], jax.Array] = jnp.reciprocal
) -> jax.Array:
    """`divide` for accelerators, whose own is inexact. `reciprocal` may be off by up to 2**-18."""
    x_bits, y_bits = f32.to_bits(x), f32.to_bits(y)
    top, bottom = (bits & f32.MANTISSA | _LEADING_ONE for bits in (x_bits, y_bits))
    x_exponent, y_exponent = (
        bits >> f32.MANTISSA_BITS & _MAX_EXPONENT for bits in (x_bits, y_bits)
    )
    shift = (top < bottom).astype(jnp.int32)
    mantissa = _nearest_ratio(top << shift, bottom, reciprocal(bottom.astype(jnp.float32)))
    exponent = x_exponent - y_exponent + f32.BIAS - shift
    bits = exponent << f32.MANTISSA_BITS | mantissa & f32.MANTISSA

    is_zero = (x_exponent == 0) | (y_exponent == _MAX_EXPONENT)
    is_inf = (x_exponent == _MAX_EXPONENT) | (y_exponent == 0)
    bits = jnp.where(is_zero | (exponent <= 0), 0, bits)
    bits = (
        jnp.where(is_inf | (exponent >= _MAX_EXPONENT), f32.INF, bits)
        | (x_bits ^ y_bits) & f32.SIGN
    )
    return f32.from_bits(jnp.where(is_zero & is_inf | jnp.isnan(x) | jnp.isnan(y), f32.NAN, bits))


def _nearest_ratio(top: jax.Array, bottom: jax.Array, inverse: jax.Array) -> jax.Array:
    """The integer nearest to top * 2**23 / bottom, which is never a tie and never 2**24."""
    guess = (top.astype(jnp.float32) * (inverse * _LEADING_ONE)).astype(jnp.int32)
    # Both terms wrap around. Their difference is small, so it is exact all the same.
    remainder = (top << f32.MANTISSA_BITS) - guess * bottom
    step = jnp.floor(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    return guess + step + (2 * (remainder - step * bottom) > bottom)


def _divide_on_cpu(x: jax.Array, y: jax.Array) -> jax.Array:
    """XLA turns a constant or broadcast divisor into a reciprocal."""
    if x.ndim == 0:  # a constant x would fold the select away, and expose y
        return f32.opaque(x) / f32.opaque(y)
    return f32.opaque(x) / jnp.where(x == x, y, x)


def _without_subnormals(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < f32.SMALLEST_NORMAL, x * 0, x)


def _by_platform(
    name: str, plain: _Elementwise, cpu: _Elementwise, other: _Elementwise
) -> _Elementwise:
    """An elementwise primitive that lowers to `cpu` on a CPU, and to `other` elsewhere.

    `plain` gives its type and derivatives. `lax.platform_dependent` would trace both forms, and
    so double the time to trace a quantizer.
    """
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


_divide = _by_platform("rounded_divide", jnp.divide, _divide_on_cpu, rounded_quotient)
_flush = _by_platform("flush_subnormals", lambda x: x, lambda x: x, _without_subnormals)
