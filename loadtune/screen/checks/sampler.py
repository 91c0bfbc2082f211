"""Checks of a sampler of the user's own: is it safe to read it ahead of the loop?"""

from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from loadtune.pipeline.samplers import is_safe_to_read_ahead, own_generators
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, finding
from loadtune.screen.reading.sampler_copy import SamplerCopy
from loadtune.state.files.guard import WriteStopped
from loadtune.state.graph.cells import shortest_path
from loadtune.state.graph.walk import SAMPLER, Graph
from loadtune.state.values.digest import checksum
from loadtune.state.watch import StateWatch
from loadtune.system.rng import may_borrow_rngs, rng_kept, seed_rngs
from loadtune.system.snapshot import Snapshot
from loadtune.system.torch_internals import index_sampler

# Rule of thumb: a sampler that writes to the dataset does so as an epoch or a batch begins.
_ITEMS_WATCHED = 3


def sampler_writes(loader: DataLoader[Any], source: Source, guards_files: bool) -> Finding | None:
    """A finding if the sampler changes what reading uses, at the start of either of two epochs."""
    if is_safe_to_read_ahead(index_sampler(loader)):
        return None
    watch = StateWatch(Graph.of(source), compares_large=False)
    with rng_kept(), ExitStack() as stack:
        copy = SamplerCopy(loader, guards_files, stack)
        for _ in range(2):
            list(islice(copy.epoch(), _ITEMS_WATCHED))
            if changes := watch.changes():
                message = f"The sampler changes {shortest_path(changes)}, which reading uses."
                return finding("shared-state", message)
    return None


def sampler_carries_over(loader: DataLoader[Any], guards_files: bool) -> Finding | None:
    """A finding if a pass depends on how far the one before was read.

    Batches that were read ahead of a loop that breaks off would then be lost.
    """
    if is_safe_to_read_ahead(index_sampler(loader)):
        return None
    # What cannot be tried on a copy is not known to be harmless.
    if may_borrow_rngs():
        with suppress(LoadtuneError, WriteStopped), rng_kept():
            after_more = _next_pass(loader, guards_files, _ITEMS_WATCHED)
            if after_more is None or after_more == _next_pass(loader, guards_files, 1):
                return None
    return finding("shared-state", "The sampler keeps its place from one pass to the next.")


def _next_pass(loader: DataLoader[Any], guards_files: bool, count: int) -> list[int] | None:
    """Checksums of the start of a copy's second pass, after a first of `count` items.

    None if the items after the first left no trace in the sampler.
    """
    with ExitStack() as stack:
        copy = SamplerCopy(loader, guards_files, stack)
        generators = Snapshot()
        # Their draws are taken back when a loop breaks off.
        for generator in own_generators(copy.sampler):
            generators.keep(generator)
        seed_rngs(0)
        items = copy.epoch()
        next(items, None)
        graph = Graph({"sampler": copy.sampler}, SAMPLER, spared=[loader.dataset])
        watch = StateWatch(graph, compares_large=False, has_modes=False)
        list(islice(items, count - 1))
        if count > 1 and not (graph.iterators or watch.changes()):
            return None
        del items
        generators.restore()
        seed_rngs(0)
        return list(map(checksum, islice(copy.epoch(), _ITEMS_WATCHED)))
