"""`Row`."""

import dataclasses
import math
import re
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of a `Report`.

    Attributes:
        path: The "/"-joined path.
        shape: The logical shape.
        format: The format's string, or the dtype of a tensor that was left alone.
        nbytes: The bytes really stored, scales included.
        quantized: Whether the tensor is a QArray.
        sqnr_db: Signal power over error power in decibels, if there is a reference.
        note: Why the tensor was left alone, or that its axis was a guess.
        consumed_by: After a trace, the JAX primitives that take the QArray as it is.
        fallbacks: After a trace, the primitives for which it is dequantized.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    nbytes: int
    quantized: bool
    sqnr_db: float | None
    note: str
    consumed_by: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        return mean_bits([self])


def mean_bits(rows: Sequence[Row]) -> float:
    size = sum(row.size for row in rows)
    return 8 * sum(row.nbytes for row in rows) / size if size else 0.0


def printable(path: str) -> str:
    """A name from a file may hold escape codes or line breaks."""
    return path if path.isprintable() else repr(path)


def split_at_numbers(path: str) -> list[str]:
    """Text at the even places, and runs of digits at the odd ones."""
    return re.split("([0-9]+)", path)


def worst_first(row: Row) -> float:
    if row.sqnr_db is None:
        return math.inf
    return -math.inf if math.isnan(row.sqnr_db) else row.sqnr_db
