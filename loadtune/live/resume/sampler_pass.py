"""Reads a sampler ahead, and leaves every random state as reading it on demand would have."""

import itertools
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from loadtune.live.resume.sampler_state import OrderSources
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.samplers import inner_sampler, is_safe_to_read_ahead, own_generators
from loadtune.system.generators import generator_state, is_same_state, set_generator_state
from loadtune.system.passes import OnePass
from loadtune.system.rng import RngState, branch_rngs, may_borrow_rngs, rng_kept

_END = object()


def open_pass(
    order_sources: OrderSources, salts: Sequence[int], start: int = 0, skipped: int = 0
) -> "SamplerPass":
    """Calls `iter` on the index sampler.

    To resume, the sampler's state has put it at item `start`, and `skipped` more are left out.
    """
    first = start + skipped
    if _draws_at_its_end(inner_sampler(order_sources.sampler)):
        return _SeededShufflePass(order_sources, salts, first, skipped)
    if is_safe_to_read_ahead(order_sources.sampler):
        items = itertools.islice(order_sources.sampler, skipped, None)
        return SamplerPass(order_sources, salts, first, items)
    return _CustomSamplerPass(order_sources, salts, first, skipped)


class SamplerPass(Iterator[Any]):
    """One pass over an index sampler. Each item holds the keys of one batch.

    Readers take items before the loop needs them. So the pass is told which batches the loop has
    had, and keeps what is needed to save the sampler, or to rewind it, as of those.
    """

    def __init__(
        self, order_sources: OrderSources, salts: Sequence[int], first: int, items: Iterator[Any]
    ) -> None:
        # The number of the next item.
        self.asked = first
        # For each global generator: what tells this pass's branch of it from other passes'.
        self.salts = list(salts)
        self.snapshots = _SamplerSnapshots(order_sources)
        # Whether the sampler is still to make a draw that gives no keys.
        self.owes_a_shuffle = False
        self._items = items
        self._has_ended = False
        generators = list(own_generators(order_sources.sampler))
        self._history = _GeneratorHistory(generators) if generators else None

    def __next__(self) -> Any:
        number = self.asked
        if number and self.snapshots.is_needed:
            self.snapshots.take(number)
        self.asked += 1
        if self._has_ended:
            raise StopIteration
        if self._history is None:
            item = self._draw()
        else:
            self._history.forget_if_others_drew(number - 1)
            item = self._draw()
            self._history.add(number)
        if item is _END:
            self._has_ended = True
            raise StopIteration
        return item

    def delivered(self, number: int) -> None:
        """Notes that the loop has had the batch of that number."""
        if self._history is not None:
            self._history.forget_before(number)

    def finish(self) -> None:
        """Ends a pass that the loop has run to its end."""
        if self._history is not None:
            self._history.clear()

    def break_off(self) -> None:
        """Ends a pass early, and takes back the draws for keys that the loop never had."""
        if self._history is not None:
            self._history.rewind()

    def _draw(self) -> Any:
        return next(self._items, _END)


class _SeededShufflePass(SamplerPass):
    """A pass over a `RandomSampler` with a generator, which shuffles again when it runs out.

    That draw is put off until torch's loader with no workers would have made it.
    """

    def __init__(
        self, order_sources: OrderSources, salts: Sequence[int], first: int, skipped: int
    ) -> None:
        index_sampler = order_sources.sampler
        sampler = inner_sampler(index_sampler)
        self._shuffled = iter(sampler)
        count = len(sampler)
        items: Iterator[Any] = itertools.islice(self._shuffled, count)
        # The sampler runs out while a short last batch is made, and otherwise after the last.
        self._short_batch: int | None = None
        if index_sampler is not sampler:
            size = index_sampler.batch_size
            items = iter(data.BatchSampler(items, size, index_sampler.drop_last))
            if count % size and not index_sampler.drop_last:
                self._short_batch = count // size
        super().__init__(order_sources, salts, first, itertools.islice(items, skipped, None))
        self.owes_a_shuffle = True
        # Its one other draw comes with the first item, so there is never a draw to take back.
        self._history = None

    def delivered(self, number: int) -> None:
        if number == self._short_batch:
            self.finish()

    def finish(self) -> None:
        next(self._shuffled, None)
        self.owes_a_shuffle = False


