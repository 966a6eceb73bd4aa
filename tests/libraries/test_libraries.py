"""Other projects' models in their own samplers. requirements.txt pins the releases.

Each `generate` gives tokens. With no options the weights are 4-bit; the reference dequantizes them.
"""

import functools
import pathlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jaxq
from jaxq._interpreter import equations

pytestmark = [pytest.mark.libraries, pytest.mark.unoptimized]

FORMAT, PROMPT = "int4-g32", np.array([[3, 9, 4, 7], [5, 5, 8, 10]], np.int32)


def randomized(tree):
    """Some layers start as zeros, and small weights would repeat one token."""
    leaves, structure = jax.tree.flatten(tree)
    new = (
        jnp.asarray(normal(*x.shape, seed=i) / 3, x.dtype) if x.ndim > 1 else x
        for i, x in enumerate(leaves)
    )
    return structure.unflatten(new)


def tunix_model(dtype):
    from flax import nnx
    from tunix.models.llama3.model import Llama3, ModelConfig

    sizes = {"embed_dim": 64, "hidden_dim": 96, "num_heads": 4, "head_dim": 32, "num_kv_heads": 2}
    config = ModelConfig(num_layers=2, vocab_size=50, rope_theta=10_000, norm_eps=1e-5, **sizes)
    model = Llama3(config, rngs=nnx.Rngs(0))
    return jax.tree.map(lambda x: x.astype(dtype), randomized(model))


def tunix_parts():
    from tunix.generate.sampler import CacheConfig

    ids = {"pad_id": lambda: 0, "bos_id": lambda: 1, "eos_id": lambda: 2}
    tokenizer = types.SimpleNamespace(encode=lambda s: [ord(c) % 50 for c in s], decode=str, **ids)
    return {"tokenizer": tokenizer, "cache_config": CacheConfig(32, 2, 2, 32)}


def trace(model):
    return model(**model.get_model_input())


def in_tunix(dtype, dequantized=False, beam_size=None, **options):
    from tunix.generate.sampler import Sampler

    model = tunix_model(dtype)
    if dequantized:
        model = jaxq.dequantize(jaxq.quantize_tree(model, FORMAT, trace=trace))
    else:
        model = jaxq.quantize_model(model, FORMAT, trace=trace, **options)
    return Sampler(model, **tunix_parts())(["Hello", "there"], 8, beam_size=beam_size).tokens


def gemma_model(dtype):
    from gemma import gm

    model = gm.testing.DummyGemma(dtype=jnp.dtype(dtype))
    params = randomized(model.init(jax.random.key(0), PROMPT)["params"])
    return model, jax.tree.map(lambda x: x.astype(dtype), params)


def gemma_sample(model, params):
    from gemma import gm

    sampler = gm.text.Sampler(
        model=model,
        params=params,
        tokenizer=gm.testing.DummyTokenizer(),
        cache_length=48,
        max_out_length=8,
        pad_length=8,
    )
    return sampler.sample("Hello there", return_state=True).state.predicted_tokens


def in_gemma(dtype, dequantized=False, **options):
    model, params = gemma_model(dtype)
    params = jaxq.quantize_tree(params, FORMAT, trace=lambda p: model.apply({"params": p}, PROMPT))
    if dequantized:
        return gemma_sample(model, jaxq.dequantize(params))
    return gemma_sample(jaxq.quantize_model(model, **options), params)


def transformers_model(dtype):
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    config = GPT2Config(50, 32, n_embd=64, n_layer=2, n_head=2, pad_token_id=0, eos_token_id=2)
    return FlaxGPT2LMHeadModel(config, dtype=jnp.dtype(dtype))


def in_transformers(dtype, dequantized=False, num_beams=1, **options):
    model = transformers_model(dtype)
    params = jaxq.quantize_tree(
        randomized(model.params), FORMAT, trace=lambda p: model(PROMPT, params=p)
    )
    generate = model.generate if dequantized else jaxq.with_qarrays(model.generate, **options)
    params = jaxq.dequantize(params) if dequantized else params
    return generate(PROMPT, params=params, max_new_tokens=8, num_beams=num_beams).sequences


def keras_model(dtype):
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    sizes = {"num_query_heads": 2, "num_key_value_heads": 1, "intermediate_dim": 96}
    model = LlamaCausalLM(LlamaBackbone(50, num_layers=2, hidden_dim=64, dtype=dtype, **sizes))
    model.set_weights(randomized(model.get_weights()))
    model.compile(sampler="greedy")
    tokens = np.pad(PROMPT, ((0, 0), (0, 8)))
    return model, {"token_ids": tokens, "padding_mask": tokens > 0}


