"""SmolLM2's time for a token and for a prompt, beside float32 and llama.cpp."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import llama_cpp_peer
import llama_model
import numpy as np
import typer
from llama_model import Config, Llama
from measure import against, compile_for, print_table, race, use_instruction_set
from published import load_variables

import jaxq

RULES = [jaxq.Rule("*/embedding", "int8-g32-f16"), "int4-g32-f16"]


def decoder(model, apply, variables, tokens, position, cache_length):
    """A function that runs the tokens from `position` on, in place; and its time to compile."""
    cache, run = model.empty_cache(cache_length), jax.jit(apply)
    if position:
        _, cache = run(variables, jnp.array(tokens[:position]), cache, 0)
    tokens, position = jnp.array(tokens[position:]), jnp.int32(position)
    jax.clear_caches()
    compiled = compile_for(apply, variables, tokens, cache, position, donate_argnums=2)

    def step():
        nonlocal cache
        logits, cache = compiled.executable(variables, tokens, cache, position)
        return logits

    return step, compiled.seconds


def compare(floats, gguf_path, rounds, count, position, cache_length):
    tokens = np.random.default_rng(0).integers(100, 2000, position + count).tolist()
    where = tokens, position, cache_length
    steps, seconds = {"llama.cpp": llama_cpp_peer.decoder(gguf_path, *where)}, {}
    for layers, variables in (("unrolled", floats), ("scanned", llama_model.stacked(floats))):
        model, q = Llama(scanned=layers == "scanned"), jaxq.quantize_tree(variables, RULES)
        for name, *variant in (
            ("float32", model.apply, variables),
            ("jaxq", jaxq.with_qarrays(model.apply), q),
            ("jaxq, int8 activations", jaxq.with_qarrays(model.apply, activations="int8-g32"), q),
        ):
            steps[layers, name], seconds[layers, name] = decoder(model, *variant, *where)
    expected = np.ravel(steps["unrolled", "float32"]())
    for name, step in steps.items():
        assert np.corrcoef(np.ravel(step()), expected)[0, 1] > 0.8, f"{name} is another model"
    ms = race(steps, rounds, warm_ups=4 if count == 1 else 1)
    yield "llama.cpp", "", ms["llama.cpp"], "", "", "", ""
    for (layers, name), own in seconds.items():
        is_ours, time = name != "float32", ms[layers, name]
        prompt_target = 0.6 if "int8" in name else 1.0
        yield (
            *(name, layers, time),
            against(time / ms["llama.cpp"], at_most=1.0 if is_ours and count == 1 else None),
            against(
                time / ms[layers, "float32"],
                at_most=prompt_target if is_ours and count > 1 else None,
            ),
            own,
            against(own / seconds[layers, "float32"], at_most=1.5 if is_ours else None),
        )


def main(rounds: int = 25, instruction_set: str | None = None):
    instruction_set, floats = use_instruction_set(instruction_set), load_variables(llama_model)
    ratios = "time / llama.cpp", "time / float32", "compile s", "compile / float32"
    headings = "runtime", "layers", "ms", *ratios
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.gguf")
        llama_cpp_peer.write_gguf(path, Config(), floats["params"])
        token = compare(floats, path, rounds, count=1, position=64, cache_length=128)
        print_table(f"One token, {instruction_set}", headings, token)
        prompt = compare(floats, path, rounds // 4 + 1, count=256, position=0, cache_length=256)
        print_table(f"A prompt of 256 tokens, {instruction_set}", headings, prompt)


if __name__ == "__main__":
    typer.run(main)
