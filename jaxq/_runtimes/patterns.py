"""Finds the layers that a runtime has one operator for, and folds constants into products."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import FLOAT, Graph, Node
from jaxq._runtimes.matrices import matrix_of

Found = dict[str, Node]

_MASKED = -1e4  # beside a fill below this, a score counts for nothing
_LOWEST = np.finfo(FLOAT).min


def _matches(node: Node, pattern: Any, found: Found) -> Iterator[Found]:
    """A pattern is a name, a number, a list of choices, or a tuple of an operator and its inputs.

    The operator may be written `name=Op`. A number may have been rounded to 16 bits.
    """
    if isinstance(pattern, str):
        yield from [found | {pattern: node}] * (found.get(pattern, node) is node)
    elif isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(node, choice, found)
    elif not isinstance(pattern, tuple):
        forms = [float(kind(pattern)) for kind in (float, np.float16, ml_dtypes.bfloat16)]
        if node.scalar is not None and any(
            math.isclose(node.scalar, x, rel_tol=1e-6) for x in forms
        ):
            yield found
    elif (op := pattern[0].rpartition("="))[2] == node.op:
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("Add", "Mul"))]:
            ways = list(_matches(node, op[0], found)) if op[0] else [found]
            for x, part in zip(inputs, pattern[1:], strict=False):
                ways = [more for way in ways for more in _matches(x, part, way)]
            yield from ways


def _mean(node: Node) -> Node | None:
    for found in _matches(node, ("Div", ("sum=ReduceSum", "x"), "count"), {}):
        x, axes = found["x"], found["sum"].options["axes"]
        if x.dtype == FLOAT and found["count"].scalar == math.prod(x.shape[a] for a in axes):
            return g.reduce("ReduceMean", x, axes)
    return None


_EXP = ("e=Exp", ("Sub", "x", ("peak=ReduceMax", "x")))


def _softmax(node: Node) -> Node | None:
    for found in _matches(node, ("Div", _EXP, ("sum=ReduceSum", "e")), {}):
        axes = found["sum"].options["axes"]
        if len(axes) == 1 and found["peak"].options["axes"] == axes:
            return g.make("Softmax", [found["x"]], node.shape, axis=axes[0])
    return None


def _half_of_x_times(gate: Any) -> list[Any]:
    half_x = [("Mul", "x", 0.5), ("Div", "x", 2)]
    halved = [("Mul", gate, 0.5), ("Div", gate, 2)]
    whole = ("Mul", "x", gate)
    return [("Mul", half_x, gate), ("Mul", "x", halved), ("Mul", whole, 0.5), ("Div", whole, 2)]


_CUBIC = ("Add", "x", ("Mul", 0.044715, [("Mul", "x", ("Mul", "x", "x")), ("Pow", "x", 3)]))
_GELUS = {
    "tanh": _half_of_x_times(("Add", 1, ("Tanh", ("Mul", (2 / math.pi) ** 0.5, _CUBIC)))),
    "none": _half_of_x_times(
        [
            ("Sub", 1, ("Erf", ("Mul", ("Neg", "x"), 0.5**0.5))),
            ("Add", 1, ("Erf", [("Mul", "x", 0.5**0.5), ("Div", "x", 2**0.5)])),
        ]
    ),
}


def _gelu(node: Node) -> Node | None:
    for approximate, pattern in _GELUS.items():
        for found in _matches(node, pattern, {}):
            return g.each("Gelu", found["x"], approximate=approximate)
    return None


def _normalized(numerator: Any, variance: Any) -> list[Any]:
    stable = ("Add", variance, "epsilon")
    inverse = [("Rsqrt", stable), ("Div", 1, ("Sqrt", stable))]
    gained = [*inverse, ("Mul", inverse, "gain")]
    return [("Mul", numerator, gained), ("Div", numerator, ("Sqrt", stable))]


_CENTERED = ("centered=Sub", "x", ("mean=ReduceMean", "x"))
_SQUARES = ("squares=ReduceMean", ("Mul", "x", "x"))
_MOMENTS = ("Sub", _SQUARES, ("Mul", "mean", "mean"))
_DEVIATIONS = ("squares=ReduceMean", ("Mul", "centered", "centered"))
_NORMS = [
    *_normalized(_CENTERED, [_MOMENTS, ("Relu", _MOMENTS), _DEVIATIONS]),
    *_normalized("x", _SQUARES),
]


def _norm(node: Node) -> Node | None:
    """LayerNorm or RMSNorm. Its gain and bias are folded in later."""
    for found in _matches(node, _NORMS, {}):
        x, axes, epsilon = found["x"], found["squares"].options["axes"], found["epsilon"].scalar
        if epsilon is None or len(axes) > 1 or not g.is_static(length := x.shape[axes[0]]):
            continue
        if found.get("mean", found["squares"]).options["axes"] == axes:
            order = [*(a for a in range(x.ndim) if a not in axes), *axes]
            inputs = [g.view(x, order), g.constant(np.ones(length, FLOAT))]
            y = g.make("Norm", inputs, inputs[0].shape, epsilon=epsilon, centers="mean" in found)
            return g.view(y, g.inverse(order, x.ndim)) * found.get("gain", 1)
    return None


def _scores(x: Node) -> tuple[Node, float, Node] | None:
    """`x` as a dot times a scale, plus a bias that broadcasts to the dot's shape."""
    if x.op == "Dot":
        return x, 1.0, g.expand(g.constant(0, FLOAT), x.shape)
    if x.op == "Reshape" or (x.op == "View" and g.keeps_order(*g.unviewed(x))):
        return _scores(x.inputs[0])
    places = {"Mul": [0, 1], "Div": [0], "Add": [0, 1], "Where": [1, 2]}.get(x.op, [])
    for place in places:
        if x.inputs[place].shape != x.shape or not (inner := _scores(x.inputs[place])):
            continue
        (dot, scale, bias), other = inner, x.inputs[sum(places) - place if x.op != "Div" else 1]

        def like_dot(y: Node, dot: Node = dot) -> Node:
            return g.reshape(g.expand(y, x.shape), dot.shape)

        if x.op == "Add":
            return dot, scale, bias + like_dot(other)
        if x.op == "Where" and other.scalar is not None and other.scalar <= _MASKED:
            # So low that adding a score leaves it as it is, for a row that is all masked.
            fill = min(other.scalar, max(other.scalar * 1e10, -1e20))
            cases = (bias, g.constant(fill, FLOAT))[:: 1 if place == 1 else -1]
            return dot, scale, g.where(like_dot(x.inputs[0]), *cases)
        if x.op != "Where" and 0 < (other.scalar or 0) < np.inf:
            factor = other.scalar if x.op == "Mul" else 1 / other.scalar
            return dot, scale * factor, bias * factor
    return None


