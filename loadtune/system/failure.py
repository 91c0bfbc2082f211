"""An exception that can travel between processes."""

import pickle
import traceback
from dataclasses import dataclass, replace
from typing import Any

from loadtune.records.errors import LoadtuneError, describe_error


class RemoteTraceback(Exception):
    """Shows where, in another process, the exception was raised."""


@dataclass(frozen=True)
class Failure:
    error: BaseException
    doing: str
    remote_traceback: str = ""

    def __str__(self) -> str:
        return f"{self.doing} raised {describe_error(self.error)}"

    def exception(self) -> BaseException:
        if self.remote_traceback:
            self.error.__cause__ = RemoteTraceback(f"\n{self.remote_traceback}")
        return self.error

    def as_loadtune_error(self) -> LoadtuneError:
        text = str(self)
        error = LoadtuneError(f"{text[0].upper()}{text[1:].rstrip('.')}. Fix that and tune again.")
        error.__cause__ = self.exception()
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        text = self.remote_traceback or "".join(traceback.format_exception(self.error))
        kind, words = type(self.error), (str(self.error),)
        # Many exceptions have a constructor that pickle cannot call; the type must still arrive.
        for attempt in (
            (_as_is, (self.error,)),
            (_rebuild, (kind, self.error.args, vars(self.error))),
            (_rebuild, (kind, words, {})),
            *((_rebuild, (base, words, {})) for base in kind.__mro__[1:-1]),
        ):
            try:
                blob = pickle.dumps(attempt)
                _open(blob, self.doing, text)
            except Exception:
                continue
            return _open, (blob, self.doing, text)
        return replace(self, error=RuntimeError(describe_error(self.error))).__reduce__()


def _as_is(error: BaseException) -> BaseException:
    return error


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _open(blob: bytes, doing: str, text: str) -> Failure:
    build, arguments = pickle.loads(blob)
    return Failure(build(*arguments), doing, text)
