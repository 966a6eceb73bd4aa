"""Recognizes a local checkpoint by its content, and opens it without reading the weights."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Collection, Iterable

from jaxq._checkpoints.containers import gguf_file, msgpack_file, orbax_folder, safetensors_file
from jaxq._checkpoints.containers.orbax_folder import BareLeaves
from jaxq._checkpoints.containers.safetensors_file import INDEX_SUFFIX, is_safetensors
from jaxq._checkpoints.limits import refuse_lookalike
from jaxq._checkpoints.schemes.select import refuse_loose_parts
from jaxq._checkpoints.tensor import Checkpoint
from jaxq._trees.paths import flatten

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt")
_STEP = re.compile(r"(.*_)?(\d+)")
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", re.IGNORECASE)


class NoWeightsError(FileNotFoundError, ValueError):
    """A folder has no weights in a format that jaxq opens. Damaged ones raise another error."""


def check_exists(path: pathlib.Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; name a file, a folder or hf://OWNER/MODEL")


def open_checkpoint(path: pathlib.Path) -> Checkpoint:
    check_exists(path)
    checkpoint = _open_folder(path) if path.is_dir() else _open_file(path, alone=True)
    return dataclasses.replace(checkpoint, files=(path, *checkpoint.files))


def open_model(path: pathlib.Path) -> Checkpoint:
    """Opens the file that `choose_weights` named, together with its folder's config."""
    checkpoint = _open_file(path, alone=False)
    if checkpoint.published:
        refuse_loose_parts(checkpoint.tree, path)
    return checkpoint


def _open_file(path: pathlib.Path, *, alone: bool) -> Checkpoint:
    if not path.is_file():
        raise ValueError(f"{path} is not a file, but a broken link, a device or the like")
    if safetensors_file.is_index(path.name):
        return safetensors_file.read_index(path)
    with path.open("rb") as file:
        start = file.read(32)
    if gguf_file.is_gguf(path):
        return gguf_file.read(path)
    if not is_safetensors(start):
        refuse_lookalike(path, start)
        if msgpack_file.is_msgpack(start):
            return msgpack_file.read(path)
    return safetensors_file.read_file(path, alone=alone)


def _open_folder(folder: pathlib.Path) -> Checkpoint:
    if orbax_folder.is_orbax(folder):
        return orbax_folder.read(folder)
    names = os.listdir(folder)
    if name := choose_weights(names, folder):
        return open_model(folder / name)
    if name := latest_step(n for n in names if _could_be_step(folder / n)):
        step = folder / name
        return orbax_folder.read(step) if step.is_dir() else open_checkpoint(step)
    raise no_weights(names, folder)


def _could_be_step(path: pathlib.Path) -> bool:
    return path.is_dir() or path.name.startswith("checkpoint_")  # as flax.training.checkpoints


def choose_weights(names: Collection[str], folder: object) -> str | None:
    """The file in a folder that holds the model, or lists its shards."""
    for usual in ("model.safetensors", f"model{INDEX_SUFFIX}"):
        if spellings := [name for name in names if name.lower() == usual]:
            return max(spellings)  # the lower-case one, if there are several
    for suffix in (INDEX_SUFFIX, ".safetensors", ".msgpack", ".gguf"):
        found = {n for n in names if n.lower().endswith(suffix) and not n.startswith(".")}
        if any(map(_SHARD.search, found)):
            raise FileNotFoundError(f"{folder} has shards, but lacks their model{INDEX_SUFFIX}")
        models = sorted({gguf_file.part_names(name)[0] for name in found})
        if len(models) > 1:
            listed = ", ".join(models[:30])
            raise ValueError(f"{folder} holds several checkpoints; name one of them: {listed}")
        if models:
            return models[0]
    return None


def latest_step(names: Iterable[str]) -> str | None:
    steps = [match for name in names if (match := _STEP.fullmatch(name))]
    if len({step[1] for step in steps}) > 1:
        listed = ", ".join(sorted(step[0] for step in steps)[:30])
        raise ValueError(f"the steps {listed} are not one series; name one of them")
    return max(steps, key=lambda step: int(step[2]))[0] if steps else None


def no_weights(names: Collection[str], folder: object) -> Exception:
    if pickles := sorted(name for name in names if name.lower().endswith(PICKLE_SUFFIXES)):
        return NoWeightsError(
            f"{folder} has its weights only in {pickles[0]}, a pickle, which jaxq never opens "
            "because it can run code; export them as safetensors"
        )
    return NoWeightsError(
        f"{folder} is a folder with no safetensors, msgpack, GGUF or Orbax checkpoint in it"
    )


def refuse_bare_leaves(checkpoint: Checkpoint, path: object) -> None:
    for leaf in flatten(checkpoint.tree)[0]:
        if isinstance(leaf.value, BareLeaves):
            raise ValueError(
                f"{path} has the leaves of a QArray at {leaf.path!r}, but Orbax did not store "
                "its format; pass the quantized tree to jaxq.load as `like`, and use "
                "jaxq.save(..., to='orbax') for a checkpoint that needs none"
            )
