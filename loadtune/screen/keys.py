"""Gives keys like the sampler's, without touching the sampler or listing all of its keys."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch.utils import data

from loadtune.pipeline.source import length_of
from loadtune.records.errors import LoadtuneError
from loadtune.screen.reading.sampler_copy import SamplerCopy
from loadtune.system.rng import rng_kept, seed_rngs

# One to warm up on, 16 to compare and 16 to time.
KEYS_WANTED = 33
# Steps of this share of the length spread most evenly.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _StockSampler(NamedTuple):
    """One of torch's own samplers over the keys 0 to `size` - 1."""

    size: int
    # The keys that this rank gets in an epoch.
    length: int
    shuffles: bool
    rank: int = 0
    ranks: int = 1


def _stock_sampler(loader: data.DataLoader[Any]) -> _StockSampler | None:
    """Describes the loader's sampler, unless it is the user's own or has no keys."""
    sampler: Any = loader.sampler
    if loader.batch_sampler is not None:
        if type(loader.batch_sampler) is not data.BatchSampler:
            return None
        sampler = loader.batch_sampler.sampler
    if type(sampler) is data.DistributedSampler:
        size = length_of(sampler.dataset)
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        size = length_of(sampler.data_source)
    else:
        return None
    if not size:
        return None
    # The result may be too large for len().
    length = sampler.__len__()
    if type(sampler) is data.DistributedSampler:
        return _StockSampler(size, length, sampler.shuffle, sampler.rank, sampler.num_replicas)
    return _StockSampler(size, length, shuffles=type(sampler) is data.RandomSampler)


def _permutation(size: int, shift: int) -> Callable[[int], int]:
    """A permutation of 0 to `size` - 1 that needs no table, and is spread evenly from its start."""
    stride = max(1, int(size * _GOLDEN_RATIO))
    while math.gcd(stride, size) != 1:
        stride += 1
    return lambda position: (position * stride + shift) % size


def spread_keys(loader: data.DataLoader[Any]) -> list[int]:
    """A few keys from all over the dataset; none if only the user's own sampler knows them."""
    stock = _stock_sampler(loader)
    if stock is None:
        return []
    return list(map(_permutation(stock.size, 0), range(min(stock.size, KEYS_WANTED))))


class TrialKeys:
    """An endless run of the sampler's items, which repeats none until it has given them all.

    A sampler of the user's own is read through a `SamplerCopy`, which lasts until `close`.
    """

    def __init__(self, loader: data.DataLoader[Any], guards_files: bool = True) -> None:
        self._loader = loader
        self._guards_files = guards_files
        self._cleanup = ExitStack()
        self._batched = loader.batch_sampler is not None
        self._random = random.Random(0)
        # Whether no item has been given twice yet.
        self.fresh = True
        self._stock = _stock_sampler(loader)
        self._items = self._stock_items(self._stock) if self._stock else self._own_items()

    def close(self) -> None:
        self._cleanup.close()

    def take(self, count: int) -> Iterator[Any]:
        """The next `count` items: lists of keys, or single keys for a loader with no batching."""
        return itertools.islice(self._items, count)

    def for_screen(self) -> list[Any]:
        """Single keys, as many as the screen reads."""
        if self._stock:
            return spread_keys(self._loader)
        keys: list[Any] = []
        with rng_kept():
            seed_rngs(0)
            while len(keys) < KEYS_WANTED:
                item = next(self._items)
                keys += list(item) if self._batched else [item]
        return keys[:KEYS_WANTED]

    def again(self, items: list[Any]) -> Iterator[Any]:
        """The keys of `items` once more, in an order that a next epoch could give them."""
        if not (self._stock and self._stock.shuffles):
            return iter(items)
        keys = [key for item in items for key in item] if self._batched else list(items)
        self._random.shuffle(keys)
        shuffled = iter(keys)
        if not self._batched:
            return shuffled
        return (list(itertools.islice(shuffled, len(item))) for item in items)

    def _stock_items(self, stock: _StockSampler) -> Iterator[Any]:
        batches = self._loader.batch_sampler
        step = 1
        end = stock.length
        if isinstance(batches, data.BatchSampler):
            step = batches.batch_size
            if batches.drop_last:
                end -= end % step
        while end:
            order = _permutation(stock.size, self._random.randrange(stock.size))
            for start in range(0, end, step):
                turns = range(start, min(start + step, end))
                positions = (turn * stock.ranks + stock.rank for turn in turns)
                keys = [order(at) if stock.shuffles else at % stock.size for at in positions]
                yield keys if self._batched else keys[0]
            self.fresh = False

    def _own_items(self) -> Iterator[Any]:
        copy = SamplerCopy(self._loader, self._guards_files, self._cleanup)
        while True:
            is_empty = True
            for item in copy.epoch():
                is_empty = False
                yield item
            if is_empty and self.fresh:
                raise LoadtuneError("The sampler gives no batch. Check its length and drop_last.")
            if is_empty:
                # The sampler gives only one pass.
                copy = SamplerCopy(self._loader, self._guards_files, self._cleanup)
            self.fresh = False
