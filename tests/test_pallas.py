"""The kernels in interpret mode, against the XLA path."""

import functools

import accelerator
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from mx_reference import hostile_rows
from support import assert_close, assert_same_bits, floats, normal, sampled

import jaxq
from jaxq._kernels.pallas import matmul, mx
from jaxq._kernels.pallas.backends import Backend
from jaxq.compat import hipdnn

TPU, TRITON, MOSAIC_GPU = (Backend(n, interpret=True) for n in ("tpu", "triton", "mosaic_gpu"))
pallas_matmul = functools.partial(jaxq.matmul, implementation="pallas")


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


@pytest.mark.parametrize("backend", [TPU, TRITON], ids=["tpu", "triton"])
@pytest.mark.parametrize(
    "case",
    [
        ("mxfp4", (5, 1101), 1, jnp.float32, "floor"),
        ("mxfp4", (2, 67, 261), 1, jnp.bfloat16, "even"),
        ("mxfp6", (3, 2, 1031), 2, jnp.bfloat16, "ceil"),
        ("mxfp6_e3m2", (545, 7), 0, jnp.float32, "rceil"),
        ("mxfp8", (264, 64), 1, jnp.float32, "rceil"),
        ("mxbfp8", (64, 2, 4), 0, jnp.float16, "ceil"),
        ("mxint8", (6, 9), 1, jnp.bfloat16, "floor"),
    ],
    ids=str,
)
def test_mx_bits_equal_xlas(backend, case):
    check_mx(backend, *case)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="no Mosaic GPU interpreter")
@pytest.mark.parametrize(
    "case",
    [("mxfp4", (8, 1024), 1, jnp.bfloat16, "even"), ("mxfp6", (32, 1024), 0, jnp.float32, "floor")],
    ids=str,
)
def test_mosaic_gpu_bits_equal_xlas(case):
    check_mx(MOSAIC_GPU, *case)


@pytest.mark.parametrize("x", [np.float32(2.7), normal(40), normal(0, 32)], ids=np.shape)
def test_odd_shapes(x):
    q = jaxq.quantize(x, "mxfp4", implementation="pallas")
    assert_same_bits(q, jaxq.quantize(x, "mxfp4"))
    assert_same_bits(jaxq.dequantize(q, implementation="pallas"), jaxq.dequantize(q))


def test_mx_under_vmap_and_grad():
    x = normal(3, 4, 64)

    def loss(x, implementation):
        rounded = jaxq.fake_quantize(x, "mxfp8", implementation=implementation)
        return (rounded**2).sum()

    gradients = [jax.vmap(jax.grad(loss), (0, None))(x, name) for name in ("pallas", "xla")]
    assert_same_bits(*gradients)


def test_hipdnn_takes_the_kernel():
    op, x = hipdnn.BlockScaleQuantize(32, axis=0, transpose=True), normal(64, 5)
    assert_same_bits(op(x, "mxfp4", implementation="pallas"), op(x, "mxfp4"))


@pytest.mark.parametrize("backend", [TPU, TRITON], ids=["tpu", "triton"])
@pytest.mark.parametrize(
    ("format", "rows", "length", "channels", "axis"),
    sampled(
        [
            ("mxfp4", 1, 1100, 70, 0),
            ("mxfp6", 3, 203, 9, 1),
            ("mxbfp8", 300, 96, 130, 0),
            ("nvfp4", 17, 512, 16, 1),
            ("uint4-g128-asym-f16", 2, 1280, 8, 1),
            ("uint3-g24", 2, 240, 8, 0),
            ("int8", 70, 1030, 8, 1),
            ("fp8-g16x16", 2, 64, 40, 0),
        ]
    ),
)
def test_fused_matmul(backend, format, rows, length, channels, axis):
    w, x = normal(length, channels), normal(rows, length, seed=1)
    q = jaxq.quantize(w.T if axis else w, format, axis=axis)
    y = jax.jit(lambda x, q: matmul.fused_dot(backend, x, q, axis, None, x.dtype))(x, q)
    assert_close(y, x @ (floats(q).T if axis else floats(q)))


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
    params = jaxq.quantize_tree(model.init(jax.random.key(0), x), "mxfp4")
    run = jax.jit(jaxq.with_qarrays(model.apply, implementation="pallas"))
    assert_close(run(params, x), jax.jit(model.apply)(jaxq.dequantize(params), x))
    assert "fused_matmul" in str(run.trace(params, x).jaxpr)
    assert "fused_matmul" not in str(jax.make_jaxpr(jaxq.with_qarrays(model.apply))(params, x))


