"""`jaxq doctor`: checks the quantizers and kernels on the default device, and times them."""

import collections
import functools
import importlib.metadata
import platform as python
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxq._formats.format import Format, element_of
from jaxq._kernels import registry
from jaxq._kernels.operations import Conv, Dimensions, Dot, Kernel, Problem
from jaxq._numerics.meshes import shape_of
from jaxq._numerics.platforms import platform_of
from jaxq._ops.quantize import fake_quantize, quantize
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray
from jaxq._report.table import Table
from jaxq._tuning import trials
from jaxq._tuning.trials import Candidate, compiled, compiled_kernel, one_line, race
from jaxq._tuning.tuning import device_name
from jaxq._version import __version__

ELEMENTS = {
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxbfp8": ml_dtypes.float8_e5m2,
    "mxfp6": ml_dtypes.float6_e2m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxint8": None,
}
_LENGTH, _CHANNELS = 512, 256
# The activations' format, the weight's format and contracted axis, and the rows.
_PRODUCTS = [
    (None, "int4-g32", 0, 1),
    (None, "mxfp4", 1, 1),
    (None, "nvfp4", 1, 16),
    (None, "fp8", 0, 16),
    (None, "int4", 1, 200),
    ("int8", "int4-g32", 0, 16),
    ("int8", "int8", 0, 16),
    ("fp8", "fp8", 1, 16),
    ("mxfp8", "mxfp4", 1, 16),
]
_TIMED_SHAPES = {"cpu": (4096, 4096), "accelerator": (8192, 16384)}
_TITLES = {
    "kernels": "Kernels",
    "bits": "Values that differ from NumPy's",
    "quantize_speed": "Quantizing, beside a copy",
    "product_speed": "Multiplying, beside dense floats",
}


def examine() -> dict[str, Any]:
    """The findings, as JSON data. `ok` says that every available kernel gave the right bits."""
    platform = platform_of(jax.devices()[0])
    dtype = jnp.float32 if platform == "cpu" else jnp.bfloat16
    shape = _TIMED_SHAPES["cpu" if platform == "cpu" else "accelerator"]
    products = list(exact_products(platform, dtype))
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


