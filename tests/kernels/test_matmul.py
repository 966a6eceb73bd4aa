"""`jaxq.matmul` on a CPU, with the native kernels and with XLA alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLOATS, VARIED, assert_close, kernels_of, normal, sampled, temporary_bytes

import jaxq

pytestmark = pytest.mark.unoptimized


def abstract(format, shape, axis):
    return jax.eval_shape(lambda: jaxq.quantize(jnp.ones(shape), format, axis=axis))


@pytest.fixture(params=[None, "xla"], ids=str)
def matmul(request):
    """The default, and what that is after an install without a compiler."""
    return functools.partial(jaxq.matmul, implementation=request.param)


@pytest.mark.parametrize("format", sampled(VARIED[::-1], 8))
def test_both_layouts_with_ragged_edges(matmul, format):
    x, q = normal(5, 328), jaxq.quantize(normal(328, 275, seed=1), format, axis=0)

    def products(x, q, rows_first):
        return matmul(x[:1], q), matmul(x, q), matmul(rows_first, x[:1].T), matmul(rows_first, x.T)

    y = x @ np.asarray(q)
    assert_close(jax.jit(products)(x, q, jax.device_get(q).T), (y[:1], y, y[:1].T, y.T))


@pytest.mark.optimized
@pytest.mark.parametrize(
    "format", sampled(["int8", "int4-g32-asym", "mxfp4", "nvfp4", "fp8-g128x128"], 5)
)
def test_few_rows_times_a_weight_of_several_chunks(matmul, format):
    x, w = normal(2, 3210), normal(3210, 4000, seed=1)
    q = jaxq.quantize(w, format, axis=0)
    expected = x @ np.asarray(q)
    assert_close(matmul(x, q), expected)
    assert_close(matmul(q.T, x.T), expected.T)


@pytest.mark.parametrize("element", sampled([*FLOATS, "uint2", "int6", "uint7"], 5))
def test_one_row_in_every_element(matmul, element):
    x, q = normal(64), jaxq.quantize(normal(64, 24, seed=1), f"{element}-g32", axis=0)
    assert_close(matmul(x, q), x @ np.asarray(q))


@pytest.mark.parametrize("format", sampled(["mxfp4", "int8", "int3-g16-asym"], 3))
def test_the_wrong_axis_is_still_right(matmul, format):
    x, q = normal(1, 300), jaxq.quantize(normal(300, 301, seed=1), format, axis=1)
    assert_close(matmul(x, q), x @ np.asarray(q))


@pytest.mark.parametrize(("rows", "axis"), sampled([(1, 0), (1, 1), (4, 0)]))
def test_offsets(matmul, rows, axis):
    values, grid = np.arange(64 * 64).reshape(64, 64) % 13, (2, 64) if axis == 0 else (64, 2)
    q = jaxq.QArray.from_parts(
        values, normal(*grid), "uint4-g32-asym", axis=axis, offset=normal(*grid, seed=1)
    )
    x = normal(rows, 64)
    y = jax.jit(lambda q: matmul(x, q.T if axis else q))(q)
    assert_close(y, x @ (np.asarray(q).T if axis else np.asarray(q)))


@pytest.mark.parametrize(
    ("left", "right"),
    sampled(
        [
            ((4, 1, 3, 64), (2, 64, 5)),
            ((64,), (64,)),
            ((2, 3, 64), (64, 5)),
            ((3, 64), (2, 64, 5)),
            ((64,), (2, 64, 5)),
            ((2, 3, 64), (64,)),
            ((8, 2, 128), (8, 128, 200)),
            ((2, 70_000), (70_000, 2)),
            ((3, 0), (0, 5)),
            ((0, 64), (64, 5)),
        ],
        4,
    ),
)
def test_shapes_follow_numpy(matmul, left, right):
    a = jaxq.quantize(normal(*left), "nvfp4")
    b = jaxq.quantize(normal(*right, seed=1), "int4-g24", axis=max(len(right) - 2, 0))
    expected = np.asarray(np.asarray(a) @ np.asarray(b))
    pairs = [(a, b), (np.asarray(a), b), (a, np.asarray(b))]
    assert_close(jax.jit(lambda pairs: [matmul(*p) for p in pairs])(pairs), [expected] * 3)


def test_result_dtype(matmul):
    x, w = normal(3, 64).astype("bfloat16"), normal(64, 8)
    q = jaxq.quantize(w.astype("bfloat16"), "int8", axis=0)
    assert_close(matmul(x, q), jnp.matmul(x, jaxq.dequantize(q)), 1e-2)
    assert jax.eval_shape(matmul, x, jaxq.quantize(w, "int8", axis=0)).dtype == jnp.float32


@pytest.mark.parametrize("format", sampled(["int8", "mxfp4", "nvfp4"]))
@pytest.mark.parametrize("rows", [1, 4])
def test_nan_reaches_only_its_channel(matmul, format, rows):
    w = normal(64, 8)
    w[5, 2] = np.nan
    y = matmul(np.ones((rows, 64), np.float32), jaxq.quantize(w, format, axis=0))
    np.testing.assert_array_equal(np.isnan(y).all(0), np.arange(8) == 2)
    assert np.isnan(y).sum() == rows


@pytest.mark.parametrize(
    ("rows", "implementation"), sampled([(5, None), (1, None), (5, "xla"), (1, "xla")], 4)
)
def test_differentiates_and_maps(rows, implementation):
    x, q = normal(3, rows, 512), jaxq.quantize(normal(512, 300, seed=1), "int4-g32", axis=0)
    stack = jaxq.quantize(normal(3, 512, 8), "mxfp4", axis=1)

    def results(multiply):
        def loss(x, q):
            return jnp.sin(multiply(x, q) / 20).sum()

        by_x, by_q = jax.grad(loss, (0, 1), allow_int=True)(x[0], q)
        return (
            (by_x, by_q.scale),
            jax.jvp(lambda x: multiply(x, q), (x[0],), (x[1],)),
            jax.vmap(jax.grad(loss), (0, None))(x, q),
            jax.grad(lambda x: jax.vmap(loss, (0, None))(x, q).sum())(x),
            jax.vmap(multiply)(x, stack),
        )

    expected = jax.jit(lambda: results(lambda x, q: x @ jaxq.dequantize(q)))()
    matmul = functools.partial(jaxq.matmul, implementation=implementation)
    assert_close(jax.jit(lambda: results(matmul))(), expected)


@pytest.mark.parametrize("format", sampled(["mxfp4", "int8", "int4-g32-asym", "mxfp8", "nvfp4"], 5))
@pytest.mark.optimized
def test_no_float_weight_is_written(matmul, format):
    q = abstract(format, (2048, 2048), 0)
    uses = [
        (matmul, normal(1, 2048)),
        (matmul, normal(8, 2048)),
        (lambda x, q: matmul(q.T, x), normal(2048)),
        (jax.vmap(matmul, (0, None)), normal(32, 2048)),
        (jax.grad(lambda x, q: jnp.sin(matmul(x, q)).sum()), normal(1, 2048)),
    ]
    assert all(temporary_bytes(fn, x, q) < 4 * q.size / 3 for fn, x in uses)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_cpu_forms_stay_off_accelerators(platform):
    x, q = normal(8, 512), abstract("mxfp4", (512, 512), 0)
    assert kernels_of(lambda x, q: x @ q, x, q) in ({"native"}, {"cpu_tiled"})
    assert kernels_of(lambda x, q: x @ q, x, q, platform=platform) == {"portable"}


def test_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(3, 5\) and \(4, 8\)"):
        jaxq.matmul(normal(3, 5), jaxq.quantize(normal(4, 8), "int8"))


@pytest.mark.parametrize("platform", sampled(["cuda", "tpu"]))
@pytest.mark.parametrize(
    ("activations", "format"),
    [(None, "int8"), (None, "int4-g32"), ("fp8", "fp8"), ("mxfp8", "mxfp8"), ("int8", "int4-g32")],
)
def test_an_accelerator_gets_one_dot_of_the_precision_asked(platform, activations, format):
    x, q = normal(8, 256), abstract(format, (256, 64), 0)
    x = abstract(activations, x.shape, 1) if activations else x

    def dots(fn):
        text = jax.jit(fn).trace(x, q).lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" not in text
        return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]

    assert dots(lambda x, q: x @ q) == [False]
    assert dots(lambda x, q: jaxq.matmul(x, q, precision="highest")) == [True]
    assert dots(jaxq.with_qarrays(lambda x, w: jnp.dot(x, w, precision="highest"))) == [True]
    with jax.default_matmul_precision("highest"):
        assert dots(lambda x, q: x @ q) == [True]
