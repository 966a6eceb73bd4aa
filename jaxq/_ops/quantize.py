"""`quantize`, `dequantize` and `fake_quantize`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxq._formats.format import Format, element_of, has_e4m3_scale, without_rotation
from jaxq._kernels.registry import Implementation, wants_pallas
from jaxq._numerics import blocks
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import Coder
from jaxq._numerics.meshes import with_auto_axes
from jaxq._numerics.scales import (
    Scales,
    Scaling,
    activation_scaling,
    block_amax,
    choose_scales,
    resolve_scaling,
    scale_range,
    scale_value,
)
from jaxq._numerics.search import fit_scales, with_table
from jaxq._numerics.slabs import Cut, Slabs, choose_cut
from jaxq._qarray import parts, structure
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import WIDE_FLOATS, Leaves
from jaxq._qarray.qarray import (
    QArray,
    assemble,
    from_leaves,
    is_qarray,
    layout_of,
    leaves_of,
    needs_arithmetic,
    relayout,
    split,
    to_array,
    to_decode,
    transformed,
    transforms_of,
    with_dtype,
    with_leaves,
    with_transforms,
)
from jaxq._qarray.sharding import named_sharding, sharded_as
from jaxq._qarray.transforms import Rotation, Transform, runs_in, transforms_in
from jaxq._trees.paths import flatten
from jaxq.dtypes._codec import Rounding, check_rounding


def quantize(
    x: ArrayLike,
    format: Format | str | None = None,
    *,
    axis: int | Sequence[int] = -1,
    like: QArray | None = None,
    scaling: Scaling | None = None,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
    implementation: Implementation = None,
) -> QArray:
    """Quantizes an array of floats.

    Arithmetic is float32, whatever the dtype of `x`. Overflow saturates, and a block that holds
    NaN or Inf decodes to NaN.

    Args:
        x: The array.
        format: A `Format` or its string, such as "int8", "int4-g32" or "mxfp4".
        axis: The axis or axes that a later matmul contracts; blocks run along them.
        like: In place of `format` and `axis`, a QArray of the same shape. The result has its
            format, blocks, dtype, smoothing and act-order. It keeps its scales where they fit
            better than new ones, unless an option below chooses the scales or the rounding.
        scaling: How each block's scale is chosen. "range" makes the block fit, and is the default
            except with E8M0 scales. Those default to "floor", the OCP rule, and also take "ceil",
            "rceil" and "even". "mse" searches for the scale with the least error, in any format.
        rounding: "nearest_even", "nearest_away", "toward_zero" or "stochastic".
        key: A PRNG key, for stochastic rounding.
        scale: Scales to use instead of choosing them, shaped like the grid of blocks. As in ONNX
            QuantizeLinear, integers then use their whole range and Inf saturates.
        zero_point: Integer zero points to go with `scale`; zero by default.
        tensor_scale: For a two-level format, a scalar to use instead of choosing one.
        implementation: "pallas" for the MX kernel, "xla", or None to let jaxq choose. The bits
            are the same.

    Raises:
        ValueError: The values are beyond the range of one level of E4M3 or float16 scales. Under
            `jit` that cannot be checked.

    >>> import jax.numpy as jnp, jaxq
    >>> q = jaxq.quantize(jnp.array([-3.5, 0.6, 1.0]), "int4")
    >>> q.values, q.scale
    (Array([-7, 1, 2], dtype=int4), Array([0.5], dtype=float32))
    """
    x, options = float_array(x), _Options(scaling, rounding, key, scale, zero_point, tensor_scale)
    check_rounding(rounding, has_key=key is not None)
    if like is not None and (format is not None or axis != -1):
        raise ValueError("like= gives the format and the axis; pass only like=, or only those")
    if like is not None:
        return _quantize_like(x, like, options, implementation)
    if format is None:
        raise TypeError("quantize needs a format, such as 'int8', or a QArray as like=")
    format, axes = Format.parse(format), blocks.normalize_axes(axis, x.shape)
    block = blocks.block_shape(x.shape, axes, format.block)
    return _quantize_with(x, format, axes, block, options, implementation)


class _Options(NamedTuple):
    """As in `quantize`."""

    scaling: Scaling | None
    rounding: Rounding
    key: jax.Array | None
    scale: ArrayLike | None
    zero_point: ArrayLike | None
    tensor_scale: ArrayLike | None


def _quantize_like(
    x: jax.Array, like: QArray, options: _Options, implementation: Implementation
) -> QArray:
    if not is_qarray(like):
        raise TypeError(f"like= must be a QArray, got {type(like).__name__}")
    if like.shape != x.shape:
        raise ValueError(f"cannot quantize an array of shape {x.shape} like {like!r}")
    (plain, transforms), layout = split(like), layout_of(like)
    is_default = options.rounding == "nearest_even" and sum(x is not None for x in options) == 1
    may_keep = is_default and not layout.is_cache
    if layout.is_cache:
        options = options._replace(scaling=activation_scaling(options.scaling, plain.format))
    stored = functools.reduce(
        to_stored, transforms, x.astype(jnp.float32) if needs_arithmetic(like) else x
    )
    q = _quantize_with(
        stored, plain.format, contracted_axes(like), like.block_shape, options, implementation
    )

    def finish(stored: jax.Array, q: QArray, like: QArray) -> QArray:
        q = structure.packed_along(with_dtype(q, like.dtype), structure.packed_axis(like))
        q = relayout(q, is_cache=layout.is_cache, axis_guessed=layout.axis_guessed)
        if may_keep:
            q = _with_better_scales(stored, q, split(like)[0])
        return with_transforms(q, *transforms_of(like))

    return sharded_as(named_sharding(x), finish, stored, q, like)


def _with_better_scales(x: jax.Array, new: QArray, old: QArray) -> QArray:
    """Scales that were searched for suit a slightly changed weight better than new ones do."""
    kinds = [jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), q) for q in (new, old)]
    if not x.size or jax.tree.flatten(kinds[0]) != jax.tree.flatten(kinds[1]):
        return new
    x, block, stored = lax.stop_gradient(x.astype(jnp.float32)), new.block_shape, leaves_of(old)
    scales = Scales(stored.scale, stored.zero_point, stored.tensor_scale, stored.table)
    codes = Coder(new.format, "mse").encode(blocks.to_blocks(x, block), scales.per_block())
    axis, new, old = structure.packed_axis(new), structure.unpacked(new), structure.unpacked(old)
    old = with_leaves(old, data=blocks.from_blocks(codes, x.shape).astype(stored.data.dtype))
    errors = ((to_array(with_dtype(q, jnp.float32)) - x) ** 2 for q in (old, new))
    loss = blocks.to_blocks(jnp.subtract(*errors), block).sum(range(1, 2 * x.ndim, 2))
    if stored.tensor_scale is not None or stored.table is not None:  # which the blocks share
        chosen = jax.tree.map(functools.partial(jnp.where, loss.sum() < 0), old, new)
    else:
        keeps = Leaves(blocks.spread(loss < 0, block, x.shape), loss < 0, loss < 0)
        pairs = leaves_of(old).present.items(), leaves_of(new).present.values()
        chosen = with_leaves(
            new,
            **{
                name: jnp.where(getattr(keeps, name), a, b)
                for (name, a), b in zip(*pairs, strict=True)
            },
        )
    return structure.packed_along(chosen, axis)


def contracted_axes(q: QArray) -> Shape:
    """The `axis` that it was quantized with, as far as that left a trace in its layout."""
    layout, leaves, packed = layout_of(q), leaves_of(q), structure.packed_axis(q)
    axes = tied_axes(layout, q.shape) or tuple(range(q.ndim))[-1:]
    if q.format.block[1] != 1:  # its blocks span channels too
        axes = axes[-1:] if packed is None else (packed,)
    # A stack has a tensor scale or a table for each matrix.
    shared = [x for x in (leaves.tensor_scale, leaves.table) if x is not None]
    stack = blocks.stack_axes(q.ndim, axes)
    return (*(a for a in stack if any(x.shape[a] < q.shape[a] for x in shared)), *axes)


def _quantize_with(
    x: jax.Array,
    format: Format,
    axes: Shape,
    block: Shape,
    options: _Options,
    implementation: Implementation,
) -> QArray:
    scaling, rounding, key, scale, zero_point, tensor_scale = options
    rotation = Rotation.asked_by(format, x.shape, axes)
    cut = _cut(x, format, axes, block, rotation, whole_blocks=scaling == "mse" or scale is not None)
    if rotation and (not cut or wants_pallas(implementation)):
        rotated, plain = to_stored(x, rotation), without_rotation(format)
        stored = _quantize_with(rotated, plain, axes, block, options, implementation)
        return with_transforms(with_dtype(stored, x.dtype), rotation)
    if tensor_scale is not None:
        tensor_scale = parts.checked_tensor_scale(tensor_scale, format, (1,) * x.ndim)
    if wants_pallas(implementation) and x.size:
        has_scales = scale is not None or zero_point is not None
        if rounding != "nearest_even" or scaling == "mse" or has_scales:
            raise ValueError(
                "implementation='pallas' takes each scale from its block's peak and rounds to "
                "nearest even; drop scale, zero_point, rounding and scaling='mse', "
                "or use implementation=None"
            )
        from jaxq._kernels.pallas import mx

        rule = resolve_scaling(scaling, format)
        kernel = functools.partial(mx.quantize, format=format, block=block, scaling=rule)
        return sharded_as(named_sharding(x), kernel, lax.stop_gradient(x))
    recipe = _Recipe(format, axes, block, rounding, named_sharding(x), cut)
    if scale is None:
        if zero_point is not None:
            raise ValueError("zero_point needs a scale; pass both, or neither and an -asym format")
        q = _quantize(x, None, key, recipe, resolve_scaling(scaling, format), tensor_scale)
        if has_e4m3_scale(format):
            check_range(x, q, may_saturate=True)
        return q
    if scaling is not None:
        raise ValueError(f"scaling={scaling!r} chooses a scale, but one was given; pass only one")
    grid = blocks.grid_shape(x.shape, block)
    zero_point = 0 if zero_point is None and format.asymmetric else zero_point
    given = Scales(
        parts.rounded_scale(scale, format, grid),
        parts.checked_zero_point(zero_point, format, grid, wide=False),
        parts.checked_tensor_scale(
            1.0 if format.two_level and tensor_scale is None else tensor_scale, format, grid
        ),
    )
    return _quantize(x, given, key, recipe, "range")


def _cut(
    x: jax.Array,
    format: Format,
    axes: Shape,
    block: Shape,
    rotation: Rotation | None,
    whole_blocks: bool,
) -> Cut | None:
    """Only rotations and tables need slabs. These cut no byte, group or rotated run."""
    if not rotation and not element_of(format).learned:
        return None
    units = [math.lcm(8, format.block[0] or 1) if a in axes else 1 for a in range(x.ndim)]
    if rotation:
        units[rotation.axis] = math.lcm(units[rotation.axis], rotation.size)
    return choose_cut(x, block, units, whole_blocks)


def check_range(x: jax.Array, q: QArray, may_saturate: bool = False) -> None:
    """Refuses an array that would lose two bits, or be clipped, for the range of its scales."""
    format, element, scale = q.format, element_of(q.format), leaves_of(q).scale
    is_narrow = format.scale_dtype in ("float8_e4m3fn", "float16") and not format.two_level
    if not is_narrow or not x.size or isinstance(scale, jax.core.Tracer):
        return
    least, greatest = scale_range(format)
    if least * 2 < _peak(scale_value(scale, format)) < greatest / 2:
        return
    x = functools.reduce(to_stored, transforms_of(q), x)
    steps = element.highest - element.lowest if format.asymmetric else element.peak
    span = _peak(x.clip(0)) + _peak(x.clip(max=0)) if format.asymmetric else _peak(x)
    # A float element can give up the binades that the values of a block do not need.
    spare = element.peak * 2.0 ** (element.floating.bias - 5) if element.floating else 1
    is_small = 0 < span * 4 * max(spare, 1) < least * steps
    if is_small or (span > greatest * steps and not may_saturate):
        fix = "add -2level" if has_e4m3_scale(format) else "use bf16 or f32 scales, or mxfp4"
        raise ValueError(
            f"values of up to {_peak(x):.3g} are too {'small' if is_small else 'large'} for "
            f"{format}, whose scales run from {least:.3g} to {greatest:.3g}; {fix}"
        )


def _peak(x: jax.Array) -> float:
    return float(jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max())


def quantize_in_blocks(x: jax.Array, format: Format, axes: Shape, block: Shape) -> QArray:
    """As activations are by default, in blocks that need not be the unrotated format's own."""
    recipe = _Recipe(format, axes, block, "nearest_even", named_sharding(x))
    return _quantize(x, None, None, recipe, activation_scaling(None, format))


