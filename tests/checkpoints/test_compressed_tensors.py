"""`--to compressed-tensors`."""

import json
import pathlib

import numpy as np
import pytest
import safetensors
from checkpoint_support import PUBLISHED, assert_refused, convert, save_model
from support import assert_same_bits, floats, normal, sampled, sqnr_db

import jaxq

pytestmark = pytest.mark.unoptimized

TENSORS = {
    "model.embed_tokens.weight": normal(10, 64),
    "model.mlp.down_proj.weight": normal(32, 64, seed=1),
    "model.mlp.gate.weight": normal(4, 64),
    "model.norm.weight": normal(64),
}
DOWN = "model.mlp.down_proj.weight"
EXPORT = "--to compressed-tensors"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_model("model", TENSORS, model_type="llama", name="größe")
    (folder / "tokenizer.json").write_bytes(b'{"a":\r\n1}')
    (folder / "pytorch_model.bin").write_bytes(b"weights again")
    return folder


def config_of(folder):
    return json.loads(pathlib.Path(folder, "config.json").read_bytes())


def stored(folder):
    return dict(safetensors.deserialize(pathlib.Path(folder, "model.safetensors").read_bytes()))


@pytest.mark.parametrize("folder", sorted(path.name for path in PUBLISHED.glob("ct-*")))
def test_the_librarys_own_files_are_written_again(folder):
    convert(f"{PUBLISHED / folder} out {EXPORT}" + " --engine transformers" * ("mx" in folder))
    theirs, ours = (
        config_of(path)["quantization_config"]["config_groups"]["group_0"]
        for path in (PUBLISHED / folder, "out")
    )
    assert ours["weights"].items() <= theirs["weights"].items()
    inputs = theirs["input_activations"] or {}
    assert bool(inputs) == bool(ours["input_activations"])
    assert all(inputs.get(key) == x for key, x in (ours["input_activations"] or {}).items())
    assert (ours["format"], stored("out")) == (theirs["format"], stored(PUBLISHED / folder))


@pytest.mark.parametrize(
    "format", ["int8", "mxfp4", "nvfp4", *sampled(["uint4-g32-asym", "fp8", "int4-g32"], every=3)]
)
def test_a_whole_folder(format):
    command = f"model out --format {format} {EXPORT}" + " --engine transformers" * (
        format == "mxfp4"
    )
    size = convert(f"{command} --dry-run").splitlines()[-1]
    convert(command)
    files = {file.name: file.read_bytes() for file in pathlib.Path("out").iterdir()}
    assert files.keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    assert files["tokenizer.json"] == b'{"a":\r\n1}'
    assert f"{sum(map(len, files.values())):,} bytes" in size
    config = config_of("out")
    assert config.pop("quantization_config")["quant_method"] == "compressed-tensors"
    assert config == config_of("model")
    tree = jaxq.load("out")
    # NVFP4's tensor scale is stored as its reciprocal.
    expected = floats(jaxq.quantize(TENSORS[DOWN], format))
    np.testing.assert_allclose(tree.pop(DOWN), expected, rtol=3e-7 * (format == "nvfp4"))
    assert_same_bits(tree, {name: x for name, x in TENSORS.items() if name != DOWN})


@pytest.mark.optimized
def test_known_values():
    tensors = {"a.weight": np.full((1, 32), 6, np.float32), "b.weight": np.float32([[-1, 0, 14]])}
    save_model("small", tensors)
    convert(f"small out --format mxfp4 --rule b.*=int4-asym --engine transformers {EXPORT}")
    assert stored("out")["a.weight_scale"]["data"] == bytes([127])
    assert config_of("out")["quantization_config"]["format"] == "mixed-precision"
    for name, q in jaxq.load("out").items():
        np.testing.assert_array_equal(q, tensors[name])


@pytest.mark.parametrize("module", ["{}_proj", "to_{}", "w{}"])
def test_layers_that_vllm_joins_share_a_tensor_scale(module):
    names = [f"attn.{module.format(c)}.weight" for c in "qkvo"]
    tensors = {name: normal(32, 64) * (1 + i) for i, name in enumerate(names)}
    save_model("attention", tensors)
    convert(f"attention out --format nvfp4 {EXPORT}")
    tree = jaxq.load("out")
    q, k, v, o = (float(tree[name].tensor_scale) for name in tensors)
    assert q == k == v == pytest.approx(np.abs(tensors[names[2]]).max() / 2688)
    assert o > v
    assert all(sqnr_db(x, tree[name]) > 19 for name, x in tensors.items())


@pytest.mark.parametrize("folder", ["gptq-int4", "awq-gemm"])
def test_other_layouts_are_repacked(folder):
    convert(f"{PUBLISHED / folder} out {EXPORT}")
    for name, weight in np.load(PUBLISHED / folder / "expected.npz").items():
        np.testing.assert_array_equal(jaxq.load("out")[name], weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model out --format nf4-g32", "no layout for 'model.mlp.down_proj.weight' in nf4-g32"),
        ("model out --format int4-g48", "has 64 inputs, which 48 does not divide"),
        ("model out --format bfloat16", "no quantized weight to turn into bfloat16"),
        ("model out", "needs a --format"),
        ("model out --rule *embed*=int8", "only Linear layers"),
        ("model model --format int8 --force", "is the source"),
        ("model/model.safetensors model --format int8 --force", "a part of the source"),
        (f"{PUBLISHED / 'gguf-basic'} out", "needs a Hugging Face model"),
        (f"{PUBLISHED / 'gptq-int4-actorder-asym'} out", "act-order"),
    ],
)
def test_what_engines_could_not_load_is_refused(arguments, message):
    assert_refused(f"convert {arguments} {EXPORT}", message)


def test_a_repack_keeps_how_activations_are_rounded():
    source, name = PUBLISHED / "modelopt-nvfp4", "model.layers.0.mlp.down_proj"
    jaxq.save("out", jaxq.load(source), to="compressed-tensors", base=source)
    divisor = jaxq.load("out")[f"{name}.input_global_scale"]
    assert divisor * jaxq.load(source)[f"{name}.input_scale"] == pytest.approx([1])
    convert(f"{PUBLISHED / 'fp8-block128'} blocks {EXPORT}")
    convert(f"{source} floats --activations none {EXPORT}")
    blocks, plain = (
        config_of(x)["quantization_config"]["config_groups"]["group_0"]["input_activations"]
        for x in ("blocks", "floats")
    )
    assert (blocks["dynamic"], blocks["group_size"], plain) == (True, 128, None)
    assert not any("input" in name for name in stored("floats"))
