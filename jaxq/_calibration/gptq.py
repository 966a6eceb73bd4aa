"""GPTQ (Frantar et al., 2022): each input's rounding error is made up for by later inputs.

Scales are fixed first. Rows are then sorted by the Hessian's diagonal (act-order), and still leave
a QArray whose blocks are contiguous.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._calibration.rows import AsRows, Part
from jaxq._calibration.statistics import Statistics
from jaxq._formats.format import Format, without_rotation
from jaxq._numerics import blocks, exact
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import Coder
from jaxq._numerics.meshes import is_explicitly_sharded, replicated, with_sharding
from jaxq._numerics.scales import Scales, Scaling
from jaxq._numerics.search import fit_scales
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import QArray, assemble, with_dtype, with_transforms
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._qarray.transforms import Rotation
from jaxq.dtypes import _float32 as f32

_DAMPING = 0.01  # of the Hessian's mean diagonal entry, added to each
_MORE_DAMPING = (0, 0.02, 0.1, 0.4, 2, 20)  # of each diagonal entry; the last is nearly rounding
_MARGIN = 0.98  # the losses are estimates, so more damping has to win clearly
_ROWS = 64  # the inputs that are rounded between two matrix products
_HIGHEST = lax.Precision.HIGHEST


class _Recipe(NamedTuple):
    stack: Shape
    inputs: Shape
    format: Format
    axes: Shape
    scaling: Scaling
    groups: tuple[int, int] | None


class Matrices(NamedTuple):
    """Views an array as [matrices, K, N]. `groups` is as in `Statistics`."""

    shape: Shape
    stack: Shape
    inputs: Shape
    groups: tuple[int, int] | None

    def of(self, x: jax.Array) -> jax.Array:
        split, order, leading = self._axes
        length = math.prod(self.shape[a] for a in self.inputs)
        count = math.prod(split[a] for a in order[:leading]) // length
        return x.reshape(split).transpose(order).reshape(count, length, -1)

    def back(self, matrices: jax.Array) -> jax.Array:
        """With N of 1, the result broadcasts against the array."""
        split, order, leading = self._axes
        is_whole = matrices.size == math.prod(self.shape)
        lengths = [split[a] if is_whole or i < leading else 1 for i, a in enumerate(order)]
        x = matrices.reshape(lengths).transpose(np.argsort(order))
        if self.groups:
            return jnp.broadcast_to(x, split).reshape(self.shape)
        return x.squeeze(-1)

    @property
    def _axes(self) -> tuple[Shape, Shape, int]:
        """An axis with a convolution's groups is split in two, and the first counts matrices."""
        shape, (axis, count) = self.shape, self.groups or (len(self.shape), 1)
        split = *shape[:axis], count, *(n // count for n in shape[axis:][:1]), *shape[axis + 1 :]
        stack, inputs = ([a + (a > axis) for a in each] for each in (self.stack, self.inputs))
        leading = *stack, axis, *inputs
        return split, (*leading, *(a for a in range(len(split)) if a not in leading)), len(leading)


def gptq(
    w: jax.Array,
    seen: Statistics,
    format: Format,
    axes: Shape,
    scaling: Scaling,
    tensor_scale: jax.Array | None = None,
) -> QArray:
    """Quantizes `w` in blocks along `axes`, for the least error in its products."""
    recipe = _Recipe(seen.stack, seen.axes, format, axes, scaling, seen.groups)
    return _compiled(w, seen.second_moments, tensor_scale, recipe, named_sharding(w))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _compiled(w: Any, hessians: Any, tensor_scale: Any, recipe: _Recipe, sharding: Any) -> QArray:
    if sharding is None and is_explicitly_sharded(hessians):
        sharding = jax.typeof(hessians).sharding.update(spec=jax.P())
    return sharded_as(sharding, functools.partial(_gptq, recipe=recipe), w, hessians, tensor_scale)


def _gptq(w: jax.Array, hessians: jax.Array, tensor_scale: Any, recipe: _Recipe) -> QArray:
    stack, inputs, format, axes, scaling, groups = recipe
    if rotation := Rotation.asked_by(format, w.shape, recipe.axes):
        return _rotated_gptq(w, hessians, tensor_scale, recipe, rotation)
    coder, dtype, x = Coder(format, scaling), w.dtype, f32.widen(lax.stop_gradient(w))
    block = blocks.block_shape(x.shape, axes, format.block)
    matrices, length = (
        Matrices(x.shape, stack, inputs, groups),
        math.prod(x.shape[a] for a in inputs),
    )
    hessians = hessians.reshape(-1, length, length)

    diagonal = jnp.diagonal(hessians, axis1=1, axis2=2)
    mean = jnp.maximum(diagonal.mean(1, keepdims=True), f32.SMALLEST_NORMAL)
    importance = matrices.back(diagonal / mean + _DAMPING)
    scales = fit_scales(x, format, block, scaling, dtype, stack, importance, tensor_scale)
    grids = scales._replace(tensor_scale=None, table=None)
    each = jax.tree.map(lambda grid: matrices.of(blocks.spread(grid, block, x.shape)), grids)
    tensor_scale = None if scales.tensor_scale is None else scales.tensor_scale.reshape(1)
    tables = scales.table
    if tables is not None:
        cells = [n if a in stack else 1 for a, n in enumerate(x.shape)]
        tables = jnp.broadcast_to(tables, (*cells, tables.shape[-1]))
        tables = jnp.repeat(tables.reshape(-1, tables.shape[-1]), groups[1] if groups else 1, 0)

    def solve(operands: tuple[jax.Array, jax.Array, Scales, jax.Array | None]) -> jax.Array:
        shared = {"tensor_scale": tensor_scale, "table": operands[3]}
        return _solve(*operands[:3], shared, coder, dtype)

    codes = lax.map(solve, (matrices.of(x), hessians / mean[..., None], each, tables))
    codes = blocks.to_blocks(matrices.back(codes), block)
    return assemble(
        codes, x.shape, scales, Layout(format, dtype, block, centered=coder.centered), axes
    )


def _rotated_gptq(
    w: jax.Array, hessians: jax.Array, tensor_scale: Any, recipe: _Recipe, rotation: Rotation
) -> QArray:
    axis, inputs = rotation.axis + w.ndim, recipe.inputs
    if axis in inputs:
        lengths = [w.shape[a] for a in inputs]
        hessians, place = hessians.reshape(-1, *lengths, *lengths), 1 + inputs.index(axis)
        for side in (place, place + len(inputs)):
            hessians = rotation.along(side).apply(hessians)
    plain = recipe._replace(format=without_rotation(recipe.format))
    stored = _gptq(rotation.to_stored(w), hessians, tensor_scale, plain)
    return with_transforms(with_dtype(stored, w.dtype), rotation)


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
    spare = -length % _ROWS

    def in_groups(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((0, spare), (0, 0))).reshape(-1, _ROWS, rows.shape[1])

    feedback = jnp.pad(_feedback(hessian[order][:, order]), ((0, 0), (0, spare)))
    rows, row_scales = jax.tree.map(lambda matrix: in_groups(matrix[order]), (w, scales))

    def round_group(errors: jax.Array, group: tuple) -> tuple[jax.Array, jax.Array]:
        first, rows, row_scales, feedback = group

        def round_row(recent: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            i, wanted, owed, scales, feedback = row
            scales = scales._replace(**shared)
            codes = coder.encode(
                wanted + owed + jnp.dot(feedback, recent, precision=_HIGHEST), scales
            )
            error = wanted - exact.rounded(dtype, coder.decode(codes, scales))
            # A block with NaN or Inf decodes to NaN, and must not spoil the blocks after it.
            return recent.at[i].set(jnp.where(jnp.isfinite(error), error, 0)), codes

        owed = jnp.dot(feedback, errors, precision=_HIGHEST)
        within = lax.dynamic_slice_in_dim(feedback, first, _ROWS, axis=1)
        operands = jnp.arange(_ROWS), rows, owed, row_scales, within
        recent, codes = lax.scan(round_row, jnp.zeros_like(rows), operands)
        return lax.dynamic_update_slice_in_dim(errors, recent, first, axis=0), codes

    groups = jnp.arange(len(rows)) * _ROWS, rows, row_scales, in_groups(feedback)
    _, codes = lax.scan(round_group, jnp.zeros((length + spare, w.shape[1]), w.dtype), groups)
    return lax.collapse(codes, 0, 2)[jnp.argsort(order)]


def best_damping(fitting: jax.Array, held_out: jax.Array) -> jax.Array:
    """The multiple of its diagonal that, added to a Hessian, gives the least error on other rows.

    Rounding errors are taken to be white noise, which the feedback then shapes.
    """
    order = jnp.argsort(-jnp.diagonal(fitting))
    mean = jnp.maximum(jnp.diagonal(fitting).mean(), f32.SMALLEST_NORMAL)
    fitting, held_out = (each[order][:, order] / mean for each in (fitting, held_out))
    noise = jax.random.rademacher(jax.random.key(0), (len(fitting), _ROWS), jnp.float32)

    def loss(damping: jax.Array) -> jax.Array:
        feedback = _feedback(damped(fitting, damping))
        errors = jax.scipy.linalg.solve_triangular(feedback, noise, lower=True, unit_diagonal=True)
        return (errors * jnp.matmul(held_out, errors, precision=_HIGHEST)).sum()

    choices = jnp.array(_MORE_DAMPING, jnp.float32)
    losses = lax.map(loss, choices).at[0].multiply(_MARGIN)
    return jnp.where(losses[0] > 0, choices[losses.argmin()], choices[-1])


def damped(hessian: jax.Array, damping: jax.Array) -> jax.Array:
    return hessian * (1 + damping * jnp.eye(hessian.shape[-1], dtype=hessian.dtype))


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


# How a weight should change to make up for the errors in the inputs that really reach it.
#
# With `X` the float model's inputs and `Y` the quantized one's, least squares adds
# `H⁻¹ Yᵀ(X - Y) W`, where `H = YᵀY` (as in QEP and Qronos). That overfits, so held-out rows decide
# how much is added.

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
