"""The same work in Qwix and onnxruntime."""

import jax
import numpy as np
import onnx
import onnxruntime
import qwix

import jaxq

# Qwix's type and tile size for each jaxq format.
QWIX_FORMATS = {
    "int8": ("int8", None),
    "fp8": ("float8_e4m3fn", None),
    "mxfp8": ("mxfp8", 32),
    "int4-g32": ("int4", 32),
    "nf4-g64": ("nf4", 64),
    "mxfp4": ("mxfp4", 32),
    "nvfp4": ("nvfp4", 16),
}


def _qwix_type(format):
    name, tile = QWIX_FORMATS[format]
    return (np.dtype(name) if name.startswith(("int", "float")) else name), tile


def qwix_quantize(w, format, axis):
    qtype, tile = _qwix_type(format)
    tiles = {axis: tile} if tile else None
    return qwix.quantize(w, qtype, channelwise_axes=[1 - axis], tiled_axes=tiles)


def qwix_matmul(x, w):
    return qwix.dot_general(x, w, (((1,), (0,)), ((), ())))


def qwix_model(model, variables, format, *example):
    """The model and its variables, with the Dense layers of the blocks quantized."""
    qtype, tile = _qwix_type(format)
    rule = qwix.QuantizationRule(module_path=r"h_\d+/.*/c_\w+", weight_qtype=qtype, tile_size=tile)
    model = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    abstract = jax.eval_shape(model.init, jax.random.key(0), *example)
    return model, {"params": qwix.quantize_params(variables["params"], abstract["params"])}


def matmul_nbits(w):
    """onnxruntime's MatMulNBits with float activations, on the codes of int4-g32."""
    (k, n), q = w.shape, jaxq.quantize(w.T, "int4-g32")
    codes = (np.asarray(q.values).astype(np.int8) + 8).astype(np.uint8).reshape(n, k // 32, 32)
    weights = {"w": codes[..., 0::2] | codes[..., 1::2] << 4, "scale": np.asarray(q.scale)}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", K=k, N=n, block_size=32
    )
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name, width in (("x", k), ("y", n))
    )
    constants = [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "matmul", [x], [y], constants)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    # Spinning threads would take the cores from whichever contender runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": np.asarray(x)})[0]
