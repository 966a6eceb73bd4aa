"""Runs kernels on one product: each is checked against the reference, and then timed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq._kernels import pallas, registry
from jaxq._kernels.operations import Dot, Kernel, Problem
from jaxq._qarray.qarray import QArray, as_floats, to_array
from jaxq._tuning.samples import sample
from jaxq._tuning.timing import compiled, race

_LONGEST_ERROR = 200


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
