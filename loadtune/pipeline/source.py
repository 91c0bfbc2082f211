"""A dataset, with the loader arguments that say how its batches are made."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, takewhile
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, Subset

from loadtune.pipeline.nested import parts_of
from loadtune.pipeline.samplers import layers_of
from loadtune.records.config import STOCK_KEYWORDS, Config, loader_kwargs
from loadtune.records.record import Work
from loadtune.system import torch_internals
from loadtune.system.process.failures import Failure
from loadtune.system.process.start_methods import start_method
from loadtune.system.process.workers import QuietLoader
from loadtune.system.rng import may_borrow_rngs, rng_kept

T = TypeVar("T")
# No job comes to the end of this many batches.
_ENDLESS = 2**40


@dataclass(frozen=True)
class Source:
    """What a worker needs of a DataLoader to make its batches. `method` is the start method."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    in_order: bool
    method: str
    # Set by a reader that may give up a batch. Reading then stops between two samples: killed in
    # one, a worker could leave a file half written.
    is_cancelled: Callable[[], bool] | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any], context: Any = None) -> "Source":
        sizes = (getattr(layer, "batch_size", None) for layer in layers_of(loader.batch_sampler))
        batch_size = loader.batch_size or next((size for size in sizes if size is not None), None)
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            batched=loader.batch_sampler is not None,
            batch_size=batch_size if isinstance(batch_size, int) and batch_size > 0 else None,
            drop_last=loader.drop_last,
            in_order=loader.in_order,
            method=start_method(context or context_of(loader)),
        )

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def reads_one_by_one(self) -> bool:
        """False if the dataset has its own way to read a whole batch."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return self.batched and not getattr(dataset, "__getitems__", None)

    def is_wanted(self) -> bool:
        """False once the batch in hand has been given up."""
        return self.is_cancelled is None or not self.is_cancelled()

    def while_wanted(self, items: Iterable[T]) -> Iterable[T]:
        """Gives `items` until the batch in hand is given up."""
        if self.is_cancelled is None:
            return items
        return takewhile(lambda _: self.is_wanted(), items)

    def enter_worker(self, worker: int) -> None:
        torch_internals.set_worker_dataset(self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def read(self, keys: Any) -> Any:
        """The samples for one item of the sampler. Raises ReadError."""
        if self.batched and not self.reads_one_by_one:
            try:
                return self.dataset.__getitems__(keys) if self.is_wanted() else None
            except Exception as error:
                raise ReadError(Failure(error, f"reading indices {_brief(keys)}")) from None
        samples = []
        for key in self.while_wanted(keys if self.batched else [keys]):
            try:
                samples.append(self.dataset[key])
            except Exception as error:
                raise ReadError(Failure(error, f"reading index {_brief(key)}")) from None
        if self.batched:
            return samples
        return samples[0] if samples else None

    def collate(self, samples: Any, keys: Any) -> Any:
        """Makes a batch of `samples`, or None if it has been given up. Raises ReadError."""
        if not self.is_wanted():
            return None
        try:
            return self.collate_fn(samples)
        except Exception as error:
            doing = f"collating indices {_brief(keys)}"
            if self.batched and isinstance(samples, list) and isinstance(keys, Sequence):
                doing += _odd_sample(samples, keys)
            raise ReadError(Failure(error, doing)) from None

    def plain(self) -> "Source":
        """This source, without its cancel flag."""
        return replace(self, is_cancelled=None)

    def item_for(self, key: Any) -> Any:
        """What the sampler would give for a batch of this one sample."""
        return [key] if self.batched else key

    def one_by_one(self, keys: Any) -> list[Any]:
        """What the sampler would give for each of a batch's samples alone."""
        is_list = self.batched and isinstance(keys, list) and len(keys) > 0
        return [[key] for key in keys] if is_list else [keys]

    def joined(self, reads: list[Any]) -> Any:
        """Joins the results of several reads, as if they were from one."""
        if self.batched and all(isinstance(read, list) for read in reads):
            return [sample for read in reads for sample in read]
        return reads[0]

    def collate_some(self, samples: Any) -> Any:
        """Collates part of a batch. If `collate_fn` insists on a whole one, samples repeat."""
        try:
            return self.collate(samples, [])
        except ReadError:
            if not (self.batch_size and isinstance(samples, list)):
                raise
            return self.collate(list(map(copy.copy, islice(cycle(samples), self.batch_size))), [])


