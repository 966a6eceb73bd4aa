"""One body for every kernel, and the choice among them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, floats, kernels_of, kernels_solving, normal, sampled

import jaxq
from jaxq._kernels import xla
from jaxq._kernels.native import library
from jaxq._kernels.operations import Conv, Dimensions, Dot, Problem
from jaxq._kernels.pallas import MOSAIC_MATMUL
from jaxq._kernels.registry import KERNELS, choose, why_not
from jaxq._numerics.meshes import shape_of
from jaxq._qarray.qarray import with_leaves

pytestmark = pytest.mark.unoptimized

ROWS_BY_MATRIX = Dimensions((1,), (0,))
# Activations' format and shape, the weight's, and the axes.
PRODUCTS = [
    (None, (1, 96), "uint4-g32-asym", (96, 20), ROWS_BY_MATRIX),
    (None, (2, 96), "nvfp4", (20, 96), Dimensions((1,), (1,))),
    (None, (3, 4, 64), "fp8-tensor", (5, 64, 3), Dimensions((2,), (1,), (0,), (2,))),
    (None, (3, 2, 32), "int8", (2, 32, 4, 2), Dimensions((1, 2), (0, 1))),
    (None, (1, 75), "nf4-g32", (20, 75), Dimensions((1,), (1,))),
    (None, (1, 75), "mxfp4", (75, 20), ROWS_BY_MATRIX),
    (None, (1, 75), "int2", (75, 20), ROWS_BY_MATRIX),
    (None, (2, 1, 64), "fp8-g16x16", (2, 64, 24), Dimensions((2,), (1,), (0,), (0,))),
    (None, (2, 3, 64), "int4", (2, 64, 5), Dimensions((2,), (1,), (0,), (0,))),
    (None, (3, 64), "int4-tensor", (5, 64), Dimensions((1,), (1,))),
    ("int8-asym", (5, 96), "int4-g32", (96, 20), ROWS_BY_MATRIX),
    ("mxfp8", (5, 80), "mxfp4", (80, 20), ROWS_BY_MATRIX),
]


def dot_case(x_format, x_shape, format, shape, dims):
    def quantized(x, w):
        x = jaxq.quantize(x, x_format, axis=dims.x_contracted) if x_format else x
        return x, jaxq.quantize(w, format, axis=dims.w_contracted)

    return (
        Dot(dims, None, np.dtype("float32")),
        quantized,
        (normal(*x_shape, seed=1), normal(*shape)),
    )


def conv_case(x_format, format, groups=1):
    def quantized(x, w):
        x = jaxq.quantize(x, x_format, axis=(1, 2)) if x_format else x
        return x, jaxq.quantize(w, format, axis=(1, 2))

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=groups)

    arrays = normal(1, 8, 5), normal(8, 8 // groups, 3)
    (eqn,) = jax.make_jaxpr(convolve)(*arrays).eqns
    return Conv(tuple(eqn.params.items()), np.dtype("float32")), quantized, arrays


@pytest.fixture(scope="module")
def cases():
    """Each problem, with its operands and their floats."""
    found = []
    for op, quantized, arrays in [
        *(dot_case(*row) for row in PRODUCTS),
        conv_case(None, "int4"),
        conv_case("uint8-asym", "uint8-asym"),
        conv_case(None, "nf4", groups=8),
    ]:
        operands = quantized(*arrays)
        problem = Problem(op, *shape_of(operands), "cpu")
        found.append((problem, operands, op.on_floats(*map(floats, operands))))
    return found


@pytest.mark.parametrize("part", sampled(["some", "the rest"]))
@pytest.mark.parametrize(
    "kernel", [k for k in KERNELS if k is not MOSAIC_MATMUL], ids=lambda kernel: kernel.name
)
def test_a_kernel_solves_all_that_it_accepts(kernel, part, cases):
    """Forms for a GPU run on a CPU too. Mosaic GPU has its own tests."""
    if "native" in kernel.implementations and library().missing:
        pytest.skip(library().missing)
    anywhere = kernel._replace(platforms=None)
    accepted = [c for c in cases if kernel.takes(c[0]) and not why_not(anywhere, c[0])]
    assert accepted
    every = 1 if len(accepted) < 8 else 4  # other files test the general kernels too
    for i, (problem, operands, expected) in enumerate(accepted):
        if (i % every == 0) == (part == "some"):
            assert_close(jax.jit(functools.partial(kernel.solve, problem))(*operands), expected)


def test_a_kernel_is_not_given_a_leaf_that_it_does_not_declare(cases):
    """An `input_scale` stands in for a new leaf, since products normally take it off first."""
    taken = set()
    for problem, _, _ in cases:
        for kernel in KERNELS[:-1]:
            anywhere = kernel._replace(platforms=None)
            if kernel is MOSAIC_MATMUL or not kernel.takes(problem) or why_not(anywhere, problem):
                continue
            taken.add(kernel.name)
            for side in ["w", "x"][: 1 + kernel.quantized_input]:
                q = with_leaves(getattr(problem, side), input_scale=shape_of(normal(1, 1)))
                assert "input_scale" in why_not(anywhere, problem._replace(**{side: q}))
    assert len(taken) == len(KERNELS) - 2 - 4 * bool(library().missing)


def test_the_portable_kernel_reads_every_leaf():
    x, values, factors = normal(2, 32), np.arange(32 * 4).reshape(32, 4) % 7, abs(normal(32, 1))
    w = jaxq.QArray.from_parts(values, np.ones((1, 4), "f4"), "int8", axis=0, input_scale=factors)
    problem = Problem(Dot(ROWS_BY_MATRIX, None, x.dtype), shape_of(x), shape_of(w), "cpu")
    assert choose(problem, None) is xla.PORTABLE
    y = jax.jit(functools.partial(xla.PORTABLE.solve, problem))(x, w)
    assert_close(y, x @ np.float32(values * factors))


def test_the_choice_is_made_at_lowering():
    x, q = normal(8, 64), jaxq.quantize(normal(64, 16), "int4-g32", axis=0)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "m")
    columns = jax.NamedSharding(mesh, jax.P(None, "m"))

    def product(x, q):
        return jaxq.matmul(x, q, implementation="xla")

    per_shard = jax.shard_map(
        product, mesh=mesh, in_specs=(jax.P(), columns.spec), out_specs=columns.spec
    )
    assert kernels_of(product, x, q) == kernels_of(per_shard, x, q) == {"cpu_tiled"}
    assert kernels_of(product, x, q, platform="cuda") == {"portable"}
    assert kernels_of(product, x[0], q, platform="cuda") == {"gpu_one_row"}
    with kernels_solving() as solved:
        jax.jit(product, in_shardings=(None, columns)).lower(x, q).compile()
    assert ("cpu_tiled", (64, 8)) in solved


@pytest.mark.parametrize("implementation", sampled([None, "xla", "pallas"]))
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("size", "weight", "format"),
    sampled(
        [
            (1e-35, 1e3, "mxfp4"),
            (1e36, 1e-3, "int4-g32"),
            (1e37, 1e-4, "int8"),
            (1e-36, 1e30, "fp8"),
        ]
    ),
)
def test_fast_forms_have_the_range_of_floats(size, weight, format, implementation):
    x = np.float32(size) * (1 + abs(normal(1, 256)))
    q = jaxq.quantize(np.float32(weight) * abs(normal(256, 32, seed=1)), format, axis=0)
    expected = np.float32(np.float64(x) @ floats(q))
    assert_close(jaxq.matmul(x, q, implementation=implementation), expected)
    assert_close(jaxq.matmul(q.T, x.T, implementation=implementation), expected.T)


@pytest.mark.optimized
@pytest.mark.parametrize("kernel", [xla.ONE_ROW, xla.BY_CHANNEL], ids=lambda k: k.name)
@pytest.mark.parametrize(
    ("size", "weight", "format"),
    [(1e37, 1e-4, "int8"), (1e-36, 1e30, "fp8"), (1e-30, 1e-5, "int4"), (1e-35, 1e3, "mxfp8")],
)
def test_accelerator_forms_have_the_range_of_floats(kernel, size, weight, format):
    x = np.float32(size) * (1 + abs(normal(1, 32)))
    q = jaxq.quantize(np.float32(weight) * abs(normal(32, 8, seed=1)), format, axis=0)
    problem = Problem(Dot(ROWS_BY_MATRIX, None, x.dtype), shape_of(x), shape_of(q), "cuda")
    assert kernel.why_not(problem) is None
    y = jax.jit(functools.partial(kernel.solve, problem))(x, q)
    assert_close(y, np.float32(np.float64(x) @ floats(q)))


@pytest.mark.optimized
@pytest.mark.parametrize("format", sampled(["nvfp4", "int8"]))
def test_narrow_and_partitioned_forms_have_the_range_of_floats(format):
    x, q = 1e37 * abs(normal(2, 256)), jaxq.quantize(1e-4 * abs(normal(256, 8)), format, axis=0)
    rounded = jaxq.quantize(x, format)
    assert_close(rounded @ q, np.float32(np.float64(floats(rounded)) @ floats(q)))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "m"), jax.P("m"))
    assert_close(jax.device_put(x, rows) @ q, np.float32(np.float64(x) @ floats(q)))


@pytest.mark.optimized
@pytest.mark.parametrize("implementation", [None, "xla", "pallas"])
@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float16"]))
def test_precise_activations_meet_the_weight_in_its_own_dtype(dtype, implementation):
    x, q = normal(1, 64), jaxq.quantize(normal(64, 16, seed=1).astype(dtype), "int4-g32", axis=0)
    assert_close(jaxq.matmul(x, q, implementation=implementation), x @ floats(q))


@pytest.mark.optimized
def test_a_weight_beyond_its_dtype_saturates_in_a_product():
    q = jaxq.QArray.from_parts(
        np.array([[7]]), np.float32([[1e4]]), "int4", axis=0, dtype="float16"
    )
    assert_close(jaxq.matmul(np.ones(1, "f4"), q, implementation="xla"), np.float32([65504]))


def test_second_derivatives_and_mapped_convolutions():
    x, q = normal(2, 1, 8, 5), jaxq.quantize(normal(2, 4, 8, 3, seed=1), "int8", axis=(2, 3))

    def results(wrap, w):
        conv = wrap(lambda x, w: jnp.sin(lax.conv(x, w, (1,), "SAME")))
        first = jax.tree.map(lambda leaf: leaf[0], w)
        dense = wrap(lambda x, w: jnp.sin(jnp.einsum("ck,ock", x, w) / 5).sum())
        return (
            jax.vmap(conv)(x, w),
            jax.vmap(conv, (0, None))(x, first),
            jax.grad(lambda x: conv(x, first).sum())(x[0]),
            jax.hessian(dense)(x[0, 0, :, :3], first),
        )

    run = jax.jit(results, static_argnums=0)
    assert_close(run(jaxq.with_qarrays, q), run(lambda fn: fn, jaxq.dequantize(q)))


def test_without_jit():
    x, q = normal(1, 32), jaxq.quantize(normal(32, 8), "int8", axis=0)
    with jax.disable_jit():
        y = x @ q
    assert_close(y, x @ floats(q))
