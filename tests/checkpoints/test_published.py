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
    quantization_of,
    rewrite_header,
    save_model,
    save_tensors,
)
from support import assert_same_bits, floats, is_qarray, normal, sampled

import jaxq
from jaxq._checkpoints.schemes import gguf_blocks

FORMATS = {
    "awq-gemm": "uint4-g32-asym-f16",
    "bnb-fp4": "fp6_e3m2-g64",
    "bnb-int8": "int8",
    "bnb-nf4": "nf4-g64 nf4-g16",
    "bnb-nf4-double": "nf4-g8",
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
    "mlx-affine": "uint6-g32-asym-bf16 uint8-g128-asym-bf16 uint5-g32-asym-bf16 "
    "uint4-g32-asym-bf16 uint2-g32-asym-bf16 uint3-g64-asym-bf16",
    "mlx-modes": "fp4-g16-e4m3 mxfp8 uint8-g64-asym-f16 nvfp4 mxfp4",
    "modelopt-fp8": "fp8-tensor",
    "modelopt-fp8-experts": "fp8-tensor fp8-tensor",
    "modelopt-mixed-experts": "nvfp4 nvfp4 fp8-tensor",
    "modelopt-nvfp4": "nvfp4",
}
# Their layouts are those that `quantize` never makes, so the kernels' own tests lack them.
MULTIPLIED = ("gpt-oss-mxfp4", "gptq-int4-actorder-asym", "modelopt-mixed-experts")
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
        decoded = floats(tree[name])
        # compressed-tensors rounds its result to the model's dtype.
        rounded = floats(decoded.astype("bfloat16")) if folder.startswith("ct-") else decoded
        # jaxq divides absmax by 12 or 127 before it multiplies, and bitsandbytes does not.
        np.testing.assert_allclose(
            rounded, weight, rtol=2**-22 * (folder in ("bnb-fp4", "bnb-int8"))
        )


@pytest.mark.parametrize(
    "folder",
    [
        folder if folder in MULTIPLIED else pytest.param(folder, marks=pytest.mark.thorough)
        for folder in FORMATS
    ],
)
def test_a_published_weight_multiplies_as_its_floats_do(folder):
    for q in filter(is_qarray, jaxq.load(PUBLISHED / folder).values()):
        x, decoded = normal(*((3, q.shape[-2]) if q.ndim == 3 else (q.shape[-1], 3))), floats(q)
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


@pytest.mark.parametrize(
    "folder",
    [
        *("gptq-int4-actorder-asym", "gpt-oss-mxfp4", "gguf-kquants"),
        *sampled(["modelopt-fp8-experts", "modelopt-mixed-experts", "mlx-modes", "bnb-nf4-double"]),
    ],
)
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
        (3, 64, {"meta": {"quantizer": ["gptqmodel:7.0.0"]}}),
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


@pytest.mark.parametrize(
    ("bits", "subtracted"),
    [
        (2, ["01" * 16]),
        (3, ["00" + "100" * 10, "10" + "010" * 10, "01" + "001" * 10]),
        (4, ["0001" * 8]),
        (8, ["00000001" * 4]),
    ],
)
def test_gptqmodels_zero_points_borrow_from_their_neighbours(bits, subtracted):
    zeros = np.random.default_rng(bits).integers(1 << bits, size=(2, 32))
    zeros[0] = [0, *[1 << bits - 1] * 28, 0, 0, 1]
    stored = words(zeros, bits).view(np.uint32)
    stored -= np.resize(np.uint32([int(word, 2) for word in subtracted]), stored.shape[1])
    tensors = {
        "a.qweight": np.zeros((2 * bits, 32), np.int32),
        "a.qzeros": stored.view(np.int32),
        "a.scales": np.ones((2, 32), np.float16),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
    folder = save_model("model", tensors, config | {"meta": {"quantizer": ["gptqmodel:5.0.0"]}})
    np.testing.assert_array_equal(jaxq.load(folder)["a.weight"].zero_point, zeros.T)


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize("bits", sampled([2, 4, 5, 7, 8]))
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


def rename(folder, old, new):
    def change(header):
        header.update({name.replace(old, new): header.pop(name) for name in [*header]})

    rewrite_header(folder / "model.safetensors", change)


def test_other_spellings_of_fp8():
    values, scale, norm = normal(4, 8).astype(FP8), normal(2, 2), normal(8)
    tensors = {"a.weight": values, "a.scale": scale, "norm.scale": norm, "norm.weight": norm}
    config = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [2, 4]}
    tree = jaxq.load(save_model("model", tensors, config))
    assert tree.keys() == {"a.weight", "norm.scale", "norm.weight"}
    np.testing.assert_array_equal(
        tree["a.weight"], floats(values) * np.kron(scale, np.ones((2, 4), "f"))
    )


