"""Machines on which the cost model is wrong, and Optuna carries on."""

import logging
import random
from dataclasses import replace

import numpy as np
import optuna
import pytest

from loadtune.result import record_of
from loadtune.search import offline, proposer
from loadtune.search.study import suggest_count
from simulation import simulator
from simulation.simulated_call import call, worse_regret
from simulation.simulator import MEASURED_JOBS, World
from tests.helpers import codes

CLIFF = World(cores=32, cpu=0.2, read=0.0, step=0.01, cliff=9, drop=5, cliff_slows_step=True)


@pytest.fixture
def asked(monkeypatch):
    """Each count that Optuna chose, with the counts that it had been told of."""
    answers = []

    def suggest(seconds, counts):
        answers.append((suggest_count(seconds, counts), set(seconds)))
        return answers[-1][0]

    monkeypatch.setattr(proposer, "suggest_count", suggest)
    return answers


@pytest.mark.slow
@pytest.mark.parametrize("make", [simulator.cliff_world, simulator.thrashing_world])
def test_most_picks_are_within_5_percent(make):
    calls = [(make(seed), *call(make(seed), seed)) for seed in range(20)]
    assert sum(worse_regret(world, result) <= 1.05 for world, result, _ in calls) >= 17
    assert max(seconds for *_, seconds in calls) <= 30


@pytest.mark.parametrize(
    ("seed", "changes", "allow", "gain"),
    [
        pytest.param(10, {}, "sample_cache", 1.8, id="the cache is used at the count found"),
        pytest.param(24, {"cores": 8, "step": 0.004}, "sample_cache", 2.8, id="it was tried first"),
        pytest.param(17, {}, ("sample_cache", "threads"), 0.95, id="threads hold the GIL"),
    ],
)
def test_allowing_more_levers_does_not_lose_the_edge_of_a_cliff(seed, changes, allow, gain):
    world = replace(simulator.cliff_world(seed), uncached=0.3, epochs=10, **changes)
    result, _ = call(world, seed, allow=allow)
    assert simulator.best_kept_seconds(world) > gain * simulator.job_seconds(world, result.config)


@pytest.mark.parametrize("seed", [1, 2, 9])
def test_a_long_search_for_the_edge_leaves_time_to_measure_the_speedup(seed, asked):
    result, seconds = call(simulator.cliff_world(seed), seed)
    assert len(asked) > 3 and seconds > 15
    assert result.speedup and not record_of(result).best.predicted


def test_more_workers_are_tried_while_the_loop_still_waits(caplog):
    world = replace(simulator.thrashing_world(9007), batches=250)
    with caplog.at_level(logging.DEBUG, "loadtune"):
        result, _ = call(world, 9007)
    assert any("the loop still waits" in line for line in caplog.messages)
    assert simulator.regret(world, result.config) < 1.05


def test_threads_on_cpu_work_are_not_chosen_without_a_trial(monkeypatch):
    monkeypatch.setattr(offline.OfflineSearch, "run", lambda _: None)
    world = World(cores=16, cpu=0.2, read=0.0, step=0.01, batches=20, launch=0.1)
    result, _ = call(world, noise=0.0, allow="threads")
    assert result.config.num_workers and not result.config.threads


def test_the_edge_of_a_cliff_is_found_by_optuna_and_not_without_it(asked, monkeypatch):
    assert call(CLIFF, noise=0.0)[0].config.num_workers == 9
    assert 9 in dict(asked) and min(asked[0][1]) > 9
    monkeypatch.setattr(proposer.Proposer, "where_model_is_wrong", lambda *_: None)
    assert worse_regret(CLIFF, call(CLIFF, noise=0.0)[0]) > 1.5


@pytest.mark.parametrize(
    "world",
    [MEASURED_JOBS["photos-18"], World(cores=16, cpu=0.01, read=0.2, step=0.01, channels=4)],
    ids=["full cores", "full storage"],
)
def test_what_the_model_explains_costs_no_trial_of_optunas(asked, world):
    assert worse_regret(world, call(world, noise=0.0)[0]) < 1.05 and asked == []


def test_with_time_only_for_samples_a_wrong_model_still_gives_workers():
    world = World(cores=16, cpu=3.0, read=0.0, step=0.01, batch_size=128, crowded=2.5)
    result, _ = call(world, noise=0.0, budget=4)
    assert {trial["phase"] for trial in result.to_dict()["trials"]} == {"sample"}
    assert result.config.num_workers >= 8 and "budget-spent" in codes(result)


def test_the_sampler_follows_the_trials_that_it_is_given():
    counts = [count for count in range(5, 40) if count % 10]
    low = suggest_count({4: 1.0, 10: 1.1, 20: 3.0, 30: 5.0, 40: 7.0}, counts)
    high = suggest_count({4: 7.0, 10: 5.0, 20: 3.0, 30: 1.1, 40: 1.0}, counts)
    assert low < 20 < high


def test_it_is_silent_and_leaves_the_users_optuna_and_generators_alone(capfd):
    before = optuna.logging.get_verbosity(), random.getstate(), np.random.get_state()[1].tolist()
    suggest_count({2: 2.0, 8: 1.0}, [3, 4, 5])
    after = optuna.logging.get_verbosity(), random.getstate(), np.random.get_state()[1].tolist()
    assert after == before and capfd.readouterr() == ("", "")


def test_the_log_tells_each_trial_why_it_was_run_and_the_choice(caplog):
    with caplog.at_level(logging.DEBUG, "loadtune"):
        result, _ = call(CLIFF, noise=0.0)
    trained = [trial for trial in result.to_dict()["trials"] if trial["phase"] != "sample"]
    told = [line.partition(":")[0] for line in caplog.messages if " was expected" in line]
    assert told == [f"With {trial['config']['num_workers']} workers" for trial in trained]
    assert any("Optuna's choice, since" in line for line in caplog.messages)
    assert any(line.startswith("Stopping: ") for line in caplog.messages)
    assert caplog.messages[-1].startswith("Chosen: 9 workers")
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}
