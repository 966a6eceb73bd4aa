"""benchmarks/accelerator.py, at a CPU's sizes."""

import functools
import json
import math
import signal
import subprocess
import sys
import time
import warnings

import accelerator
import accelerator_rows
import jax
import jax.numpy as jnp
import pytest
from accelerator_models import judged
from accelerator_rows import Product, Row
from support import kernels_of

import jaxq
from jaxq._tuning.tuning import device_name, product_name

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks")


def run(tmp_path, rows, **options):
    options = {"jobs": 4, "timeout": 120, "deadline": math.inf} | options
    out, machine = tmp_path / "results.json", {"device": device_name("cpu")}
    results = accelerator.run(rows, machine, out, str(tmp_path), **options)
    assert json.loads(out.read_text())["rows"].keys() == results.keys()
    return results


def statuses(results):
    return {name: row["status"] for name, row in results.items()}


def row(name, fn, *args, **labels):
    return Row(name, functools.partial(fn, *args), labels)


@pytest.mark.thorough
def test_a_crash_or_a_hang_costs_one_row_and_the_winners_load_as_a_tuning(tmp_path):
    case = Product(None, "int8", 32, 0, (64, 32))
    labels = {"product": product_name(case.problem("cpu")), "tiling": ""}
    crash = functools.partial(signal.raise_signal, signal.SIGSEGV)
    real = accelerator_rows.product, case, "cpu", "portable"
    rows = [
        row("crash", crash, kernel="native", is_default=True, **labels),
        row("late crash", judged, 0, 0, {}, {"ms": crash}),
        row("wrong", judged, math.nan, 1, {}, {}),
        row("raises", int, "one"),
        row("product", *real, kernel="portable", is_default=False, **labels),
    ]
    results = run(tmp_path, rows, jobs=5)
    assert list(statuses(results).values()) == ["crashed", "crashed", "wrong", "failed", "ok"]
    assert "Segmentation fault" in results["crash"]["log"]

    # The second run only adds to the first, so that its short timeout meets no compiler.
    rows = [row("hang", time.sleep, 600), row("quick", judged, 0, 0, {}, {}), rows[-1]]
    resumed = run(tmp_path, rows, timeout=6, earlier=results)
    assert statuses(resumed) == statuses(results) | {"hang": "timed out", "quick": "ok"}
    assert resumed["product"] == results["product"]

    tuning = jaxq.Tuning.from_json((tmp_path / "results.tuning.json").read_text())
    tuned = jaxq.with_qarrays(jnp.matmul, implementation=tuning)
    with warnings.catch_warnings(action="error"):
        assert kernels_of(tuned, jax.eval_shape(case.x), jax.eval_shape(case.w)) == {"portable"}


def test_the_winners_are_chosen_as_by_autotune():
    def tried(product, kernel, ms=None):
        times = {"status": "ok", "ms": ms, "baseline_ms": 2} if ms else {"status": "crashed"}
        return {
            "product": product,
            "kernel": kernel,
            "tiling": "",
            "is_default": kernel == "a",
        } | times

    rows = [
        *(tried("close", "a", 1.0), tried("close", "b", 0.97)),
        *(tried("clear", "a", 1.0), tried("clear", "b", 0.9), tried("clear", "c")),
        tried("default not run", "b", 0.5),
    ]
    chosen = json.loads(accelerator.winners("cpu", dict(enumerate(rows))).to_json())["products"]
    assert [(each["product"], each["kernel"], each["discarded"]) for each in chosen] == [
        ("close", "a", []),
        ("clear", "b", ["c, since its status is crashed"]),
    ]


def test_rows_past_the_deadline_are_not_run(tmp_path):
    rows = [row(name, time.sleep, 600) for name in ("cut off", "never started")]
    results = run(tmp_path, rows, jobs=1, deadline=time.monotonic() + 0.2)
    assert set(statuses(results).values()) == {"not run"}


@pytest.mark.thorough
def test_the_command_runs_each_kind_of_row(tmp_path):
    only = "decoder/int4|training/mxfp8|division|quantize/mxfp4/axis1|g128.*rows1/axis0"
    command = [sys.executable, accelerator.__file__, "--only", only, "--out", tmp_path / "a.json"]
    assert "(>= 3: " in subprocess.check_output(command, text=True)
    results = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert set(statuses(results).values()) == {"ok"}
    assert {"decoder", "training", "bits", "quantize", "product"} <= {
        name.partition("/")[0] for name in results
    }
