"""Each rule gives what its primitive gives on floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_stays_packed, normal, sampled

import jaxq
from jaxq import with_qarrays

pytestmark = pytest.mark.unoptimized


def assert_as_on_floats(fn, *args, tolerance=0):
    expected = jax.jit(fn)(*jaxq.dequantize(args))
    assert_close(jax.jit(with_qarrays(fn))(*args), expected, tolerance)


@pytest.mark.parametrize(
    "index",
    sampled([np.int8(100), np.int8(-3), np.uint8(200), np.int16(290), np.uint32(4e9)]),
    ids=repr,
)
def test_indices_of_every_dtype(index):
    def fn(w, i):
        rows = lax.dynamic_slice(
            w, (i, np.zeros((), i.dtype)), (2, 32), allow_negative_indices=False
        )
        return rows, w[i], jnp.take(w, i[None], 0, mode="clip"), w.T[:, i]

    assert_as_on_floats(fn, jaxq.quantize(normal(300, 32), "int4-g4", axis=0), index)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "bfloat16", "float32"),
        ("float32", "float16", "bfloat16", "float32"),
        ("bfloat16", "float32"),
        ("float16", "bfloat16", "float16"),
        ("float32", "float8_e4m3fn", "float32"),
    ],
    ids="-".join,
)
@pytest.mark.optimized
def test_every_cast_in_a_chain_rounds(dtypes):
    q = jaxq.quantize(normal(64, 8).astype(dtypes[0]), "int8", axis=0)
    expected = np.asarray(q)
    for dtype in dtypes:
        expected = expected.astype(dtype)

    def fn(w):
        for dtype in dtypes:
            w = w.astype(dtype)
        return w, w[np.array([3, 1])], jnp.eye(64, dtype=w.dtype)[:1] @ w

    results = expected, expected[[3, 1]], expected[:1]
    assert_close(jax.jit(with_qarrays(fn))(q), results, 0)


def test_a_loop_whose_examples_stop_at_different_times():
    def fn(x, w):
        def power(x, count):
            return lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ w), x)

        return jax.vmap(power)(x, jnp.array([0, 3, 1]))

    args = normal(3, 32), jaxq.quantize(normal(32, 32, seed=1) / 6, "int4-g16", axis=0)
    assert_as_on_floats(fn, *args, tolerance=2e-5)
    assert_stays_packed(with_qarrays(fn), *args)


@pytest.mark.parametrize(
    "move",
    [
        lambda a, b: jnp.stack([a, b]),
        lambda a, b: jnp.stack([a, b], 1).swapaxes(0, 1),
        lambda a, b: jnp.tile(a[None], (2, 1, 1)),
        lambda a, b: jnp.stack([a, b])[::-1, ::-1, ::-1],
        lambda a, b: jnp.stack([a, b, a, b])[1::2],
        lambda a, b: lax.optimization_barrier(jnp.stack([a, b])),
        lambda a, b: lax.map(jnp.transpose, jnp.stack([a.T, b.T])),
    ],
)
def test_weights_that_are_stacked_and_scanned_stay_packed(move):
    def fn(x, a, b):
        return lax.scan(lambda x, w: (x @ w / 6, None), x, move(a, b))[0]

    a, b = (jaxq.quantize(normal(32, 32, seed=seed), "nvfp4", axis=0) for seed in (1, 2))
    assert_as_on_floats(fn, normal(2, 32), a, b, tolerance=2e-5)
    assert_stays_packed(with_qarrays(fn), normal(2, 32), a, b)
