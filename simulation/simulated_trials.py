"""Ready-made trials from the simulator, for the live controller and for rival searches."""

import math
import random

from loadtune.levers import LEVERS
from loadtune.records.config import Config
from loadtune.records.record import Machine, Trial, Work
from loadtune.search.space import Space
from simulation.simulator import NOISE, fits, grid, job_seconds, simulate_epoch


def measure(world, config, draw, noise=NOISE):
    """Every figure has its own noise."""
    if not fits(world, config):
        return Trial(config=config, error="killed for memory", seconds=1.0)

    def noisy(value):
        return value * math.exp(draw.gauss(0, noise))

    workers, seen = config.num_workers, simulate_epoch(world, config)
    job, costs = noisy(job_seconds(world, config)), seen["costs"]
    steady = (seen["seconds"] - seen["up"]) / world.batches
    return Trial(
        config=config,
        phase="live",
        seconds=seen["up"] + max(0.3, min(world.batches, 5 * workers + 3) * steady),
        job_seconds=job,
        first_epoch_seconds=job / world.epochs,
        later_epoch_seconds=job / world.epochs,
        startup_seconds=noisy(seen["up"]) if workers else None,
        steady_seconds=noisy(steady),
        wait_seconds=seen["waited"] / world.batches,
        step_seconds=world.step,
        receive_seconds=noisy(world.receive) if workers else None,
        batch_cpu_seconds=noisy(sum(cost.cpu for cost in costs) / world.batches),
        batch_wait_seconds=noisy(sum(cost.waiting for cost in costs) / world.batches),
        batch_seconds=tuple(cost.cpu + cost.waiting for cost in costs[:64]),
        worker_bytes=world.worker_memory if workers else None,
    )


def space_for(world, baseline=None, also=()):
    work = Work(
        dataset="simulated",
        batch_size=32,
        epoch_batches=world.batches,
        epochs=world.epochs,
        batch_bytes=2**16,
        has_step=True,
    )
    machine = Machine(
        cores=world.cores,
        host_cores=world.cores,
        start_method="spawn" if world.boot > 0.5 else "fork",
        memory_free_bytes=world.memory,
    )
    # The screen measures a worker's memory before any trial.
    offered = frozenset({"num_workers", "prefetch_factor", *also})
    space = Space(work, machine, baseline or Config(), LEVERS, offered)
    space.update_facts(worker_bytes=world.worker_memory)
    return space


def random_search(world, seed, trials):
    draw = random.Random(seed)
    tried = draw.sample(grid(world), min(trials, len(grid(world))))
    return min(tried, key=lambda config: measure(world, config, draw).job_seconds or math.inf)


def optuna_alone(world, seed, trials):
    import optuna

    draw, verbosity = random.Random(seed), optuna.logging.get_verbosity()

    def config_of(params):
        return Config(num_workers=params["slots"] - 1, prefetch_factor=params["depth"])

    def objective(trial):
        trial.suggest_int("slots", 1, min(256, world.batches) + 1, log=True)
        trial.suggest_categorical("depth", [2, 8])
        return measure(world, config_of(trial.params), draw).job_seconds or 1e12

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        # With its default of 10 random trials first, TPE would barely start.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return config_of(study.best_params)
