"""Checkpoints that other libraries quantized, against their own decoders and plain arithmetic."""

import json
import pathlib
import shutil

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import (
    PUBLISHED,
    assert_refused,
    convert,
    edit_json,
    rewrite_header,
    save_model,
    save_tensors,
)
from support import assert_same_bits, floats, is_qarray, normal

import jaxq
from jaxq._checkpoints.layouts import gguf_blocks

FORMATS = {
    "awq-gemm": "uint4-g32-asym-f16",
    "ct-fp8-block-ragged": "fp8-g128x128-bf16",
    "ct-fp8-channel": "fp8-bf16",
    "ct-fp8-tensor": "fp8-tensor-bf16",
    "ct-int8-channel": "int8-bf16",
    "ct-mxfp4": "mxfp4",
    "ct-mxfp8": "mxfp8",
    "ct-nvfp4": "nvfp4",
    "ct-pack-int3-group": "int3-g32-bf16",
    "ct-pack-int4-group": "int4-g32-bf16",
    "ct-pack-int4-group-asym": "int4-g32-asym-bf16",
    "ct-pack-int8-channel": "int8-bf16",
    "fp8-block128": "fp8-g128x128",
    "fp8-block128-ue8m0": "fp8-g128x128-e8m0",
    "gguf-basic": "int8-g32-f16 uint4-g32-f16 uint4-g32-asym-f16 uint5-g32-f16 uint5-g32-asym-f16 "
    "mxfp4",
    "gguf-kquants": "uint2-g16-asym uint3-g16 uint4-g32-asym uint5-g32-asym uint6-g16 int8-g32-f16 "
    "int8-g32",
    "gpt-oss-mxfp4": "mxfp4",
    "gptq-int4": "uint4-g32-f16",
    "gptq-int4-actorder-asym": "uint4-g32-asym-f16",
    "gptq-int8": "uint8-g32-f16",
    "modelopt-fp8": "fp8-tensor",
    "modelopt-nvfp4": "nvfp4",
}
DOWN = "model.layers.0.mlp.down_proj"
FP8 = ml_dtypes.float8_e4m3fn


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_of(folder):
    return pathlib.Path(shutil.copytree(PUBLISHED / folder, "model"))


@pytest.mark.parametrize("folder", FORMATS)
def test_the_producers_weights(folder):
    tree, expected = jaxq.load(PUBLISHED / folder), np.load(PUBLISHED / folder / "expected.npz")
    assert " ".join(str(q.format) for q in tree.values() if is_qarray(q)) == FORMATS[folder]
    for name, weight in expected.items():
        q, decoded = tree[name], floats(tree[name])
        # compressed-tensors rounds its result to the model's dtype.
        rounded = floats(decoded.astype("bfloat16")) if folder.startswith("ct-") else decoded
        np.testing.assert_array_equal(rounded, weight)
        if is_qarray(q):
            x = normal(*((3, q.shape[-2]) if q.ndim == 3 else (q.shape[-1], 3)))
            y, exact = (x @ q, x @ decoded) if q.ndim == 3 else (q @ x, decoded @ x)
            np.testing.assert_allclose(y, exact, rtol=0, atol=1e-5 * np.abs(exact).max())


def test_other_tensors_pass_through_and_like_sets_the_dtype():
    folder = PUBLISHED / "modelopt-nvfp4"
    tree = jaxq.load(folder / "model.safetensors")
    assert [*tree] == [f"{DOWN}.input_scale", f"{DOWN}.weight", "model.norm.weight"]
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
        assert_same_bits(tree["model.norm.weight"], file.get_tensor("model.norm.weight"))
    like = tree | {f"{DOWN}.weight": jax.ShapeDtypeStruct((64, 96), "bfloat16")}
    assert jaxq.load(folder, like=like)[f"{DOWN}.weight"].dtype == "bfloat16"


@pytest.mark.parametrize("folder", ["gptq-int4-actorder-asym", "gpt-oss-mxfp4", "gguf-kquants"])
def test_converting_keeps_the_codes_or_gives_the_floats(folder):
    source = copy_of(folder)
    convert("model repacked --to msgpack")
    assert_same_bits(jaxq.load("repacked"), jaxq.load(source))
    convert("model floats --format float32")
    for name, weight in np.load(source / "expected.npz").items():
        np.testing.assert_array_equal(jaxq.load("floats")[name], weight)
    assert_refused("convert model out --format int2", "is already")


