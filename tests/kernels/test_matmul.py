import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLOATS, VARIED, assert_close, kernels_of, normal, sampled, temporary_bytes

import jaxq
from jaxq._kernels import native


@pytest.fixture(autouse=True, scope="module", params=["native", "xla"])
def installed_kernels(request):
    """Every test runs as after an install with a compiler, and as after one without."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "xla":
            patch.setattr(native, "library", lambda: native.Library(missing="no"))
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("format", sampled(VARIED, 3))
@pytest.mark.parametrize("rows", [1, 5])
def test_both_layouts_with_ragged_edges(format, rows):
    x, w = normal(rows, 328), normal(328, 275, seed=1)
    q, rows_first = jaxq.quantize(w, format, axis=0), jaxq.quantize(w.T, format)
    assert_close(x @ q, x @ np.asarray(q))
    assert_close(rows_first @ x.T, np.asarray(rows_first) @ x.T)


@pytest.mark.parametrize(
    "format", sampled(["int8", "int4-g32-asym", "mxfp4", "nvfp4", "fp8-g128x128"], 3)
)
def test_few_rows_times_a_weight_of_several_chunks(format):
    x, w = normal(2, 3210), normal(3210, 4000, seed=1)
    q = jaxq.quantize(w, format, axis=0)
    expected = x @ np.asarray(q)
    assert_close(x @ q, expected)
    assert_close(q.T @ x.T, expected.T)


@pytest.mark.parametrize("element", sampled([*FLOATS, "uint2", "int6", "uint7"]))
def test_one_row_in_every_element(element):
    x, q = normal(64), jaxq.quantize(normal(64, 24, seed=1), f"{element}-g32", axis=0)
    assert_close(jnp.asarray(x) @ q, x @ np.asarray(q))


@pytest.mark.parametrize("format", ["int8", "mxfp4", "int3-g16-asym"])
def test_the_wrong_axis_is_still_right(format):
    x, q = normal(1, 300), jaxq.quantize(normal(300, 301, seed=1), format, axis=1)
    assert_close(x @ q, x @ np.asarray(q))


@pytest.mark.parametrize(("rows", "axis"), [(1, 0), (1, 1), (4, 0)])
def test_offsets(rows, axis):
    values, grid = np.arange(64 * 64).reshape(64, 64) % 13, (2, 64) if axis == 0 else (64, 2)
    q = jaxq.QArray.from_parts(
        values, normal(*grid), "uint4-g32-asym", axis=axis, offset=normal(*grid, seed=1)
    )
    x = normal(rows, 64)
    assert_close(jax.jit(lambda q: x @ (q.T if axis else q))(q), x @ np.asarray(q.T if axis else q))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((64,), (64,)),
        ((2, 3, 64), (64, 5)),
        ((3, 64), (2, 64, 5)),
        ((64,), (2, 64, 5)),
        ((2, 3, 64), (64,)),
        ((4, 1, 3, 64), (2, 64, 5)),
        ((8, 2, 128), (8, 128, 200)),
        ((2, 70_000), (70_000, 2)),
        ((0, 64), (64, 5)),
        ((3, 0), (0, 5)),
    ],
)
def test_shapes_follow_numpy(left, right):
    a = jaxq.quantize(normal(*left), "nvfp4")
    b = jaxq.quantize(normal(*right, seed=1), "int4-g24", axis=max(len(right) - 2, 0))
    expected = np.asarray(np.asarray(a) @ np.asarray(b))
    for operands in [(a, b), (np.asarray(a), b), (a, np.asarray(b))]:
        assert_close(jaxq.matmul(*operands), expected)


def test_result_dtype():
    x, w = normal(3, 64).astype("bfloat16"), normal(64, 8)
    q = jaxq.quantize(w.astype("bfloat16"), "int8", axis=0)
    assert_close(x @ q, jnp.matmul(x, jaxq.dequantize(q)), 1e-2)
    assert (x @ jaxq.quantize(w, "int8", axis=0)).dtype == jnp.float32


@pytest.mark.parametrize("format", ["int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 4])
def test_nan_reaches_only_its_channel(format, rows):
    w = normal(64, 8)
    w[5, 2] = np.nan
    y = np.ones((rows, 64), np.float32) @ jaxq.quantize(w, format, axis=0)
    np.testing.assert_array_equal(np.isnan(y).all(0), np.arange(8) == 2)
    assert np.isnan(y).sum() == rows


@pytest.mark.parametrize("rows", [1, 5])
def test_differentiates_and_maps(rows):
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
    assert_close(jax.jit(lambda: results(jaxq.matmul))(), expected)


@pytest.mark.parametrize("format", sampled(["int8", "int4-g32-asym", "mxfp4", "mxfp8", "nvfp4"]))
def test_no_float_weight_is_written(format):
    shape = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
    q = jax.eval_shape(lambda w: jaxq.quantize(w, format, axis=0), shape)
    uses = [
        (jaxq.matmul, normal(1, 2048)),
        (jaxq.matmul, normal(8, 2048)),
        (lambda x, q: q.T @ x, normal(2048)),
        (jax.vmap(jaxq.matmul, (0, None)), normal(32, 2048)),
        (jax.grad(lambda x, q: jnp.sin(x @ q).sum()), normal(1, 2048)),
    ]
    assert all(temporary_bytes(fn, x, q) < 4 * q.size / 3 for fn, x in uses)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_cpu_forms_stay_off_accelerators(platform):
    x, q = normal(8, 512), jaxq.quantize(normal(512, 512), "mxfp4", axis=0)
    assert kernels_of(lambda x, q: x @ q, x, q) in ({"native"}, {"cpu_tiled"})
    assert kernels_of(lambda x, q: x @ q, x, q, platform=platform) == {"portable"}


def test_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(3, 5\) and \(4, 8\)"):
        jaxq.matmul(normal(3, 5), jaxq.quantize(normal(4, 8), "int8"))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("activations", "format"),
    [(None, "int8"), (None, "int4-g32"), ("fp8", "fp8"), ("mxfp8", "mxfp8"), ("int8", "int4-g32")],
)
def test_an_accelerator_gets_one_dot_of_the_precision_asked(platform, activations, format):
    x, q = normal(8, 256), jaxq.quantize(normal(256, 64), format, axis=0)
    x = jaxq.quantize(x, activations) if activations else x

    def dots(fn):
        text = jax.jit(fn).trace(x, q).lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" not in text
        return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]

    assert dots(lambda x, q: x @ q) == [False]
    assert dots(lambda x, q: jaxq.matmul(x, q, precision="highest")) == [True]
    assert dots(jaxq.with_qarrays(lambda x, w: jnp.dot(x, w, precision="highest"))) == [True]
    with jax.default_matmul_precision("highest"):
        assert dots(lambda x, q: x @ q) == [True]
