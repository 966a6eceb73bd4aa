"""The `implementation` keyword."""

from typing import Literal

Implementation = Literal["xla", "pallas"] | None


def wants_pallas(implementation: str | None) -> bool:
    """None takes a kernel only where one has been measured to be faster, which is nowhere yet."""
    if implementation not in (None, "xla", "pallas"):
        raise ValueError(
            f"implementation={implementation!r} is unknown; use 'xla', 'pallas' or None"
        )
    return implementation == "pallas"