def in_keras(dtype, dequantized=False, **options):
    import keras

    model, inputs = keras_model(dtype)

    def generate(weights, inputs, stop_token_ids=None):
        with keras.StatelessScope([(v, weights[v.path]) for v in model.weights]):
            return model.generate_step(inputs, stop_token_ids)

    weights = {v.path: v.value for v in model.weights}
    weights = jaxq.quantize_tree(weights, FORMAT, trace=lambda w: generate(w, inputs))
    if dequantized:
        model.set_weights([jaxq.dequantize(weights[v.path]) for v in model.weights])
    else:
        assert not any(
            row.fallbacks for row in jaxq.report(weights, trace=lambda w: generate(w, inputs)).rows
        )
        compiled = jax.jit(jaxq.with_qarrays(generate, **options), static_argnames="stop_token_ids")
        model.generate_function = functools.partial(compiled, weights)
    return model.generate(inputs, stop_token_ids=None)["token_ids"]


@pytest.fixture(autouse=True)
def keras_on_jax(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")


@pytest.fixture
def written(monkeypatch):
    """The formats of the caches that are written to."""
    formats, write = set(), equations.write

    def spy(*args):
        formats.add(str((cache := write(*args)).value.format))
        return cache

    monkeypatch.setattr(equations, "write", spy)
    return formats


def agreement(a, b):
    return np.mean(np.asarray(a) == np.asarray(b))


@pytest.mark.parametrize("generate", [in_tunix, in_gemma, in_transformers, in_keras])
def test_generating(generate, written):
    expected = generate("float32", dequantized=True)
    assert len(np.unique(np.asarray(expected)[:, -8:])) > 1
    np.testing.assert_array_equal(generate("float32"), expected)
    assert not written
    assert agreement(generate("float32", cache="int8"), expected) > 0.7
    assert written == {"int8"}


@pytest.mark.parametrize("generate", [in_tunix, in_gemma, in_transformers, in_keras])
def test_bfloat16_with_every_option(generate, written):
    generate("bfloat16", cache="uint4-g32-asym-f16-h32", activations="int8-g32")
    assert written == {"uint4-g32-asym-f16-h32"}


@pytest.mark.parametrize(
    ("generate", "beams"), [(in_tunix, {"beam_size": 2}), (in_transformers, {"num_beams": 2})]
)
def test_beam_search(generate, beams, written):
    expected = generate("float32", dequantized=True, **beams)
    assert agreement(generate("float32", cache="int8", **beams), expected) > 0.7
    assert written == {"int8"}


def test_a_cache_with_the_dtype_of_codes_is_explained():
    model, params = gemma_model("bfloat16")
    params = jaxq.quantize_tree(params, jaxq.Rule("embedder/*", FORMAT))
    with pytest.raises(TypeError, match="dtype of the codes of QArray"):
        gemma_sample(jaxq.quantize_model(model), params)
    gemma_sample(jaxq.quantize_model(model), {"_dtype": jnp.zeros((), "bfloat16")} | params)


def run_example(heading, **names):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "libraries.md").read_text("utf-8")
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return types.SimpleNamespace(**names)


def test_the_manual_for_tunix():
    example = run_example("Tunix", model=tunix_model("bfloat16"), **tunix_parts())
    rows = jaxq.report(example.qmodel, trace=trace).rows
    assert all(row.consumed_by and not row.fallbacks for row in rows if len(row.shape) > 1)


def test_the_manual_for_gemma(written):
    from gemma import gm

    model, params = gemma_model("bfloat16")
    run_example("gemma", model=model, params=params, tokenizer=gm.testing.DummyTokenizer())
    assert written == {"int8"}


def test_the_manual_for_transformers(written):
    run_example("transformers 4", model=transformers_model("bfloat16"), tokens=PROMPT)
    assert written == {"int8"}


def test_the_manual_for_keras(written):
    model, inputs = keras_model("bfloat16")
    run_example("Keras", model=model, inputs=inputs)
    assert written == {"int8"}


def test_qwixs_adapters_train_and_merge(nnx):
    example = run_example("Qwix's adapters", model=tunix_model("float32"))
    state = jaxq.dequantize(nnx.state(example.qmodel))
    floats = nnx.merge(nnx.graphdef(example.adapted), state)
    assert_close(example.gradient(example.qmodel), example.gradient(floats), 1e-3)
    trained, merged = trace(floats)[0], example.output[0]
    before = trace(jaxq.quantize_model(example.model, "nf4-g64", trace=trace))[0]
    assert (merged - trained).std() < (before - trained).std() / 2
