"""Cuts a run into slices, each with its waiting, CPU time and GPU time."""

import time
from contextlib import ExitStack, suppress
from itertools import pairwise, zip_longest
from typing import NamedTuple

from loadtune.measure import usage
from loadtune.measure.gpu_steps import GpuStepTimer
from loadtune.records.run import Slice
from loadtune.run.wall_clock import WallClock
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import Nvml, open_nvml
from loadtune.system.clock import perf_counter

# Several ticks of the CPU clock; and several of the GPU driver's samples, which are 0.2 s apart.
_SHORTEST_SECONDS = 0.25
_SHORTEST_ON_GPU = 1.0
# The driver keeps its samples for only a few times this.
_LONGEST_SECONDS = 5.0
# A cut lists the processes, which takes milliseconds. A slice is at least this many times as long.
_SECONDS_PER_COST = 100
# About as many as a chart can show.
_MOST_SLICES = 240
# Steps with work queued for this share of their time had no gaps worth the name.
_FULL_SHARE = 0.9
# The loop may start to use the GPU only in its first steps.
_FIRST_STEPS = 3


class _RunCounters(NamedTuple):
    """Seconds since the run began. A slice is the difference between two of these."""

    seconds: float = 0.0
    cpu: float = 0.0
    # Steps on the GPU's clock, and those of them with work queued throughout.
    gpu_steps: float = 0.0
    gpu_full: float = 0.0
    # For each loader.
    waiting: tuple[float, ...] = ()


class Timeline:
    """Keeps a run's slices. It has no thread of its own, so it cuts only at batches.

    `cpu_at_start` is the process's CPU time when `clock` began.
    """

    def __init__(self, clock: WallClock, cpu_at_start: float) -> None:
        self._clock = clock
        self._gpu_timer = GpuStepTimer()
        # It is never closed: NVML is needed until the process ends.
        self._open_contexts = ExitStack()
        self._nvml: Nvml | None = None
        self._slices: list[Slice] = []
        self._next_cut = clock.began + _SHORTEST_SECONDS
        self._next_early_cut = self._next_cut
        self._at_last_cut = _RunCounters(cpu=cpu_at_start)
        self._had_gpu_at_last_cut = False
        self._first_steps = 0

    def step_begins(self) -> None:
        if self._first_steps <= _FIRST_STEPS:
            self._first_steps += 1
            self._find_gpu()
        self._gpu_timer.step_begins()

    def step_ended(self, seconds: float) -> None:
        self._gpu_timer.step_ended(seconds)

    def cut_if_due(self, now: float, *, is_other_loader: bool = False) -> None:
        """Ends the open slice if it is long enough; for another loader sooner, to set it apart."""
        if now > self._next_cut or (is_other_loader and now > self._next_early_cut):
            # With no descriptor free, the system cannot be asked. The slice goes on.
            with suppress(OSError):
                self._cut()

    def slices(self) -> list[Slice]:
        """Returns the slices up to now. It queues nothing on a GPU, which may be stuck."""
        return _appended(self._slices, self._slice_until(self._read_counters()))

    def _cut(self) -> None:
        began = perf_counter()
        counters = self._read_counters()
        latest = self._slice_until(counters)
        self._at_last_cut = counters
        interval_for_cost = _SECONDS_PER_COST * (perf_counter() - began)
        self._slices = thinned(_appended(self._slices, latest))
        self._find_gpu()
        self._had_gpu_at_last_cut = self._gpu_timer.device is not None
        shortest = _SHORTEST_ON_GPU if self._had_gpu_at_last_cut else _SHORTEST_SECONDS
        usual = min(_LONGEST_SECONDS, counters.seconds / _MOST_SLICES)
        self._next_cut = perf_counter() + max(shortest, usual, interval_for_cost)
        # Early cuts may use what the last few seconds have left of that allowance.
        unused_since = max(self._next_early_cut, began - _LONGEST_SECONDS)
        self._next_early_cut = unused_since + interval_for_cost

    def _find_gpu(self) -> None:
        if self._gpu_timer.device is not None:
            return
        device = devices.gpu_in_use()
        if device is not None:
            self._nvml = self._open_contexts.enter_context(open_nvml(device))
            self._gpu_timer.device = device

    def _read_counters(self) -> _RunCounters:
        totals = self._clock.totals()
        return _RunCounters(
            seconds=totals.seconds,
            cpu=usage.tree_cpu_seconds(),
            gpu_steps=self._gpu_timer.all_seconds,
            gpu_full=self._gpu_timer.full_seconds,
            waiting=tuple(account.waiting for account in totals.accounts),
        )

    def _slice_until(self, end: _RunCounters) -> Slice:
        """Returns the slice from the last cut until `end`."""
        start = self._at_last_cut
        seconds = max(0.0, end.seconds - start.seconds)
        gpu_steps = end.gpu_steps - start.gpu_steps
        waiting = zip_longest(start.waiting, end.waiting, fillvalue=0.0)
        return Slice(
            seconds=seconds,
            waiting=tuple(max(0.0, after - before) for before, after in waiting),
            cpu=max(0.0, end.cpu - start.cpu),
            gpu_steps=None if self._gpu_timer.device is None else max(0.0, gpu_steps),
            gpu_busy=self._gpu_busy(seconds, gpu_steps, end.gpu_full - start.gpu_full),
        )

    def _gpu_busy(self, seconds: float, gpu_steps: float, gpu_full: float) -> float | None:
        """Returns how long the GPU ran kernels in the last `seconds`, if that can be told."""
        if self._had_gpu_at_last_cut and self._nvml is not None:
            share = self._nvml.busy_share(time.time() - seconds, time.time())
            if share is not None:
                return share * seconds
        if gpu_steps > 0 and gpu_full >= _FULL_SHARE * gpu_steps:
            return gpu_steps
        return None


def thinned(slices: list[Slice]) -> list[Slice]:
    """Joins the shortest neighbours, so that a week's run takes no more room than a minute's."""
    if len(slices) <= _MOST_SLICES:
        return slices
    lengths = [one.seconds + other.seconds for one, other in pairwise(slices)]
    at = lengths.index(min(lengths))
    return [*slices[:at], _joined(slices[at], slices[at + 1]), *slices[at + 2 :]]


def _appended(slices: list[Slice], latest: Slice) -> list[Slice]:
    """Adds a slice. A very short one joins the last: a few CPU ticks would give a wild load."""
    if slices and latest.seconds < _SHORTEST_SECONDS / 2:
        return [*slices[:-1], _joined(slices[-1], latest)]
    return [*slices, latest]


def _joined(one: Slice, other: Slice) -> Slice:
    parts = (one, other)
    waiting = zip_longest(one.waiting, other.waiting, fillvalue=0.0)
    gpu_steps = [part.gpu_steps for part in parts if part.gpu_steps is not None]
    return Slice(
        seconds=one.seconds + other.seconds,
        waiting=tuple(map(sum, waiting)),
        cpu=_extrapolated_sum([(part.seconds, part.cpu) for part in parts]),
        gpu_steps=sum(gpu_steps) if gpu_steps else None,
        gpu_busy=_extrapolated_sum([(part.seconds, part.gpu_busy) for part in parts]),
    )


def _extrapolated_sum(parts: list[tuple[float, float | None]]) -> float | None:
    """Sums a figure over (seconds, figure) pairs. One known for most of the time stands for all."""
    total = sum(seconds for seconds, _ in parts)
    covered = sum(seconds for seconds, figure in parts if figure is not None)
    if not covered or covered < total / 2:
        return None
    return sum(figure for _, figure in parts if figure is not None) * total / covered
