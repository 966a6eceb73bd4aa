"""Writing a model for llama.cpp: a tree's weights, with the metadata of a base GGUF."""

import collections
import dataclasses
import functools
import math
import pathlib
import re
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.containers.gguf_file import Entry, Field
from jaxq._checkpoints.conversion import Conversion
from jaxq._checkpoints.exporters.checks import BUFFERS, check_names
from jaxq._checkpoints.exporters.exporter import SOURCE_SCALES, Export, Options
from jaxq._checkpoints.exporters.gguf_base import ARCHITECTURES, EMBEDDING, HEAD, Base, open_base
from jaxq._checkpoints.schemes import gguf_blocks
from jaxq._checkpoints.schemes.common import FLOATS
from jaxq._checkpoints.schemes.gguf_blocks import BLOCK, FORMAT_CHOICES
from jaxq._checkpoints.tensor import DTYPES, TAGS, Tensor, abstract, deferred, in_memory, read_all
from jaxq._formats.format import Format, element_of
from jaxq._models.leaf_plan import LeafPlan
from jaxq._numerics.blocks import Shape
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import QArray, leaves_of, with_leaves
from jaxq._trees.conventions import LeafKind
from jaxq._trees.paths import flatten, listed
from jaxq._trees.rules import Rule

Tree = Mapping[str, Tensor | QArray]

# The converter computes these from the config, so a Hugging Face model does not have them.
COMPUTED = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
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


class Source(typing.NamedTuple):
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


def sources_of(tree: Tree, base: Base) -> dict[str, list[Source]]:
    """By GGUF name, in the tree's order. It raises unless names and shapes are the base's."""
    found, extra, rename = collections.defaultdict(list), [], _renamer(base)
    towers = towers_of(tree)
    for name, x in tree.items():
        if name in base.entries or not (_DROPPED.search(name) or name in towers):
            places = _places(name, x.shape, base, rename)
            extra += [] if places else [name]
            for target, source in places.items():
                found[target].append(source)
    if extra and base.family not in ARCHITECTURES:
        raise ValueError(
            f"{base.name} has no tensor {listed(list(map(repr, extra)))}, and jaxq knows the "
            f"Hugging Face names of {', '.join(ARCHITECTURES)}, but not of {base.family}; give the "
            "tree the base's names"
        )
    needed = (n for n in base.entries if not COMPUTED.fullmatch(n) and not _DROPPED.search(n))
    missing = [name for name in needed if name not in found]
    if HEAD in missing and base.architecture.may_lack_head and base.is_tied():
        missing.remove(HEAD)
    fix = "It needs the Hugging Face or GGUF names of the same model"
    check_names(extra, missing, base.name, fix)
    for target, sources in found.items():
        sources.sort(key=lambda source: source.expert or 0)
        _check_shapes(target, sources, tree, base)
    if HEAD in found and HEAD not in base.entries:
        head, embedding = found[HEAD][0].name, found[EMBEDDING][0].name
        if _are_equal(tree[head], tree[embedding]):
            del found[HEAD]
        elif not base.architecture.may_have_head:
            raise ValueError(
                f"llama.cpp ties the head of {base.family} to its embedding, and {head!r} differs "
                f"from {embedding!r}; leave the head out"
            )
    return dict(found)


def towers_of(tree: Tree) -> set[str]:
    """What a multimodal model has beside its language model, which is all that a GGUF holds."""
    is_multimodal = any("language_model." in name for name in tree)
    return {name for name in tree if is_multimodal and _TOWERS.match(name)}


def shape_of(target: str, base: Base) -> Shape:
    """A head that the base ties is shaped like its embedding."""
    return base.entries[target if target in base.entries else EMBEDDING].shape


def _renamer(base: Base) -> Callable[[str], str | None]:
    if base.family not in ARCHITECTURES:
        return lambda name: None
    gguf = gguf_file.package()
    (family,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == base.family)
    layers = {name.split(".")[1] for name in base.entries if name.startswith("blk.")}
    names = gguf.get_tensor_name_map(family, len(layers))

    def rename(name: str) -> str | None:
        name = name.replace("language_model.", "")
        if name == "lm_head.weight":  # the map lacks it where the head is always tied
            return HEAD
        spellings = (names.get_name(each, (".weight", ".bias")) for each in (name, f"model.{name}"))
        return next(filter(None, spellings), None)

    return rename


