"""The rounding modes, as ways to put a float32 on a grid."""

import typing

import jax
import jax.numpy as jnp

from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._table import FloatInfo

Rounding = typing.Literal["nearest_even", "nearest_away", "toward_zero", "stochastic"]
ROUNDINGS: tuple[str, ...] = typing.get_args(Rounding)


def check_rounding(rounding: str, *, has_key: bool) -> None:
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}; choose from {', '.join(ROUNDINGS)}")
    if rounding == "stochastic" and not has_key:
        raise ValueError("rounding='stochastic' needs a key; pass key=jax.random.key(0)")
    if rounding != "stochastic" and has_key:
        raise ValueError(f"rounding={rounding!r} uses no key; pass rounding='stochastic' with it")


def round_to_integer(x: jax.Array, rounding: Rounding, noise: jax.Array | None) -> jax.Array:
    """Rounds to a whole float32. `noise` is uniform in [0, 1), for stochastic rounding."""
    if rounding == "nearest_even":
        return jnp.round(x)
    whole = jnp.trunc(x)
    if rounding == "toward_zero":
        return whole
    fraction = jnp.abs(x - whole)
    away = fraction >= 0.5 if noise is None else noise < fraction
    return jnp.where(away, whole + jnp.sign(x), whole)


def round_to_float(
    magnitude: jax.Array, info: FloatInfo, rounding: Rounding, noise: jax.Array | None
) -> jax.Array:
    """Rounds a magnitude within the range of a narrow float type to one of its values."""
    exponent = (f32.to_bits(magnitude) >> f32.MANTISSA_BITS) - f32.BIAS
    step = jnp.maximum(exponent, 1 - info.bias) - info.mantissa_bits
    steps = round_to_integer(magnitude * f32.power_of_two(-step), rounding, noise)
    return steps * f32.power_of_two(step)
