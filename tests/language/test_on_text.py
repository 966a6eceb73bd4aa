"""`jaxq convert --calibrate` and `jaxq compare`."""

import json
import pathlib

import jax
import numpy as np
import pytest
import scipy.special
from checkpoint_support import PUBLISHED, assert_refused, convert, run, save_model
from language_support import (
    LETTERS,
    LLAMA,
    tensors_of,
    text_of,
    write_gguf,
    write_model,
    write_tokenizer,
)
from support import assert_same_bits, normal, sampled

import jaxq
from jaxq import _progress
from jaxq._checkpoints.tensor import Tensor
from jaxq._language.text import windows_of

pytestmark = pytest.mark.unoptimized

SHORT = "--windows 8 --window-length 64"


@pytest.fixture(autouse=True)
def tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train.txt", "test.txt"]):
        pathlib.Path(name).write_text(text_of(600, seed), "utf-8")
    tensors = write_model("model", dtype="bfloat16")
    write_gguf("base.gguf", tensors)
    return tensors


def compared(arguments, shares=False):
    done = run(
        f"compare {arguments} --text test.txt {SHORT} --json" + " --no-shares" * (not shares)
    )
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def test_the_figures_of_two_checkpoints(tensors):
    convert("model q.safetensors --format int4-g32 --rule *.down_proj.*=int2")
    tokens, fn = windows_of(pathlib.Path("test.txt"), "model", 8, 64), jaxq.decoder("model")
    trees = tensors, jaxq.dequantize(jaxq.load("q.safetensors"))
    p, q = (scipy.special.log_softmax(np.float64(jax.jit(fn)(t, tokens)), -1) for t in trees)
    found = compared("model q.safetensors", shares=True)
    assert found["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), 1e-3)
    assert found["top1"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).mean())
    losses = -np.take_along_axis(q[:, :-1], tokens[:, 1:, None], -1)
    assert found["perplexity"] == pytest.approx(np.exp(losses.mean()), 1e-4)
    assert "--rule model.layers.0.mlp.down_proj.weight=int8" in found["advice"]


def test_every_layout_of_one_model_has_the_same_figures():
    convert("model q.safetensors --format int4-g32-f16")
    convert("q.safetensors q.gguf --base base.gguf")
    assert compared("model base.gguf")["kl"] < 1e-6
    expected = compared("model q.safetensors")["kl"]
    assert compared("base.gguf q.gguf --config model")["kl"] == pytest.approx(expected, 0.05)