class _CustomSamplerPass(SamplerPass):
    """A pass over a sampler that may draw from the global generators at any item.

    The first item sees the real generators, as under torch's loader. The rest see a branch of
    them, so that reading ahead does not change what the loop draws.
    """

    def __init__(
        self, order_sources: OrderSources, salts: Sequence[int], first: int, skipped: int
    ) -> None:
        super().__init__(order_sources, salts, first, OnePass(order_sources.sampler))
        self._skipped = skipped
        self._has_begun = False
        self._branch: RngState | None = None

    def _draw(self) -> Any:
        if self._has_begun:
            return self._draw_on_branch(0)
        self._has_begun = True
        item = self._take(0)
        if may_borrow_rngs():
            self._branch = branch_rngs(self.salts)
        if item is _END or not self._skipped:
            return item
        return self._draw_on_branch(self._skipped - 1)

    def _draw_on_branch(self, skipped: int) -> Any:
        if self._branch is None or not may_borrow_rngs():
            return self._take(skipped)
        with rng_kept():
            self._branch.restore()
            item = self._take(skipped)
            self._branch = RngState()
        return item

    def _take(self, skipped: int) -> Any:
        item = next(itertools.islice(self._items, skipped, None), _END)
        # Some batch samplers refill one list.
        return list(item) if type(item) is list else item


class _GeneratorHistory:
    """The states of a sampler's own generators after each item, from the loop's last one on."""

    def __init__(self, generators: list[object]) -> None:
        self._generators = generators
        self._states: deque[tuple[int, list[object]]] = deque()

    def add(self, number: int) -> None:
        self._states.append((number, self._read()))

    def forget_before(self, number: int) -> None:
        while self._states and self._states[0][0] < number:
            self._states.popleft()

    def forget_if_others_drew(self, last_number: int) -> None:
        """Starts the history anew if other code has drawn, since its draws must not be rewound."""
        if self._states and self._others_have_drawn():
            self.clear()
            self.add(last_number)

    def clear(self) -> None:
        self._states.clear()

    def rewind(self) -> None:
        """Sets the generators to their oldest states, unless other code has drawn from them."""
        if len(self._states) > 1 and not self._others_have_drawn():
            _, oldest = self._states[0]
            for generator, state in zip(self._generators, oldest, strict=True):
                set_generator_state(generator, state)

    def _others_have_drawn(self) -> bool:
        _, newest = self._states[-1]
        return not all(map(is_same_state, newest, self._read()))

    def _read(self) -> list[object]:
        return [generator_state(generator) for generator in self._generators]


class _SamplerSnapshots:
    """The results of the samplers' own `state_dict`, taken before items as often as is cheap."""

    def __init__(self, order_sources: OrderSources) -> None:
        self.is_needed = order_sources.has_own_states
        self._order_sources = order_sources
        self._throttle = SnapshotThrottle()
        # Each with the number of the item that came next, oldest first.
        self._taken: deque[tuple[int, bytes]] = deque()

    def take(self, number: int) -> None:
        if pickled := self._throttle.take(self._pickled_states):
            self._taken.append((number, pickled))

    def latest(self, needed: int) -> tuple[int, dict[str, Any]]:
        """Returns the last snapshot from which item `needed` can be reached, with its number."""
        for number, pickled in reversed(list(self._taken)):
            if number <= needed:
                return number, pickle.loads(pickled)
        return 0, {}

    def forget_before(self, needed: int) -> None:
        """Drops the snapshots that are older than `latest(needed)`."""
        while len(self._taken) > 1 and self._taken[1][0] <= needed:
            self._taken.popleft()

    def start_from(self, start: int, states: dict[str, Any], first: int) -> None:
        """Makes the `states` that a replay began with, at item `start`, the oldest snapshot.

        The snapshot for the replay's `first` item is dropped: it predates the items skipped.
        """
        self._taken = deque((number, pickled) for number, pickled in self._taken if number > first)
        if start:
            self._taken.appendleft((start, pickle.dumps(states)))

    def _pickled_states(self) -> bytes:
        return pickle.dumps(self._order_sources.own_states())


def _draws_at_its_end(sampler: object) -> bool:
    """Whether this sampler draws a second order when it runs out, and uses none of it."""
    if type(sampler) is not data.RandomSampler or sampler.generator is None:
        return False
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
