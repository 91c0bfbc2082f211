"""A map-style epoch's order. To resume it, the sampler is run again and no sample is read."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from loadtune.live.reseeding import PassSeeding
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_pass import SamplerPass, open_pass
from loadtune.live.resume.sampler_state import OrderSources, SamplerState
from loadtune.pipeline.forecast import draw_seed, seed_of_epoch
from loadtune.pipeline.keys import Keys, Repeat
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.loader_state import SavedOrder, UnusableState
from loadtune.state.values.digest import checksum
from loadtune.system.rng import GENERATOR_NAMES, rng_kept

# Enough of a batch's keys to tell two orders apart.
_CHECKED_KEYS = 8


@dataclass
class _Deliveries:
    """Which batches the loop has had: those numbered below `reached`, but for those `owed`.

    A batch is owed only where `in_order=False` has let a later one overtake it.
    """

    reached: int = 0
    owed: set[int] = field(default_factory=set)
    # The keys of the batch before `reached`.
    last_keys: Any = None

    def add(self, number: int, keys: Any) -> None:
        if number >= self.reached:
            self.owed.update(range(self.reached, number))
            self.reached = number + 1
            self.last_keys = keys
        self.owed.discard(number)

    def has(self, number: int) -> bool:
        return number < self.reached and number not in self.owed

    @property
    def oldest_needed(self) -> int:
        """The first item that a replay must read: one that is owed, or the one that it checks."""
        return max(0, min(self.owed, default=self.reached - 1))


@dataclass
class _EpochStates:
    """What decided the order, at each point of an epoch that a replay has to pass through."""

    # When `iter()` was called.
    opened: SamplerState
    # Just before the sampler was first asked.
    first: SamplerState | None = None
    # When the loop broke off, before the draws that were made ahead were taken back.
    broken_off: SamplerState | None = None


class MapEpoch(EpochProgress):
    """One epoch over a map-style dataset: its keys, and how far the loop has come through them.

    `open` starts a new one, and `replay` a saved one. `keys` are then held until `begin`, so that
    readers can start before the sampler is asked.
    """

    # These two are set when it is opened.
    sampler_pass: SamplerPass
    _states: _EpochStates

    def __init__(self, order_sources: OrderSources) -> None:
        super().__init__()
        self.order_sources = order_sources
        self.keys = Keys(())
        self.keys.is_held = True
        self.is_opened = False
        self.number = 0
        self.seed = 0
        self.seeding: PassSeeding | None = None
        self._deliveries = _Deliveries()
        # By their numbers: items that a replay has read, and that the loop is still to have.
        self._replayed: dict[int, Any] = {}

    @property
    def is_unused(self) -> bool:
        """Whether the sampler has not been asked for an item yet, here or before it was saved."""
        return not self.is_opened or self._states.first is None

    @property
    def epochs(self) -> dict[str, int]:
        if not self.is_opened:
            return {}
        return (self._states.first or self._states.opened).epochs

    @property
    def asked(self) -> int:
        """How many items the sampler has been asked for."""
        return self.sampler_pass.asked

    @property
    def has_had_all(self) -> bool:
        """Whether the loop has had `len(loader)` batches, though it may not have asked for more."""
        return self.batches == self.order_sources.length() and not self._deliveries.owed

    def open(self, number: int, seed: int | None = None) -> None:
        """Starts a new epoch with the same calls, in the same order, as torch's `iter()`."""
        order_sources = self.order_sources
        # A replay that found no batch left, or failed, may have come first.
        self.batches = 0
        self._deliveries = _Deliveries()
        self._replayed = {}
        self.keys.repeats = ()
        self._states = _EpochStates(order_sources.snapshot(with_globals=True))
        self.sampler_pass = open_pass(order_sources, salts=[number] * len(GENERATOR_NAMES))
        if seed is None:
            seed = draw_seed(order_sources.generator)
        self._mark_opened(number, seed)

    def begin(self, guard: Callable[[Iterator[Any]], Iterator[Any]], seeding: PassSeeding) -> None:
        """Releases the keys, when the loop asks for its first batch. `guard` wraps the sampler.

        The sampler's first draw comes now, as it does in torch's loader with no workers.
        """
        self.seeding = seeding
        if self.is_unused:
            self.sampler_pass.salts = seeding.salts()
            self.keys.repeats = seeding.repeats()
            self._states.first = self.order_sources.snapshot(with_globals=True)
        replayed = self._replayed
        self._replayed = {}
        numbers = itertools.chain(replayed, itertools.count(self.sampler_pass.asked))
        items = guard(self.sampler_pass)
        if replayed:
            items = itertools.chain(replayed.values(), items)
        self.keys.release(items, numbers)

    def delivered(self, fetched: FetchedBatch) -> None:
        self.batches += 1
        self._deliveries.add(fetched.number, fetched.keys)
        self.sampler_pass.delivered(fetched.number)
        if self.seeding is not None:
            self.seeding.delivered(fetched)
        if self.sampler_pass.snapshots.is_needed:
            self.sampler_pass.snapshots.forget_before(self._deliveries.oldest_needed)

    def end(self, complete: bool) -> None:
        super().end(complete)
        if not self.is_opened:
            return
        if complete:
            self.sampler_pass.finish()
        else:
            self._states.broken_off = self.order_sources.snapshot()
            self.sampler_pass.break_off()

    def saved(self, now: SamplerState, without_last: bool = False) -> SavedOrder | None:
        """Describes the epoch for `replay`. `without_last` counts the last batch as still owed.

        A complete epoch needs none, unless the sampler has a state of its own. That may say that
        its pass is used up, so a replay must run it to that end too.
        """
        if self.is_complete and not self.order_sources.has_own_states:
            return None
        deliveries = self._deliveries
        states = self._states
        owed = set(deliveries.owed)
        if without_last and deliveries.reached:
            owed.add(deliveries.reached - 1)
        mark_at, mark = self.sampler_pass.snapshots.latest(deliveries.oldest_needed)
        return {
            "number": self.number,
            "seed": self.seed,
            "reached": deliveries.reached,
            "owed": sorted(owed),
            "last_keys": _checksum(deliveries.last_keys) if deliveries.reached else None,
            "is_over": self.is_complete or self.has_had_all,
            "opened": states.opened.saved(),
            "first": states.first.saved() if states.first else None,
            "ahead": (states.broken_off or now).saved(),
            "asked": self.sampler_pass.asked,
            "mark": mark,
            "mark_at": mark_at,
            "repeats": [list(repeat) for repeat in self.keys.repeats],
            "salts": list(self.sampler_pass.salts),
        }

    def replay(self, saved: SavedOrder) -> bool:
        """Runs the sampler to where it was saved, and returns whether any batch is left.

        The global generators are not moved.
        """
        self._deliveries = _Deliveries(saved["reached"], set(saved["owed"]))
        self.batches = self._deliveries.reached - len(self._deliveries.owed)
        self._states = _EpochStates(SamplerState.load(saved["opened"]))
        if saved["first"]:
            self._states.first = SamplerState.load(saved["first"])
        self.keys.repeats = tuple(Repeat._make(repeat) for repeat in saved["repeats"])
        with rng_kept():
            # If the sampler's own state holds its position, that gets there at once.
            is_there = bool(saved["mark"]) and self._run_sampler(saved, saved["mark_at"])
            if not is_there:
                is_there = self._run_sampler(saved, 0)
            if not is_there and not saved["is_over"]:
                raise UnusableState("the sampler does not give the order that it gave then")
            self.order_sources.restore(SamplerState.load(saved["ahead"]))
        self._mark_opened(saved["number"], saved["seed"])
        if self.is_unused:
            return True
        if not self._replayed:
            self._replayed = self._read_until(self.sampler_pass.asked + 1)
        return bool(self._replayed)

    def _mark_opened(self, number: int, seed: int) -> None:
        self.number = number
        self.seed = seed
        self.is_opened = True
        self.keys.seed = seed_of_epoch(seed)

    def _run_sampler(self, saved: SavedOrder, start: int) -> bool:
        """Reads the sampler as far as it had been read: from its start, or from its own state.

        Returns whether it gave the same keys for the loop's last batch.
        """
        deliveries = self._deliveries
        oldest = deliveries.oldest_needed
        opened = self._states.opened
        first = self._states.first
        if start:
            opened = replace(opened, states=saved["mark"])
        if start and first is not None:
            first = replace(first, states={})
        self.order_sources.restore(opened, rewinds=True)
        self.sampler_pass = open_pass(
            self.order_sources, saved["salts"], start, skipped=oldest - start
        )
        if first is not None:
            self.order_sources.restore(first)
        items = self._read_until(saved["asked"])
        self.sampler_pass.snapshots.start_from(start, saved["mark"], first=oldest)
        self._replayed = {n: keys for n, keys in items.items() if not deliveries.has(n)}
        if not deliveries.reached:
            return True
        last = deliveries.reached - 1
        deliveries.last_keys = items.get(last)
        self.sampler_pass.delivered(last)
        return last in items and saved["last_keys"] in (None, _checksum(deliveries.last_keys))

    def _read_until(self, stop: int) -> dict[int, Any]:
        """Takes the sampler's next items that are numbered below `stop`, by their numbers."""
        return dict(zip(range(self.sampler_pass.asked, stop), self.sampler_pass, strict=False))


def _checksum(keys: Any) -> int:
    """Digests a batch's first keys into 32 bits, which any format can hold."""
    first = keys[:_CHECKED_KEYS] if isinstance(keys, list) else [keys]
    # Accelerate saves at every batch, so the usual keys take the short way.
    if all(type(key) in (int, str) for key in first):
        return zlib.crc32(ascii(first).encode())
    return checksum(first) % 2**32
