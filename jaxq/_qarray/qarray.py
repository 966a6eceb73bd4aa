"""The quantized array type."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks, elements, packing
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import fitted, with_auto_axes
from jaxq._numerics.scaled import apply_scale, saturated
from jaxq._numerics.scales import Scales, scale_storage_dtype, zero_point_dtype
from jaxq._qarray import parts
from jaxq._qarray.layout import Layout
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import encode_float
from jaxq.dtypes._table import float_info

# Users' checkpoints hold the leaves under these names, in this order.
LEAF_NAMES = ("data", "scale", "zero_point", "offset", "tensor_scale", "order")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A quantized array: `x ≈ (values - zero_point) * (tensor_scale * scale) + offset`.

    It is a pytree whose leaves are the packed codes and the scales. Make one with `quantize` or
    `QArray.from_parts`.

    >>> import jax.numpy as jnp, jaxq
    >>> q = jaxq.quantize(jnp.ones((4, 64)), "mxfp4")
    >>> q
    QArray(float32[4, 64] as mxfp4, block=(1, 32))
    >>> q.values.dtype, q.scale.dtype, q.scale.shape, 8 * q.nbytes / q.size
    (dtype(float4_e2m1fn), dtype(float8_e8m0fnu), (4, 2), 4.25)
    """

    # Every leaf has the array's rank. Nothing is checked here: JAX also unflattens placeholders.
    _layout: Layout
    _data: Any
    _scale: Any
    _zero_point: Any = None
    _offset: Any = None
    _tensor_scale: Any = None
    _order: Any = None
    # While tracing, a transpose remembers its source, so that a product can skip the copy.
    _transposed: "tuple[QArray, list[int]] | None" = dataclasses.field(default=None, init=False)

    __array_ufunc__ = None  # so that `numpy_array @ q` comes to __rmatmul__

    @classmethod
    def from_parts(
        cls,
        values: ArrayLike,
        scale: ArrayLike,
        format: Format | str,
        *,
        axis: int | Sequence[int] = -1,
        block_shape: Sequence[int] | None = None,
        zero_point: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
        group_index: ArrayLike | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> "QArray":
        """Packs numbers that were quantized elsewhere, changing none of them.

        Args:
            values: The unpacked numbers, in any dtype that holds them.
            scale: One scale for each block, shaped like the grid of blocks.
            format: What the values and scales are.
            axis: The axis or axes that the format's blocks run along.
            block_shape: The block's extent on every axis, if the format and `axis` do not give it.
            zero_point: Integers shaped like the grid. Needed by asymmetric formats, unless there
                is an offset.
            offset: Floats shaped like the grid.
            tensor_scale: A scalar. Needed by two-level formats, and refused by others.
            group_index: The block of each entry along the blocked axis, if blocks are scattered,
                as in GPTQ's act-order. Every block but the last must be full.
            dtype: What the array dequantizes to.

        Raises:
            ValueError: A shape does not fit, or the format cannot hold a value or a scale exactly.
                Under `jit`, only shapes and dtypes can be checked.

        >>> q = QArray.from_parts(np.array([[-8, 7]]), np.array([[0.5]]), "int4")
        >>> np.asarray(q)
        array([[-4. ,  3.5]], dtype=float32)
        """
        format, shape = Format.parse(format), np.shape(values)
        axes = blocks.normalize_axes(axis, shape)
        if block_shape is None:
            block = blocks.block_shape(shape, axes, format.block)
        else:
            block = parts.checked_block(block_shape, shape)
            axes = tuple(a for a, extent in enumerate(block) if extent > 1) or axes
        if format.asymmetric and zero_point is None and offset is None:
            raise ValueError(f"format '{format}' is asymmetric: pass zero_point or offset")
        grid = blocks.grid_shape(shape, block)
        centered = parts.is_one_bit_center(zero_point, format)
        scales = Scales(
            parts.exact_scale(scale, format, grid),
            None if centered else parts.checked_zero_point(zero_point, format, grid, wide=True),
            parts.checked_tensor_scale(tensor_scale, format, grid),
        )
        codes, order = parts.exact_codes(values, format), None
        if group_index is not None:
            order = parts.checked_order(group_index, shape, block, axes)
        if order is not None:
            codes = jnp.take_along_axis(codes, order, axes[0])
        q = assemble(
            blocks.to_blocks(codes, block),
            shape,
            scales,
            Layout(format, parts.checked_dtype(dtype), block, centered=centered),
            axes,
            offset=parts.checked_offset(offset, grid),
        )
        if order is None:
            return q
        return relayout(dataclasses.replace(q, _order=order), order_axis=axes[0] - len(shape))

    @property
    def format(self) -> Format:
        return self._layout.format

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the array dequantizes to."""
        return self._layout.dtype

    @property
    def shape(self) -> Shape:
        return self._layout.logical_shape(tuple(self._data.shape))

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def block_shape(self) -> Shape:
        """The block's extent on each axis. The last block on an axis may be shorter."""
        return self._layout.block_shape(self.ndim)

    @property
    def nbytes(self) -> int:
        """The bytes really stored, scales included."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def values(self) -> jax.Array:
        """The quantized numbers, unpacked, in the narrowest dtype that JAX has for them."""
        return _computed(_values, self)

    @property
    def scale(self) -> jax.Array:
        """One scale for each block."""
        if np.dtype(self.format.scale_dtype).itemsize > 1:
            return self._scale
        return _computed(lambda q: lax.bitcast_convert_type(q._scale, q.format.scale_dtype), self)

    @property
    def zero_point(self) -> jax.Array | None:
        """One zero point for each block, or None. It is a half in symmetric 1-bit formats."""
        if not self._layout.centered:
            return self._zero_point
        element = element_of(self.format)
        center = element.center
        return jnp.full(
            self._scale.shape, center, jnp.float32 if center % 1 else zero_point_dtype(element)
        )

    @property
    def offset(self) -> jax.Array | None:
        """One offset for each block, or None."""
        return self._offset

    @property
    def tensor_scale(self) -> jax.Array | None:
        """A scalar, or None. A stack of matrices has one for each, shaped to broadcast."""
        if self._tensor_scale is not None and self._tensor_scale.size == 1:
            return self._tensor_scale.reshape(())
        return self._tensor_scale

    @property
    def group_index(self) -> jax.Array | None:
        """Where blocks are scattered, the block of each entry, shaped to broadcast. Else None."""
        if (axis := self._layout.order_axis) is None:
            return None
        return _computed(lambda q: jnp.argsort(q._order, axis) // q.block_shape[axis], self)

    @property
    def T(self) -> "QArray":
        return self.transpose()

    def transpose(self, *axes: Any) -> "QArray":
        """Permutes the axes as NumPy does. The codes stay packed."""
        if len(axes) == 1 and not isinstance(axes[0], int | np.integer):
            axes = tuple(axes[0] or ())
        order = [a + self.ndim * (a < 0) for a in axes] or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes {axes} are not a permutation of the axes of shape {self.shape}")

        def moved(axis: int | None) -> int | None:
            return axis and order.index(axis + self.ndim) - self.ndim

        result = relayout(
            jax.tree.map(lambda leaf: leaf.transpose(order), self),
            block=tuple(self.block_shape[a] for a in order),
            packed_axis=moved(self._layout.packed_axis),
            order_axis=moved(self._layout.order_axis),
        )
        if isinstance(self._data, jax.core.Tracer):
            object.__setattr__(result, "_transposed", (self, order))
        return result

    def __matmul__(self, other: "ArrayLike | QArray") -> jax.Array:
        from jaxq import matmul  # an operator is the one call up the layers

        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        from jaxq import matmul

        return matmul(other, self)

    # There is no __jax_array__: given one, `x @ q` would dequantize all of q before it got here.
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self._data, jax.core.Tracer):
            raise TypeError(
                f"{self!r} reached code that expects an array; wrap the function in "
                "jaxq.with_qarrays and pass the QArray as an argument, or call jaxq.dequantize"
            )
        return np.array(to_array(self), dtype)

    def __repr__(self) -> str:
        if not hasattr(self._data, "shape"):
            return f"QArray({self.format}, data={self._data!r}, scale={self._scale!r})"
        return f"QArray({self.dtype}{list(self.shape)} as {self.format}, block={self.block_shape})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        grids = self._scale, self._zero_point, self._offset
        return (self._data, *grids, self._tensor_scale, self._order), self._layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        leaves, layout = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, LEAF_NAMES), leaves, strict=True)), layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Sequence[Any]) -> "QArray":
        return cls(layout, *leaves)


jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="jaxq.QArray",
    serialize_auxdata=Layout.to_bytes,
    deserialize_auxdata=Layout.from_bytes,
)


def is_qarray(x: object) -> bool:
    return isinstance(x, QArray)


def relayout(q: QArray, **changes: Any) -> QArray:
    return dataclasses.replace(q, _layout=dataclasses.replace(q._layout, **changes))


def assemble(
    codes: jax.Array,
    shape: Shape,
    scales: Scales,
    layout: Layout,
    axes: Sequence[int],
    offset: jax.Array | None = None,
) -> QArray:
    """Stores the codes, split into blocks, of an array whose contracted axes are `axes`."""
    element = element_of(layout.format)
    if element.bits < 8 and axes:
        axis = blocks.main_axis(shape, axes, layout.format.block[0])
        data = packing.pack_blocks(codes, element.bits, axis, shape)
        layout = layout.packed_along(axis, shape)
    else:
        data = blocks.from_blocks(codes.astype(element.storage_dtype), shape)
    tensor_scale = scales.tensor_scale
    if tensor_scale is not None and tensor_scale.size == 1:
        # A copy for each matrix of a stack, so that `scan` can slice every leaf.
        stack = scales.scale.shape[: min([*axes, max(len(shape) - 2, 0)])]
        tensor_scale = jnp.broadcast_to(tensor_scale, stack + (1,) * (len(shape) - len(stack)))
    return QArray(layout, data, scales.scale, scales.zero_point, offset, tensor_scale)


def check_leaves(q: QArray) -> None:
    """Refuses leaves that a tree map, `vmap` or a file left at odds with each other."""
    grid = blocks.grid_shape(q.shape, q.block_shape)
    for name, leaf in (("scale", q._scale), ("zero_point", q._zero_point), ("offset", q._offset)):
        if leaf is not None and tuple(leaf.shape) != grid:
            raise ValueError(
                f"{q!r} needs a {name} of shape {grid} but has {tuple(leaf.shape)}; "
                "only leading axes that no block spans can be mapped or sliced"
            )
    axis = q._layout.order_axis
    if (axis is None) != (q._order is None) or (axis and q._order.shape[axis] != q.shape[axis]):
        raise ValueError(f"{q!r} has an `order` leaf that does not fit its scattered blocks")
    scale_is_bytes = scale_storage_dtype(q.format) == np.uint8
    if q._data.dtype != element_of(q.format).storage_dtype or not jnp.issubdtype(
        q._scale.dtype, jnp.uint8 if scale_is_bytes else jnp.floating
    ):
        raise TypeError(
            f"{q!r} cannot have {q._data.dtype} data and {q._scale.dtype} scales; to keep a tree "
            "map away from its leaves, pass is_leaf=lambda x: isinstance(x, jaxq.QArray)"
        )


def as_stored(q: QArray) -> QArray:
    """The array with scattered blocks left sorted, as they are stored."""
    return relayout(dataclasses.replace(q, _order=None), order_axis=None)


def unsorted(x: jax.Array, q: QArray) -> jax.Array:
    """Puts entries that are in the stored order of `q` into its logical order."""
    if (axis := q._layout.order_axis) is None:
        return x
    return jnp.take_along_axis(x, jnp.argsort(q._order, axis), axis, mode="clip")


def codes_of(q: QArray) -> jax.Array:
    """The unpacked bit patterns, as int32, in the stored order."""
    axis = q._layout.packed_axis
    if axis is None:
        return packing.byte_codes(q._data)
    return packing.unpack(q._data, element_of(q.format).bits, axis, q.shape[axis])


def _computed(part: Callable[[QArray], jax.Array], q: QArray) -> Any:
    return jax.eval_shape(part, q) if isinstance(q._data, jax.ShapeDtypeStruct) else part(q)


def _sharded_like_data(expand: Callable[[QArray], jax.Array]) -> Callable[[QArray], jax.Array]:
    @jax.jit
    @functools.wraps(expand)
    def on_any_mesh(q: QArray) -> jax.Array:
        return with_auto_axes(expand, (q,), lambda y: fitted(jax.typeof(q._data).sharding, y.shape))

    return on_any_mesh


@_sharded_like_data
def _values(q: QArray) -> jax.Array:
    element = element_of(q.format)
    if element.bits == 8 and element.unit == 1:
        return lax.bitcast_convert_type(unsorted(q._data, q), element.values_dtype)
    values = elements.decode(unsorted(codes_of(q), q), element)
    if element.values_dtype == "float8_e4m3fn":  # far faster on a CPU than XLA's cast
        codes = encode_float(values, float_info(element.values_dtype))
        return lax.bitcast_convert_type(codes.astype(jnp.uint8), element.values_dtype)
    return values.astype(element.values_dtype)


@_sharded_like_data
def to_array(q: QArray) -> jax.Array:
    """The equation in float32, rounded once to `q.dtype`. Overflow saturates."""
    check_leaves(q)
    element = element_of(q.format)
    values = elements.decode(blocks.to_blocks(codes_of(q), q.block_shape), element)
    if (zero_point := q.zero_point) is not None:
        values -= blocks.per_block(zero_point).astype(jnp.float32)
    tensor_scale = None if q._tensor_scale is None else blocks.per_block(q._tensor_scale)
    x = apply_scale(values, blocks.per_block(q._scale), tensor_scale, q.format)
    if q._offset is not None:
        x = f32.opaque(x) + blocks.per_block(q._offset).astype(jnp.float32)
    x = saturated(x, values, element, q.dtype).astype(q.dtype)
    return unsorted(blocks.from_blocks(x, q.shape), q)
