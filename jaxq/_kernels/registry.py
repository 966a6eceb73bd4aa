"""The kernels, best first, and the one function that chooses among them."""

import abc
import typing

from jaxq._kernels import cpu_conv, cpu_tiled, low_precision, native, pallas, xla
from jaxq._kernels.operations import Kernel, Problem
from jaxq._qarray.qarray import leaves_of


class Chooser(abc.ABC):
    """An `implementation=` that has a kernel for each product, as a `Tuning` does."""

    @abc.abstractmethod
    def _kernel_for(self, problem: Problem) -> Kernel | None:
        """None leaves the choice to the default."""


Name = typing.Literal["xla", "pallas", "native"]
Implementation = Name | Chooser | None

KERNELS = (
    native.NATIVE_INTEGER,
    native.NATIVE,
    cpu_conv.DEPTHWISE,
    cpu_conv.INTEGER,
    low_precision.SCALED_DOT,
    low_precision.NARROW_DOT,
    low_precision.INTEGER_CONV,
    cpu_conv.FLOAT,
    pallas.MOSAIC_MATMUL,
    pallas.FUSED_MATMUL,
    cpu_tiled.TILED_DOT,
    cpu_tiled.TILED_CONV,
    xla.ONE_ROW,
    xla.BY_CHANNEL,
    xla.PORTABLE,
)


class KernelRefusal(ValueError):
    """No kernel of a named implementation solves a problem."""


def choose(problem: Problem, implementation: Implementation) -> Kernel:
    if not problem.x.size or not problem.w.size:
        return xla.PORTABLE
    if isinstance(implementation, Chooser):
        return implementation._kernel_for(problem) or choose(problem, None)
    reasons = []
    for kernel in KERNELS:
        if implementation in kernel.implementations and kernel.takes(problem):
            if (reason := why_not(kernel, problem)) is None:
                return kernel
            if not kernel.quantized_input:
                reasons.append((_why_not_here(kernel, problem) is not None, reason))
    # A kernel for another platform is mentioned only if this platform has none.
    best = dict.fromkeys(reason for elsewhere, reason in reasons if elsewhere == min(reasons)[0])
    raise KernelRefusal(
        f"implementation={implementation!r} cannot multiply by {problem.w!r}: "
        f"{'; '.join(best) or 'it has no kernel for this kind of product'}; "
        "implementation=None always works"
    )


def why_not(kernel: Kernel, problem: Problem) -> str | None:
    return (
        _why_not_here(kernel, problem)
        or _why_not_leaves(kernel, problem)
        or kernel.why_not(problem)
    )


def _why_not_here(kernel: Kernel, problem: Problem) -> str | None:
    if kernel.platforms is None or problem.platform in (None, *kernel.platforms):
        return None
    return f"it runs on {' and '.join(kernel.platforms)}, not on {problem.platform}"


def _why_not_leaves(kernel: Kernel, problem: Problem) -> str | None:
    """A kernel would silently ignore a leaf that it does not know."""
    operands = (problem.w, problem.x) if kernel.quantized_input else (problem.w,)
    for name in (name for q in operands for name in leaves_of(q).side):
        if kernel.leaves is not None and name not in kernel.leaves:
            return f"it cannot read a QArray's {name}"
    return None


def is_named(implementation: Implementation) -> bool:
    """Whether it insists on one family of kernels, which may refuse a product."""
    return implementation in ("pallas", "native")


def for_derivative(implementation: Implementation) -> Implementation:
    """A backward product contracts an axis that the named kernel may refuse."""
    return None if is_named(implementation) else implementation


def check_implementation(implementation: object) -> None:
    names = typing.get_args(Name)
    if not isinstance(implementation, Chooser | None) and implementation not in names:
        choices = ", ".join(map(repr, names))
        raise ValueError(
            f"implementation={implementation!r} is unknown; use {choices}, a Tuning or None"
        )


def wants_pallas(implementation: Implementation) -> bool:
    """Checks the `implementation=` of `quantize` or `dequantize`, which are Pallas or XLA."""
    check_implementation(implementation)
    if implementation == "native":
        raise ValueError("implementation='native' has only products; use 'xla', 'pallas' or None")
    if isinstance(implementation, Chooser):
        raise ValueError("a Tuning has only products; use implementation='xla', 'pallas' or None")
    return implementation == "pallas"
