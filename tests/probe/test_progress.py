"""The progress line in a terminal and in a notebook."""

import io
import sys
import threading
from unittest import mock

from loadtune.probe.progress import progress_line


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_one_line_and_no_thread(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    threads = set(threading.enumerate())
    line = progress_line(None)
    line.show("first")
    line.show("second")
    assert set(threading.enumerate()) <= threads
    shown = terminal.getvalue()
    line.close()
    assert "loadtune: first" in shown and "loadtune: second" in shown and "\n" not in shown


def test_a_notebook_gets_one_output_that_ends_empty(monkeypatch):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setitem(sys.modules, "IPython.display", ipython)
    line = progress_line(None)
    line.show("first")
    line.show("second")
    line.close()
    ipython.display.assert_called_once_with(
        {"text/plain": "loadtune: first"}, raw=True, display_id=True
    )
    updates = ipython.display.return_value.update.call_args_list
    assert [update.args[0]["text/plain"] for update in updates] == ["loadtune: second", ""]
