"""How a weight should change to make up for the errors in the inputs that really reach it.

With `X` the float model's inputs and `Y` the quantized one's, least squares adds `H⁻¹ Yᵀ(X - Y) W`,
where `H = YᵀY` (as in QEP and Qronos). That overfits, so held-out rows decide how much is added.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._calibration.gptq import best_damping, damped
from jaxq._calibration.rows import AsRows, Part
from jaxq._numerics.meshes import replicated, with_sharding
from jaxq.dtypes import _float32 as f32

_DAMPING = 0.01  # of the Hessian's mean diagonal entry
# Of the strength that is best for a layer alone. Half has three quarters of that gain, and shrinks
# the layer's results far less, which is a bias that adds up over the layers.
_SHARE = 0.5
_OUTLIER = 3  # times the median row's error; a first token's can outweigh all the others


class Moments(NamedTuple):
    """Sums over rows, for weights that share an input.

    Attributes:
        exact: `XᵀX`, [B, K, K].
        hessian: `YᵀY`, likewise.
        errors: For each weight, `Yᵀ` times the error in its results, [B, K, N].
    """

    exact: jax.Array
    hessian: jax.Array
    errors: list[jax.Array]


class Batch(NamedTuple):
    """Each pair is from the float model and the quantized one. A weight may have no residual.

    `rounded` is the quantized model's input as the product will round it.
    """

    inputs: tuple[jax.Array, jax.Array]
    rounded: jax.Array
    residuals: list[tuple[jax.Array, jax.Array] | None]
    padding: tuple[jax.Array, jax.Array] | None


def moments_of(
    weights: list[jax.Array], batches: Iterable[Batch], part: Part, as_rows: AsRows, sharding: Any
) -> Moments:
    """The Hessians are summed with their rows in `sharding`, and gathered only to be factored."""
    entries, length, _ = weights[0].shape
    hessians = (jnp.zeros((entries, length, length), "float32", device=sharding) for _ in range(2))
    sums = Moments(next(hessians), next(hessians), [jnp.zeros_like(w) for w in weights])
    for batch in batches:
        sums = _added(sums, weights, batch, part, as_rows, sharding)
    return sums


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=0)
def _added(
    sums: Moments,
    weights: list[jax.Array],
    batch: Batch,
    part: Part,
    as_rows: AsRows,
    sharding: Any,
) -> Moments:
    def widened(y: jax.Array) -> jax.Array:
        return replicated(y.astype(jnp.float32))

    paddings = batch.padding or (None, None)
    x, unrounded = (as_rows(widened(batch.inputs[i]), paddings[i]) for i in (0, 1))
    y = as_rows(widened(batch.rounded), paddings[1])
    rows, is_paired = part.of(x.shape[1]), _are_paired(x, unrounded)
    columns, errors = y[:, rows].mT, []
    is_used = is_paired[:, rows] & y[:, rows].any(-1, keepdims=True)
    for total, w, residual in zip(sums.errors, weights, batch.residuals, strict=True):
        error = _matmul((x - y)[:, rows], w)
        if residual is not None:  # it can cancel the drift of what it is added to as well
            drift = widened(residual[0]) - widened(residual[1])
            error += drift.reshape(*x.shape[:2], -1)[:, rows]
        errors.append(total + _matmul(columns, _without_outliers(jnp.where(is_used, error, 0))))

    def added(total: jax.Array, columns: jax.Array) -> jax.Array:
        return with_sharding(
            total + _matmul(with_sharding(columns, sharding), columns.mT), sharding
        )

    return Moments(added(sums.exact, x[:, rows].mT), added(sums.hessian, columns), errors)


def _without_outliers(error: jax.Array) -> jax.Array:
    sizes = jnp.linalg.norm(error, axis=-1, keepdims=True)
    typical = jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan), 1, keepdims=True)
    return error * jnp.nan_to_num(jnp.minimum(1, _OUTLIER * typical / sizes))


def _are_paired(x: jax.Array, y: jax.Array) -> jax.Array:
    """Whether each row is one token in both models. A router that decides otherwise moves them."""
    mean = x.sum(1, keepdims=True) / jnp.maximum(x.any(-1, keepdims=True).sum(1, keepdims=True), 1)
    apart, *sizes = (
        jnp.square(each).sum(-1, keepdims=True) for each in (x - y, x - mean, y - mean)
    )
    return apart < sum(sizes) / 2  # for unrelated rows it is all of that sum


@jax.jit
def corrections(fitting: Moments, held_out: Moments) -> tuple[jax.Array, list[jax.Array]]:
    """The Hessian for GPTQ, and what to add to each weight. Held-out rows tune both."""
    fitting, held_out = jax.tree.map(replicated, (fitting, held_out))
    damping = lax.map(lambda pair: best_damping(*pair), (fitting.hessian, held_out.hessian))
    hessian = damped(fitting.hessian + held_out.hessian, damping[:, None, None])
    trial, final = _solver(damped(fitting.hessian, damping[:, None, None])), _solver(hessian)
    changes = []
    for fitted, held in zip(fitting.errors, held_out.errors, strict=True):
        # The held-out error is quadratic in the strength, so the best has a closed form.
        step = trial(fitted)
        gain, cost = ((step * y).sum((1, 2)) for y in (held, _matmul(held_out.hessian, step)))
        strength = _SHARE * jnp.clip(gain / cost, 0, 1)[:, None, None]
        changes.append(jnp.nan_to_num(strength * final(fitted + held), posinf=0, neginf=0))
    return hessian, changes


def _solver(hessian: jax.Array) -> Callable[[jax.Array], jax.Array]:
    mean = jnp.maximum(jnp.diagonal(hessian, 0, 1, 2).mean(1), f32.SMALLEST_NORMAL)[:, None, None]
    lower = jnp.linalg.cholesky(hessian / mean + _DAMPING * jnp.eye(hessian.shape[1], dtype="f4"))
    return lambda errors: jax.scipy.linalg.cho_solve((lower, True), errors / mean)


_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
