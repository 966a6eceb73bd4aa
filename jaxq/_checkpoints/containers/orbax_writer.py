"""Writing an Orbax checkpoint. This module imports Orbax, so it is itself imported on first use."""

import inspect
import os
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from jaxq._checkpoints import flax_state, manifest
from jaxq._checkpoints.containers.orbax_folder import EMPTY_KEY, check_location, short_message
from jaxq._checkpoints.destination import deferring_interrupts
from jaxq._checkpoints.tensor import TAGS, Tensor, host_tensor, spans_processes

_CHUNK_BYTES = 1 << 25  # also how much is written at once
_WRITES_AT_ONCE = 64  # each has a thread
_QUIET_SECONDS = 0.5


def write(path: pathlib.Path, contents: manifest.Contents) -> None:
    """JAX arrays go to Orbax as they are, so that each process writes its own shards."""
    check_location(path)
    streamed: dict[str, Tensor] = {}

    def leaf(slot: Any) -> Any:
        if not isinstance(slot, flax_state.Slot):
            return slot
        x = contents.arrays[slot.name]
        if x.size == 0:  # which Orbax refuses
            return None
        if isinstance(x, jax.Array) and (jax.process_count() == 1 or spans_processes(x)):
            return jax.random.wrap_key_data(x, impl=slot.key_impl) if slot.key_impl else x
        return streamed.setdefault(slot.name, host_tensor(x))

    tree = jax.tree.map(leaf, flax_state.skeleton(contents.description, state_dict=False))
    if not jax.tree.leaves(tree):  # which it refuses too
        tree[flax_state.METADATA_KEY] = 1
    empty = {name: [x.shape, TAGS[x.dtype]] for name, x in contents.arrays.items() if x.size == 0}
    own = contents.own_metadata | {EMPTY_KEY: empty}
    streamer = _Streamer([streamed[name] for name in contents.arrays if name in streamed])
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (Tensor, streamer),
        *((kind, handlers.get_type_handler(kind)) for kind in (int, float, str, jax.Array)),
    )
    chunked = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)
    save_args = jax.tree.map(lambda x: chunked if np.ndim(x) else ocp.SaveArgs(), tree)
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    with deferring_interrupts(streamer.stop):  # Ctrl-C in Orbax would leave threads writing
        try:
            with ocp.Checkpointer(handler) as saver:
                saver.save(
                    path,
                    args=ocp.args.PyTreeSave(tree, save_args=save_args, custom_metadata=own),
                    custom_metadata=contents.metadata,
                )
        except Exception as error:
            if not streamer.error:  # else Orbax only complains of the arrays that were skipped
                streamer.fail(error)
        if streamer.write_failed:
            _wait_until_quiet(path.parent)
    if streamer.error:
        raise streamer.error


class _Streamer(ocp.type_handlers.NumpyHandler):
    """Stores Tensors as NumPy arrays, reading the next only when the last are on disk.

    It records an error and does not raise it, which would make Orbax abandon running writes.
    """

    def __init__(self, order: Sequence[Tensor]) -> None:
        # Older releases lack the option, and copy each tensor once more.
        can_share = "deepcopy_host_arrays" in inspect.signature(super().__init__).parameters
        super().__init__(**({"deepcopy_host_arrays": False} if can_share else {}))
        self._places = {tensor: place for place, tensor in enumerate(order)}
        self.error: BaseException | None = None
        self.write_failed = False

    def stop(self, error: BaseException) -> None:
        self.error = self.error or error

    def fail(self, error: Exception) -> None:
        self.write_failed = True
        # TensorStore reports a full disk as a ValueError.
        self.stop(OSError(short_message(error)) if isinstance(error, ValueError) else error)

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        return [(x.nbytes, x.nbytes) for x in values]

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        jobs = sorted(zip(values, infos, args, strict=True), key=lambda job: self._places[job[0]])
        commits, nbytes = [], 0
        for tensor, info, arg in jobs:
            if self.error:
                break
            try:
                commits += await super().serialize([tensor.read()], [info], [arg])
            except Exception as error:
                self.stop(error)
            nbytes += tensor.nbytes
            if nbytes >= _CHUNK_BYTES or len(commits) >= _WRITES_AT_ONCE:
                self._wait_for(commits)
                commits, nbytes = [], 0
        self._wait_for(commits)
        return []

    def _wait_for(self, commits: Sequence[Any]) -> None:
        for commit in commits:
            try:
                commit.result()
            except Exception as error:
                self.fail(error)


def _wait_until_quiet(folder: pathlib.Path) -> None:
    """After a write fails, the others cannot be joined, and would recreate a deleted draft."""
    before = None
    while (now := [*os.walk(folder)]) != before:
        before = now
        time.sleep(_QUIET_SECONDS)
