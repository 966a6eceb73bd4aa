"""What each leaf of a checkpoint is for, judged without model code: by name, rank and bias."""

import collections
import dataclasses
import enum
import re
from collections.abc import Sequence

import jax.numpy as jnp

from jaxq._numerics.blocks import Shape
from jaxq._qarray.leaves import WIDE_FLOATS
from jaxq._trees.paths import Leaf, is_flax_instance


class Role(enum.Enum):
    """Each value completes "left alone: ..." in a report."""

    WEIGHT = "no rule takes it"
    EMBEDDING = "an embedding, which no rule names"
    BIAS = "a bias"
    NORM = "a norm or scale"
    ADAPTER = "a LoRA adapter"
    STATE = "state, not a weight"
    VECTOR = "fewer than two axes"
    NARROW = "already a narrow float"
    NOT_FLOAT = "not floating point"


@dataclasses.dataclass(frozen=True)
class LeafKind:
    """What a leaf is for, and the axes that a product would contract."""

    role: Role
    axes: tuple[int, ...] = (-1,)
    guessed: bool = False
    # A matrix with no telling name, which only a trace can show to be a weight or not.
    anonymous: bool = False


_STATE_COLLECTIONS = {"batch_stats", "cache", "intermediates"}
# Some optimizers hold the model too, under one of these names.
_OPTIMIZER = re.compile(
    r"(^|[./])((\w+_)?(opt|optim|optimizer|param)_states?"
    r"|optim(izer)?(?![./](target|model|params)([./]|$)))([./]|$)"
)
# These match whole words, since "ensemble" is no embedding and "upscale" no scale.
_STATE = re.compile(r"\b(masks?|cached?|freqs?|frequencies|q?zeros?|mean|var|cos|sin|log)\b")
_NORM = re.compile(r"\b(\w*norms?|\w*normali[sz]ation|(ln|bn)f?)\b")
_SCALE = re.compile(r"\b((layer)?scales?|gamma|beta|offset)\b")
_BIAS = re.compile(r"\bbias(es)?\b|^b$")
_EMBEDDING = re.compile(
    r"\b((?!un|de)\w*embed\w*|(pos|tok|word|time)?emb[sd]?)\b|^(wte|wpe|shared|cls)$| token$"
    r"|attention bias"
)
_LINEAR = re.compile(r" (out|output|proj|projection|linear|dense|fc)\b")
_CONV = re.compile(r"\b\w*conv(s|olution(al)?s?|transpose)?\b")
# GPT-2 stores these layers transposed, and other models that use the same names do not.
_GPT2_WIDENING, _GPT2_OTHERS = {"c_attn", "c_fc"}, {"c_proj", "q_attn"}
_ATTENTION_INPUTS = ("query", "key", "value")

Shapes = dict[tuple[str, ...], Shape]


def classify(leaves: Sequence[Leaf]) -> list[LeafKind]:
    shapes = {_names(leaf): tuple(leaf.value.shape) for leaf in leaves if leaf.is_array}
    gpt2_axes = {
        int(shape[0] > shape[1])
        for (*_, module, name), shape in shapes.items()
        if module in _GPT2_WIDENING and name in ("kernel", "weight") and len(shape) == 2
    }
    gpt2_axis = gpt2_axes.pop() if len(gpt2_axes) == 1 else None
    stacked = _stacked_on_axis_1(shapes)
    layer = {names: s[:1] + s[2:] if names in stacked else s for names, s in shapes.items()}
    kinds = []
    for leaf in leaves:
        role = role_of(leaf)
        kind = _weight_kind(leaf, layer, gpt2_axis) if role is Role.WEIGHT else LeafKind(role)
        if role is Role.WEIGHT and _names(leaf) in stacked:
            kind = dataclasses.replace(kind, axes=tuple(a + (a > 0) for a in kind.axes))
        kinds.append(kind)
    return kinds


def module_of(leaf: Leaf) -> str:
    return _names(leaf)[-2]


def is_optimizer_state(keys: Sequence[str]) -> bool:
    return bool(_OPTIMIZER.search("/".join(keys).lower()))


def _names(leaf: Leaf, *, keep_case: bool = False) -> tuple[str, ...]:
    """At least (module, name). NNX state that was saved and restored ends in a literal "value"."""
    names = ("", "", *re.split(r"[./]", leaf.path if keep_case else leaf.path.lower()))
    boxed = names[-1] == "value" and names[-2] in ("kernel", "bias", "scale", "embedding")
    return names[:-1] if boxed else names


