"""The held-out loss of a small language model that is trained from scratch with each recipe."""

import functools
import pathlib
import statistics
from typing import Annotated

import jax
import typer
from measure import against, print_table
from training import MODEL, load_bytes, loss, train

import jaxq

TARGETS = {"fp8": 1.005, "fp8-blockwise": 1.005, "mxfp8": 1.005, "nvfp4": 1.03, "int8": None}


def narrow_loss(recipe, variables, batch, key):
    return jaxq.with_recipe(loss, recipe, key=key)(variables, batch)


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    recipes: Annotated[list[str], typer.Option("--recipe")] = list(TARGETS),  # noqa: B006
    steps: int = 1500,
    seeds: int = 3,
):
    held_out, windows = load_bytes(text)
    starts = [MODEL.init(jax.random.key(seed), windows[0]) for seed in range(seeds)]
    baseline, rows = None, []
    for recipe in (None, *recipes):
        objective = functools.partial(narrow_loss, recipe) if recipe else lambda v, x, _: loss(v, x)
        score = jax.jit(objective)
        losses = [
            float(score(train(start, windows, steps, 5e-3, objective), held_out, jax.random.key(0)))
            for start in starts
        ]
        mean = statistics.fmean(losses)
        ratio, target = mean / (baseline := baseline or mean), TARGETS.get(recipe)
        each = ", ".join(f"{x:.4f}" for x in losses)
        rows.append((recipe or "float32", each, f"{ratio:.4f}", against(ratio, at_most=target)))
    print_table("Held-out loss in nats per byte", ("recipe", "seeds", "/ float32", "target"), rows)


if __name__ == "__main__":
    typer.run(main)
