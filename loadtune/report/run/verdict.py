"""Works out where a script's time went, and which loader to change first."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.config import DEFAULT_PREFETCH, in_workers, is_stock, loader_kwargs
from loadtune.records.findings import Finding
from loadtune.records.record import Record
from loadtune.records.run import LoaderTime, RankTime, Run
from loadtune.report import wording

# Of the time in the loops. A smaller gain is not worth an edit, nor a smaller wait a paragraph.
_WORTH_AN_EDIT = 0.02
_WORTH_A_PARAGRAPH = 0.1
# A rank that waits for this much more of its time than the others do is beyond their noise.
_HOLDS_BACK = 0.1
_TUNING_HINTS = ("tune-would-help", "cache-would-help")


@dataclass(frozen=True)
class RankedLoader:
    """One loader in its run. `index` is into the run's loaders, and `gain` is predicted seconds."""

    index: int
    name: str
    record: Record
    time: LoaderTime
    gain: float
    # Whether it deserves more than one line.
    matters: bool

    @property
    def loop_seconds(self) -> float:
        return self.time.waiting_seconds + self.time.step_seconds

    @property
    def tuning_hints(self) -> dict[str, Finding]:
        """The predictions of what `--tune` would gain for a watched loader, by their codes."""
        record = self.record
        if record.mode != "watch" or wording.errors(record):
            return {}
        return {item.code: item for item in record.findings if item.code in _TUNING_HINTS}

    @property
    def tune_gain(self) -> float:
        """How many times as fast `--tune` is predicted to make a watched loader's loop."""
        return self._hinted_gain("tune-would-help")

    @property
    def cache_gain(self) -> float:
        """The same for allowing the sample cache, on top of that."""
        return self._hinted_gain("cache-would-help")

    @property
    def changes(self) -> list[tuple[str, object, object]]:
        """Each keyword to change, with its present value and the new one."""
        record = self.record
        prefix = "dataloader_" if self.time.maker == "trainer" else ""
        now = loader_kwargs(record.baseline)
        chosen = record.best if has_moved(record) else record.stock
        then = loader_kwargs(chosen.config)
        if then["num_workers"]:
            # torch fills this in for workers.
            now["prefetch_factor"] = now["prefetch_factor"] or DEFAULT_PREFETCH
        elif now["prefetch_factor"] == DEFAULT_PREFETCH:
            del then["prefetch_factor"]
        return [(prefix + name, now[name], new) for name, new in then.items() if new != now[name]]

    def _hinted_gain(self, code: str) -> float:
        hint = self.tuning_hints.get(code)
        return 1.0 if hint is None else max(1.0, hint.numbers.get("gain", 1.0))


class GpuTime(NamedTuple):
    """The shares of the loops' time that the GPU waits for data, is busy, or awaits launches."""

    data: float
    busy: float | None
    launches: float | None


def ranked(records: Sequence[Record], run: Run) -> list[RankedLoader]:
    """The loaders in the order of the report: those with bugs, then by gain, then by wait."""
    looping = run.waiting_seconds + run.step_seconds
    loaders = []
    every = zip(names(records, run), records, run.loaders, strict=True)
    for index, (name, record, time) in enumerate(every):
        gain = _gain(record, time)
        if gain <= _WORTH_AN_EDIT * looping:
            gain = 0.0
        is_slow = time.waiting_seconds > _WORTH_A_PARAGRAPH * looping
        is_long = time.waiting_seconds + time.step_seconds > _WORTH_A_PARAGRAPH * looping
        is_tuned = is_long and has_moved(record)
        matters = bool(gain or wording.errors(record) or is_tuned or is_slow)
        loaders.append(RankedLoader(index, name, record, time, gain, matters))
    return sorted(
        loaders,
        key=lambda each: (not wording.errors(each.record), -each.gain, -each.time.waiting_seconds),
    )


def has_moved(record: Record) -> bool:
    """Whether the loader has changed its own settings, as it can under `--tune`."""
    if wording.tunes_itself(record):
        return record.best.config != record.baseline
    return record.mode == "live" and bool(in_workers(record.best.config))


def _gain(record: Record, time: LoaderTime) -> float:
    """The seconds that the advice would have saved. A loader that tuned itself has had its gain."""
    best = record.best
    is_advice = record.mode == "watch" or record.work.iterable
    if not (is_advice and best.speedup and best.job_seconds and is_stock(best.config)):
        return 0.0
    share = time.batches / record.work.total_batches
    return max(0.0, min(time.waiting_seconds, (best.speedup - 1) * best.job_seconds * share))


def names(records: Sequence[Record], run: Run) -> list[str]:
    """A name for each loader: its line, and where several share that, what tells them apart."""
    found = [record.work.origin or "an unknown line" for record in records]
    callers = [f" from {time.called_from}" if time.called_from else "" for time in run.loaders]
    lengths = [record.work.samples for record in records]
    sizes = [f" ({units.count(length, 'sample')})" if length else "" for length in lengths]
    numbers = [f" (no. {index + 1})" for index in range(len(found))]
    for suffixes in (callers, sizes, numbers):
        pairs = list(zip(found, suffixes, strict=True))
        variants = Counter(name for name, _ in set(pairs))
        found = [name + suffix if variants[name] > 1 else name for name, suffix in pairs]
    return found


def best_change(records: Sequence[Record], run: Run) -> str | None:
    """The edit with the most to gain, in a few words."""
    first = next((loader for loader in ranked(records, run) if loader.gain), None)
    if first is None:
        return None
    settings = ", ".join(f"{name}={new}" for name, _, new in first.changes)
    return f"{settings} at {first.name}"


def gpu_time(run: Run) -> GpuTime | None:
    """Splits the GPU's time, if it was measured.

    Outside a step the device waits for data. Inside one it is busy, or waits for launches.
    """
    timed = [part for part in run.timeline if part.gpu_steps is not None]
    looping = run.waiting_seconds + run.step_seconds
    stepping = sum(part.gpu_steps or 0.0 for part in timed)
    if not looping or not stepping:
        return None
    share = min(1.0, stepping / looping)
    known = [p for p in timed if p.gpu_busy is not None]
    covered = sum(part.gpu_steps or 0.0 for part in known)
    if covered < stepping / 2:
        return GpuTime(1 - share, None, None)
    busy = share * sum(min(p.gpu_busy or 0.0, p.gpu_steps or 0.0) for p in known) / covered
    return GpuTime(1 - share, busy, max(0.0, share - busy))


def laggards(run: Run) -> list[RankTime]:
    """The ranks that wait for data while the others wait for them, the worst first.

    To the others that is part of their step, so only a wait for data can tell the ranks apart.
    """
    peers = [peer for peer in run.peers if peer.waiting_seconds + peer.step_seconds]
    shares = {p: p.waiting_seconds / (p.waiting_seconds + p.step_seconds) for p in peers}
    usual = statistics.median_low(shares.values()) if peers else 0.0
    late = (peer for peer in peers if shares[peer] > usual + _HOLDS_BACK)
    return sorted(late, key=lambda peer: -shares[peer])
