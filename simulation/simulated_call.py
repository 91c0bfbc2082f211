"""The whole of `autotune` on a simulated machine.

Only the clock, the screen, the readers and the device are stand-ins: the pipeline, trials, search
and report are real. So is the counting of an iterable's epochs, which needs fork.
"""

import contextlib
import inspect
from dataclasses import fields, replace

import torch

import loadtune
from loadtune.api import autotune_on
from loadtune.pipeline.readers.reader import Reader
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe.arguments import ProbeOptions, Workload
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.probe.trials.readers import FetchMode
from loadtune.records.record import Lessons, Machine, SamplePart, Savings
from loadtune.records.sample_parts import DECODING, READING
from loadtune.screen.checks.verdict import DatasetCosts, DatasetTraits, Verdict
from loadtune.search.model.statistics import EXCERPT_SECONDS
from loadtune.system.clock import running_on
from loadtune.system.process.failures import death_of
from loadtune.system.process.workers import NOTHING, OutOfTime
from loadtune.system.stopwatch import Cost
from simulation import simulator
from tests.samples import Numbers, Stream

# The real screen forks seven times, and takes 0.3 s with samples that cost nothing.
_SCREEN_SECONDS = 0.3
_SCREEN_PASSES = 7


class SimulatedReader(Reader):
    """A trial's workers, or its loop's own reading."""

    def __init__(self, host, config, fetch_mode, deadline):
        self.host = host
        self.config = config
        self.fetch_mode = fetch_mode
        self.deadline = deadline
        make = None if fetch_mode == FetchMode.BATCHES else self._excerpt
        if host.world.shards and config.num_workers > host.world.shards:
            # The other workers have no shard, and end at once.
            config = replace(config, num_workers=host.world.shards)
        self.loader = simulator.Loader(host, config, make)
        self.is_ready = self.loader.is_ready
        self.pids = []
        self._running = False

    def begin(self, requests):
        host = self.host
        host.drift()
        launching = host.world.launch * self.config.num_workers
        if not self._running and host.now() + launching > self.deadline:
            host.sleep(max(0.0, self.deadline - host.now()))
            raise OutOfTime
        self._running = True
        self.loader.give_up()
        self.loader.begin(requests)

    def take(self, seconds):
        world = self.host.world
        if not simulator.fits(world, self.config):
            raise death_of("a DataLoader worker", -9)
        whole = self.fetch_mode == FetchMode.BATCHES and not self.config.gather
        if whole and not self.config.num_workers and world.cpu + world.read > 0.02:
            # It would give up between two samples.
            left = self.deadline - self.host.now()
            if left < world.cpu + world.read:
                self.host.sleep(max(0.0, left) + 1e-6)
                return NOTHING
        if (taken := self.loader.take(seconds + 1e-6)) is None:
            return NOTHING
        request, worker, cost = taken
        device = "cpu" if self.host.gpu is None else "meta"
        batch = torch.empty(world.batch_bytes, dtype=torch.uint8, device=device)
        if world.shape:
            batch = torch.zeros(world.shape)
        if self.config.pin_memory:
            batch = batch.pin_memory()
        batch.sent = self.loader.sent
        batch.repeats_samples = self.fetch_mode == FetchMode.EXCERPTS
        return FetchedBatch(request.number, batch, cost, None, worker)

    def cancel(self):
        self.loader.give_up()

    def close(self, grace=0.0):
        self.loader.close()

    def _excerpt(self, request):
        host = self.host
        world = host.world
        costs = []
        # Samples so light that there would be thousands of events are read a few at a time.
        share = max(1 / world.batch_size, min(0.5, 0.02 / (world.cpu + world.read)))
        while request.keys and len(costs) * share < 1:
            costs.append((yield from host.make(share)))
            if len(costs) > 1 and host.now() - costs[1].began > EXCERPT_SECONDS:
                break
        timed = costs[1:]
        parts = (sum(cost[at] for cost in timed) / (len(timed) or 1) / share for at in (1, 2, 3))
        return Cost(host.now(), *parts)


def savings_of(world):
    """What the cache's trial finds. None for a world that says nothing of a cache."""
    if not world.uncached:
        return None
    cpu = world.cpu / world.batch_size
    size = world.batch_bytes // world.batch_size
    costs = {"plain": cpu, "miss": cpu, "hit": cpu * world.uncached, "tail": cpu * world.tail}
    steps = "ColorJitter, ToTensor"
    lessons = Lessons(cuts={steps: 0}, tails={steps: 1})
    return Savings(sample_bytes=size, kept_bytes=size, byte_share=0.25, lessons=lessons, **costs)


