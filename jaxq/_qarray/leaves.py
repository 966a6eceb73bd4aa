"""A `QArray`'s leaves. Slicing, sharding, files and kernels all go by these descriptions."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._numerics import blocks
from jaxq._numerics.scales import scale_storage_dtype, zero_point_dtype
from jaxq._qarray.layout import Layout

WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Leaves(NamedTuple):
    """Each has the array's rank. Users' checkpoints hold them under these names, in this order."""

    data: Any
    scale: Any
    zero_point: Any = None
    offset: Any = None
    tensor_scale: Any = None
    order: Any = None

    @property
    def present(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self._asdict().items() if leaf is not None}

    @property
    def side(self) -> dict[str, Any]:
        """All that are present but the codes."""
        return self._replace(data=None).present


class SideLeaf(NamedTuple):
    """`shape` is the grid of blocks, one that broadcasts to it, or a run along one axis."""

    shape: Literal["grid", "broadcast", "order_axis"]
    dtypes: Callable[[Format], tuple[Any, ...]]


def _zero_point_dtypes(format: Format) -> tuple[Any, ...]:
    element = element_of(format)
    return (zero_point_dtype(element), "int32") if element.is_integer else ()


SIDE_LEAVES = {
    "scale": SideLeaf("grid", lambda format: (scale_storage_dtype(format),)),
    "zero_point": SideLeaf("grid", _zero_point_dtypes),
    "offset": SideLeaf("grid", lambda _: WIDE_FLOATS),
    "tensor_scale": SideLeaf("broadcast", lambda _: ("float32",)),
    "order": SideLeaf("order_axis", lambda _: ("int32",)),
}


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
        kind, actual = SIDE_LEAVES[key].shape, tuple(leaf.shape)
        wanted = shape if kind == "order_axis" else grid
        fits = actual == wanted if kind == "grid" else _broadcasts(actual, wanted)
        if fits and kind == "order_axis":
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


def _broadcasts(shape: blocks.Shape, to: blocks.Shape) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))
