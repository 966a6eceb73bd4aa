"""The division that accelerators get, run on a CPU with a reciprocal that is wrong on purpose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_bits, normal, sampled

import jaxq
from jaxq._numerics import exact
from jaxq._numerics.exact import rounded_quotient

EVERY_MANTISSA = (np.arange(1 << 23, dtype=np.int32) | 127 << 23).view(np.float32)


@functools.cache
def off_by(ulps):
    """A GPU's reciprocal is within 1 ulp. This one is within `ulps`, by a hash of its input."""

    def reciprocal(y):
        noise = lax.bitcast_convert_type(y, jnp.uint32) * np.uint32(2654435761) >> 16
        bits = lax.bitcast_convert_type(1 / y, jnp.int32) + noise.astype(jnp.int32) % (2 * ulps + 1)
        return lax.bitcast_convert_type(bits - ulps, jnp.float32)

    return reciprocal


def check(x, y, ulps=30):
    def flushed(x):
        return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x)

    with np.errstate(all="ignore"):
        expected = np.float32(flushed(np.float64(flushed(x)) / flushed(y)))
    actual = np.asarray(rounded_quotient(x, y, off_by(ulps)))
    same = actual.view(np.int32) == expected.view(np.int32)
    assert (same | np.isnan(actual) & np.isnan(expected)).all()


@pytest.mark.parametrize("other", sampled([127, 7, 448, 6, 255, 15, 2688, 1, 2 - 2.0**-23], 9))
def test_every_mantissa_on_either_side(other):
    check(EVERY_MANTISSA, np.float32(other))
    check(np.float32(other), EVERY_MANTISSA)


@pytest.mark.parametrize("ulps", sampled([30, 1, 0], 3))
def test_quotients_nearest_to_a_tie_for_every_odd_divisor(ulps):
    """x * 2**24 is one away from an odd multiple of y, so x / y is within 2**-48 of a midpoint."""
    y = np.arange((1 << 23) + 1, 1 << 24, 2)
    inverse = np.ones_like(y)
    for _ in range(24):  # of 2**24, modulo y
        inverse = (inverse + y * (inverse & 1)) >> 1
    for x in (inverse + y, 2 * y - inverse):
        x, fits = np.float32(x), np.float32(x) == x
        check(x[fits], np.float32(y[fits]), ulps)
        shortcut = np.asarray(x * off_by(ulps)(jnp.float32(y)))
        assert np.mean(shortcut != x / np.float32(y)) > 0.2


def test_every_pair_of_exponents_and_special_values():
    mantissas = np.array([0, 1, 0x400000, 0x7FFFFF], np.uint32)
    x = (np.arange(512, dtype=np.uint32)[:, None] << 23 | mantissas).view(np.float32).ravel()
    check(x[:, None], x)


def test_random_bits():
    check(*np.random.default_rng(0).integers(0, 1 << 32, (2, 1 << 22), np.uint32).view(np.float32))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    jax.clear_caches()
    inexact = functools.partial(rounded_quotient, reciprocal=off_by(2))
    monkeypatch.setattr(
        exact, "_divide", exact._by_platform("divide", jnp.divide, inexact, inexact)
    )
    monkeypatch.setattr(exact, "_flush", exact._without_subnormals)
    yield
    jax.clear_caches()


@pytest.mark.thorough
def test_quantizers_and_derivatives_do_not_change(request):
    x = normal(256, 128) * np.exp2(np.linspace(-140, 120, 256, dtype=np.float32))[:, None]
    formats = ["int8", "uint4-g32-asym-f16", "fp8", "nvfp4", "nf4-g64"]

    def results():
        gradients = jax.grad(lambda *xy: exact.divide(*xy).sum(), (0, 1))(x[140], x[141, :1])
        return [jaxq.quantize(x, format) for format in formats], gradients

    expected = results()
    request.getfixturevalue("as_on_a_gpu")
    actual = results()
    assert_same_bits(actual[0], expected[0])
    assert_close(actual[1], expected[1])


def test_only_a_cpu_gets_its_own_division():
    traced = jax.jit(exact.divide).trace(normal(4), normal(4))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("rounded_quotient" in text) == (platform != "cpu")


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (1, 0)])
def test_mapped_operands_broadcast(axes):
    x, y = normal(3, 3, 3), normal(3, seed=1)
    expected = np.stack(
        [(x[:, i] if axes[0] else x) / (y if axes[1] is None else y[i]) for i in range(3)]
    )
    assert_same_bits(jax.vmap(exact.divide, axes)(x, y), expected)
