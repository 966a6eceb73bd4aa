"""The `implementation` keyword."""

from typing import Literal

Implementation = Literal["xla"] | None


def check_implementation(implementation: str | None) -> None:
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation={implementation!r} is not available; use 'xla' or None")
