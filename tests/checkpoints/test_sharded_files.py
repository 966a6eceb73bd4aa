"""Loading straight onto a mesh, and saving from several processes."""

import os
import pathlib
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from checkpoint_support import CONTAINERS, PUBLISHED
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same_bits, normal

import jaxq
from jaxq._checkpoints import tensor

pytestmark = pytest.mark.unoptimized

SPECS = {"rows": P("model", "data"), "columns": P(None, ("data", "model")), "bias": P("model")}
FLOATS = {"rows": normal(128, 16), "columns": normal(32, 16), "bias": normal(16)}
RULES = [jaxq.Rule("rows", "int4-g32", axis=0), jaxq.Rule("columns", "nvfp4", axis=0)]


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


def abstract(x, mesh, spec):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))


def shard_shapes(x):
    return [{shard.data.shape for shard in leaf.addressable_shards} for leaf in jax.tree.leaves(x)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("to", CONTAINERS)
def test_like_places_shards(tmp_path, to, kind):
    mesh, quantized = make_mesh(kind), jaxq.quantize_tree(FLOATS, RULES)
    jaxq.save(tmp_path / "one", quantized, to=to)
    like = {name: abstract(x, mesh, SPECS[name]) for name, x in FLOATS.items()}
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        loaded = jaxq.load(tmp_path / "one", like=like)
    assert_same_bits(loaded, quantized)
    assert shard_shapes(loaded["rows"]) == [{(16, 8)}, {(1, 8)}]
    assert shard_shapes(loaded["columns"]) == [{(16, 2)}, {(2, 2)}, {(1, 1)}]
    assert loaded["bias"].sharding == like["bias"].sharding

    jaxq.save(tmp_path / "sharded", loaded, to=to)
    again = jaxq.load(tmp_path / "sharded", like=loaded)
    assert_same_bits(again, quantized)
    assert shard_shapes(again) == shard_shapes(loaded)


def test_a_sharded_tensor_is_never_read_whole(tmp_path, monkeypatch):
    jaxq.save(tmp_path / "w", FLOATS["rows"])
    monkeypatch.delattr(tensor, "aligned_empty")
    like = abstract(FLOATS["rows"], make_mesh(AxisType.Auto), SPECS["rows"])
    loaded = jaxq.load(tmp_path / "w", like=like)
    (tmp_path / "w").write_bytes(b"")
    assert_same_bits(loaded, FLOATS["rows"])


def test_a_like_from_eval_shape_takes_the_current_mesh(tmp_path):
    mesh = make_mesh(AxisType.Explicit)
    jaxq.save(tmp_path / "w", FLOATS["rows"])
    with jax.set_mesh(mesh):
        like = jax.eval_shape(lambda: jax.numpy.zeros((128, 16), out_sharding=P("model")))
        assert shard_shapes(jaxq.load(tmp_path / "w", like=like)) == [{(32, 16)}]
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        jaxq.load(tmp_path / "w", like=abstract(like, mesh.abstract_mesh, P("model")))


@pytest.mark.parametrize("folder", ["gptq-int4-actorder-asym", "gguf-basic"])
def test_a_published_model_on_a_mesh(folder):
    whole, mesh = jaxq.load(PUBLISHED / folder), make_mesh(AxisType.Auto)
    like = {name: abstract(x, mesh, P("model")) for name, x in whole.items()}
    loaded = jaxq.load(PUBLISHED / folder, like=like)
    assert_same_bits(loaded, whole)
    for x in loaded.values():
        assert jax.tree.leaves(x)[0].addressable_shards[0].data.shape[0] == x.shape[0] // 4


@pytest.mark.thorough
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = pathlib.Path(__file__).with_name("two_processes.py")
    # A proxy would stand between the processes.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen([sys.executable, script, address, str(i), tmp_path], env=environment)
        for i in range(2)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(CONTAINERS)
    floats = {"up": {"kernel": normal(32, 128)}, "down": {"kernel": normal(128, 8, seed=1)}}
    expected = jaxq.quantize_tree(floats, "int4-g32") | {"step": np.int32(7)}
    for to in CONTAINERS:
        assert_same_bits(jaxq.load(tmp_path / to), expected)
