"""Calibrated methods and learned tables, as ratios of KL divergence. It takes hours."""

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

PEER_GROUP = 64  # llm-compressor needs whole groups, and SmolLM2 is 576 wide
MXFP4 = jaxq.Rule("*", "mxfp4")


def against_gptq(weights, rotation, activations, plain, rotated):
    each = [("gptq", weights, None), ("gptq", weights + rotation, None)]
    each += [("fit", weights, plain)] * bool(plain) + [("fit", weights + rotation, rotated)]
    return [(method, format, activations, target) for method, format, target in each]


def against_tables(method):
    return [(method, f"{name}-g64", None, None) for name in ("nf4", "int4")] + [
        (method, "lut4-g64", None, 1)
    ]


# Each method, its format, the activations and its target. The first is the baseline.
CASES = {
    "int4": against_gptq("int4-g128", "-h64", None, 0.85, 0.55),
    "int3": against_gptq("int3-g128", "-h64", None, None, 0.55),
    "mxfp4": against_gptq("mxfp4", "-h32", MXFP4, None, 0.45),
    "tables": against_tables("round"),
    "searched-tables": against_tables("mse"),
    "dynamic": [("round", name, jaxq.Rule("*", name), None) for name in ("int8", "fp8")],
    "static": [
        ("static range", "int8", jaxq.Rule("*", "int8", scaling="range"), None),
        ("static searched", "int8", jaxq.Rule("*", "int8"), None),
        ("static smoothed", "int8", jaxq.Rule("*", "int8"), 0.33),
    ],
}
# For SmolLM2 alone, and only if asked for.
PEER_CASES = {
    "llm-compressor": [
        ("llm-compressor gptq", f"int4-g{PEER_GROUP}", None, None),
        ("llm-compressor awq", f"int4-g{PEER_GROUP}", None, None),
        ("fit", f"int4-g{PEER_GROUP}", None, 1),
    ]
}


def statically(bench, rules, smooth):
    """The quantized tree, and the calibration for its activations."""
    tree, seen = bench.variables, bench.ranges
    if not smooth:
        return jaxq.quantize_tree(tree, rules), seen
    tree = jaxq.quantize_tree(tree, rules, smooth=True, calibration=seen)
    return tree, jaxq.calibrate(bench.logits, tree, bench.batches, hessians=False, progress=False)


def score(bench, method, format, activations):
    start, rules, calibration = time.perf_counter(), jaxq.Rule("*/kernel", format), None
    if method.startswith("llm-compressor"):
        from llm_compressor_peer import llm_compressor_floats

        tree = llm_compressor_floats(method, PEER_GROUP, bench.batches)
    elif method.startswith("static"):
        tree, calibration = statically(bench, rules, "smoothed" in method)
    elif method == "fit":
        options = {"activations": activations, "progress": False}
        tree = jaxq.fit(bench.logits, bench.variables, rules, bench.batches, **options)
    else:
        tree = bench.quantized(format, method)
    seconds = jax.block_until_ready(tree) and time.perf_counter() - start
    if activations is None:  # which saves compiling the model for each format
        run, tree = bench.run, jaxq.dequantize(tree)
    else:
        run = jax.jit(
            jaxq.with_qarrays(bench.logits, activations=activations, calibration=calibration)
        )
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
            for method, format, activations, target in (CASES | PEER_CASES)[case]:
                key = f"{text.name} {windows} {calibration_windows} {name} {method} {format}"
                if key not in done:
                    done[key] = score(bench, method, format, activations)
                    results.write_text(json.dumps(done, indent=1))
                perplexity, kl, seconds = done[key].values()
                ratio = against(kl / (baseline := baseline or kl), at_most=target)
                both = f"{format}, {activations.format}" if activations else format
                rows.append((both, method, perplexity, f"{kl:.4f}", ratio, round(seconds)))
        headings = "weights, activations", "method", "perplexity", "KL", "KL / the first", "seconds"
        print_table(f"{name} on {windows * WINDOW} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
