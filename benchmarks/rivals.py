"""The loaders to beat, each at its best count of readers for a job of many epochs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from benchmarks import timing
from benchmarks.timing import Workload
from loadtune import Config
from loadtune.system.machine import allowed_cores

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Counts are tried until two in a row have lost by this much.
_LOST = 1.03


def well_set(work: Workload, workers: int, depth: int | None = None) -> Config:
    """Stock settings as an expert has them: persistent, and pinned where there is a GPU."""
    return Config(
        num_workers=workers,
        prefetch_factor=depth,
        persistent_workers=workers > 0,
        pin_memory=work.device.type == "cuda",
    )


def fastest(work: Workload, loaders: Mapping[int, Callable[[], Any]]) -> int:
    """The count of readers that wins in short runs. The first keeps a tie."""
    paces: dict[int, float] = {}
    for count, make in loaders.items():
        paces[count] = _projected(work, make, paces.values())
    return next(count for count in paces if paces[count] <= _LOST * min(paces.values()))


def best_stock(work: Workload) -> Config:
    """Persistent, and pinned where there is a GPU; or no workers, if that is faster."""
    paces: dict[Config, float] = {}

    def pace(count: int, depth: int | None = None) -> float:
        config = well_set(work, count, depth)
        paces[config] = _projected(work, timing.stock(work, config), paces.values())
        return paces[config]

    batches = len(timing.stock(work, Config())()) if hasattr(work.dataset, "__len__") else 8
    count = _best_count(pace, min(batches, 2) if work.context == "spawn" else batches, work)
    pace(0)
    if 2 * count < batches and not work.context:
        pace(count, 8)
    return min(paces, key=paces.get)


def best_nodes(work: Workload) -> tuple[int, Callable[[], Any]]:
    """`torchdata.nodes` with threads, as its guide to migrating builds a loader."""
    paces: list[float] = []

    def pace(count: int) -> float:
        paces.append(_projected(work, threaded_nodes(work, count), paces, is_steady=True))
        return paces[-1]

    count = _best_count(pace, len(timing.stock(work, Config())()), work)
    return count, threaded_nodes(work, count)


def threaded_nodes(work: Workload, threads: int) -> Callable[[], Any]:
    """Makes a `torchdata.nodes` loader that reads whole batches in threads."""
    from torchdata import nodes

    def make() -> Any:
        stock = timing.stock(work, Config())()

        def read(keys: list[int]) -> Any:
            return stock.collate_fn([work.dataset[key] for key in keys])

        node = nodes.SamplerWrapper(stock.batch_sampler)
        node = nodes.ParallelMapper(node, read, num_workers=threads, method="thread")
        node = nodes.PinMemory(node) if torch.cuda.is_available() else node
        return nodes.Loader(nodes.Prefetcher(node, prefetch_factor=2 * threads))

    return make


def _best_count(pace: Callable[[int], float], most: int, work: Workload) -> int:
    """Upwards from half of the cores; from the top, where storage is slow."""
    counts = sorted({min(count, most) for count in _COUNTS})
    least = min(most, len(allowed_cores()) / 2)
    counts = counts[::-1] if work.storage_is_sleep else [c for c in counts if c >= least]
    seconds: dict[int, float] = {}
    for count in counts:
        seconds[count] = pace(count)
        if len(seconds) > 2 and min([*seconds.values()][-2:]) > _LOST * min(seconds.values()):
            break
    return min(seconds, key=seconds.get)


def _projected(
    work: Workload, make: Callable[[], Any], others: Iterable[float], is_steady: bool = False
) -> float:
    """Seconds for each epoch of the whole job, from a first and a later one."""
    loader, limit = make(), 1.5 * min(others, default=math.inf)
    starting = 0 if is_steady else 30 if work.context == "spawn" else 1
    first = timing.train(work, lambda: loader, 1, limit + starting)
    if is_steady or math.isinf(first):
        return first
    later = timing.train(work, lambda: loader, 1, limit)
    return (first + (work.epochs - 1) * later) / work.epochs
