"""What each leaf of a checkpoint is for, judged without model code: by name, rank and bias."""

import dataclasses
import enum
import re
from collections.abc import Sequence

import jax.numpy as jnp

from jaxq._numerics.blocks import Shape
from jaxq._qarray.parts import WIDE_FLOATS
from jaxq._transforms.paths import Leaf, is_flax_instance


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
class Use:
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
_STATE = re.compile(r"mask|cache|freq|zero|(^|_)(mean|var|cos|sin|log)($|_)")
_NORM = re.compile(r"norm|scale|gamma|beta|(^|_)(ln|bn)f?\d*($|_)")
_EMBEDDING = re.compile(r"emb(?!.*(_out|proj))|^(wte|wpe|shared|cls)$|_token$|attention_bias")
# GPT-2 stores these layers transposed, and other models that use the same names do not.
_GPT2_WIDENING, _GPT2_OTHERS = {"c_attn", "c_fc"}, {"c_proj", "q_attn"}


def uses_by_convention(leaves: Sequence[Leaf]) -> list[Use]:
    shapes = {_words(leaf): tuple(leaf.value.shape) for leaf in leaves if leaf.is_array}
    gpt2_axes = {
        int(shape[0] > shape[1])
        for (*_, module, name), shape in shapes.items()
        if module in _GPT2_WIDENING and name in ("kernel", "weight") and len(shape) == 2
    }
    gpt2_axis = gpt2_axes.pop() if len(gpt2_axes) == 1 else None
    return [_use(leaf, shapes, gpt2_axis) for leaf in leaves]


def module_of(leaf: Leaf) -> str:
    return _words(leaf)[-2]


def is_optimizer_state(keys: Sequence[str]) -> bool:
    return bool(_OPTIMIZER.search("/".join(keys).lower()))


def _words(leaf: Leaf) -> tuple[str, ...]:
    """At least (module, name). NNX state that was saved and restored ends in a literal "value"."""
    words = ("", "", *re.split(r"[./]", leaf.path.lower()))
    boxed = words[-1] == "value" and words[-2] in ("kernel", "bias", "scale", "embedding")
    return words[:-1] if boxed else words


def _use(leaf: Leaf, shapes: dict[tuple[str, ...], Shape], gpt2_axis: int | None) -> Use:
    role = _role(leaf)
    if role is not Role.WEIGHT:
        return Use(role)
    words, shape = _words(leaf), tuple(leaf.value.shape)
    module, name = words[-2:]
    bias = shapes.get((*words[:-1], "bias"), shapes.get((*words[:-1], "b")))
    channels_first = "weight" in name.split("_")
    anonymous = not channels_first and name != "kernel"
    if len(shape) == 2:
        hint = gpt2_axis if module in _GPT2_WIDENING | _GPT2_OTHERS else None
        if shape[0] != shape[1] and bias in (shape[:1], shape[1:]) and not anonymous:
            hint = int(bias == shape[:1])
        axes: Shape = (int(channels_first) if hint is None else hint,)
        guessed = hint is None and module in _GPT2_OTHERS
    elif channels_first:
        axes, guessed = _channels_first_axes(shape, module, bias)
    else:
        axes, guessed = _kernel_axes(shape, module, bias)
    return Use(role, axes, guessed or anonymous, anonymous)


def _role(leaf: Leaf) -> Role:
    if not leaf.is_array or not jnp.issubdtype(leaf.value.dtype, jnp.floating):
        return Role.NOT_FLOAT
    if leaf.value.dtype.name not in WIDE_FLOATS:
        return Role.NARROW
    words = _words(leaf)
    module, name = words[-2:]
    if is_optimizer_state(leaf.keys):
        return Role.STATE
    is_variable = is_flax_instance(leaf.box, "flax.nnx", "Variable")
    if _STATE_COLLECTIONS.intersection(words[:-1]) or (
        is_variable and not is_flax_instance(leaf.box, "flax.nnx", "Param")
    ):
        return Role.STATE
    if "bias" in name or name == "b":
        return Role.BIAS
    if any(word.startswith("lora") for word in words[-3:]) and not _is_base_layer(module, name):
        return Role.ADAPTER
    label = module if name == "weight" else name
    if _NORM.search(label) and (name != "weight" or "norm" in label or leaf.value.ndim < 3):
        return Role.NORM
    if leaf.value.ndim < 2:
        return Role.VECTOR
    if _EMBEDDING.search(label) and (name != "weight" or leaf.value.ndim == 2):
        return Role.EMBEDDING
    return Role.STATE if _STATE.search(name) else Role.WEIGHT


def _is_base_layer(module: str, name: str) -> bool:
    return name in ("kernel", "weight") and module not in ("lora_a", "lora_b", "default")


def _channels_first_axes(shape: Shape, module: str, bias: Shape | None) -> tuple[Shape, bool]:
    """A convolution [out, in, *window], or stacked matrices [..., out, in]."""
    conv, stack = tuple(range(1, len(shape))), (len(shape) - 1,)
    if bias == shape[:-1]:
        return stack, False
    if "conv" in module or bias in (shape[:1], shape[:1] + (1,) * (len(shape) - 2)):
        return conv, False
    return (conv if shape[-1] <= 16 else stack), True


def _kernel_axes(shape: Shape, module: str, bias: Shape | None) -> tuple[Shape, bool]:
    """A Flax kernel is [*stack, *inputs, *outputs], and its bias is [*stack, *outputs]."""
    rank = len(shape)
    likely: Shape
    if module in ("query", "key", "value"):
        likely, sure = (rank - 3,), True
    elif module == "out" and rank <= 4:
        likely, sure = (rank - 3, rank - 2), False
    elif "conv" in module or rank > 3:
        likely, sure = tuple(range(rank - 1)), "conv" in module
    else:
        likely, sure = (1,), False
    fitting = [
        tuple(range(first, last))
        for first in range(rank - 1)
        for last in range(first + 1, rank)
        if bias == shape[:first] + shape[last:]
    ]
    if len(fitting) == 1:
        return fitting[0], False
    if fitting and likely not in fitting:
        return fitting[-1], True
    return likely, not sure
