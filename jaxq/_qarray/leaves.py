"""A `QArray`'s leaves. Slicing, sharding, files and kernels all go by these descriptions."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._numerics.scales import scale_storage_dtype, zero_point_dtype
from jaxq._qarray.layout import Layout

WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Leaves(NamedTuple):
    """A QArray's arrays, each with its rank. `SIDE_LEAVES` describes all but the codes.

    Users' checkpoints hold them under these names, in this order.
    """

    data: Any
    scale: Any
    zero_point: Any = None
    offset: Any = None
    tensor_scale: Any = None
    order: Any = None
    table: Any = None
    input_scale: Any = None
    left_factor: Any = None
    right_factor: Any = None

    @property
    def present(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self._asdict().items() if leaf is not None}

    @property
    def side(self) -> dict[str, Any]:
        """All that are present but the codes."""
        return self._replace(data=None).present

    def map(self, change: Callable[[str, jax.Array], jax.Array]) -> "Leaves":
        """`change(name, leaf)` on those that are present. It does not see an extra axis."""

        def changed(name: str, leaf: jax.Array) -> jax.Array:
            if name not in _WITH_EXTRA_AXIS:
                return change(name, leaf)
            return jax.vmap(lambda entry: change(name, entry), -1, -1)(leaf)

        return self._replace(**{name: changed(name, leaf) for name, leaf in self.present.items()})


ALWAYS_NAMED = Leaves._fields[:6]


def child_count(layout: Layout) -> int:
    """Users' files hold pytree structures, so later leaves are children only where needed."""
    for count in range(len(Leaves._fields), len(ALWAYS_NAMED), -1):
        if SIDE_LEAVES[Leaves._fields[count - 1]].is_needed(layout):
            return count
    return len(ALWAYS_NAMED)


def child_names(layout: Layout) -> tuple[str, ...]:
    """Orbax stores nothing of a pytree's structure but its keys, so one of them has the format."""
    axes = layout.packed_axis, layout.rotated_axis, *layout.order_axes
    parts = (
        layout.format,
        "x".join(map(str, layout.block)),
        *(abs(a or 0) for a in axes),
        int(layout.centered),
    )
    labelled = "tensor_scale" if layout.order_axes else "order"  # it is nearly always None
    label = ":".join(map(str, (labelled, *parts)))
    return tuple(label if name == labelled else name for name in Leaves._fields)


def unlabelled(name: str) -> str:
    return re.sub(r"^(order|tensor_scale):\w.*:[01]$", r"\1", name)


class SideLeaf(NamedTuple):
    """A leaf other than the codes.

    Attributes:
        per: What it has a number for.
        dtypes: Those that it may have in a format.
        is_needed: Whether a layout has it, or None if the layout does not say.
        shared: Whether it may broadcast along any axis.
        has_extra_axis: Whether it has a vector in place of each number, on one more axis.
    """

    per: Literal["block", "entry"]
    dtypes: Callable[[Format], tuple[Any, ...]]
    is_needed: Callable[[Layout], bool | None] = lambda _: None
    shared: bool = False
    has_extra_axis: bool = False


def _float32(_: Format) -> tuple[str]:
    return ("float32",)


def _zero_point_dtypes(format: Format) -> tuple[Any, ...]:
    element = element_of(format)
    return (zero_point_dtype(element), "int32") if element.is_integer else ()


SIDE_LEAVES = {
    "scale": SideLeaf("block", lambda format: (scale_storage_dtype(format),)),
    "zero_point": SideLeaf("block", _zero_point_dtypes),
    "offset": SideLeaf("block", lambda _: WIDE_FLOATS),
    "tensor_scale": SideLeaf("block", _float32, lambda x: x.format.two_level, shared=True),
    "order": SideLeaf("entry", lambda _: ("int32",), lambda x: bool(x.order_axes), shared=True),
    "table": SideLeaf(
        "block", _float32, lambda x: element_of(x.format).learned, shared=True, has_extra_axis=True
    ),
    "input_scale": SideLeaf("entry", _float32, lambda x: x.smoothed, shared=True),
    **dict.fromkeys(
        ["left_factor", "right_factor"],
        SideLeaf("entry", _float32, lambda x: x.low_rank, shared=True, has_extra_axis=True),
    ),
}
_WITH_EXTRA_AXIS = {name for name, leaf in SIDE_LEAVES.items() if leaf.has_extra_axis}
SHARED = {name for name, leaf in SIDE_LEAVES.items() if leaf.shared}
PER_ENTRY = {name for name, leaf in SIDE_LEAVES.items() if leaf.per == "entry"}


