"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass

from loadtune.records.errors import LoadtuneError

# The files of the frames that lead from loadtune to the script.
_LAUNCHING_FILES = (os.path.dirname(__file__) + os.sep, runpy.__file__, "<frozen runpy>")


@dataclass(frozen=True)
class Script:
    """A file, folder or module that has been found, with its command line."""

    argv: list[str]
    run_as_main: Callable[[], object]

    @property
    def name(self) -> str:
        return self.argv[0]

    def execute(self) -> int:
        """Runs it, and returns its exit code. Any exception but `SystemExit` passes through."""
        sys.argv = list(self.argv)
        try:
            self.run_as_main()
        except SystemExit as request:
            if isinstance(request.code, int | None):
                return int(request.code or 0)
            print(request.code, file=sys.stderr)
            return 1
        return 0


def find_script(argv: list[str]) -> Script:
    """Finds what `python ARGV` would run, and sets `sys.path` for it."""
    path = argv[0]
    if not os.path.exists(path):
        raise LoadtuneError(f"The script {path} does not exist. Options go before its name.")
    if not path.endswith(".py") and not os.path.isfile(path):
        return Script(argv, lambda: runpy.run_path(path, run_name="__main__"))
    _set_first_path(os.path.dirname(os.path.realpath(path)))
    return Script(argv, lambda: _run_file(os.path.abspath(path)))


def find_module(argv: list[str]) -> Script:
    """Finds what `python -m ARGV` would run, and sets `sys.path` for it."""
    name = argv[0]
    _set_first_path(os.getcwd())
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise LoadtuneError(f"There is no module named {name}. Run this from the folder above it.")
    return Script(argv, lambda: runpy.run_module(name, run_name="__main__", alter_sys=True))


def print_traceback(error: BaseException) -> None:
    """Prints the script's uncaught exception as Python would, without loadtune's own frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_LAUNCHING_FILES):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _set_first_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _run_file(path: str) -> None:
    """Runs a file as `__main__`. `runpy.run_path` would not leave it for threads and `atexit`."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = types.ModuleType("__main__")
    namespace = module.__dict__
    namespace.update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)
