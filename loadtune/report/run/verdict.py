"""What a script's run comes to: where its time went, and which loader to change first."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.config import DEFAULT_PREFETCH, is_stock, loader_kwargs
from loadtune.records.record import Record
from loadtune.records.run import LoaderTime, RankTime, Run
from loadtune.report import wording

# Of the time in the loops. A smaller gain is not worth an edit, nor a smaller wait a paragraph.
_WORTH_AN_EDIT = 0.02
_WORTH_A_PARAGRAPH = 0.1
# A rank that waits for this much more of its time than the others do is beyond their noise.
_HOLDS_BACK = 0.1


@dataclass(frozen=True)
class Loader:
    """One loader in its run. `place` is its index there, and `gain` a prediction in seconds."""

    place: int
    name: str
    record: Record
    time: LoaderTime
    gain: float
    # Whether it deserves more than one line.
    matters: bool

    @property
    def changes(self) -> list[tuple[str, object, object]]:
        """Each keyword to change, with its present value and the new one."""
        record = self.record
        prefix = "dataloader_" * (self.time.maker == "trainer")
        now, then = (loader_kwargs(config) for config in (record.baseline, record.stock.config))
        if then["num_workers"]:
            # torch fills this in for workers.
            now["prefetch_factor"] = now["prefetch_factor"] or DEFAULT_PREFETCH
        elif now["prefetch_factor"] == DEFAULT_PREFETCH:
            del then["prefetch_factor"]
        return [(prefix + name, now[name], new) for name, new in then.items() if new != now[name]]


class GpuTime(NamedTuple):
    """Shares of the time in the loops."""

    data: float
    busy: float | None
    launches: float | None


def ranked(records: Sequence[Record], run: Run) -> list[Loader]:
    """Bugs first; then by the time to be won; then by the time waited."""
    looping = run.waiting_seconds + run.step_seconds
    loaders = []
    for place, (name, record, time) in enumerate(
        zip(names(records, run), records, run.loaders, strict=True)
    ):
        gain = _gain(record, time)
        gain = gain if gain > _WORTH_AN_EDIT * looping else 0.0
        is_slow = time.waiting_seconds > _WORTH_A_PARAGRAPH * looping
        matters = bool(gain or wording.errors(record) or has_moved(record) or is_slow)
        loaders.append(Loader(place, name, record, time, gain, matters))
    return sorted(
        loaders,
        key=lambda each: (not wording.errors(each.record), -each.gain, -each.time.waiting_seconds),
    )


def has_moved(record: Record) -> bool:
    """Under --tune. A stream's loader only advises."""
    is_tuner = record.mode == "live" and not record.work.iterable
    return is_tuner and record.best.config != record.baseline


def _gain(record: Record, time: LoaderTime) -> float:
    """Over the batches that the script took. A loader that tuned itself has had its gain."""
    best = record.best
    is_advice = record.mode == "watch" or record.work.iterable
    if not (is_advice and best.speedup and best.job_seconds and is_stock(best.config)):
        return 0.0
    share = time.batches / record.work.total_batches
    return max(0.0, min(time.waiting_seconds, (best.speedup - 1) * best.job_seconds * share))


def names(records: Sequence[Record], run: Run) -> list[str]:
    """Its line; and where several share that, what tells them apart."""
    found = [record.work.origin or "an unknown line" for record in records]
    callers = [time.called_from and f" from {time.called_from}" for time in run.loaders]
    sizes = [r.work.samples and f" ({units.count(r.work.samples, 'sample')})" for r in records]
    for marks in (callers, sizes, [f" (no. {place + 1})" for place in range(len(found))]):
        pairs = list(zip(found, marks, strict=True))
        kinds = Counter(name for name, _ in set(pairs))
        found = [name + (mark or "") * (kinds[name] > 1) for name, mark in pairs]
    return found


def best_change(records: Sequence[Record], run: Run) -> str | None:
    first = next((loader for loader in ranked(records, run) if loader.gain), None)
    if first is None:
        return None
    return f"{', '.join(f'{name}={new}' for name, _, new in first.changes)} at {first.name}"


def gpu_time(run: Run) -> GpuTime | None:
    """Outside a step the device waits for data. Inside one it is busy, or waits for launches."""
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
