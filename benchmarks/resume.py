"""How long the first batch takes after resuming, early and late in a long epoch."""

import itertools
import statistics
import time
from collections import deque
from typing import Any

import torch

import loadtune
from benchmarks.timing import print_head, print_row

_LATE, _BATCH_SIZE, _REPEATS = 100_000, 32, 7


class _Rows(torch.utils.data.Dataset[int]):
    """`wait` is for a batch."""

    def __init__(self, wait: float) -> None:
        self.wait = wait

    def __len__(self) -> int:
        return 2 * _LATE * _BATCH_SIZE

    def __getitems__(self, keys: list[int]) -> int:
        if self.wait:
            time.sleep(self.wait)
        return keys[0]


def _loader(wait: float, shuffle: bool, **arguments: Any) -> loadtune.DataLoader[int]:
    return loadtune.DataLoader(_Rows(wait), _BATCH_SIZE, shuffle, collate_fn=int, **arguments)


def _state_after(batches: int, shuffle: bool) -> tuple[dict[str, Any], int]:
    loader = _loader(0, shuffle, config=loadtune.Config())
    deque(itertools.islice(epoch := iter(loader), batches), 0)
    return loader.state_dict(), next(epoch)


def _resuming(state: dict[str, Any], expected: int, shuffle: bool, workers: int) -> float:
    loader, began = _loader(0.02, shuffle, num_workers=workers), time.perf_counter()
    loader.load_state_dict(state)
    first, seconds = next(epoch := iter(loader)), time.perf_counter() - began
    del epoch
    loader.close()
    if first != expected:
        raise RuntimeError(f"resumed with {first}, not {expected}")
    return seconds


def _sampling(batches: int, shuffle: bool) -> float:
    """What torch's sampler alone takes to get that far."""
    sampler, began = _loader(0, shuffle).batch_sampler, time.perf_counter()
    deque(itertools.islice(keys := iter(sampler or ()), batches + 1), 0)
    seconds = time.perf_counter() - began
    del keys
    return seconds


def run() -> None:
    print_head(
        "The first batch after resuming, in seconds (sleep stands in for storage)",
        *("Order", "Workers", "At batch 1", f"At {_LATE:,}", "The sampler's part"),
        "Ratio beyond that",
    )
    for shuffle in (False, True):
        states = {batches: _state_after(batches, shuffle) for batches in (1, _LATE)}
        for workers in (0, 2):
            rounds = [
                [_resuming(*state, shuffle, workers) for state in states.values()]
                + [_sampling(_LATE, shuffle) - _sampling(1, shuffle)]
                for _ in range(_REPEATS)
            ]
            early, late, sampler = map(statistics.median, zip(*rounds, strict=True))
            seconds = (f"{each:.3f}" for each in (early, late, sampler))
            order = "shuffled" if shuffle else "in order"
            print_row(order, workers, *seconds, f"{(late - sampler) / early:.2f}")
