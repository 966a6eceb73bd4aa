"""`save`, from one process or from several."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints import manifest
from jaxq._checkpoints.exporters.exporter import Options
from jaxq._checkpoints.target import CONTAINERS, Target, target_of
from jaxq._checkpoints.tensor import spans_processes
from jaxq._trees.rules import Rules

_MESSAGE_BYTES = 4096  # of what process 0 tells the others


def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    to: Literal["safetensors", "orbax", "msgpack", "compressed-tensors", "gguf"] | None = None,
    base: str | os.PathLike[str] | None = None,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    engine: Literal["transformers", "vllm"] | None = None,
    force: bool = False,
) -> None:
    """Writes a pytree of QArrays, arrays and numbers as a checkpoint, or for another runtime.

    The result appears whole or not at all. It replaces a checkpoint that jaxq wrote, and leaves a
    folder's other files alone. Under `jax.distributed`, every process makes the same call.

    Args:
        path: The file, or the folder for Orbax and compressed-tensors.
        tree: What to store. For an export, it has the names and shapes of the published model.
        to: "safetensors", "orbax" or "msgpack" hold any tree. "compressed-tensors" is for
            transformers and vLLM, and "gguf" for llama.cpp. The default is what the suffix of
            `path` names, or else safetensors.
        base: For an export, where the config and the tokenizer come from: the float model's
            folder or hf:// name, or for "gguf" also any GGUF of the same model.
        activations: As in `with_qarrays`, for compressed-tensors. By default a model that was
            published quantized keeps its own.
        calibration: From `calibrate` on the tree's own names, for static activation scales.
        engine: For compressed-tensors, the one engine that must read it right. By default an
            export that either would misread is refused.
        force: Whether to replace a file or weights that jaxq did not write.

    >>> import jax.numpy as jnp, jaxq, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxq.save(f"{folder}/w.safetensors", {"w": jaxq.quantize(jnp.ones((2, 32)), "nvfp4")})
    ...     jaxq.load(f"{folder}/w.safetensors")
    {'w': QArray(float32[2, 32] as nvfp4, block=(1, 16))}
    """
    target = target_of(os.fspath(path), to, replace="anything" if force else "own")
    target.refuse_unused(base=base, activations=activations, calibration=calibration, engine=engine)
    if (exporter := target.exporter) is None:
        return _save_tree(target, manifest.to_contents(tree, {}))
    if base is None:
        raise ValueError(
            f"{target.to} needs base=, the model that its settings and tokenizer come from"
        )
    opened = exporter.base_for(os.fspath(base), target.path)
    options = Options(target.path, tree, activations, calibration, engine)
    output = exporter.export(exporter.tensors_of(tree, opened), opened, options)
    _on_first_process(lambda: target.write(output))


def _save_tree(target: Target, contents: manifest.Contents) -> None:
    output_of = CONTAINERS[target.to].output
    if target.to == "orbax":  # every process writes its own shards into one draft
        with contextlib.ExitStack() as stack:
            draft = _on_first_process(lambda: str(stack.enter_context(target.draft())))
            output_of(contents).write(pathlib.Path(draft))
            _on_first_process(stack.close)
    elif any(map(spans_processes, contents.arrays.values())):
        # Process 0 reads each tensor once and in order, and the others join in each gather.
        gathers = (x.read() for x in contents.tensors.values())
        in_turn = {
            name: dataclasses.replace(x, read=lambda: next(gathers))
            for name, x in contents.tensors.items()
        }
        output = output_of(dataclasses.replace(contents, arrays=in_turn))
        _on_first_process(lambda: target.write(output), gathers)
    else:
        target.write(output_of(contents))


def _on_first_process(action: Callable[[], str | None], collectives: Iterable[Any] = ()) -> str:
    """Runs `action` on process 0, and gives every process its result or its exception.

    Each then runs what is left of the `collectives` iterator, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return action() or ""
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
