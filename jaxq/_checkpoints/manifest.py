"""jaxq's file format: a pytree as named tensors, and a description of it in the metadata.

docs/files.md specifies it. Files that users hold must keep opening, so a change needs a new
version and a reader for every older one.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.limits import MAX_DEPTH, check_depth
from jaxq._checkpoints.tensor import TAGS, Tensor, Tensors, host_tensor
from jaxq._formats.format import Format, element_of
from jaxq._qarray import parts
from jaxq._qarray.layout import Layout
from jaxq._qarray.leaves import Leaves, mismatch
from jaxq._qarray.qarray import (
    QArray,
    check_leaves,
    from_leaves,
    layout_of,
    leaves_of,
    with_stored_dtypes,
)
from jaxq._trees.paths import is_box, key_of, unbox

_VERSIONS = ("1", "2", "3", "4", "5")
# The version that introduced each field of a QArray's description.
_FIRST_VERSIONS = {
    "order_outer": "2",
    "rounded_to": "2",
    "rotated_axis": "3",
    "learned": "4",
    "smoothed": "4",
    "is_cache": "4",
    "low_rank": "5",
}
_VERSION_KEY, _TREE_KEY = "jaxq.version", "jaxq.tree"


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a container is to hold.

    Attributes:
        arrays: By name, in the order in which to read them: Tensors, or arrays in memory.
        description: The tree's structure, as JSON values that name the arrays.
        metadata: The user's, as JSON values.
    """

    arrays: dict[str, Any]
    description: Any
    metadata: dict[str, Any]

    @property
    def tensors(self) -> Tensors:
        return {name: host_tensor(x) for name, x in self.arrays.items()}

    @property
    def own_metadata(self) -> dict[str, str]:
        description = json.dumps(self.description, separators=(",", ":"))
        return {_VERSION_KEY: version_of(self.description), _TREE_KEY: description}


def to_contents(tree: Any, metadata: dict[str, Any]) -> Contents:
    arrays: dict[str, Any] = {}
    return Contents(arrays, _describe(tree, (), arrays), metadata)


def is_described(metadata: Mapping[str, Any]) -> bool:
    """Whether jaxq wrote the checkpoint."""
    return _VERSION_KEY in metadata or _TREE_KEY in metadata


def users_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in (_VERSION_KEY, _TREE_KEY)}


def version_of(description: Any) -> str:
    """The oldest version that has all its fields. An older reader would ignore the newer ones."""
    nodes, versions = [description], ["1"]
    for node in nodes:
        if isinstance(node, dict):
            versions += [version for field, version in _FIRST_VERSIONS.items() if field in node]
        if isinstance(node, dict | list | tuple):
            nodes.extend(node.values() if isinstance(node, dict) else node)
    return max(versions)


def check_version(version: Any) -> None:
    if version not in _VERSIONS:
        raise ValueError(
            f"it has format version {str(version)[:20]!r}, and this jaxq reads up to version "
            f"{_VERSIONS[-1]}; upgrade jaxq to open a newer file"
        )


def read_description(metadata: Mapping[str, Any]) -> Any:
    check_version(metadata.get(_VERSION_KEY))
    with checking_description():
        return json.loads(metadata[_TREE_KEY])


def from_tensors(tensors: Tensors, description: Any) -> Any:
    unused = dict(tensors)
    with checking_description():
        tree = _build(description, unused, 0)
    if unused:
        raise ValueError(f"its description leaves out the tensor {next(iter(unused))!r}")
    return tree


