"""What several test files share."""

import contextlib
import math
import os
import re
import shutil

import jax
import jax.extend
import numpy as np
import pytest

import jaxq
from jaxq._kernels.operations import Kernel
from jaxq._kernels.registry import KERNELS

needs_native = pytest.mark.skipif(
    not shutil.which(os.environ.get("CXX", "c++").split()[0]), reason="there is no C++ compiler"
)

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
    """The cases, of which all but every nth run only with `-m thorough`."""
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


def collectives(fn, *args):
    """(kind, result type) of each one in the compiled program."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    pattern = r"= (\S+?)(?:\{\S*)? (all-gather|all-reduce|all-to-all|collective-permute)[-(]"
    assert len(re.findall(pattern, text)) == text.count("channel_id=")
    return {(kind, result) for result, kind in re.findall(pattern, text)}


def kernels_of(fn, *args, platform="cpu", **jit_options):
    """The kernels that a function is lowered to, by the names that profiles show."""
    lowered = jax.jit(fn, **jit_options).trace(*args).lower(lowering_platforms=(platform,))
    text = lowered.as_text(debug_info=True)
    return {kernel.name for kernel in KERNELS if re.search(rf'[/"]{kernel.name}[/"]', text)}


@contextlib.contextmanager
def kernels_solving():
    """Collects (kernel, weight's shape). A shard's kernel is chosen only while XLA compiles."""
    solved, solve = set(), Kernel.solve

    def spy(kernel, problem, x, w):
        solved.add((kernel.name, w.shape))
        return solve(kernel, problem, x, w)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "solve", spy)
        yield solved


def is_qarray(x):
    return isinstance(x, jaxq.QArray)


def float_weights(fn, *args):
    """The float arrays as large as half a matrix that `fn` makes from QArrays' codes alone."""
    qarrays = list(filter(is_qarray, jax.tree.leaves(args, is_leaf=is_qarray)))
    least = min(math.prod(q.shape[-2:]) for q in qarrays) / 2
    found = []

    def follow(closed, sources):
        """Each value's sources are a set of "codes", "scales" and "activations"."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(reversed(jaxpr.invars), reversed(sources), strict=False))
        for var in (*jaxpr.constvars, *jaxpr.invars):  # such as a loop's first state
            if not known.get(var) and is_float(var.aval) and var.aval.ndim:
                known[var] = {"activations"}

        def read(var):
            return set() if isinstance(var, jax.extend.core.Literal) else known.get(var, set())

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            bodies = list(jax.extend.core.jaxprs_in_params(eqn.params))
            results = [follow(body, operands) for body in bodies]
            results = [each for each in results if len(each) == len(eqn.outvars)]
            for i, var in enumerate(eqn.outvars):
                made_of = set().union(*([each[i] for each in results] or operands))
                known[var] = made_of if is_float(var.aval) else made_of - {"activations"}
                if (
                    made_of - {"scales"} == {"codes"}
                    and is_float(var.aval)
                    and var.aval.size >= least
                ):
                    found.append(var.aval)
        return list(map(read, jaxpr.outvars))

    def sources_of(x):
        if is_qarray(x):
            return [{"codes"}] + [{"scales"}] * (len(jax.tree.leaves(x)) - 1)
        return [set()]

    inputs = [s for x in jax.tree.leaves(args, is_leaf=is_qarray) for s in sources_of(x)]
    follow(jax.make_jaxpr(fn)(*args), inputs)
    return found


def is_float(aval):
    return jax.dtypes.issubdtype(aval.dtype, np.floating)


def assert_stays_packed(fn, *args):
    """No weight is turned into floats outside a product, whose memory the kernels' tests check."""
    assert not float_weights(fn, *args)
    assert float_weights(lambda *args: fn(*jaxq.dequantize(args)), *args)  # the positive control
