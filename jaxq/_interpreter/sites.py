"""The places where activations meet a weight, and the handlers that decide what happens there."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxq import _jax_internals as internals
from jaxq._interpreter.primitives import Rearrangement, with_traced_shardings
from jaxq._interpreter.weight import Weight, holds_cache
from jaxq._jax_internals import Equation, result_of
from jaxq._kernels.operations import ALONE, Conv, Dimensions, Dot, Siblings
from jaxq._kernels.registry import Implementation, for_derivative
from jaxq._ops.matmul import contract
from jaxq._qarray import structure
from jaxq._qarray.qarray import as_floats, with_source


class FloatOp(NamedTuple):
    """A product that no kernel computes, such as a ragged dot that sums over its ragged axis."""

    eqn: Equation
    other_operands: tuple[Any, ...] = ()

    def on_floats(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return internals.bind(self.eqn, [x, w, *self.other_operands])


class Phase(enum.Enum):
    """What a product computes, in a function that differentiates the model."""

    FORWARD = enum.auto()
    RECOMPUTED = enum.auto()  # the forward pass again, under `jax.checkpoint`
    BACKWARD = enum.auto()
    JVP = enum.auto()  # a primal or a tangent, which a jaxpr does not tell apart


class Site(NamedTuple):
    """A product with a weight. The `Weight` itself says which parameters it came from.

    Attributes:
        eqn: The equation.
        op: A `Dot`, `Conv` or `FloatOp`, with the weight as its second operand.
        contracted: The weight's axes that are summed over.
        batch: Its axes along which each matrix has inputs of its own.
        phase: What it computes.
        position: The indices of the equation and of those that enclose it.
        side: Which operand of the equation the weight is.
        padding: Which rows are padding, as `AsRows` takes it, if a mask says.
        unrounded: The floats that the activations were quantized from, with default options.
        siblings: The other `Weight`s that the same activations meet, if they are stored alike.
    """

    eqn: Equation
    op: Any
    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    phase: Phase = Phase.FORWARD
    position: tuple[int, ...] = ()
    side: int = 1
    padding: jax.Array | None = None
    unrounded: jax.Array | None = None
    siblings: Siblings = ALONE


def _dot_site(eqn: Equation, side: int, *_: Any) -> Site | None:
    dims = Dimensions.of(eqn.params["dimension_numbers"])
    dims = dims if side else dims.swapped
    op = Dot(dims, eqn.params["precision"], result_of(eqn).dtype)
    return Site(eqn, op, dims.w_contracted, dims.w_batch)


def _conv_site(eqn: Equation, side: int, *_: Any) -> Site | None:
    params: dict[str, Any] = eqn.params | {"out_sharding": None}
    groups_examples = params["batch_group_count"] > 1  # as only some weight gradients do
    op = FloatOp(eqn) if groups_examples else Conv(tuple(params.items()), result_of(eqn).dtype)
    return Site(eqn, op, params["dimension_numbers"].rhs_spec[1:], ()) if side else None


def _ragged_site(eqn: Equation, side: int, *others: Any) -> Site | None:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    batch = (*batch, *numbers.rhs_group_dimensions)
    return Site(eqn, FloatOp(eqn, others), tuple(contracted), batch) if side else None


# row(eqn, side, *operands after the second) is the site if the weight may be operand `side`.
PRODUCTS: dict[str, Callable[..., Site | None]] = {
    "dot_general": _dot_site,
    "conv_general_dilated": _conv_site,
    "ragged_dot_general": _ragged_site,
}


# The identity on a product's activations. Its second operand is the site's `padding`.
padding_p = core.Primitive("padding")
padding_p.def_impl(lambda x, _: x)
padding_p.def_abstract_eval(lambda x, _: x)
mlir.register_lowering(padding_p, lambda ctx, x, _: [x])

# A weight was read by row, turned into floats, lost from sight, or put on devices.
Event = Literal["lookup", "dequantized", "lost", "placed"]


class Handler:
    """Computes each product. One that only adds a step wraps another.

    Outside `jit`, a jitted call is compiled once for each handler, which must therefore be
    hashable, unless its `rule` inlines such calls.
    """

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        raise NotImplementedError

    def move(self, eqn: Equation, row: Rearrangement, moved: Sequence[Weight], others: Any) -> Any:
        """The values after a rearrangement, or None to do it on floats."""
        if not all(w.is_packed for w in moved):
            return None
        pieces, move = [w.value for w in moved], functools.partial(row.on_qarrays, structure, eqn)
        result = with_traced_shardings(move, eqn, [pieces, others])
        return None if result is None else row.with_views(eqn, pieces[0], others, result)

    def rule(self, eqn: Equation) -> Callable[..., Any] | None:
        """A `rule(eqn, scope, *operands)` in place of the usual one, if a weight is an operand."""
        return None

    def bind(self, eqn: Equation, operands: Sequence[Any]) -> Any:
        """Runs an equation that has no weight among its operands."""
        return internals.bind(eqn, operands)

    def order(self, jaxpr: Any) -> Sequence[int]:
        """In which to run the equations."""
        return range(len(jaxpr.eqns))

    def returned(self, w: Weight) -> Any:
        """What the function gives its caller in the place of `w`."""
        return with_source(w.value, None) if w.master is None else w.master

    def warn(self, eqn: Equation, text: str) -> None:
        internals.warn_at(eqn, text)

    def observe(self, site: Site, x: Any, w: Weight) -> None:
        """Called before `product`, whose Auto mesh axes would not match references from outside."""

    def entered(self, leaf: int, value: Any) -> Any:
        """What the function is given in the place of an argument that is followed."""
        return Weight.of(leaf, value, self.labels(leaf, value.ndim))

    def labels(self, leaf: int, ndim: int) -> dict[str, Any]:
        """The `Weight.labels` that it needs on a parameter."""
        return {}

    def note(self, event: Event, w: Weight, eqn: Equation) -> None:
        """Called where a weight meets anything but a product or a rearrangement."""

    def fork(self, leaves: Sequence[int]) -> "tuple[Handler, Callable[[], Any]]":
        """The handler for a `shard_map` body, and a function that gives its state to `join`."""
        return self, lambda: None

    def join(self, state: Any) -> None:
        """Called after the `shard_map`, since references cannot reach into one."""


@dataclasses.dataclass(frozen=True)
class Multiply(Handler):
    implementation: Implementation = None

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        op = site.op
        if not w.is_packed or isinstance(op, FloatOp):
            return op.on_floats(as_floats(x), w.floats())
        is_forward_dot = isinstance(op, Dot) and site.phase is not Phase.BACKWARD
        insists = is_forward_dot and not holds_cache(w)  # no named kernel takes every attention
        asked = self.implementation if insists else for_derivative(self.implementation)
        return contract(op, x, w.value, asked, site.unrounded, site.siblings.map(lambda w: w.value))
