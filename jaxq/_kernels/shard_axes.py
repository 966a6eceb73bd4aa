"""Which axis of a kernel's work each mesh axis cuts. Any choice is right, but few move no data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxq._qarray.sharding import can_cut


class Labelled(NamedTuple):
    """An abstract array or QArray, with a label for each axis."""

    value: Any
    labels: Sequence[int]
    whole_blocks: bool


def prime_mesh(leaf: Any, mesh_shape: Sequence[int]) -> Mesh:
    """XLA may shard over a part of a mesh axis, so each prime factor becomes an axis."""
    shape = []
    for size in mesh_shape:
        while size > 1:
            shape.append(next(n for n in range(2, size + 1) if size % n == 0))
            size //= shape[-1]
    devices = np.array([*_slices(leaf)]).reshape(shape)
    return Mesh(devices, tuple(f"shard{i}" for i in range(len(shape))))


def choose_axes(
    mesh: Mesh, values: Sequence[Labelled], given: Sequence[Any]
) -> dict[int, tuple[str, ...]]:
    """The mesh axes for each label. `given` has each value's first leaf, as XLA would shard it."""
    found = [_cuts(mesh, leaf, value.labels) for leaf, value in zip(given, values, strict=True)]
    first, weight, result = found[0], found[-2], found[-1]
    wanted = []
    for name in mesh.axis_names:
        # Where the rows keep this mesh axis, as under FSDP, the weight is gathered.
        keeps_rows = name in first and name in result and first[name][1] == result[name][1]
        order = (result,) if keeps_rows else (weight, result, first)
        wanted += [(*cuts[name], name) for cuts in order if name in cuts][:1]
    axes: dict[int, tuple[str, ...]] = {}
    for _, label, name in sorted(wanted, reverse=True):
        more = (*axes.get(label, ()), name)
        if _fits(values, label, math.prod(mesh.shape[each] for each in more)):
            axes[label] = more
    return axes


def _fits(values: Sequence[Labelled], label: int, parts: int) -> bool:
    return all(
        can_cut(x, labels.index(label), parts, whole_blocks)
        for x, labels, whole_blocks in values
        if label in labels
    )


def _cuts(mesh: Mesh, leaf: Any, labels: Sequence[int]) -> dict[str, tuple[float, int]]:
    """For each mesh axis that cuts the leaf: a step's share of the axis, and the axis's label."""
    slices, found = _slices(leaf), {}
    for name, step in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True):
        for axis, index in enumerate(slices[mesh.devices[tuple(step)]]):
            if index.start:
                found[name] = index.start / (leaf.shape[axis] * mesh.size), labels[axis]
    return found


def _slices(leaf: Any) -> dict[Any, tuple[slice, ...]]:
    """By device, in XLA's order. The shape is scaled up, since XLA's shards may be uneven."""
    count = leaf.sharding.num_devices
    return leaf.sharding.devices_indices_map(tuple(length * count for length in leaf.shape))
