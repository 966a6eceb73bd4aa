"""The memory that `fit` takes beyond the weights, as a model with SmolLM2's layers gets deeper."""

import concurrent.futures
import multiprocessing
import resource

import jax
import numpy as np
import typer
from llama_model import Config, Llama
from measure import against, print_table
from published import WINDOW

import jaxq


def measure(layers, windows):
    """In GB: the weights, and the growth of the process's peak less the quantized result."""
    model, rng = (
        Llama(Config(vocabulary=1024, layers=layers), scanned=True),
        np.random.default_rng(0),
    )
    tokens = rng.integers(0, 1024, (windows, WINDOW), np.int32)

    def random(like):
        x = rng.standard_normal(like.shape, np.float32)
        x *= 0.05
        return x

    variables = jax.tree.map(random, jax.eval_shape(model.init, jax.random.key(0), tokens[0]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rules = jaxq.Rule("*/kernel", "int4-g128")
    result = jax.block_until_ready(jaxq.fit(model.apply, variables, rules, tokens, progress=False))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6
    made = sum(row.nbytes for row in jaxq.report(result).rows if row.quantized) / 1e9
    return sum(x.nbytes for x in jax.tree.leaves(variables)) / 1e9, grown - made


def main(layers: int = 3, windows: int = 32):
    context, rows = multiprocessing.get_context("spawn"), []
    for count, target in ((layers, None), (10 * layers, 1.5)):
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            weights, beyond = pool.submit(measure, count, windows).result()
        ratio = against(beyond / (rows[0][2] if rows else beyond), at_most=target)
        rows.append((count, weights, beyond, ratio))
    headings = "layers", "weights GB", "GB beyond them", "ratio"
    print_table(f"fit on {windows} x {WINDOW} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
