"""Writes a graph as LiteRT's FlatBuffer, in the forms that its XNNPACK delegate takes."""

import dataclasses
import math
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxq._extras import import_extra
from jaxq._runtimes import graph as g
from jaxq._runtimes import integers, products
from jaxq._runtimes.graph import FLOAT, INT, Graph, Node, Unsupported, each
from jaxq._runtimes.matrices import Matrix, is_integral, matrix_of, packed
from jaxq._runtimes.runtime import PRODUCER, Run, Runtime, Use, uses_of

import_extra("ai_edge_litert", "a .tflite file")
import flatbuffers  # noqa: E402
from ai_edge_litert import interpreter  # noqa: E402
from ai_edge_litert import schema_py_generated as schema  # noqa: E402

_LARGEST_FILE = 2**31 - 2**26  # a FlatBuffer's limit, less room for the graph
_BLOCK = 32  # XNNPACK's blocks are multiples of it
_MOST_AXES = 4  # that every kernel broadcasts over
# Operators whose name is not the graph's in capitals.
_NAMES = {
    **{"Max": "MAXIMUM", "Min": "MINIMUM", "Mod": "FLOOR_MOD", "Sigmoid": "LOGISTIC"},
    **{"Not": "LOGICAL_NOT", "And": "LOGICAL_AND", "Or": "LOGICAL_OR", "Where": "SELECT_V2"},
    **{"LessOrEqual": "LESS_EQUAL", "ReduceSum": "SUM", "ReduceMean": "MEAN"},
    **{"MaxPool": "MAX_POOL_2D", "AveragePool": "AVERAGE_POOL_2D"},
}
_SEGMENTS = {
    "add": ("SUM", "Add"),
    "mul": ("PROD", "Mul"),
    "min": ("MIN", "Min"),
    "max": ("MAX", "Max"),
}


