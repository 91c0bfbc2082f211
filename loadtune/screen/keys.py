"""Keys like the sampler's, without touching the sampler, at a cost that ignores its length."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn

from torch.utils import data

from loadtune.pipeline.samplers import is_well_known, own_generators
from loadtune.pipeline.source import Source, length_of
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, finding
from loadtune.state.copies import disposable_copy, one_shot_error
from loadtune.state.files.guard import WriteStopped
from loadtune.state.files.policy import WritePolicy
from loadtune.state.files.threads import ThreadGuard
from loadtune.state.graph.cells import shortest_path
from loadtune.state.graph.kinds import is_used_up_by_reading
from loadtune.state.graph.walk import SAMPLER, SAMPLING, Graph
from loadtune.state.restore import keep_graph, stop_lasting_changes
from loadtune.state.summary import checksum
from loadtune.state.watch import StateWatch
from loadtune.system.process.failures import Failure
from loadtune.system.rng import may_borrow_rngs, rng_kept, seed_rngs
from loadtune.system.snapshot import Snapshot
from loadtune.system.torch_internals import index_sampler, share_temp_folder

# One to warm up on, 16 to compare and 16 to time.
KEYS_WANTED = 33
# Rule of thumb: a sampler that writes to the dataset does so as an epoch or a batch begins.
_ITEMS_WATCHED = 3
_END = object()
_CARRIES_OVER = finding("shared-state", "The sampler keeps its place from one pass to the next.")
_GOLDEN = (5**0.5 - 1) / 2


class _SamplerCopy(NamedTuple):
    """A copy of a sampler, with the guard to hold while it runs."""

    sampler: Any
    guard: AbstractContextManager[None]


def _permutation(size: int, shift: int) -> Callable[[int], int]:
    """Visits 0..size-1 once each, spread evenly from the start, with no table."""
    stride = max(1, int(size * _GOLDEN))
    while math.gcd(stride, size) != 1:
        stride += 1
    return lambda place: (place * stride + shift) % size


def _refuse(effect: str) -> NoReturn:
    raise LoadtuneError(f"A trial would {effect}. Make that anew in the sampler's __iter__.")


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
    """An endless run of the sampler's items, which repeats none until it has given them all.

    A sampler of the user's own is copied. `close` undoes what the copy has written to the dataset,
    and if it `guards_files`, a copy that is about to change one raises WriteStopped.
    """

    def __init__(self, loader: data.DataLoader[Any], guards_files: bool = True) -> None:
        self._loader = loader
        self._guards_files = guards_files
        self._cleanup = ExitStack()
        self._batched = loader.batch_sampler is not None
        self._random = random.Random(0)
        self.fresh = True
        sampler, _ = (stock := _stock_sampler(loader)) or (None, 0)
        self._shuffles = getattr(sampler, "shuffle", type(sampler) is data.RandomSampler)
        self._items = self._stock_items(*stock) if stock else self._own_items()

    def close(self) -> None:
        self._cleanup.close()

    def writes_to(self, source: Source) -> Finding | None:
        """Whether the sampler changes what reading uses, at the start of two epochs."""
        if is_well_known(index_sampler(self._loader)):
            return None
        watch = StateWatch(Graph.of(source), compares_large=False)
        with rng_kept(), ExitStack() as stack:
            sampler = self._copy(stack)
            for _ in range(2):
                list(itertools.islice(self._drawn(sampler), _ITEMS_WATCHED))
                if changes := watch.changes():
                    message = f"The sampler changes {shortest_path(changes)}, which reading uses."
                    return finding("shared-state", message)
        return None

    def carries_over(self) -> Finding | None:
        """Whether a pass depends on how far the one before was read. Batches that were read ahead
        of a loop that breaks off would then be lost."""
        if is_well_known(index_sampler(self._loader)):
            return None
        # What cannot be tried on a copy is not known to be harmless.
        if not may_borrow_rngs():
            return _CARRIES_OVER
        with suppress(LoadtuneError, WriteStopped), rng_kept():
            after_more = self._pass_after(_ITEMS_WATCHED)
            if after_more is None or after_more == self._pass_after(1):
                return None
        return _CARRIES_OVER

    def _pass_after(self, count: int) -> list[int] | None:
        """How a copy's next pass begins, after one of `count` items. None if it kept no place."""
        with ExitStack() as stack:
            copy = self._copy(stack)
            generators = Snapshot()
            # Their draws are taken back when a loop breaks off.
            for generator in own_generators(copy.sampler):
                generators.keep(generator)
            seed_rngs(0)
            items = self._drawn(copy)
            next(items, None)
            graph = Graph({"sampler": copy.sampler}, SAMPLER, spared=[self._loader.dataset])
            watch = StateWatch(graph, compares_large=False, has_modes=False)
            list(itertools.islice(items, count - 1))
            if count > 1 and not (graph.iterators or watch.changes()):
                return None
            del items
            generators.restore()
            seed_rngs(0)
            return list(map(checksum, itertools.islice(self._drawn(copy), _ITEMS_WATCHED)))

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
        count = sampler.__len__()
        step = batches.batch_size if self._batched else 1
        rank = getattr(sampler, "rank", 0)
        ranks = getattr(sampler, "num_replicas", 1)
        end = count - count % step if self._batched and batches.drop_last else count
        while end:
            order = _permutation(size, self._random.randrange(size))
            for start in range(0, end, step):
                places = range(start * ranks + rank, min(start + step, end) * ranks, ranks)
                keys = list(map(order, places)) if self._shuffles else [p % size for p in places]
                yield keys if self._batched else keys[0]
            self.fresh = False

    def _own_items(self) -> Iterator[Any]:
        sampler = self._copy(self._cleanup)
        while True:
            empty = True
            for item in self._drawn(sampler):
                empty = False
                yield item
            if empty and self.fresh:
                raise LoadtuneError("The sampler gives no batch. Check its length and drop_last.")
            if empty:
                sampler = self._copy(self._cleanup)
            self.fresh = False

    def _copy(self, stack: ExitStack) -> _SamplerCopy:
        """It shares the dataset, which is put back when `stack` is closed."""
        sampler = index_sampler(self._loader)
        twin = stack.enter_context(disposable_copy(sampler, shared=[self._loader.dataset]))
        inner = (getattr(each, "sampler", None) for each in (sampler, twin))
        for part, copied in ((sampler, twin), inner):
            if part is copied and is_used_up_by_reading(part):
                raise one_shot_error("a sampler that is an iterator")
        if is_well_known(sampler):
            return _SamplerCopy(twin, nullcontext())
        snapshot = Snapshot()
        stack.callback(snapshot.restore)
        graph = Graph({"sampler": twin}, SAMPLING)
        keep_graph(snapshot, graph)
        # A generator cannot be copied, so the copy shares any that the sampler holds.
        stop_lasting_changes(snapshot, graph, _refuse)
        if not self._guards_files:
            return _SamplerCopy(twin, nullcontext())
        policy = WritePolicy(share_temp_folder())
        guard = ThreadGuard(policy, allows_commands=False, covers_new_threads=False)
        stack.enter_context(guard.installed())
        return _SamplerCopy(twin, guard)

    def _drawn(self, copy: _SamplerCopy) -> Iterator[Any]:
        """The items of one epoch."""
        items: Iterator[Any] | None = None
        while True:
            with copy.guard:
                try:
                    items = iter(copy.sampler) if items is None else items
                    item = next(items, _END)
                except Exception as error:
                    raise Failure(error, "the sampler").as_loadtune_error() from error
            if item is _END:
                return
            yield list(item) if type(item) is list else item
