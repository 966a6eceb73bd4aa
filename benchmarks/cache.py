"""SmolLM2 with a quantized KV cache: its error, its memory, and the time of a token."""

import pathlib
from typing import Annotated

import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import published
import typer
from measure import against, compile_for, print_table, race

import jaxq

TARGETS = {"int8": 0.002, "fp8": None, "int4-g32-f16": None, "uint4-g32-asym-f16-h64": 0.05}
MODEL = llama_model.Llama(scanned=True)


def narrow(cache, format):
    keys, values = cache  # the model keeps its keys transposed
    return jaxq.quantize_cache(keys, format, axis=-2), jaxq.quantize_cache(values, format)


def every_logit(variables, tokens, cache):
    """Each token attends to the cache's entries, its own among them, as it would in decoding."""
    return MODEL.apply(variables, tokens, cache, last_only=False)


def decoder(variables, cache, position):
    step = compile_for(
        jaxq.with_qarrays(MODEL.apply),
        variables,
        jnp.ones(1, "int32"),
        cache,
        position,
        donate_argnums=2,
    )

    def token():
        logits, cache = step()
        step.args = (*step.args[:2], cache, position)
        return logits

    return token, step.temporary_mb


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    length: int = 2048,
    windows: int = 2,
    rounds: int = 31,
):
    variables = llama_model.stacked(published.load_variables(llama_model))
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
    sizes = {name: sum(x.nbytes for x in cache) / 1e6 for name, cache in caches.items()}
    weights = jaxq.quantize_tree(
        variables, [jaxq.Rule("*embedding", "int8-g32-f16"), "int4-g32-f16"]
    )
    steps = {name: decoder(weights, cache, jnp.int32(length - 1)) for name, cache in filled.items()}
    times = race({name: token for name, (token, _) in steps.items()}, rounds)
    rows = [
        (
            name,
            sizes[name],
            f"{np.mean(divergences[name]):.4f}",
            str(TARGETS.get(name) or ""),
            steps[name][1],
            times[name],
            against(times[name] / times["float32"], at_most=1),
        )
        for name in caches
    ]
    headings = "cache", "MB", "KL", "target", "temporary MB", "token, ms", "time / float32"
    print_table(f"SmolLM2 with {length} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
