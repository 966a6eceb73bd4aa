"""What `fit` does at each product."""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxq._calibration.calibrate import not_finite
from jaxq._calibration.census import Matrix, Piece, pieces_of
from jaxq._calibration.correction import Batch, Moments, corrections, moments_of
from jaxq._calibration.geometry import Geometry
from jaxq._calibration.gptq import Matrices
from jaxq._calibration.held_out import Rows
from jaxq._calibration.rows import AsRows, matrix_axes
from jaxq._calibration.statistics import Statistics
from jaxq._calibration.streams import Pair, Stream
from jaxq._interpreter.sites import Handler, Multiply, Site
from jaxq._interpreter.survey import Findings
from jaxq._interpreter.weight import Weight
from jaxq._models.activation_scales import rounded_floats
from jaxq._models.activations import RoundActivations, Setting
from jaxq._models.steps import Step
from jaxq._numerics.blocks import Shape
from jaxq._numerics.meshes import replicated, row_sharding, with_auto_axes
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of, to_array, with_dtype
from jaxq._qarray.sharding import leaf_shardings
from jaxq._trees.rules import Rule


class Fits(NamedTuple):
    """One weight or matrix, quantized in two ways."""

    in_turn: Any
    one_pass: Any


class Serving:
    """What `with_qarrays` will do with each weight's activations, by the planned tree's survey."""

    def __init__(self, rules: Mapping[int, Rule], findings: Mapping[int, Findings]) -> None:
        self.rules = rules
        uses = [(leaf, use) for leaf, found in findings.items() for use in found.products]
        self._rotations = {(leaf, use.site.op): use.rotated for leaf, use in uses}
        # Joined to a weight whose activations have another rule.
        self.mixed = {leaf for leaf, use in uses if len({*map(rules.get, use.joined)}) > 1}

    def handler(self, leaves: int) -> Handler:
        settings = tuple(Setting("", self.rules.get(i)) for i in range(leaves))
        return RoundActivations(Multiply(), settings, False)

    def how(self, site: Site, leaf: int) -> tuple[Any, ...] | None:
        """The arguments of `rounded_floats` besides the activations, if they are rounded."""
        if leaf not in self.rules or not site.contracted:
            return None
        return site.op, self.rules[leaf], self._rotations.get((leaf, site.op))

    def rounded(self, site: Site, x: jax.Array, leaf: int) -> jax.Array:
        how = jnp.issubdtype(x.dtype, jnp.floating) and self.how(site, leaf)
        return _rounded(x, *how) if how else x


@dataclasses.dataclass
class _Product:
    site: Site
    weights: Pair
    pieces: list[Piece]
    residual: Stream | None = None


