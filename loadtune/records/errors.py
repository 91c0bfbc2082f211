"""The one exception that loadtune raises."""


class LoadtuneError(Exception):
    """Bad input, or a failure in the user's own code. The message names the cause and the fix."""


def describe_error(error: BaseException) -> str:
    """One line for an exception, however long its message."""
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    return f"{name}: {lines[0][:300]}" if lines else name
