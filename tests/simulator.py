"""A discrete-event model of workers, their queues and the step. It shares no formula with the
product: times come out of events on contended cores and a disk with a few channels."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, replace
from functools import cache

from loadtune.records.config import Config
from loadtune.records.record import Costs, Machine, Trial, Work
from loadtune.search.advisor import Advisor
from loadtune.search.cost_model import CostModel
from loadtune.search.space import Levers, Space
from loadtune.search.tuning import Tuning

NOISE = 0.05
MIB = 2**20


@dataclass(frozen=True)
class World:
    """Seconds are per batch."""

    cores: int
    cpu: float
    read: float
    step: float
    batches: int = 300
    epochs: int = 1
    channels: int = 1000
    step_on_cpu: bool = False
    send: float = 0.0005
    receive: float = 0.0005
    launch: float = 0.015
    boot: float = 0.005
    memory: int = 2**40
    worker_memory: int = 100 * MIB
    slow_every: int = 0
    slow_seconds: float = 0.0


class Engine:
    """Runs generators that yield ("sleep" | "cpu" | "disk", seconds) or ("until", key)."""

    def __init__(self, cores, channels):
        self.now = self.service = 0.0
        self.cores, self.free_channels = cores, channels
        self.timers, self.running, self.disk_queue = [], [], deque()
        self.happened, self.waiters, self.ready = set(), {}, deque()
        self.order = itertools.count()

    def signal(self, key):
        self.happened.add(key)
        self.ready.extend(self.waiters.pop(key, ()))

    def run(self):
        while self.ready or self.timers or self.running:
            while self.ready:
                self._advance(self.ready.popleft())
            # Every running task gets an equal share of the cores.
            rate = min(1.0, self.cores / max(1, len(self.running)))
            by_cpu = (self.running[0][0] - self.service) / rate if self.running else math.inf
            by_timer = self.timers[0][0] - self.now if self.timers else math.inf
            passed = min(by_cpu, by_timer)
            if passed == math.inf:
                return
            self.now, self.service = self.now + passed, self.service + passed * rate
            if by_cpu <= by_timer:
                self.ready.append(heapq.heappop(self.running)[2])
            else:
                _, _, task, held_disk = heapq.heappop(self.timers)
                self.ready.append(task)
                self.free_channels += held_disk
                self._serve_disk()

    def _serve_disk(self):
        while self.free_channels and self.disk_queue:
            seconds, task = self.disk_queue.popleft()
            self.free_channels -= 1
            heapq.heappush(self.timers, (self.now + seconds, next(self.order), task, True))

    def _advance(self, task):
        kind, value = next(task, (None, None))
        if kind == "cpu":
            heapq.heappush(self.running, (self.service + value, next(self.order), task))
        elif kind == "sleep":
            heapq.heappush(self.timers, (self.now + value, next(self.order), task, False))
        elif kind == "disk":
            self.disk_queue.append((value, task))
            self._serve_disk()
        elif kind == "until" and value in self.happened:
            self.ready.append(task)
        elif kind == "until":
            self.waiters.setdefault(value, []).append(task)


@cache
def simulate_epoch(world, workers, prefetch):
    """What a stopwatch would see in one epoch."""
    engine, draw = Engine(world.cores, world.channels), random.Random(1)
    sizes = [draw.uniform(0.9, 1.1) for _ in range(world.batches)]
    seen = {"reads": [], "waits": [], "up": 0.0}

    def make(index):
        began = engine.now
        yield "disk", world.read * sizes[index]
        if world.slow_every and index % world.slow_every == world.slow_every // 2:
            yield "sleep", world.slow_seconds
        seen["reads"].append(engine.now - began)
        yield "cpu", world.cpu * sizes[index] + (world.send if workers else 0)

    def worker(number):
        yield "cpu", world.boot
        for index in range(number, world.batches, workers):
            yield "until", ("asked", index)
            if index == number:
                seen["up"] = max(seen["up"], engine.now)
            yield from make(index)
            engine.signal(("made", index))

    def loop():
        for number in range(workers):
            yield "cpu", world.launch
            engine.ready.append(worker(number))
        for index in range(workers * prefetch):
            engine.signal(("asked", index))
        for index in range(world.batches):
            began = engine.now
            if workers:
                yield "until", ("made", index)
                yield "cpu", world.receive
                engine.signal(("asked", index + workers * prefetch))
            else:
                yield from make(index)
            seen["waits"].append(engine.now - began)
            yield ("cpu" if world.step_on_cpu else "sleep"), world.step
        seen["seconds"] = engine.now

    engine.ready.append(loop())
    engine.run()
    return seen


def fits(world, config):
    return config.num_workers * world.worker_memory <= world.memory


def job_seconds(world, config):
    if not fits(world, config):
        return math.inf
    seen = simulate_epoch(world, config.num_workers, config.prefetch_factor or 0)
    starts = 1 if config.persistent_workers else world.epochs
    return (seen["seconds"] - seen["up"]) * world.epochs + seen["up"] * starts


def measure(world, config, draw, noise=NOISE):
    """A trial as the probe would report it. Every figure has its own noise."""
    if not fits(world, config):
        return Trial(config=config, error="killed for memory", seconds=1.0)

    def noisy(value):
        return value * math.exp(draw.gauss(0, noise))

    workers = config.num_workers
    seen = simulate_epoch(world, workers, config.prefetch_factor or 0)
    job, cpu = noisy(job_seconds(world, config)), world.cpu + (world.send if workers else 0)
    steady = (seen["seconds"] - seen["up"]) / world.batches
    return Trial(
        config=config,
        seconds=seen["up"] + max(0.3, min(world.batches, 5 * workers + 3) * steady),
        job_seconds=job,
        first_epoch_seconds=job / world.epochs,
        later_epoch_seconds=job / world.epochs,
        startup_seconds=noisy(seen["up"]) if workers else None,
        steady_seconds=noisy(steady),
        wait_seconds=sum(seen["waits"]) / world.batches,
        step_seconds=world.step,
        receive_seconds=noisy(world.receive) if workers else None,
        batch_cpu_seconds=noisy(cpu),
        batch_wait_seconds=noisy(sum(seen["reads"]) / world.batches),
        batch_seconds=tuple(cpu + read for read in seen["reads"][:64]),
        worker_bytes=world.worker_memory if workers else None,
    )


def random_world(seed):
    draw = random.Random(seed)

    def between(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    step, cores = between(0.003, 0.2), draw.choice([2, 4, 8, 12, 16, 32, 64, 128])
    world = World(
        cores=cores,
        step=step,
        cpu=step * between(0.05, 40),
        read=step * between(0.02, 40) if draw.random() < 0.6 else 0.0,
        batches=round(between(20, 500)),
        epochs=draw.choice([1, 3, 20]),
        channels=draw.choice([2, 4, 8, 16, 1000]),
        step_on_cpu=draw.random() < 0.3,
        send=between(0.0002, 0.004),
        receive=between(0.0002, 0.002),
        launch=between(0.005, 0.04),
    )
    if draw.random() < 0.25:
        world = replace(world, boot=between(1, 4), worker_memory=300 * MIB)
    if draw.random() < 0.25:
        world = replace(world, memory=round(world.worker_memory * between(3, 40)))
    return world


def space_for(world, baseline=None, levers=None):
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
    space = Space(work, machine, baseline or Config(), levers or Levers())
    space.measured_worker_bytes = world.worker_memory
    return space


def tune(world, seed=0, *, space=None, budget=1e6, noise=NOISE, fake=None):
    """The product's search on this world, with a clock that only trials advance."""
    draw, space, used = random.Random(seed), space or space_for(world), [0.0]
    costs = Costs(
        batch_cpu=world.cpu * math.exp(draw.gauss(0, noise)),
        batch_wait=world.read * math.exp(draw.gauss(0, noise)),
        step=world.step,
        step_cpu=world.step if world.step_on_cpu else 0.0,
        startup=simulate_epoch(world, 2, 2)["up"],
    )

    def timed(config):
        trial = (fake and fake(config)) or measure(world, config, draw, noise)
        used[0] += trial.seconds
        return trial

    advisor = Advisor(space, CostModel(costs, space.work, space.machine))
    tuning = Tuning(advisor, timed, budget=budget, clock=lambda: used[0])
    tuning.run()
    return tuning


def grid(world):
    """Its own ladder of counts, so that a gap in the product's would show."""
    counts = {round(1.2**power) for power in range(31)} | {world.cores}
    return [Config()] + [
        Config(num_workers=count, prefetch_factor=depth)
        for count in sorted(counts)
        for depth in (2, 8)
        if count <= world.batches and (depth == 2 or count <= 16)
    ]


def regret(world, config):
    """How many times the best job time these settings take."""
    return job_seconds(world, config) / min(job_seconds(world, other) for other in grid(world))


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
