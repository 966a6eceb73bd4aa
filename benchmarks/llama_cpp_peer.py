"""The same Llama in llama.cpp, in the formats that Q4_0 gives a model of this width."""

import os

import gguf
import llama_cpp
import numpy as np
from llama_model import describe_in_gguf

MODULES = {
    "attn_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
    **{f"attn_{name}": ("self_attn", f"{name[0]}_proj") for name in ("q", "k", "v", "output")},
    **{f"ffn_{name}": ("mlp", f"{name}_proj") for name in ("gate", "up", "down")},
}


def write_gguf(path, config, params):
    writer, size = gguf.GGUFWriter(path, "llama"), config.width // config.heads
    describe_in_gguf(writer, config, 2048)
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")

    def add(name, x, kind):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(
            f"{name}.weight", gguf.quantize(np.array(x, order="C"), kind), raw_dtype=kind
        )

    add("token_embd", params["embed_tokens"]["embedding"], "Q8_0")
    add("output_norm", params["norm"]["scale"], "F32")
    for i in range(config.layers):
        for name, (first, *rest) in MODULES.items():
            module = params[f"layers_{i}"][first]
            x = module[rest[0]]["kernel"].T if rest else module["scale"]
            if name in ("attn_q", "attn_k"):  # its rotary positions pair neighbours
                x = x.reshape(-1, 2, size // 2, config.width).swapaxes(1, 2).reshape(x.shape)
            add(f"blk.{i}.{name}", x, "Q4_0" if rest else "F32")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoder(path, tokens, position, cache_length, steps=1):
    """A function that runs the tokens from `position` on, and gives the last one's logits.

    Any further steps are greedy.
    """
    threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
    model = llama_cpp.Llama(str(path), n_ctx=cache_length, verbose=False, **threads)
    model.eval(tokens[:position])

    def logits_after(tokens):
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), [model.n_vocab()])

    def step():
        model.n_tokens = position
        first = logits = logits_after(tokens[position:]).copy()
        for _ in range(steps - 1):
            logits = logits_after([logits.argmax()])
        return first

    return step
