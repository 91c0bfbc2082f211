"""The search, on simulated machines with a clock that only trials advance."""

from dataclasses import replace

import pytest

from loadtune import Config
from loadtune.records.record import Compilation, Costs, Trial
from loadtune.search import notes, statistics
from loadtune.search.advisor import Advisor
from loadtune.search.compile_choice import why_compile_cannot_pay
from loadtune.search.cost_model import CostModel
from loadtune.search.space import Levers
from tests import simulator
from tests.simulator import World, regret, space_for, tune

CPU_BOUND = World(cores=8, cpu=0.2, read=0.0, step=0.01)
STEP_BOUND = World(cores=8, cpu=0.0005, read=0.0, step=0.1)


def test_the_simulator_agrees_with_arithmetic():
    world = World(2, 0.03, 0.02, 0.01, batches=1000, send=0, receive=0, launch=0, boot=0)
    for workers, pace in ((0, 0.06), (1, 0.05), (10, 0.015)):
        seconds = simulator.job_seconds(world, Config(num_workers=workers))
        assert seconds == pytest.approx(1000 * pace, rel=0.06)


def test_200_machines_within_5_percent_in_12_trials_and_ahead_of_the_rest():
    worlds = [simulator.random_world(seed) for seed in range(200)]
    tunings = [tune(world, seed) for seed, world in enumerate(worlds)]
    assert max(len(tuning.trials) for tuning in tunings) <= 12
    hits = [regret(w, t.picks()[0].config) <= 1.05 for w, t in zip(worlds, tunings, strict=True)]
    assert sum(hits) >= 190
    for rival in (simulator.random_search, simulator.optuna_alone):
        theirs = [regret(w, rival(w, seed, 12)) <= 1.05 for seed, w in enumerate(worlds[:50])]
        assert sum(theirs) < sum(hits[:50])


def test_a_gain_within_noise_is_a_tie():
    for seed in range(20):
        assert tune(STEP_BOUND, seed, noise=0.01).picks()[0].config == Config()
    assert not statistics.clearly_faster([1.0, 1.3], [0.9, 1.2])
    assert statistics.clearly_faster([1.3, 1.31], [1.2, 1.21])
    assert statistics.clearly_faster([2.8, 8.5, 2.8], [1.5, 1.5, 1.5]), "one wild run"


def test_the_speedup_comes_from_interleaved_confirm_runs_only():
    tuning = tune(CPU_BOUND)
    pick, confirm = tuning.picks()[0], [t for t in tuning.trials if t.phase == "confirm"]
    theirs, ours = (
        [t.job_seconds for t in confirm if t.config == c] for c in (Config(), pick.config)
    )
    assert len(ours) >= 2 and confirm[0].config != confirm[1].config
    assert (pick.speedup, pick.speedup_error) == statistics.ratio(theirs, ours)


def test_start_up_counts_against_a_short_job():
    spawned = World(cores=12, cpu=0.05, read=0, step=0.01, batches=8, epochs=200, boot=3.0)
    assert tune(spawned).picks()[0].config == Config()
    kept = tune(spawned, space=space_for(spawned, levers=Levers(persistent=True))).picks()[0]
    assert kept.config.persistent_workers


def test_a_baseline_too_costly_to_run_is_predicted():
    world, baseline = World(2, 0.01, 0, 0.01, batches=200, boot=3.0), Config(num_workers=64)
    tuning = tune(world, space=space_for(world, baseline), budget=30)
    assert baseline not in [trial.config for trial in tuning.trials]
    assert tuning.picks()[0].predicted and sum(trial.seconds for trial in tuning.trials) < 30


def test_a_failing_baseline_is_not_returned_and_has_no_speedup():
    def fake(config):
        return Trial(config=config, error="refused") if config.num_workers > 3 else None

    tuning = tune(CPU_BOUND, space=space_for(CPU_BOUND, Config(num_workers=8)), fake=fake)
    pick = tuning.picks()[0]
    assert pick.config.num_workers in (2, 3) and pick.speedup is None
    assert notes.hazard_findings(tuning.space)[0].severity == "error"


def test_with_no_step_the_fewest_workers_within_10_percent_win():
    world = World(cores=64, cpu=0.001, read=0.05, step=0.0, channels=6, batches=2000)
    space = space_for(world)
    space.work = replace(space.work, has_step=False)
    assert tune(world, space=space, noise=0.0).picks()[0].config.num_workers <= 7


def test_a_few_slow_samples_get_a_deeper_queue():
    world = World(8, 0.002, 0.0, 0.01, slow_every=20, slow_seconds=0.3, memory=450 * 2**20)
    tuning = tune(world)
    config = tuning.picks()[0].config
    assert config.prefetch_factor > 2
    assert "slow-samples" in [f.code for f in notes.explain(tuning.advisor, config)[0]]


@pytest.mark.parametrize(
    ("code", "world", "host_cores"),
    [
        ("limit-step", STEP_BOUND, 8),
        ("limit-cpu", CPU_BOUND, 8),
        ("limit-cores", replace(CPU_BOUND, cores=2), 64),
        ("limit-storage", World(8, 0.002, 0.2, 0.01, channels=4), 8),
        ("limit-startup", World(8, 0.02, 0, 0.01, batches=8, boot=3.0), 8),
        ("limit-transfer", World(8, 0.004, 0, 0.001, batches=2000, send=0.004, receive=0.008), 8),
    ],
)
def test_each_diagnosis(code, world, host_cores):
    space = space_for(world)
    space.machine = replace(space.machine, host_cores=host_cores)
    tuning = tune(world, space=space, noise=0.01)
    diagnosis = notes.explain(tuning.advisor, tuning.picks()[0].config)[0][0]
    assert diagnosis.code == code and diagnosis.numbers and diagnosis.advice


def model_for(world, compilation=None):
    space = space_for(world, levers=Levers(compile=compilation is not None))
    costs = Costs(batch_cpu=world.cpu, batch_wait=world.read, step=world.step, step_cpu=0.0)
    return space, CostModel(costs, space.work, space.machine, compilation)


def test_compile_is_skipped_only_where_it_cannot_pay():
    assert why_compile_cannot_pay(*model_for(STEP_BOUND)) is None
    assert (
        "cannot pay before"
        in why_compile_cannot_pay(*model_for(replace(STEP_BOUND, batches=9))).message
    )
    assert (
        "could not feed"
        in why_compile_cannot_pay(*model_for(replace(CPU_BOUND, epochs=50))).message
    )


@pytest.mark.parametrize(("epochs", "compiles", "workers"), [(1, False, 2), (100, True, 5)])
def test_compile_wins_on_a_long_job_with_workers_for_the_faster_step(epochs, compiles, workers):
    compilation = Compilation(seconds=60, eager_step=0.1, compiled_step=0.04)
    world = World(cores=16, cpu=0.16, read=0, step=0.1, epochs=epochs)
    first = Advisor(*model_for(world, compilation)).worth_trying(lambda config: True)
    assert (first.compile, first.num_workers) == (compiles, workers)
    assert compilation.break_even_steps in (1000, 1001)


def test_noise_is_reported():
    def runs(*seconds, **rest):
        return [Trial(config=Config(), job_seconds=value, **rest) for value in seconds]

    assert notes.noise_finding(runs(1.0, 1.02)) is None
    assert "differed" in notes.noise_finding(runs(1.0, 1.5)).message
    assert "Other programs" in notes.noise_finding(runs(1.0, others_load=0.5)).message


def test_bursts_do_not_bias_the_windows():
    arrivals = [float(index // 4) for index in range(17)]
    assert statistics.block_means(arrivals, unit=4) == [0.25] * 4