def dequantize(
    tree: Any, *, dtype: DTypeLike | None = None, implementation: Implementation = None
) -> Any:
    """Turns a QArray, or each one in a pytree, into floats. Other leaves are left as they are.

    Args:
        tree: A QArray or any pytree.
        dtype: The float dtype of the results; by default, the one that each was quantized from.
        implementation: As in `quantize`.

    >>> import jax.numpy as jnp, jaxq
    >>> jaxq.dequantize(jaxq.quantize(jnp.array([-3.5, 0.6, 1.0]), "int4"))
    Array([-3.5,  0.5,  1. ], dtype=float32)
    """
    dtype = None if dtype is None else parts.checked_dtype(dtype)
    pallas = wants_pallas(implementation)

    def to_floats(q: QArray) -> jax.Array:
        q = q if dtype is None else with_dtype(q, dtype)
        if not pallas or not q.size:
            return to_array(q)
        from jaxq._kernels.pallas import mx

        def decode(q: QArray) -> jax.Array:
            return transformed(mx.dequantize(to_decode(q)), q)

        return with_auto_axes(decode, (q,), lambda _: jax.typeof(leaves_of(q).data).sharding)

    leaves, structure = flatten(tree)
    return structure.unflatten(
        to_floats(x.value) if is_qarray(x.value) else x.value for x in leaves
    )


