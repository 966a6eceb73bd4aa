"""The quantized array type."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format, element_of, without_rotation
from jaxq._numerics import blocks, coding, exact, packing, tables
from jaxq._numerics.blocks import Shape
from jaxq._numerics.coding import apply_scale, saturated
from jaxq._numerics.meshes import divisible_sharding, with_auto_axes
from jaxq._numerics.platforms import on_capable_device
from jaxq._numerics.scales import Scales, zero_point_dtype
from jaxq._qarray import leaves, parts
from jaxq._qarray.export import constants
from jaxq._qarray.export.dequantize import emit_dequantize, has_native_types, unpacked_to_bytes
from jaxq._qarray.export.lowering import Value, emit, with_export_rule
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.transforms import ActOrder, LowRank, Rotation, Smoothing, Transform, transforms_in
from jaxq.dtypes import _float32 as f32
from jaxq.dtypes._codec import encode_float
from jaxq.dtypes._table import DType, float_info

_FLOAT_DTYPES = frozenset(map(jnp.dtype, leaves.WIDE_FLOATS))
_NOT_AN_ARRAY = (
    "reached code that expects an array; pass the model to jaxq.quantize_model, or wrap the "
    "function in jaxq.with_qarrays and pass the QArray as an argument, or wrap a converter in "
    "jaxq.rearrange, or call jaxq.dequantize"
)


class _WithAdvice(type):
    def __str__(cls) -> str:
        """`jax.numpy` refuses an argument with a message that has nothing of it but this."""
        return "jaxq.QArray (which needs jaxq.quantize_model or jaxq.with_qarrays)"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray(metaclass=_WithAdvice):
    """A quantized array: `x ≈ (values - zero_point) * (tensor_scale * scale) + offset`.

    It is a pytree whose leaves are the packed codes and the scales. Make one with `quantize` or
    `QArray.from_parts`. In a rotated format, the parts describe `x` after its rotation. In a
    smoothed array, they describe `x / input_scale`.

    >>> import jax.numpy as jnp, jaxq
    >>> q = jaxq.quantize(jnp.ones((4, 64)), "mxfp4")
    >>> q
    QArray(float32[4, 64] as mxfp4, block=(1, 32))
    >>> q.values.dtype, q.scale.dtype, q.scale.shape, 8 * q.nbytes / q.size
    (dtype(float4_e2m1fn), dtype(float8_e8m0fnu), (4, 2), 4.25)
    """

    # Nothing is checked here: JAX also unflattens placeholders.
    _layout: Layout
    _leaves: Leaves
    # Where the same codes are already stored, so that a product can skip a copy. See `source_of`.
    _source: Any = dataclasses.field(default=None, init=False)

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
        table: ArrayLike | None = None,
        input_scale: ArrayLike | None = None,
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
                is an offset. With neither, a format is centered as by `quantize`: uint4 has 8.
            offset: Floats shaped like the grid.
            tensor_scale: A scalar. Needed by two-level formats, and refused by others.
            group_index: The block of each entry along the blocked axis, if blocks are scattered,
                as in GPTQ's act-order. Every block but the last must be full.
            table: The entries that `values` are drawn from, on the last axis. Any other axes
                broadcast to the grid. Needed by lut1 to lut8, and refused by others.
            input_scale: A factor for each input, shaped to broadcast against `values`.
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
        asked, format = format, without_rotation(format)
        if block_shape is None:
            block = blocks.block_shape(shape, axes, format.block)
        else:
            block = parts.checked_block(block_shape, shape)
            axes = tuple(a for a, extent in enumerate(block) if extent > 1) or axes
        if format.asymmetric and zero_point is None and offset is None:
            raise ValueError(f"format '{format}' is asymmetric: pass zero_point or offset")
        grid = blocks.grid_shape(shape, block)
        centered = parts.is_centered(zero_point, offset, format)
        scales = Scales(
            parts.exact_scale(scale, format, grid),
            None if centered else parts.checked_zero_point(zero_point, format, grid, wide=True),
            parts.checked_tensor_scale(tensor_scale, format, grid),
            parts.checked_table(table, format, grid),
        )
        if scales.table is None:
            codes = parts.exact_codes(values, format)
        else:
            codes = parts.exact_indices(values, scales.table, block)
        order = smoothing = indices = None
        if group_index is not None:
            indices = parts.checked_order(group_index, shape, block, axes)
        if indices is not None:
            order = ActOrder(indices, (axes[0] - len(shape),))
            codes = order.to_stored(codes)
        if input_scale is not None:
            factors = parts.checked_input_scale(input_scale, shape, axes)
            varies = factors.shape[axes[0]] != 1
            smoothing = Smoothing(order.to_stored(factors) if order and varies else factors)
        q = assemble(
            blocks.to_blocks(codes, block),
            shape,
            scales,
            Layout(format, parts.checked_dtype(dtype), block, centered=centered),
            axes,
            offset=parts.checked_offset(offset, grid),
        )
        return with_transforms(q, smoothing, Rotation.asked_by(asked, shape, axes), order)

    @property
    def format(self) -> Format:
        return self._layout.format

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the array dequantizes to."""
        return self._layout.dtype

    @property
    def shape(self) -> Shape:
        return self._layout.logical_shape(tuple(self._leaves.data.shape))

    @property
    def ndim(self) -> int:
        return len(self._leaves.data.shape)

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
        """The quantized numbers, unpacked, in the narrowest dtype that JAX has for them.

        They are on the CPU if the array's device lacks that dtype, as `scale` is.
        """
        return _computed(_values, on_capable_device(self, element_of(self.format).values_dtype))

    @property
    def scale(self) -> jax.Array:
        """One scale for each block."""
        if np.dtype(self.format.scale_dtype).itemsize > 1:
            return self._leaves.scale
        dtype = self.format.scale_dtype
        scale = on_capable_device(self._leaves.scale, dtype)
        return _computed(
            lambda q: lax.bitcast_convert_type(q._leaves.scale, dtype),
            with_leaves(self, scale=scale),
        )

    @property
    def zero_point(self) -> jax.Array | None:
        """One zero point for each block, or None. It is a half in symmetric 1-bit formats."""
        element, stored = element_of(self.format), self._leaves
        if stored.zero_point is not None or not (element.center or self._layout.centered):
            return stored.zero_point
        if stored.offset is not None and not self._layout.centered:
            return None
        center = element.center if self._layout.centered else 0  # as when the scales were given
        return jnp.full(
            self._leaves.scale.shape,
            center,
            jnp.float32 if center % 1 else zero_point_dtype(element),
        )

    @property
    def offset(self) -> jax.Array | None:
        """One offset for each block, or None."""
        return self._leaves.offset

    @property
    def tensor_scale(self) -> jax.Array | None:
        """A scalar, or None. A stack of matrices has one for each, shaped to broadcast."""
        if self._leaves.tensor_scale is not None and self._leaves.tensor_scale.size == 1:
            return self._leaves.tensor_scale.reshape(())
        return self._leaves.tensor_scale

    @property
    def group_index(self) -> jax.Array | None:
        """Where blocks are scattered, the block of each entry, shaped to broadcast. Else None."""
        return None if self._layout.order_axis is None else _computed(_group_index, self)

    @property
    def table(self) -> jax.Array | None:
        """The entries of lut1 to lut8, or None. Several tables broadcast to the grid of blocks."""
        table = self._leaves.table
        is_single = table is not None and table.size == table.shape[-1]
        return _computed(lambda q: q._leaves.table.ravel(), self) if is_single else table

    @property
    def indices(self) -> jax.Array | None:
        """Where each of the values is in its `table`, as uint8, or None."""
        return None if self._leaves.table is None else _computed(_indices, self)

    @property
    def input_scale(self) -> jax.Array | None:
        """The factor for each input of a smoothed array, shaped to broadcast, or None."""
        return _computed(_input_scale, self) if self._layout.smoothed else None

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

        check_leaves(self)

        layout = self._layout.moved(
            [self.block_shape[a] for a in order],
            lambda axis: order.index(axis + self.ndim) - self.ndim,
        )
        result = from_leaves(layout, self._leaves.map(lambda _, leaf: leaf.transpose(order)))
        if isinstance(self._leaves.data, jax.core.Tracer):  # otherwise the copy has been made
            return with_source(result, Transposed(self, tuple(order)))
        return result

    def reshape(self, *shape: Any) -> "QArray":
        """As in NumPy, and losslessly, as by `rearrange`."""
        return self._rearranged(lambda x: x.reshape(*shape))

    def __getitem__(self, index: Any) -> "QArray":
        """As in JAX, and losslessly, as by `rearrange`."""
        return self._rearranged(lambda x: x[index])

    @property
    def at(self) -> "_At":
        """For a cache, `cache.at[index].set(x)` rounds `x` and writes it."""
        return _At(self._as_cache("at"))

    def pad(self, pad_width: Any, **options: Any) -> "QArray":
        """For a cache, what `jnp.pad` makes of it under `with_qarrays`."""
        return _on_floats(lambda x: jnp.pad(x, pad_width, **options), self._as_cache("pad"))

    def _as_cache(self, attribute: str) -> "QArray":
        if not self._layout.is_cache:
            raise AttributeError(attribute)  # `__getattr__` explains
        return self

    def _rearranged(self, move: Callable[[Any], Any]) -> "QArray":
        from jaxq import rearrange  # only operators and methods call up the layers

        return rearrange(move)(self)

    def __matmul__(self, other: "ArrayLike | QArray") -> jax.Array:
        from jaxq import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        from jaxq import matmul

        return matmul(other, self)

    # There is no __jax_array__: given one, `x @ q` would dequantize all of q before it got here.
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(x := to_array(self), jax.core.Tracer):
            self._refuse()
        return np.array(x, dtype)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"{self!r} {_NOT_AN_ARRAY}")

    __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __iter__ = None  # or `__getitem__` would make it pass for a sequence

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            is_arrays = name == "at" or (not name.startswith("_") and hasattr(np.ndarray, name))
            hint = f", and {_NOT_AN_ARRAY}" * is_arrays
            raise AttributeError(f"a QArray has no attribute {name!r}{hint}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_data" in state:  # pickles from file version 1 have a field for each leaf
            state["_leaves"] = Leaves(*(state.pop(f"_{name}") for name in leaves.ALWAYS_NAMED))
        vars(self).update(state)

    def __repr__(self) -> str:
        if not hasattr(self._leaves.data, "shape"):
            return (
                f"QArray({self.format}, data={self._leaves.data!r}, scale={self._leaves.scale!r})"
            )
        kind = f"{self.dtype}{list(self.shape)} as {self.format}"
        notes = ", smoothed" * self._layout.smoothed + ", cache" * self._layout.is_cache
        notes += ", with a low-rank term" * self._layout.low_rank
        return f"QArray({kind}, block={self.block_shape}{notes})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        return self._leaves[: leaves.child_count(self._layout)], self._layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        return list(zip(_keys(self._layout), self.tree_flatten()[0], strict=False)), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Sequence[Any]) -> "QArray":
        stored = Leaves(*leaves)
        _refuse_training(layout, stored)
        return cls(layout.mapped(stored.data), stored)


@dataclasses.dataclass(frozen=True)
class _At:
    """A cache's `at` and `at[index]`, with the methods that JAX's has."""

    cache: QArray
    index: Any = ...

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.cache, index)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(x: jax.Array, *args: Any, **options: Any) -> jax.Array:
            return getattr(x.at[self.index], method)(*args, **options)

        return functools.partial(_on_floats, call, self.cache)


