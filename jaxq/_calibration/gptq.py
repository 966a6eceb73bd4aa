"""GPTQ (Frantar et al., 2022), and a correction of its target for errors in earlier layers.

GPTQ rounds one input at a time, and later inputs make up for its error. Scales are fixed first, so
inputs can go in the order of the Hessian's diagonal (act-order) and still leave contiguous blocks.

With `X` the float model's inputs and `Y` the quantized model's, the correction is the least-squares
change `H⁻¹ Yᵀ(X - Y) W`, where `H = YᵀY` (as in QEP and Qronos). That overfits, so held-out rows
decide how much of it is made.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._calibration.matrices import AsRows, Matrices, Part
from jaxq._formats.format import Format
from jaxq._kernels.operations import Dimensions, Dot
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import Coder
from jaxq._numerics.meshes import is_explicitly_sharded, replicated, with_sharding
from jaxq._numerics.scales import Scales, Scaling
from jaxq._numerics.search import fit_scales
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, assemble, with_dtype, with_transforms
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._qarray.transforms import Transform
from jaxq.dtypes import _float32 as f32

_DAMPING = 0.01  # of the Hessian's mean diagonal entry, added to each
_EXTRA_DAMPINGS = (0, 0.02, 0.1, 0.4, 2, 20)  # of each diagonal entry; the last is nearly rounding
_DAMPING_MARGIN = 0.98  # the losses are estimates, so extra damping has to win clearly
_ROWS = 64  # the inputs that are rounded between two matrix products
# Of the correction that is best for a layer alone. Half has three quarters of that gain, and
# shrinks the layer's results far less, which is a bias that adds up over the layers.
_CORRECTION_SHARE = 0.5
_OUTLIER = 3  # times the median row's error; a first token's can outweigh all the others

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Options(NamedTuple):
    """As in `quantize`, but `format` is that of the values stored behind any `transform`."""

    matrices: Matrices
    format: Format
    axes: Shape
    scaling: Scaling
    transform: Transform | None


def gptq(w: jax.Array, hessians: jax.Array, tensor_scale: Any, options: Options) -> QArray:
    """Quantizes `w` for the least error in its products. Each matrix has a Hessian [K, K]."""
    sharding = named_sharding(w)
    if sharding is None and is_explicitly_sharded(hessians):
        sharding = jax.typeof(hessians).sharding.update(spec=jax.P())
    return _compiled(w, hessians, tensor_scale, options, sharding)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _compiled(w: Any, hessians: Any, tensor_scale: Any, options: Options, sharding: Any) -> QArray:
    def quantize(x: jax.Array, hessians: jax.Array, tensor_scale: Any) -> QArray:
        if transform := options.transform:
            x = transform.to_stored(x)
            hessians = _transformed(hessians, transform, options.matrices)
        stored = _plain_gptq(x, hessians, tensor_scale, options)
        return with_transforms(with_dtype(stored, w.dtype), transform)

    return sharded_as(sharding, quantize, w, hessians, tensor_scale)


def _transformed(hessians: jax.Array, transform: Transform, matrices: Matrices) -> jax.Array:
    """Those of the inputs that the stored weight meets, once the transform has moved onto them."""
    lengths, leading = [matrices.shape[a] for a in matrices.inputs], len(matrices.stack_shape)
    hessians = hessians.reshape(*matrices.stack_shape, *lengths, *lengths)
    for first in (leading, leading + len(lengths)):
        side, batch = range(first, first + len(lengths)), range(len(matrices.stack))
        dims = Dimensions(tuple(side), matrices.inputs, tuple(batch), matrices.stack)
        op = Dot(dims, None, hessians.dtype)
        if moved := transform.on_inputs(op, hessians.shape, len(matrices.shape)):
            hessians = moved.apply(hessians)
    return hessians


def _plain_gptq(w: jax.Array, hessians: jax.Array, tensor_scale: Any, options: Options) -> QArray:
    matrices, format, axes, scaling, _ = options
    coder, dtype, x = Coder(format, scaling), w.dtype, f32.widen(lax.stop_gradient(w))
    block, (count, length, _) = blocks.block_shape(x.shape, axes, format.block), matrices.sizes
    hessians = hessians.reshape(count, length, length)

    mean = _mean_diagonal(hessians)[:, None, None]
    importance = matrices.unflatten(jnp.diagonal(hessians, 0, 1, 2)[..., None] / mean + _DAMPING)
    scales = fit_scales(x, format, block, scaling, dtype, matrices.stack, importance, tensor_scale)
    grids = scales._replace(tensor_scale=None, table=None)
    each = jax.tree.map(lambda grid: matrices.flatten(blocks.spread(grid, block, x.shape)), grids)
    tensor_scale = None if scales.tensor_scale is None else scales.tensor_scale.reshape(1)
    if (tables := scales.table) is not None:  # one for each matrix, which its groups share
        cells = [n if a in matrices.stack else 1 for a, n in enumerate(x.shape)]
        tables = jnp.broadcast_to(tables, (*cells, tables.shape[-1])).reshape(-1, tables.shape[-1])
        tables = jnp.repeat(tables, count // len(tables), 0)

    def solve(operands: tuple[jax.Array, jax.Array, Scales, jax.Array | None]) -> jax.Array:
        shared = {"tensor_scale": tensor_scale, "table": operands[3]}
        return _solve(*operands[:3], shared, coder, dtype)

    codes = lax.map(solve, (matrices.flatten(x), hessians / mean, each, tables))
    layout = Layout(format, dtype, block, centered=coder.centered)
    return assemble(
        blocks.to_blocks(matrices.unflatten(codes), block), x.shape, scales, layout, axes
    )


def _solve(
    w: jax.Array,
    hessian: jax.Array,
    scales: Scales,
    shared: dict[str, Any],
    coder: Coder,
    dtype: jnp.dtype,
) -> jax.Array:
    """The codes for a matrix [K, N], given a scale for each entry and what they all share."""
    order, length = jnp.argsort(-jnp.diagonal(hessian)), len(w)
    padding = -length % _ROWS

    def in_groups(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((0, padding), (0, 0))).reshape(-1, _ROWS, rows.shape[1])

    feedback = jnp.pad(_feedback(hessian[order][:, order]), ((0, 0), (0, padding)))
    rows, row_scales = jax.tree.map(lambda matrix: in_groups(matrix[order]), (w, scales))

    def round_group(errors: jax.Array, group: tuple) -> tuple[jax.Array, jax.Array]:
        first, rows, row_scales, feedback = group

        def round_row(recent: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            i, wanted, propagated_error, scales, feedback = row
            scales = scales._replace(**shared)
            codes = coder.encode(wanted + propagated_error + _matmul(feedback, recent), scales)
            error = wanted - exact.rounded(dtype, coder.decode(codes, scales))
            # A block with NaN or Inf decodes to NaN, and must not spoil the blocks after it.
            return recent.at[i].set(jnp.where(jnp.isfinite(error), error, 0)), codes

        propagated_error = _matmul(feedback, errors)
        within = lax.dynamic_slice_in_dim(feedback, first, _ROWS, axis=1)
        operands = jnp.arange(_ROWS), rows, propagated_error, row_scales, within
        recent, codes = lax.scan(round_row, jnp.zeros_like(rows), operands)
        return lax.dynamic_update_slice_in_dim(errors, recent, first, axis=0), codes

    groups = jnp.arange(len(rows)) * _ROWS, rows, row_scales, in_groups(feedback)
    _, codes = lax.scan(round_group, jnp.zeros((length + padding, w.shape[1]), w.dtype), groups)
    return lax.collapse(codes, 0, 2)[jnp.argsort(order)]


def _feedback(hessian: jax.Array) -> jax.Array:
    """How much of each earlier input's error goes to each input: a strictly lower triangle.

    Factoring the reversed Hessian gives this with no inverse. Damping makes up for dead inputs and
    too few rows, and grows if rounding still leaves the matrix indefinite.
    """
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)

    def failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.isnan(state[1]).any() & (state[0] < 1e6)

    def factor(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return 10 * state[0], jnp.linalg.cholesky(hessian[::-1, ::-1] + state[0] * identity)

    _, lower = lax.while_loop(failed, factor, (jnp.float32(_DAMPING), identity * jnp.nan))
    upper = lower[::-1, ::-1]
    return jnp.tril((upper / jnp.diagonal(upper)[None]).T, -1)


def _mean_diagonal(hessians: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.diagonal(hessians, 0, -2, -1).mean(-1), f32.SMALLEST_NORMAL)


class Moments(NamedTuple):
    """Sums over rows, for weights that share an input.

    Attributes:
        float_hessian: `XᵀX`, [B, K, K].
        hessian: `YᵀY`, likewise.
        cross_covariances: For each weight, `Yᵀ` times the error in its results, [B, K, N].
    """

    float_hessian: jax.Array
    hessian: jax.Array
    cross_covariances: list[jax.Array]


class Batch(NamedTuple):
    """What one batch gives weights that share an input. Pairs are (float, quantized) model.

    Attributes:
        inputs: The activations.
        rounded: The quantized model's, as the product will round them.
        residuals: For each weight, the residual stream that its result is added to, or None.
        padding: Which rows are padding, or None.
    """

    inputs: tuple[jax.Array, jax.Array]
    rounded: jax.Array
    residuals: list[tuple[jax.Array, jax.Array] | None]
    padding: tuple[jax.Array, jax.Array] | None


def moments_of(
    weights: list[jax.Array], batches: Iterable[Batch], part: Part, as_rows: AsRows, sharding: Any
) -> Moments:
    """The Hessians are summed with their rows in `sharding`, and gathered only to be factored."""
    count, length, _ = weights[0].shape
    zeros = functools.partial(jnp.zeros, (count, length, length), jnp.float32, device=sharding)
    sums = Moments(zeros(), zeros(), [jnp.zeros_like(w) for w in weights])
    for batch in batches:
        sums = _add_batch(sums, weights, batch, part, as_rows, sharding)
    return sums


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=0)
def _add_batch(
    sums: Moments, weights: Any, batch: Batch, part: Part, as_rows: AsRows, sharding: Any
) -> Moments:
    def widened(y: jax.Array) -> jax.Array:
        return replicated(y.astype(jnp.float32))

    paddings = batch.padding or (None, None)
    x, unrounded = (as_rows(widened(batch.inputs[i]), paddings[i]) for i in (0, 1))
    y, rows = as_rows(widened(batch.rounded), paddings[1]), part.of(x.shape[1])
    is_used = _is_same_token(x, unrounded)[:, rows] & y[:, rows].any(-1, keepdims=True)
    columns, covariances = y[:, rows].mT, []
    for total, w, residual in zip(sums.cross_covariances, weights, batch.residuals, strict=True):
        error = _matmul((x - y)[:, rows], w)
        if residual is not None:  # the weight can cancel the residual stream's error as well
            drift = widened(residual[0]) - widened(residual[1])
            error += drift.reshape(*x.shape[:2], -1)[:, rows]
        covariances.append(total + _matmul(columns, _clip_outliers(jnp.where(is_used, error, 0))))

    def add_products(total: jax.Array, columns: jax.Array) -> jax.Array:
        products = _matmul(with_sharding(columns, sharding), columns.mT)
        return with_sharding(total + products, sharding)

    float_hessian = add_products(sums.float_hessian, x[:, rows].mT)
    return Moments(float_hessian, add_products(sums.hessian, columns), covariances)


def _clip_outliers(error: jax.Array) -> jax.Array:
    sizes = jnp.linalg.norm(error, axis=-1, keepdims=True)
    typical = jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan), 1, keepdims=True)
    return error * jnp.nan_to_num(jnp.minimum(1, _OUTLIER * typical / sizes))


def _is_same_token(x: jax.Array, y: jax.Array) -> jax.Array:
    """Whether each row holds the same token in both models, as a router may move tokens."""
    mean = x.sum(1, keepdims=True) / jnp.maximum(x.any(-1, keepdims=True).sum(1, keepdims=True), 1)
    apart, *sizes = (
        jnp.square(each).sum(-1, keepdims=True) for each in (x - y, x - mean, y - mean)
    )
    return apart < sum(sizes) / 2  # for unrelated rows it is all of that sum


def corrections(fitting: Moments, held_out: Moments) -> tuple[jax.Array, list[jax.Array]]:
    """The damped Hessian for GPTQ, and what to add to each weight. Held-out rows tune both."""
    hessian, *factors = _factored(fitting.hessian, held_out.hessian)
    pairs = zip(fitting.cross_covariances, held_out.cross_covariances, strict=True)
    return hessian, [_correction(factors, held_out.hessian, *pair) for pair in pairs]


@jax.jit
def _factored(fitting: jax.Array, held_out: jax.Array) -> tuple[Any, ...]:
    """The damped Hessian of all the rows, and `_cholesky` of the fitting rows' and of that."""
    fitting, held_out = replicated(fitting), replicated(held_out)
    damping = lax.map(lambda pair: _best_damping(*pair), (fitting, held_out))[:, None, None]
    hessian = _damped(fitting + held_out, damping)
    return hessian, _cholesky(_damped(fitting, damping)), _cholesky(hessian)