class ReadError(Exception):
    """Carries the dataset's own exception, with the index that it was raised for."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def failure_of(error: BaseException, doing: str) -> Failure:
    return error.failure if isinstance(error, ReadError) else Failure(error, doing)


def context_of(loader: DataLoader[Any]) -> Any:
    """The loader's start method. Ours keeps one at 0 workers, where torch's cannot."""
    return loader.multiprocessing_context or getattr(loader, "_loadtune_context", None)


def settings_of(loader: DataLoader[Any]) -> Config:
    settings = {name: getattr(loader, name) for name in STOCK_KEYWORDS}
    settings.update({name: bool(settings[name]) for name in ("pin_memory", "persistent_workers")})
    return Config(**settings)


def arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """What another loader needs to give the same batches, whatever its count of workers."""
    names = "collate_fn", "timeout", "worker_init_fn", "generator", "in_order", "persistent_workers"
    arguments = {name: getattr(loader, name) for name in names}
    arguments["multiprocessing_context"] = context_of(loader)
    if loader.batch_size is None and loader.batch_sampler is not None:
        return arguments | {"batch_sampler": loader.batch_sampler}
    arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    is_iterable = isinstance(loader.dataset, IterableDataset)
    return arguments if is_iterable else arguments | {"sampler": loader.sampler}


def plain_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    return QuietLoader(loader.dataset, **arguments_of(loader) | loader_kwargs(settings_of(loader)))


def length_of(item: Any) -> int | None:
    try:
        return len(item)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def sampler_length(sampler: Any) -> int | None:
    """The sampler's length, or None. torch never asks, so `len` may raise, or shuffle."""
    with suppress(Exception), rng_kept() if may_borrow_rngs() else nullcontext():
        length = len(sampler)
        return length if length < _ENDLESS else None
    return None


def describe_work(loader: DataLoader[Any], source: Source, **rest: Any) -> Work:
    return Work(
        dataset=type(source.dataset).__qualname__,
        iterable=source.iterable,
        samples=length_of(source.dataset),
        batch_size=source.batch_size,
        epoch_batches=epoch_length(loader, source) or None,
        **rest,
    )


def epoch_length(loader: DataLoader[Any], source: Source) -> int | None:
    if not source.iterable:
        return sampler_length(torch_internals.index_sampler(loader))
    # len(loader) would arm a warning in the user's loader.
    samples = length_of(source.dataset)
    return None if samples is None else count_batches(source, samples)


def mean_batch_size(loader: DataLoader[Any]) -> float:
    """The samples in a batch, counting an epoch's short last one. It is 1 if nothing tells."""
    source = Source.of(loader)
    batches = epoch_length(loader, source)
    if loader.batch_size is not None and not source.iterable:
        samples = sampler_length(loader.sampler)
    else:
        samples = length_of(source.dataset)
    if source.batch_size and not (samples and batches == count_batches(source, samples)):
        # The sampler takes only a part of the dataset, as for one rank.
        return source.batch_size
    if not (samples and batches and source.batched):
        return 1.0
    return min(samples / batches, source.batch_size or samples)


def count_batches(source: Source, samples: int) -> int:
    whole, rest = divmod(samples, source.batch_size or 1)
    return whole + 1 if rest and not source.drop_last else whole


def _brief(keys: Any) -> str:
    if isinstance(keys, list) and len(keys) > 6:
        return f"[{', '.join(map(_brief, keys[:6]))}, ...]"
    return (repr(keys) if isinstance(keys, str) else str(keys))[:100]


def _odd_sample(samples: list[Any], keys: Sequence[Any]) -> str:
    outlines = [_outline(sample) for sample in samples]
    usual = max(outlines, key=outlines.count, default="")
    for key, outline in zip(keys, outlines, strict=False):
        if outline != usual:
            return f" (index {_brief(key)} gave {outline}, where most gave {usual})"
    return f" (each gave {usual})"


def _outline(sample: Any, depth: int = 3) -> str:
    if sample is None:
        return "None"
    if hasattr(sample, "shape"):
        return f"shape {list(sample.shape)}"
    if depth and isinstance(sample, dict | tuple | list) and len(sample) <= 8:
        return f"({', '.join(_outline(part, depth - 1) for _, part in parts_of(sample))})"
    return type(sample).__name__ + (f" of {len(sample)}" if isinstance(sample, list) else "")
