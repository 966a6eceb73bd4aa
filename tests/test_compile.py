"""Compiles for accelerators that are not there, which catches what lowering lets through."""

import functools
import importlib.metadata
import importlib.util

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, SingleDeviceSharding, use_abstract_mesh
from support import PRESETS

import jaxq

HAS_CUDA = any(
    plugin.name.startswith("xla_cuda")
    for plugin in importlib.metadata.entry_points(group="jax_plugins")
)
H100 = pytest.param(
    "h100", marks=[pytest.mark.h100, pytest.mark.skipif(not HAS_CUDA, reason="no CUDA plugin")]
)
TPU_MARKS = [
    pytest.mark.tpu,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="no libtpu"),
]
TARGETS = [H100, *(pytest.param(name, marks=TPU_MARKS) for name in ("v5e", "v6e"))]
pytestmark = pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")

H100_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3352 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


@functools.cache
def absent_device(target):
    if target == "h100":
        limits = " ".join(f"{name}: {value}" for name, value in H100_LIMITS.items())
        config = (
            f"gpu_device_info {{{limits}}} platform_name: 'CUDA' "
            "dnn_version_info {major: 9 minor: 10} device_description_str: 'NVIDIA H100 80GB HBM3'"
        )
        found = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
        return found.devices[0], AbstractDevice("NVIDIA H100", 1, "cuda")
    with pytest.MonkeyPatch.context() as patch:  # or libtpu asks the network where it is running
        patch.setenv("TPU_SKIP_MDS_QUERY", "1")
        patch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        patch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
        device = topologies.get_topology_desc(f"{target}:2x2", "tpu").devices[0]
    return device, AbstractDevice(device.device_kind, 1, "tpu")


def temporary_bytes(target, fn, *args):
    device, abstract = absent_device(target)
    sharding = SingleDeviceSharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=abstract)):
        lowered = jax.jit(fn).lower(*args)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def abstract(format, shape, axis, dtype=jnp.bfloat16):
    x = jax.ShapeDtypeStruct(shape, dtype)
    return x, jax.eval_shape(lambda x: jaxq.quantize(x, format, axis=axis), x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", [name for name in PRESETS if name.startswith("mx")])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "scaling"),
    [
        ((4096, 4096), 0, "float32", "even"),
        ((4096, 4096), 1, "bfloat16", "floor"),
        ((4001, 4096), 0, "bfloat16", "ceil"),
        ((4096, 4001), 1, "float32", "rceil"),
    ],
    ids=str,
)
def test_mx_kernels_take_one_pass(target, format, shape, axis, dtype, scaling):
    x, q = abstract(format, shape, axis, dtype)
    quantize = functools.partial(
        jaxq.quantize, format=format, axis=axis, scaling=scaling, implementation="pallas"
    )
    dequantize = functools.partial(jaxq.dequantize, implementation="pallas")
    temporaries = temporary_bytes(target, quantize, x), temporary_bytes(target, dequantize, q)
    # A TPU keeps a ragged last axis in another layout, and copies it for the kernel.
    copied = target != "h100" and shape[-1] % 128
    assert max(temporaries) < (2 * x.size * x.dtype.itemsize if copied else x.size // 8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("format", "rows", "axis", "dtype"),
    [
        *((name, 1, 0, "bfloat16") for name in ("mxfp8", "mxfp6", "mxint8", "int3-g64", "int8")),
        *(
            (name, rows, axis, "bfloat16")
            for name in ("mxfp4", "nvfp4", "uint4-g128-asym-f16")
            for rows, axis in ((1, 0), (16, 1), (4096, 0), (4096, 1))
        ),
        ("int4-g32", 33, 0, "float32"),
        ("nf4-g64", 300, 1, "float32"),
        ("fp8-g128x128", 8, 1, "float16"),
    ],
)
def test_fused_matmul_writes_no_weight(target, format, rows, axis, dtype):
    _, q = abstract(format, (28672, 8192) if axis else (8192, 28672), axis, dtype)
    x = jax.ShapeDtypeStruct((rows, 8192), dtype)

    def product(x, q):
        return jaxq.matmul(x, q.T if axis else q, implementation="pallas")

    activations = 2 * x.size * x.dtype.itemsize
    assert temporary_bytes(target, product, x, q) < activations + q.nbytes // 4


@pytest.mark.parametrize("target", [H100])
@pytest.mark.parametrize("format", ["int8", "fp8", "int4-g32", "mxfp4", "mxfp6", "nvfp4"])
def test_xla_forms_compile(target, format):
    w, q = abstract(format, (4096, 8192), 0)
    x, qx = abstract(format, (16, 4096), 1)
    assert temporary_bytes(target, lambda w: jaxq.quantize(w, format, axis=0), w) <= 4 * w.size
    assert temporary_bytes(target, jaxq.dequantize, q) <= 4 * w.size
    assert temporary_bytes(target, jaxq.matmul, qx, q) <= 5 * w.size
    fused = format == "int8"  # XLA takes a bare conversion into its matmul
    assert temporary_bytes(target, jaxq.matmul, x, q) <= (w.size // 8 if fused else 5 * w.size)
