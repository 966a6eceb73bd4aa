"""The arithmetic of Core AI's k-means palettizer, on one weight."""

import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._numerics.exact_kmeans import cluster
from jaxq._numerics.scales import Scales
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, assemble


def palettize(
    w: np.ndarray,
    format: Format,
    group: Shape,
    channel: Shape | None,
    inputs: int,
    decimals: int | None,
) -> QArray:
    """With a table for each block of the shape `group`, and a scale for each of `channel`.

    Args:
        w: Finite floats.
        format: Of the result.
        group: The extents that share a table.
        channel: Those that share a scale, or None for scales of one.
        inputs: The axis to pack along.
        decimals: How many the fast mode keeps, or None not to use it.
    """
    block, count = channel or group, 1 << int(format.element[-1])
    scale = np.ones(blocks.grid_shape(w.shape, block), w.dtype)
    if channel:
        peaks = np.abs(w).max(tuple(a for a, n in enumerate(channel) if n > 1), keepdims=True)
        scale = np.where(peaks == 0, scale, peaks)
    scaled = w / scale if channel else w
    codes, cells = np.zeros(w.shape, np.int32), blocks.grid_shape(w.shape, group)
    table = np.zeros((*cells, count), w.dtype)
    for cell in np.ndindex(cells):
        own = tuple(slice(i * n, (i + 1) * n) for i, n in zip(cell, group, strict=True))
        entries, codes[own] = _palette(scaled[own], count, decimals)
        table[cell] = np.pad(entries, (0, count - len(entries)), "edge")
    for axis, (length, wanted) in enumerate(zip(cells, scale.shape, strict=True)):
        table = table.repeat(wanted // length if length > 1 else 1, axis)
    scales = Scales(jnp.asarray(scale, format.scale_dtype), table=jnp.asarray(table, jnp.float32))
    layout = Layout(format, w.dtype, block)
    return assemble(blocks.to_blocks(jnp.asarray(codes), block), w.shape, scales, layout, [inputs])


def _palette(x: np.ndarray, count: int, decimals: int | None) -> tuple[np.ndarray, np.ndarray]:
    x = x.astype(np.float32)
    is_clustered = len(np.unique(x)) <= count
    if decimals is not None and not is_clustered and np.abs(x).max() <= np.finfo(np.float16).max:
        x = np.round(x.astype(np.float16).astype(np.float32) * 10**decimals) / 10**decimals
    values, places, counts = np.unique(x, return_inverse=True, return_counts=True)
    centroids, clusters = cluster(values, counts, count)
    return centroids, clusters[places]
