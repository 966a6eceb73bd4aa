"""Core AI's `quantize_weights` graph pass, and its k-means palettizer."""

import dataclasses
import enum
import functools
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, coding, exact, scales
from jaxq._numerics.blocks import Shape, per_block
from jaxq._ops.quantize import float_array
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, assemble
from jaxq._trees.conventions import LeafKind, Role, classify, module_of
from jaxq._trees.paths import Leaf, flatten
from jaxq.dtypes import _float32 as f32

__all__ = [
    "CompressionGranularity",
    "DType",
    "QScheme",
    "palettize_weights",
    "quantize_weight",
    "quantize_weights",
]

_Choice = TypeVar("_Choice", bound=enum.StrEnum)
# For each op: the input axis, the output axis, and the least and greatest rank.
_OPS = {
    "linear": (1, 0, 2, 2),
    "embedding": (1, 0, 2, 2),
    "matmul": (-2, -1, 2, math.inf),
    "conv2d": (1, 0, 4, 4),
    "flax_conv": (-2, -1, 3, math.inf),
}


class DType(enum.StrEnum):
    """The type of the weights or, for FP8_E8M0FNU only, of the scales."""

    INT2 = enum.auto()
    UINT2 = enum.auto()
    INT4 = enum.auto()
    UINT4 = enum.auto()
    INT8 = enum.auto()
    UINT8 = enum.auto()
    FP4_E2M1FN = enum.auto()
    FP8_E4M3FN = enum.auto()
    FP8_E5M2 = enum.auto()
    FP8_E8M0FNU = enum.auto()

    def is_int(self) -> bool:
        return "int" in self


class QScheme(enum.StrEnum):
    SYMMETRIC = enum.auto()
    ASYMMETRIC = enum.auto()


class CompressionGranularity(enum.StrEnum):
    """What shares a scale. PER_GROUPED_CHANNEL is `block_size` whole output channels."""

    PER_TENSOR = enum.auto()
    PER_CHANNEL = enum.auto()
    PER_BLOCK = enum.auto()
    PER_GROUPED_CHANNEL = enum.auto()


def quantize_weight(
    w: ArrayLike,
    dtype: DType | str,
    *,
    qscheme: QScheme | str = QScheme.SYMMETRIC,
    granularity: CompressionGranularity | str = CompressionGranularity.PER_CHANNEL,
    block_size: int = 32,
    scale_dtype: DType | str | None = None,
    op: str,
) -> QArray:
    """Quantizes one weight as the pass does, in the arithmetic of the weight's own dtype.

    E8M0 scales, which FP4 always has, are rounded after the codes are computed. That loses at
    least twice as much as the MX rule: unless Core AI is the target, use `jaxq.quantize`.

    Args:
        w: The weight.
        dtype: The type of the quantized values.
        qscheme: ASYMMETRIC is for integers only.
        granularity: What shares a scale. FP4 needs PER_BLOCK.
        block_size: Input features in a block, or output channels in a group. It must divide them.
        scale_dtype: None for the weight's dtype, or FP8_E8M0FNU with FP8 weights.
        op: What uses the weight: "linear" [out, in], "matmul" [..., in, out] (a Flax Dense),
            "conv2d" [out, in, h, w], "flax_conv" [h, w, in, out] or "embedding" [vocab, dim].

    >>> quantize_weight(jnp.ones((64, 8)), DType.INT4, granularity="per_block", op="matmul")
    QArray(float32[64, 8] as int4-g32, block=(32, 1))
    """
    config, w = _Config.of(dtype, qscheme, granularity, block_size, scale_dtype), float_array(w)
    if op not in _OPS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(_OPS)}")
    inputs, outputs, least, greatest = _OPS[op]
    if not least <= w.ndim <= greatest:
        raise ValueError(f"a weight of shape {w.shape} has the wrong rank for op {op!r}")
    axes = _Axes(inputs % w.ndim, outputs % w.ndim)
    if problem := config.why_indivisible(w.shape, axes):
        raise ValueError(f"{problem}; choose another block_size or granularity")
    return _quantize(w, config, axes)


