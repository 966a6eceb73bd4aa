"""Runs kernels on one product: each is checked against the reference, and then timed."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._formats.format import element_of, has_e8m0_scale
from jaxq._kernels import pallas, registry
from jaxq._kernels.operations import Dot, Kernel, Problem
from jaxq._qarray.qarray import QArray, as_floats, leaves_of, to_array, with_leaves

_TOP_EXPONENT_BIT, _NEGATIVE_ZERO = 0x40, 0x80
_ROUNDS = 7
_BURST_SECONDS = 0.01
_LONGEST_BURST = 50
_LONGEST_ERROR = 200

Name = TypeVar("Name")


class Candidate(NamedTuple):
    kernel: Kernel
    tiling: Any = None


class Trials(NamedTuple):
    dense_ms: float
    ms: dict[Candidate, float]
    discarded: dict[Candidate, str]


def eligible(problem: Problem) -> list[Kernel]:
    return [k for k in registry.KERNELS if k.takes(problem) and not registry.why_not(k, problem)]


def is_interpreted(kernel: Kernel, problem: Problem) -> bool:
    return kernel is pallas.FUSED_MATMUL and problem.platform == "cpu"


def run_trials(problem: Problem, candidates: Sequence[Candidate]) -> Trials:
    """On the default device, with random operands."""
    rng = np.random.default_rng(0)
    x, w = sample(problem.x, rng), sample(problem.w, rng)
    expected = np.asarray(jax.jit(functools.partial(_reference, problem))(x, w), np.float32)
    dense = as_floats(x), jax.jit(lambda w: to_array(w).astype(problem.weight_dtype))(w)
    runs: dict[Any, Callable[[], Any]] = {None: compiled(problem.op.on_floats, *dense)}
    discarded = {}
    for candidate in candidates:
        try:
            run = compiled_kernel(problem, candidate, x, w)
            error = np.abs(np.asarray(run(), np.float32) - expected).max()
        except Exception as failure:  # a compiler may raise anything
            discarded[candidate] = f"it failed with {one_line(failure)}"
            continue
        if error <= _tolerance(problem) * (peak := np.abs(expected).max()):
            runs[candidate] = run
        else:
            discarded[candidate] = f"it is off by {error:.2g} where results reach {peak:.2g}"
    ms = race(runs)
    return Trials(ms.pop(None), ms, discarded)


def compiled_kernel(problem: Problem, candidate: Candidate, x: Any, w: QArray) -> Callable[[], Any]:
    kernel = candidate.kernel.tiled(candidate.tiling)
    return compiled(lambda x, w: kernel.solve(problem, x, w).astype(problem.op.dtype), x, w)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_ERROR]


def _reference(problem: Problem, x: Any, w: QArray) -> jax.Array:
    if not isinstance(problem.op, Dot):
        return problem.op.on_floats(as_floats(x), to_array(w))
    op = problem.op._replace(precision=lax.Precision.HIGHEST, dtype=np.dtype(np.float32))
    return op.on_floats(as_floats(x).astype(jnp.float32), to_array(w).astype(jnp.float32))


def _tolerance(problem: Problem) -> float:
    """As a share of the largest result. By default an accelerator may multiply in bfloat16."""
    dtypes = [problem.x.dtype, problem.w.dtype, problem.op.dtype]
    if problem.platform != "cpu" and not problem.is_precise:
        dtypes.append(jnp.bfloat16)
    return max(1e-4, *(2 * float(jnp.finfo(dtype).eps) for dtype in dtypes))


def sample(like: Any, rng: np.random.Generator) -> Any:
    """An array or QArray with the type of `like`, whose entries are finite and near one."""
    if not isinstance(like, QArray):
        return jnp.asarray(rng.standard_normal(like.shape, np.float32), like.dtype)
    stored, element = leaves_of(like), element_of(like.format)
    data = rng.integers(0, 256, stored.data.shape, np.uint8)
    if element.floating and element.bits == 8:  # leave out every type's NaN and Inf
        data &= 0xFF ^ _TOP_EXPONENT_BIT
        data[data == _NEGATIVE_ZERO] = 0
    side = {name: _grid(name, leaf, like, rng) for name, leaf in stored.side.items()}
    return jax.tree.map(jnp.asarray, with_leaves(like, data=data.view(stored.data.dtype), **side))


def _grid(name: str, leaf: Any, q: QArray, rng: np.random.Generator) -> np.ndarray:
    if name == "zero_point":
        values = rng.integers(0, 2, leaf.shape)
    elif leaf.dtype == np.uint8:  # codes of E8M0 or E4M3, from 1/8 to 1
        values = rng.integers(*(124, 128) if has_e8m0_scale(q.format) else (32, 57), leaf.shape)
    else:
        values = rng.uniform(0.02, 0.08, leaf.shape)
    return np.asarray(values).astype(leaf.dtype)


def compiled(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    executable = jax.jit(fn).lower(*args).compile()
    return lambda: executable(*args)


def race(contenders: Mapping[Name, Callable[[], Any]]) -> dict[Name, float]:
    """The median milliseconds of a call. They take turns, so that noise slows all alike."""
    calls, times = {}, dict[Name, list[float]]()
    for name, run in contenders.items():
        _burst(run, 1)
        calls[name] = min(1 + int(_BURST_SECONDS / _burst(run, 1)), _LONGEST_BURST)
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
            times.setdefault(name, []).append(_burst(run, calls[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def _burst(run: Callable[[], Any], calls: int) -> float:
    """Seconds for each call. They are queued back to back, which hides the time to dispatch."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls
