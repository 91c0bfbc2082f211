"""The batches of one epoch, as tasks that any reader can make with the same result."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from loadtune.screen.source import length_of
from loadtune.system.random_streams import Streams, branch_streams, streams_kept

# These draw from the global streams only when they are first asked.
_PLAIN_SAMPLERS = (
    list,
    range,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_MOST_KEYS_AT_ONCE = 10_000_000


class Task(NamedTuple):
    position: int
    keys: Any


class Tasks:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items: Iterator[Task] = itertools.starmap(Task, enumerate(items))
        self.thread = threading.get_ident()
        self._waiting: deque[Task] = deque()
        # Held back, so that the loop meets it after the same batch whatever the prefetch depth.
        self.sampler_error: Exception | None = None

    def take(self) -> Task | None:
        return self._waiting.popleft() if self._waiting else self._pull()

    def peek(self) -> Task | None:
        if not self._waiting and (task := self._pull()) is not None:
            self._waiting.append(task)
        return self._waiting[0] if self._waiting else None

    def put_back(self, tasks: Iterable[Task]) -> None:
        self._waiting = deque(sorted([*tasks, *self._waiting], key=lambda task: task.position))

    def _pull(self) -> Task | None:
        try:
            return next(self._items, None)
        except Exception as error:
            self.sampler_error, self._items = error, iter(())
            return None


class Feed:
    """One pool's stretch of the tasks. It ends early when it is cut."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self.thread = tasks.thread
        self.is_cut = False
        self.outstanding: dict[int, Task] = {}

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Task:
        task = None if self.is_cut else self._tasks.take()
        if task is None:
            self.is_cut = True
            raise StopIteration
        self.outstanding[task.position] = task
        return task


def sampler_items(index_sampler: Iterable[Any], epoch: int) -> Iterator[Any]:
    """Iterates a sampler so that how far ahead it is read changes no random stream."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    items = iter(index_sampler)
    if type(sampler) not in _PLAIN_SAMPLERS:
        return _on_own_streams(items, epoch)
    # RandomSampler draws from its generator again at its end, which a `break` may never reach.
    if getattr(sampler, "generator", None) and (length_of(sampler) or 0) <= _MOST_KEYS_AT_ONCE:
        return iter(list(items))
    return items


def _on_own_streams(items: Iterator[Any], epoch: int) -> Iterator[Any]:
    """The first item sees the real streams, as under the stock loader; the rest, a branch."""
    first = [_detached(item) for item in itertools.islice(items, 1)]
    streams = branch_streams(epoch)
    yield from first
    while first:
        with streams_kept():
            streams.restore()
            first = [_detached(item) for item in itertools.islice(items, 1)]
            streams = Streams()
        yield from first


def _detached(item: Any) -> Any:
    """Some batch samplers refill one list."""
    return list(item) if type(item) is list else item
