"""Decides when a live loader's screen starts."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from loadtune.live.monitors import screen_cost
from loadtune.live.monitors.job import JobState
from loadtune.live.tuning.tracker import JobTracker
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, readers
from loadtune.screen.reading.readings import SLOW_SAMPLE_SECONDS
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork
from loadtune.system.stopwatch import Cost

# The job's first guess is made after this long. A batch that takes as long is evidence by itself.
FIRST_GUESS_SECONDS = 0.05
# Rule of thumb: to start on a few samples' evidence, the epoch must outlast this many screens.
_SCREENS_IN_AN_EPOCH = 4


class ScreenScheduler:
    """Starts the screen early for the user's own workers, and otherwise once it could pay."""

    def __init__(self, job: JobState, tracker: JobTracker) -> None:
        self._job = job
        self._tracker = tracker

    def first_batch_wanted(self, config: Config) -> None:
        if self._job.space.baseline.num_workers and self._has_free_core(config):
            self._job.screen_if_affordable(None)

    def batch_arrived(self, fetched: FetchedBatch, config: Config) -> None:
        """Called while a verdict is pending."""
        job = self._job
        samples = job.screen.samples
        samples.offer(fetched.keys if job.source.batched else [fetched.keys])
        samples.seconds_each = fetched.cost.seconds / (job.space.work.batch_size or 1)
        is_owed = job.space.baseline.num_workers > 0 and not job.screen.is_running
        if is_owed and (self._has_free_core(config) or self._can_spare_cores(fetched.cost)):
            job.screen_if_affordable(fetched.cost.seconds)

    def could_repay(self, config: Config, levers_wait: bool) -> bool:
        """Whether the best settings that a screen could clear would repay it."""
        tracker = self._tracker
        left = tracker.progress(between_epochs=False).in_job
        best, is_worth = screen_cost.weigh(tracker.controller, config, left, levers_wait)
        if best.num_workers:
            self._job.screen.with_workers = True
        return is_worth

    def add_hook(self, plan: Plan) -> Plan:
        """Has the job's first batch timed as it is read, if that is in the loop's process."""
        job = self._job
        source = plan.source
        is_first = not job.totals.batches and job.screen.is_pending
        is_plain = plan.fetcher is Fetcher and source.reads_one_by_one and not readers(plan.config)
        if is_first and is_plain and fork.can_isolate(source.method):
            return plan.with_fetch_hooks(_SlowFirstBatchHook(job))
        return plan

    def _has_free_core(self, config: Config) -> bool:
        return config.num_workers + 1 <= self._job.space.machine.cores

    def _can_spare_cores(self, batch: Cost) -> bool:
        """Whether the job is long enough to spare the cores that the screen would take from it."""
        job = self._job
        work = job.space.work
        cores = job.space.machine.cores
        sample_cpu = batch.cpu / (work.batch_size or 1)
        if sample_cpu <= SLOW_SAMPLE_SECONDS:
            return True
        batches = work.total_batches if self._tracker.has_length else work.epoch_batches or 0
        job_seconds = max(job.totals.seconds, batches * batch.cpu / cores)
        return job.regret.fits_job(screen_cost.seconds(sample_cpu) / cores, job_seconds)


class _SlowFirstBatchHook(FetchHook):
    """Starts the screen in the middle of a slow first batch, so that workers come a batch sooner.

    That is much of a short job whose batches take seconds.
    """

    def __init__(self, job: JobState) -> None:
        self._job = job
        self._is_first = True

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        if self._is_first and type(request.keys) is list:
            request = request._replace(keys=_TimedKeys(request.keys, self._job))
        self._is_first = False
        return fetch(request)


class _TimedKeys(list[Any]):
    """A batch's keys. The first pass over them times the reading that goes on in between."""

    def __init__(self, keys: list[Any], job: JobState) -> None:
        super().__init__(keys)
        self._job: JobState | None = job

    def __iter__(self) -> Iterator[Any]:
        job = self._job
        self._job = None
        keys = super().__iter__()
        if job is not None:
            # The first sample may only have set things up.
            yield from islice(keys, 1)
            began = perf_counter()
            for count, key in enumerate(keys, 1):
                yield key
                seconds = perf_counter() - began
                if seconds > FIRST_GUESS_SECONDS:
                    job.attempt(_screen_if_worth_it, job, self, seconds / count * len(self))
                    break
        yield from keys


def _screen_if_worth_it(job: JobState, keys: list[Any], batch_seconds: float) -> None:
    work = job.space.work
    screen_seconds = screen_cost.seconds(batch_seconds / (work.batch_size or len(keys)))
    is_worth = batch_seconds * (work.batches - 1) > _SCREENS_IN_AN_EPOCH * screen_seconds
    if is_worth and work.max_workers != 0:
        job.screen.samples.offer(keys)
        job.start_screen()
