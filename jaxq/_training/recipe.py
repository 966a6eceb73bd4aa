"""`Recipe`, its presets, and how it rounds the operands of the backward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._formats.format import Format, element_of, without_rotation
from jaxq._numerics.scales import activation_scaling, resolve_scaling
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import QArray, with_dtype
from jaxq._qarray.transforms import Rotation
from jaxq._trees.rules import Rule, format_of
from jaxq.dtypes import _float32 as f32

Operand = Rule | Format | str | None

_PRODUCTS = (
    ("forward_input", "forward_weight"),
    ("dgrad_gradient", "dgrad_weight"),
    ("wgrad_input", "wgrad_gradient"),
)
# Folded into the key, so that each operand has noise of its own.
_SALTS = {"dgrad_weight": 2, "wgrad_input": 3, "dgrad_gradient": 4, "wgrad_gradient": 5}
# Transformer Engine's random signs, for a rotation of 16. Longer ones have a fixed random sequence.
_SIGNS = np.array([{"+": 1, "-": -1}[sign] for sign in "+++-+------+-+--"])

_noisy = functools.partial(Rule, "*", rounding="stochastic")
_NVFP4_WEIGHT = "fp4-g16x16-e4m3-2level"  # square, so that both passes see the same weight
# In the order of `Recipe`'s operands.
_PRESETS: dict[str, tuple[Operand, ...]] = {
    "fp8": ("fp8-tensor", "fp8-tensor", "bf8-tensor", None, None, "bf8-tensor"),
    "fp8-blockwise": ("fp8-g128", "fp8-g128x128", "fp8-g128", None, "fp8-g128", "fp8-g128"),
    "mxfp8": (Rule("*", "mxfp8", scaling="rceil"),) * 6,
    "nvfp4": ("nvfp4", _NVFP4_WEIGHT, _noisy("nvfp4"), None, "nvfp4-h16", _noisy("nvfp4-h16")),
    "int8": ("int8", "int8", _noisy("int8"), "int8", "int8", _noisy("int8")),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the operands of a layer's three products are rounded: `X @ W`, `G @ W.T` and `X.T @ G`.

    Each is a format, a `Rule("*", format, scaling=..., rounding=...)`, or None. Blocks run along
    the axis that the product contracts. Both operands of a product may have one `-hN` rotation,
    which in the backward pass comes with random signs. The forward product is the one that
    `quantize_tree` and `with_qarrays` serve, so there X takes the rotation of W.

    Attributes:
        forward_input: X in the forward product. None leaves it in floats.
        forward_weight: W there.
        dgrad_gradient: G in the input's gradient. None leaves it in floats.
        dgrad_weight: W there. None takes it as the forward product rounded it.
        wgrad_input: X in the weight's gradient. None takes it as the forward product rounded it.
        wgrad_gradient: G there. None leaves it in floats.

    >>> Recipe.preset("mxfp8").wgrad_input.scaling
    'rceil'
    """

    forward_input: Operand = None
    forward_weight: Operand = None
    dgrad_gradient: Operand = None
    dgrad_weight: Operand = None
    wgrad_input: Operand = None
    wgrad_gradient: Operand = None

    def __post_init__(self) -> None:
        for name, operand in vars(self).items():
            object.__setattr__(self, name, _checked(name, operand))
        # In the forward product X may name none, as it takes the weight's.
        for first, second in _PRODUCTS[not _rotation_of(self.forward_input) :]:
            if _rotation_of(getattr(self, first)) != _rotation_of(getattr(self, second)):
                raise ValueError(
                    f"a rotation cancels only if both operands have it; give {first} and {second} "
                    "the same -hN"
                )

    @classmethod
    def preset(cls, name: "str | Recipe") -> "Recipe":
        """One of fp8, fp8-blockwise, mxfp8, nvfp4 and int8. A `Recipe` is returned as it is."""
        if isinstance(name, Recipe):
            return name
        if not isinstance(name, str) or name.strip().lower() not in _PRESETS:
            raise ValueError(
                f"unknown recipe {name!r}; choose from {', '.join(_PRESETS)}, or pass a jaxq.Recipe"
            )
        operands = zip(sum(_PRODUCTS, ()), _PRESETS[name.strip().lower()], strict=True)
        return cls(**dict(operands))


def _rotation_of(operand: Operand) -> int:
    format = format_of(operand) if isinstance(operand, Rule) else None
    return format.rotation if format else 0


def has_backward(recipe: Recipe) -> bool:
    return any(getattr(recipe, name) for product in _PRODUCTS[1:] for name in product)


def is_stochastic(recipe: Recipe) -> bool:
    return any(rule and rule.rounding == "stochastic" for rule in vars(recipe).values())


def input_rule(recipe: Recipe) -> Rule | None:
    """For X in the forward product, once the weight's rotation has moved onto it."""
    if not isinstance(rule := recipe.forward_input, Rule):
        return None
    return dataclasses.replace(rule, format=without_rotation(Format.parse(rule.format or "")))


def quantize_backward(recipe: Recipe, name: str, x: jax.Array, axis: int, key: Any) -> Any:
    """The named operand, a stack of matrices that each have scales of their own, or else `x`."""
    rule = getattr(recipe, name)
    if (format := format_of(rule)) is None:
        return x
    if size := format.rotation:  # both operands get the same zeros, signs and rotation
        x = jnp.pad(x, [(0, -n % size * (a == axis)) for a, n in enumerate(x.shape)])
        random = np.random.RandomState(0).choice([-1, 1], size)
        signs = np.resize(_SIGNS[:size] if size <= len(_SIGNS) else random, x.shape[axis])
        x *= signs.reshape(-1, *[1] * (2 - axis)).astype(x.dtype)
        x, format = Rotation(size, axis - 3).apply(x.astype(jnp.float32)), without_rotation(format)
    scaling = rule.scaling if name == "dgrad_weight" else activation_scaling(rule.scaling, format)

    def one(x: jax.Array) -> QArray:
        own = noise_key(x, rule, key, _SALTS[name])
        q = quantize(x, format, axis=axis - 1, scaling=scaling, rounding=rule.rounding, key=own)
        return with_dtype(q, jnp.float32)

    return jax.vmap(one)(x)


def noise_key(x: jax.Array, rule: Rule, key: Any, salt: int = 0) -> jax.Array | None:
    """A hash of the values is folded in, so that each layer, loop step and shard has its own."""
    if rule.rounding != "stochastic":
        return None
    digest = f32.to_bits(f32.widen(jax.lax.stop_gradient(x))).sum(dtype=jnp.int32)
    return jax.random.fold_in(jax.random.fold_in(key, salt), digest)


def _checked(name: str, operand: Operand) -> Rule | None:
    rule = operand if isinstance(operand, Rule) else Rule("*", operand)
    if (format := format_of(rule)) is None:
        return None
    if rule.pattern != "*" or rule.axis is not None:
        raise ValueError(
            f"{name} applies to every layer, along each product's own axis; use the pattern '*' "
            "and no axis, and keep layers in floats with with_recipe's exclude="
        )
    if element_of(format).learned:
        raise ValueError(
            f"{name}: '{format}' would learn a table at every step; use a fixed element"
        )
    resolve_scaling(rule.scaling, format)
    return rule
