"""The kernels, best first, and the one function that chooses among them."""

import abc
import typing

from jaxq._kernels import cpu_tiled, integer_conv, narrow, native, pallas, xla
from jaxq._kernels.operations import Kernel, Problem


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
    narrow.SCALED_DOT,
    narrow.NARROW_DOT,
    integer_conv.INTEGER_CONV,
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
    if isinstance(implementation, Chooser):
        is_empty = not problem.x.size or not problem.w.size
        found = None if is_empty else implementation._kernel_for(problem)
        return found or choose(problem, None)
    reasons = []
    for kernel in KERNELS:
        if implementation in kernel.implementations and kernel.takes(problem):
            if (reason := why_not(kernel, problem)) is None:
                return kernel
            if not kernel.narrow:
                reasons.append((_why_not_here(kernel, problem) is not None, reason))
    # Those of kernels for other platforms matter only if there are no others.
    best = dict.fromkeys(reason for elsewhere, reason in reasons if elsewhere == min(reasons)[0])
    raise KernelRefusal(
        f"implementation={implementation!r} cannot multiply by {problem.w!r}: "
        f"{'; '.join(best) or 'it has no kernel for this kind of product'}; "
        "implementation=None always works"
    )


def why_not(kernel: Kernel, problem: Problem) -> str | None:
    return _why_not_here(kernel, problem) or kernel.why_not(problem)


def is_named(implementation: Implementation) -> bool:
    """Whether it asks for kernels that may refuse."""
    return implementation in ("pallas", "native")


def _why_not_here(kernel: Kernel, problem: Problem) -> str | None:
    if kernel.platforms is None or problem.platform in (None, *kernel.platforms):
        return None
    return f"it runs on {' and '.join(kernel.platforms)}, not on {problem.platform}"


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
    """For the quantizers, whose only other form is plain XLA."""
    check_implementation(implementation)
    if implementation == "native":
        raise ValueError("implementation='native' has only products; use 'xla', 'pallas' or None")
    if isinstance(implementation, Chooser):
        raise ValueError("a Tuning has only products; use implementation='xla', 'pallas' or None")
    return implementation == "pallas"
