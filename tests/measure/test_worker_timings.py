"""Batches are timed where they are made."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from loadtune.measure.worker_timings import WorkerTimings
from loadtune.system.process.start_methods import start_method
from tests.helpers import burn


class Costly(torch.utils.data.Dataset):
    marked = False

    def __len__(self):
        return 6

    def __getitem__(self, index):
        burn(0.02)
        time.sleep(0.05)
        return torch.rand(1), self.marked


class CostlyIterable(torch.utils.data.IterableDataset):
    marked = False

    def __iter__(self):
        # A loader inside a worker is part of the batch, and no batch of its own.
        for (draw,), _ in DataLoader(torch.utils.data.Subset(Costly(), range(3))):
            yield draw, self.marked


def mark(worker):
    torch.utils.data.get_worker_info().dataset.marked = True


@pytest.mark.parametrize("kind", [Costly, CostlyIterable])
def test_workers_tell_their_costs_and_give_the_same_batches(kind):
    loader = DataLoader(kind(), num_workers=2, worker_init_fn=mark)
    timings = WorkerTimings(2)
    torch.manual_seed(0)
    plain = [(draw.item(), marked.item()) for draw, marked in loader]
    torch.manual_seed(0)
    assert timings.reading() is None
    began = time.perf_counter()
    with timings.in_workers_of(loader, start_method(None)):
        batches = iter(loader)
    assert loader.worker_init_fn is mark
    assert [(draw.item(), marked.item()) for draw, marked in batches] == plain and plain[0][1]
    reading = timings.reading()
    assert reading.cpu >= 0.02 and reading.wait > 0.01 and len(reading.recent) == 4
    assert began < timings.last_start < time.perf_counter() and timings.workers_cpu >= 6 * 0.02


def test_processes_of_another_library_are_left_alone():
    loader = DataLoader(Costly(), num_workers=1)
    with WorkerTimings(1).in_workers_of(loader, "loky"):
        assert loader.worker_init_fn is None
