"""A table of plain text, for a terminal or a notebook. No cell is ever read as markup."""

import dataclasses
import html
import io
from collections.abc import Collection, Sequence
from typing import Any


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
        return console.Group(*[grid] * bool(self.lines), *map(Text, self.footnotes))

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
