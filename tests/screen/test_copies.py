"""Work on copies leaves the dataset alone, or is refused with the reason."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

from loadtune import LoadtuneError
from loadtune.pipeline.source import Source
from loadtune.screen.copies import run_on_copies
from tests.samples import Mutating, Reads

METHODS = [pytest.param("fork", marks=pytest.mark.fork), "spawn"]


def read_twice(dataset, method, seconds=60):
    """Sample 0, from each of two copies."""

    def work(run):
        return [run(lambda copy: copy.dataset[0]) for _ in range(2)]

    return run_on_copies(work, Source.of(DataLoader(dataset), method), [0, 1], (), seconds)


@pytest.mark.parametrize("method", METHODS)
def test_each_task_gets_a_fresh_copy(method):
    data = np.zeros((4, 1))
    assert np.concatenate(read_twice(Mutating(data), method)).tolist() == [-1, -1]
    assert not data.any()


@pytest.mark.parametrize("method", METHODS)
def test_a_write_is_stopped_and_named(method, tmp_path):
    (tmp_path / "labels").write_text("kept")
    with pytest.raises(LoadtuneError, match="labels"):
        read_twice(Reads(lambda index: (tmp_path / "labels").write_text("lost")), method)
    assert (tmp_path / "labels").read_text() == "kept"


@pytest.mark.fork
def test_a_slow_copy_is_given_up():
    with pytest.raises(LoadtuneError, match=r"took over 0\.1 s"):
        read_twice(Reads(lambda index: time.sleep(60)), "fork", seconds=0.1)


def test_a_thread_makes_no_copy_in_this_process():
    with ThreadPoolExecutor(1) as pool, pytest.raises(LoadtuneError, match="a thread cannot"):
        pool.submit(read_twice, Reads(int), "spawn").result()
