"""Starts an iterable dataset's epoch. Its samples depend on the worker count, which stays."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loadtune.live.added import job_plan
from loadtune.live.monitor import TimedEpoch
from loadtune.live.pinned import Pinned
from loadtune.live.resume.moments import Moment, Shufflers
from loadtune.live.resume.stream_marks import MarkedTransport, StreamPlace
from loadtune.live.resume.stream_start import Started, resume_stream, start_stream, warn_of_resuming
from loadtune.live.streams import AddedStream
from loadtune.live.watcher import Watcher
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source, settings_of
from loadtune.pipeline.transport import Patience, PersistentReader, StockTransport
from loadtune.records.loader_state import SavedStream
from loadtune.system import devices, torch_internals
from loadtune.system.inheritance import inherited_objects_kept

if TYPE_CHECKING:
    from loadtune.live.epochs import Epochs


@dataclass
class StreamEpoch:
    """torch's own iterator runs the user's workers."""

    epochs: "Epochs"
    loader: Any
    source: Source
    patience: Patience
    kept: PersistentReader

    def start(self) -> Iterator[Any]:
        """Carries on with a loaded epoch, if any of that is left."""
        bookmark, options, loader = self.epochs.bookmark, self.epochs.options, self.loader
        saved, bookmark.stream = bookmark.stream, None
        is_back = bookmark.is_back(Shufflers(loader))
        with inherited_objects_kept(), devices.selected(options.device):
            if saved is None or saved["is_over"]:
                return self._afresh(saved)
            if not Shufflers(loader).are_past(Moment.load(saved["opened"])):
                plan, most = self._plan(), options.max_workers
                started = resume_stream(loader, plan, self.kept.stock, saved, most, bookmark.pacer)
                rest = self._iterator(started, None)
                if first := list(itertools.islice(rest, 1)):
                    warn_of_resuming(saved, started, loader)
                    return itertools.chain(first, rest)
                if is_back:
                    return iter(())
            return self._afresh(None)

    def _afresh(self, ended: SavedStream | None) -> Iterator[Any]:
        epochs, held = self.epochs, self.kept.stock
        if (pinned := epochs.pinned) is not None:
            if pinned.config.num_workers > pinned.asked.num_workers:
                return self._with_added_workers(pinned)
            if self.loader.num_workers != pinned.config.num_workers:
                self._set_workers(pinned.config.num_workers)
        watcher = self._watcher() if epochs.is_live else None
        timed = TimedEpoch(watcher, self.source) if watcher else None
        earlier = epochs.bookmark.place if held else None
        with watcher.starting(self.loader) if watcher else nullcontext():
            started = start_stream(self.loader, self._plan(), held, ended, epochs.bookmark.pacer)
        if isinstance(earlier, StreamPlace):
            started.place.follow(earlier)
        return self._iterator(started, timed)

    def _with_added_workers(self, pinned: Pinned) -> Iterator[Any]:
        shufflers, dataset = Shufflers(self.loader), self.source.dataset
        opened, workers = shufflers.moment(with_globals=True), pinned.config.num_workers
        place = StreamPlace(opened, workers, dataset, has_marks=True)
        self.kept.stock.clear()
        stream = AddedStream(pinned, self.source, self.loader.generator, self.patience, self.kept)
        return self.epochs.around(stream, shufflers.sampler, None, place)

    def _watcher(self) -> Watcher:
        epochs, source = self.epochs, self.source
        if not isinstance(watcher := epochs.monitor, Watcher):
            # With no workers, it is read as the stock loader would, and nothing can go wrong.
            survey, screens = epochs.survey(self.loader, source), self.loader.num_workers > 0
            watcher = epochs.monitor = Watcher("live", source, survey, screens)
            watcher.use_worker_levers(epochs.holdings)
        watcher.look_in()
        if watcher.most_workers is not None:
            self._set_workers(watcher.most_workers)
            watcher.most_workers = None
        return watcher

    def _iterator(self, started: Started, timed: TimedEpoch | None) -> Iterator[Any]:
        epochs, (stock, place, is_marked) = self.epochs, started
        plan = self._plan()
        stage = MarkedTransport(stock, plan, place) if is_marked else StockTransport(stock, plan)
        iterator = epochs.around(stage, stock, timed, place)
        if timed and isinstance(watcher := timed.monitor, Watcher):
            watcher.epoch_started(timed, plan.config, torch_internals.worker_pids(stock))
        return iterator

    def _plan(self) -> Plan:
        epochs = self.epochs
        config = epochs.pinned.config if epochs.pinned else epochs.fitted
        config = config or settings_of(self.loader)
        as_run = epochs.monitor.space.as_run(config) if epochs.monitor else config
        plan = job_plan(self.source, epochs.options.device, as_run, epochs.holdings)
        return replace(plan, config=config)

    def _set_workers(self, count: int) -> None:
        self.kept.clear()
        self.loader.num_workers, self.loader.timeout = count, self.loader.timeout if count else 0
