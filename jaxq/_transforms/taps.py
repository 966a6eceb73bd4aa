"""Weights that carry, through the interpreter, what is to happen at their products.

That is how a model runs on kernels, has its activations quantized, or is calibrated or traced.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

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
        records: Whether it has effects, which `remat` and custom derivatives refuse.
    """

    pallas: bool = False
    stack: Shape = ()
    records: bool = False

    def attach(self, weight: Any) -> "Tapped":
        shape = [n if a in self.stack else 1 for a, n in enumerate(weight.shape)]
        matrix = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return Tapped(weight, matrix, View.whole(0, weight.ndim), self)

    def dot(self, x: Any, w: "Tapped", product: Product) -> jax.Array:
        """`x` times `w`, which holds a QArray."""
        return dot_general(x, w.weight, *product, self.pallas)

    def observe(self, x: jax.Array, w: "Tapped", eqn: Equation, *, swapped: bool) -> None:
        """Called on a recording tap at each product and convolution. `swapped` puts `w` first."""

    def used(self, operation: str, *, quantized: bool) -> None:
        """Called where a QArray ends: in an operation that takes it as it is, or as floats."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Joined(Tap):
    """For weights that were concatenated. Their one product goes as the first's would."""

    taps: tuple[Tap, ...]

    def dot(self, x: Any, w: "Tapped", product: Product) -> jax.Array:
        return self.taps[0].dot(x, w, product)

    def observe(self, x: jax.Array, w: "Tapped", eqn: Equation, *, swapped: bool) -> None:
        for tap in self.taps:
            tap.observe(x, w, eqn, swapped=swapped)

    def used(self, operation: str, *, quantized: bool) -> None:
        for tap in self.taps:
            tap.used(operation, quantized=quantized)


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


def to_floats(values: Sequence[Any], eqn: Equation) -> list[Any]:
    _tell(values, eqn, quantized=False)
    return [dequantize(untapped(x)) for x in values]


def any_recording(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Tapped) and x.tap.records for x in values)


def evaluate(eqn: Equation, operands: list[Any]) -> Any:
    """An array operation with a weight among its operands, tapped or not."""
    if not any(isinstance(x, Tapped) for x in operands):
        result = primitives.on_qarrays(eqn, operands)
        return jaxprs.bind(eqn, to_floats(operands, eqn)) if result is None else result
    product = primitives.product_of(eqn)
    _observe(eqn, operands)
    result = primitives.apply_rule(_dot, eqn, operands) if product else None
    if result is None:
        result = primitives.on_qarrays(eqn, list(map(untapped, operands)))
    # What is looked up or computed from a weight is an activation, and so loses the tap.
    views = rearrange(eqn, [x.view if isinstance(x, Tapped) else None for x in operands])
    if result is None:
        result = jaxprs.bind(eqn, to_floats(operands, eqn))
    elif not views:
        _tell(operands, eqn, quantized=True)
    if not views or eqn.primitive.name == "rev":
        return result
    taps = tuple(dict.fromkeys(x.tap for x in operands if isinstance(x, Tapped)))
    tap = taps[0]
    if len(taps) > 1:
        tap = _Joined(taps=taps, stack=tap.stack, records=tap.records)
    results = result if eqn.primitive.multiple_results else [result]
    matrices = _follow_matrices(eqn, operands, views)
    tapped = [Tapped(*parts, tap) for parts in zip(results, matrices, views, strict=True)]
    return tapped if eqn.primitive.multiple_results else tapped[0]


def _tell(values: Sequence[Any], eqn: Equation, *, quantized: bool) -> None:
    for x in filter(_is_tapped_qarray, values):
        x.tap.used(eqn.primitive.name, quantized=quantized)


def _observe(eqn: Equation, operands: list[Any]) -> None:
    is_dot = primitives.product_of(eqn) is not None
    if is_dot and any_recording(operands[:1]):
        operands[0].tap.observe(*to_floats(operands[1:], eqn), operands[0], eqn, swapped=True)
    if (is_dot or eqn.primitive.name == "conv_general_dilated") and any_recording(operands[1:]):
        operands[1].tap.observe(*to_floats(operands[:1], eqn), operands[1], eqn, swapped=False)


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
    eqn: Equation, operands: Sequence[Any], views: Sequence[View]
) -> list[jax.Array]:
    """Does to the matrix numbers what was done to the weight. XLA never writes the broadcast."""

    def numbers(w: Tapped) -> jax.Array:  # as floats, since a gather may fill with NaN
        return jnp.broadcast_to(w.matrix.astype(jnp.float32), w.weight.shape)

    source = operands[0]
    if not source.tap.stack:
        return [source.matrix.reshape([1] * aval.ndim) for aval in jaxprs.results_of(eqn)]
    if eqn.primitive.name in ("convert_element_type", "sharding_constraint", "reshard"):
        return [source.matrix]
    moved = jaxprs.bind(eqn, [numbers(x) if isinstance(x, Tapped) else x for x in operands])
    matrices = []
    for y, view in zip(moved if eqn.primitive.multiple_results else [moved], views, strict=True):
        same = [bool(axes) and set(axes).isdisjoint(source.tap.stack) for axes in view.axes]
        corner = [min(n, 1) if constant else n for n, constant in zip(y.shape, same, strict=True)]
        y = jax.reshard(y, jax.P()) if is_explicitly_sharded(y) else y
        matrices.append(lax.slice(y, [0] * y.ndim, corner).astype(jnp.int32))
    return matrices
