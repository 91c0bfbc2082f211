"""`max_workers`, `LOADTUNE_OFF` and `close()`."""

import itertools

import pytest
import torch

import loadtune
from loadtune import Config, LoadtuneError
from loadtune.environment import Environment
from simulation.simulated_call import call
from simulation.simulator import World
from tests.conftest import children
from tests.helpers import codes, counts_tried, result_for, seed_all
from tests.samples import Augmented, Numbers, Reads, Stream


def test_autotune_keeps_to_max_workers_and_says_what_that_costs():
    result, _ = call(World(cores=2, cpu=0.001, read=0.04, step=0.001), max_workers=2)
    assert max(counts_tried(result)) == result.config.num_workers == 2
    assert "worker-cap" in codes(result)


def test_max_workers_caps_a_result_but_not_the_users_own_count():
    dataset = Numbers()
    chosen = result_for(dataset, Config(num_workers=6))
    assert loadtune.DataLoader(dataset, 4, config=chosen, max_workers=2).num_workers == 2
    assert (
        loadtune.DataLoader(dataset, 4, config=Config(num_workers=6), max_workers=2).num_workers
        == 6
    )


@pytest.mark.parametrize("bad", [-1, 1.5, "2", True])
def test_max_workers_is_a_count(bad):
    with pytest.raises(LoadtuneError, match="max_workers"):
        loadtune.DataLoader(Numbers(), max_workers=bad)


def test_switched_off_it_starts_nothing_and_gives_the_same_batches(monkeypatch):
    def epoch():
        seed_all(0)
        loader = loadtune.DataLoader(Augmented(48, wait=0.004), 4, shuffle=True, epochs=100)
        return [(batch.tolist(), len(children())) for batch in loader]

    live = epoch()
    monkeypatch.setenv("LOADTUNE_OFF", "1")
    assert epoch() == [(batch, 0) for batch, _ in live]


@pytest.mark.parametrize("dataset", [Numbers(), Stream(64, shards=2)])
@pytest.mark.parametrize("persistent", [False, True])
def test_close_ends_every_process_and_the_loader_can_be_used_again(dataset, persistent):
    loader = loadtune.DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent)
    next(batches := iter(loader))
    assert children()
    loader.close()
    loader.close()
    assert not children()
    with pytest.raises(LoadtuneError, match="ended by close"):
        next(batches)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(64))


@pytest.mark.fork
def test_a_new_loader_over_the_same_dataset_is_not_screened_again(monkeypatch):
    begun, start = [], Environment.start_screen
    monkeypatch.setattr(
        Environment, "start_screen", lambda *given: begun.append(1) or start(*given)
    )
    dataset = Reads(lambda index: index, wait=0.002)
    for _ in range(6):
        loader = loadtune.DataLoader(dataset, 4, num_workers=1)
        assert len(list(itertools.islice(loader, 3))) == 3
    assert len(begun) == 1


@pytest.mark.fork
def test_a_short_jobs_report_tells_of_unsafe_workers():
    loader = loadtune.DataLoader(Stream(8), 4, num_workers=2)
    with pytest.warns(UserWarning, match="every sample comes N times"):
        list(loader)
        found = loader.result.findings[0]
    assert found.severity == "error"
