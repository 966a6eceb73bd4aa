"""Checkpoints that Orbax and `flax.serialization` write and read."""

import importlib
import os
import pathlib
import shutil
import subprocess
import sys

import flax
import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from checkpoint_support import assert_refused, convert, edit_json
from flax import serialization
from flax.training.train_state import TrainState
from support import assert_same_bits, normal

import jaxq
from jaxq._checkpoints import flax_state
from jaxq._checkpoints.containers import msgpack_file

pytestmark = pytest.mark.unoptimized

PARAMS = {"dense": {"kernel": normal(32, 8), "bias": normal(8)}, "norm": {"scale": normal(8)}}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def state():
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(1e-3))
    return jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(state)


def orbax_save(name, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(pathlib.Path(name).absolute(), tree, custom_metadata={"run": [1, "a"]})


def orbax_restore(name, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(pathlib.Path(name).absolute(), target)


def msgpack_save(name, tree):
    pathlib.Path(name).write_bytes(serialization.to_bytes(tree))


def msgpack_restore(name, target):
    return serialization.from_bytes(target, pathlib.Path(name).read_bytes())


FLAX = {"orbax": (orbax_save, orbax_restore), "msgpack": (msgpack_save, msgpack_restore)}


@pytest.mark.parametrize("to", FLAX)
def test_a_train_state(state, to):
    save, restore = FLAX[to]
    save("in", state)
    assert_same_bits(jaxq.load("in", like=jax.eval_shape(lambda: state)), state)

    expected = state.replace(params=jaxq.quantize_tree(state.params, "int8"))
    convert(f"in out --format int8 --rule opt_state/*/kernel=int4 --to {to}")
    assert_same_bits(jaxq.load("out", like=state), expected)
    assert_same_bits(restore("out", expected), expected)

    convert("in small --format int8 --drop-optimizer")
    assert_same_bits(jaxq.load("small"), {"params": expected.params, "step": state.step})


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_orbax_storage_options_values_and_metadata(options, caplog):
    tree = {"w": normal(4, 4).astype("bfloat16"), "more": [3, 0.5, "größe", None, {}, np.arange(2)]}
    orbax_save("in", tree, **options)
    caplog.clear()
    with caplog.at_level("WARNING", "absl"):
        assert_same_bits(jaxq.load("in/"), tree)
    assert not caplog.records
    convert("in out --to orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(pathlib.Path("out").absolute())
    assert metadata.custom_metadata == {"run": [1, "a"]}


def test_a_managers_latest_step():
    with ocp.CheckpointManager(pathlib.Path("run").absolute()) as manager:
        for step in (9, 10):
            items = {
                "params": ocp.args.StandardSave(jax.tree.map(lambda x, n=step: x * n, PARAMS)),
                "optimizer": ocp.args.StandardSave({"mu": PARAMS}),
                "rng": ocp.args.JaxRandomKeySave(jax.random.key(step)),
                "notes": ocp.args.JsonSave({"lr": 0.5}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
    pathlib.Path("run/11.orbax-checkpoint-tmp-0").mkdir()
    assert_same_bits(jaxq.load("run/9/params"), jax.tree.map(lambda x: x * 9, PARAMS))
    assert "1 quantized" in convert("run out --format int8")
    assert_same_bits(jaxq.load("out")["optimizer"], {"mu": PARAMS})
    assert_same_bits(jaxq.load("out")["params"]["norm"]["scale"], PARAMS["norm"]["scale"] * 10)
    assert rb'"notes":"{\"lr\": 0.5}"' in pathlib.Path("out").read_bytes()


def test_keys_are_told_from_other_words():
    keys = {"a": jax.random.split(jax.random.key(1), 3), "b": jax.random.key(2, impl="rbg")}
    words = {"old_key": jax.random.PRNGKey(3), "numpy": np.uint32([[1, 2]]), "name": "text"}
    orbax_save("in", {"keys": keys, "words": words, "w": normal(2)})
    loaded = jaxq.load("in")
    assert_same_bits(loaded["words"], words)
    for name, key in keys.items():
        assert loaded["keys"][name].dtype == key.dtype
        assert (loaded["keys"][name] == key).all()


def test_an_item_that_was_deleted():
    from orbax.checkpoint.experimental import v1

    v1.save_checkpointables(os.path.abspath("in"), {"params": PARAMS, "optimizer": PARAMS})
    shutil.rmtree("in/optimizer")
    with pytest.warns(UserWarning, match="lacks 'optimizer', which it lists"):
        assert_same_bits(jaxq.load("in"), PARAMS)
    shutil.rmtree("in/params")
    assert_refused("inspect in", "lacks 'optimizer', 'params'")


@pytest.mark.skipif(sys.platform == "win32", reason="a backslash is a separator there")
@pytest.mark.parametrize("name", ["a\\b", "a.__lock"])
def test_a_folder_that_tensorstore_would_misread(name):
    os.mkdir(name)
    with pytest.raises(ValueError, match="rename that folder"):
        jaxq.save(f"{name}/out", PARAMS, to="orbax")
    assert [*pathlib.Path().rglob("*")] == [pathlib.Path(name)]
    jaxq.save("out", PARAMS, to="orbax")
    os.rename("out", f"{name}/out")
    with pytest.raises(ValueError, match="rename that folder"):
        jaxq.load(f"{name}/out")


def test_nnx_state_with_keys_and_boxes(nnx):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    state = nnx.state(build())
    orbax_save("in", state)
    convert("in out --rule */kernel=int8 --to orbax")
    expected = jaxq.quantize_tree(state, "int8")
    for loaded in (jaxq.load("out", like=state), orbax_restore("out", expected)):
        assert jax.tree.structure(loaded) == jax.tree.structure(expected)
        assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), loaded, expected))


@pytest.mark.parametrize("to", FLAX)
def test_a_quantized_tree_survives_a_users_own_saving(to):
    save, restore = FLAX[to]
    boxed = {"a": nn.Partitioned(normal(32, 8), (None, "model")), "b": {"kernel": normal(32, 8)}}
    tree = jaxq.quantize_tree(boxed, [jaxq.Rule("a", "nvfp4"), "uint4-g32-asym-f16"])
    save("in", tree)
    abstract = jax.eval_shape(lambda: tree)
    assert_same_bits(restore("in", abstract), tree)
    assert_same_bits(jaxq.load("in", like=abstract), tree)
    if to == "orbax":
        assert_refused("inspect in", "Orbax did not store its format")
        save("state", serialization.to_state_dict(tree))
        assert_same_bits(jaxq.load("state")["b"], tree["b"])
    else:
        assert_same_bits(jaxq.load("in")["b"], tree["b"])


def test_from_bytes_refuses_another_format():
    data = serialization.to_bytes({"w": jaxq.quantize(normal(4, 8), "int4")})
    with pytest.raises(ValueError, match=r"as nf4.* at path ./w, but the state has .*as int4"):
        serialization.from_bytes({"w": jaxq.quantize(normal(4, 8), "nf4")}, data)


def test_qarray_is_registered_when_flax_is_imported_later(monkeypatch):
    monkeypatch.setattr(flax, "serialization", serialization)  # so that it is put back
    monkeypatch.delitem(sys.modules, "flax.serialization")
    monkeypatch.setattr(sys, "meta_path", [flax_state._RegisterOnImport(), *sys.meta_path])
    fresh = importlib.import_module("flax.serialization")
    assert fresh is not serialization and fresh.is_serializable(jaxq.QArray)


@pytest.mark.thorough
@pytest.mark.parametrize("imports", ["jaxq, flax.serialization", "flax.serialization, jaxq"])
def test_either_order_of_imports(imports):
    script = f"import {imports}; print(flax.serialization.is_serializable(jaxq.QArray))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_floats_in_msgpack_are_a_plain_flax_file():
    quantized = jaxq.quantize_tree(PARAMS, "int8")
    jaxq.save("in", quantized)
    convert("in out --format float32 --to msgpack")
    restored = serialization.msgpack_restore(pathlib.Path("out").read_bytes())
    assert_same_bits(restored, jaxq.dequantize(quantized))


def test_msgpack_chunks_and_plain_values(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    monkeypatch.setattr(msgpack_file, "_CHUNK_BYTES", 72)
    numbers = [-(2**40), -129, -1, 200, 70_000, 0.1, True, None, "x" * 300, np.float16(2)]
    tree = {"w": normal(37, 11), "numbers": numbers, "layers": {0: normal(2), 1: {}}}
    pathlib.Path("in").write_bytes(serialization.msgpack_serialize(tree))
    assert_same_bits(jaxq.load("in"), tree)
    jaxq.save("out", {"w": tree["w"]}, to="msgpack")
    assert b"__msgpack_chunked_array__" in pathlib.Path("out").read_bytes()
    assert_same_bits(msgpack_restore("out", {"w": None}), {"w": tree["w"]})


def test_the_latest_of_flaxs_numbered_files():
    pathlib.Path("run").mkdir()
    for step in (9, 10):
        msgpack_save(f"run/checkpoint_{step}", {"step": step})
    assert jaxq.load("run") == {"step": 10}


def largest_data_file():
    return max(pathlib.Path("in").glob("ocdbt*/d/*"), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: largest_data_file().unlink(), "damaged or incomplete"),
        (lambda: largest_data_file().write_bytes(b"cut"), "damaged or incomplete"),
        (lambda: pathlib.Path("in/manifest.ocdbt").write_bytes(b""), "damaged or incomplete"),
        (lambda: pathlib.Path("in/_METADATA").unlink(), "_METADATA is missing"),
        (lambda: pathlib.Path("in/_METADATA").write_text("{}"), "damaged or incomplete"),
        (
            lambda: edit_json(
                pathlib.Path("in/_METADATA"),
                lambda settings: settings["custom_metadata"].update({"jaxq.version": "9"}),
            ),
            "version '9'",
        ),
    ],
)
def test_a_damaged_orbax_checkpoint(damage, message):
    jaxq.save("in", {"kernel": normal(64, 64)}, to="orbax")
    damage()
    assert_refused("convert in out --format int8", message)
