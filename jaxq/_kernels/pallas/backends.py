"""Which Pallas back end a device gets."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import lax

from jaxq._numerics.meshes import is_distributed

_OLD_GPUS = re.compile(r"\b(T4|V100|P100|P40?|K80)\b")
_DATA_CENTER_GPUS = re.compile(r"\bG?[HB]\d{2,3}\b")


@dataclasses.dataclass(frozen=True)
class Backend:
    """With "mosaic_gpu", work that has no Mosaic GPU kernel goes to Triton."""

    name: Literal["tpu", "triton", "mosaic_gpu"]
    interpret: bool = False


def on_each_platform(kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(backend, *args)`, with the back end of whichever platform it is lowered for."""
    if is_distributed(args):
        raise ValueError(
            "implementation='pallas' runs on one device, and XLA would gather sharded operands "
            "for it; call it inside jax.shard_map, or use implementation=None"
        )
    backends = {"cpu": Backend("tpu", interpret=True), "tpu": Backend("tpu"), "cuda": _for_gpu()}
    return lax.platform_dependent(
        *args, **{name: functools.partial(kernel, backend) for name, backend in backends.items()}
    )


def _for_gpu() -> Backend:
    """Refuses the device in use if it has no kernel. With no GPU in sight, assumes Hopper."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    kind, platform = device.device_kind, device.platform
    if platform in ("cpu", "tpu"):
        return Backend("mosaic_gpu")
    if not hasattr(device, "compute_capability"):  # an abstract device has only its name
        major = "7" if _OLD_GPUS.search(kind) else "9" if _DATA_CENTER_GPUS.search(kind) else "8"
    else:
        major = device.compute_capability.partition(".")[0]
    if platform not in ("gpu", "cuda") or not major.isdigit() or int(major) < 8:
        raise ValueError(
            f"implementation='pallas' needs a TPU, an NVIDIA GPU from Ampere on, or a CPU to "
            f"interpret it, but the device is {kind!r}; use implementation=None"
        )
    return Backend("mosaic_gpu" if major in ("9", "10") else "triton")
