"""Numbers as people read them."""

NOT_MEASURED = "not measured"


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
    if value is None:
        return NOT_MEASURED
    for scale, unit in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if value >= scale:
            digits = 1 if value < 10 * scale else 0
            return f"{value / scale:.{digits}f} {unit}"
    return f"{value:.0f} B"


def percent(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.0%}"


def count(number: float, noun: str, plural: str | None = None) -> str:
    """A number with its noun, such as "1 worker" or "2,000 batches"."""
    shown = f"{number:,.0f}" if number == int(number) else f"{number:.3g}"
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{shown} {noun}"
