"""Opening a source by its name: a local path, or a model on the Hugging Face Hub."""

import contextlib
import dataclasses
import functools
import glob
import os
import pathlib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxq._checkpoints import source
from jaxq._checkpoints.containers import gguf_file, orbax_folder, safetensors_file
from jaxq._checkpoints.limits import check_shape
from jaxq._checkpoints.schemes.select import CONFIG_FILES
from jaxq._checkpoints.tensor import Checkpoint, Tensor, Tensors
from jaxq._extras import import_extra

# pathlib turns the two slashes of a URL into one.
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9]+)://?", re.IGNORECASE)
_HUB_NAME = re.compile(
    r"(models/(?=[^/@]+/[^/@]))?(?P<id>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<inside>.*))?"
)


def open_named(name: str, *, headers_only: bool = False) -> Checkpoint:
    """Opens a local path, or `hf://OWNER/MODEL[@REVISION][/PATH]` by way of the Hub's cache.

    Args:
        name: The source.
        headers_only: Whether to defer downloading safetensors until a tensor is read.
    """
    place = _parse(name)
    if isinstance(place, pathlib.Path):
        return dataclasses.replace(source.open_checkpoint(place), name=str(place))
    try:
        snapshot = place.pin()
    except OSError as error:
        root = place.cached(error)
        checkpoint, commit = source.open_checkpoint(root / place.inside), root.name
    else:
        checkpoint, commit = _open_snapshot(snapshot, headers_only), snapshot.commit
    return dataclasses.replace(checkpoint, name=f"hf://{place.id}@{commit}/{place.inside}")


def model_files(name: str, wanted: Callable[[str], bool]) -> pathlib.Path:
    """The local folder of a model, which then has each of the model's files that is `wanted`.

    Args:
        name: As for `open_named`. A file stands for its folder. The `name` of an opened
            checkpoint gives the files of the same commit.
        wanted: Takes a path from the model's folder, such as "1_Pooling/config.json".
    """
    place = _parse(name)
    if isinstance(place, pathlib.Path):
        source.check_exists(place)
        return place if place.is_dir() else place.parent
    try:
        snapshot = place.pin()
    except OSError as error:
        return _cached_files(place, wanted, error)
    folder, below = place.folder_among(snapshot.files)
    return snapshot.download(folder, filter(wanted, below))


def _parse(name: str) -> "pathlib.Path | _Repository":
    url = _URL.match(name)
    if not url or os.path.lexists(name):
        return pathlib.Path(os.path.expanduser(name))
    if url["scheme"].lower() != "hf":
        raise ValueError(
            f"cannot open {name}: jaxq reads local paths and hf://OWNER/MODEL, not "
            f"{url['scheme']}:// URLs; copy the checkpoint to this machine, or mount its bucket"
        )
    parts = _HUB_NAME.fullmatch(name, url.end())
    if not parts or parts["id"].startswith(("datasets/", "spaces/", "buckets/", "models/")):
        raise ValueError(f"{name!r} names no model; write hf://OWNER/MODEL[@REVISION][/PATH]")
    revision = parts["revision"] and urllib.parse.unquote(parts["revision"])
    return _Repository(name, parts["id"], revision, (parts["inside"] or "").strip("/"))


def _open_snapshot(snapshot: "_Snapshot", headers_only: bool) -> Checkpoint:
    repo = snapshot.repository
    folder, below = repo.folder_among(snapshot.files)
    in_folder, is_file = [file for file in below if "/" not in file], folder != repo.inside
    chosen = (
        posixpath.basename(repo.inside) if is_file else source.choose_weights(in_folder, repo.name)
    )
    if not chosen:
        if not (wanted := _orbax_files(below)):
            raise source.no_weights(in_folder, repo.name)
        return source.open_checkpoint(snapshot.download(folder, wanted))

    is_index = safetensors_file.is_index(chosen)
    is_deferred = headers_only and chosen.lower().endswith(".safetensors")
    needed = {*CONFIG_FILES, *([] if is_deferred else gguf_file.part_names(chosen))}
    local = snapshot.download(folder, (file for file in in_folder if file in needed))
    path = local / chosen
    if is_index and not headers_only:
        snapshot.download(folder, {*safetensors_file.shards_by_tensor(path).values()})
    elif is_index or is_deferred:
        read = safetensors_file.read_index if is_index else safetensors_file.read_file
        return read(path, functools.partial(snapshot.read_header, folder, local))
    return source.open_checkpoint(path) if is_file else source.open_model(path)