def fake_quantize(x: ArrayLike, format: Format | str, **options: Any) -> jax.Array:
    """The values of `dequantize(quantize(x, format, **options))`, with the gradient of `x`.

    >>> import jax, jax.numpy as jnp, jaxq
    >>> jax.grad(lambda w: jaxq.fake_quantize(w, "int4").sum())(jnp.array([0.1, 0.5, 1.0]))
    Array([1., 1., 1.], dtype=float32)
    """
    x = float_array(x)
    q = quantize(x, format, **options)
    return straight_through(x, dequantize(q, implementation=options.get("implementation")))


@jax.custom_jvp
def straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    return rounded


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[0]


def float_array(x: Any) -> jax.Array:
    if is_qarray(x):
        raise TypeError(f"{x!r} is already quantized; dequantize it first")
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
        x = x.astype(x.dtype.newbyteorder("="), copy=False) if not x.dtype.isnative else x
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"cannot quantize {x.dtype} input; it must be floating point "
            f"({', '.join(WIDE_FLOATS)}), so cast it with x.astype('float32')"
        )
    return jnp.asarray(x if x.dtype.name in WIDE_FLOATS else x.astype(jnp.float32))


def to_stored(x: jax.Array, transform: Transform) -> jax.Array:
    """`transform.to_stored(x)`, sharded as `x` is. A rotation is compiled, so as to fuse."""
    if not isinstance(transform, Rotation):
        return transform.to_stored(x)
    return _rotated(x, transform, named_sharding(x))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _rotated(x: jax.Array, rotation: Rotation, sharding: NamedSharding | None) -> jax.Array:
    return sharded_as(sharding, rotation.to_stored, x)


