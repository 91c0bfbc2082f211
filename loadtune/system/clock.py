"""The clocks that loadtune reads. A simulated machine supplies its own."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol


class Clock(Protocol):
    """A stand-in for the functions of this module, which it names."""

    def perf_counter(self) -> float: ...

    def process_time(self) -> float: ...

    def thread_time(self) -> float: ...

    def queued_time(self) -> float | None: ...


_stand_in: Clock | None = None


@contextmanager
def running_on(clock: Clock) -> Iterator[None]:
    """Has loadtune read `clock`. Other code in the process keeps the system's."""
    global _stand_in
    before = _stand_in
    _stand_in = clock
    try:
        yield
    finally:
        _stand_in = before


def perf_counter() -> float:
    return time.perf_counter() if _stand_in is None else _stand_in.perf_counter()


def process_time() -> float:
    return time.process_time() if _stand_in is None else _stand_in.process_time()


def thread_time() -> float:
    return time.thread_time() if _stand_in is None else _stand_in.thread_time()


def queued_time() -> float | None:
    """How long this thread has been ready to run without a core. Only Linux tells."""
    if _stand_in is not None:
        return _stand_in.queued_time()
    path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
    with suppress(OSError, IndexError, ValueError), open(path, "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) / 1e9
    return None
