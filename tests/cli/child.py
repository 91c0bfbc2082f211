"""Runs a command in a child process, for those that patch or limit the process that they run in.

Where children are forked, it has torch loaded already, which saves seconds over a new interpreter.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import psutil

from loadtune.cli.main import main

_TIMEOUT_SECONDS = 280


@contextlib.contextmanager
def started(*arguments, folder, cwd=None):
    """Starts `loadtune ARGUMENTS`, which prints to `stdout` and `stderr` in `folder`."""
    arguments = [str(argument) for argument in arguments]
    child = multiprocessing.Process(target=_main, args=(arguments, folder, cwd))
    child.start()
    try:
        yield child
    finally:
        kill(child)


def kill(child):
    """Ends the child by SIGKILL, and then the workers that would outlive it."""
    if child.is_alive():
        workers = psutil.Process(child.pid).children(recursive=True)
        child.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
    child.join()


def run_command(*arguments, cwd=None):
    """Runs `loadtune ARGUMENTS` to its end, and returns what `subprocess.run` would."""
    with tempfile.TemporaryDirectory() as folder:
        with started(*arguments, folder=folder, cwd=cwd) as child:
            child.join(_TIMEOUT_SECONDS)
        printed = (Path(folder, name).read_text("utf-8") for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, child.exitcode, *printed)


def _main(arguments, folder, cwd):
    sys.stdout = _redirect(1, Path(folder, "stdout"))
    sys.stderr = _redirect(2, Path(folder, "stderr"))
    # pytest would keep warnings to itself.
    warnings.resetwarnings()
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("ignore", ResourceWarning)
    warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
    if cwd is not None:
        os.chdir(cwd)
    sys.exit(main(arguments))


def _redirect(descriptor, path):
    with open(path, "wb") as file:
        os.dup2(file.fileno(), descriptor)
    return open(descriptor, "w", buffering=1, encoding="utf-8", closefd=False)
