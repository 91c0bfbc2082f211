"""A loader's `state_dict` and `load_state_dict`."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
from torch.utils.data import IterableDataset

from loadtune.live.reseeding import remember
from loadtune.live.resume.ending import Ending
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import OrderSources, SamplerState, has_state
from loadtune.live.resume.stream_marks import StreamPlace
from loadtune.live.resume.stream_pass import opening_state
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.samplers import inner_sampler, is_plain
from loadtune.pipeline.source import Source, epoch_length, length_of
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.loader_state import (
    FORMAT,
    FORMAT_VERSION,
    SavedEnding,
    SavedMoment,
    SavedOrder,
    SavedStream,
    Seeding,
    State,
    Unusable,
    read_state,
    unsaved,
)
from loadtune.records.record import TuningState
from loadtune.state.summary import checksum
from loadtune.system import lightning
from loadtune.system.launchers import own_rank


class Checkpointer:
    """Knows which of a loader's epochs the loop is in. A loaded one waits for the next batch."""

    def __init__(self) -> None:
        self.epochs = 0
        # What the samplers' `epoch` was when the loader was made.
        self.initial_epochs: dict[str, int] = {}
        self.throttle = SnapshotThrottle(holds_up_loop=True)
        self._ending: Ending | None = None
        self._seedings: list[Seeding] = []
        self.order: SavedOrder | None = None
        self.stream: SavedStream | None = None
        self.learnt: TuningState | None = None
        self._places: list[EpochProgress] = []
        # Whether the next epoch to be opened is the first since a load; and then that epoch.
        self._is_loaded = False
        self._ran_out = True
        self._earlier: MapEpoch | None = None
        self._first_opened: MapEpoch | None = None
        self._tuning: tuple[TuningState | None, str | None] = None, None
        self._data: tuple[object, dict[str, Any]] = None, {}

    def add(self, place: EpochProgress) -> None:
        latest = self.place
        self._earlier = latest if isinstance(latest, MapEpoch) and latest.batches else self._earlier
        self._places = [*(p for p in self._places if p.is_open or p is latest), place]

    @property
    def place(self) -> EpochProgress | None:
        """The newest epoch; unless that was only a look inside a longer one that is still open."""
        chosen = None
        for place in self._places:
            had = chosen.batches if chosen and chosen.is_open else 0
            if place.is_complete or (place.is_open and not had) or place.batches > had:
                chosen = place
        return chosen

    def save(self, loader: Any, learnt: Callable[[], TuningState | None]) -> dict[str, Any]:
        try:
            return dict(self._state(loader, self.learnt or learnt()))
        except Exception as error:
            reason = describe_error(error)
        # Even where warnings are errors, a checkpoint must not be lost for its loader's sake.
        with suppress(Warning):
            _warn(f"this loader's place could not be saved ({reason}).")
        return unsaved(reason)

    def load(self, loader: Any, given: Any) -> None:
        with self._or_afresh():
            if (state := read_state(given)) is None:
                return
            with suppress(msgspec.DecodeError):
                self.learnt = msgspec.json.decode(
                    state["tuning"] or "null", type=TuningState | None
                )
            order_sources = OrderSources(loader)
            _check_data(state["data"], _describe(loader, Source.of(loader), order_sources))
            if state["rank"] != own_rank():
                _fit_to_this_rank(state, order_sources)
            self.forget_ending()
            self._places = []
            self.epochs = state["epochs"]
            self._is_loaded = False
            self._first_opened = None
            self._earlier = None
            # Lightning stops at `len()`, which a state from its first epoch cannot show.
            self._ran_out = state["runs_out"] and not lightning.calling_trainer()
            self.order, self.stream = copy.deepcopy((state["order"], state["stream"]))
            _load_dataset(loader.dataset, state["dataset"])
            self._restore(order_sources, SamplerState.load(state["now"]))
            self._seedings = state["seedings"]
            remember(loader.dataset, self._seedings)
            if state["ending"] is not None:
                self._ending = Ending(state["ending"], order_sources, self.initial_epochs)

    def is_back(self, order_sources: OrderSources) -> bool:
        """Whether the loop has come back to the pass in which the loaded state was saved."""
        return self._ending is not None and self._ending.is_back(order_sources)

    @property
    def is_between_passes(self) -> bool:
        """Whether no loaded pass is waiting that may have batches left."""
        return self.order is None and (self.stream is None or self.stream["is_over"])

    def forget_ending(self) -> None:
        """The loop has asked for a batch."""
        if self._ending is not None:
            self._ending.close()
        self._ending = None

    def resume(self, order: MapEpoch) -> None:
        """Opens `order`: in the loaded epoch if any of that is left, or else as a new one."""
        saved = self.order
        self.order = None
        order_sources = order.order_sources
        if saved is not None:
            before = order_sources.moment()
            trial = MapEpoch(order_sources)
            is_back = self.is_back(order_sources)
            is_past = order_sources.are_past(SamplerState.load(saved["first"] or saved["opened"]))
            with self._or_afresh():
                try:
                    if is_past:
                        trial.end(complete=not trial.replay({**saved, "last_keys": None}))
                        order_sources.set_epochs(before.epochs)
                    elif order.replay(saved):
                        return
                    else:
                        order.epoch.finished()
                        # A sampler that counts its own epochs has only now left that one.
                        if is_back and self.is_back(order_sources):
                            return
                except Exception:
                    order_sources.restore(before, rewinds=True)
                    raise
        self.open(order)

    def open(self, order: MapEpoch) -> None:
        earlier = self._first_opened
        self._first_opened = order if self._is_loaded else None
        if earlier is not None and earlier.is_unused and not earlier.is_open:
            # A framework may ask for an iterator as it resumes, and drop it for another.
            self._first_opened = order
            return order.open(earlier.number, earlier.seed)
        self.epochs = self.epochs + 1
        self._is_loaded = False
        order.open(self.epochs)

    def _restore(self, order_sources: OrderSources, now: SamplerState) -> None:
        saved = self.order
        if saved is None or (saved["is_over"] and not (self._ran_out or order_sources.has_states)):
            self.order = None
            self._is_loaded = True
            return order_sources.restore(now)
        order_sources.restore(replace(now, states={}))
        if saved["is_over"] and not (ending := MapEpoch(order_sources)).replay(saved):
            self.order = None
            self._is_loaded = True
            return ending.end(complete=True)
        # Any later epoch is then the loop's doing.
        order_sources.set_epochs((saved["first"] or saved["opened"])["epochs"])

    @contextmanager
    def _or_afresh(self) -> Iterator[None]:
        """Frameworks load a state unasked, so one that does not fit must not end the job."""
        try:
            yield
        except (LoadtuneError, Warning):
            raise
        except Exception as error:
            self.order = self.stream = None
            self.forget_ending()
            cause = error if isinstance(error, Unusable) else f"it raised {describe_error(error)}"
            _warn(f"the loader's state was not used, since {cause}. The epoch starts afresh.")

    def _runs_out(self, place: EpochProgress | None) -> bool:
        """As the loop did when it last had a whole epoch."""
        ended = (p for p in (place, self._earlier) if isinstance(p, MapEpoch) and not p.is_open)
        return next((p.is_complete for p in ended if p.is_complete or p.has_had_all), self._ran_out)

    def _state(self, loader: Any, learnt: TuningState | None) -> State:
        order_sources = OrderSources(loader)
        source = Source.of(loader)
        place = self.place
        now = order_sources.moment()
        order, stream = copy.deepcopy((self.order, self.stream))
        fit = None if place is None else lightning.progress()
        is_ahead, is_cut = _as_lightning_has_it(place, fit)
        if order is None and isinstance(place, MapEpoch) and place.is_opened:
            order = None if is_cut and not place.has_had_all else place.saved(now, is_ahead)
        if stream is None and isinstance(place, StreamPlace) and not is_cut:
            stream = place.saved(is_ahead)
        if learnt is not self._tuning[0]:
            self._tuning = learnt, msgspec.json.encode(learnt).decode()
        # A sampler's length can be slow to find, and Accelerate saves at every batch.
        if (key := (place, id(source.dataset), length_of(source.dataset))) != self._data[0]:
            self._data = key, _describe(loader, source, order_sources)
        seeding = place.seeding if isinstance(place, MapEpoch) else None
        if seeding is not None and not seeding.is_resumed:
            self._seedings = seeding.seedings
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "data": dict(self._data[1]),
            "rank": own_rank(),
            "seeds": order_sources.seeds(),
            "epochs": self.epochs,
            "runs_out": self._runs_out(place),
            "now": now.saved(),
            "dataset": _dataset_state(source, place),
            "order": order,
            "stream": stream,
            "ending": self._ending.saved() if self._ending else _ending_of(place, fit),
            "seedings": copy.deepcopy(self._seedings),
            "tuning": self._tuning[1],
        }


