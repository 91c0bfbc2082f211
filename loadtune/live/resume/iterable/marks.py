"""Sends marks through torch's loader with the batches, since each worker has its own dataset."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from loadtune.live.resume.iterable.fetcher import (
    MARK,
    Mark,
    MarkFetcher,
    forget_loaded_state,
    marked,
    worker_id,
)
from loadtune.live.resume.iterable.progress import IterableProgress
from loadtune.live.resume.iterable.seek import IterableSeeker
from loadtune.live.resume.sampler_state import has_state
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.channels.channel import TorchChannel
from loadtune.pipeline.hooks import Fetch, start_worker, with_hooks
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.transport import StockTransport
from loadtune.records.config import Config
from loadtune.records.loader_state import SavedIterable, unread_worker


class MarkDataset(torch.utils.data.IterableDataset[FetchedBatch]):
    """What torch's loader iterates in place of the dataset. Its first pass carries on from `saved`.

    `throttle` is for passes in the loop's own process.
    """

    def __init__(self, plan: Plan, saved: SavedIterable | None, throttle: SnapshotThrottle) -> None:
        self.source = plan.source
        self._hooks = plan.fetch_hooks
        self._channel = plan.channel() if plan.channel else TorchChannel()
        self._saved = saved
        self._throttle = throttle
        self._may_be_spent = False
        self._is_in_own_worker = False

    def enter_worker(self, worker: int) -> None:
        self._is_in_own_worker = True
        self._channel.on_worker_start()
        start_worker(self._hooks, self.source, partial(self.source.enter_worker, worker))

    def __iter__(self) -> Iterator[FetchedBatch]:
        items = self._open()
        if not self._is_in_own_worker:
            return items
        fetch = with_hooks(self._hooks, self.source, lambda _: next(items))
        return map(partial(self._fetch, fetch), itertools.count())

    def _fetch(self, fetch: Fetch, number: int) -> FetchedBatch:
        fetched = fetch(Request(number, None))
        fetched.channel = self._channel
        return fetched

    def _open(self) -> Iterator[FetchedBatch]:
        saved = self._saved
        self._saved = None
        is_worker = torch.utils.data.get_worker_info() is not None
        throttle = SnapshotThrottle() if is_worker else self._throttle
        fetcher = MarkFetcher(self.source, is_worker, throttle)
        worker = worker_id()
        own = saved["marks"][worker] if saved and saved["marks"] else unread_worker()
        # torch begins with worker 0, whoever's turn it was.
        passed_turn = [marked(None, Mark(worker))] if saved and worker < saved["turn"] else []
        if own["has_ended"]:
            self._load_final_state(own["state"])
            if saved and worker not in saved["waiting"]:
                return iter(passed_turn)
        if own["batches"] and not own["has_ended"]:
            IterableSeeker(fetcher, own).seek()
        else:
            fetcher.open()
            fetcher.may_be_spent = self._may_be_spent
            self._may_be_spent = False
        # Unlike a generator, this goes on after the dataset has raised, as torch's loader does.
        return itertools.chain(passed_turn, iter(fetcher.next_marked, None))

    def _load_final_state(self, state: Any) -> None:
        dataset = self.source.dataset
        if state is not None and has_state(dataset):
            dataset.load_state_dict(copy.deepcopy(state))
            forget_loaded_state(dataset)
            self._may_be_spent = True


class MarkTransport(StockTransport):
    """Runs torch's iterator over a `MarkDataset`, and notes the marks that have no batch."""

    def __init__(
        self, iterator: Iterator[FetchedBatch], config: Config, progress: IterableProgress
    ) -> None:
        super().__init__(iterator, config)
        self._progress = progress

    def _take(self) -> FetchedBatch:
        fetched: FetchedBatch = next(self._iterator)
        while not fetched.notes[MARK].has_batch:
            self._progress.take_note(fetched.notes[MARK])
            fetched = next(self._iterator)
        return fetched
