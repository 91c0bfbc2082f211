"""An iterable dataset in workers that loadtune added. If they fail, it is picked up again.

A stream cannot be asked for a given batch. So it is read anew, and what the loop has had is
recognised by its checksum and passed over.
"""

import itertools
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune.live.pinned import Pinned
from loadtune.live.resume.moments import has_state
from loadtune.live.resume.pacing import Pacer
from loadtune.live.resume.stream_marks import Mark
from loadtune.pipeline.fetcher import Fetcher
from loadtune.pipeline.forecast import draw_seed
from loadtune.pipeline.keys import Keys, Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import Patience, PersistentReader, Transport
from loadtune.screen.summary import checksum
from loadtune.system.failures import describe_loss


class _StreamFetcher(Fetcher):
    """Batches as torch does, and notes each sample's checksum. `had` holds those to pass over."""

    def __init__(self, had: Mapping[int, Sequence[int]], source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._had, self._worker = had, None if not alone else 0

    def enter_worker(self, worker: int) -> None:
        super().enter_worker(worker)
        self._worker = worker

    def fetch(self, request: Request) -> FetchedBatch:
        source, size = self.source, self.source.batch_size or 1
        self._stopwatch.start()
        if not request.number:
            self._samples, self._pacer = self._unseen(), Pacer()
        taken = list(itertools.islice(self._samples, size))
        if not taken or (source.drop_last and len(taken) < size):
            raise StopIteration
        sums, samples = zip(*taken, strict=True)
        batch = source.collate_fn(list(samples) if source.batched else samples[0])
        mark, has_ended = None, len(taken) < size
        if self._worker is not None and has_state(source.dataset):
            state = self._pacer.take(source.dataset.state_dict, surely=has_ended)
            mark = Mark(self._worker, state, has_ended=has_ended)
        return FetchedBatch(request.number, batch, self._stopwatch.stop(), note=(sums, mark))

    def _unseen(self) -> Iterator[tuple[int, Any]]:
        had, self._had = self._had, {}
        samples = ((checksum(sample), sample) for sample in self.source.dataset)
        if self._worker is None:
            yield from _without(samples, Counter(itertools.chain(*had.values())))
            return
        own = list(had.get(self._worker, ()))
        if [total for total, _ in itertools.islice(samples, len(own))] != own:
            raise RuntimeError("the stream began differently the second time")
        yield from samples


def _without(samples: Iterator[tuple[int, Any]], had: Counter[int]) -> Iterator[tuple[int, Any]]:
    for total, sample in samples:
        if had[total]:
            had[total] -= 1
        else:
            yield total, sample
    if repeated := had.total():
        warnings.warn(
            f"loadtune: its workers failed twice, and this stream's samples are not the same on "
            f"a second reading, so {repeated:,} of them may have come twice in this epoch.",
            stacklevel=2,
        )


class AddedStream(Stage):
    """Tries the same workers once more, with the same seed; and then the user's own process."""

    upstream: Transport

    def __init__(
        self,
        pinned: Pinned,
        source: Source,
        generator: torch.Generator | None,
        patience: Patience,
        kept: PersistentReader,
    ) -> None:
        self._pinned, self._source, self._terms = pinned, source, (patience, kept)
        self._config, self._had = pinned.config, defaultdict[int, Any](partial(array, "Q"))
        self._tries = [self._config] * 2 + ([] if pinned.home.num_workers else [pinned.home])
        # The same draw as torch's loader makes, for the same seeds in its workers.
        self._state = (generator or torch.default_generator).get_state()
        draw_seed(generator)
        self._is_stale = False
        self._next_try()

    def __next__(self) -> FetchedBatch:
        self._warn_if_stale()
        while True:
            try:
                fetched = next(self.upstream)
                if fetched.failure is not None:
                    raise fetched.take_error()
            except StopIteration:
                raise
            except Exception as error:
                if not self._tries:
                    raise
                self.upstream.abandon(0.0)
                self._pinned.note_failure(self._config, describe_loss(error)[0])
                self._next_try()
            else:
                sums, fetched.note = fetched.note
                self._had[fetched.worker].extend(sums if self._tries else ())
                return fetched

    def is_stale(self) -> bool:
        return False

    def _next_try(self) -> None:
        pinned, fetcher = self._pinned, partial(_StreamFetcher, dict(self._had))
        plan = pinned.added.plan(self._source, pinned.home, self._tries.pop(0), fetcher=fetcher)
        make, seeds = plan.reader, torch.Generator().set_state(self._state)
        plan = replace(plan, reader=lambda plan, _: make(plan, seeds))
        self.upstream = Transport(Keys(itertools.repeat(None)), plan, *self._terms)

    def _warn_if_stale(self) -> None:
        """What was prefetched cannot be made again without repeating samples."""
        if not self._is_stale and self.upstream.is_stale():
            self._is_stale = True
            warnings.warn(
                f"loadtune: {self._pinned.notes[-1].message} The workers miss that until this "
                "epoch ends, and your own settings are used from the next.",
                stacklevel=2,
            )
