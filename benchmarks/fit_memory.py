"""The peak memory of `jaxq convert --calibrate`, as a model with SmolLM2's layers gets deeper."""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from typing import Annotated

import llama_model
import typer
from huggingface_hub import hf_hub_download
from measure import against, print_table

import jaxq


def measure(layers, text, windows):
    """In GB: the source, and the process's peak less the result."""
    name = f"hf://{llama_model.REPOSITORY}"
    config = pathlib.Path(hf_hub_download(llama_model.REPOSITORY, "config.json")).read_bytes()
    tensors = {
        key: x
        for key, x in jaxq.load(name).items()
        if all(int(layer) < layers for layer in re.findall(r"layers\.(\d+)", key))
    }
    with tempfile.TemporaryDirectory() as folder:
        jaxq.save(source := f"{folder}/model.safetensors", tensors)
        settings = json.loads(config) | {"num_hidden_layers": layers}
        pathlib.Path(folder, "config.json").write_text(json.dumps(settings))
        options = f"--format int4-g128 --tokenizer {name} --windows {windows} --calibrate".split()
        # A child's peak counts its parent's memory, so a small process comes between.
        command = [sys.executable, "-m", "jaxq", "convert", source, f"{folder}/q", *options, text]
        done = subprocess.run(
            [sys.executable, "-c", PEAK, *command], stdout=subprocess.PIPE, check=True
        )
        return os.path.getsize(source) / 1e9, int(done.stdout) / 1e6 - os.path.getsize(
            f"{folder}/q"
        ) / 1e9


PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)], windows: int = 16
):
    (small, first), (large, second) = (measure(layers, text, windows) for layers in (3, 30))
    rows = [(3, small, first, ""), (30, large, second, against(second / first, at_most=1.5))]
    headings = "layers", "source GB", "peak GB beyond the result", "ratio"
    print_table(f"--calibrate on {windows} x 512 tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