def _on_floats(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    from jaxq import with_qarrays

    return with_qarrays(fn)(*args, **options)


@functools.cache
def _keys(layout: Layout) -> tuple[Any, ...]:
    return tuple(map(jax.tree_util.GetAttrKey, leaves.child_names(layout)))


def _refuse_training(layout: Layout, stored: Leaves) -> None:
    """Raises on unflattening, since an optimizer would silently round float codes back."""
    data = stored.data
    if (
        getattr(data, "dtype", None) in _FLOAT_DTYPES
        and isinstance(data, jax.Array | np.ndarray)
        and data.ndim == np.ndim(stored.scale) >= max(len(layout.block), 1)
    ):
        problem = f"became {data.dtype}, as under an optimizer or a cast"
    elif data is None and internals.is_differentiated(stored.scale):
        problem = "were filtered out and its scales are differentiated, which would train those"
    else:
        return
    raise TypeError(
        f"the codes of a {layout.format} QArray {problem}. Mask QArrays out whole, with "
        "is_leaf=lambda x: isinstance(x, jaxq.QArray) in the tree map or partition that picks the "
        "leaves to train"
    )


jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="jaxq.QArray",
    serialize_auxdata=Layout.to_bytes,
    deserialize_auxdata=Layout.from_bytes,
)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Transposed:
    """The source of `original.transpose(order)`."""

    original: QArray
    order: Shape

    def tree_flatten(self) -> tuple[tuple[Any, Any], Shape]:
        return (self.original, source_of(self.original)), self.order

    @classmethod
    def tree_unflatten(cls, order: Shape, children: Sequence[Any]) -> "Transposed":
        return cls(with_source(*children), order)


