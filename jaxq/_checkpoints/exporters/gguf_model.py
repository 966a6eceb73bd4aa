"""A model for llama.cpp: a tree's weights, with the metadata of a GGUF or Hugging Face base.

Each tensor gets the name, the layout and the block type that llama.cpp's converter would give it,
and is compared with the base's as it is written.
"""

import collections
import dataclasses
import math
import pathlib
import re
import typing
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.containers.gguf_file import Entry, Field
from jaxq._checkpoints.exporters import gguf_metadata
from jaxq._checkpoints.exporters.exporter import (
    BUFFERS,
    SOURCE_SCALES,
    Exporter,
    FlatTree,
    Options,
    check_names,
    check_related,
    correlation,
    dequantized,
    named_leaves,
    quoted,
    sampled_rows,
    split_writable,
)
from jaxq._checkpoints.hub import open_named
from jaxq._checkpoints.schemes import gguf_blocks
from jaxq._checkpoints.schemes.common import FLOATS
from jaxq._checkpoints.schemes.gguf_blocks import BLOCK, FORMAT_CHOICES
from jaxq._checkpoints.tensor import (
    DTYPES,
    TAGS,
    Checkpoint,
    Output,
    Tensor,
    abstract,
    deferred,
    in_memory,
    read_all,
)
from jaxq._decoder.forward import tensor_shapes
from jaxq._formats.format import Format, element_of
from jaxq._models.leaf_plan import LeafPlan
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray, is_qarray, leaves_of, with_leaves
from jaxq._trees.conventions import LeafKind
from jaxq._trees.paths import listed

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_ROTARY = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")
# The converter computes these from the config, so a Hugging Face model does not have them.
_COMPUTED = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
# llama.cpp rounds activations and caches in its own way.
_DROPPED = re.compile(f"{BUFFERS.pattern}|{SOURCE_SCALES.pattern}")
_TOWERS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_EXPERT = re.compile(r"layers\.(\d+)\.\w+\.experts\.(?:(\d+)\.)?(\w+)(?:\.weight)?$")
_EXPERT_PARTS = {
    **dict.fromkeys(["gate_proj", "w1"], ("gate",)),
    **dict.fromkeys(["down_proj", "w2"], ("down",)),
    **dict.fromkeys(["up_proj", "w3"], ("up",)),
    "gate_up_proj": ("gate", "up"),
}
_CONV1D = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
_VOCABULARY_PADDING = 128  # rows
# llama.cpp keeps these matrices in float32, as it does all vectors.
_KEPT_IN_FLOAT = re.compile(r"ffn_gate_inp|position_embd|token_types|_norm\.")
# These describe the base's file, not the model.
_STALE = re.compile(r"(split|quantize)\..*|general\.(alignment|quantized_by|uuid|url|repo_url)")
_FILE_TYPE, _VERSION = "general.file_type", "general.quantization_version"


@dataclasses.dataclass(frozen=True)
class _Architecture:
    """What llama.cpp's converter does to a Hugging Face model, besides renaming its tensors."""

    interleaves_rotary: bool = False
    transposes: bool = False
    shifts_norms: bool = False
    cuts_vocabulary: bool = False
    # Whether llama.cpp loads the model with an output head of its own, and without.
    may_have_head: bool = True
    may_lack_head: bool = True
    # Whether its layers apply NVFP4's tensor scales. Others, such as qwen2, load and ignore some.
    scales_tensors: bool = False


_ARCHITECTURES = {
    "gemma": _Architecture(shifts_norms=True, may_have_head=False),
    "gemma2": _Architecture(shifts_norms=True, may_have_head=False),
    "gemma3": _Architecture(shifts_norms=True, cuts_vocabulary=True),
    "gpt2": _Architecture(transposes=True),
    "llama": _Architecture(interleaves_rotary=True, scales_tensors=True),
    "qwen2": _Architecture(),
    "qwen2moe": _Architecture(may_lack_head=False),
    "qwen3": _Architecture(scales_tensors=True),
    "qwen3moe": _Architecture(),
}
_UNKNOWN = _Architecture(may_have_head=False, may_lack_head=False)


