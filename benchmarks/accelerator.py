"""Checks what a GPU or TPU computes, then times models, kernels and tilings beside bfloat16.

Each row has a process of its own, and this one never starts the device. The results are written
after each row, and the fastest kernels go into a second file, for `jaxq.Tuning.from_json`.
On a CPU the sizes are small, some products are left out, and the times mean nothing.
"""

import collections
import json
import pathlib
import re
import signal
import statistics
import tempfile
import time
from typing import Annotated

import accelerator_rows
import typer
from accelerator_waves import run_wave
from measure import CONSOLE, against
from rich import box
from rich.table import Column, Table

from jaxq._tuning.tuning import Tuning, fastest

_SURVEY_SECONDS = 180
_FINE = "ok", "not run"


def run(rows, machine, out, scratch, *, jobs, timeout, deadline, earlier=()):
    """The results by name. Rows that `earlier` has right are kept, and its failures go last."""
    results = {row.name: {"status": "not run", **row.labels} for row in rows} | dict(earlier)
    rows = [row for row in rows if results[row.name]["status"] != "ok" or row.name == "baselines"]
    rows.sort(key=lambda row: results[row.name]["status"] not in _FINE)
    waves = [[row] for row in rows if row.name == "baselines"]
    rows = [row for row in rows if row.name != "baselines"]
    waves += [rows[i : i + jobs] for i in range(0, len(rows), jobs)]
    save(out, machine, results)
    for wave in waves:
        if (left := deadline - time.monotonic()) <= 0:
            break
        labels = {row.name: row.labels for row in wave}
        for name, result in run_wave({r.name: r.prepare for r in wave}, scratch, timeout, left):
            if "ms" in result:  # a quantizer is judged by its bandwidth
                result["speed"] = result["baseline_ms"] / result["ms"] * result.get("traffic", 1)
            results[name] = labels[name] | result
            save(out, machine, results)
            print(*filter(None, [name, *cells(results[name])]), sep="  ", flush=True)
    return results


def save(out, machine, results):
    texts = {out: json.dumps(machine | {"rows": results}, indent=1)}
    texts[out.with_suffix(".tuning.json")] = winners(machine["device"], results).to_json()
    for path, text in texts.items():
        partial = path.with_suffix(".partial")  # so that a kill leaves a whole file
        partial.write_text(text)
        partial.replace(path)


def winners(device, results):
    """As `autotune` chooses. A product is left out until its default kernel has been tried."""
    products, choices = collections.defaultdict(dict), []
    for row in results.values():
        if "product" in row and row["status"] != "not run":
            products[row["product"]][row["kernel"], row["tiling"]] = row
    for product, rows in products.items():
        default = next((name for name, row in rows.items() if row["is_default"]), None)
        ms = {name: row["ms"] for name, row in rows.items() if row["status"] == "ok"}
        faults = {name: f"its status is {rows[name]['status']}" for name in rows if name not in ms}
        if default and ms:
            dense_ms = statistics.median(rows[name]["baseline_ms"] for name in ms)
            choices.append(fastest(product, default, ms, faults, dense_ms))
    return Tuning(device, tuple(choices))


def cells(row):
    speed = against(row["speed"], at_least=row.get("target")) if "speed" in row else ""
    formats = {"ms": ".3f", "error": ".1e", "temporary_mb": ".0f"}
    ms, *others = (format(row[key], spec) if key in row else "" for key, spec in formats.items())
    return row["status"], ms, speed, *others, row.get("note", "")


def report(machine, results):
    """A kernel shows only its fastest tiling, and any that went wrong."""
    headings = "row", "status", "ms", "speed", "error", "temporary MB", "note"
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.MARKDOWN)
    seen, shown = set(), {}
    for name, row in sorted(results.items(), key=lambda item: item[1].get("ms", float("inf"))):
        kernel = (row["product"], row["kernel"]) if "product" in row else name
        if row["status"] not in _FINE or (row["status"] == "ok" and kernel not in seen):
            shown[name] = row
        seen.add(kernel)
    for name in sorted(shown):
        table.add_row(name, *cells(shown[name]))
    CONSOLE.print(table, markup=False)
    print(f"{machine['device']}, JAX {machine['versions']['jax']}. Targets are for an H100.")
    print("Speed is beside dense bfloat16, and for a quantizer it is bandwidth beside a copy's.")
    counts = collections.Counter(row["status"] for row in results.values())
    print("Rows:", ", ".join(f"{count} {status}" for status, count in counts.items()))


def main(
    out: Annotated[pathlib.Path, typer.Option(dir_okay=False)] = pathlib.Path("accelerator.json"),
    minutes: Annotated[float, typer.Option(help="Rows not ready by then are not run.")] = 9,
    only: Annotated[list[str] | None, typer.Option(help="A regular expression for names.")] = None,
    resume: Annotated[bool, typer.Option(help="Keep the rows that --out has right.")] = False,
    jobs: Annotated[int, typer.Option(min=0, help="Rows in a wave; 0 is as many as fit.")] = 0,
    timeout: Annotated[float, typer.Option(help="Seconds for a row to compile, or to run.")] = 120,
    names: Annotated[bool, typer.Option("--list", help="Print the rows' names, and stop.")] = False,
):
    deadline = time.monotonic() + 60 * minutes
    try:
        pattern = re.compile("|".join(only or []))
        earlier = json.loads(out.read_text()) if resume else {}
    except (OSError, ValueError, re.error) as error:
        raise typer.BadParameter(str(error), param_hint="--only or --resume") from None
    with tempfile.TemporaryDirectory() as scratch:
        ((_, found),) = run_wave({"survey": accelerator_rows.survey}, scratch, _SURVEY_SECONDS)
        if found["status"] != "ok":
            raise SystemExit(f"{found['log']}\nListing this device's rows {found['status']}.")
        machine, rows = found["machine"], [r for r in found["rows"] if pattern.search(r.name)]
        if not rows:
            raise SystemExit(f"No row matches {pattern.pattern!r}; --list prints their names.")
        if names:
            return print(*(row.name for row in rows), sep="\n")
        if resume and any(earlier.get(key) != value for key, value in machine.items()):
            raise SystemExit(f"{out} is from another device or version; choose another --out.")
        jobs = jobs or found["jobs"]
        if jobs > 1 and any("product" in row.labels for row in rows):
            rows = [row for row in found["rows"] if row in rows or row.name == "baselines"]
        out.parent.mkdir(parents=True, exist_ok=True)
        options = {"jobs": jobs, "timeout": timeout, "deadline": deadline}
        known = {row.name for row in found["rows"]}
        kept = {name: row for name, row in earlier.get("rows", {}).items() if name in known}
        results = run(rows, machine, out, scratch, earlier=kept, **options)
    report(machine, results)
    if any(row["status"] not in _FINE for row in results.values()):
        raise SystemExit(f"Some rows were wrong or did not finish; {out} has their logs.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the rows end with it
    typer.run(main)
