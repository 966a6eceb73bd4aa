"""SmolLM2 with a quantized KV cache: its error, its memory, and the time of a token."""

import pathlib
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import published
import typer
from measure import against, compile_for, print_table, race

import jaxq

TARGETS = {"int8": 0.002, "fp8": None, "int4-g32-f16": None, "uint4-g32-asym-f16-h64": 0.05}
# Unrolled, since XLA copies a scanned float cache at each layer, which would flatter jaxq.
MODEL = llama_model.Llama()
HEADINGS = "MB", "temporary MB", "token, ms", "time / float32"


def narrow(cache, format):
    """The model keeps its keys transposed."""
    keys, values = zip(*cache, strict=True)
    keys, values = jaxq.quantize_cache(keys, format, axis=-2), jaxq.quantize_cache(values, format)
    return list(zip(keys, values, strict=True))


def every_logit(variables, tokens, cache):
    """Each token attends to the cache's entries, its own among them, as it would in decoding."""
    return MODEL.apply(variables, tokens, cache, last_only=False)


def decoder(step, params, cache):
    """`step(params, cache)` gives a result and the new cache."""
    compiled = compile_for(jaxq.with_qarrays(step), params, cache, donate_argnums=1)

    def token():
        nonlocal cache
        result, cache = compiled.executable(params, cache)
        return result

    return token, compiled.temporary_mb


def timed(step, params, caches, rounds):
    """The cells for each cache."""
    sizes = {name: sum(x.nbytes for x in jax.tree.leaves(c)) / 1e6 for name, c in caches.items()}
    steps = {name: decoder(step, params, cache) for name, cache in caches.items()}
    times = race({name: token for name, (token, _) in steps.items()}, rounds)
    return {
        name: (sizes[name], steps[name][1], ms, against(ms / times["float32"], at_most=1))
        for name, ms in times.items()
    }


def linen_attention(length, rounds):
    layer, x = nn.MultiHeadDotProductAttention(8, decode=True), jnp.ones((1, 1, 512))
    variables = layer.init(jax.random.key(0), jnp.zeros((1, length, 512)))

    def step(params, cache):
        y, changed = layer.apply({"params": params, "cache": cache}, x, mutable="cache")
        return y, changed["cache"]

    caches = {name: jaxq.quantize_cache(variables["cache"], name) for name in TARGETS}
    caches = jax.tree.map(jnp.copy, {"float32": variables["cache"]} | caches)
    rows = [
        (name, *cells) for name, cells in timed(step, variables["params"], caches, rounds).items()
    ]
    print_table(f"One Linen layer of 8 heads with {length} tokens", ("cache", *HEADINGS), rows)


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    length: int = 2048,
    windows: int = 2,
    rounds: int = 31,
):
    variables = published.load_variables(llama_model)
    tokens = published.load_windows(llama_model, text, -(-windows * length // published.WINDOW))
    run, empty = jax.jit(jaxq.with_qarrays(every_logit)), MODEL.empty_cache(length)
    caches = {"float32": empty} | {format: narrow(empty, format) for format in TARGETS}
    divergences, filled = {name: [] for name in caches}, {}
    for window in tokens.ravel()[: windows * length].reshape(windows, length):
        exact = None
        for name, cache in caches.items():
            logits, filled[name] = run(variables, window, cache)
            logs = jax.nn.log_softmax(logits)
            exact = logs if exact is None else exact
            divergences[name].append((jnp.exp(exact) * (exact - logs)).sum(-1).mean())
    weights = jaxq.quantize_tree(
        variables, [jaxq.Rule("*embedding", "int8-g32-f16"), "int4-g32-f16"]
    )

    def step(weights, cache):
        return MODEL.apply(weights, jnp.ones(1, "int32"), cache, length - 1)

    rows = [
        (name, f"{np.mean(divergences[name]):.4f}", str(TARGETS.get(name) or ""), *cells)
        for name, cells in timed(step, weights, filled, rounds).items()
    ]
    print_table(f"SmolLM2 with {length} tokens", ("cache", "KL", "target", *HEADINGS), rows)
    linen_attention(length, rounds)


if __name__ == "__main__":
    typer.run(main)