@dataclasses.dataclass(frozen=True)
class _Base:
    name: str
    fields: dict[str, Field]
    entries: dict[str, Entry]
    files: tuple[pathlib.Path, ...]

    def value(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    @property
    def family(self) -> str:
        return self.value("general.architecture")

    @property
    def architecture(self) -> _Architecture:
        return _ARCHITECTURES.get(self.family, _UNKNOWN)

    def rotary_order(self, name: str) -> np.ndarray | None:
        """For a query or key tensor, the rows that make each head's rotary pairs neighbours."""
        if not (match := _ROTARY.fullmatch(name)) or self.family not in _ARCHITECTURES:
            return None
        key, rows = f"{self.family}.attention.head_count", self.entries[name].shape[0]
        heads = (match[1] == "k" and self.value(f"{key}_kv")) or self.value(key)
        if type(heads) is not int or heads < 1 or rows % (2 * heads):
            raise ValueError(f"{self.name} has a {key} that does not fit the rows of {name!r}")
        return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


class _Source(typing.NamedTuple):
    """A tensor of the tree, and what is done to it on its way to a tensor of the GGUF.

    Attributes:
        expert: Its place in a stack of experts, if it is one of them.
        rows: Which of its rows are taken, in order, if not all as they are.
    """

    name: str
    transposed: bool = False
    shifted: bool = False
    expert: int | None = None
    rows: np.ndarray | None = None


def _open_base(name: str) -> _Base:
    """From a path or an hf:// name, whatever the types of its tensors."""
    try:
        opened = open_named(name, headers_only=True)
        files = opened.files
    except gguf_file.UnsupportedTypeError as error:
        files = (error.path,)
    if (path := next(filter(gguf_file.is_gguf, files), None)) is None:
        return _converted_base(name, opened)
    base = _Base(name, *gguf_file.read_model(path))
    if not isinstance(base.family, str) or not base.entries:
        raise ValueError(
            f"{name} cannot be a base, since it lacks general.architecture or tensors; name a "
            "whole model that llama.cpp runs"
        )
    return base


def _converted_base(name: str, model: Checkpoint) -> _Base:
    """A Hugging Face model as a GGUF in floats, unread."""
    fields, entries, files, config = gguf_metadata.describe(name, model.name)
    base, shapes = _Base(name, fields, entries, files), tensor_shapes(config, not config.is_tied)
    rename, unread = _renamer(base, len(config.layers)), in_memory(np.zeros(0, np.float32))
    # First with the shapes that the config calls for and no data, to check the weights against.
    for key, shape in shapes.items():
        is_transposed = base.architecture.transposes and key.endswith(_CONV1D)
        entries[rename(key) or key] = Entry("F32", shape[::-1] if is_transposed else shape, unread)
    tree = {key: leaf.value for key, leaf in named_leaves(model.tree).items()}
    tree = {k: dequantized(x, DTYPES["F32"]) if is_qarray(x) else x for k, x in tree.items()}
    try:
        places = _sources_of(tree, base, is_base=True)
    except ValueError as error:
        raise ValueError(f"the weights of {name} do not fit its config.json: {error}") from None
    filled = {key: _joined_entry(key, sources, tree, base) for key, sources in places.items()}
    return _Base(name, fields, entries | filled, (*files, *model.files))


def _is_own(path: pathlib.Path) -> bool:
    """jaxq's files start with this key, and those of llama.cpp's tools with the architecture."""
    with path.open("rb") as file:
        start = file.read(32 + len(_VERSION))
    return start.startswith(gguf_file.MAGIC) and start.endswith(_VERSION.encode())


def _output(tree: FlatTree, base: _Base, options: Options) -> Output:
    """Names, shapes and formats are checked now, and values as each tensor is written."""
    places = _sources_of(tree, base)
    entries = {name: x for name, x in base.entries.items() if _COMPUTED.fullmatch(name)}
    entries |= {name: _joined_entry(name, sources, tree, base) for name, sources in places.items()}
    widened = [
        f"{source.name!r} ({entries[name].kind})"
        for name, (source, *_) in places.items()
        if entries[name].kind.endswith("_0") and isinstance(q := tree[source.name], QArray)
        if leaves_of(q).zero_point is not None
    ]
    if widened:
        warnings.warn(
            f"zero points make wider codes of {listed(widened)}, since a float16 minimum cannot "
            "hold zero_point * scale exactly; for a smaller file, use a symmetric format, or "
            "give unsigned codes a float16 offset= in QArray.from_parts",
            stacklevel=3,
        )
    fields = _type_fields(entries)
    kept = (key for key in base.fields if key not in fields and not _STALE.fullmatch(key))
    fields |= {key: base.fields[key] for key in kept}
    return gguf_file.output(fields, entries)


def _sources_of(tree: FlatTree, base: _Base, is_base: bool = False) -> dict[str, list[_Source]]:
    """By GGUF name, in the tree's order. It raises unless names and shapes are the base's."""
    layers = {name.split(".")[1] for name in base.entries if name.startswith("blk.")}
    found, extra, rename = collections.defaultdict(list), [], _renamer(base, len(layers))
    is_multimodal = any("language_model." in name for name in tree)
    towers = {name for name in tree if is_multimodal and _TOWERS.match(name)}
    for name, x in tree.items():
        if name in base.entries or not (_DROPPED.search(name) or name in towers):
            places = _places(name, x.shape, base, rename)
            extra += [] if places else [name]
            for target, source in places.items():
                found[target].append(source)
    if extra and base.family not in _ARCHITECTURES:
        raise ValueError(
            f"{base.name} has no tensor {quoted(extra)}, and jaxq knows the Hugging Face names of "
            f"{', '.join(_ARCHITECTURES)}, but not of {base.family}; give the tree the base's names"
        )
    needed = (n for n in base.entries if not _COMPUTED.fullmatch(n) and not _DROPPED.search(n))
    missing = [name for name in needed if name not in found]
    if _HEAD in missing and base.architecture.may_lack_head and _is_tied(base):
        missing.remove(_HEAD)
    fix = "It needs the Hugging Face or GGUF names of the same model"
    check_names(extra, missing, base.name, fix)
    for target, sources in found.items():
        sources.sort(key=lambda source: source.expert or 0)
        _check_shapes(target, sources, tree, base)
    if _HEAD in found and _HEAD not in base.entries:
        head, embedding = found[_HEAD][0].name, found[_EMBEDDING][0].name
        if _are_equal(tree[head], tree[embedding]):
            del found[_HEAD]
        elif not base.architecture.may_have_head:
            raise ValueError(
                f"llama.cpp ties the head of {base.family} to its embedding, and {head!r} differs "
                f"from {embedding!r}; leave the head out"
            )
    if towers and not is_base:
        warnings.warn(
            "a GGUF holds only the language model, and llama.cpp takes the rest from an mmproj "
            f"file; leaving out {quoted(sorted(towers))}",
            stacklevel=2,
        )
    return dict(found)


def published_sources(name: str, shapes: dict[str, Shape]) -> dict[str, _Source]:
    """What each tensor of the GGUF `name` was made from, given the published names and shapes."""
    like = {key: jax.ShapeDtypeStruct(shape, np.float32) for key, shape in shapes.items()}
    return {target: source for target, (source,) in _sources_of(like, _open_base(name)).items()}


def as_published(sources: dict[str, _Source], tensors: FlatTree) -> FlatTree:
    """Undoes the converter, on arrays."""
    result = {}
    for target, source in sources.items():
        x = tensors[target].T if source.transposed else tensors[target]
        if source.rows is not None and _ROTARY.fullmatch(target):
            half = source.rows[1]
            x = x.reshape(-1, half, 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        elif source.rows is not None:
            raise ValueError(
                f"the GGUF lacks the last rows of {source.name!r}, so it cannot be run"
            )
        result[source.name] = x - 1 if source.shifted else x
    return result


def _shape_of(target: str, base: _Base) -> Shape:
    """A head that the base ties is shaped like its embedding."""
    return base.entries[target if target in base.entries else _EMBEDDING].shape


def _renamer(base: _Base, layers: int) -> Callable[[str], str | None]:
    if base.family not in _ARCHITECTURES:
        return lambda name: None
    gguf = gguf_file.package()
    (family,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == base.family)
    names = gguf.get_tensor_name_map(family, layers)

    def rename(name: str) -> str | None:
        name = name.replace("language_model.", "")
        if name == "lm_head.weight":  # the map lacks it where the head is always tied
            return _HEAD
        spellings = (names.get_name(each, (".weight", ".bias")) for each in (name, f"model.{name}"))
        return next(filter(None, spellings), None)

    return rename


def _places(
    name: str, shape: Shape, base: _Base, rename: Callable[[str], str | None]
) -> dict[str, _Source]:
    """The GGUF tensors that a tensor goes into: two for fused experts, and none if unknown."""
    if name in base.entries:
        return {name: _Source(name)}
    if base.family in _ARCHITECTURES and (match := _EXPERT.search(name)):
        parts, expert = _EXPERT_PARTS.get(match[3], ()), int(match[2]) if match[2] else None
        targets = [f"blk.{match[1]}.ffn_{part}_exps.weight" for part in parts]
        if not base.entries.keys() >= {*targets}:
            return {}
        is_fused = len(parts) == 2 and len(shape) > 1
        halves = np.array_split(np.arange(shape[-2]), 2) if is_fused else [None, None]
        return {t: _Source(name, expert=expert, rows=halves[i]) for i, t in enumerate(targets)}
    target, architecture, rows = rename(name) or "", base.architecture, None
    if (_EMBEDDING if target == _HEAD else target) not in base.entries:
        return {}
    wanted = _shape_of(target, base)
    if architecture.interleaves_rotary and "_proj." in name and shape == wanted:
        rows = base.rotary_order(target)
    is_cut = architecture.cuts_vocabulary and target in (_EMBEDDING, _HEAD) and len(shape) == 2
    if is_cut and 0 < shape[0] - wanted[0] < _VOCABULARY_PADDING:
        rows = np.arange(wanted[0])
    transposed = architecture.transposes and name.endswith(_CONV1D) and len(shape) == 2
    shifted = architecture.shifts_norms and name.endswith("norm.weight")
    return {target: _Source(name, transposed, shifted, rows=rows)}


def _check_shapes(target: str, sources: list[_Source], tree: FlatTree, base: _Base) -> None:
    wanted, experts = _shape_of(target, base), [source.expert for source in sources]
    names = quoted([source.name for source in sources])
    if None in experts and len(experts) > 1:
        raise ValueError(f"the tensors {names} are all {target!r}; keep one")
    if experts != [None]:
        if experts != list(range(wanted[0])):
            raise ValueError(
                f"{target!r} in {base.name} has {wanted[0]} experts, and the tree has {names}"
            )
        wanted = wanted[1:]
    for source in sources:
        given = tree[source.name].shape
        shape = list(given[::-1] if source.transposed else given)
        if source.rows is not None:
            shape[_row_axis(given)] = len(source.rows)
        # ggml does not tell leading axes of length 1 from absent ones.
        if not shape or [1] * len(wanted) + shape != [1] * len(shape) + list(wanted):
            needed = wanted[::-1] if source.transposed else wanted
            raise ValueError(
                f"{source.name!r} has shape {list(given)}, and {target!r} in {base.name} calls for "
                f"{list(needed)}; check that the base is the same model, and that the tensor is "
                "not transposed"
            )


def _row_axis(shape: Shape) -> int:
    return max(len(shape) - 2, 0)


def _are_equal(a: Tensor | QArray, b: Tensor | QArray) -> bool:
    if jax.tree.flatten(abstract(a)) != jax.tree.flatten(abstract(b)):
        return False
    return _have_equal_leaves(read_all(a), read_all(b))


def _have_equal_leaves(a: object, b: object) -> bool:
    pairs = jax.tree.leaves(a), jax.tree.leaves(b)
    return len(pairs[0]) == len(pairs[1]) and all(map(np.array_equal, *pairs))


def _type_fields(entries: dict[str, Entry]) -> dict[str, Field]:
    """The file's type is that of most weights in its layers."""
    gguf, weights = gguf_file.package(), collections.Counter[str]()
    for name, entry in entries.items():
        weights[entry.kind] += 0 if name in (_EMBEDDING, _HEAD) else math.prod(entry.shape)
    kind = max(weights, key=weights.__getitem__)
    name = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
    fields = {_VERSION: gguf_file.uint32(gguf.GGML_QUANT_VERSION)}
    if name in gguf.LlamaFileType.__members__:  # K-quants keep the base's file type
        fields[_FILE_TYPE] = gguf_file.uint32(gguf.LlamaFileType[name])
    return fields


def _needs_float32(name: str, base: _Base) -> bool:
    if len(_shape_of(name, base)) < 2 or _KEPT_IN_FLOAT.search(name):
        return True
    if base.family in _ARCHITECTURES or name in (_EMBEDDING, _HEAD):
        return False
    # In an unknown architecture, follow the base: what it left in float32 may need to be.
    return base.entries[name].kind == "F32" and any(x.kind != "F32" for x in base.entries.values())


def _joined_entry(name: str, sources: list[_Source], tree: FlatTree, base: _Base) -> Entry:
    """One tensor of the GGUF, from one tensor of the tree or from a layer's experts."""
    pieces = [_stored_entry(name, source, tree[source.name], base) for source in sources]
    kind, shape = pieces[0].kind, _shape_of(name, base)
    for source, other in zip(sources, pieces, strict=True):
        if other.kind != kind or bool(other.scale) != bool(pieces[0].scale):
            raise ValueError(
                f"GGUF stacks a layer's experts in one type, but {sources[0].name!r} is {kind} and "
                f"{source.name!r} is {other.kind}; give them one format"
            )
    stored, dtype = gguf_file.stored_as(kind, shape)
    like = [jax.ShapeDtypeStruct(stored, dtype)]
    if pieces[0].scale:
        like.append(jax.ShapeDtypeStruct((math.prod(shape[:-2]),), np.float32))

    def read() -> list[np.ndarray]:
        parts, scales = [], []
        for source, piece in zip(sources, pieces, strict=True):
            part = piece.data.read()
            if source.rows is not None:  # blocks lie within rows, so they move whole
                part = part.take(source.rows, _row_axis(part.shape))
            parts.append(part)
            scales += [piece.scale.read().ravel()] if piece.scale else []
        arrays = [(np.stack(parts) if len(parts) > 1 else parts[0]).reshape(stored)]
        arrays += [np.resize(np.concatenate(scales), like[1].shape)] if scales else []
        _compare(name, sources[0].name, Entry(kind, shape, *map(in_memory, arrays)), base)
        return arrays

    return Entry(kind, shape, *deferred(like, read))


def _stored_entry(name: str, source: _Source, x: Tensor | QArray, base: _Base) -> Entry:
    """A tensor of the tree, in the type that it is stored in."""
    x, in_float32 = x.transpose((1, 0)) if source.transposed else x, _needs_float32(name, base)
    if isinstance(x, QArray):
        if not in_float32:
            _check_tensor_scale(name, source.name, x.format, base)
            return _packed_entry(source.name, x, base.entries.get(source.name))
        x = dequantized(x, DTYPES["F32"])
    if name in base.entries and x.dtype.kind == "i" and x.dtype == base.entries[name].data.dtype:
        return Entry(TAGS[x.dtype], x.shape, x)
    if x.dtype.name not in FLOATS:
        raise ValueError(
            f"GGUF has no type for {source.name!r}, which is {x.dtype}; use {', '.join(FLOATS)} "
            "or a QArray"
        )
    dtype = DTYPES["F32"] if in_float32 else x.dtype

    def floats(values: np.ndarray) -> np.ndarray:
        values = values.astype(dtype, copy=False)
        return values + 1 if source.shifted else values

    return Entry(TAGS[dtype], x.shape, x.map(floats, x.shape, dtype))


def _takes_tensor_scale(name: str, base: _Base) -> bool:
    has_one = name in base.entries and base.entries[name].scale is not None
    return has_one or (base.architecture.scales_tensors and name not in (_EMBEDDING, _HEAD))


def _check_tensor_scale(name: str, source: str, format: Format, base: _Base) -> None:
    is_nvfp4 = gguf_blocks.block_length(format) > BLOCK and format.two_level
    if is_nvfp4 and not _takes_tensor_scale(name, base):
        raise ValueError(
            f"llama.cpp is not known to apply a tensor scale to {name!r} in {base.family}, and "
            f"{source!r} is {format}; give it mxfp4, int4-g32-f16 or int8-g32-f16"
        )


def _packed_entry(name: str, q: QArray, in_base: Entry | None) -> Entry:
    def refusal(why: object) -> ValueError:
        return ValueError(
            f"GGUF cannot hold {name!r} in {q.format} exactly: {why}; quantize the floats to "
            f"{FORMAT_CHOICES}"
        )

    q, _ = split_writable(name, q, "GGUF", ())
    if q.shape[-1] % (length := gguf_blocks.block_length(q.format)):
        raise ValueError(
            f"GGUF needs whole blocks of {length}, and {name!r} has {q.shape[-1]} inputs; leave it "
            f"in floats, with --rule '{name}=none' or Rule({name!r}, None)"
        )
    if in_base and gguf_blocks.is_k_quant(in_base.kind, q.format):

        def copy() -> np.ndarray:
            if not _have_equal_leaves(*read_all([q, gguf_file.decoded(in_base)])):
                raise refusal(f"jaxq writes {in_base.kind} only as the base has it")
            return in_base.data.read()

        return in_base._replace(data=deferred(in_base.data, copy))
    if why := gguf_blocks.why_unpackable(q):
        raise refusal(why)
    kind = gguf_blocks.type_for(q) or ""

    like = [jax.ShapeDtypeStruct(*gguf_file.stored_as(kind, q.shape))]
    like += [leaves_of(q).tensor_scale] if kind == "NVFP4" and q.format.two_level else []

    def pack() -> list[np.ndarray]:
        weight = read_all(q)
        try:
            return [gguf_blocks.pack(weight, kind), leaves_of(weight).tensor_scale][: len(like)]
        except ValueError as error:
            raise refusal(error) from None

    return Entry(kind, q.shape, *deferred(like, pack))


def _is_tied(base: _Base) -> bool:
    """Whether its head is its embedding. Some files hold a copy, in another type."""
    head, embedding = base.entries.get(_HEAD), base.entries.get(_EMBEDDING)
    if head is None or embedding is None or head.shape != embedding.shape:
        return head is None
    if not all(x.data.size and gguf_file.can_decode(x.kind) for x in (head, embedding)):
        return False
    rows = sampled_rows(head.shape)
    return correlation(_rows(head, rows), _rows(embedding, rows)) > 0.8


def _compare(name: str, source: str, ours: Entry, base: _Base) -> None:
    """Refuses a tensor whose values show that it was shifted, permuted, transposed or misnamed."""
    entry = base.entries.get(name)
    if entry is None or not entry.data.size or not gguf_file.can_decode(entry.kind):
        return
    rows, is_vector = sampled_rows(entry.shape), math.prod(entry.shape[:-1]) == 1
    mine, theirs = _rows(ours, rows), _rows(entry, rows)
    if base.architecture.shifts_norms and name.endswith("norm.weight"):
        for shift in (-1, 1):
            if np.linalg.norm(mine - theirs - shift) < np.linalg.norm(mine - theirs) / 4:
                raise ValueError(
                    f"{source!r} is off by {shift:+} from the base; Gemma's norm weights hold w "
                    "under Hugging Face names, and 1 + w under GGUF names"
                )
    if is_vector:
        mine, theirs = mine.T, theirs.T
    if (order := base.rotary_order(name)) is not None:
        for other in (order, np.argsort(order)):
            moved = mine[other] if is_vector else _rows(ours, other[rows])
            if correlation(moved, theirs) > max(correlation(mine, theirs), 0.4) + 0.1:
                raise ValueError(
                    f"{source!r} has the rows of each head in the wrong rotary order for "
                    f"{base.name}; Hugging Face names go with Hugging Face's order, and GGUF "
                    "names with llama.cpp's"
                )
    if not is_vector:  # a nearly constant vector may lose all correlation in training
        other_base = "give your own float model as the base"
        check_related(source, mine, theirs, f"{name!r} in {base.name}", other_base)


def _rows(entry: Entry, rows: np.ndarray) -> np.ndarray:
    leading = entry.shape[:-1]
    stored = entry.data.part(np.unravel_index(rows, leading) if leading else np.newaxis)
    sample = gguf_file.floats(entry.kind, stored).astype(np.float64)
    if entry.scale is None:
        return sample
    scales = entry.scale.read().ravel()
    return sample * scales[rows * len(scales) // math.prod(leading), None]


def _adapt_plans(plans: list[LeafPlan], base: _Base) -> list[LeafPlan]:
    """Drops the tensors that are not written, and quantizes only what llama.cpp loads so."""
    places = _sources_of({plan.leaf.path: plan.leaf.value for plan in plans}, base)
    uses = {source.name: (name, source) for name, sources in places.items() for source in sources}
    kept = [_adapt_plan(p, *uses[p.leaf.path], base) for p in plans if p.leaf.path in uses]
    formats = {uses[plan.leaf.path][0]: plan.format for plan in kept}
    for plan in plans:
        is_tied = plan.leaf.path.endswith("lm_head.weight") and plan.leaf.path not in uses
        is_named = plan.rule is not None and plan.rule.pattern != "*"
        if is_tied and is_named and plan.format not in (None, formats[_EMBEDDING]):
            raise ValueError(
                f"{plan.leaf.path!r} is tied, and GGUF stores only the embedding; give "
                f"{places[_EMBEDDING][0].name!r} that rule too"
            )
    if any(plan.quantizes for plan in plans) and not any(plan.format for plan in kept):
        raise ValueError(
            f"GGUF quantizes only matrices whose inputs are a multiple of {BLOCK}, and these rules "
            "take none"
        )
    return kept


def _adapt_plan(plan: LeafPlan, name: str, source: _Source, base: _Base) -> LeafPlan:
    rule, format, shape = plan.rule, plan.format, plan.leaf.value.shape
    if rule is None or format is None or not plan.quantizes:
        return plan
    axis, in_float32 = 0 if source.transposed else len(shape) - 1, _needs_float32(name, base)
    is_head = format.two_level and name == _HEAD and not _takes_tensor_scale(name, base)
    is_ragged = shape[axis] % gguf_blocks.block_length(format)
    if rule.pattern == "*" and (in_float32 or is_head or is_ragged):
        return dataclasses.replace(plan, rule=None)
    if in_float32:
        raise ValueError(
            f"llama.cpp needs {source.name!r} in floats; put --rule '{source.name}=none' first"
        )
    has_wide_scales = format.scale_dtype in ("float32", "bfloat16")
    if has_wide_scales or (format.two_level and str(format) != "nvfp4"):
        raise ValueError(
            f"GGUF cannot hold the scales of {format} exactly; use {FORMAT_CHOICES}, or "
            "uint4-g32-asym-f16 (Q4_1) or uint5-g32-asym-f16 (Q5_1)"
        )
    if _has_minimum(format):
        unsigned = dataclasses.replace(format, element=f"uint{element_of(format).bits}")
        rule = dataclasses.replace(rule, format=unsigned)
    return dataclasses.replace(plan, kind=LeafKind(plan.kind.role, (axis,)), rule=rule)


def _has_minimum(format: Format) -> bool:
    """Whether it becomes Q4_1 or Q5_1, whose blocks have a float16 minimum and no zero point."""
    return format.asymmetric and element_of(format).bits <= 5


def _with_minimum(name: str, q: QArray) -> QArray:
    if not _has_minimum(q.format):
        return q
    minimum = -q.scale.astype(jnp.float32) * leaves_of(q).zero_point
    if not isinstance(minimum, jax.core.Tracer) and (least := minimum.min(initial=0)) <= -65520:
        raise ValueError(
            f"{name!r} reaches {least:g}, past the float16 minimum of Q4_1 and Q5_1; give it "
            "int8-g32-f16 or mxfp4, or leave it in floats"
        )
    return with_leaves(q, zero_point=None, offset=minimum.astype(jnp.float16))


EXPORTER = Exporter(
    _open_base,
    _output,
    _adapt_plans,
    budget_formats=("int4-g32-f16", "int5-g32-f16", "int8-g32-f16"),
    embedding_format="int8-g32-f16",
    adapt_weight=_with_minimum,
    is_own=_is_own,
)
