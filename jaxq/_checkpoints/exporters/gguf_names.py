"""Which of a tree's tensors make each tensor of a GGUF, going by the base."""

import collections
import re
import typing
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxq._checkpoints.containers import gguf_file
from jaxq._checkpoints.exporters.activations import SOURCE_SCALES
from jaxq._checkpoints.exporters.checks import BUFFERS, check_names
from jaxq._checkpoints.exporters.gguf_base import ARCHITECTURES, EMBEDDING, HEAD, Base
from jaxq._checkpoints.tensor import Tensor, abstract, read_all
from jaxq._numerics.blocks import Shape
from jaxq._qarray.qarray import QArray
from jaxq._trees.paths import listed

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
