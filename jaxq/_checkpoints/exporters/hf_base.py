"""The Hugging Face model that an export is based on, and the folder that the export becomes.

The base gives the config and the tokenizer, and its model type says how experts are stored.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxq._checkpoints import hub
from jaxq._checkpoints.containers import safetensors_file
from jaxq._checkpoints.containers.safetensors_file import FILES_KEY, INDEX_SUFFIX
from jaxq._checkpoints.destination import FolderKind
from jaxq._checkpoints.exporters.exporter import FlatTree
from jaxq._checkpoints.limits import read_json
from jaxq._checkpoints.schemes.select import CONFIG_FILES, config_places
from jaxq._checkpoints.source import NoWeightsError
from jaxq._checkpoints.tensor import (
    Checkpoint,
    Output,
    Tensor,
    Tensors,
    abstract,
    deferred,
    read_all,
)
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray

_CONFIG_FILE, _WEIGHTS_FILE = "config.json", "model.safetensors"
_INDEX_FILE = f"model{INDEX_SUFFIX}"

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_COMPANION = re.compile(
    r"[^/]*\.(json|txt|model(\.v\d+)?|tiktoken|jinja|py|md|spm|vocab|codes|ya?ml)|licen[cs]e|notice"
    # The modules of sentence-transformers, with their weights, and further tokenizers.
    r"|(\d+_\w+|additional_chat_templates|\w*tokenizer\w*)/.+",
    re.IGNORECASE,
)

_EXPERT = re.compile(r"(?P<parent>(.*\.)?experts)\.\d+\.(?P<matrix>\w+)\.weight")
_STACK = re.compile(r"(?P<parent>(.*\.)?experts)\.(?P<kind>gate_up_proj|down_proj)")
_USUAL_MOE_TYPES = (
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe "
    "flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba llama4_text "
    "longcat_flash olmoe qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text solar_open"
)
# By model type, what transformers calls the gate, up and down matrices of a single expert.
_EXPERT_MATRICES = {
    **dict.fromkeys(_USUAL_MOE_TYPES.split(), ("gate_proj", "up_proj", "down_proj")),
    **dict.fromkeys(["lfm2_moe", "minimax", "minimax_m2", "mixtral", "phimoe"], ("w1", "w3", "w2")),
}
# Its stacks are [experts, in, out], and it loads compressed-tensors only with single experts.
_LLAMA4 = "llama4_text"


@dataclasses.dataclass(frozen=True)
class Base:
    """A model's folder.

    Attributes:
        config: Without any quantization settings.
        companions: The files to copy as they are, such as the tokenizer's.
        model: Its own weights, unread and unstacked, if it has any that jaxq opens.
    """

    name: str
    folder: pathlib.Path
    config: dict[str, Any]
    companions: tuple[pathlib.Path, ...]
    model: Checkpoint | None

    @property
    def files(self) -> tuple[pathlib.Path, ...]:
        return self.folder / _CONFIG_FILE, *self.companions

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
    folder = hub.model_files(name, lambda file: file == _CONFIG_FILE or _is_companion(file))
    if not (folder / _CONFIG_FILE).is_file():
        raise ValueError(
            f"compressed-tensors needs a Hugging Face model, and {name} has no {_CONFIG_FILE}; "
            "name the float model's folder as the base"
        )
    config = read_json(folder / _CONFIG_FILE)
    for level, key in config_places(config):
        del level[key]
    entries = [*folder.iterdir()]
    entries += [f for e in entries if _is_companion(f"{e.name}/file") for f in e.rglob("*")]
    companions = (
        f for f in entries if _is_companion(f.relative_to(folder).as_posix()) and f.is_file()
    )
    base = Base(given, folder, config, tuple(sorted(companions)), None)
    model = model and dataclasses.replace(model, tree=unstack(model.tree, base))
    return dataclasses.replace(base, model=model)


def _is_companion(name: str) -> bool:
    replaced = name in CONFIG_FILES or ("/" not in name and name.endswith(".index.json"))
    return bool(_COMPANION.fullmatch(name)) and not replaced and "/." not in f"/{name}"


def model_folder(
    base: Base, tensors: Tensors, settings: Mapping[str, Any], destination: pathlib.Path
) -> Output:
    """`settings` override those of the base's config."""
    files = {
        file.relative_to(base.folder).as_posix(): file.read_bytes() for file in base.companions
    }
    files[_CONFIG_FILE] = _as_json(base.config | dict(settings))
    # With no index, vLLM would load every safetensors file that is there.
    if {file.name for file in destination.glob("*.safetensors")} - {*_weight_files(destination)}:
        places = dict.fromkeys(tensors, _WEIGHTS_FILE)
        files[_INDEX_FILE] = _as_json({"metadata": {}, "weight_map": places})
    metadata = {"format": "pt"} | (base.model.metadata if base.model else {})
    metadata[FILES_KEY] = json.dumps({name: _digest(data) for name, data in files.items()})
    weights = safetensors_file.output(tensors, metadata)

    def write(folder: pathlib.Path) -> None:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        weights.write(folder / _WEIGHTS_FILE)

    return Output(weights.nbytes + sum(map(len, files.values())), write)


