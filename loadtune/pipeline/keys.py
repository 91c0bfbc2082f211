"""The first stage: the keys of each batch, which any reader can fetch with the same result."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from loadtune.pipeline.source import length_of
from loadtune.pipeline.stage import Position
from loadtune.system.rng import RngState, branch_rngs, rng_kept

# These draw from the global generators only when they are first asked.
_PLAIN_SAMPLERS = (
    list,
    range,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
# A list of this many takes about 400 MB.
_MOST_KEYS_AT_ONCE = 10_000_000


class Request(NamedTuple):
    """One batch to fetch. `seed` stands for the epoch and the rank; None seeds nothing."""

    number: int
    keys: Any
    seed: int | None = None


class Keys:
    """Numbers a sampler's items. It passes over those that had been delivered at `start`."""

    def __init__(
        self, items: Iterable[Any], seed: int | None = None, start: Position | None = None
    ) -> None:
        self.seed, self.thread = seed, threading.get_ident()
        self._items, self._start, self._drawn = iter(items), start or Position(), 0
        self._waiting: deque[Request] = deque()
        # Held back, so that the loop meets it after the same batch whatever the prefetch depth.
        self.sampler_error: Exception | None = None

    def take(self) -> Request | None:
        return self._waiting.popleft() if self._waiting else self._draw()

    def peek(self) -> Request | None:
        if not self._waiting and (request := self._draw()) is not None:
            self._waiting.append(request)
        return self._waiting[0] if self._waiting else None

    def put_back(self, requests: Iterable[Request]) -> None:
        self._waiting = deque(sorted([*requests, *self._waiting], key=lambda r: r.number))

    def stop(self) -> None:
        self._items, self._waiting = iter(()), deque()

    def position(self) -> Position:
        drawn, owed = self._start
        ahead = Position(max(drawn, self._drawn), tuple(n for n in owed if n >= self._drawn))
        return ahead.owing(request.number for request in self._waiting)

    def _draw(self) -> Request | None:
        try:
            for keys in self._items:
                number, self._drawn = self._drawn, self._drawn + 1
                if number >= self._start.drawn or number in self._start.owed:
                    return Request(number, keys, self.seed)
        except Exception as error:
            self.sampler_error = error
        self._items = iter(())
        return None


class Feed:
    """The requests that one reader takes. It ends early when it is cut."""

    def __init__(self, keys: Keys) -> None:
        self.keys, self.is_cut = keys, False
        self.outstanding: dict[int, Request] = {}

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Request:
        request = None if self.is_cut else self.keys.take()
        if request is None:
            self.is_cut = True
            raise StopIteration
        self.outstanding[request.number] = request
        return request


def sampler_items(index_sampler: Iterable[Any], epoch: int) -> Iterator[Any]:
    """Iterates a sampler so that how far ahead it is read changes no random state."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    items = iter(index_sampler)
    if type(sampler) not in _PLAIN_SAMPLERS:
        return _on_own_rngs(items, epoch)
    # RandomSampler draws from its generator again at its end, which a `break` may never reach.
    if getattr(sampler, "generator", None) and (length_of(sampler) or 0) <= _MOST_KEYS_AT_ONCE:
        return iter(list(items))
    return items


def _on_own_rngs(items: Iterator[Any], epoch: int) -> Iterator[Any]:
    """The first item sees the real generators, as under the stock loader; the rest, a branch."""
    first = [_detached(item) for item in itertools.islice(items, 1)]
    rngs = branch_rngs(epoch)
    yield from first
    while first:
        with rng_kept():
            rngs.restore()
            first = [_detached(item) for item in itertools.islice(items, 1)]
            rngs = RngState()
        yield from first


def _detached(item: Any) -> Any:
    """Some batch samplers refill one list."""
    return list(item) if type(item) is list else item