def test_a_gptq_checkpoint_equals_its_own_floats():
    """In act-order, and with a config that GPTQ's tools saved whole."""
    config = json.loads((PUBLISHED / "gptq-int4-actorder-asym" / "config.json").read_bytes())
    config["tie_word_embeddings"], rng = True, np.random.default_rng(0)
    floats = tensors_of(config)
    packed = {name: x for name, x in floats.items() if "_proj" not in name}
    for name in floats.keys() - packed.keys():
        (outputs, inputs), layer = floats[name].shape, name.removesuffix("weight")
        codes, groups = rng.integers(0, 16, (inputs, outputs)), rng.permutation(inputs) // 32
        scales = rng.uniform(0.01, 0.04, (inputs // 32, outputs)).astype("f2")
        words = sum(codes[i::8] << 4 * i for i in range(8)).astype("u4").view("i4")
        sevens = np.full((inputs // 32, outputs // 8), 0x77777777, "i4")  # each zero point, less 1
        parts = {"qweight": words, "qzeros": sevens, "scales": scales, "g_idx": groups.astype("i4")}
        packed |= {layer + part: x for part, x in parts.items()}
        floats[name] = ((codes - 8) * scales[groups]).T.astype("f4", order="C")
    save_model("floats", floats)
    save_model("gptq", packed)
    pathlib.Path("gptq/config.json").write_text(json.dumps(config))
    options = "--config gptq --tokenizer model/tokenizer.json --window-length 32 --no-shares"
    done = run(f"compare floats gptq --text test.txt {options} --json")
    assert done.exit_code == 0, done.stderr
    assert json.loads(done.stdout)["kl"] < 1e-6


@pytest.mark.thorough
def test_a_scanned_stack_is_read_a_layer_at_a_time():
    def fn(p, x):
        return jax.lax.scan(lambda x, w: (jax.numpy.tanh(x @ w), None), x, p["kernel"])[0]

    stack, batches = normal(3, 32, 32) / 6, normal(4, 64, 32)
    unread = Tensor(stack.shape, stack.dtype, pytest.fail, stack.__getitem__)
    fits = (jaxq.fit(fn, {"kernel": w}, "int4", batches, progress=False) for w in (unread, stack))
    assert_same_bits(*fits)


@pytest.mark.thorough
def test_activations_are_rounded_as_the_config_asks():
    convert("model w8a8 --to compressed-tensors --format int8-bf16 --activations int8")
    asked, same, none = (
        compared(f"model w8a8 {x}") for x in ("", *(f"--activations {y}" for y in ("int8", "none")))
    )
    assert asked["kl"] == same["kl"] > 1.3 * none["kl"]
    assert_refused("compare w8a8 model --text test.txt", "name the float model first")


@pytest.mark.parametrize(
    ("source", "destination", "options"),
    sampled(
        [
            ("model", "q.gguf", "--base base.gguf --format int4-g32-f16"),
            ("base.gguf", "q.gguf", "--format uint4-g32-asym-f16"),
            ("model", "q", "--to compressed-tensors --format nvfp4"),
            ("model", "q", "--to compressed-tensors --format int4-g32-bf16 --activations int8"),
            ("model", "q.orbax", "--format lut3-g32-h32 --rule *embed*=int8"),
            ("model", "q.safetensors", "--bits 3.5"),
        ],
        6,
    ),
)
def test_calibrating_beats_rounding(source, destination, options):
    convert(f"{source} plain-{destination} {options}")
    convert(f"{source} {destination} {options} --calibrate train.txt {SHORT} --config model")
    fitted, plain = (compared(f"model {prefix}{destination}")["kl"] for prefix in ("", "plain-"))
    assert fitted < 0.6 * plain


@pytest.mark.thorough
def test_a_model_of_your_own_gives_the_bits_of_fit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "def logits(p, tokens):\n    return p['words'][tokens] @ p['a'] @ p['b']\n"
    pathlib.Path("own_model.py").write_text(source)
    rng = np.random.default_rng(0)
    tree = {name: rng.normal(size=(32, 32)).astype("f4") for name in ("words", "a", "b")}
    jaxq.save("own.msgpack", tree)
    options = f"--model own_model:logits --tokenizer model/tokenizer.json {SHORT}"
    convert(f"own.msgpack q.safetensors --format int4 --calibrate train.txt {options}")
    batches = windows_of(pathlib.Path("train.txt"), "model", 8, 64)[:, None]
    fitted = jaxq.fit(__import__("own_model").logits, tree, "int4", batches, progress=False)
    assert_same_bits(jaxq.load("q.safetensors"), fitted)
    assert compared(f"own.msgpack q.safetensors {options}")["kl"] > 0


def test_scaling(tensors):
    convert("model q.safetensors --format int4-g32 --scaling mse --save-rules rules.json")
    expected = jaxq.quantize_tree(tensors, jaxq.Rule("*_proj.*", "int4-g32", scaling="mse"))
    assert_same_bits(jaxq.load("q.safetensors"), expected)  # the embedding is left alone
    assert_same_bits(jaxq.quantize_tree(tensors, jaxq.load_rules("rules.json")), expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("model", "--to compressed-tensors --format int4-g32-bf16"),
        ("base.gguf", "--to gguf --format int4-g32-f16"),
    ],
)
def test_the_advice_can_be_followed(source, options):
    convert(f"{source} first {options}")
    before = compared(f"{source} first --config model", shares=True)
    convert(f"{source} second {options} {before['advice'].partition('convert with')[2]}")
    assert compared(f"{source} second --config model")["kl"] < 0.9 * before["kl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--calibrate train.txt", "need a quantized --format"),
        ("--format bfloat16 --scaling mse", "need a quantized --format"),
        ("--format int8 --scaling floor", "floor"),
        ("--format int8 --calibrate train.txt --window-length 9999", "takes only 2,048"),
        ("--format int8 --windows 3", "need --calibrate"),
        ("--format int8 --calibrate absent.txt", "absent.txt"),
        ("--format int8 --calibrate base.gguf", "not UTF-8 text"),
        ("--format int8 --calibrate train.txt --config .", "has no config.json"),
        ("--format int8 --calibrate train.txt --tokenizer .", "has no tokenizer.json"),
        ("--format int8 --calibrate train.txt --model json", "not module:function"),
        ("--format int8 --calibrate train.txt --model json:nothing", "no function 'nothing'"),
        ("--format nf4 --calibrate train.txt --to compressed-tensors", "nf4"),
    ],
)
def test_refusals_come_before_any_fitting(options, message, monkeypatch):
    monkeypatch.setattr("jaxq._language.on_text.fit", None)
    assert_refused(f"convert model out {options}", message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "phi3"}, "model_type is 'phi3'"),
        ({"auto_map": {}}, "the meaning of 'auto_map'"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "'longrope' is not"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "meaning of 'mscale'"),
        ({"rope_interleaved": True}, "only False is known"),
        ({"hidden_act": "tanh"}, "activation 'tanh'"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 10**9}, "over the limit"),
        ({"num_hidden_layers": 2}, "there is no 'layers.1"),
        ({"tie_word_embeddings": False}, "there is no 'lm_head.weight'"),
        ({"intermediate_size": 32}, r"has shape \(64, 64\), not \(32, 64\)"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(config, message, tensors):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jaxq.decoder(LLAMA | config), tensors, np.zeros(3, int))


def test_a_tensor_that_would_be_ignored_is_refused(tensors):
    tensors["model.layers.0.self_attn.q_proj.bias"] = np.zeros(64, "f4")
    with pytest.raises(ValueError, match=r"no place for 'layers\.0\.self_attn\.q_proj\.bias'"):
        jaxq.decoder(LLAMA)(tensors, np.zeros(3, int))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_however_it_was_saved(encoding, newline):
    (path := pathlib.Path("saved.txt")).write_text(text := text_of(62), encoding, newline=newline)
    tokens = np.reshape([1 + LETTERS.index(letter) for letter in text], (2, 31))
    np.testing.assert_array_equal(
        windows_of(path, "model", 2, 32), np.pad(tokens, [(0, 0), (1, 0)])
    )


def test_a_short_text_gives_what_it_has():
    write_tokenizer("plain.json", starts_texts=False)
    with pytest.warns(
        UserWarning, match="600 tokens, too few for 4 windows of 999; using 1 of 600"
    ):
        assert windows_of(pathlib.Path("test.txt"), "plain.json", 4, 999).shape == (1, 600)


def test_a_log_shows_progress_and_the_time_left(monkeypatch, capsys):
    clock = iter(range(0, 999, 5))
    monkeypatch.setattr(_progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with _progress.tracked(range(6), "Fitting", is_shown=True) as each:
        list(each)
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("Fitting") and " 50% 0:00:0" in first and "100%" in second
