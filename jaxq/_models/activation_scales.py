"""Rounds the activations of a product, for serving, fitting and training alike."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format
from jaxq._interpreter.sites import Site
from jaxq._kernels.operations import Axes, Conv, Dimensions, Dot
from jaxq._numerics.hadamard import rotate_activations
from jaxq._numerics.scales import activation_scaling, resolve_scaling
from jaxq._ops.quantize import quantize
from jaxq._ops.smoothed import with_room
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, as_floats, to_array
from jaxq._trees.rules import Rule


def rounded_inputs(
    site: Site, x: jax.Array, rule: Rule, bounds: jax.Array | None = None, key: Any = None
) -> tuple[Site, Any]:
    """The QArray to multiply, and the site with its axes. `bounds` make the scales static."""
    format = Format.parse(rule.format or "")
    op, q = _rounded(site.op, x, rule, bounds, key)
    options = activation_scaling(rule.scaling, format), rule.rounding
    is_default = options == (resolve_scaling(None, format), "nearest_even") and bounds is None
    return site._replace(
        op=op, unrounded=x if is_default and op is site.op and isinstance(op, Dot) else None
    ), q


def _rounded(op: Any, x: jax.Array, rule: Rule, bounds: Any, key: Any) -> tuple[Any, Any]:
    format = Format.parse(rule.format or "")
    scaling = activation_scaling(rule.scaling, format)

    def rounded(x: jax.Array, axes: Axes, format: Format = format) -> QArray:
        return quantize(x, format, axis=axes, scaling=scaling, rounding=rule.rounding, key=key)

    if isinstance(op, Conv):
        return op, _images(x, op, rounded, rule, bounds)
    if bounds is not None:
        return op, _static(x, op.dims.x_contracted, format, rule, bounds)
    if op.dims.x_batch and (format.block[1] != 1 or format.two_level):
        return _each(op, x, rounded)
    return op, rounded(x, op.dims.x_contracted)


def rounded_floats(
    op: Dot | Conv, x: jax.Array, rule: Rule, rotated: tuple[int, int] | None, key: Any = None
) -> jax.Array:
    """What a weight's floats are in effect multiplied by. `rotated` is as in `Use`."""

    def turned(x: jax.Array) -> jax.Array:
        return rotate_activations(with_room(x), *rotated) if rotated else x

    moved, q = _rounded(op, turned(x), rule, None, key)
    y = as_floats(q)
    if isinstance(op, Dot) and moved is not op:
        y = y.transpose(np.argsort(_batch_first(op.dims, x.ndim)))
    return turned(y).astype(x.dtype)


def _batch_first(dims: Dimensions, ndim: int) -> list[int]:
    return [*dims.x_batch, *(a for a in range(ndim) if a not in dims.x_batch)]


def _each(op: Dot, x: jax.Array, rounded: Callable[..., QArray]) -> tuple[Dot, QArray]:
    """For a scale that spans rows, but must not span the inputs of different matrices."""
    dims, order = op.dims, _batch_first(op.dims, x.ndim)
    batch, contracted = range(len(dims.x_batch)), tuple(map(order.index, dims.x_contracted))
    each: Callable[..., QArray] = functools.partial(
        rounded, axes=tuple(a - x.ndim for a in contracted)
    )
    for _ in batch:
        each = jax.vmap(each)
    dims = dims._replace(x_contracted=contracted, x_batch=tuple(batch))
    return op._replace(dims=dims), each(x.transpose(order))


def _static(
    x: jax.Array, axes: tuple[int, ...], format: Format, rule: Rule, bounds: jax.Array
) -> QArray:
    ends = quantize(bounds, dataclasses.replace(format, block=(0, 1)), scaling="range")
    is_uniform = math.prod(bounds.shape[a] for a in axes) == 1
    grid = [1 if is_uniform and a in axes else n for a, n in enumerate(x.shape)]
    scale, zero_point = jax.tree.map(
        lambda y: jnp.broadcast_to(y[..., 0], grid), (ends.scale, ends.zero_point)
    )
    format = dataclasses.replace(format, block=(0 if is_uniform else 1, 1))
    return quantize(
        x, format, axis=axes, rounding=rule.rounding, scale=scale, zero_point=zero_point
    )


def _images(
    x: jax.Array, op: Conv, rounded: Callable[..., QArray], rule: Rule, bounds: jax.Array | None
) -> QArray | jax.Array:
    """Positions share a scale, as a window crosses them. Groups never do: `vmap` makes them."""
    format = Format.parse(rule.format or "")
    examples, groups, *_ = op.numbers.lhs_spec
    split = x.reshape(
        *x.shape[:groups], op.groups, x.shape[groups] // op.groups, *x.shape[groups + 1 :]
    )
    apart = [groups, examples + (examples > groups)]
    if format.block == (0, 0):
        format, apart = dataclasses.replace(format, block=(0, 1)), [groups]
    axes = tuple(a for a in range(split.ndim) if a not in apart)
    if bounds is None:
        q = rounded(split, (groups + 1,) if format.block[0] else axes, format)
    else:
        bounds = jnp.expand_dims(bounds, [a for a in range(split.ndim) if a != groups])
        q = _static(split, axes, format, rule, bounds)
    return structure.reshape(q, x.shape) or to_array(q).reshape(x.shape)