class _Recipe(NamedTuple):
    format: Format
    axes: Shape
    block: Shape
    rounding: Rounding
    sharding: NamedSharding | None
    cut: Cut | None = None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _quantize(
    x: jax.Array,
    given: Scales | None,
    key: jax.Array | None,
    recipe: _Recipe,
    scaling: Scaling,
    tensor_scale: jax.Array | None = None,
) -> QArray:
    def encode(x: jax.Array, given: Scales | None, key: Any, tensor_scale: Any) -> QArray:
        coder = Coder(recipe.format, None if given else scaling)
        return _encode(*lax.stop_gradient((x, given)), key, tensor_scale, recipe, coder)

    return sharded_as(recipe.sharding, encode, x, given, key, lax.stop_gradient(tensor_scale))


def _encode(
    x: jax.Array,
    given: Scales | None,
    key: jax.Array | None,
    tensor_scale: jax.Array | None,
    recipe: _Recipe,
    coder: Coder,
) -> QArray:
    format, axes, block, rounding, _, cut = recipe
    stack, is_learned = blocks.stack_axes(x.ndim, axes), element_of(format).learned
    rotation = Rotation.asked_by(format, x.shape, axes)
    slabs = Slabs(x, cut, rotation.to_stored) if rotation else Slabs(x, cut)
    dtype, axis = (np.dtype("float32"), rotation.axis) if rotation else (x.dtype, None)
    layout = Layout(format, x.dtype, block, centered=coder.centered, rotated_axis=axis)

    def fit(x: Slabs, given: Scales | None) -> Scales:
        if given:
            return with_table(x, given, format, block, stack, amax=_finite_amax)
        rule = coder.scaling or "range"
        return fit_scales(x, format, block, rule, dtype, stack, None, tensor_scale)

    def encode(x: jax.Array, scales: Scales, noise: jax.Array | None) -> QArray:
        # Without the barrier, XLA works each scale out again for every value in its block.
        scales = lax.optimization_barrier(scales)
        codes = coder.encode(
            blocks.to_blocks(x, block),
            scales.per_block(),
            rounding,
            None if noise is None else blocks.to_blocks(noise, block),
        )
        return assemble(codes, x.shape, coder.with_nan_scales(x, scales, block), layout, axes)

    noise = None if key is None else jax.random.uniform(key, x.shape, jnp.float32)
    if not cut or is_learned or cut.extent >= x.shape[cut.axis]:
        return slabs.map(encode, fit(slabs, given), noise)
    if format.two_level and tensor_scale is None and not given:
        tensor_scale = slabs.map(
            lambda x: choose_scales(Slabs(x), format, block, "range").tensor_scale,
            combine=jnp.maximum,
        )
    # The slabs share nothing more, so one pass chooses both the scales and the codes.
    return slabs.map(lambda x, given, noise: encode(x, fit(Slabs(x), given), noise), given, noise)