def source_of(x: Any) -> Any:
    """A `Transposed`, a `View` or None. Pytrees drop it, which is safe: it only saves a copy."""
    return x._source if isinstance(x, QArray) else None


def with_source(x: Any, source: Any) -> Any:
    if not isinstance(x, QArray) or source is x._source:
        return x
    result = QArray(x._layout, x._leaves)
    object.__setattr__(result, "_source", source)
    return result


def _reinterpreted(q: QArray, change: Callable[[Layout, Leaves], tuple[Layout, Leaves]]) -> QArray:
    """For a change that moves no code, and so holds for the source too."""
    source = q._source
    if isinstance(source, Transposed):
        source = Transposed(_reinterpreted(source.original, change), source.order)
    return with_source(QArray(*change(q._layout, q._leaves)), source)


def is_qarray(x: object) -> bool:
    return isinstance(x, QArray)


def is_cache(x: object) -> bool:
    return isinstance(x, QArray) and x._layout.is_cache


def leaves_of(q: QArray) -> Leaves:
    return q._leaves


def children_of(q: QArray) -> dict[str, Any]:
    return dict(zip(Leaves._fields, q.tree_flatten()[0], strict=False))


def map_leaves(change: Callable[[jax.Array], jax.Array], q: QArray) -> QArray:
    """`change` sees arrays with the rank of `q`, even for a table."""
    return QArray(q._layout, q._leaves.map(lambda _, leaf: change(leaf)))


