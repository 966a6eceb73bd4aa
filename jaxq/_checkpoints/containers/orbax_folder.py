"""Reading Orbax checkpoints: a bare one, a step with several items, or a folder of steps.

Orbax lists the arrays and says where they are. They are read through its TensorStore, since a call
of `restore` for each would take time quadratic in their number.
"""

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints import manifest, nesting
from jaxq._checkpoints.dtype_tags import DTYPES
from jaxq._checkpoints.limits import MAX_DEPTH, check_header_size, read_json
from jaxq._checkpoints.tensor import Checkpoint, Tensor, aligned_empty, check_shape, in_memory
from jaxq._qarray.qarray import LEAF_NAMES

TREE_FILE, STEP_FILE = "_METADATA", "_CHECKPOINT_METADATA"
EMPTY_KEY = "jaxq.empty"

_UNFINISHED = re.compile(r"\.orbax-checkpoint-tmp|\.partial_save$")
_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")


@dataclasses.dataclass(frozen=True)
class BareLeaves:
    """The leaves of a QArray that someone's own checkpointer saved, without its format."""

    leaves: dict[str, Any]


def is_orbax(folder: pathlib.Path) -> bool:
    marks = (TREE_FILE, STEP_FILE, "manifest.ocdbt", "_sharding")
    return any((folder / name).exists() for name in marks) or (
        (folder / "default" / TREE_FILE).exists()
    )


def read(folder: pathlib.Path) -> Checkpoint:
    """One pytree item is the tree. Several make a dict, and JSON items join the metadata."""
    if _UNFINISHED.search(folder.resolve().name):
        raise ValueError(f"{folder} is an Orbax save that never finished; use an earlier step")
    step = read_json(folder / STEP_FILE) if (folder / STEP_FILE).exists() else {}
    metadata, handlers = _custom_metadata(step), step.get("item_handlers")
    if (folder / TREE_FILE).exists() or isinstance(handlers, str):
        tree, own = _read_item(folder)
        return Checkpoint(tree, metadata | own)
    trees = {}
    listed = handlers if isinstance(handlers, dict) else {}
    names = {item.name for item in folder.iterdir() if item.is_dir()}
    if missing := listed.keys() - names:
        raise FileNotFoundError(f"{folder} lacks its item {min(missing)!r}; copy it again")
    for name in sorted(names):
        item, handler = folder / name, str(listed.get(name))
        if is_orbax(item) or "PyTree" in handler or "Standard" in handler:
            trees[name], own = _read_item(item)
            metadata |= own
        elif any(item.glob(f"*/{TREE_FILE}")):  # an item made of items, as a PRNG key is
            inner = read(item)
            trees[name] = inner.tree
            metadata |= {f"{name}/{key}": value for key, value in inner.metadata.items()}
        else:
            metadata |= _texts(item)
    if not trees:
        raise FileNotFoundError(
            f"{folder} has no {TREE_FILE} file, so it is incomplete, holds no pytree, or is "
            "very old; restore it with the Orbax that wrote it, and save it with a newer one"
        )
    return Checkpoint(trees if len(trees) > 1 else next(iter(trees.values())), metadata)


def _texts(item: pathlib.Path) -> dict[str, str]:
    texts = {}
    for file in sorted(item.rglob("*")):
        if file.is_file() and file.name != "commit_success.txt":
            check_header_size(file)
            # Orbax calls a JSON item's one file "metadata".
            key = file.relative_to(item.parent).as_posix().removesuffix("/metadata")
            try:
                texts[key] = file.read_bytes().decode()
            except UnicodeDecodeError:
                raise ValueError(
                    f"the item {item} is neither a pytree nor text; name the folder of the item "
                    "that holds the weights"
                ) from None
    return texts


def _custom_metadata(settings: dict[str, Any]) -> dict[str, Any]:
    custom = settings.get("custom_metadata") or {}
    return custom if isinstance(custom, dict) else {"custom_metadata": custom}


def _read_item(folder: pathlib.Path) -> tuple[Any, dict[str, Any]]:
    settings = read_json(folder / TREE_FILE)
    metadata = _custom_metadata(settings)
    try:
        if not manifest.is_described(metadata):
            stored = _read_tree(folder, settings, native=True)
            return nesting.restored(stored, _bare_leaves), metadata
        description = manifest.read_description(metadata)
        stored = _read_tree(folder, settings, native=False)
        tensors = nesting.named_tensors(stored, description, state_dict=False)
        with manifest.distrusting():
            for name, (shape, dtype) in dict(metadata.pop(EMPTY_KEY, {})).items():
                if 0 not in shape:
                    raise ValueError(f"the tensor {name!r} is not empty")
                tensors[name] = in_memory(np.empty(shape, DTYPES[dtype]))
        return manifest.from_tensors(tensors, description), manifest.users_metadata(metadata)
    except ValueError as error:
        raise ValueError(f"cannot load {folder}: {error}") from None


