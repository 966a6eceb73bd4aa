"""The device that a program is being traced or lowered for."""

import re
from typing import Any

import jax

# An abstract device has only its name.
_CAPABILITIES = {
    r"\b(T4|V100|P100|P40?|K80)\b": (7, 0),
    r"\b(L4|L40S?|Ada)\b": (8, 9),
    r"\bG?H\d{2,3}\b": (9, 0),
    r"\bG?B\d{3}\b": (10, 0),
}


def current_device() -> Any:
    """The one that a mesh names, or else the default."""
    return jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]


def cuda_capability() -> tuple[int, int]:
    """With no GPU in sight it is Hopper's, as JAX assumes too. Other makers' GPUs have (0, 0)."""
    device = current_device()
    if device.platform in ("cpu", "tpu"):
        return 9, 0
    for each in (device, *jax.local_devices()):
        if each.device_kind == device.device_kind and hasattr(each, "compute_capability"):
            version = re.fullmatch(r"(\d+)\.(\d+)", each.compute_capability)
            return (int(version[1]), int(version[2])) if version else (0, 0)
    known = (found for name, found in _CAPABILITIES.items() if re.search(name, device.device_kind))
    return next(known, (8, 0))
