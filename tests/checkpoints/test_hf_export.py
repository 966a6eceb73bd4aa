"""Whole models for transformers and vLLM: what is quantized, and what the config says of it."""

import json
import pathlib
import re

import jax
import numpy as np
import pytest
from checkpoint_support import assert_refused, convert, edit_json, run, save_model, snapshot
from flax.traverse_util import unflatten_dict
from support import assert_same_bits, floats, is_qarray, normal, sampled

import jaxq
from jaxq._qarray import transforms
from jaxq._qarray.qarray import with_transforms

pytestmark = pytest.mark.unoptimized

EXPORT = "--to compressed-tensors"
Q, K, V, DOWN = (f"model.layers.0.{m}_proj.weight" for m in ("a.q", "a.k", "a.v", "mlp.down"))
EMBEDDING = "model.embed_tokens.weight"
TENSORS = {name: normal(32, 64, seed=i) for i, name in enumerate([Q, K, V, DOWN, EMBEDDING])}
EXPERTS = {
    "model.mlp.experts.gate_up_proj": normal(2, 64, 32),
    "model.mlp.experts.down_proj": normal(2, 32, 32),
    "model.mlp.gate.weight": normal(2, 32),
    Q: TENSORS[Q],
}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("moe", EXPERTS, model_type="qwen3_moe")
    return save_model("base", TENSORS, model_type="llama", tie_word_embeddings=True)


def save(tree, base="base", **options):
    jaxq.save("out", tree, to="compressed-tensors", base=base, **options)


def settings():
    return json.loads(pathlib.Path("out/config.json").read_bytes())["quantization_config"]


def scheme(module):
    """The config group that compressed-tensors gives a Linear module, if any."""

    def matches(patterns):
        return any(re.match(p[3:], module) if p[:3] == "re:" else p == module for p in patterns)

    groups = settings()["config_groups"].values()
    found = [group for group in groups if matches(group["targets"])]
    found = found or [group for group in groups if "Linear" in group["targets"]]
    assert len(found) <= 1
    return found[0] if found and not matches(settings()["ignore"]) else None


def bits(module):
    return (scheme(module) or {}).get("weights", {}).get("num_bits")


def model(params, x):
    return sum(x @ params[name].T for name in (Q, K, V)) + (2 * x) @ params[DOWN].T


@pytest.mark.parametrize("method", sampled(["round", "gptq"]))
def test_codes_are_written_unchanged_from_a_nested_tree(method):
    calibration = jaxq.calibrate(model, TENSORS, [normal(128, 64)]) if method == "gptq" else None
    tree = jaxq.quantize_tree(TENSORS, "int4-g32", method=method, calibration=calibration)
    save(unflatten_dict(tree, "."))
    assert_same_bits(jaxq.load("out"), tree)
    assert [bits(module) for module in (Q[:-7], "lm_head", "proj_out")] == [4, None, None]


@pytest.mark.parametrize(
    ("format", "activations", "layout", "strategy"),
    [
        ("int8", "int8", "int-quantized", "token"),
        ("int4-g32", "int8", "pack-quantized", "token"),
        ("fp8-g32x32", "fp8-g32", "float-quantized", "group"),
        ("mxfp4", "mxfp4", "mxfp4-pack-quantized", "group"),
    ],
)
def test_dynamic_activations(format, activations, layout, strategy):
    convert(f"base out --format {format} --activations {activations} {EXPORT}")
    group = scheme(Q[:-7])
    assert group["format"] == layout
    assert {"strategy": strategy, "dynamic": True}.items() <= group["input_activations"].items()
    assert jaxq.load("out").keys() == TENSORS.keys()


