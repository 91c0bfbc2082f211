"""Has workers give way before the script runs out of file descriptors."""

import math

from loadtune.live.guards.context import GuardContext
from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, batches_in_flight
from loadtune.records.findings import Hazard, finding, stay_in_process
from loadtune.system import limits
from loadtune.system.clock import perf_counter

# Rule of thumb: the share of the loop's time that counting the open descriptors may take.
_COUNTING_SHARE = 0.005
# Beside those in flight: the batch in the loop's hand, the one before, and two until workers stop.
_EXTRA_BATCHES = 4


class DescriptorGuard(ReaderHook):
    """Counts the free descriptors now and then, and reports a hazard when they run low.

    Workers that the user asked for give way only where the loop keeps their tensors.
    """

    def __init__(self, context: GuardContext, config: Config, is_asked_for: bool) -> None:
        self._context = context
        self._config = config
        self._is_asked_for = is_asked_for
        self._tensors_hold_descriptors = limits.tensors_hold_descriptors()
        self._next_count = 0.0
        # How many more tensors may arrive before the next count.
        self._allowance = 0.0

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        # The tensors of added workers are copied out of shared memory if the loop keeps them.
        can_pile_up = self._is_asked_for and self._tensors_hold_descriptors
        tensors = len(fetched.tensors) if can_pile_up else 0
        self._allowance -= tensors
        is_due = self._allowance < 0 or perf_counter() > self._next_count
        if is_due and (tensors or not self._is_asked_for):
            self._count(tensors)
        return Action.CONTINUE

    def _count(self, tensors: int) -> None:
        began = perf_counter()
        free = limits.descriptors_free()
        self._next_count = began + (perf_counter() - began) / _COUNTING_SHARE
        held = tensors * (batches_in_flight(self._config) + _EXTRA_BATCHES)
        needed = limits.descriptors_needed(self._config.num_workers, held, are_running=True)
        if free is None or free < needed:
            self._next_count = math.inf
            self._allowance = math.inf
        else:
            self._allowance = (free - needed) / 2
        if free is not None and free < needed:
            self._context.report(self._hazard(free))

    def _hazard(self, free: int) -> Hazard:
        if self._is_asked_for:
            message = f"Only {free} file descriptors were left, and each tensor kept holds one."
            return Hazard(finding("descriptor-limit", message, free=free), max_workers=0)
        message = f"Only {free} file descriptors were left for the script."
        return stay_in_process(finding("descriptor-limit", message, free=free))
