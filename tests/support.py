"""What several test files share."""

import jax
import jax.extend
import numpy as np
import pytest

import jaxq

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 9)]
FLOATS = [
    *("float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float8_e4m3", "float8_e4m3fnuz"),
    *("float8_e4m3b11fnuz", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
]
PRESETS = ["mxfp8", "mxbfp8", "mxfp6", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4"]
# One format for each way of storing, scaling and decoding.
VARIED = [
    *(
        "int8",
        "uint8",
        "int8-tensor",
        "int4-g32-bf16",
        "uint4-g32-asym-f16",
        "int3-g16",
        "int1-g32",
    ),
    *("int5-g8x4-asym", "fp8-g16x16", "nf4-g64", "mxfp4", "mxfp6", "mxbfp8", "mxint8", "nvfp4"),
]
EVERY_BFLOAT16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)


def sampled(cases, every=2):
    """The cases, of which all but every nth run only with `-m thorough`, as they do in CI."""
    thorough = pytest.mark.thorough
    return [
        pytest.param(*(case if type(case) is tuple else [case]), marks=thorough)
        if i % every
        else case
        for i, case in enumerate(cases)
    ]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def floats(x):
    """An array or a QArray as NumPy float32, converted by NumPy."""
    return np.asarray(x).astype(np.float32)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (a, b)))


def assert_close(actual, expected, tolerance=2e-5):
    """Equal within a fraction of the largest magnitude."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        atol = tolerance * np.nanmax(np.abs(floats(b)), initial=0)
        np.testing.assert_allclose(floats(a), floats(b), rtol=0, atol=atol)


def per_block(reduce, x, block):
    for axis, extent in enumerate(block):
        x = reduce.reduceat(x, np.arange(0, x.shape[axis], extent), axis)
    return x


def block_errors(x, q):
    return per_block(np.add, (floats(x).astype(np.float64) - floats(q)) ** 2, q.block_shape)


def spread(grid, q):
    """A grid of `q` with an entry for each of its values."""
    indices = [np.arange(n) // extent for n, extent in zip(q.shape, q.block_shape, strict=True)]
    return np.asarray(grid)[np.ix_(*indices)]


def sqnr_db(x, q):
    x = np.asarray(x, np.float64)
    return 10 * np.log10(np.sum(x**2) / np.sum((x - floats(q)) ** 2))


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def is_qarray(x):
    return isinstance(x, jaxq.QArray)


def assert_stays_packed(fn, *args):
    """No QArray is dequantized on the way to a result, except inside a quantized product."""

    def fallbacks(jaxpr):
        for eqn in jaxpr.eqns:
            name = eqn.params.get("name")
            if name == "to_array":
                yield [var.aval for var in eqn.outvars]
            elif name not in ("quantized_dot", "quantized_conv"):
                for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                    yield from fallbacks(inner)

    assert not list(fallbacks(jax.make_jaxpr(fn)(*args).jaxpr))
