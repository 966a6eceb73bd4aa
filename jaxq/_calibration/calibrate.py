"""`calibrate`."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._calibration.recorder import Recorder, Sums
from jaxq._numerics.blocks import Shape
from jaxq._transforms.conventions import Role
from jaxq._transforms.interpreter import replay
from jaxq._transforms.paths import Leaf, flatten
from jaxq._transforms.statistics import Calibration, Statistics
from jaxq._transforms.tracing import sightings, traced_on_arrays

_SAMPLES = 4


def calibrate(
    fn: Callable[[Any, Any], Any], tree: Any, batches: Iterable[Any], *, progress: bool = True
) -> Calibration:
    """Runs a model on sample data, and collects what reaches each weight's matmul or convolution.

    The result serves GPTQ in `quantize_tree`, static scales in `with_qarrays`, and `plan`. It
    holds K x K floats for a weight with K inputs, however many batches there are.

    Args:
        fn: `fn(tree, batch)` runs the model. It is traced as by `jax.jit`.
        tree: The parameters, as they will go to `quantize_tree`. They are not changed.
        batches: Any iterable of arrays, or of pytrees of them.
        progress: Whether to show a progress bar on standard error.

    Raises:
        ValueError: There is no batch, no weight reaches a product, or an activation is not finite.

    >>> import jax.numpy as jnp, jaxq
    >>> params, batches = {"kernel": jnp.ones((2, 3))}, [jnp.array([[1.0, -2.0]])]
    >>> seen = jaxq.calibrate(lambda p, x: x @ p["kernel"], params, batches, progress=False)
    >>> seen["kernel"].second_moments.tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    from rich.console import Console
    from rich.progress import track

    leaves, structure = flatten(tree)
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    arrays = jax.tree.map(jnp.asarray, arrays)
    geometry: dict[int, tuple[Shape, Shape]] = {}
    sums: dict[int, Sums] = {}
    samples: list[Any] = []

    @functools.partial(jax.jit, donate_argnums=0)
    def add_batch(sums: dict[int, Sums], arrays: dict[int, Any], batch: Any) -> dict[int, Sums]:
        jaxpr = traced_on_arrays(lambda tree: fn(tree, batch), leaves, structure, arrays)
        refs, operands = jax.tree.map(jax.new_ref, sums), dict(arrays)
        for i, (axes, stack) in geometry.items():
            operands[i] = Recorder(sums=refs[i], axes=axes, stack=stack).attach(arrays[i])
        replay(jaxpr, *operands.values())
        return jax.tree.map(jax.freeze, refs)

    bar = {"console": Console(stderr=True), "disable": not progress, "transient": True}
    for batch in track(batches, "Calibrating", **bar):  # type: ignore[arg-type]
        if not samples:
            geometry |= _geometry(lambda tree, first=batch: fn(tree, first), leaves, structure)
            sums = {i: Sums.empty(*_sizes(leaves[i], *both)) for i, both in geometry.items()}
        if len(samples) < _SAMPLES:
            samples.append(jax.tree.map(jnp.array, batch))  # a loader may reuse its buffers
        sums = jax.block_until_ready(add_batch(sums, arrays, batch))
    if not samples:
        raise ValueError("batches is empty; calibrating needs at least one batch of inputs")
    statistics = {
        leaves[i].path: _statistics(leaves[i], *geometry[i], sums.pop(i)) for i in geometry
    }
    return Calibration(statistics, fn, samples)


def _geometry(trace: Any, leaves: list[Leaf], structure: Any) -> dict[int, tuple[Shape, Shape]]:
    """The contracted axes and the stack axes of each weight, at its first product."""
    geometry = {}
    for i, seen in sightings(trace, leaves, structure).items():
        weight = leaves[i].value
        first = next((one for one in seen if one.role is Role.WEIGHT), None)
        if first and weight.size and jnp.issubdtype(weight.dtype, jnp.floating):
            used = first.axes + first.channels
            stack = tuple(a for a, n in enumerate(weight.shape) if a not in used and n > 1)
            geometry[i] = first.axes, stack
    if not geometry:
        raise ValueError(
            "no array of the tree reaches a matmul or a convolution; fn(tree, batch) must run the "
            "model on the tree that it is given, not on one that it closes over"
        )
    return geometry


def _sizes(leaf: Leaf, axes: Shape, stack: Shape) -> tuple[int, int]:
    shape = leaf.value.shape
    return math.prod(shape[a] for a in stack), math.prod(shape[a] for a in axes)


def _statistics(leaf: Leaf, axes: Shape, stack: Shape, sums: Sums) -> Statistics:
    shape = tuple(leaf.value.shape)
    *arrays, finite = _finished(sums, tuple(shape[a] for a in stack))
    if not np.asarray(finite):
        raise ValueError(
            f"the activations that reach {leaf.path!r} hold NaN or Inf, or overflow when squared; "
            "check the batches and the model"
        )
    return Statistics(shape, axes, stack, *arrays)


@functools.partial(jax.jit, static_argnums=1)
def _finished(sums: Sums, stack: Shape) -> tuple[jax.Array, ...]:
    means = sums.products / jnp.maximum(sums.count, 1).astype(jnp.float32)[:, None, None]
    arrays = sums.count, sums.minimum, sums.maximum, means
    return *(x.reshape(stack + x.shape[1:]) for x in arrays), jnp.isfinite(means).all()
