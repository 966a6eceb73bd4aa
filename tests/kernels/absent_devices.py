"""Compiling for accelerators that are not there."""

import dataclasses
import functools

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

# The name, compute capability, multiprocessors, threads on each, and shared memory in KB.
GPUS = {
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163),
    "l4": ("NVIDIA L4", (8, 9), 58, 1536, 99),
    "t4": ("Tesla T4", (7, 5), 40, 1024, 64),
}

_first_gpu = {}


@dataclasses.dataclass(frozen=True)
class AbstractGpu(AbstractDevice):
    """Mosaic GPU takes a device without a compute capability for Hopper."""

    compute_capability: str = ""


def gpu_config(gpu):
    name, (major, minor), cores, threads, shared = GPUS[gpu]
    extension = "feature_extension: ACCELERATED_FEATURES" * (major == 9)
    limits = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": shared << 10,
        "l2_cache_size": 40 << 20,
        "device_memory_size": 79 << 30,
        "memory_bandwidth": 2 * 10**12,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "cuda_compute_capability": f"{{major: {major} minor: {minor} {extension}}}",
    }
    info = " ".join(f"{key}: {value}" for key, value in limits.items())
    return (
        f"gpu_device_info {{{info}}} platform_name: 'CUDA' "
        f"dnn_version_info {{major: 9 minor: 10}} device_description_str: '{name}'"
    )


@functools.cache
def absent_device(target):
    if target in GPUS:
        config = gpu_config(target)
        found = topologies.get_topology_desc(target, "cuda", target_config=config, topology="1x1x1")
        return found.devices[0]
    with pytest.MonkeyPatch.context() as patch:  # or libtpu asks the network where it is running
        patch.setenv("TPU_SKIP_MDS_QUERY", "1")
        patch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        patch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
        return topologies.get_topology_desc(f"{target}:2x2", "tpu").devices[0]


def tracing_for(target):
    """`target` is a key of `GPUS`, or a TPU's device kind. This needs no plugin."""
    if target in GPUS:
        name, capability = GPUS[target][:2]
        device = AbstractGpu(name, 1, "cuda", ".".join(map(str, capability)))
    else:
        device = AbstractDevice(target, 1, "tpu")
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def compiled_for(target, fn, *args, options=None):
    device = absent_device(target)
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tracing_for(target if target in GPUS else device.device_kind):
        lowered = jax.jit(fn).lower(*args)
    if "mosaic_gpu" in lowered.as_text() and _first_gpu.setdefault("mosaic", target) != target:
        pytest.skip(f"Mosaic GPU keeps a process's first architecture; run pytest -m {target}")
    return lowered.compile(options)


def temporary_bytes(target, fn, *args):
    return compiled_for(target, fn, *args).memory_analysis().temp_size_in_bytes
