"""Makes passes alike where the user's seeding makes them alike under torch's loader.

A batch's random state comes from its epoch's seed, not from the state of the global generators. So
a pass that finds a generator as an earlier pass found it takes that pass's seed for it.
"""

from collections.abc import Iterable
from typing import Any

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


def remember(dataset: Any, seedings: Iterable[Seeding]) -> None:
    """Takes those of a loaded state. One that a generator is in right now proves nothing, unless
    it has been seen twice: any script that seeds once at its start comes to it again."""
    history = _History(dataset)
    now = twisters.fingerprints()
    for seeding in seedings:
        if seeding["is_repeated"] or seeding["fingerprint"] != now[seeding["generator"]]:
            history.add(seeding)


def _keep(table: dict[Any, Any], name: Any, value: Any) -> None:
    """As the newest entry, in place of the oldest if the table is full."""
    table.pop(name, None)
    table[name] = value
    if len(table) > _MOST_REMEMBERED:
        del table[next(iter(table))]


class _History:
    """How earlier passes over a dataset began; and the last one over any dataset like it, which
    the pass that makes this then becomes."""

    def __init__(self, dataset: Any) -> None:
        self._own = memo_of(dataset).seedings
        kind = type(dataset).__qualname__, length_of(dataset)
        self.earlier = [*self._own.values(), *last_seedings.pop(kind, ())]
        self.latest: list[Seeding] = []
        _keep(last_seedings, kind, self.latest)

    def add(self, seeding: Seeding) -> None:
        name = seeding["generator"], seeding["fingerprint"], seeding["in_worker"]
        _keep(self._own, name, seeding)
        self.latest.append(seeding)

    def find(self, generator: int, fingerprint: int, in_worker: bool) -> Seeding | None:
        wanted = generator, fingerprint, in_worker
        for seeding in self.earlier:
            if (seeding["generator"], seeding["fingerprint"], seeding["in_worker"]) == wanted:
                return {**seeding, "is_repeated": True}
        return None


class PassSeeding:
    """One pass's share of that history. It is made just before the pass's first batch.

    Where the user has workers, torch reads from what `worker_init_fn` leaves, and only the
    sampler draws from the loop's generators. A pass that `is_resumed` did not begin from them.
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
        self._history = _History(dataset)
        self.is_resumed = is_resumed
        self._seed = seed
        self._number = number
        self._reads_in_loop = not has_own_workers
        # With no `generator`, each `iter()` moves torch's.
        self._moving = set() if has_generator else {TORCH}
        self._is_first_batch = True
        self._seen_in_worker: set[int] = set()
        is_seen = may_borrow_rngs() and not is_resumed
        # The generators that are not in the history yet, as this pass found them.
        self._found = dict(enumerate(twisters.fingerprints())) if is_seen else {}
        matches = (self._history.find(*each, False) for each in self._found.items())
        self._matches = [match for match in matches if match is not None]

    @property
    def seedings(self) -> list[Seeding]:
        return self._history.latest

    def salts(self) -> list[int]:
        """For each generator, the number of the pass whose branch of it the sampler is to get."""
        numbers = {match["generator"]: match["number"] for match in self._matches}
        return [numbers.get(place, self._number) for place in range(len(GENERATOR_NAMES))]

    def repeats(self) -> tuple[Repeat, ...]:
        if self._reads_in_loop:
            others = (match for match in self._matches if match["seed"] != self._seed)
            return tuple(Repeat(match["generator"], match["seed"]) for match in others)
        sent = [seeding for seeding in self._history.earlier if seeding["in_worker"]][-_MOST_SENT:]
        return tuple(Repeat(s["generator"], s["seed"], s["fingerprint"]) for s in sent)

    def delivered(self, fetched: FetchedBatch) -> None:
        for generator, fingerprint in fetched.notes.get(WORKER_SEEDED, {}).items():
            if generator not in self._seen_in_worker:
                self._seen_in_worker.add(generator)
                self._add(generator, fingerprint, in_worker=True)
        drawn = self._found.keys() & fetched.notes.get(DRAWN, ()) if self._reads_in_loop else set()
        if self._found and (drawn or self._is_first_batch) and may_borrow_rngs():
            self._note_loops_generators(drawn)
        self._is_first_batch = False

    def _note_loops_generators(self, drawn: set[int]) -> None:
        """Only a state that the generator has left since can show that it was seeded again."""
        now = twisters.fingerprints()
        for generator, found in list(self._found.items()):
            has_moved = now[generator] != found or generator in self._moving
            if generator in drawn and not has_moved:
                twisters.stamp(generator)
            if generator in drawn or has_moved:
                self._add(generator, self._found.pop(generator), in_worker=False)

    def _add(self, generator: int, fingerprint: int, *, in_worker: bool) -> None:
        own: Seeding = {
            "generator": generator,
            "fingerprint": fingerprint,
            "in_worker": in_worker,
            "seed": self._seed,
            "number": self._number,
            "is_repeated": False,
        }
        self._history.add(self._history.find(generator, fingerprint, in_worker) or own)
