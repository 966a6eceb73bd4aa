"""Compiles for accelerators that are not there, which catches what lowering lets through."""

import functools
import importlib.metadata
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absent_devices import compiled_for, temporary_bytes, tracing_for
from support import PRESETS

import jaxq
from jaxq._kernels import pallas
from jaxq._kernels.operations import Dimensions, Dot, Problem
from jaxq._tuning import doctor, trials

HAS_CUDA = any(
    plugin.name.startswith("xla_cuda")
    for plugin in importlib.metadata.entry_points(group="jax_plugins")
)
NEEDS_CUDA = pytest.mark.skipif(not HAS_CUDA, reason="no CUDA plugin")
TPU_MARKS = [
    pytest.mark.tpu,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="no libtpu"),
]
H100, A100, L4, T4 = (
    pytest.param(name, marks=[NEEDS_CUDA, getattr(pytest.mark, name)])
    for name in ("h100", "a100", "l4", "t4")
)
TPUS = [pytest.param(name, marks=TPU_MARKS) for name in ("v5e", "v6e")]
pytestmark = pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")

MX = [name for name in PRESETS if name.startswith("mx")]
MX_LAYOUTS = [
    ((4096, 4096), 0, "float32", "even"),
    ((4096, 4096), 1, "bfloat16", "floor"),
    ((4001, 4100), 0, "bfloat16", "ceil"),
    ((4096, 4001), 1, "float32", "rceil"),
]


def abstract(format, shape, axis, dtype=jnp.bfloat16):
    x = jax.ShapeDtypeStruct(shape, dtype)
    return x, jax.eval_shape(lambda x: jaxq.quantize(x, format, axis=axis), x)


def operands(format, rows, axis, dtype=jnp.bfloat16, shape=(4096, 8192)):
    _, q = abstract(format, shape[::-1] if axis else shape, axis, dtype)
    return jax.ShapeDtypeStruct((rows, shape[0]), dtype), q


def product(axis, implementation=None, precision=None):
    options = {"implementation": implementation, "precision": precision}
    return lambda x, q: jaxq.matmul(x, q.T if axis else q, **options)


