"""`DataLoader.stats()`."""

import json

import pytest

import loadtune
from loadtune import Config
from loadtune.measure import loop_stats
from tests.levers.test_in_workers import photos
from tests.samples import Numbers, Reads, Stream


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def read(self, index):
        self.now += 0.75
        return index


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(loop_stats, "perf_counter", Clock())
    return loop_stats.perf_counter


def test_a_loader_that_has_not_run_gives_zeros_that_any_logger_takes():
    stats = loadtune.DataLoader(Numbers(), 4).stats()
    names = "batches", "samples_per_second", "data_wait_share", "num_workers", "cache_hit_rate"
    assert json.loads(json.dumps(stats)) == dict.fromkeys(names, 0)


def test_each_call_tells_of_the_time_since_the_last(clock):
    loader = loadtune.DataLoader(Reads(clock.read, length=16), 4, config=Config())
    for step in (1.0, 9.0):
        for _ in loader:
            clock.now += step
        # Validation, say.
        clock.now += 1000
        stats = loader.stats()
        assert stats["batches"] == 4
        assert stats["samples_per_second"] == 4 / (3 + step)
        assert stats["data_wait_share"] == 3 / (3 + step)


def test_time_after_a_break_is_no_step(clock):
    loader = loadtune.DataLoader(Reads(clock.read, length=16), 4, config=Config())
    next(iter(loader))
    clock.now += 1000
    assert loader.stats()["data_wait_share"] == 1


@pytest.mark.parametrize("dataset", [Numbers(48), Stream(48, shards=2)])
def test_it_counts_the_workers_and_the_batches(dataset):
    loader = loadtune.DataLoader(dataset, 4, config=Config(num_workers=2))
    list(loader)
    stats = loader.stats()
    assert (stats["batches"], stats["num_workers"]) == (12, 2) and stats["samples_per_second"] > 0


@pytest.mark.fork
def test_the_hit_rate_rises_once_the_cache_is_filled():
    config = Config(num_workers=1, decode_cache="64MB")
    loader = loadtune.DataLoader(photos(), 2, config=config)
    rates = []
    for _ in range(2):
        list(loader)
        rates.append(loader.stats()["cache_hit_rate"])
    assert rates == [0, 1]