def stages_of(world):
    """The parts of a sample, named as the real screen names them."""
    after_cut = world.uncached or 0.0
    seconds = {
        READING: world.read,
        DECODING: world.cpu * (1 - after_cut),
    }
    if after_cut:
        seconds["ColorJitter"] = world.cpu * max(0.0, after_cut - world.tail)
        seconds["ToTensor"] = world.cpu * world.tail
    return tuple(
        SamplePart(name=name, seconds=total / world.batch_size) for name, total in seconds.items()
    )


def _two_workers_startup(world):
    return 2 * world.launch + world.boot


def screen_seconds(world):
    sample = (world.cpu + world.read) / world.batch_size
    reading = _SCREEN_PASSES * min(17 * sample, max(0.05, 2 * sample))
    return _SCREEN_SECONDS + _two_workers_startup(world) + reading + 4 * (world.first_use + sample)


class SimulatedScreening:
    """A screen that takes the time of a real one, and finds no hazard."""

    def __init__(self, host, seconds):
        self._host = host
        self._seconds = seconds

    def wait(self):
        world = self._host.world
        if world.plain:
            return Verdict()
        self._host.sleep(min(screen_seconds(world), self._seconds))
        costs = DatasetCosts(
            sample_seconds=(world.cpu + world.read) / world.batch_size,
            startup_seconds=_two_workers_startup(world),
            worker_bytes=world.worker_memory,
            stages=stages_of(world),
        )
        return Verdict(
            forkable=world.shards is not None,
            savings=savings_of(world),
            traits=DatasetTraits(caches=world.caches),
            costs=costs,
        )


class OneBusyCore:
    """The load of a simulated trial, which no decision depends on."""

    def read(self, pids, machine):
        return 1.0, None


class SimulatedProbeEnvironment(ProbeEnvironment):
    """A world's machine, as `autotune` sees it."""

    def __init__(self, host, host_cores):
        self._host = host
        self._host_cores = host_cores

    def machine(self, start_method, **_):
        world = self._host.world
        return Machine(
            cores=world.cores,
            host_cores=self._host_cores,
            start_method=start_method,
            memory_free_bytes=world.memory,
            torch="simulated",
        )

    def start_screen(self, source, keys, options, seconds):
        return SimulatedScreening(self._host, seconds)

    def open_reader(self, plan, fetch_mode, sandbox, deadline, interruptible):
        return contextlib.closing(SimulatedReader(self._host, plan.config, fetch_mode, deadline))

    def worker_gains(self, sandbox, verdict, keys, seconds):
        """The simulator has no levers beneath the dataset."""
        return None

    def start_load(self, running=()):
        return OneBusyCore()

    def memory_bytes(self, pids):
        return None, self._host.world.worker_memory

    def accelerator(self):
        return None if self._host.gpu is None else super().accelerator()

    def collect_garbage(self):
        """Nothing forks, so garbage does no harm."""


def call(world, seed=0, noise=simulator.NOISE, on_step=None, data=None, **arguments):
    """Runs `autotune` with these arguments. Returns its result, and the simulated seconds."""
    host = simulator.Host(world, seed, noise)
    environment = SimulatedProbeEnvironment(host, arguments.pop("host_cores", world.cores))

    def step(model, batch):
        if on_step is not None:
            on_step(host)
        host.step()

    given = inspect.signature(loadtune.autotune).bind(
        _dataset(world) if data is None else data,
        batch_size=world.batch_size,
        device="cpu" if host.gpu is None else "cuda",
        epochs=world.epochs,
        progress=False,
        multiprocessing_context="spawn" if world.boot > 0.5 else "fork",
        **{"train_step": step} | arguments,
    )
    given.apply_defaults()
    workload = _filled(Workload, given.arguments)
    options = _filled(ProbeOptions, given.arguments)
    gpu = contextlib.nullcontext() if host.gpu is None else host.gpu.installed()
    with running_on(host), gpu:
        result = autotune_on(environment, workload, options, given.arguments["loader_arguments"])
    return result, host.now()


def _dataset(world):
    samples = world.batches * world.batch_size
    if world.plain:
        return torch.utils.data.TensorDataset(torch.zeros(1).expand(samples))
    if world.shards:
        return Stream(samples, world.shards)
    return Numbers(samples)


def _filled(kind, arguments):
    """A dataclass, made from those of `arguments` that are its fields."""
    names = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in arguments.items() if name in names})


def worse_regret(world, result):
    """The greater regret of `config` and `loader_kwargs`, against the best stock setting."""
    configs = (result.config, loadtune.Config(**result.loader_kwargs))
    return max(simulator.regret(world, config) for config in configs)
