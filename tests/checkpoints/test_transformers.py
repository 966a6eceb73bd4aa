"""Exports, loaded in transformers and compared with the floats that they stand for."""

import json
import pathlib
import re
import shutil
import warnings

import numpy as np
import pytest
from checkpoint_support import assert_refused, convert, save_tensors
from support import normal

import jaxq

pytestmark = pytest.mark.transformers

EXPORT = "--to compressed-tensors"
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2}
ENCODER = TINY | {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 32}
VISION = TINY | {"image_size": 16, "patch_size": 8}
MIXTURE = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
BOTH_SIDES = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in {"layers": 2, "attention_heads": 2, "ffn_dim": 128}.items()
} | {"d_model": 64, "vocab_size": 96, "pad_token_id": 0, "decoder_start_token_id": 1}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{kind}_head_dim": 32 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": False}),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gemma3": ("Gemma3ForCausalLM", DECODER),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", ENCODER),
    "bert": ("BertForMaskedLM", ENCODER),
    "roberta": ("RobertaForSequenceClassification", ENCODER),
    "modernbert": ("ModernBertForMaskedLM", ENCODER),
    "vit": ("ViTForImageClassification", VISION),
    "dinov2": ("Dinov2ForImageClassification", VISION),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 2, "vocab_size": 96},
    ),
    "bart": ("BartForConditionalGeneration", BOTH_SIDES),
    "whisper": (
        "WhisperForConditionalGeneration",
        BOTH_SIDES | {"num_mel_bins": 16, "max_source_positions": 8},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": DECODER, "vision_config": VISION, "image_token_index": 95},
    ),
    "mixtral": ("MixtralForCausalLM", MIXTURE | {"num_local_experts": 4}),
    "phimoe": ("PhimoeForCausalLM", MIXTURE | {"num_local_experts": 4}),
    "falcon": ("FalconForCausalLM", ENCODER),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForCausalLM",
        MIXTURE | LINEAR_ATTENTION | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    ),
    "granitemoe": ("GraniteMoeForCausalLM", DECODER | {"num_local_experts": 4}),
    "gpt_oss": ("GptOssForCausalLM", MIXTURE | {"num_local_experts": 4}),
}


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(name):
    """Saves a random model as `base`. Returns the logits as a function of a folder or a model."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind, settings = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for x in model.parameters():
            if x.ndim > 1:  # large enough for every layer to matter
                x.normal_(std=0.1)
    model.save_pretrained("base", save_original_format=name != "qwen3_5_moe")
    tokens = torch.randint(3, 95, (2, 12))
    inputs = {"input_ids": tokens}
    if name in ("vit", "dinov2", "llava"):
        tokens[:, :4] = 95
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16)} | (inputs if name == "llava" else {})
    if name == "whisper":
        inputs = {"input_features": torch.randn(2, 16, 16)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens

    def logits(loaded):
        if isinstance(loaded, str):
            loaded, problems = kind.from_pretrained(loaded, output_loading_info=True)
            assert not any(problems.values())
        with torch.no_grad():
            return loaded(**inputs).logits.float().numpy()

    return logits


def as_float_model(tree):
    shutil.copytree("base", "floats")
    floats = {name: np.asarray(x) for name, x in tree.items()}
    save_tensors("floats/model.safetensors", floats, {"format": "pt"})
    return "floats"


def restacked(tree, base):
    """The export's values under the base's names."""

    def stack(name, x):
        parent, kind = name.rsplit(".", 1)
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        matrices = [[tree[f"{parent}.{e}.{k}.weight"] for k in kinds] for e in range(len(x))]
        whole = np.stack(list(map(np.concatenate, matrices)))
        return whole.swapaxes(1, 2) if "feed_forward" in name else whole

    return {name: tree[name] if name in tree else stack(name, x) for name, x in base.items()}


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def assert_loads_as(logits, tree, tolerance=0.01):
    """Far closer to the quantized model than that is to the float one, which is close too."""
    expected = logits(as_float_model(tree))
    rounding = distance(expected, logits("base"))
    assert 1e-4 < rounding < 0.7
    assert distance(logits("out"), expected) < tolerance * rounding


def exported_values():
    return restacked(jaxq.load("out"), jaxq.load("base"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "--format int4-g32") for name in MODELS if name != "dinov2"),
        *((name, "--format fp8") for name in ("llama", "t5", "llava", "mixtral", "qwen3_5_moe")),
        ("phimoe", "--format fp8 --engine transformers"),
        *(("llama", f"--format {f}") for f in ("int8", "int3-g32-asym", "mxfp4", "mxfp8", "nvfp4")),
        *((name, "--format int8") for name in ("bert", "whisper", "mixtral")),
        *((name, "--bits 6") for name in ("qwen3", "bert", "whisper", "llava", "qwen2_moe")),
        ("llama", "--format fp8-g32x32"),
        ("llama", "--format int8 --rule *k_proj*=int4 --engine transformers"),
        ("llama", "--format int4-g32 --rule lm_head.*=int8"),
        ("llama", "--format int4-g32 --rule *layers.0.*=none"),
        ("llava", "--format int8 --rule *vision_tower*=none"),
        ("vit", "--format int8 --rule *layer.0.*=none"),
        ("mixtral", "--format mxfp4"),
        ("mixtral", "--format fp8 --rule *experts*=int4-g32"),
        ("mixtral", "--format int8 --rule *experts*=none"),
        ("mixtral", "--format fp8 --rule *layers.0.*=none"),
        ("qwen3_5_moe", "--format int4-g32 --rule *.experts.*=none"),
        ("llama4", "--format nvfp4"),
        ("llama4", "--format int8 --rule *.experts.*=int4-g32"),
    ],
)
def test_a_converted_model_gives_the_same_logits(name, options):
    logits = build(name)
    convert(f"base out {options} {EXPORT}" + " --engine transformers" * ("mx" in options))
    # With these, transformers decodes in bfloat16.
    assert_loads_as(logits, exported_values(), 0.1 if re.search("mx|nv|bits", options) else 0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", "--format int8 --rule *layers.0.*=none"),
        ("mixtral", "--format mxfp8 --activations mxfp8"),
        ("mixtral", "--format nvfp4"),
        ("mixtral", "--format fp8-g32x32"),
        ("mixtral", "--format int4-g32-asym"),
        ("mixtral", "--format int8 --activations int8"),
        ("modernbert", "--format int8 --rule *mlp*=int4-g32"),
        ("falcon", "--format int8 --rule *mlp*=int4-g32"),
        ("dinov2", "--format int8"),
        ("vit", "--format int8 --rule *intermediate*=int4-g32"),
    ],
)
def test_a_refusal_is_deserved(name, options):
    logits = build(name)
    assert_refused(f"convert base out {options} {EXPORT}", "error: transformers")
    convert(f"base out {options} {EXPORT} --engine vllm")
    tree = exported_values()
    with pytest.raises((AssertionError, AttributeError, RuntimeError, ValueError)):
        assert_loads_as(logits, tree, 0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", "--format mxfp4 --activations mxfp4"),
        ("llama", "--format nvfp4 --rule *mlp*=int8"),
        ("llama", "--format int4-g32 --activations int8-asym --engine transformers"),
        ("mixtral", "--format int4-g32 --activations int8 --engine transformers"),
        ("mixtral", "--format mxfp4 --activations mxfp4"),
        ("phimoe", "--format fp8"),
        ("mixtral", "--format fp8-tensor --activations fp8-tensor"),
    ],
)
def test_layers_that_stay_packed_load_with_no_options(name, options):
    logits = build(name)
    convert(f"base out {options} {EXPORT}")
    rounds_activations = "activations" in options or name == "phimoe"
    assert_loads_as(logits, exported_values(), 1.3 if rounds_activations else 0.3)


def test_a_repack_of_static_scales_gives_the_same_logits():
    logits, name = build("llama"), "model.layers.0.mlp.down_proj.weight"
    tree = jaxq.quantize_tree(jaxq.load("base"), [jaxq.Rule(name, "fp8-tensor")])
    seen = jaxq.calibrate(lambda p, x: x @ p[name].T, tree, [normal(4, 128) / 9], progress=False)
    jaxq.save(
        "out", tree, to="compressed-tensors", base="base", activations="fp8", calibration=seen
    )
    convert(f"out again {EXPORT}")
    convert(f"out plain --activations none {EXPORT}")
    assert distance(logits("again"), logits("out")) == 0 < distance(logits("plain"), logits("out"))


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_the_library_applies_the_rotations_that_transformers_ignores(name):
    import transformers
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    logits = build(name)
    rules = (
        "--rule *layers.0.*=int4-g32-h16"
        if name == "llama"
        else "--rule *vision_tower*=int8 --rule *projector*=int8"
    )
    convert(f"base out --format int4-g32-h32 {rules} --engine vllm {EXPORT}")
    config = json.loads(pathlib.Path("out/config.json").read_bytes())["quantization_config"]
    for group in config["transform_config"]["config_groups"].values():
        group["apply"] = [use for use in group["apply"] if use["location"] == "input"]
    expected = logits(as_float_model(exported_values()))
    assert 1e-4 < distance(expected, logits("base")) < 0.7

    model = getattr(transformers, MODELS[name][0]).from_pretrained("out")
    assert distance(logits(model), expected) > 0.3
    apply_transform_config(model, TransformConfig(**config["transform_config"]))
    assert distance(logits(model), expected) < 1e-4


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_transformers_rounds_activations_as_jaxq_does(format, static):
    import torch
    import transformers

    build("llama")
    name = "model.layers.0.mlp.down_proj"
    tree = jaxq.quantize_tree(jaxq.load("base"), [jaxq.Rule(f"{name}.weight", format)])
    x = normal(16, 128)

    def layer(params, x):
        return x @ params[f"{name}.weight"].T

    options = {"activations": format}
    if static:  # on less than all of x, so that some of it is clipped
        options["calibration"] = jaxq.calibrate(layer, jaxq.load("base"), [x[:1]])
    jaxq.save("out", tree, to="compressed-tensors", base="base", **options)
    model = transformers.AutoModel.from_pretrained("out")
    with torch.no_grad():
        model(torch.tensor([[3]]))  # unpacks the weights
        found = model.get_submodule(name.removeprefix("model."))(torch.tensor(x)).numpy()
    expected = np.asarray(jaxq.with_qarrays(layer, **options)(tree, x))
    rounding = distance(expected, np.asarray(jaxq.with_qarrays(layer)(tree, x)))
    # compressed-tensors takes a dynamic int8 scale from 127.5 steps, so it only rounds as finely.
    assert (
        distance(found, expected) < (2 if (format, static) == ("int8", False) else 0.05) * rounding
    )


@pytest.mark.parametrize("name", ["llama", "bert", "whisper", "mixtral", "qwen3_5_moe", "llama4"])
def test_a_tree_saved_from_python_gives_the_same_logits(name):
    logits = build(name)
    stacks = [jaxq.Rule("*.experts.*_proj", "int4-g32", axis=1 if name == "llama4" else 2)]
    tree = jaxq.quantize_tree(jaxq.load("base"), stacks * (name[-1] in "4e") + ["int4-g16"])
    with warnings.catch_warnings(action="ignore"):
        jaxq.save("out", tree, to="compressed-tensors", base="base")
    assert_loads_as(logits, tree)
