"""What `fit` does at each product."""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxq._calibration.calibrate import not_finite
from jaxq._calibration.census import Matrix, Piece, pieces_of
from jaxq._calibration.correction import Batch, corrections
from jaxq._calibration.geometry import Geometry
from jaxq._calibration.rows import AsRows, matrix_axes
from jaxq._calibration.statistics import Statistics
from jaxq._calibration.streams import Pair, Stream
from jaxq._formats.format import Format
from jaxq._interpreter.sites import Site
from jaxq._interpreter.weight import Weight
from jaxq._kernels.operations import Dot
from jaxq._models.steps import Step
from jaxq._numerics.blocks import Shape
from jaxq._numerics.hadamard import rotate_activations
from jaxq._numerics.meshes import replicated, row_sharding, with_auto_axes
from jaxq._ops.quantize import fake_quantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, to_array, with_dtype
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.rules import Rule


@dataclasses.dataclass
class _Product:
    site: Site
    weights: Pair
    pieces: list[Piece]
    residual: Stream | None = None


@dataclasses.dataclass
class Fitter:
    """Quantizes each matrix against the inputs that reach it in the quantized model.

    Attributes:
        steps: By leaf.
        geometry: By leaf.
        activations: By leaf, the rule for what it is multiplied by.
        masks: For each batch, its mask or None.
        advance: Called after each matrix.
        unseen: The leaves with a matrix that saw no data.
        unmasked: Those whose rows do not have the mask's shape.
    """

    steps: Mapping[int, Step]
    geometry: Mapping[int, Geometry]
    activations: Mapping[int, Rule | None]
    masks: list[Any]
    advance: Callable[[], None]
    unseen: set[int] = dataclasses.field(default_factory=set)
    unmasked: set[int] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._fitted: dict[Matrix, QArray] = {}
        self._waiting: dict[tuple[Stream, AsRows, bool], list[_Product]]
        self._waiting = collections.defaultdict(list)
        self._rounded: weakref.WeakKeyDictionary[Stream, dict[Any, Stream]]
        self._rounded = weakref.WeakKeyDictionary()

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        inputs, weights = self._with_rounding(site, x, w), Pair(jnp.asarray(w.floats()))
        self._waiting[inputs, AsRows.at(site, w), inputs is not x].append(
            _Product(site, weights, pieces_of(site, w) or [])
        )
        return inputs, weights

    def escaped(self, w: Weight) -> None:
        raise AssertionError("the census leaves out any weight that escapes")

    def residual(self, weights: Pair, stream: Stream) -> None:
        for products in self._waiting.values():
            for product in products:
                product.residual = stream if product.weights is weights else product.residual

    def settle(self) -> None:
        while self._waiting:
            x, as_rows, is_rounded = key = next(iter(self._waiting))
            self._fit(x, as_rows, is_rounded, self._waiting.pop(key))

    def result(self, leaf: int) -> QArray:
        value, stack = self.steps[leaf].leaf.value, self.geometry[leaf].stack
        parts = [self._fitted.pop((leaf, m)) for m in range(self.geometry[leaf].matrices)]
        sharding = _mesh_sharding(value)

        def joined(parts: list[Any]) -> Any:
            for axis in reversed(stack):
                starts = range(0, len(parts), length := value.shape[axis])
                parts = [structure.concatenate(parts[i : i + length], axis) for i in starts]
            return parts[0]

        q = with_auto_axes(
            joined,
            (parts,),
            lambda q: leaf_shardings(q, jax.typeof(leaves_of(parts[0]).data).sharding),
        )
        return q if sharding is None else jax.device_put(q, leaf_shardings(q, sharding))

    def _with_rounding(self, site: Site, x: Stream, w: Weight) -> Stream:
        """As `with_qarrays` will round it. Joined weights go by the first of them."""
        origin, rule = w.origins[0], self.activations[w.origins[0].leaf]
        if rule is None or rule.format is None or not isinstance(site.op, Dot) or not x.arrays:
            return x
        size, axes = Format.parse(self.steps[origin.leaf].format or "").rotation, site.op.dims
        pairs = sorted(zip(axes.w_contracted, axes.x_contracted, strict=True))
        rotated = [a for own, a in pairs if size and w.value.shape[own] % size == 0][-1:]
        how = dataclasses.replace(rule, pattern="*"), axes.x_contracted, size, tuple(rotated)
        known = self._rounded.setdefault(x, {})
        if how not in known:
            known[how] = Stream((x.arrays[0], [_rounded(y, *how) for y in x.arrays[1]]))
        return known[how]

    def _fit(self, x: Stream, as_rows: AsRows, is_rounded: bool, products: list[_Product]) -> None:
        def pair(stream: Stream | None, batch: int) -> Any:
            return stream and stream.arrays and (stream.arrays[0][batch], stream.arrays[1][batch])

        axes = [matrix_axes(p.site, p.weights.exact.ndim) for p in products]
        weights = [_as_matrices(p.weights.exact, a) for p, a in zip(products, axes, strict=True)]
        batches = [
            Batch(pair(x, i), [pair(p.residual, i) for p in products], mask)
            for i, mask in enumerate(self.masks)
        ]
        sharding = row_sharding(products[0].weights.exact, weights[0].shape[1])
        hessian, changes = corrections(weights, batches, as_rows, sharding, is_rounded)
        places = collections.defaultdict(list)
        for product, change in zip(products, changes, strict=True):
            for piece in product.pieces:
                places[piece.matrix].append((piece, change))
        leaves, mask = {leaf for leaf, _ in places}, batches[0].mask
        if mask is not None and not as_rows.fits(batches[0].inputs[0].shape, mask.shape):
            self.unmasked |= leaves
        if not jnp.isfinite(hessian).all():
            raise not_finite(self.steps[min(leaves)].leaf.path)
        for matrix, found in places.items():
            if matrix not in self._fitted:
                self._fitted[matrix] = self._quantized(matrix, hessian, found)
                self.advance()
        for product, w, own in zip(products, weights, axes, strict=True):
            for piece in product.pieces:
                w = _with_piece(w, self._fitted[piece.matrix], self._axes(piece.matrix), *piece[1:])
            product.weights.quantized = _shaped_like(product.weights.exact, w, own)

    def _axes(self, matrix: Matrix) -> tuple[Shape, Shape, Shape]:
        geometry = self.geometry[matrix[0]]
        return geometry.stack, geometry.axes, geometry.channels

    def _quantized(
        self, matrix: Matrix, hessians: jax.Array, found: list[tuple[Piece, jax.Array]]
    ) -> QArray:
        step, axes = self.steps[matrix[0]], self._axes(matrix)
        value, first = step.leaf.value, found[0][0]
        place = np.unravel_index(matrix[1], [value.shape[a] for a in axes[0]])
        for axis, index in zip(axes[0], place, strict=True):
            value = _layer(value, axis, int(index))
        value = jnp.asarray(value)
        target = floats = _as_matrices(value, axes)
        for piece, change in found:
            target = _corrected(target, floats, change, *piece[1:])
        hessian = _reordered(hessians, first.entry, first.rows[np.argsort(first.inputs)])
        if not hessian.any():
            self.unseen.add(matrix[0])
        unused = jnp.zeros(())
        seen = Statistics(value.shape, axes[1], axes[0], unused, unused, unused, hessian)
        leaf = dataclasses.replace(step.leaf, value=_shaped_like(value, target, axes, "float32"))
        return with_dtype(
            dataclasses.replace(step, leaf=leaf, statistics=seen).apply(), value.dtype
        )


