"""MiniLM with int8 weights and activations, beside its published ONNX file in onnxruntime."""

import functools

import jax
import minilm_model
import numpy as np
import onnxruntime
import typer
from huggingface_hub import hf_hub_download
from measure import against, compile_for, print_table, race, use_instruction_set
from published import load_variables

import jaxq

# Sentences, tokens in each, and the target.
SIZES = [(1, 16, 1.5), (1, 128, None), (16, 128, 0.9)]


def in_onnxruntime():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def embed(ids):
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        total = session.run(None, feeds)[0].sum(1)
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return embed


def main(rounds: int = 21, instruction_set: str | None = None):
    name, peer, table = use_instruction_set(instruction_set), in_onnxruntime(), []
    params, apply = load_variables(minilm_model), minilm_model.apply
    q = jaxq.quantize_tree(params, "int8", trace=lambda tree: apply(tree, np.ones((1, 4), int)))
    for *shape, target in SIZES:
        ids = np.random.default_rng(0).integers(2000, 9000, shape)
        jax.clear_caches()
        floats = compile_for(apply, params, jax.device_put(ids))
        jax.clear_caches()
        ours = compile_for(jaxq.with_qarrays(apply, activations="int8"), q, jax.device_put(ids))
        runs = {"jaxq": ours, "float32": floats, "onnxruntime": functools.partial(peer, ids)}
        ms = race(runs, rounds if ids.size < 1000 else rounds // 3 + 1, warm_ups=2)
        cosines = [f"{(runs[n]() * floats()).sum(1).min():.4f}" for n in ("jaxq", "onnxruntime")]
        ratios = (
            against(ms["jaxq"] / ms["onnxruntime"], at_most=target),
            against(ms["jaxq"] / ms["float32"]),
            against(ours.seconds / floats.seconds, at_most=1.5),
        )
        table.append((" x ".join(map(str, shape)), ms["jaxq"], *ratios, *cosines))
    ratios = "time / onnxruntime", "time / float32", "compile / float32"
    headings = "tokens", "ms", *ratios, "cosine to float32", "onnxruntime's"
    print_table(f"MiniLM W8A8, {name}", headings, table)


if __name__ == "__main__":
    typer.run(main)
