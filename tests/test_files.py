import json
import pathlib
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import VARIED, assert_same_bits, floats, normal

import jaxq

VERSION_1 = pathlib.Path(__file__).parent / "data" / "version1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def test_every_format_round_trips(path):
    w = normal(2, 35, 6).astype("bfloat16")
    tree = {format: jaxq.quantize(w, format, axis=1).transpose(0, 2, 1) for format in VARIED}
    jaxq.save(path, tree)
    assert_same_bits(jaxq.load(path), tree)
    assert len(safetensors.numpy.load_file(path)) == len(jax.tree.leaves(tree))


def test_containers_dtypes_and_awkward_names(path):
    names = ["bfloat16", "float8_e4m3fn", "float8_e3m4", "int4", "float6_e2m3fn", "int64", "bool"]
    tree = {
        "dtypes": [np.arange(3).astype(name) for name in names],
        "a/b": (np.arange(6, dtype=np.int32).reshape(2, 3).T, None, [], {}),
        "a": {"b": [np.float32(2)]},
        "layers": {0: np.zeros((0, 3), np.float32), 1: jaxq.quantize(np.float32(3), "int4")},
        "__metadata__": np.float64([1 / 3]),
        "plain": [1, 2.5, "größe", True],
    }
    jaxq.save(path, tree)
    assert_same_bits(jaxq.load(path), tree)


def test_version_1_opens():
    """The file is never regenerated: it stands for the files that users hold."""
    tree, ramp = jaxq.load(VERSION_1), np.arange(40 * 3).reshape(40, 3)
    expected = {
        "int8": (ramp - 60) * 0.5,
        "int3-g16-asym-bf16": (ramp % 8 - 4 - 1) * 0.25,
        "uint4-g32-asym-f16": ramp % 16 * 2.0 - 3,
        "uint4": ramp % 15 - 7,
        "mxfp4": np.float32([0.5, -6, 3])[ramp % 3] * 4,
        "mxfp6": np.float32([0.125, -7.5, 3])[ramp % 3] / 4,
        "mxfp8": np.float32([448, -1.125, 0])[ramp % 3] * 2,
        "mxint8": (ramp - 60) / 64 * 8,
        "nvfp4": np.float32([0.5, -6, 3])[ramp % 3] * 1.5 * 0.125,
        "nf4-g64": np.float32([-1, 0, 0.7229568362236023])[ramp % 3] * 2,
    }
    assert tree["weights"].keys() == expected.keys()
    for format, q in tree["weights"].items():
        assert str(q.format) == format
        np.testing.assert_array_equal(q, expected[format])
    bias, narrow, key = tree["others"]
    assert_same_bits(
        (bias, narrow), (np.array([1, -2], "bfloat16"), np.array([-8], ml_dtypes.int4))
    )
    assert key == jax.random.key(5)
    assert tree["plain"] == (7, None, "text")


def test_like_restores_linen_boxes(path):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    variables = nn.Dense(8, kernel_init=init).init(jax.random.key(0), normal(1, 32))
    quantized = jaxq.quantize_tree(variables, "mxfp4")
    jaxq.save(path, quantized)
    assert isinstance(jaxq.load(path)["params"]["kernel"], jaxq.QArray)
    for like in (quantized, jax.eval_shape(lambda: quantized), variables):
        assert_same_bits(jaxq.load(path, like=like), quantized)


def test_like_restores_an_nnx_module(path):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs))

    model, x = jaxq.quantize_tree(build(), "int4-g32"), normal(4, 32)
    jaxq.save(path, model)
    loaded = jaxq.load(path, like=nnx.eval_shape(build))
    assert_same_bits(jaxq.with_qarrays(loaded)(x), jaxq.with_qarrays(model)(x))


