"""Dots and convolutions of two QArrays, computed in int8, FP8 or a block-scaled type."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.format import element_of, is_mx
from jaxq._kernels.decode import SCALE_LEAVES, affine, scaled_by_both
from jaxq._kernels.operations import Conv, Dimensions, Kernel, Problem
from jaxq._numerics import blocks
from jaxq._numerics.platforms import cuda_capability
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, codes_of, layout_of, leaves_of, values_as
from jaxq.dtypes._codec import sign_extended
from jaxq.dtypes._table import DType

# A sum of this many products of bytes, less their zero points, cannot overflow an int32.
_LONGEST_INTEGER_SUM = 1 << 15
_SHORTEST_GROUP = 16
INTEGER_LEAVES = SCALE_LEAVES | {"zero_point"}


def _why_not_scaled(problem: Problem) -> str | None:
    block = _scaled_dot_block(problem.x, problem.op.dims.swapped)
    if not block or block != _scaled_dot_block(problem.w, problem.op.dims):
        return "both operands must be MX, or both NVFP4, along the contracted axis"
    if any(map(jax.export.is_symbolic_dim, problem.x.shape + problem.w.shape)):
        return "lax.scaled_dot needs concrete shapes"
    if problem.platform == "cuda" and (problem.exported or cuda_capability() < (8, 9)):
        return "XLA cannot compile lax.scaled_dot for a GPU before Ada"
    is_split = (element_of(q.format).bits == 4 and q.shape[-1] % 2 for q in (problem.x, problem.w))
    if problem.platform == "cuda" and any(is_split):
        return "XLA crashes on FP4 whose rows end within a byte, before JAX 0.12"
    formats = problem.x.format, problem.w.format
    dtypes = (dtype for f in formats for dtype in (element_of(f).values_dtype, f.scale_dtype))
    if not problem.has_dtypes(*dtypes):
        return f"{problem.platform} lacks the dtypes of MX and NVFP4"
    if problem.on_accelerator and problem.is_precise:
        return "lax.scaled_dot takes no precision"
    return None


def _why_not_narrow(problem: Problem) -> str | None:
    x, w = problem.x, problem.w
    if not are_integers(x, w) and not (_fits_float8(x) and _fits_float8(w)):
        return "the elements fit neither int8 nor FP8"
    if not are_integers(x, w) and not problem.has_dtypes(*map(_float8_dtype, (x, w))):
        return f"{problem.platform} lacks this kind of FP8"
    groups = _groups(x, w, problem.op.dims)
    if groups and problem.on_accelerator:
        return "a loop over groups would write the whole result at each step"
    if len(groups) > 1 or any(size % 8 or size < _SHORTEST_GROUP for _, _, size in groups):
        return f"groups must run along one axis, in multiples of 8 from {_SHORTEST_GROUP}"
    if groups and problem.partitioned:
        return "XLA would gather the weight for its loop over groups"
    return None


def are_integers(*operands: QArray) -> bool:
    return all(element_of(q.format).is_integer and element_of(q.format).bits > 1 for q in operands)


def _scaled_dot_block(q: QArray, dims: Dimensions) -> int | None:
    """The block size, if `q` is MX or NVFP4 along the one contracted axis."""
    if len(dims.w_contracted) != 1 or not (is_mx(q.format) or str(q.format) == "nvfp4"):
        return None
    (axis,), size = dims.w_contracted, q.format.block[0]
    plain = q.block_shape == tuple(size if a == axis else 1 for a in range(q.ndim))
    tensor_scale = leaves_of(q).tensor_scale
    return size if plain and (tensor_scale is None or tensor_scale.shape[axis] == 1) else None


def _scaled_dot(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """`lax.scaled_dot` needs whole blocks, and operands of one rank."""
    dims, block = problem.op.dims, w.format.block[0]

    def stacked(q: QArray, dims: Dimensions) -> tuple[jax.Array, jax.Array]:
        def as_rows(part: jax.Array) -> jax.Array:
            part = part.transpose(*dims.w_batch, *dims.w_free(q.ndim), axis)
            return part.reshape(*part.shape[: len(dims.w_batch)], -1, part.shape[-1])

        (axis,), values = dims.w_contracted, q.values
        if spare := -q.shape[axis] % block:
            values = jnp.pad(values, [(0, spare * (a == axis)) for a in range(q.ndim)])
        return as_rows(values), lax.bitcast_convert_type(
            as_rows(leaves_of(q).scale), q.format.scale_dtype
        )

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
    if (x_scale := leaves_of(x).tensor_scale) is None:
        return y
    x_scale = _broadcast_to_result(x_scale, x, dims.swapped, y.ndim, left=True)
    return scaled_by_both(
        y, x_scale, _broadcast_to_result(leaves_of(w).tensor_scale, w, dims, y.ndim)
    )


def _groups(x: QArray, w: QArray, dims: Dimensions) -> list[tuple[int, int, int]]:
    """(axis of x, axis of w, size) for each contracted axis that must be summed in pieces."""
    length, groups = math.prod(w.shape[a] for a in dims.w_contracted), []
    for pair in zip(dims.x_contracted, dims.w_contracted, strict=True):
        sides = zip((x, w), pair, strict=True)
        extents = [q.block_shape[a] for q, a in sides if structure.grid_shape(q)[a] > 1]
        if are_integers(x, w) and length > _LONGEST_INTEGER_SUM:
            extents.append(_LONGEST_INTEGER_SUM)
        if extents:
            groups.append((*pair, math.gcd(*extents)))
    return groups


def _by_group(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """One int8 or FP8 dot for each stretch of the contracted axes in which no scale changes."""
    dims = problem.op.dims
    if not (groups := _groups(x, w, dims)):
        return _one_group(problem, x, w)
    ((x_axis, w_axis, size),) = groups

    def group(start: int | jax.Array, size: int) -> jax.Array:
        left, right = (
            structure.slice_axis(q, a, start, size) for q, a in ((x, x_axis), (w, w_axis))
        )
        return _one_group(problem, left, right)

    count, rest = divmod(w.shape[w_axis], size)
    first = group(count * size, rest) if rest else jnp.zeros_like(group(0, size))
    starts = jnp.arange(count, dtype=jnp.int32) * size
    return lax.scan(lambda y, start: (y + group(start, size), None), first, starts)[0]


def _one_group(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    dims = problem.op.dims
    y = _integer_dot(problem, x, w) if are_integers(x, w) else _float8_dot(problem, x, w)
    a = affine(x, 1).map(
        lambda grid: _broadcast_to_result(grid, x, dims.swapped, y.ndim, left=True)
    )
    b = affine(w, 1).map(lambda grid: _broadcast_to_result(grid, w, dims, y.ndim))
    return scaled_by_both(y * a.first * b.first, a.last, b.last)


def _broadcast_to_result(
    grid: jax.Array, q: QArray, dims: Dimensions, ndim: int, *, left: bool = False
) -> jax.Array:
    """A grid that is constant along the contracted axes, shaped to broadcast against a product.

    `dims` has `q` as its weight, and `left` says that its free axes come first in the product.
    """
    shape = [1 if n == 1 else length for n, length in zip(grid.shape, q.shape, strict=True)]
    kept = (*dims.w_batch, *dims.w_free(q.ndim))
    grid = blocks.spread(grid, q.block_shape, tuple(shape)).transpose(*kept, *dims.w_contracted)
    first = len(kept) if left else len(dims.w_batch)
    others = range(first, first + ndim - len(kept))
    return jnp.expand_dims(grid.reshape(grid.shape[: len(kept)]), others)


def is_one_float8_dot(x: QArray, w: QArray, dims: Dimensions) -> bool:
    return (
        not are_integers(x, w) and _fits_float8(x) and _fits_float8(w) and not _groups(x, w, dims)
    )


def _float8_dot(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """Unless it is asked for more, a GPU adds FP8 products with fewer bits than float32 has."""
    precision = lax.Precision.HIGHEST if problem.is_precise else lax.Precision.DEFAULT
    left, right = (values_as(_float8_dtype(q), q) for q in (x, w))
    return lax.dot_general(left, right, problem.op.dims.numbers, precision, jnp.float32)


def _float8_dtype(q: QArray) -> DType:
    element = element_of(q.format)
    return element.values_dtype if element.bits == 8 else DType.FLOAT8_E4M3FN


def _fits_float8(q: QArray) -> bool:
    element, is_shifted = element_of(q.format), leaves_of(q).zero_point is not None
    fits = bool(element.floating) or (element.is_integer and element.bits <= 4)
    return fits and not is_shifted and not layout_of(q).centered


def _integer_dot(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """(a - za) · (b - zb), expanded so that only signed bytes are multiplied."""
    dims = problem.op.dims

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        return lax.dot_general(left, right, dims.numbers, lax.Precision.DEFAULT, jnp.int32)

    def ones(q: QArray, free: tuple[int, ...]) -> jax.Array:
        return jnp.ones([1 if a in free else n for a, n in enumerate(q.shape)], jnp.int8)

    (a, a_zero), (b, b_zero) = signed_bytes(x), signed_bytes(w)
    if problem.platform == "cuda" and not problem.partitioned:
        # Before JAX 0.12, XLA fails on a dot into which it fuses a convolution's layout.
        a = lax.optimization_barrier(a.ravel()).reshape(a.shape)
    y, a_ones, b_ones = dot(a, b), ones(x, dims.x_free(x.ndim)), ones(w, dims.w_free(w.ndim))
    if b_zero is not None:
        b_zero = _broadcast_to_result(b_zero, w, dims, y.ndim)
        y -= b_zero * dot(a, b_ones)
    if a_zero is not None:
        b_sums = dot(a_ones, b) - (0 if b_zero is None else b_zero * dot(a_ones, b_ones))
        y -= _broadcast_to_result(a_zero, x, dims.swapped, y.ndim, left=True) * b_sums
    return y.astype(jnp.float32)


def signed_bytes(q: QArray) -> tuple[jax.Array, jax.Array | None]:
    """The values as int8, and the zero points that go with those."""
    element, stored = element_of(q.format), leaves_of(q)
    zero_point = None if stored.zero_point is None else stored.zero_point.astype(jnp.int32)
    if element.signed and element.bits == 8:  # decoding would copy the weight
        return stored.data, zero_point
    if element.signed:
        return sign_extended(codes_of(q), element.bits).astype(jnp.int8), zero_point
    center = int(element.center)
    if not layout_of(q).centered:
        zero_point = jnp.zeros_like(stored.scale, jnp.int32) if zero_point is None else zero_point
        zero_point -= center
    return (codes_of(q) - center).astype(jnp.int8), zero_point


def why_not_integer_sums(problem: Problem) -> str | None:
    """Why a convolution is not sums of integers, times a scale from each side."""
    x, w, numbers = problem.x, problem.w, problem.op.numbers
    if not are_integers(x, w):
        return "both operands must be integers"
    (_, features, *positions), (_, *summed) = numbers.lhs_spec, numbers.rhs_spec
    cuts_groups = x.block_shape[features] % w.shape[summed[0]]
    grids = [structure.grid_shape(q)[a] for q, axes in ((x, positions), (w, summed)) for a in axes]
    if set(grids) != {1} or (cuts_groups and structure.grid_shape(x)[features] != 1):
        return "each sum must have just one scale on each side"
    return None


def _why_not_conv(problem: Problem) -> str | None:
    if reason := why_not_integer_sums(problem):
        return reason
    width, *window = (problem.w.shape[a] for a in problem.op.numbers.rhs_spec[1:])
    if width * math.prod(window) > _LONGEST_INTEGER_SUM:
        return "its sums could overflow an int32"
    is_plain = len(window) <= 2 and math.prod(window) > 1 and not problem.op.is_transposed
    if problem.platform == "cpu" and (not is_plain or width == 1 < problem.op.groups):
        return (
            "on a CPU, XLA is faster with floats if it is pointwise, depthwise, transposed or 3-D"
        )
    return None


def _convolve(op: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    """In 2-D, with features last and no dilated input. On a CPU any other is up to 50x slower."""
    params, (lhs, rhs, out) = dict(op.params), op.numbers
    added, ndim = max(4 - x.ndim, 0), max(x.ndim, 4)
    x, w = x.transpose(lhs[0], *lhs[2:], lhs[1]), w.transpose(*rhs[2:], rhs[1], rhs[0])
    x = lax.pad(x, jnp.int8(0), [(0, 0, n - 1) for n in (1, *params["lhs_dilation"], 1)])
    x, w = _in_row_major_order(x), _in_row_major_order(w)
    images, kernel = (0, ndim - 1, *range(1, ndim - 1)), (ndim - 1, ndim - 2, *range(ndim - 2))
    y = lax.conv_general_dilated(
        jnp.expand_dims(x, range(1, 1 + added)),
        jnp.expand_dims(w, range(added)),
        (1,) * added + params["window_strides"],
        ((0, 0),) * added + params["padding"],
        rhs_dilation=(1,) * added + params["rhs_dilation"],
        dimension_numbers=lax.ConvDimensionNumbers(images, kernel, images),
        feature_group_count=op.groups,
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.int32,
    )
    y = lax.optimization_barrier(y).squeeze(range(1, 1 + added))
    return y.transpose(np.argsort([out[0], *out[2:], out[1]]))


def _in_row_major_order(x: jax.Array) -> jax.Array:
    """Otherwise XLA turns the transpose into a layout, and widens the bytes before copying."""
    return lax.optimization_barrier(x.reshape(x.shape[0], -1)).reshape(x.shape)


def _integer_conv(problem: Problem, x: QArray, w: QArray) -> jax.Array:
    """Expanded as in `_integer_dot`. The arrays of ones are padded with zeros, like the input."""
    op = problem.op
    examples, outputs = op.numbers.lhs_spec[0], op.numbers.rhs_spec[0]

    def ones(q: QArray, axis: int, length: int) -> jax.Array:
        return jnp.ones([length if a == axis else n for a, n in enumerate(q.shape)], jnp.int8)

    def window_sums(left: jax.Array) -> jax.Array:
        sums = _convolve(op, left, ones(w, outputs, op.groups))
        return jnp.repeat(sums, w.shape[outputs] // op.groups, op.numbers.out_spec[1])

    def of_x(grid: jax.Array) -> jax.Array:
        axis, width = op.numbers.lhs_spec[1], w.shape[op.numbers.rhs_spec[1]]
        grid = grid.transpose(examples, axis, *op.numbers.lhs_spec[2:])
        per_block = -(-x.block_shape[axis] // width) * (w.shape[outputs] // op.groups)
        block, shape = (x.block_shape[examples], per_block), (x.shape[examples], w.shape[outputs])
        return on_result(blocks.spread(grid.reshape(grid.shape[:2]), block, shape))

    def of_w(grid: jax.Array) -> jax.Array:
        return on_result(
            blocks.spread(grid.ravel(), (w.block_shape[outputs],), (w.shape[outputs],))[None]
        )

    def on_result(grid: jax.Array) -> jax.Array:
        """An [examples, outputs] grid, shaped to broadcast against the result."""
        return jnp.expand_dims(grid, range(2, x.ndim)).transpose(np.argsort(op.numbers.out_spec))

    (a, a_zero), (b, b_zero) = signed_bytes(x), signed_bytes(w)

    def times_weight(left: jax.Array) -> jax.Array:
        return _convolve(op, left, b) - (0 if b_zero is None else of_w(b_zero) * window_sums(left))

    y = times_weight(a)
    if a_zero is not None:
        y -= of_x(a_zero) * times_weight(ones(x, examples, 1))
    left, right = affine(x, 1).map(of_x), affine(w, 1).map(of_w)
    return scaled_by_both(y.astype(jnp.float32) * left.first * right.first, left.last, right.last)


SCALED_DOT = Kernel(
    "scaled_dot",
    (None, "xla", "pallas"),
    None,
    SCALE_LEAVES,
    _why_not_scaled,
    _scaled_dot,
    quantized_input=True,
)
NARROW_DOT = Kernel(
    "narrow_dot",
    (None, "xla"),
    None,
    INTEGER_LEAVES,
    _why_not_narrow,
    _by_group,
    quantized_input=True,
)
# XLA compiles only the integer convolutions that match one of cuDNN's patterns for a GPU.
INTEGER_CONV = Kernel(
    "integer_conv",
    (None, "xla"),
    ("cpu", "tpu"),
    INTEGER_LEAVES,
    _why_not_conv,
    _integer_conv,
    Conv,
    quantized_input=True,
)