@pytest.mark.parametrize("target", [H100, A100, L4, *TPUS])
@pytest.mark.parametrize("layout", range(len(MX_LAYOUTS)))
def test_mx_kernels_take_one_pass(target, layout):
    """The targets take the formats in turns."""
    shape, axis, dtype, scaling = MX_LAYOUTS[layout]
    format = MX[(layout + 2 * ["h100", "a100", "l4", "v5e", "v6e"].index(target)) % len(MX)]
    x, q = abstract(format, shape, axis, dtype)
    quantize = functools.partial(
        jaxq.quantize, format=format, axis=axis, scaling=scaling, implementation="pallas"
    )
    dequantize = functools.partial(jaxq.dequantize, implementation="pallas")
    temporaries = temporary_bytes(target, quantize, x), temporary_bytes(target, dequantize, q)
    copied = shape[-1] % 128 and (axis or target.startswith("v"))
    assert max(temporaries) < (2 * x.size * x.dtype.itemsize if copied else x.size // 4)


@pytest.mark.parametrize("target", [H100, A100, L4, *TPUS])
@pytest.mark.parametrize(
    ("format", "rows", "axis", "dtype"),
    [
        ("int4-g32", 1, 0, "bfloat16"),
        ("int4-g32", 33, 0, "float32"),
        ("uint4-g128-asym-f16", 4096, 1, "bfloat16"),
        ("int8", 1, 0, "bfloat16"),
        ("fp8", 16, 1, "bfloat16"),
        ("fp8-g128x128", 8, 1, "float16"),
        ("nf4-g64", 300, 1, "float32"),
        ("mxfp4", 16, 1, "bfloat16"),
        ("mxfp4", 4096, 0, "bfloat16"),
        ("nvfp4", 1, 1, "bfloat16"),
        ("nvfp4", 64, 0, "bfloat16"),
        ("mxfp6", 1, 0, "bfloat16"),
    ],
)
def test_fused_matmul_writes_no_weight(target, format, rows, axis, dtype):
    x, q = operands(format, rows, axis, dtype, (8192, 28672))
    sums = 8 * min(rows, 64) * 28672 * 4  # of a split contracted axis
    allowed = 2 * x.size * x.dtype.itemsize + sums + q.nbytes // 8
    assert temporary_bytes(target, product(axis, "pallas"), x, q) < allowed


@pytest.mark.parametrize("target", [H100, L4])
@pytest.mark.parametrize(
    ("format", "rows", "shape", "axis", "dtype", "precision"),
    [
        ("int4-g32", 1, (256, 4096), 0, "bfloat16", None),  # too short to split
        ("int8", 16, (4096, 151936), 1, "bfloat16", None),  # too wide to split
        ("int4-g128", 65, (1024, 1024), 1, "float16", None),
        ("int8", 200, (1024, 1024), 0, "float32", "highest"),
        ("uint2-g64-asym", 100, (1024, 1000), 0, "bfloat16", None),
        ("int1-g128", 3, (2048, 512), 1, "bfloat16", None),
        ("nf4-g64-e4m3-2level", 8, (1024, 1024), 0, "bfloat16", None),
        ("bf8-tensor", 40, (1024, 1024), 0, "bfloat16", "BF16_BF16_F32_X3"),
        ("uint3-g32-asym", 70, (1024, 1024), 1, "float32", "TF32_TF32_F32"),
    ],
)
def test_the_other_branches_of_the_matmul_compile(
    target, format, rows, shape, axis, dtype, precision
):
    fused = product(axis, "pallas", precision)
    text = compiled_for(target, fused, *operands(format, rows, axis, dtype, shape)).as_text()
    assert ("triton" if format.startswith("uint3") else "mosaic_gpu") in text


@pytest.mark.parametrize("target", [H100, L4])
def test_offsets_float16_rows_and_arrays_smaller_than_a_tile_compile(target):
    def rare(w):
        grid, half = w[:8], w.astype(jnp.float16)
        for format in ("uint3-g32-asym", "uint4-g32-asym"):
            q = jaxq.QArray.from_parts(w.astype("u1"), grid, format, axis=0, offset=grid)
            yield product(0, "pallas")(w.T.astype(jnp.bfloat16), q)
        yield half.T @ jaxq.quantize(half, "int8", axis=0)
        yield jaxq.quantize(w[:32, :2], "mxfp8", axis=0, implementation="pallas")

    compiled = compiled_for(target, lambda w: [*rare(w)], jax.ShapeDtypeStruct((256, 64), "f4"))
    assert "triton" in compiled.as_text() and "mosaic_gpu" in compiled.as_text()


@pytest.mark.parametrize("target", [T4])
def test_pallas_is_refused_by_name_on_an_old_gpu(target):
    w, _ = abstract("mxfp4", (256, 256), 0)
    quantize = functools.partial(jaxq.quantize, format="mxfp4", implementation="pallas")
    for fn, args in [(product(0, "pallas"), operands("mxfp4", 1, 0)), (quantize, [w])]:
        with pytest.raises(ValueError, match="Ampere"):
            compiled_for(target, fn, *args)


@pytest.mark.parametrize("target", [H100, L4])
@pytest.mark.parametrize(("rows", "axis"), [(8, 1), (1024, 0)])
def test_every_tiling_compiles(target, rows, axis):
    x, q = operands("int4-g128", rows, axis)
    problem = Problem(Dot(Dimensions((1,), (axis,)), None, x.dtype), x, q, "cuda")
    with tracing_for(target):
        tilings = pallas.MOSAIC_MATMUL.tilings(problem)
    assert len(tilings) > 1
    for tiling in tilings:
        run = functools.partial(pallas.MOSAIC_MATMUL.tiled(tiling).solve, problem)
        assert "mosaic_gpu" in compiled_for(target, run, x, q).as_text()


@pytest.mark.parametrize("target", [H100])
def test_ragged_and_batched_products_compile(target):
    x, q = jax.ShapeDtypeStruct((3, 5, 1000), "bfloat16"), abstract("mxfp4", (3, 1000, 70), 1)[1]
    assert "mosaic_gpu" in compiled_for(target, jax.vmap(product(0, "pallas")), x, q).as_text()


@pytest.mark.parametrize("target", [H100, A100])
@pytest.mark.parametrize(("rows", "implementation"), [(2, None), (2, "pallas"), (256, "pallas")])
def test_experts_are_not_all_decoded(target, rows, implementation):
    x, sizes = jax.ShapeDtypeStruct((rows, 2048), "bfloat16"), jax.ShapeDtypeStruct((64,), "int32")
    _, q = abstract("mxfp4", (64, 2048, 1024), 1)
    run = jaxq.with_qarrays(jax.lax.ragged_dot, implementation=implementation)
    assert temporary_bytes(target, run, x, q, sizes) < q.nbytes / 2


@pytest.mark.parametrize("target", [H100, L4, T4])
def test_a_convolution_with_integer_activations_compiles(target):
    def convolve(x, w, dense):
        return jax.lax.conv(x, w, (1,), "SAME").mT @ dense

    x, (_, q) = jax.ShapeDtypeStruct((3, 50, 7), "bfloat16"), abstract("int8", (100, 50, 3), (1, 2))
    run, (_, dense) = (
        jaxq.with_qarrays(convolve, activations="int8"),
        abstract("int8", (100, 37), 0),
    )
    assert "conv" in compiled_for(target, run, x, q, dense).as_text()


@pytest.mark.parametrize("target", [H100, A100])
def test_attention_needs_no_float_copy_of_an_int8_cache(target):
    def attend(keys, values, x):
        keys, values = keys.at[:, 7].set(x[:, 0]), values.at[:, 7].set(x[:, 0])
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, keys))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values), keys, values

    x, floats = (jax.ShapeDtypeStruct((4, n, 8, 128), "bfloat16") for n in (1, 4096))
    cache = jax.eval_shape(lambda x: jaxq.quantize_cache(x, "int8"), floats)
    assert temporary_bytes(target, jaxq.with_qarrays(attend), cache, cache, x) < floats.size / 8


