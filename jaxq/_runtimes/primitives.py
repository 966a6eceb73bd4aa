"""What each primitive becomes in the graph, one row each. Products are in `products.py`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxq._runtimes import graph as g
from jaxq._runtimes import indexing
from jaxq._runtimes.graph import BOOL, FLOAT, INT, Node, Unsupported, each

# row(the type of the first result, *operands, **the equation's parameters)
Row = Callable[..., Node | list[Node]]

_HELD_AS: dict[str, Any] = {
    **dict.fromkeys(["float16", "bfloat16", "float32"], FLOAT),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], INT),
    **dict.fromkeys(["uint32", "int64"], np.dtype("int64")),
    "bool": BOOL,
}


def held_as(dtype: Any) -> np.dtype:
    """The runtimes have kernels for few types, so narrower ones are computed in those."""
    if str(dtype) not in _HELD_AS:
        raise Unsupported(f"it is in {dtype}")
    return _HELD_AS[str(dtype)]


def _remainder(x: Node, y: Node) -> Node:
    """With the sign of `x`. `Mod` is only given positive numbers."""
    size = each("Mod", each("Abs", x), each("Abs", y))
    return g.where(each("Less", x, 0), -size, size)


def _wrapped(x: Node, dtype: np.dtype) -> Node:
    """After arithmetic on integers that are held in wider ones."""
    if dtype.kind not in "iu" or dtype == x.dtype:
        return x
    info, count = np.iinfo(dtype), g.constant(1 << 8 * dtype.itemsize, x.dtype)
    return each("Mod", _remainder(x - info.min, count) + count, count) + info.min


def _plain(fn: Callable[..., Node]) -> Row:
    return lambda _, *xs, **__: fn(*xs)


def _operator(op: str, on_booleans: str | None = None, wraps: bool = False) -> Row:
    def row(result: Any, *xs: Node, **_: Any) -> Node:
        y = each(on_booleans or op if result.dtype == bool else op, *xs)
        return _wrapped(y, result.dtype) if wraps else y

    return row


def _number(x: Node) -> Node:
    return g.cast(x, INT) if x.dtype == bool else x


def _compared(op: str, x: Node, y: Node) -> Node:
    return each(op, _number(x), _number(y))


def _logical(fn: Callable[..., Node]) -> Row:
    return _on_booleans(_plain(fn))


def _on_booleans(row: Row) -> Row:
    def checked(result: Any, *xs: Node, **params: Any) -> Any:
        if result.dtype != bool:
            raise Unsupported("it works on the bits of integers")
        return row(result, *xs, **params)

    return checked


def _differs(x: Node, y: Node) -> Node:
    return each("Not", _compared("Equal", x, y))


def _near_zero(x: Node, second: float, third: float, otherwise: Node) -> Node:
    """Three terms of a series, where the plain formula would cancel."""
    return g.where(each("Less", each("Abs", x), 1e-2), x + x * x * (x * third + second), otherwise)


def _round(_: Any, x: Node, rounding_method: int) -> Node:
    if rounding_method:  # to even
        return each("Round", x)
    whole = each("Floor", size := each("Abs", x))
    return each("Sign", x) * (whole + g.cast(each("LessOrEqual", 0.5, size - whole), FLOAT))


def _integer_pow(result: Any, x: Node, y: int) -> Node:
    if abs(y) > 8 and x.dtype == FLOAT:
        return each("Pow", x, y)
    power = functools.reduce(Node.__mul__, [x] * abs(y), g.expand(g.constant(1, x.dtype), x.shape))
    return each("Div", 1, power) if y < 0 else _wrapped(power, result.dtype)


def _convert(result: Any, x: Node, **_: Any) -> Node:
    dtype = result.dtype
    if dtype == BOOL:
        return x if x.dtype == bool else _differs(x, g.constant(0, x.dtype))
    if x.dtype == FLOAT and dtype.kind in "iu":  # XLA saturates, and turns NaN into 0
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        high -= (high + 1) >> 24  # to the nearest float32 below
        return g.cast(g.where(each("Equal", x, x), g.clip(x, low, high), 0), held_as(dtype))
    return _wrapped(g.cast(x, held_as(dtype)), dtype)


def _select(_: Any, which: Node, *cases: Node) -> Node:
    y = cases[0]
    for i, case in enumerate(cases[1:], 1):
        y = indexing.select(which if which.dtype == bool else each("Equal", which, i), case, y)
    return y


def _reduction(op: str) -> Row:
    def row(result: Any, x: Node, axes: Sequence[int], **_: Any) -> Node:
        y = g.view(g.reduce(op, _number(x), axes), [a for a in range(x.ndim) if a not in axes])
        return _convert(result, y) if result.dtype.kind in "biu" else y

    return row


def _arg(op: str) -> Row:
    def row(result: Any, x: Node, axes: Sequence[int], **_: Any) -> Node:
        y = g.make(op, [_number(x)], result.shape, INT, axis=axes[0])
        return g.cast(y, held_as(result.dtype))

    return row


def _cumsum(result: Any, x: Node, axis: int, reverse: bool) -> Node:
    return _wrapped(g.make("CumSum", [x], x.shape, axis=axis, reverse=reverse), result.dtype)


def _broadcast(result: Any, x: Node, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    return g.expand(g.view(x, g.inverse(broadcast_dimensions, result.ndim)), result.shape)


def _reshape(result: Any, x: Node, dimensions: Sequence[int] | None, **_: Any) -> Node:
    return g.reshape(g.view(x, dimensions or range(x.ndim)), result.shape)


def _slice(result: Any, x: Node, start_indices: Any, strides: Any, **_: Any) -> Node:
    for axis, start in enumerate(start_indices):
        x = g.cut(x, axis, start, result.shape[axis], strides[axis] if strides else 1)
    return x


def _split(_: Any, x: Node, sizes: Sequence[Any], axis: int) -> list[Node]:
    sizes = [int(n) if g.is_static(n) else n for n in sizes]
    starts = itertools.accumulate(sizes, initial=0)
    return [g.cut(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _unstack(result: Any, x: Node, axis: int) -> list[Node]:
    return [g.reshape(g.cut(x, axis, i, 1), result.shape) for i in range(x.shape[axis])]


def _reverse(_: Any, x: Node, dimensions: Sequence[int]) -> Node:
    for axis in dimensions:
        x = g.take(x, g.length_of(x.shape[axis] - 1) - g.iota(x.shape[axis]), axis)
    return x


def _tile(_: Any, x: Node, reps: Sequence[int]) -> Node:
    for axis, count in enumerate(reps):
        x = g.concatenate([x] * count, axis)
    return x


def _iota(result: Any, dimension: int, **_: Any) -> Node:
    counts = g.iota(result.shape[dimension], dimension, result.ndim)
    return g.expand(g.cast(counts, held_as(result.dtype)), result.shape)


def _same(_: Any, *xs: Node, **__: Any) -> list[Node]:
    return list(xs)


_FUNCTIONS = {
    **{name: name.title() for name in ("sign", "floor", "ceil", "exp", "log", "sqrt", "rsqrt")},
    **{name: name.title() for name in ("sin", "cos", "tanh", "erf", "div")},
    "logistic": "Sigmoid",
}
_UNCHANGED = (
    *("copy", "name", "stop_gradient", "optimization_barrier", "real"),
    *("sharding_constraint", "reshard", "device_put"),
)
_SCATTERS = {"": "none", "-add": "add", "-mul": "mul", "-min": "min", "-max": "max"}

ROWS: dict[str, Row] = {
    **{name: _operator(op) for name, op in _FUNCTIONS.items()},
    **{name: _operator(name.title(), wraps=True) for name in ("abs", "neg", "add", "sub", "mul")},
    "add_any": _operator("Add"),
    "max": _operator("Max", "Or"),
    "min": _operator("Min", "And"),
    "rem": _plain(_remainder),
    "round": _round,
    "clamp": _plain(lambda low, x, high: g.clip(x, low, high)),
    "pow": _plain(lambda x, y: each("Pow", x, g.cast(y, x.dtype))),
    "square": lambda result, x: _integer_pow(result, x, 2),
    "integer_pow": _integer_pow,
    "exp2": _plain(lambda x: each("Exp", x * math.log(2))),
    "expm1": _plain(lambda x: _near_zero(x, 1 / 2, 1 / 6, each("Exp", x) - 1)),
    "log1p": _plain(lambda x: _near_zero(x, -1 / 2, 1 / 3, each("Log", x + 1))),
    "tan": _plain(lambda x: each("Sin", x) / each("Cos", x)),
    "erfc": _plain(lambda x: each("Sub", 1, each("Erf", x))),
    "is_finite": _plain(lambda x: each("Less", each("Abs", x), np.inf)),
    "eq": _plain(functools.partial(_compared, "Equal")),
    "ne": _plain(_differs),
    "lt": _plain(functools.partial(_compared, "Less")),
    "le": _plain(functools.partial(_compared, "LessOrEqual")),
    "gt": _plain(lambda x, y: _compared("Less", y, x)),
    "ge": _plain(lambda x, y: _compared("LessOrEqual", y, x)),
    **{op.lower(): _logical(functools.partial(each, op)) for op in ("And", "Or", "Not")},
    "xor": _logical(_differs),
    "select_n": _select,
    "convert_element_type": _convert,
    **{f"reduce_{op.lower()}": _reduction(f"Reduce{op}") for op in ("Sum", "Prod", "Min", "Max")},
    "reduce_and": _on_booleans(_reduction("ReduceMin")),
    "reduce_or": _on_booleans(_reduction("ReduceMax")),
    "argmin": _arg("ArgMin"),
    "argmax": _arg("ArgMax"),
    "cumsum": _cumsum,
    "top_k": lambda _, x, k, axis=-1, **__: indexing.top_k(x, k, axis % x.ndim),
    "sort": indexing.sort,
    **dict.fromkeys(_UNCHANGED, _same),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda _, x, dimensions: g.view(
        x, [a for a in range(x.ndim) if a not in dimensions]
    ),
    "transpose": lambda _, x, permutation: g.view(x, permutation),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "rev": _reverse,
    "tile": _tile,
    "concatenate": lambda _, *xs, dimension: g.concatenate(xs, dimension),
    "stack": lambda _, *xs, axis: g.stack(xs, axis),
    "pad": lambda _, x, fill, padding_config: g.pad(x, fill, padding_config),
    "iota": _iota,
    "dim_as_value": lambda result, dim: g.cast(g.length_of(dim), held_as(result.dtype)),
    "dynamic_slice": lambda result, x, *starts, **_: indexing.dynamic_slice(
        x, starts, result.shape
    ),
    "dynamic_update_slice": lambda _, x, new, *starts: indexing.update(x, new, starts),
    "gather": indexing.gather,
    **{f"scatter{kind}": functools.partial(indexing.scatter, op) for kind, op in _SCATTERS.items()},
}
