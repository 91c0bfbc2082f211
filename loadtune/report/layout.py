"""Plain text that fits 80 columns. Nothing given to it is read as markup."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from loadtune.records.errors import printable

WIDTH = 80
_UNDERLINED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


class Page:
    """Collects paragraphs and tables."""

    def __init__(self) -> None:
        self._text = io.StringIO()
        self._console = Console(
            file=self._text,
            width=WIDTH,
            color_system=None,
            force_terminal=False,
            force_jupyter=False,
            legacy_windows=False,
        )

    def say(self, text: str, indent: int = 0) -> None:
        self._console.print(Padding(Text(printable(text), overflow="fold"), (0, 0, 0, indent)))

    def code(self, text: str) -> None:
        """Neither wrapped nor indented, so that it runs as pasted."""
        for line in text.split("\n"):
            self._console.print(Text(printable(line)), soft_wrap=True)

    def gap(self) -> None:
        self._console.print()

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=_UNDERLINED, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for place, heading in enumerate(headings):
            # Headings wrap before figures do.
            cells = [len(row[place]) for row in rows] + list(map(len, heading.split()))
            snug = max(cells) if place and len(headings) > 5 else None
            justify = "right" if place and len(headings) > 3 else "left"
            table.add_column(Text(printable(heading)), justify=justify, overflow="fold", width=snug)  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._console.print(table)

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._text.getvalue().strip().splitlines())
