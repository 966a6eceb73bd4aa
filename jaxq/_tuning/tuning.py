"""`autotune`, and the `Tuning` that it returns."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._calibration.statistics import Calibration
from jaxq._interpreter.call import open_call
from jaxq._kernels import native, registry
from jaxq._kernels.operations import Dot, Kernel, Problem
from jaxq._models.with_qarrays import with_qarrays
from jaxq._numerics.platforms import current_device
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of
from jaxq._report.report import printable
from jaxq._report.table import Table
from jaxq._trees.rules import Rules
from jaxq._tuning.trials import Candidate, eligible, is_interpreted, run_trials

_VERSION = 1
# A smaller gain may be noise, and does not displace the default.
_LEAST_GAIN = 0.05


class Choice(NamedTuple):
    """`default_ms` is None if the default kernel was discarded."""

    product: str
    kernel: str
    tiling: str
    ms: float
    default_ms: float | None
    dense_ms: float
    discarded: tuple[str, ...]


def autotune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    activations: Rules | None = None,
    calibration: Calibration | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> "Tuning":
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
        return Tuning(device_name(platform), tuple(map(_tuned, bar)))


class _Recorder(registry.Chooser):
    """Collects each distinct product, and leaves its kernel to the default."""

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


def _tuned(problem: Problem) -> Choice:
    kernels = [kernel for kernel in eligible(problem) if not is_interpreted(kernel, problem)]
    names = {Candidate(k, t): (k.name, tiling_name(t)) for k in kernels for t in k.tilings(problem)}
    dense_ms, ms, discarded = run_trials(problem, list(names))
    default = next(each for each in names if each.kernel is registry.choose(problem, None))
    times, reasons = ({names[each]: x for each, x in found.items()} for found in (ms, discarded))
    return fastest(product_name(problem), names[default], times, reasons, dense_ms)


def fastest(
    product: str,
    default: tuple[str, str],
    ms: Mapping[tuple[str, str], Any],
    discarded: Mapping[tuple[str, str], Any],
    dense_ms: float,
) -> Choice:
    """Among candidates that are named by kernel and tiling, given their times or their faults."""
    reasons = tuple(f"{' '.join(name).strip()}, since {why}" for name, why in discarded.items())
    if not ms:
        raise RuntimeError(
            f"no kernel gives {product} on this device ({'; '.join(reasons)}); run `jaxq doctor`"
        )
    best = min(ms, key=lambda name: ms[name] * (1 - _LEAST_GAIN * (name == default)))
    return Choice(product, *best, ms[best], ms.get(default), dense_ms, reasons)


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(registry.Chooser):
    """The fastest correct kernel for each product, from `autotune`. Pass it as `implementation=`.

    It prints as a table. On another kind of device, or at a product that it has not seen, it
    warns and leaves the choice to the default.

    Attributes:
        device: The kind of device that it was measured on.
    """

    device: str
    _choices: tuple[Choice, ...]

    def to_json(self) -> str:
        """Text for `from_json`."""
        products = [choice._asdict() for choice in self._choices]
        stored = {"version": _VERSION, "device": self.device, "products": products}
        return json.dumps(stored, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Tuning":
        """Reads what `to_json` gave."""
        try:
            stored = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if stored["version"] != _VERSION:
                raise ValueError(f"it is version {stored['version']!r}, from a newer jaxq")
            return cls(str(stored["device"]), tuple(map(_parsed, stored["products"])))
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"cannot read a Tuning: {cause}; pass the text that to_json gave, or tune again"
            ) from None

    def __repr__(self) -> str:
        return str(self._table)

    def __rich__(self) -> Any:
        return self._table

    def _repr_html_(self) -> str:
        return self._table.html()

    @functools.cached_property
    def _table(self) -> Table:
        figures = "ms", "default ms", "dense ms", "speed / dense"
        lines, notes = [], [f"Measured on {self.device}."]
        for product, kernel, tiling, *times, discarded in self._choices:
            ms, _, dense_ms = times
            cells = ("-" if time is None else f"{time:.3f}" for time in times)
            lines.append((product, kernel, tiling, *cells, f"{dense_ms / ms:.2f}x"))  # type: ignore
            notes += [f"Discarded for {product}: {reason}" for reason in discarded]
        lines, notes = [tuple(map(printable, x)) for x in lines], list(map(printable, notes))
        return Table(("product", "kernel", "tiling", *figures), figures, lines, notes)

    def _kernel_for(self, problem: Problem) -> Kernel | None:
        found = self._kernel_or_reason(problem)
        if isinstance(found, Kernel):
            return found
        warnings.warn(f"jaxq takes its default kernel, since the Tuning {found}", stacklevel=2)
        return None

    def _kernel_or_reason(self, problem: Problem) -> Kernel | str:
        if (device := device_name(problem.platform)) != self.device:
            return (
                f"was measured on {printable(self.device)}, and this is {device}; run autotune here"
            )
        product = product_name(problem)
        if reason := "jax.export must stay portable" if problem.exported else problem.why_not_local:
            return f"does not apply to {product}: {reason}"
        choice = next((each for each in self._choices if each.product == product), None)
        if choice is None:
            return f"has not seen {product}; run autotune with these shapes and options"
        for kernel in eligible(problem):
            for tiling in kernel.tilings(problem) if kernel.name == choice.kernel else ():
                if tiling_name(tiling) == choice.tiling:
                    return kernel.tiled(tiling)
        name = printable(choice.kernel)
        return f"names a {name} that is not available for {product}; run autotune again"


def _parsed(entry: dict[str, Any]) -> Choice:
    names = (str(entry[key]) for key in ("product", "kernel", "tiling"))
    ms, default_ms = float(entry["ms"]), entry["default_ms"] and float(entry["default_ms"])
    if not ms > 0:
        raise ValueError(f"a product takes {ms} ms")
    discarded = tuple(map(str, entry["discarded"]))
    return Choice._make([*names, ms, default_ms, float(entry["dense_ms"]), discarded])


def device_name(platform: str | None) -> str:
    """A CPU's kind is the instruction set of its native kernels."""
    if platform == "cpu":
        return " ".join(["cpu", *native.library().instruction_sets[-1:]])
    device = current_device()
    return str(platform) if device.platform == "cpu" else device.device_kind


def product_name(problem: Problem) -> str:
    """Everything that tells two products apart. Tunings store it, so it must not change."""
    op, operands = problem.op, f"{_operand_name(problem.x)} x {_operand_name(problem.w)}"
    if isinstance(op, Dot):
        axes = zip(("over", "batch"), op.dims.numbers, strict=True)
        how = " ".join(f"{word} {list(x)}{list(w)}" for word, (x, w) in axes if x)
    else:
        params = dict(op.params)
        shown = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
        how = f"conv {[*map(params.get, shown), *op.numbers]}".replace(", ", ",")
    result = f" to {op.dtype}" * (op.dtype != problem.x.dtype)
    return f"{operands} {how}{result}{' precise' * problem.is_precise}"


def _operand_name(x: Any) -> str:
    name = f"{x.dtype}{list(x.shape)}".replace(" ", "")
    if not isinstance(x, QArray):
        return name
    packed = structure.packed_axis(x)
    details = [str(x.format), "x".join(map(str, x.block_shape))]
    details += [f"packed {packed}"] * (packed is not None and x.block_shape[packed] == 1)
    details += sorted(set(leaves_of(x).side) - {"scale", "tensor_scale"})
    return f"{name} ({', '.join(details)})"


def tiling_name(tiling: Any) -> str:
    return "" if tiling is None else " ".join(f"{k}={n}" for k, n in tiling._asdict().items())
