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
    """Each has the array's rank, and a table one more axis, for its entries.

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

    @property
    def present(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self._asdict().items() if leaf is not None}

    @property
    def side(self) -> dict[str, Any]:
        """All that are present but the codes."""
        return self._replace(data=None).present

    def map(self, change: Callable[[str, jax.Array], jax.Array]) -> "Leaves":
        """`change(name, leaf)` on those that are present. It does not see a table's last axis."""

        def changed(name: str, leaf: jax.Array) -> jax.Array:
            if name != "table":
                return change(name, leaf)
            return jax.vmap(lambda entry: change(name, entry), -1, -1)(leaf)

        return self._replace(**{name: changed(name, leaf) for name, leaf in self.present.items()})


ALWAYS_NAMED = Leaves._fields[:6]


def child_count(layout: Layout) -> int:
    """Users' files hold pytree structures, so later leaves are children only where needed."""
    return 8 if layout.smoothed else 6 + element_of(layout.format).learned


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
    """It has a number for each block or each entry. If `shared`, any axis may have length 1."""

    per: Literal["block", "entry"]
    shared: bool
    dtypes: Callable[[Format], tuple[Any, ...]]


def _zero_point_dtypes(format: Format) -> tuple[Any, ...]:
    element = element_of(format)
    return (zero_point_dtype(element), "int32") if element.is_integer else ()


SIDE_LEAVES = {
    "scale": SideLeaf("block", False, lambda format: (scale_storage_dtype(format),)),
    "zero_point": SideLeaf("block", False, _zero_point_dtypes),
    "offset": SideLeaf("block", False, lambda _: WIDE_FLOATS),
    "tensor_scale": SideLeaf("block", True, lambda _: ("float32",)),
    "order": SideLeaf("entry", True, lambda _: ("int32",)),
    "table": SideLeaf("block", True, lambda _: ("float32",)),
    "input_scale": SideLeaf("entry", True, lambda _: ("float32",)),  # in the stored order
}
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
        wanted += (1 << element_of(layout.format).bits,) * (key == "table")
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
    if format.two_level != (leaves.tensor_scale is not None):
        return "a tensor_scale goes with a two-level format"
    if element_of(format).learned != (leaves.table is not None):
        return "a table goes with lut1 to lut8"
    if layout.smoothed is not (leaves.input_scale is not None):
        return "an input_scale goes with a smoothed array"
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