def _attention(node: Node) -> Node | None:
    (first, second), dims = node.inputs, node.options["dims"]
    if y := _attended(first, second, dims):
        return y
    y = _attended(second, first, dims.swapped)
    return y and g.view(y, dims.unswap(first.ndim, second.ndim))


def _attended(weights: Node, value: Node, dims: Any) -> Node | None:
    """The dot of these two as one operator, if `weights` are a softmax over another dot's keys."""
    shown, axes = g.unviewed(weights)
    softmax = shown.inputs[0] if shown.op == "Reshape" else shown
    if softmax.op != "Softmax" or len(dims.x_contracted) != 1:
        return None
    found, keys, axis = (
        _scores(softmax.inputs[0]),
        axes[dims.x_contracted[0]],
        softmax.options["axis"],
    )
    if not found or keys is None or found[0].shape != (shape := shown.shape):
        return None
    if any(math.prod(shape[keys + i :]) != math.prod(softmax.shape[axis + i :]) for i in (0, 1)):
        return None
    dot, scale, bias = found
    (query, key), first = dot.inputs, dot.options["dims"]
    heads, middle = list(range(len(first.x_batch))), query.ndim - len(first.x_contracted)
    rows, columns = range(len(heads), middle), range(middle, len(shape))
    if keys in rows:
        query, key, first, rows, columns = key, query, first.swapped, columns, rows
    paired = {axes[a]: b for a, b in zip(dims.x_batch, dims.w_batch, strict=True)}
    long = set(g.long_axes(shape))
    if long & {*columns} != {keys} or long & {*heads} != long & paired.keys():
        return None

    def arranged(x: Node, batch: Any, *groups: Any) -> Node:
        """ONNX has one axis for the batch, and one for the heads."""
        return g.merged(x, batch[:-1], batch[-1:], *groups)

    heads = [a for a in heads if a in long]
    query_heads, key_heads = ([each[a] for a in heads] for each in first[2:])
    features = dims.w_free(value.ndim)
    inputs = [
        arranged(query, query_heads, first.x_free(query.ndim), first.x_contracted),
        arranged(key, key_heads, first.w_free(key.ndim), first.w_contracted),
        arranged(value, [paired[a] for a in heads], dims.w_contracted, features),
    ]
    if (mask := g.unexpanded(bias)).scalar != 0:
        # onnxruntime takes the lowest float for -inf, and gives a row of either no weights at all.
        mask = g.where(g.each("Equal", mask, _LOWEST), np.nextafter(_LOWEST, 0), mask)
        shared = [part for part in (heads[:-1], heads[-1:]) if {mask.shape[a] for a in part} == {1}]
        lengths = [1 if any(a in part for part in shared) else n for a, n in enumerate(shape)]
        inputs.append(arranged(g.expand(mask, lengths), heads, rows, columns))
    y = g.make("Attention", inputs, (*inputs[0].shape[:3], inputs[2].shape[3]), scale=scale)
    order = [*heads, *rows]
    y = g.reshape(y, [*(shape[a] for a in order), *(value.shape[a] for a in features)])
    kept = (axes[a] for a in (*dims.x_batch, *dims.x_free(weights.ndim)))
    return g.view(
        y, [*(order.index(a) if a in order else None for a in kept), *range(len(order), y.ndim)]
    )


