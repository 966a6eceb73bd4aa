"""Measures every figure in the manual, one benchmark after another, and rewrites their page.

It takes over an hour on two cores, which should have nothing else to do.
"""

import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
import time
from typing import Annotated

import typer
from figures_page import write_page

HERE = pathlib.Path(__file__).parent
PACKAGES = "jax", "qwix", "onnxruntime", "ai-edge-litert", "llama-cpp-python"
File = Annotated[pathlib.Path, typer.Option(exists=True, dir_okay=False)]
Files = Annotated[list[pathlib.Path], typer.Argument(exists=True, dir_okay=False)]


def commands(folder, text, gguf, photographs):
    """Each benchmark's script and arguments, by the name that the page knows it by."""
    windows = "--model", "SmolLM2", "--windows", 16, "--calibration-windows", 16
    fitted = [f"--format={x}" for x in ("int4-g128", "int4-g128-h64", "lut4-g64-f16-h64")]
    activations = "--case=dynamic", "--case=static"
    return {
        "importing": ["importing.py"],
        "quantize": ["quantize.py", "--rounds", 9],
        "matmul": ["matmul.py"],
        "smollm2": ["smollm2.py"],
        "minilm": ["minilm.py"],
        "resnet": ["resnet.py", *photographs],
        "cache": ["cache.py", text],
        "tunix": ["tunix_sampler.py"],
        "convert": ["convert.py", "--rounds", 1],
        "export resnet": ["runtime_export.py", "resnet", *photographs, "--count", 16],
        "export minilm": ["runtime_export.py", "minilm", text],
        "gguf": ["gguf_export.py", text, gguf, folder / "gguf"],
        "methods": ["accuracy.py", text, folder / "methods.json", *windows],
        "formats": ["advice.py", text, folder / "formats.json", *windows, *fitted],
        "activations": ["fitting.py", text, folder / "activations.json", *windows, *activations],
    }


def main(
    folder: Annotated[pathlib.Path, typer.Argument(help="For the results; a run resumes from it.")],
    photographs: Files,
    text: File,
    gguf: File,
    libraries: Annotated[
        pathlib.Path,
        typer.Option(exists=True, help="Where tests/libraries/requirements.txt is installed."),
    ],
):
    folder.mkdir(parents=True, exist_ok=True)
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    (folder / "versions.json").write_text(json.dumps(versions))
    failed = []
    for name, (script, *arguments) in commands(folder, text, gguf, photographs).items():
        if (tables := folder / f"{name}.jsonl").exists():
            continue
        (draft := tables.with_suffix(".draft")).unlink(missing_ok=True)
        environment, start = os.environ | {"BENCHMARK_TABLES": str(draft)}, time.perf_counter()
        if name == "tunix":  # it needs older packages than the rest
            paths = str(libraries), *filter(None, [os.environ.get("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        words = [sys.executable, HERE / script, *map(str, arguments)]
        if subprocess.run(words, env=environment).returncode:
            failed.append(name)
        else:
            draft.rename(tables)
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}. Run the same command again to retry them.")
    write_page(folder)


if __name__ == "__main__":
    typer.run(main)
