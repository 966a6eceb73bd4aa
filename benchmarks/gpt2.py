"""GPT-2's perplexity, size, temporary memory and time per token, in jaxq and in Qwix."""

import pathlib
import time
from typing import Annotated

import gpt2_model
import jax
import jax.numpy as jnp
import numpy as np
import typer
from gpt2_model import GPT2, empty_cache
from measure import against, compile_for, print_table, race
from published import load_variables, load_windows
from qwix_peer import QWIX_FORMATS, qwix_model
from rich.progress import track

import jaxq

CACHE_LENGTH = 128


def perplexity(apply, variables, windows):
    @jax.jit
    def loss(variables, tokens):
        log_probabilities = jax.nn.log_softmax(apply(variables, tokens)[0][:-1])
        return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=1).mean()

    return float(np.exp(np.mean([loss(variables, tokens) for tokens in windows])))


def decoder(apply, variables, cache):
    """One compiled step of decoding, which updates its cache in place."""
    token, position = jnp.zeros(1, jnp.int32), jnp.int32(CACHE_LENGTH // 2)
    compiled = compile_for(apply, variables, token, cache, position, donate_argnums=2)

    def step():
        nonlocal cache
        logits, cache = compiled.executable(variables, token, cache, position)
        return logits

    return step, compiled


def megabytes(tree):
    bits = (x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(tree))
    return sum(bits) / 8e6


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    windows: Annotated[int, typer.Option(min=1, help="Windows of 512 tokens to score.")] = 4,
    format: Annotated[list[str] | None, typer.Option(help="Instead of the main formats.")] = None,
    rounds: int = 25,
):
    scored = load_windows(gpt2_model, text, windows)
    model, floats = GPT2(), jax.block_until_ready(load_variables(gpt2_model))

    start = time.perf_counter()
    jax.block_until_ready(jaxq.quantize_tree(floats, "int4-g32"))
    quantize_seconds = time.perf_counter() - start

    run, formats = jaxq.with_qarrays(model.apply), format or list(QWIX_FORMATS)
    variants = {"float32": (model.apply, floats)}
    for name in formats:
        variants[name] = run, jaxq.quantize_tree(floats, name)
        if name in QWIX_FORMATS:
            peer, peer_variables = qwix_model(model, floats, name, scored[0])
            variants[f"{name}, Qwix"] = peer.apply, peer_variables
    with_head = [jaxq.Rule("*/wte/embedding", "int8"), "int4-g32"]
    variants["int4-g32, int8 embedding"] = run, jaxq.quantize_tree(floats, with_head)

    scores, steps, programs = {}, {}, {}
    for name, variant in track(variants.items(), "Scoring and compiling", transient=True):
        scores[name] = perplexity(*variant, scored)
        steps[name], programs[name] = decoder(*variant, empty_cache(model.config, CACHE_LENGTH))
    # Qwix slows whatever follows it for a few tokens.
    ms, rows = race(steps, rounds, warm_ups=4), []
    for name, (_, variables) in variants.items():
        slowest, most_mb, longest = (0.75, 20, 10) if name == "int4-g32" else (None,) * 3
        figures = (
            against(ms[name] / ms["float32"], at_most=slowest),
            against(programs[name].temporary_mb, at_most=most_mb, unit=""),
            against(programs[name].seconds, at_most=longest, unit=""),
        )
        rows.append((name, scores[name], megabytes(variables), ms[name], *figures))
    headings = ("perplexity", "MB", "ms / token", "time / float32", "temporary MB", "compile s")
    print_table(f"GPT-2 on {scored.size} tokens", ("weights", *headings), rows)
    print("quantize_tree, compiling included:", against(quantize_seconds, at_most=5, unit=" s"))


if __name__ == "__main__":
    typer.run(main)
