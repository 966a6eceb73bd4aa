"""`save` and `load`."""

import os
from typing import Any, Literal

import jax

from jaxq._calibration.statistics import Calibration
from jaxq._checkpoints import export, manifest, writers
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.processes import on_first_process
from jaxq._checkpoints.source import refuse_bare_leaves
from jaxq._checkpoints.target import target_of
from jaxq._checkpoints.template import restore_like, to_device
from jaxq._checkpoints.tensor import nbytes_of
from jaxq._trees.rules import Rules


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
            folder or hf:// name, or for "gguf" any GGUF of the same model.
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
    if target.exporter is None:
        return writers.write(target.draft, manifest.to_contents(tree, {}), target.to)
    if base is None:
        raise ValueError(
            f"{target.to} needs base=, the model that its settings and tokenizer come from"
        )
    opened = export.open_base(target, os.fspath(base))
    model = export.exported(target, tree, opened, activations, calibration, engine)

    def write() -> None:
        with target.draft() as draft:
            model.write(draft)

    on_first_process(write)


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
    except MemoryError:
        size = f"{nbytes_of(checkpoint.tree):,} bytes"
        raise MemoryError(f"cannot load {path}: its {size} do not fit in memory") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
