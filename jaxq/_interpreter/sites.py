"""The places where activations meet a weight, and the handlers that decide what happens there."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxq._interpreter import jaxprs
from jaxq._interpreter.jaxprs import Equation
from jaxq._interpreter.weight import Weight, holds_cache
from jaxq._kernels.operations import Dot
from jaxq._kernels.registry import Implementation, for_derivative
from jaxq._ops.matmul import contract
from jaxq._qarray import structure
from jaxq._qarray.qarray import as_floats


class FloatOp(NamedTuple):
    """A product that no kernel computes, such as a ragged dot that sums over its ragged axis."""

    eqn: Equation
    other_operands: tuple[Any, ...] = ()

    def on_floats(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return jaxprs.bind(self.eqn, [x, w, *self.other_operands])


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


# The identity on a product's activations. Its second operand is the site's `padding`.
padding_p = core.Primitive("padding")
padding_p.def_impl(lambda x, _: x)
padding_p.def_abstract_eval(lambda x, _: x)
mlir.register_lowering(padding_p, lambda ctx, x, _: [x])

# A weight was read by row, turned into floats, lost from sight, or put on devices.
Event = Literal["lookup", "dequantized", "lost", "placed"]


class Handler:
    """Computes each product. One that only adds a step wraps another.

    Handlers that do not observe must be hashable, as compiled functions are cached by them.
    """

    # Whether it only watches. Calls are then inlined, since `remat` and custom derivatives refuse
    # effects, and a product of two weights is shown to it once for each.
    observes = False
    # Whether the weights themselves are the results. It then does each rearrangement, in `move`.
    # Calls are inlined, indices are worked out while tracing, and results are made one at a time.
    converts = False
    # Whether it holds arrays, which may be tracers. Calls are then inlined, and never cached.
    holds_arrays = False
    # Whether it is given a ragged dot with trained weights whole, and not as a dot for each tile.
    takes_ragged = False

    def product(self, site: Site, x: Any, w: Weight) -> jax.Array:
        raise NotImplementedError

    def move(self, eqn: Equation, moved: Sequence[Weight], others: Sequence[Any]) -> Any:
        raise NotImplementedError

    def returned(self, w: Weight) -> Any:
        """What the function gives its caller in the place of `w`."""
        if w.master is not None:
            return w.master
        return w.floats() if w.casts and not holds_cache(w) else w.settled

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
        q, ordered = w.operand, () if w.value.format.rotation else structure.order_axes(w.value)
        if len(ordered) > 1 and isinstance(op, Dot) and set(ordered) <= set(op.dims.w_contracted):
            x_axes = [op.dims.x_contracted[op.dims.w_contracted.index(a)] for a in ordered]
            x, q = structure.order_moved_onto(x, x_axes, q)
        return contract(
            op,
            x,
            q,
            self.implementation if is_forward_dot else for_derivative(self.implementation),
            w.view,
            site.unrounded,
        )
