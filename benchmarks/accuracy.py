"""Perplexity and KL divergence of each method, on GPT-2 and SmolLM2. It takes about an hour."""

import functools
import json
import pathlib
from typing import Annotated

import gpt2_model
import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import typer
from measure import against, print_table
from published import WINDOW, load_variables, load_windows
from qwix_peer import qwix_floats, qwix_gptq, qwix_model
from rich.progress import track

import jaxq

MODELS = {"GPT-2": (gpt2_model, gpt2_model.GPT2()), "SmolLM2": (llama_model, llama_model.Llama())}
AT_4_5_BITS = [("nf4-g16-e4m3-2level", "mse"), ("nvfp4", "mse")]
CASES = [
    ("float32", ""),
    *(("int4-g32", method) for method in ("round", "mse", "Qwix")),
    *(("int4-g128", method) for method in ("round", "gptq")),
    *((format, method) for format in ("mxfp4", "nvfp4") for method in ("round", "gptq")),
    *AT_4_5_BITS,
    ("plan", "mse"),
]
# Qwix needs whole groups, and SmolLM2 is 576 wide.
PEER_FORMATS = {"GPT-2": "int4-g128", "SmolLM2": "int4-g64"}


def cases(model):
    with_peer = [(PEER_FORMATS[model], method) for method in ("gptq", "Qwix gptq")]
    return list(dict.fromkeys(CASES + with_peer))


class Bench:
    """One model, with text to score and, after it, other text to calibrate on."""

    def __init__(self, name, text, windows, calibration_windows):
        module, self.model = MODELS[name]
        tokens = load_windows(module, text, windows + calibration_windows)
        self.scored, self.batches = tokens[:windows], tokens[windows:]
        self.variables = load_variables(module)
        self.run = jax.jit(self.logits)

    def logits(self, variables, tokens):
        return jax.tree.leaves(self.model.apply(variables, tokens))[0]

    @functools.cached_property
    def reference(self):
        return [self.run(self.variables, tokens) for tokens in self.scored]

    @functools.cached_property
    def calibration(self):
        return jaxq.calibrate(self.logits, self.variables, self.batches, progress=False)

    @functools.cached_property
    def ranges(self):
        options = {"hessians": False, "progress": False}
        return jaxq.calibrate(self.logits, self.variables, self.batches, **options)

    def quantized(self, format, method):
        if format == "plan":
            rules = jaxq.plan(self.variables, 4.5, calibration=self.calibration)
        else:
            rules = [jaxq.Rule("*/kernel", format, scaling="mse" if method == "mse" else None)]
        options = {"method": "gptq", "calibration": self.calibration} if method == "gptq" else {}
        return jaxq.quantize_tree(self.variables, rules, **options)

    def score(self, format, method):
        """Weights are scored dequantized, which saves compiling the model for each format."""
        if format == "float32":
            variables, bits = self.variables, 32.0
        elif method == "Qwix":
            _, theirs = qwix_model(self.model, self.variables, format, self.scored[0])
            variables, bits = qwix_floats(theirs)
        elif method == "Qwix gptq":
            variables, bits = qwix_floats(
                qwix_gptq(self.model, self.variables, format, self.batches)
            )
        else:
            variables = self.quantized(format, method)
            rows = [row for row in jaxq.report(variables).rows if row.quantized]
            bits = 8 * sum(row.nbytes for row in rows) / sum(row.size for row in rows)
            variables = jaxq.dequantize(variables)
        scores = [
            compare(self.run(variables, tokens), reference, tokens)
            for tokens, reference in zip(self.scored, self.reference, strict=True)
        ]
        loss, kl = np.mean(scores, axis=0, dtype=float)
        return {"bits": bits, "perplexity": np.exp(loss), "kl": kl}


@jax.jit
def compare(logits, reference, tokens):
    """The mean loss on the next token, and the mean KL divergence from the reference."""
    q, p = jax.nn.log_softmax(logits), jax.nn.log_softmax(reference)
    loss = -jnp.take_along_axis(q[:-1], tokens[1:, None], axis=1).mean()
    return loss, (jnp.exp(p) * (p - q)).sum(-1).mean()


def ratios(model, scores):
    """(what is compared, ratio of KL divergences, its target)."""
    kl = {case: scores["|".join(case)]["kl"] for case in cases(model)}
    shared = PEER_FORMATS[model]
    yield "int4-g32: mse / round", kl["int4-g32", "mse"] / kl["int4-g32", "round"], 0.85
    yield "int4-g32: mse / Qwix", kl["int4-g32", "mse"] / kl["int4-g32", "Qwix"], 1
    for format in ("int4-g128", "mxfp4", "nvfp4"):
        yield f"{format}: gptq / round", kl[format, "gptq"] / kl[format, "round"], 0.5
    yield f"{shared}: gptq / Qwix's", kl[shared, "gptq"] / kl[shared, "Qwix gptq"], 1
    yield "plan / best single format", kl["plan", "mse"] / min(map(kl.get, AT_4_5_BITS)), 1


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    results: Annotated[pathlib.Path, typer.Argument(help="A JSON file to fill, or to resume.")],
    models: Annotated[list[str], typer.Option("--model")] = list(MODELS),  # noqa: B006
    windows: Annotated[int, typer.Option(min=1, help="Windows of 512 tokens to score.")] = 32,
    calibration_windows: Annotated[int, typer.Option(min=1)] = 32,
):
    everything = json.loads(results.read_bytes()) if results.exists() else {}
    scores = everything.setdefault(f"{text.name} {windows} {calibration_windows}", {})
    for name in models:
        done, bench = scores.setdefault(name, {}), Bench(name, text, windows, calibration_windows)
        for case in track(
            [c for c in cases(name) if "|".join(c) not in done], name, transient=True
        ):
            done["|".join(case)] = bench.score(*case)
            results.write_text(json.dumps(everything, indent=1))
        figures = ((case, done["|".join(case)]) for case in cases(name))
        rows = [(*case, s["bits"], s["perplexity"], f"{s['kl']:.4f}") for case, s in figures]
        headings = ("weights", "method", "bits", "perplexity", "KL")
        print_table(f"{name} on {windows * WINDOW} tokens", headings, rows)
        for what, ratio, target in ratios(name, done):
            print(f"{what}: {against(ratio, at_most=target)}")


if __name__ == "__main__":
    typer.run(main)
