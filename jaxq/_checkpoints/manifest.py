"""jaxq's file format: a pytree as named tensors, and a description of it in the metadata.

docs/files.md specifies it. Files that users hold must keep opening, so a change needs a new
version and a reader for every older one.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.dtype_tags import TAGS
from jaxq._checkpoints.limits import MAX_DEPTH
from jaxq._checkpoints.processes import host_tensor
from jaxq._checkpoints.tensor import Tensor, Tensors
from jaxq._formats.format import Format, element_of
from jaxq._numerics.scales import scale_storage_dtype, zero_point_dtype
from jaxq._qarray import parts
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import LEAF_NAMES, QArray, check_leaves
from jaxq._transforms.paths import is_box, key_of, unbox

VERSION = 1
VERSION_KEY, TREE_KEY = "jaxq.version", "jaxq.tree"


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a container is to hold.

    Attributes:
        arrays: By name, in the order in which to read them: Tensors, or arrays in memory.
        description: The root node.
        metadata: The user's, as JSON values.
    """

    arrays: dict[str, Any]
    description: Any
    metadata: dict[str, Any]

    @property
    def tensors(self) -> Tensors:
        return {name: host_tensor(x) for name, x in self.arrays.items()}

    @property
    def all_metadata(self) -> dict[str, Any]:
        description = json.dumps(self.description, separators=(",", ":"))
        return self.metadata | {VERSION_KEY: str(VERSION), TREE_KEY: description}


def to_contents(tree: Any, metadata: dict[str, Any]) -> Contents:
    arrays: dict[str, Any] = {}
    return Contents(arrays, _describe(tree, (), arrays), metadata)


def is_described(metadata: Mapping[str, Any]) -> bool:
    return VERSION_KEY in metadata or TREE_KEY in metadata


def users_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in (VERSION_KEY, TREE_KEY)}


def check_version(version: Any) -> None:
    if version != str(VERSION):
        raise ValueError(
            f"it has format version {str(version)[:20]!r}, and this jaxq reads version "
            f"{VERSION}; upgrade jaxq to open a newer file"
        )


def read_description(metadata: Mapping[str, Any]) -> Any:
    check_version(metadata.get(VERSION_KEY))
    with distrusting():
        return json.loads(metadata[TREE_KEY])


def from_tensors(tensors: Tensors, description: Any) -> Any:
    unused = dict(tensors)
    with distrusting():
        tree = _build(description, unused, 0)
    if unused:
        raise ValueError(f"its description leaves out the tensor {next(iter(unused))!r}")
    return tree


