"""The containers that hold any tree, by the name that `to` gives them."""

import contextlib
import dataclasses
import pathlib
import typing
from collections.abc import Callable

from jaxq._checkpoints import manifest
from jaxq._checkpoints.containers import msgpack_file, orbax_folder, safetensors_file
from jaxq._checkpoints.destination import FolderKind
from jaxq._checkpoints.manifest import Contents
from jaxq._checkpoints.processes import is_spread, on_first_process, write_gathered

Drafting = Callable[[], contextlib.AbstractContextManager[pathlib.Path]]


class Writer(typing.NamedTuple):
    """Orbax compresses, so its size is an estimate."""

    write: Callable[[pathlib.Path, Contents], None]
    size: Callable[[Contents], int]
    folder: FolderKind | None = None
    check_path: Callable[[pathlib.Path], None] = lambda path: None


def _write_orbax(path: pathlib.Path, contents: Contents) -> None:
    from jaxq._checkpoints.containers import orbax_writer

    orbax_writer.write(path, contents)


WRITERS = {
    "safetensors": Writer(
        lambda path, c: safetensors_file.write_tensors(path, c.tensors, c.all_metadata),
        lambda c: safetensors_file.file_size(c.tensors, c.all_metadata),
    ),
    "orbax": Writer(
        _write_orbax,
        lambda c: sum(x.nbytes for x in c.tensors.values()),
        FolderKind(orbax_folder.TREE_FILE, orbax_folder.entries, orbax_folder.own_entries),
        orbax_folder.check_destination,
    ),
    "msgpack": Writer(msgpack_file.write, msgpack_file.file_size),
}


def is_own(file: pathlib.Path) -> bool:
    return msgpack_file.is_own(file) or manifest.is_described(safetensors_file.metadata_of(file))


def write(drafting: Drafting, contents: Contents, to: str) -> None:
    writer = WRITERS[to]

    def write_alone(contents: Contents) -> None:
        with drafting() as draft:
            writer.write(draft, contents)

    if to == "orbax":  # all processes write into one draft
        with contextlib.ExitStack() as stack:
            shared = on_first_process(lambda: str(stack.enter_context(drafting())))
            writer.write(pathlib.Path(shared), contents)
            on_first_process(stack.close)
    elif any(map(is_spread, contents.arrays.values())):
        write_gathered(
            contents.tensors, lambda x: write_alone(dataclasses.replace(contents, arrays=x))
        )
    else:
        write_alone(contents)
