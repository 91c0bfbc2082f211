"""Checks for the arguments of `autotune`, the loader and the commands."""

import difflib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from loadtune.records.config import ABOUT, whole_number
from loadtune.records.errors import LoadtuneError
from loadtune.records.finding_table import KINDS

LEVERS = sorted({word for about in ABOUT.values() for word in about.allowed_by})


def allowed_levers(allow: str | Iterable[str] | None) -> tuple[str, ...]:
    if allow is None:
        return ()
    names = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    for name in names:
        if name not in LEVERS:
            raise LoadtuneError(f"allow takes any of {', '.join(map(repr, LEVERS))}, not {name!r}.")
    return tuple(lever for lever in LEVERS if lever in names)


def ignored_codes(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    is_many = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    codes: list[Any] = [] if ignore is None else list(ignore) if is_many else [ignore]
    for code in codes:
        if not isinstance(code, str) or code not in KINDS:
            (nearest,) = difflib.get_close_matches(str(code), KINDS, n=1, cutoff=0)
            raise LoadtuneError(
                f"ignore takes findings' codes, and {code!r} is none. Did you mean {nearest!r}?"
            )
    return tuple(sorted(set(codes)))


def job_length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is not None and steps is not None:
        raise LoadtuneError("Give the job's length as epochs or as steps, not both.")
    return (
        None if epochs is None else whole_number("epochs", epochs, least=1),
        None if steps is None else whole_number("steps", steps, least=1),
    )


def cache_limit(max_cache: Any) -> int | None:
    return None if max_cache is None else whole_number("max_cache", max_cache, least=0)


def worker_limit(max_workers: Any) -> int | None:
    return None if max_workers is None else whole_number("max_workers", max_workers, least=0)


def check_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise LoadtuneError(f"budget must be a number of seconds above 0, not {budget!r}.")
    return float(budget)


def check_switch(name: str, value: Any) -> None:
    if value is not None and not isinstance(value, bool):
        raise LoadtuneError(f"{name} must be True, False or None, not {value!r}.")