@pytest.mark.parametrize("target", [H100, A100, L4, T4])
@pytest.mark.parametrize("format", ["int4-g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_one_row_needs_no_float_weight_by_default(target, format, axis):
    assert temporary_bytes(target, product(axis), *operands(format, 1, axis)) < 12e6


@pytest.mark.parametrize("target", [H100, A100])
@pytest.mark.parametrize(("format", "axis"), [("int8", 0), ("int4", 0), ("int4", 1)])
def test_xla_fuses_weights_without_groups(target, format, axis):
    assert temporary_bytes(target, product(axis), *operands(format, 16, axis)) < 12e6


@pytest.mark.parametrize("target", [H100])
def test_a_float32_weight_is_decoded_to_the_activations_dtype(target):
    x, q = operands("int4-g32", 16, 0)[0], operands("int4-g32", 16, 0, jnp.float32)[1]
    assert temporary_bytes(target, product(0), x, q) < 75e6


@pytest.mark.parametrize("target", [H100, A100, L4, T4])
@pytest.mark.parametrize(
    ("activations", "format"),
    [
        *((each, each) for each in ("int8", "fp8", "int4", "mxfp8", "mxfp4", "nvfp4")),
        ("uint8-asym", "int4-g32"),
        ("uint8-asym", "uint4-asym"),
        ("fp8-g128", "fp8-g128x128"),
        ("bf8", "float8_e4m3fnuz"),
    ],
)
def test_quantized_activations_take_no_loop(target, activations, format):
    (w, q), (x, qx) = abstract(format, (512, 1024), 0), abstract(activations, (16, 512), 1)
    compiled = compiled_for(target, lambda x, qx, q: (x @ q, qx @ q), x, qx, q)
    assert " while(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * w.size


@pytest.mark.parametrize("target", [H100, L4])
def test_fp4_with_an_odd_number_of_channels_compiles(target):
    x, q = operands("mxfp4", 1, 0, shape=(768, 50257))
    run = jaxq.with_qarrays(jnp.matmul, activations="mxfp8")
    assert temporary_bytes(target, run, x, q) < 3 * q.size


@pytest.mark.parametrize("target", [H100, T4])
def test_all_that_the_doctor_runs_compiles(target):
    names = set()
    for _, problem, x, w, _ in doctor.exact_products("cuda", jnp.bfloat16):
        with tracing_for(target):
            kernels = trials.eligible(problem)
        for kernel in kernels:
            compiled_for(target, functools.partial(kernel.solve, problem), x, w)
            names.add(kernel.name)
    assert names >= {"gpu_one_row", "by_channel", "narrow_dot", "portable"}
    assert ("mosaic_matmul" in names) == ("scaled_dot" in names) == (target == "h100")


@pytest.mark.parametrize("target", [H100])
@pytest.mark.parametrize("format", ["int8", "uint4-g32-asym", "fp8", "nvfp4", "nf4-g64"])
def test_quantizing_has_no_approximate_division(target, format, tmp_path):
    def divisions(fn, folder):
        dump = {"xla_dump_to": str(folder), "xla_gpu_dump_llvmir": True}
        dump |= {"xla_dump_emitter_re": "llvm|ptx"}
        compiled_for(target, fn, jax.ShapeDtypeStruct((256, 512), np.float32), options=dump)
        ptx = "".join(path.read_text() for path in folder.glob("*.ptx"))
        return set(re.findall(r"\b(?:div|rcp)\.[\w.]*f32", ptx))

    assert divisions(lambda x: x / x[0], tmp_path / "plain") == {"div.full.f32"}
    seed = {"rcp.approx.f32"}  # which `rounded_quotient` corrects
    assert divisions(lambda x: jaxq.quantize(x, format), tmp_path / "ours") == seed
