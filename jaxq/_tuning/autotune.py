"""`autotune`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq._calibration.statistics import Calibration
from jaxq._interpreter.call import open_call
from jaxq._kernels import registry
from jaxq._kernels.operations import Problem
from jaxq._models.with_qarrays import with_qarrays
from jaxq._trees.rules import Rules
from jaxq._tuning.trials import Candidate, eligible, is_interpreted, run_trials
from jaxq._tuning.tuning import Choice, Tuning, device_name, product_name, tiling_name

# A smaller gain may be noise, and does not displace the default.
_LEAST_GAIN = 0.05


def autotune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Tuning:
    """Finds the fastest correct kernel for each product in `fn(*args, **kwargs)`, on this device.

    Every kernel and tiling that can take a product runs on random operands of its shapes. One that
    fails, or disagrees with dequantizing, is discarded, and the rest are timed. `fn` is not run.

    Args:
        fn: As for `with_qarrays`.
        *args: Its arguments, sharded as they will be. A `jax.ShapeDtypeStruct` serves for an array.
        activations: As for `with_qarrays`.
        calibration: As for `with_qarrays`.
        progress: Whether to show a progress bar.
        **kwargs: More arguments for `fn`.

    >>> import jax.numpy as jnp, jaxq
    >>> x, w = jnp.ones(32), jaxq.quantize(jnp.full((32, 2), 1.5), "mxfp4", axis=0)
    >>> tuning = jaxq.autotune(jnp.matmul, x, w, progress=False)
    >>> jaxq.with_qarrays(jnp.matmul, implementation=tuning)(x, w)
    Array([48., 48.], dtype=float32)
    """
    from rich.console import Console
    from rich.progress import track

    options = {"activations": activations, "calibration": calibration}
    problems = _products_of(open_call(fn, args, kwargs), options)
    if not problems:
        raise ValueError(
            "autotune found no product with a QArray on one device or shard; pass the quantized "
            "weights among the arguments, return what they are used for, and on a TPU mesh put "
            "the products inside shard_map"
        )
    platform = problems[0].platform
    with jax.set_mesh(None), jax.default_device(jax.local_devices(backend=platform)[0]):
        bar = track(
            problems,
            "Tuning",
            console=Console(stderr=True, quiet=not progress),
            disable=not progress,
            transient=True,
        )
        return Tuning(device_name(platform), tuple(map(_fastest, bar)))


class _Recorder(registry.Chooser):
    def __init__(self) -> None:
        self.problems: dict[str, Problem] = {}

    def _kernel_for(self, problem: Problem) -> None:
        if not problem.why_not_local:
            self.problems.setdefault(product_name(problem), problem)


def _products_of(call: Any, options: dict[str, Any]) -> list[Problem]:
    leaves, structure = jax.tree.flatten(call)
    kinds, recorder = (jax.Array, np.ndarray, jax.ShapeDtypeStruct), _Recorder()

    def run(arrays: dict[int, Any]) -> list[jax.Array]:
        fn, args, kwargs = jax.tree.unflatten(
            structure, (dict(enumerate(leaves)) | arrays).values()
        )
        result = with_qarrays(fn, implementation=recorder, **options)(*args, **kwargs)
        return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

    lowered = jax.jit(run).lower({i: x for i, x in enumerate(leaves) if isinstance(x, kinds)})
    if "CustomSPMDPartitioning" in lowered.as_text():  # only the compiler knows a shard's shape
        lowered.compile()
    return list(recorder.problems.values())


def _fastest(problem: Problem) -> Choice:
    kernels = [kernel for kernel in eligible(problem) if not is_interpreted(kernel, problem)]
    candidates = [Candidate(k, tiling) for k in kernels for tiling in k.tilings(problem)]
    dense_ms, ms, discarded = run_trials(problem, candidates)
    reasons = tuple(
        f"{kernel.name} {tiling_name(tiling)}".strip() + f", since {reason}"
        for (kernel, tiling), reason in discarded.items()
    )
    if not ms:
        raise RuntimeError(
            f"no kernel gives {product_name(problem)} on this device ({'; '.join(reasons)}); "
            "run `jaxq doctor`"
        )
    default = next(each for each in candidates if each.kernel is registry.choose(problem, None))
    best = min(ms, key=lambda each: ms[each] * (1 - _LEAST_GAIN * (each == default)))
    names = product_name(problem), best.kernel.name, tiling_name(best.tiling)
    return Choice(*names, ms[best], ms.get(default), dense_ms, reasons)
