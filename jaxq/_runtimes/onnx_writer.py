"""Writes a graph as ONNX, with onnxruntime's operators for packed weights."""

import ast
import contextlib
import functools
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxq._extras import import_extra
from jaxq._runtimes import graph as g
from jaxq._runtimes import indexing, integers, products
from jaxq._runtimes.graph import BOOL, FLOAT, INT, Graph, Node, Unsupported
from jaxq._runtimes.matrices import Matrix, is_integral, matrix_of, packed
from jaxq._runtimes.runtime import PRODUCER, Run, Runtime, Use, uses_of
from jaxq._version import __version__

onnx = import_extra("onnx", "a .onnx file")

_OPSET, _IR_VERSION, _CONTRIB = 23, 11, "com.microsoft"
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_BLOCKS = (256, 128, 64, 32, 16)
_PER_TENSOR = "uint8-tensor-asym"
_DIMENSION_OPS = {
    "Add": "Add",
    "Sub": "Sub",
    "Mult": "Mul",
    "Pow": "Pow",
    "max": "Max",
    "min": "Min",
}


def _bits(matrix: Matrix) -> int:
    return min(n for n in (2, 4, 8) if n >= matrix.element.bits)


def _block(matrix: Matrix) -> int | None:
    """That of MatMulNBits and GatherBlockQuantized, if they can hold the matrix."""
    half, zero = 1 << (_bits(matrix) - 1), matrix.zero
    has_codes = (zero % 1 == 0).all() and (-half <= zero).all() and (zero < half).all()
    if not is_integral(matrix.element) or matrix.offset.any() or not has_codes:
        return None
    if matrix.is_per_channel:
        return next((n for n in _BLOCKS[1:] if matrix.block % n == 0), 32)
    return next((n for n in _BLOCKS if matrix.block % n == 0), None)


def _dynamic_formats(product: Node, matrix: Matrix) -> list[str]:
    if product.op != "Linear" or not (block := _block(matrix)):
        return []
    return [f"int8-g{block}", *[_PER_TENSOR] * (matrix.is_symmetric and matrix.is_per_channel)]


def _unsigned(matrix: Matrix, codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.int8).view(np.uint8) + np.uint8(1 << (_bits(matrix) - 1))


def _type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, x: Node) -> Any:
    shape = [int(n) if g.is_static(n) else str(n) for n in x.shape]
    return onnx.helper.make_tensor_value_info(name, _type(x.dtype), shape)


