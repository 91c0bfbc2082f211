"""Numbers as people read and write them."""

import math
import re
from fractions import Fraction
from numbers import Integral

from loadtune.records.errors import LoadtuneError

NOT_MEASURED = "not measured"
MEGABYTE = 10**6

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([{_PREFIXES}])(i?))?b?\s*", re.IGNORECASE)


def seconds(value: float | None) -> str:
    if value is None:
        return NOT_MEASURED
    if value >= 7200:
        return f"{value / 3600:.1f} h"
    if value >= 600:
        return f"{value / 60:.0f} min"
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        # From here on, three digits of the smaller unit would round to 1,000.
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g} {unit}"
    return f"{value * 1e6:.3g} us" if value >= 1e-7 else "<0.1 us"


def size(value: float | None) -> str:
    """A number of bytes, such as "510 MB", in the units that the size options accept."""
    if value is None:
        return NOT_MEASURED
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "KB")):
        # From here on, the smaller unit would round to 1,000.
        if value >= 0.9995 * scale:
            digits = 1 if value < 9.95 * scale else 0
            return f"{value / scale:.{digits}f} {unit}"
    return f"{value:.0f} B"


def whole_megabytes(value: float) -> int:
    """Rounds a number of bytes up to whole megabytes, so that what fitted still fits."""
    return math.ceil(value / MEGABYTE) * MEGABYTE


def size_argument(value: int) -> str | int:
    """Exactly this size, for an option: "510MB" or "1.5GB", or else the number of bytes."""
    megabytes, rest = divmod(value, MEGABYTE)
    if rest or not megabytes:
        return value
    return f"{megabytes}MB" if megabytes < 1000 else f"{megabytes / 1000:.15g}GB"


def size_code(value: int) -> str:
    """`size_argument` as Python code."""
    argument = size_argument(value)
    return f'"{argument}"' if isinstance(argument, str) else str(argument)


def size_in_bytes(name: str, value: object) -> int:
    """Checks the argument `name`: a number of bytes, or text such as "4GB" or "512 MiB"."""
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise LoadtuneError(
        f'{name} must be a whole number of bytes, 0 or more, or text such as "4GB", not {value!r}.'
    )


def rate(value: float) -> str:
    """A number with at least three digits, such as "0.512", "64.0" or "12,300"."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def percent(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.0%}"


def count(number: float, noun: str, plural: str | None = None) -> str:
    """A number with its noun, such as "1 worker" or "2,000 batches"."""
    shown = f"{number:,.0f}" if number == int(number) else f"{number:.3g}"
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{shown} {noun}"
