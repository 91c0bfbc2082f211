"""The report describes the chosen settings, agrees with itself, and gives true GPU figures."""

import re
from dataclasses import replace
from functools import cache

import pytest

from loadtune import Config
from loadtune.levers import LEVERS
from loadtune.records.finding_table import KINDS, Tag
from loadtune.records.findings import advice_and_code, has_tag
from loadtune.result import record_of
from loadtune.search.advisor import Advisor
from loadtune.search.explain.diagnosis import diagnose
from loadtune.search.model.cost_model import CostModel
from loadtune.search.space import JobFacts, Space
from simulation import simulator
from simulation.simulated_call import call
from simulation.simulator import MEASURED_JOBS, World
from tests.helpers import codes, flat, found

CPU_BOUND = World(cores=8, cpu=0.2, read=0.0, step=0.01)
SENDING_BOUND = World(8, 0.004, 0, 0.001, batches=2000, send=0.004, receive=0.008)


@cache
def tuned(name):
    return call(MEASURED_JOBS[name], noise=0.01)[0]


def diagnosis(result):
    (only,) = (finding for finding in result.findings if has_tag(finding, Tag.LIMIT))
    return only


@pytest.mark.parametrize(
    ("code", "world", "host_cores"),
    [
        ("limit-step", World(8, 0.0005, 0.0, 0.1), 8),
        ("limit-step", World(8, 0.05, 0.0, 0.01, busy=0.06), 8),
        ("limit-launch", World(8, 0.01, 0.0, 0.02, busy=0.004), 8),
        ("limit-cpu", CPU_BOUND, 8),
        ("limit-cores", replace(CPU_BOUND, cores=2), 64),
        ("limit-storage", World(8, 0.002, 0.2, 0.01, channels=4), 8),
        ("limit-startup", World(8, 0.02, 0, 0.01, batches=8, boot=3.0), 8),
        ("limit-transfer", SENDING_BOUND, 8),
    ],
)
def test_each_diagnosis_comes_with_the_size_of_its_gain(code, world, host_cores):
    limit = diagnosis(call(world, noise=0.01, host_cores=host_cores)[0])
    assert limit.code == code and limit.numbers["gain"] > 1.1
    assert re.search(r"\d times as fast \(predicted\)\.$", advice_and_code(limit)[0])


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("small", "limit-startup"),
        ("table", "limit-launch"),
        ("tiles", "limit-launch"),
        ("photos-18", "limit-cpu"),
    ],
)
def test_the_measured_jobs_get_the_advice_that_fits(name, code):
    result = tuned(name)
    assert diagnosis(result).code == code
    assert ("Make samples cheaper" in flat(result)) is (code == "limit-cpu")
    assert "too small for workers" not in flat(result) and "image" not in flat(result)


@pytest.mark.parametrize("world", [CPU_BOUND, SENDING_BOUND], ids=["cpu", "transfer"])
@pytest.mark.parametrize("shape", [(32, 3, 8, 8), (32, 8, 8, 3), (32, 64), (32, 1, 80, 9)], ids=str)
def test_advice_about_images_is_for_images(world, shape):
    result, _ = call(replace(world, shape=shape), noise=0.01)
    assert ("images" in diagnosis(result).advice) is (3 in shape)


def test_the_most_that_cuda_graphs_could_gain_counts_the_loader_that_would_then_limit():
    world = MEASURED_JOBS["tiles"]
    graphed = replace(world, step=world.busy)
    true = simulator.best_stock_seconds(world) / simulator.best_stock_seconds(graphed)
    gain = diagnosis(tuned("tiles")).numbers["gain"]
    assert gain == pytest.approx(true, rel=0.15) and gain < 0.7 * world.step / world.busy


def test_no_cheaper_samples_with_cores_to_spare():
    worlds = [simulator.random_world(seed) for seed in range(40)]
    results = [call(world, seed)[0] for seed, world in enumerate(worlds)]
    shares_of_cores = [
        (result.config.num_workers + world.step_on_cpu) / world.cores
        for world, result in zip(worlds, results, strict=True)
        if diagnosis(result).advice.startswith("Make samples cheaper")
    ]
    assert len(shares_of_cores) >= 3 and min(shares_of_cores) >= 0.7