def _finite_amax(x: jax.Array, block: Shape) -> jax.Array:
    """Given scales keep a block that holds Inf."""
    return block_amax(jnp.where(jnp.isfinite(x), x, 0), block)


def tied_axes(layout: Layout, shape: Shape) -> Shape:
    """Those along which entries share a scale, a byte or a transform's run."""
    special, block = (layout.packed_axis, *runs_in(layout)), layout.block_shape(len(shape))
    return tuple(a for a, n in enumerate(block) if n != 1 or a - len(shape) in special)


def cache_format(format: Format | str) -> Format:
    format = Format.parse(format)
    if format.block[1] != 1 or format.two_level or element_of(format).learned:
        raise ValueError(
            f"'{format}' has a scale or a table that several tokens share, so each write would "
            "round old entries again; use a format such as int8, fp8, mxfp4 or int4-g32"
        )
    return format


def new_cache(x: jax.Array, format: Format, axis: int | Sequence[int]) -> QArray:
    q = quantize(x, format, axis=axis, scaling=activation_scaling(None, format))
    return relayout(q, is_cache=True)


@functools.lru_cache(256)
def cache_layout(shape: Shape, dtype: np.dtype, format: Format, axis: int | Shape) -> Layout:
    """That of `new_cache`."""
    like = jax.ShapeDtypeStruct(shape, dtype)
    return layout_of(jax.eval_shape(lambda x: new_cache(x, format, axis), like))


def rounded_as(layout: Layout, x: jax.Array) -> QArray:
    """`x` is as long as the cache on the tied axes."""
    x, format, packed = without_derivative(x), layout.format, layout.packed_axis
    for transform in transforms_in(layout):
        x = transform.apply(x.astype("float32"))
    axes = tied_axes(layout, x.shape) or tuple(range(x.ndim))[-1:]
    q = quantize_in_blocks(x, without_rotation(format), axes, layout.block_shape(x.ndim))
    q = structure.packed_along(q, packed and packed + x.ndim)
    return from_leaves(layout, leaves_of(q))


@jax.custom_jvp
def without_derivative(x: jax.Array) -> jax.Array:
    return x


def _refuse(primals: Any, tangents: Any) -> Any:
    if type(tangents[0]) is SymbolicZero:
        return primals[0], tangents[0]
    raise TypeError(
        "a quantized cache holds codes, which have no derivative; train with a float cache, or "
        "call jax.lax.stop_gradient on what is written"
    )


without_derivative.defjvp(_refuse, symbolic_zeros=True)