# By the operator that each finds: the operators that it can end in, and its finder.
_FINDERS: dict[str, tuple[Collection[str], Callable[[Node], Node | None]]] = {
    "ReduceMean": (["Div"], _mean),
    "Softmax": (["Div"], _softmax),
    "Gelu": (["Mul", "Div"], _gelu),
    "Norm": (["Mul", "Div"], _norm),
    "Attention": (["Dot"], _attention),
}


def fused(graph: Graph, wanted: Collection[str]) -> Graph:
    def step(node: Node, _: Node) -> Node | None:
        node, axes = g.unviewed(node)
        finders = (
            find for op, (ends, find) in _FINDERS.items() if op in wanted and node.op in ends
        )
        y = next(filter(None, (find(node) for find in finders)), None)
        return y and g.view(y, axes)

    return graph.rewritten(step)


def folded(graph: Graph, channels_last: bool) -> Graph:
    """With biases, gains and batch norms inside the product or norm that only they read."""
    users = graph.users()

    def step(node: Node, old: Node) -> Node | None:
        if node.op != old.op or node.op not in ("Add", "Sub", "Mul", "Div"):
            return None
        for place in range(2 if node.op in ("Add", "Mul") else 1):
            x, other = node.inputs[place], node.inputs[1 - place]
            if x.op not in ("Linear", "Conv", "Norm") or len(users[old.inputs[place]]) > 1:
                continue
            axis = 1 if x.op == "Conv" and not channels_last else x.ndim - 1
            if other.op == "Constant" and {*g.long_axes(other.shape)} <= {axis}:
                return (
                    _with_constant(node.op, x, other.value.ravel())
                    if node.shape == x.shape
                    else None
                )
        return None

    return graph.rewritten(step)


def _with_constant(op: str, product: Node, values: np.ndarray) -> Node | None:
    x, w, *rest = product.inputs
    with np.errstate(divide="ignore", over="ignore"):
        numbers = np.broadcast_to({"Sub": -values, "Div": 1 / values}.get(op, values), w.shape[:1])
    if not np.isfinite(numbers).all():
        return None
    if op in ("Add", "Sub"):
        return product.but(x, w, g.constant(numbers + (rest[0].value if rest else 0), FLOAT))
    if (matrix := matrix_of(w)) and matrix.is_per_channel:
        w = w.but(matrix=matrix.scaled(numbers))
    elif w.op == "Constant" and (product.op != "Linear" or values.size > 1):  # a head may be tied
        w = g.constant(w.value * numbers.reshape(-1, *[1] * (w.ndim - 1)))
    else:
        return None
    return product.but(x, w, *(g.constant(bias.value * numbers) for bias in rest))
