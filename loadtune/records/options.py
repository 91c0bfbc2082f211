"""Checks for the arguments of `autotune`, the loader and the commands."""

import difflib
import math
import os
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

from loadtune.records.config import FIELD_TRAITS, whole_number
from loadtune.records.errors import LoadtuneError
from loadtune.records.finding_table import KINDS
from loadtune.records.units import size_in_bytes

ALLOW_WORDS = sorted({word for traits in FIELD_TRAITS.values() for word in traits.allowed_by})
CACHE_DIR_VARIABLE = "LOADTUNE_CACHE_DIR"


class DiskOptions(NamedTuple):
    """Where a disk cache is, as an absolute path, and the most bytes that it may take."""

    cache_dir: str
    max_disk: int | None


def allowed_levers(allow: str | Iterable[str] | None) -> tuple[str, ...]:
    """Checks `allow`, and returns its words in order, each once."""
    names = _as_list(allow)
    for name in names:
        if name not in ALLOW_WORDS:
            raise LoadtuneError(
                f"allow takes any of {', '.join(map(repr, ALLOW_WORDS))}, not {name!r}."
            )
    return tuple(lever for lever in ALLOW_WORDS if lever in names)


def ignored_codes(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    """Checks `ignore`, and returns its codes in order, each once."""
    codes = _as_list(ignore)
    for code in codes:
        if not isinstance(code, str) or code not in KINDS:
            (nearest,) = difflib.get_close_matches(str(code), KINDS, n=1, cutoff=0)
            raise LoadtuneError(
                f"ignore takes findings' codes, and {code!r} is none. Did you mean {nearest!r}?"
            )
    return tuple(sorted(code for code in KINDS if code in codes))


def _as_list(argument: object) -> list[object]:
    """The items of an argument that takes None, one item or several."""
    if argument is None:
        return []
    if isinstance(argument, Iterable) and not isinstance(argument, str):
        return list(argument)
    return [argument]


def job_length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is not None and steps is not None:
        raise LoadtuneError("Give the job's length as epochs or as steps, not both.")
    return (
        None if epochs is None else whole_number("epochs", epochs, least=1),
        None if steps is None else whole_number("steps", steps, least=1),
    )


def cache_limit(max_cache: object) -> int | None:
    return None if max_cache is None else size_in_bytes("max_cache", max_cache)


def disk_limit(max_disk: object) -> int | None:
    return None if max_disk is None else size_in_bytes("max_disk", max_disk)


def cache_folder(cache_dir: object) -> str | None:
    """The absolute path of `cache_dir`, or else of the folder that the environment names."""
    if cache_dir is None:
        cache_dir = os.environ.get(CACHE_DIR_VARIABLE) or None
    if cache_dir is None:
        return None
    path = os.fsdecode(cache_dir) if isinstance(cache_dir, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise LoadtuneError(f"cache_dir must be the path of a folder, not {cache_dir!r}.")
    return os.path.abspath(os.path.expanduser(path))


def disk_options(cache_dir: object, max_disk: object) -> DiskOptions | None:
    """Checks both arguments. None if there is to be no disk cache, as with `max_disk=0`."""
    folder = cache_folder(cache_dir)
    limit = disk_limit(max_disk)
    return None if folder is None or limit == 0 else DiskOptions(folder, limit)


def worker_limit(max_workers: object) -> int | None:
    return None if max_workers is None else whole_number("max_workers", max_workers, least=0)


def check_budget(budget: object) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise LoadtuneError(f"budget must be a number of seconds above 0, not {budget!r}.")
    return float(budget)


def check_switch(name: str, value: object) -> None:
    if value is not None and not isinstance(value, bool):
        raise LoadtuneError(f"{name} must be True, False or None, not {value!r}.")
