"""Tiny published language models, with a tokenizer of bytes and a text."""

import json
import pathlib

import gguf
import numpy as np
from checkpoint_support import save_model
from support import normal

from jaxq._decoder.forward import tensor_shapes
from jaxq._language.decoder import config_of

LLAMA = {
    **{"model_type": "llama", "vocab_size": 32, "hidden_size": 64, "intermediate_size": 64},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
    "tie_word_embeddings": True,
}
LETTERS = "abcdefghijklmnopqrstuvwxyzé \n"
GGUF_NAMES = {
    **{"embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{"self_attn.o_proj": "attn_output", "self_attn.": "attn_", "mlp.": "ffn_"},
    **{"_proj": "", "model.": ""},
}


def tensors_of(config, dtype="float32"):
    tensors = {}
    for seed, (name, shape) in enumerate(tensor_shapes(config_of(config), False).items()):
        x = normal(*shape, seed=seed) / 8 + (len(shape) == 1 and "bias" not in name)
        tensors["model." * (config["model_type"] != "gpt2") + name] = x.astype(dtype)
    return tensors


def write_tokenizer(path, starts_texts=True):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {"type": "TemplateProcessing", "single": [start, text], "pair": [text, other]}
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
    vocabulary = {token: i for i, token in enumerate(["<s>", *LETTERS])}
    settings = {
        "version": "1.0",
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "post_processor": template if starts_texts else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    pathlib.Path(path).write_text(json.dumps(settings))


def text_of(length, seed=0):
    return "".join(np.random.default_rng(seed).choice(list(LETTERS), length))


def write_model(folder, config=LLAMA, dtype="float32"):
    save_model(folder, tensors := tensors_of(config, dtype))
    pathlib.Path(folder, "config.json").write_text(json.dumps(config))
    write_tokenizer(f"{folder}/tokenizer.json")
    return tensors


def write_gguf(path, tensors):
    """Those of `LLAMA`, as llama.cpp's converter has them."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    for name, x in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            x = x.reshape(-1, 2, 16, 64).swapaxes(1, 2).reshape(x.shape)
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        writer.add_tensor(name, x.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
