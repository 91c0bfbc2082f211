"""Rewrites a command that puts `loadtune run` in front of `python`, or of a launcher."""

import os
import re
from collections.abc import Sequence

_PYTHON = re.compile(r"python[\d.]*w?(\.exe)?")
# How each program is told to run a module. Any other, such as `srun`, runs a command.
_MODULE_FLAGS = {"torchrun": "-m", "accelerate": "-m", "deepspeed": "--module"}
_OTHER_LAUNCHERS = ("srun", "mpirun", "mpiexec", "horovodrun", "uv", "poetry", "conda", "env")
_LAUNCHING_MODULES = ("torch.distributed.", "accelerate.commands.", "deepspeed.launcher.")


def working_command(words: Sequence[str], options: Sequence[str]) -> list[str] | None:
    """The command that runs `words` under `loadtune run OPTIONS`, if they begin with a launcher."""
    program = os.path.basename(words[0])
    is_launcher = _module_flag(program) is not None or program in _OTHER_LAUNCHERS
    if not is_launcher:
        return None
    at = _script_position(words)
    launcher = words[:at]
    script = words[at:] or ["train.py"]
    if script[0] == "--module":
        script = ["-m", *script[1:]]
    flags = [flag for word in launcher if (flag := _module_flag(os.path.basename(word)))]
    return [*launcher, *flags[-1:], "loadtune", "run", *options, *script]


def _module_flag(program: str) -> str | None:
    return "-m" if _PYTHON.fullmatch(program) else _MODULE_FLAGS.get(program)


def _script_position(words: Sequence[str]) -> int:
    """Where the script, or the flag before its module, stands. Past the end if there is none."""
    for position, word in enumerate(words):
        following = "".join(words[position + 1 : position + 2])
        names_module = word in ("-m", "--module") and not following.startswith(_LAUNCHING_MODULES)
        if word.endswith(".py") or names_module:
            return position
    return len(words)