def test_like_places_shards(path):
    sharding = NamedSharding(Mesh(jax.devices("cpu"), "model"), PartitionSpec("model", None))
    jaxq.save(path, jaxq.quantize(normal(64, 8), "int4", axis=0))
    q = jaxq.load(path, like=jax.ShapeDtypeStruct((64, 8), jnp.float32, sharding=sharding))
    assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(q)] == [(16, 8), (1, 8)]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda w: {"w": jaxq.quantize(w, "int4")}, "'w' is .*int8.* in the file, but .*int4"),
        (lambda w: {"w": jaxq.quantize(w, "int8", axis=0)}, r"block=\(1, 8\).*block=\(4, 1\)"),
        (lambda w: {"w": w.T}, r"float32\[8, 4\] in `like`"),
        (lambda w: {"w": w.astype("float16")}, "float16"),
        (lambda w: {"w": w, "v": w}, "`like` has 'v'"),
        (lambda w: {}, "the file has 'w'"),
    ],
)
def test_like_must_agree(path, like, message):
    jaxq.save(path, {"w": jaxq.quantize(normal(4, 8), "int8")})
    with pytest.raises(ValueError, match=message):
        jaxq.load(path, like=like(normal(4, 8)))


def edit_tree(old, new):
    def change(header):
        assert old in header["__metadata__"]["jaxq.tree"]
        header["__metadata__"]["jaxq.tree"] = header["__metadata__"]["jaxq.tree"].replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h["__metadata__"].update({"jaxq.version": "2"}), "version '2'.*upgrade"),
        (lambda h: h["__metadata__"].update({"jaxq.tree": "[" * 100_000}), "description"),
        (lambda h: h["__metadata__"].update({"jaxq.tree": '{"list":[]}'}), "leaves out"),
        (lambda h: h["w.data"].update(shape=[1 << 40]), "not a valid safetensors file"),
        (edit_tree('"int4"', '"int8"'), "does not hold int8"),
        (edit_tree('"int4"', '"int4-bf16"'), "does not hold int4-bf16"),
        (edit_tree('"block":[1,8]', '"block":[1,4]'), "needs a scale of shape"),
    ],
)
def test_a_header_that_lies(path, change, message):
    jaxq.save(path, {"w": jaxq.quantize(normal(4, 8), "int4")})
    rewrite_header(path, change)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        jaxq.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (VERSION_1.read_bytes()[:-1], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(60), "PyTorch pickle"),
    ],
    ids=["empty", "truncated", "pointer", "pickle"],
)
def test_other_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        jaxq.load(path)


def test_a_fuzzed_description_is_refused_or_usable(path):
    rng, refused = np.random.default_rng(0), 0
    junk = [None, True, -1, 0, 1, 5, 2.5, "", "int4", "weights/int8.data", [], [0], [1, 1], {}]

    def corrupt(header):
        tree = node = json.loads(header["__metadata__"]["jaxq.tree"])
        while isinstance(node, dict | list) and node:
            parent, keys = node, list(node) if isinstance(node, dict) else range(len(node))
            key = keys[rng.integers(len(keys))] if rng.random() < 0.5 else keys[-1]
            node = node[key] if rng.random() < 0.95 else None
        parent[key] = junk[rng.integers(len(junk))]
        header["__metadata__"]["jaxq.tree"] = json.dumps(tree)

    for _ in range(300):
        path.write_bytes(VERSION_1.read_bytes())
        rewrite_header(path, corrupt)
        try:
            tree = jaxq.load(path)
        except ValueError:
            refused += 1
        else:
            jax.eval_shape(lambda tree=tree: str(jaxq.dequantize(tree)) and None)
    assert refused > 100


def test_a_loaded_tree_does_not_depend_on_its_file(path):
    jaxq.save(path, normal(64, 1024))
    loaded = jaxq.load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(floats(loaded), normal(64, 1024))


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="cannot save 'a/0'"):
        jaxq.save(path, {"a": [object()]})
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_leaves_the_old_file(path):
    path.write_bytes(b"old")
    script = (
        "import resource, sys, numpy, jaxq;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096));"
        "jaxq.save(sys.argv[1], numpy.ones(4096))"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert f"OSError: cannot write {path}" in result.stderr
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_permissions_are_the_usual_ones(path):
    jaxq.save(path, {})
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode
