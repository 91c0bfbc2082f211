"""Times a loop under the user's own settings, and again once `--tune` has had its way."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from loadtune.records.config import Config, batches_in_flight
from loadtune.records.run import Throughput
from loadtune.run.wall_clock import TimeAccount

if TYPE_CHECKING:
    from loadtune.pipeline.delay import Delay

# Rules of thumb. The user's settings get this share of an epoch, within these bounds.
_EPOCH_SHARE = 0.02
_LEAST_SECONDS = 1.0
_MOST_SECONDS = 10.0
# Whole passes are steadier than a part of one, so less of them will do.
_LEAST_SECONDS_OF_PASSES = 0.4
# A loop that takes one batch from each pass gives nothing to time, and is tuned after this long.
_GIVE_UP_SECONDS = 3.0
_MOST_PEEKS = 4
# Workers deliver in rounds of a batch each, so only whole rounds show their pace.
_LEAST_ROUNDS = 2
# A few batches are too noisy, unless they are all that the longest timing has room for.
_LEAST_BATCHES = 8
_MOST_MARKS = 128


class _Mark(NamedTuple):
    """A loop's totals as a batch arrived or a pass began."""

    batches: int
    passes: int
    waiting: float
    stepping: float
    # loadtune's own time inside the loader.
    overhead: float

    @property
    def seconds(self) -> float:
        return self.waiting + self.stepping + self.overhead


class _Pace(NamedTuple):
    """Seconds for a batch, for its step alone, and for the start of a pass, timed on `batches`."""

    each: float
    step: float
    opening: float
    batches: int

    def seconds_between(self, first: _Mark, last: _Mark) -> float:
        openings = self.opening * (last.passes - first.passes)
        return self.each * (last.batches - first.batches) + openings


class _ShortPass(NamedTuple):
    """A pass that has ended before it could be timed by itself."""

    waiting: float
    stepping: float
    batches: int


class _Marks:
    """Marks that are spread evenly over a run of any length."""

    def __init__(self) -> None:
        self.kept: list[_Mark] = []
        self._offered = 0
        self._stride = 1

    def offer(self, mark: _Mark) -> None:
        if self._offered % self._stride == 0:
            self.kept.append(mark)
        self._offered += 1
        if len(self.kept) > _MOST_MARKS:
            self.kept = self.kept[::2]
            self._stride *= 2


class BeforeAndAfter:
    """Times the first batches of a loader, ends its `delay`, and compares the rest with them."""

    def __init__(self, own: Config, epoch_batches: int | None, delay: "Delay") -> None:
        self.delay = delay
        self._own = own
        self._epoch_batches = epoch_batches
        self._passes = 0
        # During the delay: the start of the open pass, and then each of its batches.
        self._pass: list[_Mark] = []
        self._short_passes: list[_ShortPass] = []
        self._before: _Pace | None = None
        self._delay_ended: _Mark | None = None
        self._pass_starts = _Marks()
        self._arrivals = _Marks()

    def pass_begins(self, batches: int, account: TimeAccount) -> None:
        mark = self._mark(batches, account)
        self._passes += 1
        if not self.delay.is_over:
            self._time_short_passes(mark)
            self._pass = [mark]
        if self.delay.is_over:
            self._pass_starts.offer(mark)

    def batch_arrived(self, batches: int, account: TimeAccount) -> None:
        mark = self._mark(batches, account)
        if self.delay.is_over:
            self._arrivals.offer(mark)
            return
        self._pass.append(mark)
        if pace := self._pace_in_pass():
            self._end_delay(pace, mark)

    def throughput(
        self, batches: int, account: TimeAccount, batch_size: float, *, warms: bool
    ) -> Throughput | None:
        """Compares the later half of the tuned run. None if too little of it has run.

        `warms` says that the dataset is quicker to read a second time.
        """
        before = self._before
        tuned_from = self._delay_ended
        now = self._mark(batches, account)
        if before is None or tuned_from is None:
            return None
        first = self._start_of_later_half(tuned_from, now)
        if first is None:
            return None
        samples = (now.batches - first.batches) * batch_size
        return Throughput(
            before=samples / max(before.seconds_between(first, now), 1e-9),
            after=samples / max(now.seconds - first.seconds, 1e-9),
            batch_size=batch_size,
            batches_before=before.batches,
            batches_after=now.batches - first.batches,
            step_before=before.step,
            step_after=(now.stepping - first.stepping) / (now.batches - first.batches),
            tuned_seconds=now.seconds,
            untuned_seconds=tuned_from.seconds + before.seconds_between(tuned_from, now),
            has_warmed=warms and now.passes > 1,
        )

    @property
    def _round(self) -> int:
        return max(1, self._own.num_workers)

    def _mark(self, batches: int, account: TimeAccount) -> _Mark:
        return _Mark(batches, self._passes, account.waiting, account.stepping, account.overhead)

    def _end_delay(self, before: _Pace | None, mark: _Mark) -> None:
        self._before = before
        self._delay_ended = mark
        self.delay.end()

    def _pace_in_pass(self) -> _Pace | None:
        """The pace of the open pass, once enough of it has run."""
        # The first step sets things up, and the workers fill their queue meanwhile.
        warm_up = batches_in_flight(self._own) + 2
        timed = len(self._pass) - 1 - warm_up
        if timed < _LEAST_ROUNDS * self._round or timed % self._round:
            return None
        first = self._pass[warm_up]
        last = self._pass[-1]
        stepping = last.stepping - first.stepping
        seconds = last.waiting - first.waiting + stepping
        each = seconds / timed
        wanted = _EPOCH_SHARE * each * (self._epoch_batches or 0)
        if not _is_enough(seconds, timed, max(_LEAST_SECONDS, wanted)):
            return None
        warming = self._waiting_until(first, each) + warm_up * stepping / timed
        return _Pace(each, stepping / timed, max(0.0, warming - warm_up * each), timed)

    def _time_short_passes(self, end: _Mark) -> None:
        """Adds the pass that has ended, and ends the delay if such passes are now enough."""
        batches = len(self._pass) - 1
        is_peek = batches == 1 and self._epoch_batches != 1
        if batches > 0 and not is_peek:
            self._short_passes.append(self._short_pass(end))
        so_far = _total(self._short_passes)
        if _is_enough(so_far.waiting + so_far.stepping, so_far.batches, _LEAST_SECONDS_OF_PASSES):
            # The very first pass also pays for whatever is done only once.
            waiting, stepping, batches = _total(self._short_passes[1:] or self._short_passes)
            pace = _Pace((waiting + stepping) / batches, stepping / batches, 0.0, batches)
            self._end_delay(pace, end)
        elif is_peek and self._passes > _MOST_PEEKS and end.seconds > _GIVE_UP_SECONDS:
            self._end_delay(None, end)

    def _short_pass(self, end: _Mark) -> _ShortPass:
        _, first, *later = self._pass
        batches = 1 + len(later)
        stepping = end.stepping - first.stepping
        if later:
            # The first step sets things up, so it counts as one like the others.
            stepping = (end.stepping - later[0].stepping) * batches / len(later)
        each = (end.waiting - first.waiting + stepping) / batches if later else math.inf
        return _ShortPass(self._waiting_until(end, each), stepping, batches)

    def _waiting_until(self, mark: _Mark, each: float) -> float:
        """The open pass's wait up to `mark`, as a later pass would have it."""
        start, first, *_ = self._pass
        first_wait = first.waiting - start.waiting
        if not self._own.num_workers or self._own.persistent_workers:
            # No later pass starts workers, so its first batch takes only a round.
            first_wait = min(first_wait, self._round * each)
        return first_wait + mark.waiting - first.waiting

    def _start_of_later_half(self, tuned_from: _Mark, now: _Mark) -> _Mark | None:
        """The mark nearest to the middle of the tuned run. The start of a pass is preferred."""
        tuned = now.batches - tuned_from.batches
        least = max(tuned / 4, _LEAST_ROUNDS * self._round)
        for marks in (self._pass_starts, self._arrivals):
            early_enough = [mark for mark in marks.kept if now.batches - mark.batches >= least]
            if early_enough:
                return min(
                    early_enough, key=lambda each: abs(now.batches - each.batches - tuned / 2)
                )
        return None


def _is_enough(seconds: float, batches: int, least_seconds: float) -> bool:
    return seconds > _MOST_SECONDS or (seconds > least_seconds and batches >= _LEAST_BATCHES)


def _total(passes: Sequence[_ShortPass]) -> _ShortPass:
    return _ShortPass(
        sum(each.waiting for each in passes),
        sum(each.stepping for each in passes),
        sum(each.batches for each in passes),
    )