def _places(
    name: str, shape: Shape, base: Base, rename: Callable[[str], str | None]
) -> dict[str, Source]:
    if name in base.entries:
        return {name: Source(name)}
    if base.family in ARCHITECTURES and (match := _EXPERT.search(name)):
        parts, expert = _EXPERT_PARTS.get(match[3], ()), int(match[2]) if match[2] else None
        targets = [f"blk.{match[1]}.ffn_{part}_exps.weight" for part in parts]
        if not base.entries.keys() >= {*targets}:
            return {}
        is_fused = len(parts) == 2 and len(shape) > 1
        halves = np.array_split(np.arange(shape[-2]), 2) if is_fused else [None, None]
        return {t: Source(name, expert=expert, rows=halves[i]) for i, t in enumerate(targets)}
    target, architecture, rows = rename(name) or "", base.architecture, None
    if (EMBEDDING if target == HEAD else target) not in base.entries:
        return {}
    wanted = shape_of(target, base)
    if architecture.interleaves_rotary and "_proj." in name and shape == wanted:
        rows = base.rotary_order(target)
    is_cut = architecture.cuts_vocabulary and target in (EMBEDDING, HEAD) and len(shape) == 2
    if is_cut and 0 < shape[0] - wanted[0] < _VOCABULARY_PADDING:
        rows = np.arange(wanted[0])
    transposed = architecture.transposes and name.endswith(_CONV1D) and len(shape) == 2
    shifted = architecture.shifts_norms and name.endswith("norm.weight")
    return {target: Source(name, transposed, shifted, rows=rows)}


def _check_shapes(target: str, sources: list[Source], tree: Tree, base: Base) -> None:
    wanted, experts = shape_of(target, base), [source.expert for source in sources]
    names = listed([repr(source.name) for source in sources])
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
            shape[row_axis(given)] = len(source.rows)
        # ggml does not tell leading axes of length 1 from absent ones.
        if not shape or [1] * len(wanted) + shape != [1] * len(shape) + list(wanted):
            needed = wanted[::-1] if source.transposed else wanted
            raise ValueError(
                f"{source.name!r} has shape {list(given)}, and {target!r} in {base.name} calls for "
                f"{list(needed)}; check that the base is the same model, and that the tensor is "
                "not transposed"
            )


def row_axis(shape: Shape) -> int:
    return max(len(shape) - 2, 0)


def _are_equal(a: Tensor | QArray, b: Tensor | QArray) -> bool:
    if jax.tree.flatten(abstract(a)) != jax.tree.flatten(abstract(b)):
        return False
    return have_equal_leaves(read_all(a), read_all(b))


def have_equal_leaves(a: object, b: object) -> bool:
    pairs = jax.tree.leaves(a), jax.tree.leaves(b)
    return len(pairs[0]) == len(pairs[1]) and all(map(np.array_equal, *pairs))


__all__ = ["Base", "adapted", "exported", "is_own", "open_base"]

# llama.cpp keeps these matrices in float32, as it does all vectors.
_KEPT_IN_FLOAT = re.compile(r"ffn_gate_inp|position_embd|token_types|_norm\.")
# These describe the base's file, not the model.
_STALE = re.compile(r"(split|quantize)\..*|general\.(alignment|quantized_by|uuid|url|repo_url)")
_FILE_TYPE, _VERSION = "general.file_type", "general.quantization_version"


def is_own(path: pathlib.Path) -> bool:
    """jaxq's files start with this key, and those of llama.cpp's tools with the architecture."""
    with path.open("rb") as file:
        start = file.read(32 + len(_VERSION))
    return start.startswith(gguf_file.MAGIC) and start.endswith(_VERSION.encode())


