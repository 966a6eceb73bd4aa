"""The kernels in interpret mode, against the XLA path."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absent_devices import tracing_for
from support import assert_close, assert_same_bits, floats, kernels_of, normal, sampled

import jaxq
from jaxq._kernels.operations import Dimensions, Dot, Problem
from jaxq._kernels.pallas import fused_matmul, mosaic_matmul, mx
from jaxq._kernels.pallas.backends import Backend, has_mosaic_gpu, has_triton
from jaxq._tuning.doctor import hostile_rows
from jaxq.compat import hipdnn

pytestmark = pytest.mark.unoptimized

TPU, TRITON, MOSAIC_GPU = (Backend(n, interpret=True) for n in ("tpu", "triton", "mosaic_gpu"))
needs_triton = pytest.mark.skipif(not has_triton(), reason="this JAX has no Pallas Triton")
needs_mosaic_gpu = pytest.mark.skipif(not has_mosaic_gpu(), reason="this JAX is too old")
pallas_matmul = functools.partial(jaxq.matmul, implementation="pallas")


def in_turns(cases, every):
    """Each case on a TPU and in Triton. By default every nth runs, on the two in turn."""
    return [
        pytest.param(
            backend,
            case,
            id=f"{backend.name}-{case}",
            marks=[needs_triton] * (backend is TRITON)
            + [pytest.mark.thorough] * (i % (2 * every) != j * every),
        )
        for i, case in enumerate(cases)
        for j, backend in enumerate((TPU, TRITON))
    ]


def hostile(shape, axis, dtype):
    length = shape[axis]
    rows = hostile_rows(np.prod(shape) // length, length)
    with np.errstate(over="ignore"):
        rows = rows.astype(dtype).reshape(*np.delete(shape, axis), length)
    return jnp.asarray(np.moveaxis(rows, -1, axis))


def check_mx(backend, format, shape, axis, dtype, scaling):
    x = hostile(shape, axis, dtype)
    expected = jaxq.quantize(x, format, axis=axis, scaling=scaling)

    def both_ways(x):
        q = mx.quantize_on(backend, x, expected.format, expected.block_shape, scaling)
        return q, mx.dequantize_on(backend, q)

    q, decoded = jax.jit(both_ways)(x)
    assert_same_bits(q, expected)
    reference = jaxq.dequantize(expected)
    assert_same_bits(*(np.where(np.isnan(floats(y)), 7, y) for y in (decoded, reference)))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("backend", "case"),
    in_turns(
        [
            ("mxfp4", (5, 1101), 1, jnp.float32, "floor"),
            ("mxfp4", (2, 67, 261), 1, jnp.bfloat16, "even"),
            ("mxfp6_e3m2", (545, 7), 0, jnp.float32, "rceil"),
            ("mxfp8", (264, 64), 1, jnp.float32, "rceil"),
            ("mxfp6", (3, 2, 1031), 2, jnp.bfloat16, "ceil"),
            ("mxbfp8", (64, 2, 4), 0, jnp.float16, "ceil"),
            ("mxint8", (6, 9), 1, jnp.bfloat16, "floor"),
        ],
        4,
    ),
)
def test_mx_bits_equal_xlas(backend, case):
    check_mx(backend, *case)


@pytest.mark.optimized
def test_the_mx_kernel_keeps_the_rounding_of_a_cast():
    small = jaxq.quantize(normal(8, 32) * 1e-6, "mxint8")  # float16 has only subnormals for these
    cast = jaxq.rearrange(lambda w: w.astype("float16").astype("float32"))(small)
    expected = floats(floats(small).astype("float16"))
    assert_same_bits(jaxq.dequantize(cast, implementation="pallas"), expected)


@needs_mosaic_gpu
@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize(
    "case",
    [
        ("mxfp4", (8, 1024), 1, jnp.bfloat16, "even"),
        ("mxfp6", (5, 75), 1, jnp.float32, "ceil"),
        ("mxfp8", (45, 130), 0, jnp.float32, "floor"),
    ],
    ids=str,
)
def test_mosaic_gpu_bits_equal_xlas(case):
    check_mx(MOSAIC_GPU, *case)


@pytest.mark.parametrize("x", sampled([np.float32(2.7), normal(40), normal(0, 32)]), ids=np.shape)
def test_odd_shapes(x):
    q = jaxq.quantize(x, "mxfp4", implementation="pallas")
    assert_same_bits(q, jaxq.quantize(x, "mxfp4"))
    assert_same_bits(jaxq.dequantize(q, implementation="pallas"), jaxq.dequantize(q))


@pytest.mark.optimized
def test_mx_under_vmap_and_grad():
    x = normal(3, 4, 64)

    def loss(x, implementation):
        rounded = jaxq.fake_quantize(x, "mxfp8", implementation=implementation)
        return (rounded**2).sum()

    def gradients(x):
        return [jax.vmap(jax.grad(loss), (0, None))(x, name) for name in ("pallas", "xla")]

    assert_same_bits(*jax.jit(gradients)(x))


def test_hipdnn_takes_the_kernel():
    op, x = hipdnn.BlockScaleQuantize(32, axis=0, transpose=True), normal(64, 5)
    assert_same_bits(op(x, "mxfp4", implementation="pallas"), op(x, "mxfp4"))


@pytest.mark.parametrize(
    ("backend", "case"),
    in_turns(
        [
            ("mxfp4", 1, 1100, 70, 0),
            ("mxbfp8", 300, 96, 130, 0),
            ("mxfp6", 3, 203, 9, 1),
            ("uint4-g128-asym-f16", 2, 1280, 8, 1),
            ("nvfp4", 17, 512, 16, 1),
            ("int8", 70, 1030, 8, 1),
            ("uint3-g24", 2, 240, 8, 0),
            ("fp8-g16x16", 2, 64, 40, 0),
        ],
        2,
    ),
)
def test_fused_matmul(backend, case):
    format, rows, length, channels, axis = case
    w, x = normal(length, channels), normal(rows, length, seed=1)
    q = jaxq.quantize(w.T if axis else w, format, axis=axis)
    problem = Problem(Dot(Dimensions((1,), (axis,)), None, x.dtype), x, q)
    y = jax.jit(lambda x, q: fused_matmul.run(problem, x, q, backend))(x, q)
    assert_close(y, x @ (floats(q).T if axis else floats(q)))


@needs_mosaic_gpu
@pytest.mark.parametrize(
    ("instruction", "format", "rows", "length", "axis", "dtype"),
    sampled(
        [
            ("wgmma", "int4-g32", 3, 1024, 0, "bfloat16"),
            ("mma", "nvfp4", 1, 250, 1, "bfloat16"),
            ("wgmma", "mxfp4", 130, 256, 1, "bfloat16"),
            ("wgmma", "fp8-g128x128", 8, 256, 1, "float16"),
            ("mma", "nf4-g64", 17, 128, 0, "float32"),
            ("mma", "int8", 70, 100, 0, "bfloat16"),
            ("wgmma", "uint4-g128-asym-f16", 2, 384, 1, "float32"),
        ],
        every=7,
    ),
)
def test_mosaic_matmul(instruction, format, rows, length, axis, dtype, capsys):
    """The interpreter also looks for races. JAX 0.11 prints them, and later ones raise."""
    if instruction == "wgmma" and jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret wgmma from registers")
    w, x = normal(length, 70).astype(dtype), normal(rows, length, seed=1).astype(dtype)
    q = jaxq.quantize(w.T if axis else w, format, axis=axis)
    result = np.dtype(dtype if rows > 64 else "f4")  # 16-bit results take another store
    problem = Problem(Dot(Dimensions((1,), (axis,)), None, result), x, q, "cuda")
    backend = Backend("mosaic_gpu", interpret=True, is_hopper=instruction == "wgmma")
    with tracing_for("h100"):  # the interpreter has TMA, but no cp.async
        assert mosaic_matmul.why_not(problem) is None
        y = jax.jit(lambda x, q: mosaic_matmul.run(problem, x, q, backend))(x, q)
    expected = floats(x) @ (floats(q).T if axis else floats(q))
    assert_close(y, expected.astype(result), 1e-2 if rows > 64 else 1e-4)
    assert "race" not in capsys.readouterr().out.lower()


def test_fused_matmul_with_an_offset_in_bfloat16():
    values, grid = np.arange(64 * 3).reshape(64, 3) % 16, normal(2, 3)
    q = jaxq.QArray.from_parts(
        values, grid, "uint4-g32-asym", axis=0, offset=grid, dtype="bfloat16"
    )
    x = normal(2, 64).astype(jnp.bfloat16)
    assert_close(pallas_matmul(x, q), (floats(x) @ floats(q)).astype(x.dtype), 1e-2)


def test_a_nan_block_spoils_only_its_channel():
    w = normal(64, 3)
    w[40, 1] = np.nan
    y = pallas_matmul(normal(64), jaxq.quantize(w, "mxfp4", axis=0))
    np.testing.assert_array_equal(np.isnan(y), [False, True, False])


def test_matmul_under_vmap_and_grad():
    x, stack = normal(3, 2, 64), jaxq.quantize(normal(3, 64, 8), "int4-g32", axis=1)

    def results(product, stack):
        one = jax.tree.map(lambda leaf: leaf[0], stack)
        loss = jax.value_and_grad(lambda x: (product(x, one) ** 2).sum())
        return product(x, stack), jax.vmap(loss)(x)

    assert_close(
        jax.jit(results, static_argnums=0)(pallas_matmul, stack), results(jnp.matmul, floats(stack))
    )


def test_under_shard_map():
    mesh, x, w = jax.sharding.Mesh(jax.devices("cpu")[:2], "m"), normal(2, 64), normal(64, 16)

    @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "m"), out_specs=jax.P(None, "m"))
    def sharded(w):
        q = jaxq.quantize(w, "mxfp4", axis=0, implementation="pallas")
        return pallas_matmul(x, q), jaxq.dequantize(q, implementation="pallas")

    rounded = floats(jaxq.quantize(w, "mxfp4", axis=0))
    assert_close(jax.jit(sharded)(w), (x @ rounded, rounded))


def test_a_model_reaches_the_kernel():
    model, x = nn.MultiHeadDotProductAttention(2, qkv_features=64), normal(1, 3, 32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jaxq.quantize_tree(jax.tree.map(lambda w: normal(*w.shape) / 8, shapes), "mxfp4")
    run = jax.jit(jaxq.with_qarrays(model.apply, implementation="pallas"))
    assert_close(run(params, x), jax.jit(model.apply)(jaxq.dequantize(params), x))
    assert kernels_of(run, params, x) == {"fused_matmul"}
    assert "fused_matmul" not in kernels_of(jaxq.with_qarrays(model.apply), params, x)


@pytest.mark.parametrize(
    ("left", "right", "length"),
    sampled([("mxfp6", "mxbfp8", 75), ("mxfp8", "mxfp4", 64), ("mxint8", "mxfp4", 64)], 3),
)
def test_mx_times_mx_is_a_scaled_dot(left, right, length):
    x, w = normal(2, 3, length), normal(length, 5)
    x[0, 0, :32], w[32:, 1], w[0, 2] = 0, 0, np.nan
    a, b = jaxq.quantize(x, left), jaxq.quantize(w, right, axis=0)
    assert_close(pallas_matmul(a, b), floats(a) @ floats(b))
    assert "xla.scaled_dot" in jax.jit(pallas_matmul).lower(a, b).as_text()


@pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")
@pytest.mark.parametrize("axis", sampled([1, 0]))
@pytest.mark.parametrize(
    ("kind", "platform", "call"),
    sampled(
        [
            ("h100", "cuda", "mosaic_gpu" if has_mosaic_gpu() else "triton"),
            ("a100", "cuda", "mosaic_gpu" if has_mosaic_gpu() else "triton"),
            ("TPU v5 lite", "tpu", "tpu_custom_call"),
        ]
    ),
)
def test_lowering(kind, platform, call, axis):
    def all_three(w, x):
        q = jaxq.quantize(w, "mxfp4", axis=axis, implementation="pallas")
        return jaxq.dequantize(q, implementation="pallas"), pallas_matmul(x, q.T if axis else q)

    w, x = (jax.ShapeDtypeStruct((n, 1024), jnp.bfloat16) for n in (1024, 8))
    with tracing_for(kind):
        text = jax.jit(all_three).trace(w, x).lower(lowering_platforms=(platform,)).as_text()
    targets = [line.split("(")[0] for line in text.splitlines() if "custom_call" in line]
    assert sum(call in target for target in targets) == 3


@needs_mosaic_gpu
def test_without_triton_a_gpu_refuses_only_what_mosaic_does(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    x, q = normal(3, 96), jaxq.quantize(normal(96, 7), "mxfp4", axis=0, implementation="pallas")
    assert_close(pallas_matmul(x, q), x @ jaxq.dequantize(q, implementation="pallas"))
    six_bits = jaxq.quantize(normal(96, 7), "mxfp6", axis=0)
    with tracing_for("h100"):
        assert kernels_of(pallas_matmul, x, q, platform="cuda") == {"mosaic_matmul"}
        with pytest.raises(ValueError, match=r"1, 2, 4 or 8 bits.*has no Triton"):
            kernels_of(pallas_matmul, x, six_bits, platform="cuda")


def test_an_old_gpu_is_refused_by_name_and_otherwise_takes_xla():
    x = jax.ShapeDtypeStruct((8, 64), jnp.float32)
    with tracing_for("t4"):
        with pytest.raises(ValueError, match="Tesla T4"):
            jax.eval_shape(lambda x: jaxq.quantize(x, "mxfp4", implementation="pallas"), x)
        assert "pallas" not in str(jax.make_jaxpr(lambda x: jaxq.quantize(x, "mxfp4"))(x))


def test_unsupported_cases_say_why():
    x = normal(64, 64)
    quantize = functools.partial(jaxq.quantize, implementation="pallas")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("manual", "auto"))
    specs = {"in_specs": jax.P("manual"), "out_specs": jax.P("manual"), "axis_names": {"manual"}}
    partly_manual = jax.jit(jax.shard_map(lambda x: quantize(x, "mxfp4"), mesh=mesh, **specs))
    for message, attempt in {
        "not 'int4-g32'": lambda: quantize(x, "int4-g32"),
        "nearest even": lambda: quantize(x, "mxfp4", rounding="toward_zero"),
        "along one axis": lambda: quantize(x[:8, :8], "mxfp4", axis=(0, 1)),
        "every mesh axis manual": lambda: partly_manual(x),
        "not 'nvfp4'": lambda: jaxq.dequantize(jaxq.quantize(x, "nvfp4"), implementation="pallas"),
        "along the contracted axis": lambda: pallas_matmul(x, jaxq.quantize(x, "mxfp4")),
        "needs a QArray": lambda: pallas_matmul(x, x),
        "is unknown": lambda: jaxq.quantize(x, "mxfp4", implementation="triton"),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
