"""What `jaxq doctor` finds out about the default device."""

import collections
import functools
import importlib.metadata
import platform as python
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._kernels import registry
from jaxq._kernels.operations import Dimensions, Dot, Kernel, Problem
from jaxq._numerics.platforms import platform_of
from jaxq._ops.quantize import quantize
from jaxq._report.table import Table
from jaxq._tuning import bits, mx_reference, trials
from jaxq._tuning.timing import compiled, race
from jaxq._tuning.tuning import device_name
from jaxq._version import __version__

Rows = list[dict[str, Any]]

_TIMED_SHAPES = {"cpu": (4096, 4096), "accelerator": (8192, 16384)}
_TITLES = {
    "kernels": "Kernels",
    "bits": "Values that differ from NumPy's",
    "quantize_speed": "Quantizing, beside a copy",
    "product_speed": "Multiplying, beside dense floats",
}


def examine() -> dict[str, Any]:
    """Plain data. `ok` says that every kernel that is available ran, and gave the right bits."""
    platform = platform_of(jax.devices()[0])
    dtype = jnp.float32 if platform == "cpu" else jnp.bfloat16
    shape = _TIMED_SHAPES["cpu" if platform == "cpu" else "accelerator"]
    products = list(bits.exact_products(platform, dtype))
    kernels = [_availability(kernel, products) for kernel in registry.KERNELS]
    no_pallas = _why_no_pallas(platform)
    kernels.append({"kernel": "pallas_mx", "available": not no_pallas, "reason": no_pallas})
    checks = [*_quantizer_checks(not no_pallas), *_product_checks(products)]
    pallas_runs = all(c.wrong == 0 for c in checks if c.by == "pallas") and not no_pallas
    quantizers = ["xla", *["pallas"] * (pallas_runs and platform != "cpu")]
    product_speed = list(_product_speed(platform, shape, dtype))
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "ml_dtypes")}
    return {
        "ok": all(c.wrong == 0 for c in checks) and not any(r["error"] for r in product_speed),
        "versions": {"jaxq": __version__, **packages, "python": python.python_version()},
        "devices": collections.Counter(device.device_kind for device in jax.devices()),
        "device": device_name(platform),
        "kernels": kernels,
        "bits": [c._asdict() for c in checks],
        "quantize_speed": list(_quantize_speed(quantizers, shape, dtype)),
        "product_speed": product_speed,
    }


def as_text(findings: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in findings["versions"].items())
    devices = ", ".join(f"{count} x {kind}" for kind, count in findings["devices"].items())
    tables = [f"{title}\n{_table(findings[key])}" for key, title in _TITLES.items()]
    verdict = "Every bit is right." if findings["ok"] else "A kernel failed or gave wrong bits."
    heading = f"{versions}\nDevices: {devices}. Checked on {findings['device']}."
    return "\n\n".join([heading, *tables, verdict])


def _table(rows: Rows) -> Table:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:.2f}" if isinstance(value, float) else "" if value is None else str(value)

    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    headings = [key.replace("_vs_", " / ") for key in keys]
    numeric = [
        h for h, key in zip(headings, keys, strict=True) if type(rows[0][key]) in (int, float)
    ]
    return Table(headings, numeric, [[cell(row[key]) for key in keys] for row in rows])


def _availability(kernel: Kernel, products: Sequence[bits.ExactProduct]) -> dict[str, Any]:
    problems = [each.problem for each in products if kernel.takes(each.problem)]
    reasons = [registry.why_not(kernel, problem) for problem in problems]
    note = "interpreted, so not timed" if trials.is_interpreted(kernel, problems[0]) else None
    # The product that suits a kernel best is refused only for what the machine lacks.
    reason = note if None in reasons else "; ".join(dict.fromkeys(map(str, reasons)))
    return {"kernel": kernel.name, "available": None in reasons, "reason": reason}


def _why_no_pallas(platform: str) -> str | None:
    from jaxq._kernels.pallas.backends import why_no_gpu_kernels

    return None if platform in ("cpu", "tpu") else why_no_gpu_kernels()


def _quantizer_checks(has_pallas: bool) -> Iterator[bits.Check]:
    for i, format in enumerate(mx_reference.ELEMENTS):
        case = format, (512, 256), i % 2, jnp.bfloat16 if i % 2 else jnp.float32
        yield bits.check_mx("xla", *case)
        if has_pallas and format in ("mxfp8", "mxfp4"):  # a GPU is slow to compile these
            yield bits.check_mx("pallas", *case)
    yield from map(bits.check_division, ("int8", "int4-g32"))


def _product_checks(products: Sequence[bits.ExactProduct]) -> Iterator[bits.Check]:
    for product in products:
        kernels = trials.eligible(product.problem)
        for kernel in [kernel for kernel in kernels if kernel.narrow] or kernels:
            yield bits.check_product(product, kernel)


def _quantize_speed(names: Sequence[Any], shape: Any, dtype: Any) -> Iterator[dict[str, Any]]:
    x = jax.random.normal(jax.random.key(0), shape, dtype)
    quantizers = {n: functools.partial(quantize, format="mxfp4", implementation=n) for n in names}
    runs = {name: compiled(quantizer, x) for name, quantizer in quantizers.items()}
    ms = race({"copy": compiled(jnp.negative, x), **runs})
    moved = x.nbytes + jax.eval_shape(quantizers["xla"], x).nbytes
    for name in names:
        share = moved / ms[name] / (2 * x.nbytes / ms["copy"])
        case = f"{x.dtype}{list(shape)} to mxfp4"
        yield {"case": case, "by": name, "ms": ms[name], "bandwidth_vs_copy": share}


def _product_speed(platform: str, shape: Any, dtype: Any) -> Iterator[dict[str, Any]]:
    op = Dot(Dimensions((1,), (0,)), None, np.dtype(dtype))
    for format, rows in (("int4-g32", 1), ("mxfp4", 16), ("int8", 256)):
        quantizer = functools.partial(quantize, format=format, axis=0)
        w = jax.eval_shape(quantizer, jax.ShapeDtypeStruct(shape, dtype))
        problem = Problem(op, jax.ShapeDtypeStruct((rows, shape[0]), dtype), w, platform)
        kernels = [k for k in trials.eligible(problem) if not trials.is_interpreted(k, problem)]
        candidates = list(map(trials.Candidate, kernels))
        dense_ms, times, discarded = trials.run_trials(problem, candidates)
        for candidate in candidates:
            ms = times.get(candidate)
            yield {
                "case": f"{op.dtype}[{rows}, {shape[0]}] times {format}{list(shape)}",
                "by": candidate.kernel.name,
                "ms": ms,
                "speed_vs_dense": ms and dense_ms / ms,
                "error": discarded.get(candidate),
            }
