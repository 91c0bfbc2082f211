"""The live loader's decisions in whole jobs, on simulated machines. Every stall counts."""

import math
import random
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import geometric_mean

import pytest

from loadtune import Config
from loadtune.result import record_of
from loadtune.search.online import Controller, Move
from simulation import loops, simulator
from simulation.simulated_call import screen_seconds
from simulation.simulated_job import Samples, run
from simulation.simulator import MEASURED_JOBS, World
from tests.helpers import codes

PHOTOS = MEASURED_JOBS["photos-18"]
STEP_BOUND = World(cores=8, cpu=0.0002, read=0.0, step=0.02)


def for_steps(shape, steps):
    return partial(shape, steps=steps)


def counts(job):
    return [choice.config.num_workers for choice in record_of(job.result).choices]


def workers_of_use(world):
    """How many workers keep up with the step or fill the cores, if storage serves them all."""
    pace = max(world.step, world.busy or 0.0, world.cpu / world.cores)
    return (world.cpu + world.read) / pace


def one_bet(world, job):
    """As the manual has it: two rounds of the workers tried, and under spawn a screen.

    A bet must be predicted to repay itself. So whatever the tuner has tried, this allows for one
    screen, and for no more than 1.4 times the workers that are of use.
    """
    stall = screen_seconds(world) if job.host.screens and world.start_method == "spawn" else 0.0
    if len(counts(job)) == 1:
        return stall
    most = min(max(counts(job)), math.ceil(1.4 * workers_of_use(world)))
    one_round = simulator.simulate_epoch(replace(world, batches=most), Config(num_workers=most))
    return stall + 2 * one_round["seconds"]


def excess(seed):
    """Seconds beyond 3% and 0.3 s, and what one bet may add to that."""
    draw, shape = random.Random(seed), loops.SHAPES[seed % len(loops.SHAPES)]
    make = partial(simulator.random_gpu_world, heaviest=1.0) if seed % 2 else simulator.random_world
    world, own = replace(make(seed), memory=2**40), Config(num_workers=draw.choice([0, 0, 2, 8]))
    loop, hangs = for_steps(shape, draw.choice([16, 100, 600])), draw.random() < 0.15
    stock, ours = (run(world, loop, own, live=live, hangs=hangs) for live in (False, True))
    return ours.seconds - 1.03 * stock.seconds - 0.3, one_bet(world, ours)


@pytest.mark.parametrize(
    "seeds",
    [
        range(66),
        # A look at one batch before each epoch, which many workers make dear.
        [204, 402, 490, 666, 1656, *range(70, 80)],
        # Two zipped loaders on full storage; and idle gaps that are nearly a wait for the GPU.
        [1220, 3045],
        pytest.param(range(100, 700), marks=pytest.mark.slow),
    ],
)
def test_regret_is_within_the_manuals_bound_in_any_loop(seeds):
    found = {seed: excess(seed) for seed in seeds}
    assert {seed: over for seed, (over, bet) in found.items() if over > bet} == {}
    assert sum(over > 0 for over, _ in found.values()) <= 0.07 * len(seeds)


@pytest.mark.parametrize("seed", [3, 12, 13])
def test_a_tuner_that_tries_the_most_workers_it_may_is_beyond_that_bound(monkeypatch, seed):
    def decide(controller, current, progress):
        most = max(config.num_workers for config in controller.space.allowed())
        return Move(Config(num_workers=most), "reckless")

    monkeypatch.setattr(Controller, "decide", decide)
    over, bet = excess(seed)
    assert over > bet


@pytest.mark.parametrize("start", [0, 8])
@pytest.mark.parametrize(("pins", "worst", "mean"), [(True, 1.12, 1.07), (False, 1.16, 1.1)])
def test_it_comes_close_to_the_best_stock_setting(start, pins, worst, mean):
    """That one is pinned, which a loop that moves its own batches has to ask for."""
    ratios = []
    for world in MEASURED_JOBS.values():
        if not world.plain:
            epochs = round(21 * world.epochs / simulator.best_stock_seconds(world) + 0.5)
            world = replace(world, epochs=epochs)
            own = Config(num_workers=start, pin_memory=pins)
            job = run(world, for_steps(loops.epochs, epochs * world.batches), own)
            ratios.append(job.seconds / simulator.best_stock_seconds(world))
    assert max(ratios) < worst and geometric_mean(ratios) < mean


def test_it_jumps_at_once_and_leaves_pinning_to_a_loop_that_moves_its_own_batches():
    job = run(PHOTOS, for_steps(loops.epochs, 1))
    first_move = record_of(job.result).choices[1]
    assert first_move.batch <= 2 and first_move.config.num_workers >= 12
    assert not any(choice.config.pin_memory for choice in record_of(job.result).choices)
    assert "pinning-would-help" in [finding.code for finding in job.result.findings]


def test_it_pins_the_batches_that_it_moves_itself():
    job = run(PHOTOS, for_steps(loops.epochs, 1), device="cuda")
    assert job.result.config.pin_memory


def test_it_adds_workers_for_slow_storage_beyond_the_cores():
    world = World(cores=2, cpu=0.0005, read=0.032, step=0.002, batches=100)
    assert run(world, for_steps(loops.epochs, 200)).result.config.num_workers > 2


def test_it_drops_workers_for_tensors():
    world = World(cores=2, cpu=0.001, read=0.0, step=0.0001, batches=8, plain=True)
    job = run(world, for_steps(loops.epochs, 200), Config(num_workers=4), epochs=1000)
    assert job.result.config == Config(gather=True)


