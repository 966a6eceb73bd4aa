import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from support import assert_same_bits, normal
from typer.testing import CliRunner

import jaxq
from jaxq._cli import app

TENSORS = {
    "h.0.attn.c_attn.weight": normal(32, 96),
    "h.0.attn.c_attn.bias": np.float32([np.nan, -0.0, 1e-40] * 32),
    "h.0.mlp.c_fc.weight": normal(32, 128).astype("bfloat16"),
    "h.0.mlp.c_proj.weight": normal(128, 32).astype("float16"),
    "wte.weight": normal(10, 32),
    "position_ids": np.arange(4, dtype=np.int64) << 40,
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(TENSORS, "in", metadata={"format": "pt"})
    return tmp_path / "in"


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_convert_and_inspect(source):
    before = source.read_bytes()
    result = run("convert in out --format mxfp4 --rule *c_fc*=none --rule wte.*=int8")
    assert result.exit_code == 0
    assert "3 quantized" in result.stdout
    expected = {
        **TENSORS,
        "h.0.attn.c_attn.weight": jaxq.quantize(TENSORS["h.0.attn.c_attn.weight"], "mxfp4", axis=0),
        "h.0.mlp.c_proj.weight": jaxq.quantize(TENSORS["h.0.mlp.c_proj.weight"], "mxfp4", axis=0),
        "wte.weight": jaxq.quantize(TENSORS["wte.weight"], "int8"),
    }
    assert_same_bits(jaxq.load("out"), expected)
    assert safetensors.safe_open("out", "numpy").metadata()["format"] == "pt"
    assert source.read_bytes() == before
    lines = [line.split() for line in run("inspect out").stdout.splitlines()]
    assert ["h.0.attn.c_attn.weight", "32x96", "mxfp4", "1,632", "4.25"] in lines
    assert run("convert in out --format int8 --force").exit_code == 0


def test_a_hub_source(source, monkeypatch):
    files = {("owner/model", "model.safetensors"): source}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: files[name])
    assert run("convert hf://owner/model out --format int8").exit_code == 0
    assert jaxq.load("out").keys() == TENSORS.keys()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert in out --format int44", "unknown format 'int44'"),
        ("convert in out --format int8 --rule mlp", "not PATTERN=FORMAT"),
        ("convert in out --format int8 --rule mlp=int4", "Nearest paths: 'h.0.mlp."),
        ("convert in out --format int8 --rule *=none", "no weight that these rules quantize"),
        ("convert in bad --format int8", "pass --force"),
        ("convert in in --format int8 --force", "is the source"),
        ("convert in missing/out --format int8", "create the folder missing"),
        ("convert in . --format int8", "is a folder"),
        ("convert . out --format int8", "is a folder"),
        ("convert missing out --format int8", "missing"),
        ("convert bad out --format nvfp4", "tensor 'fc.weight' holds NaN or Inf"),
        ("convert hf://gpt2 out --format int8", "hf://OWNER/MODEL"),
        ("inspect missing", "missing"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(source, command, message):
    safetensors.numpy.save_file({"fc.weight": np.float32([[1, np.nan]])}, "bad")
    before = {file: file.read_bytes() for file in source.parent.iterdir()}
    result = run(command)
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert message in result.stderr.splitlines()[-1]
    assert {file: file.read_bytes() for file in source.parent.iterdir()} == before