def _as_lightning_has_it(
    place: EpochProgress | None, fit: lightning.Progress | None
) -> tuple[bool, bool]:
    """Whether it holds a batch back, as it does where it cannot tell which is the last; and
    whether it has ended the epoch before this loader did."""
    if place is None or place.is_complete or fit is None:
        return False, False
    return fit.holds_a_batch and place.batches > 0, fit.has_ended


def _ending_of(place: EpochProgress | None, fit: lightning.Progress | None) -> SavedEnding | None:
    """Lightning comes back to a pass for as long as any of its loaders has batches for it."""
    if place is None or not place.batches:
        return None
    is_in_pass = not place.is_complete if fit is None else fit.has_begun and not fit.has_ended
    if not is_in_pass:
        return None
    return {"epochs": dict(place.epochs), "was_set": False, "is_due": fit is not None}


def _dataset_state(source: Source, place: EpochProgress | None) -> Any:
    """Of the copy in this process. A stream that is read here has it in its marks."""
    if not source.iterable:
        return copy.deepcopy(source.dataset.state_dict()) if has_state(source.dataset) else None
    is_read_here = isinstance(place, StreamPlace) and not place.workers
    return None if is_read_here else opening_state(source.dataset)


def _load_dataset(dataset: Any, state: Any) -> None:
    if state is None or not has_state(dataset):
        return
    # Loading a stream's state may also tell its next pass to resume, so that is not done idly.
    if not isinstance(dataset, IterableDataset) or checksum(opening_state(dataset)) != checksum(
        state
    ):
        dataset.load_state_dict(copy.deepcopy(state))


