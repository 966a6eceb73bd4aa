"""What each platform can compile, and which device a program is being traced or lowered for.

The files that comments cite are in JAX's repository, at version 0.11.1.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxq.dtypes._table import DType


class Platform(NamedTuple):
    """What a program for one platform may contain.

    Attributes:
        dtypes: The types of arrays, by name.
        custom_partitioning: Whether a kernel can be run on each shard of a mesh.
        dot_algorithms: The `lax.DotAlgorithmPreset`s, by name.
    """

    dtypes: frozenset[str]
    custom_partitioning: bool = False
    dot_algorithms: frozenset[str] = frozenset()

    def has(self, *dtypes: DTypeLike) -> bool:
        return all(np.dtype(dtype).name in self.dtypes for dtype in dtypes)

    def precision(self, asked: Any) -> Any:
        """`asked`, or the highest precision in place of an algorithm that the platform lacks."""
        if isinstance(asked, lax.DotAlgorithmPreset):
            if asked is lax.DotAlgorithmPreset.DEFAULT:
                return lax.Precision.DEFAULT
            return asked if asked.name in self.dot_algorithms else lax.Precision.HIGHEST
        return lax.Precision.HIGHEST if isinstance(asked, lax.DotAlgorithm) else asked


def _names(text: str, more: Iterable[str] = ()) -> frozenset[str]:
    return frozenset((*text.split(), *more))


# `supported_dtypes` in jax/_src/test_util.py has these for every platform.
_COMMON = _names("bool int8 int16 int32 uint8 uint16 uint32 bfloat16 float16 float32 complex64")
# jaxq's tests run each on a CPU and compile it for GPUs. Six-bit and one-bit arrays abort XLA.
_EVERY_DTYPE = _COMMON | {t.value for t in DType if not re.match(r"float6_|u?int1$", t.value)}
# The algorithms are those that `testDotAlgorithm` in tests/lax_test.py runs on each platform.
_BFLOAT16_PASSES = _names("BF16_BF16_F32 BF16_BF16_F32_X3 BF16_BF16_F32_X6")

PLATFORMS = {
    # tests/custom_partitioning_test.py runs on a CPU and on a GPU.
    "cpu": Platform(
        _EVERY_DTYPE, True, _names("F16_F16_F16 F32_F32_F32 F64_F64_F64", _BFLOAT16_PASSES)
    ),
    "cuda": Platform(
        _EVERY_DTYPE,
        True,
        _names("F16_F16_F32 TF32_TF32_F32 F32_F32_F32 F64_F64_F64", _BFLOAT16_PASSES)
        | _names("BF16_BF16_F32_X9 ANY_F8_ANY_F8_F32 ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    ),
    "tpu": Platform(
        # From `supported_dtypes`. tests/dtypes_test.py skips E8M0 and FP4 as unsupported.
        _names("int4 uint4 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2", _COMMON),
        False,  # tests/custom_partitioning_test.py skips itself, as libtpu lacks it
        _BFLOAT16_PASSES,
    ),
}
# CUDA compute capabilities by the GPU's name, which is all that an abstract device has.
_CAPABILITIES = {
    r"\b(T4|V100|P100|P40?|K80)\b": (7, 0),
    r"\b(L4|L40S?|Ada)\b": (8, 9),
    r"\bG?H\d{2,3}\b": (9, 0),
    r"\bG?B\d{3}\b": (10, 0),
}


def platform_named(name: str | None) -> Platform:
    """None, while a program is only traced, means a CPU. Unknown ones get what all have."""
    return PLATFORMS.get(name or "cpu", Platform(_COMMON))


def platform_of(device: Any) -> str:
    """The name that lowering uses: "cuda", where the device itself says "gpu"."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else device.platform


def on_capable_device(tree: Any, *dtypes: DTypeLike) -> Any:
    """Concrete arrays, moved to the CPU if their device could not turn them into `dtypes`."""
    x = jax.tree.leaves(tree)[0]
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return tree
    device = next(iter(x.devices())) if isinstance(x, jax.Array) else jax.local_devices()[0]
    if platform_named(platform_of(device)).has(*dtypes):
        return tree
    return jax.device_put(tree, jax.local_devices(backend="cpu")[0])


def current_device() -> Any:
    """The one that a mesh names, or else the default."""
    return jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]


def cuda_capability() -> tuple[int, int]:
    """Of the current device. With no GPU it is Hopper's, as in JAX. Non-NVIDIA GPUs have (0, 0)."""
    device = current_device()
    if device.platform in ("cpu", "tpu"):
        return 9, 0
    for each in (device, *jax.local_devices()):
        if each.device_kind == device.device_kind and hasattr(each, "compute_capability"):
            version = re.fullmatch(r"(\d+)\.(\d+)", each.compute_capability)
            return (int(version[1]), int(version[2])) if version else (0, 0)
    known = (found for name, found in _CAPABILITIES.items() if re.search(name, device.device_kind))
    return next(known, (8, 0))
