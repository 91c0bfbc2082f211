"""A run in slices: its waiting, CPU time and GPU time. It has no thread, and is cut at batches."""

import time
from contextlib import ExitStack, suppress
from itertools import zip_longest

from loadtune.measure import usage
from loadtune.measure.step_timeline import StepTimeline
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
# Listing the processes takes milliseconds. At first, it may have one part in this many of the run.
_THRIFT = 100
# About as many as a chart can show.
_MOST_SLICES = 240
# Steps with work queued for this share of their time had no gaps worth the name.
_FULL = 0.9
# The loop may start to use the GPU only in its first steps.
_FIRST_STEPS = 3


class Timeline:
    """`cpu` is the process's CPU time at the clock's start."""

    def __init__(self, clock: WallClock, cpu: float) -> None:
        self._clock = clock
        self._steps = StepTimeline()
        self._opened = ExitStack()
        # It stays open, like the run, until the process ends.
        self._nvml: Nvml | None = None
        self._slices: list[Slice] = []
        self._due = self._may_turn = clock.began + _SHORTEST_SECONDS
        # Seconds, CPU, the GPU's steps and the full ones among them; and each loader's waiting.
        self._before = (0.0, cpu, 0.0, 0.0)
        self._waited = list[float]()
        self._had_gpu = False
        self._batches = 0

    def step_begins(self) -> None:
        if self._batches <= _FIRST_STEPS:
            self._batches += 1
            self._find_gpu()
        self._steps.step_begins()

    def step_ended(self, seconds: float) -> None:
        self._steps.step_ended(seconds)

    def cut_if_due(self, now: float, *, at_turn: bool = False) -> None:
        """A turn from one loader to another is worth an early cut, to set validation apart."""
        if now > self._due or (at_turn and now > self._may_turn):
            # With no descriptor free, the system cannot be asked. The slice goes on.
            with suppress(OSError):
                self._cut()

    def _cut(self) -> None:
        began = perf_counter()
        latest, self._before, self._waited = self._open_slice()
        cost = perf_counter() - began
        self._slices = thinned(_with(self._slices, latest))
        self._find_gpu()
        self._had_gpu = self._steps.device is not None
        shortest = _SHORTEST_ON_GPU if self._had_gpu else _SHORTEST_SECONDS
        usual = min(_LONGEST_SECONDS, self._before[0] / _MOST_SLICES)
        self._due = perf_counter() + max(shortest, usual, _THRIFT * cost)
        self._may_turn = max(self._may_turn, began - _LONGEST_SECONDS) + _THRIFT * cost

    def slices(self) -> list[Slice]:
        """Up to now. It calls nothing on a GPU, whose queue may be stuck."""
        return _with(self._slices, self._open_slice()[0])

    def _find_gpu(self) -> None:
        if self._steps.device is None and (device := devices.gpu_in_use()) is not None:
            self._steps.device, self._nvml = device, self._opened.enter_context(open_nvml(device))

    def _open_slice(self) -> tuple[Slice, tuple[float, float, float, float], list[float]]:
        totals = self._clock.totals()
        steps = self._steps
        now = totals.seconds, usage.tree_cpu_seconds(), steps.all_seconds, steps.full_seconds
        seconds, cpu, on_gpu, full = (
            max(0.0, b - a) for a, b in zip(self._before, now, strict=True)
        )
        waited = [account.waiting for account in totals.accounts]
        pairs = zip_longest(self._waited, waited, fillvalue=0.0)
        busy = on_gpu if on_gpu and full >= _FULL * on_gpu else None
        if self._had_gpu and self._nvml is not None:
            share = self._nvml.busy_share(time.time() - seconds, time.time())
            busy = busy if share is None else share * seconds
        latest = Slice(
            seconds=seconds,
            waiting=tuple(max(0.0, b - a) for a, b in pairs),
            cpu=cpu,
            gpu_steps=None if steps.device is None else on_gpu,
            gpu_busy=busy,
        )
        return latest, now, waited


def _with(slices: list[Slice], latest: Slice) -> list[Slice]:
    """A few ticks of the CPU clock would give a wild load."""
    if slices and latest.seconds < _SHORTEST_SECONDS / 2:
        return [*slices[:-1], joined(slices[-1], latest)]
    return [*slices, latest]


def thinned(slices: list[Slice]) -> list[Slice]:
    """Joins the shortest neighbours, so that a week's run takes no more room than a minute's."""
    if len(slices) <= _MOST_SLICES:
        return slices
    at = min(range(len(slices) - 1), key=lambda at: slices[at].seconds + slices[at + 1].seconds)
    return [*slices[:at], joined(*slices[at : at + 2]), *slices[at + 2 :]]


def joined(one: Slice, other: Slice) -> Slice:
    seconds = one.seconds + other.seconds

    def total(name: str) -> float | None:
        """A figure for most of the time stands for all of it."""
        known = [part for part in (one, other) if getattr(part, name) is not None]
        covered = sum(part.seconds for part in known)
        if not covered or covered < seconds / 2:
            return None
        return sum(getattr(part, name) for part in known) * seconds / covered

    waiting = tuple(map(sum, zip_longest(one.waiting, other.waiting, fillvalue=0.0)))
    steps = [part.gpu_steps for part in (one, other) if part.gpu_steps is not None]
    return Slice(
        seconds=seconds,
        waiting=waiting,
        cpu=total("cpu"),
        gpu_steps=sum(steps) if steps else None,
        gpu_busy=total("gpu_busy"),
    )
