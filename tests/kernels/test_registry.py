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
from jaxq._kernels.registry import KERNELS
from jaxq._numerics.meshes import shape_of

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


def problems():
    for x_format, x_shape, format, shape, dims in PRODUCTS:
        x = jnp.asarray(normal(*x_shape, seed=1))
        x = jaxq.quantize(x, x_format, axis=dims.x_contracted) if x_format else x
        w = jaxq.quantize(normal(*shape), format, axis=dims.w_contracted)
        yield Dot(dims, None, np.dtype("float32")), x, w
    x, w = jnp.asarray(normal(1, 8, 5)), normal(4, 8, 3)
    (eqn,) = jax.make_jaxpr(lambda w: lax.conv(x, w, (1,), "SAME"))(w).eqns
    yield Conv(tuple(eqn.params.items()), x.dtype), x, jaxq.quantize(w, "int4", axis=(1, 2))
    x, w = (jaxq.quantize(y, "uint8-asym", axis=(1, 2)) for y in (x, w))
    yield Conv(tuple(eqn.params.items()), x.dtype), x, w


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "kernel", [k for k in KERNELS if k is not MOSAIC_MATMUL], ids=lambda kernel: kernel.name
)
def test_a_kernel_solves_all_that_it_accepts(kernel):
    """Forms for a GPU run on a CPU too. Mosaic GPU has its own tests."""
    if "native" in kernel.implementations and library().missing:
        pytest.skip(library().missing)
    solved = 0
    for op, x, w in problems():
        problem = Problem(op, shape_of(x), shape_of(w), "cpu")
        if kernel.takes(problem) and not kernel.why_not(problem):
            operand = x if kernel.narrow else jaxq.dequantize(x)
            y = jax.jit(lambda x, w, problem=problem: kernel.run(problem, x, w))(operand, w)
            assert_close(y, op.on_floats(floats(x), floats(w)))
            solved += 1
    assert solved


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
@pytest.mark.parametrize(
    ("size", "weight", "format"),
    [(1e-35, 1e3, "mxfp4"), (1e36, 1e-3, "int4-g32"), (1e37, 1e-4, "int8"), (1e-36, 1e30, "fp8")],
)
def test_fast_forms_have_the_range_of_floats(size, weight, format, implementation):
    x = np.float32(size) * (1 + abs(normal(1, 256)))
    q = jaxq.quantize(np.float32(weight) * abs(normal(256, 32, seed=1)), format, axis=0)
    expected = np.float32(np.float64(x) @ floats(q))
    assert_close(jaxq.matmul(x, q, implementation=implementation), expected)
    assert_close(jaxq.matmul(q.T, x.T, implementation=implementation), expected.T)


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


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_narrow_and_partitioned_forms_have_the_range_of_floats(format):
    x, q = 1e37 * abs(normal(2, 256)), jaxq.quantize(1e-4 * abs(normal(256, 8)), format, axis=0)
    rounded = jaxq.quantize(x, format)
    assert_close(rounded @ q, np.float32(np.float64(floats(rounded)) @ floats(q)))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "m"), jax.P("m"))
    assert_close(jax.device_put(x, rows) @ q, np.float32(np.float64(x) @ floats(q)))


@pytest.mark.parametrize("implementation", sampled([None, "xla", "pallas"]))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_precise_activations_meet_the_weight_in_its_own_dtype(dtype, implementation):
    x, q = normal(1, 64), jaxq.quantize(normal(64, 16, seed=1).astype(dtype), "int4-g32", axis=0)
    assert_close(jaxq.matmul(x, q, implementation=implementation), x @ floats(q))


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
    x, q = normal(1, 32), jaxq.quantize(normal(32, 4), "int8", axis=0)
    with jax.disable_jit():
        assert_close(x @ q, x @ floats(q))
