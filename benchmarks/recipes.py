"""The held-out loss of a small language model that is trained from scratch with each recipe."""

import pathlib
import statistics
import time
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import qwix
import typer
from measure import print_table
from training import MODEL, load_bytes, loss, train

import jaxq

TARGETS = {"fp8": 1.005, "fp8-blockwise": 1.005, "mxfp8": 1.005, "nvfp4": 1.03, "int8": None}


def in_blocks(qtype, size):
    """Qwix's options for blocks along the contracted axis of all three products."""
    backward = {"dlhs_residual_qtype": qtype, "drhs_residual_qtype": qtype}
    backward |= {"dlhs_tile_size": size, "drhs_tile_size": size, "use_original_residuals": True}
    return {"qtype": qtype, "bwd_qtype": qtype, "tile_size": size, "additional_qt_config": backward}


QWIX_RULES = {
    "fp8": {
        "qtype": jnp.float8_e4m3fn,
        "bwd_qtype": jnp.float8_e5m2,
        "disable_channelwise_axes": True,
    },
    "int8": {"qtype": jnp.int8, "bwd_qtype": jnp.int8},
    "mxfp8": in_blocks("mxfp8", 32),
    "nvfp4": in_blocks("nvfp4", 16),
}


def floats(variables, batch, key):
    return loss(variables, batch)


def jaxq_loss(recipe, **options):
    def objective(variables, batch, key):
        return jaxq.with_recipe(loss, recipe, key=key, **options)(variables, batch)

    return objective


def ablations():
    """Where a gap comes from. Scaling the loss changes only roundings, and so shows the noise."""
    found = {"float32, loss scaled": lambda *args: floats(*args) * 3 / 3.0001}
    for name in ("mxfp8", "nvfp4"):
        preset = jaxq.Recipe.preset(name)
        forward = {key: rule for key, rule in vars(preset).items() if "forward" in key}
        found[f"{name}, forward only"] = jaxq_loss(jaxq.Recipe(**forward))
        found[f"{name}, last layer in floats"] = jaxq_loss(name, exclude="*/layers_1/*")
    return found


def qwix_loss(qtype, **options):
    rule = qwix.QtRule(module_path=".*_proj", weight_qtype=qtype, act_qtype=qtype, **options)
    model = qwix.quantize_model(MODEL, qwix.QtProvider([rule]))

    def with_leading_axis(call, args, kwargs, context):
        """Qwix tells weights by their shape, which 64 tokens of 64 channels would share."""
        is_dense = isinstance(context.module, nn.Dense) and context.method_name == "__call__"
        return call(args[0][None])[0] if is_dense else call(*args, **kwargs)

    def objective(variables, batch, key):
        with nn.intercept_methods(with_leading_axis):
            return loss(variables, batch, model)

    return objective


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    recipes: Annotated[list[str], typer.Option("--recipe")] = list(TARGETS),  # noqa: B006
    steps: int = 1500,
    seeds: int = 3,
    ablate: bool = False,
):
    held_out, windows = load_bytes(text)
    starts = [MODEL.init(jax.random.key(seed), windows[0]) for seed in range(seeds)]
    objectives = {"float32": floats}
    objectives |= ablations() if ablate else {}
    for recipe in () if ablate else recipes:
        objectives[recipe] = jaxq_loss(recipe)
        if recipe in QWIX_RULES:
            objectives[f"Qwix's {recipe}"] = qwix_loss(**QWIX_RULES[recipe])
    baseline, rows = None, []
    for name, objective in objectives.items():
        began = time.perf_counter()
        trained = [train(start, windows, steps, 5e-3, objective) for start in starts]
        seconds, scores = time.perf_counter() - began, map(jax.jit, (objective, floats))
        narrow, wide = (
            [float(score(variables, held_out, jax.random.key(0))) for variables in trained]
            for score in scores
        )
        baseline = baseline or statistics.fmean(narrow)
        ratio, in_floats = (statistics.fmean(losses) / baseline for losses in (narrow, wide))
        each, target = ", ".join(f"{x:.4f}" for x in narrow), TARGETS.get(name)
        verdict = f" (<= {target}: {'met' if ratio <= target else 'MISSED'})" if target else ""
        rows.append((name, each, f"{ratio:.4f}{verdict}", f"{in_floats:.4f}", seconds))
        print(*rows[-1], flush=True)
    headings = "recipe", "seeds", "/ float32", "/ float32, when run in floats", "training, s"
    print_table("Held-out loss in nats per byte", headings, rows)


if __name__ == "__main__":
    typer.run(main)