BY_BLOCK = {"qscheme_weight": "BLOCK", "block_size_out": 128, "block_size_in": 128}


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("modelopt-fp8", {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}),
        ("fp8-block128", {"qformat_weight": "fp8_e4m3", **BY_BLOCK}),
        ("ct-fp8-channel", None),
    ],
)
def test_mistrals_own_format(folder, settings):
    model = copy_of(folder)
    expected, config = jaxq.load(model), json.loads((model / "config.json").read_text())
    for old in ("weight_scale_inv", "weight_scale"):
        rename(model, old, "qscale_weight")
    (model / "model.safetensors").rename(model / "consolidated.safetensors")
    for name in ("config.json", "hf_quant_config.json"):
        (model / name).unlink(missing_ok=True)
    assert_refused("inspect model", "a part of a quantized weight")
    params = {"quantization": settings or config["quantization_config"]}
    (model / "params.json").write_text(json.dumps(params))
    assert_same_bits(jaxq.load(model), expected)


def test_a_float_models_params_file_is_not_read():
    (save_model("model", {"a.weight": normal(2, 2)}) / "params.json").write_text("[]")
    assert jaxq.load("model").keys() == {"a.weight"}


@pytest.mark.parametrize("folder", ["mlx-affine", "mlx-modes", "bnb-int8", "bnb-nf4-double"])
def test_codes_with_no_config_are_refused(folder):
    (copy_of(folder) / "config.json").unlink()
    assert_refused("inspect model", "a part of a quantized weight")


def test_mlx_goes_by_its_own_key():
    folder = copy_of("mlx-modes")
    edit_json(
        folder / "config.json", lambda c: c.update(quantization_config={"quant_method": "awq"})
    )
    assert_same_bits(jaxq.load(folder), jaxq.load(PUBLISHED / "mlx-modes"))


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
@pytest.mark.parametrize(
    ("config", "suffix"),
    [
        ({"quant_method": "fp8"}, "_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_weight_scale"),
    ],
)
def test_fp8_experts_with_a_scale_each(config, suffix, shape):
    values, scale = normal(3, 3, 4).astype(FP8), normal(3, 1, 1)
    tensors = {"up_proj": values, f"up_proj{suffix}": scale.reshape(shape)}
    q = jaxq.load(save_model("model", tensors, config))["up_proj"]
    np.testing.assert_array_equal(q, floats(values) * scale)


def fp4_pairs(*shape):
    """Random bytes, and the two E2M1 values in each, low nibble first."""
    pairs = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*shape[:-1], -1)
    return pairs, floats(codes.view(ml_dtypes.float4_e2m1fn))


def test_fp4_experts_in_an_fp8_model():
    (pairs, values), scale = fp4_pairs(3, 32), np.float32([[1, 2], [4, 8], [0.5, 0.25]])
    tensors = {"w1.weight": pairs.view(np.int8), "w1.scale": scale.astype("float8_e8m0fnu")}
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    q = jaxq.load(save_model("model", tensors, config))["w1.weight"]
    np.testing.assert_array_equal(q, values * scale.repeat(32, 1))