def layout_of(q: QArray) -> Layout:
    return q._layout


def from_leaves(layout: Layout, leaves: Leaves) -> QArray:
    return QArray(layout.for_data(leaves.data), leaves)


def with_leaves(q: QArray, **changes: Any) -> QArray:
    return QArray(q._layout, q._leaves._replace(**changes))


def relayout(q: QArray, **changes: Any) -> QArray:
    """It takes the leaves' shapes as right, so call `check_leaves` on a user's array first."""
    return from_leaves(dataclasses.replace(q._layout, **changes), q._leaves)


def with_dtype(q: QArray, dtype: DTypeLike) -> QArray:
    """The same codes, to be dequantized to `dtype`."""
    return q if dtype == q.dtype else _with_dtypes(q, dtype, ())


def _with_dtypes(q: QArray, dtype: DTypeLike, rounded_to: Sequence[str]) -> QArray:
    fields: dict[str, Any] = {"dtype": np.dtype(dtype), "rounded_to": tuple(rounded_to)}
    return _reinterpreted(q, lambda layout, leaves: (dataclasses.replace(layout, **fields), leaves))


def cast(q: QArray, dtype: DTypeLike) -> QArray:
    """As `astype` on its floats: widening them does not bring back what was rounded off."""
    steps: list[str] = []
    for name in (*q._layout.rounded_to, q.dtype.name, np.dtype(dtype).name):
        if np.dtype(name).itemsize == 2 and [name] != steps[-1:]:
            steps.append(name)
    rounded_to = steps[:-1] if np.dtype(dtype).itemsize == 2 else steps
    result = _with_dtypes(q, dtype, rounded_to)
    return q if result._layout == q._layout else result


def rounded_once(x: Any) -> Any:
    """For a product, which rounds a QArray only to the least precise dtype that it was cast to."""
    if not isinstance(x, QArray) or not x._layout.rounded_to:
        return x
    dtypes = x.dtype, *map(jnp.dtype, x._layout.rounded_to)
    return with_dtype(x, min(dtypes, key=lambda dtype: jnp.finfo(dtype).nmant))


def transforms_of(x: Any) -> list[Transform]:
    """Outermost first. An array of floats has none."""
    return transforms_in(x._layout, x._leaves) if isinstance(x, QArray) else []


def without(q: QArray, *transforms: Transform | None) -> QArray:
    """The array that these transforms of `q` are applied to."""
    for transform in filter(None, transforms):
        q = _reinterpreted(q, transform.removed)
    return q


def with_transforms(q: QArray, *transforms: Transform | None) -> QArray:
    """The inverse of `without`."""
    for transform in filter(None, transforms):
        q = QArray(*transform.added(q._layout, q._leaves))
    return q