def _mesh_sharding(x: Any) -> NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _layer(x: Any, axis: int, index: int) -> Any:
    """Only this much leaves the host, or the disk."""
    if isinstance(x, np.ndarray):
        return x.take([index], axis)
    return jax.lax.dynamic_slice_in_dim(x, index, 1, axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _rounded(x: jax.Array, rule: Rule, axes: Shape, size: int, rotated: Shape) -> jax.Array:
    def turned(x: jax.Array) -> jax.Array:
        return rotate_activations(x, size, rotated[0]) if rotated else x

    def rounded(x: jax.Array) -> jax.Array:
        options = {"axis": axes, "scaling": rule.scaling, "rounding": rule.rounding}
        return turned(fake_quantize(turned(x), rule.format or "", **options))

    return with_auto_axes(rounded, (x,), lambda _: jax.typeof(x).sharding)


@functools.partial(jax.jit, static_argnums=1)
def _as_matrices(w: jax.Array, axes: tuple[Shape, ...]) -> jax.Array:
    sizes = [math.prod(w.shape[a] for a in group) for group in axes]
    return replicated(w).astype(jnp.float32).transpose(sum(axes, ())).reshape(sizes)


def _shaped_like(
    like: jax.Array, w: jax.Array, axes: tuple[Shape, ...], dtype: Any = None
) -> jax.Array:
    """Undoes `_as_matrices`."""
    order = sum(axes, ())
    w = w.reshape([like.shape[a] for a in order]).transpose(np.argsort(order))
    return jax.device_put(w.astype(dtype or like.dtype), _mesh_sharding(like))


@jax.jit
def _corrected(target: Any, floats: Any, change: Any, entry: Any, *places: Any) -> jax.Array:
    rows, columns, inputs, outputs = places
    own = 0, inputs[:, None], outputs
    return target.at[own].set(floats[own] + change[entry, rows[:, None], columns])


@functools.partial(jax.jit, static_argnums=2)
def _with_piece(w: Any, q: QArray, axes: Any, entry: Any, *places: Any) -> jax.Array:
    rows, columns, inputs, outputs = places
    values = _as_matrices(to_array(q), axes)[0, inputs[:, None], outputs]
    return w.at[entry, rows[:, None], columns].set(values)


@jax.jit
def _reordered(hessians: jax.Array, entry: Any, rows: Any) -> jax.Array:
    return hessians[entry][rows][:, rows]