@contextlib.contextmanager
def checking_description() -> Iterator[None]:
    """Around code that follows a description from a file, which may hold any JSON."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its description does not fit its tensors: {error!r:.300}") from None


def _describe(node: Any, keys: tuple[Any, ...], arrays: dict[str, Any]) -> Any:
    path = "/".join(map(str, keys))
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"cannot save {path!r}: trees may nest at most {MAX_DEPTH} deep")
    if is_box(node):
        return _describe(unbox(node), keys, arrays)
    if isinstance(node, QArray):
        node = with_stored_dtypes(node)
        names = {
            part: _add_array(f"{path}.{part}", x, arrays)
            for part, x in leaves_of(node).present.items()
        }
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
        name = _add_array(path, jax.random.key_data(x), arrays)
        return {"key": name, "impl": str(jax.random.key_impl(x))}
    x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    if x.dtype in TAGS:
        return {"array": _add_array(path, x, arrays)}
    if not _is_stored_as_bytes(x.dtype):
        raise TypeError(f"cannot save {path!r}: safetensors has no dtype for {x.dtype}")
    return {"array": _add_array(path, host_tensor(x).view(np.uint8), arrays), "dtype": x.dtype.name}


def _is_stored_as_bytes(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number)


def describe_qarray(q: QArray) -> dict[str, Any]:
    check_leaves(q)
    layout = layout_of(q)
    return {
        "format": str(q.format),
        "dtype": q.dtype.name,
        "shape": q.shape,
        "block": q.block_shape,
        "packed_axis": layout.packed_axis,
        "centered": layout.centered,
        "axis_guessed": layout.axis_guessed,
        **({} if layout.order_axis is None else {"order_axis": layout.order_axis}),
        **({"learned": True} if element_of(q.format).learned else {}),
        **layout.rare_fields,
    }


def _add_array(name: str, x: Any, arrays: dict[str, Any]) -> str:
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
        case {"array": name, "dtype": str(dtype)} if _is_stored_as_bytes(np.dtype(dtype)):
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


def layout_from(description: Mapping[str, Any]) -> Layout:
    format, shape = Format.parse(description["format"]), tuple(description["shape"])
    axis, element = description["packed_axis"], element_of(format)
    return Layout(
        format,
        parts.checked_dtype(description["dtype"]),
        parts.checked_block(description["block"], shape),
        packed_axis=axis,
        spare_bits=0 if axis is None else -shape[axis] * element.bits % 8,
        centered=description["centered"],
        axis_guessed=description["axis_guessed"],
        order_axis=description.get("order_axis"),
        order_outer=description.get("order_outer", ()),
        rounded_to=description.get("rounded_to", ()),
        rotated_axis=description.get("rotated_axis"),
        smoothed=description.get("smoothed", False),
        is_cache=description.get("is_cache") is True,
        low_rank=description.get("low_rank") is True,
    )


def build_qarray(description: Mapping[str, Any], leaves: Mapping[str, Any]) -> QArray:
    """The leaves are Tensors or arrays."""
    layout, stored, shape = layout_from(description), Leaves(**leaves), tuple(description["shape"])
    axes = layout.packed_axis, layout.order_axis, layout.rotated_axis
    is_well_formed = (
        all(type(n) is int for n in shape)
        and all(axis is None or (type(axis) is int and axis < 0) for axis in axes)
        and (layout.packed_axis is None or element_of(layout.format).bits < 8)
        and {type(layout.centered), type(layout.axis_guessed)} == {bool}
    )
    q = QArray(layout, stored)
    problem = mismatch(layout, stored) if is_well_formed else "its layout is malformed"
    if problem or q.shape != shape:
        name = description.get("tensors", {}).get("data", "its data")
        problem = problem or f"its codes have shape {q.shape}"
        raise ValueError(f"{name} does not hold {layout.format} of shape {shape}: {problem}")
    check_leaves(q)
    if layout.order_axes:
        _check_order(host_tensor(stored.order).read(), layout.order_axes, shape)
    return from_leaves(layout, stored)


def _check_order(order: np.ndarray, axes: tuple[int, ...], shape: tuple[int, ...]) -> None:
    length = math.prod(shape[axis] for axis in axes)
    runs = np.moveaxis(order, axes, range(-len(axes), 0))
    ordered = np.sort(runs.reshape(*runs.shape[: -len(axes)], length))
    if (ordered != np.arange(length)).any():
        raise ValueError(f"an `order` is not a permutation of axes {axes} of shape {shape}")
