"""A GGUF from a Hugging Face model alone: llama.cpp splits text and predicts as that model does."""

import json
import pathlib
import subprocess

import gguf
import jax
import numpy as np
import pytest
from checkpoint_support import assert_refused, convert, run, save_model
from language_support import LLAMA, tensors_of
from llama_cpp_support import log_probabilities

import jaxq
from jaxq._language.text import windows_of

pytestmark = pytest.mark.unoptimized

WINDOW = 64
TEXT = "the then   there's 12345 <s>the\n\n  café HE'LL (the) hen wren\n" * 8
WORDS = ["th", "the", "he", "en", "re", "  ", " t", " th", " the", "12", "123", "45", "'s", "\n\n"]
WORDS += ["'L", "'LL", "(the", "(t", "(th"]
BYTES = list(gguf.vocab.bytes_to_unicode().items())
# Tokenizers as their publishers wrote them.
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def sequence(key, *steps):
    return {"type": "Sequence", key: list(steps)}


def split_with_digits(digits):
    pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return sequence("pretokenizers", split, BYTE_LEVEL | {"use_regex": False})


DIGITS = {"type": "Digits", "individual_digits": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
PREPEND = {"type": "Prepend", "prepend": "▁"}
TOKENIZERS = {
    "gpt2": {"pre_tokenizer": BYTE_LEVEL},
    "smollm": {"pre_tokenizer": sequence("pretokenizers", DIGITS, BYTE_LEVEL)},
    "llama3": {"pre_tokenizer": split_with_digits(r"\p{N}{1,3}")},
    "qwen": {"pre_tokenizer": split_with_digits(r"\p{N}"), "normalizer": {"type": "NFC"}},
    "llama2": {"normalizer": sequence("normalizers", PREPEND, REPLACE)},
    "mistral": {"pre_tokenizer": METASPACE},
    "gemma": {"normalizer": REPLACE},
}


def tokenizer(kind):
    is_sentencepiece = kind in ("llama2", "mistral", "gemma")
    if is_sentencepiece:
        words = [word.replace(" ", "▁") for word in WORDS]
        single = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted({*"".join(words)})]
    else:
        words = ["".join(dict(BYTES)[byte] for byte in word.encode()) for word in WORDS]
        single = [letter for _, letter in BYTES]
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *single, *words])}
    merges = [[word[:i], word[i:]] for word in words for i in range(1, len(word))]
    model = {"type": "BPE", "vocab": vocabulary, "byte_fallback": is_sentencepiece}
    model["merges"] = [pair for pair in merges if vocabulary.keys() >= {*pair}]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": vocabulary[x], "content": x, "special": True} | flags for x in ("<s>", "</s>")]
    settings = {"version": "1.0", "added_tokens": added, **TOKENIZERS[kind]}
    return settings | {"model": model | {"ignore_merges": kind == "llama3"}}


SMALL = LLAMA | {"vocab_size": 320, "max_position_embeddings": 256, "num_hidden_layers": 2}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "rope_theta": 500.0}
WIDE, ORIGINAL = {"head_dim": 64}, {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
GEMMA = WIDE | {"sliding_window": 8, "query_pre_attn_scalar": 64}
GPT2 = {"model_type": "gpt2", "vocab_size": 320, "n_embd": 64, "n_head": 2, "n_layer": 1}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "llama 3": WIDE | {"rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": WIDE,
    "gemma": WIDE,
    "gemma2": GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


def config_for(name):
    return GPT2 if name == "gpt2" else SMALL | {"model_type": name.split()[0]} | MODELS[name]


def write_model(config=SMALL, settings=None, encoding="utf-8"):
    tensors = tensors_of(config)
    if config.get("tie_word_embeddings") is False:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1].copy()
    save_model("model", tensors)
    files = {"config": config, "tokenizer": settings or tokenizer("gpt2")}
    files["tokenizer_config"] = {"eos_token": "</s>", "chat_template": "{{ messages }} é"}
    for name, contents in files.items():
        pathlib.Path(f"model/{name}.json").write_text(json.dumps(contents), encoding)
    return tensors


def fields(path):
    found = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in found.items()}


@pytest.fixture(autouse=True)
def folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("text").write_text(TEXT + ".", "utf-8")


@pytest.mark.llama_cpp
@pytest.mark.filterwarnings("ignore:text has")
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_splits_text_as_the_tokenizer_does(kind):
    write_model(settings=tokenizer(kind))
    convert("model model.gguf")
    words = ["llama-tokenize", "-m", "model.gguf", "-f", "text", "--ids"]
    found = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    assert found == windows_of(pathlib.Path("text"), "model", 1, 1000)[0].tolist()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [*MODELS, "gpt2"])
