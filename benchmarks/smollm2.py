"""SmolLM2's time for a token and for a prompt, beside float32 and llama.cpp."""

import pathlib
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llama_cpp_peer
import llama_model
import numpy as np
import typer
from llama_model import Config, Llama
from measure import against, compile_for, print_table, race, use_instruction_set
from peaks import integer_peak, reader
from published import load_variables

import jaxq

RULES = [jaxq.Rule("*/embedding", "int8-g32-f16"), "int4-g32-f16"]


class Work(NamedTuple):
    """`count` tokens from `position` on, `steps` times. The targets are by the layers' form."""

    name: str
    position: int
    count: int
    steps: int
    targets: dict[str, float]

    @property
    def cache_length(self):
        return max(self.count, 128)


WORKS = [
    Work("One token", 64, 1, 1, {"scanned": 0.8, "unrolled": 1.15}),
    Work("A token in a compiled loop of 32", 64, 1, 32, {"scanned": 0.8, "unrolled": 0.9}),
    Work("A prompt of 256 tokens", 0, 256, 1, {"scanned": 0.6, "unrolled": 0.6}),
]


def generating(apply, steps):
    """Greedy steps in one call, which gives the first one's logits."""

    def run(variables, tokens, cache, position):
        def step(state, i):
            logits, cache = apply(variables, *state, position + i)
            return (logits.argmax(-1), cache), logits

        (_, cache), logits = jax.lax.scan(step, (tokens, cache), jnp.arange(steps))
        return logits[0], cache

    return run if steps > 1 else apply


def decoder(model, apply, variables, tokens, work):
    """A function that does the work in place; and its time to compile."""
    cache, position = model.empty_cache(work.cache_length), work.position
    if position:
        _, cache = jax.jit(apply)(variables, jnp.array(tokens[:position]), cache, 0)
    tokens, position = jnp.array(tokens[position:]), jnp.int32(position)
    jax.clear_caches()
    run = generating(apply, work.steps)
    compiled = compile_for(run, variables, tokens, cache, position, donate_argnums=2)

    def step():
        nonlocal cache
        logits, cache = compiled.executable(variables, tokens, cache, position)
        return logits

    return step, compiled.seconds


def compare(forms, gguf_path, work, rounds, peak):
    tokens = np.random.default_rng(0).integers(100, 2000, work.position + work.count).tolist()
    where = work.position, work.cache_length, work.steps
    steps, seconds = {"llama.cpp": llama_cpp_peer.decoder(gguf_path, tokens, *where)}, {}
    for layers, (variables, q) in forms.items():
        model = Llama(scanned=layers == "scanned")
        for name, *variant in (
            ("float32", model.apply, variables),
            ("jaxq", jaxq.with_qarrays(model.apply), q),
            ("jaxq, int8 activations", jaxq.with_qarrays(model.apply, activations="int8-g32"), q),
        ):
            steps[layers, name], seconds[layers, name] = decoder(model, *variant, tokens, work)
    expected = np.ravel(steps["unrolled", "float32"]())
    for name, step in steps.items():
        assert np.corrcoef(np.ravel(step()), expected)[0, 1] > 0.8, f"{name} is another model"
    read, is_short = reader(sum(x.nbytes for x in jax.tree.leaves(q))), work.count == work.steps
    ms = race(steps | {"read": read}, rounds if is_short else rounds // 5 + 1, 4 if is_short else 1)
    products = sum(x.size for x in jax.tree.leaves(variables["params"]["layers"]) if x.ndim > 2)
    least = ms["read"] if work.count == 1 else 1e3 * products * work.count / (peak or np.nan)
    peer = ms["llama.cpp"] / work.steps
    yield "llama.cpp", "", peer, "", "", against(least / peer), "", ""
    for (layers, name), own in seconds.items():
        is_ours, time = name != "float32", ms[layers, name] / work.steps
        yield (
            *(name, layers, time),
            against(time / peer, at_most=work.targets[layers] if "int8" in name else None),
            against(ms[layers, name] / ms[layers, "float32"]),
            against(least / time) if is_ours else "",
            own,
            against(own / seconds[layers, "float32"], at_most=1.5 if is_ours else None),
        )


def main(rounds: int = 25, instruction_set: str | None = None):
    instruction_set, floats = use_instruction_set(instruction_set), load_variables(llama_model)
    forms = {"unrolled": floats, "scanned": llama_model.stacked(floats)}
    forms = {name: (tree, jaxq.quantize_tree(tree, RULES)) for name, tree in forms.items()}
    peak = integer_peak(instruction_set)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.gguf")
        llama_cpp_peer.write_gguf(path, Config(), floats["params"])
        for work in WORKS:
            limit = "speed / reading the weights" if work.count == 1 else "speed / integer peak"
            ratios = "time / llama.cpp", "time / float32", limit, "compile s", "compile / float32"
            rows = compare(forms, path, work, rounds, peak)
            print_table(
                f"{work.name}, {instruction_set}", ("runtime", "layers", "ms", *ratios), rows
            )


if __name__ == "__main__":
    typer.run(main)
