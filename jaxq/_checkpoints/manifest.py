"""jaxq's file format: a pytree as named tensors, and a description of it in the metadata.

docs/files.md specifies it. Files that users hold must keep opening, so a change needs a new
version and a reader for every older one.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.safetensors_file import can_store
from jaxq._formats.format import Format, element_of
from jaxq._numerics.scales import scale_storage_dtype
from jaxq._qarray import parts
from jaxq._qarray.layout import Layout
from jaxq._qarray.qarray import LEAF_NAMES, QArray, check_leaves
from jaxq._transforms.paths import is_box, key_of, unbox

VERSION = 1
MAX_DEPTH = 100
VERSION_KEY, TREE_KEY = "jaxq.version", "jaxq.tree"

Tensors = dict[str, np.ndarray]


def to_tensors(tree: Any) -> tuple[Tensors, dict[str, str]]:
    tensors: Tensors = {}
    description = json.dumps(_describe(tree, (), tensors), separators=(",", ":"))
    return tensors, {VERSION_KEY: str(VERSION), TREE_KEY: description}


def from_tensors(tensors: Tensors, metadata: Mapping[str, str]) -> Any:
    """The tree, with NumPy leaves. A file that jaxq did not write is a flat dict."""
    if VERSION_KEY not in metadata and TREE_KEY not in metadata:
        return tensors
    if metadata.get(VERSION_KEY) != str(VERSION):
        raise ValueError(
            f"it has format version {metadata.get(VERSION_KEY)!r}, and this jaxq reads version "
            f"{VERSION}; upgrade jaxq to open a newer file"
        )
    unused = dict(tensors)
    try:
        tree = _build(json.loads(metadata[TREE_KEY]), unused, 0)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its description does not fit its tensors: {error!r}") from None
    if unused:
        raise ValueError(f"its description leaves out the tensor {next(iter(unused))!r}")
    return tree


def _describe(node: Any, keys: tuple[Any, ...], tensors: Tensors) -> Any:
    path = "/".join(map(str, keys))
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"cannot save {path!r}: trees may nest at most {MAX_DEPTH} deep")
    if is_box(node):
        return _describe(unbox(node), keys, tensors)
    if isinstance(node, QArray):
        return {"qarray": _describe_qarray(node, path, tensors)}
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _describe_array(node, path, tensors)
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
    described = [[key, _describe(child, (*keys, key), tensors)] for key, child in items]
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in described]}
    if len({isinstance(key, str) for key, _ in items}) > 1:  # JAX cannot sort such a dict
        return {"dict": [[str(key), child] for key, child in described]}
    return {"dict": described}


def _describe_array(x: Any, path: str, tensors: Tensors) -> dict[str, Any]:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        name = _add(path, jax.random.key_data(x), tensors)
        return {"key": name, "impl": str(jax.random.key_impl(x))}
    x = np.asarray(x)
    x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    if can_store(x.dtype):
        return {"array": _add(path, x, tensors)}
    if x.dtype.itemsize > 1 or not jnp.issubdtype(x.dtype, jnp.number):
        raise TypeError(f"cannot save {path!r}: safetensors has no dtype for {x.dtype}")
    return {"array": _add(path, x.view(np.uint8), tensors), "dtype": x.dtype.name}


def _describe_qarray(q: QArray, path: str, tensors: Tensors) -> dict[str, Any]:
    check_leaves(q)
    leaves, layout = q.tree_flatten()
    return {
        "format": str(q.format),
        "dtype": q.dtype.name,
        "shape": q.shape,
        "block": q.block_shape,
        "packed_axis": layout.packed_axis,
        "centered": layout.centered,
        "axis_guessed": layout.axis_guessed,
        "tensors": {
            part: _add(f"{path}.{part}", leaf, tensors)
            for part, leaf in zip(LEAF_NAMES, leaves, strict=True)
            if leaf is not None
        },
    }


def _add(name: str, x: Any, tensors: Tensors) -> str:
    while name in tensors or name == "__metadata__":
        name += "_"
    tensors[name] = np.asarray(x)
    return name


def _build(node: Any, tensors: Tensors, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"trees may nest at most {MAX_DEPTH} deep")
    match node:
        case {"dict": list(items)}:
            built = {key: _build(child, tensors, depth + 1) for key, child in items}
            if len(built) == len(items):
                return built
        case {"list": list(items)}:
            return [_build(child, tensors, depth + 1) for child in items]
        case {"tuple": list(items)}:
            return tuple(_build(child, tensors, depth + 1) for child in items)
        case {"qarray": dict(description)}:
            return _build_qarray(description, tensors)
        case {"array": name, "dtype": str(dtype)} if np.dtype(dtype).itemsize == 1:
            return tensors.pop(name).view(dtype)
        case {"array": name} if len(node) == 1:
            return tensors.pop(name)
        case {"key": name, "impl": str(impl)}:
            return jax.random.wrap_key_data(jnp.array(tensors.pop(name)), impl=impl)
        case {"value": None | bool() | int() | float() | str() as value}:
            return value
    raise ValueError(f"unknown node {str(node)[:80]}")


def _build_qarray(description: dict[str, Any], tensors: Tensors) -> QArray:
    format, shape = Format.parse(description["format"]), tuple(description["shape"])
    axis, names = description["packed_axis"], description["tensors"]
    layout = Layout(
        format,
        parts.checked_dtype(description["dtype"]),
        parts.checked_block(description["block"], shape),
        packed_axis=axis,
        spare_bits=0 if axis is None else -shape[axis] * element_of(format).bits % 8,
        centered=description["centered"],
        axis_guessed=description["axis_guessed"],
    )
    q = QArray(layout, *(tensors.pop(names[p]) if p in names else None for p in LEAF_NAMES))
    if (
        q._data is None
        or q._scale is None
        or q.shape != shape
        or (axis is not None and axis >= 0)
        or q._scale.dtype != scale_storage_dtype(format)
        or format.two_level != (q._tensor_scale is not None)
        or (format.asymmetric and q._zero_point is None and q._offset is None)
    ):
        raise ValueError(f"{names['data']} does not hold {format} of shape {shape}")
    check_leaves(q)
    return q