@jax.jit
def _correction(factors: Any, held_hessian: jax.Array, fitted: jax.Array, held: jax.Array) -> Any:
    def solve(factor: tuple[jax.Array, jax.Array], right: jax.Array) -> jax.Array:
        return jax.scipy.linalg.cho_solve((factor[0], True), right / factor[1])

    held_hessian, fitted, held = map(replicated, (held_hessian, fitted, held))
    # The held-out error is quadratic in the strength, so the best has a closed form.
    step = solve(factors[0], fitted)
    gain, cost = ((step * y).sum((1, 2)) for y in (held, _matmul(held_hessian, step)))
    strength = _CORRECTION_SHARE * jnp.clip(gain / cost, 0, 1)[:, None, None]
    return jnp.nan_to_num(strength * solve(factors[1], fitted + held), posinf=0, neginf=0)


def _best_damping(fitting: jax.Array, held_out: jax.Array) -> jax.Array:
    """The multiple of its diagonal that, added to a Hessian, gives the least error on other rows.

    Rounding errors are taken to be white noise, which the feedback then shapes.
    """
    order, mean = jnp.argsort(-jnp.diagonal(fitting)), _mean_diagonal(fitting)
    fitting, held_out = (each[order][:, order] / mean for each in (fitting, held_out))
    noise = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (len(fitting), _ROWS))

    def loss(damping: jax.Array) -> jax.Array:
        feedback = _feedback(_damped(fitting, damping))
        errors = jax.scipy.linalg.solve_triangular(feedback, noise, lower=True, unit_diagonal=True)
        return (errors * _matmul(held_out, errors)).sum()

    choices = jnp.array(_EXTRA_DAMPINGS, jnp.float32)
    losses = lax.map(loss, choices).at[0].multiply(_DAMPING_MARGIN)
    return jnp.where(losses[0] > 0, choices[losses.argmin()], choices[-1])


def _damped(hessian: jax.Array, damping: jax.Array) -> jax.Array:
    return hessian * (1 + damping * jnp.eye(hessian.shape[-1], dtype=hessian.dtype))


def _cholesky(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lower factor of the Hessian over its mean diagonal entry, and that mean."""
    mean, identity = _mean_diagonal(hessian)[:, None, None], jnp.eye(hessian.shape[1], dtype="f4")
    return jnp.linalg.cholesky(hessian / mean + _DAMPING * identity), mean