def exported(tree: dict[str, Tensor | QArray], base: Base, options: Options) -> Export:
    """Names, shapes and formats are checked now, and values as each tensor is written."""
    places = sources_of(tree, base)
    _warn_of_towers(tree)
    entries = {name: x for name, x in base.entries.items() if COMPUTED.fullmatch(name)}
    entries |= {name: _entry(name, sources, tree, base) for name, sources in places.items()}
    widened = [
        f"{source.name!r} ({entries[name].kind})"
        for name, (source, *_) in places.items()
        if entries[name].kind.endswith("_0") and _has_zero_points(tree[source.name])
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
    return Export(
        functools.partial(gguf_file.file_size, fields, entries),
        functools.partial(gguf_file.write, fields=fields, entries=entries),
    )


def _warn_of_towers(tree: Tree) -> None:
    if towers := towers_of(tree):
        warnings.warn(
            "a GGUF holds only the language model, and llama.cpp takes the rest from an mmproj "
            f"file; leaving out {listed(list(map(repr, sorted(towers))))}",
            stacklevel=3,
        )


def _has_zero_points(x: Tensor | QArray) -> bool:
    return isinstance(x, QArray) and leaves_of(x).zero_point is not None


def _type_fields(entries: dict[str, Entry]) -> dict[str, Field]:
    """The file's type is that of most weights in its layers."""
    gguf, weights = gguf_file.package(), collections.Counter[str]()
    for name, entry in entries.items():
        weights[entry.kind] += 0 if name in (EMBEDDING, HEAD) else int(np.prod(entry.shape))
    kind = max(weights, key=weights.__getitem__)
    name = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
    fields = {_VERSION: gguf_file.uint32(gguf.GGML_QUANT_VERSION)}
    if name in gguf.LlamaFileType.__members__:  # else they are the base's own K-quants
        fields[_FILE_TYPE] = gguf_file.uint32(gguf.LlamaFileType[name])
    return fields


def _needs_float32(name: str, base: Base) -> bool:
    if len(shape_of(name, base)) < 2 or _KEPT_IN_FLOAT.search(name):
        return True
    if base.family in ARCHITECTURES or name in (EMBEDDING, HEAD):
        return False
    # Of another architecture, all that is known is what the base did not narrow.
    return base.entries[name].kind == "F32" and any(x.kind != "F32" for x in base.entries.values())


def _entry(name: str, sources: list[Source], tree: Tree, base: Base) -> Entry:
    pieces = [_piece(name, source, tree[source.name], base) for source in sources]
    kind, shape = pieces[0].kind, shape_of(name, base)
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
                part = part.take(source.rows, row_axis(part.shape))
            parts.append(part)
            scales += [piece.scale.read().ravel()] if piece.scale else []
        arrays = [(np.stack(parts) if len(parts) > 1 else parts[0]).reshape(stored)]
        arrays += [np.resize(np.concatenate(scales), like[1].shape)] if scales else []
        base.compare(name, sources[0].name, Entry(kind, shape, *map(in_memory, arrays)))
        return arrays

    return Entry(kind, shape, *deferred(like, read))


def _piece(name: str, source: Source, x: Tensor | QArray, base: Base) -> Entry:
    """A tensor of the tree, in the type that it is stored in."""
    x, in_float32 = x.transpose((1, 0)) if source.transposed else x, _needs_float32(name, base)
    if isinstance(x, QArray):
        if not in_float32:
            _check_tensor_scale(name, source.name, x.format, base)
            return _blocks(source.name, x, base.entries.get(source.name))
        q = x
        x = Tensor(q.shape, DTYPES["F32"], lambda: np.asarray(dequantize(read_all(q), dtype="f4")))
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


def _takes_tensor_scale(name: str, base: Base) -> bool:
    has_one = name in base.entries and base.entries[name].scale is not None
    return has_one or (base.architecture.scales_tensors and name not in (EMBEDDING, HEAD))


def _check_tensor_scale(name: str, source: str, format: Format, base: Base) -> None:
    if (
        gguf_blocks.block_length(format) > BLOCK
        and format.two_level
        and not _takes_tensor_scale(name, base)
    ):
        raise ValueError(
            f"llama.cpp is not known to apply a tensor scale to {name!r} in {base.family}, and "
            f"{source!r} is {format}; give it mxfp4, int4-g32-f16 or int8-g32-f16"
        )


def _blocks(name: str, q: QArray, namesake: Entry | None) -> Entry:
    def refusal(why: object) -> ValueError:
        return ValueError(
            f"GGUF cannot hold {name!r} in {q.format} exactly: {why}; quantize the floats to "
            f"{FORMAT_CHOICES}"
        )

    if q.shape[-1] % (length := gguf_blocks.block_length(q.format)):
        raise ValueError(
            f"GGUF needs whole blocks of {length}, and {name!r} has {q.shape[-1]} inputs; leave it "
            f"in floats, with --rule '{name}=none' or Rule({name!r}, None)"
        )
    if namesake and gguf_blocks.is_k_quant(namesake.kind, q.format):

        def copy() -> np.ndarray:
            if not have_equal_leaves(*read_all([q, gguf_file.decoded(namesake)])):
                raise refusal(f"jaxq writes {namesake.kind} only as the base has it")
            return namesake.data.read()

        return namesake._replace(
            data=dataclasses.replace(namesake.data, read=copy, open_slices=None)
        )
    if why := gguf_blocks.why_unpackable(q):
        raise refusal(why)
    kind = gguf_blocks.type_for(q) or ""

    like = [jax.ShapeDtypeStruct(*gguf_file.stored_as(kind, q.shape))]
    like += [abstract(leaves_of(q).tensor_scale)] if kind == "NVFP4" and q.format.two_level else []

    def pack() -> list[np.ndarray]:
        weight = read_all(q)
        try:
            return [gguf_blocks.pack(weight, kind), leaves_of(weight).tensor_scale][: len(like)]
        except ValueError as error:
            raise refusal(error) from None

    return Entry(kind, q.shape, *deferred(like, pack))


def adapted(plan: Conversion, base: Base) -> Conversion:
    """Only what is written, with blocks along the inputs of what llama.cpp loads quantized."""
    tree = {step.leaf.path: step.leaf.value for step in plan.steps}
    places = sources_of(tree, base)
    _warn_of_towers(tree)
    uses = {source.name: (name, source) for name, sources in places.items() for source in sources}
    steps = [
        _adapted(step, *uses[step.leaf.path], base) for step in plan.steps if step.leaf.path in uses
    ]
    formats = {uses[step.leaf.path][0]: step.format for step in steps}
    for step in plan.steps:
        is_tied = step.leaf.path.endswith("lm_head.weight") and step.leaf.path not in uses
        is_named = step.rule is not None and step.rule.pattern != "*"
        if is_tied and is_named and step.format not in (None, formats[EMBEDDING]):
            raise ValueError(
                f"{step.leaf.path!r} is tied, and GGUF stores only the embedding; give "
                f"{places[EMBEDDING][0].name!r} that rule too"
            )
    if any(step.quantizes for step in plan.steps) and not any(step.format for step in steps):
        raise ValueError(
            f"GGUF quantizes only matrices whose inputs are a multiple of {BLOCK}, and these rules "
            "take none"
        )
    tree = {step.leaf.path: step.leaf.value for step in steps}
    source = dataclasses.replace(plan.source, tree=tree)
    return dataclasses.replace(plan, source=source, structure=flatten(tree)[1], steps=steps)


def _adapted(step: LeafPlan, name: str, source: Source, base: Base) -> LeafPlan:
    rule, format, shape = step.rule, step.format, step.leaf.value.shape
    if rule is None or format is None or not step.quantizes:
        return step
    axis, in_float32 = 0 if source.transposed else len(shape) - 1, _needs_float32(name, base)
    is_head = format.two_level and name == HEAD and not _takes_tensor_scale(name, base)
    if rule.pattern == "*" and (
        in_float32 or is_head or shape[axis] % gguf_blocks.block_length(format)
    ):
        return dataclasses.replace(step, rule=None)
    if in_float32:
        raise ValueError(
            f"llama.cpp needs {source.name!r} in floats; put --rule '{source.name}=none' first"
        )
    if format.scale_dtype in ("float32", "bfloat16") or (
        format.two_level and str(format) != "nvfp4"
    ):
        raise ValueError(
            f"GGUF cannot hold the scales of {format} exactly; use {FORMAT_CHOICES}, or "
            "uint4-g32-asym-f16 (Q4_1) or uint5-g32-asym-f16 (Q5_1)"
        )
    kind = LeafKind(step.kind.role, (axis,))
    if format.asymmetric and element_of(format).bits <= 5:
        return _MinimumPlan(step.leaf, kind, _unsigned(rule))
    return dataclasses.replace(step, kind=kind)


@functools.lru_cache  # steps that share a rule are planned once
def _unsigned(rule: Rule) -> Rule:
    format: Any = rule.format
    element = f"uint{element_of(format).bits}"
    return dataclasses.replace(rule, format=dataclasses.replace(format, element=element))


class _MinimumPlan(LeafPlan):
    """Quantizes to Q4_1 or Q5_1, whose blocks have a float16 minimum and no zero point."""

    def apply(self, key: jax.Array | None = None) -> Any:
        q = super().apply(key)
        minimum = -q.scale.astype(jnp.float32) * q.zero_point
        if not isinstance(minimum, jax.core.Tracer) and (least := minimum.min(initial=0)) <= -65520:
            raise ValueError(
                f"{self.leaf.path!r} reaches {least:g}, past the float16 minimum of Q4_1 and Q5_1; "
                "give it int8-g32-f16 or mxfp4, or leave it in floats"
            )
        return with_leaves(q, zero_point=None, offset=minimum.astype(jnp.float16))
