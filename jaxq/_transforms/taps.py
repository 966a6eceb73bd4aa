"""Weights that carry, through the interpreter, what is to happen at their products.

That is how a model runs on kernels, has its activations quantized, or is calibrated.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import is_explicitly_sharded
from jaxq._ops.matmul import dot_general
from jaxq._ops.quantize import dequantize
from jaxq._qarray.qarray import is_qarray
from jaxq._transforms import jaxprs, primitives
from jaxq._transforms.jaxprs import Equation
from jaxq._transforms.primitives import Product
from jaxq._transforms.views import View, rearrange


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tap:
    """What to do where one weight is used.

    Attributes:
        pallas: Whether products take the fused kernel.
        stack: The weight's axes along which it is a stack of matrices that must be told apart.
    """

    pallas: bool = False
    stack: Shape = ()
    # A recording tap has effects, which `remat` and custom derivatives refuse.
    records: ClassVar[bool] = False

    def attach(self, weight: Any) -> "Tapped":
        shape = [n if a in self.stack else 1 for a, n in enumerate(weight.shape)]
        matrix = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return Tapped(weight, matrix, View.whole(0, weight.ndim), self)

    def dot(self, x: Any, w: "Tapped", product: Product) -> jax.Array:
        """`x` times `w`, which holds a QArray."""
        return dot_general(x, w.weight, *product, self.pallas)

    def observe(self, x: jax.Array, w: "Tapped", eqn: Equation, *, swapped: bool) -> None:
        """Called on a recording tap at each product and convolution. `swapped` puts `w` first."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tapped:
    """A weight, as the model has rearranged it so far.

    Attributes:
        weight: A QArray or an array.
        matrix: Which matrix of the stack each entry came from, shaped to broadcast.
        view: Which of the parameter's axes each axis is made of.
        tap: What to do with it.
    """

    weight: Any
    matrix: jax.Array
    view: View = dataclasses.field(metadata={"static": True})
    tap: Tap = dataclasses.field(metadata={"static": True})

    def scannable(self) -> "Tapped":
        """Ready for `scan` to slice its leaves."""
        matrix = jnp.broadcast_to(self.matrix, (self.weight.shape[0], *self.matrix.shape[1:]))
        return dataclasses.replace(self, matrix=matrix, view=self.view.without([0]))


def is_weight(x: object) -> bool:
    return is_qarray(x) or isinstance(x, Tapped)


def untapped(x: Any) -> Any:
    return x.weight if isinstance(x, Tapped) else x


def on_weight(fn: Callable[[Any], Any], x: Any) -> Any:
    return dataclasses.replace(x, weight=fn(x.weight)) if isinstance(x, Tapped) else fn(x)


def to_floats(values: Sequence[Any]) -> list[Any]:
    return [dequantize(untapped(x)) for x in values]


def any_recording(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Tapped) and x.tap.records for x in values)


def evaluate(
    eqn: Equation, operands: list[Any], plainly: Callable[[Equation, list[Any]], Any]
) -> Any:
    """An array operation with a tapped operand. `plainly` evaluates one that has none."""
    product, source = primitives.product_of(eqn), operands[0]
    if product and any_recording(operands[:1]):
        source.tap.observe(*to_floats(operands[1:]), source, eqn, swapped=True)
    if (product or eqn.primitive.name == "conv_general_dilated") and any_recording(operands[1:]):
        operands[1].tap.observe(*to_floats([source]), operands[1], eqn, swapped=False)
    if product and (y := primitives.apply_rule(_dot, eqn, operands)) is not None:
        return y
    result = plainly(eqn, list(map(untapped, operands)))
    # What is looked up or computed from a weight is an activation, and so loses the tap.
    moved = isinstance(source, Tapped) and eqn.primitive.name != "rev"
    if not moved or not (views := rearrange(eqn, source.view)):
        return result
    results = result if eqn.primitive.multiple_results else [result]
    matrices = _follow_matrices(eqn, source, operands[1:], views)
    tapped = [Tapped(*parts, source.tap) for parts in zip(results, matrices, views, strict=True)]
    return tapped if eqn.primitive.multiple_results else tapped[0]


def _dot(eqn: Equation, left: Any, right: Any) -> jax.Array | None:
    product = primitives.product_of(eqn)
    assert product is not None
    if _is_tapped_qarray(right):
        return right.tap.dot(untapped(left), right, product)
    if not _is_tapped_qarray(left):
        return None
    x = untapped(right)
    y = left.tap.dot(x, left, product._replace(dims=product.dims.swapped))
    return y.transpose(product.dims.unswap(left.weight.ndim, x.ndim))


def _is_tapped_qarray(x: Any) -> bool:
    return isinstance(x, Tapped) and is_qarray(x.weight)


def _follow_matrices(
    eqn: Equation, source: Tapped, others: Sequence[Any], views: Sequence[View]
) -> list[jax.Array]:
    """Does to the matrix numbers what was done to the weight. XLA never writes the broadcast."""
    if not source.tap.stack:
        return [source.matrix.reshape([1] * aval.ndim) for aval in jaxprs.results_of(eqn)]
    if eqn.primitive.name in ("convert_element_type", "sharding_constraint", "reshard"):
        return [source.matrix]
    # As floats, since a gather may fill with NaN.
    whole = jnp.broadcast_to(source.matrix.astype(jnp.float32), source.weight.shape)
    moved = jaxprs.bind(eqn, [whole, *others])
    matrices = []
    for y, view in zip(moved if eqn.primitive.multiple_results else [moved], views, strict=True):
        same = [bool(axes) and set(axes).isdisjoint(source.tap.stack) for axes in view.axes]
        corner = [min(n, 1) if constant else n for n, constant in zip(y.shape, same, strict=True)]
        y = jax.reshard(y, jax.P()) if is_explicitly_sharded(y) else y
        matrices.append(lax.slice(y, [0] * y.ndim, corner).astype(jnp.int32))
    return matrices
