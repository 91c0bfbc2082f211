"""The drop-in DataLoader."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from loadtune.cache.disk import choosing
from loadtune.live import fitting
from loadtune.live.environment import LiveEnvironment
from loadtune.live.options import Fallback, Options, is_turned_off
from loadtune.live.runtime import LoaderRuntime
from loadtune.pipeline.source import Source, arguments_of, settings_of
from loadtune.pipeline.subclasses import class_name
from loadtune.records.config import Config, loader_kwargs
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import (
    DiskOptions,
    allowed_levers,
    cache_folder,
    cache_limit,
    disk_limit,
    ignored_codes,
    job_length,
    worker_limit,
)
from loadtune.records.record import Record
from loadtune.report.wording import errors
from loadtune.result import Result, record_of
from loadtune.search.explain.record import with_findings
from loadtune.system import accelerate
from loadtune.system.accelerator import devices
from loadtune.system.machine import look_at_machine
from loadtune.system.torch_internals import CustomIteratorLoader

T_co = TypeVar("T_co", covariant=True)


class _ResultAttribute:
    """`loader.result`. Unlike a property, it gives way to a subclass's attribute of that name."""

    def __get__(self, loader: "DataLoader[Any] | None", kind: type | None = None) -> Result:
        """The report so far."""
        if loader is None:
            return self  # type: ignore[return-value]
        given = loader._loadtune_result
        if given is None:
            return Result(loader._loadtune.record(loader))
        notes = loader._loadtune.notes()
        return Result(with_findings(record_of(given), *notes)) if notes else given


