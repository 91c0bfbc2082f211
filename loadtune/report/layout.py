"""Plain text that fits 80 columns. Nothing given to it is read as markup."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console, JustifyMethod, OverflowMethod
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from loadtune.records.errors import printable

WIDTH = 80
# Each is far beyond any real report. Wrapping a long word takes quadratic time, and a saved file
# may hold anything.
_LONGEST_TEXT = 10_000
_LONGEST_PAGE = 500_000
# What a line or a cell costs to lay out, in characters.
_PIECE = 100
# A table with this many columns holds figures; and with this many, it barely fits the page.
_COLUMNS_OF_FIGURES = 4
_CROWDED_COLUMNS = 6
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
        self._room = _LONGEST_PAGE
        self._end_of_last_gap = 0

    def say(self, text: str, indent: int = 0) -> None:
        if self._room > 0:
            self._console.print(Padding(self._fitted(text, "fold"), (0, 0, 0, indent)))

    def code(self, text: str) -> None:
        """Prints code neither wrapped nor indented, so that it runs as pasted."""
        for line in text.split("\n"):
            if self._room > 0:
                self._console.print(self._fitted(line), soft_wrap=True)

    def gap(self) -> None:
        """Leaves one blank line, unless there is one already."""
        if self._room > 0 and self._text.tell() != self._end_of_last_gap:
            self._console.print()
            self._end_of_last_gap = self._text.tell()

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        if self._room <= 0:
            return
        table = Table(box=_UNDERLINED, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for column, heading in enumerate(headings):
            justify: JustifyMethod = "left"
            width = None
            if column > 0 and len(headings) >= _COLUMNS_OF_FIGURES:
                justify = "right"
            if column > 0 and len(headings) >= _CROWDED_COLUMNS:
                # Headings wrap before figures do.
                pieces = [*(row[column] for row in rows), *heading.split()]
                width = min(WIDTH, max(map(len, pieces)))
            table.add_column(self._fitted(heading), justify=justify, overflow="fold", width=width)
        for row in rows:
            if self._room > 0:
                table.add_row(*map(self._fitted, row))
        self._console.print(table)

    def _fitted(self, text: str, overflow: OverflowMethod | None = None) -> Text:
        """Makes `text` printable, cuts it short if need be, and charges it to the page's room."""
        shown = printable(text[:_LONGEST_TEXT])
        if len(text) > _LONGEST_TEXT:
            shown += f"... ({len(text) - _LONGEST_TEXT:,} more characters)"
        self._room -= len(shown) + _PIECE
        return Text(shown, overflow=overflow)

    def __str__(self) -> str:
        lines = [line.rstrip() for line in self._text.getvalue().strip().splitlines()]
        if self._room <= 0:
            lines.append("The rest is too long to show. The JSON has all of it.")
        return "\n".join(lines)
