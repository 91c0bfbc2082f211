"""What a loader needs to know of Accelerate, which loadtune never imports."""

import sys


def is_reading_attribute() -> bool:
    """Whether it is Accelerate that has called the property that calls this.

    `Accelerator.prepare` copies a loader's stock attributes into a loader of its own, and drops the
    first without a word. Reading them is the only sign that it gives.
    """
    return sys._getframe(2).f_globals.get("__name__", "").startswith("accelerate.")
