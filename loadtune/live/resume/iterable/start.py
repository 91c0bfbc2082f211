"""Starts torch's own iterator over an iterable dataset: afresh, or where an epoch was saved."""

import itertools
import warnings
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from loadtune.live.resume.iterable.marks import MarkDataset
from loadtune.live.resume.iterable.progress import IterableProgress
from loadtune.live.resume.sampler_state import OrderSources, SamplerState, has_state
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.source import context_of
from loadtune.records.loader_state import SavedIterable
from loadtune.system import torch_internals
from loadtune.system.process.workers import QuietLoader, unchanged
from loadtune.system.rng import rng_kept


class StockEpoch(NamedTuple):
    """torch's iterator. If it `is_marked`, its items are batches with the dataset's state."""

    iterator: Any
    progress: IterableProgress
    is_marked: bool


def start_iterable(
    loader: DataLoader[Any],
    plan: Plan,
    held: list[Any],
    saved: SavedIterable | None,
    throttle: SnapshotThrottle,
) -> StockEpoch:
    """Starts a new epoch. `held` keeps persistent workers; `saved` is the last epoch's end."""
    dataset = loader.dataset
    workers = loader.num_workers
    opened = OrderSources(loader).snapshot(with_globals=True)
    progress = IterableProgress(opened, workers, dataset, _can_mark(dataset))
    if not _can_mark(dataset):
        return StockEpoch(torch_internals.stock_iterator(loader, held), progress, False)
    # Other workers would have begun from the loop's own copy.
    is_same_copy = not workers or loader.persistent_workers
    saved = saved if saved and saved["workers"] == workers and is_same_copy else None
    if saved is not None:
        progress.carry_on(saved)
    marked = _stock_loader(loader, workers, MarkDataset(plan, saved, throttle))
    stock = torch_internals.stock_iterator(marked, held)
    # Kept workers may be from a resumed epoch, which has no timeout.
    torch_internals.set_timeout(stock, loader.timeout)
    return StockEpoch(stock, progress, True)


def _can_mark(dataset: Any) -> bool:
    """Whether the dataset may be wrapped. torch must see a DataPipe, to shard and seed it."""
    return not isinstance(dataset, torch.utils.data.IterDataPipe)


def resume_iterable(
    loader: DataLoader[Any],
    plan: Plan,
    held: list[Any],
    saved: SavedIterable,
    most: int | None,
    throttle: SnapshotThrottle,
) -> StockEpoch:
    """Resumes an epoch, with as many workers as it began with unless that is over `most`.

    Their count decides its order.
    """
    order_sources = OrderSources(loader)
    opened = SamplerState.load(saved["opened"])
    is_capped = most is not None and saved["workers"] > max(most, loader.num_workers)
    workers = loader.num_workers if is_capped else saved["workers"]
    is_marked = saved["marks"] is not None and _can_mark(loader.dataset) and not is_capped
    progress = IterableProgress(opened, workers, loader.dataset, is_marked)
    progress.carry_on(saved if is_marked else {**saved, "marks": None})
    marked = MarkDataset(plan, saved, throttle) if is_marked else None
    # Kept workers must be of the kind that the next epoch expects.
    is_kept = workers == loader.num_workers and is_marked == _can_mark(loader.dataset)
    now = order_sources.snapshot()
    with rng_kept():
        order_sources.restore(opened)
        stock = torch_internals.stock_iterator(
            _stock_loader(loader, workers, marked), held if is_kept else []
        )
        if not is_marked:
            # With no marks to seek by, the batches so far are read again and dropped.
            deque(itertools.islice(stock, saved["batches"]), maxlen=0)
    order_sources.restore(now)
    if is_marked:
        # A worker may have most of an epoch to read again before its first batch.
        torch_internals.set_timeout(stock, 0)
    return StockEpoch(stock, progress, is_marked)


def warn_of_resuming(saved: SavedIterable, started: StockEpoch, loader: DataLoader[Any]) -> None:
    then = saved["workers"]
    own_workers = loader.num_workers
    notes = []
    marks = saved["marks"] or ()
    has_own = has_state(loader.dataset) or any(mark["check"] for mark in marks)
    if saved["batches"] and not (started.is_marked and has_own):
        notes.append(
            f"its first {saved['batches']:,} batches were read again and skipped, which is exact "
            "only if it gives the same order twice. It needs a state_dict and load_state_dict "
            "of its own, saved on this rank, to resume without that"
        )
    if then != own_workers and started.progress.workers == then:
        notes.append(
            f"it was saved with num_workers={then}, which decides its order, so this epoch ends "
            f"with {then} and the next has {own_workers}"
        )
    elif then != own_workers:
        notes.append(
            f"it was saved with num_workers={then}, above max_workers, so samples of this "
            "epoch may be missed or repeated"
        )
    if notes:
        warnings.warn(
            f"loadtune: to resume this iterable dataset, {'; '.join(notes)}.", stacklevel=2
        )


def _stock_loader(loader: DataLoader[Any], workers: int, marked: MarkDataset | None) -> QuietLoader:
    """torch's loader with the arguments of `loader`, over `marked` if that is given."""
    batching = {name: getattr(loader, name) for name in ("batch_size", "drop_last", "collate_fn")}
    batching = batching if marked is None else {"batch_size": None, "collate_fn": unchanged}
    with_workers = {
        "timeout": loader.timeout,
        "multiprocessing_context": context_of(loader),
        "prefetch_factor": loader.prefetch_factor,
        "persistent_workers": loader.persistent_workers,
        "worker_init_fn": loader.worker_init_fn if marked is None else marked.enter_worker,
    }
    return QuietLoader(
        loader.dataset if marked is None else marked,
        num_workers=workers,
        generator=loader.generator,
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        in_order=loader.in_order,
        **batching,
        **(with_workers if workers else {}),
    )
