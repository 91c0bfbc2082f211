"""What `loadtune run` would see of a simulated machine, and the advice that it would give."""

import math
from statistics import fmean
from typing import NamedTuple

from loadtune import Config
from loadtune.measure.worker_timings import WorkerTimings
from loadtune.records.record import Costs
from loadtune.search import passive
from simulation import simulator
from simulation.simulated_trials import space_for


class AdviceOutcome(NamedTuple):
    """What came of following one piece of advice."""

    world: simulator.World
    after_over_before: float
    # Infinite if there was no real gain.
    predicted_over_real_gain: float

    @property
    def is_gain_within_a_quarter(self):
        return 0.75 <= self.predicted_over_real_gain <= 1.25

    @property
    def has_ample_storage(self):
        return self.world.channels == 1000 or not self.world.read


def outcomes(worlds, starts=(0, 2, 8, 32)):
    """Follows each advice to change the count, from each count in `starts`, under fork."""
    for world in worlds:
        if world.start_method != "fork":
            continue
        for workers in starts:
            before = simulator.job_seconds(world, Config(num_workers=workers))
            if workers > world.batches or before == math.inf:
                continue
            config, gain = advice(world, workers)
            if config.num_workers != workers:
                after = simulator.job_seconds(world, config)
                error = gain / (before - after) if after < before else math.inf
                yield AdviceOutcome(world, after / before, error)


def advice(world, workers):
    """The config advised after a run with `workers`, and the seconds it is predicted to save."""
    own = Config(num_workers=workers)
    epoch = simulator.simulate_epoch(world, own)
    summary = _summary(world, epoch, workers)
    reading = _reading(epoch["costs"], workers)
    advisor = passive.advisor_for(space_for(world, own), summary, reading, True)
    config = passive.advised_config(advisor)
    return config, advisor.model.predict(own) - advisor.model.predict(config)


def _reading(costs, workers):
    timings = WorkerTimings(0)
    # It leaves out one first batch by itself, and the other workers' are left out here.
    for cost in costs[max(0, workers - 1) :] or costs:
        timings.add(cost)
    reading = timings.reading()
    first = fmean(cost.cpu + cost.waiting for cost in costs[: max(1, workers)])
    return reading._replace(first_use=max(0.0, first - reading.cpu - reading.wait))


def _summary(world, epoch, workers):
    starting = epoch["up"] if workers else 0.0
    busy = world.busy or 0.0
    step = max(busy, (epoch["seconds"] - epoch["waited"] - starting) / world.batches)
    costs = Costs(
        batch_cpu=0,
        batch_wait=0,
        step=step,
        step_cpu=world.step if world.step_on_cpu or busy else 0.0,
        step_launch=world.step if busy > world.step else None,
        # As the screen's two workers show it.
        startup=2 * world.launch + world.boot,
    )
    return passive.RunSummary(
        waited=max(0.0, (epoch["seconds"] - starting) / world.batches - step),
        receive=world.receive,
        costs=costs,
        startup=starting or None,
        all_cores=world.cores,
    )
