"""What each leaf of a checkpoint is for, and which axes a product contracts, without model code.

Both are judged from names, ranks and the shapes of biases and sibling layers.
"""

import collections
import dataclasses
import enum
import re
from collections.abc import Hashable, Sequence

import jax.numpy as jnp

from jaxq._numerics.blocks import Shape
from jaxq._qarray.leaves import WIDE_FLOATS
from jaxq._trees.paths import Leaf, is_flax_instance


class Role(enum.Enum):
    """Each value completes "left alone: ..." in a report."""

    WEIGHT = "no rule takes it"
    EMBEDDING = "an embedding, which no rule names"
    ROUTER = "a router, which no rule names"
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
    # Whether its name is neither `kernel` nor `weight`, so that only a trace shows it is a weight.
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
# Layers whose input is the model's width, and those whose output is, on their last axis.
_READS_WIDTH = re.compile(r"\b(w?(q|k|v|kv|qkv)|query|key|value|gate|gating|up|wi)\b")
_WRITES_WIDTH = re.compile(r"\b(w?o|out|down|attn vec)\b|^linear$")
_TRANSPOSED_CONV = re.compile(r"transpose|deconv|conv ?t(r|rans)?\b|up ?conv|upsampl")
_ADAPTER = re.compile(r"\blo ?ra( ?[ab]| down| up)\b")
_ROUTER = re.compile(r"router|\bmoe gate\b(?! proj)")
# Each matches the layers that engines fuse into one, such as query, key and value.
_JOINED = [
    re.compile(rf"(?<![a-z0-9])({names})(?![a-z0-9])")
    for names in (
        "w?(q_a|kv_a)(_proj)?(_with_mqa)?",
        "(?<=in_proj_)(qkv|z)",
        "(?<=in_proj_)[ab]",
        "w?[qkv](?!_[ab](_|$))|query|key|value",
        "(gate|up)_proj|(?<=[a-z]_)(gate|up)$",
        "w[13]|wi_[01]",
    )
]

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
    unstacked = {names: s[:1] + s[2:] if names in stacked else s for names, s in shapes.items()}
    scopes, kinds = _kernels_by_scope(unstacked), []
    for leaf in leaves:
        if (role := role_of(leaf)) is not Role.WEIGHT:
            kinds.append(LeafKind(role))
            continue
        kind = _weight_kind(leaf, unstacked, scopes, gpt2_axis)
        axes = tuple(a + (a > 0 and _names(leaf) in stacked) for a in kind.axes)
        kinds.append(dataclasses.replace(kind, axes=axes))
    return kinds


def module_of(leaf: Leaf) -> str:
    return _names(leaf)[-2]


def name_of(leaf: Leaf) -> str:
    """The words of the last part of its path that has any."""
    return next(filter(None, map(_words, reversed(leaf.keys))), "")


def is_optimizer_state(keys: Sequence[str]) -> bool:
    return bool(_OPTIMIZER.search("/".join(keys).lower()))


def _names(leaf: Leaf, *, keep_case: bool = False) -> tuple[str, ...]:
    """The path's parts, at least (module, name). Restored NNX state ends in a literal "value"."""
    names = ("", "", *re.split(r"[./]", leaf.path if keep_case else leaf.path.lower()))
    boxed = names[-1] == "value" and names[-2] in ("kernel", "bias", "scale", "embedding")
    return names[:-1] if boxed else names


def _words(name: str) -> str:
    """Split at case, digits and underscores, so that LayerNorm_0 is `layer norm`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _last_words(leaf: Leaf) -> str:
    return " ".join(map(_words, _names(leaf, keep_case=True)[-3:]))


def is_declared_state(leaf: Leaf) -> bool:
    """Whether its collection or its NNX type, and not just its name, says that it is no weight."""
    is_variable = is_flax_instance(leaf.box, "flax.nnx", "Variable")
    return (
        is_optimizer_state(leaf.keys)
        or bool(_STATE_COLLECTIONS.intersection(_names(leaf)[:-1]))
        or (is_variable and not is_flax_instance(leaf.box, "flax.nnx", "Param"))
    )


def role_of(leaf: Leaf) -> Role:
    if not leaf.is_array or not jnp.issubdtype(leaf.value.dtype, jnp.floating):
        return Role.NOT_FLOAT
    if leaf.value.dtype.name not in WIDE_FLOATS:
        return Role.NARROW
    names, rank = _names(leaf), leaf.value.ndim
    module, name = map(_words, _names(leaf, keep_case=True)[-2:])
    if is_declared_state(leaf):
        return Role.STATE
    # Under a module called "lora", bare arrays are adapters, but a `kernel` is the base layer's.
    is_layer = name in ("kernel", "weight") and names[-2] != "default"
    is_adapter = _ADAPTER.search(_last_words(leaf)) or (
        "lora" in _last_words(leaf).split() and not is_layer
    )
    is_adapter = is_adapter or is_flax_instance(leaf.box, "flax.nnx", "LoRAParam")
    if _BIAS.search(name) and not (is_adapter and rank > 1):  # its second matrix is often `b`
        return Role.BIAS
    if is_adapter:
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

    def has_extra_axis(names: tuple[str, ...]) -> bool:
        rank = len(shapes[names])
        return (names[-1], rank) == ("scale", 2) or (names[-2] in _ATTENTION_INPUTS and rank == 4)

    stacked: set[tuple[str, ...]] = set()
    for members in blocks.values():
        first, second = ({shapes[names][a : a + 1] for names in members} for a in (0, 1))
        if len(first) > 1 and len(second) == 1 and any(map(has_extra_axis, members)):
            stacked.update(n for n in members if len(shapes[n]) > 2 or n[-1] == "bias")
    return stacked


def _layer_name(names: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """The scope that a weight's layer is in, and the layer's words."""
    depth = 2 if names[-1] in ("kernel", "weight", "w") else 1
    return names[:-depth], _words(names[-depth])


def _kernels_by_scope(shapes: Shapes) -> dict[tuple[str, ...], dict[str, Shape]]:
    """The shapes of each scope's kernels, by the words of their layers."""
    found: dict[tuple[str, ...], dict[str, Shape]] = collections.defaultdict(dict)
    for names, shape in shapes.items():
        if len(shape) > 1 and "weight" not in names[-1] and not _BIAS.search(_words(names[-1])):
            scope, words = _layer_name(names)
            found[scope][words] = shape
    return found


