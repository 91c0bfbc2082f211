"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Callable

from loadtune.records.errors import LoadtuneError

Program = Callable[[], object]


def find_script(path: str) -> Program:
    if not os.path.exists(path):
        raise LoadtuneError(f"The script {path} does not exist. Options go before its name.")
    if not path.endswith(".py") and not os.path.isfile(path):
        return lambda: runpy.run_path(path, run_name="__main__")
    _set_first_path(os.path.dirname(os.path.realpath(path)))
    return lambda: _run_file(os.path.abspath(path))


def find_module(name: str) -> Program:
    _set_first_path(os.getcwd())
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise LoadtuneError(f"There is no module named {name}. Run this from the folder above it.")
    return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def execute(program: Program, arguments: list[str]) -> int:
    """Returns the exit code. Exceptions but SystemExit pass through."""
    sys.argv = list(arguments)
    try:
        program()
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return int(request.code or 0)
        print(request.code, file=sys.stderr)
        return 1
    return 0


def print_as_python_would(error: BaseException) -> None:
    """Without the frames that lead from loadtune to the script."""
    trace = error.__traceback__
    own = (os.path.dirname(__file__), runpy.__file__, "<frozen runpy>")
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(own):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _set_first_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _run_file(path: str) -> None:
    """Unlike `runpy.run_path`, this leaves the module in place for threads and `atexit`."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
