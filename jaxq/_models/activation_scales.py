"""Which of a product's activations share a scale."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxq._formats.format import Format
from jaxq._interpreter.sites import Site
from jaxq._kernels.operations import Conv
from jaxq._ops.quantize import quantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, to_array
from jaxq._trees.rules import Rule


def quantize_dynamic(x: jax.Array, axes: tuple[int, ...], format: Format, rule: Rule) -> QArray:
    return quantize(x, format, axis=axes, scaling=rule.scaling, rounding=rule.rounding)


def quantize_each(site: Site, x: jax.Array, format: Format, rule: Rule) -> tuple[Site, QArray]:
    """For a scale that spans rows, but must not span the inputs of different matrices."""
    dims = site.op.dims
    order = [*dims.x_batch, *(a for a in range(x.ndim) if a not in dims.x_batch)]
    batch, contracted = range(len(dims.x_batch)), tuple(map(order.index, dims.x_contracted))
    each = functools.partial(
        quantize_dynamic, axes=tuple(a - x.ndim for a in contracted), format=format, rule=rule
    )
    for _ in batch:
        each = jax.vmap(each)  # type: ignore[assignment]
    dims = dims._replace(x_contracted=contracted, x_batch=tuple(batch))
    return site._replace(op=site.op._replace(dims=dims)), each(x.transpose(order))


def quantize_static(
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


def quantize_images(
    x: jax.Array, op: Conv, format: Format, rule: Rule, bounds: jax.Array | None
) -> QArray | jax.Array:
    """Positions share a scale, as a window crosses them. Groups never do: `vmap` makes them."""
    examples, groups, *_ = op.numbers.lhs_spec
    split = x.reshape(
        *x.shape[:groups], op.groups, x.shape[groups] // op.groups, *x.shape[groups + 1 :]
    )
    apart = [groups, examples + (examples > groups)]
    if format.block == (0, 0):
        format, apart = dataclasses.replace(format, block=(0, 1)), [groups]
    axes = tuple(a for a in range(split.ndim) if a not in apart)
    if bounds is None:
        q = quantize_dynamic(split, (groups + 1,) if format.block[0] else axes, format, rule)
    else:
        bounds = jnp.expand_dims(bounds, [a for a in range(split.ndim) if a != groups])
        q = quantize_static(split, axes, format, rule, bounds)
    return structure.reshape(q, x.shape) or to_array(q).reshape(x.shape)
