"""`hf://` sources, with a stand-in for the Hub's client."""

import fnmatch
import json
import shutil
import types

import huggingface_hub
import pytest
from checkpoint_support import PUBLISHED, assert_refused, convert, run, save_tensors
from support import assert_same_bits, normal

import jaxq

TENSORS = {"a.weight": normal(4, 8), "b.weight": normal(4, 8, seed=1)}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The repository's folder. Downloads go to `cache`, beside it."""
    repository, cache = tmp_path / "repository", tmp_path / "cache"
    repository.mkdir()

    def list_repo_files(repo, revision):
        if (repo, revision) not in [("owner/model", None), ("owner/model", "v1")]:
            raise ConnectionError("no such repository")
        return [p.relative_to(repository).as_posix() for p in repository.rglob("*") if p.is_file()]

    def snapshot_download(repo, revision, allow_patterns=(), local_files_only=False):
        if local_files_only and not cache.exists():
            raise FileNotFoundError(repo)
        for pattern in allow_patterns:
            for name in fnmatch.filter(list_repo_files(repo, revision), pattern):
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(repository / name, cache / name)
        return str(cache)

    def read_header(repo, name, revision):
        data = (repository / name).read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        metadata = header.pop("__metadata__", {})
        tensors = {name: types.SimpleNamespace(**about) for name, about in header.items()}
        return types.SimpleNamespace(metadata=metadata, tensors=tensors)

    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", read_header)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return repository


def downloaded(hub):
    return {path.name for path in hub.with_name("cache").iterdir()}


def test_only_one_set_of_weights_is_downloaded(hub):
    for name, x in TENSORS.items():
        save_tensors(hub / f"{name}[1].safetensors", {name: x})
    index = {"weight_map": {name: f"{name}[1].safetensors" for name in TENSORS}}
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "tokenizer.json", "pytorch_model.bin", "consolidated.safetensors"):
        (hub / name).write_text("{}")
    assert "2 quantized" in convert("hf://owner/model out --format int8 --dry-run")
    assert downloaded(hub) == {"config.json", "model.safetensors.index.json"}
    assert_same_bits(jaxq.load("hf://owner/model@v1"), TENSORS)
    needed = {"config.json", "model.safetensors.index.json", *index["weight_map"].values()}
    assert downloaded(hub) == needed
    convert("hf://owner/model/ out --format int8 --to compressed-tensors")
    assert downloaded(hub) == needed | {"tokenizer.json"}
    assert_same_bits(jaxq.load("hf://owner/model@offline"), TENSORS)


def test_a_file_or_a_folder_inside(hub):
    for name in ("basic", "kquants"):
        shutil.copy(PUBLISHED / f"gguf-{name}" / "model.gguf", hub / f"{name}.gguf")
    (hub / "run").mkdir()
    for step in (1, 2):
        jaxq.save(hub / "run" / str(step), {"step": step}, to="orbax")
    assert_refused("inspect hf://owner/model", "name one of them: basic.gguf, kquants.gguf")
    assert_refused("inspect hf://owner/model/other", "no file or folder 'other'")
    assert_refused("inspect hf://owner/other", "cannot download hf://owner/other")
    assert len(jaxq.load("hf://owner/model/kquants.gguf")) == 7
    assert jaxq.load("hf://owner/model/run") == {"step": 2}
    assert downloaded(hub) == {"kquants.gguf", "run"}
    assert not (hub.with_name("cache") / "run" / "1").exists()


@pytest.mark.parametrize(("folder", "needs_tensors"), [("awq-gemm", False), ("gptq-int4", True)])
def test_inspecting_downloads_weights_only_to_learn_their_format(hub, folder, needs_tensors):
    shutil.copytree(PUBLISHED / folder, hub, dirs_exist_ok=True)
    assert run("inspect hf://owner/model").stdout == run(f"inspect {hub}").stdout != ""
    assert ("model.safetensors" in downloaded(hub)) == needs_tensors


def test_pickles_are_not_downloaded(hub):
    (hub / "pytorch_model.bin").write_bytes(b"PK")
    assert_refused("inspect hf://owner/model", "a pickle")
