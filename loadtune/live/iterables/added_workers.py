"""An iterable dataset in workers that loadtune added. If they fail or go stale, it is read anew.

Such a dataset cannot be asked for a given batch, so what the loop has had is found and skipped.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from loadtune.live.iterables.recovery import SamplesLeft, samples_left
from loadtune.live.resume.iterable.fetcher import MARK, MarkFetcher, worker_id
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.live.supervisor import Supervisor
from loadtune.pipeline.events import ReaderFailed
from loadtune.pipeline.forecast import copy_generator, draw_seed
from loadtune.pipeline.keys import Keys, Request
from loadtune.pipeline.readers.session import PersistentReader
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import Timeouts, Transport
from loadtune.records.config import Config
from loadtune.screen.reading.counting import EpochCount
from loadtune.state.sandbox import WRITES_FILES
from loadtune.state.values.digest import checksums_by_path, joined_checksum
from loadtune.system.passes import OnePass
from loadtune.system.process.failures import describe_loss

# The name of a note: the digests of each of the batch's samples.
_DIGESTS = "digests"
# Takes the dataset and a worker's id, and gives the samples that the loop is still to have.
Remaining = Callable[[Any, int], Iterator[Any]]


class _DigestFetcher(MarkFetcher):
    """In a worker, it sends each sample's digests along with the batch.

    Its first pass reads what is `remaining`, if that is given, and sends no marks to resume by.
    """

    def __init__(self, remaining: Remaining | None, source: Source, alone: bool) -> None:
        super().__init__(source, alone, SnapshotThrottle())
        self._remaining = remaining
        self._digests: list[dict[str, int]] | None = [] if alone else None

    def fetch(self, request: Request) -> FetchedBatch:
        if not request.number and self.batches:
            # Persistent workers read their later epochs whole.
            self._remaining = None
        if self._digests is not None:
            self._digests = []
        fetched = super().fetch(request)
        if not fetched.notes[MARK].has_batch:
            raise StopIteration
        if self._remaining is not None:
            del fetched.notes[MARK]
        fetched.notes[_DIGESTS] = self._digests or []
        return fetched

    def _new_iterator(self) -> Iterator[Any]:
        if self._remaining is None:
            return super()._new_iterator()
        return iter(self._remaining(self.source.dataset, worker_id()))

    def _samples(self, count: int) -> Iterator[Any]:
        for sample in super()._samples(count):
            if self._digests is not None:
                # Before the next sample or collate_fn can change it.
                self._digests.append(checksums_by_path(sample))
            yield sample


def _after_own_share(had: Mapping[int, Sequence[int]], dataset: Any, worker: int) -> Iterator[Any]:
    """Skips the samples that the loop has had from this worker, which must come first again."""
    samples = OnePass(dataset)
    for expected in had.get(worker, ()):
        if [expected] != [joined_checksum(checksums_by_path(each)) for each in islice(samples, 1)]:
            raise RuntimeError("the stream began differently the second time")
    yield from samples


def _in_one_reader(samples: SamplesLeft, dataset: Any, worker: int) -> Iterator[Any]:
    return samples(dataset)


class AddedWorkersTransport(Stage):
    """Delivers an iterable dataset's batches from added workers, and recovers if they fail.

    After a failure, it tries the same workers once more, with the same seeds. After that, or once
    they are stale, it goes on under the fallback settings, if those have a single reader.
    """

    upstream: Transport

    def __init__(
        self,
        supervisor: Supervisor,
        source: Source,
        generator: torch.Generator | None,
        timeouts: Timeouts,
        kept: PersistentReader,
    ) -> None:
        self._control = supervisor.start_epoch(source)
        self._context = supervisor.planner.context
        self._source = source
        self._timeouts = timeouts
        self._kept = kept
        # What the loop has had: from each worker, and from all of them.
        self._shares = defaultdict[int, "array[int]"](partial(array, "Q"))
        self._had = EpochCount()
        self._may_retry = True
        # The same draw as torch's loader makes, for the same seeds in its workers.
        self._generator = copy_generator(generator)
        draw_seed(generator)
        self._open(self._control.settings().config, None)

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
                if not self._recover(*describe_loss(error)):
                    raise
            else:
                self._note_delivery(fetched)
                return fetched

    def recall(self, taken: Sequence[FetchedBatch] = ()) -> None:
        self.upstream.abandon(0.0)
        self._had.drop_last(sum(len(fetched.notes[_DIGESTS]) for fetched in taken))
        remaining = samples_left(self._source, self._had, self._context)
        self._open(self._control.settings().fallback, partial(_in_one_reader, remaining))

    def _note_delivery(self, fetched: FetchedBatch) -> None:
        for parts in fetched.notes[_DIGESTS]:
            self._shares[fetched.worker].append(joined_checksum(parts))
            self._had.add(parts)

    def _recover(self, reason: str, cause: str | None) -> bool:
        """Starts the next readers to try. Returns False if none is left."""
        failed = self.upstream.plan.config
        settings = self._control.settings()
        if failed == settings.fallback:
            return False
        # The supervisor has fallen back already if a guard has met a hazard.
        is_harmful = settings.config == settings.fallback
        self._control.events.append(ReaderFailed(failed, reason, cause))
        if is_harmful and settings.fallback.num_workers > 1:
            # The user's own workers would write side by side too.
            self._context.ignore += (WRITES_FILES,)
            is_harmful = False
        if self._may_retry and not is_harmful:
            self._may_retry = False
            self.upstream.abandon(0.0)
            shares = dict(self._shares)
            self._open(failed, partial(_after_own_share, shares) if shares else None)
        elif settings.fallback.num_workers <= 1:
            self.recall()
        else:
            return False
        return True

    def _open(self, config: Config, remaining: Remaining | None) -> None:
        plan = replace(self._control.plan(config), fetcher=partial(_DigestFetcher, remaining))
        keys = Keys(itertools.repeat(None))
        self.upstream = Transport(
            keys, plan, self._timeouts, self._kept, copy_generator(self._generator)
        )
