"""Which Pallas back end a device gets."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import lax

from jaxq._numerics.platforms import cuda_capability, current_device


@dataclasses.dataclass(frozen=True)
class Backend:
    """`is_hopper` says that it has `wgmma`, and the shared memory for tall tiles."""

    name: Literal["tpu", "triton", "mosaic_gpu"]
    interpret: bool = False
    is_hopper: bool = False


def backend_for(platform: str | None) -> Backend:
    if platform != "cuda":
        return Backend("tpu", interpret=platform != "tpu")
    if reason := why_no_gpu_kernels():
        raise ValueError(f"implementation='pallas' cannot run: {reason}; use implementation=None")
    name: Any = "mosaic_gpu" if has_mosaic_gpu() else "triton"
    return Backend(name, is_hopper=cuda_capability()[0] == 9)


def why_no_gpu_kernels() -> str | None:
    if cuda_capability() >= (8, 0):
        return None
    return f"it needs an NVIDIA GPU from Ampere on, not {current_device().device_kind!r}"


def has_mosaic_gpu() -> bool:
    """Earlier ones have no `mma`, and no interpreter to test a kernel in."""
    return jax.__version_info__ >= (0, 11, 2)


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def on_each_platform(kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(backend, *args)`, with the back end of whichever platform it is lowered for."""
    # Every branch is traced, and the GPU's is slow to trace.
    platforms = ["cpu", "tpu", *["cuda"] * (current_device().platform not in ("cpu", "tpu"))]
    return lax.platform_dependent(
        *args, **{name: functools.partial(kernel, backend_for(name)) for name in platforms}
    )
