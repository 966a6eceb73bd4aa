"""How a weight should change to make up for the errors in the inputs that really reach it.

With `X` the float model's inputs and `Y` the quantized one's, least squares adds `H⁻¹ Yᵀ(X - Y) W`,
where `H = YᵀY` (as in QEP and Qronos). That overfits, so held-out rows decide how much is added.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._calibration.rows import AsRows
from jaxq._numerics.meshes import replicated, with_sharding
from jaxq.dtypes import _float32 as f32

_DAMPING = 0.01  # of the Hessian's mean diagonal entry
_HELD_OUT = 4  # one batch in this many
# Where inputs are rounded, the correction that is best for one layer is too much for the model.
_SHARE_WITH_ROUNDED_INPUTS = 0.5


class Moments(NamedTuple):
    """`hessian` is [B, K, K]. For each weight, `owed` is `Yᵀ` times its error: [B, K, N]."""

    hessian: jax.Array
    owed: list[jax.Array]


class Batch(NamedTuple):
    """Each pair is from the float model and the quantized one. A weight may have no residual."""

    inputs: tuple[jax.Array, jax.Array]
    residuals: list[tuple[jax.Array, jax.Array] | None]
    mask: Any


def corrections(
    weights: list[jax.Array],
    batches: Sequence[Batch],
    as_rows: AsRows,
    sharding: Any,
    is_rounded: bool,
) -> tuple[jax.Array, list[jax.Array]]:
    """The Hessian of weights that share an input, and what to add to each.

    It is summed with its rows in `sharding`, and gathered only to be factored.
    """
    entries, length, _ = weights[0].shape
    fitting, held_out = (
        Moments(
            jnp.zeros((entries, length, length), "float32", device=sharding),
            [jnp.zeros_like(w) for w in weights],
        )
        for _ in range(2)
    )
    added = functools.partial(_added, as_rows=as_rows, sharding=sharding)
    for index, batch in enumerate(batches):
        if len(batches) == 1:
            fitting = added(fitting, weights, batch, part=(0, _HELD_OUT - 1))
            held_out = added(held_out, weights, batch, part=(_HELD_OUT - 1, _HELD_OUT))
        elif (len(batches) - 1 - index) % _HELD_OUT:
            fitting = added(fitting, weights, batch, part=(0, _HELD_OUT))
        else:
            held_out = added(held_out, weights, batch, part=(0, _HELD_OUT))
    return _solved(fitting, held_out, _SHARE_WITH_ROUNDED_INPUTS if is_rounded else 1.0)


@functools.partial(jax.jit, static_argnames=("as_rows", "sharding", "part"), donate_argnums=0)
def _added(
    sums: Moments,
    weights: list[jax.Array],
    batch: Batch,
    as_rows: AsRows,
    sharding: Any,
    part: tuple[int, int],
) -> Moments:
    """`part` is where the rows start and end, in shares of one in `_HELD_OUT`."""

    def widened(y: jax.Array) -> jax.Array:
        return replicated(y.astype(jnp.float32))

    x, y = (as_rows(widened(each), batch.mask) for each in batch.inputs)
    rows = slice(*(x.shape[1] * n // _HELD_OUT for n in part))
    columns, owed = y[:, rows].mT, []
    for total, w, residual in zip(sums.owed, weights, batch.residuals, strict=True):
        error = _matmul((x - y)[:, rows], w)
        if residual is not None:  # it can cancel the drift of what it is added to as well
            drift = widened(residual[0]) - widened(residual[1])
            error += drift.reshape(*x.shape[:2], -1)[:, rows]
        owed.append(total + _matmul(columns, error))
    hessian = sums.hessian + _matmul(with_sharding(columns, sharding), columns.mT)
    return Moments(with_sharding(hessian, sharding), owed)


@jax.jit
def _solved(fitting: Moments, held_out: Moments, share: float) -> tuple[jax.Array, list[jax.Array]]:
    fitting, held_out = jax.tree.map(replicated, (fitting, held_out))
    hessian = fitting.hessian + held_out.hessian
    trial, final, changes = _solver(fitting.hessian), _solver(hessian), []
    for fitted, held in zip(fitting.owed, held_out.owed, strict=True):
        # The held-out error is quadratic in the strength, so the best has a closed form.
        step = trial(fitted)
        gain, cost = ((step * y).sum((1, 2)) for y in (held, _matmul(held_out.hessian, step)))
        strength = share * jnp.clip(gain / cost, 0, 1)[:, None, None]
        changes.append(jnp.nan_to_num(strength * final(fitted + held), posinf=0, neginf=0))
    return hessian, changes


def _solver(hessian: jax.Array) -> Callable[[jax.Array], jax.Array]:
    mean = jnp.maximum(jnp.diagonal(hessian, 0, 1, 2).mean(1), f32.SMALLEST_NORMAL)[:, None, None]
    lower = jnp.linalg.cholesky(hessian / mean + _DAMPING * jnp.eye(hessian.shape[1], dtype="f4"))
    return lambda owed: jax.scipy.linalg.cho_solve((lower, True), owed / mean)


_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
