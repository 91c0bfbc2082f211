"""An iterable dataset in workers that loadtune added. If they fail or go stale, it is read anew.

A stream cannot be asked for a given batch, so what the loop has had is recognised and passed over.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune.live.iterables.recovery import SamplesLeft, samples_left
from loadtune.live.pinned import Pinned
from loadtune.live.resume.stream_marks import MARK
from loadtune.live.resume.stream_pass import StreamPass
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.forecast import copy_of, draw_seed
from loadtune.pipeline.keys import Keys, Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import PersistentReader, Timeouts, Transport
from loadtune.records.config import Config
from loadtune.screen.counting import Count
from loadtune.state.sandbox import WRITES_FILES
from loadtune.state.summary import digests, whole_digest
from loadtune.system.passes import OnePass
from loadtune.system.process.failures import describe_loss

_DIGESTS = "digests"
# Takes the dataset and a worker's id, and gives the samples that the loop is still to have.
Remaining = Callable[[Any, int], Iterator[Any]]


class _StreamFetcher(Fetcher):
    """Batches as torch does. In a worker, it sends each sample's digests along.

    Its first pass reads what is `remaining`, if that is given, and cannot be resumed from marks.
    """

    def __init__(self, remaining: Remaining | None, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._remaining = remaining
        self._worker: int | None = None
        self._digests: list[dict[str, int]] = []

    def enter_worker(self, worker: int) -> None:
        super().enter_worker(worker)
        self._worker = worker

    def fetch(self, request: Request) -> FetchedBatch:
        self.stopwatch.start()
        if not request.number:
            self._open()
        self._digests = []
        marked = next(self._reading)
        if not marked.mark.has_batch:
            raise StopIteration
        notes: dict[str, Any] = {_DIGESTS: self._digests}
        if self._is_whole:
            notes[MARK] = marked.mark
        return FetchedBatch(request.number, marked.batch, self.stopwatch.stop(), notes=notes)

    def _open(self) -> None:
        """Persistent workers read their later epochs whole."""
        remaining = self._remaining
        self._remaining = None
        self._is_whole = remaining is None
        self._reading = StreamPass(self.source, SnapshotThrottle())
        if self._worker is not None:
            # Before the next sample or collate_fn can change it.
            self._reading.on_sample = lambda sample: self._digests.append(digests(sample))
        self._reading.open(remaining and remaining(self.source.dataset, self._worker or 0))


def _after_own_share(had: Mapping[int, Sequence[int]], dataset: Any, worker: int) -> Iterator[Any]:
    samples = OnePass(dataset)
    for expected in had.get(worker, ()):
        if [expected] != [whole_digest(digests(each)) for each in itertools.islice(samples, 1)]:
            raise RuntimeError("the stream began differently the second time")
    yield from samples


def _in_one_reader(samples: SamplesLeft, dataset: Any, worker: int) -> Iterator[Any]:
    return samples(dataset)


class AddedStream(Stage):
    """After a failure, it tries the same workers once more, with the same seeds. After that, or
    once they are stale, it goes back to the user's settings, if those have a single reader."""

    upstream: Transport

    def __init__(
        self,
        pinned: Pinned,
        source: Source,
        generator: torch.Generator | None,
        timeouts: Timeouts,
        kept: PersistentReader,
    ) -> None:
        self._pinned = pinned
        self._source = source
        self._terms = timeouts, kept
        self._config = pinned.config
        # What the loop has had: from each worker, and from all of them.
        self._shares = defaultdict[int, Any](partial(array, "Q"))
        self._had = Count()
        self._may_retry = True
        # The same draw as torch's loader makes, for the same seeds in its workers.
        self._generator = copy_of(generator)
        draw_seed(generator)
        self._start_workers()

    def __next__(self) -> FetchedBatch:
        if self.upstream.is_stale():
            self.recall()
        while True:
            try:
                fetched = next(self.upstream)
                if fetched.failure is not None:
                    raise fetched.take_error()
            except StopIteration:
                raise
            except Exception as error:
                if not self._recover(describe_loss(error)[0]):
                    raise
            else:
                return self._noted(fetched)

    def recall(self, taken: Sequence[FetchedBatch] = ()) -> None:
        """`taken` holds the last batch, if that was only copied ahead."""
        self.upstream.abandon(0.0)
        self._had.drop_last(sum(len(fetched.notes[_DIGESTS]) for fetched in taken))
        added = self._pinned.added
        remaining = samples_left(self._source, self._had, added.terms)
        self._open(self._pinned.home, partial(_in_one_reader, remaining))

    def _noted(self, fetched: FetchedBatch) -> FetchedBatch:
        for parts in fetched.notes[_DIGESTS]:
            self._shares[fetched.worker].append(whole_digest(parts))
            self._had.add(parts)
        return fetched

    def _recover(self, reason: str) -> bool:
        """Whether anything is left to try."""
        pinned = self._pinned
        if self.upstream.plan.config == pinned.home:
            return False
        is_harmful = pinned.config == pinned.home
        pinned.note_failure(self._config, reason)
        if is_harmful and pinned.home.num_workers > 1:
            # The user's own workers would write side by side too.
            pinned.added.terms.ignore += (WRITES_FILES,)
            is_harmful = False
        if self._may_retry and not is_harmful:
            self._may_retry = False
            self.upstream.abandon(0.0)
            self._start_workers()
        elif pinned.home.num_workers <= 1:
            self.recall()
        else:
            return False
        return True

    def _start_workers(self) -> None:
        shares = dict(self._shares)
        self._open(self._config, partial(_after_own_share, shares) if shares else None)

    def _open(self, config: Config, remaining: Remaining | None) -> None:
        pinned = self._pinned
        fetcher = partial(_StreamFetcher, remaining)
        plan = pinned.added.plan(self._source, pinned.home, config, fetcher=fetcher)
        make = plan.reader
        seeds = copy_of(self._generator)
        plan = replace(plan, reader=lambda plan, _: make(plan, seeds))
        self.upstream = Transport(Keys(itertools.repeat(None)), plan, *self._terms)
