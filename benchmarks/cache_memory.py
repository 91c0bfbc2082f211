"""Whether a job's memory, beyond the cache's stated size, grows with the dataset."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch

import loadtune
from benchmarks.timing import print_head, print_row

_MIB, _SAMPLE_BYTES, _WORKERS = 2**20, 48 * 1024, 4


class Noisy(torch.utils.data.Dataset):
    """It holds nothing for each sample, so any growth is the loader's."""

    def __init__(self, length: int) -> None:
        self.length, self.transform = length, lambda values: values[: 64 + torch.randint(1, ())]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.transform(torch.full((_SAMPLE_BYTES // 4,), float(index)))


def _memory(length: int, cache: int) -> float:
    """The most that the loop and its workers hold together. Shared pages count once."""
    config = loadtune.Config(num_workers=_WORKERS, persistent_workers=True, sample_cache=cache)
    loader = loadtune.DataLoader(
        Noisy(length), 50, shuffle=True, config=config, multiprocessing_context="fork"
    )
    own, most = psutil.Process(), 0
    for _ in range(3):
        for number, _ in enumerate(loader, 1):
            if not number % (len(loader) // 4):
                family = (own, *own.children(recursive=True))
                most = max(most, sum(each.memory_full_info().pss for each in family))
    return most / _MIB


def run() -> None:
    print_head(
        f"Memory with {_WORKERS} workers, in MiB",
        *("Samples", "Their size", "sample_cache", "No cache", "With it", "Beyond the cache"),
    )
    spawn = multiprocessing.get_context("spawn")
    for length, cache in ((2_000, 64), (20_000, 64), (20_000, 640)):
        figures = []
        for size in (0, cache * _MIB):
            # A process of its own, since an allocator keeps what an earlier job has freed.
            with ProcessPoolExecutor(1, spawn) as pool:
                figures.append(pool.submit(_memory, length, size).result())
        plain, cached = figures
        sizes = (length * _SAMPLE_BYTES / _MIB, cache, plain, cached)
        print_row(f"{length:,}", *(f"{n:.0f}" for n in sizes), f"{cached - cache - plain:+.0f}")