def test_llama_cpp_predicts_as_the_model_does(name):
    tensors = write_model(config := config_for(name))
    convert("model model.gguf")
    tokens, found = log_probabilities("model.gguf", "text", WINDOW)
    expected = jax.nn.log_softmax(jax.jit(jaxq.decoder(config))(tensors, tokens))
    expected = expected[:, WINDOW // 2 : -1]
    assert np.abs(found - expected).mean() < 0.01  # its cache is in float16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_save_and_convert_write_the_same_file(encoding):
    tensors = write_model(encoding=encoding)
    convert("model converted.gguf --format int4-g32-f16")
    jaxq.save("saved.gguf", jaxq.quantize_tree(tensors, "int4-g32-f16"), base="model")
    assert (found := fields("saved.gguf")) == fields("converted.gguf")
    jax.tree.map(np.testing.assert_array_equal, *map(jaxq.load, ("saved.gguf", "converted.gguf")))
    assert found["tokenizer.chat_template"] == "{{ messages }} é"
    assert found["tokenizer.ggml.eos_token_id"] == 2
    assert len(found["tokenizer.ggml.tokens"]) == SMALL["vocab_size"]


def test_the_context_ends_where_a_window_that_llama_cpp_lacks_would_begin():
    write_model(config_for("mistral"))
    convert("model model.gguf")
    assert fields("model.gguf")["llama.context_length"] == WINDOW


def test_a_tree_is_checked_against_the_models_weights():
    tensors, name = write_model(), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=r"up_proj\.weight' is unrelated"):
        jaxq.save("model.gguf", tensors | {name: tensors[name].T}, base="model")


def test_weights_that_the_config_does_not_describe():
    write_model()
    pathlib.Path("model/config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 3}))
    assert_refused("convert model model.gguf", "the weights of model do not fit its config.json")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"hidden_act": "relu"}, "its activation, relu"),
        ("qwen3", {"attention_bias": True}, "the biases in its attention"),
        ("qwen2", WIDE, "its head_dim"),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 2}}, "its settings of YaRN"),
        ("qwen2", {"rope_scaling": LLAMA3 | ORIGINAL}, "Llama 3's RoPE scaling in another"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "the scale of its attention"),
        ("gemma3_text", {"sliding_window_pattern": 3}, "the pattern of its sliding windows"),
        ("gpt2", {"scale_attn_weights": False}, "the scale of its attention"),
        ("gpt2", {"vocab_size": 64}, "more than the 64 tokens of its config"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently(name, change, message):
    write_model(config_for(name) | change)
    assert_refused("convert model model.gguf", message)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gpt2", {"normalizer": {"type": "Lowercase"}}, "the step {'type': 'Lowercase'}"),
        ("gpt2", {"pre_tokenizer": split_with_digits(r"\p{N}+")}, "its tokenizer splits words"),
        ("gpt2", {"pre_tokenizer": None}, "not over bytes"),
        ("gpt2", {"model": {"type": "Unigram"}}, "a Unigram tokenizer"),
        ("gpt2", {"model": {}}, "a file is malformed"),
        ("gemma", {"normalizer": PREPEND}, "does not mark spaces"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently(kind, change, message):
    write_model(settings=tokenizer(kind) | change)
    assert_refused("convert model model.gguf", message)


def test_each_first_mistake_leads_to_a_command_that_works():
    write_model(GPT2 | {"n_positions": 8})
    assert_refused("convert model a.gguf --format Q4_0", "Q8_0 are int4-g32-f16")
    assert_refused("convert model a.gguf --rule '*embed*=int8-g32-f16'", "are 'wte.weight', ")
    advice = json.loads(run("convert model a.gguf --format int4-g32-f16 --json").stdout)["advice"]
    convert(f"model b.gguf --format int4-g32-f16 {advice[advice.index('--rule') :]}")
    assert str(jaxq.load("b.gguf")["token_embd.weight"].format) == "int8-g32-f16"


def test_a_published_quantized_model_is_its_own_base():
    write_model()
    convert("model packed --to compressed-tensors --format int4-g32-f16")
    convert("packed repacked.gguf")
    convert("model direct.gguf --format int4-g32-f16")
    jax.tree.map(np.testing.assert_array_equal, *map(jaxq.load, ("repacked.gguf", "direct.gguf")))
