"""`save` and `load`."""

import os
import pathlib
from typing import Any

import jax

from jaxq._checkpoints import manifest
from jaxq._checkpoints.safetensors_file import read_tensors, write_tensors
from jaxq._checkpoints.template import restore_like, to_device


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of QArrays, arrays and numbers as one self-describing safetensors file.

    The file appears whole or not at all, and replaces any that was there.

    >>> import jax.numpy as jnp, jaxq, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxq.save(f"{folder}/w.safetensors", {"w": jaxq.quantize(jnp.ones((2, 32)), "nvfp4")})
    ...     jaxq.load(f"{folder}/w.safetensors")
    {'w': QArray(float32[2, 32] as nvfp4, block=(1, 16))}
    """
    write_tree(pathlib.Path(path), tree, {})


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a file that `save` wrote, or any other safetensors file as a flat dict.

    Args:
        path: The file.
        like: A tree whose containers, boxes and shardings the result takes. It may be abstract,
            and may have float arrays where the file has QArrays. Without it, the result is made
            of dicts, lists and tuples.

    Raises:
        ValueError: The file is damaged or from a newer jaxq, or `like` differs from it in a path,
            a shape, a dtype or a format.
    """
    tree, _ = read_tree(pathlib.Path(path))
    try:
        return jax.tree.map(to_device, tree) if like is None else restore_like(tree, like)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def read_tree(path: pathlib.Path) -> tuple[Any, dict[str, str]]:
    """The tree, whose arrays are views of the mapped file, and the file's metadata."""
    tensors, metadata = read_tensors(path)
    try:
        return manifest.from_tensors(tensors, metadata), metadata
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def write_tree(path: pathlib.Path, tree: Any, metadata: dict[str, str]) -> None:
    tensors, description = manifest.to_tensors(tree)
    write_tensors(path, tensors, metadata | description)
