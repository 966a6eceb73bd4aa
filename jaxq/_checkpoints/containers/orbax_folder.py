"""Orbax checkpoints: a single pytree, or a step with several items.

Orbax lists the arrays, and restores strings and PRNG keys. Arrays are read with TensorStore, since
a call of `restore` for each would take time quadratic in their number. Orbax is slow to import, so
that is put off until a checkpoint needs it.
"""

import contextlib
import dataclasses
import math
import os
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints import flax_state, manifest
from jaxq._checkpoints.limits import (
    check_depth,
    check_header_size,
    check_shape,
    prefixed_errors,
    read_json,
)
from jaxq._checkpoints.tensor import DTYPES, Checkpoint, Tensor, aligned_empty, in_memory
from jaxq._qarray.leaves import Leaves, unlabelled

TREE_FILE, STEP_FILE = "_METADATA", "_CHECKPOINT_METADATA"
EMPTY_KEY = "jaxq.empty"

_UNFINISHED = re.compile(r"\.orbax-checkpoint-tmp|\.partial_save$")
_ENTRY = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|array_metadatas|commit_success\.txt"
    r"|d|manifest\.ocdbt|ocdbt\.process_\d+"
)
_OCDBT_CACHE = "cache_pool#ocdbt"
_MAX_KEY_WORDS = 1 << 24


@dataclasses.dataclass(frozen=True)
class BareLeaves:
    """A QArray that a user's own checkpointer saved: its leaves and their keys, but no layout."""

    leaves: dict[str, Any]
    names: frozenset[str]


def is_orbax(folder: pathlib.Path) -> bool:
    marks = (TREE_FILE, STEP_FILE, "manifest.ocdbt", "_sharding", f"default/{TREE_FILE}")
    return any((folder / name).exists() for name in marks)


def check_location(folder: pathlib.Path) -> None:
    """Refuses a place where TensorStore would read and write the arrays of another folder."""
    for path in (folder.absolute(), folder.resolve()):
        for name in path.parts[1:]:
            if "\\" in name or name.endswith(".__lock"):
                raise ValueError(
                    f"Orbax cannot use a path with a backslash or .__lock in it, as {name!r} has; "
                    "rename that folder"
                )


def check_destination(folder: pathlib.Path) -> None:
    """Refuses a name under which a whole checkpoint would not open."""
    check_location(folder)
    if _UNFINISHED.search(folder.name):
        raise ValueError(f"{folder} is how Orbax names an unfinished save; choose another name")