@pytest.mark.parametrize("parts", [1, 2])
def test_nvfp4_experts_with_a_tensor_scale_for_each_or_for_each_half(parts):
    (pairs, values), scale = fp4_pairs(3, 4, 16), np.abs(normal(3, 4, 2)).astype(FP8)
    second, name = np.abs(normal(3, parts)), "experts.gate_up_proj"
    tensors = {
        name: pairs,
        f"{name}_weight_scale": scale,
        f"{name}_weight_scale_2": second.squeeze(),
    }
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    q = jaxq.load(save_model("model", tensors, config))[name]
    expected = values * (floats(scale) * second.repeat(4 // parts, 1)[..., None]).repeat(16, 2)
    np.testing.assert_array_equal(q, expected)
    x = normal(32, 2)
    np.testing.assert_allclose(q @ x, expected @ x, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (b"[" * 3000, "is not the JSON"),
        ({"shape": [8, -128]}, "is not the JSON"),
        ({"shape": [8, 2**60]}, "not 4-bit codes for"),
        ({"blocksize": 0}, "blocksize 0 is not supported"),
        ({"nested_blocksize": 256, "nested_dtype": "float32"}, "nested_offset"),
    ],
    ids=["deep", "negative", "huge", "no blocks", "no offset"],
)
def test_a_bad_bitsandbytes_state(state, message):
    path = copy_of("bnb-nf4") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    name = "model.layers.0.self_attn.k_proj.weight.quant_state.bitsandbytes__nf4"
    if isinstance(state, dict):
        state = json.dumps(json.loads(tensors[name].tobytes()) | state).encode()
    save_tensors(path, tensors | {name: np.frombuffer(state, np.uint8)})
    assert_refused("inspect model", message)


def test_int8_in_a_gpus_tile_order_is_refused():
    tensors = {"a.weight": np.int8([[1]]), "a.SCB": normal(1), "a.weight_format": np.uint8(2)}
    save_model("model", tensors, {"quant_method": "bitsandbytes"})
    assert_refused("inspect model", "a GPU's tile order")


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("awq-gemm", {"quant_method": "hqq"}, "quant_method 'hqq' is not"),
        ("mlx-affine", {"mode": "int4"}, "mode 'int4' is not supported"),
        ("mlx-affine", {"bits": 2}, "scales' is bfloat16[2, 128, 1], but"),
        ("mlx-affine", {"bits": 3}, "not rows of 3-bit codes in groups of 32"),
        ("mlx-modes", {"group_size": 64}, "group_size 64 is not supported"),
        ("modelopt-mixed-experts", {"quantized_layers": {}}, "quantized_layers has no entry"),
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
    edit_json(copy_of(folder) / "config.json", lambda config: edit(quantization_of(config)))
    assert_refused("convert model out --format bfloat16", message)


@pytest.mark.parametrize("folder", [name for name in FORMATS if "gguf" not in name])
def test_any_missing_part_is_refused(folder):
    path = copy_of(folder) / "model.safetensors"
    original, loaded = path.read_bytes(), jaxq.load(path)
    names = [name for name, _ in safetensors.deserialize(original)]
    optional = (".weight_format", ".g_idx") if "actorder" not in folder else ()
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


IN_FLOATS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def test_stacks_of_every_gguf_type_in_a_split_file(monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_BLOCKS_AT_ONCE", 5)
    tensors = {
        kind: (random_blocks(kind, 2, 3, 2), kind) for kind in [*gguf_blocks.TYPES, *IN_FLOATS]
    }
    pathlib.Path("model").mkdir()
    write_gguf(pathlib.Path("model/m.gguf"), tensors, split_max_tensors=12)
    tree = jaxq.load("model")
    for kind, (rows, _) in tensors.items():
        np.testing.assert_array_equal(
            tree[kind], gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]), kind
        )
    assert [kind for kind in tensors if not is_qarray(tree[kind])] == IN_FLOATS
    convert("model out")
    tokens = safetensors.safe_open("out", "numpy").metadata()["tokenizer.ggml.tokens"]
    assert json.loads(tokens) == ["größe", "<s>"]
    pathlib.Path("model/m-00002-of-00002.gguf").unlink()
    assert_refused("inspect model", "m-00002-of-00002.gguf is missing")


def test_other_gguf_variants_are_refused_by_name():
    write_gguf("m", {"w": (random_blocks("Q8_K", 1, 1), "Q8_K")})
    assert_refused("inspect m", "'w' has the GGUF type Q8_K, which the gguf package cannot")
    write_gguf("m", {"w": (normal(2), "F32")}, endianess=gguf.GGUFEndian.BIG)
    assert_refused("inspect m", "is big-endian")


@pytest.mark.parametrize("scales", [[0.5], [0.5, 3]])
def test_nvfp4_in_gguf_has_its_scale_beside_it(scales):
    rows, scales = random_blocks("NVFP4", 2, 3, 2), np.float32(scales)
    write_gguf("m", {"w.weight": (rows, "NVFP4"), "w.scale": (scales, "F32")})
    ((name, q),) = jaxq.load("m").items()
    assert (name, str(q.format)) == ("w.weight", "nvfp4")
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType.NVFP4) * scales[:, None, None]
    np.testing.assert_array_equal(q, expected)


def mlx_layer(module, inputs, bits, group):
    codes = np.random.default_rng(0).integers(1 << 32, size=(8, inputs * bits // 32), dtype="u4")
    parts = {
        "weight": codes,
        "scales": normal(8, inputs // group),
        "biases": normal(8, inputs // group),
    }
    return {f"{module}.{part}": x for part, x in parts.items()}


@pytest.mark.parametrize(("bits", "group"), [(8, 32), (8, 64), (2, 128), (4, 64)])
def test_an_mlx_layer_with_no_entry_has_the_models_width(bits, group):
    config = {"hidden_size": 128, "intermediate_size": 256}
    tensors, usual = mlx_layer("mlp.gate", 128, bits, group), {"bits": 4, "group_size": 64}
    save_model("bare", tensors, quantization=usual, **config)
    save_model("told", tensors, quantization={"bits": bits, "group_size": group}, **config)
    assert jaxq.load("bare")["mlp.gate.weight"].shape == (8, 128)
    assert_same_bits(jaxq.load("bare"), jaxq.load("told"))


def test_an_mlx_layer_of_doubtful_width_is_refused():
    usual = {"bits": 4, "group_size": 64}
    save_model("m", mlx_layer("fc", 128, 8, 32), quantization=usual, hidden_size=128)
    assert_refused("inspect m", "'fc' has no entry, and could have 256 inputs")
