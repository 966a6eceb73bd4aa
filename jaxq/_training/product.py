"""One layer's three products, as a recipe rounds them. The forward one is the served one."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxq._formats.format import without_rotation
from jaxq._interpreter import ragged
from jaxq._interpreter.sites import Multiply, Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.low_precision import is_one_float8_dot
from jaxq._kernels.operations import Conv, Dimensions, Dot
from jaxq._models.activations import rounded_floats, rounded_inputs
from jaxq._numerics.hadamard import rotate_activations
from jaxq._numerics.scales import activation_scaling
from jaxq._ops.matmul import as_multiplied, product_of
from jaxq._ops.quantize import quantize, straight_through
from jaxq._qarray import structure
from jaxq._qarray.qarray import (
    QArray,
    as_floats,
    is_qarray,
    needs_arithmetic,
    rounded_once,
    transforms_of,
    with_dtype,
)
from jaxq._training.recipe import Recipe
from jaxq._trees.rules import Rule, format_of
from jaxq.dtypes import _float32 as f32

RESIDUAL = "jaxq.residual"
_LEAST_ROWS = 128  # in a tile: the longest block of any preset
_WEIGHT_SALT = 2
_STACKS = Dimensions((2,), (1,), (0,), (0,))
# Transformer Engine's, for 16. Longer runs have a fixed random sequence.
_SIGNS = np.array([{"+": 1, "-": -1}[sign] for sign in "+++-+------+-+--"])


def trained_experts(
    recipe: Recipe, site: Site, x: jax.Array, w: Weight, key: Any, sizes: jax.Array
) -> jax.Array:
    """`lax.ragged_dot`, in tiles of one expert's rows, so that no block spans two experts."""
    count = w.value.shape[0]
    size = ragged.tile_size(len(x), count)  # as it is served
    if recipe.wgrad_input or recipe.wgrad_gradient:
        size = max(len(x) // count // _LEAST_ROWS, 1) * _LEAST_ROWS
    experts, rows = ragged.tiles_of(len(x), sizes.astype(jnp.int32), size)
    op = Dot(_STACKS, site.eqn.params["precision"], jnp.promote_types(x.dtype, jnp.float32))
    site, tiles = site._replace(op=op), ragged.into_tiles(x, rows)
    y = trained_product(recipe, site, tiles, w, key, jnp.minimum(experts, count - 1))
    return ragged.out_of_tiles(y, rows, len(x))


def trained_convolution(recipe: Recipe, op: Conv, x: jax.Array, w: Weight, key: Any) -> jax.Array:
    """On the floats that the served one stands for."""
    if isinstance(rule := recipe.forward_input, Rule):
        moved, stored = as_multiplied(op, x, w.value)
        if stored is not w.value:
            x, w = moved, _as_stored(w, stored)
        x = straight_through(x, rounded_floats(op, x, rule, None, _key_for(x, rule, key, 0)))
    return op.on_floats(x, w.floats()).astype(op.dtype)


def trained_product(
    recipe: Any, site: Site, x: jax.Array, w: Weight, key: Any, experts: jax.Array | None = None
) -> jax.Array:
    """`experts` has the matrix of the weight for each of `x`, if they do not simply pair up."""
    x, stored = as_multiplied(site.op, x, w.value)
    w = w if stored is w.value else _as_stored(w, stored)
    master, dims = w.floats() if w.master is None else w.master, site.op.dims
    inputs, w = lax.stop_gradient((x, dataclasses.replace(w, master=None)))
    served = site
    if rule := recipe.forward_input:
        served, inputs = rounded_inputs(site, inputs, rule, key=_key_for(inputs, rule, key, 0))
    y = Multiply().product(
        served, inputs, w if experts is None else w.holding(_chosen(w.value, experts))
    )

    def as_rows(x: Any, dims: Dimensions) -> Any:
        return _as_matrices(x, dims.x_batch, dims.x_free(x.ndim), dims.x_contracted)

    def as_columns(w: Any) -> Any:
        return _as_matrices(w, dims.w_batch, dims.w_contracted, dims.w_free(w.ndim))

    floats = as_rows(x, dims), as_columns(master)
    rounded = as_rows(inputs, served.op.dims), as_columns(rounded_once(w.value))
    flat = y.reshape(*floats[0].shape[:2], -1)
    asked = _Asked(x.dtype, master.dtype, site.op.precision)
    return _with_backward(recipe, asked, flat, floats, rounded, key, experts).reshape(y.shape)


def _as_stored(w: Weight, stored: QArray) -> Weight:
    """Once its rotation or smoothing has moved onto the inputs."""
    master = w.master
    for transform in () if master is None else transforms_of(w.value):
        master = transform.apply(master)  # type: ignore[arg-type]
    return dataclasses.replace(w, value=stored, master=master)


def _chosen(w: Any, experts: jax.Array) -> Any:
    w = structure.split_blocks(w, [0]) if is_qarray(w) else w
    return jax.tree.map(lambda leaf: leaf[experts], w)


class _Asked(NamedTuple):
    """What the model's own product has."""

    x_dtype: np.dtype
    w_dtype: np.dtype
    precision: Any


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_backward(
    recipe: Recipe, asked: _Asked, y: Any, floats: Any, rounded: Any, key: Any, experts: Any
) -> jax.Array:
    """`y` [B, T, N], with the recipe's gradients for the floats X [B, T, K] and W [B, K, N]."""
    return y


def _forward(recipe: Any, _: Any, y: Any, floats: Any, rounded: Any, key: Any, experts: Any) -> Any:
    """The residuals are quantized here, so that the floats need not be kept."""
    (x, w), (inputs, weight) = floats, rounded
    if recipe.dgrad_weight:
        weight = _rounded(w, recipe.dgrad_weight, 2, key, _WEIGHT_SALT)
    if recipe.wgrad_input:
        inputs = _rounded(x, recipe.wgrad_input, 1, key, 3)
    kept = jax.tree.map(lambda leaf: checkpoint_name(leaf, RESIDUAL), (inputs, weight))
    return y, (*kept, key, experts)


def _backward(recipe: Any, asked: _Asked, residuals: Any, g: jax.Array) -> tuple[Any, ...]:
    inputs, weight, key, experts = residuals
    g = g.astype(jnp.promote_types(g.dtype, jnp.float32))
    for_x = _rounded(g, recipe.dgrad_gradient, 2, key, 4)
    for_w = _rounded(g, recipe.wgrad_gradient, 1, key, 5)
    chosen = weight if experts is None else _chosen(weight, experts)
    dx = _multiply(for_x, chosen.transpose(0, 2, 1), asked.precision, asked.x_dtype)
    dw = _multiply(inputs.transpose(0, 2, 1), for_w, asked.precision, asked.w_dtype)
    if experts is not None:
        tiles = dw.astype(g.dtype)
        dw = jax.ops.segment_sum(tiles, experts, weight.shape[0], indices_are_sorted=True)
    return None, (dx.astype(asked.x_dtype), dw.astype(asked.w_dtype)), None, None, None


_with_backward.defvjp(_forward, _backward)


def _multiply(a: Any, b: Any, precision: Any, dtype: np.dtype) -> jax.Array:
    """A bfloat16 result lets an accelerator multiply in bfloat16 too."""
    if not is_qarray(a) and not is_qarray(b):
        return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)
    if is_qarray(a) and is_qarray(b) and is_one_float8_dot(a, b, _STACKS):
        precision = lax.Precision.HIGHEST  # gradients need the sums in full, as Flax asks too
    wide = jnp.promote_types(a.dtype, b.dtype)
    return product_of(a, b, precision, dtype if dtype == jnp.bfloat16 else wide)


