"""Products of two QArrays that hardware can run on their narrow values."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._formats.element import Element
from jaxq._formats.format import element_of, is_mx
from jaxq._kernels.dimensions import Dimensions
from jaxq._kernels.portable import on_result, scale_result
from jaxq._numerics.meshes import is_explicitly_sharded
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, check_leaves, codes_of
from jaxq.dtypes._codec import sign_extended

# A sum of this many products of bytes, less their zero points, cannot overflow an int32.
_LONGEST_INTEGER_SUM = 1 << 15
_SHORTEST_GROUP = 16


@functools.partial(jax.jit, static_argnames=("dims", "dtype", "only_scaled"))
def narrow_dot(
    x: QArray, w: QArray, dims: Dimensions, dtype: jnp.dtype, only_scaled: bool
) -> jax.Array | None:
    """The product, or None if the two formats have no such form."""
    for q in (x, w):
        check_leaves(q)
        if is_explicitly_sharded(q) or not q.size or q._offset is not None or q._order is not None:
            return None
    if (block := _native_block(x, dims.swapped)) and block == _native_block(w, dims):
        return _scaled_dot(x, w, dims, block).astype(dtype)
    elements = element_of(x.format), element_of(w.format)
    integers = all(element.is_integer and element.bits > 1 for element in elements)
    floats = all(map(_fits_float8, elements)) and x.zero_point is None and w.zero_point is None
    if only_scaled or not (integers or floats):
        return None
    y = _by_group(x, w, dims, integers)
    return None if y is None else y.astype(dtype)


def _native_block(q: QArray, dims: Dimensions) -> int | None:
    """The block size, if `q` is MX or NVFP4 along the one contracted axis."""
    if len(dims.w_contracted) != 1 or not (is_mx(q.format) or str(q.format) == "nvfp4"):
        return None
    (axis,), size = dims.w_contracted, q.format.block[0]
    plain = q.block_shape == tuple(size if a == axis else 1 for a in range(q.ndim))
    return size if plain and (q._tensor_scale is None or q._tensor_scale.shape[axis] == 1) else None


def _scaled_dot(x: QArray, w: QArray, dims: Dimensions, block: int) -> jax.Array:
    """`lax.scaled_dot` needs whole blocks, and operands of one rank."""

    def stacked(q: QArray, dims: Dimensions) -> tuple[jax.Array, jax.Array]:
        def as_rows(part: jax.Array) -> jax.Array:
            part = part.transpose(*dims.w_batch, *dims.w_free(q.ndim), axis)
            return part.reshape(*part.shape[: len(dims.w_batch)], -1, part.shape[-1])

        (axis,), values = dims.w_contracted, q.values
        if spare := -q.shape[axis] % block:
            values = jnp.pad(values, [(0, spare * (a == axis)) for a in range(q.ndim)])
        return as_rows(values), lax.bitcast_convert_type(as_rows(q._scale), q.format.scale_dtype)

    # Before JAX 0.12, a CPU cannot run the product if XLA folds a transpose into its left side.
    operands = lax.optimization_barrier((stacked(x, dims.swapped), stacked(w, dims)))
    (lhs, lhs_scale), (rhs, rhs_scale) = operands
    batch, last = tuple(range(len(dims.w_batch))), (lhs.ndim - 1,)
    y = lax.scaled_dot(
        lhs,
        rhs,
        lhs_scale=lhs_scale,
        rhs_scale=rhs_scale,
        dimension_numbers=((last, last), (batch, batch)),
        preferred_element_type=jnp.float32,
    )
    free = [x.shape[a] for a in dims.x_free(x.ndim)] + [w.shape[a] for a in dims.w_free(w.ndim)]
    y = y.reshape(*y.shape[: len(batch)], *free)
    for q, own, left in ((x, dims.swapped, True), (w, dims, False)):
        if q._tensor_scale is not None:
            y *= on_result(q._tensor_scale, q, own, y.ndim, left=left)
    return y


def _by_group(x: QArray, w: QArray, dims: Dimensions, integers: bool) -> jax.Array | None:
    """One narrow product for each stretch of the contracted axes in which no scale changes."""
    pairs = list(zip(dims.x_contracted, dims.w_contracted, strict=True))
    extents = {
        pair: [q.block_shape[a] for q, a in zip((x, w), pair, strict=True) if q._scale.shape[a] > 1]
        for pair in pairs
    }
    grouped = [pair for pair in pairs if extents[pair]]
    if integers and math.prod(w.shape[a] for a in dims.w_contracted) > _LONGEST_INTEGER_SUM:
        if len(pairs) > 1:
            return None
        grouped, extents[pairs[0]] = pairs, [*extents[pairs[0]], _LONGEST_INTEGER_SUM]
    if not grouped:
        return _one_group(x, w, dims, integers)
    (x_axis, w_axis), size = grouped[0], math.gcd(*extents[grouped[0]])
    if len(grouped) > 1 or size % 8 or size < _SHORTEST_GROUP:
        return None

    def group(start: int | jax.Array, size: int) -> jax.Array:
        left, right = (
            structure.slice_axis(q, a, start, size) for q, a in ((x, x_axis), (w, w_axis))
        )
        return _one_group(left, right, dims, integers)

    count, rest = divmod(w.shape[w_axis], size)
    first = group(count * size, rest) if rest else jnp.zeros_like(group(0, size))
    starts = jnp.arange(count, dtype=jnp.int32) * size
    return lax.scan(lambda y, start: (y + group(start, size), None), first, starts)[0]


def _one_group(x: QArray, w: QArray, dims: Dimensions, integers: bool) -> jax.Array:
    y = _integer_dot(x, w, dims) if integers else _float8_dot(x, w, dims)
    return scale_result(scale_result(y, x, dims.swapped, left=True), w, dims)


def _float8_dot(x: QArray, w: QArray, dims: Dimensions) -> jax.Array:
    left, right = (
        q.values if element_of(q.format).bits == 8 else q.values.astype(jnp.float8_e4m3fn)
        for q in (x, w)
    )
    return lax.dot_general(left, right, dims.numbers, preferred_element_type=jnp.float32)


def _fits_float8(element: Element) -> bool:
    return bool(element.floating) or (element.is_integer and element.bits <= 4)


def _integer_dot(x: QArray, w: QArray, dims: Dimensions) -> jax.Array:
    """(a - za) · (b - zb), expanded so that only signed bytes are multiplied."""

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        return lax.dot_general(left, right, dims.numbers, preferred_element_type=jnp.int32)

    def ones(q: QArray, free: tuple[int, ...]) -> jax.Array:
        return jnp.ones([1 if a in free else n for a, n in enumerate(q.shape)], jnp.int8)

    (a, a_zero), (b, b_zero) = _signed_bytes(x), _signed_bytes(w)
    y, a_ones, b_ones = dot(a, b), ones(x, dims.x_free(x.ndim)), ones(w, dims.w_free(w.ndim))
    if b_zero is not None:
        b_zero = on_result(b_zero, w, dims, y.ndim)
        y -= b_zero * dot(a, b_ones)
    if a_zero is not None:
        b_sums = dot(a_ones, b) - (0 if b_zero is None else b_zero * dot(a_ones, b_ones))
        y -= on_result(a_zero, x, dims.swapped, y.ndim, left=True) * b_sums
    return y.astype(jnp.float32)


def _signed_bytes(q: QArray) -> tuple[jax.Array, jax.Array | None]:
    """The values as int8, and the zero points that go with those."""
    element = element_of(q.format)
    zero_point = None if q._zero_point is None else q._zero_point.astype(jnp.int32)
    if element.signed and element.bits == 8:  # decoding would copy the weight
        return q._data, zero_point
    if element.signed:
        return sign_extended(codes_of(q), element.bits).astype(jnp.int8), zero_point
    center = int(element.center)
    if not q._layout.centered:
        zero_point = (
            jnp.zeros_like(q._scale, jnp.int32) if zero_point is None else zero_point
        ) - center
    return (codes_of(q) - center).astype(jnp.int8), zero_point
