"""SmolLM2 in Tunix's sampler, as the manual's example quantizes it, beside bfloat16.

It needs the packages in tests/libraries/requirements.txt.
"""

import functools
import time

import jax
import jax.numpy as jnp
import llama_model
import typer
from huggingface_hub import snapshot_download
from measure import against, print_table, race
from transformers import AutoTokenizer
from tunix.generate.sampler import CacheConfig, Sampler
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors

import jaxq

CONFIG = ModelConfig(
    num_layers=30,
    vocab_size=49152,
    embed_dim=576,
    hidden_dim=1536,
    num_heads=9,
    head_dim=64,
    num_kv_heads=3,
    rope_theta=100_000,
    norm_eps=1e-5,
    weight_tying=True,
)
PROMPT = "The three laws of motion were first stated by Isaac Newton. They say that"


def quantized(model, **options):
    rules = [jaxq.Rule("*embedding", "int8"), "int4-g32-bf16"]
    return jaxq.quantize_model(
        model, rules, trace=lambda m: m(**m.get_model_input()), activations="int8-g32", **options
    )


def megabytes(model):
    return sum(x.nbytes for x in jax.tree.leaves(model)) / 1e6


def main(tokens: int = 64, cache_size: int = 128, rounds: int = 3):
    folder = snapshot_download(
        llama_model.REPOSITORY, allow_patterns=["*.json", "model.safetensors"]
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|im_end|>")
    model = create_model_from_safe_tensors(folder, CONFIG, dtype=jnp.bfloat16)
    models = {
        "bfloat16": model,
        "int4": quantized(model),
        "int4, with an int8 cache": quantized(model, cache="int8"),
    }
    cache, runs, first = CacheConfig(cache_size, 30, 3, 64), {}, {}
    for name, each in models.items():
        jax.clear_caches()
        runs[name] = functools.partial(
            Sampler(each, tokenizer, cache), PROMPT, tokens, eos_tokens=[-1]
        )
        start = time.perf_counter()
        text = runs[name]().text[0]
        first[name] = time.perf_counter() - start
        print(f"{name}: {text!r}")
    times, rows = race(runs, rounds), []
    for name, each in models.items():
        figures = megabytes(each), times[name] / 1e3, first[name]
        floats = megabytes(model), times["bfloat16"] / 1e3, first["bfloat16"]
        targets = (0.35, 0.3, 1.3) if name == "int4" else [None] * 3
        ratios = (
            against(a / b, at_most=t) for a, b, t in zip(figures, floats, targets, strict=True)
        )
        rows.append((name, *figures, *ratios))
    headings = "model", "MB", "s", "first call, s", "bytes", "time", "first call"
    print_table(f"{tokens} tokens of SmolLM2-135M", headings, rows)


if __name__ == "__main__":
    typer.run(main)