def _rounded(x: jax.Array, rule: Rule | None, axis: int, key: Any, salt: int) -> Any:
    """An operand of a backward product. Each matrix has scales of its own."""
    if rule is None or (format := format_of(rule)) is None:
        return x
    if size := format.rotation:  # both operands get the same zeros, signs and rotation
        x = jnp.pad(x, [(0, -n % size * (a == axis)) for a, n in enumerate(x.shape)])
        signs = (
            _SIGNS[:size] if size <= len(_SIGNS) else np.random.RandomState(0).choice([-1, 1], size)
        )
        x *= np.resize(signs, x.shape[axis]).reshape(-1, *[1] * (2 - axis)).astype(x.dtype)
        x = rotate_activations(x.astype(jnp.float32), size, axis)
        format = without_rotation(format)
    scaling = activation_scaling(rule.scaling, format) if salt != _WEIGHT_SALT else rule.scaling

    def one(x: jax.Array) -> QArray:
        own = _key_for(x, rule, key, salt)
        q = quantize(x, format, axis=axis - 1, scaling=scaling, rounding=rule.rounding, key=own)
        return with_dtype(q, jnp.float32)

    return jax.vmap(one)(x)


def _key_for(x: jax.Array, rule: Rule, key: Any, salt: int) -> jax.Array | None:
    """The values give other noise to each layer, step of a loop and shard."""
    if rule.rounding != "stochastic":
        return None
    digest = f32.to_bits(f32.widen(lax.stop_gradient(x))).sum(dtype=jnp.int32)
    return jax.random.fold_in(jax.random.fold_in(key, salt), digest)


def _as_matrices(x: Any, *groups: tuple[int, ...]) -> Any:
    """With one axis for each group of its own. A QArray stays packed if its blocks allow."""
    shape = tuple(math.prod(x.shape[a] for a in group) for group in groups)
    x = x.transpose(sum(groups, ()))
    q = is_qarray(x) and not needs_arithmetic(x) and structure.reshape(x, shape)
    return with_dtype(q, jnp.float32) if q else as_floats(x).reshape(shape)
