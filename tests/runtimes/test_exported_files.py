"""The check before a file is moved into place, what may be replaced, and a browser's runtime."""

import json
import os
import subprocess

import jax
import numpy as np
import onnx
import pytest
from runtime_support import SUFFIXES, decibels, run_file
from runtimes.test_formats import X, network, product, weights
from runtimes.test_layers import IMAGES, Inline, attention, randomized

import jaxq
from jaxq._runtimes import onnx_writer, primitives

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_wrong_file_never_replaces_a_right_one(suffix, tmp_path, monkeypatch):
    def fn(p, x):
        return jax.numpy.sin(product(p, x))

    result = jaxq.export_model(path := tmp_path / f"m{suffix}", fn, weights("int8"), X)
    assert 100 < result.sqnr_db < 200
    assert f"{result.sqnr_db:.1f} dB" in str(result)
    assert result.rows[0].operator in result._repr_html_()
    before = path.read_bytes()
    monkeypatch.setitem(primitives.ROWS, "sin", primitives.ROWS["cos"])
    with pytest.raises(
        ValueError, match=r"output 0 agrees with jaxq's to only .* nothing was written"
    ):
        jaxq.export_model(path, fn, weights("int8"), X)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_jaxqs_own_file_is_replaced_unless_forced(suffix, tmp_path):
    (path := tmp_path / f"m{suffix}").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match="force=True"):
        jaxq.export_model(path, product, weights("int8"), X)
    jaxq.export_model(path, product, weights("int8"), X, force=True)
    assert jaxq.export_model(path, product, weights("int4"), X).nbytes == path.stat().st_size


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "_LARGEST_FILE", 1000)
    path, data = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    data.write_bytes(b"mine")
    with pytest.raises(OSError, match=r"m\.onnx\.data exists"):
        jaxq.export_model(path, product, weights("int8"), X)
    data.unlink()
    for format in "int8", "int4-g32":
        result = jaxq.export_model(path, product, params := weights(format), X)
        assert result.nbytes == path.stat().st_size + data.stat().st_size
        assert path.stat().st_size < 4000
        assert path.stat().st_mode == data.stat().st_mode
        assert decibels(run_file(path, X)[0], X @ np.asarray(params["w"])) > 100
    onnx.checker.check_model(path, full_check=True)


def test_bad_arguments_say_what_to_do(tmp_path):
    params, rows = weights("int8"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 192"), "f4")
    for name, fn, tree, x, message in [
        ("m.pb", product, params, X, r"must end in \.onnx or \.tflite"),
        ("m.tflite", product, params, rows, "fixed shapes"),
        ("m.onnx", product, params, jaxq.quantize(X, "int8"), "an input is a QArray"),
        ("m.onnx", product, jax.eval_shape(lambda: params), X, "export real weights"),
        ("m.onnx", lambda p, x: x @ params["w"], {}, X, "not in the tree"),
        ("m.onnx", lambda p, x: x @ jax.numpy.asarray(params["w"]), {}, X, "as an argument"),
        ("m.onnx", lambda p, x: None, params, X, "returns no array"),
        ("m.onnx", lambda p, key: jax.random.normal(key), params, jax.random.key(0), "an input"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jaxq.export_model(tmp_path / name, fn, tree, x)
    assert not list(tmp_path.iterdir())


IN_NODE = """
const ort = require("onnxruntime-web"), fs = require("fs");
const {path, values, shape} = JSON.parse(fs.readFileSync(0));
ort.env.wasm.numThreads = 1;
ort.InferenceSession.create(fs.readFileSync(path))
  .then(session => session.run({input_0: new ort.Tensor("float32", values, shape)}))
  .then(results => console.log(JSON.stringify(Array.from(results.output_0.data))));
"""


@pytest.mark.web
def test_onnxruntime_web_gives_the_same_result(tmp_path):
    def fn(x):
        return network(x), attention()(jax.nn.standardize(x[:, 0]))

    model = Inline(lambda x: jax.numpy.concatenate([y.ravel() for y in fn(x)]))
    rules = [jaxq.Rule("*Attention*kernel", "int4-g16"), jaxq.Rule("*kernel", "int8")]
    params = jaxq.quantize_tree(randomized(model, IMAGES), rules)
    seen = jaxq.calibrate(model.apply, params, [IMAGES], progress=False)
    options = {"activations": [jaxq.Rule("*Conv*", "uint8-asym")], "calibration": seen}
    jaxq.export_model(path := tmp_path / "m.onnx", model.apply, params, IMAGES, **options)
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", tmp_path, "onnxruntime-web"], check=True
    )
    given = json.dumps(
        {"path": os.fspath(path), "values": IMAGES.ravel().tolist(), "shape": IMAGES.shape}
    )
    printed = subprocess.check_output(["node", "-e", IN_NODE], input=given, text=True, cwd=tmp_path)
    assert decibels(json.loads(printed), run_file(path, IMAGES)[0]) > 50
