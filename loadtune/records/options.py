"""Checks for the arguments that `autotune` and the loader share."""

from collections.abc import Iterable

from loadtune.records.config import whole_number
from loadtune.records.errors import LoadtuneError

LEVERS = ("persistent_workers", "threads")


def allowed_levers(allow: str | Iterable[str] | None) -> tuple[str, ...]:
    if allow is None:
        return ()
    names = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    for name in names:
        if name not in LEVERS:
            raise LoadtuneError(f"allow takes 'persistent_workers' and 'threads', not {name!r}.")
    return tuple(lever for lever in LEVERS if lever in names)


def job_length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if epochs is not None and steps is not None:
        raise LoadtuneError("Give the job's length as epochs or as steps, not both.")
    return (
        None if epochs is None else whole_number("epochs", epochs, least=1),
        None if steps is None else whole_number("steps", steps, least=1),
    )