def _weight_files(folder: pathlib.Path) -> list[str]:
    """Those that an engine would load."""
    return [file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)]


def _own_files(folder: pathlib.Path) -> list[str]:
    """Those of an earlier export that are still as it wrote them."""
    try:
        digests = dict(json.loads(safetensors_file.metadata_of(folder / _WEIGHTS_FILE)[FILES_KEY]))
    except (KeyError, TypeError, ValueError):
        return []
    names = (name for name in digests if name in (_CONFIG_FILE, _INDEX_FILE) or _is_companion(name))
    present = (name for name in names if (folder / name).is_file())
    return [
        _WEIGHTS_FILE,
        *(n for n in present if _digest((folder / n).read_bytes()) == digests[n]),
    ]


FOLDER = FolderKind(_WEIGHTS_FILE, _weight_files, _own_files)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def is_expert_stack(name: str, x: Any) -> bool:
    return len(x.shape) == 3 and bool(re.search(r"experts\.|moe\.", name)) and "conv" not in name


def joins_experts(base: Base) -> bool:
    """Whether transformers joins the single experts of a checkpoint into stacks."""
    return any(kind in _EXPERT_MATRICES and kind != _LLAMA4 for kind in base.settings("model_type"))


def stack_of(name: str) -> str:
    """For a single expert's weight, the name of its stack. Any other name stays as it is."""
    if not (match := _EXPERT.fullmatch(name)):
        return name
    is_down = match["matrix"] in (down for _, _, down in _EXPERT_MATRICES.values())
    return f"{match['parent']}.{'down_proj' if is_down else 'gate_up_proj'}"


def unstack(tree: FlatTree, base: Base) -> FlatTree:
    """Splits the stacks that transformers loads as single experts. Nothing is read yet."""
    kinds, result = base.settings("model_type"), {}
    matrices = next((_EXPERT_MATRICES[kind] for kind in kinds if kind in _EXPERT_MATRICES), None)
    transposed = _LLAMA4 in kinds

    @functools.lru_cache(1)  # a stack's experts are read one after another
    def read_stack(name: str) -> Any:
        stack = read_all(tree[name])
        return jax.device_put(stack) if isinstance(stack, QArray) else stack

    for name, x in tree.items():
        if not (match := _STACK.fullmatch(name)) or matrices is None or len(x.shape) != 3:
            result[name] = x
            continue
        parts = matrices[2:] if match["kind"] == "down_proj" else matrices[:2]
        rows = x.shape[2 if transposed else 1] // len(parts)
        if isinstance(x, QArray):
            _check_separable(name, x, rows, transposed)
        read = functools.partial(read_stack, name)
        for expert, part in np.ndindex(x.shape[0], len(parts)):
            own = f"{match['parent']}.{expert}.{parts[part]}.weight"
            if own in tree:
                raise ValueError(f"{own!r} is in the tree, and in the stack {name!r} too")
            result[own] = _unread_expert(x, read, expert, part * rows, rows, transposed)
    return result


def _check_separable(name: str, q: QArray, rows: int, transposed: bool) -> None:
    outputs, inputs = (2, 1) if transposed else (1, 2)
    cuts_blocks = structure.alignment(q, 0) > 1 or rows % structure.alignment(q, outputs)
    if cuts_blocks or structure.packed_axis(q) not in (None, inputs):
        raise ValueError(
            f"compressed-tensors holds each expert on its own, and the blocks {q.block_shape} of "
            f"{name!r} cannot be cut so; quantize it with Rule({name!r}, ..., axis={inputs - 3})"
        )


def _unread_expert(
    stack: Any, read_stack: Callable[[], Any], expert: int, start: int, rows: int, transposed: bool
) -> Tensor | QArray:
    """`rows` outputs of one expert, as an [out, in] matrix."""
    if isinstance(stack, QArray):
        place = expert, start, rows, transposed
        like = _quantized_expert.eval_shape(abstract(stack), *place)
        return deferred(like, lambda: _quantized_expert(read_stack(), *place))

    def read() -> np.ndarray:
        matrix = stack.read_part(expert) if stack.read_part else read_stack()[expert]
        return np.array((matrix.T if transposed else matrix)[start : start + rows], order="C")

    return Tensor((rows, stack.shape[1 if transposed else 2]), stack.dtype, read)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _quantized_expert(stack: QArray, expert: int, start: int, rows: int, transposed: bool) -> Any:
    q = structure.slice_axis(stack, 0, expert, 1)
    q = structure.slice_axis(q.transpose(0, 2, 1) if transposed else q, 1, start, rows)
    return structure.reshape(q, q.shape[1:])
