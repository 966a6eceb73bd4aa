"""Decoding a tile of a packed matrix in Mosaic GPU's registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.element import Element
from jaxq._formats.format import element_of
from jaxq._kernels.decode import affine, raw_unit, raw_values
from jaxq._kernels.pallas.matmul_operands import group_of
from jaxq._kernels.pallas.on_mosaic_gpu import plgpu
from jaxq._numerics import elements, packing
from jaxq._numerics.platforms import cuda_capability
from jaxq._qarray.qarray import QArray, with_leaves
from jaxq.dtypes import _float32 as f32

SMALLEST_GROUP_BYTES = 8  # the width of a tile of `wgmma`'s registers
_MMA_TILE_WIDTH = 16

Scales = list[dict[str, jax.Array]]  # each side leaf's vector of channels, for each group


@dataclasses.dataclass(frozen=True)
class TileDecoder:
    """For tiles of [channels, depth] bytes in `layout`, from an abstract `q` whose `axis` is K."""

    q: QArray
    axis: int
    channels: int
    depth: int
    layout: Any

    def load_scales(self, grids: dict[str, Any], channels: Any, step: Any) -> Scales:
        """Straight from global memory, since their tiles are too small and ragged for TMA."""

        def load(grid: Any, start: Any) -> jax.Array:
            layout, block = self.layout.reduce(1), jnp.int32(self.q.block_shape[self.axis])
            if grid.size == 1:
                return plgpu.layout_cast(jnp.full(self.channels, grid[0, 0]), layout)
            index = jnp.minimum(lax.div(start, block), grid.shape[self.axis] - 1)
            vector = grid.at[channels, index] if self.axis else grid.at[index, channels]
            return plgpu.load(vector, layout=layout, optimized=False)

        first, found = jnp.int32(step) * self.depth, []
        for byte in range(0, self.depth, self._group_bytes):
            start = (first + byte) * self._run
            changing = {n: g for n, g in grids.items() if not byte or g.shape[self.axis] > 1}
            found.append({name: load(grid, start) for name, grid in changing.items()})
        return found

    def weights(self, data: jax.Array, scales: Scales) -> jax.Array:
        """The first code of every byte, then the second, and so on."""
        element = element_of(self.q.format)
        unit = raw_unit(element) if element.floating and not _is_cast(element) else element.unit
        groups = [affine(with_leaves(self.q, **scales[0] | group), unit) for group in scales]
        grids = jax.tree.map(self._spread, *groups)
        planes = [grids.apply(_values(data, place, element)) for place in range(self._run)]
        return jnp.concatenate(planes, 1).astype(self.q.dtype)

    @property
    def _run(self) -> int:
        return packing.codes_per_run(element_of(self.q.format).bits)

    @property
    def _group_bytes(self) -> int:
        return min(group_of(self.q, self.axis) // self._run, self.depth)

    def _spread(self, *vectors: jax.Array) -> jax.Array:
        """Each group's vector over its columns. That only gives its registers more names."""
        is_narrow = self._group_bytes < _MMA_TILE_WIDTH and self.layout != plgpu.Layout.WGMMA
        shape = self.channels, _MMA_TILE_WIDTH if is_narrow else self._group_bytes

        def columns(vector: jax.Array) -> jax.Array:
            vector = plgpu.layout_cast(vector, self.layout.reduce(1))
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [0]), self.layout)

        pieces = list(map(columns, vectors))
        if is_narrow:
            column = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 1), self.layout)
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [jnp.where(column < self._group_bytes, *pair) for pair in pairs]
        return jnp.concatenate(pieces, 1)


def _is_cast(element: Element) -> bool:
    return element.name in ("float8_e4m3fn", "float8_e5m2") and cuda_capability() >= (9, 0)


def _values(data: jax.Array, place: int, element: Element) -> jax.Array:
    """Of the codes at one place in each byte: floats in steps of `raw_unit`, integers whole."""
    if _is_cast(element):
        return lax.bitcast_convert_type(data.astype(jnp.uint8), element.name).astype(jnp.float32)
    shift, data = place * element.bits, data.astype(jnp.int32)
    if element.name == "float4_e2m1fn":  # as `raw_values`, in the 32-bit operations that a GPU has
        half = (data << 28 - shift) >> 19 & 0x8E00
        return lax.bitcast_convert_type(half.astype(jnp.int16), jnp.float16).astype(jnp.float32)
    if element.floating:
        return raw_values((data << 8 - element.bits - shift).astype(jnp.int8), element)
    if element.table:
        return elements.decode(data >> shift, element)
    # Converting an integer is slow. Under this exponent, the code's last bit is worth one.
    exponent, bias = f32.MANTISSA_BITS - shift, -element.lowest
    anchor = (f32.BIAS + exponent) << f32.MANTISSA_BITS | bias << shift
    return f32.from_bits(data & ((1 << element.bits) - 1) << shift ^ anchor) - (
        2.0**exponent + bias
    )
