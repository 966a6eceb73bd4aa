"""A file or folder that appears whole, or not at all."""

import contextlib
import itertools
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator


def check_destination(path: pathlib.Path, marker: str | None, *, replace: bool) -> None:
    """`marker` is a file that every folder of the kind to be written has, or None for a file."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: create the folder {path.parent} first")
    if marker is None and path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.safetensors")
    if os.path.lexists(path) and not replace:
        raise FileExistsError(f"{path} exists; pass --force to replace it")
    if path.exists() and not path.is_file() and not path.is_dir():
        raise FileExistsError(f"{path} is a device or a pipe; name a file")
    if marker and path.is_dir():
        if pathlib.Path.cwd().is_relative_to(path.resolve()):
            raise FileExistsError(f"{path} holds the current folder; name a new folder")
        if any(path.iterdir()) and not (path / marker).is_file():
            raise FileExistsError(
                f"{path} has no {marker}, so it is not a checkpoint that this one could replace; "
                "name a new folder, or remove it yourself"
            )


def check_apart(files: Iterable[pathlib.Path], destination: pathlib.Path, what: str) -> None:
    def places(path: pathlib.Path) -> set[pathlib.Path]:
        """Where a link is, and where it leads."""
        entry = path.parent.resolve() / path.name if path.is_symlink() else path.resolve()
        return {entry, path.resolve()}

    for file in filter(pathlib.Path.exists, files):
        pairs = list(itertools.product(places(file), places(destination)))
        if destination.exists() and destination.samefile(file):
            problem = f"is the {what}"
        elif any(old.is_relative_to(new) for old, new in pairs):
            problem = f"holds a part of the {what}"
        elif any(new.is_relative_to(old) for old, new in pairs):
            problem = f"is inside the {what}"
        else:
            continue
        raise ValueError(f"{destination} {problem}, which is never changed; name another place")


@contextlib.contextmanager
def drafting(path: pathlib.Path, marker: str | None, *, replace: bool) -> Iterator[pathlib.Path]:
    """Yields a path to write, which takes the place of `path` if all goes well."""
    check_destination(path, marker, replace=replace)
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(".tmp", ".jaxq-", path.parent, True)
            )
            draft = pathlib.Path(folder, "draft").absolute()
            yield draft
            for file in draft.rglob("*") if draft.is_dir() else [draft]:
                if file.is_file():
                    with file.open("rb+") as opened:
                        os.fsync(opened.fileno())
        except OSError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        check_destination(path, marker, replace=replace)  # much time may have passed
        if marker and os.path.lexists(path):
            _swap(draft, path)
        else:
            draft.replace(path)


def _swap(draft: pathlib.Path, path: pathlib.Path) -> None:
    """A rename cannot put a folder in the place of another."""
    old = draft.with_name("replaced")
    try:
        path.rename(old)
        draft.rename(path)
    finally:
        if not os.path.lexists(path):
            old.rename(path)
