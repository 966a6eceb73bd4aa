"""Runs the examples in the README and the manual."""

import json
import pathlib
import re
import shutil

import orbax.checkpoint as ocp
import pytest
from checkpoint_support import PUBLISHED, run
from language_support import LLAMA, text_of, write_gguf, write_model
from safetensors.numpy import save_file
from support import normal

import jaxq

pytestmark = pytest.mark.unoptimized

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES["benchmarks"] = ROOT / "benchmarks" / "README.md"
SLOW = "accuracy.md"  # its examples fit and search several times
FITS = "runtimes.md"  # its example is slow too
TUTORIAL = "tutorial.md"  # it needs a stand-in of its own
IN_OTHER_LIBRARIES = "libraries.md"  # `pytest -m libraries` runs its examples


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def commands(page):
    return re.findall(r"(?:^|&& )jaxq (.*)", "".join(blocks(page, "sh")), re.MULTILINE)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_ins():
    """Small ones for the files and the Hub models that the examples name."""
    write_gguf("base.gguf", write_model("hub", LLAMA | {"num_hidden_layers": 2}, "bfloat16"))
    tokenizer = json.loads((path := pathlib.Path("hub/tokenizer.json")).read_bytes())
    tokenizer["pre_tokenizer"] = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
    }
    tokenizer["model"]["vocab"]["ab"], tokenizer["model"]["merges"] = 31, ["a b"]
    path.write_text(json.dumps(tokenizer))
    shutil.copy(PUBLISHED / "gguf-basic" / "model.gguf", ".")
    for seed, name in enumerate(["train.txt", "test.txt"]):
        pathlib.Path(name).write_text(text_of(600, seed), "utf-8")


def offline(text):
    return re.sub(r"hf://[\w./-]+", "hub", text)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page not in (SLOW, TUTORIAL, IN_OTHER_LIBRARIES, FITS) and blocks(page, "python")
    ],
)
def test_python_examples(page, stand_ins):
    exec(offline("\n".join(blocks(page, "python"))), {"__name__": "example"})


@pytest.mark.parametrize("page", [page for page in PAGES if page != SLOW and commands(page)])
def test_commands(page, stand_ins):
    params = {"embed": {"embedding": normal(8, 32)}, "dense": {"kernel": normal(32, 8)}}
    shutil.copy("hub/model.safetensors", ".")
    with ocp.CheckpointManager(pathlib.Path("runs/lm").resolve()) as manager:
        manager.save(1, args=ocp.args.StandardSave({"params": params, "opt_state": params}))
    for command in commands(page):
        command += " --dry-run" * (page != SLOW and "--calibrate" in command)
        result = run(offline(command))
        assert result.exit_code == 0, f"{command}: {result.stderr}"


@pytest.mark.thorough
def test_the_slow_pages_python_examples(stand_ins):
    test_python_examples(SLOW, stand_ins)


@pytest.mark.thorough
def test_the_slow_pages_commands(stand_ins):
    test_commands(SLOW, stand_ins)


@pytest.mark.thorough
def test_the_examples_of_exports():
    test_python_examples(FITS, None)


@pytest.mark.thorough
def test_the_tutorial(monkeypatch):
    config = {"model_type": "gpt2", "vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    tensors = write_model("hub", config)
    save_file({f"transformer.{name}": x for name, x in tensors.items()}, "hub/model.safetensors")
    tokenizer = pathlib.Path("hub/tokenizer.json")
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_bytes()) | {"truncation": None}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: f"hub/{name}")
    test_python_examples(TUTORIAL, None)
    assert pathlib.Path("distilgpt2.onnx").exists()


def test_the_api_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.rst").read_text("utf-8")
    found = set(re.findall(r"^\.\. auto\w+:: (?:jaxq\.)?([\w.]+)", reference, re.MULTILINE))
    modules = {f"compat.{name}" for name in jaxq.compat.__all__}
    assert found >= {*jaxq.__all__, *modules} - {"compat"}


def test_each_common_error_is_one_that_jaxq_gives():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("jaxq/**/*.py"))
    phrases = re.findall(r'^### .*?"(.*)"', PAGES["errors.md"].read_text("utf-8"), re.MULTILINE)
    assert phrases
    assert [phrase for phrase in phrases if phrase not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_and_scripts_exist(page):
    text = PAGES[page].read_text("utf-8")
    for script in re.findall(r"benchmarks/\w+\.py", text):
        assert (ROOT / script).exists()
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = PAGES[page].parent / (name or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