def test_the_screen_is_begun_during_a_slow_first_batch():
    world = MEASURED_JOBS["remote"]
    job = run(world, for_steps(loops.epochs, 1))
    assert record_of(job.result).choices[1].batch == 1
    # It is 1.32 times, and 1.63 if the screen waits for the end of that batch.
    assert job.seconds < 1.45 * simulator.best_stock_seconds(world)


@pytest.mark.parametrize("seed", [0, 1], ids=["spawn", "fork"])
def test_short_lived_loaders_over_new_datasets_do_not_each_begin_a_screen(seed):
    def loop(job):
        for length in range(1, 13):
            job.dataset = Samples(job.host)
            for batch in islice(job.loader(), length):
                job.step(batch)

    world, own = simulator.random_world(seed), Config(num_workers=2)
    stock, ours = (run(world, loop, own, live=live) for live in (False, True))
    assert ours.host.screens <= 3 and ours.seconds < 1.06 * stock.seconds


def test_a_loop_that_makes_its_dataset_anew_for_each_pass_does_not_bet_in_each():
    def loop(job):
        lengths = random.Random(0)
        for _ in range(40):
            job.dataset = Samples(job.host)
            for batch in islice(job.loader(), lengths.randint(1, 12)):
                job.step(batch)

    # Its storage serves few readers, which only a try can show. A bet for each pass took 1.7 times.
    world, own = replace(simulator.random_world(15), memory=2**40), Config(num_workers=2)
    stock, ours = (run(world, loop, own, live=live) for live in (False, True))
    assert ours.seconds < 1.2 * stock.seconds


@pytest.mark.parametrize("every", [1, 10, 50])
def test_the_wait_for_an_asynchronous_device_is_the_step(every):
    world = replace(PHOTOS, cpu=0.1, step=0.002, busy=0.03, batches=1000, copy=0, copy_pinned=0)

    def loop(job):
        for number, _ in enumerate(job.loader(), 1):
            job.host.step()
            if not number % every:
                job.host.gpu.synchronize()

    job = run(world, loop)
    record = record_of(job.result)
    assert record.costs.step == pytest.approx(world.busy, rel=0.15)
    assert record.best.speedup <= 1.1 * (world.cpu + world.busy) / world.busy
    assert all(trial.steady_seconds >= 0.85 * world.busy for trial in record.trials)
    assert job.seconds < 1.1 * world.batches * world.busy
    last = [trial for trial in record.trials if trial.config == record.best.config][-1]
    assert last.gpu_data_wait < 0.1
    # A device that never has a backlog shows its busy time only to NVML.
    assert last.gpu_idle is None if every == 1 else last.gpu_idle < 0.1


def test_no_screen_is_begun_where_no_change_could_repay_it():
    job = run(STEP_BOUND, for_steps(loops.epochs, 900))
    assert (job.host.screens, counts(job)) == (0, [0])


def test_a_screen_that_one_short_epoch_cannot_repay_is_begun_once_the_job_can():
    world = World(cores=1, cpu=0.0, read=0.002, step=0.004, batches=60, launch=0.001, boot=0.001)
    job = run(world, for_steps(loops.epochs, 2400))
    assert job.host.screens == 1 and counts(job)[-1] > 0


@pytest.mark.parametrize("shape", [loops.break_early, loops.new_loader_each_epoch, loops.next_iter])
def test_the_users_own_workers_are_screened_once(shape):
    job = run(replace(STEP_BOUND, batches=40), for_steps(shape, 400), Config(num_workers=2))
    assert job.host.screens == 1


def test_if_the_screen_hangs_the_users_settings_stand():
    loop, own = for_steps(loops.epochs, 300), Config(num_workers=2)
    stock, ours = (run(PHOTOS, loop, own, live=live, hangs=True) for live in (False, True))
    assert counts(ours) == [2] and "not-screened" in codes(ours.result)
    assert ours.seconds < 1.01 * stock.seconds


def test_it_goes_back_when_the_loop_takes_less_of_each_epoch():
    world = World(cores=8, cpu=0.02, read=0.0, step=0.005, launch=0.03)
    job = run(world, for_steps(loops.next_iter_after_a_pass, 400))
    assert max(counts(job)) > 1 and counts(job)[-1] == 0


@pytest.mark.parametrize(
    ("limit", "most"), [({"max_workers": 3}, 3), ({"max_workers": 0}, 0), ({"ranks": 4}, 5)]
)
def test_it_keeps_to_max_workers_and_to_its_ranks_cores(limit, most):
    job = run(PHOTOS, for_steps(loops.epochs, 200), **limit)
    assert most / 2 <= max(counts(job)) <= most


def test_ranks_keep_to_their_share_of_memory():
    world = replace(MEASURED_JOBS["remote"], memory=8 * 2**30)
    alone, one_of_four = (run(world, for_steps(loops.epochs, 1), ranks=n) for n in (1, 4))
    assert 0 < max(counts(one_of_four)) <= max(counts(alone)) / 3


def test_loaders_that_are_read_side_by_side_share_the_cores():
    world, used = World(cores=16, cpu=0.3, read=0.0, step=0.002, batches=400), []

    def loop(job):
        one, other = job.loader(), job.loader()
        for _ in range(3):
            for batch, _ in zip(one, other, strict=True):
                job.step(batch)
        used.extend(loader.result.config.num_workers for loader in (one, other))

    run(world, loop)
    assert min(used) >= 4 and sum(used) <= 1.25 * world.cores
