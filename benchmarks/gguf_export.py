"""SmolLM2 exported to GGUF and scored in llama.cpp, beside llama-quantize's own Q4_0."""

import pathlib
import re
import shutil
import subprocess
import sys
import time
from typing import Annotated

import llama_model
import typer
from measure import against, print_table
from published import WINDOW, load_windows, write_text

# What llama-quantize's Q4_0 gives a model of this width.
FORMATS = "--rule", "*embed_tokens*=int8-g32-f16", "--format", "int4-g32-f16"
PEER = "llama-quantize Q4_0"


def llama_cpp(tool, *arguments):
    if not shutil.which(f"llama-{tool}"):
        raise typer.BadParameter(f"llama-{tool} is not on the PATH; install llama.cpp")
    done = subprocess.run([f"llama-{tool}", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama-{tool} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def cached(path, make):
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.rename(path)
    return path


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)],
    base: Annotated[pathlib.Path, typer.Argument(exists=True, help="The model as a 16-bit GGUF.")],
    folder: Annotated[pathlib.Path, typer.Argument(help="For the models; a run resumes from it.")],
    windows: Annotated[int, typer.Option(min=1, help="Windows of 512 tokens to score.")] = 16,
    calibration_windows: Annotated[int, typer.Option(min=1, help="The windows after those.")] = 16,
    threads: int = 2,
):
    folder /= f"{text.stem}-{windows}-{calibration_windows}"
    folder.mkdir(parents=True, exist_ok=True)
    batches = load_windows(llama_model, text, windows + calibration_windows + 1)[windows:]
    context = "-c", WINDOW, "-b", WINDOW, "-t", threads

    write_text(llama_model, batches, sample := folder / "calibration.txt")

    def importance(path):
        options = "--chunks", calibration_windows, "--no-ppl", "-o", path
        llama_cpp("imatrix", "-m", base, "-f", sample, *context, *options)

    def theirs(path, *options):
        llama_cpp("quantize", *options, base, path, "Q4_0", threads)

    def with_importance(path):
        theirs(path, "--imatrix", cached(folder / "imatrix.gguf", importance))

    def ours(path, *options):
        source, start = f"hf://{llama_model.REPOSITORY}", time.perf_counter()
        arguments = map(str, (source, path, *FORMATS, *options))
        command = [sys.executable, "-m", "jaxq", "convert", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(path.name, against((time.perf_counter() - start) / 60, at_most=6, unit=" minutes"))

    def calibrated(path):
        ours(path, "--calibrate", sample, "--windows", calibration_windows)

    def score(model, *options):
        def run(log):
            scored = "-f", text, "--chunks", windows
            log.write_text(llama_cpp("perplexity", "-m", model, *scored, *context, *options))

        return cached(folder / f"{model.stem}.log", run).read_text()

    logits = "--kl-divergence-base", folder / "logits.bin"
    score(base, *logits)
    results = {}
    for name, (file, make) in {
        PEER: ("q4_0.gguf", theirs),
        "jaxq --calibrate": ("calibrated.gguf", calibrated),
        f"{PEER}, importance matrix": ("q4_0-imatrix.gguf", with_importance),
        "jaxq --scaling mse": ("mse.gguf", lambda path: ours(path, "--scaling", "mse")),
    }.items():
        log = score(model := cached(folder / file, make), *logits, "--kl-divergence")
        results[name] = (
            model.stat().st_size / 1e6,
            *(figure(log, label) for label in ("PPL(base)", "PPL(Q)", "PPL(Q)-PPL(base)", "KLD")),
        )
    (floats, _), _, (peers_increase, _) = results[PEER][1:4]
    rows = [("16-bit", base.stat().st_size / 1e6, floats, "", "", "")]
    for name, (size, _, (perplexity, _), (increase, error), (kl, _)) in results.items():
        ratio = against(increase / peers_increase, at_most=0.28 if "calibrate" in name else None)
        rows.append((name, size, perplexity, f"{increase:.2f} ± {error:.2f}", ratio, f"{kl:.4f}"))
    headings = "file", "MB", "perplexity", "increase", "increase / Q4_0's", "KL"
    print_table(f"SmolLM2 in llama.cpp, on {windows} x {WINDOW} tokens", headings, rows)


def figure(log, label):
    """A mean and its standard error."""
    found = re.search(rf"Mean +{re.escape(label)} *: *(\S+) ± +(\S+)", log)
    return float(found[1]), float(found[2])


if __name__ == "__main__":
    typer.run(main)
