"""The whole of `autotune` on a simulated machine. Only the clock, the screen's evidence, the
readers and the device are stand-ins: the pipeline, trials, search and report are real."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

import loadtune
from loadtune.pipeline.readers import Reader
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe.trials.readers import Fetching
from loadtune.records.record import Machine, SamplePart, Savings
from loadtune.screen.evidence import Verdict
from loadtune.search.model.statistics import EXCERPT_SECONDS
from loadtune.system.process.failures import death_of
from loadtune.system.process.workers import NOTHING, OutOfTime
from loadtune.system.stopwatch import Cost
from simulation import simulator
from tests.samples import Numbers

# The real screen forks seven times, and takes 0.3 s with samples that cost nothing.
_SCREEN_SECONDS = 0.3
_SCREEN_PASSES = 7


class SimulatedReader(Reader):
    """A trial's workers, or its loop's own reading."""

    def __init__(self, host, config, fetching, deadline):
        self.host, self.config, self.fetching, self.deadline = host, config, fetching, deadline
        make = None if fetching == Fetching.BATCHES else self._excerpt
        self.loader = simulator.Loader(host, config, make)
        self.is_ready, self.pids, self._running = self.loader.is_ready, [], False

    def begin(self, feed):
        host = self.host
        host.drift()
        launching = host.world.launch * self.config.num_workers
        if not self._running and host.now() + launching > self.deadline:
            host.sleep(max(0.0, self.deadline - host.now()))
            raise OutOfTime
        self._running = True
        self.loader.give_up()
        self.loader.begin(feed)

    def take(self, seconds):
        world = self.host.world
        if not simulator.fits(world, self.config):
            raise death_of("a DataLoader worker", -9)
        whole = self.fetching == Fetching.BATCHES and not self.config.gather
        if whole and not self.config.num_workers and world.cpu + world.read > 0.02:
            # It would give up between two samples.
            left = self.deadline - self.host.now()
            if left < world.cpu + world.read:
                self.host.sleep(max(0.0, left) + 1e-6)
                return NOTHING
        if (taken := self.loader.take(seconds + 1e-6)) is None:
            return NOTHING
        request, worker, cost = taken
        place = "cpu" if self.host.gpu is None else "meta"
        batch = torch.empty(world.batch_bytes, dtype=torch.uint8, device=place)
        batch = torch.zeros(world.shape) if world.shape else batch
        batch = batch.pin_memory() if self.config.pin_memory else batch
        batch.sent = self.loader.sent
        return FetchedBatch(request.number, batch, cost, None, worker)

    def halt(self):
        self.loader.give_up()

    def close(self, grace=0.0):
        self.loader.close()

    def _excerpt(self, request):
        host, world, costs = self.host, self.host.world, []
        # Samples so light that there would be thousands of events are read a few at a time.
        share = max(1 / world.batch_size, min(0.5, 0.02 / (world.cpu + world.read)))
        while request.keys and len(costs) * share < 1:
            costs.append((yield from host.make(share)))
            if len(costs) > 1 and host.now() - costs[1].began > EXCERPT_SECONDS:
                break
        timed = costs[1:]
        parts = (sum(cost[at] for cost in timed) / (len(timed) or 1) / share for at in (1, 2, 3))
        return Cost(host.now(), *parts)


def _savings(world):
    cpu, size = world.cpu / world.batch_size, world.batch_bytes // world.batch_size
    costs = {"plain": cpu, "miss": cpu, "hit": cpu * world.uncached, "tail": cpu * world.tail}
    return Savings(sample_bytes=size, kept_bytes=size, byte_share=0.25, **costs)


def _two_workers_startup(world):
    return 2 * world.launch + world.boot


def screen_seconds(world):
    sample = (world.cpu + world.read) / world.batch_size
    reading = _SCREEN_PASSES * min(17 * sample, max(0.05, 2 * sample))
    return _SCREEN_SECONDS + _two_workers_startup(world) + reading + 4 * (world.first_use + sample)


def _screen(host, seconds):
    world = host.world
    if world.plain:
        return Verdict()
    host.sleep(min(screen_seconds(world), seconds))
    return Verdict(
        sample_seconds=(world.cpu + world.read) / world.batch_size,
        startup_seconds=_two_workers_startup(world),
        worker_bytes=world.worker_memory,
        savings=world.uncached and _savings(world),
        stages=(
            SamplePart(name="reading", seconds=world.read / world.batch_size),
            SamplePart(name="decoding", seconds=world.cpu / world.batch_size),
        ),
    )


def call(world, seed=0, noise=simulator.NOISE, on_step=None, **arguments):
    """The result, and the simulated seconds that the call took."""
    host = simulator.Host(world, seed, noise)
    machine = Machine(
        cores=world.cores,
        host_cores=arguments.pop("host_cores", world.cores),
        start_method="spawn" if world.boot > 0.5 else "fork",
        memory_free_bytes=world.memory,
        torch="simulated",
    )

    @contextlib.contextmanager
    def reader(plan, fetching, sandbox, deadline, interruptible):
        with contextlib.closing(SimulatedReader(host, plan.config, fetching, deadline)) as opened:
            yield opened

    def screening(source, keys, baseline, seconds):
        return SimpleNamespace(wait=lambda: _screen(host, seconds))

    def step(model, batch):
        if on_step is not None:
            on_step(host)
        host.step()

    load = SimpleNamespace(read=lambda pids, machine: (1.0, None))
    stand_ins = {
        "gc.collect": lambda: 0,
        "time.perf_counter": host.now,
        "time.process_time": lambda: host.cpu_seconds,
        "time.thread_time": lambda: host.cpu_seconds,
        "loadtune.probe.screening.Screening": screening,
        # The simulator has no levers beneath the dataset.
        "loadtune.probe.screening._gains": lambda *_: None,
        "loadtune.probe.probe.look_at_machine": lambda *_, **__: machine,
        "loadtune.probe.trials.runner.trial_reader": reader,
        "loadtune.measure.usage.Load": lambda running=(): load,
        "loadtune.measure.usage.memory_bytes": lambda pids: (None, world.worker_memory),
    }
    if host.gpu is None:
        stand_ins["loadtune.system.accelerator.devices.accelerator"] = lambda: None
    samples = world.batches * world.batch_size
    plain = torch.utils.data.TensorDataset(torch.zeros(1).expand(samples))
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        if host.gpu is not None:
            stack.enter_context(host.gpu.installed())
        result = loadtune.autotune(
            plain if world.plain else Numbers(samples),
            batch_size=world.batch_size,
            device="cpu" if host.gpu is None else "cuda",
            epochs=world.epochs,
            progress=False,
            multiprocessing_context="fork" if machine.start_method == "fork" else "spawn",
            **{"train_step": step} | arguments,
        )
    return result, host.now()


def worse_regret(world, result):
    """Of `config` and `loader_kwargs`, against the best stock setting."""
    configs = (result.config, loadtune.Config(**result.loader_kwargs))
    return max(simulator.regret(world, config) for config in configs)