def test_a_limit_on_workers_is_the_next_step_where_it_holds_back_the_most():
    result, _ = call(replace(CPU_BOUND, cores=32, memory=450 * 2**20))
    assert "[memory-limit]" in diagnosis(result).advice and diagnosis(result).numbers["gain"] > 3


def test_workers_that_are_kept_unasked_are_not_said_to_start_each_epoch():
    world = World(8, 0.4, 0, 0.01, batches=8, epochs=20, boot=1.0)
    record = record_of(call(world, noise=0.01)[0])

    def limit(keeps_workers):
        facts = JobFacts(keeps_workers=keeps_workers)
        config = Config(num_workers=8)
        space = Space(record.work, record.machine, config, LEVERS, frozenset(), facts=facts)
        return diagnose(Advisor(space, CostModel(record.costs, space)), config)

    restarted, kept = limit(False), limit(True)
    assert "each epoch" in restarted.message and "persistent_workers=True" in restarted.advice
    assert "each epoch" not in kept.message and "persistent_workers" not in kept.advice
    assert kept.numbers["gain"] < restarted.numbers["gain"] / 2


def test_persistence_is_credited_only_with_the_waits_that_it_saves():
    world, result = MEASURED_JOBS["small"], tuned("small")
    kept = replace(result.config, persistent_workers=True, across_epochs=True)
    true = simulator.job_seconds(world, result.config) / simulator.job_seconds(world, kept)
    assert found(result, "persistent-would-help").numbers["gain"] == pytest.approx(true, rel=0.1)
    assert flat(result).count(KINDS["persistent-would-help"].advice) == 1
    # Here the budget leaves the count unproven, and workers start in no time.
    long_epochs = World(16, 1.0, 0.0, 0.01, batches=5000, epochs=10)
    assert "persistent-would-help" not in codes(call(long_epochs, budget=2)[0])


@pytest.mark.parametrize("name", MEASURED_JOBS)
def test_gpu_time_is_split_in_three_within_5_points(name):
    world = MEASURED_JOBS[name]
    trials = record_of(tuned(name)).trials
    for trial in trials:
        copy = world.copy_pinned if trial.config.pin_memory else world.copy
        batches = world.batches * world.epochs / simulator.job_seconds(world, trial.config)
        assert trial.gpu_idle == pytest.approx(1 - (world.busy + copy) * batches, abs=0.05)
        launching = max(0.0, world.step - world.busy) * batches
        assert trial.gpu_launch_wait == pytest.approx(launching, abs=0.05)
        assert trial.gpu_busy + trial.gpu_data_wait + trial.gpu_launch_wait == pytest.approx(1)
        assert trial.gpu_idle == pytest.approx(1 - trial.gpu_busy)
    assert trials and "waiting for launches" in tuned(name).to_html()


def test_step_and_transfer_times_are_the_devices():
    world, record = MEASURED_JOBS["photos-50"], record_of(tuned("photos-50"))
    costs, steps = record.costs, [t.step_seconds for t in record.trials if t.phase != "sample"]
    assert (costs.copy, costs.copy_pinned) == pytest.approx((world.copy, world.copy_pinned), 0.02)
    assert [costs.step, *steps] == pytest.approx([world.busy] * (1 + len(steps)), rel=0.05)
    assert world.step < world.busy / 2


@pytest.mark.parametrize("name", MEASURED_JOBS)
def test_one_table_in_80_columns_and_the_answer_on_the_first_screen(name):
    lines = str(tuned(name)).splitlines()
    assert max(map(len, lines)) <= 80
    (heading,) = (line for line in lines if line.startswith("Settings  "))
    assert heading.split()[-4:] == ["busy", "wait", "wait", "load"]
    first_screen = " ".join(lines[:24])
    for part in ("Why:", "Next:", "GPU time", "persistent_workers=False)"):
        assert part in first_screen


def test_a_note_that_asks_nothing_fits_one_line():
    assert max(len(f"{kind.brief} [{code}]") for code, kind in KINDS.items()) <= 80
    result, _ = call(replace(CPU_BOUND, cpu=0.01), train_step=None)
    assert f"{KINDS['delivery-only'].brief} [delivery-only]" in str(result).splitlines()
    assert found(result, "delivery-only").message not in flat(result)
