import time

from loadtune.system.clock import running_on
from tests.helpers import tune

_SPEED = 10


class FastClock:
    """The system's clocks, sped up, so that each timing needs only a few steps."""

    def perf_counter(self):
        return _SPEED * time.perf_counter()

    def process_time(self):
        return _SPEED * time.process_time()

    def thread_time(self):
        return _SPEED * time.thread_time()

    def queued_time(self):
        return None


def tune_quickly(data, **arguments):
    """`tune` for tests of the step: it tries no workers, and its figures mean nothing."""
    arguments.setdefault("try_compile", False)
    with running_on(FastClock()):
        return tune(data, max_workers=0, budget=_SPEED * 600, **arguments)
