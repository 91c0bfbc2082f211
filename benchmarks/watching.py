"""What the guards on added workers cost, for a batch of 10 ms and datasets of two sizes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import loadtune
from benchmarks.timing import print_head, print_row
from loadtune.records.record import Pick
from loadtune.result import record_of

_SIZES = (100_000, 1_000_000)
_BATCH_SIZE, _BATCH_SECONDS, _BATCHES, _ROUNDS = 32, 0.01, 100, 5
_UNGUARDED = ("shared-state", "writes-files")

Wait = Callable[[float], None]


class _Rows(torch.utils.data.Dataset[int]):
    """Reads its store at the sample's own row."""

    def __init__(self, store: Any, read: Callable[[Any, int], int]) -> None:
        self.store = store
        self.read = read

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> int:
        return self.read(self.store, index)


def _paths(size: int, _: Path) -> _Rows:
    paths = [Path("data", "train", f"{index}.jpg") for index in range(size)]
    return _Rows(paths, lambda store, index: len(str(store[index])))


def _records(size: int, _: Path) -> _Rows:
    records = [{"file": f"{index}.jpg", "box": [0, 0, index, 9]} for index in range(size)]
    return _Rows(records, lambda store, index: store[index]["box"][2])


def _frame(size: int, _: Path) -> _Rows:
    frame = pd.DataFrame({"file": [f"{index}.jpg" for index in range(size)], "label": 1})
    return _Rows(frame, lambda store, index: int(store.at[index, "label"]))


def _array(size: int, _: Path) -> _Rows:
    return _Rows(np.ones((size, 64), np.float32), lambda store, index: int(store[index].sum()))


def _files(size: int, folder: Path) -> _Rows:
    names = [str(folder / f"sample-{index}") for index in range(1000)]
    for name in names:
        Path(name).write_bytes(bytes(1000))
    paths = [names[index % len(names)] for index in range(size)]
    return _Rows(paths, lambda store, index: len(Path(store[index]).read_bytes()))


_DATASETS = {
    "`Path`s": _paths,
    "Records": _records,
    "A frame": _frame,
    "An array": _array,
    "A file each": _files,
}


def _compute(seconds: float) -> None:
    """It goes through more memory than a core's nearest caches hold."""
    values, until = np.ones(2**16, np.float32), time.perf_counter() + seconds
    while time.perf_counter() < until:
        np.sqrt(values, out=values)


def _collate(wait: Wait, samples: list[int]) -> int:
    wait(_BATCH_SECONDS)
    return sum(samples)


def _with_added_workers(dataset: _Rows, workers: int, wait: Wait, ignore: tuple[str, ...]) -> Any:
    """As if `autotune` had chosen them for a user with none."""
    # Neighbours, so that a page which a fork has shared is copied no oftener than in a whole epoch.
    sampler = torch.utils.data.SubsetRandomSampler(range(_BATCHES * _BATCH_SIZE))
    collate = partial(_collate, wait)
    loader = torch.utils.data.DataLoader(dataset, _BATCH_SIZE, sampler=sampler, collate_fn=collate)
    record = record_of(loadtune.DataLoader(dataset, _BATCH_SIZE, ignore=ignore).result)
    pick = Pick(config=loadtune.Config(num_workers=workers))
    return loadtune.Result(replace(record, mode="probe", best=pick, stock=pick)).apply(loader)


def _epoch(loader: Any, step: Callable[[], None]) -> tuple[float, float]:
    """The seconds until its first batch, and for each batch after that."""
    began, times = time.perf_counter(), []
    for _ in loader:
        times.append(time.perf_counter())
        step()
    if loader.result.findings:
        raise RuntimeError(f"the workers did not stay: {loader.result.findings[0].message}")
    return times[0] - began, (times[-1] - times[0]) / (len(times) - 1)


def _compared(
    dataset: _Rows, workers: int, wait: Wait, step: Callable[[], None]
) -> tuple[float, float]:
    """The seconds that guards add to an epoch's start, and the ratio of a batch's time."""
    loaders = [_with_added_workers(dataset, workers, wait, ignore) for ignore in ((), _UNGUARDED)]
    rounds = [[_epoch(loader, step) for loader in loaders] for _ in range(1 + _ROUNDS)]
    start = statistics.median(guarded[0] - bare[0] for guarded, bare in rounds[1:])
    return start, statistics.median(guarded[1] / bare[1] for guarded, bare in rounds[1:])


def run(folder: Path) -> None:
    print_head(
        "Guarded ÷ unguarded added workers",
        *("Dataset holds", "Samples", "Step computes", "Worker computes"),
        *("Step sleeps", "Worker sleeps", "Added to an epoch's start, ms"),
    )
    for name, make in _DATASETS.items():
        for size in _SIZES:
            dataset, runs = make(size, folder), []
            for wait in (_compute, time.sleep):
                runs.append(_compared(dataset, 2, time.sleep, partial(wait, _BATCH_SECONDS)))
                runs.append(_compared(dataset, 1, wait, lambda: None))
            starts, ratios = zip(*runs, strict=True)
            start = f"{1000 * statistics.median(starts):.0f}"
            print_row(name, f"{size:,}", *(f"{ratio:.3f}" for ratio in ratios), start)