def quantize_weights(
    params: Any,
    dtype: DType | str,
    *,
    qscheme: QScheme | str = QScheme.SYMMETRIC,
    granularity: CompressionGranularity | str = CompressionGranularity.PER_CHANNEL,
    block_size: int = 32,
    scale_dtype: DType | str | None = None,
    weight_num_threshold: int = 1024,
) -> Any:
    """`quantize_weight` on the kernels and embeddings of a Flax tree, with each layer's own axes.

    Like the pass, it leaves alone a weight of at most `weight_num_threshold` values, a transposed
    convolution (known by its module's name) and, with a warning, one that its blocks do not divide.

    >>> params = {"kernel": jnp.ones((64, 32)), "bias": jnp.ones(32)}
    >>> quantize_weights(params, DType.INT8)["kernel"]
    QArray(float32[64, 32] as int8, block=(64, 1))
    """
    config = _Config.of(dtype, qscheme, granularity, block_size, scale_dtype)

    def quantize(leaf: Leaf, axes: _Axes) -> QArray:
        return _quantize(float_array(leaf.value), config, axes)

    return _map_weights(quantize, params, config, weight_num_threshold)


def palettize_weights(
    params: Any,
    n_bits: int = 4,
    *,
    granularity: CompressionGranularity | str = CompressionGranularity.PER_TENSOR,
    group_size: int = 32,
    enable_per_channel_scale: bool = False,
    enable_fast_kmeans_mode: bool = True,
    rounding_precision: int = 4,
    weight_num_threshold: int = 1024,
) -> Any:
    """Scalar palettization by exact k-means, of the weights that `quantize_weights` takes.

    It runs on the host, and so not under `jax.jit`.

    Args:
        params: A Flax tree.
        n_bits: 1, 2, 3, 4, 6 or 8.
        granularity: What shares a table: PER_TENSOR, PER_GROUPED_CHANNEL or PER_CHANNEL.
        group_size: The output channels in a group. It must divide them.
        enable_per_channel_scale: Whether each channel is first divided by its largest magnitude.
        enable_fast_kmeans_mode: Whether values are clustered as float16, and with few decimals.
        rounding_precision: How many decimals that keeps.
        weight_num_threshold: A weight of at most this many values is left alone.

    >>> palettize_weights({"kernel": jnp.ones((64, 32))}, 2)["kernel"]
    QArray(float32[64, 32] as lut2-tensor, block=(64, 32))
    """
    if n_bits not in (1, 2, 3, 4, 6, 8):
        raise ValueError(f"n_bits must be 1, 2, 3, 4, 6 or 8, got {n_bits!r}")
    if not isinstance(group_size, numbers.Integral) or group_size <= 0:
        raise ValueError(f"group_size must be a positive int, got {group_size!r}")
    groups = _Config.of(DType.INT8, QScheme.SYMMETRIC, granularity, group_size, None)
    if groups.granularity == "per_block":
        raise ValueError("palettes have no per_block; use per_tensor or per_grouped_channel")
    decimals = rounding_precision if enable_fast_kmeans_mode else None

    def palettize(leaf: Leaf, axes: _Axes) -> QArray:
        w = np.asarray(float_array(leaf.value))
        if not np.isfinite(w).all():
            raise ValueError(f"{leaf.path!r} holds NaN or Inf; repair it")
        return _palettize(w, groups, axes, int(n_bits), enable_per_channel_scale, decimals)

    return _map_weights(palettize, params, groups, weight_num_threshold)


def _map_weights(
    compress: Callable[[Leaf, "_Axes"], QArray], params: Any, config: "_Config", threshold: int
) -> Any:
    leaves, structure = flatten(params)
    values = [leaf.value for leaf in leaves]
    for i, (leaf, kind) in enumerate(zip(leaves, classify(leaves), strict=True)):
        if (
            kind.role not in (Role.WEIGHT, Role.EMBEDDING)
            or leaf.value.size <= threshold
            or "transpose" in module_of(leaf)
        ):
            continue
        axes = _layer_axes(leaf, kind)
        if problem := config.why_indivisible(leaf.value.shape, axes):
            warnings.warn(f"{leaf.path!r} is left unquantized: {problem}", stacklevel=3)
        else:
            values[i] = compress(leaf, axes)
    return structure.unflatten(values)


@dataclasses.dataclass(frozen=True)
class _Axes:
    """Any axis not named here is a window or a batch, which every block spans."""

    inputs: int
    outputs: int
    other_inputs: Shape = ()
    other_outputs: Shape = ()


def _layer_axes(leaf: Leaf, kind: LeafKind) -> _Axes:
    rank = leaf.value.ndim
    contracted = blocks.normalize_axes(kind.axes, leaf.value.shape)
    *other_outputs, outputs = (a for a in range(rank) if a not in contracted)
    inputs = contracted[0] if outputs < contracted[0] else contracted[-1]
    heads = contracted[:-1] if module_of(leaf) == "out" else ()  # attention's [heads, dim, out]
    return _Axes(inputs, outputs, heads, tuple(other_outputs))


def _member(kind: type[_Choice], value: str) -> _Choice:
    if value not in list(kind):
        raise ValueError(f"unknown {kind.__name__} {value!r}; choose from {', '.join(kind)}")
    return kind(value)


