"""A map-style epoch's order. To resume it, the sampler is run again and no sample is read."""

import itertools
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from loadtune.live.reseeding import PassSeeding
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import OrderSources, SamplerState
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.forecast import draw_seed, seed_of_epoch
from loadtune.pipeline.keys import Keys, Repeat
from loadtune.pipeline.samplers import SamplerEpoch
from loadtune.pipeline.source import sampler_length
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.loader_state import SavedOrder, Unusable
from loadtune.state.summary import checksum
from loadtune.system.rng import GENERATOR_NAMES, rng_kept

# Enough of a batch's keys to tell two orders apart.
_CHECKED_KEYS = 8


class _Reading:
    """The sampler's items from number `asked` on, with its own states along the way."""

    def __init__(self, order_sources: OrderSources, items: Iterator[Any], asked: int = 0) -> None:
        self._order_sources = order_sources
        self._items = items
        self.asked = asked
        self._throttle = SnapshotThrottle() if order_sources.has_states else None
        # Each was taken before the item of that number.
        self.marks: deque[tuple[int, bytes]] = deque()

    def __iter__(self) -> "_Reading":
        return self

    def __next__(self) -> Any:
        if self._throttle and self.asked and (mark := self._throttle.take(self._pickled_states)):
            self.marks.append((self.asked, mark))
        self.asked += 1
        return next(self._items)

    def _pickled_states(self) -> bytes:
        return pickle.dumps(self._order_sources.states())


