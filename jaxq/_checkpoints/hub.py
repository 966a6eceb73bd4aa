"""Opening a source by its name, which may be on the Hugging Face Hub."""

import contextlib
import dataclasses
import functools
import glob
import pathlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxq._checkpoints import source
from jaxq._checkpoints.containers import gguf_file, model_folder, orbax_folder, safetensors_file
from jaxq._checkpoints.layouts.select import CONFIG_FILES
from jaxq._checkpoints.tensor import Checkpoint, Tensor, Tensors, check_shape
from jaxq._extras import import_extra

_SCHEME = "hf://"


def open_named(
    name: str, *, headers_only: bool = False, also: Callable[[str], bool] = lambda name: False
) -> Checkpoint:
    """Opens a local path, or `hf://OWNER/MODEL[@REVISION][/PATH]` by way of the Hub's cache.

    Args:
        name: The source.
        headers_only: Whether to put off downloading safetensors until a tensor is read.
        also: Takes the files to download besides one set of weights and its configs.
    """
    if not name.startswith(_SCHEME):
        return source.open_checkpoint(pathlib.Path(name))
    owner, model, inside = [*name.removeprefix(_SCHEME).split("/", 2), "", ""][:3]
    (model, _, revision), inside = model.partition("@"), inside.strip("/")
    if not owner or not model:
        raise ValueError(f"{name!r} names no model; write hf://OWNER/MODEL")
    repo = _Repository(name, f"{owner}/{model}", revision or None)
    try:
        files = repo.files()
    except OSError as error:
        return source.open_checkpoint(repo.cached(error) / inside)

    folder, chosen = posixpath.split(inside) if inside in files else (inside, None)
    prefix = posixpath.join(folder, "")
    below = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    beside = [file for file in below if "/" not in file]
    if not below:
        raise FileNotFoundError(f"{repo.id} has no file or folder {inside!r}")
    if not (chosen := chosen or source.choose_weights(beside, name)):
        if not (wanted := _orbax_files(below)):
            raise source.no_weights(beside, name)
        return source.open_checkpoint(repo.download(prefix + file for file in wanted) / folder)

    is_index = chosen.endswith(model_folder.INDEX_SUFFIX)
    put_off = headers_only and chosen.endswith(".safetensors")
    needed = {*CONFIG_FILES, *([] if put_off else gguf_file.part_names(chosen))}
    root = repo.download(prefix + file for file in beside if file in needed or also(file))
    path = root / folder / chosen
    if is_index and not headers_only:
        repo.download(prefix + shard for shard in {*model_folder.shards_by_tensor(path).values()})
    elif is_index or put_off:
        read = model_folder.read_index if is_index else model_folder.read_file
        return read(path, functools.partial(repo.read_header, root))
    return source.open_model(path) if inside not in files else source.open_checkpoint(path)


def _orbax_files(names: Sequence[str]) -> list[str]:
    """Of a folder of steps, only the latest."""
    if not any(posixpath.basename(name) == orbax_folder.TREE_FILE for name in names):
        return []
    is_one = {orbax_folder.TREE_FILE, orbax_folder.STEP_FILE} & {*names}
    step = None if is_one else source.latest_step({n.split("/")[0] for n in names if "/" in n})
    return [name for name in names if step is None or name.startswith(f"{step}/")]


@dataclasses.dataclass(frozen=True)
class _Repository:
    name: str
    id: str
    revision: str | None

    def files(self) -> list[str]:
        with self._client() as hub:
            return hub.list_repo_files(self.id, revision=self.revision)

    def download(self, files: Iterable[str]) -> pathlib.Path:
        patterns = [glob.escape(file) for file in files]
        with self._client() as hub:
            root = hub.snapshot_download(self.id, revision=self.revision, allow_patterns=patterns)
        return pathlib.Path(root)

    def cached(self, why_offline: OSError) -> pathlib.Path:
        with contextlib.suppress(OSError), self._client() as hub:
            # With no patterns, the client would want every file of the repository.
            root = hub.snapshot_download(
                self.id, revision=self.revision, allow_patterns=[], local_files_only=True
            )
            return pathlib.Path(root)
        raise why_offline

    def read_header(self, root: pathlib.Path, path: pathlib.Path) -> tuple[Tensors, dict[str, str]]:
        if path.is_file():
            return safetensors_file.read_tensors(path)
        file = path.relative_to(root).as_posix()
        with self._client() as hub:
            header = hub.parse_safetensors_file_metadata(self.id, file, revision=self.revision)

        @functools.cache
        def downloaded() -> Tensors:
            return safetensors_file.read_tensors(self.download([file]) / file)[0]

        def tensor(name: str, about: Any) -> Tensor:
            check_shape(tuple(about.shape), path)
            dtype = safetensors_file.dtype_of(about.dtype, name, path)
            return Tensor(tuple(about.shape), dtype, lambda: downloaded()[name].read())

        tensors = {name: tensor(name, about) for name, about in header.tensors.items()}
        return tensors, dict(header.metadata or {})

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        huggingface_hub = import_extra("huggingface_hub", _SCHEME)
        try:
            yield huggingface_hub
        except Exception as error:  # the client's errors have no base class in common
            raise FileNotFoundError(
                f"cannot download {self.name}; check the name, your access and your connection "
                f"({error!s:.300})"
            ) from None
