"""The Hugging Face model that an export takes its config and its other files from."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxq._checkpoints import hub
from jaxq._checkpoints.containers import safetensors_file
from jaxq._checkpoints.containers.safetensors_file import FILES_KEY, INDEX_SUFFIX
from jaxq._checkpoints.exporters.exporter import Export
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes.select import CONFIG_FILES, config_places
from jaxq._checkpoints.source import NoWeightsError
from jaxq._checkpoints.tensor import Checkpoint, Tensor, Tensors
from jaxq._qarray.leaves import Leaves
from jaxq._qarray.qarray import QArray, from_leaves, layout_of, leaves_of

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_INDEX_FILE = f"model{INDEX_SUFFIX}"

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CARRIED = re.compile(
    r"[^/]*\.(json|txt|model(\.v\d+)?|tiktoken|jinja|py|md|spm|vocab|codes|ya?ml)|licen[cs]e|notice"
    # The modules of sentence-transformers, with their weights, and further tokenizers.
    r"|(\d+_\w+|additional_chat_templates|\w*tokenizer\w*)/.+",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Base:
    """A model's folder.

    Attributes:
        config: Without any quantization settings.
        carried: The files to copy as they are.
        model: Its own weights, unread, if it has any that jaxq opens.
    """

    name: str
    folder: pathlib.Path
    config: dict[str, Any]
    carried: tuple[pathlib.Path, ...]
    model: Checkpoint | None

    @property
    def files(self) -> tuple[pathlib.Path, ...]:
        return self.folder / CONFIG_FILE, *self.carried

    def settings(self, key: str) -> list[Any]:
        """Its value in the config, and in the config of each tower."""
        levels = [self.config, *(x for x in self.config.values() if isinstance(x, dict))]
        return [level[key] for level in levels if isinstance(level.get(key), str | int)]


def open_base(name: str) -> Base:
    given, model = name, None
    with contextlib.suppress(NoWeightsError):  # a config and a tokenizer suffice
        opened = hub.open_named(name, headers_only=True)
        name = opened.name
        model = opened if opened.folder and isinstance(opened.tree, dict) else None
    folder = hub.model_files(name, lambda file: file == CONFIG_FILE or _is_carried(file))
    if not (folder / CONFIG_FILE).is_file():
        raise ValueError(
            f"compressed-tensors needs a Hugging Face model, and {name} has no {CONFIG_FILE}; "
            "name the float model's folder as the base"
        )
    config = read_json(folder / CONFIG_FILE)
    for level, key in config_places(config):
        del level[key]
    entries = [*folder.iterdir()]
    entries += [f for e in entries if _is_carried(f"{e.name}/file") for f in e.rglob("*")]
    carried = (f for f in entries if _is_carried(f.relative_to(folder).as_posix()) and f.is_file())
    return Base(given, folder, config, tuple(sorted(carried)), model)


def _is_carried(name: str) -> bool:
    replaced = name in CONFIG_FILES or ("/" not in name and name.endswith(".index.json"))
    return bool(_CARRIED.fullmatch(name)) and not replaced and "/." not in f"/{name}"


def model_folder(
    base: Base, tensors: Tensors, settings: Mapping[str, Any], destination: pathlib.Path
) -> Export:
    """`settings` go over those of the base's config."""
    files = {file.relative_to(base.folder).as_posix(): file.read_bytes() for file in base.carried}
    files[CONFIG_FILE] = _as_json(base.config | dict(settings))
    # With no index, vLLM would load every safetensors file that is there.
    if {file.name for file in destination.glob("*.safetensors")} - {*weight_files(destination)}:
        places = dict.fromkeys(tensors, WEIGHTS_FILE)
        files[_INDEX_FILE] = _as_json({"metadata": {}, "weight_map": places})
    metadata = {"format": "pt"} | (base.model.metadata if base.model else {})
    metadata[FILES_KEY] = json.dumps({name: _digest(data) for name, data in files.items()})

    def nbytes() -> int:
        return safetensors_file.file_size(tensors, metadata) + sum(map(len, files.values()))

    def write(folder: pathlib.Path) -> None:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        safetensors_file.write_tensors(folder / WEIGHTS_FILE, tensors, metadata)

    return Export(nbytes, write)


def weight_files(folder: pathlib.Path) -> list[str]:
    """Those that an engine would load."""
    return [file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)]


def own_files(folder: pathlib.Path) -> list[str]:
    """Those of an earlier export that are still as it wrote them."""
    try:
        digests = dict(json.loads(safetensors_file.metadata_of(folder / WEIGHTS_FILE)[FILES_KEY]))
    except (KeyError, TypeError, ValueError):
        return []
    names = (name for name in digests if name in (CONFIG_FILE, _INDEX_FILE) or _is_carried(name))
    present = (name for name in names if (folder / name).is_file())
    return [WEIGHTS_FILE, *(n for n in present if _digest((folder / n).read_bytes()) == digests[n])]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


