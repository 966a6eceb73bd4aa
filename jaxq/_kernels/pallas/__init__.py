"""Pallas kernels. Pallas is slow to import, so nothing here imports it before it is asked for."""

import importlib
from collections.abc import Callable
from typing import Any

from jaxq._kernels.decode import AFFINE_LEAVES
from jaxq._kernels.operations import Kernel


def _row(name: str, platforms: tuple[str, ...]) -> Kernel:
    def late(function: str) -> Callable[..., Any]:
        return lambda *args: getattr(importlib.import_module(f"{__name__}.{name}"), function)(*args)

    return Kernel(
        name,
        ("pallas",),
        platforms,
        AFFINE_LEAVES,
        late("why_not"),
        late("run"),
        tilings=late("tilings"),
    )


MOSAIC_MATMUL = _row("mosaic_matmul", ("cuda",))
FUSED_MATMUL = _row("fused_matmul", ("cpu", "cuda", "tpu"))