def entries(folder: pathlib.Path) -> list[str]:
    """Orbax's files in a folder. One that holds something else, such as steps, is refused."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if names and TREE_FILE not in names:
        raise FileExistsError(
            f"{folder} has no {TREE_FILE}, so it is not a checkpoint that this one could replace; "
            "name a new folder, or remove it yourself"
        )
    return list(filter(_ENTRY.fullmatch, names))


def own_entries(folder: pathlib.Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        if manifest.is_described(_as_dict(read_json(folder / TREE_FILE).get("custom_metadata"))):
            return entries(folder)
    return []


def read(folder: pathlib.Path) -> Checkpoint:
    """One pytree item is the tree. Several make a dict, and JSON items join the metadata."""
    if _UNFINISHED.search(folder.resolve().name):
        raise ValueError(f"{folder} is an Orbax save that never finished; use an earlier step")
    check_location(folder)
    metadata, handlers = _step_metadata(folder)
    if (folder / TREE_FILE).exists() or isinstance(handlers, str):
        tree, own = _read_item(folder)
        return Checkpoint(tree, metadata | own)
    trees = {}
    listed = handlers if isinstance(handlers, dict) else {}
    names = {item.name for item in folder.iterdir() if item.is_dir()}
    missing = ", ".join(map(repr, sorted(listed.keys() - names)))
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
            metadata |= _text_files(item)
    if missing and not trees:
        raise FileNotFoundError(f"{folder} lacks {missing}, which it lists; copy it again")
    if missing:  # Orbax opens it too: people delete the optimizer's state, or copy one item
        warnings.warn(f"{folder} lacks {missing}, which it lists; reading the rest", stacklevel=2)
    if not trees:
        raise FileNotFoundError(
            f"{folder} has no {TREE_FILE} file, so it is incomplete, holds no pytree, or is "
            "very old; restore it with the Orbax that wrote it, and save it with a newer one"
        )
    return Checkpoint(trees if len(trees) > 1 else next(iter(trees.values())), metadata)


def _text_files(item: pathlib.Path) -> dict[str, str]:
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


def _step_metadata(folder: pathlib.Path) -> tuple[dict[str, Any], Any]:
    """What the user added, and the handler of each item."""
    import orbax.checkpoint as ocp  # type: ignore[import-untyped]

    if not (folder / STEP_FILE).exists():
        return {}, None
    read_json(folder / STEP_FILE)  # for its size limits, as Orbax has none
    with _reported_as_damaged(str(folder / STEP_FILE)):
        step = ocp.metadata.get_step_metadata(folder)
    return _as_dict(step.custom_metadata), step.item_handlers


def _as_dict(custom_metadata: Any) -> dict[str, Any]:
    custom = custom_metadata or {}
    return custom if isinstance(custom, dict) else {"custom_metadata": custom}


def _read_item(folder: pathlib.Path) -> tuple[Any, dict[str, Any]]:
    for file in [*folder.glob("array_metadatas/process_*"), *folder.glob("_s[ht]*")]:
        read_json(file)  # for its size limits
    # Older checkpoints leave out chunks of zeros, and Orbax's API does not say which do.
    has_every_chunk = read_json(folder / TREE_FILE).get("store_array_data_equal_to_fill_value")
    with prefixed_errors(f"cannot load {folder}"):
        with _reported_as_damaged("its list of arrays"):
            item = _Item(folder, bool(has_every_chunk))
        metadata = _as_dict(item.listing.custom_metadata)
        if not manifest.is_described(metadata):
            return flax_state.restore_qarrays(item.tree(read_values=True), _bare_leaves), metadata
        description = manifest.read_description(metadata)
        tensors = flax_state.named_tensors(
            item.tree(read_values=False), description, state_dict=False
        )
        with manifest.checking_description():
            for name, (shape, dtype) in dict(metadata.pop(EMPTY_KEY, {})).items():
                if 0 not in shape:
                    raise ValueError(f"the tensor {name!r} is not empty")
                tensors[name] = in_memory(np.empty(shape, DTYPES[dtype]))
        return manifest.from_tensors(tensors, description), manifest.users_metadata(metadata)


class _Item:
    """One pytree."""

    def __init__(self, folder: pathlib.Path, has_every_chunk: bool) -> None:
        import orbax.checkpoint as ocp
        import tensorstore
        from etils import epath  # type: ignore[import-untyped]

        self._folder, self._directory = folder, epath.Path(folder.resolve())
        self._has_every_chunk = has_every_chunk
        # By default it takes an array named "checkpoint" for the aggregated file of old releases.
        self._handler = ocp.PyTreeCheckpointHandler(aggregate_filename="_NO_AGGREGATE")
        self._is_ocdbt = ocp.type_handlers.is_ocdbt_checkpoint(self._directory)
        self._context = tensorstore.Context({_OCDBT_CACHE: {"total_bytes_limit": 10**8}})
        self.listing = self._handler.metadata(self._directory)
        for keys, info in jax.tree.leaves_with_path(self.listing.tree):
            check_depth(len(keys) - 1)
            if ".." in info.name.split("/") or info.name.startswith("/"):
                raise ValueError(f"the name {info.name!r} points outside the folder")
            if not isinstance(info, ocp.metadata.ArrayMetadata | ocp.metadata.StringMetadata):
                raise ValueError(f"{info.name!r} is in the aggregated form of old releases")

    def tree(self, *, read_values: bool) -> Any:
        """`read_values` reads PRNG keys, strings and numbers, which a description would hold."""
        import orbax.checkpoint as ocp

        def leaf(info: Any) -> Any:
            if info.name in restored:
                return restored[info.name]
            if not read_values and type(info) is not ocp.metadata.ArrayMetadata:
                return None
            x = self._tensor(info)
            is_scalar = isinstance(info, ocp.metadata.ScalarMetadata)
            return x.read().item() if is_scalar and x.dtype in (bool, np.int64, np.float64) else x

        with _reported_as_damaged("its list of arrays"):
            restored = self._strings_and_keys() if read_values else {}
            return jax.tree.map(leaf, self.listing.tree)

    def _strings_and_keys(self) -> dict[str, Any]:
        """The listing shows a key as its uint32 words. Only restoring them tells what they are."""
        import orbax.checkpoint as ocp

        def how_to_restore(info: Any) -> Any:
            if isinstance(info, ocp.metadata.StringMetadata):
                return ocp.RestoreArgs(restore_type=str)
            is_words = info.dtype == np.uint32 and tuple(info.shape[-1:]) in [(1,), (2,), (4,)]
            if is_words and math.prod(info.shape) <= _MAX_KEY_WORDS:
                return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=on_one_device)
            return None

        on_one_device = jax.sharding.NamedSharding(
            jax.sharding.Mesh(jax.local_devices()[:1], "one"), jax.sharding.PartitionSpec()
        )
        listed, structure = jax.tree.flatten(self.listing.tree)
        if not any(wanted := [*map(how_to_restore, listed)]):
            return {}
        args = ocp.args.PyTreeRestore(
            jax.tree.unflatten(structure, [0 if how else ocp.PLACEHOLDER for how in wanted]),
            restore_args=jax.tree.unflatten(
                structure, [how or ocp.RestoreArgs() for how in wanted]
            ),
        )
        values = jax.tree.leaves(self._handler.restore(self._directory, args=args))
        found: dict[str, Any] = {}
        for info, x in zip(listed, values, strict=True):
            if isinstance(x, str):
                found[info.name] = x
            elif isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                words = jnp.array(np.asarray(jax.random.key_data(x)))  # uncommitted
                found[info.name] = jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        return found

    def _tensor(self, info: Any) -> Tensor:
        import tensorstore

        shape, dtype = tuple(info.shape), np.dtype(info.dtype)
        check_shape(shape, self._folder)
        store: dict[str, Any] = {"driver": "file", "path": f"{self._directory}/"}
        if self._is_ocdbt:
            store = {"driver": "ocdbt", "base": store, "cache_pool": _OCDBT_CACHE}
        spec = {
            "driver": "zarr3" if self.listing.use_zarr3 else "zarr",
            "kvstore": store,
            "path": info.name,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": not self._has_every_chunk,
        }

        def read(index: Any = ...) -> np.ndarray:
            with _reported_as_damaged(f"the tensor {info.name!r} in {self._folder}"):
                whole = tensorstore.open(spec, read=True, open=True, context=self._context).result()
                x = aligned_empty((part := whole[index]).shape, dtype)
                tensorstore.array(x, copy=False, write=True).write(part).result()
                return x

        return Tensor(shape, dtype, read, read)


@contextlib.contextmanager
def _reported_as_damaged(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax does not check its files, so it can raise anything
        raise ValueError(f"{what} is damaged or incomplete: {short_message(error)}") from None


def short_message(error: Exception) -> str:
    """Without TensorStore's trailing specs and source locations."""
    text = str(error) if isinstance(error, ValueError | OSError) else repr(error)
    return text.split(" [source locations")[0].split(" [tensorstore_spec")[0][:600]


def _bare_leaves(node: dict[str, Any]) -> BareLeaves | None:
    named = {unlabelled(str(key)): x for key, x in node.items()}
    has_the_keys = {*Leaves._fields[:5]} <= named.keys() <= {*Leaves._fields}
    if has_the_keys and isinstance(node["data"], Tensor):
        return BareLeaves({name: x for name, x in named.items() if x is not None}, frozenset(node))
    return None
