"""Time and peak memory of calibrating GPT-2 and running GPTQ, in jaxq and in Qwix."""

import concurrent.futures
import multiprocessing
import pathlib
import resource
import time
from typing import Annotated

import gpt2_model
import jax
import typer
from measure import against, print_table
from published import WINDOW, load_variables, load_windows
from qwix_peer import qwix_gptq

import jaxq

FORMAT = "int4-g128"


def jaxq_gptq(model, variables, format, batches):
    calibration = jaxq.calibrate(model.apply, variables, batches)
    return jaxq.quantize_tree(variables, format, method="gptq", calibration=calibration)


def measure(method, text, windows):
    """Seconds, compiling included, and the process's peak in GB."""
    variables, batches = load_variables(gpt2_model), load_windows(gpt2_model, text, windows)
    start = time.perf_counter()
    jax.block_until_ready(method(gpt2_model.GPT2(), variables, FORMAT, batches))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_a_new_process(*args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def main(
    text: Annotated[pathlib.Path, typer.Argument(exists=True, dir_okay=False)], windows: int = 32
):
    (seconds, peak), theirs = (in_a_new_process(m, text, windows) for m in (jaxq_gptq, qwix_gptq))
    ours = against(seconds, at_most=600, unit=""), against(peak, at_most=6, unit="")
    rows = [("jaxq", *ours, against(theirs[0] / seconds, at_least=1)), ("Qwix", *theirs, "")]
    headings = ("library", "seconds", "peak GB", "speed / Qwix")
    print_table(f"GPTQ to {FORMAT} on {windows} x {WINDOW} tokens", headings, rows)


if __name__ == "__main__":
    typer.run(main)
