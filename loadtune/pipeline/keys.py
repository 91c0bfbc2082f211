"""The first stage: the keys of each batch, which any reader can fetch with the same result."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from loadtune.system.rng import derive_seed, seed_rngs
from loadtune.system.snapshot import seed_generator

if TYPE_CHECKING:
    from loadtune.pipeline.forecast import Forecast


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


class Keys:
    """Numbers a sampler's items. While it `is_held` it gives none."""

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
        self.forecast: Forecast | None = None

    def release(self, items: Iterable[Any], numbers: Iterator[int]) -> None:
        self._items = iter(items)
        self._numbers = numbers
        self.is_held = False

    def reader_seed(self) -> int:
        """Another for each, or a reader that starts in mid-epoch would replay earlier draws."""
        self._readers += 1
        seed = self.seed or 0
        return seed if self._readers == 1 else derive_seed(seed, "reader", self._readers) >> 1

    def request(self, number: int, keys: Any) -> Request:
        return Request(number, keys, self.seed, self.repeats, self.transform_seed)

    def take(self) -> Request | None:
        return self._waiting.popleft() if self._waiting else self._draw()

    def peek(self) -> Request | None:
        if not (self._waiting or self.is_held) and (request := self._draw()) is not None:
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
    """The requests that one reader takes. It ends early when it is cut."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.is_cut = False
        self.outstanding: dict[int, Request] = {}
        # Its own, still to be handed to the reader.
        self.reserved: deque[Request] = deque()

    def cut(self, after: int = 0) -> None:
        """It gives `after` more requests, and the rest go to whichever feed asks next."""
        if not self.is_cut:
            self.reserved += filter(None, (self.keys.take() for _ in range(after)))
        self.is_cut = True

    def give_back(self) -> None:
        self.keys.put_back([*self.outstanding.values(), *self.reserved])
        self.outstanding = {}
        self.reserved = deque()

    @property
    def owes(self) -> bool:
        return bool(self.outstanding or self.reserved)

    def __iter__(self) -> "RequestQueue":
        return self

    def __next__(self) -> Request:
        if self.keys.is_held:
            raise StopIteration
        request = None if self.is_cut else self.keys.take()
        request = self.reserved.popleft() if self.reserved else request
        if request is None:
            self.is_cut = True
            raise StopIteration
        self.outstanding[request.number] = request
        return request