def _words(name: str) -> str:
    """Split at case, digits and underscores, so that LayerNorm_0 is `layer norm`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def role_of(leaf: Leaf) -> Role:
    if not leaf.is_array or not jnp.issubdtype(leaf.value.dtype, jnp.floating):
        return Role.NOT_FLOAT
    if leaf.value.dtype.name not in WIDE_FLOATS:
        return Role.NARROW
    names, rank = _names(leaf), leaf.value.ndim
    module, name = map(_words, _names(leaf, keep_case=True)[-2:])
    is_variable = is_flax_instance(leaf.box, "flax.nnx", "Variable")
    if (
        is_optimizer_state(leaf.keys)
        or _STATE_COLLECTIONS.intersection(names[:-1])
        or (is_variable and not is_flax_instance(leaf.box, "flax.nnx", "Param"))
    ):
        return Role.STATE
    if _BIAS.search(name):
        return Role.BIAS
    is_base_layer = name in ("kernel", "weight") and names[-2] not in (
        "lora_a",
        "lora_b",
        "default",
    )
    if any(re.match(r"lora[ab]?(\b|[_\d])", each) for each in names[-3:]) and not is_base_layer:
        return Role.ADAPTER
    # In PyTorch the module's name says what a `weight` is, and its last word counts most.
    label = module if name == "weight" else name
    is_linear = _LINEAR.search(label) and rank > 1
    is_scale = _SCALE.search(label.split(" ")[-1] if name == "weight" else label)
    may_be_scale = name != "weight" or rank < 3 or "norm" in label
    if not is_linear and may_be_scale and (is_scale or _NORM.search(label)):
        return Role.NORM
    if rank < 2:
        return Role.VECTOR
    if not is_linear and _EMBEDDING.search(label) and (name != "weight" or rank == 2):
        return Role.EMBEDDING
    is_state = _STATE.search(name) and not name.endswith(("kernel", "weight"))
    return Role.STATE if is_state else Role.WEIGHT


def _stacked_on_axis_1(shapes: Shapes) -> set[tuple[str, ...]]:
    """The leaves of scanned blocks that have their layers on axis 1, as MaxText's do.

    All of a block's arrays then agree on that axis and not on the first, and a norm or an
    attention kernel among them has one axis too many.
    """
    blocks = collections.defaultdict(list)
    for names in shapes:
        for depth in range(2, len(names) - 1):
            blocks[names[:depth]].append(names)

    def shows_a_stack(names: tuple[str, ...]) -> bool:
        rank = len(shapes[names])
        return (names[-1], rank) == ("scale", 2) or (names[-2] in _ATTENTION_INPUTS and rank == 4)

    return {
        names
        for members in blocks.values()
        if len({shapes[names][1:2] for names in members})
        == 1
        < len({shapes[names][:1] for names in members})
        and any(map(shows_a_stack, members))
        for names in members
        if len(shapes[names]) > 2 or names[-1] == "bias"
    }


def _weight_kind(leaf: Leaf, shapes: Shapes, gpt2_axis: int | None) -> LeafKind:
    *parent, module, name = names = _names(leaf)
    shape = shapes[names]
    bias = shapes.get((*parent, module, "bias"), shapes.get((*parent, module, "b")))
    is_conv = bool(_CONV.search(_words(_names(leaf, keep_case=True)[-2])))
    channels_first = "weight" in name.split("_")
    anonymous = not channels_first and name != "kernel"
    if len(shape) == 2:
        hint = gpt2_axis if module in _GPT2_WIDENING | _GPT2_OTHERS else None
        if shape[0] != shape[1] and bias in (shape[:1], shape[1:]) and not anonymous:
            hint = int(bias == shape[:1])
        axes: Shape = (int(channels_first) if hint is None else hint,)
        guessed = hint is None and module in _GPT2_OTHERS
    elif channels_first:
        axes, guessed = _channels_first_axes(shape, is_conv, bias)
    else:
        out = shapes.get((*parent, "out", name), ())
        axes, guessed = _by_bias(shape, bias, *_kernel_axes(shape, module, is_conv, out))
    return LeafKind(Role.WEIGHT, axes, guessed or anonymous, anonymous)


def _channels_first_axes(shape: Shape, is_conv: bool, bias: Shape | None) -> tuple[Shape, bool]:
    """A convolution [out, in, *window], or stacked matrices [..., out, in]."""
    conv, stack = tuple(range(1, len(shape))), (len(shape) - 1,)
    if bias == shape[:-1]:
        return stack, False
    if is_conv or bias in (shape[:1], shape[:1] + (1,) * (len(shape) - 2)):
        return conv, False
    return (conv if shape[-1] <= 16 else stack), True


def _kernel_axes(shape: Shape, module: str, is_conv: bool, out: Shape) -> tuple[Shape, bool]:
    """The likely axes of a kernel [*stack, *inputs, *outputs], and whether they are a guess."""
    rank = len(shape)
    if module in _ATTENTION_INPUTS:
        # The model's width is the last axis of the `out` kernel, and seldom less than another.
        width = out[-1] if out and out[-1] in shape[:-1] else max(shape[:-1])
        fitting = [a for a in range(rank - 1) if shape[a] == width]
        if rank - 3 in fitting:
            return (rank - 3,), False
        is_told = out[-1:] == (width,) or width == shape[-2] * shape[-1]
        return (fitting[0],), len(fitting) > 1 or not is_told
    if module == "out" and rank <= 4:
        return (rank - 3, rank - 2), True
    return (tuple(range(rank - 1)), not is_conv) if is_conv or rank > 3 else ((1,), True)


def _by_bias(shape: Shape, bias: Shape | None, likely: Shape, guessed: bool) -> tuple[Shape, bool]:
    """A bias is [*stack, *outputs], so the inputs are what it lacks."""
    fitting = [
        tuple(range(first, last))
        for first in range(len(shape) - 1)
        for last in range(first + 1, len(shape))
        if bias == shape[:first] + shape[last:]
    ]
    if len(fitting) == 1:
        return fitting[0], False
    return (fitting[-1], True) if fitting and likely not in fitting else (likely, guessed)
