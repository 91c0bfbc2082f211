"""One line that says what tuning is doing."""

import logging
import sys
from typing import Any

from loadtune.records.log import log


class Progress:
    """`wanted` None shows it in a terminal or notebook only. It starts no thread."""

    def __init__(self, wanted: bool | None) -> None:
        # The log says more, and would tear this line.
        wanted = False if wanted is None and log.isEnabledFor(logging.DEBUG) else wanted
        self._in_notebook = wanted is not False and _in_notebook()
        self._in_terminal = wanted is not False and sys.stderr is not None and sys.stderr.isatty()
        self._plain = bool(wanted)
        self._display: Any = None

    def show(self, text: str) -> None:
        text = f"loadtune: {text}"
        if self._in_notebook:
            self._show_in_notebook(text)
        elif self._in_terminal:
            self._show_in_terminal(text)
        elif self._plain:
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._display is not None:
            self._show_in_notebook("") if self._in_notebook else self._display.stop()
            self._display = None

    def _show_in_notebook(self, text: str) -> None:
        content = {"text/plain": text}
        if self._display is None:
            display = sys.modules["IPython.display"].display
            self._display = display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)

    def _show_in_terminal(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._display is None:
            off: Any = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
            self._display = Live(console=Console(stderr=True), transient=True, **off)
            self._display.start()
        self._display.update(Text(text), refresh=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return "IPython.display" in sys.modules and hasattr(ipython and ipython.get_ipython(), "kernel")
