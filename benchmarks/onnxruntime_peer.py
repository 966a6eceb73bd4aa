"""The same product in onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import jaxq


def matmul_nbits(w, accuracy_level=0):
    """MatMulNBits on the codes of int4-g32. Level 4 rounds the activations to int8."""
    (k, n), q = w.shape, jaxq.quantize(w.T, "int4-g32")
    codes = (np.asarray(q.values).astype(np.int8) + 8).astype(np.uint8).reshape(n, k // 32, 32)
    weights = {"w": codes[..., 0::2] | codes[..., 1::2] << 4, "scale": np.asarray(q.scale)}
    node = onnx.helper.make_node(
        "MatMulNBits",
        ["x", *weights],
        ["y"],
        domain="com.microsoft",
        K=k,
        N=n,
        block_size=32,
        accuracy_level=accuracy_level,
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
