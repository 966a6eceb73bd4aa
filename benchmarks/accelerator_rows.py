"""What `accelerator.py` checks and times. All of it runs in the processes that hold the device."""

import functools
import importlib.metadata
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from accelerator_models import decoder, judged, normal, training
from measure import compile_for

import jaxq
from jaxq._kernels import registry
from jaxq._kernels.operations import Dimensions, Dot, Problem
from jaxq._kernels.pallas.backends import why_no_gpu_kernels
from jaxq._numerics.platforms import platform_of
from jaxq._tuning import doctor, trials
from jaxq._tuning.tuning import device_name, product_name, tiling_name

# (format, shape with the blocked axis last, blocked axis, dtype).
BIT_CASES = [
    (format, *case)
    for case in [((512, 256), 1, "bfloat16"), ((512, 256), 0, "float32")]
    for format in doctor.ELEMENTS
] + [(name, (70, 1001), axis, "float32") for name in ("mxfp4", "mxfp6") for axis in (0, 1)]
# The weights' format, the cache's, and the implementation. "pallas" refuses a quantized cache.
DECODERS = [("int4-g32", "int8", None), ("int8", "fp8", None), ("mxfp4", None, "pallas")]
RECIPES = "fp8", "mxfp8", "fp8-blockwise", "int8"
TARGETED = "int4-g128-bf16", "mxfp4", "nvfp4"
# The activations' format and the weight's.
FORMATS = [
    *((None, format) for format in TARGETED),
    *[("int8", "int8"), ("fp8", "fp8"), ("int8", "int4-g32"), ("mxfp8", "mxfp8")],
    *((None, format) for format in ("int4-g32", "int8", "fp8", "int4", "nf4-g64")),
]
SUBCHANNEL = {"xla_gpu_experimental_enable_subchannel_dequantisation_fusion": True}
_BYTES_PER_JOB = 5 << 30


class Row(NamedTuple):
    """`prepare` is as `run_wave` wants it, and `labels` go into the results."""

    name: str
    prepare: Callable
    labels: dict


class Product(NamedTuple):
    """`axis` is the weight's contracted one, and `shape` is inputs x outputs."""

    activations: str | None
    format: str
    rows: int
    axis: int
    shape: tuple[int, int]

    @property
    def op(self):
        return Dot(Dimensions((1,), (self.axis,)), None, np.dtype(jnp.bfloat16))

    @property
    def repeats(self):
        """With few rows, one product may take a GPU less time than Python takes to ask for it."""
        return 4 if self.rows <= 16 else 1

    def x(self):
        x = normal((self.rows, self.shape[0]), 1)
        return jaxq.quantize(x, self.activations) if self.activations else x

    def w(self):
        return _weight(self.shape[::-1] if self.axis else self.shape, self.format, self.axis)

    def problem(self, platform):
        return Problem(self.op, jax.eval_shape(self.x), jax.eval_shape(self.w), platform)

    def repeated(self, fn, x, w):
        """A function and its arguments. XLA cannot tell that the copies are the same arrays."""
        leaves, tree = jax.tree.flatten((x, w))
        once = jax.jit(lambda leaves: fn(*tree.unflatten(leaves)).astype(jnp.bfloat16))
        return lambda copies: list(map(once, copies)), [leaves] * self.repeats

    def dense(self, x, w):
        return compile_for(*self.repeated(self.op.on_floats, *map(_floats, (x, w))))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _weight(shape, format, axis):
    return jaxq.quantize(normal(shape), format, axis=axis) if format else normal(shape)


_floats = jax.jit(jaxq.dequantize)


def survey():
    """The machine, and its rows with the most valuable first."""
    device = jax.devices()[0]
    platform, cores = platform_of(device), os.cpu_count()
    memory = (device.memory_stats() or {}).get("bytes_limit", cores * _BYTES_PER_JOB)
    jobs = 1 if platform == "tpu" else max(1, min(cores, memory // _BYTES_PER_JOB))
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "ml_dtypes")}
    versions |= {"jaxq": jaxq.__version__, "runtime": device.client.platform_version}
    machine = {"device": device_name(platform), "versions": versions}
    return {"machine": machine, "jobs": jobs, "rows": all_rows(platform)}, {}


