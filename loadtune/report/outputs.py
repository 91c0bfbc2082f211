"""Where a command's report goes."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError, printable
from loadtune.records.run import ResultFile

STANDARD_OUTPUT = "-"


class Outputs:
    """Writes a report to the terminal, and to the files that `--json` and `--html` name.

    It checks the paths at once, so that a long run cannot end with nowhere to write. Any `rank`
    but the first prints nothing, and has files of its own.
    """

    def __init__(self, options: argparse.Namespace, rank: int = 0) -> None:
        self.json_only = options.json == STANDARD_OUTPUT
        self._rank = rank
        self._details = getattr(options, "details", False)
        if options.html == STANDARD_OUTPUT:
            raise LoadtuneError("--html takes the path of a file.")
        self._json = None if self.json_only else _path_for_rank(options.json, rank)
        self._html = _path_for_rank(options.html, rank)
        if self._json is not None and self._json == self._html:
            raise LoadtuneError("--json and --html name the same file. Give each its own.")
        for path in filter(None, (self._json, self._html)):
            storage.write_text(path, None)
        self.saves_json = self._json is not None
        self._real_output: TextIO | None = None

    @contextlib.contextmanager
    def standard_output_kept_clear(self) -> Iterator[None]:
        """With `--json -`, sends whatever the user's code prints to standard error."""
        if not self.json_only:
            yield
            return
        sys.stdout.flush()
        real = duplicate_output(1)
        self._real_output = real
        os.dup2(2, 1)
        try:
            yield
        finally:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            self._real_output = None
            os.dup2(real.fileno(), 1)
            real.close()

    def save_json(self, saved: ResultFile) -> None:
        if self._json is not None:
            storage.write_text(self._json, storage.to_json(saved))

    def write(self, saved: ResultFile, file: TextIO) -> None:
        """Saves the JSON, saves the HTML and prints the report, even if one of them fails."""
        with contextlib.ExitStack() as last_first:
            if not self._rank:
                last_first.callback(self._print, saved, file)
            last_first.callback(self._save_html, saved)
            self.save_json(saved)

    def _save_html(self, saved: ResultFile) -> None:
        if self._html is not None:
            from loadtune.report.html import render_page

            storage.write_text(self._html, render_page(*saved))

    def _print(self, saved: ResultFile, file: TextIO) -> None:
        from loadtune.report.run.text import render_saved

        try:
            if not self.json_only or file is not sys.stdout:
                say(render_saved(saved, self._details), file)
        finally:
            if self.json_only:
                say(storage.to_json(saved).rstrip("\n"), self._real_output or sys.stdout)


def _path_for_rank(path: str | None, rank: int) -> str | None:
    if path is None:
        return None
    # Absolute, since the user's code may change the working folder.
    stem, suffix = os.path.splitext(os.path.abspath(path))
    return f"{stem}.rank{rank}{suffix}" if rank else stem + suffix


def duplicate_output(descriptor: int) -> TextIO:
    """Opens a duplicate of `descriptor`, which the user's code cannot close or redirect."""
    encoding = getattr(sys.stderr, "encoding", None)
    return open(os.dup(descriptor), "w", encoding=encoding, errors="backslashreplace")


def say(text: str, file: TextIO | None = None, end: str = "\n") -> None:
    """Prints `text`. A reader that has gone, as `head` does, is no error, but a full disk is."""
    file = file or sys.stdout
    try:
        print(text, file=file, end=end, flush=True)
    except OSError as error:
        # What is still in the buffer would fail again at exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
        if not isinstance(error, BrokenPipeError):
            raise LoadtuneError(f"Cannot write the output: {error.strerror}.") from error


def complain(error: LoadtuneError, file: TextIO | None = None) -> None:
    """Prints an error, by default to standard error."""
    lines = "\n".join(map(printable, str(error).split("\n")))
    with contextlib.suppress(LoadtuneError):
        say(f"loadtune: {lines}", file or sys.stderr)
