"""The one exception that loadtune raises, and the user's own errors as text."""


class LoadtuneError(Exception):
    """Bad input, or a failure in the user's own code. The message names the cause and the fix."""


def describe_error(error: BaseException) -> str:
    """One line for an exception, however long its message."""
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    return f"{name}: {lines[0][:300]}" if lines else name


def printable(text: str) -> str:
    """Control characters in a name or a message could rewrite the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