def _read_tree(folder: pathlib.Path, settings: dict[str, Any], *, native: bool) -> Any:
    """With `native`, PRNG keys and plain values are read, as no description has them."""
    import orbax.checkpoint as ocp  # type: ignore[import-untyped]
    from etils import epath  # type: ignore[import-untyped]

    with _as_damage("its list of arrays"):
        for entry in settings["tree_metadata"].values():
            keys = [str(key["key"]) for key in entry["key_metadata"]]
            if len(keys) > MAX_DEPTH + 1:
                raise ValueError(f"trees may nest at most {MAX_DEPTH} deep")
            if ".." in (name := ".".join(keys)).split("/") or name.startswith("/"):
                raise ValueError(f"the name {name!r} points outside the folder")
            kind = entry["value_metadata"]
            if kind["skip_deserialize"] and kind["value_type"] not in _EMPTY_TYPES:
                raise ValueError(f"{name!r} is in the aggregated form of old releases")
        sides = [*folder.glob("array_metadatas/process_*"), *folder.glob("_s[ht]*")]
        side = {file.name: read_json(file) for file in sides}
        key_impls = {
            array["array_metadata"]["param_name"]: extra["random_key_impl"]
            for array in side.get("process_0", {}).get("array_metadatas", [])
            if "random_key_impl" in (extra := array["array_metadata"].get("ext_metadata") or {})
        }
        directory = epath.Path(folder.resolve())
        listing = ocp.PyTreeCheckpointHandler().metadata(directory).tree
    context = ocp.type_handlers.get_ts_context()
    use_ocdbt = settings.get("use_ocdbt") or ocp.type_handlers.is_ocdbt_checkpoint(directory)

    def leaf(about: Any) -> Any:
        if isinstance(about, ocp.metadata.StringMetadata):
            return side["_strings.json"][about.name]
        info = ocp.type_handlers.ParamInfo(
            name=about.name,
            parent_dir=directory,
            use_zarr3=settings.get("use_zarr3"),
            ts_context=context,
        )
        spec = ocp.type_handlers.get_json_tspec_read(
            info,
            use_ocdbt=use_ocdbt,
            # Older checkpoints leave out chunks of zeros. In newer ones that means damage.
            raise_array_data_missing_error=bool(
                settings.get("store_array_data_equal_to_fill_value")
            ),
        )
        x = _tensor(folder, about, spec, context)
        if isinstance(about, ocp.metadata.ScalarMetadata):
            is_python = x.dtype in (bool, np.int64, np.float64)
            return None if not native else x.read().item() if is_python else x
        if native and about.name in key_impls:
            return jax.random.wrap_key_data(jnp.array(x.read()), impl=key_impls[about.name])
        return x

    with _as_damage("its list of arrays"):
        return jax.tree.map(leaf, listing)


def _tensor(folder: pathlib.Path, about: Any, spec: dict[str, Any], context: Any) -> Tensor:
    import tensorstore

    shape, dtype = tuple(about.shape), np.dtype(about.dtype)
    check_shape(shape, folder)

    def read(index: Any = ...) -> np.ndarray:
        with _as_damage(f"the tensor {about.name!r} in {folder}"):
            part = tensorstore.open(spec, read=True, open=True, context=context).result()[index]
            x = aligned_empty(part.shape, dtype)
            tensorstore.array(x, copy=False, write=True).write(part).result()
            return x

    return Tensor(shape, dtype, read, lambda: _Slices(read))


@dataclasses.dataclass(frozen=True)
class _Slices:
    read: Any

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.read(index)


@contextlib.contextmanager
def _as_damage(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax does not check its files, so it can raise anything
        raise ValueError(f"{what} is damaged or incomplete: {brief(error)}") from None


def brief(error: Exception) -> str:
    """Without TensorStore's trailing specs and source locations."""
    text = str(error) if isinstance(error, ValueError | OSError) else repr(error)
    return text.split(" [source locations")[0].split(" [tensorstore_spec")[0][:600]


def _bare_leaves(node: dict[str, Any]) -> BareLeaves | None:
    if {*LEAF_NAMES[:5]} <= node.keys() <= {*LEAF_NAMES} and isinstance(node["data"], Tensor):
        return BareLeaves({name: x for name, x in node.items() if x is not None})
    return None