def _cached_files(
    repo: "_Repository", wanted: Callable[[str], bool], why_offline: OSError
) -> pathlib.Path:
    """`model_files` when offline. Only a cached listing can show that no file is missing."""
    root, files = repo.cached(why_offline), None
    with contextlib.suppress(OSError), repo.client() as hub:  # older clients keep no listing
        files = [file.path for file in hub.get_cached_repo_tree(repo.id, revision=root.name)]
    if files is None:
        problem = f"nothing says whether the cache has all its files; if it does, name {root}"
    else:
        folder, below = repo.folder_among(files)
        missing = [file for file in filter(wanted, below) if not (root / folder / file).exists()]
        if not missing:
            return root / folder
        problem = f"the cache lacks {', '.join(missing[:5])}"
    raise FileNotFoundError(f"{why_offline}, and {problem}")


def _orbax_files(names: Sequence[str]) -> list[str]:
    """The files to download for an Orbax checkpoint: in a folder of steps, the latest one's."""
    if not any(posixpath.basename(name) == orbax_folder.TREE_FILE for name in names):
        return []
    is_one = {orbax_folder.TREE_FILE, orbax_folder.STEP_FILE} & {*names}
    step = None if is_one else source.latest_step({n.split("/")[0] for n in names if "/" in n})
    return [name for name in names if step is None or name.startswith(f"{step}/")]


@dataclasses.dataclass(frozen=True)
class _Repository:
    """A parsed `hf://` name. `inside` is the path of a file or folder, or empty."""

    name: str
    id: str
    revision: str | None
    inside: str

    def pin(self) -> "_Snapshot":
        with self.client() as hub:
            commit = hub.model_info(self.id, revision=self.revision).sha
            return _Snapshot(self, commit, hub.list_repo_files(self.id, revision=commit))

    def folder_among(self, files: Sequence[str]) -> tuple[str, list[str]]:
        """The model's folder, and the files below it, as relative paths."""
        folder = posixpath.dirname(self.inside) if self.inside in files else self.inside
        prefix = posixpath.join(folder, "")
        if not (below := [file.removeprefix(prefix) for file in files if file.startswith(prefix)]):
            raise FileNotFoundError(f"{self.id} has no file or folder {self.inside!r}")
        return folder, below

    def cached(self, why_offline: OSError) -> pathlib.Path:
        with contextlib.suppress(OSError):
            # With no patterns, the client would want every file of the repository.
            return self.download(self.revision, [], local_files_only=True)
        raise why_offline

    def download(self, revision: str | None, files: Sequence[str], **options: Any) -> pathlib.Path:
        """Gives the cache's folder for the commit, whose name is the commit's hash."""
        patterns = [glob.escape(file) for file in files]
        with self.client() as hub:
            options |= {"revision": revision, "allow_patterns": patterns}
            return pathlib.Path(hub.snapshot_download(self.id, **options))

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        huggingface_hub = import_extra("huggingface_hub", "hf://")
        try:
            yield huggingface_hub
        except Exception as error:  # the client's errors have no base class in common
            raise FileNotFoundError(
                f"cannot download {self.name}; check the name, your access and your connection "
                f"({error!s:.300})"
            ) from None


@dataclasses.dataclass
class _Snapshot:
    """One commit, so that every file is of the same model, whatever is pushed meanwhile."""

    repository: _Repository
    commit: str
    files: list[str]
    is_branch_cached: bool = False

    def download(self, folder: str, names: Iterable[str]) -> pathlib.Path:
        repo, files = self.repository, [posixpath.join(folder, name) for name in names]
        # Only a download by branch tells the cache the branch's commit, which it needs offline.
        root = repo.download(self.commit if self.is_branch_cached else repo.revision, files)
        self.is_branch_cached = True
        if root.name != self.commit:
            root = repo.download(self.commit, files)
        (root / folder).mkdir(parents=True, exist_ok=True)  # there may be no files
        return root / folder

    def read_header(
        self, folder: str, local: pathlib.Path, path: pathlib.Path
    ) -> tuple[Tensors, dict[str, str]]:
        if path.is_file():
            return safetensors_file.read_tensors(path)
        file = path.relative_to(local).as_posix()
        with self.repository.client() as hub:
            header = hub.parse_safetensors_file_metadata(
                self.repository.id, posixpath.join(folder, file), revision=self.commit
            )

        @functools.cache
        def downloaded() -> Tensors:
            return safetensors_file.read_tensors(self.download(folder, [file]) / file)[0]

        def tensor(name: str, info: Any) -> Tensor:
            check_shape(tuple(info.shape), path)
            dtype = safetensors_file.dtype_of(info.dtype, name, path)
            return Tensor(tuple(info.shape), dtype, lambda: downloaded()[name].read())

        tensors = {name: tensor(name, info) for name, info in header.tensors.items()}
        return tensors, dict(header.metadata or {})
