"""Installs jaxq as a stranger would, into an empty environment outside the checkout."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
# What Colab's GPU runtime had in August 2026.
COLAB = """
etils==1.14.0 flax==0.11.2 huggingface_hub==1.27.0 ipywidgets==7.7.1 jax==0.7.2
jax-cuda12-plugin==0.7.2 jaxlib==0.7.2 matplotlib==3.10.0 ml_dtypes==0.6.0 numpy==2.1.3 optax==0.2.8
orbax-checkpoint==0.12.4 pip==24.1.2 protobuf==5.29.6 rich==13.9.4 safetensors==0.8.0 scipy==1.16.3
tensorstore==0.1.85 tokenizers==0.22.2 transformers==5.15.0 typer==0.27.1
"""
COLABS_CUDA = """
cublas==12.8.4.1 cuda_cupti==12.8.90 cuda_nvcc==12.8.93 cuda_nvrtc==12.8.93 cuda_runtime==12.8.90
cudnn==9.19.0.56 cufft==11.3.3.83 cusolver==11.7.3.90 cusparse==12.5.8.93 nccl==2.28.9
nvjitlink==12.8.93 nvshmem==3.4.5
"""
OPTAX_ORBAX_AND_TRANSFORMERS = """
import optax
from transformers import GPT2TokenizerFast

optimizer = optax.adam(1e-3)
optimizer.update(params, optimizer.init(params))
jaxq.save("orbax", qparams, to="orbax")
jax.tree.map(np.testing.assert_array_equal, jaxq.load("orbax"), qparams)
"""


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
    run("pip", "install", "packaging")  # as every notebook's kernel has
    monkeypatch.setenv("JAXQ_SOURCE", "nowhere")
    assert "set SOURCE" in run("python", "-c", FIRST_CELL, fails=True)

    git = ["git", "--git-dir=repository", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    subprocess.run(["git", "init", "--quiet", "--bare", "repository"], check=True)
    subprocess.run([*git, f"--work-tree={ROOT}", "add", "--all"], check=True)
    subprocess.run([*git, f"--work-tree={ROOT}", "commit", "--message=Snapshot"], check=True)
    monkeypatch.setenv("JAXQ_SOURCE", f"git+{(tmp_path / 'repository').as_uri()}")
    run("python", "-c", FIRST_CELL + "\nimport jaxq; jaxq.report({}).plot()")
    assert_main_job_runs(run)


def test_colabs_gpu_plugin_moves_with_jaxlib(run, monkeypatch):
    monkeypatch.setenv("JAXQ_SOURCE", str(ROOT))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("CXX", "no-such-compiler")  # for speed, as is the next
    monkeypatch.setenv("PIP_COMPILE", "0")
    # NVIDIA's libraries take gigabytes, so only their names and versions are installed.
    (site,) = pathlib.Path("venv").glob("lib/*/site-packages")
    for name, version in (pin.split("==") for pin in COLABS_CUDA.split()):
        about = site / f"nvidia_{name}_cu12-{version}.dist-info"
        about.mkdir()
        fields = f"Metadata-Version: 2.1\nName: nvidia_{name}_cu12\nVersion: {version}\n"
        (about / "METADATA").write_text(fields)
    run("python", "-m", "pip", "install", *COLAB.split())

    assert "Restart the runtime" in run("python", "-c", f"import jax\n{FIRST_CELL}", fails=True)
    now = dict(re.findall(r"^(\S+)==(\S+)", run("pip", "freeze"), re.MULTILINE))
    assert now["jax-cuda12-plugin"] == now["jax-cuda12-pjrt"] == now["jaxlib"] != "0.7.2"
    run("pip", "check")
    script = "\n".join([FIRST_CELL, MAIN_JOB, NNX_AND_PALLAS, OPTAX_ORBAX_AND_TRANSFORMERS])
    output = run("python", "-c", script)
    assert "JAX runs on: cpu" in output and "2 quantized" in output


@pytest.mark.parametrize("other", ["transformers==4.57.6", "google-tunix==0.1.8"])
def test_the_requirements_resolve_beside(other):
    """For the packages that both name. Tunix's whole tree takes minutes to resolve."""

    def resolve(*requirements):
        options = "--dry-run --ignore-installed --no-deps --only-binary=:all: --python-version=3.13"
        pip = [sys.executable, "-m", "pip", "install", *options.split(), "--target=unused"]
        return json.loads(subprocess.check_output([*pip, "--quiet", "--report=-", *requirements]))

    def name(requirement):
        return canonicalize_name(Requirement(requirement).name)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    ours = [*project["dependencies"], *extras["hub"], *extras["gguf"]]
    theirs = resolve(other)["install"][0]["metadata"]["requires_dist"]
    theirs = [requirement for requirement in theirs if "extra ==" not in requirement]
    shared = {*map(name, ours)} & {*map(name, theirs)}
    assert {"huggingface-hub", "safetensors"} <= shared
    resolve(*(requirement for requirement in ours + theirs if name(requirement) in shared))
