"""`hf://` sources, with a stand-in for the Hub's client."""

import fnmatch
import json
import os
import pathlib
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from checkpoint_support import PUBLISHED, assert_refused, convert, run, save_tensors
from support import assert_same_bits, normal

import jaxq
from jaxq._checkpoints.hub import model_files, open_named

pytestmark = pytest.mark.unoptimized

TENSORS = {"a.weight": normal(4, 8), "b.weight": normal(4, 8, seed=1)}


FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The folder of the repository's first commit. Downloads go to `cache`, beside it."""
    commits, cache, refs = tmp_path / "commits", tmp_path / "cache", {}
    (commits / FIRST).mkdir(parents=True)

    def resolve(repo, revision):
        branches = {None: max(os.listdir(commits)), "v1": FIRST, "refs/pr/1": FIRST}
        commit = branches.get(revision, revision)
        if repo != "owner/model" or not (commits / commit).exists() or os.path.exists("offline"):
            raise ConnectionError("no such repository")
        return commit

    def files_of(commit):
        files = filter(pathlib.Path.is_file, (commits / commit).rglob("*"))
        return [file.relative_to(commits / commit).as_posix() for file in files]

    def snapshot_download(repo, revision, allow_patterns, local_files_only=False):
        if local_files_only:
            if (repo, revision) not in refs:
                raise FileNotFoundError(repo)
            return str(cache / refs[repo, revision])
        commit = refs[repo, revision] = resolve(repo, revision)
        refs[repo, commit] = commit
        for pattern in allow_patterns:
            for name in fnmatch.filter(files_of(commit), pattern):
                (cache / commit / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(commits / commit / name, cache / commit / name)
        return str(cache / commit)

    def read_header(repo, name, revision):
        data = (commits / resolve(repo, revision) / name).read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        metadata = header.pop("__metadata__", {})
        tensors = {name: SimpleNamespace(**about) for name, about in header.items()}
        return SimpleNamespace(metadata=metadata, tensors=tensors)

    client = {
        "model_info": lambda repo, revision: SimpleNamespace(sha=resolve(repo, revision)),
        "list_repo_files": lambda repo, revision: files_of(resolve(repo, revision)),
        "get_cached_repo_tree": lambda repo, revision: [
            SimpleNamespace(path=path) for path in files_of(revision)
        ],
        "snapshot_download": snapshot_download,
        "parse_safetensors_file_metadata": read_header,
    }
    for name, function in client.items():
        monkeypatch.setattr(huggingface_hub, name, function, raising=False)
    monkeypatch.chdir(tmp_path)
    return commits / FIRST


def downloaded():
    return {*os.listdir(f"cache/{FIRST}")}


def go_offline():
    pathlib.Path("offline").touch()


def save_shards(folder, shard_name):
    for name, x in TENSORS.items():
        save_tensors(folder / shard_name.format(name), {name: x})
    index = {"weight_map": {name: shard_name.format(name) for name in TENSORS}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return {"model.safetensors.index.json", *index["weight_map"].values()}


def test_only_one_set_of_weights_is_downloaded(hub):
    needed = {"config.json", *save_shards(hub, "{}[1].safetensors")}
    for name in ("config.json", "tokenizer.json", "pytorch_model.bin", "consolidated.safetensors"):
        (hub / name).write_text("{}")
    assert "2 quantized" in convert("hf://owner/model out --format int8 --dry-run")
    assert downloaded() == {"config.json", "model.safetensors.index.json"}
    assert_same_bits(jaxq.load("hf://owner/model@v1"), TENSORS)
    assert downloaded() == needed
    convert("hf://owner/model/ out --format int8 --to compressed-tensors")
    assert downloaded() == needed | {"tokenizer.json"}
    go_offline()
    assert_same_bits(jaxq.load("hf://owner/model"), TENSORS)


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
    assert downloaded() == {"kquants.gguf", "run"}
    assert not os.path.exists(f"cache/{FIRST}/run/1")


@pytest.mark.parametrize(("folder", "needs_tensors"), [("awq-gemm", False), ("gptq-int4", True)])
def test_inspecting_downloads_weights_only_to_learn_their_format(hub, folder, needs_tensors):
    shutil.copytree(PUBLISHED / folder, hub, dirs_exist_ok=True)
    assert run("inspect hf://owner/model").stdout == run(f"inspect {hub}").stdout != ""
    assert ("model.safetensors" in downloaded()) == needs_tensors


def test_a_name_may_say_that_it_is_a_model(hub):
    save_tensors(hub / "model.safetensors", TENSORS)
    assert_same_bits(jaxq.load("hf://models/owner/model@v1"), TENSORS)
    assert_refused("inspect hf://datasets/owner/model", "names no model")


def test_pickles_are_not_downloaded(hub):
    (hub / "pytorch_model.bin").write_bytes(b"PK")
    assert_refused("inspect hf://owner/model", "a pickle")


@pytest.mark.parametrize("after", ["model_info", "list_repo_files", "snapshot_download"])
def test_a_commit_that_lands_meanwhile_is_not_mixed_in(hub, monkeypatch, after):
    save_shards(hub, "{}.safetensors")
    call = getattr(huggingface_hub, after)

    def call_then_push(*args, **kwargs):
        result = call(*args, **kwargs)
        hub.with_name(SECOND).mkdir(exist_ok=True)
        save_shards(hub.with_name(SECOND), "new-{}.safetensors")
        return result

    monkeypatch.setattr(huggingface_hub, after, call_then_push)
    checkpoint = open_named("hf://owner/model")
    assert_same_bits({name: x.read() for name, x in checkpoint.tree.items()}, TENSORS)
    assert checkpoint.folder.name == model_files(checkpoint.name, bool).name == FIRST


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1", FIRST])
def test_revisions(hub, revision):
    hub.with_name(SECOND).mkdir()
    save_tensors(hub / "model.safetensors", TENSORS)
    for path in (f"hf://owner/model@{revision}", f"hf://owner/model@{revision}/model.safetensors"):
        assert_same_bits(jaxq.load(path), TENSORS)
        assert_same_bits(jaxq.load(pathlib.Path(path)), TENSORS)


def test_companion_files_are_all_there_or_it_is_an_error(hub, monkeypatch):
    (hub / "small" / "1_Pooling").mkdir(parents=True)
    save_tensors(hub / "small" / "model.safetensors", TENSORS)
    for name in ("other.json", "small/config.json", "small/1_Pooling/config.json", "small/a.txt"):
        (hub / name).write_text("{}")
    folder = model_files("hf://owner/model/small/model.safetensors", lambda f: f.endswith(".json"))
    assert downloaded() == {"small"}
    assert {*os.listdir(folder)} == {"config.json", "1_Pooling"}
    assert model_files(str(folder / "config.json"), bool) == folder
    go_offline()
    assert model_files("hf://owner/model/small", lambda f: f == "1_Pooling/config.json") == folder
    with pytest.raises(FileNotFoundError, match=r"the cache lacks a\.txt"):
        model_files("hf://owner/model/small", lambda f: f.endswith(".txt"))
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", None)
    with pytest.raises(FileNotFoundError, match="nothing says whether the cache has all"):
        model_files("hf://owner/model/small", lambda f: f.endswith(".json"))


def test_local_names_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder, name in [("a", "MODEL.SAFETENSORS"), ("b", "Weights.SafeTensors")]:
        os.mkdir(folder)
        save_tensors(tmp_path / folder / name, TENSORS)
        assert_same_bits(jaxq.load(f"~/{folder}"), TENSORS)
    assert_refused("inspect gs://b/x", "not gs:// URLs; copy the checkpoint")
    assert_refused("inspect hf://model", "names no model")
