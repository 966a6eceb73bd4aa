"""Dots, convolutions and pools in a runtime's layout, and the rounding of their activations."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._kernels.operations import Dimensions
from jaxq._ops.quantize import quantize
from jaxq._qarray.qarray import QArray
from jaxq._runtimes import graph as g
from jaxq._runtimes.graph import FLOAT, Node, Unsupported, each
from jaxq._runtimes.integers import Affine, quantized
from jaxq._runtimes.matrices import decoded, matrix_of, with_shape
from jaxq._runtimes.runtime import Runtime
from jaxq._trees.rules import Rule, format_of

_MOST_MATRICES = 256  # in a stack that gets an operator for each
_TINY = np.finfo(FLOAT).tiny


class Packed(NamedTuple):
    """A QArray with no transforms, and the parameters that it came from."""

    q: QArray
    paths: dict[int, str]


class Rounding(NamedTuple):
    """Of activations. `bounds` [..., 2] are for static scales, as `quantize_inputs` takes them."""

    format: Format
    bounds: np.ndarray | None


def check_activation_rule(rule: Rule, is_static: bool) -> None:
    if (format := format_of(rule)) is None:
        return
    element = element_of(format)
    is_plain = element.is_integer and element.bits > 1 and format.scale_dtype == "float32"
    has_defaults = rule.rounding == "nearest_even" and (is_static or rule.scaling != "mse")
    if not (is_plain and has_defaults and (format.block[1] == 1 or format.block == (0, 0))):
        raise Unsupported(
            f"the runtimes cannot round activations to {format} with these options; use integers "
            "with float32 scales and the default scaling and rounding, such as activations='int8'"
        )


def _arranged(w: Node | Packed, rows: Sequence[int], columns: Sequence[int]) -> Node:
    if isinstance(w, Packed):
        return decoded(w.q, w.paths, rows, columns)
    return g.view(w, [*rows, *columns])


def _fake_quantized(x: Node, format: Format, axes: Sequence[int]) -> Node:
    """Dynamic rounding in floats, where the runtime has no operator that does it."""
    element, block, (*rows, length) = element_of(format), format.block[0], x.shape
    if block:
        widths = [*[(0, 0, 0)] * len(rows), (0, -length % block, 0)]
        whole = g.pad(x, g.constant(0, FLOAT), widths)
        runs = g.reshape(whole, [*rows, whole.shape[-1] // block, block])
        y = _fake_quantized(runs, dataclasses.replace(format, block=(0, 1)), [x.ndim])
        return g.cut(g.reshape(y, whole.shape), len(rows), 0, length)
    if not format.asymmetric:
        scale = each("Max", g.reduce("ReduceMax", each("Abs", x), axes) / element.peak, _TINY)
        return each("Round", x / scale) * scale
    above, below = (each("Relu", g.reduce("ReduceMax", y, axes)) for y in (x, -x))
    steps = element.highest - element.lowest
    scale = each("Max", (above + below) / steps, _TINY)
    low = -each("Round", below / scale)
    return g.clip(each("Round", x / scale), low, low + steps) * scale


def _rounded(
    product: Node, rounding: Rounding | None, runtime: Runtime, dynamic: Callable[[Format], Node]
) -> Node:
    """The product on rounded activations. `dynamic` gives those in floats."""
    if rounding is None:
        return product
    (x, w), (format, bounds) = product.inputs, rounding
    matrix, element = matrix_of(w), element_of(format)
    if bounds is None:
        own = runtime.dynamic_formats(product, matrix) if matrix else []
        if own and str(format) in ("int8", *own):
            return product.but(rounds=str(format) if str(format) in own else own[0])
        return product.but(dynamic(format), w, given=str(format))
    ends = quantize(bounds, dataclasses.replace(format, block=(0, 1)), scaling="range")
    scale = np.maximum(np.asarray(ends.scale)[..., 0], _TINY)
    zero = np.asarray(0 if ends.zero_point is None else ends.zero_point[..., 0], FLOAT)
    is_uniform = (bounds == bounds.reshape(-1, 2)[0]).all()
    if (
        matrix
        and matrix.is_symmetric
        and matrix.is_per_channel
        and element.bits == 8
        and is_uniform
    ):
        affine = Affine(float(scale.flat[0]), int(zero.flat[0]) - element.lowest)
        return product.but(quantized(x, affine), w, given=f"{format}, static")
    low = element.lowest - zero if format.asymmetric else -element.peak
    high = element.highest - zero if format.asymmetric else element.peak
    x = g.clip(each("Round", x / scale), low, high) * scale
    return product.but(x, w, given=f"{format}, static")


def _linear(x: Node, w: Node, rounding: Rounding | None, runtime: Runtime) -> Node:
    """`x` is [..., K], and `w` is [N, K]."""

    def dynamic(format: Format) -> Node:
        return _fake_quantized(x, format, range(x.ndim - 1 if format.block[1] else 0, x.ndim))

    return _rounded(
        g.make("Linear", [x, w], (*x.shape[:-1], w.shape[0])), rounding, runtime, dynamic
    )


def dot(
    runtime: Runtime, x: Node, w: Node | Packed, dims: Dimensions, rounding: Rounding | None = None
) -> Node:
    """A weight, unlike other operands, has a `Linear` for each of its matrices."""
    w_shape = w.q.shape if isinstance(w, Packed) else w.shape
    rows, outputs = dims.x_free(x.ndim), dims.w_free(len(w_shape))
    batch, columns = [x.shape[a] for a in dims.x_batch], [w_shape[a] for a in outputs]
    shape = (*batch, *(x.shape[a] for a in rows), *columns)
    if x.dtype != FLOAT or (isinstance(w, Node) and w.dtype != FLOAT):
        raise Unsupported("it multiplies integers")
    if isinstance(w, Node) and not rounding and (w.op != "Constant" or batch):
        if x.op != "Constant" or batch:
            return g.make("Dot", [x, w], shape, dims=dims)
        return g.view(dot(runtime, w, x, dims.swapped), dims.unswap(x.ndim, w.ndim))
    if not g.is_static(*batch) or math.prod(batch) > _MOST_MATRICES:
        if rounding:
            raise Unsupported(
                "it rounds the activations of too many matrices; leave those in floats"
            )
        return g.make("Dot", [x, decoded(*w) if isinstance(w, Packed) else w], shape, dims=dims)

    groups = dims.x_batch, *([a] for a in rows), dims.x_inputs
    bounds = rounding.bounds if rounding else None
    if bounds is not None:
        lengths = [1 if a in rows else n for a, n in enumerate(x.shape)]
        bounds = np.broadcast_to(bounds, (*lengths, 2))
        bounds = bounds.transpose(*itertools.chain(*groups), x.ndim).reshape(
            math.prod(batch), -1, 2
        )
    stack = _arranged(w, [*dims.w_batch, *outputs], sorted(dims.w_contracted))
    x, ys, count = g.merged(x, *groups), [], math.prod(columns)
    stack = with_shape(stack, [math.prod(batch) * count, x.shape[-1]])
    for i in range(math.prod(batch)):
        own = rounding and rounding._replace(bounds=None if bounds is None else bounds[i])
        inputs = g.view(g.cut(x, 0, i, 1), range(1, x.ndim) if rows else [None, 1])
        ys.append(_linear(inputs, _rows(stack, i * count, count), own, runtime))
    return g.reshape(g.stack(ys), shape)


def _rows(w: Node, start: int, count: int) -> Node:
    if count == w.shape[0] or not (matrix := matrix_of(w)):
        return g.cut(w, 0, start, count)
    names = "codes", "scale", "zero", "offset"
    part = dataclasses.replace(
        matrix, **{k: getattr(matrix, k)[start : start + count] for k in names}
    )
    return g.make("Decode", [], (count, w.shape[1]), FLOAT, matrix=part)


def dot_as_matmul(node: Node) -> Node:
    (x, y), dims = node.inputs, node.options["dims"]
    batches = [[[a] for a in axes] if len(axes) < 3 else [axes] for axes in dims[2:]]
    x = g.merged(x, *batches[0], dims.x_free(x.ndim), dims.x_contracted)
    y = g.merged(y, *batches[1], dims.w_contracted, dims.w_free(y.ndim))
    return g.reshape(g.make("MatMul", [x, y], (*x.shape[:-1], y.shape[-1])), node.shape)


def _in_layout(runtime: Runtime, first: Any, channels: Any, *spatial: Any) -> list[Any]:
    """With at least two spatial axes, as the runtimes' fast kernels have."""
    spatial = _in_2d(spatial, None)
    return [first, *spatial, channels] if runtime.channels_last else [first, channels, *spatial]