def _weight_kind(
    leaf: Leaf,
    shapes: Shapes,
    scopes: dict[tuple[str, ...], dict[str, Shape]],
    gpt2_axis: int | None,
) -> LeafKind:
    *parent, module, name = names = _names(leaf)
    shape, (scope, words) = shapes[names], _layer_name(names)
    bias = shapes.get((*parent, module, "bias"), shapes.get((*parent, module, "b")))
    module_words = _words(_names(leaf, keep_case=True)[-2])
    is_conv = bool(_CONV.search(module_words))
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
        axes, guessed = _axes_from_bias(shape, bias, *_kernel_axes(shape, module, is_conv, out))
    guessed = guessed or anonymous
    if len(shape) > 2 and (is_conv or len(shape) > 3):
        may_be_transposed = bool(_TRANSPOSED_CONV.search(module_words))
        transposed = _transposed_conv_axes(shape, bias, channels_first, may_be_transposed)
        axes, guessed = transposed or (axes, guessed)
    if guessed and not is_conv and not channels_first:
        from_width = _axes_from_width(shape, words, scopes[scope])
        axes, guessed = (from_width, False) if from_width else (axes, True)
    outputs = shape[-2] if axes == (len(shape) - 1,) else shape[-1]
    is_router = (words == "gate" or _ROUTER.search(_last_words(leaf))) and outputs < shape[axes[0]]
    return LeafKind(Role.ROUTER if is_router else Role.WEIGHT, axes, guessed, anonymous)


def _transposed_conv_axes(
    shape: Shape, bias: Shape | None, channels_first: bool, may_be_transposed: bool
) -> tuple[Shape, bool] | None:
    """The axes, and whether they are a guess, if its inputs and outputs may be swapped."""
    outputs, inputs = (0, 1) if channels_first else (len(shape) - 1, len(shape) - 2)
    usual, swapped = (tuple(a for a in range(len(shape)) if a != b) for b in (outputs, inputs))
    if shape[inputs] != shape[outputs] and bias in ((shape[inputs],), (shape[outputs],)):
        return (swapped, False) if bias == (shape[inputs],) else None
    return (swapped if channels_first else usual, True) if may_be_transposed else None


def _axes_from_width(shape: Shape, words: str, siblings: dict[str, Shape]) -> Shape | None:
    """The axes of a projection, if its siblings show the model's width."""
    readers = {name: s for name, s in siblings.items() if _READS_WIDTH.search(name)}
    widths = {s[-1] for name, s in siblings.items() if _WRITES_WIDTH.search(name)}
    if len(widths) != 1 or not readers or not all(widths <= {*s} for s in readers.values()):
        return None
    if words in readers:
        fitting = tuple(a for a, n in enumerate(shape) if n in widths)
        return fitting if len(fitting) == 1 else None
    if not _WRITES_WIDTH.search(words):
        return None
    # Attention's is [*stack, heads, dim, width], unless its heads are one axis in a stack.
    if len(shape) == 2 or not any(re.search(r"\b(w?[qkv]+|query|key)\b", x) for x in readers):
        return (len(shape) - 2,)
    for query in (s for s in readers.values() if sorted(s[-3:]) == sorted(shape[-3:])):
        if query[-3] != shape[-3] or words.startswith("attn vec"):
            return len(shape) - 3, len(shape) - 2
    return None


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
        is_confirmed = out[-1:] == (width,) or width == shape[-2] * shape[-1]
        return (fitting[0],), len(fitting) > 1 or not is_confirmed
    if module == "out" and rank <= 4:
        return (rank - 3, rank - 2), True
    return (tuple(range(rank - 1)), not is_conv) if is_conv or rank > 3 else ((1,), True)


def _axes_from_bias(
    shape: Shape, bias: Shape | None, likely: Shape, guessed: bool
) -> tuple[Shape, bool]:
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


def joined_family(path: str) -> Hashable:
    """Equal for the weights that engines fuse, such as a layer's query, key and value."""
    parts = re.split(r"[./]", path)
    module = max(len(parts) - 1 - (parts[-1] in ("weight", "kernel", "w")), 0)
    for family, pattern in enumerate(_JOINED):
        if pattern.search(parts[module]):
            return family, *parts[:module], pattern.sub("*", parts[module]), *parts[module + 1 :]
    return path
