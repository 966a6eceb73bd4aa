"""The graph between the front end and the writers, and builders that keep it in a normal form.

Operators have ONNX's names where it has them. Equal nodes are one object. Transpositions and
broadcasts move past elementwise operators, so they cancel, and do not hide a pattern.
"""

import collections
import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Shape = tuple[Any, ...]  # lengths may be symbolic
# For each axis of a view, the axis that it shows, or None for a new one of length 1.
ViewAxes = Sequence[int | None]

FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype(bool)
COMPARISONS = {"Equal", "Less", "LessOrEqual"}
ELEMENTWISE = {
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Exp", "Log", "Sqrt", "Rsqrt", "Sin", "Cos"),
    *("Tanh", "Sigmoid", "Erf", "Relu", "Gelu", "Not", "Cast", "And", "Or", "Where"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", *COMPARISONS),
}
# The rows do this arithmetic on indices, which are often constants.
_FOLDED: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum},
    **{"Cast": np.asarray, "Equal": np.equal, "And": np.logical_and, "Where": np.where},
}
_MOST_FOLDED = 1 << 14  # entries


class Unsupported(ValueError):
    """What a runtime cannot hold, or would run wrongly."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value. Floats are always float32."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    options: Mapping[str, Any]
    depth: int = 0  # the operators on the longest path to it
    value: Any = None  # a constant's

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def scalar(self) -> Any:
        """A constant's only entry, or None."""
        return self.value.item() if self.op == "Constant" and self.value.size == 1 else None

    def but(self, *inputs: "Node", **options: Any) -> "Node":
        """The same operator, on other inputs if any are given, and with these options changed."""
        options = {"dtype": self.dtype, **self.options, **options}
        return make(self.op, inputs or self.inputs, self.shape, **options)

    def __add__(self, other: Any) -> "Node":
        return each("Add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return each("Sub", self, other)

    def __mul__(self, other: Any) -> "Node":
        return each("Mul", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return each("Div", self, other)

    def __neg__(self) -> "Node":
        return each("Neg", self)


_NODES = weakref.WeakValueDictionary[Any, Node]()


def make(
    op: str, inputs: Sequence[Node], shape: Sequence[Any], dtype: Any = None, **options: Any
) -> Node:
    """The dtype is that of the first input unless it is given."""
    fields = op, tuple(inputs), tuple(shape), np.dtype(inputs[0].dtype if dtype is None else dtype)
    key = *fields, *sorted(options.items())
    depth = 1 + max((x.depth for x in inputs), default=0)
    return _NODES.setdefault(key, Node(*fields, options, depth))


def digest(x: np.ndarray) -> tuple[Any, ...]:
    data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return x.shape, x.dtype, hashlib.sha256(data.data).digest()


def constant(value: Any, dtype: Any = None) -> Node:
    x = np.asarray(value, dtype)
    return _NODES.setdefault(digest(x), Node("Constant", (), x.shape, x.dtype, {}, value=x))


def parameter(shape: Shape, dtype: np.dtype) -> Node:
    return Node("Parameter", (), tuple(shape), dtype, {})


def results(node: Node, like: Sequence[Any]) -> list[Node]:
    """Those of an operator that has several."""
    return [make("Result", [node], y.shape, y.dtype, index=i) for i, y in enumerate(like)]


def is_static(*lengths: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, lengths))


def length_of(n: Any) -> Node:
    return constant(n, INT) if is_static(n) else make("Dim", [], (), INT, length=n)


def iota(length: Any, axis: int = 0, ndim: int = 1) -> Node:
    is_known = is_static(length)
    x = constant(np.arange(length), INT) if is_known else make("Iota", [], [length], INT)
    return view(x, [0 if a == axis else None for a in range(ndim)])


def long_axes(shape: Shape) -> list[int]:
    return [a for a, n in enumerate(shape) if n != 1]


def unviewed(x: Node) -> tuple[Node, ViewAxes]:
    return (x.inputs[0], x.options["axes"]) if x.op == "View" else (x, range(x.ndim))


def keeps_order(x: Node, axes: ViewAxes) -> bool:
    return [a for a in axes if a is not None and x.shape[a] != 1] == long_axes(x.shape)


def view(x: Node, axes: ViewAxes) -> Node:
    """Transposes, and adds or drops axes of length 1."""
    shape = tuple(1 if a is None else x.shape[a] for a in axes)
    if x.op == "Expand":
        return expand(view(x.inputs[0], axes), shape)
    x, inner = unviewed(x)
    axes = tuple(None if a is None else inner[a] for a in axes)
    if shape == x.shape and keeps_order(x, axes):
        return x
    if x.op == "Constant":
        return constant(x.value.transpose(permutation(axes, x.ndim)).reshape(shape))
    return make("View", [x], shape, axes=axes)


def permutation(axes: ViewAxes, ndim: int) -> list[int]:
    """The transposition in a view."""
    return [*(a for a in axes if a is not None), *(a for a in range(ndim) if a not in axes)]


def inverse(axes: ViewAxes, ndim: int) -> list[int | None]:
    return [list(axes).index(a) if a in axes else None for a in range(ndim)]


def reshape(x: Node, shape: Sequence[Any]) -> Node:
    old, new = long_axes(x.shape), long_axes(shape := tuple(shape))
    if [x.shape[a] for a in old] == [shape[a] for a in new]:
        return view(x, [old[new.index(a)] if a in new else None for a in range(len(shape))])
    if x.op == "Constant":
        return constant(x.value.reshape(shape))
    if x.op == "Reshape" or (x.op == "View" and keeps_order(*unviewed(x))):
        return reshape(x.inputs[0], shape)
    return make("Reshape", [x], shape)


def merged(x: Node, *groups: Sequence[int]) -> Node:
    """With one axis for each group of its axes."""
    lengths = [math.prod(x.shape[a] for a in group) for group in groups]
    return reshape(view(x, [a for group in groups for a in group]), lengths)


def expand(x: Node, shape: Sequence[Any]) -> Node:
    x = _padded(unexpanded(x), len(shape))
    return x if x.shape == tuple(shape) else make("Expand", [x], shape)


def unexpanded(x: Node) -> Node:
    """The smallest node that broadcasts to `x`."""
    if x.op != "Constant" or x.value.size < 2:
        return x.inputs[0] if x.op == "Expand" else x
    value = x.value
    for axis in long_axes(x.shape):
        first = value.take([0], axis)
        if (value.take([1], axis) == first).all() and (value == first).all():
            value = first
    return x if value is x.value else constant(value)


def _padded(x: Node, ndim: int) -> Node:
    return view(x, [*[None] * (ndim - x.ndim), *range(x.ndim)])


def _broadcast_shape(xs: Sequence[Node]) -> Shape:
    by_axis = zip(*(x.shape for x in xs), strict=True)
    return tuple(next((n for n in lengths if n != 1), 1) for lengths in by_axis)


def each(op: str, *operands: Any, dtype: Any = None, **options: Any) -> Node:
    """An elementwise operator, which broadcasts. A number takes the dtype of the last node."""
    nodes = [x for x in operands if isinstance(x, Node)]
    xs = [x if isinstance(x, Node) else constant(x, nodes[-1].dtype) for x in operands]
    xs = [_padded(x, max(x.ndim for x in xs)) for x in xs]
    dtype = np.dtype(dtype or (BOOL if op in COMPARISONS else xs[-1].dtype))
    return expand(_each(op, list(map(unexpanded, xs)), dtype, options), _broadcast_shape(xs))


def _each(op: str, xs: list[Node], dtype: np.dtype, options: Mapping[str, Any]) -> Node:
    shape = _broadcast_shape(xs)
    if op in _FOLDED and all(x.op == "Constant" for x in xs) and math.prod(shape) <= _MOST_FOLDED:
        return constant(_FOLDED[op](*(x.value for x in xs)), dtype)
    if (simpler := _simplified(op, xs, dtype)) is not None:
        return simpler
    # A residual sum takes the layout of the layer before it.
    largest = max(xs, key=lambda x: (x.op != "Constant", len(long_axes(x.shape)), x.depth))
    if largest.op == "View":
        base, axes = unviewed(largest)
        spare = [a for a in range(base.ndim) if a not in axes]
        axes = [
            spare.pop() if a is None and n != 1 and spare else a
            for a, n in zip(axes, shape, strict=True)
        ]
        if all(axes[a] is not None for a in long_axes(shape)):
            inner = [view(x, inverse(axes, base.ndim)) for x in xs]
            return view(make(op, inner, _broadcast_shape(inner), dtype, **options), axes)
    return make(op, xs, shape, dtype, **options)


def _simplified(op: str, xs: list[Node], dtype: np.dtype) -> Node | None:
    if op == "Cast" and xs[0].dtype == dtype:
        return xs[0]
    if op == "Where" and xs[0].scalar is not None:
        return xs[1 if xs[0].scalar else 2]
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Max": -np.inf, "And": True}.get(op)
    if neutral is None:
        return None
    for x, other in (xs, xs[::-1])[: 1 if op in ("Sub", "Div") else 2]:
        if other.scalar == neutral:
            return x
        if op == "Max" and other.scalar == 0 and dtype == FLOAT:
            return each("Relu", x)
    return None


def cast(x: Node, dtype: Any) -> Node:
    return each("Cast", x, dtype=np.dtype(dtype).name)


def where(condition: Node, yes: Any, no: Any) -> Node:
    return each("Where", condition, yes, no)


def clip(x: Node, low: Any, high: Any) -> Node:
    return each("Min", each("Max", x, low), high)


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """It keeps the axes, with length 1."""
    x, shown = unviewed(x)
    inner = {shown[a] for a in axes} & {*long_axes(x.shape)}
    shape = [1 if a in inner else n for a, n in enumerate(x.shape)]
    reduced = tuple(a for a in range(x.ndim) if a in inner)
    return view(make(op, [x], shape, axes=reduced) if inner else x, shown)


def resized(shape: Shape, axis: int, *lengths: Any) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def cut(x: Node, axis: int, start: Any, length: Any, stride: int = 1) -> Node:
    if length == x.shape[axis]:
        return x
    limit = start + (length - 1) * stride + 1
    if x.op == "Constant" and is_static(start, length):
        return constant(x.value.take(range(start, limit, stride), axis))
    shape = resized(x.shape, axis, length)
    return make("Slice", [x], shape, axis=axis, start=start, limit=limit, stride=stride)


def concatenate(xs: Sequence[Node], axis: int) -> Node:
    xs = [x for x in xs if x.shape[axis] != 0]
    shape = resized(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return xs[0] if len(xs) == 1 else make("Concat", xs, shape, axis=axis)


def stack(xs: Sequence[Node], axis: int = 0) -> Node:
    return concatenate([view(x, [*range(axis), None, *range(axis, x.ndim)]) for x in xs], axis)


def take(x: Node, indices: Node, axis: int = 0) -> Node:
    """The indices are within bounds."""
    return make("Gather", [x, indices], resized(x.shape, axis, *indices.shape), axis=axis)


def pad(x: Node, fill: Node, config: Sequence[tuple[Any, Any, int]]) -> Node:
    """As `lax.pad`."""
    for axis, (_, _, interior) in enumerate(config):
        if interior:
            n, split = x.shape[axis], reshape(x, resized(x.shape, axis, x.shape[axis], 1))
            gaps = [(0, interior * (a == axis + 1), 0) for a in range(split.ndim)]
            x = reshape(pad(split, fill, gaps), resized(x.shape, axis, n * (interior + 1)))
            x = cut(x, axis, 0, x.shape[axis] - interior)
    longer = functools.partial(jax.core.max_dim, 0)
    widths = tuple((longer(low), longer(high)) for low, high, _ in config)
    if any(width != (0, 0) for width in widths):
        shape = [n + sum(width) for n, width in zip(x.shape, widths, strict=True)]
        x = make("Pad", [x, fill], shape, widths=widths)
    for axis, (low, high, _) in enumerate(config):
        x = cut(x, axis, longer(-low), x.shape[axis] - longer(-low) - longer(-high))
    return x


class Graph(NamedTuple):
    """A model, a branch or a loop's body. It reads nothing but its inputs and constants."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def nodes(self) -> list[Node]:
        """Those that the outputs need, each after its inputs."""
        order: dict[Node, None] = {}
        pending = list(reversed(self.outputs))
        while pending:
            if missing := [x for x in pending[-1].inputs if x not in order]:
                pending += reversed(missing)
            else:
                order[pending.pop()] = None
        return list(order)

    def all_nodes(self) -> list[Node]:
        """With those of every body."""
        own = self.nodes()
        return own + [y for x in own for g in x.options.get("bodies", ()) for y in g.all_nodes()]

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the caller."""
        users = collections.defaultdict[Node, list[Node | None]](list)
        for node in [*self.nodes(), None]:
            for x in node.inputs if node else self.outputs:
                users[x].append(node)
        return users

    def rewritten(self, step: Callable[[Node, Node], Node | None]) -> "Graph":
        """`step(node, original)` sees each node on its new inputs, and may give another."""
        new: dict[Node, Node] = {}
        for old in self.nodes():
            node, inputs = old, tuple(new[x] for x in old.inputs)
            if inputs != old.inputs and old.op == "View":
                node = view(inputs[0], old.options["axes"])
            elif inputs != old.inputs and old.op in ELEMENTWISE:
                node = each(old.op, *inputs, dtype=old.dtype.name, **old.options)
            elif inputs != old.inputs:
                node = old.but(*inputs)
            new[old] = step(node, old) or node
        return Graph(self.inputs, tuple(new[y] for y in self.outputs))

    def throughout(self, change: Callable[["Graph"], "Graph"]) -> "Graph":
        """With a change made to it and to every body."""

        def step(node: Node, _: Node) -> Node | None:
            bodies = tuple(body.throughout(change) for body in node.options.get("bodies", ()))
            return node.but(bodies=bodies) if bodies else None

        return change(self.rewritten(step))
