"""Which Pallas back end a device gets, and what the matmuls on all of them require."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxq._formats.format import element_of
from jaxq._kernels.operations import Form, Problem, abstract_stack, as_matrices, row_count
from jaxq._numerics.platforms import cuda_capability, current_device
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

_SMALLEST_GROUP = 8


def power_of_two_tile(length: int, smallest: int, largest: int) -> int:
    return min(max(pl.next_power_of_2(length), smallest), largest)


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
    """In earlier versions it has no `mma`, and no interpreter to test a kernel in."""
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


class Sizes(NamedTuple):
    """Of each matrix. `group` is as in `group_of`."""

    rows: int
    length: int
    channels: int
    group: int


def why_not(problem: Problem) -> str | None:
    if reason := problem.why_not_local or (problem.platform == "cuda" and why_no_gpu_kernels()):
        return reason
    if jnp.float64 in (problem.x.dtype, problem.w.dtype):
        return "it accumulates in float32, so cast float64 operands"
    q, axis = abstract_stack(problem.w, problem.op.dims)
    if q is None:
        return "flattening it into a matrix breaks its blocks, so use ones that divide their axis"
    axis += q.ndim - 2
    is_packed = element_of(q.format).bits < 8
    if group_of(q, axis) < _SMALLEST_GROUP or (is_packed and structure.packed_axis(q) != axis):
        return f"quantize it along the contracted axis, in multiples of {_SMALLEST_GROUP}"
    return None


def sizes(problem: Problem) -> Sizes:
    q, axis = abstract_stack(problem.w, problem.op.dims)
    assert q is not None
    rows = row_count(problem.x, problem.op.dims)
    return Sizes(rows, q.shape[axis - 2], q.shape[-1 - axis], group_of(q, axis - 2))


def group_of(q: QArray, axis: int) -> int:
    """The largest power of two such that aligned runs of that many entries share a scale."""
    return math.gcd(q.block_shape[axis] if structure.grid_shape(q)[axis] > 1 else 0, 1 << 10)


def for_each_matrix(form: Form, problem: Problem, x: jax.Array, w: QArray) -> jax.Array:
    def mapped(x: jax.Array, q: QArray, axis: int) -> jax.Array:
        return jax.vmap(lambda x, q: mapped(x, q, axis))(x, q) if x.ndim > 2 else form(x, q, axis)

    return as_matrices(mapped, x, w, problem.op.dims)
