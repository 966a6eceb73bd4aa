"""How much of what rounding loses is recovered by training a small language model through it."""

import functools
import pathlib
from typing import Annotated

import jax
import numpy as np
import optax
import typer
from llama_model import Config, Llama
from measure import against, print_table
from rich.progress import track

import jaxq

MODEL = Llama(Config(vocabulary=256, width=64, hidden=192, heads=2, kv_heads=2, layers=2))
LENGTH, BATCH = 64, 16


def loss(variables, windows, model=MODEL):
    logits = jax.vmap(model.apply, (None, 0))(variables, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def load_bytes(text):
    """Windows to hold out, and the rest."""
    data = np.frombuffer(text.read_bytes(), np.uint8).astype(np.int32)
    windows = data[: len(data) - len(data) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    if len(windows) < 1024:
        raise typer.BadParameter(f"{text} is too short; it needs {1024 * (LENGTH + 1)} bytes")
    return windows[:512], windows[512:]


def train(variables, windows, steps, rate, objective=lambda v, batch, key: loss(v, batch)):
    optimizer, rng = (
        optax.adam(optax.cosine_decay_schedule(rate, steps)),
        np.random.default_rng(steps),
    )

    @jax.jit
    def step(variables, state, batch, index):
        gradients = jax.grad(objective)(variables, batch, jax.random.key(index))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state

    state = optimizer.init(variables)
    for index in track(range(steps), "Training", transient=True):
        variables, state = step(variables, state, rng.choice(windows, BATCH), index)
    return variables


def rounded_loss(format, variables, batch, key):
    return loss(jaxq.fake_quantize_tree(variables, format), batch)


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)], steps: int = 1500
):
    held_out, windows = load_bytes(text)
    score = jax.jit(jaxq.with_qarrays(lambda variables: loss(variables, held_out)))
    floats = train(MODEL.init(jax.random.key(0), windows[0]), windows, steps, 5e-3)
    # The float model gets the further steps too, so that they do not count as recovery.
    best, rows = float(score(train(floats, windows, steps // 3, 1e-3))), []
    for format in ("int3-g32", "uint2-g32-asym"):
        rounded = float(score(jaxq.quantize_tree(floats, format)))
        aware = train(floats, windows, steps // 3, 1e-3, functools.partial(rounded_loss, format))
        trained = float(score(jaxq.quantize_tree(aware, format)))
        recovered = against((rounded - trained) / (rounded - best), at_least=0.5, unit="")
        rows.append((format, *(f"{x:.3f}" for x in (best, rounded, trained)), recovered))
    headings = ("format", "float32", "rounded", "trained", "share recovered")
    print_table("Held-out loss in nats per byte", headings, rows)


if __name__ == "__main__":
    typer.run(main)
