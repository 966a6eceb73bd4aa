import json
import re

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import CONTAINERS, DATA, corrupt_json, rewrite_header
from support import VARIED, assert_same_bits, floats, normal

import jaxq

pytestmark = pytest.mark.unoptimized

VERSION_1 = DATA / "version1.safetensors"
each_container = pytest.mark.parametrize("to", CONTAINERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def scattered():
    values, groups = np.arange(12).reshape(2, 6) % 8, [2, 0, 1, 1, 0, 2]
    return jaxq.QArray.from_parts(values, normal(2, 3), "uint3-g2", group_index=groups)


@each_container
def test_every_format_round_trips(path, to):
    """A file holds any bits, so these are random, and only the quantizer's shapes are needed."""

    def quantized(w):
        return {format: jaxq.quantize(w, format, axis=1).transpose(0, 2, 1) for format in VARIED}

    def random_bits(x):
        return np.frombuffer(rng.bytes(x.size * x.dtype.itemsize), x.dtype).reshape(x.shape)

    rng, w = np.random.default_rng(0), jax.ShapeDtypeStruct((2, 35, 6), "bfloat16")
    tree = jax.tree.map(random_bits, jax.eval_shape(quantized, w)) | {"scattered": scattered()}
    jaxq.save(path, tree, to=to)
    assert_same_bits(jaxq.load(path), tree)


def test_the_safetensors_library_reads_the_file(path):
    q, bias = jaxq.quantize(normal(3, 7), "int8"), normal(3).astype("float16")
    jaxq.save(path, {"w": q, "b": bias})
    expected = {"w.data": q.values, "w.scale": q.scale, "b": bias}
    assert_same_bits(safetensors.numpy.load_file(path), expected)


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_a_dtype_that_only_a_newer_safetensors_knows(path, dtype):
    tree = {"w": np.arange(3).astype(dtype)}
    jaxq.save(path, tree)
    if safetensors.__version__.startswith("0.7."):
        with pytest.raises(ValueError, match=r'FNUZ, which .* `pip install "safetensors>=0\.8"`'):
            jaxq.load(path)
    else:
        assert_same_bits(jaxq.load(path), tree)


@each_container
def test_any_root(path, to):
    q = jaxq.quantize(normal(4, 8), "int8")
    for tree in (q, [q, 1], {}, None, {"only": np.zeros(0, np.int8)}):
        jaxq.save(path, tree, to=to)
        assert_same_bits(jaxq.load(path), tree)


@each_container
def test_containers_dtypes_and_awkward_names(path, to):
    names = ["bfloat16", "float8_e4m3fn", "float8_e3m4", "uint4", "float6_e2m3fn", "int64", "bool"]
    tree = {
        "dtypes": [np.arange(3).astype(name) for name in names],
        "a/b": (np.arange(6, dtype=np.int32).reshape(2, 3).T, None, [], {}),
        "a": {"b": [np.float32(2)]},
        "a.b": {"0": np.int8([1]), "": np.int8([2]), "../up": np.int8([3])},
        "__jaxq__": {"jaxq.qarray": np.int8([4]), "__msgpack_chunked_array__": True},
        "layers": {0: np.zeros((0, 3), np.float32), 1: jaxq.quantize(np.float32(3), "int4")},
        "__metadata__": np.float64([1 / 3]),
        "plain": [1, 2.5, "größe", True],
    }
    jaxq.save(path, tree, to=to)
    assert_same_bits(jaxq.load(path), tree)


@pytest.mark.optimized
@each_container
def test_version_1_opens(to):
    """The file is never regenerated: it stands for the files that users hold."""
    tree, ramp = jaxq.load(DATA / f"version1.{to}"), np.arange(40 * 3).reshape(40, 3)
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


@each_container
def test_like_restores_linen_boxes(path, to):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    variables = nn.Dense(8, kernel_init=init).init(jax.random.key(0), normal(1, 32))
    quantized = jaxq.quantize_tree(variables, "mxfp4")
    jaxq.save(path, quantized, to=to)
    assert isinstance(jaxq.load(path)["params"]["kernel"], jaxq.QArray)
    for like in (quantized, jax.eval_shape(lambda: quantized), variables):
        assert_same_bits(jaxq.load(path, like=like), quantized)


@each_container
def test_like_restores_an_nnx_module(path, to, nnx):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs))

    model, x = jaxq.quantize_tree(build(), "int4-g32"), normal(4, 32)
    jaxq.save(path, model, to=to)
    loaded = jaxq.load(path, like=nnx.eval_shape(build))
    assert_same_bits(jaxq.with_qarrays(loaded)(x), jaxq.with_qarrays(model)(x))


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
@each_container
def test_like_must_agree(path, like, message, to):
    jaxq.save(path, {"w": jaxq.quantize(normal(4, 8), "int8")}, to=to)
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
        (lambda h: h["__metadata__"].update({"jaxq.version": "9"}), "version '9'.*upgrade"),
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


