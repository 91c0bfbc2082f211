"""The first stage: the keys of each batch, which any reader can fetch with the same result."""

import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from loadtune.records.errors import describe_error
from loadtune.system.generators import seed_generator
from loadtune.system.rng import derive_seed, seed_rngs

# Among a sampler's items: the next one must wait until the loop has had those before it.
NOT_YET = object()


class Repeat(NamedTuple):
    """An earlier epoch's `seed`, for one global generator that the user has seeded as it was then.

    With a `fingerprint`, it holds only if `worker_init_fn` leaves that in worker 0.
    """

    generator: int
    seed: int
    fingerprint: int | None = None


class Request(NamedTuple):
    """One batch to fetch. `seed` stands for the epoch and the rank; None seeds nothing."""

    number: int
    keys: Any
    seed: int | None = None
    repeats: tuple[Repeat, ...] = ()
    # Stands for the epoch and the rank, for the generators of the dataset's transforms. The reader
    # adds those, each with a salt.
    transform_seed: int | None = None
    generators: tuple[tuple[Any, int], ...] = ()

    def seed_rngs(self) -> None:
        if self.seed is None:
            return
        seed_rngs(derive_seed(self.seed, self.number))
        for repeat in self.repeats:
            if repeat.fingerprint is None:
                seed_rngs(derive_seed(repeat.seed, self.number), [repeat.generator])
        for generator, salt in self.generators:
            seed_generator(generator, derive_seed(self.transform_seed, self.number, salt))


class NextEpochGuess(Protocol):
    """What a reader needs of a `Forecast`, to start on the next epoch early."""

    is_late: bool

    def rng_state(self) -> bytes: ...

    def guess(self, count: int) -> list[Request]: ...

    def note(self, is_hit: bool) -> None: ...


class Keys:
    """Numbers a sampler's items, and makes a request of each. While it `is_held` it gives none."""

    def __init__(self, items: Iterable[Any], seed: int | None = None) -> None:
        self.seed = seed
        self._readers = 0
        self.repeats: tuple[Repeat, ...] = ()
        self.transform_seed: int | None = None
        self.release(items, itertools.count())
        self._waiting: deque[Request] = deque()
        # Held back, so that the loop meets it after the same batch whatever the prefetch depth.
        self.sampler_error: Exception | None = None
        # Set where the next epoch's requests can be guessed.
        self.forecast: NextEpochGuess | None = None

    def release(self, items: Iterable[Any], numbers: Iterator[int]) -> None:
        self._items = iter(items)
        self._numbers = numbers
        self.is_held = False

    def reader_seed(self) -> int:
        """A new seed for each reader, so that one that starts in mid-epoch repeats no draws."""
        self._readers += 1
        seed = self.seed or 0
        return seed if self._readers == 1 else derive_seed(seed, "reader", self._readers) >> 1

    def request(self, number: int, keys: Any) -> Request:
        return Request(number, keys, self.seed, self.repeats, self.transform_seed)

    def take(self) -> Request | None:
        return self._waiting.popleft() if self._waiting else self._draw()

    def peek(self) -> Request | None:
        if not self._waiting and not self.is_held:
            request = self._draw()
            if request is not None:
                self._waiting.append(request)
        return self._waiting[0] if self._waiting else None

    def put_back(self, requests: Iterable[Request]) -> None:
        self._waiting = deque(sorted([*requests, *self._waiting], key=lambda r: r.number))

    def stop(self) -> None:
        self._items = iter(())
        self._waiting = deque()

    def _draw(self) -> Request | None:
        try:
            for keys in self._items:
                return None if keys is NOT_YET else self.request(next(self._numbers), keys)
        except Exception as error:
            self.sampler_error = error
        self._items = iter(())
        return None


class RequestQueue:
    """One reader's share of an epoch's requests. It ends early when it is cut.

    One that is `for_workers` ends at a request that cannot be pickled, which torch's queue would
    drop, leaving the loop to wait for ever.
    """

    def __init__(self, keys: Keys, *, for_workers: bool = False) -> None:
        self.keys = keys
        self.is_cut = False
        # Those that the reader has taken, and not yet delivered.
        self.outstanding: dict[int, Request] = {}
        # Those that are the reader's, and that it has still to take.
        self.reserved: deque[Request] = deque()
        self.send_error: str | None = None
        self._for_workers = for_workers

    @property
    def owes(self) -> bool:
        return bool(self.outstanding or self.reserved)

    def cut(self, after: int = 0) -> None:
        """Gives `after` more requests, and leaves the rest to the next queue."""
        if not self.is_cut:
            self.reserved += filter(None, (self.keys.take() for _ in range(after)))
        self.is_cut = True

    def retry(self) -> None:
        """Gives the outstanding requests once more."""
        self.reserved.extendleft(reversed(self.outstanding.values()))
        self.outstanding = {}

    def give_back(self) -> None:
        """Leaves all that it owes to the next queue."""
        self.keys.put_back([*self.outstanding.values(), *self.reserved])
        self.outstanding = {}
        self.reserved = deque()

    def take(self) -> Request | None:
        """The next request, which is then outstanding. None at the end."""
        if self.reserved:
            request: Request | None = self.reserved.popleft()
        else:
            request = None if self.is_cut else self.keys.take()
        if request is None:
            self.is_cut = True
        else:
            self.outstanding[request.number] = request
        return request

    def __iter__(self) -> "RequestQueue":
        return self

    def __next__(self) -> Request:
        if self.keys.is_held:
            raise StopIteration
        request = self.take()
        if request is None or (self._for_workers and not self._can_send(request)):
            raise StopIteration
        return request

    def _can_send(self, request: Request) -> bool:
        try:
            pickle.dumps(request.keys)
        except Exception as error:
            self.send_error = describe_error(error)
            return False
        return True
