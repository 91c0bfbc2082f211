"""One line that says what tuning is doing."""

import logging
import sys
from typing import Any

from loadtune.records.log import log


class ProgressLine:
    """Shows one text at a time. This base class shows nothing, for a call that is to be silent."""

    def show(self, text: str) -> None:
        self._write(f"loadtune: {text}")

    def close(self) -> None:
        """Erases the line, where that is possible."""

    def _write(self, line: str) -> None:
        pass


class _PrintedLine(ProgressLine):
    """Prints each text on a new line, for a pipe or a log file."""

    def _write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class _NotebookLine(ProgressLine):
    """Updates one output of a notebook's cell."""

    def __init__(self) -> None:
        # IPython's DisplayHandle.
        self._handle: Any = None

    def close(self) -> None:
        if self._handle is not None:
            self._write("")

    def _write(self, line: str) -> None:
        content = {"text/plain": line}
        if self._handle is None:
            display = sys.modules["IPython.display"].display
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


class _TerminalLine(ProgressLine):
    """Redraws one line of the terminal. It starts no thread, since the probe forks."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def close(self) -> None:
        self._live.stop()

    def _write(self, line: str) -> None:
        from rich.text import Text

        # Only the first call starts it.
        self._live.start()
        self._live.update(Text(line), refresh=True)


def progress_line(wanted: bool | None) -> ProgressLine:
    """The line that suits where output goes. None shows one only in a terminal or notebook."""
    # The log says more, and would tear the line.
    if wanted is False or (wanted is None and log.isEnabledFor(logging.DEBUG)):
        return ProgressLine()
    if _in_notebook():
        return _NotebookLine()
    if sys.stderr is not None and sys.stderr.isatty():
        return _TerminalLine()
    return _PrintedLine() if wanted else ProgressLine()


def _in_notebook() -> bool:
    if "IPython" not in sys.modules or "IPython.display" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")
