"""The cache's one bound, and what is left when a process is killed."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace

import pytest

import loadtune
from loadtune.cache.store import budget
from loadtune.system import limits
from tests.cache.sample_loaders import short_trials  # noqa: F401
from tests.conftest import TORCHRUN, python
from tests.pipelines import (
    CACHE,
    MIB,
    Pictures,
    assert_same_batches,
    loader_for,
    store_of,
    usual,
)


@pytest.fixture
def free(monkeypatch):
    monkeypatch.setattr(budget, "_charged", type(budget._charged)())
    return lambda size: monkeypatch.setattr(limits, "memory_free", lambda: size)


def started(config=CACHE, **arguments):
    loader = loader_for(Pictures(usual()), config, **arguments)
    assert len(list(loader)) == 3
    return loader


def test_when_full_it_keeps_what_it_has():
    loader = assert_same_batches(lambda: Pictures(usual(), 48), CACHE, 2, max_cache=32_000)
    store = store_of(loader)
    assert store.is_full and store.used <= store.size == 32_000 and 10 < store.entries < 40


def test_all_loaders_together_take_half_of_what_is_free(free):
    free(200 * MIB)
    first = started()
    second = started()
    assert store_of(first).size == 64 * MIB
    assert store_of(second).size == pytest.approx(36 * MIB, rel=0.01)
    del first
    assert store_of(started()).size == pytest.approx(64 * MIB, rel=0.01)


@pytest.mark.fork
def test_the_workers_needs_come_first(free):
    free(400 * MIB)
    roomy = replace(CACHE, sample_cache=2**40)
    assert store_of(started(roomy)).size == pytest.approx(200 * MIB, rel=0.01)
    assert store_of(started(replace(roomy, num_workers=3))).size < 190 * MIB


def test_with_no_room_the_batches_still_come(free):
    free(1000)
    with pytest.warns(UserWarning, match="no room for the sample cache"):
        assert store_of(started()) is None


@pytest.mark.parametrize("value", [-1, 0.5, "2 GBs", "-1GB", True])
def test_a_bad_max_cache_is_named(value):
    with pytest.raises(loadtune.LoadtuneError, match="max_cache must be a whole number of bytes"):
        loadtune.DataLoader([1], max_cache=value)


def fill_and_die(pipe):
    loader = loader_for(Pictures(usual()), replace(CACHE, num_workers=2, persistent_workers=True))
    list(loader)
    store = store_of(loader)
    pipe.send((store.entries, store.address.split(" ", 1)[1]))
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.fork
def test_a_killed_job_leaves_no_file():
    ours, theirs = multiprocessing.Pipe(duplex=False)
    job = multiprocessing.Process(target=fill_and_die, args=(theirs,))
    job.start()
    theirs.close()
    entries, name = ours.recv()
    with pytest.raises(EOFError):
        ours.recv()
    job.join()
    assert job.exitcode == -signal.SIGKILL and entries == 12
    # No folder lists it, so it goes with the last process, which has closed the pipe by now.
    assert name.startswith("/memfd:") and name.endswith("(deleted)")


RANKS = """
import json, sys, torch
from torch import distributed
from tests.pipelines import CACHE, Config, Pictures, epochs_of, loader_for, store_of, usual

distributed.init_process_group("gloo")
dataset = Pictures(usual(), 32)

def run(config):
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = loader_for(dataset, config, sampler=sampler, shuffle=False)
    return loader, epochs_of(loader, 2, lambda e: (sampler.set_epoch(e), distributed.barrier()))

(loader, ours), (_, theirs) = run(CACHE), run(Config())
store = store_of(loader)
with open(f"{sys.argv[1]}/{distributed.get_rank()}.json", "w") as file:
    json.dump([ours == theirs, store.entries, store.address.split(" ", 1)[1]], file)
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.examples
@pytest.mark.skipif(not hasattr(os, "memfd_create") or sys.platform != "linux", reason="Linux only")
def test_the_ranks_of_a_node_share_one_copy(script, tmp_path):
    done = python(*TORCHRUN, script(RANKS), tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[:2] == [True, 32]
