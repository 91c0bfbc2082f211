"""Why a reader stopped giving batches."""

import signal

from loadtune.records.errors import describe_error


class ReaderLost(RuntimeError):
    """A process or thread that makes batches has died or hung. `cause` is as in `Trial.cause`."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


def death_of(who: str, exit_code: int | None) -> ReaderLost:
    """A negative code is a signal, as multiprocessing gives it."""
    if exit_code is None or exit_code >= 0:
        return ReaderLost(f"{who} exited unexpectedly with code {exit_code}", "exit")
    names = {int(known): known.name for known in signal.Signals}
    name = names.get(-exit_code, f"signal {-exit_code}")
    return ReaderLost(f"{who} exited unexpectedly, killed by {name}", name)


def describe_loss(error: BaseException) -> tuple[str, str | None]:
    """One line, and the cause where that is known."""
    if isinstance(error, ReaderLost):
        return str(error), error.cause
    return describe_error(error), None
