"""The one exception that loadtune raises, and the user's own errors as text."""

# The system's words; and multiprocessing's, when a tensor's descriptor finds no room to arrive.
_NO_DESCRIPTORS = ("Too many open files", "received 0 items of ancdata")


class LoadtuneError(Exception):
    """Bad input, or a failure in the user's own code. The message names the cause and the fix."""


def describe_error(error: BaseException) -> str:
    """One line for an exception, however long its message."""
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    text = f"{name}: {lines[0][:300]}" if lines else name
    if lacks_descriptors(str(error)):
        return f"{text.rstrip('.')} (out of file descriptors: see ulimit -n)"
    return text


def lacks_descriptors(text: str) -> bool:
    return any(words in text for words in (*_NO_DESCRIPTORS, "out of file descriptors"))


def printable(text: str) -> str:
    """Control characters in a name or a message could rewrite the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
