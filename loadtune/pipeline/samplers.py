"""Reads a sampler ahead, and leaves every random state as reading it on demand would have."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from loadtune.pipeline.nested import attributes
from loadtune.system.passes import OnePass
from loadtune.system.rng import RngState, branch_rngs, may_borrow_rngs, rng_kept
from loadtune.system.snapshot import (
    generator_state,
    is_generator,
    is_same_state,
    set_generator_state,
)

# These draw from the global generators only when they are first asked.
_PLAIN = (
    list,
    range,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
# So do Accelerate's, which every loader of a Trainer has.
_ACCELERATES = ("SeedableRandomSampler", "BatchSamplerShard", "SkipBatchSampler")


class SamplerEpoch:
    """One pass over a loader's index sampler. It is told what the loop has had of `items`.

    To resume, the sampler begins at item `start`, and `passed_over` more are left out. `salts`
    tell its branches of the global generators from other epochs', and are read at the first item.
    """

    def __init__(
        self, index_sampler: Any, salts: Sequence[int], start: int = 0, passed_over: int = 0
    ) -> None:
        sampler = inner_sampler(index_sampler)
        self._ending: Iterator[Any] = iter(())
        self._short_batch: int | None = None
        self._generators: list[Any] = []
        # Those generators' states after each item, from the last one that the loop has had.
        self._states: deque[tuple[int, list[Any]]] = deque()
        self.owes_a_shuffle = _draws_at_its_end(sampler)
        if self.owes_a_shuffle:
            items = self._without_ending(index_sampler, sampler)
            self.items: Iterator[Any] = itertools.islice(items, passed_over, None)
            return
        if is_well_known(index_sampler):
            self.items = itertools.islice(index_sampler, passed_over, None)
        else:
            self.items = _on_own_rngs(OnePass(index_sampler), salts, passed_over)
        self._generators = list(own_generators(index_sampler))
        if self._generators:
            self.items = self._noting_states(self.items, start + passed_over)

    def delivered(self, number: int) -> None:
        if number == self._short_batch:
            self.finished()
        while self._states and self._states[0][0] < number:
            self._states.popleft()

    def finished(self) -> None:
        next(self._ending, None)
        self.owes_a_shuffle = False
        self._states.clear()

    def broken_off(self) -> None:
        """Takes back the draws for keys that the loop never had. Where other code has drawn from
        the same generator, its draws and all earlier ones stay."""
        if len(self._states) > 1 and not self._others_have_drawn():
            for generator, state in zip(self._generators, self._states[0][1], strict=True):
                set_generator_state(generator, state)

    def _without_ending(self, index_sampler: Any, sampler: Any) -> Iterator[Any]:
        self._ending = iter(sampler)
        count = len(sampler)
        keys = itertools.islice(self._ending, count)
        if index_sampler is sampler:
            return keys
        size = index_sampler.batch_size
        drops = index_sampler.drop_last
        self._short_batch = count // size if count % size and not drops else None
        return iter(data.BatchSampler(keys, size, drops))

    def _noting_states(self, items: Iterator[Any], first: int) -> Iterator[Any]:
        number = first - 1
        for number, item in enumerate(items, first):
            self._states.append((number, self._read_states()))
            yield item
            if self._states and self._others_have_drawn():
                self._states = deque([(number, self._read_states())])
        self._states.append((number + 1, self._read_states()))

    def _others_have_drawn(self) -> bool:
        _, noted = self._states[-1]
        return not all(map(is_same_state, noted, self._read_states()))

    def _read_states(self) -> list[Any]:
        return [generator_state(generator) for generator in self._generators]


def is_plain(index_sampler: Any) -> bool:
    return type(inner_sampler(index_sampler)) in _PLAIN


def is_well_known(index_sampler: Any) -> bool:
    """Whether it can be read ahead with no care for the global generators, or for the loop."""
    return all(
        kind in (*_PLAIN, data.BatchSampler)
        or (kind.__module__ == "accelerate.data_loader" and kind.__name__ in _ACCELERATES)
        for kind in map(type, layers_of(index_sampler))
    )


def layers_of(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    for _ in range(8):
        if sampler is not None:
            yield sampler
            own = attributes(sampler)
            sampler = own.get("batch_sampler", own.get("sampler"))


def inner_sampler(index_sampler: Any) -> Any:
    return index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler


def _draws_at_its_end(sampler: Any) -> bool:
    """A shuffle with a generator draws a second order when it runs out, and uses none of it."""
    if type(sampler) is not data.RandomSampler or sampler.generator is None:
        return False
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


def own_generators(index_sampler: Any) -> Iterator[Any]:
    values = (value for layer in layers_of(index_sampler) for value in attributes(layer).values())
    return filter(is_generator, values)


def _on_own_rngs(items: Iterator[Any], salts: Sequence[int], passed_over: int) -> Iterator[Any]:
    """The first item sees the real generators, as under the stock loader; the rest, a branch."""
    taken = _take_one(items)
    rngs = branch_rngs(salts) if may_borrow_rngs() else None
    while taken:
        yield from () if passed_over else taken
        after = max(0, passed_over - 1)
        passed_over = 0
        if rngs is None or not may_borrow_rngs():
            taken = _take_one(items, after)
            continue
        with rng_kept():
            rngs.restore()
            taken = _take_one(items, after)
            rngs = RngState()


def _take_one(items: Iterator[Any], after: int = 0) -> list[Any]:
    """Some batch samplers refill one list."""
    taken = itertools.islice(items, after, after + 1)
    return [list(item) if type(item) is list else item for item in taken]
