"""Replaces a library's function in a worker. The user's own process is never patched."""

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from loadtune.system.code_owners import is_users_module

Function = Callable[..., Any]
Names = dict[str, Any]


def patch(owner: Any, name: str, wrap: Callable[[Function], Function]) -> bool:
    """Replaces a module's function, or a class's method, with what `wrap` makes of it.

    Returns False, and changes nothing, if it is missing or is not the library's own: a function
    that has been patched already may do anything.
    """
    original = vars(owner).get(name)
    package = _package_of(owner)
    if original is None or not _belongs_to(package, original):
        return False
    replacement = functools.wraps(original)(wrap(original))
    setattr(owner, name, replacement)
    if isinstance(owner, ModuleType) and not name.startswith("_"):
        _rebind_imports(package, original, replacement)
    return True


def list_modules() -> None:
    """Lists the loaded modules before a fork, so that no child has to for its first patch."""
    _namespaces(len(sys.modules))


def _package_of(owner: ModuleType | type) -> str:
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return str(module).partition(".")[0]


def _belongs_to(package: str, function: object) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return True
    package_file = getattr(sys.modules.get(package), "__file__", None)
    if not isinstance(function, FunctionType) or package_file is None:
        return False
    # `functools.wraps` copies a function's module, but not the file of its code.
    return function.__code__.co_filename.startswith(
        package_file.removesuffix(f"{os.sep}__init__.py")
    )


def _rebind_imports(package: str, original: Function, replacement: Function) -> None:
    """Also replaces the names that `from library import function` has bound."""
    users, by_package = _namespaces(len(sys.modules))
    for names in users:
        names.update({key: replacement for key, value in names.items() if value is original})
    for names in by_package.get(package, ()):
        if names.get(original.__name__) is original:
            names[original.__name__] = replacement


@functools.lru_cache(maxsize=1)
def _namespaces(module_count: int) -> tuple[list[Names], dict[str, list[Names]]]:
    """The globals of the user's modules, and those of libraries by package.

    `module_count` is only the cache's key, so that an import makes it look again.
    """
    users: list[Names] = []
    by_package: dict[str, list[Names]] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType:
            continue
        package = name.partition(".")[0]
        is_script = name in ("__main__", "__mp_main__")
        if package != "loadtune" and (is_script or is_users_module(module)):
            users.append(vars(module))
        else:
            by_package.setdefault(package, []).append(vars(module))
    return users, by_package
