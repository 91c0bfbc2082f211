"""The one meter: for trials, the live loader and `loadtune run`."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.records.config import Config
from loadtune.system.clock import process_time, thread_time
from loadtune.system.stopwatch import Cost


@dataclass(slots=True)
class Timing:
    """One batch: the loop's wait for it, of which `receive` was CPU time, and the loop's step."""

    config: Config
    cost: Cost
    wait: float
    receive: float
    step: float = 0.0
    step_cpu: float = 0.0
    # How much earlier work a device may have had to finish in this step. None where unknown.
    queued: float | None = None


class Meter(Stage):
    """Times a loop. Time in the transport is waiting; time outside, with the copy, is the step.

    It runs from when it is made, so the first wait takes in the readers' start.
    """

    def __init__(
        self, clock: Callable[[], float], on_arrival: Callable[[FetchedBatch, Timing], None]
    ) -> None:
        self._clock = clock
        self._on_arrival = on_arrival
        self._arrived: deque[Timing] = deque()
        self._left = clock()
        self._cpu = 0.0
        self._step = 0.0
        # Waiting that belongs to no batch yet.
        self._waited = 0.0
        # A CPU clock is a system call, which only a batch from a worker is worth.
        self._receives = True
        self.delivered = 0

    def around(self, transport: Stage) -> Stage:
        """Puts this meter round `transport`, and returns it."""
        self.upstream = transport
        self._waited = self.skip()
        # The time that starting the readers took.
        self.opening = self._waited
        return self

    def __next__(self) -> FetchedBatch:
        asked = self._clock()
        thread = thread_time() if self._receives else None
        self._step += asked - self._left
        try:
            fetched = next(self.upstream)
        finally:
            self._left = self._clock()
            self._waited += max(0.0, self._left - asked)
        self.delivered += 1
        if fetched.failure is None:
            receive = 0.0 if thread is None else thread_time() - thread
            timing = Timing(fetched.config, fetched.cost, self._waited, receive)
            self._arrived.append(timing)
            self._on_arrival(fetched, timing)
        self._waited = 0.0
        self._receives = fetched.config.num_workers > 0
        self._cpu = process_time()
        self.skip()
        return fetched

    def lap(self) -> Timing | None:
        """Ends the step on the oldest batch that has arrived."""
        if not self._arrived:
            return None
        timing = self._arrived.popleft()
        now = self._clock()
        cpu = process_time()
        timing.step = self._step + now - self._left
        timing.step_cpu = cpu - self._cpu
        self._step = 0.0
        self._left = now
        self._cpu = cpu
        return timing

    def skip(self) -> float:
        """Leaves out the time since the last lap or arrival, and returns it."""
        left = self._left
        self._left = self._clock()
        return self._left - left

    def close(self) -> None:
        self.skip()
        self.upstream.close()
        self._waited += self.skip()

    @property
    def closing(self) -> float:
        """Waiting that no lap has told of: for the epoch's end, and for a batch with no step."""
        return self._waited + sum(timing.wait for timing in self._arrived)