@dataclasses.dataclass(frozen=True)
class _Config:
    """The checked options of one call."""

    dtype: DType
    asymmetric: bool
    granularity: CompressionGranularity
    block_size: int
    e8m0: bool

    @classmethod
    def of(
        cls, dtype: str, qscheme: str, granularity: str, block_size: int, scale_dtype: str | None
    ) -> "_Config":
        dtype, granularity = _member(DType, dtype), _member(CompressionGranularity, granularity)
        asymmetric, fp4 = _member(QScheme, qscheme) == "asymmetric", dtype is DType.FP4_E2M1FN
        if not isinstance(block_size, numbers.Integral) or block_size <= 0:
            raise ValueError(f"block_size must be a positive int, got {block_size!r}")
        if dtype is DType.FP8_E8M0FNU:
            raise ValueError(f"{dtype} is a scale_dtype; weights need an integer, FP8 or FP4 dtype")
        if asymmetric and not dtype.is_int():
            raise ValueError(f"{dtype} weights are symmetric only; use QScheme.SYMMETRIC")
        if scale_dtype is not None and (dtype.is_int() or fp4):
            raise ValueError(f"{dtype} weights take no scale_dtype, got '{scale_dtype}'; pass None")
        if scale_dtype not in (None, DType.FP8_E8M0FNU):
            raise ValueError(f"scale_dtype must be None or fp8_e8m0fnu, got '{scale_dtype}'")
        if fp4 and (granularity, block_size) != ("per_block", 32):
            raise ValueError(
                f"{dtype} needs per_block with block_size 32, got {granularity} with {block_size}"
            )
        return cls(dtype, asymmetric, granularity, block_size, fp4 or scale_dtype is not None)

    def block(self, shape: Shape, axes: _Axes) -> Shape:
        extents = dict.fromkeys((*axes.other_outputs, axes.outputs), 1)
        match self.granularity:
            case "per_tensor":
                extents = {}
            case "per_block":
                extents |= {**dict.fromkeys(axes.other_inputs, 1), axes.inputs: self.block_size}
            case "per_grouped_channel":
                extents[axes.outputs] = self.block_size
        return tuple(extents.get(a, max(length, 1)) for a, length in enumerate(shape))

    def why_indivisible(self, shape: Shape, axes: _Axes) -> str | None:
        for axis, extent in enumerate(self.block(shape, axes)):
            if shape[axis] % extent:
                return f"block_size {extent} does not divide axis {axis} of shape {shape}"
        return None

    def format(self, block: Shape, dtype: jnp.dtype) -> Format:
        sizes = {
            "per_tensor": (0, 0),
            "per_channel": (0, 1),
            "per_block": (math.prod(block), 1),
            "per_grouped_channel": (0, self.block_size),
        }[self.granularity]
        scale_dtype = "e8m0" if self.e8m0 else dtype.name
        return Format(self.dtype, block=sizes, asymmetric=self.asymmetric, scale_dtype=scale_dtype)