@pytest.mark.parametrize(
    ("left", "right", "length"),
    [("mxfp8", "mxfp4", 64), ("mxfp6", "mxbfp8", 75), ("mxint8", "mxfp4", 64)],
)
def test_mx_times_mx_is_a_scaled_dot(left, right, length):
    x, w = normal(2, 3, length), normal(length, 5)
    x[0, 0, :32], w[32:, 1], w[0, 2] = 0, 0, np.nan
    a, b = jaxq.quantize(x, left), jaxq.quantize(w, right, axis=0)
    assert_close(pallas_matmul(a, b), floats(a) @ floats(b))
    assert "xla.scaled_dot" in jax.jit(pallas_matmul).lower(a, b).as_text()


def on_device(kind, platform="cuda"):
    device = AbstractDevice(kind, 1, platform)
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


@pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("kind", "platform", "calls"),
    [
        ("NVIDIA H100", "cuda", {"mosaic_gpu": 1, "xla.gpu.triton": 2}),
        ("NVIDIA A100-SXM4-80GB", "cuda", {"mosaic_gpu": 0, "xla.gpu.triton": 3}),
        ("TPU v5 lite", "tpu", {"tpu_custom_call": 3}),
    ],
)
def test_lowering(kind, platform, calls, axis):
    def all_three(w, x):
        q = jaxq.quantize(w, "mxfp4", axis=axis, implementation="pallas")
        return jaxq.dequantize(q, implementation="pallas"), pallas_matmul(x, q.T if axis else q)

    w, x = (jax.ShapeDtypeStruct((n, 1024), jnp.bfloat16) for n in (1024, 8))
    with on_device(kind, platform):
        text = jax.jit(all_three).trace(w, x).lower(lowering_platforms=(platform,)).as_text()
    targets = [line.split("(")[0] for line in text.splitlines() if "custom_call" in line]
    assert {name: sum(name in target for target in targets) for name in calls} == calls


def test_an_old_gpu_is_refused_by_name_and_otherwise_takes_xla():
    x = jax.ShapeDtypeStruct((8, 64), jnp.float32)
    with on_device("Tesla T4"):
        with pytest.raises(ValueError, match="Tesla T4"):
            jax.eval_shape(lambda x: jaxq.quantize(x, "mxfp4", implementation="pallas"), x)
        assert "pallas" not in str(jax.make_jaxpr(lambda x: jaxq.quantize(x, "mxfp4"))(x))


def test_unsupported_cases_say_why():
    x = normal(64, 64)
    quantize = functools.partial(jaxq.quantize, implementation="pallas")
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "m"), jax.P("m"))
    for message, attempt in {
        "not 'int4-g32'": lambda: quantize(x, "int4-g32"),
        "nearest even": lambda: quantize(x, "mxfp4", rounding="toward_zero"),
        "along one axis": lambda: quantize(x[:8, :8], "mxfp4", axis=(0, 1)),
        "shard_map": lambda: quantize(jax.device_put(x, sharding), "mxfp4"),
        "not 'nvfp4'": lambda: jaxq.dequantize(jaxq.quantize(x, "nvfp4"), implementation="pallas"),
        "along the contracted axis": lambda: pallas_matmul(x, jaxq.quantize(x, "mxfp4")),
        "needs a QArray": lambda: pallas_matmul(x, x),
        "is unknown": lambda: jaxq.quantize(x, "mxfp4", implementation="triton"),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_the_accelerator_benchmark_runs(capsys):
    accelerator.main(quick=True)
    assert "speed / dense" in capsys.readouterr().out


def test_the_accelerator_benchmark_sees_wrong_bits(monkeypatch):
    monkeypatch.setitem(accelerator.mx_reference.ELEMENTS, "mxfp8", jnp.float8_e5m2)
    assert not accelerator.check_bits(["xla"], accelerator.BIT_CASES[:1])
