"""The formats near each size, by their KL after `jaxq convert --calibrate`. It takes hours."""

import json
import pathlib
import subprocess
import sys
import tempfile
import time
import types
from typing import Annotated

import gpt2_model
import llama_model
import typer
from measure import against, print_table
from published import WINDOW, load_windows, write_text

LARGER = types.SimpleNamespace(REPOSITORY="HuggingFaceTB/SmolLM2-360M-Instruct")
MODELS = {"SmolLM2": llama_model, "GPT-2": gpt2_model, "SmolLM2-360M": LARGER}
PLAIN = "int4-g128"
UNROTATED = [
    *("int3-g128", "lut3-g64-f16", "lut3-g32-e4m3-2level"),
    *("int4-g128", "nf4-g64-f16", "lut4-g64-f16", "lut4-g32-e4m3-2level", "mxfp4"),
    *("int4-g32-f16", "nvfp4", "lut4-g16-e4m3-2level"),
]
FORMATS = [name + rotation for name in UNROTATED for rotation in ("", "-h64")]
FORMATS += ["4.25"]  # a budget, which `plan` spends on its default formats


def command(*arguments):
    words = [sys.executable, "-m", "jaxq", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def score(module, text, windows, format, calibration_windows):
    """With no windows to calibrate on, it is plain rounding."""
    source = f"hf://{module.REPOSITORY}"
    with tempfile.TemporaryDirectory() as folder:
        options, result = (
            ["--bits" if format[0].isdigit() else "--format", format],
            f"{folder}/model.safetensors",
        )
        if calibration_windows:
            later = load_windows(module, text, windows + calibration_windows + 1)[windows:]
            write_text(module, later, sample := pathlib.Path(folder, "calibration.txt"))
            options += ["--calibrate", sample, "--windows", calibration_windows]
        start = time.perf_counter()
        rows = [
            row for row in command("convert", source, result, *options)["rows"] if row["quantized"]
        ]
        seconds = time.perf_counter() - start
        found = command(
            "compare", source, result, "--text", text, "--windows", windows, "--no-shares"
        )
    bits = sum(row["nbytes"] for row in rows) / sum(
        row["nbytes"] / row["bits_per_weight"] for row in rows
    )
    return {"bits": bits, "seconds": seconds} | {
        key: found[key] for key in ("kl", "kl_error", "perplexity")
    }


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    results: Annotated[pathlib.Path, typer.Argument(help="A JSON file to fill, or to resume.")],
    models: Annotated[list[str], typer.Option("--model")] = list(MODELS),  # noqa: B006
    formats: Annotated[list[str], typer.Option("--format")] = FORMATS,
    windows: Annotated[int, typer.Option(min=1, help="Windows of 512 tokens to score.")] = 16,
    calibration_windows: Annotated[int, typer.Option(min=1, help="The windows after those.")] = 16,
):
    done = json.loads(results.read_bytes()) if results.exists() else {}
    for name in models:
        rows, plain = [], None
        for format, count in [(PLAIN, 0), *((each, calibration_windows) for each in formats)]:
            if (key := f"{text.name} {windows} {count} {name} {format}") not in done:
                done[key] = score(MODELS[name], text, windows, format, count)
                results.write_text(json.dumps(done, indent=1))
            bits, seconds, kl, error, perplexity = done[key].values()
            ratio = against(100 * kl / (plain := plain or kl), unit="%")
            method = "fit" if count else "round"
            rows.append(
                (format, method, bits, perplexity, f"{kl:.4f} ± {error:.4f}", ratio, seconds)
            )
        headings = "format", "method", "bits", "perplexity", "KL", "KL / the first", "seconds"
        print_table(f"{name} on {windows * WINDOW} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