def all_rows(platform):
    small, ranked = platform == "cpu", []
    shape, size, width = ((256, 512), 256, 256) if small else ((8192, 28672), 16384, 4096)
    counts, has_qwix = (1, 16, 128 if small else 4096), importlib.util.find_spec("qwix")
    names = ["xla", *["pallas"] * (platform in ("cpu", "tpu") or not why_no_gpu_kernels())]

    def add(rank, name, fn, *args, **labels):
        name = "/".join(str(part) for part in name if part != "").replace(" ", ",")
        ranked.append((rank, Row(name, functools.partial(fn, *args), labels)))

    add(0, ["baselines"], baselines, shape, counts)
    for format, cache, by in DECODERS:
        if by in (None, *names):
            add(
                0,
                ["decoder", format, cache or "bf16", by or "default"],
                decoder,
                width,
                format,
                cache,
                by,
            )
    for recipe in RECIPES:
        add(0, ["training", recipe], training, width, recipe)
    for kernel in registry.KERNELS:
        if platform in (kernel.platforms or [platform]):
            add(0, ["bits", kernel.name], exact_products, platform, kernel.name)
    add(0, ["bits", "division"], exact, doctor.check_division, "int8")
    for (i, case), by in itertools.product(enumerate(BIT_CASES), names):
        name = "bits", case[0], f"{case[3]}x{case[1][1]}", f"axis{case[2]}", by
        add(1 + (i >= len(doctor.ELEMENTS)), name, exact, doctor.check_mx, by, *case)
    for format, axis in itertools.product(("mxfp4", "mxfp8"), (1, 0)):
        for by in names + ["qwix"] * bool(has_qwix):
            name, target = ("quantize", format, f"axis{axis}", by), 0.85 if by == "pallas" else None
            add(1, name, quantize, size, format, axis, by, target=target)
    cases = list(itertools.product((0, 1), FORMATS, counts))
    for axis, (activations, format), rows in cases[:: 7 if small else 1]:
        case = Product(activations, format, rows, axis, shape)
        name = "product", f"{activations or 'bf16'}*{format}", f"rows{rows}", f"axis{axis}"
        is_targeted = not activations and format in TARGETED
        # Each kernel's first tiling, then the targeted formats' others, and then all the rest.
        first, others = ((4, 5), (6, 8)) if axis else ((1, 3), (2, 7))
        first, others = (first, others)[not is_targeted]
        problem, target = (
            case.problem(platform),
            (3 if rows <= 16 else 0.8) if is_targeted else None,
        )
        default = registry.choose(problem, None)
        for kernel in trials.eligible(problem):
            for i, tiling in enumerate(map(tiling_name, kernel.tilings(problem))):
                labels = {"product": product_name(problem), "kernel": kernel.name, "tiling": tiling}
                labels |= {"is_default": kernel is default and not i, "target": target}
                args = product, case, platform, kernel.name, i
                add(others if i else first, [*name, kernel.name, tiling], *args, **labels)
        peers = ["subchannel"] * (format.startswith("int4-g") and platform != "tpu")
        peers += ["qwix"] * bool(has_qwix and is_targeted and not axis)
        for peer in [] if activations else peers:
            add(first, [*name, peer], product, case, platform, peer)
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])]


def baselines(shape, counts):
    """Compiles the dense products for all later rows, so that XLA tunes them on a quiet device."""
    cases = [Product(None, None, rows, axis, shape) for rows in counts for axis in (0, 1)]
    for case in cases:
        case.dense(jax.jit(case.x)(), case.w())
    return {}, {}


def exact(check, *args):
    return _all_exact([check(*args)])


def exact_products(platform, name):
    products = doctor.exact_products(platform, jnp.float32 if platform == "cpu" else jnp.bfloat16)
    pairs = [(each, k) for each in products for k in trials.eligible(each.problem)]
    return _all_exact([doctor.check_product(each, k) for each, k in pairs if k.name == name])


def _all_exact(checks):
    notes = [f"{c.case}: {c.error or f'{c.wrong} values differ'}" for c in checks if c.wrong != 0]
    status = "wrong" if any(c.wrong for c in checks) else "failed" if notes else "ok"
    return {"status": status, "note": "; ".join(notes) or f"{len(checks)} checked"}, {}


def quantize(size, format, axis, by):
    x, ours = _weight((size, size), None, 0), functools.partial(jaxq.quantize, format=format)
    if by == "qwix":
        fn = functools.partial(importlib.import_module("qwix_peer").qwix_quantize, format=format)
    else:
        fn = functools.partial(ours, implementation=by)
    run = compile_for(functools.partial(fn, axis=axis), x)
    reference = jax.jit(functools.partial(ours, axis=axis, implementation="xla"))
    traffic = (x.nbytes + reference.eval_shape(x).nbytes) / (2 * x.nbytes)
    facts = {"traffic": traffic, "temporary_mb": run.temporary_mb}
    contenders = {"ms": run, "baseline_ms": compile_for(jnp.negative, x)}
    if by != "pallas":
        return facts, contenders
    pairs = zip(*map(jax.tree.leaves, (run(), reference(x))), strict=True)
    return judged(max(float((a != b).mean()) for a, b in pairs), 0, facts, contenders)


def contender(case, platform, by, tiling=0):
    """`fn(x, stored(w))`, `stored`, and the compiler's options."""
    if by == "qwix":
        peer = importlib.import_module("qwix_peer")
        return peer.qwix_matmul, lambda w: peer.qwix_quantize(_floats(w), case.format, 0), None
    if by == "subchannel":
        fn = functools.partial(_subchannel, case)
        return fn, lambda w: (w.values, w.scale.astype(jnp.bfloat16)), SUBCHANNEL
    problem, kernel = case.problem(platform), next(k for k in registry.KERNELS if k.name == by)
    return (
        functools.partial(kernel.tiled(kernel.tilings(problem)[tiling]).solve, problem),
        None,
        None,
    )


def _subchannel(case, x, w):
    (values, scale), axis = w, case.axis
    grouped = (*scale.shape[: axis + 1], -1, *scale.shape[axis + 1 :])
    scale = jnp.broadcast_to(jnp.expand_dims(scale, axis + 1), values.reshape(grouped).shape)
    return case.op.on_floats(x, values.astype(x.dtype) * scale.reshape(values.shape))


def product(case, platform, by, tiling=0):
    fn, stored, options = contender(case, platform, by, tiling)
    x, w = jax.jit(case.x)(), case.w()
    dense, w = case.dense(x, w), jax.jit(stored)(w) if stored else w
    run = compile_for(*case.repeated(fn, x, w), compiler_options=options)
    error = jax.jit(lambda a, b: abs(a.astype("f4") - b).max() / abs(b).max())(
        run()[-1], dense()[0]
    )
    facts = {"repeats": case.repeats, "temporary_mb": run.temporary_mb}
    limit = float("inf") if by == "qwix" else 2**-6  # Qwix rounds the weight again, in its own way
    return judged(error, limit, facts, {"ms": run, "baseline_ms": dense})
