"""Runs a kernel on each device's shards, once XLA has decided how its operands are sharded."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, use_abstract_mesh

from jaxq._numerics.meshes import shape_of
from jaxq._qarray.sharding import can_cut, own_shard, shardings_for_cut
from jaxq._version import __version__


class _Labelled(NamedTuple):
    """An abstract array or QArray, with a label for each axis."""

    value: Any
    labels: Sequence[int]
    whole_blocks: bool


def per_shard(
    on_shards: Callable[..., Any],
    on_whole: Callable[..., Any],
    operands: Sequence[Any],
    labels: Sequence[Sequence[int]],
    mesh_shape: Sequence[int],
    description: str,
    whole_blocks: bool = False,
) -> Any:
    """`on_whole(*operands)`, computed shard by shard. The last operand is gathered only for FSDP.

    Args:
        on_shards: The same function, for one device's part.
        on_whole: Gives the result's shape.
        operands: QArrays among them have no scattered blocks.
        labels: For the axes of each operand and then of the result, as in an einsum.
        mesh_shape: The sizes of the mesh's axes, if known, or else the number of devices.
        description: Tells this from other work on the same arrays. JAX's persistent cache cannot
            see into the functions.
        whole_blocks: Whether no block may straddle two shards.
    """
    leaves, tree = jax.tree.flatten(list(operands))
    result = jax.eval_shape(on_whole, *operands)
    values = [
        _Labelled(*pair, whole_blocks)
        for pair in zip(shape_of([*operands, result]), labels, strict=True)
    ]
    firsts = [0, *itertools.accumulate(len(jax.tree.leaves(x)) for x in operands)]

    def partition(_: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        mesh, given = _prime_mesh(inputs[0], mesh_shape), [*inputs, *outputs]
        axes = _choose_axes(mesh, values, [given[first] for first in firsts])
        cuts = [jax.P(*map(axes.get, value.labels)) for value in values]
        summed = tuple(name for label in axes if label not in labels[-1] for name in axes[label])

        def run(*leaves: jax.Array) -> tuple[jax.Array, ...]:
            with use_abstract_mesh(AbstractMesh((), ())):
                local = jax.tree.unflatten(tree, map(_without_mesh_p.bind, leaves))
                parts = zip(local, values, cuts, strict=False)
                y = on_shards(*(own_shard(x, whole.value, mesh, cut) for x, whole, cut in parts))
                return lax.psum(tuple(jax.tree.leaves(y)), summed)

        *taken, made = (
            shardings_for_cut(whole.value, mesh, cut)
            for whole, cut in zip(values, cuts, strict=True)
        )
        return mesh, run, tuple(made), tuple(itertools.chain(*taken))

    @custom_partitioning
    def call(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(on_whole(*jax.tree.unflatten(tree, leaves))))

    rule, sizes = _sharding_rule(values, math.prod(mesh_shape))
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
    digest = hashlib.sha256(f"{__version__} {description} {tree}".encode()).hexdigest()
    with set_xla_metadata(jaxq=digest):
        return jax.tree.unflatten(jax.tree.structure(result), call(*leaves))


def _prime_mesh(leaf: Any, mesh_shape: Sequence[int]) -> Mesh:
    """XLA may shard over a part of a mesh axis, so each prime factor becomes an axis."""
    shape = []
    for size in mesh_shape:
        while size > 1:
            shape.append(next(n for n in range(2, size + 1) if size % n == 0))
            size //= shape[-1]
    devices = np.array([*_slices(leaf)]).reshape(shape)
    return Mesh(devices, tuple(f"shard{i}" for i in range(len(shape))))


def _choose_axes(
    mesh: Mesh, values: Sequence[_Labelled], given: Sequence[Any]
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


def _fits(values: Sequence[_Labelled], label: int, parts: int) -> bool:
    return all(
        can_cut(x, labels.index(label), parts, whole_blocks)
        for x, labels, whole_blocks in values
        if label in labels
    )


def _cuts(mesh: Mesh, leaf: Any, labels: Sequence[int]) -> dict[str, tuple[float, int]]:
    """For each mesh axis that cuts an axis of the leaf: its relative stride, and that label."""
    slices, found = _slices(leaf), {}
    for name, step in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True):
        for axis, index in enumerate(slices[mesh.devices[tuple(step)]]):
            if index.start:
                found[name] = index.start / (leaf.shape[axis] * mesh.size), labels[axis]
    return found


def _slices(leaf: Any) -> dict[Any, tuple[slice, ...]]:
    """Each device's slices, in XLA's order. The shape is scaled up to divide evenly."""
    count = leaf.sharding.num_devices
    return leaf.sharding.devices_indices_map(tuple(length * count for length in leaf.shape))


# Drops the caller's mesh from a shard's type. An Explicit one would add sharding constraints.
_without_mesh_p = core.Primitive("without_mesh")
_without_mesh_p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_without_mesh_p, lambda _, x: [x])


def _sharding_rule(values: Sequence[_Labelled], devices: int) -> tuple[str, dict[str, Any]]:
    """For Shardy. Leaves differ in length along an axis, so they share only a factor of it."""
    shared: dict[int, int] = {}
    for x, labels, _ in values:
        for label, length in zip(labels, jax.tree.leaves(x)[0].shape, strict=True):
            shared[label] = math.gcd(shared.get(label, devices), length)
    sizes, alone, fresh = {}, set(), itertools.count()

    def factors(label: int, length: int) -> str:
        common, own = f"shared{label}", f"own{next(fresh)}"
        if shared[label] == 1 or length % shared[label]:
            return own
        if length == shared[label]:
            alone.add(common)
            return common
        sizes.update({common: shared[label], own: length // shared[label]})
        return f"({common} {own})"

    def axes(labels: Sequence[int], shape: Sequence[int]) -> str:
        entries = [f"own{next(fresh)}" for _ in shape[len(labels) :]]  # of a table
        return " ".join([*map(factors, labels, shape), *entries])

    *inputs, outputs = (
        ", ".join(axes(labels, leaf.shape) for leaf in jax.tree.leaves(x))
        for x, labels, _ in values
    )
    return f"{', '.join(inputs)} -> {outputs}", {k: n for k, n in sizes.items() if k not in alone}
