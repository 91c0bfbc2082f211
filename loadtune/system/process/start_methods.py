"""Whether a child process can be started here without running the user's script again."""

import ast
import linecache
import multiprocessing
import os
import sys
import threading
from multiprocessing.context import BaseContext
from types import FrameType

from loadtune.records.findings import Finding, finding
from loadtune.system import torch_internals


def start_method(context: BaseContext | str | None) -> str:
    """The start method that `context` stands for.

    Unlike `get_start_method()`, this does not fix the default for the rest of the program.
    """
    if isinstance(context, str):
        return context
    chosen = (context or multiprocessing).get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def why_no_children(method: str) -> Finding | None:
    """The finding that rules out child processes under this start method, if there is one."""
    if multiprocessing.current_process().daemon:
        return finding("daemon-process", "This is a daemon process, which cannot start workers.")
    script = script_that_children_run()
    if method == "fork" or script is None:
        return None
    if torch_internals.is_importing_main() or not _inside_guard(script):
        name = os.path.basename(script)
        return finding("no-main-guard", f"Under {method}, each worker would run {name} again.")
    return None


def script_that_children_run() -> str | None:
    """The path of the script that a spawned child imports.

    None in a notebook, the REPL and `python -m package`, whose children import none.
    """
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    path = getattr(main, "__file__", None)
    if name.rpartition(".")[2] == "__main__" or path is None:
        return None
    return None if os.path.splitext(os.path.basename(path))[0] == "ipython" else path


def _inside_guard(script: str) -> bool:
    """Whether the script is now at a line that a spawned child would skip."""
    try:
        tree = ast.parse("".join(linecache.getlines(script)))
    except (SyntaxError, ValueError):
        return False
    guards = _guarded_lines(tree)
    line = _line_of_script()
    # With no line, the script's top level has finished and left this thread running.
    return any(line is None or first <= line <= last for first, last in guards)


def _line_of_script() -> int | None:
    """The line that the script's top level is running."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    line = None
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals is vars(sys.modules["__main__"]):
            line = frame.f_lineno
        frame = frame.f_back
    return line


def _guarded_lines(tree: ast.Module) -> list[tuple[int, int]]:
    """The first and last line of each block that a spawned child skips."""
    spans = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.If):
            continue
        in_child = _value_in_child(node.test)
        if in_child is None:
            continue
        skipped = node.orelse if in_child else node.body
        if skipped:
            spans.append((skipped[0].lineno, skipped[-1].end_lineno or skipped[-1].lineno))
    return spans


def _value_in_child(test: ast.expr) -> bool | None:
    """What a test of `__name__` gives in a spawned child, or None for any other test."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return False if any(_value_in_child(part) is False for part in test.values) else None
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _value_in_child(test.operand)
        return None if inner is None else not inner
    if isinstance(test, ast.Compare) and len(test.ops) == 1:
        sides = {ast.unparse(side).strip("([{,}])") for side in (test.left, *test.comparators)}
        if sides == {"__name__", "'__main__'"}:
            return not isinstance(test.ops[0], ast.Eq | ast.In | ast.Is)
    return None
