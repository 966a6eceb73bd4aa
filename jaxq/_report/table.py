"""A table of plain text, for a terminal or a notebook. No cell is ever read as markup."""

import dataclasses
import functools
import html
import io
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._formats.element import ELEMENTS
from jaxq._formats.format import FAMILIES, GRAMMAR, PRESETS, Format, aliases_of
from jaxq._ops.quantize import quantize


@dataclasses.dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    numeric: Collection[str]
    lines: Sequence[Sequence[str]]
    footnotes: Sequence[str] = ()

    def __rich__(self) -> Any:
        from rich import box, console, table  # on first use, to keep `import jaxq` light
        from rich.text import Text

        columns = (
            table.Column(name, justify=self._side(name), overflow="fold") for name in self.headings
        )
        grid = table.Table(
            *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0
        )
        for cells in self.lines:
            grid.add_row(*map(Text, cells))
        return console.Group(grid, *map(Text, self.footnotes))

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(file=io.StringIO(), width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(self.headings, cells, strict=True)
            parts = (
                f'<{tag} style="text-align:{self._side(name)}">{_as_html(cell)}</{tag}>'
                for name, cell in pairs
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", cells) for cells in self.lines)
        return (
            f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"
            + "".join(f"<p>{_as_html(note)}</p>" for note in self.footnotes)
        )

    def _side(self, heading: str) -> Any:
        return "right" if heading in self.numeric else "left"


def _as_html(text: str) -> str:
    """A notebook typesets what lies between two dollars, unless they are in different nodes."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


_WEIGHT = (4096, 4096)
_COMMON = {
    "int8": "One scale for each channel",
    "fp8": "E4M3, one scale for each channel",
    "fp8-g128x128": "E4M3 in square blocks",
    "int4-g32-bf16": "Groups of 32; the fastest on a CPU",
    "int4-g128": "Groups of 128, for GPTQ",
    "uint4-g128-asym-f16": "With zero points, as in AWQ",
    "nf4-g64": "QLoRA's table",
    "lut4-g64-f16": "A table learned for each matrix",
}


def catalog() -> dict[str, Any]:
    presets = {name: f"Short for {spelled}" for name, spelled in PRESETS.items()}
    formats = [
        {"name": name, "bits_per_weight": _bits_per_weight(name), "about": about}
        for name, about in (_COMMON | presets).items()
    ]
    elements = [
        {"name": name, "bits": element.bits, "aliases": aliases_of(name)}
        for name, element in ELEMENTS.items()
    ]
    return {"formats": formats, "grammar": GRAMMAR, "elements": elements}


def catalog_text() -> str:
    known = catalog()
    formats = Table(
        ("format", "bits/weight", "about"),
        ["bits/weight"],
        [(f["name"], f"{f['bits_per_weight']:.2f}", f["about"]) for f in known["formats"]],
        [f"Bits include the scales of a {_WEIGHT[0]} x {_WEIGHT[1]} weight."],
    )
    others = [e for e in known["elements"] if e["name"][:-1] not in FAMILIES]
    families = [(f"{kind}1..{kind}8", "1..8", "") for kind in FAMILIES]
    elements = Table(
        ("element", "bits", "also called"),
        ["bits"],
        families + [(e["name"], str(e["bits"]), ", ".join(e["aliases"])) for e in others],
    )
    return f"{formats}\n\nOr write your own: {GRAMMAR}\n\n{elements}"


def _bits_per_weight(name: str) -> float:
    weight = jax.ShapeDtypeStruct(_WEIGHT, jnp.float32)
    q = jax.eval_shape(functools.partial(quantize, format=Format.parse(name)), weight)
    return 8 * q.nbytes / q.size