def split(q: QArray) -> tuple[QArray, list[Transform]]:
    """The plain array that is stored, and its transforms."""
    transforms = transforms_of(q)
    return without(q, *transforms), transforms


def needs_arithmetic(x: Any) -> bool:
    """Whether its stored values are not its own, but have to be rotated or scaled."""
    return any(transform.computes for transform in transforms_of(x))


def to_decode(q: QArray) -> QArray:
    """The plain array whose floats `transformed` takes."""
    plain = split(q)[0]
    return _with_dtypes(plain, jnp.float32, ()) if needs_arithmetic(q) else plain


def transformed(x: jax.Array, q: QArray) -> jax.Array:
    """From the floats of `to_decode(q)` to those of `q`."""
    for transform in reversed(transforms_of(q)):
        x = transform.to_floats(x)
    if not needs_arithmetic(q):
        return x
    for dtype in q._layout.rounded_to:
        x = exact.rounded(dtype, exact.saturate(x, dtype))
    return exact.saturate(x, q.dtype).astype(q.dtype)


def _input_scale(q: QArray) -> jax.Array:
    return Smoothing(q._leaves.input_scale, act_order_of(q)).factors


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
    shared = Leaves(None, None, tensor_scale=scales.tensor_scale, table=scales.table)
    copies = parts.for_each_matrix(shared, scales.scale.shape, axes).present
    return from_leaves(layout, Leaves(data, scales.scale, scales.zero_point, offset, **copies))


def check_leaves(q: QArray) -> None:
    leaves.check(q._layout, q._leaves, q)


def with_stored_dtypes(q: QArray) -> QArray:
    """Undoes a `tree.map` cast of the side leaves, to dtypes that kernels and files take."""
    format, changes = q.format, {}
    for name, leaf in q._leaves.side.items():
        if leaf.dtype in _FLOAT_DTYPES and leaf.dtype not in leaves.SIDE_LEAVES[name].dtypes(
            format
        ):
            is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
            changes[name] = leaf.update(dtype=np.dtype("f4")) if is_abstract else leaf.astype("f4")
            format = dataclasses.replace(format, scale_dtype="f32") if name == "scale" else format
    if not changes:
        return q
    return QArray(dataclasses.replace(q._layout, format=format), q._leaves._replace(**changes))


def implied_zero_point(q: QArray) -> jax.Array | None:
    """What to subtract from the values, or None if that is known to be zero."""
    return q.zero_point if q._layout.centered else q._leaves.zero_point


def act_order_of(q: QArray) -> ActOrder | None:
    return ActOrder.of(q._layout, q._leaves)


def low_rank_of(x: Any) -> LowRank | None:
    return LowRank.of(x._layout, x._leaves) if isinstance(x, QArray) else None


def unsorted(x: jax.Array, q: QArray) -> jax.Array:
    """Puts entries that are in the stored order of `q` into its true order."""
    return order.to_floats(x) if (order := act_order_of(q)) else x


def _group_index(q: QArray) -> jax.Array:
    shape, index = q._leaves.order.shape, jnp.int32(0)
    for a in q._layout.order_axes:
        place = lax.broadcasted_iota(jnp.int32, shape, a + q.ndim)
        index = index * q._leaves.scale.shape[a] + place // q.block_shape[a]
    return unsorted(index, q)


def codes_of(q: QArray) -> jax.Array:
    """The unpacked bit patterns, as int32, in the stored order."""
    axis = q._layout.packed_axis
    if axis is None:
        return packing.byte_codes(q._leaves.data)
    return packing.unpack(q._leaves.data, element_of(q.format).bits, axis, q.shape[axis])


def _export_code_bytes(ctx: Any, q: QArray) -> Value:
    bits, axis = element_of(q.format).bits, q._layout.packed_axis
    if axis is None or bits not in (2, 4):
        return emit(ctx, lambda q: codes_of(q).astype(jnp.uint8), q)
    where = np.dtype(f"uint{bits}"), axis + q.ndim, q.shape[axis]
    return emit(ctx, lambda data: unpacked_to_bytes(data, *where), q._leaves.data)


@with_export_rule(_export_code_bytes)
def code_bytes(q: QArray) -> jax.Array:
    """`codes_of`, one to a byte."""
    return codes_of(q).astype(jnp.uint8)


def as_floats(x: Any) -> Any:
    return to_array(x) if isinstance(x, QArray) else x


