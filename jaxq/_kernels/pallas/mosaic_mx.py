"""MX quantize and dequantize in Mosaic GPU.

Mosaic GPU cannot reshape values. So each thread takes whole blocks, as 32 vectors that hold one
entry of each block, and both the maximum and the packing are elementwise.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.format import Format, element_of
from jaxq._kernels.pallas.backends import Backend
from jaxq._kernels.pallas.mx_tiles import BLOCK, bytes_of, mx_codes, mx_values
from jaxq._kernels.pallas.on_mosaic_gpu import launch, plgpu
from jaxq._numerics import packing
from jaxq._numerics.scales import Scaling, e8m0_codes
from jaxq.dtypes import _float32 as f32

_THREADS = 128
_VECTOR_BYTES = 8  # what a thread moves at once

Vectors = Sequence[jax.Array]


class _Part(NamedTuple):
    """An array with `size` entries for each block. `length` includes a short last block's."""

    size: int
    length: int
    dtype: Any


def quantize(
    backend: Backend, x: jax.Array, format: Format, scaling: Scaling
) -> Sequence[jax.Array]:
    """The packed data and the scales of [count, length, width], blocked along its length."""
    element = element_of(format)
    run = packing.codes_per_run(element.bits)
    codes_of = jax.jit(lambda entry, scale: mx_codes(entry, scale, format))  # traced once

    def encode(entries: Vectors) -> Sequence[Vectors]:
        entries = [entry.astype(jnp.float32) for entry in entries]
        amax = functools.reduce(jnp.maximum, map(f32.magnitude_bits, entries))
        scale, data = e8m0_codes(amax, element, scaling), []
        for first in range(0, BLOCK, run):
            codes = (codes_of(entries[first + i], scale) << i * element.bits for i in range(run))
            data += bytes_of(functools.reduce(operator.or_, codes), element.bits)
        return data, [scale]

    floats, *stored = _parts(format, x.shape[1], x.dtype)
    return _map_blocks(backend, encode, [x], [floats], stored)


def dequantize(
    backend: Backend, data: jax.Array, scale: jax.Array, format: Format, length: int, dtype: Any
) -> jax.Array:
    """The inverse of `quantize`."""
    bits = element_of(format).bits
    values_of = jax.jit(lambda codes, scale: mx_values(codes, scale, format, dtype))

    def decode(data: Vectors, scales: Vectors) -> Sequence[Vectors]:
        fields = (packing.run_field(data, i * bits, bits) for i in range(BLOCK))
        return [[values_of(field, scales[0].astype(jnp.int32)) for field in fields]]

    floats, *stored = _parts(format, length, dtype)
    return _map_blocks(backend, decode, [data, scale], stored, [floats])[0]