def _precision(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize < 4 else np.dtype(np.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: jax.Array, config: _Config, axes: _Axes) -> QArray:
    precision = _precision(w.dtype)
    x, block = f32.widen(lax.stop_gradient(w)), config.block(w.shape, axes)
    format, rounded = config.format(block, precision), functools.partial(exact.rounded, precision)
    element, epsilon = element_of(format), rounded(1e-6)

    zero_point = None
    if config.asymmetric:
        (low, high), lowest, highest = scales.block_range(x, block), element.lowest, element.highest
        width = rounded(rounded(high - low) + epsilon)
        scale = rounded(exact.divide(width, highest - lowest))
        moment = rounded(rounded(lowest * high) - rounded(highest * low))
        zero_point = jnp.clip(jnp.round(rounded(exact.divide(moment, width))), lowest, highest)
    else:
        width = rounded(rounded(2 * scales.block_amax(x, block)) + epsilon)
        scale = rounded(exact.divide(width, rounded(2 * element.peak)))
        if not element.signed:
            zero_point = jnp.full_like(scale, element.peak)

    x = blocks.to_blocks(x, block)
    y = jnp.where(x == 0, x, rounded(exact.divide(x, per_block(scale))))  # a float16 scale can be 0
    if not config.asymmetric:
        y = jnp.clip(y, -element.peak, element.peak)
    if zero_point is not None:
        zero_point = zero_point.astype(scales.zero_point_dtype(element))
    codes = coding.encode(y, element, zero_point=jax.tree.map(per_block, zero_point))
    scale = scales.store_scale(jnp.where(jnp.isfinite(width), scale, jnp.nan), format)
    layout = Layout(format, w.dtype, block, centered=element.is_integer and zero_point is None)
    return assemble(codes, w.shape, scales.Scales(scale, zero_point), layout, [axes.inputs])


def _palettize(
    w: np.ndarray, groups: _Config, axes: _Axes, bits: int, by_channel: bool, decimals: int | None
) -> QArray:
    """With a table for each of the `groups`, and scales that are ones unless `by_channel`."""
    granularity = CompressionGranularity.PER_CHANNEL if by_channel else groups.granularity
    config = dataclasses.replace(groups, granularity=granularity)
    group, block = groups.block(w.shape, axes), config.block(w.shape, axes)
    format = dataclasses.replace(config.format(block, _precision(w.dtype)), element=f"lut{bits}")
    scale = np.ones(blocks.grid_shape(w.shape, block), w.dtype)
    if by_channel:
        peaks = np.abs(w).max(tuple(a for a, n in enumerate(block) if n > 1), keepdims=True)
        scale = np.where(peaks == 0, scale, peaks)
        w = w / scale
    codes, grid = np.zeros(w.shape, np.int32), blocks.grid_shape(w.shape, group)
    table = np.zeros((*grid, 1 << bits), w.dtype)
    for index in np.ndindex(grid):
        members = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, group, strict=True))
        entries, codes[members] = _palette(w[members], 1 << bits, decimals)
        table[index] = np.pad(entries, (0, (1 << bits) - len(entries)), "edge")
    for axis, (length, wanted) in enumerate(zip(grid, scale.shape, strict=True)):
        table = table.repeat(wanted // length if length > 1 else 1, axis)
    stored = scales.Scales(jnp.asarray(scale, format.scale_dtype), table=jnp.asarray(table, "f4"))
    by_block = blocks.to_blocks(jnp.asarray(codes), block)
    return assemble(by_block, w.shape, stored, Layout(format, w.dtype, block), [axes.inputs])


def _palette(x: np.ndarray, count: int, decimals: int | None) -> tuple[np.ndarray, np.ndarray]:
    x = x.astype(np.float32)
    is_clustered = len(np.unique(x)) <= count
    if decimals is not None and not is_clustered and np.abs(x).max() <= np.finfo(np.float16).max:
        x = np.round(x.astype(np.float16).astype(np.float32) * 10**decimals) / 10**decimals
    values, places, counts = np.unique(x, return_inverse=True, return_counts=True)
    centroids, clusters = _exact_kmeans(values, counts, count)
    return centroids, clusters[places]


def _exact_kmeans(
    values: np.ndarray, weights: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` centroids of sorted, distinct values, and each value's cluster.

    It is a dynamic program over prefixes, with the divide-and-conquer speedup.
    """
    values, count = values.astype(np.float64), min(count, len(values))
    mass, first, second = (np.append(0, np.cumsum(weights * values**n)) for n in range(3))

    def cost(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        spread = (first[end] - first[start]) ** 2 / np.maximum(mass[end] - mass[start], 1e-300)
        return second[end] - second[start] - spread

    # With `clusters` of them, the least error of each prefix, and where its last cluster starts.
    ends = np.arange(len(values) + 1)
    least, starts = cost(0 * ends, ends), np.zeros((count, len(ends) + 1), np.intp)
    for clusters in range(1, count):
        before, least, start = least, np.full(len(ends), np.inf), starts[clusters]
        start[: clusters + 1], start[-1] = clusters, len(values) - 1
        # A longer prefix never starts its last cluster earlier, so its neighbours bound the search.
        for level in reversed(range((len(values) - clusters).bit_length())):
            end = ends[clusters + (1 << level) :: 2 << level]
            low = start[end - (1 << level)]
            high = np.minimum(start[np.minimum(end + (1 << level), len(ends))], end - 1)
            offsets = np.append(0, np.cumsum(high - low + 1))
            owner = np.repeat(np.arange(len(end)), high - low + 1)
            tried = np.arange(offsets[-1]) - offsets[owner] + low[owner]
            errors = before[tried] + cost(tried, end[owner])
            least[end] = np.minimum.reduceat(errors, offsets[:-1])
            best = np.where(errors == least[end][owner], tried, len(ends))
            start[end] = np.minimum.reduceat(best, offsets[:-1])
    cuts = [len(values)]
    for start in starts[::-1]:
        cuts.insert(0, int(start[cuts[0]]))
    centroids = np.add.reduceat(weights * values, cuts[:-1]) / np.diff(mass[cuts])
    return centroids, np.repeat(np.arange(count), np.diff(cuts))
