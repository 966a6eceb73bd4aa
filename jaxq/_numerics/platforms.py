"""What each platform can compile, and which device a program is being traced or lowered for.

The sources are in JAX's repository, at version 0.11.1.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxq._numerics.meshes import match_varying_axes
from jaxq.dtypes._table import DType


class Platform(NamedTuple):
    """What jaxq may put into a program for it.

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
        """What a product asks for. An algorithm that is missing becomes the highest precision."""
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


def platform_named(name: str | None) -> Platform:
    """None is a program that is only traced. An unknown platform gets only what all have."""
    return PLATFORMS.get(name or "cpu", Platform(_COMMON))


def platform_of(device: Any) -> str:
    """As lowering names it. A device says only "gpu"."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else device.platform


def where_possible(tree: Any, *dtypes: DTypeLike) -> Any:
    """Concrete arrays, moved to the CPU if their device could not turn them into `dtypes`."""
    x = jax.tree.leaves(tree)[0]
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return tree
    device = next(iter(x.devices())) if isinstance(x, jax.Array) else jax.local_devices()[0]
    if platform_named(platform_of(device)).has(*dtypes):
        return tree
    return jax.device_put(tree, jax.local_devices(backend="cpu")[0])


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


# An elementwise operation with one form for a CPU and another for accelerators.
#
# `lax.platform_dependent` traces both forms, which would double the time to trace a quantizer.

Elementwise = Callable[..., jax.Array]


def by_platform(name: str, plain: Elementwise, cpu: Elementwise, other: Elementwise) -> Elementwise:
    """`plain` gives the result's type and its derivatives. Operands are broadcast."""
    primitive = core.Primitive(name)

    def bind(*operands: jax.Array) -> jax.Array:
        return primitive.bind(*match_varying_axes(operands))

    def run_now(*operands: jax.Array) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(*operands)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        changes = tuple(map(ad.instantiate_zeros, tangents))
        return bind(*primals), jax.jvp(plain, tuple(primals), changes)[1]

    def batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
        pairs = list(zip(operands, axes, strict=True))
        rank = max(x.ndim + (axis is None) for x, axis in pairs)

        def aligned(x: jax.Array, axis: int) -> jax.Array:
            return jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 1 + rank - x.ndim))

        return bind(*(x if axis is None else aligned(x, axis) for x, axis in pairs)), 0

    compiled = jax.jit(bind)
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(lambda *avals: jax.make_jaxpr(plain)(*avals).out_avals[0])
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    lowering = functools.partial(mlir.lower_fun, multiple_results=False)
    mlir.register_lowering(primitive, lowering(other))
    mlir.register_lowering(primitive, lowering(cpu), "cpu")
    return bind
