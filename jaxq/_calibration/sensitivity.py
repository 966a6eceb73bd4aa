"""How much a model's output suffers from an error in each weight."""

import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._calibration.statistics import Calibration, warn_of_no_data
from jaxq._interpreter.call import open_call, run_call
from jaxq._interpreter.sites import Multiply
from jaxq._trees.paths import Leaf, Structure


def fisher_diagonal(
    calibration: Calibration,
    leaves: Sequence[Leaf],
    structure: Structure,
    wanted: Sequence[int],
) -> dict[int, jax.Array]:
    """For each entry of the wanted leaves, the mean square of its effect on the output.

    One backward pass from a random change of the output gives an unbiased estimate of them all.
    """
    if (fn := calibration._fn) is None:
        raise ValueError(
            "plan differentiates the model, which a saved calibration does not hold; call "
            "load_calibration(path, fn, batches)"
        )
    arrays = {i: leaf.value for i, leaf in enumerate(leaves) if leaf.is_array}
    weights = {i: jnp.asarray(arrays.pop(i)) for i in wanted}

    @jax.jit(donate_argnums=0)
    def add(total: Any, weights: Any, others: Any, batch: Any, key: jax.Array) -> Any:
        def probed(weights: Any) -> jax.Array:
            values = others | weights
            tree = structure.unflatten(values.get(i, leaf.value) for i, leaf in enumerate(leaves))
            return _probe(run_call(open_call(fn, (tree, batch), {}), lambda _: Multiply()), key)

        gradients = jax.grad(probed)(weights)
        return jax.tree.map(lambda t, g: t + g.astype(jnp.float32) ** 2, total, gradients)

    total = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), weights)
    try:
        for seed, batch in enumerate(calibration._samples):
            total = add(total, weights, arrays, batch, jax.random.key(seed))
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"plan differentiates the function that was calibrated, and could not: {error}. "
            "Calibrate one that returns logits or a loss, or plan without a calibration"
        ) from error
    for i, squares in total.items():
        if not jnp.isfinite(squares).all():
            raise ValueError(
                f"the model's gradient for {leaves[i].path!r} is NaN or Inf; check the model, or "
                "plan without a calibration"
            )
    return _with_unseen_as_average(total, leaves)


def _with_unseen_as_average(
    total: dict[int, jax.Array], leaves: Sequence[Leaf]
) -> dict[int, jax.Array]:
    """A weight that these batches did not use would otherwise get the fewest bits."""
    means = {i: float(squares.mean()) for i, squares in total.items() if squares.any()}
    if unseen := [i for i in total if i not in means]:
        warn_of_no_data(
            [repr(leaves[i].path) for i in unseen], "count as of average sensitivity", 3
        )
    average = statistics.fmean(means.values() or [1.0])
    return total | {i: jnp.full_like(total[i], average) for i in unseen}


def _probe(outputs: Any, key: jax.Array) -> jax.Array:
    floats = (
        y for y in jax.tree.leaves(outputs) if jnp.issubdtype(jnp.result_type(y), jnp.floating)
    )
    if (y := next(floats, None)) is None:
        raise ValueError("it returns no floats")
    y = jnp.asarray(y, jnp.float32)
    noise = jax.random.rademacher(key, y.shape, y.dtype)
    if y.ndim == 0 or y.shape[-1] == 1:
        return (y * noise).sum()
    # With these weights, the expected square of a change is twice its KL divergence.
    weights = jnp.sqrt(jax.nn.softmax(jax.lax.stop_gradient(y)))
    return (jax.nn.log_softmax(y) * weights * noise).sum()