def _parts(format: Format, length: int, dtype: Any) -> list[_Part]:
    """The floats, the packed data and the scales."""
    element = element_of(format)
    size, packed = (packing.packed_length(n, element.bits) for n in (BLOCK, length))
    return [
        _Part(BLOCK, length, dtype if dtype != jnp.float64 else jnp.float32),
        _Part(size, packed, element.storage_dtype),
        _Part(1, -(-length // BLOCK), jnp.uint8),
    ]


def _map_blocks(
    backend: Backend,
    fn: Callable[..., Sequence[Vectors]],
    arrays: Sequence[jax.Array],
    inputs: Sequence[_Part],
    outputs: Sequence[_Part],
) -> Sequence[jax.Array]:
    """`fn` on each block of [count, length, width] arrays.

    Mosaic GPU has no masks. One kernel does the whole tiles in place, and then another does a
    padded copy of each ragged edge. A ragged last axis is copied whole.
    """
    (count, _, width), parts = arrays[0].shape, [*inputs, *outputs]
    whole, blocks = min(p.length // p.size for p in parts), -(-parts[0].length // parts[0].size)

    def shaped(parts: Sequence[_Part], blocks: int) -> list[_Part]:
        return [part._replace(length=blocks * part.size) for part in parts]

    if width == 1 and (blocks > 1 or not whole):
        # A store needs aligned rows. Padded to whole blocks, they also run on into each other.
        flat = [
            jnp.pad(x[..., 0], [(0, 0), (0, blocks * part.size - part.length)]).reshape(
                -1, part.size, 1
            )
            for x, part in zip(arrays, inputs, strict=True)
        ]
        done = _map_blocks(backend, fn, flat, shaped(inputs, 1), shaped(outputs, 1))
        return [y.reshape(count, -1, 1)[:, : p.length] for y, p in zip(done, outputs, strict=True)]
    across = 2 if width > 1 else 0  # the axis that threads lie along
    lanes = arrays[0].shape[across]
    vector = math.gcd(width if width % _THREADS else width // _THREADS, 4)
    tile = _THREADS * (vector if width >= 4 * _THREADS else 1)
    if whole and lanes >= tile:
        results = [*_whole_tiles(backend, fn, arrays, inputs, outputs, whole, tile)]
    else:
        results = [jnp.zeros((count, part.length, width), part.dtype) for part in outputs]
    covered = lanes // tile * tile * bool(whole)
    for first, start, stop in ((whole, 0, covered), (0, covered, lanes)):
        if first == blocks or start == stop:
            continue
        edge = []
        for x, part in zip(arrays, inputs, strict=True):
            x = lax.slice_in_dim(x[:, first * part.size :], start, stop, axis=across)
            padding = [(0, 0), (0, blocks * part.size - part.length), (0, 0)]
            padding[across] = 0, (start - stop) % _THREADS
            edge.append(jnp.pad(x, padding))
        done = _map_blocks(
            backend, fn, edge, *(shaped(p, blocks - first) for p in (inputs, outputs))
        )
        for i, (y, part) in enumerate(zip(done, outputs, strict=True)):
            y = lax.slice_in_dim(
                y[:, : part.length - first * part.size], 0, stop - start, 1, across
            )
            corner = [start * (across == 0), first * part.size, start * (across == 2)]
            results[i] = lax.dynamic_update_slice(results[i], y, corner)
    return results


def _whole_tiles(
    backend: Backend,
    fn: Callable[..., Sequence[Vectors]],
    arrays: Sequence[jax.Array],
    inputs: Sequence[_Part],
    outputs: Sequence[_Part],
    blocks: int,
    tile: int,
) -> Sequence[jax.Array]:
    """Leaves unwritten what lies beyond `blocks`, or beyond the last whole tile of threads."""
    (count, _, width), parts = arrays[0].shape, [*inputs, *outputs]

    def load(ref: Any, vector: int) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED(ref.shape, vector)
        return plgpu.load(ref, layout=layout, optimized=False)

    def down_columns(place: Sequence[Any], *refs: Any) -> None:
        matrix, block, columns = *place[:2], jax.ds(place[2] * tile, tile)
        rows = [
            [ref.at[matrix, block * part.size + i, columns] for i in range(part.size)]
            for ref, part in zip(refs, parts, strict=True)
        ]
        results = fn(*([load(row, tile // _THREADS) for row in x] for x in rows[: len(inputs)]))
        for y, vectors in zip(rows[len(inputs) :], results, strict=True):
            for row, vector in zip(y, vectors, strict=True):
                row[...] = vector.astype(row.dtype)

    def along_rows(place: Sequence[Any], *refs: Any) -> None:
        """Shared memory turns coalesced reads and writes into a block for each thread."""
        rows = jax.ds(place[0] * tile, tile)
        tiles = [
            (ref.at[rows], staged, part)
            for ref, staged, part in zip(refs, refs[len(parts) :], parts, strict=False)
        ]
        vectors = []
        for x, staged, part in tiles[: len(inputs)]:
            staged[:, : part.size] = load(x, _aligned_vector(part))
            vectors.append([staged[:, i : i + 1] for i in range(part.size)])
        for (y, staged, part), result in zip(tiles[len(inputs) :], fn(*vectors), strict=True):
            for i, vector in enumerate(result):
                staged[:, i : i + 1] = vector.astype(part.dtype)
            y[...] = load(staged.at[:, : part.size], _aligned_vector(part))

    if width > 1:
        results = [jax.ShapeDtypeStruct((count, p.length, width), p.dtype) for p in outputs]
        return launch(backend, down_columns, arrays, results, (count, blocks, width // tile))
    results = [jax.ShapeDtypeStruct((count, p.length), p.dtype) for p in outputs]
    matrices, scratch = [x[..., 0] for x in arrays], list(map(_staggered, parts))
    found = launch(backend, along_rows, matrices, results, [count // tile], scratch)
    return [y[..., None] for y in found]


def _aligned_vector(part: _Part) -> int:
    return math.gcd(part.size, _VECTOR_BYTES // jnp.dtype(part.dtype).itemsize)


def _staggered(part: _Part) -> Any:
    """A row for each thread, an odd number of vectors long so that a column spans the banks."""
    vector = _VECTOR_BYTES // jnp.dtype(part.dtype).itemsize
    return plgpu.SMEM((_THREADS, (-(-part.size // vector) | 1) * vector), part.dtype)
