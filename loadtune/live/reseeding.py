"""Makes passes alike where the user's seeding makes them alike under torch's loader.

A batch's random state comes from its epoch's seed, not from the state of the global generators. So
a pass that finds a generator as an earlier pass found it takes that pass's seed for it.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from loadtune.live.dataset_memo import last_seedings, memo_of
from loadtune.pipeline.fetch.map_style import DRAWN
from loadtune.pipeline.keys import Repeat
from loadtune.pipeline.seeding import WORKER_SEEDED
from loadtune.pipeline.source import length_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.loader_state import Seeding
from loadtune.system import twisters
from loadtune.system.rng import GENERATOR_NAMES, TORCH, may_borrow_rngs

# Rules of thumb. A loop may take turns with many seeds; each request carries the workers' ones.
_MOST_REMEMBERED = 1024
_MOST_SENT = 12


K = TypeVar("K")
V = TypeVar("V")


def restore_seedings(dataset: Any, seedings: Iterable[Seeding]) -> None:
    """Adds the seedings of a loaded state to the dataset's history.

    One that a generator is in right now is left out, unless it has been seen twice. Any script
    that seeds once at its start comes to that state again, so it proves nothing.
    """
    history = _SeedingHistory(dataset)
    now = twisters.fingerprints()
    for seeding in seedings:
        if seeding["is_repeated"] or seeding["fingerprint"] != now[seeding["generator"]]:
            history.add(seeding)


def _put_newest(table: dict[K, V], key: K, value: V) -> None:
    """Stores a value as the newest entry, and drops the oldest if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _MOST_REMEMBERED:
        del table[next(iter(table))]


def _key_of(seeding: Seeding) -> tuple[int, int, bool]:
    return seeding["generator"], seeding["fingerprint"], seeding["in_worker"]


class _SeedingHistory:
    """The states of the global generators that earlier passes began with, as a new pass sees them.

    It covers all passes over this dataset. A loop may make its dataset anew for each pass, so it
    also covers the last pass over any dataset of the same class and length.
    """

    def __init__(self, dataset: Any) -> None:
        self._of_dataset = memo_of(dataset).seedings
        kind = (type(dataset).__qualname__, length_of(dataset))
        self.earlier = [*self._of_dataset.values(), *last_seedings.pop(kind, ())]
        # Those of the new pass, which is now the last over this kind of dataset.
        self.latest: list[Seeding] = []
        _put_newest(last_seedings, kind, self.latest)

    def add(self, seeding: Seeding) -> None:
        _put_newest(self._of_dataset, _key_of(seeding), seeding)
        self.latest.append(seeding)

    def find(self, generator: int, fingerprint: int, *, in_worker: bool) -> Seeding | None:
        """Looks for an earlier pass that found the generator in this state."""
        wanted = (generator, fingerprint, in_worker)
        for seeding in self.earlier:
            if _key_of(seeding) == wanted:
                return {**seeding, "is_repeated": True}
        return None


class PassSeeding:
    """Finds the earlier passes that a new one repeats, and records the new one for later passes.

    It is made just before the pass's first batch. Where the user has workers, torch reads from
    what `worker_init_fn` leaves, and only the sampler draws from the loop's generators. A pass
    that `is_resumed` did not begin from them.
    """

    def __init__(
        self,
        dataset: Any,
        seed: int,
        number: int,
        *,
        has_generator: bool,
        has_own_workers: bool,
        is_resumed: bool,
    ) -> None:
        self._history = _SeedingHistory(dataset)
        self.is_resumed = is_resumed
        self._seed = seed
        self._number = number
        self._reads_in_loop = not has_own_workers
        # With no `generator`, each `iter()` moves torch's.
        self._moved_by_iter = set() if has_generator else {TORCH}
        self._is_first_batch = True
        self._seen_in_worker: set[int] = set()
        # The fingerprints that this pass found the loop's generators with, until they are recorded.
        self._unrecorded: dict[int, int] = {}
        if may_borrow_rngs() and not is_resumed:
            self._unrecorded = dict(enumerate(twisters.fingerprints()))
        # The earlier passes that found one of those generators in the same state.
        self._matches: list[Seeding] = []
        for generator, fingerprint in self._unrecorded.items():
            if match := self._history.find(generator, fingerprint, in_worker=False):
                self._matches.append(match)

    @property
    def seedings(self) -> list[Seeding]:
        """What has been recorded of this pass, for a saved state."""
        return self._history.latest

    def salts(self) -> list[int]:
        """Gives, for each generator, the number of the pass whose branch of it the sampler gets."""
        numbers = {match["generator"]: match["number"] for match in self._matches}
        return [numbers.get(generator, self._number) for generator in range(len(GENERATOR_NAMES))]

    def repeats(self) -> tuple[Repeat, ...]:
        """Gives the seeds of earlier passes that this pass's batches are to use again.

        How workers are seeded is not known yet, so they get each candidate with its fingerprint.
        """
        if self._reads_in_loop:
            others = (match for match in self._matches if match["seed"] != self._seed)
            return tuple(Repeat(match["generator"], match["seed"]) for match in others)
        of_workers = [seeding for seeding in self._history.earlier if seeding["in_worker"]]
        return tuple(
            Repeat(seeding["generator"], seeding["seed"], seeding["fingerprint"])
            for seeding in of_workers[-_MOST_SENT:]
        )

    def delivered(self, fetched: FetchedBatch) -> None:
        """Records what a batch's notes show of the generators that reading uses."""
        for generator, fingerprint in fetched.notes.get(WORKER_SEEDED, {}).items():
            if generator not in self._seen_in_worker:
                self._seen_in_worker.add(generator)
                self._record(generator, fingerprint, in_worker=True)
        drawn: set[int] = set()
        if self._reads_in_loop:
            drawn = self._unrecorded.keys() & fetched.notes.get(DRAWN, ())
        if self._unrecorded and (drawn or self._is_first_batch) and may_borrow_rngs():
            self._record_loop_generators(drawn)
        self._is_first_batch = False

    def _record_loop_generators(self, drawn: set[int]) -> None:
        """Records how the pass found each generator that has moved since, or that reading uses.

        Only a state that the generator has left can show later that it was seeded again. Reading
        draws from a borrowed generator, so a real one that has not moved is stamped.
        """
        now = twisters.fingerprints()
        for generator, found in list(self._unrecorded.items()):
            has_moved = now[generator] != found or generator in self._moved_by_iter
            if generator in drawn and not has_moved:
                twisters.stamp(generator)
            if generator in drawn or has_moved:
                del self._unrecorded[generator]
                self._record(generator, found, in_worker=False)

    def _record(self, generator: int, fingerprint: int, *, in_worker: bool) -> None:
        own: Seeding = {
            "generator": generator,
            "fingerprint": fingerprint,
            "in_worker": in_worker,
            "seed": self._seed,
            "number": self._number,
            "is_repeated": False,
        }
        earlier = self._history.find(generator, fingerprint, in_worker=in_worker)
        self._history.add(earlier or own)
