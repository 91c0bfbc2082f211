"""Keys like the sampler's, without touching the sampler, at a cost that ignores its length."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from loadtune.pipeline.source import length_of
from loadtune.records.errors import LoadtuneError
from loadtune.screen.copies import disposable_copy, is_used_up_by_reading, one_shot_error
from loadtune.system.failures import Failure
from loadtune.system.rng import rng_kept, seed_rngs
from loadtune.system.torch_internals import index_sampler

# One to warm up on, 16 to compare and 16 to time.
KEYS_WANTED = 33
_GOLDEN = (5**0.5 - 1) / 2


def _permutation(size: int, shift: int) -> Callable[[int], int]:
    """Visits 0..size-1 once each, spread evenly from the start, with no table."""
    stride = max(1, int(size * _GOLDEN))
    while math.gcd(stride, size) != 1:
        stride += 1
    return lambda place: (place * stride + shift) % size


def _stock_sampler(loader: data.DataLoader[Any]) -> tuple[Any, int] | None:
    """torch's own sampler over 0..n-1, with n, if that is what the loader has."""
    batches: Any = loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if batches is not None and type(batches) is not data.BatchSampler:
        return None
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        size = length_of(sampler.data_source)
    else:
        size = length_of(sampler.dataset) if type(sampler) is data.DistributedSampler else None
    return (sampler, size) if size else None


def spread_keys(loader: data.DataLoader[Any]) -> list[int]:
    """A few keys from all over the dataset; none if only its own sampler knows them."""
    _, size = _stock_sampler(loader) or (None, 0)
    return list(map(_permutation(size, 0), range(min(size, KEYS_WANTED)))) if size else []


class TrialKeys:
    """An endless run of the sampler's items, which repeats none until it has given them all."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        self._batched = loader.batch_sampler is not None
        self._random = random.Random(0)
        self.fresh = True
        sampler, _ = (stock := _stock_sampler(loader)) or (None, 0)
        self._shuffles = getattr(sampler, "shuffle", type(sampler) is data.RandomSampler)
        self._items = self._stock_items(*stock) if stock else self._own_items()

    def take(self, count: int) -> Iterator[Any]:
        return itertools.islice(self._items, count)

    def for_screen(self) -> list[Any]:
        keys: list[Any] = spread_keys(self._loader)
        with rng_kept():
            seed_rngs(0)
            while len(keys) < KEYS_WANTED and not _stock_sampler(self._loader):
                item = next(self._items)
                keys += list(item) if self._batched else [item]
        return keys[:KEYS_WANTED]

    def again(self, items: list[Any]) -> Iterator[Any]:
        """The same samples as a next epoch would order them."""
        if not self._shuffles:
            return iter(items)
        keys = [key for item in items for key in item] if self._batched else list(items)
        self._random.shuffle(keys)
        rest = iter(keys)
        return (list(itertools.islice(rest, len(i))) for i in items) if self._batched else rest

    def _stock_items(self, sampler: Any, size: int) -> Iterator[Any]:
        batches: Any = self._loader.batch_sampler
        # It may be too large for len().
        count, step = sampler.__len__(), batches.batch_size if self._batched else 1
        rank, ranks = getattr(sampler, "rank", 0), getattr(sampler, "num_replicas", 1)
        end = count - count % step if self._batched and batches.drop_last else count
        while end:
            order = _permutation(size, self._random.randrange(size))
            for start in range(0, end, step):
                places = range(start * ranks + rank, min(start + step, end) * ranks, ranks)
                keys = list(map(order, places)) if self._shuffles else [p % size for p in places]
                yield keys if self._batched else keys[0]
            self.fresh = False

    def _own_items(self) -> Iterator[Any]:
        loader = self._loader
        sampler = index_sampler(loader)
        twin = disposable_copy(sampler, shared=[loader.dataset])
        inner = (getattr(each, "sampler", None) for each in (sampler, twin))
        for part, copied in ((sampler, twin), inner):
            if part is copied and is_used_up_by_reading(part):
                raise one_shot_error("a sampler that is an iterator")
        while True:
            empty = True
            try:
                for item in twin:
                    empty = False
                    yield list(item) if type(item) is list else item
            except Exception as error:
                raise Failure(error, "the sampler").as_loadtune_error() from error
            if empty and self.fresh:
                raise LoadtuneError("The sampler gives no batch. Check its length and drop_last.")
            if empty:
                twin = disposable_copy(sampler, shared=[loader.dataset])
            self.fresh = False