@contextlib.contextmanager
def distrusting() -> Iterator[None]:
    """Around code that follows a description from a file, which may hold any JSON."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its description does not fit its tensors: {error!r:.300}") from None


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"trees may nest at most {MAX_DEPTH} deep")


def _describe(node: Any, keys: tuple[Any, ...], arrays: dict[str, Any]) -> Any:
    path = "/".join(map(str, keys))
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"cannot save {path!r}: trees may nest at most {MAX_DEPTH} deep")
    if is_box(node):
        return _describe(unbox(node), keys, arrays)
    if isinstance(node, QArray):
        names = {part: _add(f"{path}.{part}", x, arrays) for part, x in leaves_of(node).items()}
        return {"qarray": describe_qarray(node) | {"tensors": names}}
    if isinstance(node, jax.Array | np.ndarray | np.generic | Tensor):
        return _describe_array(node, path, arrays)
    if node is None or isinstance(node, bool | int | float | str):
        return {"value": node}
    if jax.tree_util.all_leaves([node]):
        if callable(node):  # such as an Equinox module's activation
            return {"value": None}
        raise TypeError(f"cannot save {path!r}: {type(node).__name__} is not an array or a number")

    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    items = [(key_of(entry), child) for (entry,), child in children]
    for key, _ in items:
        if not isinstance(key, str | int):
            raise TypeError(f"cannot save {path!r}: the key {key!r} is not a string or an int")
    described = [[key, _describe(child, (*keys, key), arrays)] for key, child in items]
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in described]}
    if len({isinstance(key, str) for key, _ in items}) > 1:  # JAX cannot sort such a dict
        return {"dict": [[str(key), child] for key, child in described]}
    return {"dict": described}


def _describe_array(x: Any, path: str, arrays: dict[str, Any]) -> dict[str, Any]:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        name = _add(path, jax.random.key_data(x), arrays)
        return {"key": name, "impl": str(jax.random.key_impl(x))}
    x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    if x.dtype in TAGS:
        return {"array": _add(path, x, arrays)}
    if not _is_narrow(x.dtype):
        raise TypeError(f"cannot save {path!r}: safetensors has no dtype for {x.dtype}")
    return {"array": _add(path, host_tensor(x).view(np.uint8), arrays), "dtype": x.dtype.name}


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number)


def leaves_of(q: QArray) -> dict[str, Any]:
    named = zip(LEAF_NAMES, q.tree_flatten()[0], strict=True)
    return {name: leaf for name, leaf in named if leaf is not None}


def describe_qarray(q: QArray) -> dict[str, Any]:
    check_leaves(q)
    layout = q._layout
    return {
        "format": str(q.format),
        "dtype": q.dtype.name,
        "shape": q.shape,
        "block": q.block_shape,
        "packed_axis": layout.packed_axis,
        "centered": layout.centered,
        "axis_guessed": layout.axis_guessed,
    } | ({} if layout.order_axis is None else {"order_axis": layout.order_axis})


def _add(name: str, x: Any, arrays: dict[str, Any]) -> str:
    while name in arrays or name == "__metadata__":
        name += "_"
    arrays[name] = x
    return name


def _build(node: Any, tensors: Tensors, depth: int) -> Any:
    check_depth(depth)
    match node:
        case {"dict": list(items)}:
            built = {key: _build(child, tensors, depth + 1) for key, child in items}
            if len(built) == len(items) and has_plain_keys(built):
                return built
        case {"list": list(items)}:
            return [_build(child, tensors, depth + 1) for child in items]
        case {"tuple": list(items)}:
            return tuple(_build(child, tensors, depth + 1) for child in items)
        case {"qarray": {"tensors": dict(names)} as description}:
            return build_qarray(description, {p: tensors.pop(name) for p, name in names.items()})
        case {"array": name, "dtype": str(dtype)} if _is_narrow(np.dtype(dtype)):
            if tensors[name].dtype == np.uint8:
                return tensors.pop(name).view(dtype)
        case {"array": name} if len(node) == 1:
            return tensors.pop(name)
        case {"key": name, "impl": str(impl)}:
            return jax.random.wrap_key_data(jnp.array(tensors.pop(name).read()), impl=impl)
        case {"value": None | bool() | int() | float() | str() as value}:
            return value
    raise ValueError(f"unknown node {str(node)[:80]}")


def has_plain_keys(node: dict[Any, Any]) -> bool:
    return any(all(isinstance(key, kind) for key in node) for kind in (str, int))


def build_qarray(description: Mapping[str, Any], leaves: Mapping[str, Any]) -> QArray:
    """The leaves are Tensors or arrays."""
    format, shape = Format.parse(description["format"]), tuple(description["shape"])
    axis, order_axis = description["packed_axis"], description.get("order_axis")
    element = element_of(format)
    layout = Layout(
        format,
        parts.checked_dtype(description["dtype"]),
        parts.checked_block(description["block"], shape),
        packed_axis=axis,
        spare_bits=0 if axis is None else -shape[axis] * element.bits % 8,
        centered=description["centered"],
        axis_guessed=description["axis_guessed"],
        order_axis=order_axis,
    )
    q = QArray(layout, *map(leaves.get, LEAF_NAMES))
    dtypes: dict[str, tuple[Any, ...]] = {
        "data": (element.storage_dtype,),
        "scale": (scale_storage_dtype(format),),
        "zero_point": (zero_point_dtype(element), "int32") if element.is_integer else (),
        "offset": parts.WIDE_FLOATS,
        "tensor_scale": ("float32",),
        "order": ("int32",),
    }
    if (
        not {"data", "scale"} <= leaves.keys()
        or any(x.dtype not in dtypes[p] or len(x.shape) != len(shape) for p, x in leaves.items())
        or any(type(n) is not int for n in shape)
        or any(a is not None and (type(a) is not int or a >= 0) for a in (axis, order_axis))
        or (axis is not None and element.bits == 8)
        or q.shape != shape
        or format.two_level != (q._tensor_scale is not None)
        or (format.two_level and not _broadcasts(q._tensor_scale.shape, q._scale.shape))
        or (format.asymmetric and q._zero_point is None and q._offset is None)
        or {type(layout.centered), type(layout.axis_guessed)} != {bool}
        or (layout.centered and (q._zero_point is not None or not element.center))
    ):
        name = description.get("tensors", {}).get("data", "its data")
        raise ValueError(f"{name} does not hold {format} of shape {shape}")
    check_leaves(q)
    if order_axis is not None:
        _check_order(host_tensor(q._order).read(), order_axis, shape)
    return q


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return all(n in (1, length) for n, length in zip(shape, to, strict=True))


def _check_order(order: np.ndarray, axis: int, shape: tuple[int, ...]) -> None:
    ordered = np.sort(np.moveaxis(order, axis, -1))
    if not _broadcasts(order.shape, shape) or (ordered != np.arange(shape[axis])).any():
        raise ValueError(f"an `order` is not a permutation of axis {axis} of shape {shape}")
