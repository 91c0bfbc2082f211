"""What `loadtune run` would see of a simulated machine, and the advice that it would give."""

import math
from statistics import fmean

from loadtune import Config, levers
from loadtune.measure.worker_timings import WorkerTimings
from loadtune.records.record import Costs, Machine, Work
from loadtune.search import passive
from loadtune.search.space import Space
from simulation import simulator


def space_of(world, own, **work):
    machine = Machine(
        cores=world.cores,
        host_cores=world.cores,
        start_method="fork",
        memory_free_bytes=world.memory,
    )
    work = {"epoch_batches": world.batches, "epochs": world.epochs, **work}
    work = Work(dataset="", has_step=True, batch_bytes=world.batch_bytes, **work)
    space = Space(work, machine, own, levers.LEVERS, frozenset({"num_workers", "prefetch_factor"}))
    space.update_facts(worker_bytes=world.worker_memory)
    return space


def advice(world, workers):
    """The settings, and the seconds that they are predicted to save."""
    own = Config(num_workers=workers)
    epoch, tally = simulator.simulate_epoch(world, own), WorkerTimings(0)
    for cost in epoch["costs"][max(0, workers - 1) :] or epoch["costs"]:
        tally.add(cost)
    first = fmean(c.cpu + c.waiting for c in epoch["costs"][: max(1, workers)])
    reading = tally.reading()
    reading = reading._replace(first_use=max(0.0, first - reading.cpu - reading.wait))
    starting = epoch["up"] if workers else 0.0
    step = (epoch["seconds"] - epoch["waited"] - starting) / world.batches
    step = max(step, world.busy or 0.0)
    on_cpu = world.step if world.step_on_cpu or world.busy else 0.0
    launch = world.step if (world.busy or 0.0) > world.step else None
    seen = passive.Seen(
        waited=max(0.0, (epoch["seconds"] - starting) / world.batches - step),
        receive=world.receive,
        costs=Costs(
            batch_cpu=0,
            batch_wait=0,
            step=step,
            step_cpu=on_cpu,
            step_launch=launch,
            # As the screen's two workers show it.
            startup=2 * world.launch + world.boot,
        ),
        startup=starting or None,
        all_cores=world.cores,
    )
    advisor = passive.advisor_for(space_of(world, own), seen, reading, True)
    config = passive.advised(advisor)
    return config, advisor.model.predict(own) - advisor.model.predict(config)


def outcomes(worlds, starts=(0, 2, 8, 32)):
    """For each advice to change: its world, job after ÷ before, and predicted ÷ real gain."""
    for world in worlds:
        for workers in starts:
            before = simulator.job_seconds(world, Config(num_workers=workers))
            if world.boot > 0.5 or workers > world.batches or before == math.inf:
                continue
            config, gain = advice(world, workers)
            if config.num_workers != workers:
                after = simulator.job_seconds(world, config)
                yield world, after / before, gain / (before - after) if after < before else math.inf