@pytest.mark.parametrize(
    ("format", "suffix", "expected"),
    [
        ("int8", "input_scale", 8 / 127),
        pytest.param("fp8", "input_scale", 8 / 448, marks=pytest.mark.thorough),
        ("nvfp4", "input_global_scale", 2688 / 8),
    ],
)
def test_static_scales_come_from_the_calibration(format, suffix, expected):
    calibration = jaxq.calibrate(model, TENSORS, [np.linspace(-4, 1, 64, dtype="f4")[None]])
    tree = jaxq.quantize_tree(TENSORS, [jaxq.Rule(DOWN, format)])
    save(tree, activations=format, calibration=calibration)
    assert scheme(DOWN[:-7])["input_activations"]["dynamic"] in (False, "local")
    np.testing.assert_allclose(jaxq.load("out")[DOWN[:-6] + suffix], [expected], rtol=1e-6)
    assert scheme(Q[:-7]) is None


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t, {"base": None}, "needs base="),
        (lambda t: {"params": t}, {}, "does not fit its base"),
        (lambda t: t | {DOWN: t[DOWN].T}, {}, r"\[64, 32\] in the tree and \[32, 64\] in the base"),
        (lambda t: t | {K: TENSORS[K]}, {}, "give them the same rule"),
        (lambda t: t | {DOWN: jaxq.quantize(TENSORS[DOWN], "int8", axis=0)}, {}, "its last axis"),
        (lambda t: t | {Q: t[K]}, {}, "is unrelated to its namesake"),
        (lambda t: t | {EMBEDDING: 8 * t[EMBEDDING]}, {}, "is 8 times its namesake"),
        (lambda t: t | {EMBEDDING: t[EMBEDDING] * np.nan}, {}, "holds NaN or Inf"),
        (lambda t: t | {Q: jaxq.quantize(TENSORS[Q] * np.inf, "int8")}, {}, "holds NaN or Inf"),
        (lambda t: t | {"vision_tower.x.weight": normal(2)}, {}, "no place for 'vision_tower"),
        (lambda t: t, {"engine": "sglang"}, "choose from transformers, vllm"),
        (lambda t: t | {"step": "ten"}, {}, "not an array"),
        (lambda t: t, {"activations": "fp8"}, "use int8 or int8-asym"),
        (lambda t: t, {"activations": [jaxq.Rule(Q, "int8")]}, "give them the same rule"),
        pytest.param(
            lambda _: jaxq.quantize_tree(TENSORS, "lut4"),
            {},
            "no layout for",
            marks=pytest.mark.thorough,
        ),
        (
            lambda t: t | {Q: with_transforms(t[Q], transforms.Smoothing(np.ones((1, 1), "f4")))},
            {},
            "is smoothed",
        ),
    ],
)
def test_what_would_not_load_is_refused_before_writing(change, options, message):
    before = snapshot(".")
    with pytest.raises((TypeError, ValueError), match=message):
        save(change(jaxq.quantize_tree(TENSORS, "int8")), **options)
    assert snapshot(".") == before


@pytest.mark.parametrize("option", ["base", "activations", "engine"])
def test_an_option_that_only_exports_have_is_not_ignored(option):
    with pytest.raises(ValueError, match=f"{option} applies only when writing compressed-tensors"):
        jaxq.save("out", TENSORS, **{option: "int8"})


def test_a_quantized_embedding_is_written_as_its_values():
    tree = jaxq.quantize_tree(TENSORS, [jaxq.Rule(EMBEDDING, "int8"), "int8"])
    with pytest.warns(UserWarning, match="written dequantized"):
        save(tree)
    assert_same_bits(jaxq.load("out")[EMBEDDING], floats(tree[EMBEDDING]))


def test_patterns_survive_the_renaming_of_a_models_towers():
    towers = "language_model.model.layers", "vision_tower.vision_model.encoder.layers"
    names = [f"{tower}.{i}.fc.weight" for tower in towers for i in (1, 10)]
    save_model("vlm", dict.fromkeys(names, normal(8, 32)))
    convert(f"vlm out --format int8 --rule lang*.1.*=int4 --rule vision*.10.*=none {EXPORT}")
    for renamed in towers, ("model.language_model.layers", "model.vision_tower.encoder.layers"):
        assert [bits(f"{tower}.{i}.fc") for tower in renamed for i in (1, 10)] == [4, 8, 8, None]


def test_routers_and_tied_heads_stay_in_floats():
    plain = ["m.router.layer", "m.router.proj", "m.gate", "proj_out", "cls.predictions.decoder"]
    save_model("routed", {f"{module}.weight": normal(8, 32) for module in [*plain, "m.fc"]})
    convert(f"routed out --format int8 {EXPORT}")
    assert [name for name, x in jaxq.load("out").items() if is_qarray(x)] == ["m.fc.weight"]
    assert [bits(module) for module in [*plain, "m.fc"]] == [None] * 5 + [8]


@pytest.mark.thorough
def test_a_bit_budget_gives_joined_layers_one_format():
    save_model("uneven", TENSORS | {Q: TENSORS[Q] ** 5})
    convert(f"uneven out --bits 5.5 {EXPORT}")
    q, k, v, down = (bits(name[:-7]) for name in (Q, K, V, DOWN))
    assert q == k == v != down


