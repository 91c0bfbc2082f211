"""How reading fails: an exception that can travel between processes, or a reader that is lost."""

import contextlib
import pickle
import signal
import traceback
from dataclasses import dataclass
from typing import Any

from loadtune.records.errors import DescribedError, LoadtuneError, cause_of, describe_error


class RemoteTraceback(Exception):
    """Shows where, in another process, the exception was raised."""


@dataclass(frozen=True)
class Failure:
    """An exception, with what was being done. It pickles even where the exception would not."""

    error: BaseException
    doing: str
    remote_traceback: str = ""

    def __str__(self) -> str:
        return f"{self.doing} raised {describe_error(self.error)}"

    def exception(self) -> BaseException:
        """The exception to raise, with the other process's traceback as its cause."""
        if self.remote_traceback:
            self.error.__cause__ = RemoteTraceback(f"\n{self.remote_traceback}")
        return self.error

    def as_loadtune_error(self) -> LoadtuneError:
        text = str(self)
        error = LoadtuneError(f"{text[0].upper()}{text[1:].rstrip('.')}. Fix that and try again.")
        error.__cause__ = self.exception()
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        text = self.remote_traceback
        if not text:
            text = "".join(traceback.format_exception(self.error))
        kind = type(self.error)
        words = (str(self.error),)
        # Many exceptions have a constructor that pickle cannot call; the type must still arrive.
        for attempt in (
            self.error,
            (kind, self.error.args, vars(self.error)),
            *((base, words, {}) for base in kind.__mro__ if issubclass(base, BaseException)),
        ):
            with contextlib.suppress(Exception):
                blob = pickle.dumps(attempt)
                _unpickle_failure(blob, self.doing, text)
                break
        return _unpickle_failure, (blob, self.doing, text)


def _unpickle_failure(blob: bytes, doing: str, text: str) -> Failure:
    error = pickle.loads(blob)
    if isinstance(error, tuple):
        kind, args, state = error
        error = kind.__new__(kind)
        error.args = args
        vars(error).update(state)
    return Failure(error, doing, text)


class ReaderLost(DescribedError, RuntimeError):
    """A process or thread that makes batches has died or hung. `cause` is as in `Trial.cause`."""


def death_of(who: str, exit_code: int | None) -> ReaderLost:
    """The error for a process that has ended. A negative code is a signal."""
    if exit_code is None or exit_code >= 0:
        return ReaderLost(f"{who} exited unexpectedly with code {exit_code}", "exit")
    names = {int(known): known.name for known in signal.Signals}
    name = names.get(-exit_code, f"signal {-exit_code}")
    return ReaderLost(f"{who} exited unexpectedly, killed by {name}", name)


def describe_loss(error: BaseException) -> tuple[str, str | None]:
    """Describes the failure of a reader in one line, and gives its cause where that is known."""
    text = str(error) if isinstance(error, ReaderLost) else describe_error(error)
    return text, cause_of(error)
