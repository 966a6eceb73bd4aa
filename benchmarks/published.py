"""A model's weights and tokenizer from the Hugging Face Hub."""

import numpy as np
import typer
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

WINDOW = 512


def load_variables(module):
    tensors = load_file(hf_hub_download(module.REPOSITORY, "model.safetensors"))
    return module.variables_from_tensors(tensors)


def tokenizer_of(module):
    tokenizer = Tokenizer.from_file(hf_hub_download(module.REPOSITORY, "tokenizer.json"))
    # llm-compressor holds tokenizers below 1, which needs no compiling.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def write_text(module, windows, path):
    """Give it a window more than is needed, as the text may split into fewer tokens next time."""
    path.write_text(tokenizer_of(module).decode(windows.ravel().tolist()), "utf-8")


def load_windows(module, text, count):
    """The first `count` windows of tokens in a text file."""
    tokens = tokenizer_of(module).encode(text.read_text("utf-8-sig")).ids[: count * WINDOW]
    if len(tokens) < count * WINDOW:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, too few for {count} windows")
    return np.array(tokens, np.int32).reshape(count, WINDOW)