def test_a_scale_in_another_shard():
    folder = copy_of("gptq-int4")
    whole, tensors = jaxq.load(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for name, x in tensors.items():
        save_tensors(folder / f"{name}.safetensors", {name: x})
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same_bits(jaxq.load(folder), whole)


def test_settings_in_a_file_of_their_own():
    folder = copy_of("modelopt-nvfp4")
    whole = jaxq.load(folder)
    (folder / "config.json").write_text("{\r\n}", "utf-8-sig")
    assert_same_bits(jaxq.load(folder), whole)
    (folder / "hf_quant_config.json").unlink()
    for source in ("model", "model/model.safetensors"):
        assert_refused(f"convert {source} out --format int8", "no quantization_config")


def words(codes, bits):
    """Rows of codes as int32 words, by way of Python's long integers."""
    size = 4 * -(-len(codes[0]) * bits // 32)
    numbers = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(n.to_bytes(size, "little"), np.int32) for n in numbers])


@pytest.mark.parametrize(
    ("bits", "group", "config"),
    [
        (2, -1, {}),
        (3, 64, {"desc_act": True}),
        (4, 64, {"checkpoint_format": "gptq_v2"}),
        (4, 64, {"meta": {"quantizer": ["gptqmodel:5.0"]}}),
        (8, 64, {"desc_act": True}),
    ],
)
def test_gptq_variants(bits, group, config):
    rng, groups = np.random.default_rng(bits), np.arange(160) // (160 if group < 0 else group)
    groups = rng.permutation(groups) if config.get("desc_act") else groups
    codes, zeros = (rng.integers(1 << bits, size=s) for s in [(32, 160), (groups.max() + 1, 32)])
    zeros[0, 0] = (1 << bits) - 1
    scales = normal(*zeros.shape).astype("float16")
    tensors = {
        "a.qweight": words(codes, bits).T,
        "a.qzeros": words(zeros, bits),
        "a.scales": scales,
        "a.g_idx": groups.astype(np.int32),
    }
    folder = save_model("model", tensors)
    settings = {"bits": bits, "group_size": group, "sym": False} | config
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    zeros += "checkpoint_format" not in config
    zeros %= 1 << bits + ("meta" not in config)
    expected = floats(codes - zeros[groups].T) * floats(scales[groups].T)
    np.testing.assert_array_equal(jaxq.load(folder)["a.weight"], expected)


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize("bits", [2, 4, 5, 7, 8])
def test_compressed_tensors_at_odd_sizes_with_act_order(bits):
    rng = np.random.default_rng(bits)
    groups, scale = rng.permutation(np.arange(75) // 16).astype(np.int32), normal(11, 5)
    codes, zeros = rng.integers(1 << bits, size=(11, 75)), rng.integers(1 << bits, size=(11, 5))
    tensors = {
        "a.weight_packed": words(codes, bits),
        "a.weight_zero_point": words(zeros.T, bits).T,
        "a.weight_scale": scale,
        "a.weight_shape": np.int64([11, 75]),
        "a.weight_g_idx": groups,
    }
    config = compressed("pack-quantized", num_bits=bits, group_size=16, symmetric=False)
    tree = jaxq.load(save_model("model", tensors, config))
    assert tree.keys() == {"a.weight"}
    expected = floats(codes - zeros[:, groups]) * scale[:, groups]
    np.testing.assert_array_equal(tree["a.weight"], expected)


def test_words_padded_as_older_releases_did_are_refused():
    tensors = {"a.weight_scale": normal(1, 1), "a.weight_shape": np.int64([1, 20])}
    tensors["a.weight_packed"] = np.int32([[1, 2]])  # ten codes in each, or twenty across both
    save_model("model", tensors, compressed("pack-quantized", num_bits=3) | {"version": "0.10.2"})
    assert_refused("inspect model", "3-bit codes padded to whole words")


def test_each_group_of_a_mixed_model_has_its_own_scheme():
    def group(target, format, **weights):
        return {"targets": [target], "format": format, "weights": weights}

    config = compressed("mixed-precision")
    config["config_groups"] = {
        "class": group("Linear", "float-quantized", type="float", strategy="channel"),
        "pattern": group(r"re:.*\.b", "int-quantized", strategy="channel"),
        "name": group("y.b", "int-quantized", num_bits=4, strategy="channel"),
    }
    values, tensors = np.int8([[-8, 7]]), {}
    for module, dtype in {"x.a": FP8, "x.b": np.int8, "y.b": np.int8}.items():
        tensors[f"{module}.weight"] = values.astype(dtype)
        tensors[f"{module}.weight_scale"] = np.float32([[2]])
    tree = jaxq.load(save_model("model", tensors, config))
    assert [str(q.format) for q in tree.values()] == ["fp8", "int8", "int4"]
    assert all((floats(q) == 2 * values).all() for q in tree.values())


def test_a_global_scale_divides():
    tensors = {
        "a.weight_packed": np.full((1, 8), 0x77, np.uint8),
        "a.weight_scale": np.array([[448]], FP8),
        "a.weight_global_scale": np.float32([2688]),
    }
    config = compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    assert (floats(jaxq.load(save_model("model", tensors, config))["a.weight"]) == 1).all()


def test_fp8_experts_in_oblong_blocks():
    values, scale = normal(2, 5, 7).astype(FP8), normal(2, 3, 2)
    config = {"quant_method": "fp8", "weight_block_size": [2, 4]}
    tree = jaxq.load(save_model("model", {"up": values, "up_scale_inv": scale}, config))
    expected = floats(values) * scale.repeat(2, 1).repeat(4, 2)[:, :5, :7]
    np.testing.assert_array_equal(tree["up"], expected)


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("awq-gemm", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not"),
        ("awq-gemm", {"version": "gemv"}, "version 'gemv' is not supported"),
        ("awq-gemm", {"zero_point": False}, "zero_point False"),
        ("awq-gemm", {"quant_method": "gptq"}, f"{DOWN}.scales' is float16[3, 64]"),
        ("awq-gemm", {"quant_method": "fp8"}, "lacks the other parts"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-int4", {"dynamic": {"+:.*down.*": {"bits": 8}}}, "`dynamic`"),
        ("gptq-int4", {"bits": 8}, f"{DOWN}.g_idx' is int32[96]"),
        ("gptq-int4", {"group_size": 40}, "g_idx' has uneven groups"),
        ("fp8-block128", {"weight_block_size": [64, 64]}, "of shape [3, 3]"),
        ("fp8-block128", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "is uint8[64, 48]"),
        ("ct-mxfp4", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("ct-mxfp4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-mxfp4", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("ct-mxfp4", lambda c: weights_of(c).update(strategy="attn_head"), "strategy 'attn_head'"),
        ("ct-pack-int4-group", lambda c: weights_of(c).update(symmetric=False), "is missing"),
        ("ct-pack-int4-group", lambda c: weights_of(c).update(actorder="group"), "g_idx' is miss"),
        ("ct-pack-int4-group-asym", lambda c: weights_of(c).update(symmetric=True), "is not zero"),
    ],
)
def test_variants_are_refused_by_name(folder, change, message):
    edit = change if callable(change) else lambda config: config.update(change)
    edit_json(copy_of(folder) / "config.json", lambda config: edit(config["quantization_config"]))
    assert_refused("convert model out --format bfloat16", message)


@pytest.mark.parametrize("folder", [name for name in FORMATS if "gguf" not in name])
def test_any_missing_part_is_refused(folder):
    path = copy_of(folder) / "model.safetensors"
    original, loaded = path.read_bytes(), jaxq.load(path)
    names = [name for name, _ in safetensors.deserialize(original)]
    optional = ".g_idx" if "actorder" not in folder else "never"
    for name in (n for n in names if n not in loaded or is_qarray(loaded[n])):
        path.write_bytes(original)
        rewrite_header(path, lambda header, name=name: header.update(other=header.pop(name)))
        if not name.endswith(optional):
            with pytest.raises(ValueError, match=r"is missing|lacks the other parts"):
                jaxq.load(path)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["größe", "<s>"])
    for name, (rows, kind) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, *shape):
    """No byte is the high half of a float16 that is Inf or NaN."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    data = np.random.default_rng(size).integers(256, size=(*shape[:-1], shape[-1] * size))
    return np.where(data & 0x7C == 0x7C, data ^ 0x40, data).astype(np.uint8)


def test_stacks_of_every_gguf_type_in_a_split_file(monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_BLOCKS_AT_ONCE", 5)
    tensors = {kind: (random_blocks(kind, 2, 3, 2), kind) for kind in gguf_blocks.TYPES}
    pathlib.Path("model").mkdir()
    write_gguf(pathlib.Path("model/m.gguf"), tensors, split_max_tensors=7)
    tree = jaxq.load("model")
    for kind, (rows, _) in tensors.items():
        np.testing.assert_array_equal(
            tree[kind], gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]), kind
        )
    convert("model out")
    tokens = safetensors.safe_open("out", "numpy").metadata()["tokenizer.ggml.tokens"]
    assert json.loads(tokens) == ["größe", "<s>"]
    pathlib.Path("model/m-00002-of-00002.gguf").unlink()
    assert_refused("inspect model", "m-00002-of-00002.gguf is missing")


def test_other_gguf_variants_are_refused_by_name():
    write_gguf("m", {"w": (random_blocks("IQ2_XXS", 1, 1), "IQ2_XXS")})
    assert_refused("inspect m", "'w' has the unsupported GGUF type IQ2_XXS")
    write_gguf("m", {"w": (normal(2), "F32")}, endianess=gguf.GGUFEndian.BIG)
    assert_refused("inspect m", "is big-endian")