def _in_2d(values: Sequence[Any], default: Any) -> tuple[Any, ...]:
    return (*[default] * (2 - len(values)), *values)


def convolution(
    runtime: Runtime,
    result: Any,
    x: Node,
    w: Node | Packed,
    rounding: Rounding | None = None,
    **params: Any,
) -> Node:
    (lhs, rhs, out), groups = params["dimension_numbers"], params["feature_group_count"]
    padding = params["padding"]
    if params["batch_group_count"] > 1 or x.dtype != FLOAT or not g.is_static(groups):
        raise Unsupported("it convolves integers, or groups of examples")
    if x.ndim > (4 if runtime.channels_last else 5):
        raise Unsupported(f"it has {x.ndim - 2} spatial axes")

    is_plain = all(g.is_static(n) and n >= 0 for n in itertools.chain(*padding))
    config = {
        a: (*((0, 0) if is_plain else ends), step - 1)
        for a, ends, step in zip(lhs[2:], padding, params["lhs_dilation"], strict=True)
    }

    def arranged(x: Node) -> Node:
        x = g.pad(x, g.constant(0, FLOAT), [config.get(a, (0, 0, 0)) for a in range(x.ndim)])
        return g.view(x, _in_layout(runtime, *lhs))

    def dynamic(format: Format) -> Node:
        order = [lhs[0], *lhs[2:], lhs[1]]
        last = g.view(x, order)
        split = g.reshape(last, [*last.shape[:-1], groups, last.shape[-1] // groups])
        y = _fake_quantized(split, format, [*range(format.block[1], x.ndim - 1), x.ndim])
        return arranged(g.view(g.reshape(y, last.shape), g.inverse(order, x.ndim)))

    if rounding and rounding.bounds is not None:  # a runtime has one scale for all the groups
        low, high = rounding.bounds.reshape(-1, 2).T
        rounding = rounding._replace(bounds=np.array([low.min(), high.max()]))
    axes, shape = (
        _in_layout(runtime, *rhs),
        (w.q if isinstance(w, Packed) else w).shape,
    )
    kernel = _arranged(w, axes[:1], [a for a in axes[1:] if a is not None])
    kernel = with_shape(kernel, [1 if a is None else shape[a] for a in axes])
    axes = _in_layout(runtime, *out)
    product = g.make(
        "Conv",
        [arranged(x), kernel],
        [1 if a is None else result.shape[a] for a in axes],
        strides=_in_2d(params["window_strides"], 1),
        dilations=_in_2d(params["rhs_dilation"], 1),
        padding=_in_2d([tuple(ends) if is_plain else (0, 0) for ends in padding], (0, 0)),
        groups=groups,
    )
    return g.view(_rounded(product, rounding, runtime, dynamic), g.inverse(axes, x.ndim))


def pool(runtime: Runtime, kind: str, result: Any, x: Node, **params: Any) -> Node:
    """`kind` is sum, max or min."""
    if kind == "min":
        return -pool(runtime, "max", result, -x, **params)
    window, strides, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    spatial = [a for a in range(x.ndim) if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if {*params["base_dilation"], *params["window_dilation"]} - {1} or x.dtype != FLOAT:
        raise Unsupported("it is dilated, or on integers")
    if len(spatial) > (2 if runtime.channels_last else 3):
        raise Unsupported(f"it has {len(spatial)} spatial axes")
    if not g.is_static(*window):
        raise Unsupported("its window is symbolic")
    fits = all(g.is_static(n) and 0 <= n < window[a] for a in spatial for n in padding[a])
    if kind == "sum" or not fits:
        fill = g.constant(0 if kind == "sum" else -np.inf, FLOAT)
        x, padding = g.pad(x, fill, [(low, high, 0) for low, high in padding]), [(0, 0)] * x.ndim
    others = [a for a in range(x.ndim) if a not in spatial]
    groups = [
        axes or []
        for axes in _in_layout(runtime, others[:-1], others[-1:], *([a] for a in spatial))
    ]
    y = g.make(
        "AveragePool" if kind == "sum" else "MaxPool",
        [g.merged(x, *groups)],
        [math.prod(result.shape[a] for a in group) for group in groups],
        window=_in_2d([window[a] for a in spatial], 1),
        strides=_in_2d([strides[a] for a in spatial], 1),
        padding=_in_2d([tuple(padding[a]) for a in spatial], (0, 0)),
    )
    order = list(itertools.chain(*groups))
    y = g.view(g.reshape(y, [result.shape[a] for a in order]), g.inverse(order, x.ndim))
    return y * math.prod(window) if kind == "sum" else y