def float_type(x: Any) -> Any:
    """What to trace in the place of a QArray: its floats' shape, dtype and sharding."""
    if not isinstance(x, QArray):
        return x
    check_leaves(x)
    if jax.typeof(x._leaves.data).sharding.mesh.empty:  # no need to trace the decoder
        return jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.eval_shape(to_array, x)


def _computed(part: Callable[[QArray], jax.Array], q: QArray) -> Any:
    return jax.eval_shape(part, q) if isinstance(q._leaves.data, jax.ShapeDtypeStruct) else part(q)


def _sharded_like_data(expand: Callable[[QArray], jax.Array]) -> Callable[[QArray], jax.Array]:
    @jax.jit
    @functools.wraps(expand)
    def on_any_mesh(q: QArray) -> jax.Array:
        check_leaves(q)
        return with_auto_axes(
            expand, (q,), lambda y: divisible_sharding(jax.typeof(q._leaves.data).sharding, y.shape)
        )

    return on_any_mesh


def values_by_block(q: QArray) -> jax.Array:
    """As float32, in the stored order, and shaped as by `blocks.to_blocks`."""
    table = jax.tree.map(tables.per_block, q._leaves.table)
    return coding.decode(blocks.to_blocks(codes_of(q), q.block_shape), element_of(q.format), table)


@_sharded_like_data
def _indices(q: QArray) -> jax.Array:
    return unsorted(codes_of(q), q).astype(jnp.uint8)


@_sharded_like_data
def _values(q: QArray) -> jax.Array:
    if element_of(q.format).learned:
        return unsorted(blocks.from_blocks(values_by_block(q), q.shape), q)
    return values_as(element_of(q.format).values_dtype, q)


def values_as(dtype: DType, q: QArray) -> jax.Array:
    """The values of a fixed element, cast straight to a dtype that holds them."""
    element = element_of(q.format)
    if element.bits == 8 and element.unit == 1:
        return lax.bitcast_convert_type(unsorted(q._leaves.data, q), dtype)
    values = coding.decode(unsorted(codes_of(q), q), element)
    if dtype == "float8_e4m3fn":  # far faster on a CPU than XLA's cast
        codes = encode_float(values, float_info(dtype))
        return lax.bitcast_convert_type(codes.astype(jnp.uint8), dtype)
    return values.astype(dtype)


def export_floats(ctx: Any, q: QArray, written: Shape | None = None) -> Value:
    """`to_array` in `jax.export`, where the leaves are `Value`s. See `emit_dequantize`."""
    if 0 in q.shape:
        return emit(ctx, lambda data: jnp.zeros_like(data, q.dtype, q.shape), q._leaves.data)
    if not has_native_types(ctx, q.format):
        return emit(ctx, to_array.__wrapped__, q)  # type: ignore[attr-defined]
    if transforms_of(q):
        stored = export_floats(ctx, to_decode(q), None if needs_arithmetic(q) else written)
        return emit(ctx, transformed, stored, q)
    if order := constants.transposition(q._leaves.data.ir):
        # Transposing the floats instead lets a tied weight be stored once.
        stored = emit(ctx, lambda q: q.transpose(np.argsort(order).tolist()), q)
        written = written and tuple(order[axis] for axis in written)
        return emit(ctx, lambda x: x.transpose(order), export_floats(ctx, stored, written))
    return emit_dequantize(ctx, q._layout, q._leaves, written)


@with_export_rule(export_floats)
@_sharded_like_data
def to_array(q: QArray) -> jax.Array:
    """The equation in float32, rounded once to `q.dtype`. Overflow saturates."""
    return transformed(_decoded(to_decode(q)), q)


def _decoded(q: QArray) -> jax.Array:
    element, values = element_of(q.format), values_by_block(q)
    if (zero_point := implied_zero_point(q)) is not None:
        values -= blocks.per_block(zero_point).astype(jnp.float32)
    tensor_scale = (
        None if q._leaves.tensor_scale is None else blocks.per_block(q._leaves.tensor_scale)
    )
    x = apply_scale(values, blocks.per_block(q._leaves.scale), tensor_scale, q.format)
    if q._leaves.offset is not None:
        x = f32.unfused(x) + blocks.per_block(q._leaves.offset).astype(jnp.float32)
    for dtype in q._layout.rounded_to:
        x = exact.rounded(dtype, saturated(x, values, element, dtype))
    x = saturated(x, values, element, q.dtype).astype(q.dtype)
    return blocks.from_blocks(x, q.shape)