class DataLoader(CustomIteratorLoader[T_co]):
    """torch's DataLoader, with settings that are measured rather than guessed.

    With `config` (a Result, a Config or a saved result's path) it runs those settings. Without,
    it starts from the settings given and tunes them during training.

    Args:
        allow: speed-ups that are off by default, since they can change what a program does:
            "sample_cache", "persistent_workers", "threads".
        device: where batches are delivered.
        epochs, steps: the job's length, which tells it how much exploring can be repaid.
        ignore: codes of findings that are to rule nothing out.
        max_cache: the most that the decode cache and the sample cache may hold: text such as
            "4GB", or a number of bytes.
        cache_dir: a local folder in which decoded data, and copies of files on slow storage,
            outlive the job. By default the one that LOADTUNE_CACHE_DIR or the result names.
        max_disk: the most that it may hold. By default, half of the disk's free space.
        max_workers: the most workers or threads that loadtune may choose.
    """

    result = _ResultAttribute()
    # A simulator's subclass has its own.
    _loadtune_environment = LiveEnvironment()

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        config: Result | Config | str | os.PathLike[str] | None = None,
        allow: str | Iterable[str] = (),
        device: str | int | torch.device | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        ignore: str | Iterable[str] = (),
        max_cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_disk: int | str | None = None,
        max_workers: int | None = None,
    ) -> None:
        given = _load(config)
        target = None if device is None else devices.parse_device(device)
        allow = allowed_levers(allow)
        ignore = ignored_codes(ignore)
        delivers_to = target or fitting.implied_device(given)
        fixed = None if given is None else fitting.for_device(given, delivers_to)
        result = given if isinstance(given, Result) else None
        max_workers = worker_limit(max_workers)
        if result is not None and fixed is not None:
            fixed = fitting.for_dataset(fixed, result, dataset, allow)
            fixed = fitting.capped(fixed, result, dataset, max_workers)
            if persistent_workers and not errors(record_of(result)):
                fixed = replace(fixed, persistent_workers=True)
        settings: dict[str, Any] = {
            "num_workers": num_workers,
            "prefetch_factor": prefetch_factor,
            "pin_memory": pin_memory,
            "persistent_workers": persistent_workers,
        }
        if fixed is not None:
            settings = loader_kwargs(fixed)
        has_workers = settings["num_workers"] != 0
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            timeout=timeout if has_workers else min(timeout, 0),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if has_workers else None,
            generator=generator,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **settings,
        )
        epochs, steps = job_length(epochs, steps)
        max_cache = cache_limit(max_cache)
        # Lightning rebuilds a loader from the attributes that are named as its parameters, or by
        # replaying each `setattr`.
        public = {"config": given, "allow": allow, "device": target, "ignore": ignore}
        limits = {"max_cache": max_cache, "max_disk": max_disk, "max_workers": max_workers}
        job = {"epochs": epochs, "steps": steps, "cache_dir": cache_dir}
        for name, value in (public | limits | job).items():
            # A subclass's own come first. Nothing here reads them back.
            if not hasattr(type(self), name) and name not in vars(self):
                setattr(self, name, value)
        options = Options(fixed, allow, delivers_to, epochs, steps, ignore, max_cache, max_workers)
        options = replace(options, disk=_disk_of(cache_dir, max_disk, result))
        if result is not None:
            options = _with_result(options, result, dataset)
        self._loadtune_context = None if has_workers else multiprocessing_context
        self._loadtune = LoaderRuntime(options, self._loadtune_environment)
        self._loadtune_result = result
        self._loadtune.loader_made(self)
        accelerate.after_rebuilding(_keep_under_accelerate)
        if result is not None:
            _warn_if_foreign(record_of(result), Source.of(self))

    def stats(self) -> dict[str, float]:
        """How the loop has fared since the last call, as numbers for any logger. It never waits.

        The keys are "batches", "samples_per_second", "data_wait_share", "num_workers" and
        "cache_hit_rate". Time between two epochs is left out.
        """
        return self._loadtune.take_stats()

    def state_dict(self) -> dict[str, Any]:
        """How far the loop has come, and what tuning has learnt, as plain data. Never raises."""
        return self._loadtune.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads a state. The next pass gives the batches still to come, at any worker count.

        A state from other data gets a warning, and the epoch starts afresh.
        """
        self._loadtune.load(self, state)

    def close(self) -> None:
        """Ends the workers and any open epoch, and frees the cache. It can be iterated again."""
        self._loadtune.close(self)

    def _loadtune_iterator(self) -> Any:
        return self._loadtune.start(self)

    def check_worker_number_rationality(self) -> None:
        """Gives no warning about the worker count, since that is measured here."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the runtime, so that a copy starts with no workers and no timings."""
        return super().__getstate__() | {"_loadtune": self._loadtune.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._loadtune = LoaderRuntime(state["_loadtune"], self._loadtune_environment)


def _load(config: object) -> Result | Config | None:
    if config is None or isinstance(config, Result | Config):
        return config
    if isinstance(config, str | os.PathLike):
        return Result.load(config)
    raise LoadtuneError(
        f"config takes a Result, a Config or the path of a saved result, not a "
        f"{type(config).__name__}. For settings of your own, pass loadtune.Config(num_workers=...)."
    )


def _disk_of(cache_dir: object, max_disk: object, result: Result | None) -> DiskOptions | None:
    """The disk cache that the user asks for, or else the one that their result was tuned with."""
    if is_turned_off():
        return None
    work = None if result is None else record_of(result).work
    if work is None or work.cache_dir is None or cache_folder(cache_dir) is not None:
        return choosing.usable_disk(cache_dir, max_disk)
    limit = work.max_disk if max_disk is None else disk_limit(max_disk)
    return choosing.inherited_disk(work.cache_dir, limit)


def _with_result(options: Options, result: Result, dataset: Any) -> Options:
    """Adds to the user's options what their result knows."""
    record = record_of(result)
    has_length = options.epochs or options.steps
    return replace(
        options,
        fallback=Fallback.of(record),
        ignore=(*options.ignore, *record.work.ignore),
        savings=fitting.known_savings(result, dataset),
        epochs=options.epochs if has_length else record.work.epochs,
    )


def _warn_if_foreign(record: Record, source: Source) -> None:
    then = record.machine
    now = look_at_machine(source.method)
    pairs = {
        "batch size": (record.work.batch_size, source.batch_size),
        "CPU": (then.cpu, now.cpu),
        "system": (then.system, now.system),
        "usable cores": (then.cores * then.local_ranks, now.cores * now.local_ranks),
        "start method": (then.start_method, now.start_method),
        "GPU": (then.gpu is not None, then.gpu is not None and torch.cuda.device_count() > 0),
    }
    changes = [f"{name} was {old}, is {new}" for name, (old, new) in pairs.items() if old != new]
    if changes:
        warnings.warn(
            f"loadtune: this result comes from another machine or batch size "
            f"({'; '.join(changes)}). Its settings are used, but may not be the fastest here.",
            stacklevel=3,
        )


def _keep_under_accelerate(given: object, prepared: Any) -> None:
    """Gives a loader that Accelerate has made from one of ours the same options, and its tuning."""
    inside = accelerate.base_loader(given)
    ours = given if inside is None else inside
    stock = accelerate.base_loader(prepared)
    if not isinstance(ours, DataLoader) or is_turned_off():
        return
    if type(stock) is not torch.utils.data.DataLoader:
        # With `use_stateful_dataloader`, checkpoints are in a format that only torchdata reads.
        replacement = class_name(prepared if stock is None else stock)
        warnings.warn(
            f"loadtune: Accelerate replaces this loader with a {replacement}, which loadtune "
            "cannot tune. Leave out use_stateful_dataloader, if you have set it: loadtune's "
            "loader has a state_dict of its own.",
            stacklevel=3,
        )
        return
    arguments = arguments_of(stock) | loader_kwargs(settings_of(stock))
    twin: DataLoader[Any] = DataLoader(stock.dataset, **arguments)
    twin._loadtune_context = ours._loadtune_context
    twin._loadtune_result = ours._loadtune_result
    twin._loadtune = LoaderRuntime(ours._loadtune.options)
    twin._loadtune.loader_made(twin)
    accelerate.set_base_loader(prepared, twin)
