"""One layer's three products, as a recipe rounds them. X is [B, T, K] and W is [B, K, N]."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxq._interpreter import ragged
from jaxq._ops.matmul import matmul
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import is_qarray, with_dtype
from jaxq._training.recipe import Recipe, rotation_of
from jaxq._trees.rules import Rule
from jaxq.dtypes import _float32 as f32

RESIDUAL = "jaxq.residual"
_LEAST_ROWS = 128  # in a tile: the longest block of any preset
# Transformer Engine's, for 16. Longer runs have a fixed random sequence.
_SIGNS = np.array([{"+": 1, "-": -1}[sign] for sign in "+++-+------+-+--"])


def trained_experts(
    recipe: Recipe, x: jax.Array, w: jax.Array, key: jax.Array | None, sizes: jax.Array
) -> jax.Array:
    """`lax.ragged_dot`, in tiles of one expert's rows, so that no block spans two experts."""
    size = max(ragged.tile_size(len(x), len(w)), _LEAST_ROWS)
    experts, rows = ragged.tiles_of(len(x), sizes.astype(jnp.int32), size)
    y = trained_product(
        recipe, ragged.into_tiles(x, rows), w, key, jnp.minimum(experts, len(w) - 1)
    )
    return ragged.out_of_tiles(y, rows, len(x))


def trained_product(
    recipe: Recipe, x: jax.Array, w: jax.Array, key: jax.Array | None, experts: jax.Array | None
) -> jax.Array:
    """In float32. `experts` has the matrix of W for each of X, if they do not simply pair up."""
    operands = recipe.wgrad_input, recipe.forward_input, recipe.dgrad_gradient
    lengths = *x.shape[1:], w.shape[2]
    t, k, n = (
        (0, -length % (rotation_of(rule) or 1))
        for length, rule in zip(lengths, operands, strict=True)
    )
    x, w = jnp.pad(x, ((0, 0), t, k)), jnp.pad(w, ((0, 0), k, n))
    return _product(recipe, (x.dtype, w.dtype), x, w, key, experts)[:, : lengths[0], : lengths[2]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(recipe: Recipe, dtypes: Any, x: Any, w: Any, key: Any, experts: Any) -> jax.Array:
    return _forward(recipe, dtypes, x, w, key, experts)[0]


def _forward(recipe: Any, _: Any, x: Any, w: Any, key: Any, experts: Any) -> tuple[jax.Array, Any]:
    """The residuals are quantized here, so that the floats need not be kept."""
    inputs = _rounded(x, recipe.forward_input, 2, key, 0)
    weight = _rounded(w, recipe.forward_weight, 1, key, 1)
    y = _multiply(inputs, weight, experts)
    if recipe.dgrad_weight:
        weight = _signed_and_rounded(w, recipe.dgrad_weight, 2, key, 2)
    if recipe.wgrad_input:
        inputs = _signed_and_rounded(x, recipe.wgrad_input, 1, key, 3)
    kept = jax.tree.map(lambda leaf: checkpoint_name(leaf, RESIDUAL), (inputs, weight))
    return y, (*kept, key, experts)


def _backward(recipe: Any, dtypes: Any, residuals: Any, g: jax.Array) -> tuple[Any, ...]:
    inputs, weight, key, experts = residuals
    for_x = _signed_and_rounded(g, recipe.dgrad_gradient, 2, key, 4)
    for_w = _signed_and_rounded(g, recipe.wgrad_gradient, 1, key, 5)
    dx = _multiply(for_x, weight.transpose(0, 2, 1), experts)
    dw = _multiply(inputs.transpose(0, 2, 1), for_w, None)
    if experts is not None:
        dw = jax.ops.segment_sum(dw, experts, weight.shape[0], indices_are_sorted=True)
    return dx.astype(dtypes[0]), dw.astype(dtypes[1]), None, None


_product.defvjp(_forward, _backward)


def _multiply(a: Any, b: Any, experts: jax.Array | None) -> jax.Array:
    if experts is not None:
        b = jax.tree.map(lambda leaf: leaf[experts], b)
    if is_qarray(a) or is_qarray(b):
        return matmul(a, b)
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _signed_and_rounded(x: jax.Array, rule: Rule | None, axis: int, key: Any, salt: int) -> Any:
    """Both operands of a rotated product get the same signs, which cancel."""
    if size := rotation_of(rule):
        signs = (
            _SIGNS[:size] if size <= len(_SIGNS) else np.random.RandomState(0).choice([-1, 1], size)
        )
        signs = np.resize(signs, x.shape[axis]).reshape(-1, *[1] * (2 - axis))
        x = x * signs.astype(x.dtype)
    return _rounded(x, rule, axis, key, salt)


def _rounded(x: jax.Array, rule: Rule | None, axis: int, key: Any, salt: int) -> Any:
    """Each matrix on its own, so that none shares a scale with another."""
    if rule is None or rule.format is None:
        return x

    def one(x: jax.Array) -> Any:
        own = None
        if rule.rounding == "stochastic":
            # The values give other noise to each layer, step of a loop and shard.
            digest = f32.to_bits(f32.widen(x)).sum(dtype=jnp.int32)
            own = jax.random.fold_in(jax.random.fold_in(key, salt), digest)
        options: dict[str, Any] = {"scaling": rule.scaling, "rounding": rule.rounding, "key": own}
        return with_dtype(quantize(x, rule.format or "", axis=axis - 1, **options), jnp.float32)

    return jax.vmap(one)(x)


def as_matrices(x: jax.Array, *groups: tuple[int, ...]) -> jax.Array:
    """With one axis for each group of its own."""
    return x.transpose(sum(groups, ())).reshape([math.prod(x.shape[a] for a in g) for g in groups])
