"""A worker that hangs after a fork is named as that. Cold storage is no hang."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import get_worker_info

from tests.helpers import checked, codes, found, tune, twin
from tests.samples import Numbers, Reads

pytestmark = pytest.mark.fork


class Pooled(Numbers):
    """A fork has the pool, but not its thread."""

    def __init__(self, pool):
        super().__init__(24)
        self.pool = pool
        self[0]

    def read(self, index):
        return self.pool.submit(int, index).result()


@pytest.fixture
def pooled():
    with ThreadPoolExecutor(1) as pool:
        yield Pooled(pool)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr("loadtune.pipeline.switching._LEAST_IDLE_SECONDS", 0.4)
    monkeypatch.setattr("loadtune.pipeline.switching._QUICK_SHARE", 1.0)


def test_the_check_and_tuning_say_where_it_hangs(pooled):
    check = checked(pooled)
    result = tune(pooled)
    assert check.safe is False and result.config.num_workers == 0
    for each in (check, result):
        assert "hangs at test_hangs.py" in found(each, "workers-fail").message
        assert "too-slow" not in codes(each)


def test_the_loop_goes_on_without_workers_that_hang(pooled):
    loader = twin(pooled)
    assert torch.cat(list(loader)).tolist() == list(range(24))
    assert "hangs at test_hangs.py" in found(loader.result, "fell-back").message


def test_so_it_does_where_they_poll_for_ever(short_timeouts):
    def read(index):
        while get_worker_info():
            threading.Event().wait(0.1)
        return index

    loader = twin(Reads(read, length=24))
    assert torch.cat(list(loader)).tolist() == list(range(24))
    note = found(loader.result, "fell-back")
    assert "test_hangs.py" in note.message and "fork" in note.advice


def test_a_read_that_is_slow_everywhere_keeps_the_workers(short_timeouts):
    def read(index):
        time.sleep(1.3 if index == 9 else 0)
        return index, get_worker_info() is not None

    loader = twin(Reads(read, length=40))
    indices, in_worker = map(torch.cat, zip(*loader, strict=True))
    assert indices.tolist() == list(range(40)) and in_worker[-1] and codes(loader.result) == []
