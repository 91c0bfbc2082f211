"""A loader's `state_dict` and `load_state_dict`."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
from torch.utils.data import DataLoader, IterableDataset

from loadtune.live.reseeding import restore_seedings
from loadtune.live.resume.compatibility import (
    DataDescription,
    adapt_to_this_rank,
    check_same_data,
    describe_data,
)
from loadtune.live.resume.ending import ReturnDetector, ending_of
from loadtune.live.resume.history import EpochHistory, EpochNumbering
from loadtune.live.resume.iterable.fetcher import opening_state
from loadtune.live.resume.iterable.progress import IterableProgress
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import OrderSources, SamplerState, has_state
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.source import Source, length_of
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.loader_state import (
    FORMAT,
    FORMAT_VERSION,
    LoaderState,
    SavedIterable,
    SavedOrder,
    Seeding,
    UnusableState,
    read_state,
    unsaved_state,
)
from loadtune.records.record import TuningState
from loadtune.state.values.digest import checksum
from loadtune.system import lightning
from loadtune.system.launchers import own_rank


class Checkpointer:
    """Saves and loads one loader's state, and opens each map-style epoch: anew, or as saved."""

    def __init__(self) -> None:
        # What the samplers' `epoch` was when the loader was made.
        self.initial_epochs: dict[str, int] = {}
        # For the state of an iterable dataset that is read in the loop's own process.
        self.throttle = SnapshotThrottle(holds_up_loop=True)
        # The parts of a loaded state that wait for the next epoch to take them.
        self.loaded_order: SavedOrder | None = None
        self.loaded_iterable: SavedIterable | None = None
        self.loaded_tuning: TuningState | None = None
        self._return_detector: ReturnDetector | None = None
        self._history = EpochHistory()
        self._numbering = EpochNumbering()
        self._seedings: list[Seeding] = []
        self._memo = _SaveMemo()

    def add(self, progress: EpochProgress) -> None:
        """Notes that an iterator has been made for a new epoch."""
        self._history.add(progress)

    @property
    def current_epoch(self) -> EpochProgress | None:
        """The epoch that the loop is in."""
        return self._history.current

    @property
    def is_between_passes(self) -> bool:
        """Whether no loaded pass is waiting that may have batches left."""
        return self.loaded_order is None and (
            self.loaded_iterable is None or self.loaded_iterable["is_over"]
        )

    def is_in_saved_pass(self, order_sources: OrderSources) -> bool:
        """Whether the loop has come back to the pass in which the loaded state was saved."""
        return self._return_detector is not None and self._return_detector.is_in_saved_pass(
            order_sources
        )

    def forget_ending(self) -> None:
        """Stops looking for the loop's return to the saved pass, once it has asked for a batch."""
        if self._return_detector is not None:
            self._return_detector.close()
        self._return_detector = None

    def save(
        self, loader: DataLoader[Any], get_tuning: Callable[[], TuningState | None]
    ) -> dict[str, Any]:
        """Returns the loader's state. On any failure it warns, and returns one that says so."""
        try:
            return dict(self._state(loader, self.loaded_tuning or get_tuning()))
        except Exception as error:
            reason = describe_error(error)
        # Even where warnings are errors, a checkpoint must not be lost for its loader's sake.
        with suppress(Warning):
            _warn(f"this loader's place could not be saved ({reason}).")
        return unsaved_state(reason)

    def load(self, loader: DataLoader[Any], given: object) -> None:
        """Restores the samplers and the dataset. A saved epoch then waits for the next batch."""
        with self._afresh_on_failure():
            state = read_state(given)
            if state is not None:
                self._load(loader, state)

    def open(self, epoch: MapEpoch) -> None:
        """Opens `epoch` as a new one."""
        self._numbering.open(epoch)

    def resume(self, epoch: MapEpoch) -> None:
        """Opens `epoch` as the rest of the loaded one, or as a new one if that is over."""
        saved = self.loaded_order
        self.loaded_order = None
        if saved is None or not self._carry_on(epoch, saved):
            self.open(epoch)

    def _state(self, loader: DataLoader[Any], tuning: TuningState | None) -> LoaderState:
        order_sources = OrderSources(loader)
        source = Source.of(loader)
        progress = self._history.current
        now = order_sources.snapshot()
        trainer = None if progress is None else lightning.progress()
        order, iterable = self._saved_epoch(progress, trainer, now)
        seeding = progress.seeding if isinstance(progress, MapEpoch) else None
        if seeding is not None and not seeding.is_resumed:
            self._seedings = seeding.seedings
        if self._return_detector is None:
            ending = ending_of(progress, trainer)
        else:
            ending = self._return_detector.saved()
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "data": self._memo.data(loader, source, order_sources, progress),
            "rank": own_rank(),
            "seeds": order_sources.seeds(),
            "epochs": self._numbering.count,
            "runs_out": self._history.runs_out,
            "now": now.saved(),
            "dataset": _dataset_state(source, progress),
            "order": order,
            "stream": iterable,
            "ending": ending,
            "seedings": copy.deepcopy(self._seedings),
            "tuning": self._memo.tuning_json(tuning),
        }

    def _saved_epoch(
        self,
        progress: EpochProgress | None,
        trainer: lightning.FitProgress | None,
        now: SamplerState,
    ) -> tuple[SavedOrder | None, SavedIterable | None]:
        """Describes the loaded epoch if that is still waiting, or else the current one."""
        order = copy.deepcopy(self.loaded_order)
        iterable = copy.deepcopy(self.loaded_iterable)
        holds_a_batch = False
        is_cut_short = False
        if progress is not None and trainer is not None and not progress.is_complete:
            # Lightning holds a batch back where it cannot tell which is the last. It may also end
            # an epoch before this loader does.
            holds_a_batch = trainer.holds_a_batch and progress.batches > 0
            is_cut_short = trainer.has_ended
        if order is None and isinstance(progress, MapEpoch) and progress.is_opened:
            is_abandoned = is_cut_short and not progress.has_had_all
            if not is_abandoned:
                order = progress.saved(now, holds_a_batch)
        if iterable is None and isinstance(progress, IterableProgress) and not is_cut_short:
            iterable = progress.saved(holds_a_batch)
        return order, iterable

    def _load(self, loader: DataLoader[Any], state: LoaderState) -> None:
        with suppress(msgspec.DecodeError):
            self.loaded_tuning = msgspec.json.decode(
                state["tuning"] or "null", type=TuningState | None
            )
        order_sources = OrderSources(loader)
        check_same_data(state["data"], describe_data(loader, Source.of(loader), order_sources))
        if state["rank"] != own_rank():
            adapt_to_this_rank(state, order_sources)
        self.forget_ending()
        # Lightning stops at `len()`, which a state from its first epoch cannot show.
        self._history = EpochHistory(state["runs_out"] and not lightning.calling_trainer())
        self._numbering = EpochNumbering(state["epochs"])
        self.loaded_order = copy.deepcopy(state["order"])
        self.loaded_iterable = copy.deepcopy(state["stream"])
        _load_dataset(loader.dataset, state["dataset"])
        if not self._restore_samplers(order_sources, SamplerState.load(state["now"])):
            self.loaded_order = None
            self._numbering.is_just_loaded = True
        self._seedings = state["seedings"]
        restore_seedings(loader.dataset, self._seedings)
        if state["ending"] is not None:
            self._return_detector = ReturnDetector(
                state["ending"], order_sources, self.initial_epochs
            )

    def _restore_samplers(self, order_sources: OrderSources, now: SamplerState) -> bool:
        """Sets the samplers as they were saved. Returns whether an epoch is left to resume."""
        saved = self.loaded_order
        # A sampler may draw, or change its own state, when it is run past its last item.
        needs_its_end = self._history.runs_out or order_sources.has_own_states
        if saved is None or (saved["is_over"] and not needs_its_end):
            order_sources.restore(now)
            return False
        order_sources.restore(replace(now, states={}))
        if saved["is_over"]:
            last_epoch = MapEpoch(order_sources)
            if not last_epoch.replay(saved):
                last_epoch.end(complete=True)
                return False
        # Any later epoch is then the loop's doing.
        order_sources.set_epochs((saved["first"] or saved["opened"])["epochs"])
        return True

    def _carry_on(self, epoch: MapEpoch, saved: SavedOrder) -> bool:
        """Makes `epoch` the rest of the saved one. Returns False if the loop is due a new one."""
        order_sources = epoch.order_sources
        before = order_sources.snapshot()
        was_back = self.is_in_saved_pass(order_sources)
        has_moved_on = order_sources.are_past(SamplerState.load(saved["first"] or saved["opened"]))
        with self._afresh_on_failure():
            try:
                if has_moved_on:
                    _replay_and_leave(order_sources, saved)
                    order_sources.set_epochs(before.epochs)
                    return False
                if epoch.replay(saved):
                    return True
                epoch.sampler_pass.finish()
                # A sampler that counts its own epochs has only now left the saved one.
                return was_back and self.is_in_saved_pass(order_sources)
            except Exception:
                order_sources.restore(before, rewinds=True)
                raise
        return False

    @contextmanager
    def _afresh_on_failure(self) -> Iterator[None]:
        """Turns a failure to use the loaded state into a warning, and drops that state.

        Frameworks load a state unasked, so one that does not fit must not end the job.
        """
        try:
            yield
        except (LoadtuneError, Warning):
            raise
        except Exception as error:
            self.loaded_order = None
            self.loaded_iterable = None
            self.forget_ending()
            cause = (
                error if isinstance(error, UnusableState) else f"it raised {describe_error(error)}"
            )
            _warn(f"the loader's state was not used, since {cause}. The epoch starts afresh.")