def test_an_order_must_be_a_permutation(path):
    q = scattered()
    jaxq.save(path, jax.tree.map(lambda x: x * 0 if x.dtype == np.int32 else x, q))
    with pytest.raises(ValueError, match="not a permutation"):
        jaxq.load(path)


def test_a_fuzzed_description_is_refused_or_usable(path):
    rng, refused = np.random.default_rng(0), 0
    junk = [None, True, -1, 0, 1, 5, 2.5, "", "int4", "weights/int8.data", [], [0], [1, 1], {}]

    def corrupt(header):
        tree = json.loads(header["__metadata__"]["jaxq.tree"])
        corrupt_json(tree, junk, rng)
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


@each_container
def test_a_loaded_tree_does_not_depend_on_its_file(path, to):
    jaxq.save(path, normal(64, 1024), to=to)
    loaded = jaxq.load(path)
    for file in path.parent.rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    np.testing.assert_array_equal(floats(loaded), normal(64, 1024))


@each_container
def test_what_cannot_be_saved_leaves_the_old_file(path, to):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="cannot save 'a/0'"):
        jaxq.save(path, {"a": [object()]}, to=to)
    assert path.read_bytes() == b"old"


def test_permissions_are_the_usual_ones(path):
    jaxq.save(path, {})
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_an_unknown_container(path):
    with pytest.raises(ValueError, match="choose from safetensors, orbax, msgpack"):
        jaxq.save(path, {}, to="pickle")


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        jaxq.save(tmp_path, {"a": normal(2)}, to="orbax")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.optimized
@each_container
def test_version_2_is_only_for_the_arrays_that_need_it(path, to):
    tree = jaxq.load(DATA / "version2.safetensors")
    values, scale = np.arange(12).reshape(2, 6) % 8, np.float32([[1.001, 2, 3], [4, 5, 6.01]])
    exact = floats(values - 4) * scale[:, [2, 0, 1, 1, 0, 2]]
    np.testing.assert_array_equal(tree["heads"], exact.reshape(2, 3, 2))
    np.testing.assert_array_equal(tree["widened"], floats(exact.astype("bfloat16")))
    for version, q in [(2, tree["heads"]), (2, tree["widened"]), (1, scattered())]:
        jaxq.save(path, {"rounded_to": [q]}, to=to)
        assert_same_bits(jaxq.load(path), {"rounded_to": [q]})
        written = (path / "_METADATA" if to == "orbax" else path).read_bytes()
        assert {*re.findall(rb'version": ?"(.)"', written)} == {b"%d" % version}


def test_version_1_is_still_written_the_same(tmp_path):
    def contents(path):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        tree = json.loads(metadata.pop("jaxq.tree"))
        return dict(safetensors.deserialize(path.read_bytes())), tree, metadata

    jaxq.save(tmp_path / "again.safetensors", jaxq.load(VERSION_1))
    assert contents(tmp_path / "again.safetensors") == contents(VERSION_1)
