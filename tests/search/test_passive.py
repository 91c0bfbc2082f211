"""Advice from one watched setting."""

import pytest

from loadtune import Config
from loadtune.records.record import Costs, Work
from loadtune.search import passive
from loadtune.search.explain import notes
from loadtune.search.passive import Passes, ReaderCosts, RunSummary
from simulation import simulated_watch, simulator
from simulation.simulated_trials import space_for
from simulation.simulator import World


def advisor(workers, reading, waited, step=0.005, cores=2, batches=80, epochs=1, **seen):
    world = World(cores, 0, 0, step, batches, epochs)
    own = Config(num_workers=workers)
    costs = Costs(batch_cpu=0, batch_wait=0, step=step, step_cpu=0)
    seen = RunSummary(waited, 0.0003, costs, all_cores=cores, **seen)
    return passive.advisor_for(space_for(world, own), seen, reading, True)


def count(*arguments, **keywords):
    return passive.advised_config(advisor(*arguments, **keywords)).num_workers


def test_a_busy_machine_is_no_reason_for_fewer_workers():
    crowded = ReaderCosts(cpu=0.04, wait=0, crowding=3)
    assert count(2, crowded, waited=0.055, startup=0.1, others=1.35) == 2


def test_time_that_nothing_explains_is_no_reason_either():
    assert count(2, ReaderCosts(cpu=0.04, wait=0), waited=0.2, startup=0.05) == 2


def test_a_measured_start_up_is():
    assert count(8, ReaderCosts(cpu=0.001, wait=0), 0.001, batches=8, epochs=20, startup=0.3) == 0


def test_but_not_where_workers_hide_a_few_slow_batches():
    job = {"waited": 0.002, "step": 0.01, "batches": 100, "startup": 0.4}
    assert count(8, ReaderCosts(cpu=0.001, wait=0.015), **job) < 8
    assert count(8, ReaderCosts(0.001, 0.015, recent=(*[0.001] * 9, 0.15) * 6), **job) == 8


def test_torchs_spinning_threads_are_not_the_datasets_cost():
    screened = ReaderCosts(cpu=0.12, wait=0.83)
    spinning = ReaderCosts(cpu=1.9, wait=0, crowding=1.3, helped=0.9)
    alone = ReaderCosts(cpu=1.9, wait=0)
    assert spinning.on_one_thread(screened)[:2] == (0.12, 0.83)
    assert alone.on_one_thread(screened) == alone
    assert count(0, spinning.on_one_thread(screened), waited=2.5, others=1) > 4


def test_cores_that_others_use_promise_nothing():
    reading = ReaderCosts(cpu=0.1, wait=0)
    assert count(2, reading, waited=0.045, cores=16, startup=0.05, batches=500) > 8
    assert count(2, reading, waited=0.045, cores=16, startup=0.05, batches=500, others=14) == 2


def test_where_queueing_cannot_be_seen_full_cores_mean_no_storage_wait():
    queueing = ReaderCosts(cpu=0.04, wait=0.12)
    blind = advisor(8, queueing, waited=0.015, startup=0.2, sees_queueing=False)
    assert blind.model.costs.batch_wait == 0 and passive.advised_config(blind).num_workers <= 8
    remote = advisor(2, ReaderCosts(cpu=0.001, wait=0.2), 0.095, startup=0.05, sees_queueing=False)
    assert remote.model.costs.batch_wait == 0.2 and passive.advised_config(remote).num_workers > 4


def test_what_each_new_worker_must_set_up_counts_against_them():
    short = {"waited": 0.02, "batches": 20, "epochs": 10}
    assert count(0, ReaderCosts(cpu=0.02, wait=0), **short) > 0
    assert count(0, ReaderCosts(cpu=0.02, wait=0, first_use=1.0), **short) == 0


def test_workers_that_would_lose_on_full_storage_are_only_mentioned():
    remote = {
        "reading": ReaderCosts(cpu=0.01, wait=0.8),
        "waited": 0.1,
        "startup": 0.3,
        "cores": 16,
    }
    short = advisor(8, batches=32, **remote)
    long = advisor(8, batches=5000, **remote)
    assert (
        passive.advised_config(short).num_workers < 12
        and passive.advised_config(long).num_workers > 16
    )
    assert (
        passive.more_workers_finding(short, passive.advised_config(short)).numbers["workers"] > 12
    )


@pytest.mark.parametrize("workers", [0, 8])
def test_a_comparison_that_never_ran_is_called_a_prediction(workers):
    it = advisor(
        workers, ReaderCosts(cpu=0.0005, wait=0), 0.0005, batches=8, startup=0.04 * workers
    )
    message = notes.explain(it, passive.advised_config(it))[0][0].message
    assert "runs are predicted to take" in message and "took" not in message
    assert ("ms, is predicted to be" in message) == bool(workers)


@pytest.mark.parametrize(
    ("passes", "length", "is_over", "expected"),
    [
        ([(40, True)] * 3, 40, True, (40, 3, None)),
        # A look at one batch is no epoch.
        ([(1, False), *[(40, True)] * 3], 40, True, (40, 3, None)),
        ([(25, True)] * 2, None, True, (25, 2, None)),
        # Cut short: the epoch would have gone on.
        ([(40, True), (5, False)], 40, False, (40, 2, None)),
        ([(5, False)], 40, False, (40, 1, None)),
        # The loop's own choice.
        ([(5, False)], 40, True, (40, None, 5)),
        ([(5, False)] * 6, 40, True, (5, None, 30)),
        ([(7, False)], None, False, (None, None, 7)),
        ([(0, False), (40, True)], 40, True, (40, 1, None)),
    ],
)
def test_the_job_is_scored_as_it_ran(passes, length, is_over, expected):
    counted = Passes()
    for each in passes:
        counted = counted.plus(*each)
    work = counted.as_work(Work(dataset="", epoch_batches=length), is_over)
    assert (work.epoch_batches, work.epochs, work.steps) == expected
    assert counted.as_work(Work(dataset="", epochs=90), is_over).epochs == 90


@pytest.mark.slow
@pytest.mark.parametrize("make", [simulator.random_world, simulator.random_gpu_world])
def test_advice_holds_on_simulated_machines(make):
    outcomes = list(simulated_watch.outcomes(map(make, range(40))))
    assert len(outcomes) > 30 and max(each.after_over_before for each in outcomes) < 1.1
    ample = [each for each in outcomes if each.has_ample_storage]
    assert sum(each.is_gain_within_a_quarter for each in ample) > 0.85 * len(ample)
