"""With static scales, keeps activations in bytes from one product to the next."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import FLOAT, Graph, Node
from jaxq._runtimes.matrices import Matrix

BYTE = np.dtype("uint8")
_MOVES = ("View", "Reshape", "MaxPool")
_LARGEST_BIAS = 2**30  # which leaves half of int32 for the sum

_FEWEST_STEPS = 8  # that the median channel must span, for a result to be held in bytes

# measure(nodes) gives, for each, [2, channels]: its least and greatest values on the sample data.
Measure = Callable[[Sequence[Node]], Sequence[np.ndarray]]


class Affine(NamedTuple):
    """The meaning of a node's bytes: `(byte - zero) * scale`."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Affine":
        scale = float(FLOAT.type((max(high, 0) - min(low, 0)) / 255)) or 1.0
        return cls(scale, round(-min(low, 0) / scale))


def quantized(x: Node, affine: Affine) -> Node:
    """What is already in bytes is not rounded again."""
    if x.op == "Dequantize":
        return x.inputs[0]
    return g.make("Quantize", [x], x.shape, BYTE, affine=affine)


def dequantized(x: Node) -> Node:
    return g.make("Dequantize", [x], x.shape, FLOAT)


def _clamp(node: Node | None) -> tuple[float, float] | None:
    """Its limits, if it only clamps its first input."""
    if node and node.op == "Min" and node.inputs[1].scalar is not None:
        return (-np.inf, node.inputs[1].scalar) if node.inputs[1].scalar > 0 else None
    return (0, np.inf) if node and node.op == "Relu" else None


def in_integers(graph: Graph, products: Collection[str], measure: Measure) -> Graph:
    """Those `products` that take bytes give bytes too, as do sums of their results.

    A range is taken after any ReLU, which rounding then does. Where the next product has a
    calibrated range, that is used, and the others are measured. A result stays in floats if no
    later product takes bytes, as in a model's head, or if one range would drown its channels.
    """
    nodes, users = graph.nodes(), graph.users()
    known: dict[Node, Affine] = {}
    for node in (node for node in nodes if node.op == "Quantize"):
        x = node.inputs[0]
        while x.op in _MOVES and (x.op != "MaxPool" or len(users[x.inputs[0]]) == 1):
            x = x.inputs[0]
        known[x] = max(known.get(x, Affine(0, 0)), node.options["affine"])  # the wider

    rounded = Graph((), tuple(node for node in nodes if node.op == "Quantize"))
    ends: dict[Node, Node] = {}  # for each operator that will give bytes, its last clamp
    in_bytes: set[Node] = set()
    for node in rounded.nodes():
        is_sum = node.op == "Add" and all(
            x in in_bytes and x.shape == node.shape for x in node.inputs
        )
        if is_sum or (node.op in products and node.inputs[0].dtype == BYTE):
            end = node
            while len(users[end]) == 1 and _clamp(user := users[end][0]) and user:
                end = user
            ends[node] = end
            in_bytes.add(end)
        elif node.op in _MOVES and node.inputs[0] in in_bytes:
            in_bytes.add(node)
    missing = [end for end in ends.values() if end not in known]
    for end, (low, high) in zip(missing, measure(missing) if missing else [], strict=True):
        affine, spans = (
            Affine.spanning(low.min(), high.max()),
            (high - low)[(low != 0) | (high != 0)],
        )
        if not spans.size or np.median(spans) >= _FEWEST_STEPS * affine.scale:
            known[end] = affine

    def step(node: Node, old: Node) -> Node | None:
        stored = [x.inputs[0] for x in node.inputs if x.op == "Dequantize"]
        if ends.get(old) in known and (node.op != "Add" or len(stored) == 2):
            affine = known[ends[old]]
            if (limits := _clamp(users[old][0])) and limits[0] == 0 and ends[old] is not old:
                affine = affine._replace(zero=0)  # a symmetric range, whose lower half is idle
            inputs = stored if node.op == "Add" else node.inputs
            return dequantized(node.but(*inputs, dtype=BYTE, affine=affine))
        if node.op == "Quantize":
            return quantized(node.inputs[0], node.options["affine"])
        if not stored or node.inputs[0].op != "Dequantize":
            return None
        scale, zero = affine = stored[0].options["affine"]
        if node.op in _MOVES:
            return dequantized(node.but(stored[0], dtype=BYTE, affine=affine))
        limits = _clamp(node)
        is_implied = limits and limits[0] <= -zero * scale and (254.5 - zero) * scale <= limits[1]
        return node.inputs[0] if is_implied else None

    return graph.rewritten(step)


def on_floats(node: Node) -> Node | None:
    """For a product that takes bytes but whose result stays in floats."""
    x, *others = node.inputs
    return node.but(dequantized(x), *others) if x.dtype == BYTE != node.dtype else None


def integer_weights(node: Node) -> tuple[Matrix, np.ndarray]:
    """The matrix and the int32 bias of a product from bytes to bytes.

    A batch norm can leave a channel so small a scale that its bias would overflow, or its
    multiplier underflow. That channel alone gets a wider scale.
    """
    x, w, *rest = node.inputs
    matrix, step = w.options["matrix"], x.options["affine"].scale
    bias, scale = np.float64(rest[0].value if rest else 0), matrix.scale[:, 0]
    least = np.maximum(abs(bias), node.options["affine"].scale) / (step * _LARGEST_BIAS)
    wide = np.where(abs(scale) < least, least, scale).astype(FLOAT)
    codes = np.rint(matrix.codes * (scale / wide)[:, None]).astype(np.int8)
    bias = np.rint(bias / (np.float64(wide) * step)).astype(np.int32)
    return dataclasses.replace(matrix, codes=codes, scale=wide[:, None]), bias
