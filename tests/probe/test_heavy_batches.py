"""Batches that take seconds, with real workers."""

import threading
import time
from contextlib import closing

import pytest
import torch

from loadtune import Config
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.source import Source
from loadtune.probe.trials.iterables import TrialIterableFetcher
from loadtune.probe.trials.lock_step import LockStep
from loadtune.probe.trials.partial_batches import ExcerptFetcher
from loadtune.result import record_of
from loadtune.search.offline import OfflineSearch
from loadtune.state.sandbox import Sandbox
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import WRITES, burn, codes, flat, sleep_step, tune
from tests.outside import Journal
from tests.probe.helpers import tune_trying
from tests.samples import Numbers, Reads, Stream


def source_of(dataset, size, **arguments):
    return Source.of(torch.utils.data.DataLoader(dataset, size, **arguments))


@pytest.fixture
def clock(monkeypatch):
    """Sleeping takes no real time."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    return lambda: now[0]


class SlowFirstRead(Numbers):
    ready = False

    def read(self, index):
        time.sleep(0 if self.ready else 5.0)
        self.ready = True
        return {"index": index}


class ReadsMany(Numbers):
    def __init__(self, per_call, per_key):
        self.length = 8192
        self.per_call = per_call
        self.per_key = per_key

    def __getitems__(self, keys):
        time.sleep(self.per_call + self.per_key * len(keys))
        return [{"index": key} for key in keys]


def takes_apart(samples):
    return [sample.pop("index") for sample in samples]


@pytest.mark.parametrize(
    ("dataset", "batch_seconds", "most"),
    [
        (SlowFirstRead(1000, wait=0.03), 3.84, 5.3),
        (ReadsMany(0.0, 0.03), 3.84, 0.7),
        (ReadsMany(0.2, 0.0), 0.2, 0.9),
        (ReadsMany(0.01, 0.01), 1.29, 0.3),
    ],
    ids=["set-up on first use", "by the key", "by the call", "by both"],
)
def test_an_excerpt_gives_a_whole_batch_and_its_warm_cost(clock, dataset, batch_seconds, most):
    fetcher = ExcerptFetcher(
        source_of(dataset, 128, collate_fn=takes_apart), alone=True, collates=True
    )
    fetched = fetcher.fetch(Request(0, list(range(128))))
    assert len(fetched.batch) == 128 and clock() < most
    assert fetched.cost.seconds == pytest.approx(batch_seconds)


def test_an_excerpt_of_an_iterable_and_of_a_light_batch(clock):
    def excerpts(dataset, size):
        fetcher = TrialIterableFetcher(source_of(dataset, size), alone=True, excerpts=True)
        return map(fetcher.fetch, (Request(number, None) for number in range(9)))

    fetched = next(excerpts(Stream(-1, wait=0.03), 128))
    assert len(fetched.batch) == 128 and clock() < 0.3
    assert fetched.cost.seconds == pytest.approx(3.84)
    light = [fetched.batch.tolist() for fetched in excerpts(Stream(10), 4)]
    assert light == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_batch_longer_than_the_budget_still_gets_an_answer():
    world = World(cores=2, cpu=0.05, read=51.2, step=0.0, batches=8, batch_size=1024)
    result, _ = call(world, train_step=None, budget=20)
    assert result.loader_kwargs["num_workers"] >= 4 and result.speedup > 3
    assert "are predicted to arrive" in flat(result) and "budget-spent" in codes(result)
    trials = record_of(result).trials
    assert {trial.phase for trial in trials} == {"sample"} and len(trials) > 1


@pytest.mark.fork
@pytest.mark.parametrize("dataset", [Numbers(8192, 0.02), ReadsMany(0, 0.02)], ids=["one", "many"])
def test_real_workers_time_such_a_batch_by_its_samples(dataset, monkeypatch):
    monkeypatch.setattr(OfflineSearch, "run", lambda search: search._experiment.sample(2))
    trials = record_of(tune(dataset, batch_size=4096, budget=40)).trials
    assert {trial.phase for trial in trials} == {"sample"}
    assert all(trial.batch_wait_seconds > 0.8 * 4096 * 0.02 for trial in trials)


@pytest.mark.fork
@pytest.mark.slow
def test_a_step_that_refuses_repeated_samples_gets_real_batches():
    def step(model, batch):
        assert len(batch.unique()) == len(batch)

    result = tune(Numbers(64, wait=0.02), batch_size=32, train_step=step)
    assert any(trial.job_seconds for trial in record_of(result).trials)


def test_a_step_that_refuses_repeated_samples_still_gets_workers():
    refused = Journal()

    def step(model, batch):
        if batch.repeats_samples:
            refused.append(True)
            raise ValueError("a sample came twice")

    result, _ = call(World(cores=2, cpu=0.001, read=0.64, step=0.0, batches=2), train_step=step)
    assert refused and result.config.num_workers == 2


def test_a_trial_that_is_cut_short_interrupts_no_sample(tmp_path):
    def write(index):
        (tmp_path / f"{index}.part").touch()
        time.sleep(0.02)
        (tmp_path / f"{index}.part").unlink(missing_ok=True)
        return index

    dataset = Reads(write, length=100_000)
    result = tune_trying(
        dataset, batch_size=2, train_step=sleep_step(0.03), ignore=WRITES, num_workers=1
    )
    assert any(t.config.num_workers and not t.whole_epoch for t in record_of(result).trials)
    assert list(tmp_path.iterdir()) == []


class LazyIndex(Numbers):
    ready = False

    def transform(self, index):
        burn(0.002)

    def read(self, index):
        burn(0 if self.ready else 0.15)
        self.ready = True
        self.transform(index)
        return index


def test_the_breakdown_is_taken_warm_and_adds_up():
    dataset = LazyIndex(2000)
    dataset.transform = dataset.transform
    record = record_of(tune_trying(dataset, batch_size=16))
    stages = {stage.name: stage.seconds for stage in record.stages}
    costs = record.costs
    assert sum(stages.values()) == pytest.approx((costs.batch_cpu + costs.batch_wait) / 16)
    assert 0.002 <= costs.batch_cpu / 16 < 0.004
    assert stages["transform"] > 2 * stages["decoding and other dataset code"]


def wait_beside_a_spinning_thread(index):
    """As torch's threads spin for a while after each operation."""
    spinner = threading.Thread(target=burn, args=(0.02,))
    spinner.start()
    time.sleep(0.03)
    spinner.join()
    return index


@pytest.mark.fork
def test_a_thread_that_spins_hides_no_wait_for_storage():
    source = source_of(Reads(wait_beside_a_spinning_thread), 4)
    plan = Plan(source, Config())
    sandbox = Sandbox(source, forks=True)
    with closing(LockStep(plan, sandbox, is_timed=True)) as reader:
        reader.begin(iter([Request(0, [0, 1, 2, 3], 0)]))
        cost = reader.take(60).cost
    assert cost.waiting > 0.75 * 4 * 0.03
