"""Saving when several processes each hold a part of an array."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxq._checkpoints.tensor import Tensor, Tensors

_MESSAGE_BYTES = 4096


def is_spread(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def host_tensor(x: Any) -> Tensor:
    """If `x` is spread over processes, all of them must read the result together."""
    if isinstance(x, Tensor):
        return x

    def read() -> np.ndarray:
        if not is_spread(x):
            return np.asarray(x)
        from jax.experimental import multihost_utils

        with jax.set_mesh(None):
            return multihost_utils.process_allgather(x, tiled=True)

    return Tensor(tuple(x.shape), np.dtype(x.dtype), read)


def on_first_process(action: Callable[[], str | None], collectives: Iterable[Any] = ()) -> str:
    """Runs `action` on process 0, and gives every process its result or its exception.

    Each then runs what is left of the `collectives` iterator, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return action() or ""
    from jax.experimental import multihost_utils

    result, failure = "", None
    try:
        result = (action() or "") if jax.process_index() == 0 else ""
    except Exception as error:  # raised below, once no process is left waiting
        result, failure = str(error), error
    for _ in collectives:
        pass
    message = bytes([failure is not None]) + result.encode()[: _MESSAGE_BYTES - 1]
    with jax.set_mesh(None):
        shared = multihost_utils.broadcast_one_to_all(
            np.frombuffer(message.ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
        )
    message = shared.astype(np.uint8).tobytes()
    result = message[1:].rstrip(b"\0").decode(errors="replace")
    if message[0]:
        raise failure or OSError(f"process 0 failed: {result}")
    return result


def write_gathered(tensors: Tensors, write: Callable[[Tensors], None]) -> None:
    """The first process writes, reading each tensor once and in order. The others keep step."""
    arrays = (tensor.read() for tensor in tensors.values())
    in_turn = {
        name: dataclasses.replace(tensor, read=lambda: next(arrays))
        for name, tensor in tensors.items()
    }
    on_first_process(lambda: write(in_turn), collectives=arrays)