def hostile_rows(rows: int, length: int) -> np.ndarray:
    """Float32 rows whose blocks span every exponent, with zero, subnormal, NaN and Inf ones."""
    rng = np.random.default_rng(0)
    exponents = rng.integers(-150, 125, (rows, -(-length // 32))).repeat(32, 1)[:, :length]
    x = np.ldexp(rng.normal(size=(rows, length)), exponents).astype(np.float32)
    x[0, :32], x[1, :32] = 0, rng.normal(size=32)[:length] * 2.0**-129
    x[2, -1], x[3, 0] = np.nan, -np.inf
    return x


def round_trip(rows: np.ndarray, format: str) -> np.ndarray:
    """What the rows decode to after the floor rule, in their own dtype."""
    length, element = rows.shape[1], ELEMENTS[format]
    with np.errstate(all="ignore"):
        padded = np.pad(rows.astype(np.float64), ((0, 0), (0, -length % 32)))
        blocks = padded.reshape(len(rows), -1, 32)
        amax = np.abs(blocks).max(-1, keepdims=True)
        largest = 127 / 64 if element is None else float(ml_dtypes.finfo(element).max)
        exponent = np.clip(np.frexp(amax)[1] - np.frexp(largest)[1], -127, 127)
        scaled = np.ldexp(blocks, -exponent)
        if element is None:
            values = np.clip(np.rint(scaled * 64), -128, 127) / 64
        else:
            values = np.clip(scaled, -largest, largest).astype(element).astype(np.float64)
        decoded = np.where(np.isfinite(amax), np.ldexp(values, exponent), np.nan)
        return decoded.reshape(len(rows), -1)[:, :length].astype(np.float32).astype(rows.dtype)


class Check(NamedTuple):
    """`wrong` counts values. It is None if there were none to compare, and `error` says why."""

    case: str
    by: str
    wrong: int | None
    error: str | None = None


class ExactProduct(NamedTuple):
    """Small integers times powers of two, which every order of summing adds exactly."""

    name: str
    problem: Problem
    x: Any
    w: QArray
    expected: np.ndarray


def check(case: str, by: str, compute: Callable[[], Any], expected: np.ndarray) -> Check:
    try:
        actual, expected = np.asarray(compute()).astype(np.float32), expected.astype(np.float32)
    except Exception as failure:  # a compiler may raise anything
        return Check(case, by, None, one_line(failure))
    return Check(
        case, by, int(np.sum((actual != expected) & ~(np.isnan(actual) & np.isnan(expected))))
    )


def check_mx(implementation: Any, format: str, shape: Any, axis: int, dtype: Any) -> Check:
    """Quantizes and dequantizes. `shape` has the blocked axis last."""
    rows = hostile_rows(*shape).astype(dtype)
    x, expected = (y if axis else y.T for y in (rows, round_trip(rows, format)))
    run = functools.partial(fake_quantize, x, format, axis=axis, implementation=implementation)
    case = f"quantize {x.dtype}{list(x.shape)} to {format} along {axis}"
    return check(case, implementation, run, expected)


def check_division(format: str) -> Check:
    """Integer formats divide, and so does the choice of their scales. Many values are near ties."""
    top, rng = np.float32(element_of(Format.parse(format)).peak), np.random.default_rng(0)
    peak = rng.uniform(1, 2, (4096, 1)).astype(np.float32)
    x = (rng.integers(-int(top), int(top), (4096, 32)) + 0.5).astype(np.float32) * (peak / top)
    x[:, :1], scale = peak, peak / top
    case = f"quantize float32{list(x.shape)} to {format} along 1"

    def parts() -> np.ndarray:
        q = quantize(x, format)
        return np.hstack([np.asarray(q.values).astype(np.float32), q.scale])

    return check(case, "xla", parts, np.hstack([np.rint(x / scale), scale]))


def check_product(product: ExactProduct, kernel: Kernel) -> Check:
    name, problem, x, w, expected = product
    return check(
        name, kernel.name, lambda: compiled_kernel(problem, Candidate(kernel), x, w)(), expected
    )


def exact_products(platform: str, dtype: Any) -> Iterator[ExactProduct]:
    rng = np.random.default_rng(0)

    def operand(format: str | None, count: int, axis: int) -> tuple[Any, np.ndarray]:
        """An operand, and its exact values with the contracted axis last."""
        values = rng.choice([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6], (count, _LENGTH))
        if format is None:
            return jnp.asarray(values, dtype), values
        parsed = Format.parse(format)
        block = jax.eval_shape(lambda: quantize(jnp.ones(_LENGTH), parsed)).block_shape[0]
        scale = 2.0 ** rng.integers(-1, 2, (count, _LENGTH // block))
        parts = (part if axis else part.T for part in (values, scale))
        tensor_scale = 1.0 if parsed.two_level else None
        q = QArray.from_parts(*parts, parsed, axis=axis, tensor_scale=tensor_scale, dtype=dtype)  # type: ignore
        return q, values * scale.repeat(block, 1)

    def case(name: str, op: Dot | Conv, x: Any, w: QArray, expected: np.ndarray) -> ExactProduct:
        return ExactProduct(name, Problem(op, shape_of(x), shape_of(w), platform), x, w, expected)

    for activations, format, axis, rows in _PRODUCTS:
        (x, left), (w, right) = operand(activations, rows, 1), operand(format, _CHANNELS, axis)
        name = f"{activations or np.dtype(dtype)}[{rows}, {_LENGTH}] times {format} along {axis}"
        op = Dot(Dimensions((1,), (axis,)), None, np.dtype(np.float32))
        yield case(name, op, x, w, left @ right.T)
    convolve = functools.partial(jax.lax.conv, window_strides=(1,), padding="VALID")
    for activations in (None, "int8"):
        (x, left), (w, right) = operand(activations, 2, 1), operand("int8", _CHANNELS, 1)
        x, w = (_as_windows(y) for y in (x, w))
        (eqn,) = jax.make_jaxpr(convolve)(*(jnp.ones(y.shape, jnp.float32) for y in (x, w))).eqns
        conv = Conv(tuple(eqn.params.items()), np.dtype(np.float32))
        x, name = x if activations else jnp.asarray(x, jnp.float32), activations or "float32"
        yield case(f"a convolution of {name} with int8", conv, x, w, (left @ right.T)[..., None])


def _as_windows(x: Any) -> Any:
    """From [count, length] to [count, features, a window of two]."""
    shape = x.shape[0], x.shape[1] // 2, 2
    return structure.reshape(x, shape) if isinstance(x, QArray) else x.reshape(shape)


def _table(rows: list[dict[str, Any]]) -> Table:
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


def _availability(kernel: Kernel, products: Sequence[ExactProduct]) -> dict[str, Any]:
    problems = [each.problem for each in products if kernel.takes(each.problem)]
    reasons = [registry.why_not(kernel, problem) for problem in problems]
    note = "interpreted, so not timed" if trials.is_interpreted(kernel, problems[0]) else None
    # Each kernel suits at least one product, so if all are refused the machine lacks something.
    reason = note if None in reasons else "; ".join(dict.fromkeys(map(str, reasons)))
    return {"kernel": kernel.name, "available": None in reasons, "reason": reason}


def _why_no_pallas(platform: str) -> str | None:
    from jaxq._kernels.pallas.backends import why_no_gpu_kernels

    return None if platform in ("cpu", "tpu") else why_no_gpu_kernels()


def _quantizer_checks(has_pallas: bool) -> Iterator[Check]:
    for i, format in enumerate(ELEMENTS):
        case = format, (512, 256), i % 2, jnp.bfloat16 if i % 2 else jnp.float32
        yield check_mx("xla", *case)
        if has_pallas and format in ("mxfp8", "mxfp4"):  # a GPU is slow to compile these
            yield check_mx("pallas", *case)
    yield from map(check_division, ("int8", "int4-g32"))


def _product_checks(products: Sequence[ExactProduct]) -> Iterator[Check]:
    for product in products:
        kernels = trials.eligible(product.problem)
        for kernel in [kernel for kernel in kernels if kernel.quantized_input] or kernels:
            yield check_product(product, kernel)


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
