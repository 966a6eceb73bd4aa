"""Runs exported files as their users do, with each runtime's default options."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import interpreter
from support import sampled

import jaxq

SUFFIXES = [".onnx", ".tflite"]


def in_both(cases, every):
    return sampled([(case, suffix) for case in cases for suffix in SUFFIXES], every)


def run_file(path, *args):
    inputs = [np.asarray(x) for x in jax.tree.leaves(args)]
    inputs = [x.astype("f4") if "float" in x.dtype.name else x for x in inputs]
    named = {f"input_{i}": x for i, x in enumerate(inputs)}
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(None, named)
    results = interpreter.Interpreter(str(path)).get_signature_runner()(**named)
    return [results[f"output_{i}"] for i in range(len(results))]


def operators(path):
    """Those that onnxruntime runs, once it has optimized the file, or those of a LiteRT file."""
    if path.suffix == ".tflite":
        return collections.Counter(op["op_name"] for op in _litert_operators(path))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)


def _litert_operators(path):
    model = interpreter.Interpreter(str(path))
    model.allocate_tensors()
    return model._get_ops_details()


def decibels(found, expected):
    found, expected = np.asarray(found, "f8"), np.asarray(expected, "f8")
    return 10 * np.log10(np.square(expected).sum() / (np.square(found - expected).sum() + 1e-300))


def abstract(args):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), args)


def check_export(path, fn, tree, *args, least=90, expected=None, **options):
    """Against the float function on dequantized weights, and without the export's own check."""
    result = jaxq.export_model(path, fn, tree, *abstract(args), **options)
    expected = jax.jit(fn)(jaxq.dequantize(tree), *args) if expected is None else expected
    for y, wanted in zip(run_file(path, *args), jax.tree.leaves(expected), strict=True):
        assert y.shape == wanted.shape
        if y.dtype != np.float32:
            np.testing.assert_array_equal(y, wanted, strict=True)
            continue
        is_finite = np.isfinite(wanted := np.asarray(wanted, "f4"))
        np.testing.assert_array_equal(y[~is_finite], wanted[~is_finite])
        if not (y == wanted)[is_finite].all():
            assert (found := decibels(y[is_finite], wanted[is_finite])) > least, found
    return result
