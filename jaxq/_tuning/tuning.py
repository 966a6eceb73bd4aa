"""`Tuning`."""

import dataclasses
import functools
import json
import warnings
from typing import Any, NamedTuple

from jaxq._kernels import native, registry
from jaxq._kernels.operations import Dot, Kernel, Problem
from jaxq._numerics.platforms import current_device
from jaxq._qarray import structure
from jaxq._qarray.qarray import QArray, leaves_of
from jaxq._report.report import printable
from jaxq._report.table import Table

_VERSION = 1


class Choice(NamedTuple):
    """`default_ms` is None if the default kernel was discarded."""

    product: str
    kernel: str
    tiling: str
    ms: float
    default_ms: float | None
    dense_ms: float
    discarded: tuple[str, ...]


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
        for kernel in registry.KERNELS:
            is_chosen = kernel.name == choice.kernel and kernel.takes(problem)
            if is_chosen and not registry.why_not(kernel, problem):
                for tiling in kernel.tilings(problem):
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
    """All that tells two products apart. Stored tunings hold these, so they must not change."""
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