@dataclasses.dataclass
class Fitter:
    """Quantizes each matrix against the inputs that reach it in the quantized model.

    It also gives each one pass of GPTQ, on those of the float model, to be compared with.

    Attributes:
        steps: By leaf.
        geometry: By leaf.
        serving: How activations will be rounded.
        rows: Those to fit to, and those that tune the fit.
        advance: Called after each matrix.
        unseen: The leaves with a matrix that saw no data.
    """

    steps: Sequence[Step]
    geometry: Mapping[int, Geometry]
    serving: Serving
    rows: tuple[Rows, Rows]
    advance: Callable[[], None]
    unseen: set[int] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._fitted: dict[Matrix, Fits] = {}
        self._waiting: dict[tuple[Stream, Stream, AsRows], list[_Product]]
        self._waiting = collections.defaultdict(list)
        self._rounded: weakref.WeakKeyDictionary[Stream, dict[Any, Stream]]
        self._rounded = weakref.WeakKeyDictionary()

    def product(self, site: Site, x: Stream, w: Weight) -> tuple[Stream, Pair]:
        inputs, weights = self._with_rounding(site, x, w), Pair(jnp.asarray(w.floats()))
        self._waiting[x, inputs, AsRows.at(site, w)].append(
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
            key = next(iter(self._waiting))
            self._fit(*key, self._waiting.pop(key))

    def result(self, leaf: int) -> Fits:
        fits = [self._fitted.pop((leaf, m)) for m in range(self.geometry[leaf].matrices)]
        step, stack = self.steps[leaf], self.geometry[leaf].stack
        return Fits(*(_stacked(step, stack, list(parts)) for parts in zip(*fits, strict=True)))

    def _with_rounding(self, site: Site, x: Stream, w: Weight) -> Stream:
        if (how := self.serving.how(site, w.leaves[0])) is None or not x.arrays:
            return x
        known = self._rounded.setdefault(x, {})
        if how not in known:
            rounded = [self.serving.rounded(site, y, w.leaves[0]) for y in x.arrays[1]]
            known[how] = Stream((x.arrays[0], rounded))
        return known[how]

    def _fit(self, x: Stream, rounded: Stream, as_rows: AsRows, products: list[_Product]) -> None:
        def pair(stream: Stream | None, batch: int) -> Any:
            return stream and stream.arrays and (stream.arrays[0][batch], stream.arrays[1][batch])

        def batch(i: int) -> Batch:
            residuals, padding = [pair(p.residual, i) for p in products], pair(x.padding, i)
            return Batch(pair(x, i), pair(rounded, i)[1], residuals, padding)

        axes = [matrix_axes(p.site, p.weights.exact.ndim) for p in products]
        weights = [_as_matrices(p.weights.exact, a) for p, a in zip(products, axes, strict=True)]
        sharding = row_sharding(products[0].weights.exact, weights[0].shape[1])
        fitting, tuning = (
            moments_of(weights, map(batch, rows.batches), rows.part, as_rows, sharding)
            for rows in self.rows
        )
        hessian, changes = corrections(fitting, tuning)
        exact = replicated(fitting.exact + tuning.exact)
        del fitting, tuning
        places = collections.defaultdict(list)
        for product, change in zip(products, changes, strict=True):
            for piece in product.pieces:
                places[piece.matrix].append((piece, change))
        if not (jnp.isfinite(hessian).all() and jnp.isfinite(exact).all()):
            raise not_finite(self.steps[min(places)[0]].leaf.path)
        for matrix, found in places.items():
            if matrix not in self._fitted:
                self._fitted[matrix] = self._quantized(matrix, Fits(hessian, exact), found)
                self.advance()
        for product, w, own in zip(products, weights, axes, strict=True):
            for piece in product.pieces:
                w = _with_piece(
                    w, self._fitted[piece.matrix].in_turn, self._axes(piece.matrix), *piece[1:]
                )
            product.weights.quantized = _shaped_like(product.weights.exact, w, own)

    def _axes(self, matrix: Matrix) -> tuple[Shape, Shape, Shape]:
        geometry = self.geometry[matrix[0]]
        return geometry.stack, geometry.axes, geometry.channels

    def _quantized(
        self, matrix: Matrix, hessians: Fits, found: list[tuple[Piece, jax.Array]]
    ) -> Fits:
        step, axes, first = self.steps[matrix[0]], self._axes(matrix), found[0][0]
        value = _matrix_of(step, axes[0], matrix[1])
        target = floats = _as_matrices(value, axes)
        for piece, change in found:
            target = _corrected(target, floats, change, *piece[1:])
        order = first.rows[np.argsort(first.inputs)]
        hessians = Fits(*(_reordered(each, first.entry, order) for each in hessians))
        if not hessians.one_pass.any():
            self.unseen.add(matrix[0])
        geometry, target = self.geometry[matrix[0]], _shaped_like(value, target, axes, "float32")
        return _both(step.holding(value), geometry, target, hessians)


def fitted_at_once(step: Step, geometry: Geometry, seen: Sequence[Statistics]) -> Fits:
    """A weight that cannot be fitted in turn, from its inputs in the fitting and tuning rows.

    Their Hessians may be of the inputs and the rounded ones together, as `Recorder` makes them.
    """
    value, length = jnp.asarray(step.leaf.value), geometry.inputs
    matrices = Matrices(value.shape, geometry.stack, geometry.axes, geometry.groups)
    w = matrices.of(replicated(value).astype(jnp.float32))

    def moments(seen: Statistics) -> Moments:
        sums = replicated(seen.second_moments) * seen.count[..., None, None]
        sums = sums.reshape(-1, *sums.shape[-2:])
        exact, hessian = sums[:, :length, :length], sums[:, -length:, -length:]
        errors = jnp.matmul(sums[:, -length:, :length] - hessian, w, precision="highest")
        return Moments(exact, hessian, [errors])

    fitting, tuning = map(moments, seen)
    hessian, (change,) = corrections(fitting, tuning)
    target = jax.device_put(matrices.back(w + change), _mesh_sharding(value))
    return _both(step, geometry, target, Fits(hessian, fitting.exact + tuning.exact))


def _both(step: Step, geometry: Geometry, target: jax.Array, hessians: Fits) -> Fits:
    def gptq(w: Any, hessian: jax.Array) -> QArray:
        unused = jnp.zeros(())
        seen = Statistics(
            w.shape,
            geometry.axes,
            geometry.stack,
            unused,
            unused,
            unused,
            hessian,
            groups=geometry.groups,
        )
        return with_dtype(step.holding(w, statistics=seen).apply(), step.leaf.value.dtype)

    return Fits(*map(gptq, (target, step.leaf.value), hessians))


def rounded_by_matrix(step: Step, geometry: Geometry) -> QArray:
    each = (_matrix_of(step, geometry.stack, m) for m in range(geometry.matrices))
    return _stacked(step, geometry.stack, [step.holding(x).apply() for x in each])


def _matrix_of(step: Step, stack: Shape, index: int) -> jax.Array:
    value = step.leaf.value
    for axis, place in zip(
        stack, np.unravel_index(index, [value.shape[a] for a in stack]), strict=True
    ):
        value = _layer(value, axis, int(place))
    return jnp.asarray(value)


def _stacked(step: Step, stack: Shape, parts: list[Any]) -> QArray:
    value = step.leaf.value

    def joined(parts: list[Any]) -> Any:
        for axis in reversed(stack):
            starts = range(0, len(parts), length := value.shape[axis])
            parts = [structure.concatenate(parts[i : i + length], axis) for i in starts]
        return parts[0]

    q = with_auto_axes(
        joined, (parts,), lambda q: leaf_shardings(q, jax.typeof(leaves_of(parts[0]).data).sharding)
    )
    sharding = _mesh_sharding(value)
    return q if sharding is None else jax.device_put(q, leaf_shardings(q, sharding))


def _mesh_sharding(x: Any) -> NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _layer(x: Any, axis: int, index: int) -> Any:
    """Only this much leaves the host, or the disk."""
    if isinstance(x, np.ndarray):
        return x.take([index], axis)
    return jax.lax.dynamic_slice_in_dim(x, index, 1, axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rounded(x: jax.Array, op: Any, rule: Rule, rotated: Any) -> jax.Array:
    def rounded(x: jax.Array) -> jax.Array:
        return rounded_floats(op, x, rule, rotated)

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
