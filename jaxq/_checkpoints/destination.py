"""Atomic writes of a file or a folder, which replace only what they are allowed to."""

import contextlib
import dataclasses
import filecmp
import itertools
import os
import pathlib
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple, cast

from jaxq._trees.paths import listed

# What may be replaced. Unless forced, that is "nothing" on the command line, and in Python "own":
# what jaxq wrote.
Replace = Literal["nothing", "own", "anything"]

# A folder keeps its own copy of these.
_DOCUMENT = re.compile(r".*\.md|(licen[cs]e|notice)(\.txt)?", re.IGNORECASE)


class FolderKind(NamedTuple):
    """A checkpoint that is a folder. Its functions take the folder, and give paths within it.

    Attributes:
        marker: The file without which it does not open.
        weights: The entries that hold the checkpoint which is there, whoever wrote it.
        own: The entries that jaxq wrote, and that nobody has changed.
    """

    marker: str
    weights: Callable[[pathlib.Path], Collection[str]]
    own: Callable[[pathlib.Path], Collection[str]]


@dataclasses.dataclass(frozen=True)
class Destination:
    """`is_own` tells whether jaxq wrote a file. Without `folder`, a file is to be written."""

    path: pathlib.Path
    replace: Replace
    is_own: Callable[[pathlib.Path], bool]
    folder: FolderKind | None = None

    def check(self) -> None:
        path = self.path
        has_content = path.is_file() and path.stat().st_size > 0
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: create the folder {path.parent} first")
        if path.is_dir():
            if self.folder is None:
                raise IsADirectoryError(
                    f"{path} is a folder; name a file, such as model.safetensors"
                )
            if pathlib.Path.cwd().is_relative_to(path.resolve()):
                raise FileExistsError(f"{path} holds the current folder; name a new folder")
            self._check_replacing(self.folder, self.folder.weights(path))
        elif path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is a device or a pipe; name a file")
        elif os.path.lexists(path) and self.replace == "nothing":
            raise FileExistsError(f"{path} exists; pass --force to replace it")
        elif self.replace == "own" and has_content and not self.is_own(path):
            raise FileExistsError(
                f"{path} exists, and is not a file of this kind that jaxq wrote; name another, or "
                "pass force=True to replace it"
            )

    @contextlib.contextmanager
    def draft(self) -> Iterator[pathlib.Path]:
        """Yields a path to write, which is moved into place if all goes well."""
        self.check()
        # Inside a folder that exists, since that may be another file system than its parent.
        beside, scratch = self.path if self.path.is_dir() else self.path.parent, None
        try:
            try:
                with _uninterrupted():
                    scratch = tempfile.TemporaryDirectory(".tmp", ".jaxq-", beside, True)
                draft = pathlib.Path(scratch.name, "draft").absolute()
                yield draft
                for file in _files(draft):
                    with file.open("rb+") as opened:
                        os.fsync(opened.fileno())
            except OSError as error:
                raise OSError(f"cannot write {self.path}: {error}") from None
            self.check()  # much time may have passed
            with _uninterrupted():
                self._move_into_place(draft)
        finally:
            with _uninterrupted():
                if scratch:
                    scratch.cleanup()

    def _move_into_place(self, draft: pathlib.Path) -> None:
        path, kind, retired = self.path, self.folder, draft.with_name("replaced")
        if kind is None or not os.path.lexists(path):
            draft.replace(path)
            return
        if not path.is_dir():
            return _rename_all([(path, retired), (draft, path)])
        old, new = {*kind.weights(path), *kind.own(path)}, []
        for file in _files(draft):
            name = file.relative_to(draft)
            is_replaced = any(part.as_posix() in old for part in (name, *name.parents))
            if not is_replaced and os.path.lexists(path / name):
                if _DOCUMENT.fullmatch(name.name) or filecmp.cmp(file, path / name, shallow=False):
                    continue
                old.add(name.as_posix())
            new.append(name.as_posix())
        self._check_replacing(kind, old)
        # The marker leaves first and arrives last, so that a mix of old and new never opens.
        leaving = sorted(old, key=lambda name: name != kind.marker)
        arriving = sorted(new, key=lambda name: name == kind.marker)
        _rename_all(
            [(path / name, retired / name) for name in leaving]
            + [(draft / name, path / name) for name in arriving]
        )

    def _check_replacing(self, kind: FolderKind, names: Collection[str]) -> None:
        if self.replace == "nothing" and names:
            raise FileExistsError(
                f"{self.path} already has {listed(sorted(names))}; pass --force to replace that"
            )
        if self.replace == "own" and (others := {*names} - {*kind.own(self.path)}):
            raise FileExistsError(
                f"{self.path} has {listed(sorted(others))}, which jaxq did not write or which has "
                "changed since; name another folder, or pass force=True to replace that"
            )


def _files(draft: pathlib.Path) -> list[pathlib.Path]:
    return [file for file in (draft, *draft.rglob("*")) if file.is_file()]


def _rename_all(moves: Iterable[tuple[pathlib.Path, pathlib.Path]]) -> None:
    """If one rename fails, the earlier ones are undone."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            for parent in reversed([each for each in target.parents if not each.exists()]):
                parent.mkdir()
                undo.callback(parent.rmdir)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def check_apart(files: Iterable[pathlib.Path], destination: pathlib.Path, what: str) -> None:
    """Refuses a destination that is, holds or lies inside one of the files being read."""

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
def _uninterrupted() -> Iterator[None]:
    interrupts: list[BaseException] = []
    with deferring_interrupts(interrupts.append):
        yield
    if interrupts:
        raise interrupts[0]


@contextlib.contextmanager
def deferring_interrupts(stop: Callable[[BaseException], None]) -> Iterator[None]:
    """Passes the exception from Ctrl-C or SIGTERM to `stop`, instead of raising it in the block."""
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def handle(number: Any, frame: Any) -> None:
        try:
            cast(Any, usual[number])(number, frame)
        except BaseException as error:
            signal.signal(number, usual[number])  # a second Ctrl-C does not wait
            stop(error)

    with contextlib.ExitStack() as stack:
        for number, handler in usual.items():
            if callable(handler):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
