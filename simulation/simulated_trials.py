"""Ready-made trials from the simulator, for the live controller and for rival searches."""

import math
import random

import optuna

from loadtune.levers import LEVERS
from loadtune.records.config import Config
from loadtune.records.record import Machine, Trial, Work
from loadtune.search.space import Space
from simulation.simulator import NOISE, fits, grid, job_seconds, simulate_epoch


def measure(world, config, draw, noise=NOISE):
    """A window of a running job, in which every figure has its own noise."""
    if not fits(world, config):
        return Trial(config=config, error="killed for memory", seconds=1.0)

    def noisy(value):
        return value * math.exp(draw.gauss(0, noise))

    workers = config.num_workers
    epoch = simulate_epoch(world, config)
    job = noisy(job_seconds(world, config))
    costs = epoch["costs"]
    steady = (epoch["seconds"] - epoch["up"]) / world.batches
    return Trial(
        config=config,
        phase="live",
        seconds=epoch["up"] + max(0.3, min(world.batches, 5 * workers + 3) * steady),
        job_seconds=job,
        first_epoch_seconds=job / world.epochs,
        later_epoch_seconds=job / world.epochs,
        startup_seconds=noisy(epoch["up"]) if workers else None,
        steady_seconds=noisy(steady),
        wait_seconds=epoch["waited"] / world.batches,
        step_seconds=world.step,
        receive_seconds=noisy(world.receive) if workers else None,
        batch_cpu_seconds=noisy(sum(cost.cpu for cost in costs) / world.batches),
        batch_wait_seconds=noisy(sum(cost.waiting for cost in costs) / world.batches),
        batch_seconds=tuple(cost.cpu + cost.waiting for cost in costs[:64]),
        worker_bytes=world.worker_memory if workers else None,
    )


def space_for(world, baseline=None, also=()):
    """A space that offers workers, the depth of their queue, and the levers in `also`."""
    work = Work(
        dataset="simulated",
        batch_size=world.batch_size,
        epoch_batches=world.batches,
        epochs=world.epochs,
        batch_bytes=world.batch_bytes,
        has_step=True,
    )
    machine = Machine(
        cores=world.cores,
        host_cores=world.cores,
        start_method=world.start_method,
        memory_free_bytes=world.memory,
    )
    offered = frozenset({"num_workers", "prefetch_factor", *also})
    space = Space(work, machine, baseline or Config(), LEVERS, offered)
    # The screen measures a worker's memory before any trial.
    space.update_facts(worker_bytes=world.worker_memory)
    return space


def random_search(world, seed, trials):
    """The best of so many random configs."""
    draw = random.Random(seed)
    tried = draw.sample(grid(world), min(trials, len(grid(world))))
    return min(tried, key=lambda config: measure(world, config, draw).job_seconds or math.inf)


def optuna_alone(world, seed, trials):
    """The config that TPE finds in so many trials, with no cost model."""
    draw = random.Random(seed)
    verbosity = optuna.logging.get_verbosity()

    def config_of(params):
        return Config(num_workers=params["workers + 1"] - 1, prefetch_factor=params["depth"])

    def objective(trial):
        # A log scale cannot start at 0.
        trial.suggest_int("workers + 1", 1, min(256, world.batches) + 1, log=True)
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
