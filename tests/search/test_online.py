"""The live loader's decisions, on simulated machines and made-up timings."""

import random
from dataclasses import replace
from functools import partial

from loadtune import Config
from loadtune.search.online import BatchesLeft, Controller
from loadtune.search.regret import RegretBudget
from simulation import loops, simulated_job, simulator
from simulation.simulated_trials import measure, space_for
from simulation.simulator import World

SLOW_STORAGE = World(cores=8, cpu=0.004, read=0.08, step=0.01)


def controller_for(world, *start):
    return Controller(space_for(world, *start), RegretBudget())


def fly(controller, world, config, windows, *, left=100_000):
    draw = random.Random(0)
    path = []
    for _ in range(windows):
        controller.observe(window := measure(world, config, draw, 0.01), step_cpu=0.0)
        controller.regret.seconds += window.seconds
        move = controller.decide(config, BatchesLeft(left, left))
        config = move.config if move else config
        path.append(config)
    return path


def test_it_finds_the_best_and_settles():
    path = fly(controller_for(SLOW_STORAGE), SLOW_STORAGE, Config(), 40)
    assert simulator.regret(SLOW_STORAGE, path[-1]) < 1.05
    assert len(set(path[15:])) == 1


def test_it_does_not_explore_what_the_job_cannot_repay():
    controller = controller_for(SLOW_STORAGE)
    assert set(fly(controller, SLOW_STORAGE, Config(), 5, left=1)) == {Config()}


def test_it_stays_on_settings_that_are_already_best():
    world = World(cores=8, cpu=0.02, read=0.0, step=0.05)
    start = Config(num_workers=1)
    assert set(fly(controller_for(world, start), world, start, 30)) == {start}


def test_a_close_loser_gets_a_second_window():
    world = World(cores=2, cpu=0.04, read=0.0, step=0.01)
    leader = Config(num_workers=2)
    loser = Config(num_workers=3)
    controller = controller_for(world, leader)
    controller.regret.seconds = 1000.0
    window = measure(world, leader, random.Random(0), 0.0)
    unlucky = replace(window, config=loser, job_seconds=1.1 * window.job_seconds)
    for each in (window, unlucky, window):
        controller.observe(each, step_cpu=0.0)
    assert loser in fly(controller, world, leader, 10)


def test_it_adds_no_readers_on_a_guess_where_storage_may_thrash():
    world = replace(simulator.thrashing_world(9002), batches=250, epochs=4)
    job = simulated_job.run(world, partial(loops.epochs, steps=1000))
    assert job.seconds < 1.5 * simulator.best_stock_seconds(world)


def test_it_looks_again_when_storage_slows_down_but_not_for_a_blip():
    fast = replace(SLOW_STORAGE, read=0.01)
    controller = controller_for(fast)
    settled = fly(controller, fast, Config(), 20)[-1]
    assert fly(controller, SLOW_STORAGE, settled, 1) == [settled]
    assert fly(controller, fast, settled, 1) == [settled]
    after = fly(controller, SLOW_STORAGE, settled, 25)[-1]
    assert simulator.regret(SLOW_STORAGE, settled) > 2
    assert simulator.regret(SLOW_STORAGE, after) < 1.05
