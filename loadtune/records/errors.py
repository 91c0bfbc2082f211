"""loadtune's exceptions, and the text and cause of any other."""

import errno

# Causes that are told from an exception, where it is caught.
NO_DESCRIPTORS = "descriptors"
LONG_SOCKET_PATH = "socket-path"
# The thread that pins batches ran out of them: pinning is ruled out, but the limit is the cure.
NO_DESCRIPTORS_TO_PIN = "pinning-descriptors"

# torch and multiprocessing pass on the system's words without its error number. The second is what
# multiprocessing says when a tensor's descriptor finds no room to arrive.
_CAUSE_BY_WORDS = {
    "Too many open files": NO_DESCRIPTORS,
    "received 0 items of ancdata": NO_DESCRIPTORS,
    "AF_UNIX path too long": LONG_SOCKET_PATH,
}
_LONGEST_LINE = 300


class LoadtuneError(Exception):
    """Bad input, or a failure in the user's own code. The message names the cause and the fix."""


class DescribedError(Exception):
    """A failure whose message is ready to be shown, with its cause as in `Trial.cause`."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of(error: BaseException) -> str | None:
    """The kind of failure, if it is one with advice of its own."""
    if isinstance(error, DescribedError) and error.cause is not None:
        return error.cause
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return NO_DESCRIPTORS
    text = str(error)
    return next((cause for words, cause in _CAUSE_BY_WORDS.items() if words in text), None)


def describe_error(error: BaseException) -> str:
    """One line for an exception, however long its message."""
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    text = f"{name}: {lines[0][:_LONGEST_LINE]}" if lines else name
    if cause_of(error) == NO_DESCRIPTORS:
        return f"{text.rstrip('.')} (out of file descriptors: see ulimit -n)"
    return text


def printable(text: str) -> str:
    """Escapes control characters, with which a name or a message could rewrite the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
