"""`fit` and rotations, as ratios of KL divergence to one-pass GPTQ. It takes over an hour."""

import json
import pathlib
import time
from typing import Annotated

import jax
import numpy as np
import typer
from accuracy import MODELS, Bench, compare
from measure import against, print_table
from published import WINDOW

import jaxq

# The weights, their rotation, the activations, and the targets for `fit` without and with it.
CASES = {
    "int4": ("int4-g128", "-h64", None, 0.85, 0.55),
    "int3": ("int3-g128", "-h64", None, None, 0.55),
    "mxfp4": ("mxfp4", "-h32", jaxq.Rule("*", "mxfp4", scaling="rceil"), None, 0.45),
}


PEER_GROUP = 64  # llm-compressor needs whole groups, and SmolLM2 is 576 wide


def runs(case):
    """Each method, its format, the activations and its target. The first is the baseline."""
    if case == "llm-compressor":
        methods = ("llm-compressor gptq", None), ("llm-compressor awq", None), ("fit", 1)
        return [(method, f"int4-g{PEER_GROUP}", None, target) for method, target in methods]
    weights, rotation, activations, plain, rotated = CASES[case]
    each = [("gptq", weights, None), ("gptq", weights + rotation, None)]
    each += [("fit", weights, plain)] * bool(plain) + [("fit", weights + rotation, rotated)]
    return [(method, format, activations, target) for method, format, target in each]


def score(bench, method, format, activations):
    start, rules = time.perf_counter(), jaxq.Rule("*/kernel", format)
    if method.startswith("llm-compressor"):
        from llm_compressor_peer import llm_compressor_floats

        tree = llm_compressor_floats(method, PEER_GROUP, bench.batches)
    elif method == "fit":
        options = {"activations": activations, "progress": False}
        tree = jaxq.fit(bench.logits, bench.variables, rules, bench.batches, **options)
    else:
        tree = bench.quantized(format, method)
    seconds = jax.block_until_ready(tree) and time.perf_counter() - start
    if activations is None:  # which saves compiling the model for each format
        run, tree = bench.run, jaxq.dequantize(tree)
    else:
        run = jax.jit(jaxq.with_qarrays(bench.logits, activations=activations))
    scores = [
        compare(run(tree, tokens), reference, tokens)
        for tokens, reference in zip(bench.scored, bench.reference, strict=True)
    ]
    loss, kl = np.mean(scores, axis=0, dtype=float)
    return {"perplexity": np.exp(loss), "kl": kl, "seconds": seconds}


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    results: Annotated[pathlib.Path, typer.Argument(help="A JSON file to fill, or to resume.")],
    models: Annotated[list[str], typer.Option("--model")] = list(MODELS),  # noqa: B006
    cases: Annotated[list[str], typer.Option("--case")] = list(CASES),  # noqa: B006
    windows: Annotated[int, typer.Option(min=1, help="Windows of 512 tokens to score.")] = 32,
    calibration_windows: Annotated[int, typer.Option(min=1)] = 32,
):
    done = json.loads(results.read_bytes()) if results.exists() else {}
    for name in models:
        bench, rows = Bench(name, text, windows, calibration_windows), []
        for case in cases:
            baseline = None
            for method, format, activations, target in runs(case):
                key = f"{text.name} {windows} {calibration_windows} {name} {method} {format}"
                if key not in done:
                    done[key] = score(bench, method, format, activations)
                    results.write_text(json.dumps(done, indent=1))
                perplexity, kl, seconds = done[key].values()
                ratio = against(kl / (baseline := baseline or kl), at_most=target)
                both = f"{format}, {activations.format}" if activations else format
                rows.append((both, method, perplexity, f"{kl:.4f}", ratio, round(seconds)))
        headings = "weights, activations", "method", "perplexity", "KL", "KL / GPTQ's", "seconds"
        print_table(f"{name} on {windows * WINDOW} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
