"""Installs jaxq as a stranger would, into an empty environment outside the checkout."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import venv

import pytest

import jaxq

pytestmark = pytest.mark.install

ROOT = pathlib.Path(__file__).parent.parent
README = (ROOT / "README.md").read_text("utf-8")
MAIN_JOB = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
CONVERSION = re.findall(r"&& jaxq (convert .*)", README)[0]
NNX_AND_PALLAS = """
import jaxq, numpy as np
from flax import nnx

layer, x = jaxq.quantize_tree(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "mxfp4"), np.ones((2, 64), "f4")
y = jaxq.with_qarrays(layer, implementation="pallas")(x)
np.testing.assert_allclose(y, jaxq.dequantize(layer)(x), atol=1e-5)
"""
NATIVE = """
import jaxq, numpy as np

x, q = np.ones((2, 64), "f4"), jaxq.quantize(np.ones((64, 8), "f4"), "mxfp4", axis=0)
print("default", (x @ q).sum())
print("native", jaxq.matmul(x, q, implementation="native").sum())
"""
NOTEBOOK = json.loads((ROOT / "notebooks" / "1_formats.ipynb").read_bytes())
FIRST_CELL = next("".join(c["source"]) for c in NOTEBOOK["cells"] if c["cell_type"] == "code")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs one of the empty environment's programs, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("venv", with_pip=True)
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")

    def run(program, *args, fails=False):
        result = subprocess.run([scripts / program, *args], capture_output=True, text=True)
        assert bool(result.returncode) == fails, result.stderr
        return result.stdout + result.stderr

    yield run
    shutil.rmtree(tmp_path / "venv")


def assert_main_job_runs(run):
    assert "2 quantized" in run("python", "-c", MAIN_JOB)
    assert "native 1024" in run("python", "-c", NATIVE)
    assert "x larger" in run("jaxq", "convert", "model.safetensors", "wide", "--format", "float32")
    assert "mxfp4" in run("jaxq", "convert", "wide", "small", "--format", "mxfp4", "--to", "orbax")
    assert run("jaxq", "--version") == f"jaxq {jaxq.__version__}\n"


def test_a_plain_install_has_nnx_and_pallas_and_converts_gpt2(run):
    run("pip", "install", ROOT)
    run("python", "-c", NNX_AND_PALLAS + NATIVE)
    run("pip", "install", f"{ROOT}[hub]")
    assert "48 quantized" in run("jaxq", *CONVERSION.split())


def test_without_a_compiler(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run("pip", "install", ROOT)
    output = run("python", "-c", NATIVE, fails=True)
    assert "default 1024" in output and "install a C++17 compiler" in output


def test_a_wheel(run):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT], check=True)
    run("pip", "install", *pathlib.Path().glob("*.whl"))
    assert_main_job_runs(run)
    files = run("pip", "show", "--files", "jaxq")
    assert all(name in files for name in ("LICENSE", "py.typed"))
    assert "accelerator.py" not in files

    pathlib.Path("model.gguf").write_bytes(b"GGUF" + bytes(60))
    assert 'pip install "gguf' in run("jaxq", "inspect", "model.gguf", fails=True)
    assert 'pip install "huggingface_hub' in run("jaxq", "inspect", "hf://owner/model", fails=True)
    plot = "import jaxq; jaxq.report({}).plot()"
    assert 'pip install "matplotlib' in run("python", "-c", plot, fails=True)


def test_a_git_url_through_a_notebooks_first_cell(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXQ_SOURCE", "nowhere")
    assert "set SOURCE" in run("python", "-c", FIRST_CELL, fails=True)

    git = ["git", "--git-dir=repository", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    subprocess.run(["git", "init", "--quiet", "--bare", "repository"], check=True)
    subprocess.run([*git, f"--work-tree={ROOT}", "add", "--all"], check=True)
    subprocess.run([*git, f"--work-tree={ROOT}", "commit", "--message=Snapshot"], check=True)
    monkeypatch.setenv("JAXQ_SOURCE", f"git+{(tmp_path / 'repository').as_uri()}")
    run("python", "-c", FIRST_CELL + "\nimport jaxq; jaxq.report({}).plot()")
    assert_main_job_runs(run)
