"""Sources on the Hugging Face Hub."""

import glob
import pathlib
import posixpath
from collections.abc import Callable, Sequence

from jaxq._checkpoints import source
from jaxq._checkpoints.containers import gguf_file, model_folder, orbax_folder
from jaxq._checkpoints.layouts.select import CONFIG_FILES

_SCHEME = "hf://"


def local_path(name: str, *, also: Callable[[str], bool] = lambda name: False) -> pathlib.Path:
    """A local path as it is; `hf://OWNER/MODEL[@REVISION][/PATH]` once it is in the Hub's cache.

    Only one set of weights and its configs are downloaded, and the files beside them that `also`
    takes.
    """
    if not name.startswith(_SCHEME):
        return pathlib.Path(name)
    owner, model, inside = [*name.removeprefix(_SCHEME).split("/", 2), "", ""][:3]
    (model, _, revision), inside = model.partition("@"), inside.strip("/")
    if not owner or not model:
        raise ValueError(f"{name!r} names no model; write hf://OWNER/MODEL")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise ImportError(
            'hf:// needs the hub extra; run `pip install ".[hub]"` in the jaxq checkout'
        ) from None

    def download(files: Sequence[str]) -> pathlib.Path:
        patterns = [glob.escape(file) for file in files]
        return pathlib.Path(hub.snapshot_download(repo, revision=at, allow_patterns=patterns))

    repo, at = f"{owner}/{model}", revision or None
    try:
        files = hub.list_repo_files(repo, revision=at)
    except Exception as error:  # the client's network errors have no base class of their own
        try:
            cached = hub.snapshot_download(repo, revision=at, local_files_only=True)
        except (OSError, ValueError):
            raise _unreachable(name, error) from None
        return pathlib.Path(cached, inside)

    folder, chosen = posixpath.split(inside) if inside in files else (inside, None)
    prefix = posixpath.join(folder, "")
    below = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    beside = [file for file in below if "/" not in file]
    if not below:
        raise FileNotFoundError(f"{repo} has no file or folder {inside!r}")
    if chosen := chosen or source.choose_weights(beside, name):
        wanted = [
            n for n in beside if n in (*gguf_file.part_names(chosen), *CONFIG_FILES) or also(n)
        ]
    elif not (wanted := _orbax_files(below)):
        raise source.no_weights(beside, name)
    try:
        root = download([prefix + file for file in wanted])
        if chosen and chosen.endswith(model_folder.INDEX_SUFFIX):
            shards = model_folder.shards_by_tensor(root / folder / chosen).values()
            download([prefix + shard for shard in {*shards}])
    except ValueError:
        raise
    except Exception as error:
        raise _unreachable(name, error) from None
    return root / folder / chosen if chosen else root / folder


def _orbax_files(names: Sequence[str]) -> list[str]:
    """Of a folder of steps, only the latest."""
    if not any(posixpath.basename(name) == orbax_folder.TREE_FILE for name in names):
        return []
    is_one = {orbax_folder.TREE_FILE, orbax_folder.STEP_FILE} & {*names}
    step = None if is_one else source.latest_step(n.split("/")[0] for n in names if "/" in n)
    return [name for name in names if step is None or name.startswith(f"{step}/")]


def _unreachable(name: str, error: Exception) -> OSError:
    return FileNotFoundError(
        f"cannot download {name}; check the name, your access and your connection ({error!s:.300})"
    )
