"""`save` and `load`."""

import os
import pathlib
from typing import Any

import jax

from jaxq._checkpoints import manifest, writers
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.template import restore_like, to_device


def save(path: str | os.PathLike[str], tree: Any, *, to: writers.Container = "safetensors") -> None:
    """Writes a pytree of QArrays, arrays and numbers as a checkpoint that describes itself.

    The checkpoint appears whole or not at all, and replaces any that was there. Under
    `jax.distributed`, every process makes the same call.

    Args:
        path: The file, or the folder for Orbax.
        tree: What to store.
        to: "safetensors", "orbax" or "msgpack".

    >>> import jax.numpy as jnp, jaxq, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxq.save(f"{folder}/w.safetensors", {"w": jaxq.quantize(jnp.ones((2, 32)), "nvfp4")})
    ...     jaxq.load(f"{folder}/w.safetensors")
    {'w': QArray(float32[2, 32] as nvfp4, block=(1, 16))}
    """
    if to not in writers.WRITERS:
        raise ValueError(
            f"cannot save to {to!r}; choose from {', '.join(writers.WRITERS)}, or run "
            "`jaxq convert --to compressed-tensors` on a model's folder"
        )
    writers.write(pathlib.Path(path), manifest.to_contents(tree, {}), to, replace=True)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a safetensors, Orbax, Flax msgpack or GGUF checkpoint, whoever wrote it.

    A model that another library quantized is a flat dict, with a QArray under the name of each
    float weight.

    Args:
        path: A file, a folder, or "hf://OWNER/MODEL".
        like: A tree whose containers, boxes and shardings the result takes. It may be abstract,
            and may have float arrays where the file has QArrays. Without it, the result is made
            of dicts, lists and tuples.

    Raises:
        ValueError: The checkpoint is damaged, unsupported or from a newer jaxq, or `like` differs
            from it in a path, a shape, a dtype or a format.
    """
    checkpoint = open_named(os.fspath(path))
    if like is None:
        refuse_bare_leaves(checkpoint, path)
    try:
        if like is None:
            return jax.tree.map(to_device, checkpoint.tree)
        return restore_like(checkpoint, like)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
