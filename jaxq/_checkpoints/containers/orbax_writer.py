"""Writing an Orbax checkpoint. This module imports Orbax, so it is itself imported on first use."""

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from jaxq._checkpoints import manifest, nesting
from jaxq._checkpoints.containers.orbax_folder import EMPTY_KEY, brief
from jaxq._checkpoints.dtype_tags import TAGS
from jaxq._checkpoints.processes import host_tensor, is_spread
from jaxq._checkpoints.tensor import Tensor

_CHUNK_BYTES = 1 << 25  # also how much is gathered for one commit


def write(path: pathlib.Path, contents: manifest.Contents) -> None:
    """JAX arrays go to Orbax as they are, so that each process writes its own shards."""
    alone, leaves = jax.process_count() == 1, {}

    def leaf(slot: nesting.Slot) -> Any:
        x = contents.arrays[slot.name]
        if x.size == 0:  # which Orbax refuses
            return None
        if slot.key_impl and (alone or is_spread(x)):
            return jax.random.wrap_key_data(x, impl=slot.key_impl)
        if isinstance(x, jax.Array) and (alone or is_spread(x)):
            return x
        leaves[slot.name] = host_tensor(x)
        return leaves[slot.name]

    tree = nesting.fill(nesting.skeleton(contents.description, state_dict=False), leaf)
    if not jax.tree.leaves(tree):  # which it refuses too
        tree[nesting.METADATA_KEY] = manifest.VERSION
    own = {k: v for k, v in contents.all_metadata.items() if k not in contents.metadata}
    own[EMPTY_KEY] = {
        name: [x.shape, TAGS[x.dtype]] for name, x in contents.arrays.items() if x.size == 0
    }
    streamer = _Streamer([leaves[name] for name in contents.arrays if name in leaves])
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (Tensor, streamer),
        *((kind, handlers.get_type_handler(kind)) for kind in (int, float, str, jax.Array)),
    )
    chunked = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)
    save_args = jax.tree.map(lambda x: chunked if np.ndim(x) else ocp.SaveArgs(), tree)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as saver:
            saver.save(
                path,
                args=ocp.args.PyTreeSave(tree, save_args=save_args, custom_metadata=own),
                custom_metadata=contents.metadata,
            )
    except ValueError as error:  # as TensorStore reports a full disk
        raise streamer.read_error or OSError(brief(error)) from None


class _Streamer(ocp.type_handlers.NumpyHandler):
    """Stores Tensors as NumPy arrays, reading the next only when the last are on disk."""

    def __init__(self, order: Sequence[Tensor]) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._places = {tensor: place for place, tensor in enumerate(order)}
        self.read_error: ValueError | None = None

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        return [(x.nbytes, x.nbytes) for x in values]

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        jobs = sorted(zip(values, infos, args, strict=True), key=lambda job: self._places[job[0]])
        batch, nbytes = [], 0
        for tensor, info, arg in jobs:
            try:
                batch.append((tensor.read(), info, arg))
            except ValueError as error:
                self.read_error = error
                raise
            nbytes += tensor.nbytes
            if nbytes >= _CHUNK_BYTES or tensor is jobs[-1][0]:
                for commit in await super().serialize(*zip(*batch, strict=True)):
                    commit.result()
                batch, nbytes = [], 0
        return []