def test_joined_layers_need_one_tensor_scale():
    tree = jaxq.quantize_tree(TENSORS, "nvfp4")
    with pytest.raises(ValueError, match=r"one tensor scale.*share_scales=True.*'transformers'"):
        save(tree)
    save(tree, engine="transformers")
    save(jaxq.quantize_tree(TENSORS, "nvfp4", share_scales=True))
    q, k, v, down = (jaxq.load("out")[name].tensor_scale for name in (Q, K, V, DOWN))
    assert q == k == v == pytest.approx(max(np.abs(TENSORS[n]).max() for n in (Q, K, V)) / 2688)
    assert down == pytest.approx(np.abs(TENSORS[DOWN]).max() / 2688)


def test_a_transposed_square_matrix_is_refused():
    save_model("square", {Q: (w := normal(64, 64))})
    with pytest.raises(ValueError, match="not transposed"):
        save({Q: jaxq.quantize(w.T, "int8")}, "square")


def test_a_damaged_base_is_refused_and_one_with_no_weights_is_announced(base):
    tree, weights = jaxq.quantize_tree(TENSORS, "int8"), base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut short"):
        save(tree)
    weights.rename(base / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="names, shapes and values cannot be checked"):
        save(tree)


@pytest.mark.filterwarnings("ignore:vLLM needs quantized activations")
@pytest.mark.parametrize(
    ("model_type", "format"),
    sampled([("qwen3_moe", "int4-g32"), ("mixtral", "fp8-g16x16"), ("llama4_text", "fp8-tensor")]),
)
def test_stacked_experts_are_written_one_by_one(model_type, format):
    stacks = {name: x for name, x in EXPERTS.items() if x.ndim == 3}
    axis = -2 if model_type == "llama4_text" else -1  # its stacks are [experts, in, out]
    stacks = {name: np.ascontiguousarray(x.swapaxes(axis, -1)) for name, x in stacks.items()}
    save_model("stacked", EXPERTS | stacks, model_type=model_type)
    tree = jaxq.quantize_tree(EXPERTS | stacks, [jaxq.Rule("*experts*", format, axis=axis)])
    save(tree, "stacked", engine="vllm" if "-g16" in format else "transformers")
    written, experts = jaxq.load("out"), "model.mlp.experts"
    gate_up, down = (floats(tree[name]).swapaxes(axis, -1) for name in stacks)
    names = ("w1", "w3", "w2") if model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for i in range(2):
        pieces = [floats(written[f"{experts}.{i}.{name}.weight"]) for name in names]
        assert_same_bits(pieces, [gate_up[i, :32], gate_up[i, 32:], down[i]])
    assert bits(f"{experts}.0.{names[0]}") == 4 + 4 * ("fp8" in format)
    assert bits("model.mlp.gate") is None


def test_a_transform_that_no_exporter_knows_is_refused(monkeypatch):
    class Shift(transforms.Transform):
        name = "shifted"

        @classmethod
        def of(cls, layout, leaves):
            return cls()

        def removed(self, layout, leaves):
            return layout, leaves

    tree = jaxq.quantize_tree(TENSORS, "int8")
    monkeypatch.setattr(transforms, "TRANSFORMS", (Shift, *transforms.TRANSFORMS))
    with pytest.raises(ValueError, match="is shifted, which compressed-tensors cannot hold"):
        save(tree)


def test_a_stacks_activations_go_to_each_of_its_experts():
    tree = jaxq.quantize_tree(EXPERTS, [jaxq.Rule("*experts*", "int8", axis=-1)])
    save(tree, "moe", activations=[jaxq.Rule("*experts*", "int8")], engine="vllm")
    for matrix in ("0.gate_proj", "1.up_proj", "1.down_proj"):
        assert scheme(f"model.mlp.experts.{matrix}")["input_activations"]["num_bits"] == 8


def test_a_stack_with_blocks_along_its_outputs_is_refused():
    quantized = jax.eval_shape(
        lambda tree: jaxq.quantize_tree(tree, jaxq.Rule("*experts*", "int4-g32", axis=1)), EXPERTS
    )
    with pytest.raises(ValueError, match=r"cannot be cut so; quantize it with Rule.*axis=-1"):
        save(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), quantized), "moe")