_STACK = re.compile(r"(?P<parent>(.*\.)?experts)\.(?P<kind>gate_up_proj|down_proj)")
_USUAL = (
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe "
    "flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba llama4_text "
    "longcat_flash olmoe qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text solar_open"
)
# By model type, what transformers calls the gate, up and down matrices of a single expert.
_NAMES = {
    **dict.fromkeys(_USUAL.split(), ("gate_proj", "up_proj", "down_proj")),
    **dict.fromkeys(["lfm2_moe", "minimax", "minimax_m2", "mixtral", "phimoe"], ("w1", "w3", "w2")),
}
# Its stacks are [experts, in, out], and it loads compressed-tensors only with single experts.
_LLAMA4 = "llama4_text"


def is_stack(name: str, x: Any) -> bool:
    return len(x.shape) == 3 and bool(re.search(r"experts\.|moe\.", name)) and "conv" not in name


def are_restacked(base: Base) -> bool:
    """Whether transformers joins the single experts of a checkpoint into stacks."""
    return any(kind in _NAMES and kind != _LLAMA4 for kind in base.settings("model_type"))


def expert_names(name: str, x: Any, base: Base) -> list[list[str]]:
    """[experts, matrices], or nothing unless this is a stack that transformers loads in pieces."""
    match = _STACK.fullmatch(name)
    names = next((_NAMES[kind] for kind in base.settings("model_type") if kind in _NAMES), None)
    if match is None or names is None or len(x.shape) != 3:
        return []
    kinds = names[2:] if match["kind"] == "down_proj" else names[:2]
    return [[f"{match['parent']}.{e}.{kind}.weight" for kind in kinds] for e in range(x.shape[0])]


def unstacked(tree: Mapping[str, Any], base: Base) -> dict[str, Any]:
    """Nothing is read until a piece is."""
    transposed, result = _LLAMA4 in base.settings("model_type"), {}
    # The pieces of one stack are read in a row, so the leaves of one QArray are enough to keep.
    read = functools.lru_cache(len(Leaves._fields))(lambda leaf: leaf.read())
    for name, x in tree.items():
        experts = expert_names(name, x, base)
        if not experts:
            result[name] = x
        elif isinstance(x, QArray):
            _check_separable(name, x, transposed, len(experts[0]))
        for expert, names in enumerate(experts):
            for part, own in enumerate(names):
                if own in tree:
                    raise ValueError(f"{own!r} is in the tree, and in the stack {name!r} too")
                cut = functools.partial(_piece, read, expert, transposed, part, len(names))
                result[own] = _matrix(x, cut, transposed) if isinstance(x, QArray) else cut(x)
    return result


def _check_separable(name: str, q: QArray, transposed: bool, parts: int) -> None:
    layout, outputs = layout_of(q), -1 if transposed else -2
    if leaves_of(q).table is not None:
        raise ValueError(f"compressed-tensors has no learned tables, and {name!r} is {q.format}")
    rows, extent = q.shape[outputs], q.block_shape[outputs]
    if (
        layout.packed_axis in (-3, outputs)
        or layout.order_axis is not None
        or q.block_shape[0] not in (1, q.shape[0])
        or (rows // parts % extent and extent < rows)
    ):
        raise ValueError(
            f"compressed-tensors holds each expert on its own, and the blocks {q.block_shape} of "
            f"{name!r} cannot be cut so; quantize it with Rule({name!r}, ..., axis={-3 - outputs})"
        )


def _matrix(q: QArray, cut: Callable[[Tensor], Tensor], transposed: bool) -> QArray:
    layout = layout_of(q)
    leaves = Leaves(**{name: cut(leaf) for name, leaf in leaves_of(q).present.items()})
    rows, columns = q.block_shape[:0:-1] if transposed else q.block_shape[1:]
    block = (min(rows, leaves.data.shape[0]), columns)
    packed_axis = layout.packed_axis and -1
    return from_leaves(dataclasses.replace(layout, block=block, packed_axis=packed_axis), leaves)


def _piece(
    read: Callable[[Tensor], np.ndarray],
    expert: int,
    transposed: bool,
    part: int,
    parts: int,
    leaf: Tensor,
) -> Tensor:
    """An axis of length 1 is one that the experts, or the gate and up matrices, share."""
    rows, columns = leaf.shape[:0:-1] if transposed else leaf.shape[1:]
    size = max(rows // parts, 1)
    start = part * size % rows

    def read_piece() -> np.ndarray:
        matrix = (leaf.open_slices() if leaf.open_slices else read(leaf))[expert % leaf.shape[0]]
        return np.array((matrix.T if transposed else matrix)[start : start + size], order="C")

    return Tensor((size, columns), leaf.dtype, read_piece)
