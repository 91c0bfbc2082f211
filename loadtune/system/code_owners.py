"""Tells whose code something is: the user's, a library's or loadtune's."""

import os
import sys
import sysconfig
import types

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LOADTUNE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_loadtune(path: str) -> bool:
    return path.startswith(_LOADTUNE)


def is_library(path: str) -> bool:
    """Whether this source file belongs to Python or to an installed package."""
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path


def is_users_file(path: str) -> bool:
    return not is_library(path) and not is_loadtune(path)


def is_users_module(module: types.ModuleType) -> bool:
    path = vars(module).get("__file__")
    if not path:
        # It is built in, or was made by a library.
        return False
    return not is_library(path)


def is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return True
    path = getattr(module, "__file__", None)
    if not path:
        return False
    return not is_library(path)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
