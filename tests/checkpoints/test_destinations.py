"""Every writer replaces only what it wrote, and leaves everything as it was if it fails."""

import os
import pathlib
import shutil
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checkpoint_support import (
    CONTAINERS,
    assert_refused,
    convert,
    save_model,
    save_tensors,
    snapshot,
)
from flax import serialization
from support import assert_same_bits, normal

import jaxq

pytestmark = pytest.mark.unoptimized

TENSORS = {"fc.weight": normal(8, 32)}
MINE = {".git/config": b"mine", "README.md": b"my card", "tuned/model.safetensors": b"my floats"}
each_folder = pytest.mark.parametrize("to", ["orbax", "compressed-tensors"])


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_model("base", TENSORS)
    put(folder, {"README.md": b"their card", "tokenizer.json": b"{}"})
    return folder


def put(folder, files):
    for name, data in files.items():
        (path := pathlib.Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def save(to, format="int8", **options):
    options |= {"base": "base"} if to == "compressed-tensors" else {}
    jaxq.save("out", jaxq.quantize_tree(TENSORS, format), to=to, **options)


def assert_holds(format, others=MINE):
    assert str(jaxq.load("out")["fc.weight"].format) == format
    assert {name: pathlib.Path("out", name).read_bytes() for name in others} == others
    assert not [*pathlib.Path().rglob(".jaxq-*")]


def assert_needs_force(write, message="force=True"):
    before = snapshot(".")
    with pytest.raises(FileExistsError, match=message):
        write()
    assert snapshot(".") == before


@each_folder
def test_a_folders_other_files_stay(to):
    save(to)
    put("out", MINE)
    save(to, "int4")
    assert_holds("int4")
    convert(f"base out --format int5 --to {to} --force")
    assert_holds("int5")


@each_folder
def test_weights_that_jaxq_did_not_write_need_force(to):
    if to == "orbax":
        ocp.PyTreeCheckpointer().save(pathlib.Path("out").absolute(), TENSORS)
    else:
        save(to)
        save_tensors("out/model.safetensors", TENSORS)  # a fine-tune, saved over the export
    put("out", MINE)
    assert_needs_force(lambda: save(to))
    save(to, force=True)
    assert_holds("int8")


def test_an_export_into_a_clone_and_over_shards():
    put("out", MINE)
    convert("base out --format int8 --to compressed-tensors")
    assert_holds("int8")
    shards = {"model-00001-of-00002.safetensors": b"1", "model.safetensors.index.json": b"{}"}
    put("out", shards)
    assert_needs_force(lambda: save("compressed-tensors"), "model-00001-of-00002")
    save("compressed-tensors", force=True)
    assert not any(pathlib.Path("out", name).exists() for name in shards)


def test_an_export_takes_back_its_own_files_and_keeps_edited_ones(base):
    put(base, {"chat_template.jinja": b"old"})
    save("compressed-tensors")
    (base / "chat_template.jinja").unlink()
    put("out", {"tokenizer.json": b"edited"})
    assert_needs_force(lambda: save("compressed-tensors"), "tokenizer.json, which jaxq did not")
    put("out", {"tokenizer.json": b"{}"})
    save("compressed-tensors")
    assert not pathlib.Path("out/chat_template.jinja").exists()


def test_an_index_keeps_engines_from_other_safetensors_files():
    put("out", {"tuned.safetensors": b"my floats"})
    save("compressed-tensors")
    assert jaxq.load("out/model.safetensors.index.json").keys() == TENSORS.keys()
    assert_holds("int8", {"tuned.safetensors": b"my floats"})


@pytest.mark.parametrize("to", CONTAINERS)
@pytest.mark.parametrize("kind", ["safetensors", "msgpack", "text"])
def test_a_file_that_jaxq_did_not_write_needs_force(to, kind):
    shutil.copy("base/model.safetensors", "out")
    if kind != "safetensors":
        put(".", {"out": serialization.to_bytes(TENSORS) if kind == "msgpack" else b"notes"})
    assert_needs_force(lambda: save(to))
    jaxq.save("out", TENSORS, to=to, force=True)
    save(to)
    assert_holds("int8", {})


def test_rules_replace_only_rules():
    assert_needs_force(lambda: jaxq.save_rules("base/config.json", "int8"))
    pathlib.Path("by_hand.json").write_text('["int4"]')
    assert_needs_force(lambda: jaxq.save_rules("by_hand.json", "int8"))
    for format in ("int8", "int4"):
        jaxq.save_rules("rules.json", format)
    assert jaxq.load_rules("rules.json") == [jaxq.Format("int4")]


@pytest.mark.parametrize(
    "write", [lambda: jaxq.save_rules("rules.json", "int4"), lambda: save("orbax")]
)
def test_a_failed_write_leaves_what_was_there(write, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    jaxq.save_rules("rules.json", "int8")
    save("orbax", "int4")
    before = snapshot(".")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write()
    assert snapshot(".") == before


@pytest.mark.parametrize("turn", range(8))
def test_a_failure_at_any_rename_is_undone(turn, monkeypatch):
    def failing(*args):
        if next(turns) == turn:
            raise OSError("no")
        return rename(*args)

    save("compressed-tensors")
    before, turns, rename = snapshot("."), iter(range(99)), pathlib.Path.rename
    monkeypatch.setattr(pathlib.Path, "rename", failing)
    with pytest.raises(OSError, match="no"):
        save("compressed-tensors", "int4")
    assert snapshot(".") == before


@pytest.mark.parametrize("step", ["mkdir", "rename", "rmdir"])
def test_an_interrupt_leaves_a_whole_checkpoint_and_no_draft(step, monkeypatch):
    def interrupted(*args, **options):
        monkeypatch.setattr(os, step, usual)
        result = usual(*args, **options)
        signal.raise_signal(signal.SIGINT)
        return result

    save("compressed-tensors")
    usual, handler = getattr(os, step), signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(os, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        save("compressed-tensors", "int4")
    signal.signal(signal.SIGINT, handler)
    assert_holds("int8" if step == "mkdir" else "int4", {})


@pytest.mark.parametrize(
    "suffix", ["onnx", "tflite", "mlpackage", "npz", "PT", "bin", "json", "zip"]
)
def test_a_suffix_that_names_another_kind_of_file_is_refused(suffix):
    assert_refused(f"convert base m.{suffix}", "End the name in .safetensors")
    for name, options in ((f"m.{suffix}", {"to": "safetensors"}), ("m.v2", {})):
        jaxq.save(name, TENSORS, **options)
        assert_same_bits(jaxq.load(name), TENSORS)


def test_a_large_file_is_not_read_to_learn_that_it_is_no_calibration(monkeypatch):
    monkeypatch.setattr(jaxq._checkpoints.tensor, "aligned_empty", None)
    with pytest.raises(ValueError, match="'base' is not a calibration"):
        jaxq.load_calibration("base")


@pytest.mark.parametrize(
    ("saved", "restored"),
    [
        ("int4-g32-h32", "int4-g32"),
        ("int4-g32", "nf4-g32"),
        ("mxfp4", "int4-g32"),
        ("int4-g32", "uint4-g32"),
        ("int4-g32", "int4-g33"),
        ("fp8", "bf8"),
        ("int8-h8", "int8-h16"),
    ],
)
def test_the_format_travels_through_a_users_own_checkpointer(saved, restored):
    def ones(format):
        q = jax.eval_shape(lambda w: jaxq.quantize(w, format), normal(8, 64))
        return {"w": jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype)), q)}

    ours, other = ones(saved), ones(restored)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path := pathlib.Path("own").absolute(), ours)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(path, ours), ours)
        with pytest.raises(ValueError, match="not match"):
            checkpointer.restore(path, other)
    assert_same_bits(jaxq.load(path, like=ours), ours)
    with pytest.raises(ValueError, match="in the file, but"):
        jaxq.load(path, like=other)
