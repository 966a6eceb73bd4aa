"""From a jaxpr to a graph, as a handler for the interpreter.

Each value is a `Node`, a concrete array, or a concrete `Weight`. The interpreter rearranges the
weights and JAX computes the constants, so only what depends on the inputs is translated.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxq import _jax_internals as internals
from jaxq._formats.format import Format
from jaxq._interpreter import low_rank
from jaxq._interpreter.equations import Scope, evaluate, multiply, sites_of
from jaxq._interpreter.primitives import Rearrangement
from jaxq._interpreter.replay import replay, replay_body
from jaxq._interpreter.sites import Event, Handler, Site
from jaxq._interpreter.walk import results_list
from jaxq._interpreter.weight import Weight, is_weight
from jaxq._jax_internals import INLINABLE, Equation
from jaxq._kernels.operations import Conv, Dimensions, Dot
from jaxq._models.activations import RoundActivations
from jaxq._ops.matmul import without_transform
from jaxq._qarray import lossless
from jaxq._qarray.qarray import as_floats, float_type, is_qarray, split, transforms_of
from jaxq._qarray.transforms import LowRank, Transform
from jaxq._runtimes import control_flow, products
from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import Graph, Node, Unsupported
from jaxq._runtimes.matrices import decoded
from jaxq._runtimes.primitives import ROWS, held_as
from jaxq._runtimes.products import Packed, Rounding
from jaxq._runtimes.runtime import Runtime
from jaxq._runtimes.traced import Traced

_SMALL = 1024  # entries. Such a weight is not worth decoding, nor such a constant broadcasting
_LARGE = 1 << 16  # entries. Such a mask or bias is computed in the file, and not stored there
_NEVER_FOLDED = ("new_ref", "platform_index")
_ON_POSITIONS = {"iota", "add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"}

# A product with a plain weight. Its operands are the activations, and the leaves of the weight and
# of any static range.
_product_p = core.Primitive("runtime_product")
_product_p.def_abstract_eval(lambda *_, result, **__: jax.core.ShapedArray(*result))


@dataclasses.dataclass(frozen=True)
class _Marker(Handler):
    """Moves a weight's transforms onto its activations, and leaves the rest as `_product_p`."""

    def product(self, site: Site, x: Any, w: Weight, format: Any = None, bounds: Any = None) -> Any:
        def marked(op: Dot | Conv, x: jax.Array, q: Any, **_: Any) -> jax.Array:
            if is_qarray(q) and (y := without_transform(op, x, q, marked, None)) is not None:
                return y
            leaves, tree = jax.tree.flatten((q, bounds))
            result = op.result_shape(x.shape, q.shape), op.dtype
            params = {"op": op, "origins": w.leaves, "format": format, "tree": tree}
            return _product_p.bind(x, *leaves, result=result, **params)

        return marked(site.op, x, w.value)


@dataclasses.dataclass(frozen=True)
class _RoundingMarker(RoundActivations):
    def labels(self, index: int, ndim: int) -> dict[str, np.ndarray]:
        """Smoothing factors are concrete here, and have been compared with the calibration's."""
        return {k: x for k, x in super().labels(index, ndim).items() if k != "input_scale"}

    def _rounded_product(self, site: Site, x: jax.Array, w: Weight, leaves: Sequence[int]) -> Any:
        format = rule.format if (rule := self.settings[leaves[0]].rule) else None
        bounds = self._bounds(site, x, w, leaves) if format and self.is_static else None
        return _Marker().product(site, x, w, format, bounds)