def test_experts_that_no_engine_splits_stay_in_floats_and_are_ignored():
    save_model("other", EXPERTS, model_type="unheard_of")
    assert "so they stay so" in run(f"convert other out --format int8 {EXPORT}").stderr
    assert scheme("model.mlp.experts.0.gate_proj") is None


@pytest.mark.parametrize(
    ("arguments", "cause", "engine"),
    [
        ("moe --format nvfp4", "transformers misreads", "vllm"),
        ("moe --format int4-g32-asym", "transformers misreads", "vllm"),
        ("moe --format mxfp8 --activations mxfp8", "transformers cannot load experts", "vllm"),
        ("moe --format int8 --activations int8", "transformers cannot load int8 experts", "vllm"),
        ("two --format int8 --rule 0.*=none", "quantize all the experts alike", "vllm"),
        ("vit --format int8 --rule *down*=int4", "transformers renames", "vllm"),
        ("t5 --format int4 --activations int8", "transformers cannot load t5", "vllm"),
        ("base --format mxfp4", "vLLM rounds the activations", "transformers"),
        ("base --format mxfp8", "vLLM rounds the activations", "transformers"),
        ("base --format int4-g32 --activations int8-asym", "vLLM has no scheme", "transformers"),
        ("base --format int8 --rule *k_proj*=int4", "the same rule", "transformers"),
        ("moe --format int4-g32 --activations int8", "vLLM has no kernel", "transformers"),
        ("moe --format fp8-tensor --activations fp8", "vLLM has no kernel", "transformers"),
        ("biased --format int8-h32", "transformers ignores transforms", None),
        ("moe --format int8-h32", "transformers ignores transforms", None),
    ],
)
def test_what_one_engine_would_misread_needs_the_other_to_be_named(arguments, cause, engine):
    layers = {f"{i}.{name}": x for i in range(2) for name, x in EXPERTS.items()}
    save_model("two", layers, model_type="qwen3_moe")
    save_model("biased", TENSORS | {DOWN.replace("weight", "bias"): normal(32)})
    for kind in ("vit", "t5"):
        save_model(kind, TENSORS, model_type=kind)
    command = f"convert {arguments} out {EXPORT} --dry-run"
    assert_refused(command, cause)
    assert re.findall(r"--engine (\w+)", run(command).stderr) == [engine] * bool(engine)
    for each in ("transformers", "vllm"):
        assert run(f"{command} --engine {each}").exit_code == (each != engine)


def test_fp8_experts_get_the_activations_that_vllm_needs():
    assert "asks for dynamic fp8" in run(f"convert moe out --format fp8 {EXPORT}").stderr
    assert scheme("model.mlp.experts.0.up_proj")["input_activations"]["dynamic"]
    convert(f"moe out --format fp8 --engine transformers --force {EXPORT}")
    assert scheme("model.mlp.experts.0.up_proj")["input_activations"] is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", True), ("--activations int8", None), ("--rule *down*=int4", None)],
)
def test_transformers_is_told_to_decode_on_loading_only_where_that_is_right(options, expected):
    convert(f"base out --format int8 {options} {EXPORT}")
    assert settings().get("dequantize") is expected


def test_a_caches_scales_are_kept_or_refused():
    convert(f"base first --format int8 {EXPORT}")
    tree = jaxq.load("first") | {(name := "model.layers.0.a.k_scale"): np.float32([2])}
    with pytest.raises(ValueError, match=f"cannot keep '{name}'"):
        save(tree, "first")
    kind = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    edit_json(pathlib.Path("first/config.json"), lambda x: x["quantization_config"].update(kind))
    save(tree, "first")
    assert jaxq.load("out")[name] == 2 and kind.items() <= settings().items()


def test_companion_files_are_copied(base):
    kept = ["1_Pooling/config.json", "2_Dense/model.safetensors", "spiece.model", "modules.json"]
    for name in [*kept, "onnx/model.onnx", "rust_model.ot", ".git/config"]:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(name)
    save(jaxq.quantize_tree(TENSORS, "int8"))
    files = {str(f.relative_to("out")): data for f, data in snapshot("out").items() if data}
    assert files.keys() == {*kept, "config.json", "model.safetensors"}
    assert all(files[name] == name.encode() for name in kept)


def test_the_base_is_never_replaced():
    with pytest.raises(ValueError, match="part of the base"):
        jaxq.save("base", jax.tree.map(np.copy, TENSORS), to="compressed-tensors", base="base")