class MapEpoch(EpochProgress):
    """Its `keys` are held until `begin`, so that readers can start before the sampler is asked."""

    epoch: SamplerEpoch

    def __init__(self, order_sources: OrderSources) -> None:
        super().__init__()
        self.order_sources = order_sources
        self.keys = Keys(())
        self.number = 0
        self.seed = 0
        self.keys.is_held = True
        self.is_opened = False
        self._reached = 0
        self._owed = set[int]()
        self._last_keys = None
        self._first: SamplerState | None = None
        self._broken_at: SamplerState | None = None
        # Items that a replay has read, and that the loop is still to have.
        self._in_hand: dict[int, Any] = {}
        self._length: int | None = None
        self.seeding: PassSeeding | None = None

    def open(self, number: int, seed: int | None = None) -> None:
        """The same calls, in the same order, as the stock loader's `iter()`."""
        order_sources = self.order_sources
        self._first = None
        self._in_hand = {}
        self.batches = 0
        self._reached = 0
        self._owed = set()
        self._opened = order_sources.moment(with_globals=True)
        self._salts = [number] * len(GENERATOR_NAMES)
        self.keys.repeats = ()
        self.epoch = SamplerEpoch(order_sources.sampler, self._salts)
        self._reading = _Reading(order_sources, self.epoch.items)
        self._number_as(number, draw_seed(order_sources.generator) if seed is None else seed)

    @property
    def is_unused(self) -> bool:
        return self._first is None

    @property
    def epochs(self) -> dict[str, int]:
        return (self._first or self._opened).epochs if self.is_opened else {}

    @property
    def asked(self) -> int:
        """How many items the sampler has been asked for."""
        return self._reading.asked

    @property
    def has_had_all(self) -> bool:
        self._length = self._length or sampler_length(self.order_sources.sampler)
        return self.batches == self._length and not self._owed

    def begin(
        self, watched: Callable[[Iterator[Any]], Iterator[Any]], seeding: PassSeeding
    ) -> None:
        """The sampler's first draw comes now, as it does in torch's loader with no workers."""
        self.seeding = seeding
        if self.is_unused:
            self._salts[:] = seeding.salts()
            self.keys.repeats = seeding.repeats()
        self._first = self._first or self.order_sources.moment(with_globals=True)
        in_hand = self._in_hand
        self._in_hand = {}
        numbers = itertools.chain(in_hand, itertools.count(self._reading.asked))
        self.keys.release(itertools.chain(in_hand.values(), watched(self._reading)), numbers)

    def delivered(self, fetched: FetchedBatch) -> None:
        self.batches += 1
        if (number := fetched.number) >= self._reached:
            self._owed.update(range(self._reached, number))
            self._reached = number + 1
            self._last_keys = fetched.keys
        self._owed.discard(number)
        self.epoch.delivered(number)
        if self.seeding is not None:
            self.seeding.delivered(fetched)
        marks = self._reading.marks
        while len(marks) > 1 and marks[1][0] <= self._oldest_needed:
            marks.popleft()

    def end(self, complete: bool) -> None:
        super().end(complete)
        if self.is_opened and complete:
            self.epoch.finished()
        elif self.is_opened:
            self._broken_at = self.order_sources.moment()
            self.epoch.broken_off()

    def saved(self, now: SamplerState, without_last: bool = False) -> SavedOrder | None:
        """A sampler's own state may say that its pass is used up, so it is run to that end too."""
        if self.is_complete and not self.order_sources.has_states:
            return None
        marks = [mark for mark in self._reading.marks if mark[0] <= self._oldest_needed]
        at, mark = marks[-1] if marks else (0, None)
        return {
            "number": self.number,
            "seed": self.seed,
            "reached": self._reached,
            "owed": sorted(self._owed | ({self._reached - 1} - {-1} if without_last else set())),
            "last_keys": _checksum(self._last_keys) if self._reached else None,
            "is_over": self.is_complete or self.has_had_all,
            "opened": self._opened.saved(),
            "first": self._first.saved() if self._first else None,
            "ahead": (self._broken_at or now).saved(),
            "asked": self._reading.asked,
            "mark": pickle.loads(mark) if mark else {},
            "mark_at": at,
            "repeats": [list(repeat) for repeat in self.keys.repeats],
            "salts": list(self._salts),
        }

    def replay(self, saved: SavedOrder) -> bool:
        """Tells whether any batch is left. The global generators are not moved."""
        self._reached = saved["reached"]
        self._owed = set(saved["owed"])
        self.batches = self._reached - len(self._owed)
        self._opened = SamplerState.load(saved["opened"])
        self._first = SamplerState.load(saved["first"]) if saved["first"] else None
        self._salts = list(saved["salts"])
        self.keys.repeats = tuple(Repeat._make(repeat) for repeat in saved["repeats"])
        with rng_kept():
            # A state that holds the sampler's position gets there at once. No other passes.
            is_there = bool(saved["mark"]) and self._run_sampler(saved, saved["mark_at"])
            if not (is_there or self._run_sampler(saved, 0) or saved["is_over"]):
                raise Unusable("the sampler does not give the order that it gave then")
            self.order_sources.restore(SamplerState.load(saved["ahead"]))
        self._number_as(saved["number"], saved["seed"])
        if self._first is not None and not self._in_hand:
            self._in_hand = dict(zip([self._reading.asked], self._reading, strict=False))
        return self._first is None or bool(self._in_hand)

    @property
    def _oldest_needed(self) -> int:
        return max(0, min(self._owed, default=self._reached - 1))

    def _number_as(self, number: int, seed: int) -> None:
        self.number = number
        self.seed = seed
        self.is_opened = True
        self.keys.seed = seed_of_epoch(seed)

    def _run_sampler(self, saved: SavedOrder, start: int) -> bool:
        """As far as it had been read. True if it gave the same keys for the loop's last batch."""
        order_sources = self.order_sources
        first = self._first
        oldest = self._oldest_needed
        opened = replace(self._opened, states=saved["mark"]) if start else self._opened
        order_sources.restore(opened, rewinds=True)
        self.epoch = SamplerEpoch(order_sources.sampler, self._salts, start, oldest - start)
        if first is not None:
            order_sources.restore(replace(first, states={}) if start else first)
        reading = self._reading = _Reading(order_sources, self.epoch.items, oldest)
        items = dict(zip(range(oldest, saved["asked"]), reading, strict=False))
        # The first was taken before the items that were passed over.
        reading.marks = deque(mark for mark in reading.marks if mark[0] > oldest)
        reading.marks.extendleft([(start, pickle.dumps(saved["mark"]))] if start else [])
        self._in_hand = {n: k for n, k in items.items() if n >= self._reached or n in self._owed}
        if not self._reached:
            return True
        self._last_keys = items.get(self._reached - 1)
        self.epoch.delivered(self._reached - 1)
        return self._reached - 1 in items and saved["last_keys"] in (
            None,
            _checksum(self._last_keys),
        )


def _checksum(keys: Any) -> int:
    """Of 32 bits, which any format can hold."""
    first = keys[:_CHECKED_KEYS] if isinstance(keys, list) else [keys]
    # Accelerate saves at every batch, so the usual keys take the short way.
    is_usual = all(type(key) in (int, str) for key in first)
    return zlib.crc32(ascii(first).encode()) if is_usual else checksum(first) % 2**32