def check(layout: Layout, leaves: Leaves, name: object) -> None:
    """Refuses leaves that a tree map, `vmap` or `shard_map` left at odds with each other."""
    shape = layout.logical_shape(tuple(leaves.data.shape))
    grid = blocks.grid_shape(shape, layout.block_shape(len(shape)))
    if (cut := layout.resized_axis(shape)) is not None:
        raise ValueError(
            f"{name!r} was split or joined along axis {cut}, where its last block is short or "
            "its blocks are scattered, so its scales no longer line up. Call shard_map inside "
            "with_qarrays, or use blocks that divide each shard"
        )
    if (axis := layout.rotated_axis) and (
        -axis > len(shape) or shape[axis] % layout.format.rotation
    ):
        raise ValueError(
            f"{name!r} was cut within the runs of {layout.format.rotation} entries that are "
            "rotated together; map it, or call shard_map, inside with_qarrays"
        )
    if (layout.order_axis is None) != (leaves.order is None):
        raise ValueError(f"{name!r} has an `order` leaf that does not fit its scattered blocks")
    for key, leaf in leaves.side.items():
        wanted, actual = shape if key in PER_ENTRY else grid, tuple(leaf.shape)
        if key in _WITH_EXTRA_AXIS:
            wanted += (1 << element_of(layout.format).bits,) if key == "table" else actual[-1:]
        fits = broadcasts(actual, wanted) if key in SHARED else actual == wanted
        if fits and key == "table":
            fits = actual[-1] == wanted[-1]
        if fits and key == "order":
            fits = all(actual[axis] == shape[axis] for axis in layout.order_axes)
        if not fits:
            raise ValueError(
                f"{name!r} needs a {key} of shape {wanted} but has {actual}; "
                "only leading axes that no block spans can be mapped or sliced"
            )
    scale_is_bytes = scale_storage_dtype(layout.format) == np.uint8
    if leaves.data.dtype != element_of(layout.format).storage_dtype or not jnp.issubdtype(
        leaves.scale.dtype, jnp.uint8 if scale_is_bytes else jnp.floating
    ):
        raise TypeError(
            f"{name!r} cannot have {leaves.data.dtype} data and {leaves.scale.dtype} scales; to "
            "keep a tree map away from them, pass is_leaf=lambda x: isinstance(x, jaxq.QArray)"
        )


def mismatch(layout: Layout, leaves: Leaves) -> str | None:
    """Why leaves from a file are not those that this layout stores, if they are not."""
    format = layout.format
    for key, leaf in leaves.side.items():
        if leaf.dtype not in SIDE_LEAVES[key].dtypes(format):
            return f"its {key} is {leaf.dtype}"
    for key, row in SIDE_LEAVES.items():
        is_needed, is_present = row.is_needed(layout), getattr(leaves, key) is not None
        if is_needed is not None and is_needed is not is_present:
            return f"it has {'an unexpected' if is_present else 'no'} {key}"
    if format.asymmetric and leaves.zero_point is None and leaves.offset is None:
        return "it has no zero_point or offset"
    if layout.centered and (leaves.zero_point is not None or not element_of(format).is_integer):
        return "it cannot be centered"
    if bool(format.rotation) != (layout.rotated_axis is not None):
        return "a rotated_axis goes with a rotated format"
    axes = layout.order_axes
    if len(set(axes)) < len(axes) or not all(
        axes and type(a) is int and -len(leaves.data.shape) <= a < 0 for a in layout.order_outer
    ):
        return f"its order cannot span the axes {layout.order_outer}"
    if not set(layout.rounded_to) <= {"float16", "bfloat16"}:
        return f"it cannot be rounded to {layout.rounded_to}"
    return None


def broadcasts(shape: blocks.Shape, to: blocks.Shape) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))