def _describe(loader: Any, source: Source, order_sources: OrderSources) -> dict[str, Any]:
    sampler = inner_sampler(order_sources.sampler)
    return {
        "the kind of dataset": "iterable" if source.iterable else "map-style",
        "the number of samples": length_of(source.dataset),
        "the batch size": source.batch_size,
        "the sampler": None if source.iterable else type(sampler).__name__,
        "the number of ranks": getattr(sampler, "num_replicas", None),
        "drop_last": str(source.drop_last),
        # Only a sampler that gives all of its epochs one length has a length to compare.
        "the number of batches": epoch_length(loader, source) if is_plain(sampler) else None,
    }


def _check_data(then: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in now.items():
        if then.get(name, value) != value:
            raise Unusable(f"it is from other data: {name} was {then[name]}, and is {value}")


def _fit_to_this_rank(state: State, order_sources: OrderSources) -> None:
    """A framework saves one rank's state and gives it to all. Only the count holds for them."""
    order = state["order"]
    stream = state["stream"]
    moments: list[SavedMoment | None] = [state["now"]]
    state["seedings"] = []
    if state["data"].get("the kind of dataset") == "iterable":
        state["dataset"] = None
    if order is not None:
        order.update({"last_keys": None, "mark": {}, "mark_at": 0, "repeats": []})
        moments += [order["opened"], order["first"], order["ahead"]]
    if stream is not None:
        stream.update({"marks": None, "turn": 0, "waiting": []})
        moments.append(stream["opened"])
    if state["seeds"] != order_sources.seeds() and not order_sources.know_their_rank:
        # Ranks that differ only in their seeds would all read the saved rank's samples.
        for moment in filter(None, moments):
            moment.update({"generators": {}, "states": {}})


def _warn(message: str) -> None:
    warnings.warn(f"loadtune: {message}", stacklevel=2)