class _Writer:
    """A method `on_...` for each operator that is more than a node of the same name.

    Whatever depends only on constants and shapes goes into the main graph, once.
    """

    def __init__(self, graph: Graph) -> None:
        self.uses, self.nbytes, self._count = set[Use](), 0, 0
        self.main: list[Any] = []
        self.tensors: list[Any] = []
        self._nodes, self._names, self._shared = self.main, dict[Node, str](), dict[Any, str]()
        self._inputs = graph.inputs
        # onnxruntime quantizes the float weights of a product that follows a DequantizeLinear.
        self._has_float_products = any(
            x.op in ("Linear", "Conv") and x.inputs[0].dtype == FLOAT for x in graph.all_nodes()
        )

    def emit(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        outer, self._names = self._names, dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes():
            if node.op not in ("Parameter", "Constant", "Decode"):  # a product may read it packed
                self._names[node] = getattr(self, f"on_{node.op.lower()}", self._plain)(node)
        for y, name in zip(graph.outputs, outputs, strict=True):
            self._nodes.append(onnx.helper.make_node("Identity", [self._name(y)], [name]))
        self._names = outer

    def _new_names(self, count: int) -> list[str]:
        self._count += count
        return [f"v{self._count - i}" for i in range(count)]

    def _name(self, x: Any) -> str:
        """For a node, a name or an array."""
        if isinstance(x, Node) and x.op == "Decode":
            self.uses |= uses_of(x.options["matrix"], "decoded when loaded")
            return self._fixed(
                "Reshape", self._decoded(x.options["matrix"]), self._lengths(x.shape)
            )
        if isinstance(x, Node):
            return self._tensor(x.value) if x.op == "Constant" else self._names[x]
        return x if isinstance(x, str) else self._tensor(np.asarray(x))

    def _tensor(self, x: np.ndarray) -> str:
        """Equal arrays, such as tied weights, are stored once, and in 16 bits if that is exact."""
        for narrow in (np.float16, ml_dtypes.bfloat16) if x.dtype == FLOAT and x.size > 64 else ():
            with np.errstate(over="ignore"):
                if all((y.astype(narrow).astype(FLOAT) == y).all() for y in (x.flat[:64], x)):
                    return self._fixed("Cast", x.astype(narrow), to=_type(FLOAT))
        if (key := g.digest(x)) not in self._shared:
            (self._shared[key],) = self._new_names(1)
            self.tensors.append(onnx.numpy_helper.from_array(x.copy(), self._shared[key]))
            self.nbytes += len(self.tensors[-1].raw_data)
        return self._shared[key]

    def _add(self, op: str, *inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
        """The name of its result, or a list if `outputs` is given."""
        names, results = list(map(self._name, inputs)), self._new_names(outputs or 1)
        self._nodes.append(onnx.helper.make_node(op, names, results, results[0], **attributes))
        return results if outputs else results[0]

    @contextlib.contextmanager
    def _into(self, nodes: list[Any]) -> Iterator[None]:
        outer, self._nodes = self._nodes, nodes
        yield
        self._nodes = outer

    def _fixed(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """onnxruntime computes an operator on constants when it loads the file."""
        names = tuple(map(self._name, inputs))
        if (key := (op, names, repr(attributes))) not in self._shared:
            with self._into(self.main):
                self._shared[key] = self._add(op, *names, **attributes)
        return self._shared[key]

    def _plain(self, node: Node) -> str:
        return self._add(node.op, *node.inputs, **node.options)

    # Shapes

    def _lengths(self, lengths: Sequence[Any]) -> str:
        if g.is_static(*lengths):
            return self._name(np.array(lengths, np.int64))
        trees = (ast.parse(str(n).replace("^", "**"), mode="eval").body for n in lengths)
        return self._fixed("Concat", *map(self._length, trees), axis=0)

    def _length(self, tree: Any) -> str:
        """JAX shows a symbolic length only as text."""
        match tree:
            case ast.Constant(value):
                return self._name(np.array([value], np.int64))
            case ast.Name(name):
                return self._symbol(name)
            case ast.UnaryOp(ast.USub(), x):
                return self._fixed("Neg", self._length(x))
            case ast.BinOp(x, op, y):
                name = type(op).__name__
            case ast.Call(ast.Name(name), [x, y]):
                pass
        first, second = self._length(x), self._length(y)
        if name in _DIMENSION_OPS:
            return self._fixed(_DIMENSION_OPS[name], first, second)
        rest = self._fixed("Mod", first, second)
        return (
            rest if name == "mod" else self._fixed("Div", self._fixed("Sub", first, rest), second)
        )

    def _symbol(self, name: str) -> str:
        for i, x in enumerate(self._inputs):
            for axis, n in enumerate(x.shape):
                if found := re.fullmatch(rf"(?:(\d+)\*)?{name}( [+-] \d+)?", str(n)):
                    factor, shift = found[1] or 1, (found[2] or "0").replace(" ", "")
                    length = self._fixed("Shape", f"input_{i}", start=axis, end=axis + 1)
                    length = self._fixed("Sub", length, self._lengths([int(shift)]))
                    return self._fixed("Div", length, self._lengths([int(factor)]))
        raise Unsupported(
            f"no input's axis gives the length {name!r} by itself; give each axis one symbol, "
            "with at most a factor and a constant"
        )

    def on_dim(self, node: Node) -> str:
        return self._scalar(node.options["length"])

    def _scalar(self, length: Any) -> str:
        return self._fixed("Cast", self._fixed("Squeeze", self._lengths([length])), to=_type(INT))

    def on_iota(self, node: Node) -> str:
        return self._fixed("Range", INT.type(0), self._scalar(node.shape[0]), INT.type(1))

    def on_reshape(self, node: Node, x: Any = None) -> str:
        shape, unknown = node.shape, [a for a, n in enumerate(node.shape) if not g.is_static(n)]
        shape = g.resized(shape, unknown[0], -1) if len(unknown) == 1 else shape
        return self._add(
            "Reshape", x or node.inputs[0], self._lengths(shape), allowzero=int(0 in shape)
        )

    def on_view(self, node: Node) -> str:
        x, axes = g.unviewed(node)
        if g.keeps_order(x, axes):
            return self.on_reshape(node)
        order = g.permutation(axes, x.ndim)
        y = self._add("Transpose", x, perm=order)
        return y if order == list(axes) else self.on_reshape(node, y)

    def on_expand(self, node: Node) -> str:
        return self._add("Expand", *node.inputs, self._lengths(node.shape))

    def on_slice(self, node: Node) -> str:
        bounds = (self._lengths([node.options[k]]) for k in ("start", "limit", "axis", "stride"))
        return self._add("Slice", *node.inputs, *bounds)

    def on_pad(self, node: Node) -> str:
        x, fill = node.inputs
        return self._add("Pad", x, self._lengths(_ends(node.options["widths"])), fill)

    # Arithmetic

    def on_cast(self, node: Node) -> str:
        return self._add("Cast", *node.inputs, to=_type(node.dtype))

    def on_rsqrt(self, node: Node) -> str:
        return self._add("Reciprocal", self._add("Sqrt", *node.inputs))

    def on_mod(self, node: Node) -> str:
        return self._add("Mod", *node.inputs, fmod=int(node.dtype == FLOAT))

    def _reduce(self, node: Node) -> str:
        return self._add(node.op, *node.inputs, self._lengths(node.options["axes"]))

    on_reducesum = on_reducemean = on_reduceprod = on_reducemin = on_reducemax = _reduce

    def on_argmax(self, node: Node) -> str:
        places = self._add(node.op, *node.inputs, keepdims=0, **node.options)
        return self._add("Cast", places, to=_type(INT))

    on_argmin = on_argmax

    def on_cumsum(self, node: Node) -> str:
        axis, reverse = INT.type(node.options["axis"]), int(node.options["reverse"])
        return self._add("CumSum", *node.inputs, axis, reverse=reverse)

    def on_topk(self, node: Node) -> Any:
        values, places = self._add("TopK", *node.inputs, self._lengths(node.shape[-1:]), outputs=2)
        return values, self._add("Cast", places, to=_type(INT))

    def on_result(self, node: Node) -> str:
        return self._names[node.inputs[0]][node.options["index"]]

    def on_scatter(self, node: Node) -> str:
        x, indices, updates = node.inputs
        after = self._lengths([-1, *[1] * (x.ndim - 1 - node.options["axis"])])
        spread = self._add(
            "Expand", self._add("Reshape", indices, after), self._lengths(updates.shape)
        )
        return self._add("ScatterElements", x, spread, updates, **node.options)

    def on_norm(self, node: Node) -> str:
        (x, gain, *bias), epsilon = node.inputs, node.options["epsilon"]
        if node.options["centers"]:
            return self._add("LayerNormalization", *node.inputs, epsilon=epsilon)
        return self._biased(self._add("RMSNormalization", x, gain, epsilon=epsilon), bias)

    def _biased(self, y: str, bias: Sequence[Node]) -> str:
        return self._add("Add", y, *bias) if bias else y

    def on_maxpool(self, node: Node) -> str:
        window, strides, padding = (node.options[k] for k in ("window", "strides", "padding"))
        return self._add(
            node.op, *node.inputs, kernel_shape=window, strides=strides, pads=_ends(padding)
        )

    on_averagepool = on_maxpool

    # Control flow

    def _subgraph(
        self, inputs: Any, outputs: Sequence[Node], emit: Callable[[list[str]], None]
    ) -> Any:
        nodes, names = list[Any](), self._new_names(len(outputs))
        with self._into(nodes):
            emit(names)
        described = list(map(_described, names, outputs))
        return onnx.helper.make_graph(nodes, self._new_names(1)[0], inputs, described)

    def on_if(self, node: Node) -> Any:
        (condition, *operands), bodies = map(self._name, node.inputs), node.options["bodies"]
        yes, no = (
            self._subgraph([], x.outputs, functools.partial(self.emit, x, operands)) for x in bodies
        )
        return self._add("If", condition, outputs=len(yes.output), then_branch=yes, else_branch=no)

    def on_while(self, node: Node) -> Any:
        (test, body), start = node.options["bodies"], list(map(self._name, node.inputs))
        self.emit(test, start, running := self._new_names(1))
        types = [g.parameter((), np.dtype("int64")), g.parameter((), BOOL), *node.inputs]
        names = self._new_names(len(types))

        def step(outputs: list[str]) -> None:
            self.emit(body, names[2:], outputs[1:])
            self.emit(test, outputs[1:], outputs[:1])

        loop = self._subgraph(list(map(_described, names, types)), types[1:], step)
        return self._add("Loop", "", *running, *start, outputs=len(start), body=loop)

    # Weights

    def _decoded(self, matrix: Matrix) -> str:
        """By operators that are folded. A DequantizeLinear would run at each call, or be fused
        into a product that rounds its activations."""
        element, (rows, length) = matrix.element, matrix.codes.shape
        codes, zero = matrix.padded(matrix.block), matrix.zero
        if is_integral(element):
            codes, zero = _unsigned(matrix, codes), zero + (1 << (_bits(matrix) - 1))
        elif element.name in _FLOAT8:
            codes = codes.view(element.name)
        elif not element.table:
            works = "fp8-g32" if element.bits > 4 else "int4-g32 or nf4-g64"
            raise matrix.refusal(f"which onnxruntime has no type or kernel for; use {works}")
        codes = codes.astype(ml_dtypes.uint4) if element.bits <= 4 else codes
        y = self._fixed("Cast", codes, to=_type(INT if element.table else FLOAT))
        y = self._fixed("Gather", np.array(element.table, FLOAT), y) if element.table else y
        y = self._fixed("Reshape", y, self._lengths([rows, -1, matrix.block]))
        for op, by in ("Sub", zero), ("Mul", matrix.scale), ("Add", matrix.offset):
            if op == "Mul" or by.any():
                by = by[:1, :1] if (by == by[0, 0]).all() else by
                y = self._fixed(op, y, self._fixed("Unsqueeze", by, self._lengths([2])))
        y = self._fixed("Reshape", y, self._lengths([rows, -1]))
        return self._fixed("Slice", y, *(self._lengths([n]) for n in (0, length, 1)))

    def _in_blocks(self, matrix: Matrix, block: int) -> tuple[np.ndarray, str, Any]:
        """Codes, scales and zero points for the operators that read them packed."""
        codes, bits = matrix.padded(block), _bits(matrix)
        runs = np.arange(0, codes.shape[1], block) // matrix.block
        scale = self._name(matrix.scale)
        if len(runs) != matrix.scale.shape[1]:
            scale = self._fixed("Gather", scale, runs, axis=1)
        zero = packed(_unsigned(matrix, matrix.zero[:, runs]), bits) if matrix.zero.any() else ""
        return packed(_unsigned(matrix, codes), bits), scale, zero

    def on_gather(self, node: Node) -> str:
        table, indices = node.inputs
        matrix = matrix_of(table) if table.ndim == 2 and node.options["axis"] == 0 else None
        if not matrix or not (block := _block(matrix)):
            return self._plain(node)
        self.uses |= uses_of(matrix, op := "GatherBlockQuantized")
        codes, *others = self._in_blocks(matrix, block)
        options = {"bits": _bits(matrix), "block_size": block, "gather_axis": 0, "quantize_axis": 1}
        y = self._add(op, codes, indices, *others, domain=_CONTRIB, **options)
        if table.shape[1] % block:
            return self._add("Slice", y, *(self._lengths([n]) for n in (0, table.shape[1], -1)))
        return y

    def on_linear(self, node: Node) -> str:
        (x, w, *bias), rounds = node.inputs, node.options.get("rounds")
        matrix, sizes = matrix_of(w), {"K": w.shape[1], "N": w.shape[0], "domain": _CONTRIB}
        if matrix and (x.dtype == integers.BYTE or rounds == _PER_TENSOR):
            return self._biased(self._integer_linear(node, matrix), bias)
        # On float activations, the 8-bit kernel is many times slower than decoded weights.
        if matrix and (block := _block(matrix)) and (rounds or _bits(matrix) < 8):
            self.uses |= uses_of(matrix, op := "MatMulNBits", node)
            codes, scale, zero = self._in_blocks(matrix, block)
            blocks = self._fixed(
                "Reshape", codes, self._lengths([len(codes), -1, block * _bits(matrix) // 8])
            )
            options = {
                "bits": _bits(matrix),
                "block_size": block,
                "accuracy_level": 4 if rounds else 1,
            }
            return self._add(op, x, blocks, scale, zero, "", *bias, **sizes, **options)
        if (
            matrix
            and matrix.element.table
            and matrix.block in _BLOCKS
            and not w.shape[1] % matrix.block
        ):
            self.uses |= uses_of(matrix, op := "MatMulBnb4", node)
            codes = packed(matrix.codes.reshape(-1, 2)[:, ::-1].ravel(), 4)
            y = self._add(
                op, x, codes, matrix.scale.ravel(), block_size=matrix.block, quant_type=1, **sizes
            )
            return self._biased(y, bias)
        transposed = (self._fixed if w.op in ("Constant", "Decode") else self._add)(
            "Transpose", self._floats(node, "MatMul")
        )
        return self._biased(self._add("MatMul", x, transposed), bias)

    def _floats(self, product: Node, op: str) -> str:
        if not (matrix := matrix_of(w := product.inputs[1])):
            return self._name(w)
        self.uses |= uses_of(matrix, f"{op}, decoded when loaded", product)
        return self._fixed("Reshape", self._decoded(matrix), self._lengths(w.shape))

    def _integer_linear(self, node: Node, matrix: Matrix) -> str:
        self.uses |= uses_of(matrix, "MatMulInteger", node)
        if (x := node.inputs[0]).dtype == integers.BYTE:
            given, scale, zero = self._bytes(x)
        else:
            given, scale, zero = self._add("DynamicQuantizeLinear", x, outputs=3)
        codes, center = _as_bytes(matrix)
        sums = self._add("MatMulInteger", given, self._fixed("Transpose", codes), zero, center)
        y = self._add("Cast", sums, to=_type(FLOAT))
        return self._add("Mul", y, self._add("Mul", scale, matrix.scale[:, 0]))

    def on_conv(self, node: Node) -> str:
        x, w, *bias = node.inputs
        options = {name: node.options[name] for name in ("strides", "dilations")}
        options |= {"pads": _ends(node.options["padding"]), "group": node.options["groups"]}
        if node.dtype == FLOAT:
            return self._add("Conv", x, self._floats(node, "Conv"), *bias, **options)
        matrix, sums = integers.integer_weights(node)
        self.uses |= uses_of(matrix, "QLinearConv", node)
        codes, center = _as_bytes(matrix)
        kernel = codes.reshape(w.shape), matrix.scale[:, 0], center
        return self._add("QLinearConv", *self._bytes(x), *kernel, *_affine(node), sums, **options)

    # Activations in bytes

    def _bytes(self, x: Node) -> tuple[Any, Any, Any]:
        return x, *_affine(x)

    def on_quantize(self, node: Node) -> str:
        return self._add("QuantizeLinear", *node.inputs, *_affine(node))

    def on_dequantize(self, node: Node) -> str:
        x, scale, zero = self._bytes(node.inputs[0])
        if not self._has_float_products:
            return self._add("DequantizeLinear", x, scale, zero)
        steps = self._add("Sub", self._add("Cast", x, to=_type(FLOAT)), FLOAT.type(zero))
        return self._add("Mul", steps, scale)

    def on_add(self, node: Node) -> str:
        if node.dtype != integers.BYTE:
            return self._plain(node)
        first, second = map(self._bytes, node.inputs)
        return self._add("QLinearAdd", *first, *second, *_affine(node), domain=_CONTRIB)


def _as_bytes(matrix: Matrix) -> tuple[np.ndarray, Any]:
    """The codes and their zero point.

    On x86 without VNNI, onnxruntime's faster kernels, for signed weights, add pairs of products
    in 16 bits and saturate. They are exact only up to 7 bits.
    """
    if matrix.element.bits < 8:
        return matrix.codes, np.int8(0)
    return matrix.codes.view(np.uint8) + np.uint8(128), np.uint8(128)


def _affine(node: Node) -> tuple[np.float32, np.uint8]:
    scale, zero = node.options["affine"]
    return np.float32(scale), np.uint8(zero)


def _ends(padding: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [ends[side] for side in (0, 1) for ends in padding]


def _write(graph: Graph, path: pathlib.Path) -> set[Use]:
    inputs = [f"input_{i}" for i in range(len(graph.inputs))]
    outputs = [f"output_{i}" for i in range(len(graph.outputs))]
    (writer := _Writer(graph)).emit(graph, inputs, outputs)
    described = map(_described, inputs, graph.inputs), map(_described, outputs, graph.outputs)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(writer.main, path.stem, *map(list, described)),
        opset_imports=[onnx.helper.make_opsetid(*each) for each in (("", _OPSET), (_CONTRIB, 1))],
        ir_version=_IR_VERSION,
        producer_name=PRODUCER,
        producer_version=__version__,
    )
    while writer.tensors:
        model.graph.initializer.append(writer.tensors.pop())
    is_large = writer.nbytes > _LARGEST_FILE
    onnx.save_model(model, path, save_as_external_data=is_large, location=f"{path.name}.data")
    return writer.uses


def _load(path: pathlib.Path) -> Run:
    engine = import_extra("onnxruntime", "running a .onnx file")
    options = engine.SessionOptions()
    options.log_severity_level = 4  # what matters is raised
    session = engine.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda xs: session.run(None, {f"input_{i}": x for i, x in enumerate(xs)})


def _is_own(path: pathlib.Path) -> bool:
    """The producer is the second field of the message."""
    with path.open("rb") as file:
        return file.read(8)[2:] == b"\x12\x04" + PRODUCER.encode()


RUNTIME = Runtime(
    name="ONNX",
    engine="onnxruntime",
    channels_last=False,
    fused=("ReduceMean", "Softmax", "Gelu", "Norm", "Attention"),
    integer_results=("Conv",),
    rewrites={
        "Dot": products.dot_as_matmul,
        "Update": indexing.update_as_scatter,
        "Conv": integers.on_floats,
    },
    dynamic_formats=_dynamic_formats,
    write=_write,
    load=_load,
    is_own=_is_own,
)