class _SaveMemo:
    """Keeps the parts of a state that are slow to make, since Accelerate saves at every batch."""

    def __init__(self) -> None:
        self._tuning: TuningState | None = None
        self._tuning_json: str | None = None
        self._data_key: object = None
        self._data: DataDescription = {}

    def tuning_json(self, tuning: TuningState | None) -> str | None:
        if tuning is not self._tuning:
            self._tuning_json = msgspec.json.encode(tuning).decode()
            self._tuning = tuning
        return self._tuning_json

    def data(
        self,
        loader: DataLoader[Any],
        source: Source,
        order_sources: OrderSources,
        progress: EpochProgress | None,
    ) -> DataDescription:
        """Describes the data once in each epoch, since a sampler's length can be slow to find."""
        key = (progress, id(source.dataset), length_of(source.dataset))
        if key != self._data_key:
            self._data = describe_data(loader, source, order_sources)
            self._data_key = key
        return dict(self._data)


def _replay_and_leave(order_sources: OrderSources, saved: SavedOrder) -> None:
    """Leaves the samplers as a loop would that had left the saved epoch where it was saved."""
    epoch = MapEpoch(order_sources)
    has_batches_left = epoch.replay({**saved, "last_keys": None})
    epoch.end(complete=not has_batches_left)


def _dataset_state(source: Source, progress: EpochProgress | None) -> Any:
    """Takes the state of this process's copy of the dataset, if it has one."""
    if not source.iterable:
        return copy.deepcopy(source.dataset.state_dict()) if has_state(source.dataset) else None
    if isinstance(progress, IterableProgress) and not progress.workers:
        # It is read in this process, so its state is saved with the epoch.
        return None
    return opening_state(source.dataset)


def _load_dataset(dataset: Any, state: Any) -> None:
    if state is None or not has_state(dataset):
        return
    # Loading an iterable's state may also tell its next pass to resume, so that is not done idly.
    if isinstance(dataset, IterableDataset) and checksum(opening_state(dataset)) == checksum(state):
        return
    dataset.load_state_dict(copy.deepcopy(state))


def _warn(message: str) -> None:
    warnings.warn(f"loadtune: {message}", stacklevel=2)