class FrontEnd(Handler):
    """Translates one model.

    Attributes:
        in_floats: The weights of which some part is stored as floats.
    """

    def __init__(self, runtime: Runtime, model: Traced) -> None:
        self._runtime, self._model, self.in_floats = runtime, model, set[int]()
        self._paths = [leaf.path or "the tree" for leaf in model.weights]
        self._marker: Handler = _Marker()
        if model.settings:
            self._marker = _RoundingMarker(self._marker, model.settings, model.is_static)
        self._has_symbols, self._line = False, "an unknown line"
        self._rows: dict[str, Any] = ROWS | {
            "dot_general": lambda _, x, y, dimension_numbers, **__: products.dot(
                runtime, x, y, Dimensions.of(dimension_numbers)
            ),
            "conv_general_dilated": functools.partial(products.convolution, runtime),
            **{
                f"reduce_window_{kind}": functools.partial(products.pool, runtime, kind)
                for kind in ("sum", "max", "min")
            },
        }

    def graph(self) -> Graph:
        """Inputs and outputs that are 16-bit floats become float32."""
        jaxpr, fixed = self._model.jaxpr, self._model.fixed(self)

        def in_file(dtype: np.dtype) -> np.dtype:
            return held_as(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype

        types = jaxpr.in_avals[len(fixed) :]
        self._has_symbols = not g.is_static(*(n for x in types for n in x.shape))
        try:
            inputs = tuple(g.parameter(x.shape, in_file(x.dtype)) for x in types)
            held = [g.cast(x, held_as(x.dtype)) for x in inputs]
        except Unsupported as error:
            raise Unsupported(
                f"an input cannot be exported, as {error}; pass floats of up to 32 bits, integers "
                "or booleans"
            ) from None
        results = replay(jaxpr, [*fixed, *held], self)
        self._model.check_state(results, lambda y: isinstance(y, Node))
        ys = list(map(self.node, results[: self._model.output_count]))
        for node in Graph(inputs, tuple(ys)).all_nodes():
            if node.op == "Refused":
                raise Unsupported(node.options["message"])
        pairs = zip(ys, jaxpr.out_avals, strict=False)
        return Graph(inputs, tuple(g.cast(y, in_file(like.dtype)) for y, like in pairs))

    def labels(self, leaf: int, ndim: int) -> dict[str, Any]:
        return self._marker.labels(leaf, ndim)

    def move(self, eqn: Equation, row: Rearrangement, moved: Sequence[Weight], others: Any) -> Any:
        if not all(w.is_packed for w in moved):
            return None
        try:
            return row.on_qarrays(lossless, eqn, [w.value for w in moved], others)
        except lossless.LossyError:
            return None

    def note(self, event: Event, w: Weight, eqn: Equation) -> None:
        self.in_floats.update(w.leaves if event == "dequantized" else ())

    def rule(self, eqn: Equation) -> Callable[..., Any]:
        return self._equation

    def bind(self, eqn: Equation, operands: Sequence[Any]) -> Any:
        return self._equation(eqn, Scope(self), *operands)

    def node(self, x: Any) -> Node:
        if isinstance(x, Node):
            return x
        if is_weight(x) and x.is_packed and x.value.size > _SMALL:
            return self._decoded(x.value, x.leaves)
        if is_weight(x):
            self.in_floats.update(x.leaves)
            x = x.floats()
        dtype = held_as(jax.typeof(x).dtype)
        x = np.asarray(x).astype(dtype, copy=False)
        if x.size > _SMALL and x.flat[0] == x.flat[-1] and (x == x.flat[0]).all():
            return g.expand(g.constant(x.flat[0]), x.shape)
        return g.constant(x)

    def traced(self, fn: Callable[..., Any], *values: Any, scope: Scope | None = None) -> list[Any]:
        """The leaves of `fn(*values)`, which is written in JAX."""

        def type_of(x: Any) -> Any:
            x = float_type(x.value) if is_weight(x) else x
            return jax.ShapeDtypeStruct(x.shape, x.dtype)

        return replay_body(jax.make_jaxpr(fn)(*map(type_of, values)), scope or Scope(self), *values)

    def _equation(self, eqn: Equation, scope: Scope, *operands: Any) -> Any:
        outer, self._line = self._line, internals.user_line(eqn) or self._line
        name = "a product" if eqn.primitive is _product_p else eqn.primitive.name
        try:
            results = self._results(eqn, scope, operands)
        except Unsupported as error:  # it is raised only if an output needs this
            message = (
                f"{name} at {self._line} cannot be exported to {self._runtime.name}, as {error}"
            )
            message += "; compute it outside the function, or in another way" * (
                ";" not in str(error)
            )
            if not all(
                isinstance(x.aval, jax.core.ShapedArray) for x in (*eqn.invars, *eqn.outvars)
            ):
                raise Unsupported(message) from None  # a write to a reference has no result
            types = internals.results_of(eqn)
            results = [g.make("Refused", [], y.shape, g.FLOAT, message=message) for y in types]
        finally:
            self._line = outer
        return results if eqn.primitive.multiple_results else results[0]

    def _results(self, eqn: Equation, scope: Scope, operands: Sequence[Any]) -> list[Any]:
        name, nodes = eqn.primitive.name, [x for x in operands if isinstance(x, Node)]
        is_followed = scope.position in scope.facts.followed or any(map(is_weight, operands))
        is_known = not nodes and not self._is_symbolic(eqn) and not eqn.effects
        if eqn.primitive is _product_p and not any(x.op == "Refused" for x in nodes):
            return [self._product(*operands, **eqn.params)]
        if is_known and not is_followed and name not in _NEVER_FOLDED and not _grows(eqn):
            return results_list(eqn, internals.bind(eqn, operands))
        if name in INLINABLE:
            return replay_body(internals.body_of(eqn), scope, *operands)
        if name in control_flow.ROWS:
            return control_flow.ROWS[name](self, eqn, scope, *operands)
        if name == "optimization_barrier":
            return list(operands)
        if refused := [x for x in nodes if x.op == "Refused"]:
            types = internals.results_of(eqn)
            return [g.make("Refused", [], y.shape, g.FLOAT, **refused[0].options) for y in types]
        sites = sites_of(eqn, operands)
        if is_known and (scope.position in scope.facts.low_rank.steps or not sites):
            return results_list(eqn, evaluate(eqn, scope, *operands, otherwise=self._translated))
        operands = low_rank.formed(eqn, operands)
        if name == "ragged_dot_general":
            return self.traced(functools.partial(_by_expert, eqn), *operands, scope=scope)
        if sites and isinstance(sites[0].op, Dot | Conv):
            return self._marked(sites[0], scope, operands)
        return results_list(eqn, self._translated(eqn, scope, *operands))

    def _is_symbolic(self, eqn: Equation) -> bool:
        if not self._has_symbols:
            return False
        lengths = [n for y in internals.results_of(eqn) for n in getattr(y, "shape", ())]
        has_body = bool(internals.bodies_of(eqn))
        return has_body or not g.is_static(*lengths, *jax.tree.leaves(eqn.params))

    def _translated(self, eqn: Equation, _: Scope, *operands: Any) -> Any:
        if not eqn.outvars:  # as when it prints
            return []
        if eqn.primitive.name in ("quantized_product", "exportable", "quantize_cache"):
            raise Unsupported("it works on a QArray that is not in the tree; put weights there")
        if (row := self._rows.get(eqn.primitive.name)) is None:
            raise Unsupported("jaxq has no translation of it")
        result = internals.result_of(eqn)
        dtype = held_as(result.dtype)
        if 0 in result.shape and not eqn.primitive.multiple_results:
            return g.expand(g.constant(0, dtype), result.shape)
        if eqn.primitive.name == "gather" and (moved := _row_transforms(eqn, w := operands[0])):
            rows = row(
                result,
                self.node(w.holding(split(w.value)[0])),
                self.node(operands[1]),
                **eqn.params,
            )
            flat = g.merged(rows, range(rows.ndim - 1), [rows.ndim - 1])
            return g.reshape(self.traced(functools.partial(_restored, moved), flat)[0], rows.shape)
        y = row(result, *map(self.node, operands), **eqn.params)
        return y[0] if isinstance(y, list) and not eqn.primitive.multiple_results else y

    def _decoded(self, q: Any, origins: Sequence[int]) -> Node:
        plain, transforms = split(q)
        stored = decoded(plain, {i: self._paths[i] for i in origins})
        return self.traced(functools.partial(_restored, transforms), stored)[0]

    def _marked(self, site: Site, scope: Scope, operands: Sequence[Any]) -> list[Any]:
        """The interpreter's own product, down to `_product_p`."""
        w, scope = operands[site.side], scope._replace(handler=self._marker)

        def product(x: jax.Array) -> jax.Array:
            return multiply(scope, site, [x, w] if site.side else [w, x])

        return self.traced(product, self.node(operands[1 - site.side]))

    def _product(
        self, x: Any, *leaves: Any, op: Any, origins: Any, format: Any, **params: Any
    ) -> Node:
        q, bounds = params["tree"].unflatten(leaves)
        rounding = format and Rounding(Format.parse(format), jax.tree.map(np.asarray, bounds))
        if is_qarray(q) and not transforms_of(q):
            w: Any = Packed(q, {i: self._paths[i] for i in origins})
        else:
            w = self._decoded(q, origins) if is_qarray(q) else self.node(as_floats(q))
        if isinstance(op, Dot):
            return products.dot(self._runtime, self.node(x), w, op.dims, rounding)
        result = g.parameter(*params["result"])
        return products.convolution(
            self._runtime, result, self.node(x), w, rounding, **dict(op.params)
        )


def _grows(eqn: Equation) -> bool:
    """Whether it may make a large array from small ones, as from positions."""
    size = max((getattr(y, "size", 0) for y in internals.results_of(eqn)), default=0)
    if size < _LARGE or eqn.primitive.name in INLINABLE:
        return size >= _LARGE
    is_outer = all(internals.operand_of(eqn, i).size < size for i in range(len(eqn.invars)))
    is_held = internals.result_of(eqn).dtype in (bool, "int32", "float32", "bfloat16", "float16")
    return is_outer and is_held and eqn.primitive.name in _ON_POSITIONS


def _restored(transforms: Sequence[Transform], x: jax.Array) -> jax.Array:
    """As `to_floats`, without the barriers and bit operations that make that exact."""
    for transform in reversed(transforms):
        is_product = transform.computes and not isinstance(transform, LowRank)
        x = transform.apply(x) if is_product else transform.to_floats(x)
    return x


def _row_transforms(eqn: Equation, w: Any) -> list[Any] | None:
    """For a lookup, those of the table on [rows, width], if each acts on every row alike."""
    numbers, result = eqn.params["dimension_numbers"], internals.result_of(eqn)
    if not is_weight(w) or w.value.ndim != 2 or numbers.offset_dims != (result.ndim - 1,):
        return None
    if eqn.params["slice_sizes"] != (
        shape := (1, w.value.shape[1])
    ) or numbers.collapsed_slice_dims != (0,):
        return None
    op = Dot(Dimensions((1,), (1,)), None, g.FLOAT)
    moved = [transform.on_inputs(op, shape, 2) for transform in transforms_of(w.value)]
    return moved if all(moved) else None


def _by_expert(eqn: Equation, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """Every expert meets every row, as neither runtime has a ragged product."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    is_plain = numbers.dot_dimension_numbers == (((1,), (1,)), ((), ())) and x.ndim == 2
    if not is_plain or tuple(numbers.rhs_group_dimensions) != (0,):
        raise Unsupported("its axes are not those of lax.ragged_dot")
    ends, rows = jnp.cumsum(sizes)[:, None], lax.iota(sizes.dtype, x.shape[0])
    is_own = (ends - sizes[:, None] <= rows) & (rows < ends)
    return jnp.einsum("etk,ekn->etn", jnp.where(is_own[..., None], x, 0), w).sum(0)
