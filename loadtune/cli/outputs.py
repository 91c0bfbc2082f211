"""Where a command's report goes."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record

STANDARD_OUTPUT = "-"
NO_LOADERS = "loadtune: the script took no batch from a torch DataLoader in its own process."


class Outputs:
    """Checks the paths at once, so that a long run cannot end with nowhere to go."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.json_only = options.json == STANDARD_OUTPUT
        if options.html == STANDARD_OUTPUT:
            raise LoadtuneError("--html takes the path of a file.")
        # Absolute, since the user's code may change the working folder.
        paths = None if self.json_only else options.json, options.html
        self._json, self._html = (None if path is None else os.path.abspath(path) for path in paths)
        if self._json is not None and self._json == self._html:
            raise LoadtuneError("--json and --html name the same file. Give each its own.")
        for path in filter(None, (self._json, self._html)):
            storage.write_text(path, None)

    @contextmanager
    def standard_output_kept_clear(self) -> Iterator[None]:
        """With `--json -`, whatever the user's code prints goes to standard error."""
        if not self.json_only:
            yield
            return
        sys.stdout.flush()
        real = os.dup(1)
        os.dup2(2, 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(real, 1)
            os.close(real)

    def write(self, records: Sequence[Record], file: TextIO, *, as_loaders: bool = False) -> None:
        from loadtune.report.html import render_page
        from loadtune.report.text import render

        json = storage.to_json(records if as_loaders else records[0])
        try:
            if self._json is not None:
                storage.write_text(self._json, json)
            if self._html is not None:
                storage.write_text(self._html, render_page(records))
        finally:
            text = f"\n\n{'=' * 80}\n".join(map(render, records)) or NO_LOADERS
            if self.json_only:
                sys.stdout.write(json)
            if not self.json_only or file is not sys.stdout:
                print(text, file=file, flush=True)
