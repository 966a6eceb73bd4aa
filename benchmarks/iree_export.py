"""Exports quantized models with their weights, and compiles and runs them in IREE.

It needs iree-base-compiler and iree-base-runtime.
"""

import functools
from typing import Annotated

import jax
import minilm_model
import numpy as np
import resnet_model
import typer
from huggingface_hub import hf_hub_download
from iree_peer import compile_export
from measure import against, print_table, race
from published import load_variables
from tokenizers import Tokenizer

import jaxq

SENTENCES = ["A compiler reads the weights as four-bit integers.", "The cat sleeps by the stove."]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def layer():
    return (lambda params, x: x @ params["weight"]), {"weight": normal(1024, 1024)}, normal(1, 1024)


def minilm():
    path = hf_hub_download(minilm_model.REPOSITORY, "tokenizer.json")
    tokenizer, ids = Tokenizer.from_file(path).compile(), np.zeros((len(SENTENCES), 32), np.int32)
    for row, sentence in zip(ids, SENTENCES, strict=True):
        tokens = tokenizer.encode(sentence).ids[: len(row)]
        row[: len(tokens)] = tokens
    return minilm_model.apply, load_variables(minilm_model), ids


def resnet():
    return resnet_model.apply, load_variables(resnet_model), normal(1, 3, 224, 224)


MODELS = {"layer": layer, "minilm": minilm, "resnet": resnet}


def measure(apply, params, x, format):
    if format != "float32":
        rules = [jaxq.Rule("*", format)]  # with the embeddings
        params = jaxq.quantize_tree(params, rules, trace=lambda params: apply(params, x))
    model = jaxq.with_qarrays(apply)
    exported = jax.export.export(jax.jit(functools.partial(model, params)))(x)
    size, run = compile_export(exported)
    expected = np.asarray(jax.jit(model)(params, x))
    error = np.abs(run(x) - expected).max() / np.abs(expected).max()
    packed = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    milliseconds = race({"IREE": lambda: run(x)}, rounds=5)["IREE"]
    ratio = against(size / packed, at_most=1.3)
    return packed / 1e6, size / 1e6, ratio, f"{error:.0e}", milliseconds


def main(
    models: Annotated[list[str], typer.Option("--model")] = list(MODELS),  # noqa: B006
    formats: Annotated[str, typer.Option(help="Separated by commas.")] = (
        "float32,int8,int4-g32,fp8,mxfp4,nvfp4"
    ),
):
    headings = ["Format", "Packed MB", "Artifact MB", "Ratio", "Error against jaxq", "IREE ms"]
    for name in models:
        model = MODELS[name]()
        print_table(name, headings, [(f, *measure(*model, f)) for f in formats.split(",")])


if __name__ == "__main__":
    typer.run(main)
