"""The shares of the error that `compare` finds, against quantizing one weight at a time."""

import pathlib
import time
from typing import Annotated

import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import resnet_model
import scipy.stats
import typer
from measure import against, print_table
from published import load_variables, load_windows

import jaxq


def smollm2(text, count):
    name = f"hf://{llama_model.REPOSITORY}"
    tensors = jax.tree.map(lambda x: x.astype(jnp.float32), jaxq.load(name))
    batches = load_windows(llama_model, text, count).reshape(-1, 1, 512)
    return jaxq.decoder(name), tensors, jaxq.quantize_tree(tensors, "int4-g32"), batches


def resnet(photographs, count):
    from resnet import crops

    params, batches = load_variables(resnet_model), crops(photographs, 8 * count)
    batches = batches.reshape(count, 8, *batches.shape[2:])
    q = jaxq.quantize_tree(params, "int8", trace=lambda p: resnet_model.apply(p, batches[0]))
    return resnet_model.apply, params, q, batches


def measured(name, fn, tree, quantized, batches, most):
    start = time.perf_counter()
    rows = jaxq.compare(fn, tree, quantized, batches, logits=True).rows
    seconds, run = time.perf_counter() - start, jax.jit(lambda *x: jax.nn.log_softmax(fn(*x)))
    exact = jax.block_until_ready([run(tree, batch) for batch in batches])
    start = time.perf_counter()
    jax.block_until_ready([run(tree, batch) for batch in batches])
    passes = seconds / (time.perf_counter() - start)

    def alone(path):
        changed = tree | {path: jaxq.dequantize(quantized[path])}
        pairs = zip(exact, batches, strict=True)
        return sum(float((jnp.exp(p) * (p - run(changed, x))).sum()) for p, x in pairs)

    # The worst few, and then a sample that the shares have no say in.
    drawn = np.random.default_rng(0).permutation(len(rows))[:most]
    true = {i: alone(rows[i].path) for i in {*range(3), *drawn}}
    rank = scipy.stats.spearmanr([true[i] for i in drawn], -drawn).statistic
    worst = rows[max(true, key=true.get)].path
    same = f"{'the same' if worst == rows[0].path else 'DIFFERS'}: {worst}"
    figures = against(rank, at_least=0.85, unit=""), same, against(passes, at_most=10, unit="")
    return name, f"{len(drawn)} of {len(rows)}", *figures


def main(
    text: Annotated[pathlib.Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    photograph: Annotated[list[pathlib.Path] | None, typer.Option(exists=True)] = None,
    batches: int = 8,
    weights: Annotated[int, typer.Option(help="How many to quantize one at a time.")] = 210,
):
    """SmolLM2 runs on a text, and ResNet-18 on photographs."""
    models = {"SmolLM2, int4-g32": (smollm2, text), "ResNet-18, int8": (resnet, photograph)}
    rows = [measured(n, *load(x, batches), weights) for n, (load, x) in models.items() if x]
    headings = "model", "weights", "rank correlation", "worst weight", "time / a forward pass"
    print_table(f"Shares of the KL, on {batches} batches", headings, rows)


if __name__ == "__main__":
    typer.run(main)
