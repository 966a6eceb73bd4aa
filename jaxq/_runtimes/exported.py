"""`ExportedModel`, which says what `export_model` wrote."""

import collections
import dataclasses
import pathlib
from typing import Any

from jaxq._report.report import printable
from jaxq._report.table import Table


@dataclasses.dataclass(frozen=True)
class ExportedWeight:
    """One use of a QArray in a file. A tied weight has several.

    Attributes:
        path: The "/"-joined path.
        format: The format's string.
        operator: The runtime's operator that reads it, or "floats" if it is stored dequantized.
        activations: What its inputs are rounded to, or None if they are floats.
    """

    path: str
    format: str
    operator: str
    activations: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class ExportedModel:
    """The result of `export_model`. It prints as a table.

    Attributes:
        path: The file.
        nbytes: Its size, with any external data.
        sqnr_db: How closely the runtime's floats agreed with jaxq's, for the worst output. It is
            None if the file was not run, or gives no floats.
        rows: Each use of each QArray that the function reads.
    """

    path: pathlib.Path
    nbytes: int
    sqnr_db: float | None
    rows: tuple[ExportedWeight, ...]

    def __rich__(self) -> Any:
        from rich.filesize import decimal

        kinds = collections.defaultdict(list)
        for row in self.rows:
            kinds[row.format, row.operator, row.activations or "floats"].append(printable(row.path))
        lines = [
            [paths[0] + f" and {len(paths) - 1:,} more" * (len(paths) > 1), *kind]
            for kind, paths in kinds.items()
        ]
        summary = f"{printable(self.path.name)}: {decimal(self.nbytes)}"
        if self.sqnr_db is None:
            summary += "; no float result was compared with jaxq's"
        else:
            summary += f", {self.sqnr_db:.1f} dB from jaxq"
        return Table(("tensors", "format", "operator", "activations"), (), lines, [summary])

    def __repr__(self) -> str:
        return str(self.__rich__())

    def _repr_html_(self) -> str:
        return self.__rich__().html()