def _table(kind: str, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        getattr(table, name)  # a misspelt field would be dropped silently
        setattr(table, name, value)
    return table


class _Buffer(schema.BufferT):
    def Pack(self, builder: Any) -> int:
        """The schema asks for this alignment, which its generated code leaves out."""
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


def _affine(scale: Any, zero: Any = 0, axis: int = 0) -> Any:
    scale = np.ravel(scale).astype(FLOAT)
    zero = np.broadcast_to(np.ravel(zero), scale.shape).astype(np.int64)
    return _table("QuantizationParameters", scale=scale, zeroPoint=zero, quantizedDimension=axis)


def _has_blocks(matrix: Matrix) -> bool:
    """Whether XNNPACK has a kernel for blocks like these."""
    is_whole = matrix.block % _BLOCK == 0 == matrix.codes.shape[1] % _BLOCK
    return (
        matrix.is_symmetric and matrix.element.bits <= 4 and is_whole and not matrix.is_per_channel
    )


def _dynamic_formats(product: Node, matrix: Matrix) -> list[str]:
    is_linear = product.op == "Linear"
    by_channel = (
        matrix.is_symmetric and matrix.is_per_channel and product.options.get("groups", 1) == 1
    )
    return ["int8-asym", "uint8-asym"] if by_channel or (is_linear and _has_blocks(matrix)) else []


def _positive(matrix: Matrix) -> Matrix:
    """The same values with positive scales, as XNNPACK needs."""
    signs = (
        np.sign(matrix.scale).astype(np.int8).repeat(matrix.block, 1)[:, : matrix.codes.shape[1]]
    )
    if (matrix.codes[signs < 0] == (-8 if matrix.element.bits <= 4 else -128)).any():
        raise matrix.refusal(
            "with negative scales, as from scaling='mse', GPTQ or a batch norm after those, which "
            "XNNPACK refuses. Give fit or quantize_tree the rule "
            f"jaxq.Rule('*', '{matrix.format}', scaling='range')"
        )
    scale = np.where(matrix.scale, abs(matrix.scale), abs(matrix.scale).max() or 1)
    return dataclasses.replace(matrix, codes=matrix.codes * signs, scale=scale)


class _Writer:
    """A method `on_...` for each operator that has options, or constants among its inputs."""

    def __init__(self) -> None:
        self.uses, self.codes, self.subgraphs = set[Use](), dict[str, int](), list[Any]()
        self.buffers, self._buffer_of = [_table("Buffer")], dict[Any, int]()
        self._subgraph, self._made = _table("SubGraph"), dict[Any, Any]()

    def emit(self, graph: Graph) -> int:
        """The index of its subgraph."""
        outer, index = (self._subgraph, self._made), len(self.subgraphs)
        self._subgraph = own = _table("SubGraph", tensors=[], operators=[], name=f"graph_{index}")
        self.subgraphs.append(own)
        self._made = {x: self._like(x) for x in graph.inputs}
        for node in graph.nodes():
            if node.op not in ("Parameter", "Constant", "Decode"):  # a product may read it packed
                self._made[node] = getattr(self, f"on_{node.op.lower()}", self._plain)(node)
        own.inputs, own.outputs = [self._made[x] for x in graph.inputs], []
        for y in graph.outputs:  # each needs a tensor of its own
            is_shared = y.op in ("Parameter", "Constant") or self._index(y) in own.outputs
            own.outputs.append(self.on_reshape(y, y) if is_shared else self._index(y))
        for kind, tensors in ("input", own.inputs), ("output", own.outputs):
            for i, tensor in enumerate(tensors):
                own.tensors[tensor].name = f"{kind}_{i}"
        self._subgraph, self._made = outer
        return index

    def _tensor(self, shape: Sequence[int], dtype: Any, **fields: Any) -> int:
        tensors, kind = self._subgraph.tensors, getattr(schema.TensorType, str(dtype).upper())
        fields |= {"shape": list(map(int, shape)), "name": f"v{len(tensors)}", "hasRank": True}
        tensors.append(_table("Tensor", type=kind, **fields))
        return len(tensors) - 1

    def _like(self, x: Node, shape: Sequence[int] | None = None) -> int:
        shape, affine = x.shape if shape is None else shape, x.options.get("affine")
        if affine is None:
            return self._tensor(shape, x.dtype)
        return self._tensor(shape, "int8", quantization=_affine(affine.scale, affine.zero - 128))

    def _stored(self, x: np.ndarray, dtype: Any = None, quantization: Any = None) -> int:
        """Equal data, such as that of tied weights, is stored once."""
        data = packed(x.ravel(), 4) if dtype == "int4" else x.ravel().view(np.uint8)
        if (key := g.digest(data)) not in self._buffer_of:
            self._buffer_of[key] = len(self.buffers)
            self.buffers.append(_Buffer(data))
        buffer = self._buffer_of[key]
        return self._tensor(x.shape, dtype or x.dtype, buffer=buffer, quantization=quantization)

    def _index(self, x: Any) -> int:
        """For a node, an index or a list of integers."""
        if not isinstance(x, Node):
            return x if isinstance(x, int) else self._stored(np.array(x, INT))
        if x not in self._made:
            self._made[x] = self._stored(x.value) if x.op == "Constant" else self._decoded(x)
        return self._made[x]

    def _add(self, name: str, inputs: Any, like: Any, kind: str = "", **options: Any) -> Any:
        """`like` is a node, or the tensor or the list of tensors that it writes."""
        results = self._like(like) if isinstance(like, Node) else like
        operator = _table(
            "Operator",
            opcodeIndex=self.codes.setdefault(name, len(self.codes)),
            inputs=list(map(self._index, inputs)),
            outputs=results if isinstance(results, list) else [results],
        )
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = _table(f"{kind}Options", **options)
        self._subgraph.operators.append(operator)
        return results

    def _plain(self, node: Node, *others: Any, kind: str = "", **options: Any) -> Any:
        name = _NAMES.get(node.op) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op).upper()
        return self._add(name, [*node.inputs, *others], node, kind, **options)

    # Shapes

    def on_reshape(self, node: Node, x: Any = None, shape: Sequence[int] | None = None) -> int:
        y, x = self._like(node, shape), node.inputs[0] if x is None else x
        return self._add("RESHAPE", [x], y, "Reshape", newShape=self._subgraph.tensors[y].shape)

    def on_view(self, node: Node) -> int:
        x, axes = g.unviewed(node)
        if g.keeps_order(x, axes):
            return self.on_reshape(node)
        order = g.permutation(axes, x.ndim)
        y = self._add("TRANSPOSE", [x, order], self._like(node, [x.shape[a] for a in order]))
        return y if order == list(axes) else self.on_reshape(node, y)

    def on_expand(self, node: Node) -> int:
        return self._add("BROADCAST_TO", [*node.inputs, node.shape], node)

    def on_slice(self, node: Node) -> int:
        bounds = zip(
            ([0] * node.ndim, node.shape, [1] * node.ndim),
            ("start", "limit", "stride"),
            strict=True,
        )
        lists = [g.resized(tuple(x), node.options["axis"], node.options[k]) for x, k in bounds]
        return self._add("STRIDED_SLICE", [*node.inputs, *lists], node, "StridedSlice")

    def on_pad(self, node: Node) -> int:
        return self._padded(node.inputs[0], node.options["widths"], node.inputs[1])

    def _padded(self, x: Node, widths: Any, fill: Node | None) -> int:
        y = self._like(x, [n + sum(ends) for n, ends in zip(x.shape, widths, strict=True)])
        if fill is None or fill.scalar == 0:
            return self._add("PAD", [x, widths], y)
        if "affine" not in x.options:
            return self._add("PADV2", [x, widths, fill], y)
        lowest = self._stored(np.array(-128, np.int8), None, self._subgraph.tensors[y].quantization)
        return self._add("PADV2", [x, widths, lowest], y)

    def on_concat(self, node: Node) -> int:
        return self._add("CONCATENATION", node.inputs, node, "Concatenation", **node.options)

    def on_update(self, node: Node) -> int:
        return self._add("DYNAMIC_UPDATE_SLICE", node.inputs, node)

    # Arithmetic

    def _arithmetic(self, node: Node) -> int:
        return self._plain(node, kind=node.op)

    on_add = on_sub = on_mul = on_div = _arithmetic

    def _reduce(self, node: Node) -> int:
        return self._plain(node, node.options["axes"], kind="Reducer", keepDims=True)

    on_reducesum = on_reducemean = on_reduceprod = on_reducemin = on_reducemax = _reduce

    def on_argmax(self, node: Node) -> int:
        axis = [node.options["axis"]]
        return self._plain(node, axis, kind=node.op, outputType=schema.TensorType.INT32)

    on_argmin = on_argmax

    def on_cumsum(self, node: Node) -> int:
        inputs = [*node.inputs, INT.type(node.options["axis"])]
        return self._add("CUMSUM", inputs, node, "Cumsum", reverse=node.options["reverse"])

    def on_topk(self, node: Node) -> list[int]:
        results = [self._like(node), self._tensor(node.shape, INT)]
        return self._add("TOPK_V2", [*node.inputs, INT.type(node.shape[-1])], results)

    def on_result(self, node: Node) -> int:
        return self._made[node.inputs[0]][node.options["index"]]

    def on_segments(self, node: Node) -> int:
        name = f"UNSORTED_SEGMENT_{node.options['kind']}"
        return self._add(name, [*node.inputs, INT.type(node.shape[0])], node)

    def on_softmax(self, node: Node) -> int:
        return self._plain(node, kind="Softmax", beta=1.0)

    def on_gelu(self, node: Node) -> int:
        return self._plain(node, kind="Gelu", approximate=node.options["approximate"] == "tanh")

    def on_matmul(self, node: Node) -> int:
        return self._add("BATCH_MATMUL", node.inputs, node, "BatchMatMul")

    def _windowed(
        self, node: Node, spans: Sequence[int], fill: Node | None
    ) -> tuple[Any, dict[str, int]]:
        """The input, padded unless the operator's own padding is the same, and the options."""
        x, strides, padding = node.inputs[0], node.options["strides"], node.options["padding"]
        by_axis = zip(x.shape[1:3], strides, spans, strict=True)
        totals = [max((-(-n // step) - 1) * step + span - n, 0) for n, step, span in by_axis]
        is_same = list(padding) == [(n // 2, n - n // 2) for n in totals]
        given = (
            self._padded(x, [(0, 0), *padding, (0, 0)], fill)
            if np.any(padding) and not is_same
            else x
        )
        mode = schema.Padding.SAME if is_same else schema.Padding.VALID
        return given, {"padding": mode, "strideH": strides[0], "strideW": strides[1]}

    def on_maxpool(self, node: Node) -> int:
        (height, width), x = node.options["window"], node.inputs[0]
        # XNNPACK pads only with zeros, which do if nothing is less.
        has_floor = x.op == "Relu" or ("affine" in x.options and x.options["affine"].zero == 0)
        given, options = self._windowed(
            node, (height, width), None if has_floor else g.constant(-np.inf, FLOAT)
        )
        return self._add(
            _NAMES[node.op],
            [given],
            node,
            "Pool2D",
            filterHeight=height,
            filterWidth=width,
            **options,
        )

    on_averagepool = on_maxpool

    # Control flow

    def on_if(self, node: Node) -> list[int]:
        yes, no = map(self.emit, bodies := node.options["bodies"])
        results = list(map(self._like, bodies[0].outputs))
        return self._add(
            "IF", node.inputs, results, "If", thenSubgraphIndex=yes, elseSubgraphIndex=no
        )

    def on_while(self, node: Node) -> list[int]:
        test, body = map(self.emit, node.options["bodies"])
        results = list(map(self._like, node.inputs))
        return self._add(
            "WHILE", node.inputs, results, "While", condSubgraphIndex=test, bodySubgraphIndex=body
        )

    # Weights

    def _codes(
        self, matrix: Matrix, codes: np.ndarray, quantization: Any, wide: bool = False
    ) -> int:
        is_narrow = matrix.element.bits <= 4 and codes.shape[-1] % 2 == 0 and not wide
        return self._stored(codes, "int4" if is_narrow else "int8", quantization)

    def _decoded(self, node: Node) -> int:
        """Any integers, as a matrix with a row for each block."""
        matrix: Matrix = node.options["matrix"]
        if not is_integral(matrix.element):
            raise matrix.refusal("which LiteRT has no type for; use int8, int4 or int4-g32-bf16")
        self.uses |= uses_of(matrix, "DEQUANTIZE")
        codes = matrix.padded(matrix.block).reshape(-1, matrix.block)
        stored = self._codes(matrix, codes, _affine(1))
        y = self._add("DEQUANTIZE", [stored], self._tensor(codes.shape, FLOAT))
        for op, by in ("Sub", matrix.zero), ("Mul", matrix.scale), ("Add", matrix.offset):
            if op == "Mul" or by.any():
                inputs = [y, self._stored(by.reshape(-1, 1))]
                y = self._add(op.upper(), inputs, self._tensor(codes.shape, FLOAT), op)
        rows, length = matrix.codes.shape
        if length % matrix.block:
            inputs = [self.on_reshape(node, y, (rows, codes.size // rows)), [0, 0], [rows, length]]
            y = self._add("SLICE", inputs, self._tensor((rows, length), FLOAT))
        return self.on_reshape(node, y)

    def _by_channel(self, matrix: Matrix, shape: Any, axis: int = 0, wide: bool = False) -> int:
        matrix = _positive(matrix)
        codes = matrix.codes.reshape(shape).swapaxes(0, axis)
        return self._codes(matrix, codes, _affine(matrix.scale, axis=axis), wide)

    def _by_block(self, matrix: Matrix) -> int:
        matrix, block = _positive(matrix), math.gcd(matrix.block, matrix.codes.shape[1])
        scale = matrix.scale[:, np.arange(0, matrix.codes.shape[1], block) // matrix.block]
        blocks = _table(
            "BlockwiseQuantization",
            scales=self._stored(scale.astype("f2")),
            zeroPoints=-1,
            blockSize=block,
        )
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return self._codes(
            matrix, matrix.codes, _table("QuantizationParameters", detailsType=kind, details=blocks)
        )

    def on_gather(self, node: Node) -> int:
        (table, indices), axis = node.inputs, node.options["axis"]
        matrix = matrix_of(table) if table.ndim == 2 and axis == 0 else None
        if matrix and matrix.is_symmetric and matrix.is_per_channel:
            stored = self._codes(matrix, matrix.codes, _affine(matrix.scale))
        elif matrix and _has_blocks(matrix) and _has_half_scales(matrix):
            stored = self._by_block(matrix)
        else:
            return self._add("GATHER", node.inputs, node, "Gather", axis=axis)
        self.uses |= uses_of(matrix, "EMBEDDING_LOOKUP")
        count = math.prod(indices.shape)
        inputs = [self.on_reshape(indices, indices, [count]), stored]
        return self.on_reshape(
            node, self._add("EMBEDDING_LOOKUP", inputs, self._like(node, [count, table.shape[1]]))
        )

    def _operands(self, node: Node, name: str, axis: int = 0) -> list[Any]:
        """A product's weight, with its outputs on `axis`, and its bias."""
        x, w, *rest = node.inputs
        bias = rest[0] if rest else g.constant(np.zeros(w.shape[0], FLOAT))
        matrix, rounds, is_conv = matrix_of(w), node.options.get("rounds"), node.op == "Conv"
        if node.dtype == integers.BYTE:
            matrix, sums = integers.integer_weights(node)
            self.uses |= uses_of(matrix, name, node)
            scale = _affine(abs(matrix.scale) * x.options["affine"].scale)
            sums = np.where(matrix.scale[:, 0] < 0, -sums, sums)
            return [
                self._by_channel(matrix, w.shape, axis, is_conv),
                self._stored(sums, None, scale),
            ]
        if matrix and matrix.is_symmetric and matrix.is_per_channel:
            self.uses |= uses_of(matrix, name if rounds else f"{name}, decoded when loaded", node)
            stored = self._by_channel(matrix, w.shape, axis, is_conv and bool(rounds))
            shape = self._subgraph.tensors[stored].shape
            return [
                stored if rounds else self._add("DEQUANTIZE", [stored], self._tensor(shape, FLOAT)),
                bias,
            ]
        # Joining weights along their inputs makes blocks, which no format asked for.
        is_joined = matrix and matrix.is_symmetric and not matrix.format.block[0]
        if matrix and not is_conv and (rounds or not is_joined) and is_integral(matrix.element):
            _check_blocks(matrix, bool(rounds))
            self.uses |= uses_of(matrix, name, node)
            return [self._by_block(matrix), bias]
        order = [axis, *range(1, axis), 0] if axis else range(w.ndim)
        moved = g.view(w, order)
        return [moved if moved.op != "View" or not axis else self.on_view(moved), bias]

    def on_linear(self, node: Node) -> int:
        inputs = [node.inputs[0], *self._operands(node, name := "FULLY_CONNECTED")]
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": "rounds" in node.options}
        return self._add(name, inputs, node, "FullyConnected", **options)

    def on_conv(self, node: Node) -> int:
        (x, w, *_), dilations, groups = (
            node.inputs,
            node.options["dilations"],
            node.options["groups"],
        )
        spans = [(n - 1) * step + 1 for n, step in zip(w.shape[1:3], dilations, strict=True)]
        given, options = self._windowed(node, spans, None)
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        if groups == 1 or groups != x.shape[-1]:
            return self._add(
                "CONV_2D", [given, *self._operands(node, "CONV_2D")], node, "Conv2D", **options
            )
        inputs = [given, *self._operands(node, name := "DEPTHWISE_CONV_2D", 3)]
        return self._add(
            name, inputs, node, "DepthwiseConv2D", depthMultiplier=w.shape[0] // groups, **options
        )


def _has_half_scales(matrix: Matrix) -> bool:
    """The file holds float16, and XNNPACK rounds that to bfloat16."""
    with np.errstate(over="ignore"):
        kept = matrix.scale.astype("f2").astype(ml_dtypes.bfloat16).astype(FLOAT)
    return bool((abs(kept - matrix.scale) <= 2.0**-30 * abs(matrix.scale).max()).all())


def _check_blocks(matrix: Matrix, rounds: bool) -> None:
    if not _has_blocks(matrix) or not _has_half_scales(matrix):
        raise matrix.refusal(
            "and LiteRT multiplies only by symmetric integers with a scale for each channel, or by "
            "4 bits in whole blocks of 32 or more with bfloat16 scales; use int8, int4 or "
            "int4-g32-bf16"
        )
    if not rounds:
        raise matrix.refusal(
            "and LiteRT's kernel for blocks always rounds activations, with dynamic scales; pass "
            "activations='int8' and no calibration, or use int8 or int4, without blocks"
        )


def _linear(node: Node) -> Node | None:
    """Block scales below float16's normal range are scaled up, and the result down."""
    x, w, *bias = (node := integers.on_floats(node) or node).inputs
    if not (matrix := matrix_of(w)) or not _has_blocks(matrix) or _has_half_scales(matrix):
        return node
    factor = FLOAT.type(2.0 ** (14 - math.frexp(abs(matrix.scale).max())[1]))
    y = node.but(x, w.but(matrix=matrix.scaled(np.full(w.shape[0], factor)))) / factor
    return y + bias[0] if bias else y


def _erf(node: Node) -> Node:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    (x,) = node.inputs
    t, series = each("Div", 1, each("Abs", x) * 0.3275911 + 1), g.constant(0, FLOAT)
    for coefficient in 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        series = (series + coefficient) * t
    far = each("Sign", x) * each("Sub", 1, series * each("Exp", -(x * x)))
    near = (
        x * (x * x * (x * x / 10 - 1 / 3) + 1) * (2 / math.pi**0.5)
    )  # Taylor's, where that cancels
    return g.where(each("Less", each("Abs", x), 0.1), near, far)


def _rsqrt(node: Node) -> Node | None:
    """XNNPACK's gives NaN for 0, which a norm's epsilon rules out."""
    (x,) = node.inputs
    has_epsilon = x.op == "Add" and any((y.scalar or 0) > 0 for y in x.inputs)
    return None if has_epsilon else each("Div", 1, each("Sqrt", x))


def _softmax(node: Node) -> Node:
    order = [*(a for a in range(node.ndim) if a != node.options["axis"]), node.options["axis"]]
    x = g.view(node.inputs[0], order)
    return g.view(g.make("Softmax", [x], x.shape), g.inverse(order, x.ndim))


def _scatter(node: Node) -> Node:
    axis, reduction = node.options["axis"], node.options["reduction"]
    order, indices = [axis, *(a for a in range(node.ndim) if a != axis)], node.inputs[1]
    x, updates = (g.view(y, order) for y in node.inputs[::2])
    if reduction == "none":  # each row takes its last update, if it has one
        last = g.make("Segments", [g.iota(updates.shape[0]), indices], x.shape[:1], kind="MAX")
        rows = g.where(each("Less", last, 0), g.iota(x.shape[0]), last + x.shape[0])
        y = g.take(g.concatenate([x, updates], 0), rows)
    else:
        kind, op = _SEGMENTS[reduction]
        y = each(op, x, g.make("Segments", [updates, indices], x.shape, kind=kind))
    return g.view(y, g.inverse(order, x.ndim))


def _update(node: Node) -> Node:
    x, new, *starts = node.inputs
    return node.but(x, new, g.stack(starts))


def _with_few_axes(node: Node) -> Node | None:
    """Neighbouring axes that broadcast alike become one."""
    if node.ndim <= _MOST_AXES or all(x.shape == node.shape for x in node.inputs):
        return None
    groups, previous = list[list[int]](), None
    for a in g.long_axes(node.shape):
        if (pattern := [x.shape[a] == 1 for x in node.inputs]) != previous:
            groups.append([])
        groups[-1].append(a)
        previous = pattern
    inputs: Sequence[Node] = node.inputs
    if len(groups) > _MOST_AXES:
        groups, inputs = [list(range(node.ndim))], [g.expand(x, node.shape) for x in inputs]
    shape = [math.prod(node.shape[a] for a in group) for group in groups]
    y = g.make(node.op, [g.merged(x, *groups) for x in inputs], shape, node.dtype, **node.options)
    return g.reshape(y, node.shape)


def _write(graph: Graph, path: pathlib.Path) -> set[Use]:
    (writer := _Writer()).emit(graph)
    if (nbytes := sum(len(buffer.data) for buffer in writer.buffers[1:])) > _LARGEST_FILE:
        raise Unsupported(
            f"the weights take {nbytes / 1e9:.1f} GB, and a .tflite file holds 2; use fewer bits, "
            "quantize the embeddings too, or export to .onnx"
        )

    def signature(kind: str, tensors: Sequence[int]) -> list[Any]:
        return [
            _table("TensorMap", name=f"{kind}_{i}", tensorIndex=x) for i, x in enumerate(tensors)
        ]

    def code(name: str) -> Any:
        number, version = getattr(schema.BuiltinOperator, name), 2 if name == "BROADCAST_TO" else 1
        return _table(
            "OperatorCode",
            builtinCode=number,
            deprecatedBuiltinCode=min(number, 127),
            version=version,
        )

    main = writer.subgraphs[0]
    names = {
        "inputs": signature("input", main.inputs),
        "outputs": signature("output", main.outputs),
    }
    model = _table(
        "Model",
        version=3,
        description=PRODUCER,
        buffers=writer.buffers,
        subgraphs=writer.subgraphs,
        operatorCodes=list(map(code, writer.codes)),
        signatureDefs=[_table("SignatureDef", signatureKey="serving_default", **names)],
    )
    builder = flatbuffers.Builder(nbytes + 2**20)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return writer.uses


def _load(path: pathlib.Path) -> Run:
    model = interpreter.Interpreter(model_content=path.read_bytes())
    model.allocate_tensors()

    def run(xs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for details, x in zip(model.get_input_details(), xs, strict=True):
            model.set_tensor(details["index"], x)
        model.invoke()
        return [model.get_tensor(details["index"]) for details in model.get_output_details()]

    return run


def _is_own(path: pathlib.Path) -> bool:
    data = path.read_bytes()
    is_model = schema.Model.ModelBufferHasIdentifier(data, 0)
    return is_model and schema.Model.GetRootAs(data).Description() == PRODUCER.encode()


RUNTIME = Runtime(
    name="LiteRT",
    engine="ai_edge_litert",
    channels_last=True,
    fused=("ReduceMean", "Softmax", "Gelu"),
    integer_results=("Conv", "Linear"),
    rewrites={
        **dict.fromkeys(g.ELEMENTWISE, _with_few_axes),
        "Dot": products.dot_as_matmul,
        "Conv": integers.on_floats,
        "Linear": _linear,
        "Abs": lambda y: None if y.dtype == FLOAT else each("Max", y.inputs[0], -y.inputs[0]),
        "Erf": _erf,
        "Rsqrt": _rsqrt,
        "Softmax": _softmax,
        "Scatter": _scatter,
        "Update": _update,
    },
    dynamic_formats=_dynamic_formats,
    write=_write,
    load=_load,
    is_own=_is_own,
)
